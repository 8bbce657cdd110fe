/* Stands in front of the OpenCL loader, to give a sound driver faults that real ones have.
 *
 * BROKEN_DEVICE is part of the name of a device that builds nothing. KERNEL_LIMIT is every kernel's largest work-group.
 * BUILD_GATE is a named pipe: a build lasts until its writer closes it. COMPUTE_CAPABILITY, such as 80, makes every
 * device pass for NVIDIA's. SOURCE_LOG is a file to which every program's source is added.
 * PTHREAD_NAME replaces the name of PoCL's stronger device. GPU_MEMORY makes every device a GPU too, with so many
 * bytes of fast local memory. IMAGE_LIMIT is the most pixels of an image over a buffer, and 0 means no images. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DEVICE_NAME = 0x102b, KERNEL_WORK_GROUP_SIZE = 0x11b0, BUILD_PROGRAM_FAILURE = -11 };
enum { DEVICE_EXTENSIONS = 0x1030, CAPABILITY_MAJOR = 0x4000, CAPABILITY_MINOR = 0x4001 };
enum { DEVICE_TYPE = 0x1000, LOCAL_MEMORY_TYPE = 0x1022, LOCAL_MEMORY_SIZE = 0x1023, TYPE_GPU = 4 };
enum { IMAGE_SUPPORT = 0x1016, IMAGE_MAX_BUFFER_SIZE = 0x1040 };

#define REAL(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))

int clGetDeviceInfo(void *device, unsigned what, size_t room, void *value, size_t *size) {
    static const char extensions[] = "cl_nv_device_attribute_query";
    const char *capability = getenv("COMPUTE_CAPABILITY");
    if (capability && what == DEVICE_EXTENSIONS) {
        if (value) memcpy(value, extensions, sizeof extensions);
        if (size) *size = sizeof extensions;
        return 0;
    }
    if (capability && (what == CAPABILITY_MAJOR || what == CAPABILITY_MINOR)) {
        *(int *)value = what == CAPABILITY_MAJOR ? atoi(capability) / 10 : atoi(capability) % 10;
        return 0;
    }
    const char *alias = getenv("PTHREAD_NAME");
    int code = REAL(clGetDeviceInfo)(device, what, room, value, size);
    if (alias && value && what == DEVICE_NAME && strstr(value, "pthread")) strncpy(value, alias, room - 1);
    const char *memory = value ? getenv("GPU_MEMORY") : NULL, *pixels = value ? getenv("IMAGE_LIMIT") : NULL;
    if (memory && what == DEVICE_TYPE) *(long long *)value |= TYPE_GPU;
    if (memory && what == LOCAL_MEMORY_TYPE) *(int *)value = atoi(memory) ? 1 : 2;
    if (memory && what == LOCAL_MEMORY_SIZE && atoi(memory)) *(long long *)value = atoi(memory);
    if (pixels && what == IMAGE_SUPPORT) *(int *)value = atoi(pixels) > 0;
    if (pixels && what == IMAGE_MAX_BUFFER_SIZE && atoi(pixels)) *(size_t *)value = (size_t)atoi(pixels);
    return code;
}

void *clCreateProgramWithSource(void *context, unsigned count, const char **texts, const size_t *sizes, int *code) {
    FILE *log = getenv("SOURCE_LOG") ? fopen(getenv("SOURCE_LOG"), "a") : NULL;
    if (log) {
        fputs(texts[0], log);
        fclose(log);
    }
    return REAL(clCreateProgramWithSource)(context, count, texts, sizes, code);
}

int clBuildProgram(void *program, unsigned count, void **devices, const char *options, void *notify, void *data) {
    char name[256] = "";
    const char *broken = getenv("BROKEN_DEVICE");
    FILE *gate = getenv("BUILD_GATE") ? fopen(getenv("BUILD_GATE"), "r") : NULL;
    if (gate) {
        fgetc(gate);
        fclose(gate);
    }
    clGetDeviceInfo(devices[0], DEVICE_NAME, sizeof name, name, NULL);
    if (broken && strstr(name, broken)) return BUILD_PROGRAM_FAILURE;
    return REAL(clBuildProgram)(program, count, devices, options, notify, data);
}

int clGetKernelWorkGroupInfo(void *kernel, void *device, unsigned what, size_t room, void *value, size_t *size) {
    const char *limit = getenv("KERNEL_LIMIT");
    int code = REAL(clGetKernelWorkGroupInfo)(kernel, device, what, room, value, size);
    if (limit && value && what == KERNEL_WORK_GROUP_SIZE) *(size_t *)value = (size_t)atoi(limit);
    return code;
}

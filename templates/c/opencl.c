/* ---- The part of OpenCL 1.2 that the runner uses, loaded at run time so that building needs no SDK. ---- */

typedef struct _cl_platform_id *PlatformId;
typedef struct _cl_device_id *DeviceId;
typedef struct _cl_context *Context;
typedef struct _cl_command_queue *Queue;
typedef struct _cl_mem *Memory;
typedef struct _cl_program *Program;
typedef struct _cl_kernel *Kernel;
typedef struct _cl_event *Event;

enum {
    PLATFORM_VERSION = 0x0901,
    PLATFORM_NAME = 0x0902,
    DEVICE_MAX_WORK_ITEM_SIZES = 0x1005,
    DEVICE_AVAILABLE = 0x1027,
    CONTEXT_PLATFORM = 0x1084,
    QUEUE_CONTEXT = 0x1090,
    QUEUE_DEVICE = 0x1091,
    QUEUE_PROPERTIES = 0x1093,
    MEMORY_FLAGS = 0x1101,
    MEMORY_SIZE = 0x1102,
    MEMORY_CONTEXT = 0x1106,
    PROGRAM_DEVICES = 0x1163,
    PROGRAM_BINARY_SIZES = 0x1165,
    PROGRAM_BINARIES = 0x1166,
    PROGRAM_BUILD_LOG = 0x1183,
    KERNEL_WORK_GROUP_SIZE = 0x11b0,
    DEVICE_COMPUTE_CAPABILITY_MAJOR_NV = 0x4000,
    DEVICE_COMPUTE_CAPABILITY_MINOR_NV = 0x4001
};

enum { TYPE_CPU = 1 << 1, TYPE_GPU = 1 << 2 };
enum { QUEUE_OUT_OF_ORDER = 1 << 0 };
enum { FP_CORRECTLY_ROUNDED_DIVIDE_SQRT = 1 << 7 };
enum { READ_WRITE = 1 << 0, WRITE_ONLY = 1 << 1, READ_ONLY = 1 << 2 };
enum { USE_HOST_POINTER = 1 << 3, ALLOCATE_HOST_POINTER = 1 << 4, HOST_READ_ONLY = 1 << 8 };
enum { MAP_WRITE = 1 << 1 };
enum { LOCAL_MEMORY_OWN = 1 };
enum { CHANNELS_RGBA = 0x10b5, CHANNEL_16_BITS = 0x10db, CHANNEL_32_BITS = 0x10dc, IMAGE_OVER_BUFFER = 0x10f6 };
#define TYPE_ANY 0xffffffffu

typedef struct {
    uint32_t order, type;
} ImageFormat;

typedef struct {
    uint32_t type;
    size_t width, height, depth, array_size, row_pitch, slice_pitch;
    uint32_t mip_levels, samples;
    Memory buffer;
} ImageDescription;

#define QUERY uint32_t, size_t, void *, size_t *
#define EVENTS uint32_t, const void *, void *

/* Each function's place in a driver's dispatch table, its result, its name and its parameters. */
#define OPENCL_FUNCTIONS(X)                                                                                        \
    X(0, int32_t, GetPlatformIDs, uint32_t, PlatformId *, uint32_t *)                                              \
    X(1, int32_t, GetPlatformInfo, PlatformId, QUERY)                                                              \
    X(2, int32_t, GetDeviceIDs, PlatformId, uint64_t, uint32_t, DeviceId *, uint32_t *)                            \
    X(3, int32_t, GetDeviceInfo, DeviceId, QUERY)                                                                  \
    X(4, Context, CreateContext, const intptr_t *, uint32_t, const DeviceId *, void *, void *, int32_t *)          \
    X(9, Queue, CreateCommandQueue, Context, DeviceId, uint64_t, int32_t *)                                        \
    X(10, int32_t, RetainCommandQueue, Queue)                                                                      \
    X(11, int32_t, ReleaseCommandQueue, Queue)                                                                     \
    X(12, int32_t, GetCommandQueueInfo, Queue, QUERY)                                                              \
    X(14, Memory, CreateBuffer, Context, uint64_t, size_t, void *, int32_t *)                                      \
    X(18, int32_t, ReleaseMemObject, Memory)                                                                       \
    X(20, int32_t, GetMemObjectInfo, Memory, QUERY)                                                                \
    X(26, Program, CreateProgramWithSource, Context, uint32_t, const char **, const size_t *, int32_t *)           \
    X(27, Program, CreateProgramWithBinary, Context, uint32_t, const DeviceId *, const size_t *, const uint8_t **, \
      int32_t *, int32_t *)                                                                                        \
    X(28, int32_t, RetainProgram, Program)                                                                         \
    X(29, int32_t, ReleaseProgram, Program)                                                                        \
    X(30, int32_t, BuildProgram, Program, uint32_t, const DeviceId *, const char *, void *, void *)                \
    X(32, int32_t, GetProgramInfo, Program, QUERY)                                                                 \
    X(33, int32_t, GetProgramBuildInfo, Program, DeviceId, QUERY)                                                  \
    X(34, Kernel, CreateKernel, Program, const char *, int32_t *)                                                  \
    X(37, int32_t, ReleaseKernel, Kernel)                                                                          \
    X(38, int32_t, SetKernelArg, Kernel, uint32_t, size_t, const void *)                                           \
    X(40, int32_t, GetKernelWorkGroupInfo, Kernel, DeviceId, QUERY)                                                \
    X(41, int32_t, WaitForEvents, uint32_t, const Event *)                                                         \
    X(44, int32_t, ReleaseEvent, Event)                                                                            \
    X(46, int32_t, Flush, Queue)                                                                                   \
    X(47, int32_t, Finish, Queue)                                                                                  \
    X(48, int32_t, EnqueueReadBuffer, Queue, Memory, uint32_t, size_t, size_t, void *, EVENTS)                     \
    X(49, int32_t, EnqueueWriteBuffer, Queue, Memory, uint32_t, size_t, size_t, const void *, EVENTS)              \
    X(50, int32_t, EnqueueCopyBuffer, Queue, Memory, Memory, size_t, size_t, size_t, EVENTS)                       \
    X(56, void *, EnqueueMapBuffer, Queue, Memory, uint32_t, uint64_t, size_t, size_t, EVENTS, int32_t *)          \
    X(58, int32_t, EnqueueUnmapMemObject, Queue, Memory, void *, EVENTS)                                           \
    X(59, int32_t, EnqueueNDRangeKernel, Queue, Kernel, uint32_t, const size_t *, const size_t *, const size_t *,  \
      EVENTS)                                                                                                      \
    X(61, int32_t, EnqueueNativeKernel, Queue, void (*)(void *), void *, size_t, uint32_t, const Memory *,         \
      const void **, EVENTS)                                                                                       \
    X(96, Memory, CreateImage, Context, uint64_t, const ImageFormat *, const ImageDescription *, void *,           \
      int32_t *)                                                                                                   \
    X(102, int32_t, EnqueueFillBuffer, Queue, Memory, const void *, size_t, size_t, size_t, EVENTS)                \
    X(105, int32_t, EnqueueMarkerWithWaitList, Queue, EVENTS)

#define NO_EVENTS 0, NULL, NULL

#define DECLARE(place, result, name, ...) result(OPENCL_CALL *name)(__VA_ARGS__);
static struct {
    OPENCL_FUNCTIONS(DECLARE)
} cl;

/* Check the code that an OpenCL function gave. */
static bool succeeded(int32_t code, const char *action) {
    bool is_exhausted = code <= -4 && code >= -6;
    const char *cause = is_exhausted ? ", out of memory or resources" : "";
    return code == 0 || fail(NN_DEVICE_ERROR, "the device failed to %s (OpenCL error %d%s)", action, (int)code, cause);
}

/* `chosen` may be NULL. */
static void *open_opencl(Pool *pool, const char *chosen) {
    void *library = NULL;
    if (chosen) {
        const char *fault = (library = open_library(chosen)) ? NULL : library_fault(pool);
        if (fault) fail(NN_DEVICE_ERROR, "cannot load the library that NNCOMPILER_OPENCL names: %s", fault);
        return library;
    }
    for (size_t n = 0; n < COUNT(OPENCL_LIBRARIES) && !library; ++n) library = open_library(OPENCL_LIBRARIES[n]);
    if (!library) {
        fail(NN_DEVICE_ERROR, "no OpenCL library was found: %s", OPENCL_ADVICE);
        explain(", or set NNCOMPILER_OPENCL to the path of a library");
    }
    return library;
}

/* ISO C has no cast from a symbol to a function. */
static bool assign(void *function, void *symbol) {
    memcpy(function, &symbol, sizeof symbol);
    return symbol != NULL;
}

/* A driver that is meant for a loader exports almost nothing. Its platform starts with a table of its functions. */
static void **driver_table(void *library) {
    void *(OPENCL_CALL *find)(const char *);
    PlatformId platform = NULL;
    bool is_driver = assign(&find, find_symbol(library, "clGetExtensionFunctionAddress")) &&
                     assign(&cl.GetPlatformIDs, find("clIcdGetPlatformIDsKHR"));
    return is_driver && cl.GetPlatformIDs(1, &platform, NULL) == 0 && platform ? *(void ***)platform : NULL;
}

static bool bind_functions(void *library) {
    void **table = find_symbol(library, "clCreateKernel") ? NULL : driver_table(library);
#define BIND(place, result, name, ...)                                                                          \
    if (!(table && place == 0) && !assign(&cl.name, table ? table[place] : find_symbol(library, "cl" #name))) { \
        return fail(NN_DEVICE_ERROR, "the library lacks cl" #name ", so it is not OpenCL 1.2");                 \
    }
    OPENCL_FUNCTIONS(BIND)
    return true;
}

/* Guards what all runners share: the library, the discovery of devices, and their contexts. */
static Mutex opencl_lock = MUTEX_START;
static uint64_t opencl_process;

static bool is_forked(void) { return opencl_process && opencl_process != process_id(); }

static bool refuse_fork(void) {
    return !is_forked() || fail(NN_DEVICE_ERROR, CHOICE_FORKED, "fork before creating any runner, or exec");
}

/* The library is never unloaded: drivers do not expect it. */
static bool load_library(Pool *pool, const char *chosen) {
    uint32_t count;
    void *library = open_opencl(pool, chosen);
    if (!library || !bind_functions(library)) return false;
    cl.GetPlatformIDs(0, NULL, &count); /* A loader finds its drivers now, and needs no more assistance. */
    opencl_process = process_id();
    return true;
}

/* Called with the lock held. */
static bool load_opencl(Pool *pool) {
    return opencl_process || load_assisted(pool, setting(pool, "NNCOMPILER_OPENCL"), load_library);
}

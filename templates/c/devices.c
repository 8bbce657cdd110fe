/* ---- What an OpenCL device offers, and whether that is enough for a bundle. ---- */

/* Each query's code, and the member of a Device that holds its answer. */
#define DEVICE_QUERIES(NUMBER, TEXT)              \
    NUMBER(0x1000, uint64_t, type)                \
    NUMBER(0x1002, uint32_t, max_compute_units)   \
    NUMBER(0x1004, size_t, max_work_group_size)   \
    NUMBER(0x100c, uint32_t, max_clock_frequency) \
    NUMBER(0x1010, uint64_t, max_mem_alloc_size)  \
    NUMBER(0x1016, uint32_t, image_support)       \
    NUMBER(0x101b, uint64_t, single_fp_config)    \
    NUMBER(0x1022, uint32_t, local_mem_type)      \
    NUMBER(0x1023, uint64_t, local_mem_size)      \
    NUMBER(0x1031, PlatformId, platform)          \
    NUMBER(0x1035, uint32_t, host_unified_memory) \
    NUMBER(0x1040, size_t, image_max_buffer_size) \
    TEXT(0x102b, name)                            \
    TEXT(0x102d, driver_version)                  \
    TEXT(0x102f, version)                         \
    TEXT(0x1030, extensions)                      \
    TEXT(PLATFORM_NAME, platform_name)            \
    TEXT(PLATFORM_VERSION, platform_version)

#define DECLARE_NUMBER(code, kind, name) kind name;
#define DECLARE_TEXT(code, name) const char *name;
typedef struct Device {
    DeviceId id;
    DEVICE_QUERIES(DECLARE_NUMBER, DECLARE_TEXT)
    char indices[24];  /* "platform:device" */
    const char *label; /* The name, without padding. */
    bool is_skipped;
    const char *note; /* About the devices that were skipped in favour of this one, and the forms that it skipped. */
    Context context;
    Queue queue;
    struct Device *next;
} Device;

/* A query that fails gives an empty string, as it gives zero for a number. */
static const char *query_text(Pool *pool, const Device *device, uint32_t what) {
    bool is_platform = what == PLATFORM_NAME || what == PLATFORM_VERSION;
    size_t size = 0;
    if (is_platform) cl.GetPlatformInfo(device->platform, what, 0, NULL, &size);
    else cl.GetDeviceInfo(device->id, what, 0, NULL, &size);
    char *text = take(pool, size + 1, 1);
    if (!text || !size) return text;
    if (is_platform) cl.GetPlatformInfo(device->platform, what, size, text, NULL);
    else cl.GetDeviceInfo(device->id, what, size, text, NULL);
    return text;
}

#define QUERY_INTO(variable, id, what) cl.GetDeviceInfo(id, what, sizeof(variable), &(variable), NULL)
#define QUERY_NUMBER(code, kind, name) QUERY_INTO(device->name, id, code);
#define QUERY_TEXT(code, name) if (!(device->name = query_text(pool, device, code))) return NULL;

static Device *describe_device(Pool *pool, DeviceId id) {
    size_t item_sizes[16] = {SIZE_MAX};
    Device *device = take(pool, 1, sizeof *device);
    if (!device) return NULL;
    *device = (Device){.id = id, .note = ""};
    DEVICE_QUERIES(QUERY_NUMBER, QUERY_TEXT)
    QUERY_INTO(item_sizes, id, DEVICE_MAX_WORK_ITEM_SIZES);
    if (item_sizes[0] < device->max_work_group_size) device->max_work_group_size = item_sizes[0];
    return (device->label = trimmed(pool, device->name)) ? device : NULL;
}

/* 80 for 8.0, and 0 for a device that is not NVIDIA's. */
static uint32_t compute_capability(const Device *device) {
    uint32_t major = 0, minor = 0;
    if (!has_words(device->extensions, NEEDS_PTX_EXTENSION)) return 0;
    QUERY_INTO(major, device->id, DEVICE_COMPUTE_CAPABILITY_MAJOR_NV);
    QUERY_INTO(minor, device->id, DEVICE_COMPUTE_CAPABILITY_MINOR_NV);
    return 10 * major + minor;
}

/* See NEEDS_PTX_EXTENSION and MESA_LOW_LIMIT_RELEASES. */
static bool understates_kernel_limits(const Device *device) {
    bool is_old = strncmp(device->driver_version, MESA_LOW_LIMIT_RELEASES, strlen(MESA_LOW_LIMIT_RELEASES)) == 0;
    return (is_old && equals(device->platform_name, MESA_PLATFORM)) || compute_capability(device);
}

static bool advise_work_group(uint64_t limit) { return explain(NEEDS_WORK_GROUP_ADVICE, limit, limit); }

static bool check_allocation(const Device *device, uint64_t size) {
    return size <= device->max_mem_alloc_size || fail(NN_DEVICE_ERROR, NEEDS_BUFFER, size, device->max_mem_alloc_size);
}

/* What counts is what the kernels use, which may be much less than their target offers. */
static bool check_requirements(const Device *device, const Json *needs) {
    uint64_t group = (uint64_t)member(needs, "work_group")->integer, limit = device->max_work_group_size;
    uint64_t ptx = (uint64_t)member(needs, "ptx")->integer;
    if (group > limit) return fail(NN_DEVICE_ERROR, NEEDS_WORK_GROUP, group, limit) || advise_work_group(limit);
    if (!check_allocation(device, (uint64_t)member(needs, "allocation")->integer)) return false;
    EACH(needed, member(needs, "extensions")) {
        if (!has_words(device->extensions, needed->text)) return fail(NN_DEVICE_ERROR, "it needs %s", needed->text);
    }
    return !ptx || ptx <= compute_capability(device) || fail(NN_DEVICE_ERROR, NEEDS_PTX, ptx / 10, ptx % 10);
}

/* Give the latest failure, if it is the device's, as the reason why it cannot run the bundle. */
static bool unfit(const Device *device, const Json *manifest) {
    char reason[sizeof failure.message];
    if (failure.status != NN_DEVICE_ERROR) return false;
    memcpy(reason, failure.message, sizeof reason);
    return fail(NN_DEVICE_ERROR, NEEDS_UNMET, device->label, member(member(manifest, "target"), "name")->text, reason);
}

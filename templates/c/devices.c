/* ---- Finding OpenCL devices, and what they offer. ---- */

typedef struct Device {
    DeviceId id;
    PlatformId platform;
    char indices[24];  /* "platform:device" */
    const char *label; /* The name, without padding. */
    const char *name, *version, *driver_version, *extensions;
    const char *platform_name, *platform_version;
    uint64_t type, largest_buffer, fp_config;
    uint32_t units;
    size_t largest_group;
    uint64_t strength; /* A GPU beats a CPU, one with its own memory beats one without, and then speed decides. */
    bool is_skipped;
    const char *note; /* About the devices that were skipped in favour of this one. */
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

static Device *describe_device(Pool *pool, DeviceId id) {
    uint32_t megahertz = 0, is_unified = 0;
    size_t item_sizes[16] = {SIZE_MAX};
    Device *device = take(pool, 1, sizeof *device);
    if (!device) return NULL;
    device->id = id;
    device->note = "";
    QUERY_INTO(device->platform, id, DEVICE_PLATFORM);
    QUERY_INTO(device->type, id, DEVICE_TYPE);
    QUERY_INTO(device->largest_buffer, id, DEVICE_MAX_MEM_ALLOC_SIZE);
    QUERY_INTO(device->fp_config, id, DEVICE_SINGLE_FP_CONFIG);
    QUERY_INTO(device->largest_group, id, DEVICE_MAX_WORK_GROUP_SIZE);
    QUERY_INTO(item_sizes, id, DEVICE_MAX_WORK_ITEM_SIZES);
    QUERY_INTO(device->units, id, DEVICE_MAX_COMPUTE_UNITS);
    QUERY_INTO(megahertz, id, DEVICE_MAX_CLOCK_FREQUENCY);
    QUERY_INTO(is_unified, id, DEVICE_HOST_UNIFIED_MEMORY);
    if (item_sizes[0] < device->largest_group) device->largest_group = item_sizes[0];
    uint64_t rank = device->type & TYPE_GPU ? (is_unified ? 1 : 2) : 0;
    device->strength = rank << 62 | (uint64_t)device->units * megahertz;
    bool is_complete = (device->name = query_text(pool, device, DEVICE_LABEL)) &&
                       (device->label = trimmed(pool, device->name)) &&
                       (device->version = query_text(pool, device, DEVICE_VERSION)) &&
                       (device->driver_version = query_text(pool, device, DEVICE_DRIVER_VERSION)) &&
                       (device->extensions = query_text(pool, device, DEVICE_EXTENSIONS)) &&
                       (device->platform_name = query_text(pool, device, PLATFORM_NAME)) &&
                       (device->platform_version = query_text(pool, device, PLATFORM_VERSION));
    return is_complete ? device : NULL;
}

/* A loader that fails has none. */
static PlatformId *list_platforms(Pool *pool, uint32_t *count) {
    if (cl.GetPlatformIDs(0, NULL, count) != 0) *count = 0;
    PlatformId *platforms = take(pool, *count, sizeof *platforms);
    if (platforms && *count && cl.GetPlatformIDs(*count, platforms, NULL) != 0) *count = 0;
    return platforms;
}

/* Every available device. Platforms that fail are skipped. */
static bool list_devices(Pool *pool, Device **link) {
    uint32_t platform_count;
    const PlatformId *platforms = list_platforms(pool, &platform_count);
    if (!platforms) return false;
    for (unsigned number = 0; number < platform_count; ++number) {
        uint32_t count = 0;
        if (cl.GetDeviceIDs(platforms[number], TYPE_ANY, 0, NULL, &count) != 0) continue;
        DeviceId *ids = take(pool, count, sizeof *ids);
        if (!ids) return false;
        if (cl.GetDeviceIDs(platforms[number], TYPE_ANY, count, ids, NULL) != 0) continue;
        for (unsigned own = 0; own < count; ++own) {
            uint32_t is_available = 0;
            QUERY_INTO(is_available, ids[own], DEVICE_AVAILABLE);
            if (!is_available) continue;
            if (!(*link = describe_device(pool, ids[own]))) return false;
            snprintf((*link)->indices, sizeof(*link)->indices, "%u:%u", number, own);
            link = &(*link)->next;
        }
    }
    return true;
}

static bool advise_work_group(size_t limit) {
    return explain(": add ,max_work_group=%zu to its target, as in --target auto,max_work_group=%zu", limit, limit);
}

/* What counts is what the kernels use, which may be much less than their target offers. */
static bool check_requirements(const Device *device, const Json *manifest) {
    const Json *needs = member(manifest, "requires");
    uint64_t group = (uint64_t)member(needs, "work_group")->integer;
    uint64_t size = (uint64_t)member(needs, "allocation")->integer;
    if (group > device->largest_group) {
        fail(NN_DEVICE_ERROR, "it needs work-groups of %" PRIu64, group);
        explain(", and the limit is %zu", device->largest_group);
        return advise_work_group(device->largest_group);
    }
    if (size > device->largest_buffer) {
        fail(NN_DEVICE_ERROR, "it needs a buffer of %" PRIu64 " bytes", size);
        return explain(", and the limit is %" PRIu64, device->largest_buffer);
    }
    EACH(extension, member(needs, "extensions")) {
        if (!has_word(device->extensions, extension->text))
            return fail(NN_DEVICE_ERROR, "it needs %s", extension->text);
    }
    return true;
}

/* Give the latest failure, if it is the device's, as the reason why it cannot run the bundle. */
static bool unfit(const Device *device, const Json *manifest) {
    char reason[sizeof failure.message];
    if (failure.status != NN_DEVICE_ERROR) return false;
    memcpy(reason, failure.message, sizeof reason);
    fail(NN_DEVICE_ERROR, "%s cannot run this bundle, which was compiled for target ", device->label);
    explain("'%s'", member(member(manifest, "target"), "name")->text);
    return explain(" (compile it on this machine, or with --target generic): %s", reason);
}

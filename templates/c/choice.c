/* ---- Finding the devices, choosing one, and opening it. ---- */

/* Every available device. Platforms that fail are skipped, and `fault` says why one lists none, if that is known. */
static bool list_devices(Pool *pool, Device **link, const char **fault) {
    uint32_t platform_count = 0;
    if (cl.GetPlatformIDs(0, NULL, &platform_count) != 0 || !platform_count) return true;
    PlatformId *platforms = take(pool, platform_count, sizeof *platforms);
    if (!platforms) return false;
    if (cl.GetPlatformIDs(platform_count, platforms, NULL) != 0) return true;
    for (unsigned number = 0; number < platform_count; ++number) {
        Device **first = link;
        uint32_t count = 0;
        if (cl.GetDeviceIDs(platforms[number], TYPE_ANY, 0, NULL, &count) != 0) count = 0;
        DeviceId *ids = take(pool, count, sizeof *ids);
        const char *name = query_text(pool, &(Device){.platform = platforms[number]}, PLATFORM_NAME);
        if (!ids || !name) return false;
        if (count && cl.GetDeviceIDs(platforms[number], TYPE_ANY, count, ids, NULL) != 0) count = 0;
        for (unsigned own = 0; own < count; ++own) {
            uint32_t is_available = 0;
            QUERY_INTO(is_available, ids[own], DEVICE_AVAILABLE);
            if (!is_available) continue;
            if (!(*link = describe_device(pool, ids[own]))) return false;
            snprintf((*link)->indices, sizeof(*link)->indices, "%u:%u", number, own);
            link = &(*link)->next;
        }
        if (!*first && !*fault) *fault = pocl_cache_fault(pool, name);
    }
    return true;
}

/* In upper or lower case. */
static bool contains(const char *text, const char *part) {
    for (size_t length = 0; part[length];) {
        if (!text[length]) return false;
        if (tolower((unsigned char)text[length]) == tolower((unsigned char)part[length])) ++length;
        else ++text, length = 0;
    }
    return true;
}

/* The type of device that `spec` asks for, or 0. */
static uint64_t type_named(const char *spec) {
    return strlen(spec) != 3 ? 0 : contains(spec, "gpu") ? TYPE_GPU : contains(spec, "cpu") ? TYPE_CPU : 0;
}

static bool matches(const Device *device, const char *spec) {
    int length = 0;
    if (type_named(spec)) return device->type & type_named(spec);
    sscanf(spec, "%*[0-9]:%*[0-9]%n", &length);
    if (length && !spec[length]) return equals(spec, device->indices);
    return contains(device->name, spec) || contains(device->platform_name, spec);
}

static bool is_whole_name(const Device *device, const char *spec) {
    return *spec && !type_named(spec) && strlen(device->label) == strlen(spec) && contains(device->label, spec);
}

/* A GPU beats a CPU, one with its own memory beats one without, and then speed decides. */
static uint64_t strength(const Device *device) {
    if (strstr(device->name, MESA_SOFTWARE)) return 0;
    uint64_t rank = device->type & TYPE_GPU ? (device->host_unified_memory ? 1 : 2) : 0;
    return rank << 62 | (uint64_t)device->max_compute_units * device->max_clock_frequency;
}

static Device *strongest_match(Device *devices, const char *spec) {
    Device *best = NULL;
    for (Device *device = devices; device; device = device->next) {
        if (device->is_skipped || !matches(device, spec)) continue;
        int lead = best ? is_whole_name(device, spec) - is_whole_name(best, spec) : 1;
        if (lead > 0 || (!lead && strength(device) > strength(best))) best = device;
    }
    return best;
}

/* Give the device a context, unless it has the caller's, and make it ready to build kernels.
 * Runners on one device share a context, for good: a driver may take half a second to set up its compiler for each. */
static bool prepare_device(Pool *pool, Device *device) {
    static Pool forever;
    static struct Shared {
        DeviceId id;
        Context context;
        bool is_prepared;
        struct Shared *next;
    } *all;
    const char *leave = setting(pool, MESA_SOFTWARE_VARIABLE);
    if (strstr(device->name, MESA_SOFTWARE) && !(leave && equals(leave, "1")))
        return fail(NN_DEVICE_ERROR, MESA_SOFTWARE_FAULT);
    struct Shared *shared = all;
    while (shared && shared->id != device->id) shared = shared->next;
    if (!shared) {
        if (!(shared = take(&forever, 1, sizeof *shared))) return false;
        *shared = (struct Shared){device->id, NULL, false, all};
        all = shared;
    }
    if (!device->context && !shared->context) {
        const intptr_t properties[] = {CONTEXT_PLATFORM, (intptr_t)device->platform, 0};
        int32_t code;
        shared->context = cl.CreateContext(properties, 1, &device->id, NULL, NULL, &code);
        if (!succeeded(code, "create a context")) return false;
    }
    if (!device->context) device->context = shared->context;
    return shared->is_prepared || (shared->is_prepared = prepare_pocl(pool, device));
}

/* The trial goes through the program cache, so a device that has passed it once compiles nothing for it. */
static bool builds_kernels(Pool *pool, Device *device, const Programs *programs) {
    if (!prepare_device(pool, device)) return false;
    if (is_prebuilt_for(programs->bundle, device)) return true;
    Program program = obtain_program(pool, device, programs->cache, CHOICE_TRIAL, "trial");
    if (program) cl.ReleaseProgram(program);
    return program;
}

/* `best`, or if it cannot build kernels, the next match that can. The last is taken untried. */
static Device *first_working(Pool *pool, Device *devices, Device *best, const char *spec, const Programs *programs) {
    for (;;) {
        best->is_skipped = true;
        Device *next = strongest_match(devices, spec);
        if (!next || builds_kernels(pool, best, programs)) return best;
        if (!(next->note = compose(pool, "%s" CHOICE_SKIPPED "\n", best->note, best->label))) return NULL;
        best = next;
    }
}

/* The strongest device that matches. Unless it was named, one that cannot build kernels gives way to the next. */
static Device *select_device(Pool *pool, const char *spec, const Programs *programs) {
    Device *devices = NULL;
    const char *fault = NULL;
    if (!spec || !*spec) spec = setting(pool, CHOICE_VARIABLE);
    if (!(spec = trimmed(pool, spec ? spec : "")) || !list_devices(pool, &devices, &fault)) return NULL;
    Device *best = strongest_match(devices, spec);
    if (best) return *spec && !type_named(spec) ? best : first_working(pool, devices, best, spec, programs);
    if (devices) {
        fail(NN_DEVICE_ERROR, CHOICE_NO_MATCH, spec);
        for (Device *device = devices; device; device = device->next) {
            explain("%s %s%s", device->indices, device->label, device->next ? "; " : "");
        }
        if (fault) explain(". %s", fault);
    } else if (fault) {
        fail(NN_DEVICE_ERROR, "%s", fault);
    } else {
        fail(NN_DEVICE_ERROR, CHOICE_NO_DEVICE,
             "set NNCOMPILER_OPENCL to the PoCL that `pip install 'pyopencl[pocl]'` brings");
    }
    return NULL;
}

static Device *chosen_device(Pool *pool, const char *spec, const Programs *programs) {
    int32_t code;
    Device *device = select_device(pool, spec, programs);
    if (!device || !prepare_device(pool, device)) return NULL;
    device->queue = cl.CreateCommandQueue(device->context, device->id, 0, &code);
    return succeeded(code, "create a queue") ? device : NULL;
}

static Device *borrowed_device(Pool *pool, Queue queue) {
    DeviceId id = NULL;
    uint64_t properties = 0;
    if (!succeeded(cl.GetCommandQueueInfo(queue, QUEUE_DEVICE, sizeof id, &id, NULL), "describe the queue"))
        return NULL;
    cl.GetCommandQueueInfo(queue, QUEUE_PROPERTIES, sizeof properties, &properties, NULL);
    if (properties & QUEUE_OUT_OF_ORDER) {
        fail(NN_DEVICE_ERROR, "the queue must be in-order: each kernel depends on those before it");
        return NULL;
    }
    Device *device = describe_device(pool, id);
    if (!device) return NULL;
    cl.GetCommandQueueInfo(queue, QUEUE_CONTEXT, sizeof device->context, &device->context, NULL);
    if (!prepare_device(pool, device)) return NULL;
    cl.RetainCommandQueue(device->queue = queue);
    return device;
}

/* The device of `queue`, or else the one that `spec` asks for. The caller must release its queue. */
static Device *open_device(Pool *pool, const char *spec, Queue queue, const Programs *programs) {
    if (!refuse_fork()) return NULL;
    lock_mutex(&opencl_lock);
    Device *device = NULL;
    if (load_opencl(pool)) device = queue ? borrowed_device(pool, queue) : chosen_device(pool, spec, programs);
    unlock_mutex(&opencl_lock);
    return device;
}

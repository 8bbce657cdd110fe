/* ---- Choosing a device, and opening it. ---- */

static bool matches(const Device *device, const char *spec) {
    int length = 0;
    if (strcasecmp(spec, "gpu") == 0) return device->type & TYPE_GPU;
    if (strcasecmp(spec, "cpu") == 0) return device->type & TYPE_CPU;
    sscanf(spec, "%*[0-9]:%*[0-9]%n", &length);
    if (length && !spec[length]) return equals(spec, device->indices);
    return strcasestr(device->name, spec) || strcasestr(device->platform_name, spec);
}

static Device *strongest_match(Device *devices, const char *spec) {
    Device *best = NULL;
    for (Device *device = devices; device; device = device->next) {
        if (!device->is_skipped && matches(device, spec) && (!best || device->strength > best->strength)) best = device;
    }
    return best;
}

/* Give the device a context, unless it has the caller's, and make it ready to build kernels.
 * Runners on one device share a context, for good: a driver may take half a second to set up its compiler for each. */
static bool prepare_device(Device *device) {
    static Pool pool;
    static struct Shared {
        DeviceId id;
        Context context;
        bool is_prepared;
        struct Shared *next;
    } *all;
    struct Shared *shared = all;
    while (shared && shared->id != device->id) shared = shared->next;
    if (!shared) {
        if (!(shared = take(&pool, 1, sizeof *shared))) return false;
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
    return shared->is_prepared || (shared->is_prepared = prepare_pocl(device));
}

/* The trial goes through the program cache, so a device that has passed it once compiles nothing for it. */
static bool builds_kernels(Device *device) {
    static const char trial[] = "kernel void trial(global float* x) { x[get_global_id(0)] += 1.0f; }";
    Pool pool = {NULL};
    Program program = prepare_device(device) ? obtain_program(&pool, device, trial, "trial") : NULL;
    drain(&pool);
    if (program) cl.ReleaseProgram(program);
    return program;
}

/* `best`, or if it cannot build kernels, the next match that can. The last is taken untried. */
static Device *first_working(Pool *pool, Device *devices, Device *best, const char *spec) {
    for (;;) {
        best->is_skipped = true;
        Device *next = strongest_match(devices, spec);
        if (!next || builds_kernels(best)) return best;
        next->note = compose(pool, "%sSkipped %s, which cannot build a trivial kernel: %s\n", best->note, best->label,
                             "name it as the device to see the driver's log");
        if (!next->note) return NULL;
        best = next;
    }
}

/* Why a driver that is installed lists no device, if that is known. */
static const char *driver_fault(Pool *pool) {
    uint32_t count, device_count;
    const PlatformId *platforms = list_platforms(pool, &count);
    for (uint32_t number = 0; platforms && number < count; ++number) {
        const char *name = query_text(pool, &(Device){.platform = platforms[number]}, PLATFORM_NAME);
        bool is_empty = cl.GetDeviceIDs(platforms[number], TYPE_ANY, 0, NULL, &device_count) != 0 || !device_count;
        if (name && equals(name, POCL) && is_empty) return pocl_cache_fault(pool);
    }
    return NULL;
}

/* The strongest device that matches. Unless it was named, one that cannot build kernels gives way to the next. */
static Device *select_device(Pool *pool, const char *spec) {
    Device *devices = NULL;
    if (!spec || !*spec) spec = setting("NNCOMPILER_DEVICE");
    if (!(spec = trimmed(pool, spec ? spec : "")) || !list_devices(pool, &devices)) return NULL;
    Device *best = strongest_match(devices, spec);
    const char *fault = best ? NULL : driver_fault(pool);
    if (!devices && fault) {
        fail(NN_DEVICE_ERROR, "%s", fault);
    } else if (!devices) {
        fail(NN_DEVICE_ERROR, "no OpenCL device was found: install your GPU vendor's OpenCL driver");
        explain(", or set NNCOMPILER_OPENCL to the PoCL that `pip install 'pyopencl[pocl]'` brings to use the CPU");
    } else if (!best) {
        fail(NN_DEVICE_ERROR, "no OpenCL device matches '%s': choose one of ", spec);
        for (Device *device = devices; device; device = device->next) {
            explain("%s %s%s", device->indices, device->label, device->next ? "; " : "");
        }
        if (fault) explain(". %s", fault);
    }
    bool is_named = *spec && strcasecmp(spec, "gpu") != 0 && strcasecmp(spec, "cpu") != 0;
    return best && !is_named ? first_working(pool, devices, best, spec) : best;
}

static Device *chosen_device(Pool *pool, const char *spec) {
    int32_t code;
    Device *device = select_device(pool, spec);
    if (!device || !prepare_device(device)) return NULL;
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
    if (!prepare_device(device)) return NULL;
    cl.RetainCommandQueue(device->queue = queue);
    return device;
}

/* The device of `queue`, or else the one that `spec` asks for. The caller must release its queue. */
static Device *open_device(Pool *pool, const char *spec, Queue queue) {
    if (!refuse_fork()) return NULL;
    pthread_mutex_lock(&opencl_lock);
    Device *device = !load_opencl() ? NULL : queue ? borrowed_device(pool, queue) : chosen_device(pool, spec);
    pthread_mutex_unlock(&opencl_lock);
    return device;
}

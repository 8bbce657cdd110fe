/* ---- Running one plan: a list of launches for one set of input shapes. ---- */

/* A tensor is two arguments of a kernel: a buffer, and an offset in elements. */
typedef struct Use {
    Kernel kernel;
    uint32_t argument;
    int64_t base; /* Its own offset into the tensor. */
    struct Use *next;
} Use;

/* An input or output of a plan: the kernel arguments that refer to it, and a buffer of its own if it needs one. */
typedef struct {
    nn_tensor tensor;
    bool is_batched;
    const Json *range;     /* The least and the greatest value allowed, if there is a limit. */
    const Json *open_axes; /* Along these, the shape is only a bound. */
    Use *uses;
    Buffer own;
    bool is_own_bound;
} Slot;

typedef struct {
    Kernel kernel;
    size_t global_size, local_size;
} Launch;

/* Its kernels are built, and its memory is taken, when it first runs. */
typedef struct {
    const Json *description;
    Slot *inputs, *outputs; /* One more output holds the true extents of the others' open axes. */
    size_t input_count, output_count;
    int32_t *counts; /* Those extents, on the host. */
    int64_t batch; /* 1 if its rows are not independent. */

    pthread_mutex_t lock; /* Guards the slots and what follows, and keeps a run's commands in order. */
    bool is_prepared, is_warm;
    Pool pool;
    Buffer *arenas;
    Launch *launches;
    size_t launch_count;
} Plan;

static Slot *read_slots(Pool *pool, const Json *declared, const Json *own) {
    Slot *slots = take(pool, own->count + 1, sizeof *slots), *slot = slots;
    const Json *port = declared->first;
    if (!slots) return NULL;
    EACH(item, own) {
        slot->tensor = describe_port(port, member(item, "shape"));
        slot->range = member(item, "range");
        slot->open_axes = member(item, "open_axes");
        slot++->is_batched = member(item, "batched")->integer;
        port = port->next;
    }
    return slots;
}

static bool read_plan(Pool *pool, Plan *plan, const Bundle *bundle, const Json *description) {
    Slot *inputs = read_slots(pool, member(bundle->manifest, "inputs"), member(description, "inputs"));
    Slot *outputs = read_slots(pool, member(bundle->manifest, "outputs"), member(description, "outputs"));
    if (!inputs || !outputs) return false;
    *plan = (Plan){.description = description, .inputs = inputs, .outputs = outputs, .batch = 1};
    plan->input_count = bundle->input_count;
    plan->output_count = bundle->output_count;
    for (size_t n = 0; n < plan->input_count; ++n) {
        if (inputs[n].is_batched) plan->batch = inputs[n].tensor.shape[0];
    }
    size_t count = open_axis_count(description);
    outputs[plan->output_count].tensor = (nn_tensor){.dtype = NN_INT32, .size = count * sizeof *plan->counts};
    return (plan->counts = take(pool, count + 1, sizeof *plan->counts));
}

static void release_slots(Slot *slots, size_t count) {
    for (Slot *slot = slots; count; --count, ++slot) {
        release_buffers(&slot->own, 1);
        slot->uses = NULL;
        slot->is_own_bound = false;
    }
}

/* Undo all or part of prepare_plan. */
static void release_plan(Plan *plan) {
    while (plan->launch_count) cl.ReleaseKernel(plan->launches[--plan->launch_count].kernel);
    if (plan->arenas) release_buffers(plan->arenas, member(plan->description, "arenas")->count);
    release_slots(plan->inputs, plan->input_count);
    release_slots(plan->outputs, plan->output_count + 1);
    drain(&plan->pool);
    plan->arenas = NULL;
    plan->is_prepared = false;
}

static bool set_integer(Kernel kernel, uint32_t argument, int64_t value) {
    int32_t narrow = (int32_t)value;
    return succeeded(cl.SetKernelArg(kernel, argument, sizeof narrow, &narrow), "set an argument");
}

static bool set_place(Kernel kernel, uint32_t argument, Memory memory, int64_t offset) {
    return succeeded(cl.SetKernelArg(kernel, argument, sizeof memory, &memory), "set an argument") &&
           set_integer(kernel, argument + 1, offset);
}

/* Set the arguments that never change, and note the others in their slots. */
static bool bind_arguments(Plan *plan, Kernel kernel, const Json *launch, const Buffer *weights) {
    uint32_t argument = 0;
    EACH(tensor, member(launch, "tensors")) {
        const char *space = member(tensor, "space")->text;
        int64_t index = member(tensor, "index")->integer;
        if (equals(space, "input") || equals(space, "output")) {
            Slot *slot = (equals(space, "input") ? plan->inputs : plan->outputs) + index;
            Use *use = take(&plan->pool, 1, sizeof *use);
            if (!use) return false;
            *use = (Use){kernel, argument, member(tensor, "offset")->integer, slot->uses};
            slot->uses = use;
        } else {
            const Buffer *buffer = (equals(space, "weights") ? weights : plan->arenas) + index;
            if (!set_place(kernel, argument, buffer->memory, member(tensor, "offset")->integer)) return false;
        }
        argument += 2;
    }
    EACH(scalar, member(launch, "scalars")) {
        if (!set_integer(kernel, argument++, scalar->integer)) return false;
    }
    return true;
}

/* Each launch has a kernel object of its own, so that each can keep its arguments. */
static bool add_launch(Plan *plan, const Json *launch, const Programs *programs, const Buffer *weights) {
    const char *name = member(launch, "kernel")->text;
    size_t limit = SIZE_MAX, group = (size_t)member(launch, "local_size")->integer;
    int32_t code;
    Kernel kernel = cl.CreateKernel(programs->built[source_number(programs->bundle, name)], name, &code);
    if (!succeeded(code, "create a kernel")) return false;
    plan->launches[plan->launch_count++] = (Launch){kernel, (size_t)member(launch, "global_size")->integer, group};
    cl.GetKernelWorkGroupInfo(kernel, programs->device->id, KERNEL_WORK_GROUP_SIZE, sizeof limit, &limit, NULL);
    if (group > limit) {
        fail(NN_DEVICE_ERROR, "kernel %s needs work-groups of %zu, and its limit is %zu: ", name, group, limit);
        return advise_work_group(limit);
    }
    return bind_arguments(plan, kernel, launch, weights);
}

/* A chain of single work-items is written for PoCL on a CPU. Any other device runs its links one by one. */
static void take_chains_apart(Json *launches, const Device *device) {
    if (is_pocl_cpu(device)) return;
    for (Json **at = &launches->first; *at; at = &(*at)->next) {
        const Json *links = member(*at, "links");
        if (!links->count || member(*at, "local_size")->integer != 1) continue;
        ((Json *)element(links, links->count - 1))->next = (*at)->next;
        launches->count += links->count - 1;
        *at = links->first;
    }
}

static bool build_plan(Plan *plan, Programs *programs, const Buffer *weights) {
    const Json *launches = member(plan->description, "launches"), *arenas = member(plan->description, "arenas");
    take_chains_apart((Json *)launches, programs->device);
    Buffer *arena = plan->arenas = take(&plan->pool, arenas->count, sizeof *arena);
    plan->launches = take(&plan->pool, launches->count, sizeof *plan->launches);
    if (!plan->arenas || !plan->launches || !build_kernels(&plan->pool, programs, launches)) return false;
    EACH(size, arenas) {
        if (!allocate(arena++, programs->device, (size_t)size->integer)) return false;
    }
    EACH(launch, launches) {
        if (!add_launch(plan, launch, programs, weights)) return false;
    }
    return true;
}

static bool prepare_plan(Plan *plan, Programs *programs, const Buffer *weights) {
    if (plan->is_prepared) return true;
    pthread_mutex_lock(&programs->lock);
    plan->is_prepared = build_plan(plan, programs, weights);
    pthread_mutex_unlock(&programs->lock);
    if (!plan->is_prepared) release_plan(plan);
    return plan->is_prepared;
}

/* One run of a plan, on the caller's tensors from `row` on. They have `rows` rows in all. */
typedef struct {
    const Device *device;
    int64_t row, rows;
    bool is_on_device;
} Piece;

/* The part of a caller's tensor that a piece covers: at `offset` in its buffer, or at `data` on the host. */
typedef struct {
    size_t offset, size;
    char *data;
} Window;

static Window window_of(const Slot *slot, const nn_tensor *tensor, const Piece *piece) {
    size_t start = 0, size = slot->tensor.size;
    if (slot->is_batched) {
        size_t batch = (size_t)slot->tensor.shape[0], left = (size_t)(piece->rows - piece->row);
        start = size / batch * (size_t)piece->row;
        if (left < batch) size = size / batch * left;
    }
    return (Window){tensor->offset + start, size, (char *)((uintptr_t)tensor->data + start)};
}

static bool point_at(const Slot *slot, Memory memory, size_t offset) {
    int64_t elements = (int64_t)(offset / DTYPES[slot->tensor.dtype].size);
    for (const Use *use = slot->uses; use; use = use->next) {
        if (!set_place(use->kernel, use->argument, memory, elements + use->base)) return false;
    }
    return true;
}

/* Kernels need aligned memory that they may read, even if it is an output: a later layer can use that. A CPU works
 * directly in what a caller lends to a buffer. */
static bool suits_kernels(const Device *device, Memory memory, bool is_written) {
    uint64_t flags = 0;
    cl.GetMemObjectInfo(memory, MEMORY_FLAGS, sizeof flags, &flags, NULL);
    if (flags & WRITE_ONLY || (is_written && flags & READ_ONLY)) return false;
    return !(device->type & TYPE_CPU && flags & USE_HOST_POINTER);
}

static bool bind_own(Slot *slot, const Device *device) {
    if (!slot->uses || slot->is_own_bound) return true;
    if (!slot->own.memory && !allocate(&slot->own, device, slot->tensor.size)) return false;
    return slot->is_own_bound = point_at(slot, slot->own.memory, 0);
}

/* Point the kernels at the caller's tensor if they can use it in place, or else at the slot's own buffer. */
static bool bind_slot(Slot *slot, const nn_tensor *tensor, const Piece *piece, bool is_written) {
    Window window = window_of(slot, tensor, piece);
    if (!slot->uses) return true;
    bool is_whole = window.size == slot->tensor.size && !slot->open_axes->count;
    bool is_in_reach = (window.offset + window.size) / DTYPES[slot->tensor.dtype].size <= INT32_MAX;
    if (piece->is_on_device && is_whole && window.offset % ALIGNMENT == 0 && is_in_reach &&
        suits_kernels(piece->device, tensor->buffer, is_written)) {
        slot->is_own_bound = false;
        return point_at(slot, tensor->buffer, window.offset);
    }
    return bind_own(slot, piece->device);
}

/* Rows that the input lacks become zeros. */
static bool copy_in(const Slot *slot, const nn_tensor *tensor, const Piece *piece) {
    const uint8_t zero = 0;
    Window window = window_of(slot, tensor, piece);
    Queue queue = piece->device->queue;
    Memory own = slot->own.memory;
    size_t missing = slot->tensor.size - window.size;
    int32_t code = missing ? cl.EnqueueFillBuffer(queue, own, &zero, 1, window.size, missing, NO_EVENTS) : 0;
    if (code == 0 && piece->is_on_device) {
        code = cl.EnqueueCopyBuffer(queue, tensor->buffer, own, window.offset, 0, window.size, NO_EVENTS);
    } else if (code == 0) {
        code = cl.EnqueueWriteBuffer(queue, own, false, 0, window.size, window.data, NO_EVENTS);
    }
    return succeeded(code, "copy an input");
}

/* A read that blocks reports the failure of any kernel before it, which clFinish need not. */
static bool copy_out(const Slot *slot, const nn_tensor *tensor, const Piece *piece, bool blocks) {
    Window window = window_of(slot, tensor, piece);
    Queue queue = piece->device->queue;
    Memory own = slot->own.memory;
    if (slot->open_axes->count) measure(tensor, &window.size);
    if (!window.size) return true;
    int32_t code = piece->is_on_device
                       ? cl.EnqueueCopyBuffer(queue, own, tensor->buffer, 0, window.offset, window.size, NO_EVENTS)
                       : cl.EnqueueReadBuffer(queue, own, blocks, 0, window.size, window.data, NO_EVENTS);
    return succeeded(code, "compute an output");
}

/* Wait for the extents that depend on the data, and give each output its type and shape. */
static bool read_counts(const Plan *plan, nn_tensor *outputs, const Device *device) {
    const Slot *last = plan->outputs + plan->output_count;
    const int32_t *count = plan->counts;
    int32_t code =
        cl.EnqueueReadBuffer(device->queue, last->own.memory, true, 0, last->tensor.size, plan->counts, NO_EVENTS);
    if (!succeeded(code, "compute an output")) return false;
    for (const Slot *slot = plan->outputs; slot < last; ++slot, ++outputs) {
        outputs->dtype = slot->tensor.dtype;
        outputs->rank = slot->tensor.rank;
        memcpy(outputs->shape, slot->tensor.shape, sizeof outputs->shape);
        EACH(axis, slot->open_axes) outputs->shape[axis->integer] = *count++;
    }
    return true;
}

static bool enqueue_plan(Plan *plan, const nn_tensor *inputs, nn_tensor *outputs, const Piece *piece) {
    for (size_t n = 0; n < plan->input_count; ++n) {
        Slot *slot = plan->inputs + n;
        if (!bind_slot(slot, inputs + n, piece, false) || (slot->is_own_bound && !copy_in(slot, inputs + n, piece)))
            return false;
    }
    for (size_t n = 0; n < plan->output_count; ++n) {
        if (!bind_slot(plan->outputs + n, outputs + n, piece, true)) return false;
    }
    Slot *counts = plan->outputs + plan->output_count;
    if (!bind_own(counts, piece->device)) return false;
    /* Some drivers compile a kernel only now. Other threads' runs should not queue up behind all of that. */
    bool is_stepwise = !plan->is_warm && !piece->is_on_device;
    for (const Launch *launch = plan->launches; launch < plan->launches + plan->launch_count; ++launch) {
        const size_t *size = &launch->global_size, *group = launch->local_size ? &launch->local_size : NULL;
        int32_t code = cl.EnqueueNDRangeKernel(piece->device->queue, launch->kernel, 1, NULL, size, group, NO_EVENTS);
        if (code == 0 && is_stepwise) code = cl.Finish(piece->device->queue);
        if (!succeeded(code, "launch a kernel")) return false;
    }
    plan->is_warm = true;
    if (counts->uses && !read_counts(plan, outputs, piece->device)) return false;
    for (size_t n = 0; n < plan->output_count; ++n) {
        bool is_last = n + 1 == plan->output_count && piece->rows - piece->row <= plan->batch;
        if (plan->outputs[n].is_own_bound && !copy_out(plan->outputs + n, outputs + n, piece, is_last)) return false;
    }
    return true;
}

/* ---- A plan: the steps for one set of input shapes, or for a range of them. Reading it, and preparing it. ---- */

/* A range that a plan serves. The register `target` takes the extent of one axis of one input. */
typedef struct {
    const char *name, *flag;
    nn_extents range; /* Its `high` is one of its extents. */
    size_t target, input, axis;
} Dimension;

/* Its kernels are built, and its memory is taken, when it first runs. */
typedef struct {
    const Json *description;
    const Bundle *bundle;
    Slot *inputs, *outputs; /* The caller's, and then those of the state. */
    size_t size_count, dimension_count;
    Dimension *dimensions;
    Instructions entry;
    Value when;
    Steps steps;

    Mutex lock; /* Guards the slots, the launches and what follows, and keeps a run's commands in order. */
    bool is_prepared, is_warm;
    Pool pool;
    Buffer *arenas; /* One more holds the extents of open axes. */
} Plan;

typedef struct {
    Plan *items;
    size_t count;
    size_t size_count; /* The most registers that any of them has. */
} Plans;

#define EACH_PLAN(plan, plans) for (Plan *plan = (plans)->items; plan < (plans)->items + (plans)->count; ++plan)
#define EACH_DIMENSION(dimension, plan)                                                                             \
    for (const Dimension *dimension = (plan)->dimensions; dimension < (plan)->dimensions + (plan)->dimension_count; \
         ++dimension)

enum { MOST_SIZES = 1 << 24 };

static size_t slot_count(const Plan *plan, Side side) { return plan->bundle->counts[side] + plan->bundle->state_count; }

static nn_extents decode_range(Decoder *decoder, const Json *item) {
    nn_extents range = {member(item, "low")->integer, member(item, "high")->integer, member(item, "step")->integer};
    if (0 <= range.low && range.low <= range.high && range.step > 0)
        range.high -= (range.high - range.low) % range.step;
    else decoder->is_sound = false;
    return range;
}

static bool decode_dimensions(Decoder *decoder, Plan *plan) {
    const Json *list = member(decoder->plan, "dims"), *inputs = member(decoder->plan, "inputs");
    Dimension *next = plan->dimensions = take(decoder->pool, list->count, sizeof *next);
    if (!next) return false;
    plan->dimension_count = list->count;
    EACH(item, list) {
        size_t input = decode_index(decoder, member(item, "input"), inputs->count);
        *next++ = (Dimension){
            .name = member(item, "name")->text,
            .flag = member(item, "flag")->text,
            .range = decode_range(decoder, item),
            .target = decode_index(decoder, member(item, "size"), decoder->size_count),
            .input = place_of(decoder->bundle, INPUTS, input),
            .axis = decode_index(decoder, member(item, "axis"), member(element(inputs, input), "shape")->count),
        };
    }
    return true;
}

/* Format 1 leaves the extents of open axes in one more output. That serves as an arena, from which last steps read
 * them into the last registers. */
static void read_open_axes(Decoder *decoder, Plan *plan) {
    size_t count = open_axis_count(decoder->plan), arena = member(decoder->plan, "arenas")->count;
    size_t number = 0, offset = 0;
    EACH(port, member(decoder->plan, "outputs")) {
        Slot *slot = plan->outputs + place_of(decoder->bundle, OUTPUTS, number++);
        EACH(axis, member(port, "open_axes")) {
            size_t target = plan->size_count - count + offset;
            plan->steps.items[plan->steps.count++] = (Step){.kind = STEP_READ, .as.reading = {target, arena, offset++}};
            slot->extents[axis->integer] = (Value){(int64_t)target, true, true};
            slot->is_live = slot->is_late = true;
        }
    }
}

static bool decode_plan(Decoder *decoder, Plan *plan, const Device *device) {
    const Json *description = decoder->plan, *steps = member(description, "launches");
    size_t open_count = open_axis_count(description);
    plan->size_count = decoder->size_count + open_count;
    plan->steps.items = take(decoder->pool, count_steps(steps, device) + open_count, sizeof(Step));
    if (!plan->steps.items || !decode_dimensions(decoder, plan)) return false;
    if (!decode_instructions(decoder, member(description, "entry"), &plan->entry)) return false;
    if (member(description, "when")->kind != JSON_OTHER)
        plan->when = decode_value(decoder, member(description, "when"));
    if (!(plan->inputs = decode_slots(decoder, INPUTS))) return false;
    if (!decode_steps(decoder, steps, device, &plan->steps)) return false;
    if (!(plan->outputs = decode_slots(decoder, OUTPUTS))) return false;
    read_open_axes(decoder, plan);
    return true;
}

static bool read_plan(Pool *pool, Plan *plan, const Bundle *bundle, const Json *description, const Device *device) {
    uint64_t count = (uint64_t)member(description, "sizes")->integer;
    if (count > MOST_SIZES) return damaged(bundle, "manifest.json");
    Decoder decoder = {pool,  bundle, description, (size_t)count, take(pool, (size_t)count + 1, sizeof(bool)),
                       false, true};
    *plan = (Plan){.description = description, .bundle = bundle};
    if (!decoder.is_late || !decode_plan(&decoder, plan, device)) return false;
    return decoder.is_sound || damaged(bundle, "manifest.json");
}

static bool read_plans(Pool *pool, Plans *plans, const Bundle *bundle, const Device *device) {
    const Json *list = member(bundle->manifest, "plans");
    if (!(plans->items = take(pool, list->count, sizeof *plans->items))) return false;
    EACH(description, list) {
        Plan *plan = plans->items + plans->count;
        if (!read_plan(pool, plan, bundle, description, device)) return false;
        init_mutex(&plan->lock);
        ++plans->count;
        if (plan->size_count > plans->size_count) plans->size_count = plan->size_count;
    }
    return true;
}

/* Undo all or part of prepare_plan. */
static void release_plan(Plan *plan) {
    EACH_STEP(step, plan->steps) {
        if (step->kind != STEP_LAUNCH || !step->as.launch.kernel) continue;
        cl.ReleaseKernel(step->as.launch.kernel);
        step->as.launch.kernel = NULL;
    }
    release_buffers(plan->arenas, member(plan->description, "arenas")->count + 1);
    release_slots(plan->inputs, slot_count(plan, INPUTS));
    release_slots(plan->outputs, slot_count(plan, OUTPUTS));
    drain(&plan->pool);
    plan->arenas = NULL;
    plan->is_prepared = false;
}

static void release_plans(Plans *plans) {
    EACH_PLAN(plan, plans) {
        release_plan(plan);
        free_mutex(&plan->lock);
    }
}

static bool is_constant(const Json *tensor) {
    const char *space = member(tensor, "space")->text;
    return equals(space, "weights") || equals(space, "image");
}

/* The slot that a launch's tensor lies in, or NULL if it lies in the weights or in an arena. */
static Slot *slot_at(const Plan *plan, const Json *tensor) {
    const char *space = member(tensor, "space")->text;
    size_t index = (size_t)member(tensor, "index")->integer;
    Side side = equals(space, "input") ? INPUTS : OUTPUTS;
    if (!equals(space, SIDES[side].one) || index == slot_count(plan, side)) return NULL;
    return (side == INPUTS ? plan->inputs : plan->outputs) + place_of(plan->bundle, side, index);
}

static const Buffer *arena_at(const Plan *plan, const Json *tensor) {
    bool has_open_axes = equals(member(tensor, "space")->text, "output");
    return plan->arenas +
           (has_open_axes ? member(plan->description, "arenas")->count : (size_t)member(tensor, "index")->integer);
}

/* Set a tensor's arguments if they never change, and otherwise note them in its slot. */
static bool bind_place(Plan *plan, Kernel kernel, uint32_t argument, const Json *tensor, const Buffer *weights) {
    int64_t offset = member(tensor, "offset")->integer;
    Slot *slot = slot_at(plan, tensor);
    if (is_constant(tensor)) {
        size_t first = equals(member(tensor, "space")->text, "image") ? plan->bundle->segment_count : 0;
        return set_place(kernel, argument, weights[first + (size_t)member(tensor, "index")->integer].memory, offset);
    }
    if (!slot) return set_place(kernel, argument, arena_at(plan, tensor)->memory, offset);
    Use *use = take(&plan->pool, 1, sizeof *use);
    if (!use) return false;
    *use = (Use){kernel, argument, offset, slot->uses};
    slot->uses = use;
    return true;
}

/* Live scalars start as 0. */
static bool bind_arguments(Plan *plan, Kernel kernel, const Json *launch, const Buffer *weights) {
    uint32_t argument = 0;
    EACH(tensor, member(launch, "tensors")) {
        if (!bind_place(plan, kernel, argument, tensor, weights)) return false;
        argument += 2;
    }
    EACH(scalar, member(launch, "scalars")) {
        if (!set_integer(kernel, argument++, scalar->integer)) return false;
    }
    return true;
}

static bool create_kernel(Launch *launch, const Programs *programs) {
    const char *name = programs->bundle->sources[launch->source].name;
    size_t limit = SIZE_MAX, group = launch->local_size;
    int32_t code;
    launch->kernel = cl.CreateKernel(programs->built[launch->source], name, &code);
    if (!succeeded(code, "create a kernel")) return false;
    cl.GetKernelWorkGroupInfo(launch->kernel, programs->device->id, KERNEL_WORK_GROUP_SIZE, sizeof limit, &limit, NULL);
    if (group > limit && !understates_kernel_limits(programs->device)) {
        fail(NN_DEVICE_ERROR, "kernel %s needs work-groups of %zu, and its limit is %zu: ", name, group, limit);
        return advise_work_group(limit);
    }
    return true;
}

static bool allocate_arenas(Plan *plan, const Device *device) {
    const Json *sizes = member(plan->description, "arenas");
    size_t open_count = open_axis_count(plan->description);
    Buffer *arena = plan->arenas = take(&plan->pool, sizes->count + 1, sizeof *arena);
    if (!arena) return false;
    EACH(size, sizes) {
        if (!allocate(arena++, device, (size_t)size->integer)) return false;
    }
    EACH(number, member(plan->description, "zeroed")) {
        if (number->integer < 0 || (size_t)number->integer >= sizes->count) continue;
        const Buffer *zeroed = plan->arenas + number->integer;
        if (!clear(device, zeroed->memory, 0, zeroed->size)) return false;
    }
    return !open_count || allocate(arena, device, open_count * sizeof(int32_t));
}

/* Give each launch a kernel of its own, provided that the driver allows it its work-groups. */
static bool build_plan(Plan *plan, Programs *programs) {
    size_t *sources = take(&plan->pool, plan->steps.count, sizeof *sources), count = 0;
    if (!sources) return false;
    EACH_STEP(step, plan->steps) {
        if (step->kind == STEP_LAUNCH) sources[count++] = step->as.launch.source;
    }
    if (!build_kernels(programs, sources, count)) return false;
    EACH_STEP(step, plan->steps) {
        if (step->kind == STEP_LAUNCH && !create_kernel(&step->as.launch, programs)) return false;
    }
    return true;
}

static bool bind_plan(Plan *plan, const Buffer *weights) {
    EACH_STEP(step, plan->steps) {
        if (step->kind != STEP_LAUNCH) continue;
        if (!bind_arguments(plan, step->as.launch.kernel, step->description, weights)) return false;
    }
    return true;
}

static bool prepare_plan(Plan *plan, Programs *programs, const Buffer *weights) {
    if (plan->is_prepared) return true;
    lock_mutex(&programs->lock);
    plan->is_prepared =
        build_plan(plan, programs) && allocate_arenas(plan, programs->device) && bind_plan(plan, weights);
    unlock_mutex(&programs->lock);
    if (!plan->is_prepared) release_plan(plan);
    return plan->is_prepared;
}

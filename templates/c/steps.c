/* ---- The steps of a plan: its launches, and those by which the host steers them. ---- */

typedef enum { STEP_LAUNCH, STEP_COMPUTE, STEP_CHECK, STEP_READ, STEP_WHILE } StepKind;

/* An argument of a kernel that is a live value. */
typedef struct {
    uint32_t argument;
    Value value;
    int64_t held; /* By the kernel. */
} Scalar;

/* What a driver compiles a kernel for. */
typedef enum { SMALL_GRID = 1, LARGE_GRID = 2 } Grid;

/* Each launch has a kernel object of its own, so that each can keep its arguments. */
typedef struct {
    size_t source, local_size;
    Scalar *scalars;
    size_t scalar_count;
    Kernel kernel;
    unsigned grids; /* The kinds on which it has been launched. */
} Launch;

/* A part of a message: its text, or if that is NULL, its value. */
typedef struct {
    const char *text;
    Value value;
} Part;

typedef struct {
    Part *parts;
    size_t count;
} Message;

typedef struct {
    size_t target, arena, offset;
} Reading;

typedef struct {
    StepKind kind;
    const Json *description;
    Value value;   /* The global size of a launch, or what a check or a loop tests. */
    size_t length; /* Of a loop's body, whose steps follow it. */
    union {
        Launch launch;
        Instructions instructions;
        Message message;
        Reading reading;
    } as;
} Step;

typedef struct {
    Step *items;
    size_t count;
} Steps;

#define EACH_STEP(step, steps) for (Step *step = (steps).items; step < (steps).items + (steps).count; ++step)

/* Leaves out the bodies of loops. */
#define EACH_OUTER_STEP(step, steps) \
    for (Step *step = (steps).items; step < (steps).items + (steps).count; step += 1 + step->length)

static Steps body_of(Step *loop) { return (Steps){loop + 1, loop->length}; }

/* A chain of single work-items is written for PoCL on a CPU. Any other device runs its links one by one. */
static bool is_taken_apart(const Json *launch, const Device *device) {
    return member(launch, "links")->count && member(launch, "local_size")->integer == 1 && !is_pocl_cpu(device);
}

static size_t count_steps(const Json *list, const Device *device) {
    size_t count = 0;
    EACH(step, list) {
        if (is_taken_apart(step, device)) count += count_steps(member(step, "links"), device);
        else count += 1 + count_steps(member(step, "launches"), device);
    }
    return count;
}

static void check_place(Decoder *decoder, const Json *tensor) {
    const Json *plan = decoder->plan;
    const char *space = member(tensor, "space")->text;
    size_t count = equals(space, "input")     ? member(plan, "inputs")->count
                   : equals(space, "output")  ? member(plan, "outputs")->count + (open_axis_count(plan) > 0)
                   : equals(space, "arena")   ? member(plan, "arenas")->count
                   : equals(space, "weights") ? decoder->bundle->segment_count
                   : equals(space, "image")   ? decoder->bundle->image_count
                                              : 0;
    decode_index(decoder, member(tensor, "index"), count);
}

static bool decode_launch(Decoder *decoder, const Json *item, Step *step) {
    const Json *tensors = member(item, "tensors"), *scalars = member(item, "scalars");
    Launch *launch = &step->as.launch;
    uint32_t argument = 2 * (uint32_t)tensors->count;
    step->kind = STEP_LAUNCH;
    step->value = decode_value(decoder, member(item, "global_size"));
    launch->source = source_number(decoder->bundle, member(item, "kernel")->text);
    launch->local_size = (size_t)member(item, "local_size")->integer;
    decoder->is_sound &= launch->source < decoder->bundle->source_count;
    EACH(tensor, tensors) check_place(decoder, tensor);
    if (!(launch->scalars = take(decoder->pool, scalars->count, sizeof *launch->scalars))) return false;
    EACH(scalar, scalars) {
        Value value = decode_value(decoder, scalar);
        if (value.is_live) launch->scalars[launch->scalar_count++] = (Scalar){argument, value, 0};
        ++argument;
    }
    return true;
}

static bool decode_check(Decoder *decoder, const Json *item, Step *step) {
    const Json *parts = member(item, "message");
    Part *next = take(decoder->pool, parts->count, sizeof *next);
    if (!next) return false;
    step->kind = STEP_CHECK;
    step->value = decode_value(decoder, member(item, "check"));
    step->as.message = (Message){next, parts->count};
    EACH(part, parts) {
        if (part->kind == JSON_STRING) next++->text = part->text;
        else step->value.is_late |= (next++->value = decode_value(decoder, part)).is_late;
    }
    return true;
}

static void decode_reading(Decoder *decoder, const Json *item, Step *step) {
    const Json *tensor = member(item, "tensor");
    Reading *reading = &step->as.reading;
    step->kind = STEP_READ;
    reading->target = decode_index(decoder, member(item, "read"), decoder->size_count);
    reading->arena = decode_index(decoder, member(tensor, "index"), member(decoder->plan, "arenas")->count);
    reading->offset = (size_t)member(tensor, "offset")->integer;
    decoder->is_sound &= equals(member(tensor, "space")->text, "arena");
    decoder->is_late[reading->target] = true;
}

static bool decode_steps(Decoder *decoder, const Json *list, const Device *device, Steps *steps);

static bool decode_loop(Decoder *decoder, const Json *item, const Device *device, Step *step, Steps *steps) {
    bool is_nested = decoder->is_in_loop;
    size_t first = steps->count;
    step->kind = STEP_WHILE;
    step->value = decode_value(decoder, member(item, "while"));
    decoder->is_in_loop = true;
    bool is_read = decode_steps(decoder, member(item, "launches"), device, steps);
    decoder->is_in_loop = is_nested;
    step->length = steps->count - first;
    return is_read;
}

static bool decode_step(Decoder *decoder, const Json *item, const Device *device, Steps *steps) {
    if (is_taken_apart(item, device)) return decode_steps(decoder, member(item, "links"), device, steps);
    Step *step = steps->items + steps->count++;
    step->description = item;
    if (has_member(item, "while")) return decode_loop(decoder, item, device, step, steps);
    if (has_member(item, "check")) return decode_check(decoder, item, step);
    if (has_member(item, "compute")) {
        step->kind = STEP_COMPUTE;
        return decode_instructions(decoder, member(item, "compute"), &step->as.instructions);
    }
    if (!has_member(item, "read")) return decode_launch(decoder, item, step);
    decode_reading(decoder, item, step);
    return true;
}

/* Append to `steps`, which has room for as many as count_steps gives. */
static bool decode_steps(Decoder *decoder, const Json *list, const Device *device, Steps *steps) {
    EACH(item, list) {
        if (!decode_step(decoder, item, device, steps)) return false;
    }
    return true;
}

static bool pass_check(const Step *check, const int64_t *sizes) {
    const Message *message = &check->as.message;
    if (value_of(check->value, sizes) >= 0) return true;
    fail(NN_INPUT_ERROR, "%s", "");
    for (const Part *part = message->parts; part < message->parts + message->count; ++part) {
        if (part->text) explain("%s", part->text);
        else explain("%" PRId64, value_of(part->value, sizes));
    }
    return false;
}

/* Take the steps that need no device, and give the first check that fails. If there is none, every value that is not
 * late is what it will be at the end of a run. */
static const Step *foresee(Steps steps, int64_t *sizes) {
    EACH_OUTER_STEP(step, steps) {
        if (step->kind == STEP_COMPUTE) compute(step->as.instructions, sizes);
        if (step->kind == STEP_CHECK && !step->value.is_late && value_of(step->value, sizes) < 0) return step;
    }
    return NULL;
}

static Grid grid_of(int64_t global_size, const Device *device) {
    return global_size >= POCL_LARGE_GRID && is_pocl_cpu(device) ? LARGE_GRID : SMALL_GRID;
}

static bool launch_kernel(Launch *launch, int64_t global_size, const Piece *piece) {
    const size_t size = (size_t)global_size, *group = launch->local_size ? &launch->local_size : NULL;
    for (Scalar *scalar = launch->scalars; scalar < launch->scalars + launch->scalar_count; ++scalar) {
        int64_t value = value_of(scalar->value, piece->sizes);
        if (value != scalar->held && !set_integer(launch->kernel, scalar->argument, value)) return false;
        scalar->held = value;
    }
    Grid grid = grid_of(global_size, piece->device);
    int32_t code = cl.EnqueueNDRangeKernel(piece->device->queue, launch->kernel, 1, NULL, &size, group, NO_EVENTS);
    /* Some drivers compile a kernel only now. Other threads' runs should not queue up behind all of that. */
    if (code == 0 && !(launch->grids & grid) && !piece->is_on_device) code = cl.Finish(piece->device->queue);
    if (code == 0) launch->grids |= grid;
    return succeeded(code, "launch a kernel");
}

static bool read_size(Reading reading, const Buffer *arenas, const Piece *piece) {
    int32_t value = 0;
    int32_t code = cl.EnqueueReadBuffer(piece->device->queue, arenas[reading.arena].memory, true,
                                        reading.offset * sizeof value, sizeof value, &value, NO_EVENTS);
    piece->sizes[reading.target] = value;
    return succeeded(code, "compute an extent");
}

static bool take_steps(Steps steps, const Buffer *arenas, const Piece *piece) {
    EACH_OUTER_STEP(step, steps) {
        int64_t value = value_of(step->value, piece->sizes);
        bool is_fine = true;
        switch (step->kind) {
        case STEP_LAUNCH:
            is_fine = value <= 0 || launch_kernel(&step->as.launch, value, piece);
            break;
        case STEP_COMPUTE:
            compute(step->as.instructions, piece->sizes);
            break;
        case STEP_CHECK:
            is_fine = pass_check(step, piece->sizes);
            break;
        case STEP_READ:
            is_fine = read_size(step->as.reading, arenas, piece);
            break;
        case STEP_WHILE:
            while (is_fine && value_of(step->value, piece->sizes) > 0)
                is_fine = take_steps(body_of(step), arenas, piece);
        }
        if (!is_fine) return false;
    }
    return true;
}

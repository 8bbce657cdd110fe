/* ---- The public functions. ---- */

struct nn_runner {
    Pool pool;
    Bundle bundle;
    nn_tensor *inputs, *outputs;
    const Device *device;
    Buffer *weights;
    size_t segment_count;
    Programs programs;
    Plans plans;
};

static nn_status status_of(bool has_succeeded) { return has_succeeded ? NN_NO_ERROR : failure.status; }

static bool is_given(const void *pointer, const char *what) {
    return pointer || fail(NN_INPUT_ERROR, "%s is NULL", what);
}

static nn_tensor *read_ports(Pool *pool, const Json *ports) {
    nn_tensor *tensors = take(pool, ports->count, sizeof *tensors), *tensor = tensors;
    if (!tensors) return NULL;
    EACH(port, ports) *tensor++ = describe_port(port, member(port, "shape"));
    return tensors;
}

static bool load(nn_runner *runner, const char *directory, const char *spec, Queue queue) {
    Pool *pool = &runner->pool;
    Bundle *bundle = &runner->bundle;
    if (!read_bundle(pool, bundle, directory) || !(runner->device = open_device(pool, spec, queue))) return false;
    const Json *manifest = bundle->manifest, *plans = member(manifest, "plans");
    if (!check_requirements(runner->device, member(manifest, "requires"))) return unfit(runner->device, manifest);
    runner->segment_count = member(member(manifest, "weights"), "segments")->count;
    runner->programs.device = runner->device;
    runner->programs.bundle = bundle;
    runner->programs.built = take(pool, bundle->source_count, sizeof(Program));
    runner->inputs = read_ports(pool, member(manifest, "inputs"));
    runner->outputs = read_ports(pool, member(manifest, "outputs"));
    runner->weights = take(pool, runner->segment_count, sizeof *runner->weights);
    runner->plans.items = take(pool, plans->count, sizeof *runner->plans.items);
    if (!runner->programs.built || !runner->inputs || !runner->outputs || !runner->weights || !runner->plans.items) {
        return false;
    }
    EACH(plan, plans) {
        if (!read_plan(pool, runner->plans.items + runner->plans.count, bundle, plan)) return false;
        pthread_mutex_init(&runner->plans.items[runner->plans.count++].lock, NULL);
    }
    return load_weights(pool, bundle, runner->device, runner->weights);
}

static bool create(nn_runner **result, const char *directory, const char *spec, Queue queue) {
    Pool pool = {NULL};
    if (!is_given(result, "the place for the runner")) return false;
    *result = NULL;
    nn_runner *runner = is_given(directory, "the bundle's path") ? take(&pool, 1, sizeof *runner) : NULL;
    if (!runner) return false;
    runner->pool = pool;
    pthread_mutex_init(&runner->programs.lock, NULL);
    if (load(runner, directory, spec, queue)) *result = runner;
    else nn_destroy(runner);
    return *result;
}

nn_status nn_create(nn_runner **runner, const char *bundle, const char *device) {
    return status_of(create(runner, bundle, device, NULL));
}

nn_status nn_create_on_queue(nn_runner **runner, const char *bundle, struct _cl_command_queue *queue) {
    if (runner) *runner = NULL;
    return status_of(is_given(queue, "the queue") && create(runner, bundle, NULL, queue));
}

void nn_destroy(nn_runner *runner) {
    if (!runner || (runner->device && is_forked())) return;
    if (runner->device) {
        cl.Finish(runner->device->queue);
        for (size_t n = 0; n < runner->plans.count; ++n) {
            release_plan(runner->plans.items + n);
            pthread_mutex_destroy(&runner->plans.items[n].lock);
        }
        release_programs(&runner->programs);
        release_buffers(runner->weights, runner->segment_count);
        cl.ReleaseCommandQueue(runner->device->queue);
    }
    pthread_mutex_destroy(&runner->programs.lock);
    Pool pool = runner->pool; /* The runner is in it. */
    drain(&pool);
}

size_t nn_input_count(const nn_runner *runner) { return runner ? runner->bundle.input_count : 0; }

size_t nn_output_count(const nn_runner *runner) { return runner ? runner->bundle.output_count : 0; }

const nn_tensor *nn_input(const nn_runner *runner, size_t index) {
    return index < nn_input_count(runner) ? runner->inputs + index : NULL;
}

const nn_tensor *nn_output(const nn_runner *runner, size_t index) {
    return index < nn_output_count(runner) ? runner->outputs + index : NULL;
}

const char *nn_device_name(const nn_runner *runner) { return runner ? runner->device->label : ""; }

const char *nn_device_note(const nn_runner *runner) { return runner ? runner->device->note : ""; }

struct _cl_command_queue *nn_queue(const nn_runner *runner) { return runner ? runner->device->queue : NULL; }

const char *nn_error_message(void) { return failure.message; }

static bool check_type(const nn_tensor *given, const nn_tensor *declared) {
    size_t size;
    if (given->dtype != declared->dtype) {
        const char *actual = DTYPES[(size_t)given->dtype < COUNT(DTYPES) ? given->dtype : 0].name;
        return fail(NN_INPUT_ERROR, "input '%s' must be %s, not %s", declared->name, DTYPES[declared->dtype].name,
                    actual);
    }
    if (given->rank > NN_MAX_RANK || !measure(given, &size)) {
        return fail(NN_INPUT_ERROR, "input '%s' has an open or impossible shape: set each extent", declared->name);
    }
    return true;
}

/* An input or output as one call has it, however many pieces that takes. */
static nn_tensor whole(const Slot *slot, const Service *service) {
    nn_tensor tensor = slot->tensor;
    if (slot->is_batched) tensor.shape[0] = service->rows;
    if (!measure(&tensor, &tensor.size)) tensor.size = SIZE_MAX;
    return tensor;
}

static bool accept_call(const nn_runner *runner, const nn_tensor *inputs, const nn_tensor *outputs, Service *service) {
    if (!is_given(runner, "the runner") || !is_given(outputs, "the array of outputs")) return false;
    if (runner->bundle.input_count && !is_given(inputs, "the array of inputs")) return false;
    for (size_t n = 0; n < runner->bundle.input_count; ++n) {
        if (!check_type(inputs + n, runner->inputs + n)) return false;
    }
    return find_service(&runner->plans, inputs, service);
}

nn_status nn_describe_outputs(const nn_runner *runner, const nn_tensor *inputs, nn_tensor *outputs) {
    Service service;
    if (!accept_call(runner, inputs, outputs, &service)) return failure.status;
    for (size_t n = 0; n < runner->bundle.output_count; ++n) outputs[n] = whole(service.plan->outputs + n, &service);
    return NN_NO_ERROR;
}

/* The bytes that a call touches through one tensor: within a buffer, or on the host if that is NULL. */
typedef struct {
    const char *side, *name;
    Memory buffer;
    uintptr_t start;
    size_t size, room;
} Span;

/* Tensors are numbered through the inputs and on through the outputs. */
static Span span_of(const Service *service, const nn_tensor *inputs, const nn_tensor *outputs, size_t n,
                    bool is_on_device) {
    const Plan *plan = service->plan;
    bool is_read = n < plan->input_count;
    const nn_tensor *given = is_read ? inputs + n : outputs + (n - plan->input_count);
    nn_tensor needed = whole(is_read ? plan->inputs + n : plan->outputs + (n - plan->input_count), service);
    Span span = {is_read ? "input" : "output", needed.name, NULL, 0, needed.size, 0};
    if (is_on_device) {
        span.buffer = given->buffer;
        span.start = given->offset;
    } else {
        span.start = (uintptr_t)given->data;
        span.room = given->data ? given->size : 0;
    }
    return span;
}

static bool check_room(Span span, const Device *device) {
    if (span.size && span.buffer) {
        Context context = NULL;
        size_t size = 0;
        cl.GetMemObjectInfo(span.buffer, MEMORY_CONTEXT, sizeof context, &context, NULL);
        cl.GetMemObjectInfo(span.buffer, MEMORY_SIZE, sizeof size, &size, NULL);
        if (context != device->context) {
            return fail(NN_INPUT_ERROR, "%s '%s' is not in the context of the runner's queue", span.side, span.name);
        }
        span.room = size > span.start ? size - span.start : 0;
    }
    return span.size <= span.room || fail(NN_INPUT_ERROR, "%s '%s' needs %zu bytes, and was given %zu", span.side,
                                          span.name, span.size, span.room);
}

static bool overlap(Span a, Span b) {
    return a.size && b.size && a.buffer == b.buffer && a.start < b.start + b.size && b.start < a.start + a.size;
}

static bool check_memory(const nn_runner *runner, const Service *service, const nn_tensor *inputs,
                         const nn_tensor *outputs, bool is_on_device) {
    size_t first = runner->bundle.input_count;
    for (size_t n = 0; n < first + runner->bundle.output_count; ++n) {
        Span span = span_of(service, inputs, outputs, n, is_on_device);
        if (!check_room(span, runner->device)) return false;
        for (size_t earlier = 0; n >= first && earlier < n; ++earlier) {
            Span other = span_of(service, inputs, outputs, earlier, is_on_device);
            if (overlap(span, other)) {
                return fail(NN_INPUT_ERROR, "output '%s' overlaps %s '%s'", span.name, other.side, other.name);
            }
        }
    }
    return true;
}

static int64_t integer_at(const char *data, nn_dtype dtype) {
    union {
        int32_t int32;
        uint32_t uint32;
        int64_t int64;
    } value = {0};
    memcpy(&value, data, DTYPES[dtype].size);
    if (dtype == NN_UINT64 && value.int64 < 0) return INT64_MAX;
    return dtype == NN_INT32 ? value.int32 : dtype == NN_UINT32 ? value.uint32 : value.int64;
}

/* Kernels with no 64-bit integers are exact only within a range. An input on the device has to be read back. */
static bool check_range(const Slot *slot, const nn_tensor *input, const Piece *piece) {
    if (!slot->range->count) return true;
    int64_t low = element(slot->range, 0)->integer, high = element(slot->range, 1)->integer;
    Window window = window_of(slot, input, piece);
    if (!window.size) return true;
    Pool pool = {NULL};
    char *data = piece->is_on_device ? take(&pool, window.size, 1) : window.data;
    bool is_fine = data;
    if (is_fine && piece->is_on_device) {
        Queue queue = piece->device->queue;
        int32_t code = cl.EnqueueReadBuffer(queue, input->buffer, true, window.offset, window.size, data, NO_EVENTS);
        is_fine = succeeded(code, "read an input");
    }
    for (size_t at = 0; is_fine && at < window.size; at += DTYPES[input->dtype].size) {
        int64_t value = integer_at(data + at, input->dtype);
        if (value < low || value > high) {
            fail(NN_INPUT_ERROR, "input '%s' must lie between %" PRId64 " and %" PRId64, slot->tensor.name, low, high);
            is_fine = explain(", because the bundle's target has no 64-bit integers");
        }
    }
    drain(&pool);
    return is_fine;
}

static bool execute(nn_runner *runner, const nn_tensor *inputs, nn_tensor *outputs, bool is_on_device) {
    Service service;
    if (!refuse_fork() || !accept_call(runner, inputs, outputs, &service)) return false;
    if (!check_memory(runner, &service, inputs, outputs, is_on_device)) return false;
    const Device *device = runner->device;
    bool is_fine = true;
    for (Piece piece = {device, 0, service.rows, is_on_device}; is_fine && piece.row < piece.rows;) {
        Plan *plan = next_plan(&runner->plans, &service, piece.rows - piece.row);
        for (size_t n = 0; is_fine && n < plan->input_count; ++n) {
            is_fine = check_range(plan->inputs + n, inputs + n, &piece);
        }
        pthread_mutex_lock(&plan->lock); /* Plans share no memory that they write, so the others stay free. */
        is_fine = is_fine && prepare_plan(plan, &runner->programs, runner->weights) &&
                  enqueue_plan(plan, inputs, outputs, &piece);
        pthread_mutex_unlock(&plan->lock);
        piece.row += plan->batch;
    }
    /* Wait after a failure too: copies that are already queued refer to the caller's memory. */
    int32_t code = is_on_device ? cl.Flush(device->queue) : cl.Finish(device->queue);
    return is_fine ? succeeded(code, "run the model") : unfit(device, runner->bundle.manifest);
}

nn_status nn_run(nn_runner *runner, const nn_tensor *inputs, nn_tensor *outputs) {
    return status_of(execute(runner, inputs, outputs, false));
}

nn_status nn_enqueue(nn_runner *runner, const nn_tensor *inputs, nn_tensor *outputs) {
    return status_of(execute(runner, inputs, outputs, true));
}

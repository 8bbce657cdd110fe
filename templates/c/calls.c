/* ---- One call: checking what it is given, and running the plans that serve it. ---- */

struct nn_runner {
    Pool pool;
    Bundle bundle;
    nn_tensor *inputs, *outputs;
    Device *device;
    Weights weights;
    Programs programs;
    Plans plans;
    Language language;
    Mutex spare_lock;
    nn_state *spare;   /* For calls that bring no state. The first of them makes it. */
    void *idle;        /* The nn_state for a generation that brings none. */
    size_t references; /* The caller's, and one for each of its states. */
};

typedef struct {
    nn_runner *runner;
    nn_state *state; /* NULL if the model keeps none. */
    const nn_tensor *inputs;
    nn_tensor *outputs;
    bool is_on_device;
} Call;

static bool is_given(const void *pointer, const char *what) {
    return pointer || fail(NN_INPUT_ERROR, "%s is NULL", what);
}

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

static bool check_owner(const nn_runner *runner, const nn_state *state) {
    return !state || state->runner == runner || fail(NN_INPUT_ERROR, "the state belongs to another runner");
}

static bool check_arguments(const nn_runner *runner, const nn_state *state, const nn_tensor *inputs,
                            const nn_tensor *outputs) {
    if (!is_given(runner, "the runner") || !check_owner(runner, state)) return false;
    if (runner->bundle.counts[OUTPUTS] && !is_given(outputs, "the array of outputs")) return false;
    if (runner->bundle.counts[INPUTS] && !is_given(inputs, "the array of inputs")) return false;
    for (size_t n = 0; n < runner->bundle.counts[INPUTS]; ++n) {
        if (!check_type(inputs + n, runner->inputs + n)) return false;
    }
    return true;
}

/* Find the run that starts at `row`, and all that can be known of it without the device. */
static bool settle(const Request *request, int64_t row, Service *service) {
    *service = find_service(request, row);
    if (!service->plan) return refuse_request(request);
    const Step *failed = service->plan->size_count ? foresee(service->plan->steps, request->sizes) : NULL;
    return !failed || pass_check(failed, request->sizes);
}

/* Settle the first run, with registers from `pool`. */
static bool accept_request(Pool *pool, Request *request, Service *service) {
    size_t count = request->plans->size_count;
    return (!count || (request->sizes = take(pool, count, sizeof *request->sizes))) && settle(request, 0, service);
}

/* Give `tensor` the type and shape of an output, however many runs the call takes. */
static bool shape_whole(const Slot *slot, const Service *service, const int64_t *sizes, bool has_ended,
                        nn_tensor *tensor) {
    if (!shape_slot(slot, sizes, has_ended, tensor)) return false;
    if (slot->is_batched && service->batch != ALL_ROWS) tensor->shape[0] = service->rows;
    return true;
}

/* The same and its name, before the call. Its size is the room that it needs. */
static bool describe_whole(const Slot *slot, const Service *service, const int64_t *sizes, nn_tensor *tensor) {
    *tensor = (nn_tensor){.name = slot->tensor.name};
    if (!shape_whole(slot, service, sizes, false, tensor)) return false;
    if (!measure(tensor, &tensor->size)) tensor->size = SIZE_MAX;
    return true;
}

/* The bytes that a call touches through one tensor: within a buffer, or on the host if that is NULL. */
typedef struct {
    const char *side, *name;
    Memory buffer;
    uintptr_t start;
    size_t size, room;
} Span;

/* Tensors are numbered through the inputs and on through the outputs. */
static bool find_span(const Call *call, const Service *service, const int64_t *sizes, size_t n, Span *span) {
    size_t count = call->runner->bundle.counts[INPUTS];
    const nn_tensor *given = n < count ? call->inputs + n : call->outputs + (n - count);
    nn_tensor needed;
    if (n < count) {
        *span = (Span){.side = "input", .name = call->runner->inputs[n].name};
        measure(given, &span->size);
    } else {
        if (!describe_whole(service->plan->outputs + (n - count), service, sizes, &needed)) return false;
        *span = (Span){.side = "output", .name = needed.name, .size = needed.size};
    }
    if (call->is_on_device) {
        span->buffer = given->buffer;
        span->start = given->offset;
    } else {
        span->start = (uintptr_t)given->data;
        span->room = given->data ? given->size : 0;
    }
    return true;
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

static bool check_memory(Pool *pool, const Call *call, const Service *service, const int64_t *sizes) {
    size_t first = call->runner->bundle.counts[INPUTS], count = first + call->runner->bundle.counts[OUTPUTS];
    Span *spans = take(pool, count, sizeof *spans);
    if (!spans) return false;
    for (Span *span = spans; span < spans + count; ++span) {
        if (!find_span(call, service, sizes, (size_t)(span - spans), span)) return false;
        if (!check_room(*span, call->runner->device)) return false;
        for (const Span *other = spans; span >= spans + first && other < span; ++other) {
            if (overlap(*span, *other)) {
                return fail(NN_INPUT_ERROR, "output '%s' overlaps %s '%s'", span->name, other->side, other->name);
            }
        }
    }
    return true;
}

static bool feed_inputs(Plan *plan, const nn_tensor *inputs, const Piece *piece) {
    for (size_t n = 0; n < plan->bundle->counts[INPUTS]; ++n) {
        Slot *slot = plan->inputs + n;
        Window window;
        if (!find_window(slot, inputs + n, piece, &window) || !check_range(slot, window, piece->device)) return false;
        if (!bind_slot(slot, inputs + n, piece, false)) return false;
        if (is_own_bound(slot) && !copy_in(slot, window, piece->device)) return false;
    }
    return true;
}

/* Each copy is enqueued once the next has been found, so that the last of the call can block. */
static bool fetch_outputs(const Plan *plan, const nn_tensor *outputs, const Piece *piece) {
    const Slot *waiting = NULL;
    Window window, pending = {NULL, NULL, 0, 0, 0};
    for (size_t n = 0; n < plan->bundle->counts[OUTPUTS]; ++n) {
        if (!is_own_bound(plan->outputs + n)) continue;
        if (!find_window(plan->outputs + n, outputs + n, piece, &window)) return false;
        if (!window.size) continue;
        if (waiting && !copy_out(waiting, pending, piece->device, false)) return false;
        waiting = plan->outputs + n;
        pending = window;
    }
    return !waiting || copy_out(waiting, pending, piece->device, is_last(piece));
}

/* The registers come with the shapes of the outputs, and are set back to the plan's entry for its steps. */
static bool enqueue_plan(Plan *plan, const Call *call, const Request *request, const Piece *piece) {
    for (size_t n = 0; n < plan->bundle->counts[OUTPUTS]; ++n) {
        if (!bind_slot(plan->outputs + n, call->outputs + n, piece, true)) return false;
    }
    enter(request, plan, piece->batch);
    if (!feed_inputs(plan, call->inputs, piece) || (call->state && !feed_kept(plan, call->state, piece))) return false;
    return take_steps(plan->steps, plan->arenas, piece) && fetch_outputs(plan, call->outputs, piece);
}

/* `service` is for the first run, and is left as that of the last, with its registers. */
static bool enqueue_pieces(const Call *call, const Request *request, Service *service) {
    nn_runner *runner = call->runner;
    if (service->rows == 0) return true;
    for (int64_t row = 0;;) {
        Piece piece = {runner->device, call->is_on_device, request->sizes, row, service->rows, service->batch};
        Plan *plan = service->plan;
        lock_mutex(&plan->lock); /* Plans share no memory that they write, so the others stay free. */
        bool is_fine =
            prepare_plan(plan, &runner->programs, runner->weights.buffers) && enqueue_plan(plan, call, request, &piece);
        unlock_mutex(&plan->lock);
        if (!is_fine || is_last(&piece)) return is_fine;
        if (!settle(request, row += piece.batch, service)) return false;
    }
}

static bool run_request(const Call *call, const Request *request, Service service) {
    const nn_runner *runner = call->runner;
    bool is_fine = enqueue_pieces(call, request, &service);
    /* Wait after a failure too: copies that are already queued refer to the caller's memory. */
    int32_t code = call->is_on_device ? cl.Flush(runner->device->queue) : cl.Finish(runner->device->queue);
    if (!is_fine) return unfit(runner->device, runner->bundle.manifest);
    if (!succeeded(code, "run the model")) return false;
    for (size_t n = 0; runner->plans.size_count && n < runner->bundle.counts[OUTPUTS]; ++n) {
        if (!shape_whole(service.plan->outputs + n, &service, request->sizes, true, call->outputs + n)) return false;
    }
    return !call->state || advance(call->state, service.plan, request->sizes);
}

static bool serve(const Call *call) {
    Pool pool = {NULL};
    Request request = {&call->runner->plans, call->inputs, call->state, NULL};
    Service service;
    bool is_done = accept_request(&pool, &request, &service) && check_memory(&pool, call, &service, request.sizes) &&
                   run_request(call, &request, service);
    drain(&pool);
    return is_done;
}

/* The runner's own state, as if it were new. Called with its lock held. */
static nn_state *renew_spare(nn_runner *runner) {
    if (!runner->spare && !(runner->spare = start_afresh(&runner->bundle, &runner->language, runner->device, 0))) {
        unfit(runner->device, runner->bundle.manifest);
        return NULL;
    }
    forget(runner->spare);
    return runner->spare;
}

static bool execute(Call call, bool (*serves)(const Call *)) {
    if (!refuse_fork() || !check_arguments(call.runner, call.state, call.inputs, call.outputs)) return false;
    if (!call.runner->bundle.state_count) {
        call.state = NULL;
        return serves(&call);
    }
    Mutex *lock = call.state ? &call.state->lock : &call.runner->spare_lock;
    lock_mutex(lock);
    bool is_done = (call.state || (call.state = renew_spare(call.runner))) && serves(&call);
    unlock_mutex(lock);
    return is_done;
}

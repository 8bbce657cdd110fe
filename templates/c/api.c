/* ---- The public functions. ---- */

static nn_status status_of(bool has_succeeded) { return has_succeeded ? NN_NO_ERROR : failure.status; }

/* Those that callers see come first. */
static nn_tensor *read_ports(Pool *pool, const Bundle *bundle, Side side) {
    const Json *ports = member(bundle->manifest, SIDES[side].list);
    nn_tensor *tensors = take(pool, ports->count, sizeof *tensors);
    size_t number = 0;
    if (!tensors) return NULL;
    EACH(port, ports) tensors[place_of(bundle, side, number++)] = describe_port(port, member(port, "shape"));
    return tensors;
}

/* The assembler may have found another model's image of the same name. */
static bool read_embedded(Pool *pool, Bundle *bundle) {
    if (!EMBEDDED.data) return fail(NN_INPUT_ERROR, "the bundle's path is NULL, and it was compiled without --embed");
    if (!open_image(pool, &bundle->files, EMBEDDED) || !read_bundle(pool, bundle)) return false;
    return member(bundle->manifest, "checksum")->integer == EMBEDDED_CHECKSUM ||
           fail(NN_BUNDLE_ERROR, "the library holds the image of another bundle: build it again, with its own");
}

static bool read_chosen(Pool *pool, Bundle *bundle, const nn_options *options) {
    Bytes image = {options->image, options->image_size};
    if (!image.data && !image.size) {
        if (!options->bundle) return read_embedded(pool, bundle);
        return open_folder(pool, &bundle->files, options->bundle) && read_bundle(pool, bundle);
    }
    if (options->bundle) return fail(NN_INPUT_ERROR, "give a bundle's folder or an image, not both");
    return is_given(image.data, "the image") && open_image(pool, &bundle->files, image) && read_bundle(pool, bundle);
}

static bool load(nn_runner *runner, const nn_options *options) {
    Pool *pool = &runner->pool;
    Bundle *bundle = &runner->bundle;
    Programs *programs = &runner->programs;
    if (options->device && options->queue) return fail(NN_INPUT_ERROR, "give a device or a queue, not both");
    if (!read_chosen(pool, bundle, options)) return false;
    programs->bundle = bundle;
    programs->cache = cache_directory(pool, options->cache);
    programs->device = runner->device = open_device(pool, options->device, options->queue, programs);
    if (!runner->device) return false;
    programs->built = take(pool, bundle->source_count, sizeof(Program));
    if (!programs->built || !open_prebuilt(pool, programs) || !choose_form(runner, options->form)) return false;
    runner->inputs = read_ports(pool, bundle, INPUTS);
    runner->outputs = read_ports(pool, bundle, OUTPUTS);
    return runner->inputs && runner->outputs;
}

nn_status nn_create_with_options(nn_runner **result, const nn_options *options) {
    Pool pool = {NULL};
    if (!is_given(result, "the place for the runner")) return failure.status;
    *result = NULL;
    nn_runner *runner = is_given(options, "the pointer to the options") ? take(&pool, 1, sizeof *runner) : NULL;
    if (!runner) return failure.status;
    runner->pool = pool;
    runner->references = 1;
    init_mutex(&runner->programs.lock);
    init_mutex(&runner->spare_lock);
    if (load(runner, options)) *result = runner;
    else nn_destroy(runner);
    return status_of(*result != NULL);
}

nn_status nn_create(nn_runner **runner, const char *bundle, const char *device) {
    return nn_create_with_options(runner, &(nn_options){.bundle = bundle, .device = device});
}

nn_status nn_create_on_queue(nn_runner **runner, const char *bundle, struct _cl_command_queue *queue) {
    if (runner) *runner = NULL;
    if (!is_given(queue, "the queue")) return failure.status;
    return nn_create_with_options(runner, &(nn_options){.bundle = bundle, .queue = queue});
}

/* Nothing that uses it may still be queued. */
static void let_go(nn_runner *runner) {
    if (add_atomically(&runner->references, -1)) return;
    if (runner->spare) discard(runner->spare);
    if (runner->idle) discard(runner->idle);
    if (runner->device) {
        release_form(runner);
        release_programs(&runner->programs);
        cl.ReleaseCommandQueue(runner->device->queue);
    }
    free_mutex(&runner->programs.lock);
    free_mutex(&runner->spare_lock);
    Pool pool = runner->pool; /* The runner is in it. */
    drain(&pool);
}

void nn_destroy(nn_runner *runner) {
    if (!runner || (runner->device && is_forked())) return;
    if (runner->device) finish(runner->device->queue);
    let_go(runner);
}

size_t nn_input_count(const nn_runner *runner) { return runner ? runner->bundle.counts[INPUTS] : 0; }

size_t nn_output_count(const nn_runner *runner) { return runner ? runner->bundle.counts[OUTPUTS] : 0; }

const nn_tensor *nn_input(const nn_runner *runner, size_t index) {
    return index < nn_input_count(runner) ? runner->inputs + index : NULL;
}

const nn_tensor *nn_output(const nn_runner *runner, size_t index) {
    return index < nn_output_count(runner) ? runner->outputs + index : NULL;
}

size_t nn_shape_set_count(const nn_runner *runner) {
    size_t count = 0;
    if (runner && runner->language.context) return 1;
    while (runner && shape_set(&runner->plans, count)) ++count;
    return count;
}

nn_extents nn_served_extents(const nn_runner *runner, size_t set, size_t input, size_t axis) {
    if (runner && runner->language.context) {
        return set || input || axis > 1 ? UNSTATED : (nn_extents){1, axis ? (int64_t)runner->language.context : 1, 1};
    }
    const Plan *plan = input < nn_input_count(runner) ? shape_set(&runner->plans, set) : NULL;
    return plan && axis < plan->inputs[input].tensor.rank ? served_along(plan, input, axis) : UNSTATED;
}

const char *nn_device_name(const nn_runner *runner) { return runner ? runner->device->label : ""; }

const char *nn_device_note(const nn_runner *runner) { return runner ? runner->device->note : ""; }

const char *nn_form_name(const nn_runner *runner) {
    return runner ? member(runner->bundle.manifest, "name")->text : "";
}

struct _cl_command_queue *nn_queue(const nn_runner *runner) { return runner ? runner->device->queue : NULL; }

const char *nn_error_message(void) { return failure.message; }

static bool describe(const nn_runner *runner, const nn_state *state, const nn_tensor *inputs, nn_tensor *outputs) {
    if (runner->language.context) return describe_logits(runner, state, inputs, outputs);
    Pool pool = {NULL};
    Request request = {&runner->plans, inputs, state, NULL};
    Service service;
    bool is_fine = accept_request(&pool, &request, &service);
    for (size_t n = 0; is_fine && n < runner->bundle.counts[OUTPUTS]; ++n) {
        is_fine = describe_whole(service.plan->outputs + n, &service, request.sizes, outputs + n);
    }
    drain(&pool);
    return is_fine;
}

nn_status nn_describe_outputs(const nn_runner *runner, const nn_tensor *inputs, nn_tensor *outputs) {
    return nn_describe_outputs_with_state(runner, NULL, inputs, outputs);
}

nn_status nn_run(nn_runner *runner, const nn_tensor *inputs, nn_tensor *outputs) {
    return nn_run_with_state(runner, NULL, inputs, outputs);
}

nn_status nn_enqueue(nn_runner *runner, const nn_tensor *inputs, nn_tensor *outputs) {
    return nn_enqueue_with_state(runner, NULL, inputs, outputs);
}

nn_status nn_describe_outputs_with_state(const nn_runner *runner, nn_state *state, const nn_tensor *inputs,
                                         nn_tensor *outputs) {
    if (!check_arguments(runner, state, inputs, outputs) || (state && !refuse_fork())) return failure.status;
    if (state) lock_mutex(&state->lock);
    bool is_described = describe(runner, state, inputs, outputs);
    if (state) unlock_mutex(&state->lock);
    return status_of(is_described);
}

static nn_status make_call(Call call) {
    return status_of(execute(call, call.runner && call.runner->language.context ? serve_ids : serve));
}

nn_status nn_run_with_state(nn_runner *runner, nn_state *state, const nn_tensor *inputs, nn_tensor *outputs) {
    return make_call((Call){runner, state, inputs, outputs, false});
}

nn_status nn_enqueue_with_state(nn_runner *runner, nn_state *state, const nn_tensor *inputs, nn_tensor *outputs) {
    return make_call((Call){runner, state, inputs, outputs, true});
}

nn_status nn_generate(nn_runner *runner, nn_state *state, const int64_t *ids, size_t count,
                      const nn_generation *settings, nn_token_callback *callback, void *user) {
    static const nn_generation usual = NN_DEFAULT_GENERATION;
    return status_of(generate(runner, state, ids, count, settings ? settings : &usual, callback, user));
}

nn_status nn_create_state(nn_state **state, nn_runner *runner, uint64_t seed) {
    if (!is_given(state, "the place for the state")) return failure.status;
    *state = NULL;
    if (!is_given(runner, "the runner") || !refuse_fork()) return failure.status;
    if (!(*state = start_afresh(&runner->bundle, &runner->language, runner->device, seed))) {
        return status_of(unfit(runner->device, runner->bundle.manifest));
    }
    add_atomically(&runner->references, 1);
    (*state)->runner = runner;
    return NN_NO_ERROR;
}

nn_status nn_copy_state(nn_state **copy, nn_state *state) {
    if (copy) *copy = NULL;
    if (!is_given(state, "the state") || nn_create_state(copy, state->runner, state->seed)) return failure.status;
    lock_mutex(&state->lock);
    bool is_copied = copy_kept(*copy, state, state->runner->device);
    unlock_mutex(&state->lock);
    if (is_copied) return NN_NO_ERROR;
    nn_destroy_state(*copy);
    *copy = NULL;
    return failure.status;
}

void nn_reset_state(nn_state *state) {
    if (!state || is_forked()) return;
    lock_mutex(&state->lock);
    forget(state);
    unlock_mutex(&state->lock);
}

void nn_destroy_state(nn_state *state) {
    if (!state || is_forked()) return;
    nn_runner *runner = state->runner;
    finish(runner->device->queue);
    discard(state);
    let_go(runner);
}

nn_status nn_warm_up(nn_runner *runner) {
    return status_of(is_given(runner, "the runner") && refuse_fork() && warm_plans(runner));
}

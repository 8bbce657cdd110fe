/* ---- Choosing among a bundle's forms: the first that suits the device, builds on it and passes its checks. ---- */

static bool suits(const Device *device, const Json *wanted) {
    uint64_t type = type_named(member(wanted, "type")->text);
    uint64_t fast_memory = device->local_mem_type == LOCAL_MEMORY_OWN ? device->local_mem_size : 0;
    return (!type || device->type & type) && (uint64_t)member(wanted, "local_memory")->integer <= fast_memory;
}

/* The plan leaves its product in its last arena. */
static bool compare_product(Pool *pool, const Plan *plan, const Json *check, const Device *device) {
    size_t count = member(plan->description, "arenas")->count;
    if (!count || plan->size_count) return damaged(plan->bundle, "manifest.json");
    const Buffer *arena = plan->arenas + count - 1;
    void *product = take(pool, arena->size, 1);
    if (!product || !take_steps(plan->steps, plan->arenas, &(Piece){.device = device})) return false;
    int32_t code = cl.EnqueueReadBuffer(device->queue, arena->memory, true, 0, arena->size, product, NO_EVENTS);
    if (!succeeded(code, "compute a known product")) return false;
    return extend_crc(0, product, arena->size) == member(check, "crc32")->integer ||
           fail(NN_DEVICE_ERROR, FORMS_WRONG, member(check, "subject")->text);
}

/* The manifest describes one as it does the model, so it is read as a bundle of its own that shares the kernels. */
static bool run_check(nn_runner *runner, const Json *check) {
    Pool pool = {NULL};
    Bundle own = runner->bundle;
    Plans plans = {NULL, 0, 0};
    Weights operands = {.buffers = NULL};
    own.manifest = check;
    count_ports(&own);
    count_weights(&own);
    bool is_sound = is_consistent(&own) && !own.counts[INPUTS] && !own.counts[OUTPUTS] && !own.state_count;
    bool has_passed = (is_sound || damaged(&own, "manifest.json")) && read_plans(&pool, &plans, &own, runner->device) &&
                      load_weights(&pool, &operands, &own, runner->device) &&
                      prepare_plan(plans.items, &runner->programs, operands.buffers) &&
                      compare_product(&pool, plans.items, check, runner->device);
    finish(runner->device->queue);
    release_plans(&plans);
    release_weights(&operands, &own);
    drain(&pool);
    return has_passed;
}

static bool build_each(Plans *plans, Programs *programs) {
    EACH_PLAN(plan, plans) {
        bool is_built = build_plan(plan, programs);
        release_plan(plan);
        if (!is_built) return false;
    }
    return true;
}

/* A driver tells a kernel's own limit only once it has built it, and by a plan's first call it is too late. */
static bool build_every_plan(nn_runner *runner) {
    bool is_built = build_each(&runner->plans, &runner->programs);
    EACH_SAMPLER(sampler, &runner->language) is_built = is_built && build_each(&sampler->plans, &runner->programs);
    return is_built;
}

static bool load_form(nn_runner *runner, const Json *whole, const Json *form, bool can_give_way) {
    Pool *pool = &runner->pool;
    Bundle *bundle = &runner->bundle;
    const Device *device = runner->device;
    const Json *manifest = overlaid(pool, whole, form);
    if (!manifest) return false;
    const Json *needs = member(bundle->manifest = manifest, "requires");
    count_ports(bundle);
    count_weights(bundle);
    if (!is_consistent(bundle)) return damaged(bundle, "manifest.json");
    if (!check_requirements(device, needs)) return false;
    EACH(check, member(form, "checks")) {
        if (!run_check(runner, check)) return false;
    }
    if (!read_plans(pool, &runner->plans, bundle, device) || !read_language(pool, &runner->language, bundle, device))
        return false;
    bool may_be_limited = member(needs, "work_group")->integer > 1 && !understates_kernel_limits(device);
    if (can_give_way && may_be_limited && !build_every_plan(runner)) return false;
    return load_weights(pool, &runner->weights, bundle, device);
}

/* Undo all or part of load_form. Nothing that uses it may still be queued. */
static void release_form(nn_runner *runner) {
    release_plans(&runner->plans);
    EACH_SAMPLER(sampler, &runner->language) release_plans(&sampler->plans);
    release_weights(&runner->weights, &runner->bundle);
    runner->plans = (Plans){NULL, 0, 0};
    runner->language = (Language){.context = 0};
}

/* Give the first line of the latest failure as the reason. */
static bool note_skipped(Pool *pool, Device *device, const Json *form) {
    char *reason = failure.message, *end = reason + strcspn(reason, "\n");
    *(end > reason && end[-1] == ':' ? end - 1 : end) = '\0';
    const char *name = member(form, "name")->text;
    const char *note = compose(pool, "%s" FORMS_SKIPPED "\n", device->note, name, device->label, reason);
    if (note) device->note = note;
    return note;
}

static bool no_such_form(const Json *forms, const char *name) {
    fail(NN_BUNDLE_ERROR, FORMS_NO_MATCH "%s", name, forms->count ? "" : FORMS_NO_CHOICE);
    EACH(form, forms) explain("%s%s", member(form, "name")->text, form->next ? ", " : "");
    return false;
}

/* The form that is asked for, or else the first of those that suit the device to load, or else the last. */
static bool choose_form(nn_runner *runner, const char *name) {
    const Json *whole = runner->bundle.manifest, *forms = member(whole, "forms"), *form = forms->first;
    if (!name || !*name) name = forms->count ? setting(&runner->pool, FORMS_VARIABLE) : NULL;
    while (name && form && !equals(member(form, "name")->text, name)) form = form->next;
    if (name && !form) return no_such_form(forms, name);
    for (; !name && form && form->next; form = form->next) {
        if (!suits(runner->device, member(form, "suits"))) continue;
        if (load_form(runner, whole, form, true)) return true;
        if (failure.status != NN_DEVICE_ERROR || !note_skipped(&runner->pool, runner->device, form)) return false;
        release_form(runner);
    }
    if (load_form(runner, whole, form ? form : &JSON_ABSENT, false)) return true;
    return unfit(runner->device, runner->bundle.manifest);
}

/* ---- Launching every kernel once, as some drivers finish compiling a kernel only then. ---- */

/* A rehearsal is a run on zeros that also launches what a run would skip, and goes through each loop once. Kernels are
 * safe only with extents that have passed their checks, so one that fails ends the rehearsal, and the next tries
 * others: first larger inputs, and then 0 or 1 in place of what the data give. */
typedef struct {
    Plan *plan;
    Piece piece;
    int64_t scale;   /* Each dimension but a batch takes its nearest extent to this. */
    int64_t assumed; /* What every read gives, unless it is AS_READ. */
    bool is_cut_short;
} Rehearsal;

enum { AS_READ = -1 };

static bool is_warm(Steps steps) {
    EACH_STEP(step, steps) {
        if (step->kind == STEP_LAUNCH && !step->as.launch.is_warm) return false;
    }
    return true;
}

static bool rehearse_steps(Rehearsal *rehearsal, Steps steps);

/* One that a run would not enter leaves no trace on the rest. */
static bool rehearse_loop(Rehearsal *rehearsal, Step *loop) {
    Rehearsal aside = *rehearsal;
    size_t count = rehearsal->plan->size_count;
    if (value_of(loop->value, rehearsal->piece.sizes) > 0) return rehearse_steps(rehearsal, body_of(loop));
    if (is_warm(body_of(loop))) return true;
    Pool pool = {NULL};
    aside.piece.sizes = take(&pool, count, sizeof *aside.piece.sizes);
    if (aside.piece.sizes) memcpy(aside.piece.sizes, rehearsal->piece.sizes, count * sizeof *aside.piece.sizes);
    bool is_fine = aside.piece.sizes && rehearse_steps(&aside, body_of(loop));
    drain(&pool);
    return is_fine;
}

static bool rehearse_step(Rehearsal *rehearsal, Step *step) {
    const Piece *piece = &rehearsal->piece;
    int64_t value = value_of(step->value, piece->sizes);
    if (step->kind == STEP_WHILE) return rehearse_loop(rehearsal, step);
    if (step->kind == STEP_LAUNCH && value <= 0 && !step->as.launch.is_warm) {
        return launch_kernel(&step->as.launch, step->as.launch.local_size ? (int64_t)step->as.launch.local_size : 1,
                             piece);
    }
    if (step->kind == STEP_CHECK) rehearsal->is_cut_short = value < 0;
    else if (step->kind == STEP_READ && rehearsal->assumed != AS_READ)
        piece->sizes[step->as.reading.target] = rehearsal->assumed;
    else return take_steps((Steps){step, 1}, rehearsal->plan->arenas, piece);
    return true;
}

static bool rehearse_steps(Rehearsal *rehearsal, Steps steps) {
    EACH_OUTER_STEP(step, steps) {
        if (rehearsal->is_cut_short) break;
        if (!rehearse_step(rehearsal, step)) return false;
    }
    return true;
}

static void enter_at_scale(const Plan *plan, int64_t scale, int64_t *sizes) {
    for (size_t n = 0; n < plan->size_count; ++n) sizes[n] = 0;
    EACH_DIMENSION(dimension, plan)
        sizes[dimension->target] = nearest(dimension->range, is_batch(plan, dimension) ? 1 : scale);
    compute(plan->entry, sizes);
}

static bool rehearse(Rehearsal rehearsal, nn_state *state) {
    Plan *plan = rehearsal.plan;
    enter_at_scale(plan, rehearsal.scale, rehearsal.piece.sizes);
    if (foresee(plan->steps, rehearsal.piece.sizes)) return true;
    enter_at_scale(plan, rehearsal.scale, rehearsal.piece.sizes);
    return bind_kept(plan, state, &rehearsal.piece) && rehearse_steps(&rehearsal, plan->steps);
}

static bool bind_zeros(Plan *plan, const Device *device) {
    for (Slot *slot = plan->inputs; slot < plan->inputs + plan->bundle->counts[INPUTS]; ++slot) {
        if (!bind_own(slot, device) || (slot->uses && !clear(device, slot->own.memory, 0, slot->tensor.size)))
            return false;
    }
    for (Slot *slot = plan->outputs; slot < plan->outputs + plan->bundle->counts[OUTPUTS]; ++slot) {
        if (!bind_own(slot, device)) return false;
    }
    return true;
}

static bool warm_plan(Plan *plan, nn_state *state, Piece piece) {
    int64_t largest = 1;
    EACH_DIMENSION(dimension, plan) {
        if (!is_batch(plan, dimension) && dimension->range.high > largest) largest = dimension->range.high;
    }
    if (!bind_zeros(plan, piece.device)) return false;
    for (int64_t assumed = AS_READ; assumed <= 1; ++assumed) {
        for (int64_t scale = 1; !is_warm(plan->steps); scale = operate(OPERATION_MUL, scale, 2)) {
            if (!rehearse((Rehearsal){plan, piece, scale, assumed, false}, state)) return false;
            if (scale >= largest) break;
        }
    }
    return true;
}

static bool warm_plans(nn_runner *runner) {
    Pool pool = {NULL};
    Piece piece = {runner->device, false,   take(&pool, runner->plans.size_count, sizeof(int64_t)), 0,
                   ALL_ROWS,       ALL_ROWS};
    nn_state *state = piece.sizes ? start_afresh(&runner->bundle, runner->device, 0) : NULL;
    bool is_fine = state;
    EACH_PLAN(plan, &runner->plans) {
        pthread_mutex_lock(&plan->lock);
        is_fine = is_fine && prepare_plan(plan, &runner->programs, runner->weights) && warm_plan(plan, state, piece);
        pthread_mutex_unlock(&plan->lock);
    }
    int32_t code = cl.Finish(runner->device->queue);
    if (state) discard(state);
    drain(&pool);
    return is_fine ? succeeded(code, "run the model") : unfit(runner->device, runner->bundle.manifest);
}

/* ---- Launching every kernel that a plan can need, since some drivers finish compiling one only at its first launch.
 *
 * A real run on zeros, at the smallest extents, launches most. The rest are found by walking the steps on the host,
 * with other extents and with assumed values for the reads. Each of those is launched alone, with arguments that have
 * passed the plan's checks, and on memory that is all zeros, so that no index that it loads is out of bounds. ---- */

enum { LARGEST_READ = INT32_MAX, SCALE_COUNT = 19, MIXED_TRIALS = 32, ASSUMED_TRIPS = 2 };

/* 0, the powers of two up to 65536, and LARGEST_READ. */
static int64_t scale_of(uint32_t number) {
    return number + 1 == SCALE_COUNT ? LARGEST_READ : ((int64_t)1 << number) / 2;
}

typedef struct {
    Plan *plan;
    Piece piece;
    int64_t wish;    /* What each read should give. */
    uint32_t chance; /* If it is not 0, it makes each read wish for something else. */
    bool is_probe;   /* It only asks whether a launch is reached. A read then gives 1, and a loop one trip. */
} Walk;

typedef enum { WALK_ENDED, WALK_REFUSED, WALK_AT_LAUNCH, WALK_FAILED } Outcome;

static uint32_t draw(uint32_t *chance, uint32_t count) {
    *chance = *chance * 1664525u + 1013904223u;
    return (*chance >> 16) % count;
}

static bool clear_buffer(const Device *device, const Buffer *buffer) {
    return clear(device, buffer->memory, 0, buffer->size);
}

static bool clear_tensors(const Plan *plan, const Json *launch, const Device *device) {
    EACH(tensor, member(launch, "tensors")) {
        const Slot *slot = slot_at(plan, tensor);
        if (is_constant(tensor)) continue;
        if (!clear_buffer(device, slot ? &slot->held : arena_at(plan, tensor))) return false;
    }
    return true;
}

/* With as few work-groups as make this kind of grid, unless some launch of its kernel has had it. */
static bool launch_alone(const Walk *walk, Step *step, int64_t size) {
    Launch *launch = &step->as.launch;
    Grid grid = grid_of(size, walk->piece.device);
    int64_t group = (int64_t)launch->local_size, fewest = grid == LARGE_GRID ? POCL_LARGE_GRID : 1;
    if (launch->grids & grid) return true;
    EACH_STEP(other, walk->plan->steps) {
        const Launch *twin = &other->as.launch;
        if (other->kind == STEP_LAUNCH && twin->source == launch->source && twin->local_size == launch->local_size)
            launch->grids |= twin->grids;
    }
    if (launch->grids & grid) return true;
    return clear_tensors(walk->plan, step->description, walk->piece.device) &&
           launch_kernel(launch, group ? (fewest + group - 1) / group * group : size, &walk->piece);
}

static Outcome walk_steps(Walk *walk, Steps steps);

/* Whether the checks between a read and the next launch allow this value. `spare` is room for the registers. */
static bool is_allowed(const Walk *walk, const Step *read, Steps rest, int64_t *spare, int64_t value) {
    Walk probe = {walk->plan, walk->piece, 1, 0, true};
    probe.piece.sizes = memcpy(spare, walk->piece.sizes, walk->plan->size_count * sizeof *spare);
    spare[read->as.reading.target] = value;
    return walk_steps(&probe, rest) != WALK_REFUSED;
}

/* A value near the wish that the checks after the read allow. If they set no limit, only 0 and 1 are safe. */
static int64_t assume_read(Walk *walk, const Step *read, Steps rest) {
    int64_t *spare = walk->piece.sizes + walk->plan->size_count;
    int64_t high = !walk->chance ? walk->wish : draw(&walk->chance, 2) ? scale_of(draw(&walk->chance, SCALE_COUNT)) : 0;
    int64_t safe = high < 1 ? high : 1;
    uint32_t scale = 0;
    if (walk->is_probe || is_allowed(walk, read, rest, spare, LARGEST_READ)) return safe;
    if (is_allowed(walk, read, rest, spare, high)) return high;
    while (scale < SCALE_COUNT && !is_allowed(walk, read, rest, spare, scale_of(scale))) ++scale;
    int64_t low = scale < SCALE_COUNT ? scale_of(scale) : safe;
    while (low + 1 < high) {
        int64_t middle = (low + high) / 2;
        if (is_allowed(walk, read, rest, spare, middle)) low = middle;
        else high = middle;
    }
    return low;
}

static Outcome walk_loop(Walk *walk, Step *loop) {
    Outcome outcome = WALK_ENDED;
    for (int trips = walk->is_probe ? 1 : ASSUMED_TRIPS; trips && outcome == WALK_ENDED; --trips) {
        if (value_of(loop->value, walk->piece.sizes) > 0) outcome = walk_steps(walk, body_of(loop));
    }
    return outcome;
}

static Outcome walk_steps(Walk *walk, Steps steps) {
    int64_t *sizes = walk->piece.sizes;
    EACH_OUTER_STEP(step, steps) {
        Steps rest = {step + 1, steps.count - (size_t)(step + 1 - steps.items)};
        int64_t value = value_of(step->value, sizes);
        Outcome outcome = WALK_ENDED;
        switch (step->kind) {
        case STEP_LAUNCH:
            if (value > 0)
                outcome = walk->is_probe ? WALK_AT_LAUNCH : launch_alone(walk, step, value) ? WALK_ENDED : WALK_FAILED;
            break;
        case STEP_COMPUTE:
            compute(step->as.instructions, sizes);
            break;
        case STEP_CHECK:
            outcome = value < 0 ? WALK_REFUSED : WALK_ENDED;
            break;
        case STEP_READ:
            sizes[step->as.reading.target] = assume_read(walk, step, rest);
            break;
        case STEP_WHILE:
            outcome = walk_loop(walk, step);
        }
        if (outcome != WALK_ENDED) return outcome;
    }
    return WALK_ENDED;
}

/* Enter the plan with each dimension near `usual`, but number `apart` near `own`. With a chance, each is drawn. */
static void enter_near(Walk *walk, int64_t usual, size_t apart, int64_t own) {
    const Plan *plan = walk->plan;
    for (size_t n = 0; n < plan->size_count; ++n) walk->piece.sizes[n] = 0;
    EACH_DIMENSION(dimension, plan) {
        int64_t wish = (size_t)(dimension - plan->dimensions) == apart ? own : usual;
        if (walk->chance) wish = scale_of(draw(&walk->chance, SCALE_COUNT));
        walk->piece.sizes[dimension->target] = nearest(dimension->range, wish);
    }
    compute(plan->entry, walk->piece.sizes);
}

/* The reads count as one more dimension. */
static bool walk_near(Walk walk, int64_t usual, size_t apart, int64_t own) {
    walk.wish = apart == walk.plan->dimension_count ? own : usual;
    enter_near(&walk, usual, apart, own);
    return walk_steps(&walk, walk.plan->steps) != WALK_FAILED;
}

/* The dimensions all alike, then each apart from the others, then mixed. */
static bool try_all(Walk walk) {
    bool is_fine = true;
    for (uint32_t n = 0; is_fine && n < SCALE_COUNT; ++n) is_fine = walk_near(walk, scale_of(n), 0, scale_of(n));
    for (size_t apart = 0; is_fine && apart <= walk.plan->dimension_count; ++apart) {
        is_fine = walk_near(walk, 1, apart, LARGEST_READ) && walk_near(walk, LARGEST_READ, apart, 1);
    }
    for (uint32_t n = 1; is_fine && n <= MIXED_TRIALS; ++n) {
        walk.chance = n * 2654435761u;
        is_fine = walk_near(walk, 0, 0, 0);
    }
    return is_fine;
}

static bool bind_zeros(Plan *plan, const nn_state *state, const Device *device) {
    if (plan->bundle->state_count && !bind_kept(plan, state)) return false;
    for (size_t n = 0; n < plan->bundle->counts[OUTPUTS]; ++n) {
        if (!bind_own(plan->outputs + n, device)) return false;
    }
    for (size_t n = 0; n < slot_count(plan, INPUTS); ++n) {
        Slot *slot = plan->inputs + n;
        if (n < plan->bundle->counts[INPUTS] && !bind_own(slot, device)) return false;
        if (slot->uses && !clear_buffer(device, &slot->held)) return false;
    }
    return true;
}

static bool warm_plan(Plan *plan, const nn_state *state, Piece piece) {
    Walk walk = {plan, piece, 1, 0, false};
    if (plan->is_warm) return true;
    if (!bind_zeros(plan, state, piece.device)) return false;
    enter_near(&walk, 1, 0, 1);
    if (!take_steps(plan->steps, plan->arenas, &piece) && failure.status != NN_INPUT_ERROR) return false;
    return plan->is_warm = !plan->size_count || try_all(walk);
}

static bool warm_each(nn_runner *runner, const Plans *plans, const nn_state *state, Piece piece) {
    bool is_fine = true;
    EACH_PLAN(plan, plans) {
        lock_mutex(&plan->lock);
        is_fine =
            is_fine && prepare_plan(plan, &runner->programs, runner->weights.buffers) && warm_plan(plan, state, piece);
        unlock_mutex(&plan->lock);
    }
    return is_fine;
}

static bool warm_plans(nn_runner *runner) {
    Pool pool = {NULL};
    int64_t *sizes = take(&pool, 2 * runner->plans.size_count, sizeof *sizes); /* The second half is for probes. */
    Piece piece = {runner->device, false, sizes, 0, ALL_ROWS, ALL_ROWS};
    nn_state *state = sizes ? start_afresh(&runner->bundle, &runner->language, runner->device, 0) : NULL;
    bool is_fine = state && warm_each(runner, &runner->plans, state, piece);
    EACH_SAMPLER(sampler, &runner->language) is_fine = is_fine && warm_each(runner, &sampler->plans, state, piece);
    int32_t code = finish(runner->device->queue);
    if (state) discard(state);
    drain(&pool);
    return is_fine ? succeeded(code, "run the model") : unfit(runner->device, runner->bundle.manifest);
}

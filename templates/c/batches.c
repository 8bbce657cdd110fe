/* ---- Choosing the plans for inputs of given shapes, and dealing their rows out over those plans. ---- */

/* What a call gives the plans. */
typedef struct {
    const Plans *plans;
    const nn_tensor *inputs;
    const nn_state *state; /* It may be NULL, which is as if it had no shapes yet. */
    int64_t *sizes;        /* Room for the registers of any plan. */
} Request;

/* The tensor for a slot, or NULL if that is state with no shape yet. */
static const nn_tensor *given_for(const Request *request, const Plan *plan, size_t n) {
    size_t count = plan->bundle->counts[INPUTS];
    if (n < count) return request->inputs + n;
    return request->state && request->state->has_shapes ? &request->state->items[n - count].tensor : NULL;
}

/* The extent of an input in a run that takes `batch` of its rows. */
static int64_t extent_in(const nn_tensor *given, const Slot *slot, size_t axis, int64_t batch) {
    return is_rows(slot, axis) && batch != ALL_ROWS ? batch : given->shape[axis];
}

/* One that only state with no shape has takes its least. */
static int64_t extent_of(const Request *request, const Plan *plan, const Dimension *dimension, int64_t batch) {
    const nn_tensor *given = given_for(request, plan, dimension->input);
    return given ? extent_in(given, plan->inputs + dimension->input, dimension->axis, batch) : dimension->range.low;
}

static bool has_ranks_of(const Request *request, const Plan *plan) {
    for (size_t n = 0; n < slot_count(plan, INPUTS); ++n) {
        const nn_tensor *given = given_for(request, plan, n);
        if (given && given->rank != plan->inputs[n].tensor.rank) return false;
    }
    return true;
}

/* Make the registers ready for the plan's steps. */
static void enter(const Request *request, const Plan *plan, int64_t batch) {
    for (size_t n = 0; n < plan->size_count; ++n) request->sizes[n] = 0;
    EACH_DIMENSION(dimension, plan) request->sizes[dimension->target] = extent_of(request, plan, dimension, batch);
    compute(plan->entry, request->sizes);
}

/* If they do, the plan has been entered. */
static bool fits(const Request *request, const Plan *plan, int64_t batch) {
    if (!has_ranks_of(request, plan)) return false;
    EACH_DIMENSION(dimension, plan) {
        if (!is_within(dimension->range, extent_of(request, plan, dimension, batch))) return false;
    }
    enter(request, plan, batch);
    for (size_t n = 0; n < slot_count(plan, INPUTS); ++n) {
        const nn_tensor *given = given_for(request, plan, n);
        const Slot *slot = plan->inputs + n;
        for (size_t axis = 0; given && axis < given->rank; ++axis) {
            if (extent_in(given, slot, axis, batch) != value_of(slot->extents[axis], request->sizes)) return false;
        }
    }
    return true;
}

static bool is_best_fit(const Request *request, const Plan *plan, int64_t batch) {
    return fits(request, plan, batch) && value_of(plan->when, request->sizes) >= 0;
}

/* How many rows the inputs have that the plan may split. If there is none, or they differ, ALL_ROWS. */
static int64_t rows_of(const Plan *plan, const nn_tensor *inputs) {
    int64_t rows = ALL_ROWS;
    for (size_t n = 0; n < plan->bundle->counts[INPUTS]; ++n) {
        if (!plan->inputs[n].is_batched) continue;
        if (!inputs[n].rank || (rows != ALL_ROWS && inputs[n].shape[0] != rows)) return ALL_ROWS;
        rows = inputs[n].shape[0];
    }
    return rows;
}

static bool is_batch(const Plan *plan, const Dimension *dimension) {
    return is_rows(plan->inputs + dimension->input, dimension->axis);
}

/* The smallest batch of the plan that holds this many rows, or else its largest. 0 if it has none. */
static int64_t batch_for(const Plan *plan, int64_t rows) {
    EACH_DIMENSION(dimension, plan) {
        if (is_batch(plan, dimension)) return nearest(dimension->range, rows);
    }
    for (size_t n = 0; n < plan->bundle->counts[INPUTS]; ++n) {
        if (plan->inputs[n].is_batched) return plan->inputs[n].tensor.shape[0];
    }
    return 0;
}

/* With no rows nothing runs, so an output that does not depend on them would go unwritten. */
static bool can_skip(const Plan *plan) {
    for (size_t n = 0; n < plan->bundle->counts[OUTPUTS]; ++n) {
        if (!plan->outputs[n].is_batched) return false;
    }
    return true;
}

/* A plan, and how many of the inputs' rows it takes. */
typedef struct {
    Plan *plan;
    int64_t batch, rows;
} Service;

typedef bool Test(const Request *, const Plan *, int64_t batch);

static Service serve_whole(const Request *request, Test *suits) {
    EACH_PLAN(plan, request->plans) {
        if (suits(request, plan, ALL_ROWS)) return (Service){plan, ALL_ROWS, ALL_ROWS};
    }
    return (Service){NULL, 0, 0};
}

/* The largest batch that the rows from `row` on would make more than half full, else the smallest. */
static Service serve_rows(const Request *request, Test *suits, int64_t row) {
    Service enough = {NULL, 0, 0},
            smaller = enough; /* The smallest that holds them all, and the largest that does not. */
    EACH_PLAN(plan, request->plans) {
        int64_t rows = rows_of(plan, request->inputs), left = rows - row;
        Service service = {plan, batch_for(plan, left > 0 ? left : 1), rows};
        if (left < 0 || (!rows && !can_skip(plan)) || !service.batch || !suits(request, plan, service.batch)) continue;
        if (service.batch >= left && (!enough.plan || service.batch < enough.batch)) enough = service;
        if (service.batch < left && (!smaller.plan || service.batch > smaller.batch)) smaller = service;
    }
    return enough.plan && (!smaller.plan || enough.rows - row > enough.batch / 2) ? enough : smaller;
}

/* For the run that starts at `row`. Its plan has been entered, or is NULL if there is none. One that defers to a faster
 * plan is taken only if no other fits. */
static Service find_service(const Request *request, int64_t row) {
    Service service = {NULL, 0, 0};
    if (!row && (service = serve_whole(request, is_best_fit)).plan) return service;
    if (!row && (service = serve_whole(request, fits)).plan) return service;
    if (!(service = serve_rows(request, is_best_fit, row)).plan) service = serve_rows(request, fits, row);
    if (service.plan) enter(request, service.plan, service.batch);
    return service;
}

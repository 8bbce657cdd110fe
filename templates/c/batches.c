/* ---- Choosing the plans for inputs of given shapes, and dealing their rows out over those plans. ---- */

typedef struct {
    Plan *items;
    size_t count;
} Plans;

/* How a call is served: by `plan` alone if it is exact, or else by all that differ from it only in their batch. */
typedef struct {
    Plan *plan;
    int64_t rows;
    bool is_exact;
} Service;

static bool has_extents_of(const nn_tensor *tensor, const nn_tensor *model, size_t first_axis) {
    if (tensor->rank != model->rank) return false;
    return memcmp(tensor->shape + first_axis, model->shape + first_axis,
                  (model->rank - first_axis) * sizeof(int64_t)) == 0;
}

static bool fits_exactly(const Plan *plan, const nn_tensor *inputs) {
    for (size_t n = 0; n < plan->input_count; ++n) {
        if (!has_extents_of(inputs + n, &plan->inputs[n].tensor, 0)) return false;
    }
    return true;
}

/* How many rows the inputs have, if their shapes differ from the plan's in nothing else. Otherwise -1. */
static int64_t rows_of(const Plan *plan, const nn_tensor *inputs) {
    int64_t rows = -1;
    for (size_t n = 0; n < plan->input_count; ++n) {
        const Slot *slot = plan->inputs + n;
        if (!has_extents_of(inputs + n, &slot->tensor, slot->is_batched)) return -1;
        if (slot->is_batched && rows >= 0 && inputs[n].shape[0] != rows) return -1;
        if (slot->is_batched) rows = inputs[n].shape[0];
    }
    return rows;
}

/* With no rows nothing runs, so an output that does not depend on them would go unwritten. */
static bool can_skip(const Plan *plan) {
    for (size_t n = 0; n < plan->output_count; ++n) {
        if (!plan->outputs[n].is_batched) return false;
    }
    return true;
}

static void explain_shape(const char *before, const char *name, const nn_tensor *tensor, bool is_batched) {
    explain("%s%s=%s", before, name, !tensor->rank ? "scalar" : is_batched ? "N" : "");
    for (size_t axis = is_batched; axis < tensor->rank; ++axis)
        explain("%s%" PRId64, axis ? "x" : "", tensor->shape[axis]);
}

static bool differ_only_in_batch(const Plan *a, const Plan *b) {
    for (size_t n = 0; n < a->input_count; ++n) {
        const Slot *first = a->inputs + n, *second = b->inputs + n;
        if (first->is_batched != second->is_batched) return false;
        if (!has_extents_of(&first->tensor, &second->tensor, first->is_batched)) return false;
    }
    return true;
}

static bool lacks_batch_axis(const Slot *slot, const nn_tensor *input) {
    const nn_tensor *model = &slot->tensor;
    return input->rank + 1 == model->rank && (slot->is_batched || model->shape[0] == 1) &&
           memcmp(input->shape, model->shape + 1, input->rank * sizeof(int64_t)) == 0;
}

static bool advise_on_rank(const Plans *plans, size_t n, const nn_tensor *input) {
    const nn_tensor *model = &plans->items->inputs[n].tensor;
    for (const Plan *plan = plans->items; plan < plans->items + plans->count; ++plan) {
        if (!lacks_batch_axis(plan->inputs + n, input)) continue;
        explain(". Input '%s' lacks the batch axis: reshape it to 1", model->name);
        for (size_t axis = 0; axis < input->rank; ++axis) explain("x%" PRId64, input->shape[axis]);
        return false;
    }
    return explain(". Input '%s' must have rank %zu, not %zu", model->name, model->rank, input->rank);
}

/* Another compile can change extents, but not the number of axes, nor that inputs share their rows. */
static bool advise_on_shapes(const Plans *plans, const nn_tensor *inputs) {
    const Slot *slots = plans->items->inputs;
    size_t count = plans->items->input_count;
    int64_t rows = -1;
    for (size_t n = 0; n < count; ++n) {
        if (inputs[n].rank != slots[n].tensor.rank) return advise_on_rank(plans, n, inputs + n);
    }
    for (size_t n = 0; n < count; ++n) {
        if (!slots[n].is_batched) continue;
        if (rows >= 0 && inputs[n].shape[0] != rows) return explain(". N must be the same for every input");
        rows = inputs[n].shape[0];
    }
    explain(". If the model allows that, compile it with");
    for (size_t n = 0; n < count; ++n) explain_shape(" --shape ", slots[n].tensor.name, inputs + n, false);
    return explain(" (--batch and --dim add several sizes)");
}

static bool refuse_shapes(const Plans *plans, const nn_tensor *inputs) {
    const Slot *slots = plans->items->inputs;
    size_t count = plans->items->input_count;
    fail(NN_INPUT_ERROR, "the bundle takes");
    for (const Plan *plan = plans->items; plan < plans->items + plans->count; ++plan) {
        if (plan > plans->items && differ_only_in_batch(plan, plan - 1)) continue;
        if (plan > plans->items) explain(" or");
        for (const Slot *slot = plan->inputs; slot < plan->inputs + count; ++slot) {
            explain_shape(" ", slot->tensor.name, &slot->tensor, slot->is_batched);
        }
    }
    explain(", but it was given");
    for (size_t n = 0; n < count; ++n) explain_shape(" ", slots[n].tensor.name, inputs + n, false);
    return advise_on_shapes(plans, inputs);
}

static bool find_service(const Plans *plans, const nn_tensor *inputs, Service *service) {
    for (Plan *plan = plans->items; plan < plans->items + plans->count; ++plan) {
        *service = (Service){plan, plan->batch, true};
        if (fits_exactly(plan, inputs)) return true;
    }
    for (Plan *plan = plans->items; plan < plans->items + plans->count; ++plan) {
        *service = (Service){plan, rows_of(plan, inputs), false};
        if (service->rows > 0 || (service->rows == 0 && can_skip(plan))) return true;
    }
    return refuse_shapes(plans, inputs);
}

/* The largest plan that the rows that are left would make more than half full, else the smallest. */
static Plan *next_plan(const Plans *plans, const Service *service, int64_t left) {
    Plan *enough = NULL, *smaller = NULL; /* The smallest that holds all the rows, and the largest that does not. */
    if (service->is_exact) return service->plan;
    for (Plan *plan = plans->items; plan < plans->items + plans->count; ++plan) {
        if (!differ_only_in_batch(plan, service->plan)) continue;
        if (plan->batch >= left && (!enough || plan->batch < enough->batch)) enough = plan;
        if (plan->batch < left && (!smaller || plan->batch > smaller->batch)) smaller = plan;
    }
    return enough && (!smaller || left > enough->batch / 2) ? enough : smaller;
}

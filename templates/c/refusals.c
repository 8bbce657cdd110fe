/* ---- Saying what is wrong with inputs that no plan serves, and what to do about it. ---- */

static bool explain_range(const char *before, nn_extents range) {
    explain("%s%" PRId64 "..%" PRId64, before, range.low, range.high);
    return range.step > 1 && explain(":%" PRId64, range.step);
}

static bool explain_shape(const char *before, const nn_tensor *tensor) {
    explain("%s%s", before, tensor->rank ? "" : "scalar");
    for (size_t axis = 0; axis < tensor->rank; ++axis) explain("%s%" PRId64, axis ? "x" : "", tensor->shape[axis]);
    return false;
}

static bool is_kept(const Plan *plan, size_t input) { return input >= plan->bundle->counts[INPUTS]; }

/* Whether the caller's inputs have the plan's ranks and its fixed extents, and agree on their rows. */
static bool is_near(const Request *request, const Plan *plan) {
    bool has_rows = false;
    if (!has_ranks_of(request, plan)) return false;
    for (size_t n = 0; n < plan->bundle->counts[INPUTS]; ++n) {
        const Slot *slot = plan->inputs + n;
        for (size_t axis = 0; axis < slot->tensor.rank; ++axis) {
            if (is_fixed(slot, axis) && request->inputs[n].shape[axis] != slot->tensor.shape[axis]) return false;
        }
        has_rows |= slot->is_batched;
    }
    return !has_rows || rows_of(plan, request->inputs) != ALL_ROWS;
}

/* The dimension of a near plan that limits the same axis as `model`, or NULL. */
static const Dimension *counterpart(const Request *request, const Plan *plan, const Dimension *model) {
    EACH_DIMENSION(dimension, plan) {
        if (dimension->input != model->input || dimension->axis != model->axis || is_batch(plan, dimension)) continue;
        return is_near(request, plan) ? dimension : NULL;
    }
    return NULL;
}

/* The flag that gives a dimension this range. --shape takes all of an input's extents, and any other flag takes one. */
static bool explain_flag(const Request *request, const Plan *plan, const Dimension *dimension, nn_extents range) {
    const nn_tensor *given = given_for(request, plan, dimension->input);
    explain("%s%s", dimension->flag, strchr(dimension->flag, ' ') ? "=" : " ");
    if (strncmp(dimension->flag, "--shape", strlen("--shape")) != 0) return explain_range("", range);
    for (size_t axis = 0; axis < given->rank; ++axis) {
        const Dimension *own = dimension_at(plan, dimension->input, axis);
        if (axis) explain("x");
        if (axis == dimension->axis) explain_range("", range);
        else if (own) explain_range("", covering(own->range, only(given->shape[axis])));
        else explain("%" PRId64, given->shape[axis]);
    }
    return false;
}

static void explain_parts(const Request *request, const Dimension *dimension) {
    const char *before = "";
    EACH_PLAN(plan, request->plans) {
        const Dimension *part = counterpart(request, plan, dimension);
        for (const Plan *earlier = request->plans->items; part && earlier < plan; ++earlier) {
            const Dimension *other = counterpart(request, earlier, dimension);
            if (other && are_equal(other->range, part->range)) part = NULL;
        }
        if (!part) continue;
        explain_range(before, part->range);
        before = " or ";
    }
}

/* Several plans may each serve a part of one range. */
static bool check_dimension(const Request *request, const Plan *plan, const Dimension *dimension) {
    int64_t extent = extent_of(request, plan, dimension, ALL_ROWS);
    const char *name = plan->inputs[dimension->input].tensor.name;
    nn_extents whole = dimension->range;
    EACH_PLAN(other, request->plans) {
        const Dimension *part = counterpart(request, other, dimension);
        if (part && is_within(part->range, extent)) return true;
        if (part) whole = covering(whole, part->range);
    }
    if (is_kept(plan, dimension->input) && extent > whole.high) {
        fail(NN_INPUT_ERROR, "the state is full: %s has reached %" PRId64 " in '%s'", dimension->name, extent, name);
        explain(", and the limit is %" PRId64, whole.high);
        explain(". Reset the state, or compile the model with a wider range, such as ");
        return explain_flag(request, plan, dimension, covering(whole, only(operate(OPERATION_MUL, 2, extent))));
    }
    fail(NN_INPUT_ERROR, "%s '%s' has ", is_kept(plan, dimension->input) ? "state" : "input", name);
    explain("%s = %" PRId64 " on axis %zu, and the bundle serves ", dimension->name, extent, dimension->axis);
    if (is_within(whole, extent)) explain_parts(request, dimension);
    else explain_range("", whole);
    explain(": compile it with ");
    return explain_flag(request, plan, dimension, covering(whole, only(extent)));
}

static bool check_dimensions(const Request *request, const Plan *plan) {
    EACH_DIMENSION(dimension, plan) {
        if (!is_batch(plan, dimension) && !check_dimension(request, plan, dimension)) return false;
    }
    return true;
}

static bool explain_causes(const Request *request, const Plan *plan) {
    const char *before = " follows from ";
    EACH_DIMENSION(dimension, plan) {
        if (is_batch(plan, dimension)) continue;
        explain("%s%s = %" PRId64, before, dimension->name, extent_of(request, plan, dimension, ALL_ROWS));
        if (is_kept(plan, dimension->input)) explain(" in the state");
        else explain(" in '%s'", plan->inputs[dimension->input].tensor.name);
        before = " and ";
    }
    return false;
}

/* Whether an input has the shape that follows from the others, which the registers hold. */
static bool check_follower(const Request *request, const Plan *plan, size_t n) {
    const nn_tensor *given = given_for(request, plan, n);
    const Slot *slot = plan->inputs + n;
    if (!given) return true;
    nn_tensor needed = *given;
    for (size_t axis = slot->is_batched; axis < needed.rank; ++axis)
        needed.shape[axis] = value_of(slot->extents[axis], request->sizes);
    if (memcmp(needed.shape, given->shape, needed.rank * sizeof *needed.shape) == 0) return true;
    if (is_kept(plan, n)) {
        fail(NN_INPUT_ERROR, "the state holds '%s'", slot->tensor.name);
        explain_shape(" of shape ", given);
        explain_shape(", and these inputs need ", &needed);
        return explain(": reset the state, or make another");
    }
    fail(NN_INPUT_ERROR, "input '%s'", slot->tensor.name);
    explain_shape(" has shape ", given);
    explain_shape(", but ", &needed);
    return explain_causes(request, plan);
}

/* The state is blamed before the caller is. */
static bool check_agreement(const Request *request, const Plan *plan) {
    size_t count = slot_count(plan, INPUTS);
    EACH_DIMENSION(dimension, plan) {
        if (!is_batch(plan, dimension) && !is_within(dimension->range, extent_of(request, plan, dimension, ALL_ROWS)))
            return true;
    }
    enter(request, plan, ALL_ROWS);
    for (size_t n = 0; n < count; ++n) {
        if (!check_follower(request, plan, (n + plan->bundle->counts[INPUTS]) % count)) return false;
    }
    return true;
}

static void explain_served(const Plan *plan, size_t n) {
    const Slot *slot = plan->inputs + n;
    explain(" %s=%s", slot->tensor.name, slot->tensor.rank ? "" : "scalar");
    for (size_t axis = 0; axis < slot->tensor.rank; ++axis) {
        if (axis) explain("x");
        if (is_fixed(slot, axis)) explain("%" PRId64, slot->tensor.shape[axis]);
        else if (dimension_at(plan, n, axis)) explain_range("", served_along(plan, n, axis));
        else explain(is_rows(slot, axis) ? "N" : "?");
    }
}

static void explain_given(const char *before, const Request *request) {
    const Plan *plan = request->plans->items;
    for (size_t n = 0; n < plan->bundle->counts[INPUTS]; ++n) {
        explain("%s%s", before, plan->inputs[n].tensor.name);
        explain_shape("=", request->inputs + n);
    }
}

static bool lacks_batch_axis(const Plan *plan, size_t n, const nn_tensor *input) {
    if (input->rank + 1 != plan->inputs[n].tensor.rank) return false;
    for (size_t axis = 0; axis <= input->rank; ++axis) {
        nn_extents served = served_along(plan, n, axis);
        if (!are_equal(served, UNSTATED) && !is_within(served, axis ? input->shape[axis - 1] : 1)) return false;
    }
    return true;
}

static bool advise_on_rank(const Plans *plans, size_t n, const nn_tensor *input) {
    const nn_tensor *model = &plans->items->inputs[n].tensor;
    EACH_PLAN(plan, plans) {
        if (!lacks_batch_axis(plan, n, input)) continue;
        explain(". Input '%s' lacks the batch axis: reshape it to 1", model->name);
        return input->rank && explain_shape("x", input);
    }
    return explain(". Input '%s' must have rank %zu, not %zu", model->name, model->rank, input->rank);
}

/* Another compile can change extents, but not the number of axes, nor that inputs share their rows. */
static bool advise(const Request *request) {
    const Plan *plan = request->plans->items;
    bool has_rows = false;
    for (size_t n = 0; n < plan->bundle->counts[INPUTS]; ++n) {
        if (request->inputs[n].rank != plan->inputs[n].tensor.rank)
            return advise_on_rank(request->plans, n, request->inputs + n);
        has_rows |= plan->inputs[n].is_batched;
    }
    if (has_rows && rows_of(plan, request->inputs) == ALL_ROWS) return explain(". N must be the same for every input");
    explain(". If the model allows that, compile it with");
    explain_given(" --shape ", request);
    return explain(" (--batch and --dim add several sizes)");
}

static bool refuse_request(const Request *request) {
    const Plan *set;
    EACH_PLAN(plan, request->plans) {
        if (is_near(request, plan) && !check_dimensions(request, plan)) return false;
    }
    EACH_PLAN(plan, request->plans) {
        if (is_near(request, plan) && !check_agreement(request, plan)) return false;
    }
    fail(NN_INPUT_ERROR, "the bundle takes");
    for (size_t number = 0; (set = shape_set(request->plans, number)); ++number) {
        if (number) explain(" or");
        for (size_t n = 0; n < set->bundle->counts[INPUTS]; ++n) explain_served(set, n);
    }
    explain(", but it was given");
    explain_given(" ", request);
    return advise(request);
}

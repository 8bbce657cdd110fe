/* ---- The shapes that a bundle serves. ---- */

/* For a batch of any size, and for an extent that follows from others. */
static const nn_extents UNSTATED = {-1, -1, 0};

static nn_extents only(int64_t extent) { return (nn_extents){extent, extent, 1}; }

static bool is_within(nn_extents range, int64_t extent) {
    return range.low <= extent && extent <= range.high && (extent - range.low) % range.step == 0;
}

/* The least of its extents that is no less than `extent`, or else the greatest. */
static int64_t nearest(nn_extents range, int64_t extent) {
    return extent <= range.low    ? range.low
           : extent >= range.high ? range.high
                                  : extent + (range.high - extent) % range.step;
}

static bool are_equal(nn_extents a, nn_extents b) { return a.low == b.low && a.high == b.high && a.step == b.step; }

static int64_t common_divisor(int64_t a, int64_t b) { return b ? common_divisor(b, a % b) : a; }

/* The smallest range that holds both. */
static nn_extents covering(nn_extents a, nn_extents b) {
    int64_t step = common_divisor(a.low < a.high ? a.step : 0, b.low < b.high ? b.step : 0);
    step = common_divisor(step, a.low < b.low ? b.low - a.low : a.low - b.low);
    return (nn_extents){a.low < b.low ? a.low : b.low, a.high > b.high ? a.high : b.high, step ? step : 1};
}

static bool is_rows(const Slot *slot, size_t axis) { return slot->is_batched && axis == 0; }

/* The dimension whose extent an input has along an axis, unless that is a batch, which has no limit. */
static const Dimension *dimension_at(const Plan *plan, size_t input, size_t axis) {
    Value extent = plan->inputs[input].extents[axis];
    EACH_DIMENSION(dimension, plan) {
        if (extent.is_live && (size_t)extent.number == dimension->target && !is_rows(plan->inputs + input, axis))
            return dimension;
    }
    return NULL;
}

static bool is_fixed(const Slot *slot, size_t axis) { return !slot->extents[axis].is_live && !is_rows(slot, axis); }

static nn_extents served_along(const Plan *plan, size_t input, size_t axis) {
    const Dimension *dimension = dimension_at(plan, input, axis);
    const Slot *slot = plan->inputs + input;
    return dimension ? dimension->range : is_fixed(slot, axis) ? only(slot->tensor.shape[axis]) : UNSTATED;
}

static bool serve_alike(const Plan *a, const Plan *b) {
    for (size_t n = 0; n < a->bundle->counts[INPUTS]; ++n) {
        if (a->inputs[n].tensor.rank != b->inputs[n].tensor.rank) return false;
        for (size_t axis = 0; axis < a->inputs[n].tensor.rank; ++axis) {
            if (!are_equal(served_along(a, n, axis), served_along(b, n, axis))) return false;
        }
    }
    return true;
}

/* The first plan that serves each distinct set of input shapes stands for that set. NULL past the last. */
static const Plan *shape_set(const Plans *plans, size_t number) {
    EACH_PLAN(plan, plans) {
        const Plan *first = plans->items;
        while (!serve_alike(first, plan)) ++first;
        if (first == plan && number-- == 0) return plan;
    }
    return NULL;
}

/* ---- The inputs and outputs of a plan, and how tensors reach its kernels through them. ---- */

enum { FEWEST_ELEMENTS = 64 }; /* Kernels may read this many of a tensor with a live extent, even if it has fewer. */

/* A tensor is two arguments of a kernel: a buffer, and an offset in elements. */
typedef struct Use {
    Kernel kernel;
    uint32_t argument;
    int64_t base; /* Its own offset into the tensor. */
    struct Use *next;
} Use;

/* An input or output of a plan: the kernel arguments that refer to it, and a buffer of its own if it needs one. */
typedef struct {
    nn_tensor tensor; /* With the largest shape that it can take. */
    Value *extents;
    bool is_live, is_late; /* Whether any of those is. */
    bool is_batched;
    const Json *range; /* The least and the greatest value allowed, if there is a limit. */
    Use *uses;
    Buffer own;
    Buffer held; /* A record of the one that the kernels are pointed at. Its serial is 0 if that is a caller's. */
} Slot;

static bool decode_slot(Decoder *decoder, Slot *slot, const Json *port, const Json *own) {
    const Json *shape = member(own, "shape"), *bound = member(own, "bound");
    Value *next = slot->extents = take(decoder->pool, shape->count, sizeof *next);
    if (!next) return false;
    slot->tensor = describe_port(port, bound->count == shape->count ? bound : shape);
    slot->range = member(own, "range");
    slot->is_batched = member(own, "batched")->integer;
    EACH(extent, shape) *next++ = decode_value(decoder, extent);
    decoder->is_sound &= measure(&slot->tensor, &slot->tensor.size);
    decoder->is_sound &= !slot->is_batched || slot->tensor.shape[0] > 0;
    for (size_t axis = 0; axis < shape->count; ++axis) {
        Value extent = slot->extents[axis];
        slot->is_live |= extent.is_live;
        slot->is_late |= extent.is_late;
        decoder->is_sound &= extent.is_live || extent.number == slot->tensor.shape[axis];
    }
    return true;
}

/* In the order of place_of. */
static Slot *decode_slots(Decoder *decoder, Side side) {
    const Json *ports = member(decoder->bundle->manifest, SIDES[side].list);
    const Json *own = member(decoder->plan, SIDES[side].list)->first;
    Slot *slots = take(decoder->pool, ports->count, sizeof *slots);
    size_t number = 0;
    if (!slots) return NULL;
    EACH(port, ports) {
        if (!decode_slot(decoder, slots + place_of(decoder->bundle, side, number++), port, own)) return NULL;
        own = own->next;
    }
    return slots;
}

static void release_slots(Slot *slots, size_t count) {
    for (Slot *slot = slots; count; --count, ++slot) {
        release_buffers(&slot->own, 1);
        slot->uses = NULL;
        slot->held.serial = 0;
    }
}

/* Give `tensor` the slot's type and shape. Until the plan has run, an extent that depends on data is its bound. */
static bool shape_slot(const Slot *slot, const int64_t *sizes, bool has_ended, nn_tensor *tensor) {
    tensor->dtype = slot->tensor.dtype;
    tensor->rank = slot->tensor.rank;
    for (size_t axis = 0; axis < tensor->rank; ++axis) {
        int64_t bound = slot->tensor.shape[axis];
        int64_t extent = slot->extents[axis].is_late && !has_ended ? bound : value_of(slot->extents[axis], sizes);
        if (extent < 0 || extent > bound) {
            fail(NN_BUNDLE_ERROR, "the bundle is damaged: it gives axis %zu of '%s'", axis, slot->tensor.name);
            return explain(" an extent of %" PRId64 ", and room for %" PRId64, extent, bound);
        }
        tensor->shape[axis] = extent;
    }
    return true;
}

/* The bytes that the slot holds, once its extents are known. */
static bool measure_slot(const Slot *slot, const int64_t *sizes, size_t *size) {
    nn_tensor tensor;
    *size = slot->tensor.size;
    return !slot->is_live || (shape_slot(slot, sizes, true, &tensor) && measure(&tensor, size));
}

enum { ALL_ROWS = -1 };

/* One run of a plan. The caller's tensors have `rows` rows, of which it takes `batch` from `row` on, with zeros for
 * those past the end. If it takes the tensors as they are, `batch` is ALL_ROWS. */
typedef struct {
    const Device *device;
    bool is_on_device;
    int64_t *sizes;
    int64_t row, rows, batch;
} Piece;

static bool is_last(const Piece *piece) { return piece->batch == ALL_ROWS || piece->rows - piece->row <= piece->batch; }

/* The part of a caller's tensor that a piece covers: at `offset` in `buffer`, or if that is NULL, at `data`. */
typedef struct {
    Memory buffer;
    char *data;
    size_t offset, size;
    size_t padding; /* The bytes that the slot holds beyond those. */
} Window;

static bool find_window(const Slot *slot, const nn_tensor *tensor, const Piece *piece, Window *window) {
    size_t start = 0, full;
    if (!measure_slot(slot, piece->sizes, &full)) return false;
    size_t size = full;
    if (slot->is_batched && piece->batch != ALL_ROWS) {
        size_t batch = (size_t)piece->batch, left = (size_t)(piece->rows - piece->row);
        start = full / batch * (size_t)piece->row;
        if (left < batch) size = full / batch * left;
    }
    if (piece->is_on_device) *window = (Window){tensor->buffer, NULL, tensor->offset + start, size, full - size};
    else *window = (Window){NULL, (char *)((uintptr_t)tensor->data + start), 0, size, full - size};
    return true;
}

static bool set_integer(Kernel kernel, uint32_t argument, int64_t value) {
    int32_t narrow = (int32_t)value;
    if (narrow != value) return fail(NN_BUNDLE_ERROR, "the bundle is damaged: %" PRId64 " is no int", value);
    return succeeded(cl.SetKernelArg(kernel, argument, sizeof narrow, &narrow), "set an argument");
}

static bool set_place(Kernel kernel, uint32_t argument, Memory memory, int64_t offset) {
    return succeeded(cl.SetKernelArg(kernel, argument, sizeof memory, &memory), "set an argument") &&
           set_integer(kernel, argument + 1, offset);
}

static bool point_at(Slot *slot, Memory memory, size_t offset) {
    int64_t elements = (int64_t)(offset / DTYPES[slot->tensor.dtype].size);
    slot->held.serial = 0;
    for (const Use *use = slot->uses; use; use = use->next) {
        if (!set_place(use->kernel, use->argument, memory, elements + use->base)) return false;
    }
    return true;
}

static bool bind_buffer(Slot *slot, const Buffer *buffer) {
    if (slot->held.serial != buffer->serial && !point_at(slot, buffer->memory, 0)) return false;
    slot->held = *buffer;
    return true;
}

static size_t padded_size(size_t size, nn_dtype dtype) {
    size_t least = FEWEST_ELEMENTS * DTYPES[dtype].size;
    return size > least ? size : least;
}

/* The bytes that kernels may reach when the slot holds `size`. */
static size_t room_for(const Slot *slot, size_t size) {
    return slot->is_live || !size ? padded_size(size, slot->tensor.dtype) : size;
}

static bool bind_own(Slot *slot, const Device *device) {
    if (!slot->uses) return true;
    if (!slot->own.memory && !allocate(&slot->own, device, room_for(slot, slot->tensor.size))) return false;
    return bind_buffer(slot, &slot->own);
}

static bool is_own_bound(const Slot *slot) { return slot->held.serial && slot->held.serial == slot->own.serial; }

/* Kernels need aligned memory that they may read, even if it is an output: a later layer can use that. A CPU works
 * directly in what a caller lends to a buffer. */
static bool suits_kernels(const Device *device, Memory memory, bool is_written) {
    uint64_t flags = 0;
    cl.GetMemObjectInfo(memory, MEMORY_FLAGS, sizeof flags, &flags, NULL);
    if (flags & WRITE_ONLY || (is_written && flags & READ_ONLY)) return false;
    return !(device->type & TYPE_CPU && flags & USE_HOST_POINTER);
}

/* Point the kernels at the caller's tensor if they can use it in place, or else at the slot's own buffer. */
static bool bind_slot(Slot *slot, const nn_tensor *tensor, const Piece *piece, bool is_written) {
    Window window;
    if (!slot->uses || slot->is_late || !piece->is_on_device) return bind_own(slot, piece->device);
    if (!find_window(slot, tensor, piece, &window)) return false;
    bool is_whole = !window.padding && window.size == room_for(slot, window.size);
    bool is_in_reach = (window.offset + window.size) / DTYPES[slot->tensor.dtype].size <= INT32_MAX;
    if (is_whole && window.offset % ALIGNMENT == 0 && is_in_reach &&
        suits_kernels(piece->device, window.buffer, is_written)) {
        return point_at(slot, window.buffer, window.offset);
    }
    return bind_own(slot, piece->device);
}

/* Rows that the input lacks become zeros. */
static bool copy_in(const Slot *slot, Window window, const Device *device) {
    Memory own = slot->own.memory;
    if (!clear(device, own, window.size, window.padding)) return false;
    if (!window.size) return true;
    int32_t code =
        window.buffer
            ? cl.EnqueueCopyBuffer(device->queue, window.buffer, own, window.offset, 0, window.size, NO_EVENTS)
            : cl.EnqueueWriteBuffer(device->queue, own, false, 0, window.size, window.data, NO_EVENTS);
    return succeeded(code, "copy an input");
}

/* A read that blocks reports the failure of any kernel before it, which clFinish need not. */
static bool copy_out(const Slot *slot, Window window, const Device *device, bool blocks) {
    Memory own = slot->own.memory;
    if (!window.size) return true;
    int32_t code =
        window.buffer
            ? cl.EnqueueCopyBuffer(device->queue, own, window.buffer, 0, window.offset, window.size, NO_EVENTS)
            : cl.EnqueueReadBuffer(device->queue, own, blocks, 0, window.size, window.data, NO_EVENTS);
    return succeeded(code, "compute an output");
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
static bool check_range(const Slot *slot, Window window, const Device *device) {
    if (!slot->range->count || !window.size) return true;
    int64_t low = element(slot->range, 0)->integer, high = element(slot->range, 1)->integer;
    Pool pool = {NULL};
    char *data = window.buffer ? take(&pool, window.size, 1) : window.data;
    bool is_fine = data;
    if (is_fine && window.buffer) {
        Queue queue = device->queue;
        int32_t code = cl.EnqueueReadBuffer(queue, window.buffer, true, window.offset, window.size, data, NO_EVENTS);
        is_fine = succeeded(code, "read an input");
    }
    for (size_t at = 0; is_fine && at < window.size; at += DTYPES[slot->tensor.dtype].size) {
        int64_t value = integer_at(data + at, slot->tensor.dtype);
        if (value < low || value > high) {
            fail(NN_INPUT_ERROR, "input '%s' must lie between %" PRId64 " and %" PRId64, slot->tensor.name, low, high);
            is_fine = explain(", because the bundle's target has no 64-bit integers");
        }
    }
    drain(&pool);
    return is_fine;
}

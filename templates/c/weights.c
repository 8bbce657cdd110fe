/* ---- The weights: checked, and then lent to a device that shares the host's memory, or uploaded. ---- */

enum {
    PIECE = 8 << 20, /* Bytes that a thread takes at a time. */
    LOADERS = 8
};

/* A run of the file, and its place in a segment. */
typedef struct {
    const Buffer *segment;
    size_t place, start, size;
} Extent;

typedef struct {
    Buffer *buffers; /* One for each segment, and then the images over them. */
    Extent *extents;
    size_t count, extent_count;
    uint64_t size; /* Of all the segments. */
    Bytes file;    /* It stays open only if the buffers lie in it. */
} Weights;

/* One of a few threads that check and upload pieces of the weights side by side. */
typedef struct {
    const Weights *weights;
    Queue queue; /* NULL if there is nothing to upload. */
    int number, count;
    Thread thread;
    bool is_started;
    int32_t code;
    uint32_t checksum; /* The share of its pieces. */
} Loader;

/* Every `count`-th piece, from the loader's `number` on. */
static void load_pieces(void *argument) {
    Loader *loader = argument;
    const Weights *weights = loader->weights;
    uint64_t after = weights->size;
    int turn = 0;
    for (const Extent *extent = weights->extents; extent < weights->extents + weights->extent_count; ++extent) {
        for (size_t done = 0; done < extent->size && !loader->code; done += PIECE) {
            const uint8_t *piece = weights->file.data + extent->start + done;
            size_t size = extent->size - done < PIECE ? extent->size - done : PIECE, place = extent->place + done;
            after -= size;
            if (turn++ % loader->count != loader->number) continue;
            loader->checksum ^= crc_share(extend_crc(0, piece, size), after);
            if (!loader->queue) continue;
            Memory memory = extent->segment->memory;
            loader->code = cl.EnqueueWriteBuffer(loader->queue, memory, true, place, size, piece, NO_EVENTS);
        }
    }
}

static bool load_all_pieces(const Weights *weights, const Bundle *bundle, Queue queue) {
    Loader loaders[LOADERS];
    uint32_t checksum = 0;
    int count = weights->size / PIECE < LOADERS ? (int)(weights->size / PIECE) + 1 : LOADERS;
    for (int n = 0; n < count; ++n) {
        loaders[n] = (Loader){.weights = weights, .queue = queue, .number = n, .count = count};
        loaders[n].thread = (Thread){.work = load_pieces, .argument = loaders + n};
        loaders[n].is_started = n && start_thread(&loaders[n].thread);
    }
    for (int n = 0; n < count; ++n) {
        if (loaders[n].is_started) join_thread(&loaders[n].thread);
        else load_pieces(loaders + n);
    }
    for (int n = 0; n < count; ++n) {
        if (!succeeded(loaders[n].code, "upload the weights")) return false;
        checksum ^= loaders[n].checksum;
    }
    return checksum == about_weights(bundle, "crc32")->integer || damaged(bundle, "weights.bin");
}

static bool has_right_size(const Bundle *bundle, const Weights *weights) {
    if (weights->file.size == weights->size) return true;
    fail(NN_BUNDLE_ERROR, "%s/weights.bin has %zu bytes", bundle->files.place, weights->file.size);
    return explain(" and should have %" PRIu64 ": copy or compile it again", weights->size);
}

/* Unless they are listed, the segments follow each other and fill the file. */
static bool locate_segments(Pool *pool, Weights *weights, const Bundle *bundle) {
    const Json *sizes = about_weights(bundle, "segments"), *listed = about_weights(bundle, "extents");
    const Json *item = listed->first;
    Buffer *buffer = weights->buffers;
    uint64_t done = 0;
    EACH(size, sizes) weights->size += (uint64_t)size->integer;
    if (listed->kind != JSON_ARRAY && !has_right_size(bundle, weights)) return false;
    if (!(weights->extents = take(pool, sizes->count + listed->count, sizeof *weights->extents))) return false;
    EACH(segment, sizes) {
        uint64_t place = 0, whole = (uint64_t)segment->integer;
        do {
            uint64_t start = item ? (uint64_t)element(item, 0)->integer : done;
            uint64_t size = item ? (uint64_t)element(item, 1)->integer : whole;
            if (size > whole - place || start > weights->file.size || size > weights->file.size - start) {
                return damaged(bundle, "weights.bin");
            }
            weights->extents[weights->extent_count++] = (Extent){buffer, (size_t)place, (size_t)start, (size_t)size};
            place += size;
            done += size;
            item = item ? item->next : NULL;
        } while (place < whole);
        ++buffer;
    }
    return true;
}

static bool can_lend(const Device *device, Bytes file) {
    return (device->type & TYPE_CPU || device->host_unified_memory) && (uintptr_t)file.data % ALIGNMENT == 0;
}

static bool make_images(Weights *weights, const Bundle *bundle, const Device *device) {
    Buffer *image = weights->buffers + bundle->segment_count;
    EACH(item, about_weights(bundle, "images")) {
        uint64_t segment = (uint64_t)member(item, "segment")->integer, pixel = (uint64_t)member(item, "pixel")->integer;
        if (segment >= bundle->segment_count || (pixel != 8 && pixel != 16)) return damaged(bundle, "manifest.json");
        if (!image_over(image++, device, weights->buffers + segment, (size_t)pixel)) return false;
    }
    return true;
}

static bool load_weights(Pool *pool, Weights *weights, const Bundle *bundle, const Device *device) {
    const Json *sizes = about_weights(bundle, "segments");
    weights->count = bundle->segment_count + bundle->image_count;
    Buffer *buffer = weights->buffers = take(pool, weights->count, sizeof *buffer);
    if (!buffer || !open_file(pool, &bundle->files, "weights.bin", &weights->file)) return false;
    if (!locate_segments(pool, weights, bundle)) return false;
    bool is_lent = weights->extent_count == sizes->count && can_lend(device, weights->file);
    const Extent *whole = weights->extents;
    EACH(segment, sizes) {
        size_t size = (size_t)segment->integer;
        if (is_lent ? !lend(buffer++, device, weights->file.data + whole++->start, size)
                    : !allocate_as(buffer++, device, size, READ_ONLY))
            return false;
    }
    bool is_loaded = load_all_pieces(weights, bundle, is_lent ? NULL : device->queue);
    if (!is_lent) close_file(&bundle->files, &weights->file);
    return is_loaded && make_images(weights, bundle, device);
}

/* Nothing that uses them may still be queued. Images go before their buffers. */
static void release_weights(Weights *weights, const Bundle *bundle) {
    while (weights->buffers && weights->count) release_buffers(weights->buffers + --weights->count, 1);
    close_file(&bundle->files, &weights->file);
    *weights = (Weights){.buffers = NULL};
}

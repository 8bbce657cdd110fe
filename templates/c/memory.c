/* ---- Device memory, and the weights in it. ---- */

enum {
    ALIGNMENT = 256, /* Kernels count on every tensor starting at a multiple of this many bytes. */
    HUGE_PAGE = 2 << 20,
    PIECE = 8 << 20, /* Bytes of weights that a thread loads at a time. */
    LOADERS = 8
};

/* On a CPU, the device works directly in `host`. */
typedef struct {
    Memory memory;
    void *host;
    size_t size;
    size_t serial; /* No other has the same, whereas a driver reuses the handle of one that was released. */
} Buffer;

/* Huge pages spare a CPU most of its address translation. */
static bool allocate_host(Buffer *buffer, size_t size) {
    if (posix_memalign(&buffer->host, size >= HUGE_PAGE ? HUGE_PAGE : 4096, size) != 0) {
        buffer->host = NULL;
        return fail(NN_MEMORY_ERROR, "there is not enough memory for a buffer of %zu bytes", size);
    }
#ifdef MADV_HUGEPAGE
    if (size >= HUGE_PAGE) madvise(buffer->host, size, MADV_HUGEPAGE);
#endif
    return true;
}

static bool allocate_as(Buffer *buffer, const Device *device, size_t size, uint64_t flags) {
    static size_t serial;
    int32_t code;
    bool is_cpu = device->type & TYPE_CPU;
    if (!check_allocation(device, size)) return false;
    if (is_cpu && !allocate_host(buffer, size)) return false;
    buffer->memory = cl.CreateBuffer(device->context, is_cpu ? USE_HOST_POINTER : flags, size, buffer->host, &code);
    buffer->size = size;
    buffer->serial = __atomic_add_fetch(&serial, 1, __ATOMIC_RELAXED);
    return succeeded(code, "allocate memory");
}

static bool allocate(Buffer *buffer, const Device *device, size_t size) {
    return allocate_as(buffer, device, size, READ_WRITE);
}

static bool clear(const Device *device, Memory memory, size_t offset, size_t size) {
    const uint32_t zero = 0;
    size_t unit = (offset | size) % sizeof zero ? 1 : sizeof zero;
    return !size ||
           succeeded(cl.EnqueueFillBuffer(device->queue, memory, &zero, unit, offset, size, NO_EVENTS), "clear memory");
}

/* Nothing that uses them may still be queued. */
static void release_buffers(Buffer *buffers, size_t count) {
    for (size_t n = 0; buffers && n < count; ++n) {
        if (buffers[n].memory) cl.ReleaseMemObject(buffers[n].memory);
        free(buffers[n].host);
        buffers[n] = (Buffer){NULL, NULL, 0, 0};
    }
}

/* One of a few threads that read, check and upload pieces of the weights side by side. */
typedef struct {
    const Device *device;
    const Buffer *buffers;
    uint64_t size; /* Of the file. */
    int file, number, count;
    void *piece;
    pthread_t thread;
    bool is_started, is_unreadable;
    int32_t code;
    uint32_t checksum; /* The share of its pieces. */
} Loader;

/* Every `count`-th piece, from the loader's `number` on. */
static void *load_pieces(void *argument) {
    Loader *loader = argument;
    const Buffer *buffer = loader->buffers;
    int turn = 0;
    for (uint64_t start = 0; start < loader->size; start += buffer++->size) {
        for (size_t offset = 0; offset < buffer->size; offset += PIECE) {
            size_t size = buffer->size - offset < PIECE ? buffer->size - offset : PIECE;
            if (turn++ % loader->count != loader->number) continue;
            loader->is_unreadable = pread(loader->file, loader->piece, size, (off_t)(start + offset)) != (ssize_t)size;
            if (loader->is_unreadable) return NULL;
            loader->checksum ^= crc_share(extend_crc(0, loader->piece, size), loader->size - start - offset - size);
            loader->code = cl.EnqueueWriteBuffer(
                loader->device->queue, buffer->memory, true, offset, size, loader->piece, NO_EVENTS);
            if (loader->code) return NULL;
        }
    }
    return NULL;
}

static bool fill_weights(Pool *pool, Loader common, const Bundle *bundle) {
    Loader loaders[LOADERS];
    uint32_t checksum = 0;
    size_t room = common.size < PIECE ? (size_t)common.size : PIECE;
    common.count = common.size / PIECE < LOADERS ? (int)(common.size / PIECE) + 1 : LOADERS;
    char *pieces = take(pool, (size_t)common.count, room + 1);
    if (!pieces) return false;
    for (int n = 0; n < common.count; ++n) {
        loaders[n] = common;
        loaders[n].number = n;
        loaders[n].piece = pieces + (size_t)n * room;
        loaders[n].is_started = n && pthread_create(&loaders[n].thread, NULL, load_pieces, loaders + n) == 0;
    }
    for (int n = 0; n < common.count; ++n) {
        if (loaders[n].is_started) pthread_join(loaders[n].thread, NULL);
        else load_pieces(loaders + n);
    }
    for (int n = 0; n < common.count; ++n) {
        if (loaders[n].is_unreadable) return damaged(bundle, "weights.bin");
        if (!succeeded(loaders[n].code, "upload the weights")) return false;
        checksum ^= loaders[n].checksum;
    }
    return checksum == member(member(bundle->manifest, "weights"), "crc32")->integer || damaged(bundle, "weights.bin");
}

static bool read_weights(Pool *pool, FILE *file, const Bundle *bundle, const Device *device, Buffer *buffers) {
    const Json *segments = member(member(bundle->manifest, "weights"), "segments");
    Loader common = {.device = device, .buffers = buffers, .file = fileno(file)};
    struct stat facts;
    EACH(segment, segments) common.size += (uint64_t)segment->integer;
    if (fstat(common.file, &facts) != 0) return cannot_read("weights.bin");
    if ((uint64_t)facts.st_size != common.size) {
        fail(NN_BUNDLE_ERROR, "%s/weights.bin has %" PRIu64 " bytes", bundle->directory, (uint64_t)facts.st_size);
        return explain(" and should have %" PRIu64 ": copy or compile it again", common.size);
    }
    EACH(segment, segments) {
        if (!allocate_as(buffers++, device, (size_t)segment->integer, READ_ONLY)) return false;
    }
    return fill_weights(pool, common, bundle);
}

/* Fill one of `buffers` from each segment of the file. */
static bool load_weights(Pool *pool, const Bundle *bundle, const Device *device, Buffer *buffers) {
    FILE *file = open_file(pool, bundle, "weights.bin");
    if (!file) return false;
    Pool pieces = {NULL};
    bool is_loaded = read_weights(&pieces, file, bundle, device, buffers);
    drain(&pieces);
    fclose(file);
    return is_loaded;
}

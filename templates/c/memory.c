/* ---- Device memory, and the weights in it. ---- */

enum {
    ALIGNMENT = 256, /* Kernels count on every tensor starting at a multiple of this many bytes. */
    HUGE_PAGE = 2 << 20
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

/* If `buffer` has host memory already, that is its contents, and kernels only read them. */
static bool allocate(Buffer *buffer, const Device *device, size_t size) {
    static size_t serial;
    int32_t code;
    bool is_cpu = device->type & TYPE_CPU;
    if (!check_allocation(device, size)) return false;
    if (is_cpu && !buffer->host && !allocate_host(buffer, size)) return false;
    uint64_t flags = is_cpu ? USE_HOST_POINTER : buffer->host ? READ_ONLY | COPY_HOST_POINTER : READ_WRITE;
    buffer->memory = cl.CreateBuffer(device->context, flags, size, buffer->host, &code);
    buffer->size = size;
    buffer->serial = __atomic_add_fetch(&serial, 1, __ATOMIC_RELAXED);
    if (!is_cpu) {
        free(buffer->host);
        buffer->host = NULL;
    }
    return succeeded(code, "allocate memory");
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

static bool read_weights(FILE *file, const Bundle *bundle, const Device *device, Buffer *buffer) {
    const Json *description = member(bundle->manifest, "weights"), *segments = member(description, "segments");
    struct stat facts;
    uint64_t expected = 0;
    uint32_t checksum = 0;
    EACH(segment, segments) expected += (uint64_t)segment->integer;
    if (fstat(fileno(file), &facts) != 0) return cannot_read("weights.bin");
    if ((uint64_t)facts.st_size != expected) {
        fail(NN_BUNDLE_ERROR, "%s/weights.bin has %" PRIu64 " bytes", bundle->directory, (uint64_t)facts.st_size);
        return explain(" and should have %" PRIu64 ": copy or compile it again", expected);
    }
    EACH(segment, segments) {
        size_t size = (size_t)segment->integer;
        if (!allocate_host(buffer, size)) return false;
        if (fread(buffer->host, 1, size, file) != size) return damaged(bundle, "weights.bin");
        checksum = extend_crc(checksum, buffer->host, size);
        if (!allocate(buffer++, device, size)) return false;
    }
    return checksum == member(description, "crc32")->integer || damaged(bundle, "weights.bin");
}

/* Fill one of `buffers` from each segment of the file. */
static bool load_weights(Pool *pool, const Bundle *bundle, const Device *device, Buffer *buffers) {
    FILE *file = open_file(pool, bundle, "weights.bin");
    if (!file) return false;
    bool is_loaded = read_weights(file, bundle, device, buffers);
    fclose(file);
    return is_loaded;
}

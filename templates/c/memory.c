/* ---- Device memory. ---- */

enum { ALIGNMENT = 256 }; /* Kernels count on every tensor starting at a multiple of this many bytes. */

/* On a CPU, the device works directly in `host`. */
typedef struct {
    Memory memory;
    void *host;
    size_t size;
    size_t serial; /* No other has the same, whereas a driver reuses the handle of one that was released. */
} Buffer;

static bool create_buffer(Buffer *buffer, const Device *device, size_t size, uint64_t flags, void *host) {
    static size_t serial;
    int32_t code;
    buffer->memory = cl.CreateBuffer(device->context, flags, size, host, &code);
    buffer->size = size;
    buffer->serial = add_atomically(&serial, 1);
    return succeeded(code, "allocate memory");
}

static bool allocate_as(Buffer *buffer, const Device *device, size_t size, uint64_t flags) {
    if (!check_allocation(device, size)) return false;
    if (!(device->type & TYPE_CPU)) return create_buffer(buffer, device, size, flags, NULL);
    if (!(buffer->host = allocate_pages(size))) {
        return fail(NN_MEMORY_ERROR, "there is not enough memory for a buffer of %zu bytes", size);
    }
    return create_buffer(buffer, device, size, USE_HOST_POINTER, buffer->host);
}

/* A buffer whose kernels read `data` where it lies. Intel's GPU driver takes pages that cannot be written only if it is
 * told that the host will not write either. */
static bool lend(Buffer *buffer, const Device *device, const void *data, size_t size) {
    uint64_t flags = USE_HOST_POINTER | READ_ONLY | HOST_READ_ONLY;
    return check_allocation(device, size) && create_buffer(buffer, device, size, flags, (void *)data);
}

/* The same memory, as pixels of 8 or 16 bytes, in four channels. */
static bool image_over(Buffer *image, const Device *device, const Buffer *buffer, size_t pixel) {
    size_t pixels = buffer->size / pixel;
    uint64_t limit = device->image_support ? device->image_max_buffer_size : 0;
    ImageFormat format = {CHANNELS_RGBA, pixel == 16 ? CHANNEL_32_BITS : CHANNEL_16_BITS};
    ImageDescription description = {.type = IMAGE_OVER_BUFFER, .width = pixels, .buffer = buffer->memory};
    int32_t code;
    if (pixels > limit) return fail(NN_DEVICE_ERROR, NEEDS_IMAGE, (uint64_t)pixels, limit);
    image->memory = cl.CreateImage(device->context, READ_ONLY, &format, &description, NULL, &code);
    return succeeded(code, "make an image");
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

/* Without the marker, Rusticl 22 would not wait for the commands that have been flushed. */
static int32_t finish(Queue queue) {
    cl.EnqueueMarkerWithWaitList(queue, NO_EVENTS);
    return cl.Finish(queue);
}

/* Nothing that uses them may still be queued. */
static void release_buffers(Buffer *buffers, size_t count) {
    for (size_t n = 0; buffers && n < count; ++n) {
        if (buffers[n].memory) cl.ReleaseMemObject(buffers[n].memory);
        free_pages(buffers[n].host);
        buffers[n] = (Buffer){NULL, NULL, 0, 0};
    }
}

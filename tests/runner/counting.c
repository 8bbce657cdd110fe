/* The C runner, with a count of what it asks of the driver. */

#include "model.c"

struct {
    int arguments, fills, buffers, launches;
    int kernels; /* The distinct kernel objects among the launches. */
} counts;

static __typeof__(cl) real;
static Kernel launched[256];

static int32_t count_argument(Kernel kernel, uint32_t number, size_t size, const void *value) {
    ++counts.arguments;
    return real.SetKernelArg(kernel, number, size, value);
}

static int32_t count_fill(Queue queue, Memory memory, const void *pattern, size_t unit, size_t offset, size_t size,
                          uint32_t count, const void *events, void *event) {
    ++counts.fills;
    return real.EnqueueFillBuffer(queue, memory, pattern, unit, offset, size, count, events, event);
}

static Memory count_buffer(Context context, uint64_t flags, size_t size, void *host, int32_t *code) {
    ++counts.buffers;
    return real.CreateBuffer(context, flags, size, host, code);
}

static int32_t count_launch(Queue queue, Kernel kernel, uint32_t rank, const size_t *offset, const size_t *size,
                            const size_t *group, uint32_t count, const void *events, void *event) {
    int number = 0;
    while (number < counts.kernels && launched[number] != kernel) ++number;
    if (number == counts.kernels) launched[counts.kernels++] = kernel;
    ++counts.launches;
    return real.EnqueueNDRangeKernel(queue, kernel, rank, offset, size, group, count, events, event);
}

/* As on a GPU. */
void run_ahead(model_runner *runner) { runner->language.ahead = MOST_AHEAD; }

/* Once a runner has been created. */
void start_counting(void) {
    memset(&counts, 0, sizeof counts);
    if (!real.SetKernelArg) real = cl;
    cl.SetKernelArg = count_argument;
    cl.EnqueueFillBuffer = count_fill;
    cl.CreateBuffer = count_buffer;
    cl.EnqueueNDRangeKernel = count_launch;
}

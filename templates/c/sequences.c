/* ---- The part of a state that only a language model has.
 *
 * It is a list of tokens. The cache holds the first so many of them, and grows in place. So any others are simply fed
 * with the next call, and whatever the device has appended beyond them counts for nothing. ---- */

enum { INBOX_COUNT = MOST_AHEAD + 1 }; /* For the tokens that are on their way to the host. */

typedef struct {
    int64_t *tokens; /* With room for the context. */
    size_t length, cached;
    size_t edition; /* By this a generation knows that it has been overtaken. */

    Buffer ids, logits, draw; /* Through these the plans pass values on. A sampler writes the first id. */
    Memory pinned;            /* A driver may make a read wait, unless it is into memory that the driver has pinned. */
    int64_t *inboxes;
    Queue queue;
} Sequence;

static bool allocate_sequence(Pool *pool, Sequence *sequence, const Language *language, const Device *device) {
    const size_t size = INBOX_COUNT * sizeof *sequence->inboxes;
    int32_t code;
    if (!language->context) return true;
    if (!(sequence->tokens = take(pool, language->context, sizeof *sequence->tokens)) ||
        !allocate(&sequence->ids, device, padded_size(language->block * sizeof(int64_t), NN_INT64)) ||
        !allocate(&sequence->logits, device, language->vocabulary * sizeof(float)) ||
        !allocate(&sequence->draw, device, sizeof(Draw))) {
        return false;
    }
    sequence->queue = device->queue;
    sequence->pinned = cl.CreateBuffer(device->context, ALLOCATE_HOST_POINTER, size, NULL, &code);
    if (!succeeded(code, "allocate memory")) return false;
    sequence->inboxes =
        cl.EnqueueMapBuffer(device->queue, sequence->pinned, true, MAP_WRITE, 0, size, NO_EVENTS, &code);
    return succeeded(code, "map memory");
}

/* Nothing that uses it may still be queued. */
static void release_sequence(Sequence *sequence) {
    if (sequence->inboxes) {
        cl.EnqueueUnmapMemObject(sequence->queue, sequence->pinned, sequence->inboxes, NO_EVENTS);
        finish(sequence->queue);
    }
    if (sequence->pinned) cl.ReleaseMemObject(sequence->pinned);
    release_buffers(&sequence->ids, 1);
    release_buffers(&sequence->logits, 1);
    release_buffers(&sequence->draw, 1);
}

static void hold(Sequence *sequence, size_t length, size_t cached) {
    sequence->length = length;
    sequence->cached = cached;
    ++sequence->edition;
}

static bool check_ids(const Language *language, const int64_t *ids, size_t count) {
    for (size_t n = 0; n < count; ++n) {
        if ((uint64_t)ids[n] < language->vocabulary) continue;
        fail(NN_INPUT_ERROR, "token %" PRId64 " is outside the vocabulary", ids[n]);
        return explain(", which is 0..%zu", language->vocabulary - 1);
    }
    return true;
}

/* A generation goes on from the tokens, and so needs room for one more. */
static bool check_context(const Language *language, size_t held, size_t given, bool is_continued) {
    if (!given && !(held && is_continued)) {
        return fail(NN_INPUT_ERROR, "there are no tokens to go on from: give at least one id");
    }
    if (given <= language->context && held + given + is_continued <= language->context) return true;
    fail(NN_INPUT_ERROR, "the context is full: it has room for %zu tokens", language->context);
    explain(", and there are %zu%s", held + given, is_continued ? " to go on from" : "");
    return explain(". Give fewer, reset the state, or compile the model with a larger --context");
}

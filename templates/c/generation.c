/* ---- Generating. The sampler writes each token where the next step reads it, so steps are enqueued ahead. ---- */

typedef struct {
    nn_runner *runner;
    nn_state *state;
    const nn_generation *settings;
    Piece piece;
    size_t edition;              /* Of the sequence, while it is this generation's. */
    size_t first, coming, end;   /* Positions: of the first token, of the next to enqueue, and after the last. */
    Event arrivals[INBOX_COUNT]; /* Of those that are on their way. */
} Generator;

/* Enqueue the choice of the coming token, and its way to the host. */
static bool sample(Generator *generator) {
    nn_runner *runner = generator->runner;
    const Sequence *sequence = &generator->state->sequence;
    const bool is_random = generator->settings->temperature > 0;
    const Draw numbers = draw_at(generator->settings, generator->coming);
    const size_t inbox = generator->coming % INBOX_COUNT;
    Plan *plan = runner->language.samplers[is_random ? RANDOM_SAMPLER : GREEDY_SAMPLER].plans.items;
    Queue queue = runner->device->queue;
    int32_t code = 0;
    if (is_random) {
        code =
            cl.EnqueueFillBuffer(queue, sequence->draw.memory, &numbers, sizeof numbers, 0, sizeof numbers, NO_EVENTS);
    }
    if (!succeeded(code, "copy an input")) return false;
    lock_mutex(&plan->lock);
    bool is_fine = prepare_plan(plan, &runner->programs, runner->weights.buffers) &&
                   bind_buffer(plan->inputs, &sequence->logits) &&
                   (!is_random || bind_buffer(plan->inputs + 1, &sequence->draw)) &&
                   bind_buffer(plan->outputs, &sequence->ids) &&
                   take_steps(plan->steps, plan->arenas, &generator->piece);
    unlock_mutex(&plan->lock);
    if (!is_fine) return unfit(runner->device, runner->bundle.manifest);
    if (generator->arrivals[inbox]) cl.ReleaseEvent(generator->arrivals[inbox]);
    generator->arrivals[inbox] = NULL;
    code = cl.EnqueueReadBuffer(queue, sequence->ids.memory, false, 0, sizeof(int64_t), sequence->inboxes + inbox, 0,
                                NULL, generator->arrivals + inbox);
    return succeeded(code, "compute a token");
}

static bool enqueue_ahead(Generator *generator, size_t position) {
    nn_runner *runner = generator->runner;
    size_t last = position + runner->language.ahead, coming;
    while ((coming = generator->coming) <= last && coming < generator->end && coming < runner->language.context) {
        bool is_fed = coming == generator->first ? feed_blocks(runner, generator->state, coming, &generator->piece)
                                                 : forward(runner, generator->state, 1, coming - 1, &generator->piece);
        if (!is_fed || !sample(generator)) return false;
        ++generator->coming;
    }
    return succeeded(cl.Flush(runner->device->queue), "run the model");
}

/* Add one to the sequence. Called with the state's lock held. */
static bool next_token(Generator *generator, int64_t *token) {
    Sequence *sequence = &generator->state->sequence;
    const size_t position = sequence->length, inbox = position % INBOX_COUNT;
    if (sequence->edition != generator->edition) {
        return fail(NN_INPUT_ERROR, "the state has been changed since this generation began: call generate again");
    }
    if (!check_context(&generator->runner->language, position, 0, true) || !enqueue_ahead(generator, position) ||
        !succeeded(cl.WaitForEvents(1, generator->arrivals + inbox), "compute a token")) {
        return false;
    }
    if ((*token = sequence->inboxes[inbox]) < 0) {
        fail(NN_DEVICE_ERROR, "the model's logits are not numbers after %zu tokens", position);
        return explain(": if its values overflow, compile it with --precision bf16 or fp32");
    }
    sequence->tokens[sequence->length++] = *token;
    sequence->cached = position;
    return true;
}

static bool is_end(const Language *language, const nn_generation *settings, int64_t token) {
    bool is_found = false;
    if (settings->stop) {
        for (size_t n = 0; n < settings->stop_count; ++n) is_found |= settings->stop[n] == token;
    } else {
        EACH(end, language->end_tokens) is_found |= end->integer == token;
    }
    return is_found;
}

/* The sequence takes the ids. Called with the state's lock held. */
static bool begin(Generator *generator, const int64_t *ids, size_t count) {
    Sequence *sequence = &generator->state->sequence;
    const size_t most = generator->settings->max_tokens, first = sequence->length + count;
    if (!check_context(&generator->runner->language, sequence->length, count, most != 0)) return false;
    if (count) memcpy(sequence->tokens + sequence->length, ids, count * sizeof *ids);
    hold(sequence, first, sequence->cached < first ? sequence->cached : first - 1);
    generator->edition = sequence->edition;
    generator->first = generator->coming = first;
    generator->end = most < SIZE_MAX - first ? first + most : SIZE_MAX;
    return true;
}

/* No lock is held during the callback. */
static bool deliver(Generator *generator, const int64_t *ids, size_t count, nn_token_callback *callback, void *user) {
    Mutex *lock = &generator->state->lock;
    Pool pool = {NULL};
    lock_mutex(lock);
    bool is_fine = start_piece(&pool, generator->runner, &generator->piece) && begin(generator, ids, count);
    unlock_mutex(lock);
    for (size_t position = generator->first; is_fine && position < generator->end; ++position) {
        int64_t token = 0;
        lock_mutex(lock);
        is_fine = next_token(generator, &token);
        unlock_mutex(lock);
        if (is_fine && (callback(token, user) || is_end(&generator->runner->language, generator->settings, token)))
            break;
    }
    for (size_t n = 0; n < INBOX_COUNT; ++n) {
        if (generator->arrivals[n]) cl.ReleaseEvent(generator->arrivals[n]);
    }
    drain(&pool);
    return is_fine;
}

/* For a generation that brings no state: the one that the last of those left, or else a new one. */
static nn_state *borrow_idle(nn_runner *runner) {
    nn_state *state = swap_atomically(&runner->idle, NULL);
    if (state) forget(state);
    else if (!(state = start_afresh(&runner->bundle, &runner->language, runner->device, 0)))
        unfit(runner->device, runner->bundle.manifest);
    return state;
}

static void return_idle(nn_runner *runner, nn_state *state) {
    if (!(state = swap_atomically(&runner->idle, state))) return;
    finish(runner->device->queue);
    discard(state);
}

static bool generate(nn_runner *runner, nn_state *state, const int64_t *ids, size_t count,
                     const nn_generation *settings, nn_token_callback *callback, void *user) {
    if (!refuse_fork() || !is_given(runner, "the runner") || !check_owner(runner, state)) return false;
    const Language *language = &runner->language;
    if (!language->context) return fail(NN_INPUT_ERROR, "this bundle is not a language model, so it cannot generate");
    if (!callback) return fail(NN_INPUT_ERROR, "the callback is NULL");
    if (!check_sampling(settings) || (count && !is_given(ids, "the array of ids")) ||
        !check_ids(language, ids, count) ||
        (settings->stop && !check_ids(language, settings->stop, settings->stop_count))) {
        return false;
    }
    Generator generator = {.runner = runner, .state = state ? state : borrow_idle(runner), .settings = settings};
    bool is_done = generator.state && deliver(&generator, ids, count, callback, user);
    if (!state && generator.state) return_idle(runner, generator.state);
    return is_done;
}

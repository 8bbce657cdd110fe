/* ---- What the bundle of a language model has besides its plans: its limits, and the plans that choose a token. ----
 */

enum { MOST_AHEAD = 3 };

typedef enum { GREEDY_SAMPLER, RANDOM_SAMPLER, SAMPLER_COUNT } SamplerKind;

/* The manifest describes one as it does the model, so it is read as a bundle of its own that shares the kernels. */
typedef struct {
    Bundle bundle;
    Plans plans; /* There is one. */
} Sampler;

typedef struct {
    size_t vocabulary, context, block; /* They are 0 for any other model. */
    size_t ahead;                      /* Steps that are queued while the host waits for a token. */
    const Json *end_tokens;
    Sampler samplers[SAMPLER_COUNT];
} Language;

#define EACH_SAMPLER(sampler, language) \
    for (Sampler *sampler = (language)->samplers; sampler < (language)->samplers + SAMPLER_COUNT; ++sampler)

static bool read_sampler(Pool *pool, Sampler *sampler, const Bundle *bundle, const Json *section, size_t input_count,
                         const Device *device) {
    Bundle *own = &sampler->bundle;
    *own = *bundle;
    own->manifest = section;
    count_ports(own);
    if (!is_consistent(own) || own->state_count || own->counts[INPUTS] != input_count || own->counts[OUTPUTS] != 1) {
        return damaged(bundle, "manifest.json");
    }
    return read_plans(pool, &sampler->plans, own, device) &&
           (!sampler->plans.size_count || damaged(bundle, "manifest.json"));
}

static bool read_language(Pool *pool, Language *language, const Bundle *bundle, const Device *device) {
    const Json *decoder = member(bundle->manifest, "decoder"), *samplers = member(decoder, "samplers");
    if (!decoder->count) return true;
    language->vocabulary = (size_t)member(decoder, "vocabulary")->integer;
    language->context = (size_t)member(decoder, "context")->integer;
    language->block = (size_t)member(decoder, "block")->integer;
    language->ahead = device->type & TYPE_CPU ? 0 : MOST_AHEAD; /* A CPU's cores are the host's too. */
    language->end_tokens = member(decoder, "end_tokens");
    if (!language->context || !language->block || bundle->counts[INPUTS] != 1 || bundle->counts[OUTPUTS] != 1) {
        return damaged(bundle, "manifest.json");
    }
    return read_sampler(pool, language->samplers + GREEDY_SAMPLER, bundle, member(samplers, "greedy"), 1, device) &&
           read_sampler(pool, language->samplers + RANDOM_SAMPLER, bundle, member(samplers, "random"), 2, device);
}

/* The top 24 bits of SplitMix64's output of this number. So a token's draw depends on no earlier one. */
static float uniform_at(uint64_t seed, size_t position) {
    uint64_t x = seed + position * UINT64_C(0x9E3779B97F4A7C15);
    x = (x ^ x >> 30) * UINT64_C(0xBF58476D1CE4E5B9);
    x = (x ^ x >> 27) * UINT64_C(0x94D049BB133111EB);
    return (float)(x >> 40) * 0x1p-24f;
}

static bool check_sampling(const nn_generation *settings) {
    if (!(settings->temperature >= 0 && settings->temperature <= DBL_MAX)) {
        return fail(NN_INPUT_ERROR, "temperature must be a finite number of at least 0, not %g", settings->temperature);
    }
    return (settings->top_p >= 0 && settings->top_p <= 1) ||
           fail(NN_INPUT_ERROR, "top_p must be a number from 0 to 1, not %g", settings->top_p);
}

/* The second input of the random sampler. */
typedef struct {
    float temperature, top_k, top_p, uniform;
} Draw;

/* For the token that has `position` others before it. Any device can divide by a temperature within these bounds. */
static Draw draw_at(const nn_generation *settings, size_t position) {
    double temperature = settings->temperature < 1e-30 ? 1e-30 : settings->temperature;
    return (Draw){(float)(temperature > 1e30 ? 1e30 : temperature), (float)settings->top_k, (float)settings->top_p,
                  uniform_at(settings->seed, position)};
}

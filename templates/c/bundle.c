/* ---- Reading a bundle's files, and refusing any that the manifest does not vouch for. ---- */

enum { FORMAT_VERSION = 3 };

static const struct {
    const char *name;
    size_t size;
} DTYPES[] = {
    [0] = {"an unknown type", 1},  [NN_BOOL] = {"bool", 1},       [NN_INT8] = {"int8", 1},
    [NN_UINT8] = {"uint8", 1},     [NN_INT16] = {"int16", 2},     [NN_UINT16] = {"uint16", 2},
    [NN_INT32] = {"int32", 4},     [NN_UINT32] = {"uint32", 4},   [NN_INT64] = {"int64", 8},
    [NN_UINT64] = {"uint64", 8},   [NN_FLOAT16] = {"float16", 2}, [NN_FLOAT32] = {"float32", 4},
    [NN_FLOAT64] = {"float64", 8},
};

typedef struct {
    const char *name, *text;
} Source;

typedef enum { INPUTS, OUTPUTS } Side;

static const struct {
    const char *list, *one;
} SIDES[] = {[INPUTS] = {"inputs", "input"}, [OUTPUTS] = {"outputs", "output"}};

typedef struct {
    Files files;
    const Json *manifest; /* Once a form is chosen, as if the bundle had no other. */
    Source *sources; /* They are built later, by when the folder may hold another bundle or be gone. */
    size_t source_count, state_count;
    size_t segment_count, image_count; /* Of the weights. */
    size_t counts[2]; /* Of the inputs and of the outputs that callers see. */
} Bundle;

static bool damaged(const Bundle *bundle, const char *name) {
    fail(NN_BUNDLE_ERROR, "%s/%s is damaged, or belongs to another bundle", bundle->files.place, name);
    return explain(": copy or compile the bundle again");
}

/* Carriage returns are dropped, because version control may add them. */
static char *read_text(Pool *pool, const Bundle *bundle, const char *name) {
    Bytes file = {NULL, 0};
    size_t kept = 0;
    char *text = open_file(pool, &bundle->files, name, &file) ? take(pool, file.size + 1, 1) : NULL;
    for (size_t n = 0; text && n < file.size; ++n) {
        if (file.data[n] != '\r') text[kept++] = (char)file.data[n];
    }
    close_file(&bundle->files, &file);
    return text && (strlen(text) == kept || damaged(bundle, name)) ? text : NULL;
}

/* Of everything before the name of the last member, which holds the result. */
static uint32_t manifest_checksum(const char *text) {
    const char *end = text;
    for (const char *at = text; (at = strstr(at, "\"checksum\"")); ++at) end = at;
    return extend_crc(0, text, (size_t)(end - text));
}

static nn_dtype dtype_named(const char *name) {
    size_t dtype = COUNT(DTYPES) - 1;
    while (dtype && !equals(DTYPES[dtype].name, name)) --dtype;
    return (nn_dtype)dtype;
}

static size_t source_number(const Bundle *bundle, const char *name) {
    size_t number = 0;
    while (number < bundle->source_count && !equals(bundle->sources[number].name, name)) ++number;
    return number;
}

static size_t open_axis_count(const Json *plan) {
    size_t count = 0;
    EACH(port, member(plan, "outputs")) count += member(port, "open_axes")->count;
    return count;
}

/* The runner puts the inputs or outputs that callers see first, and then one for each entry of the state. This is the
 * place, in that order, of the one that has this number in the manifest. */
static size_t place_of(const Bundle *bundle, Side side, size_t number) {
    size_t place = number, kept = bundle->counts[side];
    EACH(entry, member(bundle->manifest, "state")) {
        uint64_t own = (uint64_t)member(entry, SIDES[side].one)->integer;
        if (own == number) return kept;
        place -= own < number;
        ++kept;
    }
    return place;
}

static bool are_sound_ports(const Bundle *bundle, Side side) {
    const Json *ports = member(bundle->manifest, SIDES[side].list);
    size_t kept = bundle->counts[side];
    bool is_sound = true;
    EACH(port, ports) {
        is_sound &= dtype_named(member(port, "dtype")->text) && member(port, "shape")->count <= NN_MAX_RANK;
    }
    EACH(entry, member(bundle->manifest, "state")) {
        uint64_t number = (uint64_t)member(entry, SIDES[side].one)->integer;
        is_sound &= number < ports->count && place_of(bundle, side, (size_t)number) == kept++;
    }
    EACH(plan, member(bundle->manifest, "plans")) {
        is_sound &= member(plan, SIDES[side].list)->count == ports->count;
        EACH(port, member(plan, SIDES[side].list)) {
            const Json *shape = member(port, "shape");
            is_sound &= shape->count <= NN_MAX_RANK && !(member(port, "batched")->integer && bundle->state_count);
            EACH(axis, member(port, "open_axes")) is_sound &= (uint64_t)axis->integer < shape->count;
        }
    }
    return is_sound;
}

/* The checksum stands for the numbers. This, with the Decoder of each plan, makes sure that following the manifest
 * stays inside our own arrays. */
static bool is_consistent(const Bundle *bundle) {
    bool is_sound = member(bundle->manifest, "plans")->count > 0;
    EACH(program, member(bundle->manifest, "programs")) {
        EACH(kernel, program) is_sound &= source_number(bundle, kernel->text) < bundle->source_count;
    }
    return is_sound && are_sound_ports(bundle, INPUTS) && are_sound_ports(bundle, OUTPUTS);
}

static const Json *about_weights(const Bundle *bundle, const char *key) {
    return member(member(bundle->manifest, "weights"), key);
}

static void count_weights(Bundle *bundle) {
    bundle->segment_count = about_weights(bundle, "segments")->count;
    bundle->image_count = about_weights(bundle, "images")->count;
}

static void count_ports(Bundle *bundle) {
    bundle->state_count = member(bundle->manifest, "state")->count;
    bundle->counts[INPUTS] = member(bundle->manifest, "inputs")->count - bundle->state_count;
    bundle->counts[OUTPUTS] = member(bundle->manifest, "outputs")->count - bundle->state_count;
}

static bool read_manifest(Pool *pool, Bundle *bundle) {
    char *text = read_text(pool, bundle, "manifest.json");
    if (!text) return false;
    uint32_t checksum = manifest_checksum(text);
    Parser parser = {pool, text, false};
    const Json *manifest = bundle->manifest = parse_value(&parser, 0);
    if (parser.is_out_of_memory) return false;
    const Json *version = manifest ? member(manifest, "format_version") : &JSON_ABSENT;
    if (version->kind != JSON_INTEGER || parser.at[strspn(parser.at, " \t\n")]) return damaged(bundle, "manifest.json");
    if (version->integer < 1 || version->integer > FORMAT_VERSION) {
        fail(NN_BUNDLE_ERROR, "%s/manifest.json has format version %" PRId64, bundle->files.place, version->integer);
        explain(", and this runner reads %d", FORMAT_VERSION);
        return explain(": use the runner that came with the bundle, or compile it again");
    }
    count_ports(bundle);
    return member(manifest, "checksum")->integer == checksum || damaged(bundle, "manifest.json");
}

static bool read_sources(Pool *pool, Bundle *bundle) {
    const Json *kernels = member(bundle->manifest, "kernels");
    if (!(bundle->sources = take(pool, kernels->count, sizeof *bundle->sources))) return false;
    EACH(kernel, kernels) {
        const char *name = compose(pool, "kernels/%s.cl", kernel->key);
        const char *text = name ? read_text(pool, bundle, name) : NULL;
        if (!text) return false;
        if (extend_crc(0, text, strlen(text)) != kernel->integer) return damaged(bundle, name);
        bundle->sources[bundle->source_count++] = (Source){kernel->key, text};
    }
    return true;
}

static bool read_bundle(Pool *pool, Bundle *bundle) {
    if (!read_manifest(pool, bundle) || !read_sources(pool, bundle)) return false;
    return is_consistent(bundle) || damaged(bundle, "manifest.json");
}

/* The bytes in a tensor of this type and shape, or false if an extent is open or the product overflows. */
static bool measure(const nn_tensor *tensor, size_t *size) {
    *size = DTYPES[tensor->dtype].size;
    for (size_t axis = 0; axis < tensor->rank; ++axis) {
        if (tensor->shape[axis] < 0 || (*size && (uint64_t)tensor->shape[axis] > SIZE_MAX / 2 / *size)) {
            *size = 0;
            return false;
        }
        *size *= (size_t)tensor->shape[axis];
    }
    return true;
}

/* An input or output of the manifest, with its own shape or with a plan's. */
static nn_tensor describe_port(const Json *port, const Json *shape) {
    nn_tensor tensor = {.name = member(port, "name")->text, .dtype = dtype_named(member(port, "dtype")->text)};
    EACH(extent, shape) tensor.shape[tensor.rank++] = extent->kind == JSON_INTEGER ? extent->integer : -1;
    measure(&tensor, &tensor.size);
    return tensor;
}

/* ---- Building kernels, with a cache of built programs that any number of processes, of either runner, share. ---- */

/* The kernels of one bundle on one device. Each is built at most once. */
typedef struct {
    const Device *device;
    const Bundle *bundle;
    pthread_mutex_t lock;
    Program *built; /* For each of the bundle's sources, a reference to the program that holds it, or NULL. */
} Programs;

/* PoCL has a cache of its own. */
static bool uses_binaries(const Device *device) { return !is_pocl(device->platform_name); }

static const char *build_options(const Device *device) {
    return device->single_fp_config & FP_CORRECTLY_ROUNDED_DIVIDE_SQRT ? BUILD_ROUNDING_OPTIONS : BUILD_OPTIONS;
}

/* An entry of the cache is a digest of its key and its binary, then the binary. Any fault in it means a build. */
typedef struct {
    uint8_t key[DIGEST_BYTES];
    char *path;
} Entry;

static const char *cache_directory(Pool *pool) {
    struct passwd account, *user = NULL;
    char strings[4096];
    const char *chosen = setting(BUILD_CACHE_VARIABLE), *home = getenv("HOME");
    if (!home && getpwuid_r(getuid(), &account, strings, sizeof strings, &user) == 0 && user) home = user->pw_dir;
    return chosen ? chosen : in_cache_home(pool, home, BUILD_CACHE_FOLDER);
}

static bool locate_entry(Pool *pool, Entry *entry, const Device *device, const char *source) {
    const char *identity[] = {BUILD_CACHE_KEY(device), build_options(device)};
    char hex[2 * DIGEST_BYTES + 1];
    Sha256 hash = SHA256_START;
    for (size_t n = 0; n < COUNT(identity); ++n) sha256_add(&hash, identity[n], strlen(identity[n]) + 1);
    sha256_add(&hash, source, strlen(source));
    sha256_finish(&hash, entry->key);
    for (int n = 0; n < DIGEST_BYTES; ++n) snprintf(hex + 2 * n, 3, "%02x", entry->key[n]);
    const char *directory = cache_directory(pool);
    return directory && (entry->path = compose(pool, "%s/%s.bin", directory, hex));
}

static void digest_entry(const Entry *entry, const uint8_t *binary, size_t size, uint8_t digest[DIGEST_BYTES]) {
    Sha256 hash = SHA256_START;
    sha256_add(&hash, entry->key, DIGEST_BYTES);
    sha256_add(&hash, binary, size);
    sha256_finish(&hash, digest);
}

static Program build_binary(const Device *device, const uint8_t *binary, size_t size) {
    int32_t code;
    Program program = cl.CreateProgramWithBinary(device->context, 1, &device->id, &size, &binary, NULL, &code);
    if (code != 0) return NULL;
    if (cl.BuildProgram(program, 1, &device->id, build_options(device), NULL, NULL) == 0) return program;
    cl.ReleaseProgram(program);
    return NULL;
}

static Program load_entry(Pool *pool, const Entry *entry, const Device *device) {
    uint8_t digest[DIGEST_BYTES];
    size_t size = 0;
    FILE *file = fopen(entry->path, "rb");
    const char *data = file ? read_all(pool, file, entry->path, &size) : NULL;
    if (!data || size <= DIGEST_BYTES) return NULL;
    const uint8_t *binary = (const uint8_t *)data + DIGEST_BYTES;
    size -= DIGEST_BYTES;
    digest_entry(entry, binary, size, digest);
    return memcmp(digest, data, DIGEST_BYTES) == 0 ? build_binary(device, binary, size) : NULL;
}

/* A program has a binary for each device of its context, and a caller's context may have several. */
static const uint8_t *binary_of(Pool *pool, Program program, DeviceId id, size_t *size) {
    size_t bytes = 0, own = 0;
    if (cl.GetProgramInfo(program, PROGRAM_DEVICES, 0, NULL, &bytes) != 0) return NULL;
    size_t count = bytes / sizeof id, *sizes = take(pool, count, sizeof *sizes);
    DeviceId *ids = take(pool, count, sizeof *ids);
    uint8_t **binaries = take(pool, count, sizeof *binaries);
    if (!sizes || !ids || !binaries || cl.GetProgramInfo(program, PROGRAM_DEVICES, bytes, ids, NULL) != 0) return NULL;
    if (cl.GetProgramInfo(program, PROGRAM_BINARY_SIZES, count * sizeof *sizes, sizes, NULL) != 0) return NULL;
    for (size_t n = 0; n < count; ++n) {
        if (!(binaries[n] = take(pool, sizes[n], 1))) return NULL;
    }
    while (own < count && ids[own] != id) ++own;
    if (own == count || !(*size = sizes[own])) return NULL;
    return cl.GetProgramInfo(program, PROGRAM_BINARIES, count * sizeof *binaries, binaries, NULL) ? NULL
                                                                                                  : binaries[own];
}

static void make_parents(char *path) {
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0777);
    }
}

/* Other processes see all of the entry or none of it. */
static void store_entry(Pool *pool, const Entry *entry, const Device *device, Program program) {
    uint8_t digest[DIGEST_BYTES];
    size_t size = 0;
    const uint8_t *binary = binary_of(pool, program, device->id, &size);
    char *draft = compose(pool, "%s.XXXXXX", entry->path);
    if (!binary || !draft) return;
    digest_entry(entry, binary, size, digest);
    make_parents(draft);
    int file = mkstemp(draft);
    if (file < 0) return;
    bool is_written = write(file, digest, DIGEST_BYTES) == DIGEST_BYTES && write(file, binary, size) == (ssize_t)size;
    if (close(file) != 0 || !is_written || rename(draft, entry->path) != 0) unlink(draft);
}

static Program build_source(Pool *pool, const Device *device, const char *source, const char *name) {
    int32_t code;
    size_t size = 0;
    Program program = cl.CreateProgramWithSource(device->context, 1, &source, NULL, &code);
    if (!succeeded(code, "create a program")) return NULL;
    if ((code = cl.BuildProgram(program, 1, &device->id, build_options(device), NULL, NULL)) == 0) return program;
    cl.GetProgramBuildInfo(program, device->id, PROGRAM_BUILD_LOG, 0, NULL, &size);
    char *log = take(pool, size + 1, 1);
    if (log) {
        cl.GetProgramBuildInfo(program, device->id, PROGRAM_BUILD_LOG, size, log, NULL);
        const char *fault = pocl_cache_fault(pool, device->platform_name);
        fail(NN_DEVICE_ERROR, "the driver cannot build %s (OpenCL error %d):\n", name, (int)code);
        explain("%s", fault ? fault : log);
    }
    cl.ReleaseProgram(program);
    return NULL;
}

/* PTX for sm_90 as PTX for sm_90a, which is one byte longer, or NULL if it has another target or hides nothing. */
static char *retarget(Pool *pool, const uint8_t *binary, size_t size) {
    char *ptx = take(pool, size + 2, 1), *end = ptx ? strstr(memcpy(ptx, binary, size), BUILD_SM90_TARGET) : NULL;
    if (!end || isalnum((unsigned char)*(end += strlen(BUILD_SM90_TARGET))) || *end == '_') return NULL;
    if (!strstr(ptx, BUILD_SM90A_MARKER)) return NULL;
    memmove(end + 1, end, strlen(end) + 1);
    *end = 'a';
    for (char *at = ptx; (at = strstr(at, BUILD_SM90A_MARKER));) memset(at, ' ', strlen(BUILD_SM90A_MARKER));
    return ptx;
}

/* NULL means that the plain source must serve. */
static Program build_for_sm90a(Pool *pool, const Device *device, const char *source, const char *name) {
    size_t size = 0;
    const char *text = strstr(source, BUILD_SM90A_MARKER) ? compose(pool, BUILD_SM90A_PRELUDE "%s", source) : NULL;
    Program draft = text ? build_source(pool, device, text, name) : NULL;
    if (!draft) return NULL;
    const uint8_t *binary = binary_of(pool, draft, device->id, &size);
    cl.ReleaseProgram(draft);
    const char *ptx = binary ? retarget(pool, binary, size) : NULL;
    return ptx ? build_binary(device, (const uint8_t *)ptx, size + 1) : NULL;
}

/* The source, behind a prelude if it can use VNNI and the device has that. */
static const char *with_vnni(Pool *pool, const Device *device, const char *source) {
    static const char *const rows[][2] = {BUILD_VNNI_PRELUDES};
    char flags[8192] = "";
    bool is_wanted = device->type & TYPE_CPU && strstr(source, BUILD_VNNI_MARKER);
    if (!is_wanted || !read_cpu_flags(flags, sizeof flags)) return source;
    for (size_t n = 0; n < COUNT(rows); ++n) {
        if (has_words(flags, rows[n][0])) return compose(pool, "%s%s", rows[n][1], source);
    }
    return source;
}

static Program obtain_program(Pool *pool, const Device *device, const char *source, const char *name) {
    Entry entry;
    if (!(source = with_vnni(pool, device, source))) return NULL;
    bool is_cached = uses_binaries(device) && locate_entry(pool, &entry, device, source);
    Program program = is_cached ? load_entry(pool, &entry, device) : NULL;
    if (program) return program;
    if (!(program = build_for_sm90a(pool, device, source, name))) program = build_source(pool, device, source, name);
    if (program && is_cached) store_entry(pool, &entry, device, program);
    return program;
}

/* Build the sources with these numbers as one program, or else one by one: the whole may pass a limit that no part
 * does, or a part is at fault. */
static bool build_together(Programs *programs, const size_t *numbers, size_t count) {
    Pool pool = {NULL};
    const Source *sources = programs->bundle->sources;
    const char *text = sources[numbers[0]].text;
    for (size_t n = 1; text && n < count; ++n) text = compose(&pool, "%s\n%s", text, sources[numbers[n]].text);
    Program program = text ? obtain_program(&pool, programs->device, text, sources[numbers[0]].name) : NULL;
    drain(&pool);
    if (!program && count == 1) return false;
    for (size_t n = 0; n < count; ++n) {
        if (program) cl.RetainProgram(programs->built[numbers[n]] = program);
        else if (!build_together(programs, numbers + n, 1)) return false;
    }
    if (program) cl.ReleaseProgram(program);
    return true;
}

/* Build those of these sources that are not built yet, into the same programs as the Python runner. They are gathered
 * at the start of `numbers`. */
static bool build_kernels(Programs *programs, size_t *numbers, size_t total) {
    size_t per_program = (size_t)member(member(programs->bundle->manifest, "target"), "kernels_per_program")->integer;
    const Source *sources = programs->bundle->sources;
    size_t count = 0, share = 0;
    for (size_t next = 0; next < total; ++next) {
        bool is_new = !programs->built[numbers[next]];
        for (size_t n = 0; n < count; ++n) is_new &= numbers[n] != numbers[next];
        if (is_new) share += strlen(sources[numbers[count++] = numbers[next]].text);
    }
    if (uses_binaries(programs->device))
        share = share / BUILD_SHARES > BUILD_LEAST_SHARE ? share / BUILD_SHARES : BUILD_LEAST_SHARE;
    for (size_t first = 0, end; first < count; first = end) {
        size_t bytes = strlen(sources[numbers[first]].text);
        for (end = first + 1; end < count && end - first != per_program; ++end) {
            if ((bytes += strlen(sources[numbers[end]].text)) > share) break;
        }
        if (!build_together(programs, numbers + first, end - first)) return false;
    }
    return true;
}

static void release_programs(Programs *programs) {
    for (size_t n = 0; programs->built && n < programs->bundle->source_count; ++n) {
        if (programs->built[n]) cl.ReleaseProgram(programs->built[n]);
    }
}

/* ---- A bundle's kernels: from its prebuilt programs, or else from the cache, or else from their source. ---- */

/* The kernels of one bundle on one device. Each is built at most once. */
typedef struct {
    const Device *device;
    const Bundle *bundle;
    const char *cache; /* Its folder, or NULL. */
    Bytes *prebuilt;   /* An entry for each program that the manifest lists, if those are for this device. */
    Mutex lock;
    Program *built; /* For each of the bundle's sources, a reference to the program that holds it, or NULL. */
} Programs;

/* PoCL has a cache of its own. */
static bool uses_binaries(const Device *device) { return !is_pocl(device->platform_name); }

static Program build_source(Pool *pool, const Device *device, const char *source, const char *name) {
    int32_t code;
    size_t size = 0;
    Program program = cl.CreateProgramWithSource(device->context, 1, &source, NULL, &code);
    if (!succeeded(code, "create a program")) return NULL;
    if ((code = cl.BuildProgram(program, 1, &device->id, compiler_flags(device), NULL, NULL)) == 0) return program;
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

/* NULL means that OpenCL C 1.2 must serve. */
static Program build_with_sub_groups(Pool *pool, const Device *device, const char *source) {
    static const char *const languages[] = {BUILD_NEWER_LANGUAGES};
    if (!strstr(source, BUILD_SHUFFLE_EXTENSION) || !has_words(device->extensions, BUILD_SHUFFLE_EXTENSION)) return NULL;
    for (size_t n = 0; n < COUNT(languages); ++n) {
        int32_t code;
        const char *flags = compose(pool, "%s %s", compiler_flags(device), languages[n]);
        Program program = flags ? cl.CreateProgramWithSource(device->context, 1, &source, NULL, &code) : NULL;
        if (!program || cl.BuildProgram(program, 1, &device->id, flags, NULL, NULL) == 0) return program;
        cl.ReleaseProgram(program);
    }
    return NULL;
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

static Program obtain_program(Pool *pool, const Device *device, const char *cache, const char *source,
                              const char *name) {
    if (!(source = with_vnni(pool, device, source))) return NULL;
    Key key = key_of(device, source);
    const char *path = cache && uses_binaries(device) ? compose(pool, "%s/%s.bin", cache, key.hex) : NULL;
    Program program = path ? load_cached(pool, device, &key, path) : NULL;
    if (program) return program;
    if (!(program = build_for_sm90a(pool, device, source, name))) program = build_with_sub_groups(pool, device, source);
    if (!program) program = build_source(pool, device, source, name);
    if (program && path) store_cached(pool, device, &key, path, program);
    return program;
}

static const Json *listed_programs(const Bundle *bundle) { return member(bundle->manifest, "programs"); }

/* --prebuild lists the trial too, so its key tells the device and the driver. */
static bool is_prebuilt_for(const Bundle *bundle, const Device *device) {
    Key key = key_of(device, CHOICE_TRIAL);
    return has_member(listed_programs(bundle), key.hex);
}

/* See BUILD_PREBUILT_FLAGS. */
static bool has_prebuilt_flags(const Bundle *bundle) {
    const char *needed = member(bundle->manifest, "programs_need")->text;
    char flags[8192] = "";
    return !*needed || (read_cpu_flags(flags, sizeof flags) && has_words(flags, needed));
}

/* Now, because the folder may be gone by a plan's first use. An entry that cannot be read stays empty. */
static bool open_prebuilt(Pool *pool, Programs *programs) {
    const Bundle *bundle = programs->bundle;
    if (!is_prebuilt_for(bundle, programs->device) || !has_prebuilt_flags(bundle)) return true;
    Bytes *entry = programs->prebuilt = take(pool, listed_programs(bundle)->count, sizeof *entry);
    if (!entry) return false;
    EACH(listed, listed_programs(bundle)) {
        const char *name = compose(pool, "programs/%s.bin", listed->key);
        if (!name) return false;
        open_file(pool, &bundle->files, name, entry++);
    }
    return true;
}

/* The source of a program: `text`, which is NULL before the first kernel, and then that of one more. */
static const char *joined(Pool *pool, const char *text, const Source *kernel) {
    return text ? compose(pool, "%s\n%s", text, kernel->text) : kernel->text;
}

/* The key is made anew, so that a binary serves only the source that it was built from. */
static Program load_listed(Pool *pool, const Programs *programs, const Json *listed, Bytes entry) {
    const Bundle *bundle = programs->bundle;
    const char *text = NULL;
    EACH(kernel, listed) {
        if (!(text = joined(pool, text, bundle->sources + source_number(bundle, kernel->text)))) return NULL;
    }
    if (!(text = with_vnni(pool, programs->device, text))) return NULL;
    Key key = key_of(programs->device, text);
    return load_entry(pool, programs->device, &key, entry);
}

static bool holds_any(const Programs *programs, const Json *listed, const size_t *numbers, size_t count) {
    EACH(kernel, listed) {
        size_t number = source_number(programs->bundle, kernel->text);
        for (size_t n = 0; n < count; ++n) {
            if (numbers[n] == number && !programs->built[number]) return true;
        }
    }
    return false;
}

/* Load each prebuilt program that holds one of the sources with these numbers, unless that is built already. */
static void load_prebuilt(Programs *programs, const size_t *numbers, size_t count) {
    const Bytes *next = programs->prebuilt;
    if (!next) return;
    EACH(listed, listed_programs(programs->bundle)) {
        Pool pool = {NULL};
        Bytes entry = *next++;
        if (!holds_any(programs, listed, numbers, count)) continue;
        Program program = load_listed(&pool, programs, listed, entry);
        drain(&pool);
        if (!program) continue;
        EACH(kernel, listed) {
            Program *built = programs->built + source_number(programs->bundle, kernel->text);
            if (!*built) cl.RetainProgram(*built = program);
        }
        cl.ReleaseProgram(program);
    }
}

/* Build the sources with these numbers as one program, or else one by one: the whole may pass a limit that no part
 * does, or a part is at fault. */
static bool build_together(Programs *programs, const size_t *numbers, size_t count) {
    Pool pool = {NULL};
    const Source *sources = programs->bundle->sources;
    const char *text = sources[numbers[0]].text;
    for (size_t n = 1; text && n < count; ++n) text = joined(&pool, text, sources + numbers[n]);
    const char *name = sources[numbers[0]].name;
    Program program = text ? obtain_program(&pool, programs->device, programs->cache, text, name) : NULL;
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
    load_prebuilt(programs, numbers, total);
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
    for (size_t n = 0; programs->prebuilt && n < listed_programs(programs->bundle)->count; ++n) {
        close_file(&programs->bundle->files, programs->prebuilt + n);
    }
}

/* ---- What PoCL, the usual driver for CPUs, needs in order to work, and to work at full speed. ---- */

static const char POCL[] = "Portable Computing Language";

static bool is_pocl_cpu(const Device *device) { return equals(device->platform_name, POCL) && device->type & TYPE_CPU; }

/* PoCL gives no reason when its cache stops it: it lists no device, or fails a build with an empty log. */
static const char *pocl_cache_fault(Pool *pool) {
    const char *folder = getenv("POCL_CACHE_DIR");
    if (!folder) folder = in_cache_home(pool, "pocl/kcache");
    if (!folder || (*folder && is_writable(pool, folder))) return NULL;
    return compose(pool, "PoCL cannot write to its cache, '%s': set POCL_CACHE_DIR to a folder that can be written",
                   folder);
}

#if defined(__linux__) && defined(__x86_64__)
static const char *nearest_cpu_name(void) {
#define HAS __builtin_cpu_supports
    if (HAS("avx512f") && HAS("avx512bw") && HAS("avx512cd") && HAS("avx512dq") && HAS("avx512vl")) {
        return "skylake-avx512";
    }
    return HAS("avx2") && HAS("bmi2") && HAS("fma") ? "haswell" : "x86-64";
}

static bool holds(int memory, uintptr_t address, const char *text, size_t size) {
    char found[16];
    return pread(memory, found, size, (off_t)address) == (ssize_t)size && memcmp(found, text, size) == 0;
}

/* PoCL's compiler rejects the name "generic". A Zen with AVX-512 may pass for one without: a build for many CPUs
 * then links AVX2 kernels to its AVX-512 library, and they disagree on how a vector is passed. */
static bool is_misnamed(const Device *device, const char *given) {
    bool is_old_zen = equals(given, "znver1") || equals(given, "znver2") || equals(given, "znver3");
    bool is_mismatched = is_old_zen && strstr(device->platform_version, "DISTRO") && strstr(nearest_cpu_name(), "512");
    return equals(given, "generic") || is_mismatched;
}

/* Make PoCL work on an x86 CPU that is newer than its LLVM, such as Zen 4 and 5 under the PoCL that pip installs.
 *
 * No option overrides its name for the CPU. So the name is replaced in the driver's record of the device, where it
 * follows the target triple. The record is searched through /proc/self/mem, which cannot fault, and is left alone
 * unless both strings are found. */
static void rename_cpu(const Device *device) {
    uintptr_t words[256];
    const char *triple = strstr(device->version, "x86_64-");
    if (!triple) return;
    const char *given = strrchr(triple, '-') + 1;
    if (!is_misnamed(device, given)) return;
    int memory = open("/proc/self/mem", O_RDONLY | O_CLOEXEC);
    if (memory < 0) return;
    ssize_t size = pread(memory, words, sizeof words, (off_t)(uintptr_t)device->id);
    for (ssize_t n = 1; n < size / (ssize_t)sizeof *words; ++n) {
        if (holds(memory, words[n - 1], "x86_64-", 7) && holds(memory, words[n], given, strlen(given) + 1)) {
            char *name = strdup(nearest_cpu_name()); /* The driver owns the string from here on. */
            if (name) ((char **)device->id)[n] = name;
        }
    }
    close(memory);
}
#else
static void rename_cpu(const Device *device) { (void)device; }
#endif

#ifdef __linux__
/* PoCL links a kernel when it is first launched, and aborts the process if it cannot. */
static bool require_linker(Pool *pool) {
    const char *folders = setting("PATH");
    while (folders && *folders) {
        size_t length = strcspn(folders, ":");
        const char *path = compose(pool, "%.*s/ld", (int)length, folders);
        if (!path) return false;
        if (access(path, X_OK) == 0) return true;
        folders += length + (folders[length] == ':');
    }
    fail(NN_DEVICE_ERROR, "PoCL needs the linker `ld`, which is not on PATH: install binutils");
    return explain(" (if PoCL has another linker, or has every kernel in its cache, set NNCOMPILER_CHECK_LINKER=0)");
}

enum { GATHERING_SECONDS = 1 };

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t completion;
    struct timespec deadline;
    uint32_t expected, arrived;
    bool is_broken;
} Gathering;

/* Wait for the others. Gives this thread's number among them, or -1 if they did not all come in time. */
static int gather(Gathering *gathering) {
    pthread_mutex_lock(&gathering->lock);
    int number = (int)gathering->arrived++;
    while (gathering->arrived < gathering->expected && !gathering->is_broken) {
        if (pthread_cond_timedwait(&gathering->completion, &gathering->lock, &gathering->deadline) != 0) {
            gathering->is_broken = true;
        }
    }
    if (gathering->is_broken) number = -1;
    pthread_cond_broadcast(&gathering->completion);
    pthread_mutex_unlock(&gathering->lock);
    return number;
}

static void pin_worker(void *arguments) {
    Gathering *gathering = *(Gathering **)arguments;
    cpu_set_t cpus;
    int number = gather(gathering);
    if (number < 0 || sched_getaffinity(0, sizeof cpus, &cpus) != 0) return;
    if (CPU_COUNT(&cpus) > (int)gathering->expected) return;
    number %= CPU_COUNT(&cpus);
    for (size_t cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
        if (CPU_ISSET(cpu, &cpus) && number-- != 0) CPU_CLR(cpu, &cpus);
    }
    sched_setaffinity(0, sizeof cpus, &cpus);
}

/* PoCL runs at about half speed unless its worker threads are pinned.
 *
 * Each is sent a native kernel, in which it pins itself to one of the CPUs that it may use. The kernels wait for each
 * other, so that no worker takes two. Fewer workers than CPUs stay free, or every process would crowd the same ones. */
static void pin_workers(Pool *pool, const Device *device) {
    if (device->units == 1) return; /* Such a device may run kernels on the caller's thread. */
    Gathering gathering = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, {0, 0}, device->units, 0, false};
    Gathering *argument = &gathering;
    Queue *queues = take(pool, device->units, sizeof *queues);
    size_t count = 0;
    clock_gettime(CLOCK_REALTIME, &gathering.deadline);
    gathering.deadline.tv_sec += GATHERING_SECONDS;
    for (; queues && count < device->units; ++count) {
        if (!(queues[count] = cl.CreateCommandQueue(device->context, device->id, 0, NULL))) break;
        cl.EnqueueNativeKernel(queues[count], pin_worker, &argument, sizeof argument, 0, NULL, NULL, NO_EVENTS);
        cl.Flush(queues[count]);
    }
    while (count) {
        cl.Finish(queues[--count]);
        cl.ReleaseCommandQueue(queues[count]);
    }
}

/* To be called once for a device, when it has a context and before anything is built for it. */
static bool prepare_pocl(const Device *device) {
    if (!is_pocl_cpu(device)) return true;
    Pool pool = {NULL};
    bool can_link = is_turned_off("NNCOMPILER_CHECK_LINKER") || require_linker(&pool);
    if (can_link && !is_turned_off("NNCOMPILER_PATCH_POCL")) rename_cpu(device);
    if (can_link && !setting("POCL_AFFINITY")) pin_workers(&pool, device);
    drain(&pool);
    return can_link;
}
#else
static bool prepare_pocl(const Device *device) { return device; }
#endif

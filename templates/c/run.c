/* ---- The command. ---- */

static const char USAGE[] =
    "usage: run --bundle DIR --output OUT_DIR [--device SPEC] [--seed N] [--iterations N] IN0.npy IN1.npy ...\n"
    "Writes OUT_DIR/0.npy, 1.npy, ... in the model's output order.\n"
    "  --device SPEC    gpu, cpu, P:D indices or part of a name\n"
    "  --seed N         the seed of the model's random operators (default 0)\n"
    "  --iterations N   run N more times, and report the time that those take\n";

enum { REFUSED = 1, WRONG_USAGE = 2 };

typedef struct {
    const char *bundle, *output, *device;
    long iterations;
    uint64_t seed;
    char **files;
    size_t file_count;
} Arguments;

/* Control characters are spelled out, so that a name cannot steer the terminal. */
static void print_text(FILE *stream, const char *text) {
    for (const unsigned char *at = (const unsigned char *)text; *at; ++at) {
        if (at[0] == 0xc2 && at[1] >= 0x80 && at[1] < 0xa0) fprintf(stream, "\\x%02x", *++at);
        else if ((*at < ' ' && *at != '\n') || *at == 0x7f) fprintf(stream, "\\x%02x", *at);
        else fputc(*at, stream);
    }
}

/* `subject` may be NULL. */
static bool complain(const char *subject, const char *reason) {
    fputs("run: ", stderr);
    if (subject) {
        print_text(stderr, subject);
        fputs(": ", stderr);
    }
    print_text(stderr, reason);
    fputc('\n', stderr);
    return false;
}

static bool check(nn_status status) { return status == NN_NO_ERROR || complain(NULL, nn_error_message()); }

/* The names of files are gathered at the start of `words`. */
static bool parse_arguments(char **words, Arguments *arguments) {
    const char *iterations = NULL, *seed = "0";
    char *end;
    arguments->files = words;
    for (; *words; ++words) {
        const char **option = strcmp(*words, "--bundle") == 0       ? &arguments->bundle
                              : strcmp(*words, "--output") == 0     ? &arguments->output
                              : strcmp(*words, "--device") == 0     ? &arguments->device
                              : strcmp(*words, "--seed") == 0       ? &seed
                              : strcmp(*words, "--iterations") == 0 ? &iterations
                                                                    : NULL;
        if (option && !words[1]) return complain(*words, "expected a value");
        if (option) *option = *++words;
        else if (**words == '-') return complain(*words, "there is no such option");
        else arguments->files[arguments->file_count++] = *words;
    }
    if (iterations && ((arguments->iterations = strtol(iterations, &end, 10)) < 1 || *end)) {
        return complain("--iterations", "expected a positive number");
    }
    errno = 0;
    arguments->seed = strtoull(seed, NULL, 10);
    if (errno || !*seed || seed[strspn(seed, "0123456789")])
        return complain("--seed", "expected a number from 0 to 2**64 - 1");
    bool is_complete = arguments->bundle && arguments->output && *arguments->output;
    return is_complete || complain(NULL, "give --bundle and --output");
}

static bool read_inputs(const Arguments *arguments, const nn_runner *runner, nn_tensor *inputs) {
    if (arguments->file_count != nn_input_count(runner)) {
        fprintf(stderr, "run: the model takes %zu input(s) (", nn_input_count(runner));
        for (size_t n = 0; n < nn_input_count(runner); ++n) {
            fputs(n ? ", " : "", stderr);
            print_text(stderr, nn_input(runner, n)->name);
        }
        fprintf(stderr, "), but it was given %zu\n", arguments->file_count);
        return false;
    }
    for (size_t n = 0; n < arguments->file_count; ++n) {
        const char *reason = read_npy(arguments->files[n], inputs + n);
        if (reason) return complain(arguments->files[n], reason);
    }
    return true;
}

static bool allocate_outputs(const nn_runner *runner, const nn_tensor *inputs, nn_tensor *outputs) {
    if (!check(nn_describe_outputs(runner, inputs, outputs))) return false;
    for (size_t n = 0; n < nn_output_count(runner); ++n) {
        outputs[n].data = malloc(outputs[n].size ? outputs[n].size : 1);
        if (!outputs[n].data) return complain(outputs[n].name, strerror(ENOMEM));
    }
    return true;
}

static double milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return 1e3 * (double)now.tv_sec + 1e-6 * (double)now.tv_nsec;
}

/* Each starts from a fresh state, and so gives the same outputs. */
static bool time_runs(nn_runner *runner, nn_state *state, const nn_tensor *inputs, nn_tensor *outputs, long count) {
    double total = 0, best = 0;
    for (long n = 0; n < count; ++n) {
        nn_reset_state(state);
        double start = milliseconds();
        if (!check(nn_run_with_state(runner, state, inputs, outputs))) return false;
        double taken = milliseconds() - start;
        total += taken;
        best = n == 0 || taken < best ? taken : best;
    }
    if (count) printf("%ld runs: mean %.3f ms, best %.3f ms\n", count, total / (double)count, best);
    return true;
}

static bool write_outputs(const char *folder, const nn_tensor *outputs, size_t count) {
    char *path = malloc(strlen(folder) + 32);
    const char *reason = NULL;
    if (!path) return complain(folder, strerror(ENOMEM));
    sprintf(path, "%s/", folder);
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0777); /* If it fails, so does the first file, with a better reason. */
    }
    for (size_t n = 0; n < count && !reason; ++n) {
        sprintf(path, "%s/%zu.npy", folder, n);
        if ((reason = write_npy(path, outputs + n))) complain(path, reason);
    }
    free(path);
    return !reason;
}

static bool run(const Arguments *arguments, nn_runner *runner, nn_state *state) {
    size_t count = nn_input_count(runner) + nn_output_count(runner);
    nn_tensor *inputs = calloc(count + 1, sizeof *inputs);
    if (!inputs) return complain(NULL, strerror(ENOMEM));
    nn_tensor *outputs = inputs + nn_input_count(runner);
    fputs(nn_device_note(runner), stderr);
    printf("Device: %s\n", nn_device_name(runner));
    bool is_done = read_inputs(arguments, runner, inputs) && allocate_outputs(runner, inputs, outputs) &&
                   check(nn_run_with_state(runner, state, inputs, outputs)) &&
                   time_runs(runner, state, inputs, outputs, arguments->iterations) &&
                   write_outputs(arguments->output, outputs, nn_output_count(runner));
    for (size_t n = 0; n < count; ++n) free(inputs[n].data);
    free(inputs);
    return is_done;
}

int main(int argc, char **argv) {
    Arguments arguments = {0};
    nn_runner *runner;
    nn_state *state = NULL;
    if (argc == 2 && (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0)) {
        fputs(USAGE, stdout);
        return 0;
    }
    if (argc < 1 || !parse_arguments(argv + 1, &arguments)) {
        fputs(USAGE, stderr);
        return WRONG_USAGE;
    }
    bool is_done = check(nn_create(&runner, arguments.bundle, arguments.device)) &&
                   check(nn_create_state(&state, runner, arguments.seed)) && run(&arguments, runner, state);
    nn_destroy_state(state);
    nn_destroy(runner);
    return is_done ? 0 : REFUSED;
}

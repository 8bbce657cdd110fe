/* ---- The command. ---- */

static bool check(nn_status status) { return status == NN_NO_ERROR || complain(NULL, nn_error_message()); }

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

/* Each starts from a fresh state, and so gives the same outputs. */
static bool time_runs(nn_runner *runner, nn_state *state, const nn_tensor *inputs, nn_tensor *outputs, uint64_t count) {
    double total = 0, best = 0;
    for (uint64_t n = 0; n < count; ++n) {
        nn_reset_state(state);
        double start = milliseconds();
        if (!check(nn_run_with_state(runner, state, inputs, outputs))) return false;
        double taken = milliseconds() - start;
        total += taken;
        best = n == 0 || taken < best ? taken : best;
    }
    if (count) printf("%" PRIu64 " runs: mean %.3f ms, best %.3f ms\n", count, total / (double)count, best);
    return true;
}

static bool write_outputs(const char *folder, const nn_tensor *outputs, size_t count) {
    char *path = malloc(strlen(folder) + 32);
    const char *reason = NULL;
    if (!path) return complain(folder, strerror(ENOMEM));
    for (size_t n = 0; n < count && !reason; ++n) {
        sprintf(path, "%s/%zu.npy", folder, n);
        if ((reason = write_npy(path, outputs + n))) complain(path, reason);
    }
    free(path);
    return !reason;
}

static void print_device(FILE *stream, const nn_runner *runner) {
    fputs(nn_device_note(runner), stderr);
    fprintf(stream, "Device: %s\n", nn_device_name(runner));
    if (*nn_form_name(runner)) fprintf(stream, "Form: %s\n", nn_form_name(runner));
}

static bool run(const Arguments *arguments, nn_runner *runner, nn_state *state) {
    size_t count = nn_input_count(runner) + nn_output_count(runner);
    nn_tensor *inputs = calloc(count + 1, sizeof *inputs);
    if (!inputs) return complain(NULL, strerror(ENOMEM));
    nn_tensor *outputs = inputs + nn_input_count(runner);
    print_device(stdout, runner);
    bool is_done = read_inputs(arguments, runner, inputs) && allocate_outputs(runner, inputs, outputs) &&
                   check(nn_run_with_state(runner, state, inputs, outputs)) &&
                   time_runs(runner, state, inputs, outputs, arguments->iterations) &&
                   write_outputs(arguments->options[OUTPUT], outputs, nn_output_count(runner));
    for (size_t n = 0; n < count; ++n) free(inputs[n].data);
    free(inputs);
    return is_done;
}

typedef struct {
    size_t count;
    double first, last; /* When those tokens came. */
} Printed;

static int print_token(int64_t token, void *user) {
    Printed *printed = user;
    printed->last = milliseconds();
    if (!printed->count++) printed->first = printed->last;
    return printf("%" PRId64 "\n", token) < 0 || fflush(stdout) != 0;
}

/* Standard output gets only the tokens. */
static bool generate(const Arguments *arguments, nn_runner *runner, nn_state *state) {
    const Ids *ids = &arguments->ids;
    Printed printed = {0, 0, 0};
    print_device(stderr, runner);
    if (!check(nn_generate(runner, state, ids->items, ids->count, &arguments->generation, print_token, &printed)))
        return false;
    if (ferror(stdout)) return complain("standard output", "it cannot be written");
    if (printed.count > 1) {
        double speed = 1e3 * (double)(printed.count - 1) / (printed.last - printed.first);
        fprintf(stderr, "%zu tokens, at %.1f tokens/s after the first\n", printed.count, speed);
    }
    return true;
}

static bool carry_out(const Arguments *arguments) {
    nn_runner *runner;
    nn_state *state = NULL;
    bool is_done = check(nn_create(&runner, arguments->options[BUNDLE], arguments->options[DEVICE])) &&
                   check(nn_create_state(&state, runner, arguments->seed)) &&
                   (arguments->options[IDS] ? generate : run)(arguments, runner, state);
    nn_destroy_state(state);
    nn_destroy(runner);
    return is_done;
}

static int command(int count, char **words) {
    Arguments arguments = {.generation = NN_DEFAULT_GENERATION};
    if (count == 2 && (strcmp(words[1], "--help") == 0 || strcmp(words[1], "-h") == 0)) {
        fputs(USAGE, stdout);
        return 0;
    }
    bool is_parsed = count > 0 && parse_arguments(words + 1, &arguments), is_done = is_parsed && carry_out(&arguments);
    if (!is_parsed) fputs(USAGE, stderr);
    free(arguments.ids.items);
    free(arguments.stop.items);
    return is_done ? 0 : is_parsed ? REFUSED : WRONG_USAGE;
}

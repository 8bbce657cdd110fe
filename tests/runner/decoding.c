/* Takes states through their whole lives on the bundle of sketches.decoder, and prints what each call gives. */

#include "model.h"

#include <stdio.h>
#include <stdlib.h>

static void must(model_status status) {
    if (status) exit(puts(model_error_message()));
}

static void append(model_runner *runner, model_state *state, float value, int64_t past) {
    float mask[16] = {0}, total, firsts;
    model_tensor inputs[2] = {*model_input(runner, 0), *model_input(runner, 1)}, outputs[2];
    inputs[0].shape[0] = 1;
    inputs[0].data = &value;
    inputs[0].size = sizeof value;
    inputs[1].shape[0] = past + 1;
    inputs[1].data = mask;
    inputs[1].size = sizeof mask;
    model_status status = model_describe_outputs_with_state(runner, state, inputs, outputs);
    outputs[0].data = &total;
    outputs[1].data = &firsts;
    if (status || model_run_with_state(runner, state, inputs, outputs)) puts("refused");
    else printf("%g\n", total);
}

int main(int argc, char **argv) {
    model_runner *runner;
    model_state *state, *branch;
    must(model_create(&runner, argv[argc - 1], NULL));
    must(model_warm_up(runner));
    must(model_create_state(&state, runner, 0));
    append(runner, state, 1, 0);
    must(model_copy_state(&branch, state));
    append(runner, state, 2, 1);
    append(runner, branch, -5, 1);
    append(runner, branch, 5, 9);
    append(runner, branch, 5, 1);
    append(runner, NULL, 7, 0);
    model_destroy_state(state);
    must(model_copy_state(&state, branch));
    append(runner, state, 10, 2);
    model_reset_state(state);
    append(runner, state, 9, 0);
    model_destroy_state(state);
    model_destroy(runner);
    model_destroy_state(branch);
    model_destroy_state(NULL);
    return 0;
}

// Prints the first output of each of two models for x = 0, 1, 2 ..., then what a forked child is told.
#include "first.h"
#include "run.h"

#include <cstdio>
#include <numeric>
#include <sys/wait.h>
#include <unistd.h>
#include <vector>

template <typename Runner, typename Tensor>
struct Call {
    std::vector<float> x = std::vector<float>(64), y = x;
    int32_t n[3] = {}, m[3] = {};
    Tensor inputs[2], outputs[2] = {};

    Call(const Runner *runner, const Tensor *(*input)(const Runner *, size_t)) {
        std::iota(x.begin(), x.end(), 0.0f);
        void *data[] = {x.data(), n, y.data(), m};
        for (size_t index = 0; index < 2; ++index) {
            inputs[index] = *input(runner, index);
            inputs[index].shape[0] = 1;
            inputs[index].size = outputs[index].size = index ? sizeof n : 64 * sizeof(float);
            inputs[index].data = data[index];
            outputs[index].data = data[2 + index];
        }
    }

    void print() const {
        for (float value : y) std::printf("%.9g ", value);
        std::puts("");
    }
};

int main() {
    first_runner *one;
    run_runner *two;
    if (first_create(&one, "first", nullptr) != FIRST_NO_ERROR || run_create(&two, "run", nullptr)) return 1;
    Call<first_runner, first_tensor> a(one, first_input);
    Call<run_runner, run_tensor> b(two, run_input);
    if (first_run(one, a.inputs, a.outputs) || run_run(two, b.inputs, b.outputs)) return 2;
    a.print();
    b.print();
    std::fflush(stdout);
    if (fork() == 0) {
        if (first_run(one, a.inputs, a.outputs) == FIRST_DEVICE_ERROR) std::puts(first_error_message());
        first_destroy(one);
        std::fflush(stdout);
        _exit(0);
    }
    wait(nullptr);
    first_destroy(one);
    run_destroy(two);
}

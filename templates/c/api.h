/* Runs an nncompiler bundle. It needs a C99 compiler, and loads the OpenCL library at run time. Paths are UTF-8.
 *
 *     nn_runner *runner;
 *     if (nn_create(&runner, "path/to/bundle", NULL)) { puts(nn_error_message()); return 1; }
 *     nn_tensor x = *nn_input(runner, 0), y;
 *     x.shape[0] = rows;  x.data = pixels;  x.size = pixel_bytes;
 *     nn_describe_outputs(runner, &x, &y);
 *     y.data = malloc(y.size);
 *     nn_run(runner, &x, &y);
 *     nn_destroy(runner);
 *
 * Nothing here prints or exits. Any number of threads may use one runner, until one of them destroys it.
 */
#ifndef NN_RUNNER_INCLUDED
#define NN_RUNNER_INCLUDED

#include <stddef.h>
#include <stdint.h>

/* Define NN_EXPORTS to build a DLL, or a shared library whose other symbols are hidden. Its users define nothing. */
#if defined(NN_EXPORTS) && defined(_WIN32)
#define NN_PUBLIC __declspec(dllexport)
#elif defined(NN_EXPORTS)
#define NN_PUBLIC __attribute__((visibility("default")))
#else
#define NN_PUBLIC
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* OpenCL's cl_command_queue and cl_mem are pointers to these. */
struct _cl_command_queue;
struct _cl_mem;

typedef struct nn_runner nn_runner;
typedef struct nn_state nn_state;

typedef enum nn_status {
    NN_NO_ERROR = 0,
    NN_BUNDLE_ERROR = 1, /* The bundle's files are missing, damaged or too new. */
    NN_DEVICE_ERROR = 2, /* There is no such device, or it cannot run the bundle. */
    NN_INPUT_ERROR = 3,  /* An argument does not have the type, shape or size that the model takes. */
    NN_MEMORY_ERROR = 4  /* The host is out of memory. */
} nn_status;

typedef enum nn_dtype {
    NN_BOOL = 1, /* One byte, 0 or 1. */
    NN_INT8,
    NN_INT16,
    NN_INT32,
    NN_INT64,
    NN_UINT8,
    NN_UINT16,
    NN_UINT32,
    NN_UINT64,
    NN_FLOAT16,
    NN_FLOAT32,
    NN_FLOAT64
} nn_dtype;

#define NN_MAX_RANK 64

/* An input or output. Its elements are dense and in row-major order. */
typedef struct nn_tensor {
    const char *name; /* UTF-8. It is only ever reported: tensors are passed by position. */
    nn_dtype dtype;
    size_t rank;
    int64_t shape[NN_MAX_RANK];
    size_t size;            /* In bytes. */
    void *data;             /* For nn_run: host memory of at least `size` bytes. */
    struct _cl_mem *buffer; /* For nn_enqueue: device memory, */
    size_t offset;          /* and where in it the tensor starts, in bytes. */
} nn_tensor;

/* Every `step`th extent from `low` to `high`, both included. */
typedef struct nn_extents {
    int64_t low, high, step;
} nn_extents;

/* Load the bundle in the folder `bundle`, or with NULL the one that --embed has put in the library. `device` is "gpu",
 * "cpu", "platform:device" indices or part of a name. NULL means $NNCOMPILER_DEVICE, or else the strongest GPU, or else
 * a CPU. On failure, *runner is NULL. */
NN_PUBLIC nn_status nn_create(nn_runner **runner, const char *bundle, const char *device);

/* The same, on an in-order command queue of your own, and so in its context. The runner retains the queue. */
NN_PUBLIC nn_status nn_create_on_queue(nn_runner **runner, const char *bundle, struct _cl_command_queue *queue);

/* Start from all zeros, which mean the embedded bundle, the default device and the usual cache. */
typedef struct nn_options {
    const char *bundle; /* A folder, */
    const void *image;  /* or the bytes of a .image file, which must last until the runner and its states are gone. */
    size_t image_size;
    const char *device;              /* As for nn_create, */
    struct _cl_command_queue *queue; /* or as for nn_create_on_queue. */
    const char *cache;               /* The folder for built programs, or "" for none. Android has no usual one. */
    const char *form;                /* NULL means $NNCOMPILER_FORM, or else the first that suits the device. */
} nn_options;

/* The same, with every choice. The weights of an image are used where they lie if it starts at a multiple of 256 bytes
 * and the device shares the host's memory. Otherwise they are copied. */
NN_PUBLIC nn_status nn_create_with_options(nn_runner **runner, const nn_options *options);

/* Wait for the work that is queued, and release everything. `runner` may be NULL. */
NN_PUBLIC void nn_destroy(nn_runner *runner);

/* The inputs and outputs as the source model declares them, without those of its state, or NULL past the last. An open
 * extent is -1, and makes `size` 0. These pointers, and those below, are valid until the runner is destroyed. */
NN_PUBLIC size_t nn_input_count(const nn_runner *runner);
NN_PUBLIC size_t nn_output_count(const nn_runner *runner);
NN_PUBLIC const nn_tensor *nn_input(const nn_runner *runner, size_t index);
NN_PUBLIC const nn_tensor *nn_output(const nn_runner *runner, size_t index);

/* The bundle serves one or more sets of input shapes. In each, an axis of an input takes one extent or a range. `low`
 * and `high` are -1 for a batch of any size, for an extent that follows from the others, and past the last. */
NN_PUBLIC size_t nn_shape_set_count(const nn_runner *runner);
NN_PUBLIC nn_extents nn_served_extents(const nn_runner *runner, size_t set, size_t input, size_t axis);

NN_PUBLIC const char *nn_device_name(const nn_runner *runner);
NN_PUBLIC struct _cl_command_queue *nn_queue(const nn_runner *runner);

/* The name of the form that it runs, or "" unless the bundle has named forms. */
NN_PUBLIC const char *nn_form_name(const nn_runner *runner);

/* A line for each stronger device that was skipped because it cannot build kernels, and for each faster form that was
 * skipped because the device cannot run it. Usually it is empty. */
NN_PUBLIC const char *nn_device_note(const nn_runner *runner);

/* Overwrite each of `outputs` with the name, type, shape and size that it has for inputs of these types and shapes.
 * Here and below, `inputs` and `outputs` are arrays with one element for each of the model's.
 *
 * An extent that depends on the data, such as a number of detections, is given as the largest that it can be. A run
 * needs that much room, and nn_enqueue waits until the extent is known. A run of such a model, or of one that was
 * compiled for a range of shapes, sets `dtype`, `rank` and `shape` of every output to what it gave, leaves `size`
 * alone, and writes only the elements of that shape, densely. */
NN_PUBLIC nn_status nn_describe_outputs(const nn_runner *runner, const nn_tensor *inputs, nn_tensor *outputs);

/* Run on host memory, and wait. Of each output, only `data` and `size` are read. No output may overlap a tensor. */
NN_PUBLIC nn_status nn_run(nn_runner *runner, const nn_tensor *inputs, nn_tensor *outputs);

/* Enqueue a run on buffers of the queue's context, and do not wait. Of each output, only `buffer` and `offset` are
 * read. A tensor whose offset is a multiple of 256 is used in place, unless its buffer is write-only, or is a read-only
 * one for an output, or its shape depends on data, or it has a range of shapes and under 64 elements now. Any other is
 * copied on the device. */
NN_PUBLIC nn_status nn_enqueue(nn_runner *runner, const nn_tensor *inputs, nn_tensor *outputs);

/* Build and launch the kernels that a call can need, so that no later call waits for the driver's compiler. */
NN_PUBLIC nn_status nn_warm_up(nn_runner *runner);

/* A state holds, on the device, the tensors that a model compiled with --state passes from one call to the next. They
 * start as zeros, or empty. `seed` is for the model's random operators. On failure, *state is NULL. */
NN_PUBLIC nn_status nn_create_state(nn_state **state, nn_runner *runner, uint64_t seed);

/* A new state that goes on from where `state` is now, independently of it. On failure, *copy is NULL. */
NN_PUBLIC nn_status nn_copy_state(nn_state **copy, nn_state *state);

/* Make a state what it was when it was created, with the same seed. */
NN_PUBLIC void nn_reset_state(nn_state *state);

/* Wait for the work that is queued, and release the state. `state` may be NULL. It may outlast its runner, whose memory
 * is then released with it. */
NN_PUBLIC void nn_destroy_state(nn_state *state);

/* These go on from `state`. If it is NULL, or without `_with_state`, a call starts from a new state with the seed 0. A
 * run advances its state, and one that is refused leaves it as it was. Calls with one state take turns. */
NN_PUBLIC nn_status nn_describe_outputs_with_state(const nn_runner *runner, nn_state *state, const nn_tensor *inputs,
                                                   nn_tensor *outputs);
NN_PUBLIC nn_status nn_run_with_state(nn_runner *runner, nn_state *state, const nn_tensor *inputs, nn_tensor *outputs);
NN_PUBLIC nn_status nn_enqueue_with_state(nn_runner *runner, nn_state *state, const nn_tensor *inputs,
                                          nn_tensor *outputs);

/* How a language model generates. Start from NN_DEFAULT_GENERATION. */
typedef struct nn_generation {
    size_t max_tokens;   /* With SIZE_MAX, only an end token or a full context stops it. */
    double temperature;  /* 0 takes the best token. Any other samples, */
    size_t top_k;        /* from this many of the best, unless it is 0, */
    double top_p;        /* and from the fewest of those that have this share of their probability. */
    uint64_t seed;       /* The Python runner gives the same tokens for the same seed. */
    const int64_t *stop; /* The `stop_count` tokens after which it ends. NULL means the model's end tokens. */
    size_t stop_count;
} nn_generation;

#define NN_DEFAULT_GENERATION {64, 0, 0, 1, 0, NULL, 0}

/* It returns 0 for more tokens. It may call any function here, but must not destroy the runner or the state. */
typedef int nn_token_callback(int64_t token, void *user);

/* Go on from `state` and then `count` ids, and hand each new token to `callback` as it comes. `state` and `settings`
 * may be NULL. Unless the arguments are refused, the state holds what it held, the ids, and every token that the
 * callback has been given. Once the context is full, it fails with NN_INPUT_ERROR. */
NN_PUBLIC nn_status nn_generate(nn_runner *runner, nn_state *state, const int64_t *ids, size_t count,
                                const nn_generation *settings, nn_token_callback *callback, void *user);

/* Why the latest call that failed on this thread did so, and what to do about it. */
NN_PUBLIC const char *nn_error_message(void);

#ifdef __cplusplus
}
#endif

#endif

// Back ends, and a contestant: one back end, set up for one problem.
#ifndef BENCH_BACKEND_H
#define BENCH_BACKEND_H

#include "inputs.h"

typedef struct contestant contestant;

typedef struct backend {
    /// Says what stands behind the back end, or fails with the reason that it is absent.
    bool (*probe)(char *text, size_t capacity);
    /// Fails with the reason if the problem is beyond it. May change `label`, `where` and how `task` is stored, and
    /// sets `workspace_bytes` and `state`. No buffer exists yet.
    bool (*plan)(contestant *self, const options *given);
    /// Queues one call on one copy of the inputs.
    bool (*run)(contestant *self, const char *inputs);
    /// Frees `state`, even after `plan` has failed.
    void (*destroy)(contestant *self);
    /// Another library's. It may refuse a problem as late as its first call.
    bool is_peer;
} backend;

struct contestant {
    enum backend_id id;
    const backend *backend;
    const char *label;
    const place *where;
    problem task;
    void *state;
    size_t workspace_bytes;

    const sources *values;
    input_layout layout;
    int64_t copies;
    char *inputs;  ///< `copies` blocks, end to end. The output and the workspace follow in the same allocation.
    char *output;
    char *workspace;
};

/// scalemm, portable and cpu.
extern const backend library_backend;
extern const backend cublas_backend;
extern const backend cudnn_backend;

/// Holds B as a layer of scalemm.nn would for this activation: constant, and packed where the device has a layout.
bool hold_as_a_layer(const place *where, const options *given, smm_activation activation, problem *task);

/// Makes a plan of the library's the contestant's `state`, and says as much of it as was asked.
bool adopt_plan(contestant *self, smm_plan *plan, const options *given);

/// NULL, with a failure(), for one that this build lacks.
const backend *find_backend(enum backend_id id);

#endif

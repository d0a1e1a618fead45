// A place to run, the CPU or a GPU, with the few operations that the command needs of it.
#ifndef BENCH_PLACE_H
#define BENCH_PLACE_H

#include "scalemm.h"

/// Every buffer starts on a multiple of this, which is what cuBLASLt assumes.
#define BUFFER_ALIGNMENT 256

typedef bool (*queued_work)(void *context);

/// Operations that return false have set failure().
typedef struct place {
    smm_device device;
    void *stream;
    double (*free_bytes)(void);
    bool (*allocate)(size_t bytes, char **memory);
    void (*release)(char *memory);
    /// Either side may be host memory. Returns when it and all earlier work are done.
    bool (*transfer)(void *to, const void *from, size_t bytes);
    /// These two are only queued.
    bool (*copy)(void *to, const void *from, size_t bytes);
    bool (*fill)(void *memory, unsigned char byte, size_t bytes);
    bool (*finish)(void);
    /// Times what `work` does or queues.
    bool (*time)(queued_work work, void *context, double *milliseconds);

    /// Graphs, on a GPU only.
    bool (*capture)(queued_work work, void *context, void **graph);
    queued_work replay;  ///< Takes the graph.
    void (*release_graph)(void *graph);
} place;

/// Each gives NULL, and sets failure(), if there is no such place.
const place *cpu_place(void);
const place *gpu_place(void);

static inline bool is_gpu(const place *where) {
    return where->device.kind == SMM_DEVICE_CUDA;
}

/// Turns a status of the library into a result and a failure().
bool library_ok(smm_status status);

/// The card's dense peak in TFLOPS for 8-bit or 16-bit operands, from its data sheet; 0 if unknown.
double peak_tflops(const smm_device *device, int operand_bits);

#endif

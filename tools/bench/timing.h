// Times contestants in turn. On a GPU a sample is a pass over so many copies of the inputs that none is still in L2.
#ifndef BENCH_TIMING_H
#define BENCH_TIMING_H

#include "backend.h"

#define MAX_CONTESTANTS BACKEND_CUDNN

typedef struct timing {
    double median_ms;
    double deviation_ms;  ///< Of the population.
} timing;

/// The copies of its inputs that a contestant needs.
int64_t copies_for_timing(const place *where, size_t input_bytes);

/// The memory that race() allocates for a contestant.
size_t timing_bytes(const contestant *self);

bool race(contestant *const *field, int count, const options *given, timing *times);

/// Sorts `values`, of which there is at least one.
double median(double *values, size_t count);

#endif

// One case from start to end: plan, allocate, check, time and report each back end.
#ifndef BENCH_CASE_H
#define BENCH_CASE_H

#include "results.h"

typedef struct outcome {
    const place *where;
    problem task;
    double median_ms[MAX_CONTESTANTS + 1];  ///< By backend_id; 0 for one that was not timed.
    bool mismatched;
} outcome;

/// Fails if scalemm cannot do the case, or any back end that took it on breaks or, unless that is allowed, is wrong.
bool run_case(const options *given, output_file *results, outcome *out);

size_t output_bytes(const problem *task);

/// Of its one allocation: the copies of the inputs, the output and the workspace.
size_t contestant_bytes(const contestant *self);

/// Each of these fails with the reason if its answer is no.
bool fits_in_memory(const place *where, double bytes);
bool may_be_timed(const options *given, const outcome *out);

/// Prints failure() for a case, after the words that name it.
void say_case_failed(const char *name);

#endif

// The routine `moe`: a whole layer of experts under uneven routing, beside the same layer in bf16.
#ifndef BENCH_MOE_H
#define BENCH_MOE_H

#include "case.h"

/// The rest of run_case(), once `out` has the problem and the place.
bool run_moe(const options *given, output_file *results, outcome *out);

#endif

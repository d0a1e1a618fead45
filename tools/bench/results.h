// Reports a time: the [PERF] line, and a row of the CSV file. Both have the form of FlashInfer's benchmark.
#ifndef BENCH_RESULTS_H
#define BENCH_RESULTS_H

#include "output_file.h"
#include "timing.h"

/// If no row came, an old file stays as it was, and a new one gets the header alone.
bool close_results(output_file *results);

/// @param task  The problem as it was asked, not as a peer restated it.
bool report(output_file *results, const options *given, const problem *task, const char *label, timing time);

/// The command that repeats a case. It lasts until the next call.
const char *repro_command(const options *given);

double tflops(const problem *task, double milliseconds);

#endif

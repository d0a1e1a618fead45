// Reports a time: the [PERF] line, and a row of the CSV file. Both have the form of FlashInfer's benchmark.
#ifndef BENCH_RESULTS_H
#define BENCH_RESULTS_H

#include <stdio.h>

#include "timing.h"

/// All zeros when there is no file.
typedef struct results_file {
    const char *path;
    FILE *file;
    bool started;
} results_file;

/// Checks that the file can be written. What it holds stays until the first row comes.
bool open_results(const char *path, results_file *out);

/// @param keep_old  Leaves the file as it was if no row came, rather than with a header alone.
bool close_results(results_file *results, bool keep_old);

/// @param task  The problem as it was asked, not as a peer restated it.
bool report(results_file *results, const options *given, const problem *task, const char *label, timing time);

/// The command that repeats a case. It lasts until the next call.
const char *repro_command(const options *given);

double tflops(const problem *task, double milliseconds);

#endif

// The built-in suites: lists of shapes, each checked and timed, with a closing table.
#ifndef BENCH_SUITES_H
#define BENCH_SUITES_H

#include "results.h"

/// Runs `given->suite`, and returns the number of cases that failed.
int run_suite(const options *given, output_file *results);

#endif

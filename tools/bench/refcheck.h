// Checks results, element by element, against an FP64 product of the quantised inputs.
#ifndef BENCH_REFCHECK_H
#define BENCH_REFCHECK_H

#include "backend.h"

typedef struct reference reference;

/// Computes the reference from one contestant's inputs: all of it for a small problem, and otherwise for a sample of
/// groups, rows and columns that includes their edges. Free it with free_reference(), even after a failure.
bool make_reference(const contestant *from, reference **out);
void free_reference(reference *expected);

/// Compares a contestant's output, and prints the verdict. Fails only if the output cannot be read.
bool check_output(const reference *expected, const contestant *self, bool *matches);

#endif

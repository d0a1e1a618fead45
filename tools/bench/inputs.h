// A problem's inputs, made where they are used, in one block of memory that a single copy can duplicate.
//
// Random values are drawn once for a short cycle, which copies on the device repeat to any length. So the host knows
// every unquantised value without holding the matrices.
#ifndef BENCH_INPUTS_H
#define BENCH_INPUTS_H

#include "place.h"
#include "problem.h"

/// A prime, so that each row starts at another point of the cycle.
#define CYCLE_LENGTH 131071

typedef struct cycle {
    uint16_t codes[CYCLE_LENGTH];
    double amax;
} cycle;

typedef struct sources {
    cycle a, b;
    float alpha;  ///< Undoes the global scales; 1 without them.
} sources;

void draw_sources(const problem *task, sources *out);

/// Where in the cycle a row of the source starts. It goes on in steps of `source.column_stride`.
int64_t cycle_position(const operand *which, int64_t group, int64_t row);

/// Offsets into the block, in bytes.
typedef struct operand_layout {
    size_t data, scales, global_scale;
    size_t group_bytes;  ///< From one group's data to the next.
    size_t multiplied;   ///< The data, or its packed copy.
} operand_layout;

typedef struct input_layout {
    operand_layout a, b;
    size_t counts, alpha, bias;
    size_t bytes;
    size_t unread_bytes;   ///< Of `bytes`, those that no product reads: the plain form of a packed operand.
    size_t scratch_bytes;  ///< What make_inputs() needs besides, while it runs.
} input_layout;

/// Takes `bytes` at the `end` of a block, which stays aligned, and returns their offset.
size_t reserve_bytes(size_t *end, size_t bytes);

input_layout lay_out_inputs(const problem *task);

bool make_inputs(const place *where, const problem *task, const sources *values, char *inputs);

/// Repeats the first `filled` bytes of `memory` until it holds `bytes`.
bool repeat_bytes(const place *where, char *memory, size_t filled, size_t bytes);

#endif

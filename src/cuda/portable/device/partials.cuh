// Where a run of eight sums lies in a row of smm_portable_params.partials.
//
// A thread moves half a run at a time. Four neighbouring runs keep their first halves together, and then their second,
// so that no store leaves a sector of L2 half written.
#pragma once

#include <stdint.h>

constexpr int kPartialHalves = 4;  // From a run's first half to its second.

/// The first half of the run that starts at `column`.
static __device__ __forceinline__ float4 *smm_partial_run(float *row, uint32_t column) {
    return reinterpret_cast<float4 *>(row) + (column / 32 * 8 + column % 32 / 8);
}

// A tuned kernel, but for what cpu/tuned/vector.h leaves to each instruction set.
#ifndef SMM_CPU_TUNED_BODY_H
#define SMM_CPU_TUNED_BODY_H

#include "cpu/tuned/packed.h"
#include "cpu/tuned/stream.h"

_Static_assert(sizeof(stream_scratch) <= sizeof(packed_scratch), "both paths use the packed path's scratch");

static void compute(const smm_tile *tile, void *scratch) {
    if (can_stream(tile)) {
        compute_streamed(tile, scratch);
    } else {
        compute_packed(tile, scratch);
    }
}

#define TUNED_KERNEL(kernel_name, instructions, is_supported)                                                    \
    {                                                                                                            \
        .name = (kernel_name), .summary = "f32 sums in " instructions,                                           \
        .supports = SMM_CPU_SHARED_FEATURES | SMM_FEATURES_OF_FLOAT_OPERANDS | SMM_FEATURES_OF_INTEGER_OPERANDS, \
        .tile_m = TILE_ROWS, .tile_n = PANEL, .tile_k = K_STEP, .runs_here = (is_supported),                     \
        .scratch_bytes = packed_scratch_bytes, .compute = compute                                                \
    }

#endif

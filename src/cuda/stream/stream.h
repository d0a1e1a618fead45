// The host side of the streaming kernels, for few rows on every card from sm_80 on.
#ifndef SMM_CUDA_STREAM_STREAM_H
#define SMM_CUDA_STREAM_STREAM_H

#include "cuda/plan/family.h"
#include "cuda/stream/device/params.h"

/// A row of kernels.def.
typedef struct smm_stream_kernel {
    smm_cuda_image *image;
    smm_stream_format a;
    smm_stream_format b;
    int32_t tile_m;
    int32_t tile_n;
    int32_t step_k;
    bool is_routed;
} smm_stream_kernel;

static inline int32_t smm_stream_spread_shift(const smm_stream_kernel *kernel, const smm_gemm_desc *desc) {
    return desc->b.scales.layout == SMM_SCALES_TILED_128X4 ? __builtin_ctz(128 / kernel->tile_n) : 0;
}

static inline int64_t smm_stream_column_tiles(const smm_stream_kernel *kernel, const smm_gemm_desc *desc) {
    const int64_t in_turn = INT64_C(1) << smm_stream_spread_shift(kernel, desc);
    const int64_t columns = in_turn * kernel->tile_n;
    return desc->n / columns * in_turn + smm_min(smm_ceil_div(desc->n % columns, 8), in_turn);
}

static inline int64_t smm_stream_most_tiles(const smm_stream_kernel *kernel, const smm_gemm_desc *desc) {
    return smm_most_tiles(desc, kernel->tile_m, smm_stream_column_tiles(kernel, desc));
}

static inline smm_stream_cast_scales smm_stream_cast_scales_of(const smm_gemm_desc *desc) {
    return desc->a.cast_rule == SMM_SCALE_GIVEN        ? SMM_CAST_GIVEN
           : desc->a.scales.block_k == SMM_STREAM_SPAN ? SMM_CAST_BY_SPANS
                                                       : SMM_CAST_BY_ROWS;
}

/// legality.c: whether the kernel takes a product whose features it lists.
bool smm_stream_takes(const smm_stream_kernel *kernel, const smm_product *product);

/// cost.c: a rough time in SM clocks.
double smm_stream_clocks(const smm_stream_kernel *kernel, const smm_product *product, int32_t warps,
                         int32_t blocks_on_sm);

/// launch.c: the blocks that an SM has room for, which may be none.
int32_t smm_stream_slots(const smm_stream_kernel *kernel, const smm_product *product, int32_t warps);

smm_status smm_stream_run(const smm_stream_kernel *kernel, const smm_call *call);

#endif

// How the store warp fetches a tile's bias and its scales for rows and columns, while the tile is being multiplied. The
// consumers then find them as f32 in shared memory, whatever their types and strides, and wait for no load.
#pragma once

#include "cuda/device/epilogue.cuh"
#include "cuda/hopper/device/decode_step.cuh"

using InputRing = Ring<&Shared::inputs>;

/// Past the edge of D the last row or column repeats.
static __device__ __forceinline__ void smm_load_inputs(const smm_epilogue &epilogue, const Work &work,
                                                       InputRing &ring) {
    const uint32_t lane = smm_kept(smm_lane());
    ring.wait_empty();
    if constexpr (kHasRowScales) {
        const smm_epilogue_input &input = epilogue.row_scale;
        const float *scales = static_cast<const float *>(input.data) + work.group * input.group_stride;
#pragma unroll 1
        for (int row = lane; row < kTileM; row += 32) {
            float *target = &smm_shared().row_scales[row];
            if (input.data == nullptr) {
                *target = 1.0F;
            } else {
                smm_cp_async_word(smm_shared_address(target),
                                  scales + (work.row + min(row, work.rows - 1)) * input.row_stride, 4);
            }
        }
    }
    const float factor = smm_group_factor_product(epilogue, work.group) * kDecodingFactor;
#pragma unroll 2
    for (int i = lane; i < kTileN; i += 32) {
        const int column = smm_true_column(epilogue.half_n, min(work.column + i, epilogue.n - 1));
        const float scale = smm_read_input(epilogue.column_scale, work.group, 0, column, 1.0F);
        const float bias = smm_read_input(epilogue.bias, work.group, 0, column, kNoBias);
        smm_shared().column_inputs[i] = {__fmul_rn(factor, scale), bias};
    }
    smm_cp_async_wait_all();
    smm_arrive_for_warp(ring.full());
    ring.advance();
}

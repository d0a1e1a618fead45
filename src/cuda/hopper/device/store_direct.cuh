// The way out for a plain 16-bit D of few rows, straight from a swapped tile's registers.
#pragma once

#include "cuda/device/epilogue.cuh"
#include "cuda/hopper/device/consumer.cuh"

/// A warp transposes its 16 columns of eight rows, and neighbouring lanes trade, so that a row is one store of 32
/// bytes.
static __device__ __forceinline__ void smm_store_directly(const smm_epilogue &epilogue, const Consumer &consumer,
                                                          const Work &work, const Sums &sums) {
    const smm_matrix &d = epilogue.d_layout;
    const uint32_t lane = smm_lane();
    const bool is_odd = lane % 2 != 0;
    const int column = work.column + 64 * consumer.index + 16 * consumer.warp + lane % 2 * 8 + (lane & 2) * 2;
    uint16_t *corner = static_cast<uint16_t *>(epilogue.d) + work.group * d.group_stride + column;
#pragma unroll
    for (int eight = 0; eight < kSlabQuads && (eight == 0 || 8 * eight < work.rows); eight++) {
        uint32_t pairs[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const float *values = &sums[0][4 * eight + 2 * half];
            pairs[half] = smm_transpose_8x8(d.type == SMM_TYPE_F16 ? smm_encode_word<SMM_TYPE_F16>(values)
                                                                   : smm_encode_word<SMM_TYPE_BF16>(values));
        }
        const uint32_t received = __shfl_xor_sync(kAllLanes, is_odd ? pairs[0] : pairs[1], 1);
        const int row = 8 * eight + lane / 4;
        smm_store_global_if(smm_is_own_row(work, row) && column < epilogue.n,
                            corner + (work.row + smm_rows_before(work, row)) * d.row_stride,
                            uint2{is_odd ? received : pairs[0], is_odd ? pairs[1] : received});
    }
}

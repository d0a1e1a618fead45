// The way out of a streaming kernel: the warps' sums of a tile meet in shared memory, and are added and stored.
//
// Nothing else runs meanwhile, so each instruction here counts in full. The plainest output has a short path of its
// own.
#pragma once

#include "cuda/device/epilogue.cuh"
#include "cuda/stream/device/pieces.cuh"
#include "cuda/stream/device/variant.cuh"

constexpr int kSumsPitch = kTileN + SMM_STREAM_SUMS_PADDING;

/// smm_group_factor_product() in two halves, so that no warp waits for its loads. Each factor has a lane.
class GroupFactors {
  public:
    __device__ __forceinline__ void fetch(const smm_epilogue &epilogue, int group) {
        if (epilogue.has_factors) {
            const smm_group_factor &factor = epilogue.factors[min(smm_lane(), SMM_GROUP_FACTORS - 1)];
            if (factor.data != nullptr) {
                value_ = __ldcg(factor.data + group * factor.group_stride);
            }
        }
    }

    __device__ __forceinline__ float product(const smm_epilogue &epilogue) const {
        float product = 1.0F;
#pragma unroll
        for (int i = 0; i < SMM_GROUP_FACTORS; i++) {
            const float value = __shfl_sync(kAllLanes, value_, i);
            const float quotient = __fdividef(product, value);
            product = epilogue.factors[i].divides ? quotient : __fmul_rn(product, value);
        }
        return product;
    }

  private:
    float value_ = 1.0F;
};

/// The total of two neighbouring sums, whose first warp's share lies at `share`.
static __device__ __forceinline__ float2 smm_add_shares(const smm_stream_params &params, uint32_t share) {
    float2 total = {};
#pragma unroll
    for (uint32_t warp = 0; warp < SMM_STREAM_MOST_WARPS; warp++) {
        // A load that is not wanted repeats the last, which is quicker than a branch round it.
        const uint32_t warps = blockDim.x / 32;
        const float2 part = smm_at_shared<float2>(share + min(warp, warps - 1) * kStages * params.stage_bytes);
        total.x += warp < warps ? part.x : 0.0F;
        total.y += warp < warps ? part.y : 0.0F;
    }
    return total;
}

/// Calls `store(row, column, share)` for each kColumns neighbouring sums of a tile, shared among the block's threads.
template <int kColumns, typename Store>
static __device__ __forceinline__ void smm_for_stored_sums(const smm_stream_params &params, const smm_tile &tile,
                                                           uint32_t first_stage, Store store) {
#pragma unroll 1
    for (uint32_t at = threadIdx.x * kColumns; at < tile.rows * kTileN; at += blockDim.x * kColumns) {
        const uint32_t column = smm_stream_column(kTileN, params.spread_shift, tile.column_tile, at % kTileN);
        if (column < params.epilogue.n) {
            store(tile.row + at / kTileN, column, first_stage + (at / kTileN * kSumsPitch + at % kTileN) * 4);
        }
    }
}

/// Stores a tile and clears `sums`. They pass through the stage just read: `stage` is the address of this warp's, and
/// `first_stage` that of the first warp's.
static __device__ __forceinline__ void smm_finish_tile(const smm_stream_params &params, const smm_tile &tile,
                                                       const GroupFactors &factors, uint32_t stage,
                                                       uint32_t first_stage, Sums &sums) {
    const smm_epilogue &epilogue = params.epilogue;
    float *own = &smm_at_shared<float>(stage) + smm_lane() % 4 * 2 * kSumsPitch + smm_lane() / 4;
#pragma unroll
    for (int n = 0; n < kFragmentsN; n++) {
#pragma unroll
        for (int i = 0; i < 4 * kFragmentsM; i++) {
            own[(i / 4 * 8 + i % 2) * kSumsPitch + 16 * n + i / 2 % 2 * 8] = sums[n][i / 4][i % 4];
            sums[n][i / 4][i % 4] = 0.0F;
        }
    }
    const float factor = epilogue.has_factors ? factors.product(epilogue) : 1.0F;
    __syncthreads();
    if (__builtin_expect(epilogue.is_plain, true)) {
        const smm_matrix &d = epilogue.d_layout;
        smm_for_stored_sums<2>(params, tile, first_stage, [&](uint32_t row, uint32_t column, uint32_t share) {
            const float2 total = smm_add_shares(params, share);
            const float first = __fmul_rn(total.x, factor);
            const float second = __fmul_rn(total.y, factor);
            uint16_t *target = static_cast<uint16_t *>(epilogue.d) + tile.group * d.group_stride + row * d.row_stride;
            *reinterpret_cast<uint32_t *>(target + column) =
                d.type == SMM_TYPE_BF16 ? smm_cvt_bf16x2(first, second) : smm_cvt_f16x2(first, second);
        });
    } else {
        smm_for_stored_sums<kRunColumns>(params, tile, first_stage, [&](uint32_t row, uint32_t column, uint32_t share) {
            float x[kRunColumns];
#pragma unroll
            for (int i = 0; i < kRunColumns; i += 2) {
                const float2 total = smm_add_shares(params, share + 4 * i);
                x[i] = total.x;
                x[i + 1] = total.y;
            }
            smm_finish_run(epilogue, tile.group, row, column, factor, x);
        });
    }
}

// The warps that quantise a few rows of A under given scales, in place of TMA's copies and of a launch. They take
// turns, a step each. Eight lanes hold a row, so a pass takes four.
#pragma once

#include "cuda/device/epilogue.cuh"
#include "cuda/device/ptx/grid.cuh"
#include "cuda/device/quantize.cuh"
#include "cuda/hopper/device/shared_memory.cuh"

constexpr int kCastPasses = kCastsA ? kTileM / 4 : 1;

/// smm_quantizing_factor() with no division, whose subroutine would make ptxas serialise wgmma. One Newton step rounds
/// a reciprocal correctly, once the scale is well inside f32's range.
static __device__ __forceinline__ float smm_factor_of_scale(float scale) {
    const float shift = fabsf(scale) < 0x1p-100F ? 0x1p48F : fabsf(scale) > 0x1p100F ? 0x1p-48F : 1.0F;
    const float shifted = scale * shift;
    float estimate;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(shifted));
    const float refined = fmaf(estimate, fmaf(-shifted, estimate, 1.0F), estimate);
    return smm_finite_factor((isnan(refined) ? estimate : refined) * shift);
}

/// A lane's 16 elements of each of its rows, in one step. Those past K are zeros.
struct CastStep {
    uint4 words[kCastPasses][2] = {};

    __device__ __forceinline__ CastStep(const smm_hopper_params &params, const Work &work, const char *first,
                                        int step) {
        const int k_left = step < work.steps ? params.schedule.k - work.k - step * kTileK - smm_lane() % 8 * 16 : 0;
#pragma unroll
        for (int i = 0; i < 2 * kCastPasses; i++) {
            if (i / 2 * 4 + smm_lane() / 8 < work.rows && i % 2 * 8 < k_left) {
                const char *row = first + i / 2 * 4 * params.cast.row_stride + step * 2 * kTileK;
                words[i / 2][i % 2] = __ldcg(reinterpret_cast<const uint4 *>(row) + i % 2);
            }
        }
    }

    template <smm_type kSource>
    __device__ __forceinline__ void stage(unsigned char *box, int rows, const float (&factors)[kCastPasses]) const {
#pragma unroll
        for (int pass = 0; pass < kCastPasses && 4 * pass < rows; pass++) {
            const uint32_t row = 4 * pass + smm_lane() / 8;
            const auto codes = [&](int i) {
                const uint4 &half = words[pass][i / 2];
                const uint32_t pairs[2] = {i % 2 == 0 ? half.x : half.z, i % 2 == 0 ? half.y : half.w};
                return smm_quantize_pairs<kSource>(pairs, factors[pass]);
            };
            *reinterpret_cast<uint4 *>(box + row * kBoxBytes + (smm_lane() ^ row) % 8 * 16) = {codes(0), codes(1),
                                                                                               codes(2), codes(3)};
        }
    }
};

static __device__ __forceinline__ void smm_cast_rows(const smm_hopper_params &params, int warp) {
    const smm_cast_source &source = params.cast;
    StageRing stages = {static_cast<uint32_t>(warp)};
    int step = warp;
    for (WorkRing works;;) {
        const Work work = smm_read_work(works);
        works.release();
        if (work.rows == 0) {
            break;
        }
        const int row = smm_lane() / 8;
        const char *first = source.data + work.group * source.group_stride + (work.row + row) * source.row_stride +
                            2 * (work.k + smm_lane() % 8 * 16);
        smm_grid_dependency_wait();
        float factors[kCastPasses];
#pragma unroll
        for (int pass = 0; pass < kCastPasses; pass++) {
            factors[pass] = smm_row_scale(source.scales, work.group, work.row + min(4 * pass + row, work.rows - 1));
        }
        CastStep next(params, work, first, step);
        smm_for_run(factors, smm_factor_of_scale);
#pragma unroll 1
        for (; step < work.steps; step += kCastWarps, stages.advance(kCastWarps)) {
            const CastStep current = next;
            next = CastStep(params, work, first, step + kCastWarps);
            stages.wait_empty();
            unsigned char *box = smm_shared().stages + stages.slot * smm_stage_bytes(1) + kBStageBytes;
            smm_with_type<SMM_TYPES_16_BIT>(
                params.a_type, [&]<smm_type kSource>() { current.stage<kSource>(box, work.rows, factors); });
            smm_fence_proxy_async();
            smm_arrive_for_warp(stages.full());
        }
        step -= work.steps;
    }
}

// The warps that quantise a few rows of A within each stage, in place of a launch. They take turns, a step each.
// Eight lanes hold a row, so a pass takes four.
#pragma once

#include "cuda/device/epilogue.cuh"
#include "cuda/device/ptx/grid.cuh"
#include "cuda/device/quantize.cuh"
#include "cuda/hopper/device/find_scale.cuh"
#include "cuda/hopper/device/shared_memory.cuh"

constexpr int kCastPasses = kCastsA ? kTileM / 4 : 1;
constexpr int kCastThreads = 32 * kCastWarps;

static __device__ __forceinline__ float smm_scale_of_magnitude(const smm_hopper_params &params, uint32_t magnitude) {
    return smm_scale_of_amax(smm_widen_half(params.a_type, magnitude, 0), params.cast.rule, SMM_TYPE_E4M3);
}

/// Finds the scale of each whole row that is kept. All the warps call it, with the count of the block's earlier tiles.
static __device__ __forceinline__ void smm_scan_rows(const smm_hopper_params &params, const Work &work,
                                                     const char *first_row, int warp, uint32_t lap,
                                                     float (&scales)[kCastPasses]) {
    constexpr int kLoadsInFlight = 4;
    auto &amaxes = smm_shared().amaxes[kCastsA ? lap % 2 : 0];
    const int vectors = params.schedule.k / 8;
#pragma unroll 1
    for (uint32_t left = work.kept_rows; left != 0; left &= left - 1) {
        const int row = __ffs(static_cast<int>(left)) - 1;
        const auto *source = reinterpret_cast<const uint4 *>(first_row + row * params.cast.row_stride);
        uint32_t largest = 0;
#pragma unroll 1
        for (int first = 32 * warp + smm_lane(); first < vectors; first += kLoadsInFlight * kCastThreads) {
            alignas(16) uint32_t pairs[4 * kLoadsInFlight] = {};
#pragma unroll
            for (int i = 0; i < kLoadsInFlight; i++) {
                if (first + i * kCastThreads < vectors) {
                    reinterpret_cast<uint4 *>(pairs)[i] = __ldcg(source + first + i * kCastThreads);
                }
            }
            largest = max(largest, smm_largest_magnitude(pairs));
        }
        largest = __reduce_max_sync(kAllLanes, largest);
        if (smm_lane() == 0) {
            amaxes[row][warp] = largest;
        }
    }
    smm_bar_sync(kCastBarrier, kCastThreads);
#pragma unroll
    for (int pass = 0; pass < kCastPasses; pass++) {
        const uint16_t *of_warps = amaxes[4 * pass + smm_lane() / 8];
        uint32_t largest = 0;
#pragma unroll
        for (int i = 0; i < kCastWarps; i++) {
            largest = max(largest, uint32_t{of_warps[i]});
        }
        scales[pass] = smm_scale_of_magnitude(params, largest);
    }
}

/// Casts a stage's rows. `scales` are those of whole rows, unless each step finds its own. The loop gets all but given
/// ones, in `for_loop`.
static __device__ __forceinline__ void smm_cast_stage(const smm_hopper_params &params, const Work &work,
                                                      const float (&scales)[kCastPasses], unsigned char *stage,
                                                      float *for_loop) {
    const bool is_given = params.cast.rule == SMM_SCALE_GIVEN;
#pragma unroll
    for (int pass = 0; pass < kCastPasses; pass++) {
        if ((work.kept_rows >> 4 * pass & 15) == 0) {
            continue;
        }
        const uint32_t row = 4 * pass + smm_lane() / 8;
        const auto *source = reinterpret_cast<const uint4 *>(stage + kWideAOffset + row * kWideRowBytes);
        alignas(16) uint32_t pairs[8];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            reinterpret_cast<uint4 *>(pairs)[i] = source[smm_lane() % 8 * 2 + i];
        }
        float scale = scales[pass];
        if (!is_given && !params.cast.scans_rows) {
            uint32_t largest = smm_largest_magnitude(pairs);
#pragma unroll
            for (int distance = 1; distance < 8; distance *= 2) {
                largest = max(largest, __shfl_xor_sync(kAllLanes, largest, distance));
            }
            scale = smm_scale_of_magnitude(params, largest);
        }
        const float factor = smm_factor_of_scale(scale);
        smm_with_type<SMM_TYPES_16_BIT>(params.a_type, [&]<smm_type kSource>() {
            const auto codes = [&](int i) { return smm_quantize_pairs<kSource>(pairs + 2 * i, factor); };
            *reinterpret_cast<uint4 *>(stage + kBStageBytes + row * kBoxBytes + (smm_lane() ^ row) % 8 * 16) = {
                codes(0), codes(1), codes(2), codes(3)};
        });
        if (smm_lane() % 8 == 0) {
            for_loop[row] = is_given ? 1.0F : scale;
        }
    }
}

static __device__ __forceinline__ void smm_cast_rows(const smm_hopper_params &params, int warp) {
    const smm_cast_source &source = params.cast;
    StageRing stages = {static_cast<uint32_t>(warp)};
    uint32_t scale_slot = warp;
    int step = warp;
    WorkRing works;
    for (uint32_t lap = 0;; lap++) {
        const Work work = smm_read_work(works);
        works.release();
        if (work.rows == 0) {
            break;
        }
        smm_grid_dependency_wait();
        float scales[kCastPasses];
#pragma unroll
        for (int pass = 0; pass < kCastPasses; pass++) {
            const int row = min(4 * pass + smm_lane() / 8, work.rows - 1);
            scales[pass] = smm_row_scale(source.scales, work.group, work.row + row);
        }
        if (source.scans_rows) {
            const int64_t first =
                work.group * source.group_stride + smm_first_row_of_a(params, work) * source.row_stride;
            smm_scan_rows(params, work, source.data + first, warp, lap, scales);
        }
#pragma unroll 1
        for (; step < work.steps; step += kCastWarps, scale_slot += kCastWarps, stages.advance(kCastWarps)) {
            smm_mbarrier_wait(smm_shared_address(&smm_shared().wide_full[kCastsA ? stages.slot : 0]), stages.lap);
            smm_cast_stage(params, work, scales, smm_shared().stages + stages.slot * smm_stage_bytes(1),
                           reinterpret_cast<float *>(smm_shared().a_scales[scale_slot % Shared::kScaleSlots]));
            smm_fence_proxy_async();
            smm_arrive_for_warp(stages.full());
        }
        step -= work.steps;
    }
}

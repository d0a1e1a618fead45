// The way out for any epilogue. Each warp passes its sums through its own part of the staging buffer as f32, so that
// one small loop can finish runs of neighbouring columns whichever way round the tile was multiplied.
//
// A quad makes 16 runs: 16 rows of 8 columns, or if swapped 8 rows of 16.
#pragma once

#include "cuda/device/epilogue.cuh"
#include "cuda/hopper/device/consumer.cuh"

constexpr int kQuadRuns = 16;
constexpr int kQuadFloats = kQuadRuns * kRunColumns;
constexpr int kPassQuads = smm_least(kStagingBytes / kTeamWarps / (kQuadFloats * 4), kStripQuads);

static __device__ __forceinline__ void smm_stage_quads(const Sums &sums, float *buffer, int first, uint32_t lane) {
#pragma unroll
    for (int quad = 0; quad < kStripQuads; quad++) {
        if (quad / kPassQuads * kPassQuads == first) {
            const float *values = &sums[quad / kSlabQuads][quad % kSlabQuads * 4];
            float *runs = buffer + quad % kPassQuads * kQuadFloats;
#pragma unroll
            for (int i = 0; i < 4; i += kSwapped ? 1 : 2) {
                if constexpr (kSwapped) {
                    runs[(i % 2 * 8 + i / 2 * 4 + lane % 4) * kRunColumns + lane / 4] = values[i];
                } else {
                    reinterpret_cast<float2 *>(runs)[i / 2 * 32 + lane] = {values[i + kPairSwap],
                                                                           values[i + 1 - kPairSwap]};
                }
            }
        }
    }
}

/// Calls `finish(row, column, sums)`, with the place in the tile, for this thread's share of the staged runs.
template <typename Finish>
static __device__ __forceinline__ void smm_for_staged_runs(const Consumer &consumer, const float *buffer, int first,
                                                           uint32_t lane, const Work &work, int columns,
                                                           Finish finish) {
    const int run = lane % kQuadRuns;
    const int end = min(first + kPassQuads, kSwapped ? (work.rows + 7) / 8 : kStripQuads);
#pragma unroll 1
    for (int quad = first + lane / kQuadRuns; quad < end; quad += 32 / kQuadRuns) {
        const int across = consumer.part_of(quad / kSlabQuads) * 64 + 16 * consumer.warp;
        const int along = quad % kSlabQuads * 8;
        const int row = kSwapped ? along + run % 4 * 2 + run / 8 : across + run;
        const int column = kSwapped ? across + run / 4 % 2 * kRunColumns : along;
        if (smm_is_own_row(work, row) && column < columns) {
            const float4 *staged =
                reinterpret_cast<const float4 *>(buffer + (quad - first) * kQuadFloats + run * kRunColumns);
            const float4 low = staged[0];
            const float4 high = staged[1];
            const float stored[kRunColumns] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
            float x[kRunColumns];
#pragma unroll
            for (int i = 0; i < kRunColumns; i++) {
                x[i] = stored[kSwapped ? i : i ^ kPairSwap];
            }
            finish(row, column, x);
        }
    }
}

static __device__ __forceinline__ void smm_store_general(const smm_hopper_params &params, const Consumer &consumer,
                                                         const Work &work, float factor, const Sums &sums) {
    const smm_epilogue &epilogue = params.epilogue;
    const uint32_t lane = smm_kept(smm_lane());  // So that nothing here is worked out early and held in registers.
    const int strip = 4 * consumer.index + consumer.warp;
    float *buffer = reinterpret_cast<float *>(smm_shared().staging) + strip * kPassQuads * kQuadFloats;
    const int columns = epilogue.n - work.column;
#pragma unroll 1
    for (int first = 0; first < kStripQuads; first += kPassQuads) {
        smm_stage_quads(sums, buffer, first, lane);
        __syncwarp();
        smm_for_staged_runs(consumer, buffer, first, lane, work, columns,
                            [&](int row, int column, float(&x)[kRunColumns]) {
                                smm_finish_run(epilogue, work.group, work.row + smm_rows_before(work, row),
                                               work.column + column, factor, x);
                            });
        __syncwarp();
    }
}

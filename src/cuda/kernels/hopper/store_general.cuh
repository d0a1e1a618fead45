// The way out for any epilogue. Sums pass through shared memory as rows of f32, so that one small loop can finish runs
// of neighbouring columns whichever way round the tile was multiplied.
//
// Where a cluster has split K, each block takes a share of the runs and adds the blocks' sums in the order of their
// ranks. That needs no workspace and gives the same bits every time.
#pragma once

#include "cuda/kernels/epilogue.cuh"
#include "cuda/kernels/hopper/consumer.cuh"

constexpr int kConsumersBarrier = 1;
constexpr int kPassStep = kSwapped ? 8 : 16;
constexpr int kStagingRows = kStagingBytes / (kSumsPitch * 4) / kPassStep * kPassStep;
static_assert(kTileM * kSumsPitch * 4 <= offsetof(Shared, scales), "a whole tile must fit in the idle stages");

/// A staged row holds the first four columns of every run, then the last four, so that a warp reads whole lines.
constexpr int kSecondQuads = kTileN / 2 + 4;

static __device__ __forceinline__ int smm_staged_column(int column) {
    return column / 8 * 4 + column / 4 % 2 * kSecondQuads + column % 4;
}

/// Writes the tile's rows from `first` to `end` to the start of `buffer`.
static __device__ __forceinline__ void smm_stage_sums(const Consumer &consumer, const Sums &sums, float *buffer,
                                                      int first, int end) {
    const int pair = smm_lane() % 4 * 2;
    if constexpr (kSwapped) {
        float *corner =
            buffer + (pair - first) * kSumsPitch + smm_staged_column(consumer.index * 64 + Consumer::slab_row());
#pragma unroll
        for (int i = 0; i < kWidth / 2; i++) {
            if (i / 4 * 8 >= first && i / 4 * 8 < end) {
                corner[(i / 4 * 8 + i % 2) * kSumsPitch + i / 2 % 2 * 4] = sums[0][i];
            }
        }
    } else {
#pragma unroll
        for (int slab = 0; slab < kSlabs; slab++) {
            const int row = consumer.part_of(slab) * kPartRows + Consumer::slab_row();
            if (row >= first && row < end) {
                float *corner = buffer + (row - first) * kSumsPitch + smm_staged_column(pair);
#pragma unroll
                for (int i = 0; i < kWidth / 2; i += 2) {
                    *reinterpret_cast<float2 *>(corner + i / 2 % 2 * 8 * kSumsPitch + i / 4 * 4) = {sums[slab][i],
                                                                                                    sums[slab][i + 1]};
                }
            }
        }
    }
}

static __device__ __forceinline__ void smm_add_run(float (&x)[kRunColumns], const float4 (&quads)[2]) {
#pragma unroll
    for (int i = 0; i < 2; i++) {
        x[4 * i] += quads[i].x;
        x[4 * i + 1] += quads[i].y;
        x[4 * i + 2] += quads[i].z;
        x[4 * i + 3] += quads[i].w;
    }
}

/// Adds the run at this place in each of the cluster's blocks.
static __device__ __forceinline__ void smm_add_cluster_runs(float (&x)[kRunColumns], const float4 *own, int blocks) {
    constexpr int kAtOnce = kResidents > 1 && kWidth > 64 ? 2 : 4;  // As many loads in flight as registers allow.
#pragma unroll 1
    for (int first = 0; first < blocks; first += kAtOnce) {
        float4 quads[kAtOnce][2] = {};
#pragma unroll
        for (int i = 0; i < kAtOnce; i++) {
            if (first + i == smm_cluster_rank()) {
                quads[i][0] = own[0];
                quads[i][1] = own[kSecondQuads / 4];
            } else if (first + i < blocks) {
                const uint32_t address = smm_mapa(smm_shared_address(own), first + i);
                quads[i][0] = smm_ld_cluster_f32x4(address);
                quads[i][1] = smm_ld_cluster_f32x4(address + kSecondQuads * sizeof(float));
            }
        }
#pragma unroll
        for (const auto &run : quads) {
            smm_add_run(x, run);
        }
    }
}

/// Calls `finish(row, column, sums)` for this thread's share of the runs in the first `rows` of `buffer`.
template <typename Finish>
static __device__ __forceinline__ void smm_for_staged_runs(int split, const float *buffer, uint32_t rows, int columns,
                                                           Finish finish) {
    constexpr uint32_t kRuns = kTileN / kRunColumns;
    const uint32_t rank = split > 1 ? smm_cluster_rank() : 0;
    const uint32_t warp = threadIdx.x / 32;
#pragma unroll 1
    for (uint32_t run = (warp * split + rank) * 32 + smm_lane(); run < rows * kRuns; run += kConsumerThreads * split) {
        const int row = run / kRuns;
        const int column = run % kRuns * kRunColumns;
        if (column >= columns) {
            continue;
        }
        const float4 *quads = reinterpret_cast<const float4 *>(buffer + row * kSumsPitch + column / 2);
        float x[kRunColumns] = {-0.0F, -0.0F, -0.0F, -0.0F, -0.0F, -0.0F, -0.0F, -0.0F};  // Adding to these is free.
        if (split > 1) {
            smm_add_cluster_runs(x, quads, split);
        } else {
            smm_add_run(x, {quads[0], quads[kSecondQuads / 4]});
        }
        finish(row, column, x);
    }
}

static __device__ __forceinline__ void smm_finish_rows(const smm_hopper_params &params, const Work &work, float factor,
                                                       const float *buffer, int first, int end) {
    const smm_epilogue &epilogue = params.epilogue;
    const int columns = epilogue.n - work.column;
    if (epilogue.is_simple) {
        const SimpleEpilogue simple(epilogue, work.group, work.row + first, work.column, factor);
        smm_for_staged_runs(params.split, buffer, end - first, columns,
                            [&](int row, int column, float(&x)[kRunColumns]) { simple.finish_run(row, column, x); });
    } else {
        smm_for_staged_runs(
            params.split, buffer, end - first, columns, [&](int row, int column, float(&x)[kRunColumns]) {
                smm_finish_run(epilogue, work.group, work.row + first + row, work.column + column, factor, x);
            });
    }
}

static __device__ __forceinline__ void smm_store_general(const smm_hopper_params &params, const Consumer &consumer,
                                                         const Work &work, float factor, const Sums &sums) {
    // With no tile to follow, the stages are idle and take the whole tile in one pass.
    float *buffer = reinterpret_cast<float *>(params.one_round ? smm_shared().stages[0] : smm_shared().staging);
    const int pass_rows = params.one_round ? kTileM : kStagingRows;
#pragma unroll 1
    for (int first = 0; first < work.rows; first += pass_rows) {
        const int end = min(first + pass_rows, work.rows);
        smm_bar_sync(kConsumersBarrier, kConsumerThreads);
        smm_stage_sums(consumer, sums, buffer, first, end);
        if (params.split > 1) {
            smm_fence_release_shared();
            smm_cluster_arrive_relaxed();
            smm_cluster_wait();
        } else {
            smm_bar_sync(kConsumersBarrier, kConsumerThreads);
        }
        smm_finish_rows(params, work, factor, buffer, first, end);
    }
    if (params.split > 1) {  // No block may exit while another still reads its sums.
        __syncwarp();
        smm_cluster_arrive_relaxed();
        smm_cluster_wait();
    }
}

// How a kernel of strips goes from tile to tile. Its loop leaves no registers for that, so the state lives in shared
// memory, after the stages.
#pragma once

#include "cuda/portable/device/strips.cuh"

/// A tile's part of an operand, from the first step of its share of K.
struct alignas(16) Source {
    const char *data;
    uint32_t row_stride;  ///< In bytes.
    int32_t rows;
};

/// What all threads need to know of a tile.
struct Job {
    Source a;
    Source b;
    const char *b_scales;
    Work work;
    int32_t k_size;  ///< Of the share.
    bool exists;

    __device__ __forceinline__ void aim(const smm_portable_params &params) {
        const smm_tile &tile = work.tile;
        const int column = tile.column_tile * kTileN;
        work.take_share((tile.k_size + kStepK - 1) / kStepK, params.splits);
        const int k = static_cast<int>(work.first_step) * kStepK;
        k_size = min(static_cast<int>(work.end_step) * kStepK, tile.k_size) - k;
        const auto source = [&](const smm_portable_operand &operand, int row, int rows) {
            const OperandPlace place(operand, params.schedule.grouping, tile);
            return Source{operand.data + place.first + row * place.row_stride + k,
                          static_cast<uint32_t>(place.row_stride), rows};
        };
        a = source(params.a, tile.row, tile.rows);
        b = source(params.b, column, params.epilogue.n - column);
        b_scales = first_scale(params.b, column);
    }

    __device__ __forceinline__ const char *first_scale(const smm_portable_operand &operand, uint32_t row) const {
        StepScales scales;
        scales.aim(operand, work.tile, row);
        return reinterpret_cast<const char *>(scales.first + work.first_step * scales.stride);
    }

    /// Where this thread's scale of A is for the first step.
    __device__ __forceinline__ const char *a_scales(const smm_portable_params &params) const {
        return first_scale(params.a, smm_a_row(work.tile, smm_scale_row()));
    }
};

static __device__ __forceinline__ const char *smm_scale_of_step(const smm_portable_operand &operand, const char *first,
                                                                uint32_t step) {
    return smm_mad_wide(4 * step, static_cast<uint32_t>(operand.layout.scales.k_stride), first);
}

struct Walk {
    // By round. While slow warps still store one tile, another may already look for the one after the next.
    Job jobs[3];
    smm_share shares[2];                            // By round.
    TileScheduler<kTileM>::Bookmark bookmarks[32];  // By lane.

    /// The warps take turns, since each has a scheduler of the SM to itself.
    static __device__ __forceinline__ bool is_turn(uint32_t round) {
        return smm_uniform(threadIdx.x / 32) == round % (kThreads / 32);
    }

    /// One warp calls it. Others see the result after a barrier.
    __device__ __forceinline__ void find(const smm_portable_params &params, uint32_t round) {
        TileScheduler<kTileM> scheduler(params.schedule);
        if (round > 0) {
            scheduler.resume(bookmarks[smm_lane()]);
        }
        Job job = {};
        smm_share share = {};
        if (params.shares.places == 0 || round < params.shares.whole_rounds) {
            const uint32_t index = smm_tile_of_round(blockIdx.x, gridDim.x, round);
            const uint32_t tile = smm_quotient(index, params.splits);
            job.work.share = index - tile * params.splits;
            job.exists = scheduler.find(tile, job.work.tile);
        } else {
            share = round == params.shares.whole_rounds ? smm_share_of(&params.shares, gridDim.x, blockIdx.x)
                                                        : shares[(round - 1) % 2];
            job.exists = smm_share_take(&params.schedule, &params.shares, kTileM, &share, &job.work.tile);
        }
        job.aim(params);
        bookmarks[smm_lane()] = scheduler.bookmark();
        if (smm_lane() == 0) {
            jobs[round % 3] = job;
            shares[round % 2] = share;
        }
    }
};
static_assert(kStages * kStageBytes + sizeof(Walk) <= kGeometry.shared_bytes);

/// A kernel's whole body. For each tile, a Loop's start() begins the first copies, which leave the scratch of
/// smm_finish_strip() alone until a barrier has passed. Its multiply() leaves none under way.
template <typename Loop>
static __device__ __forceinline__ void smm_walk_tiles(const smm_portable_params &params) {
    Walk &walk = smm_shared_at<Walk>(kStages * kStageBytes);
    if (Walk::is_turn(0)) {
        if (!smm_grouping_is_static(params.schedule.grouping)) {
            smm_grid_dependency_wait();
        }
        walk.find(params, 0);
    }
    smm_grid_dependency_wait();
    Runs runs = {};
    // A tile's first copies start before the tile before it is stored, which hides their latency.
    for (uint32_t round = 0;; round++) {
        __syncthreads();
        const Job &job = walk.jobs[round % 3];
        const bool found = smm_uniform(job.exists);
        Loop loop = {};
        if (found) {
            loop.start(params, job);
        }
        if (round > 0) {
            smm_grid_launch_dependents();
            smm_finish_strip(params, walk.jobs[(round - 1) % 3].work, runs);
        }
        if (!found) {
            break;
        }
        if (Walk::is_turn(round + 1)) {
            walk.find(params, round + 1);
        }
#pragma unroll
        for (auto &run : runs) {
            smm_for_run(run, [](float) { return smm_fresh_zero(); });
        }
        loop.multiply(params, job, runs);
    }
    TileScheduler<kTileM> scheduler(params.schedule);
    scheduler.resume(walk.bookmarks[smm_lane()]);
    smm_zero_unused_rows(params, scheduler);
}

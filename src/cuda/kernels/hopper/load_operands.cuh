// The warp that has TMA copy A and B into the stages.
#pragma once

#include "cuda/kernels/hopper/shared_memory.cuh"
#include "cuda/kernels/ptx/grid.cuh"
#include "cuda/kernels/ptx/tma.cuh"

/// An N-major B comes as boxes of 64 columns by kTileK.
constexpr int kNMajorBoxBytes = kTileK * kBoxBytes;

/// Calls `visit(offset in the stage, x, y, z, part)` for each box of a step of A that holds rows.
template <typename Visit>
static __device__ __forceinline__ void smm_for_a_boxes(const smm_hopper_params &params, const Work &work, int step,
                                                       Visit visit) {
    const int x = (work.k + step * kTileK) * kABytesPerK;
#pragma unroll
    for (int part = 0; part < kParts; part++) {
        if (part == 0 || part * kPartRows < work.rows) {
#pragma unroll
            for (int box = 0; box < kABoxes; box++) {
                visit((box * kTileM + part * kPartRows) * kBoxBytes, x + box * kBoxBytes, work.row + part * kPartRows,
                      work.group * params.a_group_step, part);
            }
        }
    }
}

/// Calls `visit(offset in the stage, x, y, z)` for each box of a step of B.
template <typename Visit>
static __device__ __forceinline__ void smm_for_b_boxes(const smm_hopper_params &params, const Work &work, int step,
                                                       Visit visit) {
    const int k = work.k + step * kTileK;
    const int z = work.group * params.b_group_step;
    if (kLoop == SMM_LOOP_16BIT && params.b_n_major) {
#pragma unroll
        for (int box = 0; box < kTileN / 64; box++) {
            visit(kAStageBytes + box * kNMajorBoxBytes, work.column + box * 64, k, z);
        }
    } else {
        visit(kAStageBytes, (k >> 3) * kBBits, work.column >> params.b_reorder_shift, z);
    }
}

static __device__ __forceinline__ void smm_prefetch_b(const smm_hopper_params &params, const Work &work, int step) {
    smm_for_b_boxes(params, work, step, [&](int, int x, int y, int z) {
        if (params.b_reorder_shift != 0) {
            smm_tma_prefetch_5d(&params.b, x, y, z);
        } else {
            smm_tma_prefetch_3d(&params.b, x, y, z);
        }
    });
}

/// Fetches the first steps into L2 while the preceding kernel ends, which keeps memory busy between the two. This is
/// safe even if that kernel is still writing them: its writes pass through L2, and nothing is read from there yet.
static __device__ __forceinline__ void smm_prefetch_early(const smm_hopper_params &params) {
    int budget = params.early_steps;
    for (WorkRing ring; budget > 0 && ring.lap == 0; ring.advance()) {
        const Work work = smm_read_work(ring);
        if (work.rows == 0) {
            break;
        }
        const int steps = min(budget, work.steps);
        if (smm_elect_one()) {
            for (int step = 0; step < steps; step++) {
                smm_prefetch_b(params, work, step);
                // The tiles of a row all want the same A, so they take turns.
                if (step % params.a_sharers == work.column / kTileN % params.a_sharers) {
                    smm_for_a_boxes(params, work, step,
                                    [&](int, int x, int y, int z, int) { smm_tma_prefetch_3d(&params.a, x, y, z); });
                }
            }
        }
        budget -= steps;
    }
}

static __device__ __forceinline__ void smm_load_step(const smm_hopper_params &params, const Work &work, int step,
                                                     const StageRing &ring) {
    const uint32_t stage = smm_stage_address(ring.slot);
    const uint32_t full = ring.full();
    smm_mbarrier_arrive_expect_tx(full, smm_parts_of(work.rows) * kABoxes * params.a_box_bytes + kBStageBytes);
    smm_for_b_boxes(params, work, step, [&](int offset, int x, int y, int z) {
        if (params.b_reorder_shift != 0) {
            smm_tma_load_5d(stage + offset, &params.b, full, x, y, z);
        } else {
            smm_tma_load_3d(stage + offset, &params.b, full, x, y, z,
                            params.b_is_read_once ? kEvictFirst : kEvictNormal);
        }
    });
    smm_for_a_boxes(params, work, step, [&](int offset, int x, int y, int z, int part) {
        if (kParts == 1 || params.multicast == 1) {
            smm_tma_load_3d(stage + offset, &params.a, full, x, y, z, kEvictNormal);
        } else if (part % 2 == smm_cluster_rank()) {
            smm_tma_multicast_3d(stage + offset, &params.a, full, x, y, z, 0b11);
        }
    });
    if (params.ahead_steps != 0 && step + params.ahead_steps < work.steps) {
        smm_prefetch_b(params, work, step + params.ahead_steps);
    }
}

static __device__ __forceinline__ void smm_load_operands(const smm_hopper_params &params) {
    smm_prefetch_early(params);
    smm_grid_dependency_wait();
    StageRing stages;
    for (WorkRing works;;) {
        const Work work = smm_read_work(works);
        works.release();
        if (work.rows == 0) {
            break;
        }
#pragma unroll 1
        for (int step = 0; step < work.steps; step++, stages.advance()) {
            stages.wait_empty();
            if (smm_elect_one()) {
                smm_load_step(params, work, step, stages);
            }
        }
    }
    // The other block signals this one's barriers, so this one must outlive its last signals.
    if (params.multicast > 1) {
#pragma unroll 1
        for (int i = 0; i < kStages; i++, stages.advance()) {
            stages.wait_empty();
        }
    }
}

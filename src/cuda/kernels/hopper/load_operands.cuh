// The warp that has TMA copy A and B into the stages.
#pragma once

#include "cuda/kernels/hopper/shared_memory.cuh"
#include "cuda/kernels/ptx/grid.cuh"
#include "cuda/kernels/ptx/tma.cuh"

/// How B is read. It is settled outside the loop, since a lone warp spends tens of clocks on each branch.
enum BPath { kPlainB, kReorderedB, kNMajorB };

template <typename Function>
static __device__ __forceinline__ void smm_with_b_path(const smm_hopper_params &params, Function function) {
    const int path = params.b_n_major ? kNMajorB : params.b_reorder_shift != 0 ? kReorderedB : kPlainB;
    smm_with_constant<kPlainB, kLoop == SMM_LOOP_16BIT ? kNMajorB : kReorderedB>(path, function);
}

/// Calls `visit(offset in the stage, x, y, z)` for the boxes of A at `k`, in the parts whose bit is set in `parts`.
template <typename Visit>
static __device__ __forceinline__ void smm_for_a_boxes(const smm_hopper_params &params, const Work &work, int k,
                                                       uint32_t parts, Visit visit) {
#pragma unroll
    for (int part = 0; part < kParts; part++) {
        if (kParts == 1 || (parts >> part & 1) != 0) {
#pragma unroll
            for (int box = 0; box < kABoxes; box++) {
                visit((box * kTileM + part * kPartRows) * kBoxBytes, k * kABytesPerK + box * kBoxBytes,
                      work.row + part * kPartRows, work.group * params.a_group_step);
            }
        }
    }
}

/// The same for B. An N-major one comes as boxes of 64 columns by kTileK.
template <int kPath, typename Visit>
static __device__ __forceinline__ void smm_for_b_boxes(const smm_hopper_params &params, const Work &work, int k,
                                                       Visit visit) {
    const int z = work.group * params.b_group_step;
    if constexpr (kPath == kNMajorB) {
#pragma unroll
        for (int box = 0; box < kTileN / 64; box++) {
            visit(kAStageBytes + box * kTileK * kBoxBytes, work.column + box * 64, k, z);
        }
    } else {
        visit(kAStageBytes, kBBits == 4 ? k >> 1 : k * (kBBits / 8),
              kPath == kPlainB ? work.column : work.column >> params.b_reorder_shift, z);
    }
}

/// A bit for each part of the tile at which a box that holds rows starts.
static __device__ __forceinline__ uint32_t smm_a_boxes_of(const smm_hopper_params &params, const Work &work) {
    return ((1U << smm_parts_of(work.rows)) - 1) & (params.a_boxes[0] | params.a_boxes[1]);
}

/// Fetches a block's first steps into L2 while the preceding kernel ends, which keeps memory busy between the two. This
/// is safe even if that kernel is still writing them: its writes pass through L2, and nothing is read from there yet.
/// It stops when the loads begin, which would queue behind it. One thread calls it.
static __device__ __forceinline__ void smm_prefetch_early(const smm_hopper_params &params, const Work &work) {
    constexpr uint32_t kTurns = 8;  // The tiles of a row all want the same A, so they take turns.
    const int steps = params.b_reorder_shift != 0 ? 0 : min(params.early_steps, work.steps);
#pragma unroll 1
    for (int step = 0; step < steps && !smm_shared().loading; step++) {
        const int k = work.k + step * kTileK;
        const auto prefetch_b = [&](int, int x, int y, int z) { smm_tma_prefetch_3d(&params.b, x, y, z); };
        if (kLoop == SMM_LOOP_16BIT && params.b_n_major) {
            smm_for_b_boxes<kNMajorB>(params, work, k, prefetch_b);
        } else {
            smm_for_b_boxes<kPlainB>(params, work, k, prefetch_b);
        }
        if (params.schedule.column_tiles < kTurns || (work.column / kTileN + step) % kTurns == 0) {
            smm_for_a_boxes(params, work, k, smm_a_boxes_of(params, work),
                            [&](int, int x, int y, int z) { smm_tma_prefetch_3d(&params.a, x, y, z); });
        }
    }
}

/// One thread calls it.
template <int kPath, bool kMulticast>
static __device__ __forceinline__ void smm_load_tile(const smm_hopper_params &params, const Work &work,
                                                     StageRing &stages) {
    const uint32_t boxes = kParts == 1 ? 1 : smm_a_boxes_of(params, work);
    const uint32_t bytes = __popc(boxes) * kABoxes * params.a_box_bytes + kBStageBytes;
    const uint32_t parts = kMulticast ? boxes & params.a_boxes[smm_cluster_rank()] : boxes;
    const uint64_t b_policy = params.b_is_read_once ? kEvictFirst : kEvictNormal;
    const smm_tensor_map *a = &params.a;
    const smm_tensor_map *b = &params.b;
    int first_k = work.k;
    if (kLoop != SMM_LOOP_DECODE && params.group_maps != nullptr) {
        a = params.group_maps + 2 * static_cast<size_t>(work.group);
        b = a + 1;
        first_k = 0;
        smm_tensormap_acquire(a);
        smm_tensormap_acquire(b);
    }
#pragma unroll 1
    for (int k = first_k; k != first_k + work.steps * kTileK; k += kTileK, stages.advance()) {
        const uint32_t stage = smm_stage_address(stages.slot);
        const uint32_t full = stages.full();
        stages.wait_empty();
        smm_for_b_boxes<kPath>(params, work, k, [&](int offset, int x, int y, int z) {
            if constexpr (kPath == kReorderedB) {
                smm_tma_load_5d(stage + offset, b, full, x, y, z);
            } else {
                smm_tma_load_3d(stage + offset, b, full, x, y, z, b_policy);
            }
        });
        smm_for_a_boxes(params, work, k, parts, [&](int offset, int x, int y, int z) {
            if constexpr (kMulticast) {
                smm_tma_multicast_3d(stage + offset, a, full, x, y, z, 0b11);
            } else {
                smm_tma_load_3d(stage + offset, a, full, x, y, z, kEvictNormal);
            }
        });
        smm_mbarrier_arrive_expect_tx(full, bytes);
    }
}

/// One thread calls it.
template <int kPath, bool kMulticast>
static __device__ __forceinline__ void smm_load_tiles(const smm_hopper_params &params) {
    StageRing stages;
    for (WorkRing works;; works.advance()) {
        works.wait_full();
        const Work work = smm_shared().work[works.slot];
        smm_mbarrier_arrive(works.empty());
        smm_grid_dependency_wait();  // As late as can be, so that all before it overlaps the preceding kernel.
        if (work.rows == 0) {
            break;
        }
        smm_shared().loading = true;
        smm_load_tile<kPath, kMulticast>(params, work, stages);
    }
    // The other block signals this one's barriers, so this one must outlive its last signals.
#pragma unroll 1
    for (int i = 0; kMulticast && i < kStages; i++, stages.advance()) {
        stages.wait_empty();
    }
}

static __device__ __forceinline__ void smm_load_operands(const smm_hopper_params &params) {
    if (smm_elect_one()) {
        smm_with_b_path(params, [&](auto path) {
            smm_with_constant<0, (kParts > 1)>(params.multicast > 1, [&](auto multicast) {
                smm_load_tiles<decltype(path)::value, decltype(multicast)::value>(params);
            });
        });
    }
}

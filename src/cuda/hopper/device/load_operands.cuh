// The warp that has TMA copy A and B into the stages.
#pragma once

#include "cuda/device/ptx/grid.cuh"
#include "cuda/device/ptx/tma.cuh"
#include "cuda/hopper/device/shared_memory.cuh"

/// How B is read. It is settled outside the loop, since a lone warp spends tens of clocks on each branch.
enum BPath { kPlainB, kReorderedB, kNMajorB };

template <typename Function>
static __device__ __forceinline__ void smm_with_b_path(const smm_hopper_params &params, Function function) {
    const int path = params.b_n_major ? kNMajorB : params.b_reorder_shift != 0 ? kReorderedB : kPlainB;
    smm_with_constant<kPlainB, kLoop == SMM_LOOP_16BIT ? kNMajorB : kReorderedB>(path, function);
}

/// Calls `visit(offset in the stage, x, y, z)` for the boxes of B at `k`. An N-major one has boxes of 64 columns.
template <int kPath, typename Visit>
static __device__ __forceinline__ void smm_for_b_boxes(const smm_hopper_params &params, const Work &work, int k,
                                                       Visit visit) {
    const int z = work.group * params.b_group_step;
    if constexpr (kPath == kNMajorB) {
#pragma unroll
        for (int box = 0; box < kTileN / 64; box++) {
            visit(box * kTileK * kBoxBytes, work.column + box * 64, k, z);
        }
    } else {
        visit(0, kBBits == 4 ? k >> 1 : k * (kBBits / 8),
              kPath == kPlainB ? work.column : work.column >> params.b_reorder_shift, z);
    }
}

/// The box that holds a step of a tile's rows of A.
class ABox {
  public:
    const smm_tensor_map *map;
    uint32_t bytes;

    __device__ __forceinline__ ABox(const smm_hopper_params &params, const Work &work)
        : row_(work.row), group_(work.group * params.a_group_step) {
        const int parts = params.group_maps != nullptr ? kParts : smm_parts_of(work.rows);
        map = &params.a[parts - 1];
        bytes = kABoxes * kBoxBytes * (kABoxes > 1 ? parts * kPartRows : min(parts * kPartRows, params.schedule.m));
    }

    template <bool kMulticast>
    __device__ __forceinline__ void load(uint32_t target, uint32_t barrier, uint32_t k) const {
        if constexpr (kABoxes > 1) {
            smm_tma_load_4d<kMulticast>(target, map, barrier, row_, k * kABytesPerK / kBoxBytes, group_);
        } else if constexpr (kMulticast) {
            smm_tma_multicast_3d(target, map, barrier, k * kABytesPerK, row_, group_, 0b11);
        } else {
            smm_tma_load_3d(target, map, barrier, k * kABytesPerK, row_, group_, kEvictNormal);
        }
    }

    __device__ __forceinline__ void prefetch(int k) const {
        // Where B is converted, the preceding kernel is the one that writes A.
        if constexpr (!smm_hopper_converts_b(kLoop) && !kCastsA) {
            smm_tma_prefetch_3d(map, k * kABytesPerK, row_, group_);
        }
    }

  private:
    const int row_;
    const int group_;
};

/// Fetches this block's share of what all blocks will load first. Finding a block's own tile takes about as long as
/// memory takes to answer, so this does without. One thread calls it.
static __device__ __forceinline__ void smm_prefetch_first_wave(const smm_hopper_params &params) {
    const smm_first_wave wave = params.first_wave;
    const int column_tile = static_cast<int>(smm_cluster_index() * wave.row_tiles_reciprocal >> 16);
    const int row_tile = static_cast<int>(smm_cluster_index()) - column_tile * wave.row_tiles;
    const int rank = static_cast<int>(smm_cluster_rank());
    const int column = column_tile * wave.cluster_columns + rank * wave.rank_columns;
#pragma unroll 1
    for (int step = row_tile; step < wave.steps; step += wave.row_tiles) {
        const int k = rank * wave.rank_k + step * kTileK;
        if (kLoop == SMM_LOOP_16BIT && wave.b_n_major) {
#pragma unroll
            for (int box = 0; box < kTileN / 64; box++) {
                smm_tma_prefetch_3d(&params.b, column + box * 64, k, 0);
            }
        } else {
            smm_tma_prefetch_3d(&params.b, k * (kBBits / 8), column, 0);
        }
    }
#pragma unroll 1
    for (int step = column_tile; !kCastsA && step < wave.steps; step += wave.column_tiles) {
        const int k = rank * wave.rank_k + step * kTileK;
        smm_tma_prefetch_3d(&params.a[wave.a_map], k * kABytesPerK, row_tile * kTileM, 0);
    }
}

/// Fetches a block's first steps into L2 while the preceding kernel ends, which keeps memory busy between the two. This
/// is safe even if that kernel is still writing them: its writes pass through L2, and nothing is read from there yet.
/// It stops when the loads begin, which would queue behind it. One thread calls it.
static __device__ __forceinline__ void smm_prefetch_early(const smm_hopper_params &params, const Work &work) {
    constexpr uint32_t kTurns = 8;  // The tiles of a row all want the same A, so they take turns.
    const int steps = min(params.early_steps, work.steps);
#pragma unroll 1
    for (int step = params.first_wave.steps; step < steps && atomicOr(&smm_shared().loading, 0) == 0; step++) {
        const int k = work.k + step * kTileK;
        const auto prefetch_b = [&](int, int x, int y, int z) { smm_tma_prefetch_3d(&params.b, x, y, z); };
        if (kLoop == SMM_LOOP_16BIT && params.b_n_major) {
            smm_for_b_boxes<kNMajorB>(params, work, k, prefetch_b);
        } else if (params.b_reorder_shift != 0) {
            smm_for_b_boxes<kReorderedB>(params, work, k,
                                         [&](int, int x, int y, int z) { smm_tma_prefetch_5d(&params.b, x, y, z); });
        } else {
            smm_for_b_boxes<kPlainB>(params, work, k, prefetch_b);
        }
        if (params.schedule.column_tiles < kTurns || (work.column / kTileN + step) % kTurns == 0) {
            ABox(params, work).prefetch(k);
        }
    }
}

/// Hands out stages in turn. Where they vary in size, it counts the bytes that it has gone round by: a stage is free to
/// use once all that started a whole round before its end have been released.
class StageSpace {
  public:
    StageRing next;

    /// Waits until the next stage is free, and returns its address.
    __device__ __forceinline__ uint32_t take(uint32_t bytes) {
        const uint32_t first = smm_shared_address(smm_shared().stages);
        if constexpr (!kStagesVary) {
            next.wait_empty();
            return first + next.slot * bytes;
        }
        constexpr uint32_t kRound = sizeof Shared::stages;
        const uint32_t start = smm_next_stage_start(end_, bytes);
        round_start_ += start == end_ ? 0 : kRound;
        end_ = start + bytes;
#pragma unroll 1
        for (; in_use_ == kStages ||
               (in_use_ > 0 && round_start_ + end_ - smm_shared().stage_starts[oldest_.slot] > kRound);
             in_use_--, oldest_.advance()) {
            smm_mbarrier_wait(oldest_.empty(), oldest_.lap);
        }
        smm_shared().stage_starts[next.slot] = round_start_ + start;
        in_use_++;
        return first + start;
    }

  private:
    StageRing oldest_;
    uint32_t in_use_ = 0;
    uint32_t round_start_ = 0;
    uint32_t end_ = 0;
};

/// One thread calls it.
template <int kPath, bool kMulticast>
static __device__ __forceinline__ void smm_load_tile(const smm_hopper_params &params, const Work &work,
                                                     StageSpace &stages) {
    ABox a(params, work);
    const uint32_t rank = smm_cluster_rank();  // Two blocks that share A take turns to load it.
    const uint32_t stage_bytes = smm_stage_bytes(smm_parts_of(work.rows));
    const uint64_t b_policy = params.b_is_read_once ? kEvictFirst : kEvictNormal;
    const smm_tensor_map *b = &params.b;
    int first_k = work.k;
    if (!smm_hopper_converts_b(kLoop) && params.group_maps != nullptr) {
        a.map = params.group_maps + 2 * static_cast<size_t>(work.group);
        b = a.map + 1;
        first_k = 0;
        smm_tensormap_acquire(a.map);
        smm_tensormap_acquire(b);
    }
#pragma unroll 1
    for (int k = first_k; k != first_k + work.steps * kTileK; k += kTileK, stages.next.advance()) {
        const uint32_t full = stages.next.full();
        const uint32_t stage = stages.take(stage_bytes);
        smm_for_b_boxes<kPath>(params, work, k, [&](int offset, int x, int y, int z) {
            if constexpr (kPath == kReorderedB) {
                smm_tma_load_5d(stage + offset, b, full, x, y, z);
            } else {
                smm_tma_load_3d(stage + offset, b, full, x, y, z, b_policy);
            }
        });
        if (!kCastsA && (!kMulticast || static_cast<uint32_t>(k) / kTileK % 2 == rank)) {
            a.load<kMulticast>(stage + kBStageBytes, full, k);
        }
        smm_mbarrier_arrive_expect_tx(full, (kCastsA ? 0 : a.bytes) + kBStageBytes);
    }
}

/// One thread calls it.
template <int kPath, bool kMulticast>
static __device__ __forceinline__ void smm_load_tiles(const smm_hopper_params &params) {
    StageSpace stages;
    for (WorkRing works;;) {
        const Work work = smm_take_work(works);
        smm_grid_dependency_wait();  // As late as can be, so that all before it overlaps the preceding kernel.
        if (work.rows == 0) {
            break;
        }
        atomicOr(&smm_shared().loading, 1);
        smm_load_tile<kPath, kMulticast>(params, work, stages);
    }
    // The other block signals this one's barriers, so this one must outlive its last signals.
#pragma unroll 1
    for (int i = 0; kMulticast && i < kStages; i++, stages.next.advance()) {
        stages.next.wait_empty();
    }
}

static __device__ __forceinline__ void smm_load_operands(const smm_hopper_params &params) {
    if (smm_elect_one()) {
        smm_with_b_path(params, [&](auto path) {
            smm_with_constant<0, (kTileM >= 64)>(params.multicast > 1, [&](auto multicast) {
                smm_load_tiles<decltype(path)::value, decltype(multicast)::value>(params);
            });
        });
    }
}

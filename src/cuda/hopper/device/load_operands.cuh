// The warp that has TMA copy A and B into the stages.
#pragma once

#include "cuda/device/ptx/grid.cuh"
#include "cuda/device/ptx/tma.cuh"
#include "cuda/hopper/device/work_of_tile.cuh"

/// How B is read. It is settled outside the loop, since a lone warp spends tens of clocks on each branch.
enum BPath { kPlainB, kReorderedB, kNMajorB, kPackedB };

template <typename Function>
static __device__ __forceinline__ void smm_with_b_path(const smm_hopper_params &params, Function function) {
    const int path = params.b_n_major ? kNMajorB : params.b_reorder_shift != 0 ? kReorderedB : kPlainB;
    constexpr int kLast = kIsPacked ? kPackedB : kBBits == 16 ? kNMajorB : kReorderedB;
    smm_with_constant<kIsPacked ? kPackedB : kPlainB, kLast>(path, function);
}

/// Calls `visit(offset in the stage, x, y, z)` for the boxes of B at `k`. An N-major one has boxes of 64 columns.
template <int kPath, typename Visit>
static __device__ __forceinline__ void smm_for_b_boxes(const smm_hopper_params &params, const Work &work, int k,
                                                       Visit visit) {
    const int z = work.group * params.b_group_step;
    if constexpr (kPath == kPackedB) {
        const uint32_t slab = static_cast<uint32_t>(k) / smm_slab_k(kPacking);
        visit(0, slab * (smm_slab_bytes_of(params) / kBoxBytes), static_cast<uint32_t>(work.column) / SMM_BAND_ROWS, z);
    } else if constexpr (kPath == kNMajorB) {
#pragma unroll
        for (int box = 0; box < kTileN / 64; box++) {
            visit(box * kTileK * kBoxBytes, work.column + box * 64, k, z);
        }
    } else {
        visit(0, kBBits == 4 ? k >> 1 : k * (kBBits / 8),
              kPath == kPlainB ? work.column : work.column >> params.b_reorder_shift, z);
    }
}

constexpr bool kReadsGivenA = smm_hopper_reads_given_a(kLoop) && !kGathers;

/// The box that holds a step of a tile's rows of A.
class ABox {
  public:
    const smm_tensor_map *map;
    uint32_t bytes;

    __device__ __forceinline__ ABox(const smm_hopper_params &params, const Work &work)
        : row_(smm_first_row_of_a(params, work)), group_(work.group * params.a_group_step) {
        const int parts = params.group_maps != nullptr ? kParts : smm_parts_of(work.rows);
        map = &params.a[parts - 1];
        bytes = (kCastsA ? kWideRowBytes : kABoxes * kBoxBytes) *
                (kABoxes > 1 ? parts * kPartRows : min(parts * kPartRows, params.schedule.m));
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
        if constexpr (kReadsGivenA && kABoxes > 1) {
            smm_tma_prefetch_4d(map, row_, k * kABytesPerK / kBoxBytes, group_);
        } else if constexpr (kReadsGivenA) {
            smm_tma_prefetch_3d(map, k * kABytesPerK, row_, group_);
        }
    }

  private:
    const int row_;
    const int group_;
};

static __device__ __forceinline__ void smm_prefetch_b(const smm_hopper_params &params, const Work &work, int k) {
    const auto prefetch_b = [&](int, int x, int y, int z) { smm_tma_prefetch_3d(&params.b, x, y, z); };
    if constexpr (kIsPacked) {
        smm_for_b_boxes<kPackedB>(params, work, k,
                                  [&](int, int x, int y, int z) { smm_tma_prefetch_4d(&params.b, x, y, z); });
    } else if (kBBits == 16 && params.b_n_major) {
        smm_for_b_boxes<kNMajorB>(params, work, k, prefetch_b);
    } else if (params.b_reorder_shift != 0) {
        smm_for_b_boxes<kReorderedB>(params, work, k,
                                     [&](int, int x, int y, int z) { smm_tma_prefetch_5d(&params.b, x, y, z); });
    } else {
        smm_for_b_boxes<kPlainB>(params, work, k, prefetch_b);
    }
}

/// Fetches this block's share of what all blocks will load first, without waiting for the set-up. One thread calls it.
static __device__ __forceinline__ void smm_prefetch_first_wave(const smm_hopper_params &params) {
    const OnlyPlace place = smm_place_of_only_tile(params);
    const Work work = smm_only_work(params);
    const uint32_t steps = params.only_tiles.prefetched_steps;
#pragma unroll 1
    for (uint32_t step = place.row_tile; step < steps; step += params.only_tiles.row_tiles) {
        smm_prefetch_b(params, work, work.k + step * kTileK);
    }
#pragma unroll 1
    for (uint32_t step = place.column_tile; step < steps; step += params.schedule.column_tiles) {
        ABox(params, work).prefetch(work.k + step * kTileK);
    }
}

/// Fetches a block's first steps into L2 while the preceding kernel ends, which keeps memory busy between the two. This
/// is safe even if that kernel is still writing them: its writes pass through L2, and nothing is read from there yet.
/// It stops when the loads begin, which would queue behind it. One thread calls it.
static __device__ __forceinline__ void smm_prefetch_early(const smm_hopper_params &params, const Work &work) {
    constexpr uint32_t kTurns = 8;  // The tiles of a row all want the same A, so they take turns.
    const int steps = min(params.early_steps, work.steps);
#pragma unroll 1
    for (int step = max(kIsPacked ? params.packed.early_loads : 0, params.only_tiles.prefetched_steps);
         step < steps && atomicOr(&smm_shared().loading, 0) == 0; step++) {
        const int k = work.k + step * kTileK;
        smm_prefetch_b(params, work, k);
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

/// Starts to fill the first stages with a constant B, before the preceding kernel has ended. Returns how many.
static __device__ __forceinline__ int smm_load_early(const smm_hopper_params &params, const Work &work) {
    const uint32_t stage_bytes = smm_stage_bytes(smm_parts_of(work.rows));
    const uint64_t policy = params.b_is_read_once ? kEvictFirst : kEvictNormal;
    constexpr int kRoom = smm_least(kStages, sizeof Shared::stages / smm_stage_bytes(kParts));
    const int steps = min(min(params.packed.early_loads, work.steps), kRoom);
#pragma unroll 1
    for (uint32_t step = 0; step < steps; step++) {
        smm_for_b_boxes<kPackedB>(params, work, work.k + step * kTileK, [&](int, int x, int y, int z) {
            smm_tma_load_4d(smm_shared_address(smm_shared().stages) + step * stage_bytes, &params.b,
                            StageRing{step}.full(), x, y, z, policy);
        });
    }
    return steps;
}

/// One thread calls it. The first `early_steps` have their B already.
template <int kPath, bool kMulticast>
static __device__ __forceinline__ void smm_load_tile(const smm_hopper_params &params, const Work &work, int early_steps,
                                                     StageSpace &stages) {
    ABox a(params, work);
    const uint32_t rank = smm_cluster_rank();  // Two blocks that share A take turns to load it.
    const uint32_t stage_bytes = smm_stage_bytes(smm_parts_of(work.rows));
    const uint64_t b_policy = params.b_is_read_once ? kEvictFirst : kEvictNormal;
    const uint32_t b_bytes = kIsPacked ? kTileN / SMM_BAND_ROWS * kStepSlabs * smm_slab_bytes_of(params) : kBStageBytes;
    const smm_tensor_map *b = &params.b;
    int first_k = work.k;
    if (!smm_hopper_converts_b(kLoop) && params.group_maps != nullptr) {
        a.map = params.group_maps + 2 * static_cast<size_t>(work.group);
        b = a.map + 1;
        first_k = 0;
        smm_grid_dependency_wait();
        smm_tensormap_acquire(a.map);
        smm_tensormap_acquire(b);
    }
    const auto load_step = [&](int k, bool is_first) __attribute__((always_inline)) {
        const uint32_t full = stages.next.full();
        const uint32_t stage = stages.take(stage_bytes);
        if (is_first) {  // As late as can be, so that all before it overlaps the preceding kernel.
            smm_grid_dependency_wait();
            atomicOr(&smm_shared().loading, 1);
        }
        if constexpr (kGathers && kStagesVary) {
            smm_mbarrier_arrive(smm_shared_address(&smm_shared().stage_free[stages.next.slot]));
        }
        if constexpr (kCastsA) {
            const uint32_t wide_full = smm_shared_address(&smm_shared().wide_full[stages.next.slot]);
            a.load<false>(stage + kWideAOffset, wide_full, k);
            smm_mbarrier_arrive_expect_tx(wide_full, a.bytes);
        }
        smm_for_b_boxes<kPath>(params, work, k, [&](int offset, int x, int y, int z) {
            if constexpr (kPath == kPackedB) {
                if (k >= first_k + early_steps * kTileK) {
                    smm_tma_load_4d(stage, b, full, x, y, z, b_policy);
                }
            } else if constexpr (kPath == kReorderedB) {
                smm_tma_load_5d(stage + offset, b, full, x, y, z, b_policy);
            } else {
                smm_tma_load_3d(stage + offset, b, full, x, y, z, b_policy);
            }
        });
        if (kFeeders == 0 && (!kMulticast || static_cast<uint32_t>(k) / kTileK % 2 == rank)) {
            a.load<kMulticast>(stage + kBStageBytes, full, k);
        }
        smm_mbarrier_arrive_expect_tx(full, (kFeeders > 0 ? 0 : a.bytes) + b_bytes);
        stages.next.advance();
    };
    if (work.steps > 0) {
        load_step(first_k, true);
#pragma unroll 1
        for (int k = first_k + kTileK; k != first_k + work.steps * kTileK; k += kTileK) {
            load_step(k, false);
        }
    }
}

/// One thread calls it.
template <int kPath, bool kMulticast>
static __device__ __forceinline__ void smm_load_tiles(const smm_hopper_params &params, WorkRing works, Work work) {
    StageSpace stages;
    int early_steps = kIsPacked && work.rows != 0 ? smm_load_early(params, work) : 0;
    for (; work.rows != 0; early_steps = 0) {
        smm_load_tile<kPath, kMulticast>(params, work, early_steps, stages);
        work = smm_has_only_tile(params) ? Work{} : smm_take_work(works);
    }
    // The other block signals this one's barriers, so this one must outlive its last signals.
#pragma unroll 1
    for (int i = 0; kMulticast && i < kStages; i++, stages.next.advance()) {
        stages.next.wait_empty();
    }
}

static __device__ __forceinline__ void smm_load_operands(const smm_hopper_params &params) {
    Work first = smm_only_work(params);
    smm_wait_for_set_up<kLoadersBarrier>(params);
    if (smm_elect_one()) {
        WorkRing works;
        if (!smm_has_only_tile(params)) {
            first = smm_take_work(works);
        }
        smm_with_b_path(params, [&](auto path) {
            smm_with_constant<0, (kTileM >= 64 && !kGathers)>(params.multicast > 1, [&](auto multicast) {
                smm_load_tiles<decltype(path)::value, decltype(multicast)::value>(params, works, first);
            });
        });
    }
}

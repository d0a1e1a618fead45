// The warp that finds this block's tiles and posts them to the others, so that they know nothing of grouping.
#pragma once

#include "cuda/device/epilogue.cuh"
#include "cuda/device/ptx/grid.cuh"
#include "cuda/device/scheduler.cuh"
#include "cuda/hopper/device/load_operands.cuh"

static __device__ __forceinline__ void smm_post_work(WorkRing &ring, const Work &work) {
    ring.wait_empty();
    __syncwarp();  // A lane that was still waiting could miss the phase, once the slot has been filled and freed.
    if (smm_lane() == 0) {
        smm_shared().work[ring.slot] = work;
        smm_mbarrier_arrive(ring.full());
    }
    __syncwarp();
    ring.advance();
}

static __device__ __forceinline__ Work smm_share_of_tile(const smm_hopper_params &params, const smm_tile &tile) {
    uint32_t begin = 0;
    uint32_t end = tile.k_size;
    int column_tile = tile.column_tile;
    if (params.split > 1) {
        const uint32_t units = (end + kSplitUnit - 1) / kSplitUnit;
        begin = smm_share_start(units, params.split, smm_cluster_rank()) * kSplitUnit;
        end = max(begin, min(end, smm_share_start(units, params.split, smm_cluster_rank() + 1) * kSplitUnit));
    } else {
        column_tile = column_tile * params.multicast + static_cast<int>(smm_cluster_rank());
    }
    const bool ends_d = tile.row + tile.rows == params.schedule.m;
    // TMA is slow to fill rows that do not exist.
    const int overlap = params.overlaps_last_tile && tile.row > 0 ? smm_parts_of(tile.rows) * kPartRows - tile.rows : 0;
    const int row = tile.row - overlap;
    const int rows = tile.rows + overlap;
    const uint32_t k = tile.k_begin + begin;
    const smm_scale_words &scales = params.a_scales;
    const uint32_t scale_bytes = tile.group * static_cast<uint32_t>(scales.group_stride) + row * scales.row_stride +
                                 k / SMM_HOPPER_SCALE_K * scales.word_stride;
    return {.rows = rows,
            .steps = static_cast<int32_t>((end - begin + kTileK - 1) / kTileK),
            .group = tile.group,
            .column = column_tile * kTileN,
            .row = row,
            .k = static_cast<int32_t>(k),
            .first_scale = params.a_scale_route == SMM_SCALES_BY_WORDS ? 0 : static_cast<int32_t>(scale_bytes / 4 % 4),
            .first_own_row = !params.tma_store ? overlap
                             : ends_d          ? rows
                                               : rows / kPartRows * kPartRows};
}

using Scheduler = TileScheduler<kTileM, kPartRows>;

/// Calls `use` with a function from a round to this block's work in it.
template <typename Use>
static __device__ __forceinline__ void smm_with_works(const smm_hopper_params &params, Scheduler &scheduler, Use use) {
    constexpr bool kHasTallTiles = kParts > 2 && kTileM >= 128;
    const auto index_in = [](uint32_t round) {
        return smm_tile_of_round(smm_cluster_index(), smm_cluster_count(), round);
    };
    smm_tile tile;
    if (kHasTallTiles && params.may_deal_parts &&
        scheduler.take_equal_share(smm_cluster_index(), smm_cluster_count())) {
        use([&](uint32_t) { return scheduler.find_in_share(tile) ? smm_share_of_tile(params, tile) : Work{}; });
    } else if (kHasTallTiles && params.may_sort_tiles && scheduler.sort_by_height(smm_cluster_count())) {
        use([&](uint32_t round) {
            return scheduler.find_sorted(index_in(round), tile) ? smm_share_of_tile(params, tile) : Work{};
        });
    } else {
        use([&](uint32_t round) {
            return scheduler.find(index_in(round), tile) ? smm_share_of_tile(params, tile) : Work{};
        });
    }
}

static __device__ __forceinline__ void smm_deal_tiles(const smm_hopper_params &params) {
    const bool is_static = smm_grouping_is_static(params.schedule.grouping);
    if (!is_static) {
        smm_wait_for_set_up<kLoadersBarrier>(params);
        // The fold pre-pass has waited for the counts before it lets this kernel start. Runs of rows come after it.
        if (kLoop != SMM_LOOP_FOLD || params.schedule.grouping == SMM_GROUPING_ROW_INDEX) {
            smm_grid_dependency_wait();
        }
    }
    Scheduler scheduler(params.schedule);
    smm_with_works(params, scheduler, [&](auto work_of) {
        WorkRing ring;
        for (uint32_t round = 0;; round++) {
            const Work work = work_of(round);
            if (round == 0 && is_static) {
                // Finding a tile takes longer than the set-up, so they run side by side.
                smm_wait_for_set_up<kLoadersBarrier>(params);
            }
            smm_post_work(ring, work);
            if (work.rows == 0) {
                break;
            }
            if (round == 0 && is_static && smm_elect_one()) {
                smm_prefetch_early(params, work);
            }
            __syncwarp();
        }
    });
    if (params.epilogue.zero_unused_rows) {
        scheduler.for_each_unused_range(
            [&](uint32_t begin, uint32_t end) { smm_zero_rows(params.epilogue, begin, end, blockIdx.x, gridDim.x); });
    }
}

/// The block's first work, without waiting for the preceding kernel. That may still write the counts, though it seldom
/// does, so this is only good for prefetching. The scheduler makes any counts safe.
static __device__ __forceinline__ Work smm_guess_first_work(const smm_hopper_params &params) {
    if (smm_grouping_is_static(params.schedule.grouping)) {
        return smm_read_work(WorkRing{});
    }
    Work work;
    Scheduler scheduler(params.schedule);
    smm_with_works(params, scheduler, [&](auto work_of) { work = work_of(0); });
    return work;
}

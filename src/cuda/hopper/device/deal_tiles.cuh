// The warp that finds this block's tiles and posts them to the others, so that they know nothing of grouping.
#pragma once

#include "cuda/device/epilogue.cuh"
#include "cuda/device/ptx/grid.cuh"
#include "cuda/device/routed_scheduler.cuh"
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

/// The first product of a layer lets the second start only once the ids are final, so that one need not wait for them.
static __device__ __forceinline__ void smm_deal_routed_tiles(const smm_hopper_params &params) {
    constexpr uint32_t kFirstPart = (1U << smm_least(kPartRows, SMM_MOST_ROUTED_TOKENS)) - 1;
    const bool is_first = params.routing == SMM_ROUTING_FROM_TOKENS;
    RoutedScheduler<SMM_MOST_ROUTED_TOKENS> scheduler(params.routed, params.schedule, smm_shared().token_masks);
    WorkRing ring;
    // The first passes through the code once beforehand, which brings that and any ids into the caches.
#pragma unroll 1
    for (int round = is_first ? -1 : 0;; round++) {
        if (round <= 0) {
            scheduler.clear();
            if (is_first && round == 0) {
                smm_grid_dependency_wait();
                smm_grid_launch_dependents();
            }
            scheduler.read_choices();
        }
        smm_tile tile = {.k_size = params.schedule.k};
        const uint32_t tokens =
            scheduler.find(smm_tile_of_round(smm_cluster_index(), smm_cluster_count(), max(round, 0)), tile);
        // Parts that hold none of the expert's tokens are left out.
        const int first_token = kParts > 1 && (tokens & kFirstPart) == 0 ? kPartRows : 0;
        const int end = kParts > 1 && tokens <= kFirstPart ? min(params.schedule.m, kPartRows) : params.schedule.m;
        tile.rows = tokens == 0 ? 0 : is_first ? end - first_token : __popc(tokens);
        Work work = smm_share_of_tile(params, tile);
        if (is_first) {
            work.kept_rows = tokens >> first_token;
            work.first_own_row = -first_token;
        }
        if (round == (is_first ? -1 : 0)) {
            smm_wait_for_set_up<kLoadersBarrier>(params);
        }
        if (round < 0) {
            continue;
        }
        smm_post_work(ring, work);
        if (work.rows == 0) {
            break;
        }
        if (round == 0 && smm_elect_one()) {
            smm_prefetch_early(params, work);
        }
        __syncwarp();
    }
    if (is_first && blockIdx.x == gridDim.x - 1) {
        scheduler.write_routes();
    }
}

/// The operand warp finds this tile itself, and so frees no slot of the ring. Two posts need none.
static __device__ __forceinline__ void smm_deal_only_tile(const smm_hopper_params &params) {
    const Work work = smm_only_work(params);
    WorkRing ring;
    smm_wait_for_set_up<kLoadersBarrier>(params);
    smm_post_work(ring, work);
    if (smm_elect_one()) {
        smm_prefetch_early(params, work);
    }
    __syncwarp();
    smm_post_work(ring, Work{});
}

static __device__ __forceinline__ void smm_deal_tiles(const smm_hopper_params &params) {
    if (smm_has_only_tile(params)) {
        smm_deal_only_tile(params);
        return;
    }
    if (smm_routing_of(params) != SMM_ROUTING_NONE) {
        smm_deal_routed_tiles(params);
        return;
    }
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
    if (smm_grouping_is_static(params.schedule.grouping) || smm_routing_of(params) != SMM_ROUTING_NONE) {
        return smm_read_work(WorkRing{});
    }
    Work work;
    Scheduler scheduler(params.schedule);
    smm_with_works(params, scheduler, [&](auto work_of) { work = work_of(0); });
    return work;
}

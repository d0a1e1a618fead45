// The warp that finds this block's tiles and posts them to the others, so that they know nothing of grouping.
#pragma once

#include "cuda/device/epilogue.cuh"
#include "cuda/device/ptx/grid.cuh"
#include "cuda/device/routed_scheduler.cuh"
#include "cuda/device/scheduler.cuh"
#include "cuda/hopper/device/load_inputs.cuh"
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

/// Comes before the first round, and says how the scheduler has chosen to deal.
static __device__ __forceinline__ smm_dealing smm_start_dealing(const smm_hopper_params &params, Scheduler &scheduler) {
    constexpr bool kHasTallTiles = kParts > 2 && kTileM >= 128;
    scheduler.restart();
    if (kHasTallTiles && params.may_deal_parts &&
        scheduler.take_equal_share(smm_cluster_index(), smm_cluster_count())) {
        return SMM_DEAL_EQUAL_SHARES;
    }
    const bool sorts = kHasTallTiles && params.may_sort_tiles && scheduler.sort_by_height(smm_cluster_count());
    return sorts ? SMM_DEAL_TALLEST_FIRST : SMM_DEAL_WHOLE_TILES;
}

static __device__ __forceinline__ Work smm_work_of_round(const smm_hopper_params &params, Scheduler &scheduler,
                                                         smm_dealing dealing, uint32_t round) {
    const uint32_t index = smm_tile_of_round(smm_cluster_index(), smm_cluster_count(), round);
    smm_tile tile;
    const bool exists = dealing == SMM_DEAL_EQUAL_SHARES    ? scheduler.find_in_share(tile)
                        : dealing == SMM_DEAL_TALLEST_FIRST ? scheduler.find_sorted(index, tile)
                                                            : scheduler.find(index, tile);
    return exists ? smm_share_of_tile(params, tile) : Work{};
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
    if (smm_hands_over_factor(params)) {
        smm_hand_over_factor(params, work);
    }
}

/// Whether the dealer finds its first tile from counts that the preceding kernel may still write, though it seldom
/// does. The scheduler makes any counts safe. The tile is prefetched meanwhile, and is dealt once its counts prove
/// final.
static __device__ __forceinline__ bool smm_guesses_first_work(const smm_hopper_params &params) {
    return params.early_steps > 0 && !smm_grouping_is_static(params.schedule.grouping) &&
           smm_routing_of(params) == SMM_ROUTING_NONE;
}

/// Hands the guess to the store warp, and waits for the preceding kernel. Returns whether it then posted it as work.
static __device__ __forceinline__ bool smm_post_guess(const smm_hopper_params &params, const Scheduler &scheduler,
                                                      const Work &work) {
    if (smm_lane() == 0) {
        smm_shared().guess = smm_shared().work[0] = work;
    }
    __syncwarp();
    smm_barrier_arrive(kGuessBarrier, 64);
    // The fold pre-pass has waited for the counts before it lets this kernel start.
    if constexpr (kLoop != SMM_LOOP_FOLD) {
        smm_grid_dependency_wait();
        if (!scheduler.has_final_counts()) {
            return false;
        }
    }
    if (smm_lane() == 0) {
        smm_mbarrier_arrive(WorkRing{}.full());
    }
    return true;
}

/// The store warp calls it, once.
static __device__ __forceinline__ Work smm_take_guess() {
    smm_barrier_sync(kGuessBarrier, 64);
    return smm_shared().guess;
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
    const int first_round = smm_guesses_first_work(params) ? -1 : 0;
    if (!is_static) {
        smm_wait_for_set_up<kLoadersBarrier>(params);
        if (first_round == 0) {
            smm_grid_dependency_wait();
        }
    }
    Scheduler scheduler(params.schedule);
    smm_dealing dealing = SMM_DEAL_WHOLE_TILES;
    // A guess takes the same code as the rounds, and so brings it into the instruction cache.
#pragma unroll 1
    for (int round = first_round;; round++) {
        if (round <= 0) {
            dealing = smm_start_dealing(params, scheduler);
        }
        const Work work = smm_work_of_round(params, scheduler, dealing, max(round, 0));
        if (round == 0 && is_static) {  // Finding a tile takes longer than the set-up, so they run side by side.
            smm_wait_for_set_up<kLoadersBarrier>(params);
        }
        if (round >= 0) {
            WorkRing ring = WorkRing::after(round);
            smm_post_work(ring, work);
            if (round == 0 && is_static && work.rows != 0 && smm_elect_one()) {
                smm_prefetch_early(params, work);
            }
            __syncwarp();
        } else if (smm_post_guess(params, scheduler, work)) {
            round = 0;
        } else {
            continue;
        }
        if (work.rows == 0) {
            break;
        }
    }
    if (params.epilogue.zero_unused_rows) {
        scheduler.for_each_unused_range(
            [&](uint32_t begin, uint32_t end) { smm_zero_rows(params.epilogue, begin, end, blockIdx.x, gridDim.x); });
    }
}

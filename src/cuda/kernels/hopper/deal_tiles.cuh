// The warp that finds this block's tiles and posts them to the others, so that they know nothing of grouping.
#pragma once

#include "cuda/kernels/epilogue.cuh"
#include "cuda/kernels/hopper/load_operands.cuh"
#include "cuda/kernels/ptx/grid.cuh"
#include "cuda/kernels/scheduler.cuh"

static __device__ __forceinline__ void smm_post_work(WorkRing &ring, const Work &work) {
    ring.wait_empty();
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
    return {tile.group,
            tile.row,
            tile.rows,
            column_tile * kTileN,
            tile.k_begin + static_cast<int32_t>(begin),
            static_cast<int32_t>((end - begin + kTileK - 1) / kTileK)};
}

static __device__ __forceinline__ void smm_deal_tiles(const smm_hopper_params &params) {
    if (!smm_grouping_is_static(params.schedule.grouping)) {
        smm_grid_dependency_wait();
    }
    TileScheduler<kTileM, kPartRows> scheduler(params.schedule);
    WorkRing ring;
    smm_tile tile;
    for (uint32_t round = 0;; round++) {
        const bool found = scheduler.find(smm_tile_of_round(smm_cluster_index(), smm_cluster_count(), round), tile);
        const Work work = found ? smm_share_of_tile(params, tile) : Work{};
        if (round == 0) {  // Finding a tile takes longer than the set-up, so the two run side by side.
            smm_wait_for_set_up(params);
        }
        smm_post_work(ring, work);
        if (!found) {
            break;
        }
        if (round == 0 && smm_elect_one()) {
            smm_prefetch_early(params, work);
        }
        __syncwarp();
    }
    if (params.epilogue.zero_unused_rows) {
        scheduler.for_each_unused_range(
            [&](uint32_t begin, uint32_t end) { smm_zero_rows(params.epilogue, begin, end, blockIdx.x, gridDim.x); });
    }
}

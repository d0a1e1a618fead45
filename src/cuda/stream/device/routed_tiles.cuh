// How a routed kernel finds its tiles. The block's warps share the masks of tokens, which lie after their rings.
#pragma once

#include "cuda/device/ptx/grid.cuh"
#include "cuda/device/routed_scheduler.cuh"
#include "cuda/stream/device/loader.cuh"

class RoutedTiles {
  public:
    /// All the block's threads call it.
    __device__ __forceinline__ explicit RoutedTiles(const smm_stream_params &params)
        : params_(params),
          scheduler_(params.routed, params.schedule,
                     reinterpret_cast<uint32_t *>(smm_shared + blockDim.x / 32 * kStages * params.stage_bytes)) {
        if (!smm_reads_choices(params_.routing)) {
            return;
        }
        if (threadIdx.x < 32) {
            scheduler_.clear();
        }
        __syncthreads();
        // The first product of a layer lets the second start only once the ids are final, so that one need not wait.
        if (params_.routing == SMM_ROUTING_FROM_TOKENS) {
            smm_grid_dependency_wait();
            smm_grid_launch_dependents();
        }
        scheduler_.mark_choices(smm_uniform(threadIdx.x / 32), blockDim.x / 32);
        __syncthreads();
        scheduler_.count_rows();
    }

    /// Returns false if `index` is past the last tile.
    __device__ __forceinline__ bool find(uint32_t index, RoutedTile &tile) const {
        tile = {};
        if (smm_reads_choices(params_.routing)) {
            tile.tokens = scheduler_.find(index, tile);
            tile.rows = __popc(tile.tokens);
        } else {
            const uint32_t row_tile = index / params_.schedule.column_tiles;
            tile.column_tile = static_cast<int32_t>(index - row_tile * params_.schedule.column_tiles);
            tile.row = static_cast<int32_t>(min(row_tile * kTileM, static_cast<uint32_t>(params_.schedule.m)));
            tile.rows = min(params_.schedule.m - tile.row, kTileM);
        }
        return tile.rows > 0;
    }

    /// The last blocks write the routes, since they have the fewest tiles.
    __device__ __forceinline__ void write_routes(uint32_t warp, uint32_t warps) const {
        if (params_.routing == SMM_ROUTING_FROM_TOKENS) {
            scheduler_.write_routes((gridDim.x - 1 - blockIdx.x) * warps + warp, gridDim.x * warps);
        }
    }

  private:
    const smm_stream_params &params_;
    RoutedScheduler<kTileM> scheduler_;
};

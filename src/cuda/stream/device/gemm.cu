// The GEMM for few rows of A, whose time is that of reading B. It is one launch, with no pre-pass and no workspace.
//
// The warps of a block share a tile and take turns along its K. Each has its own ring of stages, which it fills with
// cp.async and decodes itself, so warps meet only to add up a finished tile. Copies run on into the block's next tiles.
//
//   each turn:  refill the stage just read -> wait for the oldest stage -> multiply it -> finish the tile if it is done
//
// Numerics: the warps' sums are added in a fixed order, which depends on how many warps the block has.
// Assumes (checked by the plan): A and B are K-major in whole, aligned chunks of 16 bytes; scales lie in aligned words.

#include "cuda/device/ptx/grid.cuh"
#include "cuda/device/scheduler.cuh"
#include "cuda/stream/device/finish.cuh"
#include "cuda/stream/device/loader.cuh"
#include "cuda/stream/device/multiply.cuh"
#include "cuda/stream/device/routed_tiles.cuh"

/// The tiles whose copies have begun but whose sums are not yet stored. Four lanes keep each, a field to a lane.
class TileQueue {
    static_assert(kStages <= 8);

  public:
    __device__ __forceinline__ void push(const smm_tile &tile) {
        const int field = smm_lane() % 4;
        const int value = field < 2 ? (field == 0 ? tile.group : tile.row) : field == 2 ? tile.rows : tile.column_tile;
        kept_ = smm_lane() / 4 == pushed_++ % 8 ? value : kept_;
    }

    __device__ __forceinline__ smm_tile oldest() const {
        const auto field = [this](int index) { return __shfl_sync(kAllLanes, kept_, 4 * popped_ + index); };
        return {.group = field(0), .row = field(1), .rows = field(2), .column_tile = field(3)};
    }

    /// Returns whether any tile is left.
    __device__ __forceinline__ bool pop() {
        return ++popped_ != pushed_;
    }

    __device__ __forceinline__ uint32_t pushed() const {
        return pushed_;
    }

  private:
    int kept_ = 0;
    uint32_t pushed_ = 0;
    uint32_t popped_ = 0;
};

#if SMM_ROUTED
static __device__ __forceinline__ bool find_tile(const smm_schedule &, const RoutedTiles &scheduler, uint32_t index,
                                                 Tile &tile) {
    return scheduler.find(index, tile);
}
#else
/// One tile's worth of rows, the usual case, needs none of the scheduler's arithmetic.
static __device__ __forceinline__ bool find_tile(const smm_schedule &schedule, TileScheduler<kTileM> &scheduler,
                                                 uint32_t index, smm_tile &tile) {
    if (__builtin_expect(schedule.grouping != SMM_GROUPING_DENSE || schedule.m > kTileM, false)) {
        return scheduler.find(index, tile);
    }
    tile = {.rows = schedule.m, .column_tile = static_cast<int32_t>(index)};
    return index < schedule.column_tiles;
}
#endif

extern "C" __global__ void __launch_bounds__(32 * kWarpsOnSm, 1)
    SMM_KERNEL_NAME(const __grid_constant__ smm_stream_params params) {
    constexpr uint32_t kNoStep = UINT32_MAX;
    if (!kIsRouted && !smm_grouping_is_static(params.schedule.grouping)) {
        smm_grid_dependency_wait();
    }
    const uint32_t warp = smm_uniform(threadIdx.x / 32);
    const uint32_t warps = blockDim.x / 32;
    const uint32_t ring = smm_kept(smm_shared_address(smm_shared) + warp * kStages * params.stage_bytes);
#if SMM_ROUTED
    const RoutedTiles scheduler(params);
#else
    TileScheduler<kTileM> scheduler(params.schedule);
#endif
    TileLoader loader(params);
    const LanePlaces places(params.stage_rows);
    Caster caster(params);
    TileQueue queue;
    GroupFactors factors;
    Sums sums = {};
    // Both count from the warp's first step, so every warp ends a tile at params.end_step.
    uint32_t copied_step = params.end_step;
    uint32_t step = 0;
    const uint32_t steps = params.steps - min(warp, params.steps);
#pragma unroll 1
    for (uint32_t turn = 0;; turn++) {
        if (__builtin_expect(copied_step == params.end_step, false)) {
            Tile tile;
            copied_step = kNoStep;
            if (find_tile(params.schedule, scheduler, queue.pushed() * gridDim.x + blockIdx.x, tile)) {
                loader.aim(tile, warp);
                queue.push(tile);
                copied_step = 0;
                if (turn == 0) {
                    smm_grid_dependency_wait();
                    smm_grid_launch_dependents();
                    factors.fetch(params.epilogue, tile.group);
                }
            } else if (turn == 0) {
                break;
            }
        }
        if (copied_step < steps) {
            loader.copy(ring + turn % kStages * params.stage_bytes);
            loader.advance(warps);
        }
        smm_cp_async_commit_group();
        if constexpr (kHasIntegers) {
            loader.load_units(ring + (turn + kStages - 1) % kStages * params.stage_bytes, copied_step < steps, warps);
        }
        copied_step += copied_step == kNoStep ? 0 : warps;
        if (turn < kStages - 1) {
            continue;
        }
        if (kFindsScales && turn == kStages - 1 && params.cast_scales == SMM_CAST_BY_ROWS) {
            caster.find_row_scales(ring, smm_shared_address(smm_shared));
        }
        const uint32_t stage = (turn + 1) % kStages * params.stage_bytes;
        smm_cp_async_wait_group<kStages - 1>();
        __syncwarp();
        if (step < steps) {
            smm_multiply_stage(ring + stage, places, caster, sums);
        }
        __syncwarp();
        step += warps;
        if (step == params.end_step) {
            smm_finish_tile(params, queue.oldest(), factors, ring + stage, smm_shared_address(smm_shared) + stage,
                            sums);
            if (!queue.pop()) {
                break;
            }
            // Other warps may still be reading this one's sums.
            __syncthreads();
            factors.fetch(params.epilogue, queue.oldest().group);
            step = 0;
        }
    }
    smm_grid_dependency_wait();
#if SMM_ROUTED
    scheduler.write_routes(warp, warps);
#else
    if (__builtin_expect(params.epilogue.zero_unused_rows, false)) {
        scheduler.for_each_unused_range([&](uint32_t begin, uint32_t end) {
            smm_zero_rows(params.epilogue, begin, end, blockIdx.x * warps + warp, gridDim.x * warps);
        });
    }
#endif
}

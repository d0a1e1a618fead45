// The Hopper GEMM: one body, compiled once for each row of cuda/hopper/kernels.def.
//
// A block stays resident and works through tiles. The four warps of its last warpgroup serve the others, so that those
// do next to nothing but multiply:
//
//   dealer warp:   asks the scheduler for tiles                         -> work ring  -> the other warps
//   operand warp:  wait empty -> TMA copies a step of A and B           -> stage ring -> consumers
//   scale warp:    wait empty -> copies that step's scales              -> stage ring -> consumers
//   consumers:     wait full  -> wgmma -> release; at the end, epilogue -> staging    -> store warp
//   store warp:    has TMA write the staged tile; fetches the epilogue's bias and scales, unless the scale warp is free
//
// Some kernels have more warpgroups, which cast A within the stages, or fetch its rows in place of TMA.
// A cluster either shares a tile's rows of A by multicast, or splits the K of its one tile.
// Assumes (checked by the plan): A is K-major, B is K-major or 16-bit, and the rows of both start on 16 bytes.
#include "cuda/hopper/device/cast_rows.cuh"
#include "cuda/hopper/device/consume_tiles.cuh"
#include "cuda/hopper/device/deal_tiles.cuh"
#include "cuda/hopper/device/gather_rows.cuh"
#include "cuda/hopper/device/load_operands.cuh"
#include "cuda/hopper/device/load_scales.cuh"

enum ProducerWarp { kOperandWarp, kDealerWarp, kScaleWarp, kStoreWarp, kFirstFeederWarp };

/// Touches the lines of the argument, half in each of two warps. Left to the code that needs them, their misses in the
/// constant cache would come one after another.
static __device__ __forceinline__ void smm_warm_params(const smm_hopper_params &params, int half) {
    constexpr int kLineWords = 16;
    constexpr bool kReadsAll = kCanRoute || kExtras != SMM_EXTRAS_NONE;
    constexpr size_t kEnd = kReadsAll ? sizeof params : offsetof(smm_hopper_params, cast);
    constexpr int kLines =
        (kEnd - offsetof(smm_hopper_params, schedule) + (kReadsAll ? 0 : 4 * kLineWords - 1)) / (4 * kLineWords);
    const uint32_t *words = reinterpret_cast<const uint32_t *>(&params.schedule);
    uint32_t all = 0;
#pragma unroll
    for (int line = 0; line < kLines; line += 2) {
        all |= words[(kLines - 1 - line - half + kLines) % kLines * kLineWords];
    }
    if (smm_elect_one()) {
        smm_shared().sinks[half] = all;
    }
    __syncwarp();
}

static __device__ __forceinline__ void smm_prefetch_maps(const smm_hopper_params &params) {
    if (kGathers || params.a_maps != 0) {
        smm_prefetch_tensormap(&params.b);
    }
#pragma unroll
    for (int i = 0; i < kParts; i++) {
        if ((params.a_maps >> i & 1) != 0) {
            smm_prefetch_tensormap(&params.a[i]);
        }
    }
    if (kHasScaleRoutes && params.a_scale_route == SMM_SCALES_BY_CHUNKS) {
        smm_prefetch_tensormap(&params.a_scale_map);
    }
    if (params.tma_store) {
        smm_prefetch_tensormap(&params.d);
    }
}

/// Fetches into L2 whatever of the first tile the dealer does not. The store warp calls it, having nothing else to do.
static __device__ __forceinline__ void smm_prefetch_first_tile(const smm_hopper_params &params) {
    const bool is_guess = smm_guesses_first_work(params);
    const Work work = is_guess ? smm_take_guess() : params.early_steps > 0 ? smm_read_work(WorkRing{}) : Work{};
    if (work.rows > 0 && work.steps > 0) {
        if constexpr (kHasScales) {
            TileScales(params, work).prefetch();
        }
        if (is_guess && smm_elect_one()) {
            smm_prefetch_early(params, work);
        }
    }
    __syncwarp();
}

static __device__ __forceinline__ void smm_produce(const smm_hopper_params &params, int warp) {
    if (kFeeders > 0 && warp >= kFirstFeederWarp) {
        smm_wait_for_set_up<kHelpersBarrier>(params);
        if constexpr (kGathers) {
            smm_gather_rows(params);
        } else {
            smm_cast_rows(params, warp - kFirstFeederWarp);
        }
    } else if (warp == kDealerWarp) {
        smm_deal_tiles(params);
    } else if (warp == kOperandWarp) {
        if (smm_elect_one()) {
            smm_prefetch_maps(params);
        }
        __syncwarp();
        smm_load_operands(params);
    } else {
        if (kReadsGivenA && warp == kScaleWarp && params.only_tiles.prefetched_steps > 0 && smm_elect_one()) {
            smm_prefetch_first_wave(params);
        }
        __syncwarp();
        smm_warm_params(params, warp - kScaleWarp);
        smm_wait_for_set_up<kHelpersBarrier>(params);
        if (warp == kStoreWarp) {
            smm_prefetch_first_tile(params);
            smm_serve_epilogues(params);
        } else if constexpr (kHasScales) {
            smm_load_scales(params);
        } else if (params.has_inputs) {
            smm_load_all_inputs(params);
        }
    }
}

/// Each consumer warp does its share.
static __device__ __forceinline__ void smm_set_up(const smm_hopper_params &params, int warp) {
    if (smm_elect_one()) {
        const int work_readers = kConsumerWarps + 2 + (kHasScales || params.has_inputs) + kFeederWarps;
        smm_shared().work_ring.init(warp, 1, work_readers * kArrivingLanes);
        smm_shared().stage_ring.init(warp,
                                     1 + (kHasScales + kCastsA) * kArrivingLanes + (kGathers ? kGatherThreads : 0),
                                     kTeamWarps * kArrivingLanes * params.multicast);
        for (int slot = warp; kCastsA && slot < kStages; slot += kConsumerWarps) {
            smm_mbarrier_init(smm_shared_address(&smm_shared().wide_full[slot]), 1);
        }
        for (int slot = warp; kGathers && kStagesVary && slot < kStages; slot += kConsumerWarps) {
            smm_mbarrier_init(smm_shared_address(&smm_shared().stage_free[slot]), 1);
        }
        if (params.has_inputs || smm_hands_over_factor(params)) {
            smm_shared().inputs.init(kConsumerWarps - 1 - warp, kArrivingLanes, kConsumerWarps * kArrivingLanes);
        }
        if (params.tma_store) {
            smm_shared().staged.init(kConsumerWarps - 1 - warp, 4, 1);
        } else if (warp < kTeamWarps) {
            smm_mbarrier_init(smm_shared_address(&smm_shared().inbox_full[warp]), 1 + (kTeams - 1) * kArrivingLanes);
        }
        smm_fence_mbarrier_init();
        if (warp == 0) {
            smm_shared().loading = 0;
        }
    }
    if constexpr (kHasScales && !kByteScales && !kInGroups) {
        smm_fill_unit_scales(params);
    }
    __syncwarp();
}

extern "C" __global__ void __launch_bounds__(kThreads, kResidents)
    SMM_KERNEL_NAME(const __grid_constant__ smm_hopper_params params) {
    if (smm_routing_of(params) != SMM_ROUTING_FROM_TOKENS) {
        smm_grid_launch_dependents();
    }
    const int warp = smm_uniform(static_cast<int>(threadIdx.x / 32));
    if (warp >= kConsumerWarps) {
        if constexpr (kMovesRegisters) {
            smm_setmaxnreg_dec<kProducerRegisters>();
        }
        smm_produce(params, warp - kConsumerWarps);
    } else {
        smm_set_up(params, warp);
        if constexpr (kMovesRegisters) {
            smm_setmaxnreg_inc<kConsumerRegisters>();
        }
        smm_wait_for_set_up<kConsumersBarrier>(params);
        smm_consume(params, warp);
    }
}

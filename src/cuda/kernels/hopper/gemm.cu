// The Hopper GEMM: one body, compiled once for each row of cuda/hopper/kernels.def.
//
// A block stays resident and works through tiles. Its last warpgroup feeds the others through three rings:
//
//   dealer warp:      asks the scheduler for tiles                       -> work ring  -> every other warp
//   operand warp:     wait empty -> TMA copies a step of A and B         -> stage ring -> consumers
//   two scale warps:  wait empty -> cp.async copies a chunk of scales    -> scale ring -> consumers
//   consumers:        wait full  -> wgmma -> release; at the tile's end, the epilogue
//
// A cluster either shares a tile's rows of A by multicast, or splits the K of its one tile.
// Assumes (checked by the plan): A is K-major, B is K-major or 16-bit, and the rows of both start on 16 bytes.
#include "cuda/kernels/hopper/deal_tiles.cuh"
#include "cuda/kernels/hopper/epilogue_in_registers.cuh"
#include "cuda/kernels/hopper/load_operands.cuh"
#include "cuda/kernels/hopper/load_scales.cuh"
#include "cuda/kernels/hopper/loop_16bit.cuh"
#include "cuda/kernels/hopper/loop_decode.cuh"
#include "cuda/kernels/hopper/loop_fp8.cuh"
#include "cuda/kernels/hopper/store_general.cuh"
#include "cuda/kernels/hopper/store_tma.cuh"

enum ProducerWarp { kOperandWarp, kDealerWarp, kFirstScaleWarp };

template <int kActive>
static __device__ __forceinline__ void smm_main_loop(const smm_hopper_params &params, Consumer &consumer,
                                                     TileSender &sender, int steps, Sums &sums) {
    if constexpr (kActive == 0) {
        sender.prepare_for(0);
        consumer.skip(steps);
    } else if constexpr (kIsFp8) {
        smm_main_loop_fp8<kActive>(params, consumer, sender, steps, sums);
    } else if constexpr (kLoop == SMM_LOOP_16BIT) {
        smm_main_loop_16bit<kActive>(params, consumer, sender, steps, sums);
    } else {
        smm_main_loop_decode<kActive>(params, consumer, sender, steps, sums);
    }
}

static __device__ __forceinline__ void smm_consume(const smm_hopper_params &params, int index) {
    Consumer consumer(params, index);
    TileSender sender(params, consumer);
    smm_grid_dependency_wait();
    for (WorkRing works;; works.release()) {
        const Work shape = smm_read_work(works);
        sender.prepare_for(shape.steps);
        if (shape.rows == 0) {
            break;
        }
        const float factor = smm_group_factor_product(params.epilogue, shape.group) * Decoder::kFactor;
        const int active = kIsFp8 && shape.steps == 0 ? 0 : consumer.active_count(shape.rows);
        Sums sums = {};
        smm_with_constant<Consumer::kLeastActive, Consumer::kMostActive>(active, [&](auto count) {
            smm_main_loop<decltype(count)::value>(params, consumer, sender, shape.steps, sums);
        });
        const Work work = smm_read_work(works);  // Again, to spare the main loop the registers.
        if (kTmaStore && params.tma_store) {
            smm_finish_in_registers(params.epilogue, work, factor, sums);
            sender.stage(work, sums);
        } else {
            smm_store_general(params, consumer, work, factor, sums);
        }
    }
    if constexpr (kTmaStore) {
        smm_tma_store_wait_read();
    }
}

/// Touches the lines of the argument, half in each of two warps. Left to the code that needs them, their misses in the
/// constant cache would come one after another.
static __device__ __forceinline__ void smm_warm_params(const smm_hopper_params &params, int half) {
    constexpr int kLineWords = 16;
    constexpr int kLines = (sizeof params - offsetof(smm_hopper_params, schedule)) / (4 * kLineWords);
    const uint32_t *words = reinterpret_cast<const uint32_t *>(&params.schedule);
    uint32_t all = 0;
#pragma unroll
    for (int line = 0; line < kLines; line += 2) {
        all |= words[(kLines - 1 - line - half + kLines) % kLines * kLineWords];
    }
    smm_shared().sink = all;
}

static __device__ __forceinline__ void smm_prefetch_maps(const smm_hopper_params &params) {
    if (params.a_box_bytes > 0) {
        smm_prefetch_tensormap(&params.a);
        smm_prefetch_tensormap(&params.b);
    }
    if (params.tma_store) {
        smm_prefetch_tensormap(&params.d);
    }
}

static __device__ __forceinline__ void smm_produce(const smm_hopper_params &params, int warp) {
    if (warp == kDealerWarp) {
        smm_deal_tiles(params);
    } else if (warp == kOperandWarp) {
        if (smm_elect_one()) {
            smm_prefetch_maps(params);
            smm_shared().loading = false;
        }
        __syncwarp();
        smm_wait_for_set_up(params);
        smm_load_operands(params);
    } else {
        smm_warm_params(params, warp - kFirstScaleWarp);
        smm_wait_for_set_up(params);
        if constexpr (kHasScales) {
            smm_load_scales(params);
        }
    }
}

/// Each consumer warp does its share.
static __device__ __forceinline__ void smm_set_up(const smm_hopper_params &params, int warp) {
    if (smm_elect_one()) {
        smm_shared().work_ring.init(warp, 1, kConsumerWarps + 1 + (kHasScales ? kScaleThreads / 32 : 0));
        if constexpr (kHasScales) {
            smm_shared().scale_ring.init(kConsumerWarps - 1 - warp, kScaleThreads, kConsumerWarps);
        }
        smm_shared().stage_ring.init(warp, 1, kConsumerWarps * params.multicast);
        smm_fence_mbarrier_init();
    }
    if constexpr (kHasScales && !kByteScales) {
        smm_fill_unit_scales(params);
    }
    __syncwarp();
}

extern "C" __global__ void __launch_bounds__(kThreads, kResidents)
    SMM_KERNEL_NAME(const __grid_constant__ smm_hopper_params params) {
    smm_grid_launch_dependents();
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
        smm_wait_for_set_up(params);
        smm_consume(params, warp / 4);
    }
}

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
#include "cuda/kernels/hopper/load_operands.cuh"
#include "cuda/kernels/hopper/load_scales.cuh"
#include "cuda/kernels/hopper/loop_16bit.cuh"
#include "cuda/kernels/hopper/loop_decode.cuh"
#include "cuda/kernels/hopper/loop_fp8.cuh"
#include "cuda/kernels/hopper/store_general.cuh"
#include "cuda/kernels/hopper/store_tma.cuh"

enum ProducerWarp { kOperandWarp, kDealerWarp, kFirstScaleWarp };

template <int kActive>
static __device__ __forceinline__ void smm_main_loop(const smm_hopper_params &params, Consumer &consumer, int steps,
                                                     Sums &sums) {
    if constexpr (kActive == 0) {
        consumer.skip(steps);
    } else if constexpr (kIsFp8) {
        smm_main_loop_fp8<kActive>(params, consumer, steps, sums);
    } else if constexpr (kLoop == SMM_LOOP_16BIT) {
        smm_main_loop_16bit<kActive>(params, consumer, steps, sums);
    } else {
        smm_main_loop_decode<kActive>(params, consumer, steps, sums);
    }
}

static __device__ __forceinline__ void smm_consume(const smm_hopper_params &params, int index) {
    Consumer consumer(params, index);
    smm_grid_dependency_wait();
    for (WorkRing works;; works.release()) {
        const Work shape = smm_read_work(works);
        if (shape.rows == 0) {
            break;
        }
        const float factor = smm_group_factor_product(params.epilogue, shape.group) * Decoder::kFactor;
        Sums sums = {};
        consumer.with_active_count(shape.rows, [&](auto active) {
            smm_main_loop<decltype(active)::value>(params, consumer, shape.steps, sums);
        });
        const Work work = smm_shared().work[works.slot];  // Read again, to spare the main loop the registers.
        if (kTmaStore && params.tma_store) {
            smm_store_by_tma(params, consumer, work, factor, sums);
        } else {
            smm_store_general(params, consumer, work, factor, sums);
        }
    }
    if (kTmaStore && smm_issues_stores()) {
        smm_tma_store_wait_read();
    }
}

static __device__ __forceinline__ void smm_produce(const smm_hopper_params &params, int warp) {
    if (warp == kOperandWarp) {
        smm_load_operands(params);
    } else if (warp == kDealerWarp) {
        smm_deal_tiles(params);
    } else if constexpr (kHasScales) {
        smm_load_scales(params);
    }
}

static __device__ __forceinline__ void smm_set_up(const smm_hopper_params &params, int warp) {
    constexpr int kConsumerWarps = kConsumerThreads / 32;
    if (warp == 0) {
        smm_shared().stage_ring.init(1, kConsumerWarps * params.multicast);
        smm_shared().scale_ring.init(kScaleThreads, kConsumerWarps);
        smm_shared().work_ring.init(1, kConsumerWarps + 1 + (kHasScales ? kScaleThreads / 32 : 0));
        smm_fence_mbarrier_init();
    } else if (warp == 1 && smm_elect_one()) {
        if (params.schedule.k > 0) {
            smm_prefetch_tensormap(&params.a);
            smm_prefetch_tensormap(&params.b);
        }
        if (params.tma_store) {
            smm_prefetch_tensormap(&params.d);
        }
    }
    __syncthreads();
    if (params.multicast > 1) {
        smm_cluster_arrive_relaxed();
        smm_cluster_wait();
    }
}

extern "C" __global__ void __launch_bounds__(kThreads, kResidents)
    SMM_KERNEL_NAME(const __grid_constant__ smm_hopper_params params) {
    smm_grid_launch_dependents();
    const int warp = smm_uniform(static_cast<int>(threadIdx.x / 32));
    smm_set_up(params, warp);
    if (warp / 4 == kConsumers) {
        if constexpr (kMovesRegisters) {
            smm_setmaxnreg_dec<kProducerRegisters>();
        }
        smm_produce(params, warp % 4);
    } else {
        if constexpr (kMovesRegisters) {
            smm_setmaxnreg_inc<kConsumerRegisters>();
        }
        smm_consume(params, warp / 4);
    }
}

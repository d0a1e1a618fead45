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

/// The FP8 loop keeps a step's sums apart from the totals, so a tile can be stored while the next one's first step
/// runs.
constexpr bool kOverlapsStore = kLoop == SMM_LOOP_FP8 && kTmaStore && kAType != SMM_TYPE_NONE && kTileM > 64;

enum ProducerWarp { kOperandWarp, kDealerWarp, kFirstScaleWarp };

/// A finished tile whose sums are still in registers. No rows means none.
struct FinishedTile {
    Work work = {};
    float factor = 0;
};

static __device__ __forceinline__ void smm_save_slab(const smm_hopper_params &params, const Consumer &consumer,
                                                     const FinishedTile &finished, int slab, const Sums &sums) {
    if (kTmaStore && finished.work.rows > 0) {
        smm_store_slab_by_tma(params, consumer, finished.work, finished.factor, slab, sums[slab]);
    }
}

template <int kActive>
static __device__ __forceinline__ void smm_main_loop(const smm_hopper_params &params, Consumer &consumer,
                                                     const FinishedTile &finished, int steps, Sums &sums) {
    if constexpr (kActive == 0) {
        consumer.skip(steps);
    } else if constexpr (kIsFp8) {
        smm_main_loop_fp8<kActive, kOverlapsStore && kActive == Consumer::kMostActive>(
            params, consumer, steps, sums, [&](int slab) { smm_save_slab(params, consumer, finished, slab, sums); });
    } else if constexpr (kLoop == SMM_LOOP_16BIT) {
        smm_main_loop_16bit<kActive>(params, consumer, steps, sums);
    } else {
        smm_main_loop_decode<kActive>(params, consumer, steps, sums);
    }
}

static __device__ __forceinline__ void smm_consume(const smm_hopper_params &params, int index) {
    Consumer consumer(params, index);
    FinishedTile finished;
    Sums sums = {};
    smm_grid_dependency_wait();
    for (WorkRing works;;) {
        const Work work = smm_read_work(works);
        works.release();
        const int active = kOverlapsStore && work.steps == 0 ? 0 : consumer.active_count(work.rows);
        if (!kOverlapsStore || active < Consumer::kMostActive) {
#pragma unroll
            for (int slab = 0; slab < kSlabs; slab++) {
                smm_save_slab(params, consumer, finished, slab, sums);
#pragma unroll
                for (float &sum : sums[slab]) {
                    sum = 0;
                }
            }
        }
        if (work.rows == 0) {
            break;
        }
        const float factor = smm_group_factor_product(params.epilogue, work.group) * Decoder::kFactor;
        smm_with_constant<Consumer::kLeastActive, Consumer::kMostActive>(active, [&](auto count) {
            smm_main_loop<decltype(count)::value>(params, consumer, finished, work.steps, sums);
        });
        if (kTmaStore && params.tma_store) {
            finished = {work, factor};
        } else {
            smm_store_general(params, consumer, work, factor, sums);
        }
    }
    if constexpr (kTmaStore) {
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

/// Touches the lines of the argument, a third in each of three warps. Left to the code that needs them, their misses in
/// the constant cache would come one after another.
static __device__ __forceinline__ void smm_warm_params(const smm_hopper_params &params, int third) {
    constexpr int kLineWords = 16;
    constexpr int kLines = (sizeof params - offsetof(smm_hopper_params, schedule)) / (4 * kLineWords);
    const uint32_t *words = reinterpret_cast<const uint32_t *>(&params.schedule);
    uint32_t all = 0;
#pragma unroll
    for (int line = 0; line < kLines; line += 3) {
        all |= words[min(line + third, kLines - 1) * kLineWords];
    }
    smm_shared().sink = all;
}

static __device__ __forceinline__ void smm_set_up(const smm_hopper_params &params, int warp) {
    if (warp < kConsumerWarps) {
        if (smm_elect_one()) {
            smm_shared().work_ring.init(warp, 1, kConsumerWarps + 1 + (kHasScales ? kScaleThreads / 32 : 0));
            if constexpr (kHasScales) {
                smm_shared().scale_ring.init(kConsumerWarps - 1 - warp, kScaleThreads, kConsumerWarps);
            }
            smm_shared().stage_ring.init(warp, 1, kConsumerWarps * params.multicast);
            smm_fence_mbarrier_init();
        }
    } else if (warp % 4 != kOperandWarp) {
        smm_warm_params(params, warp % 4 - 1);
    } else if (smm_elect_one()) {
        smm_shared().loading = false;
        if (params.a_box_bytes > 0) {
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

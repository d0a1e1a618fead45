// What a multiplying warp does with each tile: its main loop, and then one of the ways out.
#pragma once

#include <type_traits>

#include "cuda/device/ptx/grid.cuh"
#include "cuda/hopper/device/add_shares.cuh"
#include "cuda/hopper/device/epilogue_in_registers.cuh"
#include "cuda/hopper/device/loop_decode.cuh"
#include "cuda/hopper/device/loop_fold.cuh"
#include "cuda/hopper/device/loop_fp8.cuh"
#include "cuda/hopper/device/loop_groups.cuh"
#include "cuda/hopper/device/loop_packed.cuh"
#include "cuda/hopper/device/loop_queued.cuh"
#include "cuda/hopper/device/store_direct.cuh"
#include "cuda/hopper/device/store_general.cuh"
#include "cuda/hopper/device/store_quantized.cuh"
#include "cuda/hopper/device/store_rounded.cuh"

template <int kFirst, int kEnd>
static __device__ __forceinline__ void smm_clear_sums(Sums &sums) {
#pragma unroll
    for (int i = kFirst; i < kEnd; i++) {
        asm volatile("mov.f32 %0, 0f00000000;" : "=f"(sums[i / (kWidth / 2)][i % (kWidth / 2)]));
    }
}

template <smm_hopper_loop kWhich, typename Places>
static __device__ __forceinline__ void smm_main_loop(const smm_hopper_params &params, Consumer &consumer,
                                                     const Places &own_places, const Work &work, Sums &sums) {
    const int steps = consumer.own_steps(work.steps);
    const auto with_active_count = [&](auto loop) __attribute__((always_inline)) {
        smm_with_constant<Consumer::kLeastActive, Consumer::kMostActive>(
            consumer.active_count(work.rows), [&](auto count) __attribute__((always_inline)) {
                constexpr int kUsed = decltype(count)::value * (kSwapped ? kPartRows : kWidth) / 2;
                smm_clear_sums<0, kWhich == SMM_LOOP_I8 ? 0 : kUsed>(sums);
                if constexpr (kUsed == 0) {
                    consumer.skip(steps);
                } else {
                    loop(count);
                }
                smm_clear_sums<kUsed, kSlabs * kWidth / 2>(
                    sums);  // Any earlier, they would take registers of their own.
            });
    };
    if constexpr (kWhich == SMM_LOOP_FP8 || kWhich == SMM_LOOP_FP8_SWAPPED) {
        with_active_count(
            [&](auto count) { smm_main_loop_fp8<decltype(count)::value>(params, consumer, own_places, steps, sums); });
    } else if constexpr (kWhich == SMM_LOOP_16BIT) {
        with_active_count(
            [&](auto count) { smm_main_loop_16bit<decltype(count)::value>(params, consumer, steps, sums); });
    } else if constexpr (kWhich == SMM_LOOP_I8) {
        with_active_count([&](auto count) { smm_main_loop_i8<decltype(count)::value>(consumer, steps, sums); });
    } else if constexpr (smm_hopper_is_packed(kWhich)) {
        with_active_count([&](auto count) {
            PackedLoop<decltype(count)::value>(params, consumer, own_places, sums).run(work, steps);
        });
    } else if constexpr (smm_hopper_is_in_groups(kWhich)) {
        with_active_count(
            [&](auto count) { smm_main_loop_groups<decltype(count)::value>(params, consumer, work, steps, sums); });
    } else if constexpr (kWhich == SMM_LOOP_FOLD) {
        smm_main_loop_fold(params, consumer, work, with_active_count, sums);
    } else if constexpr (kPromotes) {
        const WeightPlaces places(params, consumer, work.column);
        with_active_count(
            [&](auto count) { smm_main_loop_promoted<decltype(count)::value>(consumer, places, steps, sums); });
    } else {
        const WeightPlaces places(params, consumer, work.column);
        const int last_k_size = params.schedule.k - work.k - (steps - 1) * kTileK;
        const bool ends_short = kHasShortSteps && steps > 0 && last_k_size <= kTileK / 2;
        with_active_count([&](auto count) {
            smm_main_loop_decode<decltype(count)::value>(consumer, places, steps - ends_short, sums);
            if (ends_short) {
                smm_decode_short_step<decltype(count)::value>(consumer, places, last_k_size, sums);
            }
        });
    }
}

template <bool kGated>
static __device__ __forceinline__ void smm_store_from_registers(const smm_hopper_params &params,
                                                                const Consumer &consumer, const Work &work, int lap,
                                                                Sums &sums) {
    if constexpr (kQuantizes) {
        smm_store_quantized<kGated>(params, consumer, work, sums);
        return;
    }
    smm_stage_rounded<kGated>(params, consumer, work.rows, params.tma_store && lap >= 0, lap, sums);
    if (!params.stores_vectors) {
        smm_copy_strip<kGated, uint16_t>(params.epilogue, consumer, work);
    } else if (work.first_own_row != work.rows) {
        smm_copy_strip<kGated, uint4>(params.epilogue, consumer, work);
    }
}

/// Returns false if this warp has nothing more to do.
static __device__ __forceinline__ bool smm_finish_tile(const smm_hopper_params &params, const Consumer &consumer,
                                                       const Work &work, int lap, float factor, Sums &sums) {
    const smm_activation activation = params.epilogue.activation;
    if (!kQuantizes && params.split * kTeams > 1 && lap >= 0 && !smm_add_shares(params, consumer, work.rows, sums)) {
        return false;
    }
    if (smm_hands_over_factor(params) && lap >= 0) {
        factor = smm_take_factor();
    }
    // Code that runs once costs a miss in the instruction cache at every jump, so the plain case has a run of its own.
    if (!kQuantizes && __builtin_expect(params.is_plain, true)) {
        smm_apply_factor(factor, work.rows, sums);
        if constexpr (kStoresDirectly) {
            smm_store_directly(params.epilogue, consumer, work, sums);
            return true;
        }
        smm_stage_rounded<false>(params, consumer, work.rows, params.tma_store && lap >= 0, lap, sums);
        if (work.first_own_row != work.rows) {
            smm_copy_strip<false, uint4>(params.epilogue, consumer, work);
        }
        return true;
    }
    if (!kQuantizes && !params.rounds_in_registers) {
        smm_store_general(params, consumer, work, factor, sums);
        return true;
    }
    if (params.has_inputs && lap >= 0) {
        smm_apply_inputs(consumer, work.rows, lap, sums);
    } else {
        smm_apply_factor(factor, work.rows, sums);
    }
    if (smm_is_gated(activation)) {
        smm_apply_gate(params.epilogue, work.rows, sums);
        smm_store_from_registers<true>(params, consumer, work, lap, sums);
    } else {
        smm_with_plain_activation(activation, [&](auto function) { smm_for_sums(work.rows, sums, function); });
        smm_store_from_registers<false>(params, consumer, work, lap, sums);
    }
    return true;
}

static __device__ __forceinline__ void smm_consume(const smm_hopper_params &params, int warp) {
    Consumer consumer(params, warp);
    const std::conditional_t<kIsPacked, PackedPlaces, ScaleRows> places(params, consumer);
    float factor = kDecodingFactor;
    // A tile of nothing, while there is nothing else to do, brings the epilogue into the instruction cache.
    for (int lap = smm_hopper_can_rehearse(kLoop, kTeams) && params.rehearses ? -1 : 0;; lap++) {
        Work work = {
            .rows = kSwapped ? min(params.schedule.m, kTileM) : 0, .column = params.epilogue.n, .first_own_row = -1};
        if (lap >= 0) {
            if (lap == 0) {
                smm_grid_dependency_wait();
            }
            WorkRing works = WorkRing::after(lap);
            work = smm_read_work(works);
            works.release();
            if (work.rows == 0) {
                break;
            }
            if (params.epilogue.has_factors && !params.has_inputs && !smm_hands_over_factor(params) &&
                (lap == 0 || params.factors_vary)) {
                factor = smm_uniform(smm_factor_of(params, work));
            }
        }
        Sums sums;
        consumer.scales.start(work);
        smm_main_loop<kLoop>(params, consumer, places, work, sums);
        // Tensor cores are idle, so the usual case is short.
        if (!kQuantizes && !kStoresDirectly && params.only_rounds && work.first_own_row == work.rows) {
            smm_stage_rounded<false>(params, consumer, work.rows, true, lap, sums);
        } else if (!smm_finish_tile(params, consumer, work, lap, factor, sums)) {
            break;
        }
    }
}

// The FP8 main loops, with an f32 scale for each 128 of K.
//
// Tensor cores sum FP8 products with fewer bits than f32, so each step starts from zero and joins the total in ordinary
// registers, as total + (a_scale * b_scale) * step. Both orientations do just that, and so give the same bits. While
// one consumer does this, the tensor cores work for another.
#pragma once

#include "cuda/kernels/hopper/consumer.cuh"

/// Starts a step's wgmmas.
template <typename Form, int kColumns>
static __device__ __forceinline__ void smm_start_fp8_step(float *step_sums, uint32_t left, uint32_t right) {
    const uint64_t left_descriptor = smm_wgmma_descriptor(left);
    const uint64_t right_descriptor = smm_wgmma_descriptor(right);
    smm_pin_registers<kColumns / 2>(step_sums);
    smm_wgmma_fence();
#pragma unroll
    for (int i = 0; i < kTileK / 32; i++) {
        Wgmma<kColumns>::template from_shared<Form>(step_sums, left_descriptor + i * kNextK,
                                                    right_descriptor + i * kNextK, i > 0);
    }
    smm_wgmma_commit();
}

template <smm_type kA, smm_type kB, int kActiveSlabs>
static __device__ __forceinline__ void smm_multiply_fp8(Consumer &consumer, int steps, Sums &sums) {
    constexpr int kSumsPerScale = kColumnsPerBScale / 2;
    // Wide tiles lack the registers to have every scale ready while the wgmmas run.
    constexpr int kEarlyScales = smm_least(kBScaleEntries, 4);
    float step_sums[kWidth / 2];
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
        consumer.begin_step(step);
        const uint32_t stage = smm_stage_address(consumer.stages.slot);
        const float *a_scales = consumer.chunk().a[step % kChunkSteps] + Consumer::slab_row();
        const float *b_scales = consumer.chunk().b[step % kChunkSteps];
#pragma unroll
        for (int slab = 0; slab < kActiveSlabs; slab++) {
            const int first_row = consumer.part_of(slab) * kPartRows;
            smm_start_fp8_step<WgmmaForm<kA, kB>, kWidth>(step_sums, stage + first_row * kBoxBytes,
                                                          stage + kAStageBytes);
            const float a_scale[2] = {a_scales[first_row], a_scales[first_row + 8]};
            float early[kEarlyScales];
#pragma unroll
            for (int entry = 0; entry < kEarlyScales; entry++) {
                early[entry] = b_scales[entry];
            }
            smm_wgmma_wait<0>();
            smm_pin_registers<kWidth / 2>(step_sums);
            if (slab == kActiveSlabs - 1) {
                consumer.release_stage(consumer.stages.slot);
            }
#pragma unroll
            for (int i = 0; i < kWidth / 2; i++) {
                const int entry = i / kSumsPerScale;
                const float b_scale = entry < kEarlyScales ? early[entry % kEarlyScales] : b_scales[entry];
                sums[slab][i] = fmaf(a_scale[i / 2 % 2] * b_scale, step_sums[i], sums[slab][i]);
            }
        }
        consumer.end_step(step, steps);
    }
}

template <smm_type kA, smm_type kB, int kActiveParts>
static __device__ __forceinline__ void smm_multiply_fp8_swapped(Consumer &consumer, int steps, Sums &sums) {
    constexpr int kColumns = kActiveParts * kPartRows;
    float step_sums[kColumns / 2];
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
        consumer.begin_step(step);
        const uint32_t stage = smm_stage_address(consumer.stages.slot);
        smm_start_fp8_step<WgmmaForm<kB, kA>, kColumns>(step_sums,
                                                        stage + kAStageBytes + consumer.index * 64 * kBoxBytes, stage);
        const float *b_scales = consumer.chunk().b[step % kChunkSteps] + consumer.index * 64 + Consumer::slab_row();
        const float b_scale[2] = {b_scales[0], b_scales[8]};
        const float2 *a_scales =
            reinterpret_cast<const float2 *>(consumer.chunk().a[step % kChunkSteps]) + smm_lane() % 4;
        float2 a_scale[kColumns / 8];
#pragma unroll
        for (int j = 0; j < kColumns / 8; j++) {
            a_scale[j] = a_scales[4 * j];
        }
        smm_wgmma_wait<0>();
        smm_pin_registers<kColumns / 2>(step_sums);
        consumer.release_stage(consumer.stages.slot);
#pragma unroll
        for (int i = 0; i < kColumns / 2; i++) {
            const float scale = (i % 2 == 0 ? a_scale[i / 4].x : a_scale[i / 4].y) * b_scale[i / 2 % 2];
            sums[0][i] = fmaf(scale, step_sums[i], sums[0][i]);
        }
        consumer.end_step(step, steps);
    }
}

/// Calls `function` with `type` as a Constant; a variant that fixes the type gets that one loop alone.
template <smm_type kFixed, typename Function>
static __device__ __forceinline__ void smm_with_fp8_type(smm_type type, Function function) {
    constexpr bool kAny = kFixed == SMM_TYPE_NONE;
    smm_with_constant<kAny ? SMM_TYPE_E4M3 : kFixed, kAny ? SMM_TYPE_E5M2 : kFixed>(type, function);
}

template <int kActive>
static __device__ __forceinline__ void smm_main_loop_fp8(const smm_hopper_params &params, Consumer &consumer, int steps,
                                                         Sums &sums) {
    smm_with_fp8_type<kAType>(params.a_type, [&](auto a) {
        smm_with_fp8_type<kBType>(params.b_type, [&](auto b) {
            constexpr auto kA = static_cast<smm_type>(decltype(a)::value);
            constexpr auto kB = static_cast<smm_type>(decltype(b)::value);
            if constexpr (kSwapped) {
                smm_multiply_fp8_swapped<kA, kB, kActive>(consumer, steps, sums);
            } else {
                smm_multiply_fp8<kA, kB, kActive>(consumer, steps, sums);
            }
        });
    });
}

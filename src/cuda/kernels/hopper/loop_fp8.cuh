// The FP8 main loops, with an f32 scale for each 128 of K.
//
// Tensor cores sum FP8 products with fewer bits than f32, so each step starts from zero and joins the total in ordinary
// registers, as total + (a_scale * b_scale) * step. Both orientations do just that, and so give the same bits. While
// one consumer does this, the tensor cores work for another.
#pragma once

#include "cuda/kernels/hopper/consumer.cuh"

/// The scale of each of a thread's sums in one slab and step.
template <int kColumns>
struct StepScales {
    static constexpr int kColumnScales = kSwapped ? kColumns / 4 : kBScaleEntries;
    float of_row[2];
    float of_column[kColumnScales];

    __device__ __forceinline__ StepScales(const ScaleChunk &chunk, int word, int first_row) {
        const float *rows = (kSwapped ? chunk.b[word] : chunk.a[word]) + first_row + Consumer::slab_row();
        of_row[0] = rows[0];
        of_row[1] = rows[8];
#pragma unroll
        for (int i = 0; i < kColumnScales; i += kSwapped ? 2 : 1) {
            if constexpr (kSwapped) {
                const float2 pair = reinterpret_cast<const float2 *>(chunk.a[word])[2 * i + smm_lane() % 4];
                of_column[i] = pair.x;
                of_column[i + 1] = pair.y;
            } else {
                of_column[i] = chunk.b[word][i];
            }
        }
    }

    __device__ __forceinline__ float of_sum(int i) const {
        return of_row[i / 2 % 2] * of_column[kSwapped ? i / 4 * 2 + i % 2 : 2 * i / kColumnsPerBScale];
    }
};

/// One step. If kOpens, it replaces the totals, and calls `save_slab(slab)` first so that the old ones can be stored.
template <typename Form, int kActive, bool kOpens, typename SaveSlab>
static __device__ __forceinline__ void smm_fp8_step(Consumer &consumer, int step, int steps, Sums &sums,
                                                    SaveSlab save_slab) {
    constexpr int kActiveSlabs = kSwapped ? 1 : kActive;
    constexpr int kColumns = kSwapped ? kActive * kPartRows : kWidth;
    consumer.wait_for_stage();
#pragma unroll
    for (int slab = 0; slab < kActiveSlabs; slab++) {
        const int first_row = consumer.part_of(slab) * 64;
        const uint32_t left = (kSwapped ? kAStageBytes : 0) + first_row * kBoxBytes;
        const uint32_t right = kSwapped ? 0 : kAStageBytes;
        float step_sums[kColumns / 2];
        smm_wgmma_fence();
#pragma unroll
        for (int k = 0; k < kTileK; k += kWgmmaBytes) {
            Wgmma<kColumns>::template from_shared<Form>(step_sums, consumer.descriptor(left + k),
                                                        consumer.descriptor(right + k), k > 0);
        }
        smm_wgmma_commit();

        // All that does not need the step's sums happens here, while they are made.
        const bool ends_step = slab == kActiveSlabs - 1;
        const uint32_t slot = ends_step ? consumer.next_stage() : 0;
        if constexpr (kOpens) {
            save_slab(slab);
        }
        if (slab == 0) {
            consumer.wait_for_scales(step);
        }
        const StepScales<kColumns> scales(consumer.chunk(), static_cast<uint32_t>(step) % kChunkSteps, first_row);
        if (ends_step) {
            consumer.release_scales(step, steps);
        }

        smm_wgmma_wait<0>();
        smm_pin_registers<kColumns / 2>(step_sums);
        if (ends_step) {
            consumer.release_stage(slot);
        }
#pragma unroll
        for (int i = 0; i < kColumns / 2; i++) {
            sums[slab][i] = fmaf(scales.of_sum(i), step_sums[i], kOpens ? 0.0F : sums[slab][i]);
        }
    }
}

/// Calls `function` with `type` as a Constant; a variant that fixes the type gets that one loop alone.
template <smm_type kFixed, typename Function>
static __device__ __forceinline__ void smm_with_fp8_type(smm_type type, Function function) {
    constexpr bool kAny = kFixed == SMM_TYPE_NONE;
    smm_with_constant<kAny ? SMM_TYPE_E4M3 : kFixed, kAny ? SMM_TYPE_E5M2 : kFixed>(type, function);
}

/// If kOpens there must be a step, and the first is as for smm_fp8_step().
template <int kActive, bool kOpens, typename SaveSlab>
static __device__ __forceinline__ void smm_main_loop_fp8(const smm_hopper_params &params, Consumer &consumer, int steps,
                                                         Sums &sums, SaveSlab save_slab) {
    smm_with_fp8_type<kAType>(params.a_type, [&](auto a) {
        smm_with_fp8_type<kBType>(params.b_type, [&](auto b) {
            constexpr auto kA = static_cast<smm_type>(decltype(a)::value);
            constexpr auto kB = static_cast<smm_type>(decltype(b)::value);
            using Form = WgmmaForm<kSwapped ? kB : kA, kSwapped ? kA : kB>;
            if constexpr (kOpens) {
                smm_fp8_step<Form, kActive, true>(consumer, 0, steps, sums, save_slab);
            }
#pragma unroll 1
            for (int step = kOpens ? 1 : 0; step < steps; step++) {
                smm_fp8_step<Form, kActive, false>(consumer, step, steps, sums, save_slab);
            }
        });
    });
}

// The main loops for quantised B and 16-bit A, and for 16-bit B and an A of another format. B takes the 64-row side of
// wgmma, which may come from registers, and is decoded on its way there, so that no expanded copy ever exists. A batch
// of wgmmas is decoded while the one before it runs.
//
// Tensor cores keep the total, unless a step has scales that cannot go into the weights. Then each step starts from
// zero and joins an f32 total, as for FP8.
#pragma once

#include <type_traits>

#include "cuda/hopper/device/decode_step.cuh"
#include "cuda/hopper/device/sixteen_bit_step.cuh"

using WeightPlaces = std::conditional_t<kBBits == 16, SixteenBitPlaces, CodePlaces>;
using StepWeights = std::conditional_t<kBBits == 16, SixteenBitStep, StepCodes>;
constexpr smm_type kMultipliedType = kLoop == SMM_LOOP_TF32 ? SMM_TYPE_F32 : kDecodedType;

/// Starts the wgmmas of a step from number `first` on.
template <int kActiveParts, int kCount>
static __device__ __forceinline__ void smm_multiply_decoded(const Consumer &consumer, int first,
                                                            const uint32_t (&fragments)[kCount][4], float *sums) {
    smm_wgmma_fence();
#pragma unroll
    for (int i = first; i < first + kCount; i++) {
        const int a = kBStageBytes + i / 4 * smm_a_box_pitch(kActiveParts) + i % 4 * kWgmmaBytes;
        Wgmma<kActiveParts * kPartRows>::template from_registers<WgmmaForm<kMultipliedType, kMultipliedType>>(
            sums, fragments[i - first], consumer.descriptor(a), !kPromotes || i > 0);
    }
    smm_wgmma_commit();
}

constexpr int kHalfStep = kTileK * kABytesPerK / kWgmmaBytes / 2;  ///< In wgmmas.
using Fragments = uint32_t[kHalfStep][4];                          ///< The left operands of those.

template <int kActiveParts>
static __device__ __forceinline__ void smm_main_loop_decode(Consumer &consumer, const WeightPlaces &places, int steps,
                                                            Sums &sums) {
    constexpr int kCount = kActiveParts * kPartRows / 2;
    static_assert(kTeams == 1 || kRuns > 1 || !kByteScales);
    constexpr int kBatches = kConsumers > 3 ? 4 : 2;  // Four consumers have too few registers for halves.
    constexpr int kBatchWgmmas = 2 * kHalfStep / kBatches;
    uint32_t fragments[2][kBatchWgmmas][4];
    uint32_t running_slot = 0;
    smm_pin_registers<kCount>(sums[0]);
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
        consumer.wait_for_stage(smm_stage_bytes(kActiveParts));
        StepWeights weights;
        weights.load(places, consumer, step);
#pragma unroll
        for (int batch = 0; batch < kBatches; batch++) {
            weights.decode(batch * kBatchWgmmas, fragments[batch % 2]);
            smm_multiply_decoded<kActiveParts>(consumer, batch * kBatchWgmmas, fragments[batch % 2], sums[0]);
            smm_wgmma_wait<1>();
            if (batch == 0 && step > 0) {
                consumer.release_stage(running_slot);
            }
        }
        running_slot = consumer.next_stage();
    }
    smm_wgmma_wait<0>();
    smm_pin_registers<kCount>(sums[0]);
    if (steps > 0) {
        consumer.release_stage(running_slot);
    }
}

/// Adds a step's sums to the total, times A's scales for the thread's columns, or else B's for its two rows.
template <int kCount>
static __device__ __forceinline__ void smm_add_step(const float (&step_sums)[kCount], float2 of_b, uint32_t slot,
                                                    Sums &sums) {
    constexpr bool kOfA = kAScaleType == SMM_TYPE_F32;
#pragma unroll
    for (int i = 0; i < kCount; i++) {
        const float2 pair =
            kOfA ? reinterpret_cast<const float2 *>(smm_shared().a_scales[slot])[i / 4 * 4 + smm_lane() % 4] : of_b;
        sums[0][i] = fmaf((kOfA ? i : i / 2) % 2 == 0 ? pair.x : pair.y, step_sums[i], sums[0][i]);
    }
    smm_pin_registers<kCount>(sums[0]);
}

/// The first half of the next step is decoded before this one's sums are awaited, so that only adding them stands
/// between one step's wgmmas and the next's. No wgmma runs at the loop's end, or ptxas would serialise them all.
template <int kActiveParts>
static __device__ __forceinline__ void smm_main_loop_promoted(Consumer &consumer, const WeightPlaces &places, int steps,
                                                              Sums &sums) {
    constexpr int kCount = kActiveParts * kPartRows / 2;
    StepWeights weights = {};
    Fragments fragments[2] = {};
    const auto prepare_pass = [&](bool of_new_step) {
        if (of_new_step) {
            consumer.wait_for_stage(smm_stage_bytes(kActiveParts));
            weights.load(places, consumer, 0);
        }
        weights.start_pass();
        weights.decode(0, fragments[0]);
    };
    if (steps > 0) {
        prepare_pass(true);
    }
#pragma unroll 1
    while (steps > 0) {
        float step_sums[kCount];
        smm_multiply_decoded<kActiveParts>(consumer, 0, fragments[0], step_sums);
        weights.decode(kHalfStep, fragments[1]);
        smm_multiply_decoded<kActiveParts>(consumer, kHalfStep, fragments[1], step_sums);
        const float2 of_b = {weights.row_scales[0], weights.row_scales[1]};
        const bool ends_step = !weights.needs_pass(consumer);
        const uint32_t slot = ends_step ? consumer.next_stage() : consumer.slot();
        steps -= ends_step;
        smm_wgmma_wait<1>();
        if (steps > 0) {
            prepare_pass(ends_step);
        }
        smm_wgmma_wait<0>();
        smm_pin_registers<kCount>(step_sums);
        if (kAScaleType != SMM_TYPE_F32 && ends_step) {
            consumer.release_stage(slot);
        }
        smm_add_step(step_sums, of_b, slot, sums);
        if constexpr (kAScaleType == SMM_TYPE_F32) {  // The stage holds its scales.
            __syncwarp();
            consumer.release_stage(slot);
        }
    }
}

/// Where steps are long, the last is worth cutting short if K ends in its first half.
constexpr bool kHasShortSteps = kTileK > 128 && kTeams == 1;

/// Takes such a step, whose `k_size` is at most half. It runs once in a tile, so it spares registers and not waits.
template <int kActiveParts>
static __device__ __forceinline__ void smm_decode_short_step(Consumer &consumer, const WeightPlaces &places, int k_size,
                                                             Sums &sums) {
    consumer.wait_for_stage(smm_stage_bytes(kActiveParts));
    StepWeights weights;
    weights.load(places, consumer, 0);
#pragma unroll
    for (int run = 0; run < kRuns / 2; run++) {
        if (run == 0 || run * kRunK < k_size) {
            uint32_t fragments[4][4];
            weights.decode(4 * run, fragments);
            smm_multiply_decoded<kActiveParts>(consumer, 4 * run, fragments, sums[0]);
            smm_wgmma_wait<0>();
        }
    }
    smm_pin_registers<kActiveParts * kPartRows / 2>(sums[0]);
    consumer.release_stage(consumer.next_stage());
}

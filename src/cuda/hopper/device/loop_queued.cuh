// The main loop for f16, bf16 and i8. Tensor cores keep these sums whole, as f32 or i32, so a step's wgmmas are queued
// behind the last's.
#pragma once

#include "cuda/hopper/device/consumer.cuh"

template <smm_type kType, bool kNMajor, int kActiveSlabs, typename Sum>
static __device__ __forceinline__ void smm_multiply_queued(Consumer &consumer, int steps, Sum (*sums)[kWidth / 2]) {
    using Form = WgmmaForm<kType, kType, kNMajor>;
    constexpr int kNextBK = kNMajor ? 16 * kBoxBytes : kWgmmaBytes;
    uint32_t running_slot = 0;
    smm_pin_registers<kActiveSlabs * kWidth / 2>(sums[0]);
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
        consumer.wait_for_stage();
        smm_wgmma_fence();
#pragma unroll
        for (int slab = 0; slab < kActiveSlabs; slab++) {
            const uint32_t a = kBStageBytes + slab * kTeamSize * kPartRows * kBoxBytes;
#pragma unroll
            for (int i = 0; i < kBoxBytes / kWgmmaBytes; i++) {
                Wgmma<kWidth>::template from_shared<Form>(sums[slab], consumer.own_descriptor(a + i * kWgmmaBytes),
                                                          consumer.descriptor(i * kNextBK), true);
            }
        }
        smm_wgmma_commit();
        const uint32_t slot = consumer.next_stage();
        smm_wgmma_wait<1>();
        if (step > 0) {
            consumer.release_stage(running_slot);
        }
        running_slot = slot;
    }
    smm_wgmma_wait<0>();
    smm_pin_registers<kActiveSlabs * kWidth / 2>(sums[0]);
    if (steps > 0) {
        consumer.release_stage(running_slot);
    }
}

template <int kActiveSlabs>
static __device__ __forceinline__ void smm_main_loop_16bit(const smm_hopper_params &params, Consumer &consumer,
                                                           int steps, Sums &sums) {
    smm_with_constant<SMM_TYPE_F16, SMM_TYPE_BF16>(params.a_type, [&](auto type) {
        smm_with_constant<0, kTileN % 64 == 0>(params.b_n_major, [&](auto n_major) {
            smm_multiply_queued<static_cast<smm_type>(decltype(type)::value), decltype(n_major)::value, kActiveSlabs>(
                consumer, steps, sums);
        });
    });
}

/// The plan keeps K so short that no sum overflows.
template <int kActiveSlabs>
static __device__ __forceinline__ void smm_main_loop_i8(Consumer &consumer, int steps, Sums &sums) {
    int32_t whole[kActiveSlabs][kWidth / 2] = {};
    smm_multiply_queued<SMM_TYPE_I8, false, kActiveSlabs>(consumer, steps, whole);
#pragma unroll
    for (int i = 0; i < kActiveSlabs * kWidth / 2; i++) {
        sums[i / (kWidth / 2)][i % (kWidth / 2)] = __int2float_rn(whole[i / (kWidth / 2)][i % (kWidth / 2)]);
    }
}

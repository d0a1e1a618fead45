// Quantising pairs of f16 or bf16 to e4m3 or i8 with f32 scales, as a model's activations are, wherever that is done in
// passing. The elements and scales are those of smm_quantize(), to the bit.
#pragma once

#include "core/scaling.h"
#include "cuda/device/encode.cuh"
#include "cuda/device/with_type.cuh"

static __device__ __forceinline__ float smm_widen_half(smm_type type, uint32_t pair, int half) {
    return type == SMM_TYPE_F16 ? smm_cvt_f32_f16(smm_half_of(pair, half))
                                : __uint_as_float(half == 0 ? pair << 16 : pair & 0xFFFF0000);
}

/// The bits of the largest magnitude among `pairs`. They order as the magnitudes do, with NaN above all.
template <int kCount>
static __device__ __forceinline__ uint32_t smm_largest_magnitude(const uint32_t (&pairs)[kCount]) {
    uint32_t largest = 0;
#pragma unroll
    for (const uint32_t pair : pairs) {
        largest = __vmaxu2(largest, pair & 0x7FFF7FFF);
    }
    return max(largest & 0xFFFF, largest >> 16);
}

/// The scale for such a magnitude, under SMM_SCALE_AMAX or SMM_SCALE_POW2.
template <smm_type kTo = SMM_TYPE_E4M3>
static __device__ __forceinline__ smm_block_scale smm_scale_for(smm_type source, uint32_t magnitude,
                                                                smm_scale_rule rule, float amax_floor) {
    const smm_scaling scaling = {.rule = rule == SMM_SCALE_POW2 ? SMM_SCALE_POW2 : SMM_SCALE_AMAX,
                                 .type = SMM_TYPE_F32,
                                 .largest = smm_reach_of(kTo),
                                 .amax_floor = amax_floor};
    return smm_find_scale(&scaling, smm_magnitude_bits(smm_widen_half(source, magnitude, 0)), 1.0F);
}

/// Two pairs, times `factor`, as a word of codes.
template <smm_type kSource, smm_type kTo = SMM_TYPE_E4M3>
static __device__ __forceinline__ uint32_t smm_quantize_pairs(const uint32_t *pairs, float factor) {
    float values[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        values[i] = __fmul_rn(smm_widen_half(kSource, pairs[i / 2], i % 2), factor);
    }
    return smm_encode_word<kTo>(values);
}

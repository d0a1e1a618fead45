// An f16 as the sum of two bf16 terms, which is exact.
#pragma once

#include <float.h>

#include "cuda/device/ptx/convert.cuh"

/// Cuts a value from f16 to bf16, and leaves what was cut off in `value`.
static __device__ __forceinline__ float smm_cut_off(float &value) {
    const float cut = __uint_as_float(__float_as_uint(value) & 0xFFFF0000U);
    value = fabsf(cut) <= FLT_MAX ? value - cut : 0.0F;
    return cut;
}

/// Cuts a pair of f16 to bf16 in place, and returns what was cut off.
static __device__ __forceinline__ uint32_t smm_cut_off_pair(uint32_t &pair) {
    float low = smm_cvt_f32_f16(smm_half_of(pair, 0));
    float high = smm_cvt_f32_f16(smm_half_of(pair, 1));
    pair = smm_cut_to_bf16x2(smm_cut_off(low), smm_cut_off(high));
    return smm_cut_to_bf16x2(low, high);
}

// Decoders of e8m0 scales.
#pragma once

#include "cuda/device/ptx/convert.cuh"

/// A scale twice, in bf16.
static __device__ __forceinline__ uint32_t smm_e8m0_pair(uint32_t code) {
    constexpr uint32_t kLeast = 0x00400040;  // 2^-127 is subnormal.
    const uint32_t pair = max(code * 0x00800080, kLeast);
    return smm_fma_bf16x2(pair, 0, pair);  // Code 255 has become infinity; this makes it NaN.
}

static __device__ __forceinline__ float smm_e8m0_value(uint32_t code) {
    return __uint_as_float(smm_e8m0_pair(code) << 16);
}

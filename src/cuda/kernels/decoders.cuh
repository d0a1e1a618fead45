// Decoders from packed weights and one-byte scales to pairs of bf16. Every result is exact.
//
// They take elements in whatever order is cheapest: pair i holds elements i and i + 4 of eight. The order within a dot
// product is free, and SMM_PREPASS_EXPAND writes the other operand to match.
#pragma once

#include "cuda/kernels/ptx/convert.cuh"
#include "scalemm.h"

/// Eight e2m1 codes, each times 2^-126: the magnitude goes to bf16's lowest exponent bits and top mantissa bit, where
/// 0.5 is a subnormal and needs no special case. One multiplication makes the copies for magnitude and sign.
static __device__ __forceinline__ void smm_place_e2m1(uint32_t codes, uint32_t (&pairs)[4]) {
    constexpr uint32_t kSignAndMagnitude = 0x81C081C0;
#pragma unroll
    for (int i = 0; i < 4; i += 2, codes >>= 8) {
        pairs[i] = (codes & 0x000F000F) * 0x1040 & kSignAndMagnitude;
        pairs[i + 1] = (codes & 0x00F000F0) * 0x104 & kSignAndMagnitude;
    }
}

/// The pair of the values' top halves, which loses nothing if they fit in bf16.
static __device__ __forceinline__ uint32_t smm_cut_to_bf16x2(float first, float second) {
    return __byte_perm(__float_as_uint(first), __float_as_uint(second), 0x7632);
}

/// An e8m0 scale, twice.
static __device__ __forceinline__ uint32_t smm_e8m0_pair(uint32_t code) {
    constexpr uint32_t kLeast = 0x00400040;  // 2^-127 is subnormal.
    const uint32_t pair = max(code * 0x00800080, kLeast);
    return smm_fma_bf16x2(pair, 0, pair);  // Code 255 has become infinity; this makes it NaN.
}

/// Eight FP8 codes.
template <smm_type kType>
static __device__ __forceinline__ void smm_decode_fp8(uint32_t low_codes, uint32_t high_codes, uint32_t (&pairs)[4]) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const uint32_t codes = __byte_perm(low_codes, high_codes, i < 2 ? 0x5140 : 0x7362);
        const uint32_t halves = kType == SMM_TYPE_E4M3 ? smm_cvt_f16x2_e4m3x2(codes >> (i % 2 * 16))
                                                       : __byte_perm(codes, 0, i % 2 == 0 ? 0x1404 : 0x3424);
        pairs[i] = smm_cut_to_bf16x2(smm_cvt_f32_f16(halves), smm_cvt_f32_f16(halves >> 16));
    }
}

/// Decodes weights of type kElement and, unless kScale is f32, multiplies them by their scale.
template <smm_type kElement, smm_type kScale>
struct WeightDecoder {
    /// What the sums are still to be multiplied by. An e4m3 scale has room for only 2^118 of e2m1's missing 2^126.
    static constexpr float kFactor = kScale == SMM_TYPE_E4M3 ? 256.0F : 1.0F;
    static constexpr int kWordsForEight = kElement == SMM_TYPE_E2M1 ? 1 : 2;
    static_assert(kScale != SMM_TYPE_E4M3 || kElement == SMM_TYPE_E2M1);

    static __device__ __forceinline__ uint32_t prepare_scale(uint32_t code) {
        if constexpr (kScale == SMM_TYPE_E4M3) {
            const float scale = smm_cvt_f32_f16(smm_cvt_f16x2_e4m3x2(code)) * 0x1p118F;
            return smm_cut_to_bf16x2(scale, scale);
        } else {
            return smm_e8m0_pair(code);
        }
    }

    static __device__ __forceinline__ void decode(const uint32_t *words, uint32_t scale, uint32_t (&pairs)[4]) {
        constexpr uint32_t kTwoTo126 = 0x7E807E80;
        if constexpr (kElement == SMM_TYPE_E2M1) {
            smm_place_e2m1(words[0], pairs);
        } else {
            smm_decode_fp8<kElement>(words[0], words[1], pairs);
        }
#pragma unroll
        for (uint32_t &pair : pairs) {
            if constexpr (kElement == SMM_TYPE_E2M1 && kScale != SMM_TYPE_E4M3) {
                pair = smm_mul_bf16x2(pair, kTwoTo126);
            }
            if constexpr (kScale != SMM_TYPE_F32) {
                pair = smm_mul_bf16x2(pair, scale);
            }
        }
    }
};

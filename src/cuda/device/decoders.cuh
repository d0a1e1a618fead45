// Decoders from packed weights and one-byte scales to pairs of bf16. Every result is exact.
//
// They take elements in whatever order is cheapest: pair i holds elements i and i + 4 of eight. The order within a dot
// product is free, and SMM_PREPASS_EXPAND writes the other operand to match.
#pragma once

#include "cuda/device/ptx/convert.cuh"
#include "scalemm.h"

/// The bits of `chosen` where `mask` is set, and those of `other` elsewhere. Written in C it becomes two instructions.
static __device__ __forceinline__ uint32_t smm_select_bits(uint32_t mask, uint32_t chosen, uint32_t other) {
    uint32_t bits;
    asm("lop3.b32 %0, %1, %2, %3, 0xCA;" : "=r"(bits) : "r"(mask), "r"(chosen), "r"(other));
    return bits;
}

/// Eight e2m1 codes, each times 2^-126: the magnitude goes to bf16's lowest exponent bits and top mantissa bit, where
/// 0.5 is a subnormal and needs no special case. The two codes of a byte move their magnitudes and signs together.
static __device__ __forceinline__ void smm_place_e2m1(uint32_t codes, uint32_t (&pairs)[4]) {
    constexpr uint32_t kMagnitudes = 0x03FF03FF;
    constexpr uint32_t kSignAndMagnitude = 0x81C081C0;
    const uint32_t bytes[2] = {smm_select_bits(kMagnitudes, codes << 2, codes << 8),
                               smm_select_bits(kMagnitudes, codes >> 6, codes)};
#pragma unroll
    for (int i = 0; i < 4; i++) {
        pairs[i] = bytes[i / 2] << (i % 2 == 0 ? 4 : 0) & kSignAndMagnitude;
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

    /// With e8m0 scales of 1 or less, e2m1's missing 2^126 fits in the scale, which saves a multiplication.
    static constexpr bool kHasSmallScales = kElement == SMM_TYPE_E2M1 && kScale == SMM_TYPE_E8M0;

    /// A multiplier for decode_quickly() in each half, from two codes. Where kHasSmallScales it stops at a scale of 1,
    /// and prepare_rest() gives what remains.
    static __device__ __forceinline__ uint32_t prepare_two_scales(uint32_t first, uint32_t second) {
        constexpr uint32_t kTwoTo118 = 0x7A807A80;
        if constexpr (kScale == SMM_TYPE_E4M3) {
            const uint32_t halves = smm_cvt_f16x2_e4m3x2(first + (second << 8));
            return smm_mul_bf16x2(smm_cut_to_bf16x2(smm_cvt_f32_f16(halves), smm_cvt_f32_f16(halves >> 16)), kTwoTo118);
        } else if constexpr (kHasSmallScales) {
            return (__vminu2(first + (second << 16), 0x007F007F) + 0x007E007E) << 7;
        } else {
            return __byte_perm(smm_e8m0_pair(first), smm_e8m0_pair(second), 0x5410);
        }
    }

    static __device__ __forceinline__ uint32_t prepare_rest(uint32_t code) {
        return smm_e8m0_pair(max(code, 127U));
    }

    /// decode() by half `half` of what prepare_two_scales() gave.
    static __device__ __forceinline__ void decode_quickly(const uint32_t *words, uint32_t scales, int half,
                                                          uint32_t (&pairs)[4]) {
        using Plain = WeightDecoder<kElement, kHasSmallScales ? SMM_TYPE_E4M3 : kScale>;
        Plain::decode(words, smm_repeat_half(scales, half), pairs);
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

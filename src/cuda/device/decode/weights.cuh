// From quantised weights and their one-byte scales to pairs of 16-bit values. Every result is exact.
#pragma once

#include "cuda/device/decode/e2m1.cuh"
#include "cuda/device/decode/e8m0.cuh"
#include "cuda/device/decode/fp8.cuh"

/// Decodes weights of type kElement and, unless kScale is f32, multiplies them by their scale.
template <smm_type kElement, smm_type kScale>
struct WeightDecoder {
    /// What the sums are still to be multiplied by. An e4m3 scale has room for only 2^118 of e2m1's missing 2^126.
    static constexpr float kFactor = kScale == SMM_TYPE_E4M3 ? 256.0F : 1.0F;
    static constexpr int kWordsForEight = kElement == SMM_TYPE_E2M1 ? 1 : 2;
    static_assert(kScale != SMM_TYPE_E4M3 || kElement == SMM_TYPE_E2M1);

    static __device__ __forceinline__ uint32_t prepare_scale(uint32_t code) {
        if constexpr (kScale == SMM_TYPE_E4M3) {
            const float scale = smm_decode_e4m3_scale(code) * 0x1p118F;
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

// From quantised weights and their one-byte scales to pairs of 16-bit values. Every result is exact.
#pragma once

#include "cuda/device/decode/e2m1.cuh"
#include "cuda/device/decode/e8m0.cuh"
#include "cuda/device/decode/fp8.cuh"
#include "cuda/device/warp.cuh"

/// Decodes weights of type kElement to kTo, and multiplies them by their scale if that is one byte.
template <smm_type kElement, smm_type kScale, smm_type kTo = SMM_TYPE_BF16>
struct WeightDecoder {
    /// What the sums are still to be multiplied by. An e4m3 scale has room for only 2^118 of the 2^126 that e2m1 lacks
    /// in bf16, and for 2^7 of the 2^14 that it lacks in f16.
    static constexpr float kFactor = kScale != SMM_TYPE_E4M3 ? 1.0F : kTo == SMM_TYPE_F16 ? 128.0F : 256.0F;
    /// The multipliers then come from ScaleWindows.
    static constexpr bool kNeedsWindows = kTo == SMM_TYPE_F16 && kScale == SMM_TYPE_E8M0;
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
    static constexpr bool kHasSmallScales = kElement == SMM_TYPE_E2M1 && kScale == SMM_TYPE_E8M0 && !kNeedsWindows;

    /// A multiplier for decode_quickly() in each half, from two codes. Where kHasSmallScales it stops at a scale of 1,
    /// and prepare_rest() gives what remains.
    static __device__ __forceinline__ uint32_t prepare_two_scales(uint32_t first, uint32_t second) {
        constexpr uint32_t kTwoTo118 = 0x7A807A80;
        constexpr uint32_t kTwoTo7InF16 = 0x58005800;
        if constexpr (kScale == SMM_TYPE_E4M3 && kTo == SMM_TYPE_F16) {
            return smm_mul_f16x2(smm_cvt_f16x2_e4m3x2(first + (second << 8)), kTwoTo7InF16);
        } else if constexpr (kScale == SMM_TYPE_E4M3) {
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
        using Plain = WeightDecoder<kElement, kHasSmallScales ? SMM_TYPE_E4M3 : kScale, kTo>;
        Plain::decode(words, smm_repeat_half(scales, half), pairs);
    }

    static __device__ __forceinline__ void decode(const uint32_t *words, uint32_t scale, uint32_t (&pairs)[4]) {
        constexpr uint32_t kTwoTo126 = 0x7E807E80;
        if constexpr (kElement != SMM_TYPE_E2M1) {
            smm_decode_fp8<kElement, kTo>(words[0], words[1], pairs);
        } else if constexpr (kTo == SMM_TYPE_F16) {
            smm_place_e2m1_in_f16(words[0], pairs);
        } else {
            smm_place_e2m1(words[0], pairs);
        }
#pragma unroll
        for (uint32_t &pair : pairs) {
            if constexpr (kElement == SMM_TYPE_E2M1 && kScale != SMM_TYPE_E4M3 && kTo == SMM_TYPE_BF16) {
                pair = smm_mul_bf16x2(pair, kTwoTo126);
            }
            if constexpr (kScale == SMM_TYPE_E4M3 || kScale == SMM_TYPE_E8M0) {
                pair = kTo == SMM_TYPE_F16 ? smm_mul_f16x2(pair, scale) : smm_mul_bf16x2(pair, scale);
            }
        }
    }
};

/// Brings e8m0 scales into f16's range, for two rows whose blocks are spread over four neighbouring lanes.
///
/// A pass takes the blocks of a row whose scales lie within 2^21 of the largest that is left, which f16 holds exactly
/// relative to that one. The others are multiplied by zero, and wait for another pass. Real weights need only one.
template <smm_type kElement, int kBlocks>
class ScaleWindows {
  public:
    /// For WeightDecoder::decode_quickly(), with a row in each half.
    uint32_t multipliers[kBlocks];

    __device__ __forceinline__ void add(int block, uint32_t first_row_code, uint32_t second_row_code) {
        left_[block] = first_row_code + (second_row_code << 16) + kIsLeft;
    }

    /// Starts a pass, and gives what each row's sums of it are to be multiplied by.
    __device__ __forceinline__ void take_largest(float (&row_scales)[2]) {
        constexpr uint32_t kOnes = 0x00010001;
        constexpr uint32_t kWindow = 22 * kOnes;  // As an exponent field, it is 2^7, which takes 448 to f16's top.
        constexpr uint32_t kLift = kElement == SMM_TYPE_E2M1 ? 8 : 0;  // e2m1 arrives 2^14 too small.
        uint32_t largest = kIsLeft;
#pragma unroll
        for (const uint32_t codes : left_) {
            largest = __vmaxu2(largest, codes);
        }
        largest = __vmaxu2(largest, __shfl_xor_sync(kAllLanes, largest, 1));
        largest = __vmaxu2(largest, __shfl_xor_sync(kAllLanes, largest, 2));
#pragma unroll
        for (int block = 0; block < kBlocks; block++) {
            const uint32_t exponents = __vmaxu2(left_[block] + kWindow, largest) - largest;
            const uint32_t taken = __vminu2(exponents, kOnes);
            multipliers[block] = (exponents + kLift * taken) << 10;
            left_[block] &= ~(taken * 0xFFFF);
        }
#pragma unroll
        for (int row = 0; row < 2; row++) {
            row_scales[row] =
                smm_e8m0_value(largest >> 16 * row & 0xFF) * (kElement == SMM_TYPE_E2M1 ? 0x1p-1F : 0x1p-7F);
        }
    }

    __device__ __forceinline__ bool are_done() const {
        uint32_t any = 0;
#pragma unroll
        for (const uint32_t codes : left_) {
            any |= codes;
        }
        return any == 0;
    }

  private:
    static constexpr uint32_t kIsLeft = 0x01000100;  ///< Marks a code, and puts it out of reach of one that is taken.
    uint32_t left_[kBlocks];
};

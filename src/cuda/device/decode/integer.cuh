// Decoders of i4 and i8, less a zero point. Every result is exact, for any zero point that an i8 holds.
//
// bf16 and f16 are both linear in their low eight bits, across the subnormals. So a masked code is a number already,
// and one fma scales it up and subtracts the zero point.
#pragma once

#include "cuda/device/ptx/convert.cuh"
#include "scalemm.h"

/// Decodes kElement to pairs of kTo, bf16 or f16.
template <smm_type kElement, smm_type kTo = SMM_TYPE_BF16>
struct IntegerDecoder {
    static_assert((kElement == SMM_TYPE_I4 || kElement == SMM_TYPE_I8) &&
                  (kTo == SMM_TYPE_BF16 || kTo == SMM_TYPE_F16));

    /// What the sums are still to be multiplied by, since no power of two in kTo lifts its least number to 1.
    static constexpr float kFactor = kTo == SMM_TYPE_F16 ? 512.0F : 64.0F;
    static constexpr int kWordsForEight = kElement == SMM_TYPE_I4 ? 1 : 2;

    /// The `addend` of decode() where there are no zero points.
    static constexpr uint32_t kSymmetric = kElement == SMM_TYPE_I4 ? (kTo == SMM_TYPE_F16 ? 0xA400A400 : 0xBE00BE00)
                                                                   : (kTo == SMM_TYPE_F16 ? 0xB400B400 : 0xC000C000);

    /// The `addend` for a zero point.
    static __device__ __forceinline__ uint32_t prepare_zero_point(int zero_point) {
        constexpr float kBias = kElement == SMM_TYPE_I4 ? 8.0F : 128.0F;
        const float addend = fmaf(static_cast<float>(zero_point), -1 / kFactor, -kBias / kFactor);
        return kTo == SMM_TYPE_F16 ? smm_cvt_f16x2(addend, addend) : smm_cut_to_bf16x2(addend, addend);
    }

    /// Eight codes become (element - zero point) / kFactor. As with e2m1, pair i holds elements i and i + 4.
    static __device__ __forceinline__ void decode(const uint32_t *words, uint32_t addend, uint32_t (&pairs)[4]) {
        constexpr uint32_t kLift = kTo == SMM_TYPE_F16 ? 0x78007800 : 0x7F007F00;      // 2^15 or 2^127.
        constexpr uint32_t kHighLift = kTo == SMM_TYPE_F16 ? 0x68006800 : 0x7D007D00;  // A 16th of that.
#pragma unroll
        for (int i = 0; i < 4; i++) {
            uint32_t codes;
            if constexpr (kElement == SMM_TYPE_I4) {
                codes = words[0] >> (i / 2 * 8) & (i % 2 == 0 ? 0x000F000F : 0x00F000F0);
            } else {
                codes = (__byte_perm(words[0], words[1], 0x4400 + 0x1111 * i) & 0x00FF00FF) ^ 0x00800080;
            }
            const uint32_t lift = kElement == SMM_TYPE_I4 && i % 2 == 1 ? kHighLift : kLift;
            pairs[i] = kTo == SMM_TYPE_F16 ? smm_fma_f16x2(codes, lift, addend) : smm_fma_bf16x2(codes, lift, addend);
        }
    }
};

/// Element `index` of a word. In the low bits of 2^23 a code is itself, which is quicker than a conversion.
template <smm_type kElement>
static __device__ __forceinline__ float smm_decode_integer_in(uint32_t word, int index) {
    constexpr uint32_t kTwoTo23 = 0x4B000000;
    if constexpr (kElement == SMM_TYPE_I4) {
        return __uint_as_float((word >> 4 * index & 0xF) | kTwoTo23) - (0x1p23F + 8);
    } else {
        return __uint_as_float(__byte_perm(word ^ 0x80808080, kTwoTo23, 0x7440 + index)) - (0x1p23F + 128);
    }
}

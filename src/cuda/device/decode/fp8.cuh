// Decoders of e4m3 and e5m2. Every result is exact, but for the shift that folds a scale in.
#pragma once

#include <cuda_fp16.h>

#include "cuda/device/ptx/convert.cuh"
#include "scalemm.h"

/// Two of a word's four codes, as a pair of f16.
template <smm_type kType>
static __device__ __forceinline__ uint32_t smm_widen_fp8(uint32_t codes, int half) {
    static_assert(kType == SMM_TYPE_E4M3 || kType == SMM_TYPE_E5M2);
    return kType == SMM_TYPE_E4M3 ? smm_cvt_f16x2_e4m3x2(smm_half_of(codes, half))
                                  : __byte_perm(codes, 0, half == 0 ? 0x1404 : 0x3424);
}

/// The two codes in the low half of `codes`.
template <smm_type kType>
static __device__ __forceinline__ float2 smm_decode_fp8_pair(uint32_t codes) {
    return __half22float2(smm_bit_cast<__half2>(smm_widen_fp8<kType>(codes, 0)));
}

static __device__ __forceinline__ float smm_decode_e4m3_scale(uint32_t code) {
    return smm_cvt_f32_f16(smm_cvt_f16x2_e4m3x2(code));
}

/// Two of a word's four codes, as a pair of f16 or bf16.
template <smm_type kType, smm_type kTo>
static __device__ __forceinline__ uint32_t smm_decode_fp8_half(uint32_t codes, int half) {
    const uint32_t halves = smm_widen_fp8<kType>(codes, half);
    return kTo == SMM_TYPE_F16
               ? halves
               : smm_cut_to_bf16x2(smm_cvt_f32_f16(smm_half_of(halves, 0)), smm_cvt_f32_f16(smm_half_of(halves, 1)));
}

/// Eight codes likewise, in the order of e2m1's decoders: pair i holds elements i and i + 4.
template <smm_type kType, smm_type kTo = SMM_TYPE_BF16>
static __device__ __forceinline__ void smm_decode_fp8(uint32_t low_codes, uint32_t high_codes, uint32_t (&pairs)[4]) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        pairs[i] = smm_decode_fp8_half<kType, kTo>(__byte_perm(low_codes, high_codes, i < 2 ? 0x5140 : 0x7362), i % 2);
    }
}

/// Only subnormal results are rounded, by up to 2^-10. That is allowed in a block whose largest is 2^13 times as much.
constexpr float kLeastRoundedE4m3Block = 8;

/// Shifts four codes down. Returns the larger magnitudes of two pairs of results before they are rounded, or NaN.
static __device__ __forceinline__ __half2 smm_shift_e4m3(uint32_t &codes, uint32_t shift) {
    // f16 holds every product that does not round to zero in e4m3 anyway.
    const __half2 factor = __float2half2_rn(__uint_as_float((127 - min(shift, 24U)) << 23));
    __half2 values[2];
    uint32_t pairs[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
        pairs[i] = smm_cvt_f16x2_e4m3x2(codes >> 16 * i);
        memcpy(&values[i], &pairs[i], sizeof pairs[i]);
        values[i] = __hmul2_rn(values[i], factor);
        memcpy(&pairs[i], &values[i], sizeof pairs[i]);
    }
    codes = smm_cvt_e4m3x4_f16x4(pairs[0], pairs[1]);
    return __hmax2_nan(__habs2(values[0]), __habs2(values[1]));
}

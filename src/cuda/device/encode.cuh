// From f32 to packed elements, the first in the low bits: the results of core/formats.h, in as few instructions as the
// GPU allows. The quantisers and the epilogue share them. A NaN must come from arithmetic, which clears its sign.
#pragma once

#include <cuda_bf16.h>

#include "core/formats.h"
#include "cuda/device/ptx/convert.cuh"

template <smm_type kType>
static __device__ __forceinline__ uint32_t smm_encode_pair(float first, float second) {
    static_assert(kType == SMM_TYPE_BF16 || kType == SMM_TYPE_F16);
    return kType == SMM_TYPE_BF16 ? smm_cvt_bf16x2(first, second) : smm_cvt_f16x2(first, second);
}

template <smm_type kType>
static __device__ __forceinline__ uint32_t smm_encode_fp8_word(const float *values) {
    static_assert(kType == SMM_TYPE_E4M3 || kType == SMM_TYPE_E5M2);
#if __CUDA_ARCH__ >= 890
#define SMM_CVT_WORD(type)                                                        \
    asm("{.reg .b16 low, high; cvt.rn.satfinite." type                            \
        "x2.f32 low, %2, %1;"                                                     \
        "cvt.rn.satfinite." type "x2.f32 high, %4, %3; mov.b32 %0, {low, high};}" \
        : "=r"(codes)                                                             \
        : "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]))
    uint32_t codes;
    if constexpr (kType == SMM_TYPE_E4M3) {
        SMM_CVT_WORD("e4m3");
    } else {
        SMM_CVT_WORD("e5m2");
    }
    return codes;
#undef SMM_CVT_WORD
#else
    return smm_encode(kType, values[0]) | smm_encode(kType, values[1]) << 8 | smm_encode(kType, values[2]) << 16 |
           smm_encode(kType, values[3]) << 24;
#endif
}

/// The magnitudes of two bf16 values, cut from f32 but made odd if that lost anything: a tie stays a tie, and no other
/// value becomes one.
static __device__ __forceinline__ __nv_bfloat162 smm_odd_magnitudes(uint32_t kept, uint32_t lost) {
    return smm_bit_cast<__nv_bfloat162>((kept & 0x7FFF7FFFU) | __vminu2(lost, 0x00010001U));
}

/// Eight e2m1 codes, worked out two at a time in bf16. For a magnitude m the code is the least of 2m, m + 2, m/2 + 4
/// and 7, rounded to nearest even; adding 128 to each rounds it and leaves it in the low bits.
static __device__ __forceinline__ uint32_t smm_encode_e2m1_word(const float *values) {
    const auto both = [](float value) { return smm_bit_cast<__nv_bfloat162>((smm_f32_bits(value) >> 16) * 0x10001U); };
    uint32_t pairs[4];  // Elements i and i + 4.
    uint32_t codes = 0;
#pragma unroll
    for (int i = 3; i >= 0; i--) {
        const uint32_t low = __float_as_uint(values[i]);
        const uint32_t high = __float_as_uint(values[i + 4]);
        pairs[i] = __byte_perm(low, high, 0x7632);
        const __nv_bfloat162 m = smm_odd_magnitudes(pairs[i], __byte_perm(low, high, 0x5410));
        const __nv_bfloat162 below_four = __hmin2(__hfma2(m, both(2), both(128)), __hfma2(m, both(1), both(130)));
        const __nv_bfloat162 code = __hmin2(__hmin2(below_four, __hfma2(m, both(0.5F), both(132))), both(135));
        codes = codes * 16 + smm_bit_cast<uint32_t>(code);
    }
    codes -= smm_bit_cast<uint32_t>(both(128)) * 0x1111U;
    const uint32_t even_signs = __byte_perm(pairs[0], pairs[2], 0x7351) & 0x80808080U;
    const uint32_t odd_signs = __byte_perm(pairs[1], pairs[3], 0x7351) & 0x80808080U;
    return codes | even_signs >> 4 | odd_signs;
}

/// Each cvt.pack saturates two integers to bytes, and shifts in the two that went before.
static __device__ __forceinline__ uint32_t smm_encode_i8_word(const float *values) {
    uint32_t codes = 0;
#pragma unroll
    for (int i = 2; i >= 0; i -= 2) {
        asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;"
            : "+r"(codes)
            : "r"(__float2int_rn(values[i + 1])), "r"(__float2int_rn(values[i])));
    }
    return codes;
}

static __device__ __forceinline__ uint32_t smm_encode_i4_word(const float *values) {
    uint32_t codes = 0;
#pragma unroll
    for (int i = 7; i >= 0; i--) {
        codes = codes * 16 + smm_encode_i4(values[i]);
    }
    return codes;
}

/// As many values as fill a word.
template <smm_type kType>
static __device__ __forceinline__ uint32_t smm_encode_word(const float *values) {
    if constexpr (kType == SMM_TYPE_F32) {
        return __float_as_uint(values[0]);
    } else if constexpr (kType == SMM_TYPE_E2M1) {
        return smm_encode_e2m1_word(values);
    } else if constexpr (kType == SMM_TYPE_I8) {
        return smm_encode_i8_word(values);
    } else if constexpr (kType == SMM_TYPE_I4) {
        return smm_encode_i4_word(values);
    } else if constexpr (kType == SMM_TYPE_E4M3 || kType == SMM_TYPE_E5M2) {
        return smm_encode_fp8_word<kType>(values);
    } else {
        return smm_encode_pair<kType>(values[0], values[1]);
    }
}

// Whole chunks to and from f32: the results of core/formats.h, in as few instructions as the GPU allows.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "cuda/convert/device/chunk.cuh"
#include "cuda/device/ptx/convert.cuh"

template <class To, class From>
SMM_DEVICE To smm_bit_cast(const From &from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

/// Two FP8 codes, the first in the low byte.
template <smm_type Type>
SMM_DEVICE float2 smm_decode_fp8_pair(uint32_t codes) {
    if constexpr (Type == SMM_TYPE_E5M2) {
        return __half22float2(smm_bit_cast<__half2>(__byte_perm(codes, 0, 0x1404)));
    } else {
#if __CUDA_ARCH__ >= 890
        uint32_t halves;
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(uint16_t(codes)));
        return __half22float2(smm_bit_cast<__half2>(halves));
#else
        return make_float2(smm_decode_e4m3(codes & 0xFF), smm_decode_e4m3(codes >> 8));
#endif
    }
}

/// Placed across the lowest exponent bits of an f32, a code is its value over 2^126, subnormals included.
SMM_DEVICE float smm_decode_e2m1_in(uint32_t word, int index) {
    const int32_t sign_extended = int32_t(word << (28 - 4 * index)) >> 6;
    return __uint_as_float(sign_extended & 0x81C00000U) * 0x1p126F;
}

template <smm_type Type, int Bits, int Elements>
SMM_DEVICE void smm_decode_chunk(const smm_chunk<Bits, Elements> &chunk, float (&values)[Elements]) {
#pragma unroll
    for (int i = 0; i < Elements; i += 2) {
        const uint32_t word = chunk.words[i * Bits / 32];
        float2 pair;
        if constexpr (Type == SMM_TYPE_F32) {
            pair = make_float2(__uint_as_float(word), __uint_as_float(chunk.words[i + 1]));
        } else if constexpr (Type == SMM_TYPE_BF16) {
            pair = make_float2(__uint_as_float(word << 16), __uint_as_float(word & 0xFFFF0000U));
        } else if constexpr (Type == SMM_TYPE_F16) {
            pair = __half22float2(smm_bit_cast<__half2>(word));
        } else if constexpr (Type == SMM_TYPE_E2M1) {
            pair = make_float2(smm_decode_e2m1_in(word, i % 8), smm_decode_e2m1_in(word, i % 8 + 1));
        } else {
            pair = smm_decode_fp8_pair<Type>(smm_field<16>(chunk.words, i / 2));
        }
        values[i] = pair.x, values[i + 1] = pair.y;
    }
}

/// Decodes a chunk of any type that has its width.
template <int Bits, int Elements>
SMM_DEVICE void smm_decode_chunk(smm_type type, const smm_chunk<Bits, Elements> &chunk, float (&values)[Elements]) {
    if constexpr (Bits == 4) {
        smm_decode_chunk<SMM_TYPE_E2M1>(chunk, values);
    } else if (type == (Bits == 8 ? SMM_TYPE_E4M3 : SMM_TYPE_F16)) {
        smm_decode_chunk<Bits == 8 ? SMM_TYPE_E4M3 : SMM_TYPE_F16>(chunk, values);
    } else {
        smm_decode_chunk<Bits == 8 ? SMM_TYPE_E5M2 : SMM_TYPE_BF16>(chunk, values);
    }
}

/// Two codes of 16 bits, the first in the low bits.
template <smm_type Type>
SMM_DEVICE uint32_t smm_encode_pair(float first, float second) {
    return Type == SMM_TYPE_BF16 ? smm_cvt_bf16x2(first, second) : smm_cvt_f16x2(first, second);
}

/// Four e4m3 codes as two pairs of f16. Naming the word's halves spares the shifts and masks between them.
SMM_DEVICE void smm_decode_e4m3_word(uint32_t codes, __half2 (&values)[2]) {
    uint32_t pairs[2];
#if __CUDA_ARCH__ >= 890
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high;}"
        : "=r"(pairs[0]), "=r"(pairs[1])
        : "r"(codes));
#else
    pairs[0] = smm_cvt_f16x2_e4m3x2(codes), pairs[1] = smm_cvt_f16x2_e4m3x2(codes >> 16);
#endif
    values[0] = smm_bit_cast<__half2>(pairs[0]), values[1] = smm_bit_cast<__half2>(pairs[1]);
}

/// Four FP8 codes, likewise.
template <smm_type Type>
SMM_DEVICE uint32_t smm_encode_fp8_word(const float *values) {
#if __CUDA_ARCH__ >= 890
#define SMM_CVT_WORD(type)                                                        \
    asm("{.reg .b16 low, high; cvt.rn.satfinite." type                            \
        "x2.f32 low, %2, %1;"                                                     \
        "cvt.rn.satfinite." type "x2.f32 high, %4, %3; mov.b32 %0, {low, high};}" \
        : "=r"(codes)                                                             \
        : "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]))
    uint32_t codes;
    if constexpr (Type == SMM_TYPE_E4M3) {
        SMM_CVT_WORD("e4m3");
    } else {
        SMM_CVT_WORD("e5m2");
    }
    return codes;
#undef SMM_CVT_WORD
#else
    return smm_encode(Type, values[0]) | smm_encode(Type, values[1]) << 8 | smm_encode(Type, values[2]) << 16 |
           smm_encode(Type, values[3]) << 24;
#endif
}

SMM_DEVICE uint32_t smm_encode_e4m3_word(const __half2 (&values)[2]) {
#if __CUDA_ARCH__ >= 890
    return smm_cvt_e4m3x4_f16x4(smm_bit_cast<uint32_t>(values[0]), smm_bit_cast<uint32_t>(values[1]));
#else
    const float wide[4] = {values[0].x, values[0].y, values[1].x, values[1].y};
    return smm_encode_fp8_word<SMM_TYPE_E4M3>(wide);
#endif
}

/// The magnitudes of two bf16 values, cut from f32 but made odd if that lost anything: a tie stays a tie, and no other
/// value becomes one.
SMM_DEVICE __nv_bfloat162 smm_odd_magnitudes(uint32_t kept, uint32_t lost) {
    return smm_bit_cast<__nv_bfloat162>((kept & 0x7FFF7FFFU) | __vminu2(lost, 0x00010001U));
}

/// Eight e2m1 codes, worked out two at a time in bf16. For a magnitude m the code is the least of 2m, m + 2, m/2 + 4
/// and 7, rounded to nearest even; adding 128 to each rounds it and leaves it in the low bits.
SMM_DEVICE uint32_t smm_encode_e2m1_word(const float *values) {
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

/// A NaN among `values` must come from arithmetic, which clears its sign.
template <smm_type Type, int Bits, int Elements>
SMM_DEVICE void smm_encode_chunk(const float (&values)[Elements], smm_chunk<Bits, Elements> &chunk) {
#pragma unroll
    for (int w = 0; w < chunk.word_count; w++) {
        const float *v = values + w * (32 / Bits);
        if constexpr (Bits == 32) {
            chunk.words[w] = __float_as_uint(v[0]);
        } else if constexpr (Bits == 16) {
            chunk.words[w] = smm_encode_pair<Type>(v[0], v[1]);
        } else if constexpr (Bits == 8) {
            chunk.words[w] = smm_encode_fp8_word<Type>(v);
        } else {
            chunk.words[w] = smm_encode_e2m1_word(v);
        }
    }
}

/// Encodes a chunk of any type that has its width.
template <int Bits, int Elements>
SMM_DEVICE void smm_encode_chunk(smm_type type, const float (&values)[Elements], smm_chunk<Bits, Elements> &chunk) {
    if constexpr (Bits == 4 || Bits == 32) {
        smm_encode_chunk<Bits == 4 ? SMM_TYPE_E2M1 : SMM_TYPE_F32>(values, chunk);
    } else if (type == (Bits == 8 ? SMM_TYPE_E4M3 : SMM_TYPE_F16)) {
        smm_encode_chunk<Bits == 8 ? SMM_TYPE_E4M3 : SMM_TYPE_F16>(values, chunk);
    } else {
        smm_encode_chunk<Bits == 8 ? SMM_TYPE_E5M2 : SMM_TYPE_BF16>(values, chunk);
    }
}

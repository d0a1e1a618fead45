// What AVX2 and AVX-512 share. Narrow floats are decoded by way of f16, which both convert in one instruction.
#ifndef SMM_CPU_TUNED_X86_H
#define SMM_CPU_TUNED_X86_H

#include <immintrin.h>

#include "cpu/tuned/vector.h"

// An e4m3's fields fit those of f16, whose exponent bias is larger by 8.
SPECIALISED float decode_shortfall(smm_type type) {
    return type == SMM_TYPE_E4M3 ? 256 : 1;
}

SPECIALISED __m256i e4m3_to_f16(__m128i codes) {
    // Sign extension leaves a copy of the sign in the exponent's top bit, which must be set for NaN alone. Adding 1 to
    // the magnitude carries into that bit for NaN alone, so the sum's bit turns the copy into just that.
    const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(codes), 7);
    const __m256i carried = _mm256_add_epi16(shifted, _mm256_set1_epi16(0x80));
    return _mm256_xor_si256(shifted, _mm256_and_si256(carried, _mm256_set1_epi16(0x4000)));
}

SPECIALISED __m128i spread_nibbles(__m128i pairs) {
    return _mm_and_si128(_mm_unpacklo_epi8(pairs, _mm_srli_epi16(pairs, 4)), _mm_set1_epi8(0xF));
}

SPECIALISED __m128i e2m1_to_e5m2(__m128i pairs) {
    static const uint8_t table[16] = {0x00, 0x38, 0x3C, 0x3E, 0x40, 0x42, 0x44, 0x46,
                                      0x80, 0xB8, 0xBC, 0xBE, 0xC0, 0xC2, 0xC4, 0xC6};
    return _mm_shuffle_epi8(_mm_loadu_si128((const void *)table), spread_nibbles(pairs));
}

SPECIALISED __m256i e5m2_to_f16(__m128i codes) {
    return _mm256_slli_epi16(_mm256_cvtepu8_epi16(codes), 8);
}

SPECIALISED __m128i load_run_as_i8(smm_type type, const void *codes) {
    return type == SMM_TYPE_I8 ? _mm_loadu_si128(codes)
                               : _mm_sub_epi8(spread_nibbles(_mm_loadl_epi64(codes)), _mm_set1_epi8(8));
}

/// A run of any type of float but bf16.
SPECIALISED __m256i load_run_as_f16(smm_type type, const void *codes) {
    switch (type) {
        case SMM_TYPE_E4M3:
            return e4m3_to_f16(_mm_loadu_si128(codes));
        case SMM_TYPE_E5M2:
            return e5m2_to_f16(_mm_loadu_si128(codes));
        case SMM_TYPE_E2M1:
            return e5m2_to_f16(e2m1_to_e5m2(_mm_loadl_epi64(codes)));
        case SMM_TYPE_F16:
            return _mm256_loadu_si256(codes);
        case SMM_TYPE_NONE:
        case SMM_TYPE_F32:
        case SMM_TYPE_BF16:
        case SMM_TYPE_E8M0:
        case SMM_TYPE_I8:
        case SMM_TYPE_I4:
            break;
    }
    __builtin_unreachable();
}

SPECIALISED void transpose_8x8(const float *from, int64_t from_stride, float *to, int64_t to_stride) {
    UNROLLED for (int64_t column = 0; column < 8; column += 4) {
        __m256 rows[4];
        UNROLLED for (int64_t i = 0; i < 4; i++) {
            rows[i] = _mm256_loadu2_m128(from + (i + 4) * from_stride + column, from + i * from_stride + column);
        }
        const __m256 low01 = _mm256_unpacklo_ps(rows[0], rows[1]);
        const __m256 low23 = _mm256_unpacklo_ps(rows[2], rows[3]);
        const __m256 high01 = _mm256_unpackhi_ps(rows[0], rows[1]);
        const __m256 high23 = _mm256_unpackhi_ps(rows[2], rows[3]);
        _mm256_storeu_ps(to + column * to_stride, _mm256_shuffle_ps(low01, low23, 0x44));
        _mm256_storeu_ps(to + (column + 1) * to_stride, _mm256_shuffle_ps(low01, low23, 0xEE));
        _mm256_storeu_ps(to + (column + 2) * to_stride, _mm256_shuffle_ps(high01, high23, 0x44));
        _mm256_storeu_ps(to + (column + 3) * to_stride, _mm256_shuffle_ps(high01, high23, 0xEE));
    }
}

#endif

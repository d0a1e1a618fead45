// One row of e4m3 or e2m1 times e2m1 weights, in integers, which takes AVX2 a quarter fewer instructions than f32.
//
// Each of A's elements is a whole number of 2^-9, cut into signed one-byte digits. Twice an e2m1 is a whole number too,
// and is raised by a bias because one factor of the instruction must be unsigned. A lane's sum of eight is exact.
#ifndef SMM_CPU_TUNED_AVX2_DIGITS_H
#define SMM_CPU_TUNED_AVX2_DIGITS_H

#include <immintrin.h>
#include <math.h>

#include "cpu/tuned/stream.h"

enum { A_UNITS = 512, B_UNITS = 2, B_BIAS = 12, DIGITS = 3, DIGIT_BITS = 7, CHUNK_BYTES = NIBBLE_CHUNK / 2 };

// NIBBLE_CHUNK elements of A. Lane i stands for elements 8i to 8i + 7.
typedef struct digit_chunk {
    int8_t digits[DIGITS][2][CHUNK_BYTES];  // The even elements meet B's low nibbles, and the odd ones its high ones.
    int32_t unbias[LANES];
    float scales[LANES];
} digit_chunk;

static bool can_use_digits(const smm_tile *tile) {
    return tile->segment.rows == 1 && tile->b.type == SMM_TYPE_E2M1 && tile->a.k_stride == 1 &&
           (tile->a.type == SMM_TYPE_E4M3 || tile->a.type == SMM_TYPE_E2M1) && has_whole_runs(&tile->a);
}

SPECIALISED __m256i load_bytes(const void *from) {
    return _mm256_loadu_si256(from);
}

// Adds to `sums` the products of A with B's unsigned low and high nibbles.
SPECIALISED __m256i add_digit_products(const digit_chunk *a, __m256i low, __m256i high, __m256i sums) {
    UNROLLED for (int digit = 0; digit < DIGITS; digit++) {
        const __m256i fours = _mm256_add_epi16(_mm256_maddubs_epi16(low, load_bytes(a->digits[digit][0])),
                                               _mm256_maddubs_epi16(high, load_bytes(a->digits[digit][1])));
        const __m256i weight = _mm256_set1_epi16((int16_t)(1 << digit * DIGIT_BITS));
        sums = _mm256_add_epi32(sums, _mm256_madd_epi16(fours, weight));
    }
    return sums;
}

SPECIALISED vector lane_scales(const float *run_scales) {
    const __m128 runs = _mm_loadu_ps(run_scales);
    return _mm256_permutevar_ps(_mm256_set_m128(runs, runs), _mm256_setr_epi32(0, 0, 1, 1, 2, 2, 3, 3));
}

static void cut_into_digits(smm_type type, const uint8_t *codes, const float *run_scales, digit_chunk *chunk) {
    float values[NIBBLE_CHUNK];
    WITH_ELEMENT_TYPE(type, decode_typed, codes, NIBBLE_CHUNK, NULL, NULL, values)
    int32_t has_nan = 0;
    int32_t wholes[NIBBLE_CHUNK];
    for (int i = 0; i < NIBBLE_CHUNK; i++) {
        has_nan |= isnan(values[i]);
        wholes[i] = (int32_t)(isnan(values[i]) ? 0 : values[i] * A_UNITS);
    }
    UNROLLED for (int digit = 0; digit < DIGITS; digit++) {
        const int32_t mask = digit < DIGITS - 1 ? (1 << DIGIT_BITS) - 1 : -1;  // The top digit keeps the sign.
        for (int64_t i = 0; i < CHUNK_BYTES; i++) {
            chunk->digits[digit][0][i] = (int8_t)(wholes[2 * i] >> digit * DIGIT_BITS & mask);
            chunk->digits[digit][1][i] = (int8_t)(wholes[2 * i + 1] >> digit * DIGIT_BITS & mask);
        }
    }
    const __m256i zero = _mm256_setzero_si256();
    const __m256i bias = _mm256_set1_epi8(B_BIAS);
    _mm256_storeu_si256((void *)chunk->unbias, _mm256_sub_epi32(zero, add_digit_products(chunk, bias, bias, zero)));
    store(chunk->scales, has_nan ? splat(NAN) : lane_scales(run_scales) / (float)(A_UNITS * B_UNITS));
}

SPECIALISED vector add_chunk(const digit_chunk *a, const uint8_t *codes, const float *run_scales, vector partial) {
    static const uint8_t biased[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    const __m256i table = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)biased));
    const __m256i nibble = _mm256_set1_epi8(0xF);
    const __m256i pairs = load_bytes(codes);
    const __m256i low = _mm256_shuffle_epi8(table, _mm256_and_si256(pairs, nibble));
    const __m256i high = _mm256_shuffle_epi8(table, _mm256_and_si256(_mm256_srli_epi16(pairs, 4), nibble));
    const vector sums = _mm256_cvtepi32_ps(add_digit_products(a, low, high, load_bytes(a->unbias)));
    return multiply_add(sums * load(a->scales), lane_scales(run_scales), partial);
}

static void add_digit_steps(const smm_tile *tile, const stream_span *span, stream_scratch *scratch) {
    const int64_t chunks = span->vectorised / NIBBLE_CHUNK;
    const int64_t chunk_runs = NIBBLE_CHUNK / RUN;
    digit_chunk a[SCALE_SPAN / NIBBLE_CHUNK] __attribute__((aligned(SMM_CACHE_LINE)));
    expand_scales(&tile->a, tile->first_row, span->k, span->vectorised, scratch->scales);
    for (int64_t i = 0; i < chunks; i++) {
        const uint8_t *codes = codes_at(&tile->a, tile->first_row, span->k + i * NIBBLE_CHUNK);
        cut_into_digits(tile->a.type, codes, scratch->scales + i * chunk_runs, &a[i]);
    }
    stream_column column = {.expanded = -1};
    for (int64_t index = 0; index < tile->columns; index++) {
        start_column(tile, span, index, scratch, &column);
        vector partial = splat(0);
        _Pragma("GCC unroll 2") for (int64_t i = 0; i < chunks; i++) {
            __builtin_prefetch(column.later_codes + i * CHUNK_BYTES, 0, 2);
            partial = add_chunk(&a[i], column.codes + i * CHUNK_BYTES, scratch->scales + i * chunk_runs, partial);
        }
        scratch->sums[0][index] += sum_lanes(partial);
    }
}

#endif

// The tuned kernel for AVX2 with FMA and F16C: 16 registers of 8 lanes.
enum { LANES = 8, TILE_ROWS = 6, PANEL_VECTORS = 2 };

#include "cpu/device.h"
#include "cpu/tuned/avx2_digits.h"
#include "cpu/tuned/body.h"
#include "cpu/tuned/x86.h"

SPECIALISED vector splat(float value) {
    return _mm256_set1_ps(value);
}

SPECIALISED vector multiply_add(vector a, vector b, vector sum) {
    return _mm256_fmadd_ps(a, b, sum);
}

SPECIALISED void decode_run(smm_type type, const uint8_t *codes, vector values[RUN_VECTORS]) {
    if (type == SMM_TYPE_BF16) {
        UNROLLED for (int64_t i = 0; i < RUN_VECTORS; i++) {
            const __m256i widened = _mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)(codes + 16 * i)));
            values[i] = _mm256_castsi256_ps(_mm256_slli_epi32(widened, 16));
        }
        return;
    }
    if (smm_type_is_in(type, SMM_TYPES_INTEGER)) {
        const __m128i bytes = load_run_as_i8(type, codes);
        const __m128i upper =
            type == SMM_TYPE_I8 ? _mm_loadl_epi64((const void *)(codes + 8)) : _mm_srli_si128(bytes, 8);
        values[0] = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bytes));
        values[1] = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(upper));
        return;
    }
    const __m256i halves = load_run_as_f16(type, codes);
    values[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
    values[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
}

// Looks up both bytes of each element's bf16. Unpacking them keeps each run within one half of a register.
SPECIALISED void decode_nibble_chunk(smm_type type, const uint8_t *codes, vector values[NIBBLE_CHUNK_VECTORS]) {
    static const uint8_t low_bytes[2][16] = {
        {0x00, 0x00, 0x80, 0xC0, 0x00, 0x40, 0x80, 0xC0, 0x00, 0x00, 0x80, 0xC0, 0x00, 0x40, 0x80, 0xC0},
        {0x00, 0xE0, 0xC0, 0xA0, 0x80, 0x40, 0x00, 0x80, 0x00, 0x80, 0x00, 0x40, 0x80, 0xA0, 0xC0, 0xE0}};
    static const uint8_t high_bytes[2][16] = {
        {0x00, 0x3F, 0x3F, 0x3F, 0x40, 0x40, 0x40, 0x40, 0x80, 0xBF, 0xBF, 0xBF, 0xC0, 0xC0, 0xC0, 0xC0},
        {0xC1, 0xC0, 0xC0, 0xC0, 0xC0, 0xC0, 0xC0, 0xBF, 0x00, 0x3F, 0x40, 0x40, 0x40, 0x40, 0x40, 0x40}};
    const bool is_i4 = type == SMM_TYPE_I4;
    const __m256i low_table = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)low_bytes[is_i4]));
    const __m256i high_table = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)high_bytes[is_i4]));
    const __m256i pairs = _mm256_loadu_si256((const void *)codes);
    UNROLLED for (int64_t nibble = 0; nibble < 2; nibble++) {
        const __m256i indices = _mm256_and_si256(nibble ? _mm256_srli_epi16(pairs, 4) : pairs, _mm256_set1_epi8(0xF));
        const __m256i low = _mm256_shuffle_epi8(low_table, indices);
        const __m256i high = _mm256_shuffle_epi8(high_table, indices);
        UNROLLED for (int64_t run = 0; run < 2; run++) {
            const __m256i words = run ? _mm256_unpackhi_epi8(low, high) : _mm256_unpacklo_epi8(low, high);
            values[4 * nibble + run] = _mm256_castsi256_ps(_mm256_slli_epi32(words, 16));
            values[4 * nibble + 2 + run] = _mm256_castsi256_ps(_mm256_and_si256(words, _mm256_set1_epi32(~0xFFFF)));
        }
    }
}

SPECIALISED vector nibble_chunk_scales(const float *scales, int64_t parity) {
    return _mm256_blend_ps(splat(scales[parity]), splat(scales[parity + 2]), 0xF0);
}

SPECIALISED int nibble_chunk_element(int index, int lane) {
    const int run = lane / 4 * 2 + index % 2;
    const int byte = lane % 4 * 2 + index / 2 % 2;
    return run * RUN + byte * 2 + index / 4;
}

static stream_steps choose_steps(const smm_tile *tile) {
    return can_use_digits(tile) ? add_digit_steps : add_steps;
}

const smm_cpu_kernel smm_cpu_avx2_kernel = TUNED_KERNEL("cpu_avx2", "AVX2", smm_cpu_has_avx2);

// The tuned kernel for AVX-512: 32 registers of 16 lanes.
enum { LANES = 16, TILE_ROWS = 12, PANEL_VECTORS = 2 };

#include "cpu/device.h"
#include "cpu/tuned/body.h"
#include "cpu/tuned/x86.h"

SPECIALISED vector splat(float value) {
    return _mm512_set1_ps(value);
}

SPECIALISED vector multiply_add(vector a, vector b, vector sum) {
    return _mm512_fmadd_ps(a, b, sum);
}

SPECIALISED void decode_run(smm_type type, const uint8_t *codes, vector values[RUN_VECTORS]) {
    if (type == SMM_TYPE_BF16) {
        const __m512i widened = _mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)codes));
        values[0] = _mm512_castsi512_ps(_mm512_slli_epi32(widened, 16));
        return;
    }
    if (smm_type_is_in(type, SMM_TYPES_INTEGER)) {
        values[0] = _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load_run_as_i8(type, codes)));
        return;
    }
    values[0] = _mm512_cvtph_ps(load_run_as_f16(type, codes));
}

// Each lane holds eight elements of one run, and a permute looks up the lowest four bits of each lane.
SPECIALISED void decode_nibble_chunk(smm_type type, const uint8_t *codes, vector values[NIBBLE_CHUNK_VECTORS]) {
    const vector e2m1 = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6, -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};
    const vector i4 = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
    const vector table = type == SMM_TYPE_I4 ? i4 : e2m1;
    __m512i nibbles = _mm512_loadu_si512(codes);
    UNROLLED for (int i = 0; i < NIBBLE_CHUNK_VECTORS; i++) {
        values[i] = _mm512_permutexvar_ps(nibbles, table);
        nibbles = _mm512_srli_epi32(nibbles, 4);
    }
}

SPECIALISED vector nibble_chunk_scales(const float *scales, int64_t parity) {
    (void)parity;
    const __m512i lane_runs = _mm512_setr_epi32(0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7);
    return _mm512_permutexvar_ps(lane_runs, _mm512_castps256_ps512(_mm256_loadu_ps(scales)));
}

SPECIALISED int nibble_chunk_element(int index, int lane) {
    return lane * NIBBLE_CHUNK_VECTORS + index;
}

static stream_steps choose_steps(const smm_tile *tile) {
    (void)tile;
    return add_steps;
}

const smm_cpu_kernel smm_cpu_avx512_kernel = TUNED_KERNEL("cpu_avx512", "AVX-512", smm_cpu_has_avx512);

// The tuned kernel for any processor. The compiler maps its vectors to SSE2, NEON or scalars.
enum { LANES = 4, TILE_ROWS = 2, PANEL_VECTORS = 4 };

#include "cpu/device.h"
#include "cpu/tuned/body.h"

// The value of every code, filled as the library loads.
static float e4m3_values[256];
static float e5m2_values[256];
static float i8_values[256];
static float e2m1_pairs[256][2];
static float i4_pairs[256][2];

__attribute__((constructor)) static void fill_tables(void) {
    for (uint32_t code = 0; code < 256; code++) {
        e4m3_values[code] = smm_decode_e4m3(code);
        e5m2_values[code] = smm_decode_e5m2(code);
        i8_values[code] = smm_decode_i8(code);
        i4_pairs[code][0] = smm_decode_i4(code & 0xF);
        i4_pairs[code][1] = smm_decode_i4(code >> 4);
        e2m1_pairs[code][0] = smm_decode_e2m1(code & 0xF);
        e2m1_pairs[code][1] = smm_decode_e2m1(code >> 4);
    }
}

SPECIALISED vector splat(float value) {
    return (vector){value, value, value, value};
}

SPECIALISED vector multiply_add(vector a, vector b, vector sum) {
    return a * b + sum;
}

static vector decode_f16_vector(const uint16_t *codes) {
    return (vector){smm_decode_f16(codes[0]), smm_decode_f16(codes[1]), smm_decode_f16(codes[2]),
                    smm_decode_f16(codes[3])};
}

SPECIALISED vector decode_vector(smm_type type, const uint8_t *codes) {
    if (smm_type_is_4_bit(type)) {
        const float *first = (type == SMM_TYPE_I4 ? i4_pairs : e2m1_pairs)[codes[0]];
        const float *second = (type == SMM_TYPE_I4 ? i4_pairs : e2m1_pairs)[codes[1]];
        return (vector){first[0], first[1], second[0], second[1]};
    }
    if (smm_type_bits(type) == 8) {
        const float *floats = type == SMM_TYPE_E4M3 ? e4m3_values : e5m2_values;
        const float *table = type == SMM_TYPE_I8 ? i8_values : floats;
        return (vector){table[codes[0]], table[codes[1]], table[codes[2]], table[codes[3]]};
    }
    uint16_t wide[LANES];
    memcpy(wide, codes, sizeof wide);
    if (type == SMM_TYPE_F16) {
        return decode_f16_vector(wide);
    }
    return (vector){smm_decode_bf16(wide[0]), smm_decode_bf16(wide[1]), smm_decode_bf16(wide[2]),
                    smm_decode_bf16(wide[3])};
}

SPECIALISED void decode_run(smm_type type, const uint8_t *codes, vector values[RUN_VECTORS]) {
    UNROLLED for (int64_t i = 0; i < RUN_VECTORS; i++) {
        values[i] = decode_vector(type, codes + smm_type_bytes(type, i * LANES));
    }
}

SPECIALISED float decode_shortfall(smm_type type) {
    (void)type;
    return 1;
}

SPECIALISED void decode_nibble_chunk(smm_type type, const uint8_t *codes, vector values[NIBBLE_CHUNK_VECTORS]) {
    UNROLLED for (int64_t i = 0; i < NIBBLE_CHUNK_VECTORS; i++) {
        values[i] = decode_vector(type, codes + nibble_chunk_element((int)i, 0) / 2);
    }
}

SPECIALISED vector nibble_chunk_scales(const float *scales, int64_t parity) {
    return splat(scales[parity]);
}

SPECIALISED int nibble_chunk_element(int index, int lane) {
    return index % 2 * RUN + index / 2 * LANES + lane;
}

SPECIALISED void transpose_8x8(const float *from, int64_t from_stride, float *to, int64_t to_stride) {
    for (int64_t row = 0; row < 8; row++) {
        for (int64_t column = 0; column < 8; column++) {
            to[row * to_stride + column] = from[column * from_stride + row];
        }
    }
}

static stream_steps choose_steps(const smm_tile *tile) {
    (void)tile;
    return add_steps;
}

const smm_cpu_kernel smm_cpu_plain_kernel = TUNED_KERNEL("cpu_plain", "plain C", smm_cpu_has_baseline);

// The tuned kernels are one body, compiled once for each instruction set. A set's source file defines LANES, TILE_ROWS
// and PANEL_VECTORS, includes cpu/tuned/body.h, and defines the functions declared here.
#ifndef SMM_CPU_TUNED_VECTOR_H
#define SMM_CPU_TUNED_VECTOR_H

#include "cpu/tile.h"

// For functions whose types and loop counts must become constants in each caller.
#define SPECIALISED static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float vector __attribute__((vector_size(LANES * sizeof(float))));

enum {
    RUN = 16,  // Elements along K that always share a scale.
    RUN_VECTORS = RUN / LANES,
    NIBBLE_CHUNK_VECTORS = 8,  // One load of 4-bit elements fills this many vectors.
    NIBBLE_CHUNK = NIBBLE_CHUNK_VECTORS * LANES,
};

SPECIALISED vector splat(float value);
SPECIALISED vector multiply_add(vector a, vector b, vector sum);

/// Decodes RUN elements, each exactly, but divided by decode_shortfall(type).
SPECIALISED void decode_run(smm_type type, const uint8_t *codes, vector values[RUN_VECTORS]);
SPECIALISED float decode_shortfall(smm_type type);

/// Decodes NIBBLE_CHUNK elements exactly, in whatever order is quickest, so long as the even vectors share one vector
/// of scales and the odd ones another.
SPECIALISED void decode_nibble_chunk(smm_type type, const uint8_t *codes, vector values[NIBBLE_CHUNK_VECTORS]);

/// Those scales, for `parity` 0 or 1, from the scales of the chunk's runs.
SPECIALISED vector nibble_chunk_scales(const float *scales, int64_t parity);

/// Which element of the chunk lands in lane `lane` of vector `index`.
SPECIALISED int nibble_chunk_element(int index, int lane);

SPECIALISED void transpose_8x8(const float *from, int64_t from_stride, float *to, int64_t to_stride);

SPECIALISED vector load(const float *from) {
    vector value;
    memcpy(&value, from, sizeof value);
    return value;
}

SPECIALISED void store(float *to, vector value) {
    memcpy(to, &value, sizeof value);
}

#endif

// What both kernels of SMM_PREPASS_WIDEN share.
#pragma once

#include "cuda/convert/device/chunk.cuh"

constexpr int widened_elements = 8;

/// Writes the even elements and then the odd ones, each times `scale`.
SMM_DEVICE void smm_store_widened(char *target, const float (&values)[widened_elements], float scale) {
    uint32_t words[widened_elements];
#pragma unroll
    for (int i = 0; i < widened_elements; i++) {
        words[i % 2 * 4 + i / 2] = __float_as_uint(values[i] * scale);
    }
    smm_store_vectors(target, words);
}

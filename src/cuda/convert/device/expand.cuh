// What both kernels of SMM_PREPASS_EXPAND share.
#pragma once

#include "cuda/convert/device/tiles.cuh"
#include "cuda/device/decode/f16.cuh"

/// Word i of thread q becomes word q of thread i, within each four threads that lie `spacing` apart.
SMM_DEVICE void smm_transpose_quad(uint32_t (&words)[4], int spacing) {
#pragma unroll
    for (int distance = 1; distance <= 2; distance *= 2) {
        const bool is_upper = threadIdx.x & (distance * spacing);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if (!(i & distance)) {
                const uint32_t sent = is_upper ? words[i] : words[i | distance];
                const uint32_t received = __shfl_xor_sync(smm_all_lanes, sent, distance * spacing);
                words[i] = is_upper ? received : words[i];
                words[i | distance] = is_upper ? words[i | distance] : received;
            }
        }
    }
}

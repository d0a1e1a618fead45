// What both kernels of SMM_PREPASS_EXPAND share.
#pragma once

#include "cuda/convert/device/tiles.cuh"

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

/// Cuts a value from f16 to bf16, and leaves what was cut off in `value`.
SMM_DEVICE float smm_cut_off(float &value) {
    const float cut = __uint_as_float(__float_as_uint(value) & 0xFFFF0000U);
    value = fabsf(cut) <= FLT_MAX ? value - cut : 0.0F;
    return cut;
}

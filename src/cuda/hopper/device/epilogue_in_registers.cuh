// The part of the epilogue that precedes a store by TMA. It works on the sums where they lie, with the same steps as
// smm_finish_run(), and is several times quicker than passing them through shared memory.
#pragma once

#include "cuda/device/epilogue.cuh"
#include "cuda/hopper/device/shared_memory.cuh"

template <typename Function>
static __device__ __forceinline__ void smm_for_sums(Sums &sums, Function function) {
#pragma unroll
    for (auto &slab : sums) {
        smm_for_run(slab, function);
    }
}

/// The bias is the same for all rows, and its columns are neighbours.
static __device__ __forceinline__ void smm_add_bias(const smm_epilogue &epilogue, const Work &work, Sums &sums) {
    const smm_epilogue_input &bias = epilogue.bias;
    const int bytes = bias.type == SMM_TYPE_F32 ? 4 : 2;
    const int first = work.column + smm_lane() % 4 * 2;
    const char *start = static_cast<const char *>(bias.data) + (work.group * bias.group_stride + first) * bytes;
#pragma unroll
    for (int i = 0; i < kWidth / 4; i++) {
        const int column = i / 2 * 8 + i % 2;
        uint32_t code = 0;
        if (column < epilogue.n - first) {
            code = bytes == 4 ? reinterpret_cast<const uint32_t *>(start)[column]
                              : reinterpret_cast<const uint16_t *>(start)[column];
        }
        const float value = smm_widen(bias.type, code);
#pragma unroll
        for (int j = 0; j < 2 * kSlabs; j++) {
            float &sum = sums[j / 2][i / 2 * 4 + j % 2 * 2 + i % 2];
            sum = __fadd_rn(sum, value);
        }
    }
}

static __device__ __forceinline__ void smm_finish_in_registers(const smm_epilogue &epilogue, const Work &work,
                                                               float factor, Sums &sums) {
    if (factor != 1.0F) {
        smm_for_sums(sums, [factor](float sum) { return __fmul_rn(sum, factor); });
    }
    if constexpr (smm_hopper_activates_in_registers(kLoop, kTileM, kTileN)) {
        if (epilogue.bias.data != nullptr) {
            smm_add_bias(epilogue, work, sums);
        }
        smm_with_plain_activation(epilogue.activation, [&](auto function) { smm_for_sums(sums, function); });
    }
}

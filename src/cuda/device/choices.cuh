// Reading a router's choices. No load goes through L1, which may hold a read from before they were written.
#pragma once

#include "core/moe_choices.h"
#include "cuda/device/ptx/convert.cuh"

constexpr uint32_t kNoExpert = 0xFFFFFFFF;

static __device__ __forceinline__ const char *smm_id_address(const smm_moe_choices &choices, uint32_t route) {
    return static_cast<const char *>(choices.ids) + (route << (choices.ids_are_64_bit ? 3 : 2));
}

/// The experts of `kCount` routes that lie `stride` apart, or kNoExpert. All their loads are in flight together.
template <int kCount>
static __device__ __forceinline__ void smm_find_experts(const smm_moe_choices &choices, uint32_t first, uint32_t stride,
                                                        uint32_t end, uint32_t (&experts)[kCount]) {
    uint32_t high_words[kCount];
#pragma unroll
    for (int i = 0; i < kCount; i++) {
        const uint32_t route = first + i * stride;
        const auto *id = reinterpret_cast<const uint32_t *>(smm_id_address(choices, route));
        experts[i] = route < end ? __ldcg(id) : kNoExpert;
        high_words[i] = route < end && choices.ids_are_64_bit ? __ldcg(id + 1) : 0;
    }
#pragma unroll
    for (int i = 0; i < kCount; i++) {
        const bool is_named = high_words[i] == 0 && experts[i] < choices.id_count;
        experts[i] = is_named ? experts[i] : kNoExpert;
        if (is_named && choices.expert_map != nullptr) {
            experts[i] = __ldcg(choices.expert_map + experts[i]);
        }
    }
#pragma unroll
    for (uint32_t &expert : experts) {
        expert = expert < choices.experts ? expert : kNoExpert;
    }
}

static __device__ __forceinline__ const char *smm_weight_address(const smm_moe_choices &choices, uint32_t route) {
    return static_cast<const char *>(choices.weights) + (route << (choices.weights_type == SMM_TYPE_F32 ? 2 : 1));
}

/// The code of a route's weight, for smm_widen_weight().
static __device__ __forceinline__ uint32_t smm_load_weight(const smm_moe_choices &choices, uint32_t route) {
    const char *address = smm_weight_address(choices, route);
    return choices.weights_type == SMM_TYPE_F32 ? __ldcg(reinterpret_cast<const uint32_t *>(address))
                                                : __ldcg(reinterpret_cast<const uint16_t *>(address));
}

static __device__ __forceinline__ float smm_widen_weight(const smm_moe_choices &choices, uint32_t code) {
    return choices.weights_type == SMM_TYPE_F16
               ? smm_cvt_f32_f16(code)
               : __uint_as_float(code << (choices.weights_type == SMM_TYPE_BF16 ? 16 : 0));
}

// What a kernel with an smm_routing is told. Plain C, shared by host and device code.
#ifndef SMM_CUDA_DEVICE_ROUTED_ROWS_H
#define SMM_CUDA_DEVICE_ROUTED_ROWS_H

#include "core/formats.h"
#include "core/moe_choices.h"

typedef struct smm_routed_rows {
    smm_moe_choices choices;
    uint32_t top_k_reciprocal;  ///< 2^16 over that, rounded up.
    uint32_t lane_words;        ///< See RoutedScheduler.
} smm_routed_rows;

SMM_INLINE uint32_t smm_routed_lane_words(int64_t experts) {
    return (uint32_t)smm_ceil_div(experts, 64);
}

SMM_INLINE smm_routed_rows smm_routed_rows_of(const smm_moe_choices *choices) {
    const smm_routed_rows rows = {*choices, (uint32_t)smm_ceil_div(1 << 16, choices->top_k),
                                  smm_routed_lane_words(choices->experts)};
    return rows;
}

#endif

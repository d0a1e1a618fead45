// The steps of a mixture-of-experts layer that are not products, which each back end carries out. Plain C, shared by
// host and device code.
//
// The products work on rows, one for each route that names an expert here. Rows are sorted by expert, and then by
// route.
#ifndef SMM_CORE_MOE_STEPS_H
#define SMM_CORE_MOE_STEPS_H

#include "core/expansion.h"
#include "core/moe_choices.h"
#include "core/scaling.h"

/// Rows in the workspace start this many bytes apart, or a multiple, so that any of them ends in a whole vector.
enum { SMM_MOE_ROW_PITCH = 32 };

/// A matrix whose columns are contiguous.
typedef struct smm_moe_rows {
    char *data;
    int64_t row_bytes;
    smm_type type;
    smm_expansion expansion;  ///< Only for the target of a move on a GPU, whose source is 16-bit or FP8.
} smm_moe_rows;

/// How rows of `k` elements reach a product. They are copied with their scales or, where the types differ, quantised:
/// to FP8, or on a GPU from bf16 to f16.
typedef struct smm_moe_move {
    smm_moe_rows source;
    smm_moe_rows target;
    smm_moe_rows scales;  ///< Of the target: `scale_count` in a row, which is 0 if all rows share one.
    int32_t k;
    int32_t scale_count;
    smm_scale_rule rule;        ///< Of quantising. It finds one scale for the row, or for each SMM_D_SCALE_BLOCK.
    const void *source_scales;  ///< Those to copy, or the one f32 that is given for quantising; NULL stands for 1.
    smm_scales source_layout;
    int32_t first_token;  ///< The row of `source_scales` that belongs to the first of `source`.
} smm_moe_move;

/// Sorts the routes, and moves each token to all of its rows. With `choices.row_tokens`, which only a GPU takes, just
/// its scales go there. Its elements stay where they are or, if they are quantised, go to the same row of the target.
typedef struct smm_moe_gather {
    smm_moe_move move;
    smm_moe_choices choices;
    int32_t *offsets;     ///< Receives each expert's first row, and then the count of rows.
    float *row_weights;   ///< With weights on the input, it receives each row's.
    int32_t zeroed_rows;  ///< Rows below this that belong to no route become zeros, and so do their scales.
} smm_moe_gather;

/// Replaces the gates with the hidden values, where separate products have made them and their partners.
typedef struct smm_moe_gate {
    smm_moe_rows gates;
    const char *partners;  ///< Laid out as the gates are.
    const int32_t *row_count;
    int32_t most_rows;
    int32_t columns;
    smm_activation activation;
    float gate_limit;
} smm_moe_gate;

/// Quantises the hidden values, row for row.
typedef struct smm_moe_quantize {
    smm_moe_move move;
    const int32_t *row_count;
    int32_t most_rows;
} smm_moe_quantize;

/// Sums each token's rows, by one fmaf() for each route in turn.
typedef struct smm_moe_sum {
    smm_moe_rows source;
    smm_moe_rows target;
    const smm_moe_route *routes;
    const float *row_scales;  ///< Powers of two that the rows still lack, or NULL. Only a GPU takes them.
    int32_t tokens;
    int32_t top_k;
    int32_t columns;
} smm_moe_sum;

/// Where a move finds a token's scale number `index`, in elements.
SMM_INLINE int64_t smm_moe_source_scale(const smm_moe_move *move, int32_t token, int32_t index) {
    const uint32_t row_block = (uint32_t)(move->first_token + token) / (uint32_t)move->source_layout.block_rows;
    return smm_scale_offset(&move->source_layout, move->scale_count, row_block, index);
}

/// Naming the choices lets the compiler drop the code of all others.
SMM_INLINE smm_scaling smm_moe_scaling(const smm_moe_move *move) {
    const smm_type type = move->target.type;
    return smm_scaling_of_result(type == SMM_TYPE_E4M3  ? SMM_TYPE_E4M3
                                 : type == SMM_TYPE_F16 ? SMM_TYPE_F16
                                                        : SMM_TYPE_E5M2,
                                 move->rule == SMM_SCALE_POW2 ? SMM_SCALE_POW2 : SMM_SCALE_AMAX);
}

#ifndef __CUDACC__

/// Where a step runs.
typedef struct smm_moe_place {
    const smm_device *device;
    int32_t sm_limit;
    void *stream;
} smm_moe_place;

/// Each takes one launch on a GPU.
typedef struct smm_moe_steps {
    smm_status (*gather)(const smm_moe_gather *gather, const smm_moe_place *place);
    smm_status (*gate)(const smm_moe_gate *gate, const smm_moe_place *place);
    smm_status (*quantize)(const smm_moe_quantize *quantize, const smm_moe_place *place);
    smm_status (*sum)(const smm_moe_sum *sum, const smm_moe_place *place);
} smm_moe_steps;

extern const smm_moe_steps smm_cpu_moe_steps;
extern const smm_moe_steps smm_cuda_moe_steps;  // Linked only where SMM_WITH_CUDA is defined.

#endif

#endif

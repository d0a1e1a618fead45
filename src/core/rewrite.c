#include "core/rewrite.h"

#include "core/backend.h"

static const smm_scales no_scales = {.block_rows = SMM_WHOLE_AXIS, .block_k = SMM_WHOLE_AXIS};

static size_t aligned_bytes(smm_type type, int64_t count) {
    return (size_t)smm_round_up(smm_type_bytes(type, count), SMM_REWRITE_ALIGNMENT);
}

static size_t lay_out_data(const smm_conversion *conversion, bool has_group_axis, smm_operand *result) {
    int64_t columns = smm_max(conversion->k, 1);
    if (conversion->kind == SMM_CONVERSION_EXPAND) {
        columns = smm_round_up(columns, SMM_EXPAND_RUN) * (result->type == SMM_TYPE_F16 ? 2 : 1);
        result->type = SMM_TYPE_BF16;
    } else if (conversion->kind == SMM_CONVERSION_FOLD) {
        columns = smm_round_up(columns, SMM_FOLD_RUN);
        columns += columns / SMM_FOLD_CHUNK;
        result->type = SMM_TYPE_E4M3;
    } else if (conversion->kind == SMM_CONVERSION_QUANTIZE) {
        result->type = result->cast_type;
        result->cast_type = SMM_TYPE_NONE;
        result->cast_rule = SMM_SCALE_GIVEN;
    }
    result->row_order = SMM_ROWS_IN_ORDER;
    result->alignment = SMM_REWRITE_ALIGNMENT;
    result->k_stride = 1;
    result->row_stride = smm_round_up(columns, smm_max(1, smm_type_count(result->type, SMM_REWRITE_ALIGNMENT)));
    result->group_stride = has_group_axis ? result->row_stride * conversion->rows : 0;
    return conversion->k ? aligned_bytes(result->type, result->row_stride * conversion->rows * conversion->groups) : 0;
}

// Packs the scales, keeping a tiled layout as it is.
static size_t lay_out_scales(const smm_conversion *conversion, bool has_group_axis, smm_operand *result) {
    smm_scales *scales = &result->scales;
    const int64_t row_blocks = smm_ceil_div(conversion->rows, scales->block_rows);
    const int64_t k_blocks = smm_ceil_div(conversion->k, scales->block_k);
    int64_t count = row_blocks * k_blocks;
    if (scales->layout == SMM_SCALES_STRIDED) {
        scales->k_stride = k_blocks > 1;
        scales->row_stride = row_blocks > 1 ? k_blocks : 0;
    } else {
        count = smm_round_up(conversion->rows, 128) * smm_round_up(k_blocks, 4);
    }
    scales->group_stride = has_group_axis ? count : 0;
    result->scales_alignment = SMM_REWRITE_ALIGNMENT;
    return aligned_bytes(scales->type, count * conversion->groups);
}

void smm_rewrite_describe(const smm_gemm_desc *desc, const smm_operand *operand, smm_conversion_kind kind,
                          smm_rewrite *rewrite) {
    const bool is_a = operand == &desc->a;
    const bool has_group_axis = is_a ? smm_a_has_group_axis(desc->grouping) : smm_b_has_group_axis(desc->grouping);
    *rewrite = (smm_rewrite){.result = *operand};
    smm_operand *result = &rewrite->result;
    smm_conversion *elements = &rewrite->elements;
    *elements = (smm_conversion){
        .kind = kind,
        .groups = has_group_axis ? (int32_t)desc->groups : 1,
        .rows = (int32_t)(is_a ? desc->m : desc->n),
        .k = (int32_t)desc->k,
        .grouping = !is_a && desc->grouping == SMM_GROUPING_MASKED ? SMM_GROUPING_BATCHED : desc->grouping,
        .counted_groups = (int32_t)desc->groups,
        .group_alignment = desc->group_alignment,
        .sm_limit = desc->sm_limit,
        .scaling = smm_scaling_of(operand, operand->cast_type, operand->cast_rule, 0),
        .compute_global_scale = is_a && kind == SMM_CONVERSION_QUANTIZE && desc->a_computes_global_scale,
        .owns_padding = true,
        .from.layout = *operand};
    smm_count_blocks(elements, &operand->scales);
    rewrite->data_bytes = lay_out_data(elements, has_group_axis, result);

    const bool computes_scales = kind == SMM_CONVERSION_QUANTIZE && operand->cast_rule != SMM_SCALE_GIVEN;
    const bool moves_scales = operand->row_order == SMM_ROWS_SHUFFLED && operand->scales.block_rows == 1 &&
                              operand->cast_rule == SMM_SCALE_GIVEN;
    if (kind == SMM_CONVERSION_EXPAND && smm_type_is_in(operand->scales.type, SMM_TYPES_BYTE_SCALES)) {
        result->scales = no_scales;
    } else if (kind == SMM_CONVERSION_EXPAND) {
        elements->from.layout.scales = no_scales;
    } else if (kind == SMM_CONVERSION_FOLD) {
        result->scales = (smm_scales){.type = SMM_TYPE_F32, .block_rows = 1, .block_k = SMM_WHOLE_AXIS};
        rewrite->scales_bytes = lay_out_scales(elements, has_group_axis, result);
    } else if (computes_scales || moves_scales) {
        rewrite->scales_bytes = lay_out_scales(elements, has_group_axis, result);
    }
    if (elements->compute_global_scale) {
        rewrite->global_scale_offset = rewrite->scales_bytes;
        rewrite->scales_bytes += aligned_bytes(SMM_TYPE_F32, smm_max(elements->groups, 1));
    }
    elements->to.layout = *result;
    if (moves_scales) {
        rewrite->scales = *elements;
        rewrite->scales.kind = SMM_CONVERSION_COPY;
        rewrite->scales.to.layout.type = SMM_TYPE_NONE;
    }
    if (kind != SMM_CONVERSION_QUANTIZE) {
        elements->to.layout.scales = no_scales;
    }
}

void smm_rewrite_bind(smm_rewrite *rewrite, const int32_t *counts, void *data, void *scales,
                      smm_operand_args *operand) {
    void *result_scales = rewrite->scales_bytes ? scales : (void *)operand->scales;
    if (rewrite->elements.compute_global_scale) {
        operand->global_scale = (const float *)((char *)scales + rewrite->global_scale_offset);
    }
    smm_conversion *conversions[] = {&rewrite->elements, &rewrite->scales};
    for (int i = 0; i < 2; i++) {
        smm_conversion *conversion = conversions[i];
        conversion->counts = counts;
        conversion->from.data = (void *)operand->data;
        conversion->from.scales = (void *)operand->scales;
        conversion->to.data = data;
        conversion->to.scales = result_scales;
        conversion->to.global_scale = (float *)operand->global_scale;
    }
    operand->data = data;
    operand->scales = result_scales;
}

#include "core/descriptor.h"

#include "core/checks.h"
#include "core/features.h"
#include "core/pack.h"
#include "core/scaling.h"

enum { DEFAULT_GROUP_ALIGNMENT = 128 };

static smm_status resolve_sizes(smm_gemm_desc *desc) {
    SMM_TRY(smm_check_range("", "m", desc->m, 0, INT32_MAX));
    SMM_TRY(smm_check_range("", "n", desc->n, 0, INT32_MAX));
    SMM_TRY(smm_check_range("", "k", desc->k, 0, INT32_MAX));
    SMM_TRY(smm_check_range("", "groups", desc->groups, 0, INT32_MAX));
    SMM_TRY(smm_check_range("", "grouping", desc->grouping, 0, SMM_LAST_GROUPING));
    SMM_TRY(smm_check_range("", "group_alignment", desc->group_alignment, 0, INT32_MAX));
    if (desc->grouping == SMM_GROUPING_DENSE) {
        if (desc->groups > 1) {
            return smm_fail(SMM_ERROR_INVALID, "groups is %" PRId64 " but must be 0 or 1 when the grouping is dense",
                            desc->groups);
        }
        desc->groups = 1;
    }
    if (desc->group_alignment == 0) {
        desc->group_alignment = DEFAULT_GROUP_ALIGNMENT;
    }
    return SMM_OK;
}

static smm_status resolve_options(smm_gemm_desc *desc) {
    SMM_TRY(smm_check_range("", "sm_limit", desc->sm_limit, 0, INT32_MAX));
    SMM_TRY(smm_check_range("", "expected_rows", desc->expected_rows, 0, INT64_MAX));
    desc->expected_rows = smm_min(desc->expected_rows, desc->m);
    if (desc->zero_unused_rows && desc->grouping != SMM_GROUPING_OFFSETS &&
        desc->grouping != SMM_GROUPING_ALIGNED_ENDS && desc->grouping != SMM_GROUPING_ROW_INDEX) {
        return smm_fail(SMM_ERROR_INVALID,
                        "zero_unused_rows is set but needs grouping by offsets, aligned ends or row index, not %d",
                        (int)desc->grouping);
    }
    return SMM_OK;
}

static smm_status check_packed_groups(const char *owner, const smm_gemm_desc *desc, const smm_operand *operand) {
    if (operand->row_stride || operand->k_stride || operand->group_stride) {
        return smm_fail(SMM_ERROR_INVALID,
                        "%srow_stride, k_stride and group_stride are %" PRId64 ", %" PRId64 " and %" PRId64
                        " but must be 0 when groups are packed along K",
                        owner, operand->row_stride, operand->k_stride, operand->group_stride);
    }
    if ((smm_type_is_4_bit(operand->type) || smm_type_is_4_bit(operand->cast_type)) && desc->group_alignment % 2) {
        return smm_fail(SMM_ERROR_INVALID, "group_alignment is %d but must be even for 4-bit groups packed along K",
                        desc->group_alignment);
    }
    return SMM_OK;
}

static smm_status check_cast_of_a(const smm_gemm_desc *desc) {
    const smm_operand *a = &desc->a;
    if (desc->a_computes_global_scale &&
        (a->cast_rule == SMM_SCALE_GIVEN || a->global_scale == SMM_GLOBAL_SCALE_NONE)) {
        return smm_fail(SMM_ERROR_INVALID,
                        "a_computes_global_scale is set, so a.cast_rule and a.global_scale must not be 0, but they are "
                        "%d and %d",
                        (int)a->cast_rule, (int)a->global_scale);
    }
    if (desc->batch_invariant && a->cast_rule != SMM_SCALE_GIVEN &&
        (a->scales.block_rows != 1 || desc->a_computes_global_scale)) {
        return smm_fail(SMM_ERROR_INVALID,
                        "batch_invariant is set, but the cast of a finds %s over several rows, which makes each depend "
                        "on the others; give that scale, or use a format with scales for each row",
                        desc->a_computes_global_scale ? "its global scale" : "a scale");
    }
    return SMM_OK;
}

static smm_status resolve_b(smm_gemm_desc *desc, smm_operand_footprints *footprints) {
    if (desc->b.scales.layout == SMM_SCALES_TILED_128X4_PER_GROUP) {
        return smm_fail(SMM_ERROR_INVALID, "b.scales.layout is tiled per group, which is for a only");
    }
    const smm_shape b = {.rows = desc->n,
                         .columns = desc->k,
                         .groups = desc->groups,
                         .has_group_axis = smm_b_has_group_axis(desc->grouping),
                         .zero_strides_repeat = desc->zero_strides_repeat};
    SMM_TRY(smm_operand_resolve("b.", b, &desc->b, footprints));
    return smm_zero_points_resolve("b_zero_points.", b, &desc->b, &desc->b_zero_points, &footprints->zero_points);
}

static smm_status resolve_operands(smm_gemm_desc *desc, smm_gemm_footprints *footprints) {
    if (desc->a.row_order == SMM_ROWS_SHUFFLED) {
        return smm_fail(SMM_ERROR_INVALID, "a.row_order is shuffled, which is for b only");
    }
    if (desc->a.scales.layout == SMM_SCALES_TILED_128X4_PER_GROUP && desc->grouping != SMM_GROUPING_OFFSETS) {
        return smm_fail(SMM_ERROR_INVALID, "a.scales.layout is tiled per group but needs grouping by offsets, not %d",
                        (int)desc->grouping);
    }
    if (desc->grouping == SMM_GROUPING_K_PACKED) {
        SMM_TRY(check_packed_groups("a.", desc, &desc->a));
        SMM_TRY(check_packed_groups("b.", desc, &desc->b));
    }
    const smm_shape a = {.rows = desc->m,
                         .columns = desc->k,
                         .groups = desc->groups,
                         .has_group_axis = smm_a_has_group_axis(desc->grouping),
                         .zero_strides_repeat = desc->zero_strides_repeat};
    SMM_TRY(smm_operand_resolve("a.", a, &desc->a, &footprints->a));
    SMM_TRY(check_cast_of_a(desc));
    if (desc->a_computes_global_scale) {
        footprints->a.global_scale = (smm_footprint){0};
    }
    if (desc->b_packing == 0) {
        return resolve_b(desc, &footprints->b);
    }
    smm_packing_clear_strides(desc);
    SMM_TRY(resolve_b(desc, &footprints->b));
    return smm_packing_resolve(desc, &footprints->b);
}

static smm_status check_nested(const char *strides, const smm_footprint *footprint) {
    const smm_axis *axes = footprint->axes;
    if (!smm_footprint_is_nested(footprint)) {
        return smm_fail(SMM_ERROR_INVALID,
                        "%s and group_stride are %" PRId64 ", %" PRId64 " and %" PRId64
                        " but each must step past the smaller ones, so that no elements overlap",
                        strides, axes[1].stride, axes[0].stride, axes[2].stride);
    }
    return SMM_OK;
}

static smm_status check_result_format(const smm_gemm_desc *desc) {
    const smm_scales *scales = &desc->d_scales;
    if (!smm_type_is_fp8(desc->d.type) || scales->type != SMM_TYPE_F32) {
        return smm_fail(
            SMM_ERROR_UNSUPPORTED,
            "d.type is %s and d_scales.type is %s, but a product can quantise only to e4m3 or e5m2 with f32 "
            "scales; use smm_quantize()",
            smm_type_name(desc->d.type), smm_type_name(scales->type));
    }
    if (scales->block_rows != 1 || scales->block_k != SMM_D_SCALE_BLOCK || scales->layout != SMM_SCALES_STRIDED) {
        return smm_fail(SMM_ERROR_UNSUPPORTED,
                        "d_scales has blocks of %" PRId64 " x %" PRId64
                        " and layout %d, but a product can write only strided scales for 1 x %d; use smm_quantize()",
                        scales->block_rows, scales->block_k, (int)scales->layout, SMM_D_SCALE_BLOCK);
    }
    if (desc->d_rule != SMM_SCALE_AMAX && desc->d_rule != SMM_SCALE_POW2) {
        return smm_fail(SMM_ERROR_UNSUPPORTED,
                        "d_rule is %d, but a product can quantise only by SMM_SCALE_AMAX or SMM_SCALE_POW2; use "
                        "smm_quantize()",
                        (int)desc->d_rule);
    }
    return SMM_OK;
}

static smm_status resolve_result(smm_shape shape, smm_gemm_desc *desc, smm_gemm_footprints *footprints) {
    smm_scales *scales = &desc->d_scales;
    if (scales->type != SMM_TYPE_NONE) {
        SMM_TRY(check_result_format(desc));
    } else if (desc->d_rule || scales->block_rows || scales->block_k || scales->layout) {
        return smm_fail(SMM_ERROR_INVALID, "d_scales.type is none, so its blocks and layout, and d_rule, must be 0");
    }
    shape.columns = smm_output_columns(desc);
    shape.zero_strides_repeat = true;  // They are refused below, whatever the descriptor says.
    SMM_TRY(smm_matrix_resolve("d.", shape, SMM_TYPES_WIDE | SMM_TYPES_FP8, &desc->d, &footprints->d));
    SMM_TRY(check_nested("d.row_stride, column_stride", &footprints->d));
    SMM_TRY(smm_scales_resolve("d_", shape, scales, &footprints->d_scales));
    return check_nested("d_scales.row_stride, k_stride", &footprints->d_scales);
}

static smm_status resolve_epilogue(smm_gemm_desc *desc, smm_gemm_footprints *footprints) {
    SMM_TRY(smm_check_range("", "activation", desc->activation, 0, SMM_LAST_ACTIVATION));
    if (smm_is_gated(desc->activation) && desc->n % 2) {
        return smm_fail(SMM_ERROR_INVALID, "n is %" PRId64 " but must be even for a gated activation", desc->n);
    }
    if (desc->gate_limit != 0 && !(desc->gate_limit > 0 && smm_is_gated(desc->activation))) {
        return smm_fail(SMM_ERROR_INVALID, "gate_limit is %g but must be 0, or positive with a gated activation",
                        (double)desc->gate_limit);
    }
    smm_shape shape = {.rows = desc->m,
                       .columns = desc->n,
                       .groups = desc->groups,
                       .has_group_axis = desc->grouping != SMM_GROUPING_DENSE,
                       .zero_strides_repeat = desc->zero_strides_repeat,
                       .may_repeat_row = true};
    SMM_TRY(smm_broadcast_resolve("alpha.", shape, &desc->alpha, &footprints->alpha));
    SMM_TRY(smm_broadcast_resolve("bias.", shape, &desc->bias, &footprints->bias));
    shape.has_group_axis = smm_d_has_group_axis(desc->grouping);
    SMM_TRY(smm_matrix_resolve("c.", shape, SMM_TYPE_BIT(SMM_TYPE_NONE) | SMM_TYPES_WIDE, &desc->c, &footprints->c));
    footprints->output_scale = smm_footprint_of_array(desc->has_output_scale, sizeof(float));
    return resolve_result(shape, desc, footprints);
}

static int64_t counts_length(const smm_gemm_desc *desc) {
    switch (desc->grouping) {
        case SMM_GROUPING_DENSE:
        case SMM_GROUPING_BATCHED:
            return 0;
        case SMM_GROUPING_OFFSETS:
            return desc->groups + 1;
        case SMM_GROUPING_ROW_INDEX:
            return desc->m;
        case SMM_GROUPING_ALIGNED_ENDS:
        case SMM_GROUPING_MASKED:
        case SMM_GROUPING_K_SIZES:
        case SMM_GROUPING_K_PACKED:
            break;
    }
    return desc->groups;
}

static smm_status read_desc(const smm_gemm_desc *given, smm_gemm_desc *desc) {
    SMM_TRY(smm_read_struct("desc", given, SMM_FIRST_SIZE(smm_gemm_desc, kernel), desc, sizeof *desc));
    return resolve_sizes(desc);
}

smm_status smm_gemm_resolve_plain_b(const smm_gemm_desc *given, smm_gemm_desc *desc,
                                    smm_operand_footprints *footprints) {
    SMM_TRY(read_desc(given, desc));
    return resolve_b(desc, footprints);
}

smm_status smm_gemm_resolve(const smm_gemm_desc *given, smm_gemm_desc *desc, smm_gemm_footprints *footprints) {
    SMM_TRY(read_desc(given, desc));
    SMM_TRY(resolve_options(desc));
    SMM_TRY(resolve_operands(desc, footprints));
    SMM_TRY(resolve_epilogue(desc, footprints));
    footprints->counts = smm_footprint_of_array(counts_length(desc), sizeof(int32_t));
    return SMM_OK;
}

smm_status smm_gemm_validate(const smm_gemm_desc *desc) {
    smm_gemm_desc resolved;
    smm_gemm_footprints footprints;
    return smm_gemm_resolve(desc, &resolved, &footprints);
}

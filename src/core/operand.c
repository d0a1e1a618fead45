#include "core/operand.h"

#include "core/backend.h"
#include "core/checks.h"

enum { DEFAULT_DATA_ALIGNMENT = 16, DEFAULT_SCALES_ALIGNMENT = 4 };

#define NO_TYPE SMM_TYPE_BIT(SMM_TYPE_NONE)

static smm_status check_stride(const char *owner, const char *field, int64_t stride) {
    return smm_check_range(owner, field, stride, 0, SMM_SPAN_LIMIT - 1);
}

// A 4-bit type is measured in bytes, each a pair of elements.
static int32_t item_bytes(smm_type type) {
    return (smm_type_bits(type) + 7) / 8;
}

static void spell_out_strides(smm_shape shape, int64_t *row_stride, int64_t *column_stride, int64_t *group_stride) {
    if (*row_stride == 0 && *column_stride == 0 && *group_stride == 0) {
        *column_stride = 1;
        *row_stride = shape.columns;
        *group_stride = smm_min(shape.rows * shape.columns, SMM_SPAN_LIMIT);
    }
    if (!shape.has_group_axis) {
        *group_stride = 0;
    }
}

// Takes strides that are spelled out. A caller who sets one stride easily takes another's zero for its default.
static smm_status check_repeats(const char *owner, const char *row_field, const char *column_field, smm_shape shape,
                                int64_t row_stride, int64_t column_stride) {
    const bool repeats_column = column_stride == 0 && shape.columns > 1;
    const bool repeats_row = row_stride == 0 && shape.rows > 1 && !(shape.may_repeat_row && column_stride == 1);
    const bool is_empty = shape.rows == 0 || shape.columns == 0 || shape.groups == 0;
    if ((!repeats_column && !repeats_row) || is_empty || shape.zero_strides_repeat) {
        return SMM_OK;
    }
    return smm_fail(SMM_ERROR_INVALID,
                    "%s%s is 0 while another stride is set, so one %s would stand for all %" PRId64
                    "; set it, or set zero_strides_repeat if that is meant",
                    owner, repeats_column ? column_field : row_field, repeats_column ? "column" : "row",
                    repeats_column ? shape.columns : shape.rows);
}

static smm_footprint strided_footprint(smm_shape shape, smm_type type, int64_t row_stride, int64_t column_stride,
                                       int64_t group_stride) {
    return (smm_footprint){.axes = {{shape.columns, column_stride},
                                    {shape.rows, row_stride},
                                    {shape.has_group_axis ? shape.groups : 1, group_stride}},
                           .item_bytes = item_bytes(type),
                           .alignment = item_bytes(type)};
}

static smm_status resolve_alignment(const char *owner, const char *field, int32_t by_default, int32_t least,
                                    int32_t *alignment) {
    if (*alignment == 0) {
        *alignment = by_default;
    }
    if (*alignment < least || (*alignment & (*alignment - 1))) {
        return smm_fail(SMM_ERROR_INVALID, "%s%s is %d but must be 0 or a power of two of at least an element (%d)",
                        owner, field, *alignment, least);
    }
    return SMM_OK;
}

static smm_status check_pairs(const char *owner, const smm_operand *operand) {
    const char *type = smm_type_name(operand->type);
    if (operand->k_stride != 1) {
        return smm_fail(SMM_ERROR_INVALID, "%sk_stride is %" PRId64 " but must be 1 for %s", owner, operand->k_stride,
                        type);
    }
    if (operand->row_stride % 2) {
        return smm_fail(SMM_ERROR_INVALID, "%srow_stride is %" PRId64 " (k, when packed) but must be even for %s",
                        owner, operand->row_stride, type);
    }
    if (operand->group_stride % 2) {
        return smm_fail(SMM_ERROR_INVALID, "%sgroup_stride is %" PRId64 " but must be even for %s", owner,
                        operand->group_stride, type);
    }
    return SMM_OK;
}

static smm_status resolve_data(const char *owner, smm_shape shape, smm_operand *operand, smm_footprint *footprint) {
    const unsigned wide_types = operand->cast_type == SMM_TYPE_NONE ? SMM_TYPES_16_BIT : SMM_TYPES_WIDE;
    SMM_TRY(smm_check_type(owner, "type", operand->type, wide_types | SMM_TYPES_NARROW));
    SMM_TRY(smm_check_range(owner, "row_order", operand->row_order, 0, SMM_ROWS_SHUFFLED));
    if (operand->row_order == SMM_ROWS_SHUFFLED && shape.rows % 32) {
        return smm_fail(SMM_ERROR_INVALID,
                        "%srow_order is shuffled, so the rows (%" PRId64 ") must be a multiple of 32", owner,
                        shape.rows);
    }
    SMM_TRY(check_stride(owner, "row_stride", operand->row_stride));
    SMM_TRY(check_stride(owner, "k_stride", operand->k_stride));
    SMM_TRY(check_stride(owner, "group_stride", operand->group_stride));
    SMM_TRY(
        resolve_alignment(owner, "alignment", DEFAULT_DATA_ALIGNMENT, item_bytes(operand->type), &operand->alignment));
    spell_out_strides(shape, &operand->row_stride, &operand->k_stride, &operand->group_stride);
    if (smm_type_is_4_bit(operand->type)) {
        SMM_TRY(check_pairs(owner, operand));
        shape.columns = smm_ceil_div(shape.columns, 2);
        *footprint = strided_footprint(shape, operand->type, operand->row_stride / 2, 1, operand->group_stride / 2);
    } else {
        *footprint =
            strided_footprint(shape, operand->type, operand->row_stride, operand->k_stride, operand->group_stride);
    }
    footprint->alignment = operand->alignment;
    return smm_footprint_measure(owner, "data", footprint);
}

static smm_status check_cast(const char *owner, const smm_operand *operand) {
    SMM_TRY(smm_check_type(owner, "cast_type", operand->cast_type, NO_TYPE | SMM_TYPES_NARROW));
    SMM_TRY(smm_check_range(owner, "cast_rule", operand->cast_rule, 0, SMM_SCALE_POW2));
    if (operand->cast_type != SMM_TYPE_NONE && !smm_type_is_in(operand->type, SMM_TYPES_WIDE)) {
        return smm_fail(SMM_ERROR_INVALID, "%scast_type is set, so %stype must be f32, f16 or bf16, but it is %s",
                        owner, owner, smm_type_name(operand->type));
    }
    if (operand->cast_rule != SMM_SCALE_GIVEN &&
        (operand->cast_type == SMM_TYPE_NONE || operand->scales.type == SMM_TYPE_NONE)) {
        return smm_fail(SMM_ERROR_INVALID, "%scast_rule is %d but must be 0 unless cast_type and scales.type are set",
                        owner, (int)operand->cast_rule);
    }
    return SMM_OK;
}

static smm_status check_scales(const char *owner, smm_shape shape, const smm_operand *operand) {
    const smm_scales *scales = &operand->scales;
    SMM_TRY(smm_check_type(owner, "scales.type", scales->type, NO_TYPE | SMM_TYPES_WIDE | SMM_TYPES_BYTE_SCALES));
    SMM_TRY(smm_check_range(owner, "scales.layout", scales->layout, 0, SMM_SCALES_TILED_128X4_PER_GROUP));
    SMM_TRY(smm_check_range(owner, "scales.block_rows", scales->block_rows, 0, INT32_MAX));
    SMM_TRY(smm_check_range(owner, "scales.block_k", scales->block_k, 0, INT32_MAX));
    if (scales->type == SMM_TYPE_NONE && (scales->block_rows || scales->block_k || scales->layout)) {
        return smm_fail(SMM_ERROR_INVALID, "%sscales.type is none, so block_rows, block_k and layout must be 0", owner);
    }
    if (scales->block_k % 16 && !(scales->block_k == 1 && shape.allows_unit_block_k)) {
        return smm_fail(SMM_ERROR_INVALID, "%sscales.block_k is %" PRId64 " but must be a multiple of 16", owner,
                        scales->block_k);
    }
    if (operand->row_order == SMM_ROWS_SHUFFLED && scales->block_rows != 1 && scales->block_rows % 32) {
        return smm_fail(SMM_ERROR_INVALID,
                        "%sscales.block_rows is %" PRId64 " but must be 1 or a multiple of 32 for shuffled rows", owner,
                        scales->block_rows);
    }
    if (scales->layout == SMM_SCALES_STRIDED) {
        return SMM_OK;
    }
    if (scales->block_rows != 1) {
        return smm_fail(SMM_ERROR_INVALID, "%sscales.block_rows is %" PRId64 " but must be 1 in a tiled layout", owner,
                        scales->block_rows);
    }
    return smm_check_type(owner, "scales.type of a tiled layout", scales->type, SMM_TYPES_BYTE_SCALES);
}

// Spells out a block size and returns the count of blocks.
static int64_t resolve_block(int64_t extent, int64_t *block) {
    if (*block == 0) {
        *block = SMM_WHOLE_AXIS;
        return extent > 0;
    }
    return (uint32_t)(extent + *block - 1) / (uint32_t)*block;  // A 32-bit division is several times quicker.
}

static smm_footprint resolve_strided_scales(smm_shape blocks, smm_scales *scales) {
    spell_out_strides(blocks, &scales->row_stride, &scales->k_stride, &scales->group_stride);
    if (blocks.rows <= 1) {
        scales->row_stride = 0;
    }
    if (blocks.columns <= 1) {
        scales->k_stride = 0;
    }
    return strided_footprint(blocks, scales->type, scales->row_stride, scales->k_stride, scales->group_stride);
}

static smm_footprint resolve_tiled_scales(smm_shape blocks, smm_scales *scales) {
    if (scales->layout == SMM_SCALES_TILED_128X4_PER_GROUP) {
        blocks.rows = blocks.rows ? smm_padded_group_row(blocks.rows, blocks.groups) : 0;
    } else {
        blocks.rows = smm_round_up(blocks.rows, scales->layout == SMM_SCALES_TILED_8X4 ? 8 : 128);
    }
    blocks.columns = smm_round_up(blocks.columns, 4);
    scales->row_stride = 0;
    scales->k_stride = 0;
    if (!blocks.has_group_axis) {
        scales->group_stride = 0;
    } else if (scales->group_stride == 0) {
        scales->group_stride = blocks.rows * blocks.columns;
    }
    return strided_footprint(blocks, scales->type, blocks.columns, 1, scales->group_stride);
}

smm_status smm_scales_resolve(const char *owner, smm_shape shape, smm_scales *scales, smm_footprint *footprint) {
    SMM_TRY(check_stride(owner, "scales.row_stride", scales->row_stride));
    SMM_TRY(check_stride(owner, "scales.k_stride", scales->k_stride));
    SMM_TRY(check_stride(owner, "scales.group_stride", scales->group_stride));
    if (scales->type == SMM_TYPE_NONE) {
        *scales = (smm_scales){.block_rows = SMM_WHOLE_AXIS, .block_k = SMM_WHOLE_AXIS};
        *footprint = (smm_footprint){0};
        return SMM_OK;
    }
    smm_shape blocks = shape;
    blocks.rows = resolve_block(shape.rows, &scales->block_rows);
    blocks.columns = resolve_block(shape.columns, &scales->block_k);
    blocks.may_repeat_row = true;
    if (scales->layout == SMM_SCALES_STRIDED) {
        *footprint = resolve_strided_scales(blocks, scales);
        SMM_TRY(
            check_repeats(owner, "scales.row_stride", "scales.k_stride", blocks, scales->row_stride, scales->k_stride));
    } else {
        *footprint = resolve_tiled_scales(blocks, scales);
    }
    return smm_footprint_measure(owner, "scales", footprint);
}

static smm_status resolve_scales(const char *owner, smm_shape shape, smm_operand *operand, smm_footprint *footprint) {
    smm_scales *scales = &operand->scales;
    SMM_TRY(resolve_alignment(owner, "scales_alignment", DEFAULT_SCALES_ALIGNMENT,
                              (int32_t)smm_max(item_bytes(scales->type), 1), &operand->scales_alignment));
    const bool computed = operand->cast_rule != SMM_SCALE_GIVEN;
    if (computed) {
        *scales = (smm_scales){.type = scales->type, .block_rows = scales->block_rows, .block_k = scales->block_k};
    }
    SMM_TRY(smm_scales_resolve(owner, shape, scales, footprint));
    footprint->alignment = operand->scales_alignment;
    if (computed) {
        *footprint = (smm_footprint){0};
    }
    return SMM_OK;
}

// Zero strides let a small buffer stand for any number of elements, but a copy of it must still have a size.
static smm_status check_element_count(const char *owner, smm_shape shape) {
    smm_footprint copy = strided_footprint(shape, SMM_TYPE_E4M3, shape.columns, 1, shape.rows * shape.columns);
    return smm_footprint_measure(owner, "data, once packed,", &copy);
}

smm_status smm_operand_resolve(const char *owner, smm_shape shape, smm_operand *operand,
                               smm_operand_footprints *footprints) {
    SMM_TRY(resolve_data(owner, shape, operand, &footprints->data));
    SMM_TRY(check_element_count(owner, shape));
    SMM_TRY(check_repeats(owner, "row_stride", "k_stride", shape, operand->row_stride, operand->k_stride));
    SMM_TRY(check_scales(owner, shape, operand));
    SMM_TRY(check_cast(owner, operand));
    SMM_TRY(resolve_scales(owner, shape, operand, &footprints->scales));
    SMM_TRY(smm_check_range(owner, "global_scale", operand->global_scale, 0, SMM_GLOBAL_SCALE_DIVIDES));
    if (operand->global_scale != SMM_GLOBAL_SCALE_NONE && operand->global_scale_per_group &&
        operand->cast_type != SMM_TYPE_NONE && !shape.has_group_axis && shape.groups != 1) {
        return smm_fail(SMM_ERROR_UNSUPPORTED,
                        "%scast_type is set with global_scale_per_group, which needs a group axis; quantise first",
                        owner);
    }
    if (operand->global_scale == SMM_GLOBAL_SCALE_NONE) {
        operand->global_scale_per_group = false;
        footprints->global_scale = (smm_footprint){0};
    } else {
        footprints->global_scale =
            smm_footprint_of_array(operand->global_scale_per_group ? shape.groups : 1, sizeof(float));
    }
    return SMM_OK;
}

static smm_status check_matrix_strides(const char *owner, int64_t row, int64_t column, int64_t group) {
    SMM_TRY(check_stride(owner, "row_stride", row));
    SMM_TRY(check_stride(owner, "column_stride", column));
    return check_stride(owner, "group_stride", group);
}

smm_status smm_matrix_resolve(const char *owner, smm_shape shape, unsigned types, smm_matrix *matrix,
                              smm_footprint *footprint) {
    SMM_TRY(smm_check_type(owner, "type", matrix->type, types));
    if (matrix->type == SMM_TYPE_NONE) {
        *matrix = (smm_matrix){0};
        *footprint = (smm_footprint){0};
        return SMM_OK;
    }
    SMM_TRY(check_matrix_strides(owner, matrix->row_stride, matrix->column_stride, matrix->group_stride));
    spell_out_strides(shape, &matrix->row_stride, &matrix->column_stride, &matrix->group_stride);
    SMM_TRY(check_repeats(owner, "row_stride", "column_stride", shape, matrix->row_stride, matrix->column_stride));
    *footprint =
        strided_footprint(shape, matrix->type, matrix->row_stride, matrix->column_stride, matrix->group_stride);
    return smm_footprint_measure(owner, "data", footprint);
}

smm_status smm_zero_points_resolve(const char *owner, smm_shape shape, const smm_operand *operand,
                                   smm_matrix *zero_points, smm_footprint *footprint) {
    const smm_scales *scales = &operand->scales;
    if (zero_points->type != SMM_TYPE_NONE && !smm_type_is_in(operand->type, SMM_TYPES_INTEGER)) {
        return smm_fail(SMM_ERROR_INVALID, "%stype is set, so the elements must be i8 or i4, but they are %s", owner,
                        smm_type_name(operand->type));
    }
    if (zero_points->type != SMM_TYPE_NONE &&
        (scales->block_rows != 1 || scales->layout != SMM_SCALES_STRIDED || operand->row_order != SMM_ROWS_IN_ORDER)) {
        return smm_fail(SMM_ERROR_INVALID,
                        "%stype is set, so the rows must be in order, and their scales strided with block_rows 1",
                        owner);
    }
    shape.columns = smm_ceil_div(shape.columns, scales->block_k);
    return smm_matrix_resolve(owner, shape, NO_TYPE | SMM_TYPE_BIT(SMM_TYPE_I8), zero_points, footprint);
}

smm_status smm_broadcast_resolve(const char *owner, smm_shape shape, smm_broadcast *values, smm_footprint *footprint) {
    SMM_TRY(smm_check_type(owner, "type", values->type, NO_TYPE | SMM_TYPES_WIDE));
    if (values->type == SMM_TYPE_NONE) {
        *values = (smm_broadcast){0};
        *footprint = (smm_footprint){0};
        return SMM_OK;
    }
    SMM_TRY(check_matrix_strides(owner, values->row_stride, values->column_stride, values->group_stride));
    if (!shape.has_group_axis) {
        values->group_stride = 0;
    }
    *footprint =
        strided_footprint(shape, values->type, values->row_stride, values->column_stride, values->group_stride);
    return smm_footprint_measure(owner, "data", footprint);
}

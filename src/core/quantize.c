// The entry points that quantise, dequantise and repack: each checks its request and hands a back end one conversion.
#include "core/checks.h"
#include "core/conversion.h"
#include "core/device.h"
#include "core/operand.h"

enum { WORKSPACE_ALIGNMENT = 16 };

typedef struct checked_request {
    smm_conversion conversion;
    smm_device device;
    const smm_backend *backend;
    smm_operand_footprints from;
    smm_operand_footprints to;
    smm_footprint counts;
} checked_request;

static smm_status start_request(smm_shape shape, int32_t sm_limit, const smm_device *device, checked_request *request) {
    SMM_TRY(smm_check_range("", "rows", shape.rows, 0, INT32_MAX));
    SMM_TRY(smm_check_range("", "k", shape.columns, 0, INT32_MAX));
    SMM_TRY(smm_check_range("", "groups", shape.groups, 0, INT32_MAX));
    SMM_TRY(smm_check_range("", "sm_limit", sm_limit, 0, INT32_MAX));
    *request = (checked_request){
        .conversion = {.groups = (int32_t)shape.groups, .rows = (int32_t)shape.rows, .k = (int32_t)shape.columns}};
    SMM_TRY(smm_device_resolve(device, &request->device, &request->backend));
    request->conversion.sm_limit = sm_limit < request->device.processors ? sm_limit : 0;
    return SMM_OK;
}

static smm_status resolve_side(const char *owner, smm_shape shape, smm_operand *operand,
                               smm_operand_footprints *footprints) {
    if (operand->cast_type != SMM_TYPE_NONE || operand->cast_rule != SMM_SCALE_GIVEN) {
        return smm_fail(SMM_ERROR_INVALID, "%scast_type and cast_rule are %d and %d but must be 0 outside a product",
                        owner, (int)operand->cast_type, (int)operand->cast_rule);
    }
    if (operand->scales.layout == SMM_SCALES_TILED_128X4_PER_GROUP) {
        return smm_fail(SMM_ERROR_UNSUPPORTED,
                        "%sscales.layout is tiled per group, which needs a product's offsets; make one call for each "
                        "group, with the plain 128x4 layout",
                        owner);
    }
    operand->alignment = (smm_type_bits(operand->type) + 7) / 8;
    operand->scales_alignment = smm_type_bits(operand->scales.type) / 8;
    shape.allows_unit_block_k = operand->type != SMM_TYPE_E2M1 && !smm_type_is_in(operand->type, SMM_TYPES_INTEGER);
    return smm_operand_resolve(owner, shape, operand, footprints);
}

// No output may repeat anything, which check_output() says without offering a way to allow it.
static smm_shape as_output(smm_shape shape) {
    shape.zero_strides_repeat = true;
    return shape;
}

static smm_status check_output(const char *name, const smm_footprint *footprint) {
    if (!smm_footprint_is_nested(footprint)) {
        return smm_fail(SMM_ERROR_INVALID,
                        "the strides of %s make its items overlap, but each must step past the smaller ones", name);
    }
    return SMM_OK;
}

static smm_status check_rule(const smm_quantize_desc *desc) {
    const smm_operand *quantized = &desc->quantized;
    SMM_TRY(smm_check_range("", "rule", desc->rule, 0, SMM_SCALE_POW2_EPSILON_ROUNDED));
    if (!(desc->amax_floor >= 0 && desc->amax_floor <= FLT_MAX)) {
        return smm_fail(SMM_ERROR_INVALID, "amax_floor is %g but must be finite and not negative", desc->amax_floor);
    }
    if (desc->rule != SMM_SCALE_GIVEN && quantized->scales.type == SMM_TYPE_NONE) {
        return smm_fail(SMM_ERROR_INVALID, "rule is %d but must be 0 when quantized.scales.type is none",
                        (int)desc->rule);
    }
    const bool takes_global_scale =
        desc->rule == SMM_SCALE_GIVEN || desc->rule == SMM_SCALE_AMAX || desc->rule == SMM_SCALE_POW2;
    if (!takes_global_scale && quantized->global_scale != SMM_GLOBAL_SCALE_NONE) {
        return smm_fail(SMM_ERROR_INVALID, "rule is %d, which has no global scale, but quantized.global_scale is %d",
                        (int)desc->rule, (int)quantized->global_scale);
    }
    if (desc->rule >= SMM_SCALE_POW2_EPSILON) {
        SMM_TRY(smm_check_type("quantized.", "scales.type under this rule", quantized->scales.type,
                               SMM_TYPE_BIT(SMM_TYPE_F32)));
    }
    if (desc->zero_points.type != SMM_TYPE_NONE &&
        (desc->rule > SMM_SCALE_AMAX || quantized->global_scale != SMM_GLOBAL_SCALE_NONE)) {
        return smm_fail(SMM_ERROR_INVALID,
                        "zero_points.type is set, so rule must be 0 or 1 and quantized.global_scale 0, but they are %d "
                        "and %d",
                        (int)desc->rule, (int)quantized->global_scale);
    }
    if (desc->compute_global_scale && quantized->global_scale == SMM_GLOBAL_SCALE_NONE) {
        return smm_fail(SMM_ERROR_INVALID, "compute_global_scale is set, so quantized.global_scale must not be none");
    }
    return SMM_OK;
}

// Every device takes the same gated requests: those that the GPU has a kernel for.
static smm_status check_gated(const smm_quantize_desc *desc, const smm_operand *quantized) {
    const smm_scales *scales = &quantized->scales;
    const bool is_nvfp4 = quantized->type == SMM_TYPE_E2M1 && scales->type == SMM_TYPE_E4M3 && scales->block_k == 16;
    const bool is_mxfp8 = quantized->type == SMM_TYPE_E4M3 && scales->type == SMM_TYPE_E8M0 && scales->block_k == 32;
    const char *need = NULL;
    if (!smm_type_is_in(desc->real.type, SMM_TYPES_16_BIT)) {
        need = "real.type must be f16 or bf16";
    } else if (!(is_nvfp4 || is_mxfp8) || scales->block_rows != 1) {
        need = "quantized must be e2m1 with an e4m3 scale for 1 x 16, or e4m3 with an e8m0 scale for 1 x 32";
    } else if (desc->k % scales->block_k != 0) {
        need = "k must be a multiple of quantized.scales.block_k";
    } else if (quantized->row_order != SMM_ROWS_IN_ORDER) {
        need = "quantized.row_order must be 0";
    } else if (desc->rule != SMM_SCALE_AMAX) {
        need = "rule must be SMM_SCALE_AMAX";
    } else if (desc->compute_global_scale) {
        need = "compute_global_scale must be false";
    }
    return need ? smm_fail(SMM_ERROR_UNSUPPORTED, "activation is set, so %s", need) : SMM_OK;
}

static smm_status resolve_real(smm_shape shape, smm_matrix real, smm_operand *operand, smm_footprint *footprint) {
    SMM_TRY(smm_matrix_resolve("real.", shape, SMM_TYPES_WIDE | SMM_TYPES_FP8, &real, footprint));
    *operand = (smm_operand){.type = real.type,
                             .row_stride = real.row_stride,
                             .k_stride = real.column_stride,
                             .group_stride = real.group_stride,
                             .scales = {.block_rows = SMM_WHOLE_AXIS, .block_k = SMM_WHOLE_AXIS}};
    return SMM_OK;
}

static smm_status resolve_request(const smm_quantize_desc *given, const smm_device *device, smm_conversion_kind kind,
                                  checked_request *request) {
    smm_quantize_desc full;
    SMM_TRY(smm_read_struct("desc", given, SMM_FIRST_SIZE(smm_quantize_desc, sm_limit), &full, sizeof full));
    const smm_quantize_desc *desc = &full;
    const bool is_dense = desc->grouping == SMM_GROUPING_DENSE;
    if (!is_dense && !smm_a_has_group_axis(desc->grouping)) {
        return smm_fail(SMM_ERROR_INVALID, "grouping is %d but must be dense, batched or masked", (int)desc->grouping);
    }
    if (is_dense) {
        SMM_TRY(smm_check_range("", "groups, when dense,", desc->groups, 0, 1));
    }
    const smm_shape shape = {.rows = desc->rows,
                             .columns = desc->k,
                             .groups = is_dense ? 1 : desc->groups,
                             .has_group_axis = !is_dense,
                             .zero_strides_repeat = desc->zero_strides_repeat};
    SMM_TRY(start_request(shape, desc->sm_limit, device, request));

    smm_conversion *conversion = &request->conversion;
    const bool quantizes = kind == SMM_CONVERSION_QUANTIZE;
    smm_operand *real = quantizes ? &conversion->from.layout : &conversion->to.layout;
    smm_operand *quantized = quantizes ? &conversion->to.layout : &conversion->from.layout;
    *quantized = desc->quantized;
    conversion->is_gated = quantizes && desc->activation == SMM_ACTIVATION_SWIGLU;
    if (desc->activation != SMM_ACTIVATION_NONE && !conversion->is_gated) {
        return smm_fail(SMM_ERROR_INVALID, "activation is %d but must be none, or SwiGLU when quantising",
                        (int)desc->activation);
    }
    smm_shape real_shape = quantizes ? shape : as_output(shape);
    real_shape.columns *= conversion->is_gated ? 2 : 1;
    SMM_TRY(resolve_real(real_shape, desc->real, real, quantizes ? &request->from.data : &request->to.data));
    SMM_TRY(smm_check_type("quantized.", "type", quantized->type, SMM_TYPES_NARROW));
    const smm_shape scaled = quantizes && desc->rule != SMM_SCALE_GIVEN ? as_output(shape) : shape;
    smm_operand_footprints *footprints = quantizes ? &request->to : &request->from;
    SMM_TRY(resolve_side("quantized.", scaled, quantized, footprints));
    conversion->zero_points_layout = desc->zero_points;
    SMM_TRY(smm_zero_points_resolve("zero_points.", scaled, quantized, &conversion->zero_points_layout,
                                    &footprints->zero_points));
    if (quantizes) {
        SMM_TRY(check_rule(desc));
        SMM_TRY(conversion->is_gated ? check_gated(desc, quantized) : SMM_OK);
        conversion->scaling = smm_scaling_of(quantized, quantized->type, desc->rule, fabsf(desc->amax_floor));
        if (desc->rule == SMM_SCALE_POW2_EPSILON_ROUNDED) {
            conversion->scaling.rule = SMM_SCALE_POW2_EPSILON;
            conversion->scaling.steps_type = smm_type_is_in(real->type, SMM_TYPES_16_BIT) ? real->type : SMM_TYPE_NONE;
        }
        conversion->compute_global_scale = desc->compute_global_scale;
    }
    conversion->kind = kind;
    conversion->grouping = desc->grouping;
    smm_count_blocks(conversion, &quantized->scales);
    request->counts = smm_footprint_of_array(desc->grouping == SMM_GROUPING_MASKED ? shape.groups : 0, sizeof(int32_t));
    return SMM_OK;
}

smm_status smm_quantize_query(const smm_quantize_desc *desc, const smm_device *device, smm_quantize_info *info) {
    checked_request request;
    SMM_TRY(smm_check_struct("info", info, SMM_FIRST_SIZE(smm_quantize_info, scales_bytes)));
    SMM_TRY(resolve_request(desc, device, SMM_CONVERSION_QUANTIZE, &request));
    const smm_quantize_info full = {.workspace_bytes = request.backend->convert_workspace(&request.conversion),
                                    .real_bytes = request.from.data.bytes,
                                    .data_bytes = request.to.data.bytes,
                                    .scales_bytes = request.to.scales.bytes,
                                    .zero_points_bytes = request.to.zero_points.bytes};
    smm_write_struct(info, &full, sizeof full);
    return SMM_OK;
}

static smm_status check_quantize_args(const checked_request *request, const smm_quantize_args *args) {
    const smm_conversion *conversion = &request->conversion;
    smm_footprint workspace = smm_footprint_of_array((int64_t)request->backend->convert_workspace(conversion), 1);
    workspace.alignment = WORKSPACE_ALIGNMENT;
    if (args->workspace_bytes < workspace.bytes) {
        return smm_fail(SMM_ERROR_INVALID, "workspace_bytes is %zu but this call needs %zu", args->workspace_bytes,
                        workspace.bytes);
    }
    const smm_footprint absent = {0};
    const bool writes_scales = conversion->scaling.rule != SMM_SCALE_GIVEN;
    const bool writes_global = conversion->compute_global_scale;
    SMM_TRY(check_output("quantized", &request->to.data));
    SMM_TRY(check_output("quantized.scales", writes_scales ? &request->to.scales : &absent));
    SMM_TRY(check_output("zero_points", writes_scales ? &request->to.zero_points : &absent));
    const smm_buffer buffers[] = {
        {"data", args->data, &request->to.data},
        {"workspace", args->workspace, &workspace},
        {"scales", args->scales, writes_scales ? &request->to.scales : &absent},
        {"global_scale", args->global_scale, writes_global ? &request->to.global_scale : &absent},
        {"zero_points", args->zero_points, writes_scales ? &request->to.zero_points : &absent},
        {"zero_points", args->zero_points, writes_scales ? &absent : &request->to.zero_points},
        {"scales", args->scales, writes_scales ? &absent : &request->to.scales},
        {"global_scale", args->global_scale, writes_global ? &absent : &request->to.global_scale},
        {"real", args->real, &request->from.data},
        {"counts", args->counts, &request->counts},
    };
    return smm_check_buffers(buffers, sizeof buffers / sizeof buffers[0], 5);
}

smm_status smm_quantize(const smm_quantize_desc *desc, const smm_device *device, const smm_quantize_args *args,
                        void *stream) {
    checked_request request;
    SMM_TRY(resolve_request(desc, device, SMM_CONVERSION_QUANTIZE, &request));
    smm_quantize_args full;
    SMM_TRY(smm_read_struct("args", args, SMM_FIRST_SIZE(smm_quantize_args, workspace_bytes), &full, sizeof full));
    args = &full;
    SMM_TRY(check_quantize_args(&request, args));
    smm_conversion *conversion = &request.conversion;
    conversion->counts = args->counts;
    conversion->workspace = args->workspace;
    conversion->from.data = (void *)args->real;
    conversion->to.data = args->data;
    conversion->to.scales = args->scales;
    conversion->to.global_scale = args->global_scale;
    conversion->zero_points = args->zero_points;
    return request.backend->convert(conversion, &request.device, stream);
}

smm_status smm_dequantize(const smm_quantize_desc *desc, const smm_device *device, const smm_dequantize_args *args,
                          void *stream) {
    checked_request request;
    SMM_TRY(resolve_request(desc, device, SMM_CONVERSION_DEQUANTIZE, &request));
    smm_dequantize_args full;
    SMM_TRY(smm_read_struct("args", args, SMM_FIRST_SIZE(smm_dequantize_args, real), &full, sizeof full));
    args = &full;
    SMM_TRY(check_output("real", &request.to.data));
    const smm_buffer buffers[] = {
        {"real", args->real, &request.to.data},
        {"quantized.data", args->quantized.data, &request.from.data},
        {"quantized.scales", args->quantized.scales, &request.from.scales},
        {"quantized.global_scale", args->quantized.global_scale, &request.from.global_scale},
        {"zero_points", args->zero_points, &request.from.zero_points},
        {"counts", args->counts, &request.counts},
    };
    SMM_TRY(smm_check_buffers(buffers, sizeof buffers / sizeof buffers[0], 1));
    smm_conversion *conversion = &request.conversion;
    conversion->counts = args->counts;
    conversion->from.data = (void *)args->quantized.data;
    conversion->from.scales = (void *)args->quantized.scales;
    conversion->from.global_scale = (float *)args->quantized.global_scale;
    conversion->zero_points = (int8_t *)args->zero_points;
    conversion->to.data = args->real;
    return request.backend->convert(conversion, &request.device, stream);
}

static smm_status check_same_formats(const smm_operand *from, const smm_operand *to) {
    if (from->type != to->type || from->scales.type != to->scales.type) {
        return smm_fail(SMM_ERROR_INVALID, "to.type and to.scales.type are %s and %s but must be from's, %s and %s",
                        smm_type_name(to->type), smm_type_name(to->scales.type), smm_type_name(from->type),
                        smm_type_name(from->scales.type));
    }
    if (from->scales.block_rows != to->scales.block_rows || from->scales.block_k != to->scales.block_k) {
        return smm_fail(SMM_ERROR_INVALID,
                        "to.scales has blocks of %" PRId64 " x %" PRId64 " but must have from's, %" PRId64
                        " x %" PRId64,
                        to->scales.block_rows, to->scales.block_k, from->scales.block_rows, from->scales.block_k);
    }
    return SMM_OK;
}

// As resolve_side(), but the elements may be absent.
static smm_status resolve_repacked(const char *owner, smm_shape shape, const smm_operand *given, smm_operand *operand,
                                   smm_operand_footprints *footprints) {
    *operand = *given;
    if (given->type == SMM_TYPE_NONE) {
        operand->type = SMM_TYPE_E4M3;
        operand->row_stride = operand->k_stride = operand->group_stride = 0;
    }
    SMM_TRY(resolve_side(owner, shape, operand, footprints));
    if (given->type == SMM_TYPE_NONE) {
        operand->type = SMM_TYPE_NONE;
        footprints->data = (smm_footprint){0};
    }
    return SMM_OK;
}

static smm_status resolve_repack(const smm_repack_desc *given, const smm_device *device, checked_request *request) {
    smm_repack_desc full;
    SMM_TRY(smm_read_struct("desc", given, SMM_FIRST_SIZE(smm_repack_desc, sm_limit), &full, sizeof full));
    const smm_repack_desc *desc = &full;
    const smm_shape shape = {.rows = desc->rows,
                             .columns = desc->k,
                             .groups = desc->groups ? desc->groups : 1,
                             .has_group_axis = true,
                             .zero_strides_repeat = desc->zero_strides_repeat};
    SMM_TRY(start_request(shape, desc->sm_limit, device, request));
    smm_conversion *conversion = &request->conversion;
    SMM_TRY(resolve_repacked("from.", shape, &desc->from, &conversion->from.layout, &request->from));
    SMM_TRY(resolve_repacked("to.", as_output(shape), &desc->to, &conversion->to.layout, &request->to));
    SMM_TRY(check_same_formats(&desc->from, &desc->to));
    conversion->kind = SMM_CONVERSION_COPY;
    smm_count_blocks(conversion, &conversion->to.layout.scales);
    SMM_TRY(check_output("to", &request->to.data));
    return check_output("to.scales", &request->to.scales);
}

smm_status smm_repack(const smm_repack_desc *desc, const smm_device *device, const smm_repack_args *args,
                      void *stream) {
    checked_request request;
    SMM_TRY(resolve_repack(desc, device, &request));
    smm_repack_args full;
    SMM_TRY(smm_read_struct("args", args, SMM_FIRST_SIZE(smm_repack_args, to_scales), &full, sizeof full));
    args = &full;
    const smm_buffer buffers[] = {
        {"to_data", args->to_data, &request.to.data},
        {"to_scales", args->to_scales, &request.to.scales},
        {"from_data", args->from_data, &request.from.data},
        {"from_scales", args->from_scales, &request.from.scales},
    };
    SMM_TRY(smm_check_buffers(buffers, sizeof buffers / sizeof buffers[0], 2));
    smm_conversion *conversion = &request.conversion;
    conversion->from.data = (void *)args->from_data;
    conversion->from.scales = (void *)args->from_scales;
    conversion->to.data = args->to_data;
    conversion->to.scales = args->to_scales;
    return request.backend->convert(conversion, &request.device, stream);
}

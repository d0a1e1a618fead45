// Quantising, its inverse, and copies between layouts.
#include <inttypes.h>

#include "operand.h"
#include "plans.h"
#include "workspace.h"

/// What DeepGEMM's casts raise amax to.
static const float PEER_AMAX_FLOOR = 1e-4F;

typedef struct quantize_form {
    ffi_operand_form real;
    ffi_operand_form quantized;
    int64_t grouping;
    int64_t floors_amax;
    int64_t compute_global_scale;
    int64_t inverse;
    int64_t amax_floor_bits;  ///< Those of an f32. Non-zero, it takes the place of `floors_amax`.
    int64_t activation;
} quantize_form;

enum { WORKSPACE, REAL, DATA, SCALES, GLOBAL_SCALE, COUNTS, ZERO_POINTS };

typedef struct quantize_tensors {
    ffi_tensor real;
    ffi_operand quantized;
    ffi_tensor counts;
    ffi_tensor zero_points;
} quantize_tensors;

static int check_devices(const ffi_operand *operand, const ffi_tensor *first) {
    FFI_TRY(ffi_check_device(&operand->data, first));
    FFI_TRY(ffi_check_device(&operand->scales, first));
    return ffi_check_device(&operand->global_scale, first);
}

static int check_extents(const ffi_tensor *tensor, const ffi_matrix *extents, const ffi_matrix *wanted) {
    if (extents->groups.size != wanted->groups.size || extents->rows.size != wanted->rows.size ||
        extents->columns.size != wanted->columns.size) {
        return FFI_INVALID("%s has shape %s but must hold %s elements, as (groups, rows, K)", tensor->name,
                           ffi_shape_text(tensor).chars, ffi_matrix_text(wanted, FFI_AXES_ROWS_FIRST, true).chars);
    }
    return 0;
}

static int read_tensors(const quantize_form *form, ffi_args args, quantize_tensors *t) {
    FFI_TRY(ffi_read_tensor(ffi_arg(args, REAL), form->real.name, &t->real));
    FFI_TRY(ffi_read_operand(&form->quantized, ffi_arg(args, DATA), ffi_arg(args, SCALES), ffi_arg(args, GLOBAL_SCALE),
                             &t->quantized));
    FFI_TRY(ffi_read_tensor(ffi_arg(args, COUNTS), "mask", &t->counts));
    FFI_TRY(ffi_read_tensor(ffi_arg(args, ZERO_POINTS), "q.zero_points", &t->zero_points));
    FFI_TRY(ffi_require(&t->real));
    FFI_TRY(ffi_check_device(&t->zero_points, &t->real));
    FFI_TRY(check_devices(&t->quantized, &t->real));
    return ffi_check_device(&t->counts, &t->real);
}

static float amax_floor_of(const quantize_form *form) {
    const union {
        uint32_t bits;
        float value;
    } given = {(uint32_t)form->amax_floor_bits};
    return given.bits == 0 && form->floors_amax ? PEER_AMAX_FLOOR : given.value;
}

static int describe(const quantize_form *form, const quantize_tensors *t, smm_quantize_desc *desc) {
    const bool grouped = form->grouping != SMM_GROUPING_DENSE;
    smm_operand real = {0};
    ffi_matrix extents;
    ffi_matrix quantized_extents;
    *desc = (smm_quantize_desc){
        .size = sizeof *desc,
        .zero_strides_repeat = true,
        .grouping = (smm_grouping)form->grouping,
        .rule = (smm_scale_rule)form->quantized.scale_rule,
        .amax_floor = amax_floor_of(form),
        .compute_global_scale = form->compute_global_scale != 0,
        .sm_limit = ffi_sm_limit(),
        .activation = (smm_activation)form->activation,
    };
    FFI_TRY(ffi_describe_data(&form->real, &t->real, grouped, &real, &extents));
    if (desc->activation != SMM_ACTIVATION_NONE) {
        if (extents.columns.size % 2 != 0) {
            return FFI_INVALID("%s has shape %s but its last axis must be the gate, then as many", t->real.name,
                               ffi_shape_text(&t->real).chars);
        }
        extents.columns.size /= 2;
    }
    FFI_TRY(ffi_describe_data(&form->quantized, &t->quantized.data, grouped, &desc->quantized, &quantized_extents));
    FFI_TRY(check_extents(&t->quantized.data, &quantized_extents, &extents));
    desc->rows = extents.rows.size;
    desc->k = extents.columns.size;
    desc->groups = extents.groups.size;
    desc->real = (smm_matrix){real.type, real.row_stride, real.k_stride, real.group_stride};
    if (desc->grouping == SMM_GROUPING_MASKED) {
        FFI_TRY(ffi_check_counts(&t->counts, desc->groups, "the count of rows in each group"));
    }
    FFI_TRY(ffi_describe_scales(&form->quantized, &t->quantized, &extents, grouped, &desc->quantized));
    return ffi_describe_zero_points(&t->zero_points, &desc->quantized, desc->groups, desc->rows, desc->k,
                                    &desc->zero_points);
}

static int call_quantize(void *bound, const TVMFFIAny *values, int32_t count, TVMFFIAny *result) {
    (void)result;
    const quantize_form *form = bound;
    const ffi_args args = {values, count};
    quantize_tensors t;
    smm_quantize_desc desc;
    smm_device device;
    smm_quantize_info info = {.size = sizeof info};
    FFI_TRY(read_tensors(form, args, &t));
    FFI_TRY(describe(form, &t, &desc));
    FFI_TRY(ffi_query_device(t.real.device, &device));
    FFI_TRY(ffi_check(smm_quantize_query(&desc, &device, &info)));
    FFI_TRY(ffi_check_tiled_scales(&t.quantized, &desc.quantized, info.scales_bytes));
    void *stream = ffi_current_stream(t.real.device);
    const int32_t *counts = (const int32_t *)t.counts.data;
    if (form->inverse) {
        const smm_dequantize_args buffers = {sizeof buffers, ffi_operand_args(&t.quantized), counts, t.real.data,
                                             t.zero_points.data};
        return ffi_check(smm_dequantize(&desc, &device, &buffers, stream));
    }
    ffi_workspace workspace;
    int failed = ffi_acquire_workspace(ffi_arg(args, WORKSPACE), &t.real, info.workspace_bytes, &workspace);
    if (!failed) {
        const smm_quantize_args buffers = {
            .size = sizeof buffers,
            .real = t.real.data,
            .counts = counts,
            .data = t.quantized.data.data,
            .scales = t.quantized.scales.data,
            .global_scale = (float *)t.quantized.global_scale.data,
            .workspace = workspace.data,
            .workspace_bytes = info.workspace_bytes,
            .zero_points = t.zero_points.data,
        };
        failed = ffi_check(smm_quantize(&desc, &device, &buffers, stream));
    }
    ffi_release_workspace(&workspace);
    return failed;
}

/// bind_quantize(name, value, ...) -> function(workspace, real, data, scales, global_scale, counts, zero_points)
static int bind_quantize(ffi_args args, TVMFFIAny *result) {
    static const ffi_field fields[] = {
        FFI_STRUCT_FIELD(quantize_form, real, FFI_OPERAND_FIELDS),
        FFI_STRUCT_FIELD(quantize_form, quantized, FFI_OPERAND_FIELDS),
        FFI_NUMBER_FIELD(quantize_form, grouping),
        FFI_NUMBER_FIELD(quantize_form, floors_amax),
        FFI_NUMBER_FIELD(quantize_form, compute_global_scale),
        FFI_NUMBER_FIELD(quantize_form, inverse),
        FFI_NUMBER_FIELD(quantize_form, amax_floor_bits),
        FFI_NUMBER_FIELD(quantize_form, activation),
        {0},
    };
    return ffi_bind(args, fields, sizeof(quantize_form), call_quantize, result);
}
FFI_EXPORT(bind_quantize)

typedef struct repack_form {
    ffi_operand_form source;
    ffi_operand_form target;
    int64_t grouped;
} repack_form;

enum { REPACK_GROUPS = 1, REPACK_ROWS, REPACK_K, SOURCE_DATA, SOURCE_SCALES, TARGET_DATA, TARGET_SCALES };

static int describe_layout(const ffi_operand_form *form, const ffi_operand *operand, const ffi_matrix *extents,
                           bool grouped, smm_operand *desc) {
    desc->row_order = (smm_row_order)form->row_order;  // Scales that move alone have one too.
    if (form->types.allowed != 0) {
        ffi_matrix found;
        FFI_TRY(ffi_describe_data(form, &operand->data, grouped, desc, &found));
        FFI_TRY(check_extents(&operand->data, &found, extents));
    }
    FFI_TRY(ffi_describe_scales(form, operand, extents, grouped, desc));
    return ffi_check_tiled_scales(operand, desc, ffi_tiled_bytes(&desc->scales, extents));
}

static int read_extent(ffi_args args, int32_t index, const char *name, ffi_axis *axis) {
    *axis = (ffi_axis){0};
    FFI_TRY(ffi_read_int(ffi_arg(args, index), name, &axis->size));
    if (axis->size < 0 || axis->size > INT32_MAX) {
        return FFI_INVALID("%s is %" PRId64 " but must be from 0 to 2^31 - 1", name, axis->size);
    }
    return 0;
}

static int call_repack(void *bound, const TVMFFIAny *values, int32_t count, TVMFFIAny *result) {
    (void)result;
    const repack_form *form = bound;
    const ffi_args args = {values, count};
    const TVMFFIAny none = {0};
    ffi_matrix extents;
    ffi_operand source;
    ffi_operand target;
    FFI_TRY(read_extent(args, REPACK_GROUPS, "groups", &extents.groups));
    FFI_TRY(read_extent(args, REPACK_ROWS, "rows", &extents.rows));
    FFI_TRY(read_extent(args, REPACK_K, "K", &extents.columns));
    FFI_TRY(ffi_read_operand(&form->source, ffi_arg(args, SOURCE_DATA), ffi_arg(args, SOURCE_SCALES), &none, &source));
    FFI_TRY(ffi_read_operand(&form->target, ffi_arg(args, TARGET_DATA), ffi_arg(args, TARGET_SCALES), &none, &target));
    const ffi_tensor *first = source.data.present ? &source.data : &source.scales;
    FFI_TRY(ffi_require(first));
    FFI_TRY(check_devices(&source, first));
    FFI_TRY(check_devices(&target, first));

    smm_repack_desc desc = {.size = sizeof desc,
                            .zero_strides_repeat = true,
                            .rows = extents.rows.size,
                            .k = extents.columns.size,
                            .groups = extents.groups.size,
                            .sm_limit = ffi_sm_limit()};
    smm_device device;
    FFI_TRY(describe_layout(&form->source, &source, &extents, form->grouped != 0, &desc.from));
    FFI_TRY(describe_layout(&form->target, &target, &extents, form->grouped != 0, &desc.to));
    FFI_TRY(ffi_query_device(first->device, &device));
    const smm_repack_args buffers = {sizeof buffers, source.data.data, source.scales.data, target.data.data,
                                     target.scales.data};
    // To smm_repack(), zero groups would mean one.
    return desc.groups == 0 ? 0 : ffi_check(smm_repack(&desc, &device, &buffers, ffi_current_stream(first->device)));
}

/// bind_repack(name, value, ...) -> function(workspace, groups, rows, k, data, scales, target_data, target_scales)
static int bind_repack(ffi_args args, TVMFFIAny *result) {
    static const ffi_field fields[] = {
        FFI_STRUCT_FIELD(repack_form, source, FFI_OPERAND_FIELDS),
        FFI_STRUCT_FIELD(repack_form, target, FFI_OPERAND_FIELDS),
        FFI_NUMBER_FIELD(repack_form, grouped),
        {0},
    };
    return ffi_bind(args, fields, sizeof(repack_form), call_repack, result);
}
FFI_EXPORT(bind_repack)

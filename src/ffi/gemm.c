#include "gemm.h"

#include <inttypes.h>
#include <string.h>

#include "core/formats.h"
#include "operand.h"
#include "plans.h"
#include "workspace.h"

typedef struct gemm_tensors {
    ffi_operand a;
    ffi_operand b;
    ffi_tensor zero_points;
    ffi_tensor out;
    ffi_tensor out_scales;
    ffi_tensor counts;
    ffi_tensor alpha;
    ffi_tensor bias;
    ffi_tensor c;
    ffi_tensor output_scale;
} gemm_tensors;

/// Which tensors have an axis of groups, and what the counts are.
typedef struct grouping_rule {
    bool a;
    bool b;
    bool out;
    const char *counts;
} grouping_rule;

static const grouping_rule GROUPINGS[] = {
    [SMM_GROUPING_DENSE] = {false, false, false, NULL},
    [SMM_GROUPING_BATCHED] = {true, true, true, NULL},
    [SMM_GROUPING_OFFSETS] = {false, true, false, "the first row of each group, then the end of the last"},
    [SMM_GROUPING_ALIGNED_ENDS] = {false, true, false, "the end of each group"},
    [SMM_GROUPING_MASKED] = {true, true, true, "the count of rows in each group"},
    [SMM_GROUPING_ROW_INDEX] = {false, true, false, "the group of each row"},
    [SMM_GROUPING_K_SIZES] = {false, false, true, "the K of each group"},
    [SMM_GROUPING_K_PACKED] = {false, false, true, "the K of each group"},
};

static const ffi_types WIDE_TYPES = {.allowed = FFI_WIDE_TYPES};

typedef int (*tensor_check)(const ffi_tensor *input, const ffi_tensor *other);

static int check_inputs(const gemm_tensors *t, tensor_check check, const ffi_tensor *other) {
    const ffi_tensor *inputs[] = {
        &t->a.data,         &t->b.data, &t->a.scales, &t->b.scales,     &t->counts, &t->a.global_scale,
        &t->b.global_scale, &t->alpha,  &t->bias,     &t->output_scale, &t->c,      &t->zero_points};
    for (size_t i = 0; i < FFI_COUNT(inputs); i++) {
        FFI_TRY(check(inputs[i], other));
    }
    return 0;
}

static int read_tensors(const ffi_gemm_form *form, ffi_args args, gemm_tensors *t) {
    FFI_TRY(ffi_read_operand(&form->a, ffi_arg(args, FFI_GEMM_A), ffi_arg(args, FFI_GEMM_A_SCALES),
                             ffi_arg(args, FFI_GEMM_A_GLOBAL_SCALE), &t->a));
    FFI_TRY(ffi_read_operand(&form->b, ffi_arg(args, FFI_GEMM_B), ffi_arg(args, FFI_GEMM_B_SCALES),
                             ffi_arg(args, FFI_GEMM_B_GLOBAL_SCALE), &t->b));
    FFI_TRY(ffi_read_tensor(ffi_arg(args, FFI_GEMM_B_ZERO_POINTS), "weight.zero_points", &t->zero_points));
    FFI_TRY(ffi_read_tensor(ffi_arg(args, FFI_GEMM_OUT), form->out_name, &t->out));
    FFI_TRY(ffi_read_tensor(ffi_arg(args, FFI_GEMM_OUT_SCALES), "out.scales", &t->out_scales));
    FFI_TRY(ffi_read_tensor(ffi_arg(args, FFI_GEMM_COUNTS), form->counts_name, &t->counts));
    FFI_TRY(ffi_read_tensor(ffi_arg(args, FFI_GEMM_ALPHA), "alpha", &t->alpha));
    FFI_TRY(ffi_read_tensor(ffi_arg(args, FFI_GEMM_BIAS), "bias", &t->bias));
    FFI_TRY(ffi_read_tensor(ffi_arg(args, FFI_GEMM_C), "c", &t->c));
    FFI_TRY(ffi_read_tensor(ffi_arg(args, FFI_GEMM_OUTPUT_SCALE), "scale_result", &t->output_scale));
    FFI_TRY(ffi_require(&t->a.data));
    FFI_TRY(check_inputs(t, ffi_check_device, &t->a.data));
    FFI_TRY(ffi_check_device(&t->out_scales, &t->a.data));
    return ffi_check_device(&t->out, &t->a.data);
}

static int mismatch(const gemm_tensors *t, const ffi_text *b_shape, const char *what, int64_t of_a, int64_t of_b) {
    return FFI_INVALID("%s has shape %s and %s has shape %s, but their %s must agree: %" PRId64 " and %" PRId64,
                       t->a.data.name, ffi_shape_text(&t->a.data).chars, t->b.data.name, b_shape->chars, what, of_a,
                       of_b);
}

static int use_packed_strides(const ffi_tensor *data, smm_operand *desc) {
    desc->row_stride = desc->k_stride = desc->group_stride = 0;
    return ffi_check_buffer(data, 0, "the K-grouped layout");
}

static int describe_operands(const ffi_gemm_form *form, const gemm_tensors *t, smm_gemm_desc *desc) {
    const grouping_rule *rule = &GROUPINGS[desc->grouping];
    // In a batch, an operand with no group axis or with one group is shared by all.
    const bool shares = desc->grouping == SMM_GROUPING_BATCHED;
    const bool a_grouped = rule->a && !(shares && t->a.data.rank == 2);
    const bool b_grouped = rule->b && !(shares && t->b.data.rank == 2 && a_grouped);
    ffi_matrix a;
    ffi_matrix b;
    FFI_TRY(ffi_describe_data(&form->a, &t->a.data, a_grouped, &desc->a, &a));
    FFI_TRY(ffi_describe_data(&form->b, &t->b.data, b_grouped, &desc->b, &b));
    const bool strided = form->a.scale_layout == SMM_SCALES_STRIDED && form->b.scale_layout == SMM_SCALES_STRIDED;
    const bool is_shared = shares && strided && (a.groups.size == 1 || b.groups.size == 1);
    if (a.columns.size != b.columns.size || (rule->a && a.groups.size != b.groups.size && !is_shared)) {
        const ffi_text b_shape = form->b.packing.code != 0 ? ffi_matrix_text(&b, FFI_AXES_ROWS_FIRST, b_grouped)
                                                           : ffi_shape_text(&t->b.data);
        return a.columns.size != b.columns.size
                   ? mismatch(t, &b_shape, "K", a.columns.size, b.columns.size)
                   : mismatch(t, &b_shape, "counts of groups", a.groups.size, b.groups.size);
    }
    desc->m = a.rows.size;
    desc->n = b.rows.size;
    desc->k = a.columns.size;
    desc->groups = b.groups.size != 1 ? b.groups.size : a.groups.size;
    if (rule->out && !rule->b) {
        desc->groups = t->out.rank > 0 ? t->out.shape[0] : 1;
    }
    if (desc->grouping == SMM_GROUPING_K_PACKED) {
        FFI_TRY(use_packed_strides(&t->a.data, &desc->a));
        FFI_TRY(use_packed_strides(&t->b.data, &desc->b));
    }
    FFI_TRY(ffi_describe_scales(&form->a, &t->a, &a, a_grouped, &desc->a));
    FFI_TRY(ffi_describe_weight(&form->b, &t->b, &t->zero_points, &b, b_grouped, desc));
    ffi_describe_cast(&form->a, &desc->a);
    ffi_describe_cast(&form->b, &desc->b);
    return 0;
}

static int describe_matrix(const ffi_gemm_form *form, const ffi_tensor *tensor, const ffi_types *types,
                           const smm_gemm_desc *desc, int64_t columns, smm_matrix *result) {
    const ffi_axes axes = (ffi_axes)form->out_axes;
    const bool grouped = GROUPINGS[desc->grouping].out;
    const ffi_matrix wanted = {{grouped ? desc->groups : 1, 0}, {desc->m, 0}, {columns, 0}};
    ffi_matrix matrix = {{-1, 0}, {-1, 0}, {-1, 0}};
    FFI_TRY(ffi_read_type(tensor, types, &result->type));
    if (axes == FFI_AXES_FOLDED || tensor->rank == 2 + grouped) {
        FFI_TRY(ffi_read_matrix(tensor, axes, grouped, &matrix));
    }
    if (matrix.groups.size != wanted.groups.size || matrix.rows.size != desc->m || matrix.columns.size != columns) {
        return FFI_INVALID("%s has shape %s but must have shape %s", tensor->name, ffi_shape_text(tensor).chars,
                           ffi_matrix_text(&wanted, axes, grouped).chars);
    }
    return ffi_matrix_strides(tensor, &matrix, &result->row_stride, &result->column_stride, &result->group_stride);
}

static int describe_out_scales(const ffi_gemm_form *form, const ffi_tensor *scales, int64_t columns,
                               smm_gemm_desc *desc) {
    static const ffi_types f32 = {.allowed = FFI_TYPE_BIT(SMM_TYPE_F32)};
    const int64_t block = form->out_scale_block;
    smm_matrix grid;
    FFI_TRY(describe_matrix(form, scales, &f32, desc, (columns + block - 1) / block, &grid));
    desc->d_scales = (smm_scales){.type = grid.type,
                                  .block_rows = 1,
                                  .block_k = block,
                                  .row_stride = grid.row_stride,
                                  .k_stride = grid.column_stride,
                                  .group_stride = grid.group_stride};
    desc->d_rule = (smm_scale_rule)form->out_scale_rule;
    return 0;
}

static int describe_alpha(const ffi_tensor *alpha, smm_gemm_desc *desc) {
    FFI_TRY(ffi_read_type(alpha, &WIDE_TYPES, &desc->alpha.type));
    const bool by_row = desc->grouping == SMM_GROUPING_DENSE;
    const int64_t count = ffi_element_count(alpha);
    if (count != 1 && (count != (by_row ? desc->m : desc->groups) || alpha->shape[0] != count)) {
        return FFI_INVALID("alpha has shape %s but must hold one value, or one for each %s",
                           ffi_shape_text(alpha).chars, by_row ? "row" : "group");
    }
    *(by_row ? &desc->alpha.row_stride : &desc->alpha.group_stride) = count > 1 ? alpha->strides[0] : 0;
    return 0;
}

static int describe_epilogue(const ffi_gemm_form *form, const gemm_tensors *t, smm_gemm_desc *desc) {
    desc->activation = (smm_activation)form->activation;
    desc->gate_limit = smm_f32_from_bits((uint32_t)form->gate_limit_bits);
    const bool gated = smm_is_gated(desc->activation);
    if (gated && desc->n % 2 != 0) {
        return FFI_INVALID("%s has N = %" PRId64 " but a gated activation needs an even N", t->b.data.name, desc->n);
    }
    const int64_t columns = gated ? desc->n / 2 : desc->n;
    FFI_TRY(describe_matrix(form, &t->out, &form->out_types, desc, columns, &desc->d));
    if (form->out_scale_block > 0) {
        FFI_TRY(describe_out_scales(form, &t->out_scales, columns, desc));
    }
    if (t->c.present) {
        FFI_TRY(describe_matrix(form, &t->c, &WIDE_TYPES, desc, desc->n, &desc->c));
    }
    if (t->alpha.present) {
        FFI_TRY(describe_alpha(&t->alpha, desc));
    }
    desc->has_output_scale = t->output_scale.present;
    if (t->output_scale.present) {
        FFI_TRY(ffi_check_factors(&t->output_scale, 1));
    }
    return t->bias.present ? ffi_describe_bias(&t->bias, desc) : 0;
}

static int keep_batch_invariant(const ffi_gemm_form *form, smm_operand *a) {
    const bool finds_pooled_scale =
        form->computes_global_scale || (a->cast_rule != SMM_SCALE_GIVEN && a->scales.block_rows != 1);
    if (form->a.has_pooled_scale || finds_pooled_scale) {
        return FFI_INVALID(
            "%s has a scale that is found from several of its rows, which batch_invariant does not allow: give that "
            "scale, or use a format in which each row has its own",
            form->a.name);
    }
    if (form->a.scale_may_be_per_row) {
        // A scale for the tensor is applied later than one for a row, which rounds differently. So all rows repeat it.
        a->scales = (smm_scales){.type = a->scales.type, .block_rows = 1, .k_stride = 1};
    }
    return 0;
}

static int describe(const ffi_gemm_form *form, ffi_args args, const gemm_tensors *t, smm_gemm_desc *desc) {
    memset(desc, 0, sizeof *desc);
    desc->size = sizeof *desc;
    desc->zero_strides_repeat = true;  // A tensor has every stride, so a zero is an expanded view.
    desc->grouping = (smm_grouping)form->grouping;
    desc->group_alignment = (int32_t)form->group_alignment;
    desc->sm_limit = form->sm_limit < INT32_MAX ? (int32_t)form->sm_limit : INT32_MAX;
    desc->zero_unused_rows =
        form->zero_padding || (desc->grouping == SMM_GROUPING_OFFSETS && ffi_arg(args, FFI_GEMM_OUT_IS_NEW)->v_int64);
    if (ffi_arg(args, FFI_GEMM_EXPECTED_ROWS)->type_index != kTVMFFINone) {
        FFI_TRY(ffi_read_int(ffi_arg(args, FFI_GEMM_EXPECTED_ROWS), "expected_m", &desc->expected_rows));
        if (desc->expected_rows < 0) {
            return FFI_INVALID("expected_m is %" PRId64 " but must not be negative", desc->expected_rows);
        }
    }
    FFI_TRY(describe_operands(form, t, desc));
    if (form->computes_global_scale) {
        desc->a.global_scale = (smm_global_scale)form->a.global_scale;
        desc->a_computes_global_scale = true;
    }
    desc->batch_invariant = form->batch_invariant || ffi_is_batch_invariant();
    if (desc->batch_invariant) {
        FFI_TRY(keep_batch_invariant(form, &desc->a));
    }
    FFI_TRY(describe_epilogue(form, t, desc));
    const char *counts = GROUPINGS[desc->grouping].counts;
    const int64_t length =
        desc->grouping == SMM_GROUPING_ROW_INDEX ? desc->m : desc->groups + (desc->grouping == SMM_GROUPING_OFFSETS);
    return counts != NULL ? ffi_check_counts(&t->counts, length, counts) : 0;
}

static int check_apart(const ffi_tensor *input, const ffi_tensor *out) {
    const uintptr_t start = (uintptr_t)input->data;
    const uintptr_t out_start = (uintptr_t)out->data;
    const bool may_be_out = strcmp(input->name, "c") == 0 && start == out_start;
    if (!may_be_out && start < out_start + (uintptr_t)ffi_span_bytes(out) &&
        out_start < start + (uintptr_t)ffi_span_bytes(input)) {
        return FFI_INVALID("%s (at %p) overlaps %s (at %p) but must not share memory with an input", out->name,
                           (void *)out->data, input->name, (void *)input->data);
    }
    return 0;
}

static int run(const ffi_plan *plan, const gemm_tensors *t, void *workspace, void *stream) {
    const smm_gemm_args buffers = {
        .size = sizeof buffers,
        .a = ffi_operand_args(&t->a),
        .b = ffi_operand_args(&t->b),
        .counts = (const int32_t *)t->counts.data,
        .alpha = t->alpha.data,
        .bias = t->bias.data,
        .c = t->c.data,
        .output_scale = (const float *)t->output_scale.data,
        .d = t->out.data,
        .workspace = workspace,
        .workspace_bytes = plan->info.workspace_bytes,
        .d_scales = t->out_scales.data,
        .b_zero_points = t->zero_points.data,
    };
    const smm_status status = smm_gemm(plan->plan, &buffers, stream);
    if (status == SMM_ERROR_INVALID) {
        // Say it again in the caller's names.
        FFI_TRY(check_inputs(t, check_apart, &t->out));
        FFI_TRY(check_inputs(t, check_apart, &t->out_scales));
        if (t->counts.present && strstr(smm_last_error(), "counts") != NULL) {
            return FFI_INVALID("%s: %s", t->counts.name, smm_last_error());
        }
    }
    return ffi_check(status);
}

int ffi_gemm(const ffi_gemm_form *form, ffi_args args, void *const *stream) {
    gemm_tensors t;
    smm_gemm_desc desc;
    ffi_plan plan;
    FFI_TRY(read_tensors(form, args, &t));
    FFI_TRY(describe(form, args, &t, &desc));
    FFI_TRY(ffi_find_plan(&desc, t.a.data.device, &plan));
    FFI_TRY(ffi_check_tiled_scales(&t.a, &desc.a, plan.info.a_scales_bytes));
    FFI_TRY(ffi_check_tiled_scales(&t.b, &desc.b, plan.info.b_scales_bytes));
    FFI_TRY(ffi_report_plan(&plan, &desc));
    if (plan.dry_run) {
        return 0;
    }
    ffi_workspace workspace;
    int failed =
        ffi_acquire_workspace(ffi_arg(args, FFI_GEMM_WORKSPACE), &t.a.data, plan.info.workspace_bytes, &workspace);
    if (!failed) {
        failed = run(&plan, &t, workspace.data, stream != NULL ? *stream : ffi_current_stream(t.a.data.device));
    }
    ffi_release_workspace(&workspace);
    return failed;
}

static int call_bound(void *form, const TVMFFIAny *args, int32_t count, TVMFFIAny *result) {
    (void)result;
    if ((uint64_t)((const ffi_gemm_form *)form)->grouping >= FFI_COUNT(GROUPINGS)) {
        return FFI_INVALID("the form's grouping is unknown");
    }
    return ffi_gemm(form, (ffi_args){args, count}, NULL);
}

/// bind_gemm(name, value, ...) -> function
static int bind_gemm(ffi_args args, TVMFFIAny *result) {
    static const ffi_field fields[] = {
        FFI_STRUCT_FIELD(ffi_gemm_form, a, FFI_OPERAND_FIELDS),
        FFI_STRUCT_FIELD(ffi_gemm_form, b, FFI_OPERAND_FIELDS),
        FFI_NAME_FIELD(ffi_gemm_form, out_name),
        FFI_STRUCT_FIELD(ffi_gemm_form, out_types, FFI_TYPES_FIELDS),
        FFI_NUMBER_FIELD(ffi_gemm_form, out_axes),
        FFI_NAME_FIELD(ffi_gemm_form, counts_name),
        FFI_NUMBER_FIELD(ffi_gemm_form, grouping),
        FFI_NUMBER_FIELD(ffi_gemm_form, group_alignment),
        FFI_NUMBER_FIELD(ffi_gemm_form, zero_padding),
        FFI_NUMBER_FIELD(ffi_gemm_form, activation),
        FFI_NUMBER_FIELD(ffi_gemm_form, gate_limit_bits),
        FFI_NUMBER_FIELD(ffi_gemm_form, sm_limit),
        FFI_NUMBER_FIELD(ffi_gemm_form, computes_global_scale),
        FFI_NUMBER_FIELD(ffi_gemm_form, out_scale_block),
        FFI_NUMBER_FIELD(ffi_gemm_form, out_scale_rule),
        FFI_NUMBER_FIELD(ffi_gemm_form, batch_invariant),
        {0},
    };
    return ffi_bind(args, fields, sizeof(ffi_gemm_form), call_bound, result);
}
FFI_EXPORT(bind_gemm)

// A mixture-of-experts layer: from its tensors to smm_moe(), and to the bound on its workspace.
#include <inttypes.h>
#include <string.h>

#include "core/formats.h"
#include "operand.h"
#include "plans.h"
#include "workspace.h"

typedef struct moe_form {
    ffi_operand_form x;
    ffi_operand_form hidden;  ///< It has a cast and what goes with that, but no data.
    ffi_operand_form gate_up;
    ffi_operand_form up;
    ffi_operand_form down;
    int64_t x_computes_global_scale;
    int64_t hidden_computes_global_scale;
    int64_t hidden_type;  ///< Before any cast.
    int64_t activation;
    int64_t gate_limit_bits;
    int64_t weights_on_input;
} moe_form;

enum { GATE_UP, UP, DOWN, PRODUCTS };

/// The arguments of a layer. Each product's follow them.
enum {
    ARG_ALLOCATOR,  ///< See ffi_acquire_workspace().
    ARG_OUT_IS_NEW,
    ARG_OUT,
    ARG_X,
    ARG_X_SCALES,
    ARG_X_GLOBAL_SCALE,
    ARG_HIDDEN_SCALE,
    ARG_HIDDEN_GLOBAL_SCALE,
    ARG_INDICES,
    ARG_WEIGHTS,
    ARG_EXPERT_MAP,
    ARG_WORKSPACE,
    ARG_PRODUCTS,
};

/// Those of the bound on its workspace.
enum { BOUND_TOKENS = ARG_ALLOCATOR + 1, BOUND_TOP_K, BOUND_PRODUCTS };

/// Those of a product.
enum { OF_DATA, OF_SCALES, OF_GLOBAL_SCALE, OF_BIAS, OF_ZERO_POINTS, PRODUCT_ARGS };

typedef struct moe_tensors {
    ffi_operand x;
    ffi_operand hidden;
    ffi_operand experts[PRODUCTS];
    ffi_tensor biases[PRODUCTS];
    ffi_tensor zero_points[PRODUCTS];
    ffi_tensor out;
    ffi_tensor indices;
    ffi_tensor weights;
    ffi_tensor expert_map;
} moe_tensors;

static const ffi_types WIDE_TYPES = {.allowed = FFI_WIDE_TYPES};

static const ffi_operand_form *form_of(const moe_form *form, int product) {
    return product == GATE_UP ? &form->gate_up : product == UP ? &form->up : &form->down;
}

static int check_devices(const ffi_operand *operand, const ffi_tensor *first) {
    FFI_TRY(ffi_check_device(&operand->data, first));
    FFI_TRY(ffi_check_device(&operand->scales, first));
    return ffi_check_device(&operand->global_scale, first);
}

// ---- The experts ----

static int read_experts(const moe_form *form, ffi_args args, int32_t first, moe_tensors *t) {
    static const char *const bias_names[] = {"gate_up_bias", "up_bias", "down_bias"};
    const ffi_tensor *gate_up = &t->experts[GATE_UP].data;
    for (int i = 0; i < PRODUCTS; i++, first += PRODUCT_ARGS) {
        FFI_TRY(ffi_read_operand(form_of(form, i), ffi_arg(args, first + OF_DATA), ffi_arg(args, first + OF_SCALES),
                                 ffi_arg(args, first + OF_GLOBAL_SCALE), &t->experts[i]));
        FFI_TRY(ffi_read_tensor(ffi_arg(args, first + OF_BIAS), bias_names[i], &t->biases[i]));
        FFI_TRY(ffi_read_tensor(ffi_arg(args, first + OF_ZERO_POINTS), "zero_points", &t->zero_points[i]));
        if (i != UP || t->biases[i].present) {
            FFI_TRY(ffi_require(&t->experts[i].data));
        }
        FFI_TRY(check_devices(&t->experts[i], gate_up));
        FFI_TRY(ffi_check_device(&t->biases[i], gate_up));
        FFI_TRY(ffi_check_device(&t->zero_points[i], gate_up));
    }
    return 0;
}

/// An expert's tiles have no gaps, but may lie apart from the next one's, as when gate and up are views of one stack.
static int describe_tiles(ffi_operand experts, ffi_matrix b, smm_operand *desc) {
    ffi_tensor *scales = &experts.scales;
    if (scales->rank == 3 && scales->shape[0] == b.groups.size && b.groups.size > 1 && scales->strides[0] > 0) {
        desc->scales.group_stride = scales->strides[0];
        scales->shape[0] = b.groups.size = 1;
    }
    return ffi_check_tiled_scales(&experts, desc, ffi_tiled_bytes(&desc->scales, &b));
}

static int describe_product(const moe_form *form, const moe_tensors *t, int product, int64_t tokens,
                            smm_gemm_desc *desc) {
    const ffi_operand *experts = &t->experts[product];
    ffi_matrix b;
    FFI_TRY(ffi_describe_data(form_of(form, product), &experts->data, true, &desc->b, &b));
    if (b.groups.size > SMM_MOE_MAX_EXPERTS) {
        return FFI_INVALID("%s holds %" PRId64 " experts but a layer takes at most %d", experts->data.name,
                           b.groups.size, SMM_MOE_MAX_EXPERTS);
    }
    desc->size = sizeof *desc;
    desc->zero_strides_repeat = true;  // A tensor has every stride, so a zero is an expanded view.
    desc->batch_invariant = ffi_is_batch_invariant();
    desc->m = tokens;
    desc->n = b.rows.size;
    desc->k = b.columns.size;
    desc->groups = b.groups.size;
    FFI_TRY(ffi_describe_weight(form_of(form, product), experts, &t->zero_points[product], &b, true, desc));
    if (desc->b.scales.layout != SMM_SCALES_STRIDED) {
        FFI_TRY(describe_tiles(*experts, b, &desc->b));
    }
    return t->biases[product].present ? ffi_describe_bias(&t->biases[product], desc) : 0;
}

static int check_shape(const char *name, const smm_gemm_desc *desc, const int64_t wanted[3], const char *why) {
    const int64_t shape[] = {desc->groups, desc->n, desc->k};
    if (memcmp(shape, wanted, sizeof shape) != 0) {
        return FFI_INVALID("%s has shape %s but must have shape %s: %s", name, ffi_tuple_text(shape, 3).chars,
                           ffi_tuple_text(wanted, 3).chars, why);
    }
    return 0;
}

static void describe_cast(const ffi_operand_form *form, bool computes_global_scale, smm_gemm_desc *desc) {
    ffi_describe_cast(form, &desc->a);
    if (computes_global_scale) {
        desc->a.global_scale = (smm_global_scale)form->global_scale;
        desc->a_computes_global_scale = true;
    }
}

/// Fills all but the tokens, the given scales and the result.
static int describe_experts(const moe_form *form, const moe_tensors *t, int64_t tokens, int64_t top_k,
                            ffi_layer *layer) {
    if (tokens < 0 || tokens > SMM_MOE_MAX_TOKENS) {
        return FFI_INVALID("there are %" PRId64 " tokens but a layer takes from 0 to %d", tokens, SMM_MOE_MAX_TOKENS);
    }
    if (top_k < 1 || top_k > SMM_MOE_MAX_TOP_K) {
        return FFI_INVALID("top_k is %" PRId64 " but a token must choose from 1 to %d experts", top_k,
                           SMM_MOE_MAX_TOP_K);
    }
    memset(layer, 0, sizeof *layer);
    layer->desc.size = sizeof layer->desc;
    layer->desc.top_k = (int32_t)top_k;
    layer->desc.weights_on_input = form->weights_on_input != 0;
    smm_gemm_desc *first = &layer->gate_up;
    FFI_TRY(describe_product(form, t, GATE_UP, tokens, first));
    FFI_TRY(describe_product(form, t, DOWN, tokens, &layer->down));
    first->activation = (smm_activation)form->activation;
    first->gate_limit = smm_f32_from_bits((uint32_t)form->gate_limit_bits);
    int64_t width = first->n;
    if (t->experts[UP].data.present) {
        FFI_TRY(describe_product(form, t, UP, tokens, &layer->up));
        FFI_TRY(check_shape("up", &layer->up, (int64_t[]){first->groups, first->n, first->k}, "that of gate_up"));
    } else if (smm_is_gated(first->activation) && first->n % 2 != 0) {
        return FFI_INVALID("gate_up has N = %" PRId64 " but a gated activation needs an even N", first->n);
    } else {
        width = smm_output_columns(first);
    }
    describe_cast(&form->x, form->x_computes_global_scale, first);
    describe_cast(&form->hidden, form->hidden_computes_global_scale, &layer->down);
    layer->down.a.type = (smm_type)form->hidden_type;
    return check_shape("down", &layer->down, (int64_t[]){first->groups, layer->down.n, width},
                       "the experts of gate_up, and a column for each hidden value that it makes");
}

// ---- A call ----

static int read_tensors(const moe_form *form, ffi_args args, moe_tensors *t) {
    const TVMFFIAny none = {0};
    FFI_TRY(ffi_read_operand(&form->x, ffi_arg(args, ARG_X), ffi_arg(args, ARG_X_SCALES),
                             ffi_arg(args, ARG_X_GLOBAL_SCALE), &t->x));
    FFI_TRY(ffi_read_operand(&form->hidden, &none, ffi_arg(args, ARG_HIDDEN_SCALE),
                             ffi_arg(args, ARG_HIDDEN_GLOBAL_SCALE), &t->hidden));
    FFI_TRY(ffi_read_tensor(ffi_arg(args, ARG_OUT), "out", &t->out));
    FFI_TRY(ffi_read_tensor(ffi_arg(args, ARG_INDICES), "indices", &t->indices));
    FFI_TRY(ffi_read_tensor(ffi_arg(args, ARG_WEIGHTS), "weights", &t->weights));
    FFI_TRY(ffi_read_tensor(ffi_arg(args, ARG_EXPERT_MAP), "expert_map", &t->expert_map));
    FFI_TRY(read_experts(form, args, ARG_PRODUCTS, t));
    const ffi_tensor *x = &t->x.data;
    const ffi_tensor *required[] = {x, &t->experts[GATE_UP].data, &t->out, &t->indices, &t->weights};
    for (size_t i = 0; i < FFI_COUNT(required); i++) {
        FFI_TRY(ffi_require(required[i]));
        FFI_TRY(ffi_check_device(required[i], x));
    }
    FFI_TRY(ffi_check_device(&t->expert_map, x));
    FFI_TRY(check_devices(&t->x, x));
    return check_devices(&t->hidden, x);
}

/// Checks for the leading axes of `x`, and then `columns` that are contiguous.
static int check_for_each_token(const ffi_tensor *tensor, const ffi_tensor *x, int64_t columns, ffi_matrix *matrix) {
    int64_t wanted[FFI_MAX_RANK];
    memcpy(wanted, x->shape, sizeof wanted);
    wanted[x->rank - 1] = columns;
    if (tensor->rank != x->rank || memcmp(tensor->shape, wanted, (size_t)x->rank * sizeof *wanted) != 0) {
        return FFI_INVALID("%s has shape %s but must have shape %s, as x has shape %s", tensor->name,
                           ffi_shape_text(tensor).chars, ffi_tuple_text(wanted, x->rank).chars,
                           ffi_shape_text(x).chars);
    }
    FFI_TRY(ffi_read_matrix(tensor, FFI_AXES_FOLDED, false, matrix));
    if (matrix->columns.stride != 1 && columns > 1 && matrix->rows.size > 0) {
        return FFI_INVALID("%s has strides %s but its last must be 1", tensor->name,
                           ffi_tuple_text(tensor->strides, tensor->rank).chars);
    }
    return 0;
}

static int check_choices(const ffi_tensor *tensor, const ffi_tensor *x, int64_t top_k) {
    ffi_matrix matrix;
    FFI_TRY(check_for_each_token(tensor, x, top_k, &matrix));
    if (matrix.rows.size > 1 && matrix.rows.stride != top_k) {
        return FFI_INVALID("%s has strides %s but must be contiguous", tensor->name,
                           ffi_tuple_text(tensor->strides, tensor->rank).chars);
    }
    return 0;
}

static int describe_routing(const moe_tensors *t, smm_moe_desc *desc) {
    const DLDataType dtype = t->indices.dtype;
    if (dtype.code != kDLInt || (dtype.bits != 32 && dtype.bits != 64) || dtype.lanes != 1) {
        return FFI_INVALID("the dtype of indices must be int32 or int64");
    }
    desc->ids_are_64_bit = dtype.bits == 64;
    FFI_TRY(check_choices(&t->indices, &t->x.data, desc->top_k));
    FFI_TRY(check_choices(&t->weights, &t->x.data, desc->top_k));
    FFI_TRY(ffi_read_type(&t->weights, &WIDE_TYPES, &desc->weights_type));
    if (!t->expert_map.present) {
        return 0;
    }
    const int64_t length = smm_min(smm_max(ffi_element_count(&t->expert_map), 1), INT32_MAX);
    desc->mapped_experts = (int32_t)length;
    return ffi_check_counts(&t->expert_map, length, "a vector with an entry for each expert of the model");
}

static int describe(const moe_form *form, const moe_tensors *t, ffi_layer *layer) {
    smm_operand a = {0};
    ffi_matrix x;
    FFI_TRY(ffi_describe_data(&form->x, &t->x.data, false, &a, &x));
    const int64_t top_k = t->indices.rank > 0 ? t->indices.shape[t->indices.rank - 1] : 1;
    FFI_TRY(describe_experts(form, t, x.rows.size, top_k, layer));
    if (x.columns.size != layer->gate_up.k) {
        return FFI_INVALID("x has K = %" PRId64 " and gate_up has K = %" PRId64 ", but they must agree", x.columns.size,
                           layer->gate_up.k);
    }
    if (form->x.has_pooled_scale && layer->gate_up.batch_invariant) {
        return FFI_INVALID("x has a scale that was found from several tokens, which batch_invariant does not allow");
    }
    smm_operand *tokens = &layer->gate_up.a;
    tokens->type = a.type;
    tokens->alignment = a.alignment;
    tokens->row_stride = a.row_stride;
    tokens->k_stride = a.k_stride;
    tokens->group_stride = a.group_stride;
    FFI_TRY(ffi_describe_scales(&form->x, &t->x, &x, false, tokens));
    if (tokens->scales.layout != SMM_SCALES_STRIDED) {
        FFI_TRY(ffi_check_tiled_scales(&t->x, tokens, ffi_tiled_bytes(&tokens->scales, &x)));
    }
    const ffi_matrix hidden = {{1, 0}, x.rows, {layer->down.k, 1}};
    FFI_TRY(ffi_describe_scales(&form->hidden, &t->hidden, &hidden, false, &layer->down.a));
    FFI_TRY(describe_routing(t, &layer->desc));

    smm_matrix *d = &layer->down.d;
    ffi_matrix out;
    FFI_TRY(ffi_read_type(&t->out, &WIDE_TYPES, &d->type));
    FFI_TRY(check_for_each_token(&t->out, &t->x.data, layer->down.n, &out));
    return ffi_matrix_strides(&t->out, &out, &d->row_stride, &d->column_stride, &d->group_stride);
}

static int run(const ffi_plan *plan, const moe_tensors *t, void *workspace) {
    smm_gemm_args products[PRODUCTS];
    for (int i = 0; i < PRODUCTS; i++) {
        products[i] = (smm_gemm_args){.size = sizeof products[i],
                                      .a = ffi_operand_args(i == DOWN ? &t->hidden : &t->x),
                                      .b = ffi_operand_args(&t->experts[i]),
                                      .bias = t->biases[i].data,
                                      .b_zero_points = t->zero_points[i].data};
    }
    products[DOWN].d = t->out.data;
    const smm_moe_args buffers = {.size = sizeof buffers,
                                  .gate_up = &products[GATE_UP],
                                  .up = &products[UP],
                                  .down = &products[DOWN],
                                  .ids = t->indices.data,
                                  .weights = t->weights.data,
                                  .expert_map = (const int32_t *)t->expert_map.data,
                                  .workspace = workspace,
                                  .workspace_bytes = plan->info.workspace_bytes};
    const smm_status status = smm_moe(plan->plan, &buffers, ffi_current_stream(t->x.data.device));
    if (status == SMM_ERROR_INVALID && strncmp(smm_last_error(), "down.d ", strlen("down.d ")) == 0) {
        return FFI_INVALID("out%s", smm_last_error() + strlen("down.d"));
    }
    return ffi_check(status);
}

static int call_layer(void *form, const TVMFFIAny *values, int32_t count, TVMFFIAny *result) {
    (void)result;
    const ffi_args args = {values, count};
    moe_tensors t;
    ffi_layer layer;
    ffi_plan plan;
    FFI_TRY(read_tensors(form, args, &t));
    FFI_TRY(describe(form, &t, &layer));
    FFI_TRY(ffi_find_layer_plan(&layer, t.x.data.device, &plan));
    layer.gate_up.d = layer.down.d;
    FFI_TRY(ffi_report_plan(&plan, &layer.gate_up));
    if (plan.dry_run) {
        return 0;
    }
    const bool is_given = ffi_arg(args, ARG_WORKSPACE)->type_index != kTVMFFINone;
    ffi_workspace workspace;
    int failed = ffi_acquire_workspace(ffi_arg(args, is_given ? ARG_WORKSPACE : ARG_ALLOCATOR), &t.x.data,
                                       plan.info.workspace_bytes, &workspace);
    if (!failed) {
        failed = run(&plan, &t, workspace.data);
    }
    ffi_release_workspace(&workspace);
    return failed;
}

// ---- The bound on the workspace ----

/// What a call may have that the question does not say. Each can change the kernels, and so the workspace.
enum {
    WITH_F16 = 1,
    WITH_BIASES = 2,
    WITH_WEIGHTS_ON_INPUT = 4,
    WITH_GIVEN_SCALES = 8,
    WITH_QUANTIZED_X = 16,
    CASES = 32
};

static void give_scale(smm_gemm_desc *desc) {
    if (desc->a_computes_global_scale) {
        desc->a_computes_global_scale = false;
    } else if (desc->a.cast_type != SMM_TYPE_NONE && desc->a.scales.block_k == 0) {
        desc->a.cast_rule = SMM_SCALE_GIVEN;
        desc->a.scales.block_rows = 0;
    }
}

static void vary(int with, ffi_layer *layer) {
    smm_gemm_desc *products[] = {&layer->gate_up, &layer->up, &layer->down};
    smm_operand *x = &layer->gate_up.a;
    x->type = layer->down.a.type = layer->down.d.type = with & WITH_F16 ? SMM_TYPE_F16 : SMM_TYPE_BF16;
    layer->desc.weights_on_input = with & WITH_WEIGHTS_ON_INPUT;
    for (int i = 0; i < PRODUCTS; i++) {
        if (with & WITH_BIASES) {
            products[i]->bias = (smm_broadcast){x->type, .column_stride = 1, .group_stride = products[i]->n};
        }
        // Batch-invariant mode refuses the scales that it finds over several tokens.
        const bool must_be_given = products[i]->batch_invariant &&
                                   (products[i]->a_computes_global_scale || products[i]->a.scales.block_rows != 1);
        if (with & WITH_GIVEN_SCALES || must_be_given) {
            give_scale(products[i]);
        }
    }
    if (with & WITH_QUANTIZED_X) {
        *x = (smm_operand){.type = x->cast_type, .scales = x->scales, .global_scale = x->global_scale};
        layer->gate_up.a_computes_global_scale = false;
    }
}

static int call_bound(void *form, const TVMFFIAny *values, int32_t count, TVMFFIAny *result) {
    const ffi_args args = {values, count};
    int64_t tokens = 0;
    int64_t top_k = 0;
    moe_tensors t;
    ffi_layer plain;
    FFI_TRY(ffi_read_int(ffi_arg(args, BOUND_TOKENS), "max_tokens", &tokens));
    FFI_TRY(ffi_read_int(ffi_arg(args, BOUND_TOP_K), "top_k", &top_k));
    FFI_TRY(read_experts(form, args, BOUND_PRODUCTS, &t));
    FFI_TRY(describe_experts(form, &t, tokens, top_k, &plain));
    size_t bound = 0;
    for (int with = 0; with < (plain.gate_up.a.cast_type == SMM_TYPE_NONE ? WITH_GIVEN_SCALES : CASES); with++) {
        ffi_layer layer = plain;
        size_t bytes = 0;
        vary(with, &layer);
        FFI_TRY(ffi_bound_layer_workspace(&layer, t.experts[GATE_UP].data.device, &bytes));
        bound = bytes > bound ? bytes : bound;
    }
    *result = ffi_int((int64_t)bound);
    return 0;
}

static const ffi_field FIELDS[] = {
    FFI_STRUCT_FIELD(moe_form, x, FFI_OPERAND_FIELDS),
    FFI_STRUCT_FIELD(moe_form, hidden, FFI_OPERAND_FIELDS),
    FFI_STRUCT_FIELD(moe_form, gate_up, FFI_OPERAND_FIELDS),
    FFI_STRUCT_FIELD(moe_form, up, FFI_OPERAND_FIELDS),
    FFI_STRUCT_FIELD(moe_form, down, FFI_OPERAND_FIELDS),
    FFI_NUMBER_FIELD(moe_form, x_computes_global_scale),
    FFI_NUMBER_FIELD(moe_form, hidden_computes_global_scale),
    FFI_NUMBER_FIELD(moe_form, hidden_type),
    FFI_NUMBER_FIELD(moe_form, activation),
    FFI_NUMBER_FIELD(moe_form, gate_limit_bits),
    FFI_NUMBER_FIELD(moe_form, weights_on_input),
    {0},
};

/// bind_moe(name, value, ...) -> function
static int bind_moe(ffi_args args, TVMFFIAny *result) {
    return ffi_bind(args, FIELDS, sizeof(moe_form), call_layer, result);
}
FFI_EXPORT(bind_moe)

/// bind_moe_workspace(name, value, ...) -> function that returns a count of bytes
static int bind_moe_workspace(ffi_args args, TVMFFIAny *result) {
    return ffi_bind(args, FIELDS, sizeof(moe_form), call_bound, result);
}
FFI_EXPORT(bind_moe_workspace)

#include "cuda/plan/epilogue.h"

#include "core/backend.h"
#include "core/formats.h"

static bool can_defer(const smm_gemm_desc *desc, const smm_operand *operand) {
    const smm_scales *scales = &operand->scales;
    const bool by_rows = scales->block_rows == 1 && operand->row_order == SMM_ROWS_IN_ORDER;
    // A sum of no products must not depend on the scale.
    return scales->type == SMM_TYPE_F32 && operand->cast_rule == SMM_SCALE_GIVEN && desc->k > 0 &&
           scales->block_k >= desc->k && !smm_groups_along_k(desc->grouping) &&
           (by_rows || scales->block_rows == SMM_WHOLE_AXIS);
}

smm_deferred_scales smm_defer_scales(smm_gemm_desc *desc) {
    const smm_scales none = {.block_rows = SMM_WHOLE_AXIS, .block_k = SMM_WHOLE_AXIS};
    smm_scales *a = &desc->a.scales;
    smm_scales *b = &desc->b.scales;
    smm_deferred_scales deferred = {0};
    if (can_defer(desc, &desc->b)) {
        deferred.b = (smm_broadcast){SMM_TYPE_F32, .column_stride = b->row_stride, .group_stride = b->group_stride};
        *b = none;
    }
    // A loop that applies B's f32 scales takes those of FP8 rows for nothing.
    const bool is_free_in_loop =
        b->type == SMM_TYPE_F32 && smm_type_is_fp8(desc->a.type) && (a->block_rows == 1 || desc->batch_invariant);
    if (can_defer(desc, &desc->a) && !is_free_in_loop) {
        deferred.a = (smm_broadcast){SMM_TYPE_F32, .row_stride = a->row_stride, .group_stride = a->group_stride};
        *a = none;
    }
    return deferred;
}

// Where a multiplier joins the sums.
typedef enum place { NOWHERE, GROUP, ROWS, COLUMNS, ELEMENTS } place;

typedef struct places {
    place a;
    place b;
    place alpha;
} places;

static place place_of(const smm_broadcast *input, bool may_have_rows) {
    if (input->type != SMM_TYPE_F32) {
        return input->type == SMM_TYPE_NONE ? NOWHERE : ELEMENTS;
    }
    if (input->column_stride != 0) {
        return input->row_stride == 0 ? COLUMNS : ELEMENTS;
    }
    return input->row_stride != 0 || may_have_rows ? ROWS : GROUP;
}

static places places_of(const smm_gemm_desc *desc, const smm_deferred_scales *deferred) {
    // At m = 1 a value for each row looks like one for all, and batch-invariant mode must round both alike.
    places at = {place_of(&deferred->a, desc->batch_invariant), place_of(&deferred->b, false),
                 place_of(&desc->alpha, desc->batch_invariant)};
    if ((at.alpha == ROWS && at.a == ROWS) || (at.alpha == COLUMNS && at.b == COLUMNS)) {
        at.alpha = ELEMENTS;
    }
    return at;
}

smm_epilogue_needs smm_epilogue_needs_of(const smm_gemm_desc *desc, const smm_deferred_scales *deferred) {
    const places at = places_of(desc, deferred);
    const bool has_bias = desc->bias.type != SMM_TYPE_NONE;
    return (smm_epilogue_needs){
        .row_scales = at.a == ROWS || at.alpha == ROWS,
        .column_inputs = at.b == COLUMNS || at.alpha == COLUMNS || has_bias,
        .more = at.alpha == ELEMENTS || (has_bias && desc->bias.row_stride != 0) || desc->c.type != SMM_TYPE_NONE ||
                desc->has_output_scale,
    };
}

static smm_group_factor global_scale_factor(const smm_operand *operand, const smm_operand_args *args) {
    return (smm_group_factor){
        .data = operand->global_scale == SMM_GLOBAL_SCALE_NONE ? NULL : args->global_scale,
        .group_stride = operand->global_scale_per_group ? 1 : 0,
        .divides = operand->global_scale == SMM_GLOBAL_SCALE_DIVIDES,
    };
}

smm_epilogue_input smm_epilogue_input_of(const smm_broadcast *layout, const void *data) {
    return (smm_epilogue_input){layout->type == SMM_TYPE_NONE ? NULL : data, layout->row_stride, layout->column_stride,
                                layout->group_stride, layout->type};
}

static void add_multiplier(place at, const smm_broadcast *layout, const void *data, int factor,
                           smm_epilogue *epilogue) {
    if (at == GROUP) {
        epilogue->factors[factor] = (smm_group_factor){data, layout->group_stride, false};
    } else if (at != NOWHERE) {
        *(at == ROWS      ? &epilogue->row_scale
          : at == COLUMNS ? &epilogue->column_scale
                          : &epilogue->alpha) = smm_epilogue_input_of(layout, data);
    }
}

smm_epilogue smm_epilogue_of(const smm_gemm_desc *desc, const smm_deferred_scales *deferred,
                             const smm_gemm_args *args) {
    const smm_matrix *c = &desc->c;
    const smm_matrix *d = &desc->d;
    const places at = places_of(desc, deferred);
    const smm_epilogue_needs needs = smm_epilogue_needs_of(desc, deferred);
    const uint64_t row_starts = (uintptr_t)args->d | (uint64_t)smm_type_bytes(d->type, d->row_stride) |
                                (uint64_t)smm_type_bytes(d->type, d->group_stride);
    smm_epilogue epilogue = {
        .d = args->d,
        .d_layout = *d,
        .n = (int32_t)desc->n,
        .half_n = smm_gating_of(desc->activation) == SMM_GATING_HALVES ? (int32_t)(desc->n / 2) : 0,
        .activation = desc->activation,
        .vector_stores = d->column_stride == 1 && row_starts % 16 == 0,
        .only_factors =
            !needs.row_scales && !needs.column_inputs && !needs.more && desc->activation == SMM_ACTIVATION_NONE,
        .zero_unused_rows = desc->zero_unused_rows,
        .factors = {global_scale_factor(&desc->a, &args->a), global_scale_factor(&desc->b, &args->b)},
        .bias = smm_epilogue_input_of(&desc->bias, args->bias),
        .c = {c->type == SMM_TYPE_NONE ? NULL : args->c, c->row_stride, c->column_stride, c->group_stride, c->type},
        .output_scale = desc->has_output_scale ? args->output_scale : NULL,
        .gate = smm_gate_of(desc->activation, desc->gate_limit),
    };
    add_multiplier(at.alpha, &desc->alpha, args->alpha, 2, &epilogue);
    add_multiplier(at.a, &deferred->a, args->a.scales, 3, &epilogue);
    add_multiplier(at.b, &deferred->b, args->b.scales, 4, &epilogue);
    for (int i = 0; i < SMM_GROUP_FACTORS; i++) {
        epilogue.has_factors = epilogue.has_factors || epilogue.factors[i].data != NULL;
    }
    epilogue.is_plain = epilogue.only_factors && epilogue.vector_stores && smm_type_is_in(d->type, SMM_TYPES_16_BIT) &&
                        desc->n % 8 == 0;
    return epilogue;
}

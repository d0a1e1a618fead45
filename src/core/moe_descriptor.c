// Validation of a mixture-of-experts layer.
#include <stdio.h>

#include "core/checks.h"
#include "core/moe.h"

// The steps count a slice's vectors in 32 bits.
enum { WIDEST_ROW = 1 << 24 };

const char *const smm_moe_part_names[SMM_MOE_PARTS] = {"gate_up", "up", "down"};

smm_status smm_moe_blame(smm_moe_part part, smm_status status) {
    if (status == SMM_OK) {
        return status;
    }
    char reason[480];
    (void)snprintf(reason, sizeof reason, "%s", smm_last_error());
    return smm_fail(status, "%s: %s", smm_moe_part_names[part], reason);
}

static smm_status check_absent(const char *field, bool is_set) {
    return is_set ? smm_fail(SMM_ERROR_INVALID, "%s is set but must be zero in a layer of experts", field) : SMM_OK;
}

static bool has_strides(const smm_operand *operand) {
    return operand->row_stride || operand->k_stride || operand->group_stride;
}

static smm_status check_given(smm_moe_part part, const smm_gemm_desc *desc) {
    SMM_TRY(smm_check_range("", "m, the count of tokens,", desc->m, 0, SMM_MOE_MAX_TOKENS));
    SMM_TRY(smm_check_range("", "groups, the count of experts,", desc->groups, 0, SMM_MOE_MAX_EXPERTS));
    SMM_TRY(smm_check_range("", "n", desc->n, 0, WIDEST_ROW));
    SMM_TRY(smm_check_range("", "k", desc->k, 0, WIDEST_ROW));
    SMM_TRY(check_absent("grouping", desc->grouping != SMM_GROUPING_DENSE));
    SMM_TRY(check_absent("alpha.type", desc->alpha.type != SMM_TYPE_NONE));
    SMM_TRY(check_absent("bias.row_stride", desc->bias.row_stride != 0));
    SMM_TRY(check_absent("c.type", desc->c.type != SMM_TYPE_NONE));
    SMM_TRY(check_absent("has_output_scale", desc->has_output_scale));
    SMM_TRY(check_absent("zero_unused_rows", desc->zero_unused_rows));
    SMM_TRY(check_absent("d_scales.type", desc->d_scales.type != SMM_TYPE_NONE));
    SMM_TRY(check_absent("activation", part != SMM_MOE_GATE_UP && desc->activation != SMM_ACTIVATION_NONE));
    SMM_TRY(check_absent("a.type", part == SMM_MOE_UP && desc->a.type != SMM_TYPE_NONE));
    if (part != SMM_MOE_DOWN) {
        return check_absent("d.type", desc->d.type != SMM_TYPE_NONE);
    }
    SMM_TRY(check_absent("a stride of a", has_strides(&desc->a)));
    SMM_TRY(check_absent("a.scales.type, with no cast,",
                         desc->a.scales.type != SMM_TYPE_NONE && desc->a.cast_type == SMM_TYPE_NONE));
    SMM_TRY(smm_check_type("a.", "type", desc->a.type, SMM_TYPES_WIDE));
    return smm_check_type("d.", "type", desc->d.type, SMM_TYPES_WIDE);
}

static smm_status check_resolved(const smm_gemm_desc *desc) {
    const smm_operand *a = &desc->a;
    if (a->k_stride != 1 && desc->k > 1 && desc->m > 0) {
        return smm_fail(SMM_ERROR_INVALID, "a.k_stride is %" PRId64 " but must be 1", a->k_stride);
    }
    if (desc->d.column_stride != 1 && desc->n > 1 && desc->m > 0) {
        return smm_fail(SMM_ERROR_INVALID, "d.column_stride is %" PRId64 " but must be 1", desc->d.column_stride);
    }
    if (a->scales.layout == SMM_SCALES_TILED_128X4_PER_GROUP) {
        return smm_fail(SMM_ERROR_INVALID, "a.scales.layout is tiled per group, but tokens are in no group");
    }
    const bool is_one_f32 = a->scales.type == SMM_TYPE_F32 && smm_moe_has_one_scale(desc);
    if (a->cast_type != SMM_TYPE_NONE && a->cast_rule == SMM_SCALE_GIVEN && a->scales.type != SMM_TYPE_NONE &&
        !is_one_f32) {
        return smm_fail(SMM_ERROR_INVALID, "the cast of a is given scales for blocks, but takes only one f32 for all");
    }
    return SMM_OK;
}

static smm_status resolve_product(smm_moe_part part, smm_moe_layer *layer) {
    smm_moe_product *product = &layer->products[part];
    smm_gemm_desc *desc = &product->given;
    desc->grouping = SMM_GROUPING_OFFSETS;
    if (part == SMM_MOE_UP) {
        desc->a = layer->products[SMM_MOE_GATE_UP].given.a;
        desc->a_computes_global_scale = layer->products[SMM_MOE_GATE_UP].given.a_computes_global_scale;
    }
    smm_gemm_desc whole = *desc;
    if (part != SMM_MOE_DOWN) {
        whole.d = (smm_matrix){.type = SMM_TYPE_F32};
    }
    if (part == SMM_MOE_GATE_UP && layer->has_up) {
        if (!smm_is_gated(desc->activation) || !(desc->gate_limit >= 0)) {
            return smm_fail(SMM_ERROR_INVALID, "up is given, so activation must be gated, and gate_limit not negative");
        }
        whole.activation = SMM_ACTIVATION_NONE;
        whole.gate_limit = 0;
    }
    SMM_TRY(smm_gemm_resolve(&whole, &product->resolved, &product->footprints));
    return check_resolved(&product->resolved);
}

static smm_status check_same(smm_moe_part part, const char *field, int64_t value, const char *what, int64_t wanted) {
    if (value != wanted) {
        return smm_fail(SMM_ERROR_INVALID, "%s: %s is %" PRId64 " but must be %" PRId64 ", the count of %s",
                        smm_moe_part_names[part], field, value, wanted, what);
    }
    return SMM_OK;
}

static smm_status check_agreement(const smm_moe_layer *layer) {
    const smm_gemm_desc *first = &layer->products[SMM_MOE_GATE_UP].given;
    const smm_gemm_desc *up = &layer->products[SMM_MOE_UP].given;
    const smm_gemm_desc *down = &layer->products[SMM_MOE_DOWN].given;
    if (layer->has_up) {
        SMM_TRY(check_same(SMM_MOE_UP, "m", up->m, "tokens", first->m));
        SMM_TRY(check_same(SMM_MOE_UP, "groups", up->groups, "experts in gate_up", first->groups));
        SMM_TRY(check_same(SMM_MOE_UP, "n", up->n, "rows in gate_up", first->n));
        SMM_TRY(check_same(SMM_MOE_UP, "k", up->k, "columns in gate_up", first->k));
    }
    SMM_TRY(check_same(SMM_MOE_DOWN, "m", down->m, "tokens", first->m));
    SMM_TRY(check_same(SMM_MOE_DOWN, "groups", down->groups, "experts in gate_up", first->groups));
    return check_same(SMM_MOE_DOWN, "k", down->k, "hidden values that gate_up makes",
                      layer->has_up ? first->n : smm_output_columns(first));
}

static smm_status read_product(smm_moe_part part, const smm_gemm_desc *given, smm_gemm_desc *desc) {
    SMM_TRY(
        smm_read_struct(smm_moe_part_names[part], given, SMM_FIRST_SIZE(smm_gemm_desc, kernel), desc, sizeof *desc));
    return smm_moe_blame(part, check_given(part, desc));
}

static smm_status read_settings(const smm_moe_desc *given, smm_moe_desc *desc) {
    SMM_TRY(smm_read_struct("desc", given, SMM_FIRST_SIZE(smm_moe_desc, slice_tokens), desc, sizeof *desc));
    SMM_TRY(smm_check_range("", "top_k", desc->top_k, 1, SMM_MOE_MAX_TOP_K));
    SMM_TRY(smm_check_range("", "mapped_experts", desc->mapped_experts, 0, INT32_MAX));
    SMM_TRY(smm_check_range("", "slice_tokens", desc->slice_tokens, 0, INT64_MAX));
    if (desc->weights_type == SMM_TYPE_NONE) {
        desc->weights_type = SMM_TYPE_F32;
    }
    return smm_check_type("", "weights_type", desc->weights_type, SMM_TYPES_WIDE);
}

smm_status smm_moe_resolve(const smm_moe_desc *desc, smm_moe_layer *layer) {
    memset(layer, 0, sizeof *layer);
    SMM_TRY(read_settings(desc, &layer->desc));
    const smm_gemm_desc *given[SMM_MOE_PARTS] = {layer->desc.gate_up, layer->desc.up, layer->desc.down};
    layer->desc.gate_up = layer->desc.up = layer->desc.down = NULL;
    layer->has_up = given[SMM_MOE_UP] != NULL;
    const int step = layer->has_up ? 1 : SMM_MOE_DOWN;
    bool batch_invariant = false;
    for (smm_moe_part part = SMM_MOE_GATE_UP; part < SMM_MOE_PARTS; part += step) {
        SMM_TRY(read_product(part, given[part], &layer->products[part].given));
        batch_invariant = batch_invariant || layer->products[part].given.batch_invariant;
    }
    for (smm_moe_part part = SMM_MOE_GATE_UP; part < SMM_MOE_PARTS; part += step) {
        layer->products[part].given.batch_invariant = batch_invariant;
        SMM_TRY(smm_moe_blame(part, resolve_product(part, layer)));
    }
    return check_agreement(layer);
}

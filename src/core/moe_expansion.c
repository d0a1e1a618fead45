// A kernel that decodes its weights wants its input expanded. In a layer, the step before it can do that on the way.
#include "core/conversion.h"
#include "core/moe.h"

// A step expands 16-bit values without scales, FP8 codes that it makes of them, or FP8 codes whose scales it copies.
static bool take_over(const smm_gemm_desc *desc, smm_plan *plan, smm_moe_buffer *buffer) {
    const bool is_plain = desc->a.cast_type == SMM_TYPE_NONE && desc->a.scales.type == SMM_TYPE_NONE;
    const bool is_expandable = smm_type_is_in(desc->a.type, SMM_TYPES_16_BIT)
                                   ? is_plain || smm_type_is_fp8(buffer->type)
                                   : smm_type_is_fp8(desc->a.type);
    if (!is_expandable) {
        return false;
    }
    buffer->expansion = smm_plan_hand_over_expansion(plan);
    if (buffer->expansion == SMM_EXPANSION_NONE) {
        return false;
    }
    buffer->row_bytes = smm_type_bytes(SMM_TYPE_BF16, smm_round_up(smm_max(desc->k, 1), SMM_EXPAND_RUN));
    return true;
}

void smm_moe_take_over_expansions(const smm_moe_layer *layer, smm_moe_schedule *schedule) {
    const smm_gemm_desc *down = &layer->products[SMM_MOE_DOWN].resolved;
    // A product with `up` shares its tokens with one that may want them otherwise.
    if (!layer->has_up) {
        take_over(&layer->products[SMM_MOE_GATE_UP].resolved, schedule->plans[SMM_MOE_GATE_UP], &schedule->tokens.data);
    }
    const bool is_cast_by_product = down->a.cast_type != SMM_TYPE_NONE && !schedule->quantizes_hidden;
    if (!is_cast_by_product && take_over(down, schedule->plans[SMM_MOE_DOWN], &schedule->hidden.data)) {
        schedule->quantizes_hidden = true;
    }
}

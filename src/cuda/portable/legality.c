// Which of the products whose features they list the portable kernels can do, and after which pre-passes.
#include "cuda/portable/portable.h"

enum {
    MOST_PARTIAL_BYTES = 64 << 20,
    MOST_SHARED_TILES = 1 << 27,     // Keeps the places of their bands within 31 bits.
    LONGEST_INT8_K = (1 << 17) - 1,  // Keeps a sum of products of -128 within s32.
};

// Whether a tile's rows of B are neighbours and share their scales.
static bool suits_strips(const smm_gemm_desc *desc) {
    const smm_scales *scales = &desc->b.scales;
    return desc->b.row_order == SMM_ROWS_IN_ORDER && smm_gating_of(desc->activation) != SMM_GATING_HALVES &&
           scales->block_rows % SMM_PORTABLE_TILE_N == 0 &&
           (uint64_t)(scales->k_stride | desc->a.scales.k_stride) <= UINT32_MAX;
}

static bool takes_no_scales(smm_portable_kind kind) {
    return kind == SMM_PORTABLE_16_BIT || kind == SMM_PORTABLE_INT8;
}

static bool decodes_b(smm_portable_kind kind) {
    return kind == SMM_PORTABLE_DECODE_FP4 || kind == SMM_PORTABLE_DECODE_FP8;
}

static bool suits_widening(const smm_gemm_desc *desc) {
    const smm_scales *scales = &desc->b.scales;
    return desc->k > 0 && (scales->block_rows == 1 || scales->block_rows >= desc->n) &&
           (scales->row_stride | desc->b_zero_points.row_stride) <= UINT32_MAX / (int64_t)sizeof(float) &&
           (smm_type_is_in(desc->a.type, SMM_TYPES_16_BIT) || smm_prepass_can_dequantize(desc));
}

static bool takes_formats(smm_portable_kind kind, const smm_product *given) {
    const smm_gemm_desc *desc = &given->desc;
    const smm_operand_facts *a = &given->a;
    const smm_operand_facts *b = &given->b;
    const bool expands_a = a->expands_exactly || desc->a.scales.type == SMM_TYPE_F32;
    switch (kind) {
        case SMM_PORTABLE_FP8:
            return a->has_step_scales && b->has_step_scales;
        case SMM_PORTABLE_FP8_STRIPS:
            return a->has_step_scales && b->has_step_scales && suits_strips(desc);
        case SMM_PORTABLE_16_BIT:
            return desc->a.type == desc->b.type || smm_prepass_can_dequantize(desc);
        case SMM_PORTABLE_DECODE_FP4:
            return expands_a && b->has_scale_runs;
        case SMM_PORTABLE_DECODE_FP8:
            return expands_a && (b->has_scale_runs || b->has_step_scales);
        case SMM_PORTABLE_INT8:
            return desc->k <= LONGEST_INT8_K;
        case SMM_PORTABLE_DECODE_INT4:
        case SMM_PORTABLE_DECODE_INT8:
            return suits_widening(desc);
        case SMM_PORTABLE_GENERAL:
            return true;
    }
    return false;
}

static smm_prepass_kind prepass_for(smm_portable_kind kind, const smm_operand_facts *operand) {
    return kind == SMM_PORTABLE_GENERAL || operand->has_aligned_rows ? SMM_PREPASS_NONE : SMM_PREPASS_REALIGN;
}

bool smm_portable_route(const smm_portable_kernel *kernel, const smm_product *given, smm_route *route) {
    const smm_portable_kind kind = kernel->kind;
    route->a = decodes_b(kind) ? SMM_PREPASS_EXPAND : prepass_for(kind, &given->a);
    route->b = prepass_for(kind, &given->b);
    const bool widens = smm_portable_widens_integers(kind);
    if ((kind == SMM_PORTABLE_16_BIT || widens) && smm_prepass_can_dequantize(&given->desc)) {
        route->a = SMM_PREPASS_DEQUANTIZE;
    }
    // Only where the loop cannot apply them, since they take the epilogue off its quickest path.
    route->defers_scales = takes_no_scales(kind) || (decodes_b(kind) && !given->a.expands_exactly) ||
                           (widens && given->desc.a.scales.type == SMM_TYPE_F32);
    // The first order of sums that fits is kept whatever the shape. Strips add theirs as the other FP8 kernels do.
    route->rank = (int32_t)(smm_portable_has_strips(kind) ? SMM_PORTABLE_FP8 : kind);
    return takes_formats(kind, given) && (kind == SMM_PORTABLE_GENERAL || smm_k_suits_steps(&given->desc));
}

bool smm_portable_takes(const smm_portable_kernel *kernel, const smm_gemm_desc *desc) {
    const smm_portable_kind kind = kernel->kind;
    const bool scales_b_alone = decodes_b(kind) || smm_portable_widens_integers(kind);
    return (desc->a.scales.type == SMM_TYPE_NONE || !(takes_no_scales(kind) || scales_b_alone)) &&
           (desc->b.scales.type == SMM_TYPE_NONE || !takes_no_scales(kind));
}

bool smm_portable_allows(const smm_gemm_desc *desc, int64_t tiles, const smm_settings *settings) {
    const int32_t splits = settings->workspace_split;
    if (settings->shared_rounds > 0) {
        return smm_grouping_is_static(desc->grouping) && splits == 1 && tiles > 0 && tiles <= MOST_SHARED_TILES;
    }
    return tiles <= INT32_MAX &&
           (splits == 1 || (smm_may_split_k(desc) && smm_portable_partial_bytes(desc, splits) <= MOST_PARTIAL_BYTES));
}

#include "cuda/plan/prepass.h"

#include "core/backend.h"
#include "core/rewrite.h"
#include "cuda/convert/quantize.h"
#include "cuda/convert/sweep_choice.h"

enum { OPERANDS = 2 };

// The conversions of both operands.
typedef struct rewrites {
    smm_rewrite of[OPERANDS];
    const smm_conversion *conversions[2 * OPERANDS];
    int count;
} rewrites;

static const struct {
    const char *name;
    smm_conversion_kind conversion;
    bool interleaves;
} kinds[] = {
    [SMM_PREPASS_REALIGN] = {"realign", SMM_CONVERSION_COPY, false},
    [SMM_PREPASS_CAST] = {"cast", SMM_CONVERSION_QUANTIZE, false},
    [SMM_PREPASS_DEQUANTIZE] = {"dequantise", SMM_CONVERSION_DEQUANTIZE, false},
    [SMM_PREPASS_EXPAND] = {"expand", SMM_CONVERSION_EXPAND, false},
    [SMM_PREPASS_REORDER] = {"reorder", SMM_CONVERSION_EXPAND, false},
    [SMM_PREPASS_EXPAND_INTERLEAVED] = {"expand", SMM_CONVERSION_EXPAND, true},
    [SMM_PREPASS_REORDER_INTERLEAVED] = {"reorder", SMM_CONVERSION_EXPAND, true},
    [SMM_PREPASS_FOLD] = {"fold", SMM_CONVERSION_FOLD, false},
    [SMM_PREPASS_FOLD_INTERLEAVED] = {"fold", SMM_CONVERSION_FOLD, true},
    [SMM_PREPASS_WIDEN] = {"widen", SMM_CONVERSION_WIDEN, false},
};

const char *smm_prepass_name(smm_prepass_kind kind) {
    return kinds[kind].name;
}

smm_expansion smm_prepass_expansion(const smm_operand *a, smm_prepass_kind kind, smm_type result) {
    if (kind == SMM_PREPASS_DEQUANTIZE && smm_type_is_fp8(a->type) && result == SMM_TYPE_BF16 &&
        !smm_type_is_in(a->scales.type, SMM_TYPES_BYTE_SCALES)) {
        return SMM_EXPANSION_IN_ORDER;
    }
    const bool reorders = kind == SMM_PREPASS_REORDER || kind == SMM_PREPASS_REORDER_INTERLEAVED;
    const bool keeps_values = (reorders || a->type == SMM_TYPE_BF16 || smm_type_is_fp8(a->type)) &&
                              !smm_type_is_in(a->scales.type, SMM_TYPES_BYTE_SCALES);
    if (kind == SMM_PREPASS_NONE || kinds[kind].conversion != SMM_CONVERSION_EXPAND || !keeps_values) {
        return SMM_EXPANSION_NONE;
    }
    return kinds[kind].interleaves ? SMM_EXPANSION_INTERLEAVED : SMM_EXPANSION_IN_RUNS;
}

// Expanding bf16 only moves its bits, but for those of a NaN, which are a NaN in f16 too.
static void describe_reordering(const smm_gemm_desc *desc, smm_rewrite *rewrite) {
    smm_gemm_desc as_bf16 = *desc;
    as_bf16.a.type = SMM_TYPE_BF16;
    smm_rewrite_describe(&as_bf16, &as_bf16.a, SMM_CONVERSION_EXPAND, rewrite);
    rewrite->result.type = desc->a.type;
}

static smm_type dequantized_type(const smm_gemm_desc *desc) {
    return smm_type_is_in(desc->b.type, SMM_TYPES_INTEGER) || desc->b_packing != 0 ? SMM_TYPE_BF16 : desc->b.type;
}

// Its result lies as a copy of an A of that type would.
static void describe_dequantizing(const smm_gemm_desc *desc, smm_conversion_kind kind, smm_rewrite *rewrite) {
    const bool widens = kind == SMM_CONVERSION_WIDEN;
    const smm_scales none = {.block_rows = SMM_WHOLE_AXIS, .block_k = SMM_WHOLE_AXIS};
    smm_gemm_desc widened = *desc;
    widened.a.type = widens ? SMM_TYPE_F32 : dequantized_type(desc);
    smm_rewrite_describe(&widened, &widened.a, SMM_CONVERSION_COPY, rewrite);
    smm_conversion *elements = &rewrite->elements;
    elements->kind = kind;
    elements->owns_padding = widens;
    elements->from.layout.type = desc->a.type;
    elements->from.layout.global_scale = SMM_GLOBAL_SCALE_NONE;
    if (smm_type_is_in(desc->a.scales.type, SMM_TYPES_BYTE_SCALES)) {
        rewrite->result.scales = none;
    } else {
        elements->from.layout.scales = none;
    }
}

static smm_rewrite *add_rewrite(const smm_gemm_desc *desc, int operand, smm_prepass_kind kind, rewrites *all) {
    smm_rewrite *rewrite = &all->of[operand];
    if (kind == SMM_PREPASS_REORDER || kind == SMM_PREPASS_REORDER_INTERLEAVED) {
        describe_reordering(desc, rewrite);
    } else if (kind == SMM_PREPASS_DEQUANTIZE || kind == SMM_PREPASS_WIDEN) {
        describe_dequantizing(desc, kinds[kind].conversion, rewrite);
    } else {
        smm_rewrite_describe(desc, operand == 0 ? &desc->a : &desc->b, kinds[kind].conversion, rewrite);
    }
    rewrite->elements.interleaves = kinds[kind].interleaves;
    all->conversions[all->count++] = &rewrite->elements;
    if (rewrite->scales.groups) {
        all->conversions[all->count++] = &rewrite->scales;
    }
    return rewrite;
}

// Each operand takes its elements, then its scales, then the scratch of its conversion.
static void place_rewrite(const smm_rewrite *rewrite, smm_prepass *prepass, size_t *workspace_bytes) {
    const size_t scratch = smm_cuda_convert_workspace(&rewrite->elements);
    prepass->data_offset = *workspace_bytes;
    prepass->scales_offset = prepass->data_offset + rewrite->data_bytes;
    *workspace_bytes =
        prepass->scales_offset + rewrite->scales_bytes + (size_t)smm_round_up((int64_t)scratch, SMM_REWRITE_ALIGNMENT);
}

bool smm_prepass_can_dequantize(const smm_gemm_desc *desc) {
    const smm_operand *a = &desc->a;
    const bool is_exact =
        smm_type_is_in(a->type, SMM_TYPES_QUANTIZED) ||
        (smm_type_is_in(a->type, SMM_TYPES_INTEGER) && !smm_type_is_in(a->scales.type, SMM_TYPES_BYTE_SCALES));
    const bool fits_f16 = !smm_type_is_in(a->scales.type, SMM_TYPES_BYTE_SCALES) ||
                          (a->type == SMM_TYPE_E2M1 && a->scales.type == SMM_TYPE_E4M3);
    return is_exact && !smm_groups_along_k(desc->grouping) &&
           (dequantized_type(desc) == SMM_TYPE_BF16 || (desc->b.type == SMM_TYPE_F16 && fits_f16));
}

bool smm_prepass_can_fold(const smm_gemm_desc *desc) {
    const smm_operand *a = &desc->a;
    if (a->scales.type != SMM_TYPE_E8M0 || (a->scales.block_k != 16 && a->scales.block_k != 32) ||
        smm_groups_along_k(desc->grouping)) {
        return false;
    }
    // The table of sweeps knows the types and sizes. Each type has one for any address, so buffers do not matter.
    smm_rewrite rewrite;
    smm_rewrite_describe(desc, a, SMM_CONVERSION_FOLD, &rewrite);
    return smm_sweep_image(&rewrite.elements) != NULL;
}

smm_prepasses smm_prepasses_plan(const smm_gemm_desc *desc, smm_prepass_kind a, smm_prepass_kind b,
                                 smm_gemm_desc *rewritten) {
    smm_prepasses prepasses = {.a.kind = a, .b.kind = b};
    *rewritten = *desc;
    if (a == SMM_PREPASS_NONE && b == SMM_PREPASS_NONE) {
        return prepasses;
    }
    smm_prepass *passes[] = {&prepasses.a, &prepasses.b};
    smm_operand *results[] = {&rewritten->a, &rewritten->b};
    // A rewrite unpacks groups that were packed along K, and then the other operand must follow.
    const bool unpacks = desc->grouping == SMM_GROUPING_K_PACKED;
    rewrites all;
    all.count = 0;
    for (int i = 0; i < OPERANDS; i++) {
        if (unpacks && passes[i]->kind == SMM_PREPASS_NONE) {
            passes[i]->kind = SMM_PREPASS_REALIGN;
        }
        if (passes[i]->kind != SMM_PREPASS_NONE) {
            const smm_rewrite *rewrite = add_rewrite(desc, i, passes[i]->kind, &all);
            place_rewrite(rewrite, passes[i], &prepasses.workspace_bytes);
            *results[i] = rewrite->result;
        }
    }
    if (prepasses.b.kind != SMM_PREPASS_NONE) {
        rewritten->b_is_constant = false;  // The kernel just before writes it.
    }
    if (unpacks) {
        rewritten->grouping = SMM_GROUPING_K_SIZES;
    }
    prepasses.launches = smm_cuda_count_launches(all.conversions, all.count);
    return prepasses;
}

smm_status smm_prepasses_run(const smm_gemm_desc *desc, const smm_prepasses *prepasses, const smm_device *device,
                             smm_gemm_args *args, void *stream) {
    if (prepasses->launches == 0 && prepasses->workspace_bytes == 0) {
        return SMM_OK;
    }
    const smm_prepass *passes[] = {&prepasses->a, &prepasses->b};
    smm_operand_args *buffers[] = {&args->a, &args->b};
    char *workspace = args->workspace;
    rewrites all;
    all.count = 0;
    for (int i = 0; i < OPERANDS; i++) {
        if (passes[i]->kind != SMM_PREPASS_NONE) {
            smm_rewrite *rewrite = add_rewrite(desc, i, passes[i]->kind, &all);
            char *scales = workspace + passes[i]->scales_offset;
            smm_rewrite_bind(rewrite, args->counts, workspace + passes[i]->data_offset, scales, buffers[i]);
            rewrite->elements.workspace = (uint32_t *)(scales + rewrite->scales_bytes);
        }
    }
    return smm_cuda_queue_conversions(all.conversions, all.count, device, stream);
}

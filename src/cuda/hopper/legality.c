// Which of the products whose features they list the Hopper kernels can do, and after which pre-passes.
#include <math.h>

#include "core/backend.h"
#include "core/scaling.h"
#include "cuda/hopper/hopper.h"

// TMA coordinates are int32, and run a little past the last tile.
#define LARGEST_ROWS (INT32_MAX - 1024)
#define LONGEST_I8_K (INT32_MAX / (128 * 128))
#define LONGEST_K_IN_GROUPS (1 << 20)  // Up to here a reciprocal of 31 bits finds a unit's group.
#define LARGEST_TMA_STRIDE ((INT64_C(1) << 40) - 1)

// ---- What TMA can reach ----

static bool is_tma_stride(smm_type type, int64_t stride) {
    const int64_t bytes = smm_type_bytes(type, stride);
    return bytes % 16 == 0 && bytes <= LARGEST_TMA_STRIDE;
}

// Whether TMA can walk `lines` that lie `stride` apart and each hold `length` neighbouring elements.
static bool tma_takes_lines(smm_type type, int64_t lines, int64_t stride, int64_t length) {
    return lines <= 1 || (stride >= length && is_tma_stride(type, stride));
}

static bool tma_takes_start(const smm_operand *operand) {
    return operand->alignment >= 16 && is_tma_stride(operand->type, operand->group_stride);
}

static bool tma_takes_k_major(const smm_operand *operand, int64_t rows, int64_t k) {
    return tma_takes_start(operand) && (operand->k_stride == 1 || k == 1) &&
           tma_takes_lines(operand->type, rows, operand->row_stride, k);
}

bool smm_hopper_b_is_n_major(const smm_gemm_desc *desc) {
    const smm_operand *b = &desc->b;
    return smm_type_is_in(b->type, SMM_TYPES_16_BIT) && !tma_takes_k_major(b, desc->n, desc->k) && tma_takes_start(b) &&
           b->row_stride == 1 && tma_takes_lines(b->type, desc->k, b->k_stride, desc->n) &&
           b->row_order == SMM_ROWS_IN_ORDER && smm_gating_of(desc->activation) != SMM_GATING_HALVES;
}

// Groups packed along K have rows of whole steps, unless k cuts the last group short.
static bool tma_takes_packed(const smm_gemm_desc *desc, const smm_operand *operand) {
    return operand->alignment >= 16 && desc->k % SMM_HOPPER_SCALE_K == 0 && operand->row_order == SMM_ROWS_IN_ORDER &&
           smm_gating_of(desc->activation) != SMM_GATING_HALVES;
}

static smm_prepass_kind prepass_for(const smm_gemm_desc *desc, const smm_operand *operand, bool tma_takes_it) {
    const bool in_place =
        desc->k == 0 || (desc->grouping == SMM_GROUPING_K_PACKED ? tma_takes_packed(desc, operand) : tma_takes_it);
    return in_place ? SMM_PREPASS_NONE : SMM_PREPASS_REALIGN;
}

static bool tma_takes_b(const smm_gemm_desc *desc) {
    // A tensor map can undo a shuffle, or interleave two halves, but not both.
    const bool shuffled = desc->b.row_order == SMM_ROWS_SHUFFLED;
    const bool halved = smm_gating_of(desc->activation) == SMM_GATING_HALVES;
    const bool in_reach = !(shuffled || halved) || is_tma_stride(desc->b.type, desc->b.row_stride * desc->n);
    return (tma_takes_k_major(&desc->b, desc->n, desc->k) && !(shuffled && halved) && in_reach) ||
           smm_hopper_b_is_n_major(desc);
}

// ---- Routes ----

// The scale warp has few registers, so it reaches a group's scales with offsets of 32 bits.
static bool scales_are_in_reach(const smm_scales *scales, int64_t rows, int64_t k) {
    if (scales->type == SMM_TYPE_NONE) {
        return true;
    }
    const double row_blocks = (double)smm_ceil_div(rows, scales->block_rows);
    const double k_blocks = (double)smm_ceil_div(k, scales->block_k);
    const double span = fmax((row_blocks + 128) * (k_blocks + 4),
                             (row_blocks - 1) * (double)scales->row_stride + (k_blocks - 1) * (double)scales->k_stride);
    return span * smm_type_bits(scales->type) / 8 < (double)INT32_MAX;
}

static bool is_in_reach(const smm_gemm_desc *desc) {
    return smm_k_suits_steps(desc) && desc->m <= LARGEST_ROWS && desc->n <= LARGEST_ROWS &&
           scales_are_in_reach(&desc->a.scales, desc->m, desc->k) &&
           scales_are_in_reach(&desc->b.scales, desc->n, desc->k);
}

// Whether its scales are f32, if it has any, and are found from a row by a shift.
static bool has_float_scales(const smm_operand *operand, const smm_operand_facts *facts) {
    const int64_t rows = operand->scales.block_rows;
    return facts->has_step_scales && (rows == SMM_WHOLE_AXIS || 128 % rows == 0);
}

static bool is_plain_fp8(const smm_operand *operand, const smm_operand_facts *facts) {
    return smm_type_is_fp8(operand->type) && has_float_scales(operand, facts);
}

static bool takes_type(smm_type taken, smm_type type) {
    return taken == SMM_TYPE_NONE || taken == type;
}

// Whether a pre-pass can make A what a kernel that decodes B wants, and leave no scales but f32 ones.
static bool can_expand(const smm_hopper_kernel *kernel, const smm_product *given) {
    const smm_operand *a = &given->desc.a;
    return kernel->a_type == (a->type == SMM_TYPE_F16 ? SMM_TYPE_F16 : SMM_TYPE_BF16) &&
           (given->a.expands_exactly || has_float_scales(a, &given->a));
}

// Each size of group has one loop, so that batch-invariant mode has one order of sums.
static bool takes_groups(const smm_hopper_kernel *kernel, const smm_gemm_desc *desc) {
    const smm_scales *scales = &desc->b.scales;
    const smm_matrix *zero_points = &desc->b_zero_points;
    const int64_t block_k = scales->block_k >= desc->k ? 0 : scales->block_k;
    const double zero_points_span = (double)desc->n * (double)zero_points->row_stride +
                                    (double)smm_ceil_div(desc->k, scales->block_k) * (double)zero_points->column_stride;
    const int64_t unit_k = block_k % 128 == 0 ? 128 : block_k % 32 == 0 ? 32 : block_k;
    return unit_k == smm_hopper_traits_of(kernel->loop).unit_k && desc->k <= LONGEST_K_IN_GROUPS &&
           zero_points_span < (double)INT32_MAX &&
           (scales->block_rows == SMM_WHOLE_AXIS || 128 % scales->block_rows == 0);
}

static bool can_decode(const smm_hopper_kernel *kernel, const smm_product *given) {
    const smm_gemm_desc *desc = &given->desc;
    const bool takes_b = smm_type_is_in(kernel->b_scale_type, SMM_TYPES_BYTE_SCALES)
                             ? kernel->b_scale_type == desc->b.scales.type
                             : is_plain_fp8(&desc->b, &given->b) && !is_plain_fp8(&desc->a, &given->a);
    // Batch-invariant mode needs one order of sums for all m, and only the loop that promotes has small tiles.
    return takes_b && can_expand(kernel, given) && !(desc->batch_invariant && kernel->b_scale_type == SMM_TYPE_NONE);
}

static bool can_fold(const smm_hopper_kernel *kernel, const smm_gemm_desc *desc) {
    const smm_operand *a = &desc->a;
    const smm_operand *b = &desc->b;
    const bool takes_types = b->type == SMM_TYPE_E2M1 || (a->type == SMM_TYPE_E4M3 && b->scales.block_k == 32);
    return takes_types && b->scales.type == kernel->b_scale_type && a->scales.block_k == b->scales.block_k &&
           smm_prepass_can_fold(desc);
}

// Batch-invariant mode needs each scale applied where the kernels for more rows apply it.
static bool can_scale_cast(const smm_gemm_desc *desc) {
    const smm_scales *scales = &desc->a.scales;
    if (desc->a.cast_rule == SMM_SCALE_GIVEN) {
        return !desc->batch_invariant || desc->b.scales.type != SMM_TYPE_F32 || desc->b.scales.block_k >= desc->k;
    }
    return !desc->batch_invariant && scales->block_rows == 1 &&
           (scales->block_k == SMM_HOPPER_SCALE_K || scales->block_k >= desc->k);
}

// Each tile casts its rows afresh, which pays only where they are few.
static bool can_cast(const smm_hopper_kernel *kernel, const smm_product *given) {
    const smm_gemm_desc *desc = &given->desc;
    return desc->a.cast_type != SMM_TYPE_NONE && can_scale_cast(desc) &&
           desc->a.global_scale == SMM_GLOBAL_SCALE_NONE && tma_takes_k_major(&desc->a, desc->m, desc->k) &&
           desc->k > 0 && desc->k % 8 == 0 && smm_likely_rows(desc) <= kernel->tile_m;
}

static bool takes_packed(const smm_hopper_kernel *kernel, const smm_product *given) {
    const smm_gemm_desc *desc = &given->desc;
    const bool pairs_halves = (desc->b_packing & SMM_PACKING_PAIRS_HALVES) != 0;
    if (smm_packing_kind_of(desc->b_packing) != smm_hopper_traits_of(kernel->loop).packing ||
        pairs_halves != (smm_gating_of(desc->activation) == SMM_GATING_HALVES) ||
        (kernel->loop == SMM_LOOP_PACKED_RELATIVE && !smm_has_relative_scales(desc))) {
        return false;
    }
    if (smm_hopper_casts(kernel)) {
        return can_cast(kernel, given);
    }
    return kernel->loop == SMM_LOOP_PACKED_FP8
               ? has_float_scales(&desc->a, &given->a)
               : kernel->a_type == (smm_prepass_can_dequantize(desc) ? SMM_TYPE_BF16 : desc->a.type);
}

static bool takes_formats(const smm_hopper_kernel *kernel, const smm_product *given) {
    const smm_gemm_desc *desc = &given->desc;
    if (kernel->a_scale_type == SMM_TYPE_F32 && !has_float_scales(&desc->a, &given->a)) {
        return false;
    }
    switch (kernel->loop) {
        case SMM_LOOP_FP8:
        case SMM_LOOP_FP8_SWAPPED:
            return (smm_hopper_casts(kernel)
                        ? can_cast(kernel, given)
                        : takes_type(kernel->a_type, desc->a.type) && is_plain_fp8(&desc->a, &given->a)) &&
                   is_plain_fp8(&desc->b, &given->b);
        case SMM_LOOP_16BIT:
            return desc->a.type == desc->b.type || smm_prepass_can_dequantize(desc);
        case SMM_LOOP_16BIT_A128:
            return smm_prepass_can_dequantize(desc);
        case SMM_LOOP_TF32:  // It has half the rate, so it takes only what B's own type cannot hold.
            return given->a.expands_exactly && desc->a.type != desc->b.type && !smm_prepass_can_dequantize(desc);
        case SMM_LOOP_DECODE:
            return can_decode(kernel, given);
        case SMM_LOOP_FOLD:
            return can_fold(kernel, desc);
        case SMM_LOOP_GROUPS:
        case SMM_LOOP_SHORT_GROUPS:
        case SMM_LOOP_GROUPS_OF_16:
            return takes_groups(kernel, desc) && can_expand(kernel, given);
        case SMM_LOOP_I8:
            return desc->a.type == SMM_TYPE_I8 && desc->k <= LONGEST_I8_K;
        case SMM_LOOP_PACKED_NVFP4:
        case SMM_LOOP_PACKED_MXFP4:
        case SMM_LOOP_PACKED_FP8:
        case SMM_LOOP_PACKED_INT4:
        case SMM_LOOP_PACKED_G32:
        case SMM_LOOP_PACKED_RELATIVE:
            return takes_packed(kernel, given);
    }
    return false;
}

static smm_prepass_kind prepass_of_a(const smm_hopper_kernel *kernel, const smm_gemm_desc *desc) {
    const smm_hopper_traits traits = smm_hopper_traits_of(kernel->loop);
    if (smm_hopper_casts(kernel)) {
        return SMM_PREPASS_NONE;
    }
    if (kernel->loop == SMM_LOOP_FOLD) {
        return desc->b.type == SMM_TYPE_E2M1 ? SMM_PREPASS_FOLD_INTERLEAVED : SMM_PREPASS_FOLD;
    }
    if (traits.converts_b && smm_hopper_has_16_bit_b(kernel->loop)) {
        return kernel->loop == SMM_LOOP_TF32 ? SMM_PREPASS_WIDEN : SMM_PREPASS_DEQUANTIZE;
    }
    if (traits.converts_b && traits.packing == SMM_PACKING_NONE) {
        if (smm_hopper_is_in_groups(kernel->loop) && smm_hopper_takes_eights(kernel->loop, kernel->b_type)) {
            return desc->a.type == SMM_TYPE_F16 ? SMM_PREPASS_REORDER_INTERLEAVED : SMM_PREPASS_EXPAND_INTERLEAVED;
        }
        return desc->a.type == SMM_TYPE_F16 ? SMM_PREPASS_REORDER : SMM_PREPASS_EXPAND;
    }
    if (!traits.sums_in_fp8 && kernel->loop != SMM_LOOP_I8 && smm_prepass_can_dequantize(desc)) {
        return SMM_PREPASS_DEQUANTIZE;
    }
    return prepass_for(desc, &desc->a, tma_takes_k_major(&desc->a, desc->m, desc->k));
}

static int32_t rank_of(const smm_hopper_kernel *kernel, const smm_product *given) {
    const smm_gemm_desc *desc = &given->desc;
    // Finding scales in every tile takes longer than a launch does, unless a tile keeps few of its rows, or many warps
    // each find those of a step in one pass.
    const bool takes_one_pass = kernel->loop == SMM_LOOP_FP8_SWAPPED && desc->m <= 4 &&
                                desc->grouping == SMM_GROUPING_DENSE && desc->a.scales.block_k == SMM_HOPPER_SCALE_K;
    if (smm_hopper_casts(kernel) && desc->a.cast_rule != SMM_SCALE_GIVEN && given->routing == SMM_ROUTING_NONE &&
        !takes_one_pass) {
        return 1;
    }
    // Each saves a launch. The loop over groups could take i8 too, but with other bits.
    if (smm_hopper_casts(kernel) || kernel->loop == SMM_LOOP_I8) {
        return -1;
    }
    // The loop that promotes takes the same products, more slowly and with other bits.
    if (kernel->loop == SMM_LOOP_PACKED_RELATIVE) {
        return -1;
    }
    // An outlier of 30 times keeps a row of e4m3 from folding, and the exact route is then slower than decoding. So
    // that is folded only where a forced name leaves no other kernel.
    return kernel->loop == SMM_LOOP_FOLD && desc->a.type != SMM_TYPE_E2M1;
}

static bool can_gather(const smm_gemm_desc *desc, const smm_route *route) {
    return route->a == SMM_PREPASS_NONE && desc->k > 0 && smm_type_bytes(desc->a.type, desc->k) % 16 == 0 &&
           desc->groups > 0 && smm_type_bytes(desc->a.type, desc->a.row_stride) <= UINT32_MAX;
}

bool smm_hopper_route(const smm_hopper_kernel *kernel, const smm_product *given, smm_route *route) {
    const smm_gemm_desc *desc = &given->desc;
    if (given->device->capability != SMM_HOPPER_CAPABILITY || !takes_type(kernel->b_type, desc->b.type) ||
        !takes_formats(kernel, given) || !is_in_reach(desc)) {
        return false;
    }
    route->a = prepass_of_a(kernel, desc);
    route->b = desc->b_packing != 0 ? SMM_PREPASS_NONE : prepass_for(desc, &desc->b, tma_takes_b(desc));
    route->rank = rank_of(kernel, given);
    route->defers_scales = kernel->loop != SMM_LOOP_FOLD;  // That one reads what its pre-pass writes as scales.
    return !smm_hopper_gathers(kernel) || can_gather(desc, route);
}

// ---- Products, once routed ----

int32_t smm_hopper_scales_in_entry(const smm_hopper_kernel *kernel, const smm_gemm_desc *desc) {
    const smm_scales *scales = &desc->b.scales;
    const int32_t columns = smm_hopper_scale_columns(kernel->tile_n);
    if (scales->type != SMM_TYPE_F32 || scales->row_stride == 0) {
        return 1;
    }
    if (desc->b.row_order != SMM_ROWS_IN_ORDER || scales->block_rows < columns) {
        return 0;
    }
    if (smm_gating_of(desc->activation) != SMM_GATING_HALVES) {
        return 1;
    }
    return smm_hopper_can_pair_scales(kernel->loop, kernel->tile_n) && desc->n % columns == 0 ? 2 : 0;
}

// The scale warp copies four one-byte scales at a time, as an aligned word.
static bool takes_byte_scales(const smm_product *product) {
    const smm_scales *scales = &product->desc.b.scales;
    return product->b.has_scale_words && scales->layout != SMM_SCALES_TILED_8X4 &&
           (scales->block_k == 16 || scales->type == SMM_TYPE_E8M0);
}

bool smm_hopper_has_scale_units(const smm_gemm_desc *desc, const smm_operand *operand) {
    return operand->scales.layout == SMM_SCALES_TILED_128X4 && operand->scales.group_stride % 16 == 0 &&
           operand->row_order == SMM_ROWS_IN_ORDER && smm_gating_of(desc->activation) != SMM_GATING_HALVES;
}

static bool can_quantize(const smm_hopper_kernel *kernel, const smm_product *product) {
    const smm_gemm_desc *desc = &product->desc;
    return desc->d_scales.type != SMM_TYPE_NONE && smm_output_columns(desc) % SMM_D_SCALE_BLOCK == 0 &&
           kernel->tile_n >> smm_is_gated(desc->activation) >= SMM_D_SCALE_BLOCK &&
           smm_hopper_rounds_in_registers(kernel, product);
}

bool smm_hopper_takes(const smm_hopper_kernel *kernel, const smm_product *product) {
    const smm_gemm_desc *desc = &product->desc;
    if (smm_hopper_quantizes(kernel) && !can_quantize(kernel, product)) {
        return false;
    }
    // Only in registers are the scales of rows found by the rows of A.
    if (product->routing == SMM_ROUTING_FROM_TOKENS && smm_epilogue_needs_of(desc, &product->deferred).row_scales &&
        !smm_hopper_rounds_in_registers(kernel, product)) {
        return false;
    }
    // The FP8 loops and that for FP8 weights stand in ones for scales that a product lacks.
    const bool takes_a_scales = desc->a.scales.type == kernel->a_scale_type || kernel->loop == SMM_LOOP_FOLD ||
                                desc->a.cast_rule != SMM_SCALE_GIVEN ||
                                (desc->a.scales.type == SMM_TYPE_NONE && !smm_hopper_converts_b(kernel->loop));
    if (smm_hopper_is_packed(kernel->loop)) {
        return takes_a_scales;
    }
    const bool takes_b_scales = desc->b.scales.type == SMM_TYPE_NONE || desc->b.scales.type == kernel->b_scale_type ||
                                smm_hopper_is_in_groups(kernel->loop);
    if (!takes_a_scales || !takes_b_scales || (product->b.has_byte_scales && !takes_byte_scales(product)) ||
        (desc->b.row_order == SMM_ROWS_SHUFFLED && kernel->tile_n % 32 != 0) ||
        (kernel->tile_n % 64 != 0 && smm_hopper_b_is_n_major(desc))) {
        return false;
    }
    return smm_hopper_is_swapped(kernel->loop) || smm_hopper_scales_in_entry(kernel, desc) > 0;
}

bool smm_hopper_rounds_in_registers(const smm_hopper_kernel *kernel, const smm_product *product) {
    const smm_epilogue_needs needs = smm_epilogue_needs_of(&product->desc, &product->deferred);
    return smm_type_is_in(product->desc.d.type, smm_hopper_quantizes(kernel) ? SMM_TYPES_FP8 : SMM_TYPES_16_BIT) &&
           product->desc.d.column_stride <= 1 && !needs.more &&
           (!needs.row_scales ||
            smm_hopper_has_room_for_row_scales(kernel->loop, kernel->tile_m, kernel->b_scale_type));
}

bool smm_hopper_stores_vectors(const smm_gemm_desc *desc) {
    const smm_matrix *d = &desc->d;
    const int64_t columns = smm_output_columns(desc);
    return columns % 8 == 0 && d->column_stride == 1 && tma_takes_lines(d->type, desc->m, d->row_stride, columns) &&
           is_tma_stride(d->type, d->group_stride);
}

// ---- Settings ----

static bool may_deal(const smm_hopper_kernel *kernel, const smm_gemm_desc *desc, smm_dealing dealing) {
    const bool converts_b = smm_hopper_converts_b(kernel->loop);
    const bool is_static = smm_grouping_is_static(desc->grouping);
    if (kernel->tile_m < (converts_b ? 128 : 192) || desc->grouping == SMM_GROUPING_ROW_INDEX ||
        smm_groups_along_k(desc->grouping)) {
        return false;
    }
    return dealing == SMM_DEAL_EQUAL_SHARES ? desc->groups <= SMM_MOST_SHARED_GROUPS && (converts_b || is_static)
                                            : desc->groups <= SMM_MOST_SORTED_GROUPS;
}

// Each cluster has at most one tile, so a bound on their count will do. A few tokens' experts have a tight one.
static bool may_split(const smm_gemm_desc *desc) {
    return smm_may_split_k(desc) || (desc->grouping == SMM_GROUPING_OFFSETS && !desc->batch_invariant);
}

static bool partials_fit(const smm_hopper_kernel *kernel, int32_t split) {
    const int32_t team_size = smm_hopper_team_size(kernel->loop, kernel->tile_m, kernel->tile_n);
    return smm_hopper_inbox_bytes(kernel->tile_m, kernel->tile_n, team_size, kernel->teams, split) <=
           smm_hopper_staging_bytes(kernel->tile_m, kernel->tile_n, kernel->teams, kernel->extras);
}

bool smm_hopper_allows(const smm_hopper_kernel *kernel, const smm_gemm_desc *desc, const smm_settings *settings) {
    const int32_t split = settings->cluster_split;
    return (settings->per_sm == 1 || desc->sm_limit == 0) &&
           (settings->multicast == 1 || (kernel->tile_m >= 64 && !smm_hopper_gathers(kernel))) &&
           (split == 1 || (kernel->extras & SMM_EXTRAS_BOTH) == 0) &&
           (settings->dealing == SMM_DEAL_WHOLE_TILES || (split == 1 && may_deal(kernel, desc, settings->dealing))) &&
           (split * kernel->teams == 1 || (may_split(desc) && partials_fit(kernel, split)));
}

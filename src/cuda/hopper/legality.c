// Which products the Hopper kernels can do, and after which pre-passes.
#include <math.h>

#include "core/backend.h"
#include "core/formats.h"
#include "cuda/hopper/hopper.h"

// TMA coordinates are int32, count bytes along K, and run a little past the last tile.
#define LARGEST_K (INT64_C(1) << 28)
#define LARGEST_ROWS (INT32_MAX - 1024)
#define LARGEST_TMA_STRIDE ((INT64_C(1) << 40) - 1)

static bool is_fp8(smm_type type) {
    return type == SMM_TYPE_E4M3 || type == SMM_TYPE_E5M2;
}

static bool is_16bit(smm_type type) {
    return type == SMM_TYPE_F16 || type == SMM_TYPE_BF16;
}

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
    return is_16bit(b->type) && !tma_takes_k_major(b, desc->n, desc->k) && tma_takes_start(b) && b->row_stride == 1 &&
           tma_takes_lines(b->type, desc->k, b->k_stride, desc->n) && b->row_order == SMM_ROWS_IN_ORDER &&
           desc->activation != SMM_ACTIVATION_SWIGLU;
}

// Groups packed along K have rows of whole steps, unless k cuts the last group short.
static bool tma_takes_packed(const smm_gemm_desc *desc, const smm_operand *operand) {
    return operand->alignment >= 16 && desc->k % SMM_HOPPER_SCALE_K == 0 && operand->row_order == SMM_ROWS_IN_ORDER &&
           desc->activation != SMM_ACTIVATION_SWIGLU;
}

static smm_prepass_kind prepass_for(const smm_gemm_desc *desc, const smm_operand *operand, bool tma_takes_it) {
    if (operand->cast_type != SMM_TYPE_NONE) {
        return SMM_PREPASS_CAST;
    }
    const bool in_place =
        desc->k == 0 || (desc->grouping == SMM_GROUPING_K_PACKED ? tma_takes_packed(desc, operand) : tma_takes_it);
    return in_place ? SMM_PREPASS_NONE : SMM_PREPASS_REALIGN;
}

static bool tma_takes_b(const smm_gemm_desc *desc) {
    // A tensor map can undo a shuffle, or interleave two halves, but not both.
    const bool shuffled = desc->b.row_order == SMM_ROWS_SHUFFLED;
    const bool halved = desc->activation == SMM_ACTIVATION_SWIGLU;
    const bool in_reach = !(shuffled || halved) || is_tma_stride(desc->b.type, desc->b.row_stride * desc->n);
    return (tma_takes_k_major(&desc->b, desc->n, desc->k) && !(shuffled && halved) && in_reach) ||
           smm_hopper_b_is_n_major(desc);
}

static bool has_f32_or_no_scales(const smm_operand *operand, int64_t k) {
    const smm_scales *scales = &operand->scales;
    const bool rows_by_shift = scales->block_rows == SMM_WHOLE_AXIS || 128 % scales->block_rows == 0;
    return scales->type == SMM_TYPE_NONE || (scales->type == SMM_TYPE_F32 && rows_by_shift &&
                                             (scales->block_k == SMM_HOPPER_SCALE_K || scales->block_k >= k));
}

static bool has_byte_scales(const smm_operand *operand) {
    return operand->scales.type == SMM_TYPE_E4M3 || operand->scales.type == SMM_TYPE_E8M0;
}

// The scale warp copies four one-byte scales at a time, as an aligned word.
static bool has_scale_words(const smm_operand *b) {
    const smm_scales *scales = &b->scales;
    const bool in_words =
        scales->layout == SMM_SCALES_TILED_128X4 ||
        (scales->layout == SMM_SCALES_STRIDED && scales->k_stride <= 1 && scales->row_stride % 4 == 0);
    const bool block_fits = scales->block_k == 16 || (scales->block_k == 32 && scales->type == SMM_TYPE_E8M0);
    return in_words && block_fits && scales->block_rows == 1 && b->scales_alignment >= 4 &&
           scales->group_stride % 4 == 0;
}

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

static bool can_expand(const smm_operand *a) {
    return a->cast_type == SMM_TYPE_NONE &&
           (a->scales.type == SMM_TYPE_NONE || (has_byte_scales(a) && !is_16bit(a->type)));
}

bool smm_hopper_find_needs(const smm_gemm_desc *desc, smm_hopper_needs *needs) {
    const smm_operand *a = &desc->a;
    const smm_operand *b = &desc->b;
    const bool along_k = smm_groups_along_k(desc->grouping);
    if (desc->k > LARGEST_K || desc->m > LARGEST_ROWS || desc->n > LARGEST_ROWS ||
        !scales_are_in_reach(&a->scales, desc->m, desc->k) || !scales_are_in_reach(&b->scales, desc->n, desc->k) ||
        (along_k && desc->group_alignment % SMM_HOPPER_SCALE_K != 0)) {
        return false;
    }
    *needs = (smm_hopper_needs){
        .a_prepass = prepass_for(desc, a, tma_takes_k_major(a, desc->m, desc->k)),
        .b_prepass = prepass_for(desc, b, tma_takes_b(desc)),
        .a_type = smm_multiplied_type(a),
        .b_type = smm_multiplied_type(b),
        .b_scale_type = has_byte_scales(b) ? b->scales.type : SMM_TYPE_F32,
    };
    const bool b_is_plain_fp8 = is_fp8(needs->b_type) && has_f32_or_no_scales(b, desc->k);
    if (b_is_plain_fp8 && is_fp8(needs->a_type) && has_f32_or_no_scales(a, desc->k)) {
        needs->loop = SMM_LOOP_FP8;
        return true;
    }
    if (is_16bit(needs->b_type)) {
        needs->loop = SMM_LOOP_16BIT;
        needs->b_scale_type = b->scales.type;
        return needs->a_type == needs->b_type && a->scales.type == SMM_TYPE_NONE;
    }
    needs->loop = SMM_LOOP_DECODE;
    needs->a_prepass = SMM_PREPASS_EXPAND;
    needs->a_type = a->type == SMM_TYPE_F16 ? SMM_TYPE_F16 : SMM_TYPE_BF16;
    return !along_k && can_expand(a) && (b_is_plain_fp8 || has_byte_scales(b));
}

bool smm_hopper_find_folded_needs(const smm_gemm_desc *desc, smm_hopper_needs *needs) {
    const smm_operand *a = &desc->a;
    const smm_operand *b = &desc->b;
    const bool takes_types =
        b->type == SMM_TYPE_E2M1 || (a->type == SMM_TYPE_E4M3 && b->type == SMM_TYPE_E4M3 && b->scales.block_k == 32);
    // One row that cannot be folded changes the route, and so the last bits, of all in its tile.
    if (desc->batch_invariant || !takes_types || b->scales.type != SMM_TYPE_E8M0 ||
        a->scales.block_k != b->scales.block_k || !smm_prepass_can_fold(desc)) {
        return false;
    }
    needs->loop = SMM_LOOP_FOLD;
    needs->a_prepass = b->type == SMM_TYPE_E2M1 ? SMM_PREPASS_FOLD_INTERLEAVED : SMM_PREPASS_FOLD;
    needs->a_type = SMM_TYPE_E4M3;
    return true;
}

bool smm_hopper_columns_share_scales(const smm_gemm_desc *desc, int32_t columns) {
    const smm_scales *scales = &desc->b.scales;
    return scales->type == SMM_TYPE_NONE || scales->row_stride == 0 ||
           (scales->block_rows >= columns && desc->b.row_order == SMM_ROWS_IN_ORDER &&
            desc->activation != SMM_ACTIVATION_SWIGLU);
}

const smm_gemm_desc *smm_hopper_move_column_scales(const smm_hopper_kernel *kernel, const smm_gemm_desc *desc,
                                                   smm_gemm_desc *moved) {
    const smm_scales *scales = &desc->b.scales;
    // The swapped loop rounds differently, so a batch-invariant product keeps to that.
    if (kernel->loop != SMM_LOOP_FP8 || scales->type != SMM_TYPE_F32 || scales->block_rows != 1 ||
        scales->row_stride == 0 || scales->block_k < desc->k || desc->k == 0 || desc->alpha.type != SMM_TYPE_NONE ||
        desc->b.row_order != SMM_ROWS_IN_ORDER || smm_groups_along_k(desc->grouping) || desc->batch_invariant) {
        return desc;
    }
    *moved = *desc;
    moved->alpha = (smm_broadcast){
        .type = SMM_TYPE_F32, .column_stride = scales->row_stride, .group_stride = scales->group_stride};
    moved->b.scales = (smm_scales){.block_rows = SMM_WHOLE_AXIS, .block_k = SMM_WHOLE_AXIS};
    return moved;
}

static bool takes_type(smm_type taken, smm_type type) {
    return taken == SMM_TYPE_NONE || taken == type;
}

static bool takes_scales(const smm_hopper_kernel *kernel, const smm_hopper_needs *needs, const smm_gemm_desc *desc) {
    if (kernel->b_scale_type == SMM_TYPE_NONE && needs->loop == SMM_LOOP_FP8) {
        return !smm_hopper_scales_in_loop(desc, &desc->a.scales) && !smm_hopper_scales_in_loop(desc, &desc->b.scales);
    }
    return kernel->b_scale_type == needs->b_scale_type;
}

bool smm_hopper_kernel_is_legal(const smm_hopper_kernel *kernel, const smm_hopper_needs *needs,
                                const smm_gemm_desc *desc) {
    const smm_hopper_loop loop = kernel->loop == SMM_LOOP_FP8_SWAPPED ? SMM_LOOP_FP8 : kernel->loop;
    if (loop != needs->loop || !takes_type(kernel->a_type, needs->a_type) ||
        !takes_type(kernel->b_type, needs->b_type) || !takes_scales(kernel, needs, desc) ||
        (desc->b.row_order == SMM_ROWS_SHUFFLED && kernel->tile_n % 32 != 0)) {
        return false;
    }
    switch (kernel->loop) {
        case SMM_LOOP_FP8:
            return smm_hopper_columns_share_scales(desc, smm_hopper_scale_columns(kernel->tile_n));
        case SMM_LOOP_16BIT:
            return kernel->tile_n % 64 == 0 || !smm_hopper_b_is_n_major(desc);
        case SMM_LOOP_DECODE:
        case SMM_LOOP_FOLD:
            return !has_byte_scales(&desc->b) || has_scale_words(&desc->b);
        default:
            return true;
    }
}

bool smm_hopper_rounds_in_registers(const smm_hopper_kernel *kernel, const smm_gemm_desc *desc) {
    const smm_matrix *d = &desc->d;
    return is_16bit(d->type) &&
           (smm_hopper_activates_in_registers(kernel->loop, kernel->tile_m, kernel->tile_n)
                ? smm_epilogue_is_columnwise(desc)
                : smm_epilogue_is_only_factors(desc)) &&
           desc->n % 8 == 0 && d->column_stride == 1 && tma_takes_lines(d->type, desc->m, d->row_stride, desc->n) &&
           is_tma_stride(d->type, d->group_stride);
}

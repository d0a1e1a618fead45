#include "cuda/convert/sweep_choice.h"

#include "cuda/convert/device/sweep.h"
#include "cuda/convert/job.h"

enum {
    // Shorter rows would leave most of a warp idle.
    LEAST_ROW_BYTES = 256,
    // With these, tasks and bytes along a row are counted in 31 bits.
    MOST_K = 1 << 29,
    MOST_TASKS = 1 << 30,
    // A block holds a whole row while it finds the scale.
    LONGEST_SHORT_ROW = SMM_SWEEP_MAX_THREADS / 32 * SMM_SWEEP_SPAN,
    LONG_ROW_SPANS = 4,
    LONGEST_ROW = SMM_SWEEP_WIDE_THREADS / 32 * LONG_ROW_SPANS * SMM_SWEEP_SPAN,
};

typedef struct sweep_kernel {
    smm_cuda_image *image;
    smm_conversion_kind kind;
    smm_type source_type;
    smm_type scale_type;
    smm_type result_type;
    bool needs_alignment;
    int32_t held_spans;
} sweep_kernel;

#define SMM_SWEEP(name, ...) extern smm_cuda_image smm_image_##name;
#include "cuda/convert/sweeps.def"
#undef SMM_SWEEP

#define SMM_SWEEP(name, file, kind, source, scales, result, aligned, spans, cards) \
    {&smm_image_##name, SMM_CONVERSION_##kind, SMM_TYPE_##source, SMM_TYPE_##scales, SMM_TYPE_##result, aligned, spans},
static const sweep_kernel kernels[] = {
#include "cuda/convert/sweeps.def"
};
#undef SMM_SWEEP

bool smm_sweep_transposes(const smm_conversion *conversion) {
    return conversion->kind == SMM_CONVERSION_QUANTIZE && conversion->from.layout.k_stride != 1;
}

int64_t smm_sweep_written_k(const smm_conversion *conversion) {
    if (conversion->kind == SMM_CONVERSION_EXPAND) {
        return smm_round_up(conversion->k, SMM_EXPAND_RUN);
    }
    if (conversion->kind == SMM_CONVERSION_FOLD) {
        return smm_round_up(conversion->k, SMM_FOLD_RUN);
    }
    return conversion->owns_padding ? conversion->to.layout.row_stride : conversion->k;
}

static bool is_in_vectors(const smm_conversion *conversion, const smm_side *side) {
    const int64_t elements = conversion->kind == SMM_CONVERSION_FOLD ? SMM_FOLD_CHUNK : SMM_SWEEP_PIECE;
    return side->layout.k_stride == 1 && conversion->k % elements == 0 &&
           smm_rows_are_aligned(conversion, side, side->layout.row_stride, smm_type_bytes(side->layout.type, elements));
}

static bool has_long_rows(const smm_conversion *conversion) {
    return smm_type_bytes(conversion->to.layout.type, smm_sweep_written_k(conversion)) >= LEAST_ROW_BYTES;
}

static bool stores_vectors(const smm_conversion *conversion) {
    const smm_operand *to = &conversion->to.layout;
    return smm_sweep_written_k(conversion) * smm_type_bits(to->type) % 128 == 0 &&
           smm_rows_are_aligned(conversion, &conversion->to, to->row_stride, 16);
}

static bool can_decode(const smm_conversion *conversion) {
    const smm_scales *scales = &conversion->from.layout.scales;
    return scales->type == SMM_TYPE_NONE ||
           (scales->block_rows == 1 && (scales->block_k == 16 || scales->block_k == 32));
}

// A plan counts its launches before it has buffers, so the alignment that it was promised counts too.
static bool can_transpose(const smm_conversion *conversion) {
    const smm_operand *from = &conversion->from.layout;
    return from->row_stride == 1 && conversion->rows % SMM_PATCH == 0 && conversion->grouping != SMM_GROUPING_MASKED &&
           conversion->sm_limit == 0 && from->alignment % 16 == 0 &&
           smm_rows_are_aligned(conversion, &conversion->from, from->k_stride, 16);
}

// A job takes three launches for a long row, so there the promised alignment counts, as in can_transpose().
static bool holds_whole_rows(const smm_conversion *conversion) {
    const int64_t longest = conversion->from.layout.alignment % 16 == 0 ? LONGEST_ROW : LONGEST_SHORT_ROW;
    return conversion->k_blocks == 1 && smm_sweep_written_k(conversion) <= longest;
}

bool smm_sweep_finds_row_scales(const smm_conversion *conversion) {
    const smm_operand *to = &conversion->to.layout;
    const smm_scale_rule rule = conversion->scaling.rule;
    return conversion->kind == SMM_CONVERSION_QUANTIZE && (rule == SMM_SCALE_AMAX || rule == SMM_SCALE_POW2) &&
           to->scales.type == SMM_TYPE_F32 && to->scales.block_rows == 1 &&
           (to->scales.block_k == 128 || holds_whole_rows(conversion)) && to->global_scale == SMM_GLOBAL_SCALE_NONE &&
           to->row_order == SMM_ROWS_IN_ORDER && to->k_stride == 1 && conversion->k % 16 == 0;
}

int32_t smm_sweep_held_spans(const smm_conversion *conversion) {
    const bool is_long = conversion->k_blocks == 1 && smm_sweep_written_k(conversion) > LONGEST_SHORT_ROW;
    return is_long && smm_sweep_finds_row_scales(conversion) ? LONG_ROW_SPANS : 1;
}

static bool can_cast(const smm_conversion *conversion) {
    const smm_operand *to = &conversion->to.layout;
    const smm_reduction reduction = smm_choose_reduction(conversion);
    const bool has_one_f32_scale = conversion->row_blocks == 1 && conversion->k_blocks == 1 &&
                                   smm_has_f32_or_no_scales(to) && to->global_scale == SMM_GLOBAL_SCALE_NONE;
    return has_one_f32_scale && stores_vectors(conversion) && to->row_order == SMM_ROWS_IN_ORDER &&
           conversion->scaling.rule != SMM_SCALE_POW2_EPSILON &&
           (reduction == SMM_REDUCTION_NONE || reduction == SMM_REDUCTION_SLOTS) &&
           (!smm_sweep_transposes(conversion) || can_transpose(conversion));
}

static bool has_common_layout(const smm_conversion *conversion) {
    const smm_operand *from = &conversion->from.layout;
    if (conversion->kind == SMM_CONVERSION_COPY) {
        return conversion->grouping != SMM_GROUPING_K_PACKED && from->k_stride == 1 &&
               conversion->to.layout.k_stride == 1 && (!smm_type_is_4_bit(from->type) || conversion->k % 2 == 0) &&
               stores_vectors(conversion);
    }
    if (!smm_is_plain(conversion)) {
        return false;
    }
    if (conversion->kind == SMM_CONVERSION_QUANTIZE) {
        return smm_sweep_finds_row_scales(conversion) ? stores_vectors(conversion) : can_cast(conversion);
    }
    return can_decode(conversion) && stores_vectors(conversion) &&
           (conversion->kind == SMM_CONVERSION_WIDEN || smm_type_is_in(conversion->to.layout.type, SMM_TYPES_16_BIT));
}

static bool has_fitting_size(const smm_conversion *conversion) {
    const int64_t rows = (int64_t)conversion->groups * conversion->rows;
    return rows > 0 && rows < MOST_TASKS && conversion->k > 0 && conversion->k <= MOST_K &&
           rows * smm_ceil_div(conversion->k, SMM_PATCH_TILE_K) < MOST_TASKS;
}

// Only the gated kernels find one-byte scales, so the scales' type tells their rows from the others.
static bool finds_scales(const smm_conversion *conversion) {
    return conversion->is_gated || smm_sweep_finds_row_scales(conversion);
}

static bool casts(const smm_conversion *conversion) {
    return conversion->kind == SMM_CONVERSION_QUANTIZE && !finds_scales(conversion);
}

static bool has_fitting_layout(const smm_conversion *conversion) {
    const smm_operand *to = &conversion->to.layout;
    if (conversion->is_gated) {
        const int64_t spans = smm_ceil_div(conversion->k, SMM_SWEEP_SPAN);
        return to->k_stride == 1 &&
               smm_rows_are_aligned(conversion, &conversion->to, to->row_stride, smm_type_bytes(to->type, 16)) &&
               conversion->groups * smm_round_up(conversion->rows, 128) * spans < MOST_TASKS;
    }
    // Nothing but a sweep folds, so those take every layout.
    return conversion->kind == SMM_CONVERSION_FOLD || (has_long_rows(conversion) && has_common_layout(conversion));
}

static bool fits(const sweep_kernel *kernel, const smm_conversion *conversion) {
    const smm_operand *from = &conversion->from.layout;
    const smm_type scale_type = finds_scales(conversion) ? conversion->to.layout.scales.type : from->scales.type;
    return kernel->kind == conversion->kind &&
           (kernel->source_type == SMM_TYPE_NONE ||
            (kernel->source_type == from->type &&
             kernel->scale_type == (casts(conversion) ? SMM_TYPE_NONE : scale_type))) &&
           (kernel->result_type == SMM_TYPE_NONE || kernel->result_type == conversion->to.layout.type) &&
           (!kernel->needs_alignment || is_in_vectors(conversion, &conversion->from)) &&
           kernel->held_spans == smm_sweep_held_spans(conversion);
}

smm_cuda_image *smm_sweep_image(const smm_conversion *conversion) {
    if (!has_fitting_size(conversion) || !has_fitting_layout(conversion)) {
        return NULL;
    }
    for (size_t i = 0; i < sizeof kernels / sizeof kernels[0]; i++) {
        if (fits(&kernels[i], conversion)) {
            return kernels[i].image;
        }
    }
    return NULL;
}

bool smm_sweep_takes_pairs(const smm_conversion *conversion) {
    return conversion->kind == SMM_CONVERSION_COPY || casts(conversion);
}

bool smm_sweeps_share_launch(const smm_conversion *first, const smm_conversion *second) {
    const smm_cuda_image *image = smm_sweep_takes_pairs(first) ? smm_sweep_image(first) : NULL;
    return image != NULL && image == smm_sweep_image(second);
}

static bool has_scales_in(const smm_side *side, smm_scale_layout layout, uintptr_t alignment) {
    const smm_scales *scales = &side->layout.scales;
    return scales->layout == layout &&
           ((uintptr_t)side->scales | (uintptr_t)(scales->row_stride | scales->group_stride)) % alignment == 0;
}

static bool pairs_rows_with_tiles(const smm_side *plain, const smm_side *tiled) {
    return has_scales_in(plain, SMM_SCALES_STRIDED, 4) && plain->layout.scales.k_stride == 1 &&
           has_scales_in(tiled, SMM_SCALES_TILED_128X4, 16);
}

bool smm_sweep_retiles(const smm_conversion *conversion) {
    return has_fitting_size(conversion) && conversion->k_blocks % 4 == 0 &&
           (int64_t)conversion->groups * smm_round_up(conversion->rows, 128) * conversion->k_blocks < MOST_TASKS &&
           (pairs_rows_with_tiles(&conversion->from, &conversion->to) ||
            pairs_rows_with_tiles(&conversion->to, &conversion->from));
}

int64_t smm_sweep_tiles_at_once(const smm_conversion *conversion) {
    const int64_t bytes = (int64_t)SMM_RETILE_MOST_TILES * 4;
    const bool has_aligned_rows = has_scales_in(&conversion->from, SMM_SCALES_STRIDED, (uintptr_t)bytes) ||
                                  has_scales_in(&conversion->to, SMM_SCALES_STRIDED, (uintptr_t)bytes);
    return has_aligned_rows && conversion->k_blocks % bytes == 0 ? SMM_RETILE_MOST_TILES : 1;
}

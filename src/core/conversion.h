// A conversion rewrites a batch of matrices in another format or layout. Quantising, dequantising, repacking and the
// pre-passes of a product are all described this way, so that a back end carries out just one kind of request.
//
// The functions here serve host and device code alike.
#ifndef SMM_CORE_CONVERSION_H
#define SMM_CORE_CONVERSION_H

#include "core/scaling.h"

typedef enum smm_conversion_kind {
    SMM_CONVERSION_QUANTIZE,    ///< `to` has the scales.
    SMM_CONVERSION_DEQUANTIZE,  ///< `from` has the scales.
    SMM_CONVERSION_COPY,        ///< Elements if `to` has a type, and scales if it has a scale type.
    SMM_CONVERSION_EXPAND,      ///< SMM_PREPASS_EXPAND, on a GPU alone.
    SMM_CONVERSION_FOLD,        ///< SMM_PREPASS_FOLD, likewise.
    SMM_CONVERSION_WIDEN,       ///< SMM_PREPASS_WIDEN, likewise.
} smm_conversion_kind;

enum {
    SMM_EXPAND_RUN = 64,
    SMM_FOLD_RUN = 128,   ///< A folded row has whole runs of elements.
    SMM_FOLD_CHUNK = 16,  ///< The elements that have one code byte, after those runs.
    SMM_WIDEN_RUN = 32,   ///< A widened row is padded with zeros to a multiple of this.
};

/// An operand with its defaults spelled out as in a plan, and its buffers. Real values are an operand without scales.
typedef struct smm_side {
    void *data;
    void *scales;
    float *global_scale;
    smm_operand layout;
} smm_side;

typedef struct smm_conversion {
    smm_conversion_kind kind;
    int32_t groups;  ///< Matrices in the batch.
    int32_t rows;
    int32_t k;
    int32_t row_blocks;  ///< Of scales.
    int32_t k_blocks;
    /// What `counts` holds. It matters under MASKED, under K_PACKED for the data of `from`, and for scales that are
    /// tiled per group; otherwise `counts` is not read.
    smm_grouping grouping;
    int32_t counted_groups;
    int32_t group_alignment;
    int32_t sm_limit;
    const int32_t *counts;
    smm_scaling scaling;
    bool is_gated;  ///< `from` has 2k columns, which SwiGLU joins before they are quantised.
    bool compute_global_scale;
    bool owns_padding;  ///< Each row of `to` is a multiple of 128 bytes, all of which may be written.
    bool interleaves;   ///< A fold or an expansion is one of the SMM_PREPASS_..._INTERLEAVED.
    uint32_t *workspace;
    int8_t *zero_points;  ///< Of the side that has the scales, if their layout has a type.
    smm_matrix zero_points_layout;
    smm_side from;
    smm_side to;
} smm_conversion;

/// Counts the scale blocks of `conversion`, whose extents are set.
SMM_INLINE void smm_count_blocks(smm_conversion *conversion, const smm_scales *scales) {
    conversion->row_blocks = (int32_t)smm_ceil_div(conversion->rows, scales->block_rows);
    conversion->k_blocks = (int32_t)smm_ceil_div(conversion->k, scales->block_k);
}

SMM_INLINE int32_t smm_clamp_count(int32_t count, int32_t most) {
    const int32_t capped = count < most ? count : most;
    return capped > 0 ? capped : 0;
}

/// The rows that exist in a matrix of the batch.
SMM_INLINE int32_t smm_rows_of(const smm_conversion *conversion, int32_t group) {
    return conversion->grouping == SMM_GROUPING_MASKED ? smm_clamp_count(conversion->counts[group], conversion->rows)
                                                       : conversion->rows;
}

/// The offset of a row's first element.
SMM_INLINE int64_t smm_row_start(const smm_side *side, int32_t group, int32_t row) {
    return group * side->layout.group_stride + smm_stored_row(side->layout.row_order, row) * side->layout.row_stride;
}

/// The offset of a scale. `row_block` counts stored rows.
SMM_INLINE int64_t smm_scale_index(const smm_conversion *conversion, const smm_side *side, int32_t group,
                                   int64_t row_block, int64_t k_block) {
    const smm_scales *scales = &side->layout.scales;
    return group * scales->group_stride + smm_scale_offset(scales, conversion->k_blocks, row_block, k_block);
}

/// 1 where there are no scales.
SMM_INLINE float smm_read_scale(const smm_conversion *conversion, const smm_side *side, int32_t group,
                                int64_t row_block, int64_t k_block) {
    const smm_type type = side->layout.scales.type;
    if (type == SMM_TYPE_NONE) {
        return 1.0F;
    }
    const int64_t index = smm_scale_index(conversion, side, group, row_block, k_block);
    if (type == SMM_TYPE_F32) {
        return ((const float *)side->scales)[index];
    }
    if (type == SMM_TYPE_F16 || type == SMM_TYPE_BF16) {
        const uint32_t half = ((const uint16_t *)side->scales)[index];
        return type == SMM_TYPE_F16 ? smm_decode_f16(half) : smm_decode_bf16(half);
    }
    const uint32_t code = ((const uint8_t *)side->scales)[index];
    return type == SMM_TYPE_E4M3 ? smm_decode_e4m3(code) : smm_decode_e8m0(code);
}

SMM_INLINE void smm_put_scale(const smm_side *side, int64_t index, uint32_t code) {
    const smm_type type = side->layout.scales.type;
    if (type == SMM_TYPE_F32) {
        ((float *)side->scales)[index] = smm_f32_from_bits(code);
    } else if (type == SMM_TYPE_F16 || type == SMM_TYPE_BF16) {
        ((uint16_t *)side->scales)[index] = (uint16_t)code;
    } else {
        ((uint8_t *)side->scales)[index] = (uint8_t)code;
    }
}

SMM_INLINE void smm_write_scale(const smm_conversion *conversion, int32_t group, int64_t row_block, int64_t k_block,
                                uint32_t code) {
    smm_put_scale(&conversion->to, smm_scale_index(conversion, &conversion->to, group, row_block, k_block), code);
}

SMM_INLINE bool smm_has_zero_points(const smm_conversion *conversion) {
    return conversion->zero_points_layout.type != SMM_TYPE_NONE;
}

SMM_INLINE int8_t *smm_zero_point_at(const smm_conversion *conversion, int32_t group, int32_t row, int64_t k_block) {
    const smm_matrix *layout = &conversion->zero_points_layout;
    return conversion->zero_points +
           (group * layout->group_stride + row * layout->row_stride + k_block * layout->column_stride);
}

/// 1 where there is none.
SMM_INLINE float smm_read_global_scale(const smm_side *side, int32_t group) {
    if (side->layout.global_scale == SMM_GLOBAL_SCALE_NONE) {
        return 1.0F;
    }
    return side->global_scale[side->layout.global_scale_per_group ? group : 0];
}

/// Where a row's scales lie under SMM_SCALES_TILED_128X4_PER_GROUP, or -1 for a row of no group. The search resumes at
/// offset `next`: those before it must be at most `row`, and `start` the largest of them and 0.
SMM_INLINE int64_t smm_per_group_scale_row(const smm_conversion *conversion, int32_t row, int64_t next, int32_t start) {
    for (; next <= conversion->counted_groups; next++) {
        const int32_t offset = conversion->counts[next];
        if (offset > row) {
            return next == 0 ? -1 : smm_padded_group_row(start, next - 1) + row - start;
        }
        start = offset > start ? offset : start;
    }
    return -1;
}

/// The columns of one group along K.
typedef struct smm_k_span {
    int32_t start;
    int32_t size;
} smm_k_span;

/// The group that holds column `k` under K_PACKED. Its size is 0 if none does.
SMM_INLINE smm_k_span smm_k_span_of(const smm_conversion *conversion, int32_t k) {
    const int32_t alignment = conversion->group_alignment;
    const bool is_power_of_two = (alignment & (alignment - 1)) == 0;
    smm_k_span span = {0, 0};
    for (int32_t group = 0; group < conversion->counted_groups; group++) {
        const int32_t count = smm_clamp_count(conversion->counts[group], conversion->k);
        const int32_t aligned = is_power_of_two ? count & -alignment : count - count % alignment;
        span.size = smm_clamp_count(aligned, conversion->k - span.start);
        if (k - span.start < span.size) {
            return span;
        }
        span.start += span.size;
    }
    span.size = 0;
    return span;
}

/// The offset of an element of `from` under K_PACKED.
SMM_INLINE int64_t smm_packed_offset(const smm_conversion *conversion, smm_k_span span, int32_t row, int32_t k) {
    return (int64_t)span.start * conversion->rows + (int64_t)row * span.size + (k - span.start);
}

// ---- Work that is done one item at a time, in any order ----

SMM_INLINE int64_t smm_scale_count(const smm_conversion *conversion) {
    return (int64_t)conversion->groups * conversion->row_blocks * conversion->k_blocks;
}

typedef struct smm_block_index {
    int32_t group;
    int32_t row_block;
    int32_t k_block;
} smm_block_index;

SMM_INLINE smm_block_index smm_block_at(const smm_conversion *conversion, int64_t item) {
    const int64_t line = item / conversion->k_blocks;
    const smm_block_index block = {(int32_t)(line / conversion->row_blocks), (int32_t)(line % conversion->row_blocks),
                                   (int32_t)(item % conversion->k_blocks)};
    return block;
}

/// Where the scales of a logical block of rows are stored. A shuffle moves no row out of a taller block.
SMM_INLINE int32_t smm_stored_row_block(const smm_side *side, int32_t row_block) {
    return side->layout.scales.block_rows == 1 ? smm_stored_row(side->layout.row_order, row_block) : row_block;
}

/// For `item` below smm_scale_count().
SMM_INLINE void smm_copy_scale(const smm_conversion *conversion, int64_t item) {
    const smm_block_index block = smm_block_at(conversion, item);
    const smm_side *from = &conversion->from;
    const int64_t index =
        smm_scale_index(conversion, from, block.group, smm_stored_row_block(from, block.row_block), block.k_block);
    smm_write_scale(conversion, block.group, smm_stored_row_block(&conversion->to, block.row_block), block.k_block,
                    smm_load_code(from->layout.scales.type, from->scales, index));
}

/// The bytes of padding in one matrix's scales that the conversion must write.
SMM_INLINE int64_t smm_scale_padding(const smm_conversion *conversion) {
    const smm_scale_layout layout = conversion->to.layout.scales.layout;
    const bool only_reads = conversion->kind == SMM_CONVERSION_QUANTIZE && conversion->scaling.rule == SMM_SCALE_GIVEN;
    if (layout == SMM_SCALES_STRIDED || only_reads) {
        return 0;
    }
    const int64_t rows =
        layout == SMM_SCALES_TILED_8X4 ? smm_round_up(conversion->rows, 8) : smm_round_up(conversion->rows, 128);
    return rows * smm_round_up(conversion->k_blocks, 4) - (int64_t)conversion->rows * conversion->k_blocks;
}

/// For `item` below groups * smm_scale_padding(): first the ends of the real rows, then the rows below them.
SMM_INLINE void smm_zero_scale_padding(const smm_conversion *conversion, int64_t item) {
    const int64_t padding = smm_scale_padding(conversion);
    const int64_t columns = smm_round_up(conversion->k_blocks, 4);
    const int64_t row_ends = conversion->rows * (columns - conversion->k_blocks);
    const bool is_below = item % padding >= row_ends;
    const int64_t place = item % padding - (is_below ? row_ends : 0);
    const int64_t first_column = is_below ? 0 : conversion->k_blocks;
    const int64_t width = columns - first_column;
    smm_write_scale(conversion, (int32_t)(item / padding), (is_below ? conversion->rows : 0) + place / width,
                    first_column + place % width, 0);
}

#endif

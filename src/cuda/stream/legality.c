// Which products the streaming kernels can do.
#include "cuda/stream/stream.h"

// A kernel counts the bytes of a group's scales in 32 bits.
static bool has_scales_in_reach(const smm_gemm_desc *desc, const smm_scales *scales, int64_t rows) {
    const int64_t padded_rows = smm_padded_group_row(rows + 128, desc->groups);
    const double row_bytes = (double)(scales->layout == SMM_SCALES_STRIDED ? 4 * scales->row_stride : desc->k / 16 + 4);
    return (double)padded_rows * row_bytes + 4.0 * (double)scales->k_stride < UINT32_MAX;
}

static bool has_whole_chunks(const smm_gemm_desc *desc, const smm_operand_facts *facts, smm_stream_format format) {
    return facts->has_aligned_rows && desc->k * smm_stream_traits_of(format).bits % (8 * SMM_CHUNK_BYTES) == 0;
}

static bool is_found_by_shift(int64_t block, int64_t extent) {
    return block >= extent || (block & (block - 1)) == 0;
}

// Each size of block has one kernel.
static bool has_integers(const smm_product *product, smm_stream_format format) {
    const smm_gemm_desc *desc = &product->desc;
    const smm_scales *scales = &desc->b.scales;
    const smm_matrix *zero_points = &desc->b_zero_points;
    const int64_t unit_k = scales->block_k >= smm_min(desc->k, SMM_STREAM_SPAN) ? SMM_STREAM_SPAN
                           : scales->block_k >= 32                              ? 32
                                                                                : 0;
    const double blocks = (double)smm_ceil_div(desc->k, scales->block_k);
    const double reach = (double)desc->n * (double)smm_max(4 * scales->row_stride, zero_points->row_stride) +
                         blocks * (double)smm_max(4 * scales->k_stride, zero_points->column_stride);
    return smm_type_is_in(scales->type, SMM_TYPES_WIDE) && has_whole_chunks(desc, &product->b, format) &&
           unit_k == smm_stream_unit_k(format) && is_found_by_shift(scales->block_k, desc->k) &&
           is_found_by_shift(scales->block_rows, desc->n) && reach < UINT32_MAX;
}

static bool has_format(const smm_gemm_desc *desc, const smm_operand *operand, const smm_operand_facts *facts,
                       int64_t rows, smm_stream_format format) {
    const smm_stream_traits traits = smm_stream_traits_of(format);
    const smm_scales *scales = &operand->scales;
    if (scales->type != traits.scale || !has_whole_chunks(desc, facts, format) ||
        !has_scales_in_reach(desc, scales, rows)) {
        return false;
    }
    if (facts->has_byte_scales) {
        return facts->has_scale_words && scales->block_k * traits.span_scale_bytes == SMM_STREAM_SPAN;
    }
    return facts->has_step_scales && (scales->type == SMM_TYPE_NONE || is_found_by_shift(scales->block_rows, rows));
}

static bool can_cast(const smm_stream_kernel *kernel, const smm_gemm_desc *desc) {
    const smm_stream_cast_scales scales = smm_stream_cast_scales_of(desc);
    return desc->a.cast_type != SMM_TYPE_NONE && desc->a.global_scale == SMM_GLOBAL_SCALE_NONE &&
           (scales == SMM_CAST_GIVEN || (desc->a.scales.block_rows == 1 && smm_stream_finds_scales(kernel->tile_m))) &&
           (scales != SMM_CAST_BY_ROWS ||
            (desc->grouping == SMM_GROUPING_DENSE && desc->m <= SMM_STREAM_MOST_SCANNED_ROWS));
}

static bool finds_tiles(const smm_stream_kernel *kernel, const smm_product *product) {
    const smm_gemm_desc *desc = &product->desc;
    if (product->routing == SMM_ROUTING_NONE) {
        return !kernel->is_routed || desc->grouping == SMM_GROUPING_DENSE;
    }
    return smm_reads_choices(product->routing) && !desc->zero_unused_rows && desc->alpha.type == SMM_TYPE_NONE;
}

bool smm_stream_takes(const smm_stream_kernel *kernel, const smm_product *product) {
    const smm_gemm_desc *desc = &product->desc;
    return finds_tiles(kernel, product) && desc->k > 0 && desc->k <= SMM_LONGEST_TUNED_K &&
           (kernel->a != SMM_STREAM_CAST || can_cast(kernel, desc)) &&
           has_format(desc, &desc->a, &product->a, desc->m, kernel->a) &&
           (smm_stream_is_integer(kernel->b) ? has_integers(product, kernel->b)
                                             : has_format(desc, &desc->b, &product->b, desc->n, kernel->b)) &&
           smm_stream_most_tiles(kernel, desc) <= INT32_MAX;
}

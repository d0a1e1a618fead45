// Which products the streaming kernels can do.
#include "cuda/stream/stream.h"

// A kernel counts the bytes of a group's scales in 32 bits.
static bool has_scales_in_reach(const smm_gemm_desc *desc, const smm_scales *scales, int64_t rows) {
    const int64_t padded_rows = smm_padded_group_row(rows + 128, desc->groups);
    const double row_bytes = (double)(scales->layout == SMM_SCALES_STRIDED ? 4 * scales->row_stride : desc->k / 16 + 4);
    return (double)padded_rows * row_bytes + 4.0 * (double)scales->k_stride < UINT32_MAX;
}

static bool has_format(const smm_gemm_desc *desc, const smm_operand *operand, const smm_operand_facts *facts,
                       int64_t rows, smm_stream_format format) {
    const smm_stream_traits traits = smm_stream_traits_of(format);
    const smm_scales *scales = &operand->scales;
    if (scales->type != traits.scale || !facts->has_aligned_rows ||
        desc->k * traits.bits % (8 * SMM_CHUNK_BYTES) != 0 || !has_scales_in_reach(desc, scales, rows)) {
        return false;
    }
    if (facts->has_byte_scales) {
        return facts->has_scale_words && scales->block_k * traits.span_scale_bytes == SMM_STREAM_SPAN;
    }
    const bool rows_by_shift = scales->block_rows >= rows || (scales->block_rows & (scales->block_rows - 1)) == 0;
    return facts->has_step_scales && (scales->type == SMM_TYPE_NONE || rows_by_shift);
}

static bool can_cast(const smm_stream_kernel *kernel, const smm_gemm_desc *desc) {
    const smm_stream_cast_scales scales = smm_stream_cast_scales_of(desc);
    return desc->a.cast_type != SMM_TYPE_NONE && desc->a.global_scale == SMM_GLOBAL_SCALE_NONE &&
           (scales == SMM_CAST_GIVEN || (desc->a.scales.block_rows == 1 && smm_stream_finds_scales(kernel->tile_m))) &&
           (scales != SMM_CAST_BY_ROWS ||
            (desc->grouping == SMM_GROUPING_DENSE && desc->m <= SMM_STREAM_MOST_SCANNED_ROWS));
}

bool smm_stream_takes(const smm_stream_kernel *kernel, const smm_product *product) {
    const smm_gemm_desc *desc = &product->desc;
    return desc->k > 0 && desc->k <= SMM_LONGEST_TUNED_K && (kernel->a != SMM_STREAM_CAST || can_cast(kernel, desc)) &&
           has_format(desc, &desc->a, &product->a, desc->m, kernel->a) &&
           has_format(desc, &desc->b, &product->b, desc->n, kernel->b) &&
           smm_stream_most_tiles(kernel, desc) <= INT32_MAX;
}

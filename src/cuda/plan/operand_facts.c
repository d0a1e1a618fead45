#include "cuda/plan/operand_facts.h"

static bool has_aligned_rows(const smm_operand *operand) {
    const int64_t row_bytes = smm_type_bytes(operand->type, operand->row_stride);
    const int64_t starts = operand->alignment | row_bytes | smm_type_bytes(operand->type, operand->group_stride);
    return operand->k_stride == 1 && starts % SMM_CHUNK_BYTES == 0 && row_bytes <= UINT32_MAX;
}

static bool lie_in_runs(const smm_operand *operand, int64_t k) {
    const smm_scales *scales = &operand->scales;
    const bool in_runs = scales->layout == SMM_SCALES_STRIDED ? scales->k_stride == 1 || scales->block_k >= k
                                                              : scales->group_stride % 4 == 0;
    return in_runs && (scales->block_k == 16 || scales->block_k == 32) && operand->scales_alignment >= 4;
}

smm_operand_facts smm_operand_facts_of(const smm_operand *operand, int64_t k) {
    const smm_scales *scales = &operand->scales;
    const bool is_unscaled = scales->type == SMM_TYPE_NONE;
    const bool is_narrow_float = smm_type_is_in(operand->type, SMM_TYPES_QUANTIZED);
    const bool has_bytes = smm_type_is_in(scales->type, SMM_TYPES_BYTE_SCALES);
    const bool has_runs = has_bytes && lie_in_runs(operand, k);
    return (smm_operand_facts){
        .has_aligned_rows = has_aligned_rows(operand),
        .has_step_scales = is_unscaled || (scales->type == SMM_TYPE_F32 &&
                                           (scales->block_k == SMM_SCALE_STEP || scales->block_k >= k)),
        .has_byte_scales = has_bytes,
        .has_scale_runs = has_runs,
        .has_scale_words = has_runs && scales->block_rows == 1 && (scales->row_stride | scales->group_stride) % 4 == 0,
        .expands_exactly = is_unscaled || (has_bytes && is_narrow_float),
    };
}

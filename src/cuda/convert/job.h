// Shapes a conversion's work for the GPU: how it is cut into tiles, and how its memory is reached.
#ifndef SMM_CUDA_CONVERT_JOB_H
#define SMM_CUDA_CONVERT_JOB_H

#include "cuda/convert/device/job.h"

static inline bool smm_has_f32_or_no_scales(const smm_operand *operand) {
    return operand->scales.type == SMM_TYPE_F32 || operand->scales.type == SMM_TYPE_NONE;
}

smm_divisor smm_divisor_of(int64_t value);

smm_scale_map smm_scale_map_of(const smm_scales *scales, int64_t k_blocks);

/// Whether every row starts at a multiple of `bytes`, a power of two.
bool smm_rows_are_aligned(const smm_conversion *conversion, const smm_side *side, int64_t row_stride, int64_t bytes);

/// The end of the last element that a conversion reads.
const char *smm_source_end(const smm_conversion *conversion);

/// How quantising finds its scales. Only SMM_REDUCTION_SLOTS needs a workspace.
smm_reduction smm_choose_reduction(const smm_conversion *conversion);

/// The threads of a block, unless its scale blocks decide them.
uint32_t smm_default_threads(const smm_conversion *conversion);

/// Sets up a routine that goes by chunks, and returns the threads of a block. It has no tiles if there are no elements,
/// and UINT32_MAX if there are too many.
uint32_t smm_plan_chunk_job(smm_routine routine, const smm_conversion *conversion, smm_convert_job *job);

void smm_plan_item_job(smm_routine routine, const smm_conversion *conversion, int64_t items, uint32_t threads,
                       smm_convert_job *job);

#endif

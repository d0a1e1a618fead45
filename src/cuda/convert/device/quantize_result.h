// The argument of the post-pass in quantize_result.cu.
#ifndef SMM_CUDA_CONVERT_DEVICE_QUANTIZE_RESULT_H
#define SMM_CUDA_CONVERT_DEVICE_QUANTIZE_RESULT_H

#include "cuda/device/problem.h"

enum { SMM_RESULT_THREADS = 256, SMM_RESULT_TILE_ROWS = 4 };

typedef struct smm_result_params {
    smm_schedule schedule;  ///< A column tile is a block of scales.
    const float *source;    ///< Its rows are whole vectors of 16 bytes.
    int64_t source_row_stride;
    int64_t source_group_stride;
    uint8_t *d;
    smm_matrix d_layout;
    uint32_t *scales;
    smm_scales scales_layout;
    smm_scale_rule rule;
    int32_t columns;
    bool stores_words;  ///< D's rows are contiguous and start on 4 bytes.
    bool zero_unused_rows;
} smm_result_params;

#endif

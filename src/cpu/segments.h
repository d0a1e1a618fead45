// Reduces every grouping to a sequence of dense products.
#ifndef SMM_CPU_SEGMENTS_H
#define SMM_CPU_SEGMENTS_H

#include "scalemm.h"

/// Consecutive rows of A and D that belong to one group, and the range of K that they sum over.
typedef struct smm_segment {
    int64_t group;
    int64_t first_row;
    int64_t rows;
    int64_t first_k;
    int64_t k;
} smm_segment;

#define SMM_BEFORE_FIRST_SEGMENT ((smm_segment){.group = -1})

/// Fails if `counts` breaks a rule of the descriptor's grouping.
smm_status smm_check_counts(const smm_gemm_desc *desc, const int32_t *counts);

/// Steps to the next segment, which may have no rows; false after the last. The counts must have been checked.
bool smm_next_segment(const smm_gemm_desc *desc, const int32_t *counts, smm_segment *segment);

#endif

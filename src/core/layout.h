// Index arithmetic shared by host and device code. It expects a plan's descriptor, whose defaults are spelled out.
#ifndef SMM_CORE_LAYOUT_H
#define SMM_CORE_LAYOUT_H

#include "scalemm.h"

#ifdef __CUDACC__
#define SMM_INLINE static __host__ __device__ __forceinline__
#else
#define SMM_INLINE static inline
#endif

SMM_INLINE int64_t smm_ceil_div(int64_t value, int64_t step) {
    return (value + step - 1) / step;
}

SMM_INLINE int64_t smm_round_up(int64_t value, int64_t step) {
    return smm_ceil_div(value, step) * step;
}

SMM_INLINE int64_t smm_min(int64_t a, int64_t b) {
    return a < b ? a : b;
}

SMM_INLINE int64_t smm_max(int64_t a, int64_t b) {
    return a > b ? a : b;
}

SMM_INLINE bool smm_groups_along_k(smm_grouping grouping) {
    return grouping == SMM_GROUPING_K_SIZES || grouping == SMM_GROUPING_K_PACKED;
}

SMM_INLINE bool smm_a_has_group_axis(smm_grouping grouping) {
    return grouping == SMM_GROUPING_BATCHED || grouping == SMM_GROUPING_MASKED;
}

SMM_INLINE bool smm_b_has_group_axis(smm_grouping grouping) {
    return grouping != SMM_GROUPING_DENSE && !smm_groups_along_k(grouping);
}

SMM_INLINE bool smm_d_has_group_axis(smm_grouping grouping) {
    return smm_a_has_group_axis(grouping) || smm_groups_along_k(grouping);
}

/// Where logical row `row` is stored.
SMM_INLINE int32_t smm_stored_row(smm_row_order order, int32_t row) {
    return order == SMM_ROWS_SHUFFLED ? (row & ~31) + (row & 3) * 8 + (row & 31) / 4 : row;
}

/// The logical row that is stored at `row`.
SMM_INLINE int32_t smm_logical_row(smm_row_order order, int32_t row) {
    return order == SMM_ROWS_SHUFFLED ? (row & ~31) + (row & 7) * 4 + (row & 31) / 8 : row;
}

/// The row at which SMM_SCALES_TILED_128X4_PER_GROUP places the first row of a group.
SMM_INLINE int64_t smm_padded_group_row(int64_t first_row, int64_t group) {
    return (first_row + 127 * group) & ~INT64_C(127);
}

/// A scale's offset within its group, in elements. `k_blocks` is the count of scale blocks along K.
SMM_INLINE int64_t smm_scale_offset(const smm_scales *scales, int64_t k_blocks, int64_t row_block, int64_t k_block) {
    const int64_t tiles = (k_blocks + 3) >> 2;
    switch (scales->layout) {
        case SMM_SCALES_STRIDED:
            return row_block * scales->row_stride + k_block * scales->k_stride;
        case SMM_SCALES_TILED_8X4:
            return ((row_block >> 3) * tiles + (k_block >> 2)) * 32 + (row_block & 7) * 4 + (k_block & 3);
        default:
            return ((row_block >> 7) * tiles + (k_block >> 2)) * 512 + (row_block & 31) * 16 +
                   ((row_block >> 5) & 3) * 4 + (k_block & 3);
    }
}

#endif

// The unit of CPU work: a rectangle of one segment's product, summed over all its K by one thread.
#ifndef SMM_CPU_TILE_H
#define SMM_CPU_TILE_H

#include "core/formats.h"
#include "cpu/segments.h"

/// One operand as a segment sees it. Rows count as in the descriptor; K counts from the start of the segment.
typedef struct smm_view {
    smm_type type;
    smm_row_order row_order;
    const void *data;
    int64_t origin;  ///< The index of row 0's first element.
    int64_t row_stride;
    int64_t k_stride;
    const smm_scales *scales;
    const void *scale_data;
    int64_t scale_origin;
    int64_t scale_row_shift;  ///< From a row to its place among the scales.
    int64_t first_k;          ///< Of the segment, among the scales.
    int64_t k_blocks;
    const struct smm_view *zero_points;  ///< NULL, or a view that has them in place of its scales.
} smm_view;

static inline int64_t smm_view_index(const smm_view *view, int64_t row, int64_t k) {
    return view->origin + smm_stored_row(view->row_order, (int32_t)row) * view->row_stride + k * view->k_stride;
}

/// The index of a row's scale for block `k_block` of the whole operand.
static inline int64_t smm_view_scale_index(const smm_view *view, int64_t row, int64_t k_block) {
    const int64_t stored = smm_stored_row(view->row_order, (int32_t)row) + view->scale_row_shift;
    const int64_t row_block =
        view->scales->block_rows == 1 ? stored : (uint32_t)stored / (uint32_t)view->scales->block_rows;
    return view->scale_origin + smm_scale_offset(view->scales, view->k_blocks, row_block, k_block);
}

static inline float smm_view_scale(const smm_view *view, int64_t row, int64_t k) {
    if (view->scales->type == SMM_TYPE_NONE) {
        return 1;
    }
    const int64_t k_block = (view->first_k + k) / view->scales->block_k;
    return smm_load(view->scales->type, view->scale_data, smm_view_scale_index(view, row, k_block));
}

/// Less its zero point.
static inline float smm_view_element(const smm_view *view, int64_t row, int64_t k) {
    const float element = smm_load(view->type, view->data, smm_view_index(view, row, k));
    return view->zero_points ? element - smm_view_scale(view->zero_points, row, k) : element;
}

enum { SMM_TILE_MAX_ROWS = 516, SMM_TILE_MAX_COLUMNS = 256, SMM_TILE_COLUMN_STEP = 32 };

typedef struct smm_tile {
    const smm_gemm_desc *desc;
    const smm_gemm_args *args;
    smm_segment segment;
    smm_view a;
    smm_view b;
    int64_t first_row;
    int64_t rows;
    int64_t first_column;  ///< Columns are the product's, before any gating halves them.
    int64_t columns;
} smm_tile;

/// The row of B behind a tile's column. Gated by halves, a tile holds its gates and then the columns that they gate.
static inline int64_t smm_tile_b_row(const smm_tile *tile, int64_t column) {
    if (smm_gating_of(tile->desc->activation) != SMM_GATING_HALVES) {
        return tile->first_column + column;
    }
    const int64_t gates = tile->columns / 2;
    return tile->first_column / 2 + (column < gates ? column : tile->desc->n / 2 + column - gates);
}

#endif

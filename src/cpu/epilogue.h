// From sums to D: global scales, alpha, bias, C, the activation and the output scale, in FP64, then one rounding.
// A result with scales is rounded to f32 first, and quantised from that.
#ifndef SMM_CPU_EPILOGUE_H
#define SMM_CPU_EPILOGUE_H

#include "cpu/tile.h"

/// Writes row `row` of a tile, counted from the tile's first. `sums` holds one for each column, and is overwritten.
void smm_finish_row(const smm_tile *tile, int64_t row, double *sums);

/// The same from f32 sums.
void smm_finish_row_f32(const smm_tile *tile, int64_t row, const float *sums);

/// Writes zeros to the rows of D from `first` up to `end`, and their scales if D has any.
void smm_zero_rows(const smm_gemm_desc *desc, const smm_gemm_args *args, int64_t first, int64_t end);

#endif

// What the host tells the conversion kernels.
//
// A launch carries one or two jobs, each a sequence of tiles that some blocks share. In most routines a thread takes a
// chunk, which is a few consecutive elements along K, from each of two adjacent rows. The rest take one item a thread.
#ifndef SMM_CUDA_CONVERT_DEVICE_JOB_H
#define SMM_CUDA_CONVERT_DEVICE_JOB_H

#include "core/conversion.h"

enum {
    SMM_CONVERT_MAX_THREADS = 1024,
    SMM_CONVERT_WIDE_THREADS = 512,  ///< The most for the kernels that need over 64 registers a thread.
    SMM_CONVERT_MAX_JOBS = 2,
    SMM_QUANTIZE_CHUNK = 16,  ///< Elements; for expanding too.
    SMM_DEQUANTIZE_CHUNK = 8,
    SMM_COLUMN_TILE_CHUNKS = 8,
    SMM_COPY_CHUNK_BITS = 256,
};

typedef enum smm_routine {
    // By chunks.
    SMM_ROUTINE_COPY,
    SMM_ROUTINE_EXPAND,
    SMM_ROUTINE_DEQUANTIZE,
    SMM_ROUTINE_QUANTIZE,
    SMM_ROUTINE_AMAX,  ///< Raises each slot to its block's amax.
    // By items.
    SMM_ROUTINE_PAD_SCALES,
    SMM_ROUTINE_COPY_SCALES,
    SMM_ROUTINE_CLEAR_SLOTS,
    SMM_ROUTINE_GLOBAL_SCALES,  ///< Turns each slot's amax into a global scale, in place.
    SMM_ROUTINE_COLUMN_BLOCKS,  ///< Quantises or dequantises blocks that are one element wide.
    SMM_ROUTINE_ZERO_POINTS,    ///< Quantises blocks that have zero points.
} smm_routine;

/// How chunks are read.
typedef enum smm_access {
    SMM_ACCESS_GATHER,           ///< Element by element, at any strides.
    SMM_ACCESS_ALIGNED,          ///< As vectors.
    SMM_ACCESS_SHIFTED,          ///< As the aligned vectors around the chunk.
    SMM_ACCESS_ROW_PAIRS,        ///< The two rows interleave, so each load serves both.
    SMM_ACCESS_ACROSS_K_GROUPS,  ///< Groups packed along K may end inside a chunk.
} smm_access;

/// Where a quantising thread gets its block's scale.
typedef enum smm_reduction {
    SMM_REDUCTION_NONE,     ///< It is given.
    SMM_REDUCTION_LANES,    ///< From the amax of `block_lanes` neighbouring threads.
    SMM_REDUCTION_ROWS,     ///< The tile is two whole rows, each a block.
    SMM_REDUCTION_TILE,     ///< The tile is one block.
    SMM_REDUCTION_COLUMNS,  ///< Each column of the tile is a block.
    SMM_REDUCTION_SLOTS,    ///< From an earlier SMM_ROUTINE_AMAX.
} smm_reduction;

/// The common ways to quantise f16 and bf16, each compiled with its settings as constants. The general routine spends
/// too many instructions on its choices to keep up with memory.
typedef enum smm_quantize_case {
    SMM_QUANTIZE_ANY,
    SMM_QUANTIZE_CAST,         ///< FP8 or i8, with at most one f32 scale for each row, given or from slots.
    SMM_QUANTIZE_FP8_BLOCKS,   ///< FP8 or i8, with f32 scales that are found within a tile.
    SMM_QUANTIZE_FP8_COLUMNS,  ///< FP8 likewise, under SMM_REDUCTION_COLUMNS, which has no other case.
    SMM_QUANTIZE_MX,
    SMM_QUANTIZE_NVFP4,
} smm_quantize_case;

/// Divides numbers below 2^31 by `value` with a multiplication.
typedef struct smm_divisor {
    uint32_t value;
    uint32_t multiplier;
    uint32_t shift;
} smm_divisor;

/// An operand's strides in bytes.
typedef struct smm_byte_strides {
    int64_t group;
    int64_t row;
    int64_t chunk;
    int64_t step;  ///< From a thread's chunk to its next.
    int64_t pair;  ///< From a thread's first row to its second.
} smm_byte_strides;

/// smm_scale_offset() without its branches. A strided layout has tiles of one scale.
typedef struct smm_scale_map {
    int64_t row_tile_stride;
    int64_t k_tile_stride;
    uint32_t row_shift;
    uint32_t k_shift;
    uint32_t row_step;  ///< Within a tile, for each of up to 32 rows.
} smm_scale_map;

typedef struct smm_convert_job {
    smm_routine routine;
    uint32_t tiles;
    uint32_t first_block;
    uint32_t blocks;  ///< That share the tiles. No block serves two jobs.
    smm_divisor k_tiles;
    smm_divisor row_tiles;
    uint32_t width_shift;  ///< The block covers 2^width_shift chunks of a row at once,
    uint32_t steps;        ///< and takes this many steps along K to cover a tile.
    uint32_t band_steps;   ///< To cover a whole row.
    uint32_t step_k;
    uint32_t tile_rows;
    uint32_t written_k;  ///< K, and any padding that is to be zeroed.
    smm_access access;
    bool stores_vectors;
    smm_quantize_case quantize_case;
    smm_reduction reduction;
    uint32_t block_lanes;
    smm_divisor block_rows;
    smm_divisor block_k;
    smm_scale_map scale_map;
    smm_byte_strides source;
    smm_byte_strides target;
    int64_t lookahead;          ///< From a chunk to one that is prefetched meanwhile, in bytes,
    const char *lookahead_end;  ///< for the chunks below here.
    const char *source_end;     ///< Nothing is read from here on, nor before `from.data`.
    int64_t items;
    uint32_t *slots;  ///< The amax of each block, K blocks fastest.
    int64_t slot_group_stride;
    int64_t slot_row_stride;
    smm_conversion conversion;
} smm_convert_job;

/// Whether a conversion is free of the rare layouts.
SMM_INLINE bool smm_is_plain(const smm_conversion *conversion) {
    const smm_operand *from = &conversion->from.layout;
    return conversion->grouping != SMM_GROUPING_K_PACKED && from->row_order == SMM_ROWS_IN_ORDER &&
           from->scales.layout != SMM_SCALES_TILED_128X4_PER_GROUP && conversion->to.layout.k_stride == 1;
}

typedef struct smm_convert_params {
    uint32_t count;
    smm_convert_job jobs[SMM_CONVERT_MAX_JOBS];
} smm_convert_params;

#endif

// What the host tells the sweeps: small kernels for the common layouts, where time is set by latency or by memory.
//
// A sweep is cut into tasks. Each is a warp's: one span of K, in every `row_step`-th row of one group. Spans count
// fastest, then groups, then first rows, so that tasks which a mask leaves empty come last.
#ifndef SMM_CUDA_CONVERT_DEVICE_SWEEP_H
#define SMM_CUDA_CONVERT_DEVICE_SWEEP_H

#include "cuda/convert/device/job.h"

enum {
    SMM_SWEEP_MAX_THREADS = 1024,
    SMM_SWEEP_WIDE_THREADS = 768,  ///< The most for casting and folding, which may need over 64 registers a thread.
    SMM_SWEEP_PIECE = 8,           ///< The elements that a thread decodes with one scale.
    SMM_SWEEP_SPAN = 512,
    SMM_REALIGN_SPAN_BYTES = 1024,
    SMM_RETILE_MOST_TILES = 4,
    SMM_FOLD_SPAN = 2048,
    SMM_SWEEP_TURN = 4,
    SMM_PATCH = 8,  ///< The side of the square that a thread transposes. A turn's squares make a tile.
    SMM_PATCH_TILE_ROWS = 64,
    SMM_PATCH_TILE_K = 128,
};

/// The neighbouring vectors of a tile that a warp retiles at once. Half lines cost less to write than to read.
SMM_INLINE uint32_t smm_retile_vectors(bool makes_tiles, uint32_t tiles_at_once) {
    return makes_tiles || tiles_at_once == 1 ? 4 : 8;
}

/// One side of a sweep. Strides are in bytes.
typedef struct smm_sweep_side {
    char *data;
    int64_t group;
    int64_t row;
    int64_t step;  ///< From a task's row to its next.
} smm_sweep_side;

/// The one-byte scales of the source.
typedef struct smm_sweep_scales {
    const uint8_t *codes;
    int64_t group;
    int64_t piece;  ///< From a thread's scale to its next in the row.
    smm_scale_map map;
    uint32_t block_shift;  ///< A block is 2^block_shift elements of K.
} smm_sweep_scales;

typedef struct smm_sweep {
    uint32_t tasks;
    smm_divisor spans;
    smm_divisor groups;
    uint32_t rows;
    uint32_t row_step;
    uint32_t k;          ///< In bytes when realigning, as is the next.
    uint32_t written_k;  ///< K, and any padding that is to be zeroed.
    const int32_t *mask;
    smm_sweep_side source;
    smm_sweep_side target;
    int64_t k_stride;        ///< Of the source, in bytes.
    const char *source_end;  ///< Nothing is read from here on, nor before `source.data`.
    union {
        struct {
            smm_sweep_scales scales;
            const float *global_scale;
            uint32_t global_scale_stride;
            smm_global_scale global_scale_kind;
            smm_type result_type;
            bool interleaves;
        } decode;
        struct {
            smm_sweep_scales scales;
            smm_divisor block_rows;
            const int32_t *offsets;  ///< Under SMM_SCALES_TILED_128X4_PER_GROUP alone.
            uint32_t offset_groups;
            smm_divisor row_warps;  ///< That share a row. Tasks are whole blocks', and have one span.
            uint32_t block_height;  ///< The rows that a block takes at once.
            bool interleaves;
            float *row_scales;
        } fold;
        struct {
            bool transposes;  ///< Then spans are tiles across the rows, and a task's "row" is its tile along K.
            smm_scaling scaling;
            const uint32_t *scale_source;  ///< Each matrix's given scale or the bits of its amax; NULL for 1.
            int64_t scale_source_stride;
            float *found_scales;
            int64_t found_scales_stride;
        } cast;
        struct {
            smm_sweep_side scales;
            int64_t scale_k_stride;  ///< In bytes.
            smm_scale_rule rule;
            float amax_floor;
            bool has_whole_rows;
        } quantize;
        struct {
            uint8_t *scales;
            int64_t scale_group;
            smm_scale_map map;
            uint32_t padded_rows;  ///< Of the scales, as is the next.
            uint32_t padded_blocks;
            const float *global_scale;
            uint32_t global_scale_stride;
            smm_global_scale global_scale_kind;
            int64_t linear_offset;  ///< From a gate to its partner, in bytes.
            float amax_floor;
            bool reads_vectors;
        } gated;
        struct {
            smm_row_order source_order;  ///< If either is shuffled, a task has one row.
            smm_row_order target_order;
        } realign;
        struct {
            bool makes_tiles;  ///< The tiled side's "row" is a band of 128.
            uint32_t tiles;    ///< A thread's: 1 or SMM_RETILE_MOST_TILES.
            smm_row_order plain_order;
            smm_row_order tiled_order;
        } retile;
    };
} smm_sweep;

/// For the kernels that take both operands in one launch. They take turns, SMM_SWEEP_TURN tasks at a time, so that
/// every SM gets its part of the one whose tasks are longer.
typedef struct smm_sweep_pair {
    uint32_t tasks;            ///< Of both, each rounded up to whole turns.
    uint32_t second_fraction;  ///< Of the turns, times 2^32 and rounded up.
    smm_sweep of[2];
} smm_sweep_pair;

#endif

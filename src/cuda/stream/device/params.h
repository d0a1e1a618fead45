// The arguments and the geometry of the streaming kernels. Plain C, shared by host and device code.
#ifndef SMM_CUDA_STREAM_DEVICE_PARAMS_H
#define SMM_CUDA_STREAM_DEVICE_PARAMS_H

#include "cuda/device/routed_rows.h"
#include "cuda/portable/device/params.h"

/// An operand's elements and scales.
typedef enum smm_stream_format {
    SMM_STREAM_BF16,
    SMM_STREAM_F16,
    SMM_STREAM_FP8,       ///< e4m3, with an f32 scale for each span, or fewer.
    SMM_STREAM_MXFP8,     ///< e4m3, with an e8m0 scale for each 32.
    SMM_STREAM_NVFP4,     ///< e2m1, with an e4m3 scale for each 16.
    SMM_STREAM_MXFP4,     ///< e2m1, with an e8m0 scale for each 32.
    SMM_STREAM_CAST,      ///< For A: f16 or bf16, which the kernel rounds to SMM_STREAM_FP8 as it reads it.
    SMM_STREAM_INT8,      ///< For B: i8, with a scale of any wide type and a zero point for each span, or fewer.
    SMM_STREAM_INT4,      ///< The same for i4.
    SMM_STREAM_INT4_G32,  ///< The same for each 32, or fewer.
} smm_stream_format;

/// Where the scales of such a cast come from.
typedef enum smm_stream_cast_scales {
    SMM_CAST_GIVEN,
    SMM_CAST_BY_SPANS,  ///< From each span's amax, which its four lanes find.
    SMM_CAST_BY_ROWS,   ///< From each row's, which every block finds before it starts. For a dense product.
} smm_stream_cast_scales;

enum {
    SMM_STREAM_SPAN = 128,      ///< The part of K that four lanes decode between them.
    SMM_STREAM_UNIT_BYTES = 8,  ///< What a stage holds for each unit of a row of integers; see UnitLoader.
    SMM_STREAM_MOST_WARPS = 8,
    SMM_STREAM_MOST_SCANNED_ROWS = 4,  ///< For SMM_CAST_BY_ROWS.
    SMM_STREAM_SUMS_PADDING = 4,  ///< Floats after each row of sums in shared memory, to spread them over all banks.
};

typedef struct smm_stream_traits {
    smm_type element;
    smm_type scale;
    int32_t bits;
    int32_t span_scale_bytes;
} smm_stream_traits;

SMM_CONSTANT_FUNCTION smm_stream_traits smm_stream_traits_of(smm_stream_format format) {
    const smm_stream_traits traits[] = {{SMM_TYPE_BF16, SMM_TYPE_NONE, 16, 0},
                                        {SMM_TYPE_F16, SMM_TYPE_NONE, 16, 0},
                                        {SMM_TYPE_E4M3, SMM_TYPE_F32, 8, 4},
                                        {SMM_TYPE_E4M3, SMM_TYPE_E8M0, 8, 4},
                                        {SMM_TYPE_E2M1, SMM_TYPE_E4M3, 4, 8},
                                        {SMM_TYPE_E2M1, SMM_TYPE_E8M0, 4, 4},
                                        {SMM_TYPE_BF16, SMM_TYPE_F32, 16, 4},
                                        {SMM_TYPE_I8, SMM_TYPE_F32, 8, SMM_STREAM_UNIT_BYTES},
                                        {SMM_TYPE_I4, SMM_TYPE_F32, 4, SMM_STREAM_UNIT_BYTES},
                                        {SMM_TYPE_I4, SMM_TYPE_F32, 4, 4 * SMM_STREAM_UNIT_BYTES}};
    return traits[format];
}

SMM_CONSTANT_FUNCTION bool smm_stream_is_integer(smm_stream_format format) {
    return format == SMM_STREAM_INT8 || format == SMM_STREAM_INT4 || format == SMM_STREAM_INT4_G32;
}

/// Integers are summed a unit of K at a time. A block of their scales is one unit or more.
SMM_CONSTANT_FUNCTION int32_t smm_stream_unit_k(smm_stream_format format) {
    return format == SMM_STREAM_INT4_G32 ? 32 : SMM_STREAM_SPAN;
}

/// Whether a kernel that casts can find scales too. With more rows, a launch of its own does that sooner.
SMM_CONSTANT_FUNCTION bool smm_stream_finds_scales(int32_t tile_m) {
    return tile_m == 8;
}

/// The warps that an SM has registers for.
SMM_CONSTANT_FUNCTION int32_t smm_stream_warps_on_sm(smm_stream_format a, int32_t tile_m) {
    return a == SMM_STREAM_CAST && tile_m > 8 ? 12 : 16;
}

/// A warp keeps the same bytes of B under way whatever the tile's width.
SMM_CONSTANT_FUNCTION int32_t smm_stream_stages(int32_t tile_n) {
    return 64 / tile_n;
}

/// Where the parts of a stage begin. B's elements come first. A's come last, so that rows which no tile has take no
/// room.
typedef struct smm_stream_stage {
    int32_t b_scales;
    int32_t a_scales;
    int32_t a;
} smm_stream_stage;

SMM_CONSTANT_FUNCTION smm_stream_stage smm_stream_stage_of(smm_stream_format a, smm_stream_format b, int32_t tile_m,
                                                           int32_t tile_n, int32_t step_k) {
    const int32_t spans = step_k / SMM_STREAM_SPAN;
    const int32_t b_scales = tile_n * step_k * smm_stream_traits_of(b).bits / 8;
    const int32_t a_scales = b_scales + tile_n * spans * smm_stream_traits_of(b).span_scale_bytes;
    const int32_t end = a_scales + tile_m * spans * smm_stream_traits_of(a).span_scale_bytes;
    const smm_stream_stage stage = {b_scales, a_scales, (end + 127) / 128 * 128};
    return stage;
}

/// The column of a tile's row of B. Each 2^`spread_shift` neighbouring tiles take turns, eight columns at a time.
/// Spread over 128 columns, a tile finds its 128x4 scales in whole lines, and so fetches none of another tile's.
SMM_INLINE uint32_t smm_stream_column(uint32_t tile_n, uint32_t spread_shift, uint32_t column_tile, uint32_t row) {
    const uint32_t in_turn = column_tile & ((1U << spread_shift) - 1);
    return (column_tile - in_turn) * tile_n + 8 * in_turn + (row / 8 * 8 << spread_shift) + row % 8;
}

/// Every scale layout as one formula, in bytes, so that no kernel branches on it. Word w of row r's scales lies at
/// (r >> band_shift) * band_stride + (r & row_mask) * row_stride + (r / 32 % 4) * quarter_stride + w * word_stride.
typedef struct smm_stream_scales {
    const char *data;
    int64_t group_stride;
    uint32_t band_shift;
    uint32_t band_stride;
    uint32_t row_mask;
    uint32_t row_stride;
    uint32_t quarter_stride;
    uint32_t word_stride;
    bool pads_groups;
} smm_stream_scales;

typedef struct smm_stream_operand {
    const char *data;
    int64_t group_stride;  ///< In bytes, as is the next.
    uint32_t row_stride;
    smm_stream_scales scales;
} smm_stream_operand;

/// What integer weights have besides their operand, whose scales count a block as a word. Strides are in bytes.
typedef struct smm_stream_integers {
    const int8_t *zero_points;  ///< NULL for all zeros.
    int64_t group_stride;
    uint32_t row_stride;
    uint32_t block_stride;
    uint32_t block_shift;  ///< From a place along K to its block.
    smm_type scale_type;
} smm_stream_integers;

typedef struct smm_stream_params {
    smm_stream_operand a;
    smm_stream_operand b;
    smm_row_order b_row_order;
    uint32_t spread_shift;  ///< See smm_stream_column().
    uint32_t steps;         ///< In all of K.
    uint32_t end_step;      ///< The same, rounded up to a whole turn of all warps.
    uint32_t stage_bytes;
    uint32_t stage_rows;  ///< The rows of A that a stage has room for.
    smm_type cast_source;
    smm_scale_rule cast_rule;
    smm_stream_cast_scales cast_scales;
    smm_schedule schedule;
    smm_epilogue epilogue;
    smm_stream_integers integers;
    smm_routing routing;
    smm_routed_rows routed;
} smm_stream_params;

#endif

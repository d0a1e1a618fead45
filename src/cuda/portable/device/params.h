// The arguments and the geometry of the portable kernels. Plain C, shared by host and device code.
#ifndef SMM_CUDA_PORTABLE_DEVICE_PARAMS_H
#define SMM_CUDA_PORTABLE_DEVICE_PARAMS_H

#include "cuda/device/problem.h"
#include "cuda/portable/device/shares.h"

#ifdef __cplusplus
#define SMM_CONSTANT_FUNCTION constexpr
#else
#define SMM_CONSTANT_FUNCTION static inline
#endif

/// The operands that a kernel takes.
typedef enum smm_portable_kind {
    SMM_PORTABLE_FP8,          ///< Both FP8, with an f32 scale for each 128 of K, or fewer.
    SMM_PORTABLE_FP8_STRIPS,   ///< The same, where the rows of B in a tile are neighbours and share their scales.
    SMM_PORTABLE_16_BIT,       ///< Both f16 or both bf16, with no block scales.
    SMM_PORTABLE_DECODE_FP4,   ///< A from SMM_PREPASS_EXPAND; B e2m1 with one-byte scales.
    SMM_PORTABLE_DECODE_FP8,   ///< The same A; B FP8 with e8m0 scales, or scales as for SMM_PORTABLE_FP8.
    SMM_PORTABLE_INT8,         ///< Both i8, with no block scales.
    SMM_PORTABLE_DECODE_INT4,  ///< A f16 or bf16; B i4, with wide scales for each row and any zero points.
    SMM_PORTABLE_DECODE_INT8,  ///< The same for i8.
    SMM_PORTABLE_GENERAL,      ///< Any, at any strides.
} smm_portable_kind;

enum {
    SMM_PORTABLE_TILE_N = 128,
    SMM_PORTABLE_SHARED_LIMIT = 99 * 1024,   ///< The most that a block gets on the smallest cards.
    SMM_PORTABLE_SHARED_BY_TWO = 80 * 1024,  ///< The most with which two blocks share an A100's SM.
    /// Floats in a row of the sums, on their way through shared memory. The padding spreads a fragment over all banks.
    SMM_PORTABLE_SUMS_PITCH = SMM_PORTABLE_TILE_N + 4,
    SMM_PORTABLE_REDUCE_THREADS = 128,
    SMM_PORTABLE_WALK_BYTES = 1280,  ///< What a kernel of strips keeps in shared memory besides its stages.
};

typedef struct smm_portable_geometry {
    int32_t threads;
    int32_t blocks_by_registers;  ///< How many blocks an SM has registers for.
    int32_t step_k;
    // What one step holds for each row, in bytes.
    int32_t a_bytes;
    int32_t b_bytes;
    int32_t a_scale_bytes;
    int32_t b_scale_bytes;
    int32_t stage_bytes;
    int32_t stages;
    int32_t shared_bytes;
} smm_portable_geometry;

SMM_CONSTANT_FUNCTION bool smm_portable_has_strips(smm_portable_kind kind) {
    return kind == SMM_PORTABLE_FP8_STRIPS;
}

SMM_CONSTANT_FUNCTION bool smm_portable_widens_integers(smm_portable_kind kind) {
    return kind == SMM_PORTABLE_DECODE_INT4 || kind == SMM_PORTABLE_DECODE_INT8;
}

SMM_CONSTANT_FUNCTION smm_portable_geometry smm_portable_geometry_of(smm_portable_kind kind, int32_t tile_m) {
    // Eight one-byte scales can straddle three words. The general kernel's rows are 16 floats and padding.
    const int32_t steps[][5] = {{128, 128, 128, 4, 4}, {128, 128, 128, 4, 0},  {64, 128, 128, 0, 0},
                                {128, 256, 64, 0, 12}, {128, 256, 128, 0, 12}, {128, 128, 128, 0, 0},
                                {128, 256, 64, 0, 0},  {128, 256, 128, 0, 0},  {16, 80, 80, 4, 4}};
    const int32_t *step = steps[kind];
    const bool strips = smm_portable_has_strips(kind);
    const int32_t row_bytes = tile_m * (step[1] + step[3]) + SMM_PORTABLE_TILE_N * (step[2] + step[4]);
    // With strips, B has one scale to a stage. Padding follows it, so that the next stage starts on the first bank.
    const int32_t stage_bytes = strips ? (row_bytes / 128 + 1) * 128 : row_bytes;
    const int32_t room = smm_portable_widens_integers(kind) ? SMM_PORTABLE_SHARED_BY_TWO : SMM_PORTABLE_SHARED_LIMIT;
    const int32_t fitting = room / stage_bytes;
    const int32_t stages = kind == SMM_PORTABLE_GENERAL ? 1 : strips ? 2 : fitting < 4 ? fitting : 4;
    const int32_t ring_bytes = stages * stage_bytes + (strips ? SMM_PORTABLE_WALK_BYTES : 0);
    const int32_t sums_bytes = tile_m * SMM_PORTABLE_SUMS_PITCH * 4;
    const int32_t threads = tile_m > 64 && !strips ? 256 : 128;
    const smm_portable_geometry geometry = {
        .threads = threads,
        .blocks_by_registers = threads > 128 ? 1
                               : tile_m > 16 ? 2
                                             : 3,
        .step_k = step[0],
        .a_bytes = step[1],
        .b_bytes = step[2],
        .a_scale_bytes = step[3],
        .b_scale_bytes = step[4],
        .stage_bytes = stage_bytes,
        .stages = stages,
        .shared_bytes = ring_bytes > sums_bytes ? ring_bytes : sums_bytes,
    };
    return geometry;
}

typedef struct smm_portable_operand {
    const char *data;
    const char *scales;
    const int8_t *zero_points;  ///< NULL if there are none.
    smm_operand layout;
    smm_matrix zero_points_layout;
    int32_t rows;
    int32_t k_blocks;
} smm_portable_operand;

typedef struct smm_portable_params {
    smm_schedule schedule;
    smm_epilogue epilogue;
    smm_portable_operand a;
    smm_portable_operand b;
    /// With K split, the sums of each share, as (splits, groups * m, column tiles * SMM_PORTABLE_TILE_N).
    /// partials.cuh has the order within a row.
    float *partials;
    int32_t splits;
    smm_shares shares;      ///< For kernels of strips, and never with K split.
    bool a_has_remainders;  ///< A was expanded from f16, so each run of 64 is followed by its remainders.
    bool prefetches_b;      ///< No earlier kernel writes B.
    bool shares_b_scale;    ///< Both operands are e4m3, and each 32 neighbouring rows of a tile have one scale of B.
} smm_portable_params;

#endif

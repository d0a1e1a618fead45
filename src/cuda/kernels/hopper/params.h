// The argument of every Hopper kernel, and the facts about its variants that host and device must agree on.
#ifndef SMM_CUDA_KERNELS_HOPPER_PARAMS_H
#define SMM_CUDA_KERNELS_HOPPER_PARAMS_H

#include <stdalign.h>

#include "cuda/problem.h"

typedef enum smm_hopper_loop {
    SMM_LOOP_FP8,          ///< FP8, with A on the 64-row side of wgmma.
    SMM_LOOP_FP8_SWAPPED,  ///< FP8, with B on the 64-row side, so that A may have as few as 8 rows.
    SMM_LOOP_16BIT,        ///< f16 or bf16.
    SMM_LOOP_DECODE,       ///< Swapped, with B decoded to bf16 in registers.
} smm_hopper_loop;

enum {
    SMM_HOPPER_BOX_BYTES = 128,  ///< The width of a swizzled TMA box.
    SMM_HOPPER_SCALE_K = 128,    ///< The K that one f32 scale covers, and that FP8 tensor cores sum at a time.
};

#ifdef __CUDACC__
#define SMM_VARIANT_FACT static __host__ __device__ constexpr
#else
#define SMM_VARIANT_FACT static inline
#endif

SMM_VARIANT_FACT bool smm_hopper_is_swapped(smm_hopper_loop loop) {
    return loop == SMM_LOOP_FP8_SWAPPED || loop == SMM_LOOP_DECODE;
}

/// Warpgroups that multiply. One more loads.
SMM_VARIANT_FACT int smm_hopper_consumers(smm_hopper_loop loop, int tile_m, int tile_n) {
    return smm_hopper_is_swapped(loop) ? tile_n / 64 : tile_m == 64 ? 1 : tile_m == 192 ? 3 : 2;
}

/// A tile's rows are loaded, multiplied and stored in parts of this many; parts that hold no rows are skipped.
SMM_VARIANT_FACT int smm_hopper_part_rows(smm_hopper_loop loop, int tile_m) {
    if (loop == SMM_LOOP_DECODE) {
        return tile_m < 64 ? 16 : tile_m / 4;
    }
    return tile_m < 64 ? tile_m : 64;
}

/// A block's equal share of the SM's 228 KiB, less the 1 KiB that the hardware keeps. The kernel fits its stages in.
SMM_VARIANT_FACT int smm_hopper_shared_bytes(int residents) {
    return 228 * 1024 / residents / 1024 * 1024 - 1024;
}

/// The columns of one TMA store: a swizzled box where they divide the tile, and otherwise its whole width.
SMM_VARIANT_FACT int smm_hopper_store_columns(int tile_n) {
    return tile_n % 64 == 0 ? 64 : tile_n;
}

/// The columns that SMM_LOOP_FP8 gives one scale of B: the most that never straddle a multiple of 128.
SMM_VARIANT_FACT int smm_hopper_scale_columns(int tile_n) {
    return (tile_n | 128) & -(tile_n | 128);
}

/// Whether a bias and an activation can be applied in registers, ahead of a TMA store. That is unrolled code which
/// needs spare registers, so it is kept for the small 16-bit tiles, where the epilogue is much of the time.
SMM_VARIANT_FACT bool smm_hopper_activates_in_registers(smm_hopper_loop loop, int tile_m, int tile_n) {
    return loop == SMM_LOOP_16BIT && tile_m * tile_n <= 128 * 128;
}

/// A CUtensorMap.
typedef struct smm_tensor_map {
    alignas(128) uint64_t opaque[16];
} smm_tensor_map;

/// An operand's scales as aligned words: one f32, or four one-byte scales along K. Strides are in bytes.
typedef struct smm_scale_words {
    const unsigned char *data;  ///< NULL for all ones.
    int64_t row_stride;         ///< If `tiled`, from one tile of 128 rows to the next.
    int64_t word_stride;
    int64_t group_stride;
    int32_t row_shift;  ///< log2 of the rows that share a scale.
    int32_t row_bytes;  ///< One-byte scales in a row; what follows them is padding.
    int32_t k_shift;    ///< log2 of the K that a one-byte scale covers, over 16.
    bool tiled;
    bool k_fastest;  ///< Neighbouring threads fetch neighbouring words of a row, not neighbouring rows.
    smm_row_order row_order;
} smm_scale_words;

typedef struct smm_hopper_params {
    smm_tensor_map a;  ///< (bytes of K, row, group)
    smm_tensor_map b;  ///< The same; or (column, K, group) if `b_n_major`; or of five axes if `b_reorder_shift`.
    smm_tensor_map d;  ///< (column, row, group), if `tma_store`.
    smm_schedule schedule;
    smm_epilogue epilogue;
    smm_scale_words a_scales;
    smm_scale_words b_scales;
    const smm_tensor_map *group_maps;  ///< If not NULL, a pair for each group, to use in place of `a` and `b`.
    smm_type a_type;
    smm_type b_type;
    int32_t a_group_step;  ///< 1, or 0 where all groups share the operand.
    int32_t b_group_step;
    int32_t d_group_step;
    int32_t a_box_bytes;      ///< A box holds one or more parts, or all rows if there are fewer.
    uint32_t a_boxes[2];      ///< For each block that multicasts, a bit for each part at which one of its boxes starts.
    int32_t b_reorder_shift;  ///< TMA gathers B's rows in sets of 2 to this power; 0 if they are in order.
    int32_t split;            ///< Blocks of a cluster that share a tile's K.
    int32_t multicast;        ///< Blocks of a cluster that share a tile's rows of A.
    int32_t early_steps;      ///< Steps fetched into L2 while the preceding kernel still runs.
    bool b_n_major;
    bool b_is_read_once;
    bool tma_store;
    bool one_round;  ///< No block takes a second tile.
} smm_hopper_params;

typedef struct smm_packed_operand {
    smm_tensor_map map;  ///< Right but for its address and the length and stride of its rows.
    const char *data;
    int64_t rows;
} smm_packed_operand;

/// The argument of the pre-pass in group_maps.cu.
typedef struct smm_group_maps_params {
    smm_packed_operand operands[2];
    smm_schedule schedule;
    smm_tensor_map *result;
    int32_t element_bytes;
} smm_group_maps_params;

#endif

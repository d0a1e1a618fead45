// The argument of every Hopper kernel, and the facts about its variants that host and device must agree on.
#ifndef SMM_CUDA_HOPPER_DEVICE_PARAMS_H
#define SMM_CUDA_HOPPER_DEVICE_PARAMS_H

#include <stdalign.h>

#include "core/conversion.h"
#include "core/moe_choices.h"
#include "core/packing.h"
#include "cuda/device/problem.h"
#include "cuda/device/routed_rows.h"

typedef enum smm_hopper_loop {
    SMM_LOOP_FP8,           ///< FP8, with A on the 64-row side of wgmma.
    SMM_LOOP_FP8_SWAPPED,   ///< FP8, with B on the 64-row side, so that A may have as few as 8 rows.
    SMM_LOOP_16BIT,         ///< f16 or bf16.
    SMM_LOOP_DECODE,        ///< Swapped, with B decoded to bf16 in registers.
    SMM_LOOP_FOLD,          ///< Swapped, with B's e8m0 scales folded into e4m3 values in registers.
    SMM_LOOP_GROUPS,        ///< Swapped, with integer B decoded in registers, and a scale for each 128 of K or more.
    SMM_LOOP_SHORT_GROUPS,  ///< The same for each 32,
    SMM_LOOP_GROUPS_OF_16,  ///< and for each 16.
    SMM_LOOP_I8,            ///< i8, summed as i32.
    SMM_LOOP_16BIT_A128,    ///< Swapped f16 or bf16, with a scale of A for each 128 of K.
    SMM_LOOP_TF32,          ///< Swapped, with an f32 A, and 16-bit B widened in registers.
    // Swapped, with a packed B decoded in registers. There is one for each layout.
    SMM_LOOP_PACKED_NVFP4,
    SMM_LOOP_PACKED_MXFP4,
    SMM_LOOP_PACKED_FP8,
    SMM_LOOP_PACKED_INT4,
    SMM_LOOP_PACKED_G32,
    SMM_LOOP_PACKED_RELATIVE,  ///< That layout with relative scales, which go into f16 weights.
} smm_hopper_loop;

enum { SMM_HOPPER_LOOPS = SMM_LOOP_PACKED_RELATIVE + 1 };

typedef enum smm_hopper_extras {
    SMM_EXTRAS_NONE,
    SMM_EXTRAS_GATHERS,    ///< One more warpgroup fetches each row of A from where an index says.
    SMM_EXTRAS_QUANTIZES,  ///< D leaves as FP8, with a scale for each 128 columns.
    SMM_EXTRAS_BOTH,
    SMM_EXTRAS_ROUTES,  ///< It reads a router's choices, though A is FP8 already, and is offered no other product.
} smm_hopper_extras;

enum {
    SMM_HOPPER_BOX_BYTES = 128,  ///< The width of a swizzled TMA box.
    SMM_HOPPER_MOST_PARTS = 6,
    SMM_HOPPER_SCALE_K = 128,  ///< The K that one f32 scale covers, and that FP8 tensor cores sum at a time.
};

#ifdef __CUDACC__
#define SMM_VARIANT_FACT static __host__ __device__ constexpr
#define SMM_VARIANT_TABLE const
#else
#define SMM_VARIANT_FACT static inline
#define SMM_VARIANT_TABLE static const  // Or the host would build it anew for each lookup.
#endif

typedef struct smm_hopper_traits {
    bool is_swapped;
    bool converts_b;   ///< B passes through registers. Unless it is packed, A then comes from a pre-pass,
    int a_run;         ///< which pads its rows to a multiple of this, and may move elements into the padding.
    bool sums_in_fp8;  ///< On the FP8 tensor cores, which keep fewer bits than f32.
    int unit_k;        ///< Where B is converted and each unit of K is summed from zero, its length.
    smm_packing_kind packing;
} smm_hopper_traits;

SMM_VARIANT_FACT smm_hopper_traits smm_hopper_traits_of(smm_hopper_loop loop) {
    SMM_VARIANT_TABLE smm_hopper_traits rows[SMM_HOPPER_LOOPS] = {
        {false, false, 1, true, 0, SMM_PACKING_NONE},                // SMM_LOOP_FP8
        {true, false, 1, true, 0, SMM_PACKING_NONE},                 // SMM_LOOP_FP8_SWAPPED
        {false, false, 1, false, 0, SMM_PACKING_NONE},               // SMM_LOOP_16BIT
        {true, true, SMM_EXPAND_RUN, false, 0, SMM_PACKING_NONE},    // SMM_LOOP_DECODE
        {true, true, SMM_FOLD_RUN, true, 0, SMM_PACKING_NONE},       // SMM_LOOP_FOLD
        {true, true, SMM_EXPAND_RUN, false, 128, SMM_PACKING_NONE},  // SMM_LOOP_GROUPS
        {true, true, SMM_EXPAND_RUN, false, 32, SMM_PACKING_NONE},   // SMM_LOOP_SHORT_GROUPS
        {true, true, SMM_EXPAND_RUN, false, 16, SMM_PACKING_NONE},   // SMM_LOOP_GROUPS_OF_16
        {false, false, 1, false, 0, SMM_PACKING_NONE},               // SMM_LOOP_I8
        {true, true, 1, false, 0, SMM_PACKING_NONE},                 // SMM_LOOP_16BIT_A128
        {true, true, SMM_WIDEN_RUN, false, 0, SMM_PACKING_NONE},     // SMM_LOOP_TF32
        {true, true, 1, false, 0, SMM_PACKING_NVFP4},                // SMM_LOOP_PACKED_NVFP4
        {true, true, 1, false, 0, SMM_PACKING_MXFP4},                // SMM_LOOP_PACKED_MXFP4
        {true, true, 1, true, 128, SMM_PACKING_MXFP4_FOR_FP8},       // SMM_LOOP_PACKED_FP8
        {true, true, 1, false, 128, SMM_PACKING_INT4},               // SMM_LOOP_PACKED_INT4
        {true, true, 1, false, 32, SMM_PACKING_INT4_G32},            // SMM_LOOP_PACKED_G32
        {true, true, 1, false, 0, SMM_PACKING_INT4_G32},             // SMM_LOOP_PACKED_RELATIVE
    };
    return rows[loop];
}

SMM_VARIANT_FACT bool smm_hopper_is_packed(smm_hopper_loop loop) {
    return smm_hopper_traits_of(loop).packing != SMM_PACKING_NONE;
}

SMM_VARIANT_FACT bool smm_hopper_converts_b(smm_hopper_loop loop) {
    return smm_hopper_traits_of(loop).converts_b;
}

SMM_VARIANT_FACT bool smm_hopper_is_in_groups(smm_hopper_loop loop) {
    return loop == SMM_LOOP_GROUPS || loop == SMM_LOOP_SHORT_GROUPS || loop == SMM_LOOP_GROUPS_OF_16;
}

/// Whether a thread of a loop over groups takes 8 codes of each 32, so that a unit may be that short, or 16 of each 64.
SMM_VARIANT_FACT bool smm_hopper_takes_eights(smm_hopper_loop loop, smm_type b) {
    return b == SMM_TYPE_I4 || loop != SMM_LOOP_GROUPS;
}

SMM_VARIANT_FACT bool smm_hopper_has_16_bit_b(smm_hopper_loop loop) {
    return loop == SMM_LOOP_16BIT || loop == SMM_LOOP_16BIT_A128 || loop == SMM_LOOP_TF32;
}

SMM_VARIANT_FACT bool smm_hopper_is_swapped(smm_hopper_loop loop) {
    return smm_hopper_traits_of(loop).is_swapped;
}

/// The warpgroups among which a tile's sums are divided. A kernel has these once for each of its teams, which take
/// turns along K, and one more warpgroup that feeds them.
SMM_VARIANT_FACT int smm_hopper_team_size(smm_hopper_loop loop, int tile_m, int tile_n) {
    return smm_hopper_is_swapped(loop) ? tile_n / 64 : tile_m == 64 ? 1 : tile_m == 192 ? 3 : 2;
}

/// A tile's rows are loaded, multiplied and stored in parts of this many; parts that hold no rows are skipped.
SMM_VARIANT_FACT int smm_hopper_part_rows(smm_hopper_loop loop, int tile_m, int tile_n) {
    if (smm_hopper_is_packed(loop) && tile_m == 16) {
        return 8;
    }
    if (loop == SMM_LOOP_DECODE && tile_m == 64 && tile_n == 256) {
        return 32;  // With a loop for each of four counts of parts, ptxas runs out of registers.
    }
    if (smm_hopper_converts_b(loop)) {
        return tile_m == 8 ? 8 : tile_m <= 64 ? 16 : tile_m <= 192 ? 32 : 64;
    }
    return tile_m < 64 ? tile_m : 64;
}

/// The buffer through which sums leave. It holds a 16-bit tile, and a small tile's partial sums where K is shared.
SMM_VARIANT_FACT int smm_hopper_staging_bytes(int tile_m, int tile_n, int teams, smm_hopper_extras extras) {
    if ((extras & SMM_EXTRAS_QUANTIZES) != 0) {
        return 16384;  // FP8 leaves straight from the registers.
    }
    const int f32_bytes = 4 * tile_m * tile_n;
    const int least = teams > 1 ? teams * f32_bytes : f32_bytes / 2;
    const int wanted = teams * f32_bytes <= 16384 ? 16384 : 32768;
    return least > wanted ? least : wanted;
}

/// A strip is one warp's sums. This is the staging that they need when `split` blocks and their teams share K.
SMM_VARIANT_FACT int smm_hopper_inbox_bytes(int tile_m, int tile_n, int team_size, int teams, int split) {
    const int strips = 4 * team_size;
    return (strips + split - 1) / split * (split * teams - 1) * (4 * tile_m * tile_n / strips);
}

/// A block's equal share of the SM's 228 KiB, less the 1 KiB that the hardware keeps. The kernel fits its stages in.
SMM_VARIANT_FACT int smm_hopper_shared_bytes(int residents) {
    return 228 * 1024 / residents / 1024 * 1024 - 1024;
}

/// The columns of one TMA store, of the `columns` of D that a consumer holds. Boxes of 64 and of 32 are swizzled.
SMM_VARIANT_FACT int smm_hopper_store_columns(int columns) {
    return columns % 64 == 0 ? 64 : columns;
}

/// The columns that SMM_LOOP_FP8 gives one scale of B: the most that never straddle a multiple of 128.
SMM_VARIANT_FACT int smm_hopper_scale_columns(int tile_n) {
    return (tile_n | 128) & -(tile_n | 128);
}

/// Whether more warps quantise a 16-bit A on its way into the stages.
SMM_VARIANT_FACT bool smm_hopper_casts_a(smm_hopper_loop loop, smm_type a) {
    return (loop == SMM_LOOP_FP8_SWAPPED || loop == SMM_LOOP_PACKED_FP8) && a == SMM_TYPE_BF16;
}

/// The warpgroups that cast or gather A. A warp takes far longer to cast a step than memory to deliver one, so where
/// consumers are few there is a warp for each stage.
SMM_VARIANT_FACT int smm_hopper_feeders(smm_hopper_loop loop, int tile_n, smm_type a, smm_hopper_extras extras) {
    if (loop == SMM_LOOP_FP8_SWAPPED && smm_hopper_casts_a(loop, a)) {
        return tile_n == 64 ? 3 : 2;
    }
    return smm_hopper_casts_a(loop, a) || (extras & SMM_EXTRAS_GATHERS) != 0;
}

/// Whether it takes products that read the router's choices. One tile must hold all the tokens, as the caller has them.
SMM_VARIANT_FACT bool smm_hopper_can_route(smm_hopper_loop loop, int tile_m, smm_type a, smm_hopper_extras extras) {
    return tile_m == SMM_MOST_ROUTED_TOKENS && (extras == SMM_EXTRAS_ROUTES || smm_hopper_casts_a(loop, a) ||
                                                (smm_hopper_is_packed(loop) && loop != SMM_LOOP_PACKED_FP8));
}

/// Whether each step or unit of K is summed from zero and then joins an f32 total, in place of tensor cores keeping the
/// total.
SMM_VARIANT_FACT bool smm_hopper_promotes(smm_hopper_loop loop, smm_type a, smm_type a_scales, smm_type b_scales) {
    if (smm_hopper_is_packed(loop)) {
        return smm_hopper_traits_of(loop).unit_k > 0;
    }
    return loop == SMM_LOOP_DECODE ? a_scales == SMM_TYPE_F32 || b_scales == SMM_TYPE_F32 ||
                                         (a == SMM_TYPE_F16 && b_scales == SMM_TYPE_E8M0)
                                   : loop != SMM_LOOP_16BIT && loop != SMM_LOOP_I8 && loop != SMM_LOOP_TF32;
}

/// Whether a loop with f32 scales of B can give SwiGLU's gates, which alternate with their partners, scales of their
/// own. Unswapped, that takes twice the registers.
SMM_VARIANT_FACT bool smm_hopper_can_pair_scales(smm_hopper_loop loop, int tile_n) {
    return smm_hopper_is_swapped(loop) || (tile_n >= 64 && tile_n <= 128) || tile_n == 256;
}

/// The one tile whose stages and scales fill the shared memory cannot apply a scale to each row in registers.
SMM_VARIANT_FACT bool smm_hopper_has_room_for_row_scales(smm_hopper_loop loop, int tile_m, smm_type b_scales) {
    return loop != SMM_LOOP_FP8 || tile_m < 256 || b_scales == SMM_TYPE_NONE;
}

/// Whether a plain D needs no staging. With so few rows, staging would take as long as multiplying a short K.
SMM_VARIANT_FACT bool smm_hopper_stores_directly(smm_hopper_loop loop, int tile_m) {
    return smm_hopper_is_swapped(loop) && tile_m <= 32;
}

/// Otherwise the preceding kernel is always the one that writes A.
SMM_VARIANT_FACT bool smm_hopper_reads_given_a(smm_hopper_loop loop) {
    return smm_hopper_is_packed(loop) || !smm_hopper_converts_b(loop);
}

/// Blocks that split K share it in units of this.
SMM_VARIANT_FACT int smm_hopper_split_unit(smm_hopper_loop loop, int tile_k) {
    return loop == SMM_LOOP_16BIT || tile_k > SMM_HOPPER_SCALE_K ? tile_k : SMM_HOPPER_SCALE_K;
}

/// See smm_consume(). The folding loop reads A's scales even in a tile of no steps.
SMM_VARIANT_FACT bool smm_hopper_can_rehearse(smm_hopper_loop loop, int teams) {
    return loop != SMM_LOOP_FOLD && teams == 1;
}

/// A CUtensorMap.
typedef struct smm_tensor_map {
    alignas(128) uint64_t opaque[16];
} smm_tensor_map;

/// An operand's scales as aligned words: one float, or four one-byte scales along K. Strides are in bytes, and
/// a group's scales span less than 4 GiB.
typedef struct smm_scale_words {
    const unsigned char *data;  ///< NULL for all ones.
    int64_t group_stride;
    uint32_t row_stride;  ///< If `tiled`, from one tile of 128 rows to the next.
    uint32_t word_stride;
    int32_t row_shift;    ///< log2 of the rows that share a scale.
    int32_t row_bytes;    ///< One-byte scales in a row; what follows them is padding.
    int32_t k_shift;      ///< log2 of the K that a one-byte scale covers, over 16.
    int32_t entry_shift;  ///< log2 of the rows for which one f32 scale is fetched.
    int32_t pair_shift;   ///< 1 if two are: for the even rows and for the odd ones.
    bool tiled;
    bool in_bulk;  ///< A step's one-byte scales are whole 128x4 units, which start on 16 bytes.
    smm_row_order row_order;
} smm_scale_words;

/// How the f32 scales of A reach an unswapped FP8 tile. Instructions of any warp delay the main loop, so TMA is
/// preferred.
typedef enum smm_scale_route {
    SMM_SCALES_BY_WORDS,   ///< cp.async, for any strides.
    SMM_SCALES_BY_STEPS,   ///< Rows are contiguous: one bulk copy for each step, from the 16 bytes that hold the first.
    SMM_SCALES_BY_CHUNKS,  ///< K is contiguous and rows start on 16 bytes: one box for four steps.
} smm_scale_route;

/// The e8m0 codes that SMM_PREPASS_FOLD leaves behind a row that it cannot fold.
typedef struct smm_row_codes {
    const unsigned char *data;
    int64_t group_stride;
    int64_t row_stride;
} smm_row_codes;

/// An A that the kernel casts to e4m3. Its strides are in bytes.
typedef struct smm_cast_source {
    const char *data;
    int64_t group_stride;
    int64_t row_stride;
    smm_epilogue_input scales;  ///< If they are given. They wait for the epilogue.
    smm_scale_rule rule;
    bool scans_rows;  ///< A scale that it finds covers all of K, and not a step.
} smm_cast_source;

/// An A whose rows lie anywhere in a matrix of tokens.
typedef struct smm_gathered_rows {
    const char *tokens;
    const int32_t *row_tokens;
    uint32_t stride_bytes;
    int32_t row_bytes;
} smm_gathered_rows;

/// The scales of a D that leaves as FP8. Strides are in elements.
typedef struct smm_result_scales {
    uint32_t *data;
    int64_t group_stride;
    int64_t row_stride;
    int64_t block_stride;
    smm_scale_rule rule;
} smm_result_scales;

/// What integer weights have besides `b_scales`. Strides are in bytes.
typedef struct smm_integer_groups {
    const int8_t *zero_points;  ///< NULL for all zeros.
    int64_t group_stride;
    uint32_t row_stride;
    uint32_t block_stride;
    uint32_t units_reciprocal;  ///< 2^31 over the units of K that share a scale, rounded up; 0 if all do.
    smm_type scale_type;        ///< F32 if there are none.
} smm_integer_groups;

/// What a loop must know of a packed B.
typedef struct smm_packed_weights {
    const uint32_t *row_scales;  ///< A word for each pair of rows, or NULL.
    int64_t group_stride;        ///< Of those.
    int32_t bands;
    int32_t slab_bytes;
    int32_t early_loads;  ///< Steps that go into the stages while the preceding kernel still runs.
    bool has_zero_points;
    bool has_f16_scales;
} smm_packed_weights;

/// A total that is split as by smm_share_start(): the first `over` shares have one more than `each`.
typedef struct smm_shares {
    uint32_t each;
    uint32_t over;
} smm_shares;

/// Where the tiles lie, in a dense or batched product with a cluster for each. See smm_only_work().
typedef struct smm_only_tiles {
    int32_t row_tiles;                 ///< 0 in any other launch.
    uint32_t row_tiles_reciprocal;     ///< 2^20 over that, rounded up,
    uint32_t column_tiles_reciprocal;  ///< and the same over the schedule's `column_tiles`.
    smm_shares parts;
    int32_t prefetched_steps;  ///< See smm_prefetch_first_wave().
} smm_only_tiles;

typedef struct smm_hopper_params {
    /// (bytes of K, row, group), for a tile of each number of parts. A box takes a whole step, so where that is wider
    /// than a box may be, K is cut into boxes along a further axis, after the rows.
    smm_tensor_map a[SMM_HOPPER_MOST_PARTS];
    /// (bytes of K, row, group); or (column, K, group) if `b_n_major`; or of five axes if `b_reorder_shift`.
    /// Packed, it is (byte, line of 128 bytes, band, group).
    smm_tensor_map b;
    smm_tensor_map d;            ///< (column, row, group), if `tma_store`.
    smm_tensor_map a_scale_map;  ///< (bytes of K, row, group), for SMM_SCALES_BY_CHUNKS.
    // What the way to the first load needs most lies together, in two lines of the constant cache.
    smm_only_tiles only_tiles;
    smm_routing routing;
    int32_t split;            ///< Blocks of a cluster that share a tile's K,
    smm_shares split_units;   ///< and what each gets of it.
    int32_t multicast;        ///< Blocks of a cluster that share a tile's rows of A.
    uint32_t a_maps;          ///< A bit for each of `a` that a tile may need. The others are not filled in.
    int32_t b_reorder_shift;  ///< TMA gathers B's rows in sets of 2 to this power; 0 if they are in order.
    bool b_n_major;
    bool b_is_read_once;      ///< Or by a few tiles at once. It then leaves L2 first.
    bool overlaps_last_tile;  ///< A tile that the end of A would cut short starts earlier, so that its parts are whole.
    bool rounds_in_registers;  ///< D is 16-bit, and its epilogue needs no other way out.
    bool has_inputs;           ///< That, and there is a bias, or a scale for each row or column.
    bool stores_vectors;       ///< That, and D's rows are whole, aligned runs of 16 bytes.
    bool tma_store;            ///< That, and whole parts of D are left to TMA.
    bool is_plain;             ///< `stores_vectors`, and at most a factor is applied to the sums.
    bool only_rounds;          ///< `tma_store`, and nothing is applied to the sums.
    bool rehearses;            ///< See smm_consume().
    bool may_deal_parts;       ///< See TileScheduler::take_equal_share().
    bool may_sort_tiles;       ///< See TileScheduler::sort_by_height().
    smm_schedule schedule;
    const smm_tensor_map *group_maps;  ///< If not NULL, a pair for each group, to use in place of `a` and `b`.
    int32_t a_group_step;              ///< 1, or 0 where all groups share the operand.
    int32_t b_group_step;
    smm_epilogue epilogue;
    smm_scale_words a_scales;
    smm_scale_words b_scales;
    const unsigned char *a_scales_end;  ///< The last multiple of 16 bytes that a bulk copy may reach.
    smm_scale_route a_scale_route;
    smm_type a_type;
    smm_type b_type;
    int32_t d_group_step;
    uint32_t split_reciprocal;  ///< 2^16 over `split`, rounded up.
    int32_t early_steps;        ///< Steps fetched into L2 while the preceding kernel still runs.
    bool factors_vary;          ///< From one group to the next.
    bool only_input_is_factor;  ///< And each block has only one tile.
    union {
        smm_row_codes a_codes;
        smm_packed_weights packed;
        smm_integer_groups groups;
    };
    // Only kernels for few rows, and those with extras, read what follows.
    union {
        smm_cast_source cast;
        smm_result_scales d_scales;
    };
    union {
        smm_routed_rows routed;
        smm_gathered_rows gathered;
    };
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

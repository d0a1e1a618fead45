// The layouts of packed weights. Plain C, shared by host and device code.
//
// A matrix is cut into bands of 64 rows, and a band into slabs along K. Slabs lie one after another, band by band. A
// slab holds the codes of each of its runs of 64 along K, then its scales, then any zero points.
//
// The codes of a run are 16 bytes for each thread of a warpgroup: just what it hands to wgmma, in K's own order. A
// thread has two rows, 8 apart, and shares that pair with three others. Scales and zero points lie pair by pair.
// After the slabs of MXFP4 comes the largest scale of each row, as bf16 and pair by pair, and the slabs hold distances
// below that. INT4 with relative scales likewise has a power of two for each row, and the slabs hold f16 quotients.
#ifndef SMM_CORE_PACKING_H
#define SMM_CORE_PACKING_H

#include "core/formats.h"

typedef enum smm_packing_kind {
    SMM_PACKING_NONE,
    SMM_PACKING_NVFP4,
    SMM_PACKING_MXFP4,
    SMM_PACKING_MXFP4_FOR_FP8,
    SMM_PACKING_INT4,  ///< Groups of 128. A longer one repeats its scale.
    SMM_PACKING_INT4_G32,
} smm_packing_kind;

enum {
    SMM_BAND_ROWS = 64,
    SMM_BAND_PAIRS = 32,
    SMM_RUN_K = 64,
    SMM_RUN_BYTES = SMM_BAND_ROWS * SMM_RUN_K / 2,
    SMM_PAIR_ZERO_POINT_BYTES = 4,
    /// How far below its row's largest the scale of a block of MXFP4 may lie, unless it is all zeros. f16 and e5m2 then
    /// hold every value exactly.
    SMM_MOST_SCALE_DISTANCE = 24,
};

/// A `b_packing` is a kind, these flags, and above them a digest of the shape and format.
enum { SMM_PACKING_KINDS = 7, SMM_PACKING_PAIRS_HALVES = 8, SMM_PACKING_DIGEST_SHIFT = 4 };

#ifdef __CUDACC__
#define SMM_PACKING_FACT static __host__ __device__ constexpr
#else
#define SMM_PACKING_FACT static inline
#endif

SMM_PACKING_FACT smm_packing_kind smm_packing_kind_of(uint32_t packing) {
    return (smm_packing_kind)(packing & SMM_PACKING_KINDS);
}

SMM_PACKING_FACT bool smm_packing_is_mxfp4(smm_packing_kind kind) {
    return kind == SMM_PACKING_MXFP4 || kind == SMM_PACKING_MXFP4_FOR_FP8;
}

SMM_PACKING_FACT bool smm_packing_is_int4(smm_packing_kind kind) {
    return kind == SMM_PACKING_INT4 || kind == SMM_PACKING_INT4_G32;
}

SMM_PACKING_FACT int smm_slab_k(smm_packing_kind kind) {
    return kind == SMM_PACKING_INT4 ? 2 * SMM_RUN_K : SMM_RUN_K;
}

/// The words of scales that a pair of rows has in a slab.
SMM_PACKING_FACT int smm_pair_scale_words(smm_packing_kind kind) {
    return kind == SMM_PACKING_NVFP4 || kind == SMM_PACKING_INT4_G32 ? 2 : 1;
}

SMM_PACKING_FACT int smm_slab_scales_offset(smm_packing_kind kind) {
    return smm_slab_k(kind) / SMM_RUN_K * SMM_RUN_BYTES;
}

SMM_PACKING_FACT int smm_slab_zero_points_offset(smm_packing_kind kind) {
    return smm_slab_scales_offset(kind) + SMM_BAND_PAIRS * 4 * smm_pair_scale_words(kind);
}

/// A multiple of 128.
SMM_PACKING_FACT int smm_slab_bytes(smm_packing_kind kind, bool has_zero_points) {
    return smm_slab_zero_points_offset(kind) + (has_zero_points ? SMM_BAND_PAIRS * SMM_PAIR_ZERO_POINT_BYTES : 0);
}

typedef struct smm_packed_layout {
    smm_packing_kind kind;
    int32_t n;
    int32_t half_n;  ///< If not 0, the rows of the two halves alternate, so that each gate lies beside its partner.
    int32_t bands;
    int32_t runs;  ///< In a band.
    int32_t slab_bytes;
    bool has_row_scales;
    int64_t band_bytes;
    int64_t group_bytes;
} smm_packed_layout;

/// A code with no zero point has three significant bits and a bf16 scale eight, so f16 holds their product.
SMM_INLINE bool smm_has_relative_scales(const smm_gemm_desc *desc) {
    return smm_packing_kind_of(desc->b_packing) == SMM_PACKING_INT4_G32 && desc->b.scales.type == SMM_TYPE_BF16 &&
           desc->b_zero_points.type == SMM_TYPE_NONE;
}

/// Of a descriptor whose `b_packing` has been checked.
SMM_INLINE smm_packed_layout smm_packed_layout_of(const smm_gemm_desc *desc) {
    smm_packed_layout layout;
    layout.kind = smm_packing_kind_of(desc->b_packing);
    layout.n = (int32_t)desc->n;
    layout.half_n = (desc->b_packing & SMM_PACKING_PAIRS_HALVES) != 0 ? layout.n / 2 : 0;
    layout.bands = (int32_t)smm_ceil_div(desc->n, SMM_BAND_ROWS);
    layout.runs = (int32_t)(desc->k / SMM_RUN_K);
    layout.slab_bytes = smm_slab_bytes(layout.kind, desc->b_zero_points.type != SMM_TYPE_NONE);
    layout.band_bytes = desc->k / smm_slab_k(layout.kind) * layout.slab_bytes;
    layout.has_row_scales = smm_packing_is_mxfp4(layout.kind) || smm_has_relative_scales(desc);
    layout.group_bytes = layout.bands * (layout.band_bytes + (layout.has_row_scales ? 2 * SMM_BAND_ROWS : 0));
    return layout;
}

// ---- The bits of a word ----

SMM_INLINE uint32_t smm_rotate_left(uint32_t bits, int count) {
    return bits << count | bits >> (32 - count);
}

/// Pair `index` of a word of e2m1, as two bf16 that are 2^126 too small. The codes lie so that all four pairs take nine
/// instructions.
SMM_INLINE uint32_t smm_packed_e2m1_pair(uint32_t word, int index) {
    const uint32_t fields = 0x81C081C0;
    const uint32_t top_exponent = 0x01000100;
    return index == 0   ? word & fields
           : index == 1 ? word << 4 & fields
           : index == 2 ? smm_rotate_left(word, 10) & fields
                        : (word >> 2 & top_exponent) | (word << 6 & (fields ^ top_exponent));
}

/// The inverse.
SMM_INLINE uint32_t smm_e2m1_pair_in_word(uint32_t pair, int index) {
    const uint32_t top_exponent = 0x01000100;
    return index == 0   ? pair
           : index == 1 ? pair >> 4
           : index == 2 ? smm_rotate_left(pair, 22)
                        : (pair & top_exponent) << 2 | (pair & ~top_exponent) >> 6;
}

/// A word of NVFP4's scales holds two blocks of both rows. Each scale is bits 11 to 4 of a bf16 that is 2^118 times it.
SMM_INLINE uint32_t smm_packed_nvfp4_scales(uint32_t word, int block) {
    return (block == 0 ? word : smm_rotate_left(word, 24)) & 0x0FF00FF0;
}

/// The f16 for a bf16 scale. Below 2^-8 its products with codes would not be exact, so there it only remembers the sign
/// and the exponent, as a subnormal. That serves for a scale of zero, and for a power of two over codes of zero.
SMM_INLINE uint32_t smm_relative_scale(uint32_t code, uint32_t row_scale) {
    const float quotient = smm_decode_bf16(code) / smm_decode_bf16(row_scale);
    return quotient < 0x1p-8F && quotient > -0x1p-8F ? (code & 0x8000) | (code >> 7 & 0xFF) : smm_encode_f16(quotient);
}

/// The inverse.
SMM_INLINE uint32_t smm_absolute_scale(uint32_t relative, uint32_t row_scale) {
    return (relative & 0x7F00) == 0 ? (relative & 0x8000) | (relative & 0xFF) << 7
                                    : smm_f32_bits(smm_decode_f16(relative) * smm_decode_bf16(row_scale)) >> 16;
}

/// MXFP4's distances, and zero points, are four bytes: two blocks of the first row, then of the second. This gives a
/// block's in the halves of a word.
SMM_INLINE uint32_t smm_packed_bytes_of_block(uint32_t word, int block) {
    return word >> 8 * block & 0x00FF00FF;
}

#endif

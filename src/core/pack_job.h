// Packing and unpacking, a piece at a time: one run of one pair of rows. Plain C, shared by host and device code.
#ifndef SMM_CORE_PACK_JOB_H
#define SMM_CORE_PACK_JOB_H

#include "core/packing.h"

#ifdef __CUDACC__
#define SMM_UNROLLED _Pragma("unroll")
#define SMM_FLATTENED
#else
#define SMM_UNROLLED _Pragma("GCC unroll 16")
#define SMM_FLATTENED __attribute__((flatten))
#endif

typedef enum smm_pack_step {
    SMM_PACK_ROW_SCALES,  ///< Where there are any, before the pieces are packed. An item is a row.
    SMM_PACK_PIECES,
    SMM_UNPACK_PIECES,
    SMM_UNPACK_VALUES,  ///< See unpack_values.h.
} smm_pack_step;

enum { SMM_RUN_EIGHTS = SMM_RUN_K / 8 };

typedef struct smm_pack_job {
    smm_pack_step step;
    smm_packed_layout layout;
    int32_t groups;
    int32_t k_blocks;
    smm_operand plain;  ///< Its rows start on 16 bytes.
    smm_matrix zero_points;
    smm_pack_args args;
} smm_pack_job;

/// The count of a step's items, which are independent of each other.
SMM_INLINE int64_t smm_pack_items(const smm_pack_job *job) {
    const int64_t in_band =
        job->step == SMM_PACK_ROW_SCALES ? SMM_BAND_ROWS : (int64_t)job->layout.runs * SMM_BAND_PAIRS;
    return in_band * job->layout.bands * job->groups * (job->step == SMM_UNPACK_VALUES ? SMM_RUN_EIGHTS : 1);
}

/// The row of the plain B that a packed row holds, or -1 for padding.
SMM_INLINE int32_t smm_plain_row(const smm_packed_layout *layout, int64_t row) {
    return row >= layout->n ? -1 : (int32_t)(layout->half_n == 0 ? row : row % 2 * layout->half_n + row / 2);
}

SMM_INLINE uint16_t *smm_row_scale_of(const smm_pack_job *job, int64_t group, int64_t row) {
    const smm_packed_layout *layout = &job->layout;
    char *first = (char *)job->args.packed + group * layout->group_bytes + layout->bands * layout->band_bytes;
    return (uint16_t *)first + row / 16 * 16 + row % 8 * 2 + row / 8 % 2;
}

SMM_INLINE int64_t smm_plain_scale_index(const smm_pack_job *job, int64_t group, int32_t row, int32_t block) {
    return group * job->plain.scales.group_stride + smm_scale_offset(&job->plain.scales, job->k_blocks, row, block);
}

SMM_INLINE void smm_pack_row_scale(const smm_pack_job *job, int64_t item) {
    const int64_t rows = (int64_t)job->layout.bands * SMM_BAND_ROWS;
    const int32_t row = smm_plain_row(&job->layout, item % rows);
    const bool is_int4 = smm_packing_is_int4(job->layout.kind);
    const uint32_t headroom = is_int4 ? 15 : 0;  // The largest relative scale then has f16's largest exponent.
    uint32_t largest = is_int4 ? headroom + 1 : 0;
    for (int32_t block = 0; row >= 0 && block < job->k_blocks; block++) {
        const int64_t at = smm_plain_scale_index(job, item / rows, row, block);
        const uint32_t code =
            is_int4 ? ((const uint16_t *)job->args.scales)[at] >> 7 & 0xFF : ((const uint8_t *)job->args.scales)[at];
        largest = code > largest ? code : largest;
    }
    largest -= headroom;
    *smm_row_scale_of(job, item / rows, item % rows) = (uint16_t)(smm_f32_bits(smm_decode_e8m0(largest)) >> 16);
}

// ---- Codes ----

/// The codes of a piece. Plain, they are eight words of each row; packed, four words of each thread.
typedef struct __attribute__((aligned(16))) smm_row_codes_of_run {
    uint32_t words[8];
} smm_row_codes_of_run;

typedef struct smm_piece_codes {
    smm_row_codes_of_run halves[2];
} smm_piece_codes;

SMM_INLINE uint32_t *smm_thread_word(smm_piece_codes *packed, int thread, int word) {
    return &packed->halves[thread / 2].words[thread % 2 * 4 + word];
}

/// Pair `index` of a word for 16-bit wgmma: two codes of INT4 in the halves of a word, or as smm_packed_e2m1_pair().
SMM_INLINE uint32_t smm_packed_pair(smm_packing_kind kind, uint32_t word, int index) {
    return smm_packing_is_int4(kind) ? word >> 4 * index & 0x000F000F : smm_packed_e2m1_pair(word, index);
}

/// The same of a plain byte.
SMM_INLINE uint32_t smm_pair_of_byte(smm_packing_kind kind, uint32_t byte) {
    const uint32_t codes = (byte | byte << 12) & 0x000F000F;
    return smm_packing_is_int4(kind) ? codes : (codes & 0x00070007) << 6 | (codes & 0x00080008) << 12;
}

/// For 16-bit wgmma, a thread's word is 16 of K. Its pair i is a byte of row i % 2.
SMM_INLINE void smm_move_16_bit_word(smm_packing_kind kind, bool unpacks, int thread, int index, smm_piece_codes *plain,
                                     uint32_t *word) {
    SMM_UNROLLED
    for (int i = 0; i < 4; i++) {
        uint32_t *bytes = &plain->halves[i % 2].words[2 * index + i / 2];
        if (unpacks) {
            const uint32_t pair = smm_packed_pair(kind, *word, i);
            const uint32_t codes =
                smm_packing_is_int4(kind) ? pair : (pair >> 6 & 0x00070007) | (pair >> 12 & 0x00080008);
            *bytes |= ((codes | codes >> 12) & 0xFF) << 8 * thread;
        } else {
            const uint32_t pair = smm_pair_of_byte(kind, *bytes >> 8 * thread & 0xFF);
            *word |= smm_packing_is_int4(kind) ? pair << 4 * i : smm_e2m1_pair_in_word(pair, i);
        }
    }
}

/// Two plain bytes of a word for 8-bit wgmma.
SMM_INLINE uint32_t smm_packed_four(uint32_t word, int four) {
    const uint32_t signs = word >> 4 * four & 0x08080808;
    const uint32_t joined = (signs | signs >> 4) & 0x00880088;
    return (word >> 16 * four & 0x7777) | ((joined | joined >> 8) & 0x8888);
}

/// For 8-bit wgmma, it is two fours of row `index` % 2, 16 apart. Their magnitudes lie in order, as selectors of a
/// table. The signs of the second four lie at the tops of the bytes, and those of the first four bits lower.
SMM_INLINE void smm_move_8_bit_word(bool unpacks, int thread, int index, smm_piece_codes *plain, uint32_t *word) {
    SMM_UNROLLED
    for (int four = 0; four < 2; four++) {
        uint32_t *fours = &plain->halves[index % 2].words[index / 2 * 4 + 2 * four + thread / 2];
        const int shift = thread % 2 * 16;
        if (unpacks) {
            *fours |= smm_packed_four(*word, four) << shift;
        } else {
            const uint32_t signs = *fours >> shift & 0x8888;
            const uint32_t parted = (signs | signs << 8) & 0x00880088;
            *word |= (*fours >> shift & 0x7777) << 16 * four | ((parted | parted << 4) & 0x08080808) << 4 * four;
        }
    }
}

/// The target starts as zeros.
SMM_INLINE void smm_move_codes(smm_packing_kind kind, bool unpacks, smm_piece_codes *plain, smm_piece_codes *packed) {
    SMM_UNROLLED
    for (int i = 0; i < 16; i++) {
        if (kind == SMM_PACKING_MXFP4_FOR_FP8) {
            smm_move_8_bit_word(unpacks, i / 4, i % 4, plain, smm_thread_word(packed, i / 4, i % 4));
        } else {
            smm_move_16_bit_word(kind, unpacks, i / 4, i % 4, plain, smm_thread_word(packed, i / 4, i % 4));
        }
    }
}

// ---- Pieces ----

typedef struct smm_piece {
    int64_t group;
    int32_t run;
    int32_t pair;
    int64_t first_row;  ///< Counted as packed.
    char *slab;
} smm_piece;

SMM_INLINE smm_piece smm_piece_of(const smm_pack_job *job, smm_packing_kind kind, int64_t item) {
    const smm_packed_layout *layout = &job->layout;
    const uint32_t runs = (uint32_t)(item / SMM_BAND_PAIRS);  // There are fewer than 2^32 in all.
    const uint32_t bands = runs / (uint32_t)layout->runs;
    const int64_t band = bands % (uint32_t)layout->bands;
    smm_piece piece;
    piece.group = bands / (uint32_t)layout->bands;
    piece.run = (int32_t)(runs % (uint32_t)layout->runs);
    piece.pair = (int32_t)(item % SMM_BAND_PAIRS);
    piece.first_row = band * SMM_BAND_ROWS + piece.pair / 8 * 16 + piece.pair % 8;
    piece.slab = (char *)job->args.packed + piece.group * layout->group_bytes + band * layout->band_bytes +
                 (int64_t)(piece.run * SMM_RUN_K / smm_slab_k(kind)) * layout->slab_bytes;
    return piece;
}

SMM_INLINE smm_piece_codes *smm_packed_codes(smm_packing_kind kind, const smm_piece *piece) {
    const int run_in_slab = piece->run % (smm_slab_k(kind) / SMM_RUN_K);
    return (smm_piece_codes *)(piece->slab + run_in_slab * SMM_RUN_BYTES) + piece->pair;
}

/// The byte for an e4m3 scale. It holds neither a sign nor zero, so those go into the block's two words of codes.
SMM_INLINE uint32_t smm_pack_nvfp4_scale(uint32_t code, uint32_t *words) {
    const uint32_t magnitude = code & 0x7F;
    SMM_UNROLLED
    for (int i = 0; i < 2; i++) {
        words[i] = (words[i] ^ (code != magnitude ? 0x88888888 : 0)) & (magnitude == 0 ? 0x88888888 : 0xFFFFFFFF);
    }
    return smm_f32_bits(smm_decode_e4m3(magnitude) * 0x1p118F) >> 20 & 0xFF;
}

SMM_INLINE uint32_t smm_unpack_nvfp4_scale(uint32_t byte) {
    const uint32_t least_normal = 15;  // The byte's exponent for 2^-6.
    const uint32_t exponent = byte >> 3;
    return exponent >= least_normal ? byte - (least_normal - 1) * 8 : (8 | (byte & 7)) >> (least_normal - exponent);
}

/// A pair's scales and zero points in a slab.
typedef struct smm_pair_scales {
    uint32_t words[2];
    uint32_t zero_points;
} smm_pair_scales;

/// Moves a relative scale. `words` are its block's four of plain codes. Returns false if it cannot be packed.
SMM_INLINE bool smm_move_relative_scale(bool unpacks, uint32_t row_scale, const uint32_t *words, uint16_t *plain,
                                        uint32_t *packed, int half) {
    if (unpacks) {
        *plain = (uint16_t)smm_absolute_scale(*packed >> 16 * half & 0xFFFF, row_scale);
        return true;
    }
    const uint32_t zeros = 0x88888888;
    const bool is_zero = ((words[0] ^ zeros) | (words[1] ^ zeros) | (words[2] ^ zeros) | (words[3] ^ zeros)) == 0;
    const uint32_t relative = smm_relative_scale(*plain, row_scale);
    const uint32_t exponent = relative >> 10 & 0x1F;
    *packed |= relative << 16 * half;
    return exponent != 0x1F && smm_absolute_scale(relative, row_scale) == *plain &&
           (exponent != 0 || (*plain & 0x7FFF) == 0 || is_zero);
}

/// Moves one block's scale and zero point, of the piece's row `half`. Returns false if they cannot be packed.
SMM_INLINE bool smm_move_scale(const smm_pack_job *job, smm_packing_kind kind, bool unpacks, const smm_piece *piece,
                               int half, int index, smm_row_codes_of_run *codes, smm_pair_scales *packed) {
    const int32_t row = smm_plain_row(&job->layout, piece->first_row + 8 * half);
    const int32_t block = kind == SMM_PACKING_INT4    ? piece->run * SMM_RUN_K / (int32_t)job->plain.scales.block_k
                          : kind == SMM_PACKING_NVFP4 ? 4 * piece->run + index
                                                      : 2 * piece->run + index;
    const int64_t at = smm_plain_scale_index(job, piece->group, row, block);
    uint8_t *bytes = (uint8_t *)job->args.scales;
    const int byte_shift = 16 * half + 8 * index;
    if (kind == SMM_PACKING_NVFP4) {
        uint32_t *word = &packed->words[index / 2];
        if (unpacks) {
            bytes[at] =
                (uint8_t)smm_unpack_nvfp4_scale(smm_packed_nvfp4_scales(*word, index % 2) >> (16 * half + 4) & 0xFF);
            return true;
        }
        *word |=
            smm_rotate_left(smm_pack_nvfp4_scale(bytes[at], &codes->words[2 * index]), 16 * half + 4 + index % 2 * 8);
        return (bytes[at] & 0x7F) != 0x7F;
    }
    if (smm_packing_is_mxfp4(kind)) {
        const uint32_t largest = *smm_row_scale_of(job, piece->group, piece->first_row + 8 * half) >> 7 & 0xFF;
        if (unpacks) {
            bytes[at] = (uint8_t)(largest - (packed->words[0] >> byte_shift & 0xFF));
            return true;
        }
        const uint32_t *words = &codes->words[4 * index];
        const bool is_zero = ((words[0] | words[1] | words[2] | words[3]) & 0x77777777) == 0;
        const uint32_t distance = largest - bytes[at];
        packed->words[0] |= distance << byte_shift;
        return largest != 0xFF && distance <= (is_zero ? 253 : SMM_MOST_SCALE_DISTANCE);
    }
    if (kind == SMM_PACKING_INT4_G32 && job->layout.has_row_scales) {
        return smm_move_relative_scale(unpacks, *smm_row_scale_of(job, piece->group, piece->first_row + 8 * half),
                                       &codes->words[4 * index], (uint16_t *)job->args.scales + at,
                                       &packed->words[index], half);
    }
    const smm_matrix *layout = &job->zero_points;
    int8_t *zero_points = (int8_t *)job->args.zero_points;
    const int64_t zero_at =
        piece->group * layout->group_stride + row * layout->row_stride + block * layout->column_stride;
    if (unpacks) {
        ((uint16_t *)job->args.scales)[at] = (uint16_t)(packed->words[index] >> 16 * half);
        if (layout->type != SMM_TYPE_NONE) {
            zero_points[zero_at] = (int8_t)((int32_t)(packed->zero_points >> byte_shift & 0xFF) - 8);
        }
        return true;
    }
    const int32_t zero_code = 8 + (layout->type != SMM_TYPE_NONE ? zero_points[zero_at] : 0);
    packed->words[index] |= (uint32_t)((const uint16_t *)job->args.scales)[at] << 16 * half;
    packed->zero_points |= ((uint32_t)zero_code & 0xFF) << byte_shift;
    return zero_code >= 0;
}

SMM_INLINE smm_row_codes_of_run *smm_plain_codes(const smm_pack_job *job, const smm_piece *piece, int32_t row) {
    const int64_t first = piece->group * job->plain.group_stride + row * job->plain.row_stride;
    return (smm_row_codes_of_run *)((char *)job->args.data + first / 2) + piece->run;
}

SMM_INLINE void smm_move_piece(const smm_pack_job *job, smm_packing_kind kind, bool unpacks, int64_t item) {
    const smm_piece piece = smm_piece_of(job, kind, item);
    const int run_in_slab = piece.run % (smm_slab_k(kind) / SMM_RUN_K);
    const int blocks = kind == SMM_PACKING_NVFP4 ? 4 : kind == SMM_PACKING_INT4 ? 1 : 2;
    const int words = smm_pair_scale_words(kind);
    const bool has_zero_points = smm_packing_is_int4(kind) && job->zero_points.type != SMM_TYPE_NONE;
    smm_piece_codes *stored = smm_packed_codes(kind, &piece);
    uint32_t *stored_scales = (uint32_t *)(piece.slab + smm_slab_scales_offset(kind)) + words * piece.pair;
    uint32_t *stored_zero_points = (uint32_t *)(piece.slab + smm_slab_zero_points_offset(kind)) + piece.pair;
    smm_piece_codes plain = {{{{0}}}};
    smm_piece_codes packed = {{{{0}}}};
    smm_pair_scales scales = {{0}, 0};
    if (unpacks) {
        packed = *stored;
        scales.words[0] = stored_scales[0];
        scales.words[1] = stored_scales[words - 1];
        scales.zero_points = has_zero_points ? *stored_zero_points : 0;
        smm_move_codes(kind, true, &plain, &packed);
    }
    bool is_exact = true;
    SMM_UNROLLED
    for (int half = 0; half < 2; half++) {
        const int32_t row = smm_plain_row(&job->layout, piece.first_row + 8 * half);
        if (row >= 0 && unpacks) {
            *smm_plain_codes(job, &piece, row) = plain.halves[half];
        } else if (row >= 0) {
            plain.halves[half] = *smm_plain_codes(job, &piece, row);
        }
        // A group that spans several runs is unpacked by the first.
        const bool has_scales =
            kind != SMM_PACKING_INT4 ||
            (unpacks ? piece.run * SMM_RUN_K % (int32_t)job->plain.scales.block_k : run_in_slab) == 0;
        SMM_UNROLLED
        for (int block = 0; block < blocks; block++) {
            if (row >= 0 && has_scales) {
                is_exact &= smm_move_scale(job, kind, unpacks, &piece, half, block, &plain.halves[half], &scales);
            }
        }
    }
    if (unpacks) {
        return;
    }
    smm_move_codes(kind, false, &plain, &packed);
    *stored = packed;
    if (run_in_slab == 0) {
        stored_scales[words - 1] = scales.words[1];
        stored_scales[0] = scales.words[0];
    }
    if (run_in_slab == 0 && has_zero_points) {
        *stored_zero_points = scales.zero_points;
    }
    if (!is_exact) {
        *job->args.changed = 1;
    }
}

/// Naming each kind and direction lets the compiler work out where every bit goes.
#define SMM_EACH_PACKING(CASE) \
    CASE(SMM_PACKING_NVFP4)    \
    CASE(SMM_PACKING_MXFP4) CASE(SMM_PACKING_MXFP4_FOR_FP8) CASE(SMM_PACKING_INT4) CASE(SMM_PACKING_INT4_G32)

SMM_FLATTENED SMM_INLINE void smm_pack_item(const smm_pack_job *job, int64_t item) {
#define SMM_KIND(kind)                              \
    case kind:                                      \
        if (job->step == SMM_UNPACK_PIECES) {       \
            smm_move_piece(job, kind, true, item);  \
        } else {                                    \
            smm_move_piece(job, kind, false, item); \
        }                                           \
        break;
    switch (job->step == SMM_PACK_ROW_SCALES ? SMM_PACKING_NONE : job->layout.kind) {
        SMM_EACH_PACKING(SMM_KIND)
        case SMM_PACKING_NONE:
            smm_pack_row_scale(job, item);
            break;
    }
#undef SMM_KIND
}

#endif

// From packed weights straight to their 16-bit values. Plain C, shared by host and device code.
//
// An item is eight of K in a pair of rows, so that neighbouring items write neighbouring bytes.
#ifndef SMM_CORE_UNPACK_VALUES_H
#define SMM_CORE_UNPACK_VALUES_H

#include "core/pack_job.h"
#include "core/scaling.h"
#ifdef __CUDACC__
#include "cuda/device/ptx/convert.cuh"
#endif

typedef struct __attribute__((aligned(16))) smm_eight_values {
    uint32_t pairs[4];
} smm_eight_values;

SMM_INLINE uint32_t smm_encode_pair(smm_type type, float first, float second) {
#ifdef __CUDA_ARCH__
    return type == SMM_TYPE_F16 ? smm_cvt_f16x2(first, second) : smm_cvt_bf16x2(first, second);
#else
    return smm_encode(type, first) | smm_encode(type, second) << 16;
#endif
}

/// Pair `index` of a row's `eight`, from the words of its piece. It lies as smm_packed_pair() gives it.
SMM_INLINE uint32_t smm_pair_of_eight(smm_packing_kind kind, const uint32_t *words, int half, int eight, int index) {
    if (kind == SMM_PACKING_MXFP4_FOR_FP8) {
        const uint32_t word = words[4 * (eight % 2 * 2 + index / 2) + eight / 4 * 2 + half];
        return smm_pair_of_byte(kind, smm_packed_four(word, eight / 2 % 2) >> index % 2 * 8 & 0xFF);
    }
    const uint32_t word = words[4 * index + eight / 2];
    return eight % 2 == 0 ? smm_packed_pair(kind, word, half) : smm_packed_pair(kind, word, 2 + half);
}

SMM_INLINE float smm_scale_of_eight(const smm_pack_job *job, smm_packing_kind kind, const smm_piece *piece, int half,
                                    int eight) {
    const int words = smm_pair_scale_words(kind);
    const uint32_t *scales = (const uint32_t *)(piece->slab + smm_slab_scales_offset(kind)) + words * piece->pair;
    const uint32_t word = scales[words == 2 ? eight / 4 : 0];
    if (kind == SMM_PACKING_NVFP4) {
        const uint32_t bits = smm_packed_nvfp4_scales(word, eight / 2 % 2) >> 16 * half << 16;
        return smm_f32_from_bits(bits | 0x70000000) * 0x1p-118F;
    }
    if (smm_packing_is_mxfp4(kind)) {
        const uint32_t largest = *smm_row_scale_of(job, piece->group, piece->first_row + 8 * half) >> 7 & 0xFF;
        return smm_decode_e8m0(largest - (word >> (16 * half + 8 * (eight / 4)) & 0xFF));
    }
    const uint32_t code = word >> 16 * half & 0xFFFF;
    if (kind == SMM_PACKING_INT4_G32 && job->layout.has_row_scales) {
        return smm_decode_bf16(
            smm_absolute_scale(code, *smm_row_scale_of(job, piece->group, piece->first_row + 8 * half)));
    }
    return job->plain.scales.type == SMM_TYPE_F16 ? smm_decode_f16(code) : smm_decode_bf16(code);
}

SMM_INLINE void smm_unpack_eights(const smm_pack_job *job, smm_packing_kind kind, int64_t item) {
    const smm_packed_layout *layout = &job->layout;
    const smm_piece piece = smm_piece_of(job, kind, item / SMM_RUN_EIGHTS);
    const int eight = (int)(item % SMM_RUN_EIGHTS);
    const uint32_t *words = (const uint32_t *)smm_packed_codes(kind, &piece);
    const smm_global_scale global_kind = job->plain.global_scale;
    const float global = global_kind == SMM_GLOBAL_SCALE_NONE
                             ? 1.0F
                             : job->args.global_scale[job->plain.global_scale_per_group ? piece.group : 0];
    uint32_t zero_codes = 0x08080808;
    if (smm_packing_is_int4(kind) && job->zero_points.type != SMM_TYPE_NONE) {
        zero_codes = ((const uint32_t *)(piece.slab + smm_slab_zero_points_offset(kind)))[piece.pair];
    }
    smm_eight_values values[2];
    SMM_UNROLLED
    for (int half = 0; half < 2; half++) {
        const float scale = smm_scale_of_eight(job, kind, &piece, half, eight);
        const float factor = smm_dequantizing_factor(global_kind, scale, global);
        const int block = kind == SMM_PACKING_INT4_G32 ? eight / 4 : 0;
        const float zero = 0x1p23F + (float)(zero_codes >> (16 * half + 8 * block) & 0xFF);
        SMM_UNROLLED
        for (int i = 0; i < 4; i++) {
            const uint32_t pair = smm_pair_of_eight(kind, words, half, eight, i);
            const bool is_int4 = smm_packing_is_int4(kind);
            const float first = is_int4 ? smm_f32_from_bits((pair & 0xFFFF) | smm_f32_bits(0x1p23F)) - zero
                                        : smm_decode_bf16(pair) * 0x1p126F;
            const float second = is_int4 ? smm_f32_from_bits(pair >> 16 | smm_f32_bits(0x1p23F)) - zero
                                         : smm_decode_bf16(pair >> 16) * 0x1p126F;
            values[half].pairs[i] = smm_encode_pair(job->args.values_type, first * factor, second * factor);
        }
    }
    SMM_UNROLLED
    for (int half = 0; half < 2; half++) {
        const int32_t row = smm_plain_row(layout, piece.first_row + 8 * half);
        const int64_t run = (piece.group * layout->n + row) * layout->runs + piece.run;
        if (row >= 0) {
            ((smm_eight_values *)job->args.data)[run * SMM_RUN_EIGHTS + eight] = values[half];
        }
    }
}

SMM_FLATTENED SMM_INLINE void smm_unpack_values_item(const smm_pack_job *job, int64_t item) {
#define SMM_KIND(kind)                      \
    case kind:                              \
        smm_unpack_eights(job, kind, item); \
        break;
    switch (job->layout.kind) {
        SMM_EACH_PACKING(SMM_KIND)
        case SMM_PACKING_NONE:
            break;
    }
#undef SMM_KIND
}

#endif

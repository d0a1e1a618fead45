// SMM_PREPASS_FOLD (cuda/plan/prepass.h) on a chunk: shifts it down by powers of two, into e4m3.
#pragma once

#include "cuda/convert/device/codec.cuh"
#include "cuda/convert/device/sweep.h"
#include "cuda/device/decode/weights.cuh"

using smm_folded = smm_chunk<8, SMM_FOLD_CHUNK>;

SMM_DEVICE void smm_lift_e2m1(const smm_chunk<4, SMM_FOLD_CHUNK> &chunk, uint32_t shift, smm_folded &result) {
#pragma unroll
    for (int w = 0; w < chunk.word_count; w++) {
        smm_e2m1_to_e4m3(chunk.words[w], shift, result.words[2 * w], result.words[2 * w + 1]);
    }
}

/// The same values, as e4m3.
template <int Bits>
SMM_DEVICE void smm_keep_values(const smm_chunk<Bits, SMM_FOLD_CHUNK> &chunk, smm_folded &result) {
    if constexpr (Bits == 4) {
        smm_lift_e2m1(chunk, kE2m1Lift, result);
    } else {
        result = chunk;
    }
}

/// Of the eight words in two neighbouring lanes, gives the first lane the even ones and the second the odd ones. The
/// whole warp calls it.
SMM_DEVICE void smm_interleave(smm_folded &chunk) {
    const bool is_second = threadIdx.x % 2;
    const smm_folded own = chunk;
#pragma unroll
    for (int w = 0; w < 2; w++) {
        const uint32_t even = own.words[2 * w];
        const uint32_t odd = own.words[2 * w + 1];
        const uint32_t received = __shfl_xor_sync(smm_all_lanes, is_second ? even : odd, 1);
        chunk.words[w] = is_second ? received : even;
        chunk.words[w + 2] = is_second ? odd : received;
    }
}

/// Returns the largest magnitude among the results, before they are rounded, or NaN if there is one.
SMM_DEVICE __half smm_shift_e4m3(const smm_folded &chunk, uint32_t shift, smm_folded &result) {
    __half2 largest = {};
    result = chunk;
#pragma unroll
    for (uint32_t &word : result.words) {
        largest = __hmax2_nan(largest, smm_shift_e4m3(word, shift));
    }
    return __hmax_nan(largest.x, largest.y);
}

/// The common case. Returns whether that settles it; if not, call smm_fold_with_care().
template <int Bits>
SMM_DEVICE bool smm_fold_quickly(const smm_chunk<Bits, SMM_FOLD_CHUNK> &chunk, uint32_t shift, smm_folded &result) {
    if constexpr (Bits == 4) {
        smm_lift_e2m1(chunk, shift, result);
        return shift <= kMostE2m1Shift;
    } else {
        return __hge(smm_shift_e4m3(chunk, shift, result), __float2half(kLeastRoundedE4m3Block));
    }
}

/// Returns whether no value moved by more than 2^-13 of its block's largest, and none is NaN. The whole warp calls it,
/// with any block of 32 in two neighbouring lanes.
template <int Bits>
SMM_DEVICE bool smm_fold_with_care(const smm_chunk<Bits, SMM_FOLD_CHUNK> &chunk, uint32_t shift, bool has_long_blocks,
                                   smm_folded &result) {
    smm_folded before;
    if constexpr (Bits == 4) {
        smm_lift_e2m1(chunk, 0, before);
    } else {
        before = chunk;
    }
    smm_shift_e4m3(before, shift, result);
    const float factor = __uint_as_float((127 + min(shift, 64U)) << 23);
    float largest = 0;
    uint32_t moved = 0;
#pragma unroll
    for (int i = 0; i < SMM_FOLD_CHUNK / 2; i++) {
        const float2 values = smm_decode_fp8_pair<SMM_TYPE_E4M3>(smm_field<16>(before.words, i));
        const float2 folded = smm_decode_fp8_pair<SMM_TYPE_E4M3>(smm_field<16>(result.words, i));
        largest = fmaxf(largest, fmaxf(fabsf(values.x), fabsf(values.y)));
        moved = smm_amax_with(moved, fmaf(folded.x, factor, -values.x), false);
        moved = smm_amax_with(moved, fmaf(folded.y, factor, -values.y), false);
    }
    largest = fmaxf(largest, __shfl_xor_sync(smm_all_lanes, largest, has_long_blocks));
    return __uint_as_float(moved) <= largest * 0x1p-13F;
}

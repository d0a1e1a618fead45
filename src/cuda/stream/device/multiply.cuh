// One warp's product of one stage.
//
// Numerics: tensor cores truncate, so each step, or unit of integers, starts from zero and joins the total in ordinary
// registers.
#pragma once

#include "cuda/device/decode/f16.cuh"
#include "cuda/stream/device/cast.cuh"

constexpr bool kAHasStepScales = kA == SMM_STREAM_FP8 || kA == SMM_STREAM_CAST;
static_assert(kSpans == 1 || (!kAHasStepScales && kB != SMM_STREAM_FP8), "f32 scales are applied once in a step");

struct LanePlaces {
    PiecePlace<kA, kStepK> a[kFragmentsM];
    PiecePlace<kB, kStepK> b;

    __device__ __forceinline__ explicit LanePlaces(uint32_t stage_rows) : b(0, kStage.b_scales, smm_lane() / 4) {
#pragma unroll
        for (uint32_t m = 0; m < kFragmentsM; m++) {
            a[m] = {kStage.a, kStage.a_scales, min(8 * m + smm_lane() / 4, stage_rows - 1)};
        }
    }
};

/// Adds `partial` to the sums of a fragment of B, times what the decoders left out of its upper and lower rows.
static __device__ __forceinline__ void smm_promote(uint32_t stage, int n, float upper_factor, float lower_factor,
                                                   const float (&partial)[kFragmentsM][4], Sums &sums) {
#pragma unroll
    for (int i = 0; i < 4 * kFragmentsM; i++) {
        float scale = i / 2 % 2 == 0 ? upper_factor : lower_factor;
        if constexpr (kB == SMM_STREAM_FP8) {
            scale *= smm_at_shared<float>(stage + kStage.b_scales + (16 * n + i / 2 % 2 * 8 + smm_lane() / 4) * 4);
        }
        if constexpr (kAHasStepScales) {
            scale *= smm_at_shared<float>(stage + kStage.a_scales + (i / 4 * 8 + smm_lane() % 4 * 2 + i % 2) * 4);
        }
        sums[n][i / 4][i % 4] = fmaf(partial[i / 4][i % 4], scale, sums[n][i / 4][i % 4]);
    }
}

template <bool kSmallScales>
static __device__ __forceinline__ void smm_multiply_pieces(uint32_t stage, const LanePlaces &places,
                                                           const Caster &caster, Sums &sums) {
    using PieceOfA = Piece<kA, kStepK, kMultiplied, kInterleaved, kSmallScales>;
    using PieceOfB = Piece<kB, kStepK, kMultiplied, kInterleaved, kSmallScales>;
    Sums partial = {};
#pragma unroll
    for (int span = 0; span < kSpans; span++) {
        uint32_t a[kFragmentsM][4][4];
        uint32_t a_rests[kFragmentsM][4][4];
#pragma unroll
        for (int m = 0; m < kFragmentsM; m++) {
            PieceOfA piece(stage, places.a[m], 0, span);
            if constexpr (kA == SMM_STREAM_CAST) {
                caster.round(piece.words(), stage + kStage.a_scales + (8 * m + smm_lane() / 4) * 4);
            }
#pragma unroll
            for (int eight = 0; eight < 4; eight++) {
                piece.decode(eight, a[m][eight]);
                if constexpr (kSplitsA) {
#pragma unroll
                    for (int pair = 0; pair < 4; pair++) {
                        a_rests[m][eight][pair] = smm_cut_off_pair(a[m][eight][pair]);
                    }
                }
            }
        }
#pragma unroll
        for (int n = 0; n < kFragmentsN; n++) {
            const PieceOfB upper_piece(stage, places.b, 16 * n, span);
            const PieceOfB lower_piece(stage, places.b, 16 * n + 8, span);
#pragma unroll
            for (int eight = 0; eight < 4; eight++) {
                uint32_t upper[4];
                uint32_t lower[4];
                upper_piece.decode(eight, upper);
                lower_piece.decode(eight, lower);
#pragma unroll
                for (int i = 0; i < 2 * kFragmentsM; i++) {
                    const int m = i % kFragmentsM;
                    const int pair = i / kFragmentsM * 2;
                    const uint32_t b[4] = {upper[pair], lower[pair], upper[pair + 1], lower[pair + 1]};
                    smm_mma<kMultiplied>(partial[n][m], b, {a[m][eight][pair], a[m][eight][pair + 1]});
                    if constexpr (kSplitsA) {
                        smm_mma<kMultiplied>(partial[n][m], b, {a_rests[m][eight][pair], a_rests[m][eight][pair + 1]});
                    }
                }
                if (kHasIntegers && (kLanesTakeTurns || eight == 3)) {
                    smm_promote(stage, n, upper_piece.unit_scale(eight), lower_piece.unit_scale(eight), partial[n],
                                sums);
#pragma unroll
                    for (int i = 0; i < 4 * kFragmentsM; i++) {
                        partial[n][i / 4][i % 4] = 0.0F;
                    }
                }
            }
            if (!kHasIntegers && span == kSpans - 1) {
                constexpr float kFactor = PieceOfA::kFactor * PieceOfB::kFactor;
                smm_promote(stage, n, kFactor, kFactor, partial[n], sums);
            }
        }
    }
}

/// Whether any of a stage's `kBytes` of e8m0 scales, from `first` on, is above 1, as far as this lane looks.
template <int kBytes>
static __device__ __forceinline__ bool smm_sees_large_scale(uint32_t first) {
    uint32_t codes = 0;
#pragma unroll
    for (int i = 0; i < kBytes; i += 128) {
        codes |= smm_at_shared<uint32_t>(first + i + 4 * smm_lane() % min(kBytes - i, 128));
    }
    return (codes & 0x80808080) != 0;
}

/// `stage` is a shared-memory address.
static __device__ __forceinline__ void smm_multiply_stage(uint32_t stage, const LanePlaces &places,
                                                          const Caster &caster, Sums &sums) {
    if constexpr (kB == SMM_STREAM_MXFP4) {
        constexpr int kRows = kTileN + (kA == SMM_STREAM_MXFP4 ? kTileM : 0);
        if (!__any_sync(kAllLanes, smm_sees_large_scale<kRows * kSpans * 4>(stage + kStage.b_scales))) {
            smm_multiply_pieces<true>(stage, places, caster, sums);
            return;
        }
    }
    smm_multiply_pieces<false>(stage, places, caster, sums);
}

// The constants of one row of the table, which the build sets as SMM_A, SMM_B, SMM_TILE_M, SMM_TILE_N and SMM_STEP_K.
#pragma once

#include "cuda/stream/device/params.h"

constexpr smm_stream_format kA = SMM_A;
constexpr smm_stream_format kB = SMM_B;
constexpr int kTileM = SMM_TILE_M;
constexpr int kTileN = SMM_TILE_N;
constexpr int kStepK = SMM_STEP_K;
constexpr int kSpans = kStepK / SMM_STREAM_SPAN;
constexpr int kFragmentsM = kTileM / 8;
constexpr int kFragmentsN = kTileN / 16;
constexpr int kStages = smm_stream_stages(kTileN);
constexpr int kWarpsOnSm = smm_stream_warps_on_sm(kA, kTileM);
constexpr smm_stream_stage kStage = smm_stream_stage_of(kA, kB, kTileM, kTileN, kStepK);

/// f16 is the cheaper to decode to, but lacks the range of bf16 and of e8m0 scales.
constexpr smm_type kMultiplied =
    kA == SMM_STREAM_BF16 || smm_stream_traits_of(kB).scale == SMM_TYPE_E8M0 ? SMM_TYPE_BF16 : SMM_TYPE_F16;
static_assert(kA != SMM_STREAM_F16 || kMultiplied == SMM_TYPE_F16);

/// e2m1 decodes out of order, and A must follow.
constexpr bool kInterleaved = smm_stream_traits_of(kB).element == SMM_TYPE_E2M1;

/// B's rows take the 16-row side of each mma, and A's the 8-row side.
using Sums = float[kFragmentsN][kFragmentsM][4];

// The constants of one row of the table, which the build sets as macros.
#pragma once

#include "cuda/stream/device/params.h"

constexpr smm_stream_format kA = SMM_A;
constexpr smm_stream_format kB = SMM_B;
constexpr int kTileM = SMM_TILE_M;
constexpr int kTileN = SMM_TILE_N;
constexpr int kStepK = SMM_STEP_K;
constexpr bool kIsRouted = SMM_ROUTED;
constexpr bool kHasIntegers = smm_stream_is_integer(kB);
constexpr int kUnitK = smm_stream_unit_k(kB);
constexpr int kSpans = kStepK / SMM_STREAM_SPAN;
constexpr int kFragmentsM = kTileM / 8;
constexpr int kFragmentsN = kTileN / 16;
constexpr int kStages = smm_stream_stages(kTileN);
constexpr int kWarpsOnSm = smm_stream_warps_on_sm(kA, kTileM);
constexpr smm_stream_stage kStage = smm_stream_stage_of(kA, kB, kTileM, kTileN, kStepK);

/// f16 is the cheaper to decode to, but lacks the range of bf16 and of e8m0 scales.
constexpr smm_type kMultiplied =
    kA == SMM_STREAM_BF16 || smm_stream_traits_of(kB).scale == SMM_TYPE_E8M0 ? SMM_TYPE_BF16 : SMM_TYPE_F16;

/// Then an f16 A is multiplied as two terms.
constexpr bool kSplitsA = kA == SMM_STREAM_F16 && kMultiplied == SMM_TYPE_BF16;

/// e2m1 and integers decode out of order, and A must follow.
constexpr bool kInterleaved = smm_stream_traits_of(kB).element == SMM_TYPE_E2M1 || kHasIntegers;

/// An mma sums over four lanes, whose elements must lie in one unit. If that is short, the lanes take turns along a
/// span, eight elements at a time.
constexpr bool kLanesTakeTurns = kUnitK < SMM_STREAM_SPAN;

/// B's rows take the 16-row side of each mma, and A's the 8-row side.
using Sums = float[kFragmentsN][kFragmentsM][4];

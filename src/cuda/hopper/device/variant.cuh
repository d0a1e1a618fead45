// The variant being compiled. The build passes one row of cuda/hopper/kernels.def as macros; all else follows from it.
#pragma once

#include "cuda/hopper/device/params.h"

constexpr smm_hopper_loop kLoop = SMM_VARIANT_LOOP;
constexpr int kTileM = SMM_VARIANT_TILE_M;
constexpr int kTileN = SMM_VARIANT_TILE_N;
constexpr int kTileK = SMM_VARIANT_TILE_K;
constexpr int kResidents = SMM_VARIANT_RESIDENTS;
constexpr int kTeams = SMM_VARIANT_TEAMS;
constexpr smm_type kAType = SMM_VARIANT_A;
constexpr smm_type kBType = SMM_VARIANT_B;
constexpr smm_type kAScaleType = SMM_VARIANT_A_SCALES;
constexpr smm_type kBScaleType = SMM_VARIANT_B_SCALES;
constexpr smm_hopper_extras kExtras = SMM_VARIANT_EXTRAS;
constexpr bool kGathers = (kExtras & SMM_EXTRAS_GATHERS) != 0;
constexpr bool kQuantizes = (kExtras & SMM_EXTRAS_QUANTIZES) != 0;

static __host__ __device__ constexpr int smm_least(int a, int b) {
    return a < b ? a : b;
}

static __host__ __device__ constexpr int smm_most(int a, int b) {
    return a > b ? a : b;
}

constexpr smm_packing_kind kPacking = smm_hopper_traits_of(kLoop).packing;
constexpr bool kIsPacked = smm_hopper_is_packed(kLoop);

// ---- Threads ----

constexpr bool kSwapped = smm_hopper_is_swapped(kLoop);
constexpr int kTeamSize = smm_hopper_team_size(kLoop, kTileM, kTileN);
constexpr int kTeamWarps = 4 * kTeamSize;
constexpr int kConsumers = kTeams * kTeamSize;
constexpr int kConsumerThreads = 128 * kConsumers;
constexpr int kConsumerWarps = 4 * kConsumers;
constexpr bool kCastsA = smm_hopper_casts_a(kLoop, kAType);
constexpr bool kCanRoute = smm_hopper_can_route(kLoop, kTileM, kAType, kExtras);
constexpr int kFeeders = smm_hopper_feeders(kLoop, kTileN, kAType, kExtras);
constexpr int kFeederWarps = 4 * kFeeders;
constexpr int kCastWarps = kCastsA ? kFeederWarps : 0;
constexpr int kThreads = kConsumerThreads + 128 + 32 * kFeederWarps;

constexpr bool kMovesRegisters = kConsumers > 1 && !kCastsA;
constexpr int kEntryRegisters = 65536 / (kResidents * kThreads) / 8 * 8;
constexpr int kProducerRegisters = kEntryRegisters == 168 || kTeams > 1 || kIsPacked ||
                                           (kGathers && kBScaleType == SMM_TYPE_NONE)
                                       ? 40
                                       : 32;
constexpr int kConsumerRegisters =
    !kMovesRegisters ? smm_least(kEntryRegisters, 248)
                     : (kEntryRegisters * kThreads / 128 - kProducerRegisters * (1 + kFeeders)) / kConsumers / 8 * 8;

// ---- A consumer's share of a tile: kSlabs of 64 x kWidth sums. Swapped, a slab's rows are columns of D. ----

constexpr int kPartRows = smm_hopper_part_rows(kLoop, kTileM, kTileN);
constexpr int kParts = kTileM / kPartRows;
constexpr int kSlabs = kSwapped ? 1 : kParts / kTeamSize;
constexpr int kWidth = kSwapped ? kTileM : kTileN;
using Sums = float[kSlabs][kWidth / 2];
/// A strip is one warp's sums, and a quad is four from each of its threads.
constexpr int kSlabQuads = kWidth / 8;
constexpr int kStripQuads = kSlabs * kSlabQuads;

constexpr bool kStoresDirectly = smm_hopper_stores_directly(kLoop, kTileM);
constexpr bool kPromotes = smm_hopper_promotes(kLoop, kAType, kAScaleType, kBScaleType);

/// Vector stores take sum i ^ kPairSwap in place of sum i, which decides their registers. Where a loop adds wgmma's
/// results to the sums, this puts the two in different register banks. That is worth 5% of the loop's time.
constexpr int kPairSwap = kPromotes;

// ---- A stage: kTileK of both operands, as boxes of rows of up to 128 bytes ----

constexpr int kBoxBytes = SMM_HOPPER_BOX_BYTES;
constexpr int kABytesPerK = smm_hopper_traits_of(kLoop).sums_in_fp8 || kLoop == SMM_LOOP_I8 ? 1
                            : kLoop == SMM_LOOP_TF32                                        ? 4
                                                                                            : 2;
constexpr int kABoxes = kTileK * kABytesPerK / kBoxBytes;
constexpr int kBBits = smm_hopper_has_16_bit_b(kLoop) ? 16 : kBType == SMM_TYPE_E2M1 || kBType == SMM_TYPE_I4 ? 4 : 8;
constexpr int kBRowBytes = kTileK * kBBits / 8;
constexpr int kStepSlabs = kTileK / smm_slab_k(kPacking);  ///< Of a packed B, in each of the tile's bands.
constexpr int kMostSlabBytes = smm_slab_bytes(kPacking, smm_packing_is_int4(kPacking));
constexpr int kBStageBytes =
    kIsPacked ? (kTileN / SMM_BAND_ROWS * kStepSlabs * kMostSlabBytes + 1023) / 1024 * 1024 : kTileN * kBRowBytes;

/// Decoding takes as long for a few rows as for many, and needs as many weights in flight. So there a stage is only as
/// large as its tile's rows need, and more of them fit.
constexpr bool kStagesVary = smm_hopper_converts_b(kLoop) && kParts > 2 && kTeams == 1;

static __host__ __device__ constexpr int smm_a_box_pitch(int parts) {
    return parts * kPartRows * kBoxBytes;
}

/// An A that is still to be cast lies at the stage's end, in plain rows.
constexpr int kWideRowBytes = 2 * kTileK;
constexpr int kWideAOffset = kBStageBytes + kABoxes * smm_a_box_pitch(kParts);

static __host__ __device__ constexpr int smm_stage_bytes(int parts) {
    return kBStageBytes + kABoxes * smm_a_box_pitch(kStagesVary ? parts : kParts) +
           (kCastsA ? kTileM * kWideRowBytes : 0);
}

static __device__ __forceinline__ uint32_t smm_slab_bytes_of(const smm_hopper_params &params) {
    return smm_packing_is_int4(kPacking) ? params.packed.slab_bytes : kMostSlabBytes;
}

static __device__ __forceinline__ smm_routing smm_routing_of(const smm_hopper_params &params) {
    return kCanRoute ? params.routing : SMM_ROUTING_NONE;
}

/// K is split between blocks at multiples of this, so that no word of scales is cut.
constexpr int kSplitUnit = smm_hopper_split_unit(kLoop, kTileK);
static_assert(kBRowBytes <= kBoxBytes && kPartRows % 8 == 0 && kParts <= SMM_HOPPER_MOST_PARTS &&
              kBStageBytes % 1024 == 0);

// ---- A step's scales: an f32 for each of A's entries and then B's, or for B, 128x4 units of bytes ----

constexpr bool kHasScales = kBScaleType != SMM_TYPE_NONE || kAScaleType != SMM_TYPE_NONE;
constexpr bool kInGroups = smm_hopper_is_in_groups(kLoop);  ///< Then B's do not pass through shared memory.
constexpr bool kByteScales = kBScaleType == SMM_TYPE_E4M3 || kBScaleType == SMM_TYPE_E8M0;
constexpr int kAScaleEntries = kAScaleType == SMM_TYPE_F32 || kCastsA || kLoop == SMM_LOOP_FOLD ? kTileM : 0;
/// Whether a step's scales have the slot of its stage, and not one in a longer ring.
constexpr bool kScalesInStages = kByteScales || (kAScaleType == SMM_TYPE_F32 && (kInGroups || kBBits == 16));
constexpr int kColumnsPerBScale = kSwapped ? 1 : smm_hopper_scale_columns(kTileN);
constexpr int kBScaleEntries = kBScaleType != SMM_TYPE_NONE && !kInGroups ? kTileN / kColumnsPerBScale : 0;
/// Whether an entry of B's can be a pair: the scale of the gates among its columns, and that of their partners.
constexpr bool kCanPairScales = kBScaleType == SMM_TYPE_F32 && smm_hopper_can_pair_scales(kLoop, kTileN);
constexpr int kMostBScales = kBScaleEntries << (kCanPairScales && !kSwapped);
constexpr int kScaleUnitBytes = 512;
constexpr int kUnitRows = 128;
constexpr int kUnitBands = smm_most(kTileN / kUnitRows, 1);  ///< Each has its own run of units along K.
static_assert(!kPromotes || kInGroups || smm_packing_is_int4(kPacking) || kBBits == 16 || kTileK == SMM_HOPPER_SCALE_K);
static_assert(kAScaleType != SMM_TYPE_F32 || kTileK <= SMM_HOPPER_SCALE_K);
static_assert(!kByteScales || kUnitBands * kUnitRows % kTileN == 0);

template <int kValue>
struct Constant {
    static constexpr int value = kValue;
};

/// Calls `function` with `count`, which lies in kLeast..kMost, as a Constant.
template <int kLeast, int kMost, typename Function>
static __device__ __forceinline__ void smm_with_constant(int count, Function function) {
    if constexpr (kLeast == kMost) {
        function(Constant<kMost>{});
    } else if (count == kMost) {
        function(Constant<kMost>{});
    } else {
        smm_with_constant<kLeast, kMost - 1>(count, function);
    }
}

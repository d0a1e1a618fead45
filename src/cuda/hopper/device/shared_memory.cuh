// A block's shared memory, and the rings through which its warps hand each other tiles and stages.
#pragma once

#include "cuda/device/ptx/barrier.cuh"
#include "cuda/device/ptx/shared.cuh"
#include "cuda/device/warp.cuh"
#include "cuda/hopper/device/variant.cuh"

/// A block's part of a tile. No rows means that there is no more.
struct alignas(16) Work {
    int32_t rows;
    int32_t steps;
    int32_t group;
    int32_t column;
    int32_t row;
    int32_t k;
    union {
        int32_t first_scale;  ///< Where TMA copies A's scales, the place of the first in its 16 bytes.
        int32_t kept_rows;    ///< With kCanRoute, a bit for each row that is stored. They lie together in D.
    };
    /// The first row that the consumers write. Those before it are TMA's, which takes whole parts and parts that the
    /// end of D cuts short, or else the tile's above. Where A is a layer's tokens it is minus the tile's first token.
    int32_t first_own_row;
};

static __device__ __forceinline__ int smm_first_row_of_a(const smm_hopper_params &params, const Work &work) {
    return smm_routing_of(params) == SMM_ROUTING_FROM_TOKENS ? -work.first_own_row : work.row;
}

/// Whether the consumers write this row of the tile.
static __device__ __forceinline__ bool smm_is_own_row(const Work &work, int row) {
    return row >= work.first_own_row && (kCanRoute ? (work.kept_rows >> row & 1) != 0 : row < work.rows);
}

/// How far below the tile's first row in D it then lies.
static __device__ __forceinline__ int smm_rows_before(const Work &work, int row) {
    return kCanRoute ? __popc(work.kept_rows & ((1 << row) - 1)) : row;
}

static __device__ __forceinline__ int smm_parts_of(int rows) {
    return kParts == 1 ? 1 : static_cast<uint32_t>(rows + kPartRows - 1) / kPartRows;
}

/// The bytes for so many f32 scales of a step. The padding puts an entry of four neighbouring steps in different banks,
/// and leaves room for a bulk copy that starts early.
constexpr int smm_scale_pitch(int entries) {
    return entries <= 8 ? 32 : (entries + 31) / 32 * 128 + 32;
}
constexpr int kAScalePitch = smm_scale_pitch(kAScaleEntries);
constexpr int kUnitBandPitch = kTileK / 64 * kScaleUnitBytes;
constexpr int kBScalePitch = kByteScales ? kUnitBands * kUnitBandPitch : smm_scale_pitch(kMostBScales);

/// Where a 128x4 unit keeps the word of a row.
static __device__ __forceinline__ uint32_t smm_unit_offset(uint32_t row) {
    return row % 32 * 16 + row / 32 % 4 * 4;
}

/// Where a step's scales have the first word of a tile's `row` of B. A narrow tile fills only its own part of a unit.
static __device__ __forceinline__ uint32_t smm_scale_word_offset(uint32_t tile_column, uint32_t row) {
    return smm_unit_offset(kTileN < kUnitRows ? tile_column + row : row) +
           (kUnitBands > 1 ? row / kUnitRows * kUnitBandPitch : 0);
}

/// f32 scales are fetched for this many steps at once, so that each sector is read once or twice whatever the strides.
constexpr int kChunkSteps = 4;

template <int kSlots>
struct RingBarriers {
    uint64_t full[kSlots];
    uint64_t empty[kSlots];

    /// One thread of each consumer warp calls it. A warp sets up barriers one at a time, slowly, so they share them.
    __device__ __forceinline__ void init(int warp, uint32_t writers, uint32_t readers) {
#pragma unroll
        for (int first = 0; first < kSlots; first += kConsumerWarps) {
            if (first + warp < kSlots) {
                smm_mbarrier_init(smm_shared_address(&full[first + warp]), writers);
                smm_mbarrier_init(smm_shared_address(&empty[first + warp]), readers);
            }
        }
    }
};

constexpr int kStagingBytes = smm_hopper_staging_bytes(kTileM, kTileN, kTeams, kExtras);
constexpr int kWorkSlots = 8;
constexpr bool kHasRowScales = smm_hopper_has_room_for_row_scales(kLoop, kTileM, kBScaleType);

/// What the epilogue applies to a column, in the order of smm_scale_and_bias().
struct alignas(8) ColumnInputs {
    float scale;
    float bias;
};

template <int kStageBytes>
struct SharedLayout {
    static constexpr int kTurns = kCastsA ? kCastWarps : kTeams;
    static constexpr int kStages = smm_least(kStageBytes / smm_stage_bytes(1), kStagesVary ? 12 : 16) / kTurns * kTurns;
    /// f32 scales arrive up to two chunks before their stage, so they have a longer ring, which shares its barriers.
    static constexpr int kScaleSlots = kScalesInStages                         ? kStages
                                       : !(kHasScales || kCastsA) || kInGroups ? 1
                                       : kStages + 2 * kChunkSteps - 1 <= 16   ? 16
                                                                               : 32;

    unsigned char stages[kStageBytes];  // Each holds B's boxes, then A's.
    unsigned char staging[kStagingBytes];
    unsigned char a_scales[kLoop == SMM_LOOP_FOLD ? 4 : kScaleSlots][kAScalePitch];
    unsigned char b_scales[kScaleSlots][kBScalePitch];
    ColumnInputs column_inputs[kTileN];
    float row_scales[kHasRowScales ? kTileM : 4];
    Work work[kWorkSlots];
    Work guess;  // See smm_guesses_first_work().
    RingBarriers<kStages> stage_ring;
    RingBarriers<kWorkSlots> work_ring;
    RingBarriers<kTeamSize> staged;  // A slot for each consumer's share of the staging buffer.
    RingBarriers<1> inputs;          // For `column_inputs` and `row_scales`.
    uint64_t inbox_full[kTeamWarps];
    uint64_t wide_full[kCastsA ? kStages : 1];                      // For an A that is still to be cast.
    uint64_t stage_free[kGathers && kStagesVary ? kStages : 1];     // For the warps that gather.
    uint32_t stage_starts[kStages];                                 // See StageSpace.
    uint32_t token_masks[kCanRoute ? SMM_MOE_MAX_EXPERTS / 2 : 1];  // See RoutedScheduler.
    uint16_t amaxes[kCastsA ? 2 : 1][kCastsA ? kTileM : 1][kCastsA ? kCastWarps : 2];  // See smm_scan_rows().
    volatile uint32_t sinks[2];  // For values that are loaded only to warm a cache.
    uint32_t loading;            // The preceding kernel has ended. Only a hint, for smm_prefetch_early().
};

template <int kKib = smm_hopper_shared_bytes(kResidents) / 1024 - kStagingBytes / 1024>
constexpr int smm_stage_bytes_that_fit() {
    if constexpr (sizeof(SharedLayout<kKib * 1024>) <= smm_hopper_shared_bytes(kResidents)) {
        return kKib * 1024;
    } else {
        return smm_stage_bytes_that_fit<kKib - 1>();
    }
}

using Shared = SharedLayout<smm_stage_bytes_that_fit()>;
constexpr int kStages = Shared::kStages;  // Each team, and each warp that casts, has its own.
static_assert(kStages >= 2 * kTeams);
static_assert(sizeof Shared::stages >= 3 * smm_stage_bytes(kParts));

static __device__ __forceinline__ Shared &smm_shared() {
    extern __shared__ __align__(1024) unsigned char memory[];
    return *reinterpret_cast<Shared *>(memory);
}

/// One lane arrives at a barrier for its whole warp. racecheck does not see that this covers what the others did.
#ifdef SMM_FOR_RACECHECK
constexpr int kArrivingLanes = 32;
#else
constexpr int kArrivingLanes = 1;
#endif

/// An arrival that covers all that this warp has done.
static __device__ __forceinline__ void smm_arrive_for_warp(uint32_t barrier) {
    __syncwarp();
    if (kArrivingLanes > 1 || smm_lane() == 0) {
        smm_mbarrier_arrive(barrier);
    }
}

/// For a thread that is about to arrive by itself where a warp is counted.
static __device__ __forceinline__ void smm_arrive_for_idle_lanes(uint32_t barrier) {
    for (int lane = 1; lane < kArrivingLanes; lane++) {
        smm_mbarrier_arrive(barrier);
    }
}

/// One warp's place in a ring. It visits every slot in turn, or with a stride, its team's.
template <auto kBarriers>
struct Ring {
    static constexpr uint32_t kSlots = sizeof(smm_shared().*kBarriers) / (2 * sizeof(uint64_t));
    uint32_t slot = 0;
    uint32_t lap = 0;

    /// The place after so many visits.
    static __device__ __forceinline__ Ring after(uint32_t visits) {
        return {visits % kSlots, visits / kSlots % 2};
    }

    __device__ __forceinline__ uint32_t full() const {
        return smm_shared_address((smm_shared().*kBarriers).full) + slot * sizeof(uint64_t);
    }
    __device__ __forceinline__ uint32_t empty() const {
        return full() + kSlots * sizeof(uint64_t);
    }
    __device__ __forceinline__ void wait_full() const {
        smm_mbarrier_wait(full(), lap);
    }
    __device__ __forceinline__ void wait_empty() const {
        smm_mbarrier_wait(empty(), lap ^ 1);
    }
    __device__ __forceinline__ void advance(uint32_t stride = 1) {
        const bool wraps = slot + stride >= kSlots;
        slot = wraps ? (stride == 1 ? 0 : slot + stride - kSlots) : slot + stride;
        lap ^= wraps;
    }
    /// Tells the writer that this whole warp has read the slot, and moves on.
    __device__ __forceinline__ void release() {
        smm_arrive_for_warp(empty());
        advance();
    }
};

using StageRing = Ring<&Shared::stage_ring>;
using WorkRing = Ring<&Shared::work_ring>;

/// Where a stage of varying size starts, given where the one before it ends.
static __device__ __forceinline__ uint32_t smm_next_stage_start(uint32_t end, uint32_t bytes) {
    return end + bytes > sizeof Shared::stages ? 0 : end;
}

/// The named barriers. Each kind of warp waits for the set-up at its own, so that none holds up another.
enum NamedBarrier : uint32_t {
    kLoadersBarrier,  ///< The dealer and the operand warp.
    kHelpersBarrier,  ///< The scale warp, the store warp and any that cast or gather.
    kConsumersBarrier,
    kCastBarrier,
    kGuessBarrier,
    kFirstWarpgroupBarrier,
};

/// Waits until the barriers are set up, in the other block too if it shares this one's stages. Blocks that split K
/// meet later, in smm_add_shares(). Every warp calls it once.
template <NamedBarrier kOwn>
static __device__ __forceinline__ void smm_wait_for_set_up(const smm_hopper_params &params) {
    constexpr uint32_t kWithLoaders = kConsumerThreads + 64;
    constexpr uint32_t kWithHelpers = kWithLoaders + 32 * kFeederWarps;
    if constexpr (kOwn == kConsumersBarrier) {
        smm_barrier_arrive(kLoadersBarrier, kWithLoaders);
        smm_barrier_arrive(kHelpersBarrier, kWithHelpers);
    }
    smm_barrier_sync(kOwn, kOwn == kConsumersBarrier ? kConsumerThreads
                           : kOwn == kLoadersBarrier ? kWithLoaders
                                                     : kWithHelpers);
    if (params.multicast * params.split > 1) {
        smm_cluster_arrive_relaxed();
    }
    if (params.multicast > 1) {
        smm_cluster_wait();
    }
}

/// Copies the next tile and frees its slot. One thread calls it for its warp.
static __device__ __forceinline__ Work smm_take_work(WorkRing &ring) {
    ring.wait_full();
    const Work work = smm_shared().work[ring.slot];
    smm_arrive_for_idle_lanes(ring.empty());
    smm_mbarrier_arrive(ring.empty());
    ring.advance();
    return work;
}

/// Waits for the ring's slot, and reads it so that the compiler knows that the warp's lanes agree.
static __device__ __forceinline__ Work smm_read_work(const WorkRing &ring) {
    ring.wait_full();
    const Work &work = smm_shared().work[ring.slot];
    return {smm_uniform(work.rows),          smm_uniform(work.steps),        smm_uniform(work.group),
            smm_uniform(work.column),        smm_uniform(work.row),          smm_uniform(work.k),
            {smm_uniform(work.first_scale)}, smm_uniform(work.first_own_row)};
}

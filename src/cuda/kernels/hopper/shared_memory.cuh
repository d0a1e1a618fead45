// A block's shared memory, and the three rings through which its warps hand each other tiles, stages and scales.
#pragma once

#include "cuda/kernels/hopper/variant.cuh"
#include "cuda/kernels/ptx/barrier.cuh"
#include "cuda/kernels/ptx/shared.cuh"
#include "cuda/kernels/warp.cuh"

/// A block's part of a tile. No rows means that there is no more.
struct Work {
    int32_t group;
    int32_t row;
    int32_t rows;
    int32_t column;
    int32_t k;
    int32_t steps;
};

static __device__ __forceinline__ int smm_parts_of(int rows) {
    return kParts == 1 ? 1 : (rows + kPartRows - 1) / kPartRows;
}

/// [word][entry]. The padding puts the four words of an entry in different banks.
struct alignas(16) ScaleChunk {
    static constexpr int kAPitch = kAScaleEntries + 8;
    static constexpr int kBPitch = (kBScaleEntries + 3) / 4 * 4 + 8;
    float a[kChunkWords][kAPitch];
    float b[kChunkWords][kBPitch];
};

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

/// Sums wait for the epilogue as rows of f32, padded so that a warp's stores meet no bank twice.
constexpr int kSumsPitch = kTileN + (kSwapped ? 4 : 8);
constexpr int kStagingBytes = smm_most(kTmaStore ? kTileM * kTileN * 2 : 0, smm_least(kTileM, 16) * kSumsPitch * 4);
constexpr int kWorkSlots = 4;

template <int kStageCount>
struct SharedLayout {
    static constexpr int kStages = kStageCount;
    static constexpr int kScaleSlots =
        kHasScales ? (kStages + kChunkSteps - 1) / kChunkSteps + (kTileM < 192 ? 2 : 1) : 1;

    unsigned char stages[kStages][kStageBytes];  // A's boxes, then B's.
    unsigned char staging[kStagingBytes];
    ScaleChunk scales[kScaleSlots];
    Work work[kWorkSlots];
    RingBarriers<kStages> stage_ring;
    RingBarriers<kScaleSlots> scale_ring;
    RingBarriers<kWorkSlots> work_ring;
    volatile uint32_t sink;  // For values that are loaded only to warm a cache.
    volatile bool loading;   // The preceding kernel has ended. Only a hint, for smm_prefetch_early().
};

template <int kStageCount = 16>
constexpr int smm_stages_that_fit() {
    if constexpr (sizeof(SharedLayout<kStageCount>) <= smm_hopper_shared_bytes(kResidents)) {
        return kStageCount;
    } else {
        return smm_stages_that_fit<kStageCount - 1>();
    }
}

using Shared = SharedLayout<smm_stages_that_fit()>;
constexpr int kStages = Shared::kStages;
static_assert(kStages >= 3);

static __device__ __forceinline__ Shared &smm_shared() {
    extern __shared__ __align__(1024) unsigned char memory[];
    return *reinterpret_cast<Shared *>(memory);
}

/// One warp's place in a ring. Every writer and reader visits every slot in turn.
template <auto kBarriers>
struct Ring {
    static constexpr uint32_t kSlots = sizeof(smm_shared().*kBarriers) / (2 * sizeof(uint64_t));
    uint32_t slot = 0;
    uint32_t lap = 0;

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
    __device__ __forceinline__ void advance() {
        slot = slot + 1 == kSlots ? 0 : slot + 1;
        lap ^= slot == 0;
    }
    /// Tells the writer that this whole warp has read the slot, and moves on.
    __device__ __forceinline__ void release() {
        __syncwarp();
        if (smm_lane() == 0) {
            smm_mbarrier_arrive(empty());
        }
        advance();
    }
};

using StageRing = Ring<&Shared::stage_ring>;
using ScaleRing = Ring<&Shared::scale_ring>;
using WorkRing = Ring<&Shared::work_ring>;

static __device__ __forceinline__ uint32_t smm_stage_address(uint32_t slot) {
    return smm_shared_address(smm_shared().stages) + slot * kStageBytes;
}

/// Waits until the barriers are set up, in the other block too if it shares this one's stages. Every warp calls it
/// once.
static __device__ __forceinline__ void smm_wait_for_set_up(const smm_hopper_params &params) {
    smm_bar_sync(0, kThreads);
    if (params.multicast > 1) {
        smm_cluster_arrive_relaxed();
        smm_cluster_wait();
    }
}

/// Waits for the ring's slot. A whole warp calls it.
static __device__ __forceinline__ Work smm_read_work(const WorkRing &ring) {
    ring.wait_full();
    const Work &work = smm_shared().work[ring.slot];
    return {smm_uniform(work.group),  smm_uniform(work.row), smm_uniform(work.rows),
            smm_uniform(work.column), smm_uniform(work.k),   smm_uniform(work.steps)};
}

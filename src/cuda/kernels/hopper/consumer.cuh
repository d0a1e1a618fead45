// What a multiplying warp carries from tile to tile, for the main loops to share.
#pragma once

#include "cuda/kernels/hopper/shared_memory.cuh"
#include "cuda/kernels/ptx/wgmma.cuh"

class Consumer {
  public:
    const int index;  ///< Of the warpgroup, among the consumers.
    StageRing stages;
    ScaleRing chunks;

    __device__ __forceinline__ Consumer(const smm_hopper_params &params, int index)
        : index(index),
          signals_(smm_lane() < params.multicast),
          first_empty_(smm_mapa(StageRing{}.empty(), params.multicast > 1 ? smm_lane() % 2 : smm_cluster_rank())) {}

    /// The first of this thread's two rows, 8 apart, in a slab.
    static __device__ __forceinline__ int slab_row() {
        return threadIdx.x % 128 / 32 * 16 + smm_lane() / 4;
    }

    /// The part of an unswapped tile that a slab is. They alternate, so that a short tile keeps all consumers busy.
    __device__ __forceinline__ int part_of(int slab) const {
        return slab * kConsumers + index;
    }

    /// How many of this consumer's slabs hold rows; if swapped, how many parts do.
    __device__ __forceinline__ int active_count(int rows) const {
        return kSwapped ? smm_parts_of(rows) : (smm_parts_of(rows) + kConsumers - 1 - index) / kConsumers;
    }
    static constexpr int kLeastActive = !kIsFp8 && (kSwapped || kConsumers == 1) ? 1 : 0;
    static constexpr int kMostActive = kSwapped ? kParts : kSlabs;

    /// Frees a stage whose wgmmas have ended, in every block that loads into it.
    __device__ __forceinline__ void release_stage(uint32_t slot) const {
        if (signals_) {
            smm_mbarrier_arrive_cluster(first_empty_ + slot * sizeof(uint64_t));
        }
    }

    /// The descriptor of the place `offset` bytes into the current stage.
    __device__ __forceinline__ uint64_t descriptor(uint32_t offset) const {
        return smm_wgmma_descriptor(stage_tile_ + offset / 16);
    }

    /// The same, moved on by 64 rows for each consumer before this one.
    __device__ __forceinline__ uint64_t own_descriptor(uint32_t offset) const {
        return smm_wgmma_descriptor(stage_tile_ + index * (64 * kBoxBytes / 16) + offset / 16);
    }

    __device__ __forceinline__ void wait_for_stage() const {
        if (!stage_is_full_) {
            stages.wait_full();
        }
    }

    /// Moves on, and returns the slot that was left. A warp takes over 200 clocks to do this and to test the barrier,
    /// so loops call it while wgmmas run, and have next to nothing left to do before they start the next.
    __device__ __forceinline__ uint32_t next_stage() {
        const uint32_t slot = stages.slot;
        stages.advance();
        stage_tile_ = slot + 1 == kStages ? first_tile() : stage_tile_ + kStageBytes / 16;
        stage_is_full_ = smm_mbarrier_test(stages.full(), stages.lap);
        return slot;
    }

    /// Frees the chunk that this warp holds, if any, and waits for the next.
    __device__ __forceinline__ void next_chunk() {
        if constexpr (kHasScales) {
            if (holds_chunk_) {
                chunks.release();
            }
            holds_chunk_ = true;
            chunks.wait_full();
        }
    }

    __device__ __forceinline__ void wait_for_scales(int step) {
        if (static_cast<uint32_t>(step) % kChunkSteps == 0) {
            next_chunk();
        }
    }

    /// Lets the stages of a tile go by in which this consumer has no rows.
    __device__ __forceinline__ void skip(int steps) {
#pragma unroll 1
        for (int step = 0; step < steps; step++) {
            wait_for_stage();
            __syncwarp();
            release_stage(next_stage());
            wait_for_scales(step);
        }
    }

    __device__ __forceinline__ const ScaleChunk &chunk() const {
        return smm_shared().scales[chunks.slot];
    }

  private:
    static __device__ __forceinline__ uint32_t first_tile() {
        return smm_wgmma_tile(smm_stage_address(0), kTileK * kBoxBytes);
    }

    uint32_t stage_tile_ = first_tile();
    bool stage_is_full_ = false;
    bool holds_chunk_ = false;
    const bool signals_;
    const uint32_t first_empty_;
};

/// The bytes of K that one wgmma takes.
constexpr int kWgmmaBytes = 32;

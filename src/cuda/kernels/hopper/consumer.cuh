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

    /// Calls `function` with the Constant count of this consumer's slabs that hold rows, or of parts if swapped.
    template <typename Function>
    __device__ __forceinline__ void with_active_count(int rows, Function function) const {
        if constexpr (kSwapped || kConsumers == 1) {
            smm_with_constant<1, kParts>(smm_parts_of(rows), function);
        } else {
            smm_with_constant<0, kSlabs>((smm_parts_of(rows) + kConsumers - 1 - index) / kConsumers, function);
        }
    }

    /// Frees a stage whose wgmmas have ended, in every block that loads into it.
    __device__ __forceinline__ void release_stage(uint32_t slot) const {
        if (signals_) {
            smm_mbarrier_arrive_cluster(first_empty_ + slot * sizeof(uint64_t));
        }
    }

    /// Waits for the stage of a step, and for the scales if it opens a chunk.
    __device__ __forceinline__ void begin_step(int step) const {
        if (kHasScales && step % kChunkSteps == 0) {
            chunks.wait_full();
        }
        stages.wait_full();
    }

    __device__ __forceinline__ void end_step(int step, int steps) {
        stages.advance();
        if (kHasScales && ((step + 1) % kChunkSteps == 0 || step + 1 == steps)) {
            chunks.release();
        }
    }

    /// Lets the stages of a tile go by in which this consumer has no rows.
    __device__ __forceinline__ void skip(int steps) {
#pragma unroll 1
        for (int step = 0; step < steps; step++) {
            begin_step(step);
            __syncwarp();
            release_stage(stages.slot);
            end_step(step, steps);
        }
    }

    __device__ __forceinline__ const ScaleChunk &chunk() const {
        return smm_shared().scales[chunks.slot];
    }

  private:
    const bool signals_;
    const uint32_t first_empty_;
};

/// The descriptor's step to the next 32 bytes of a K-major tile.
constexpr int kNextK = 32 / 16;

// What a multiplying warp carries from tile to tile, for the main loops to share.
#pragma once

#include "cuda/device/ptx/wgmma.cuh"
#include "cuda/hopper/device/scale_ring.cuh"

class Consumer {
  public:
    const int warp;   ///< In its warpgroup. It holds 16 rows of each slab.
    const int index;  ///< Of the warpgroup, in its team.
    const int team;
    const int slab_row;  ///< The first of this thread's two rows, 8 apart, in a slab.
    ScaleRing scales;

    __device__ __forceinline__ Consumer(const smm_hopper_params &params, uint32_t block_warp)
        : warp(block_warp % 4),
          index(kTeams == 1 ? block_warp / 4 : block_warp / 4 % kTeamSize),
          team(kTeams == 1 ? 0 : block_warp / 4 / kTeamSize),
          slab_row(smm_kept(warp * 16 + smm_lane() / 4)),
          scales(params, team),
          stages_{static_cast<uint32_t>(team)},
          first_descriptor_(kept_descriptor(0)),
          own_first_descriptor_(kept_descriptor(index * 64 * kBoxBytes)),
          signals_(smm_kept<int>(smm_lane() < params.multicast)),
          first_empty_(smm_mapa(StageRing{}.empty(), params.multicast > 1 ? smm_lane() % 2 : smm_cluster_rank())) {}

    /// The part of an unswapped tile that a slab is. They alternate, so that a short tile keeps all consumers busy.
    __device__ __forceinline__ int part_of(int slab) const {
        return slab * kTeamSize + index;
    }

    /// How many of this consumer's slabs hold rows; if swapped, how many parts do.
    __device__ __forceinline__ int active_count(int rows) const {
        return kSwapped ? smm_parts_of(rows) : (smm_parts_of(rows) + kTeamSize - 1 - index) / kTeamSize;
    }
    static constexpr int kLeastActive = kSwapped || kTeamSize == 1 ? 1 : 0;
    static constexpr int kMostActive = kSwapped ? kParts : kSlabs;

    /// How many of a tile's steps are this team's. With more than one team, a block has only one tile.
    __device__ __forceinline__ int own_steps(int steps) const {
        return (steps + kTeams - 1 - team) / kTeams;
    }

    __device__ __forceinline__ uint32_t slot() const {
        return stages_.slot;
    }

    __device__ __forceinline__ void wait_for_stage() const {
        stages_.wait_full();
    }

    /// The same where stages vary, for one of `bytes`.
    __device__ __forceinline__ void wait_for_stage(uint32_t bytes) {
        start_ = smm_next_stage_start(end_, bytes);
        end_ = start_ + bytes;
        wait_for_stage();
    }

    __device__ __forceinline__ uint32_t stage_start() const {
        return kStagesVary ? start_ : slot() * smm_stage_bytes(kParts);
    }

    /// Moves on, and returns the slot that was left.
    __device__ __forceinline__ uint32_t next_stage() {
        const uint32_t left = slot();
        stages_.advance(kTeams);
        scales.advance(kTeams);
        return left;
    }

    /// Frees a stage whose wgmmas have ended and whose scales have been read, in every block that loads into it.
    __device__ __forceinline__ void release_stage(uint32_t slot) const {
        if constexpr (kArrivingLanes > 1) {
            const uint32_t signals = __ballot_sync(kAllLanes, signals_);
            for (int block = 0; block < __popc(signals); block++) {
                smm_mbarrier_arrive_cluster(__shfl_sync(kAllLanes, first_empty_, block) + slot * sizeof(uint64_t));
            }
        } else if (signals_) {
            smm_mbarrier_arrive_cluster(first_empty_ + slot * sizeof(uint64_t));
        }
    }

    /// The descriptor of the place `offset` bytes into the current stage.
    __device__ __forceinline__ uint64_t descriptor(uint32_t offset) const {
        return stage_descriptor(first_descriptor_) + offset / 16;
    }

    /// The same, moved on by 64 rows for each consumer before this one.
    __device__ __forceinline__ uint64_t own_descriptor(uint32_t offset) const {
        return stage_descriptor(own_first_descriptor_) + offset / 16;
    }

    /// Lets the stages of a tile go by in which this consumer has no rows.
    __device__ __forceinline__ void skip(int steps) {
#pragma unroll 1
        for (int step = 0; step < steps; step++) {
            wait_for_stage();
            __syncwarp();
            release_stage(next_stage());
        }
    }

    /// Waits for the other warps of the warpgroup.
    __device__ __forceinline__ void meet() const {
        smm_bar_sync(barrier(), 128);
    }

    /// The same, and returns whether `condition` held in all their threads.
    __device__ __forceinline__ bool all(bool condition) const {
        // The vote changes nothing, but tells the compiler that the lanes agree.
        return __all_sync(kAllLanes, smm_bar_all(barrier(), 128, condition));
    }

  private:
    __device__ __forceinline__ uint32_t barrier() const {
        return kFirstWarpgroupBarrier + team * kTeamSize + index;
    }

    /// If the compiler knew its upper half, it would spend an instruction on that for each operand of each wgmma.
    static __device__ __forceinline__ uint64_t kept_descriptor(uint32_t offset) {
        const uint64_t descriptor =
            smm_wgmma_descriptor(smm_shared_address(smm_shared().stages) + offset, kTileK * kBoxBytes);
        return smm_uniform(descriptor + (uint64_t{threadIdx.x % 32} << 32));  // Lane 0 adds nothing.
    }

    __device__ __forceinline__ uint64_t stage_descriptor(uint64_t first) const {
        return first + (kStagesVary ? start_ / 16 : uint64_t{slot()} * (smm_stage_bytes(kParts) / 16));
    }

    StageRing stages_;
    uint32_t start_ = 0;
    uint32_t end_ = 0;
    const uint64_t first_descriptor_;
    const uint64_t own_first_descriptor_;
    const bool signals_;
    const uint32_t first_empty_;
};

/// The bytes of K that one wgmma takes.
constexpr int kWgmmaBytes = 32;

// How the scale warp copies f32 scales of A that have the slot of their stage, and are released with it.
#pragma once

#include "cuda/hopper/device/scale_ring.cuh"

/// Starts the copy for a tile's step, whose stage is empty. The warp has yet to arrive at that stage's barrier.
static __device__ __forceinline__ void smm_copy_a_scales(const smm_hopper_params &params, const Work &work, int step,
                                                         uint32_t slot) {
    constexpr int kStepsInWord = smm_most(SMM_HOPPER_SCALE_K / kTileK, 1);
    const smm_scale_words &a = params.a_scales;
    const uint32_t word = static_cast<uint32_t>(work.k) / SMM_HOPPER_SCALE_K + step / kStepsInWord;
    const unsigned char *start = a.data + work.group * a.group_stride + word * a.word_stride;
#pragma unroll
    for (int first = 0; first < kTileM; first += 32) {
        const int row = first + smm_lane();
        smm_cp_async_word_if(row < work.rows, smm_shared_address(smm_shared().a_scales[slot]) + 4 * row,
                             start + ((smm_first_row_of_a(params, work) + row) >> a.row_shift) * a.row_stride);
    }
}

/// One tile's, where B has none.
class ScalesOfA {
  public:
    __device__ __forceinline__ ScalesOfA(const smm_hopper_params &params, const Work &work)
        : params_(params), work_(work) {}

    __device__ __forceinline__ void prefetch() const {}

    __device__ __forceinline__ void load(StageRing &stages, ScaleRing &) const {
#pragma unroll 1
        for (int step = 0; step < work_.steps; step++, stages.advance()) {
            stages.wait_empty();
            smm_copy_a_scales(params_, work_, step, stages.slot);
            smm_cp_async_hold_mbarrier(stages.full());
            smm_arrive_for_warp(stages.full());
        }
    }

  private:
    const smm_hopper_params &params_;
    const Work &work_;
};

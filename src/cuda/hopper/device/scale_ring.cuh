// Where a step's f32 scales lie in shared memory, for the warp that writes them and those that read them.
#pragma once

#include "cuda/hopper/device/shared_memory.cuh"

/// Only an unswapped FP8 loop reads A's scales one at a time, and so from wherever TMA has put them.
constexpr bool kHasScaleRoutes = kLoop == SMM_LOOP_FP8 && kHasScales;

class ScaleRing {
  public:
    __device__ __forceinline__ ScaleRing(const smm_hopper_params &params, uint32_t first_step)
        : by_chunks_(kHasScaleRoutes && params.a_scale_route == SMM_SCALES_BY_CHUNKS),
          slot_mask_(smm_uniform(Shared::kScaleSlots - (by_chunks_ ? kChunkSteps : 1))),
          shift_step_(smm_uniform(params.a_scale_route == SMM_SCALES_BY_WORDS ? 0 : params.a_scales.word_stride)),
          steps_(first_step) {}

    /// The bytes from one row's scale of A to the next. A chunk keeps the four steps of a row together.
    __device__ __forceinline__ uint32_t row_bytes() const {
        return by_chunks_ ? 4 * kChunkSteps : 4;
    }

    /// Only a block's first tile can start inside a chunk.
    __device__ __forceinline__ void start(const Work &work) {
        if constexpr (kHasScaleRoutes) {
            shift_ = 4 * work.first_scale;
            steps_ += by_chunks_ ? work.first_scale : 0;
        }
    }

    __device__ __forceinline__ void advance(uint32_t steps) {
        steps_ += steps;
        shift_ += steps * shift_step_;
    }

    __device__ __forceinline__ uint32_t slot(uint32_t ahead = 0) const {
        return (steps_ + ahead) % Shared::kScaleSlots;
    }

    /// The bytes by which TMA's copy starts ahead of this step's first scale of A.
    __device__ __forceinline__ uint32_t shift() const {
        return kHasScaleRoutes ? shift_ % 16 : 0;
    }

    __device__ __forceinline__ const unsigned char *of_a() const {
        return smm_shared().a_scales[kHasScaleRoutes ? steps_ & slot_mask_ : slot()] + shift();
    }

    __device__ __forceinline__ const float *of_b() const {
        return reinterpret_cast<const float *>(smm_shared().b_scales[slot()]);
    }

  private:
    const bool by_chunks_;
    const uint32_t slot_mask_;
    const uint32_t shift_step_;
    uint32_t steps_;
    uint32_t shift_ = 0;
};

/// With kScalesInStages, the scale of the row of A that a swapped consumer's sum number `i` belongs to.
static __device__ __forceinline__ float smm_a_scale_of_sum(uint32_t slot, int i) {
    const float2 pair = reinterpret_cast<const float2 *>(smm_shared().a_scales[slot])[i / 4 * 4 + smm_lane() % 4];
    return i % 2 == 0 ? pair.x : pair.y;
}

/// The stored row of B that a column of the tile grid comes from.
static __device__ __forceinline__ uint32_t smm_b_scale_row(const smm_hopper_params &params, int column) {
    return smm_stored_row(params.b_scales.row_order, smm_true_column(params.epilogue.half_n, column));
}

/// Which of a step's f32 scales of B a swapped tile's column has.
static __device__ __forceinline__ int smm_b_scale_entry(const smm_hopper_params &params, int column) {
    const smm_scale_words &scales = params.b_scales;
    return (column >> scales.entry_shift << scales.pair_shift) + (column & scales.pair_shift);
}

// How the scale warp copies one-byte scales.
#pragma once

#include "cuda/device/ptx/tma.cuh"
#include "cuda/hopper/device/load_stage_scales.cuh"

/// One tile's one-byte scales, which arrive as 128x4 units whatever their layout.
class ByteScales {
  public:
    __device__ __forceinline__ ByteScales(const smm_hopper_params &params, const Work &work)
        : params_(params),
          source_(params.b_scales),
          work_(work),
          group_(source_.data + work.group * source_.group_stride) {}

    __device__ __forceinline__ void prefetch() const {
        const int words = first_word(min(work_.steps, params_.early_steps)) - first_word(0);
        const int whole_words = min(words, source_.row_bytes / 4 - first_word(0));
        if (source_.in_bulk && whole_words > 0 && smm_elect_one()) {
#pragma unroll
            for (int band = 0; band < kUnitBands; band++) {
                smm_bulk_prefetch(group_ + band_start(band) + first_word(0) * kScaleUnitBytes,
                                  whole_words * kScaleUnitBytes);
            }
        }
    }

    __device__ __forceinline__ void load(StageRing &stages, ScaleRing &) const {
        const int words = max(kTileK / 64 >> source_.k_shift, 1);
        const int whole_steps = ((source_.row_bytes / 4 << (6 + source_.k_shift)) - work_.k) / kTileK;
        const int bulk_steps = source_.in_bulk ? min(max(whole_steps, 0), work_.steps) : 0;
        int step = 0;
#pragma unroll 1
        for (; step < bulk_steps; step++, stages.advance()) {
            stages.wait_empty();
            if constexpr (kAScaleType == SMM_TYPE_F32) {
                smm_copy_a_scales(params_, work_, step, stages.slot);
                smm_cp_async_hold_mbarrier(stages.full());
                __syncwarp();
            }
            if (smm_elect_one()) {
#pragma unroll
                for (int band = 0; band < kUnitBands; band++) {
                    smm_bulk_load(smm_shared_address(smm_shared().b_scales[stages.slot]) + band * kUnitBandPitch,
                                  group_ + band_start(band) + static_cast<uint32_t>(first_word(step) * kScaleUnitBytes),
                                  words * kScaleUnitBytes, stages.full());
                }
                smm_arrive_for_idle_lanes(stages.full());
                smm_mbarrier_arrive_expect_tx(stages.full(), kUnitBands * words * kScaleUnitBytes);
            }
            __syncwarp();
        }
        if (step == work_.steps) {
            return;
        }
        uint32_t row_starts[kTileN / 32];
        find_rows(row_starts);
#pragma unroll 1
        for (; step < work_.steps; step++, stages.advance()) {
            stages.wait_empty();
            if constexpr (kAScaleType == SMM_TYPE_F32) {
                smm_copy_a_scales(params_, work_, step, stages.slot);
            }
            copy_words(smm_shared_address(smm_shared().b_scales[stages.slot]), row_starts, first_word(step), words);
            smm_cp_async_hold_mbarrier(stages.full());
            smm_arrive_for_warp(stages.full());
        }
    }

  private:
    __device__ __forceinline__ int first_word(int step) const {
        return (work_.k + step * kTileK) >> (6 + source_.k_shift);
    }

    /// The last band of a tile may have no columns, and so may all of a block that multicasts.
    __device__ __forceinline__ uint32_t band_start(int band) const {
        return min(work_.column + band * kUnitRows, params_.epilogue.n - 1) / uint32_t{kUnitRows} * source_.row_stride;
    }

    /// Where the scales of this lane's rows start. A lone warp has no time to work that out in each step.
    __device__ __forceinline__ void find_rows(uint32_t (&starts)[kTileN / 32]) const {
#pragma unroll
        for (int i = 0; i < kTileN / 32; i++) {
            const uint32_t row =
                smm_b_scale_row(params_, min(work_.column + 32 * i + smm_lane(), params_.epilogue.n - 1));
            starts[i] = smm_kept(source_.tiled ? row / 128 * source_.row_stride + smm_unit_offset(row)
                                               : row * source_.row_stride);
        }
    }

    /// Padding may hold NaN, which would spoil the zeros that TMA puts past K, so it is replaced by zeros.
    __device__ __forceinline__ void copy_words(uint32_t slot, const uint32_t (&row_starts)[kTileN / 32], int first,
                                               int words) const {
        const uint32_t target = slot + smm_scale_word_offset(work_.column, smm_lane());
#pragma unroll 1
        for (int word = 0; word < words; word++) {
            const int bytes = min(max(source_.row_bytes - 4 * (first + word), 0), 4);
            const unsigned char *column = group_ + (bytes == 0 ? 0 : (first + word) * source_.word_stride);
#pragma unroll
            for (int i = 0; i < kTileN / 32; i++) {
                smm_cp_async_word(target + smm_scale_word_offset(0, 32 * i) + word * kScaleUnitBytes,
                                  column + row_starts[i], bytes);
            }
        }
    }

    const smm_hopper_params &params_;
    const smm_scale_words &source_;
    const Work &work_;
    const unsigned char *const group_;
};

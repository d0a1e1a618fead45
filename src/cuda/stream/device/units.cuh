// The scales and zero points of integer weights. They come in types and at addresses that cp.async does not take, so
// they pass through registers, and reach their stage a turn after they were asked for.
#pragma once

#include "cuda/device/epilogue.cuh"
#include "cuda/stream/device/pieces.cuh"

/// Lane r looks after row r of the tile. For each unit, a stage gets what its sums are multiplied by, and then the
/// addend that decodes it.
class UnitLoader {
    static_assert(!kHasIntegers || kTileN == 32);
    static constexpr int kUnits = kStepK / kUnitK;

  public:
    __device__ __forceinline__ void aim(const smm_stream_params &params, int group, uint32_t row, uint32_t step) {
        const smm_stream_scales &scales = params.b.scales;
        const smm_stream_integers &integers = params.integers;
        scales_ = scales.data + group * scales.group_stride + (row >> scales.band_shift) * scales.band_stride;
        zero_points_ = integers.zero_points + group * integers.group_stride + row * integers.row_stride;
        k_ = step * kStepK;
    }

    /// Starts the present step's loads, and moves on by `steps`. Past K, a scale is zero.
    __device__ __forceinline__ void fetch(const smm_stream_params &params, uint32_t steps) {
        // Of two predicated loads into one register, the second would wait for the first.
        if (params.integers.scale_type == SMM_TYPE_F32) {
            load<uint32_t>(params);
        } else {
            load<uint16_t>(params);
        }
        k_ += steps * kStepK;
    }

    /// Stores what was fetched last. `stage` is a shared-memory address.
    __device__ __forceinline__ void store(const smm_stream_params &params, uint32_t stage) const {
#pragma unroll
        for (int unit = 0; unit < kUnits; unit++) {
            const float scale = smm_widen(params.integers.scale_type, scale_codes_[unit]) * Integers::kFactor;
            smm_at_shared<uint2>(stage + kStage.b_scales + (smm_lane() * kUnits + unit) * SMM_STREAM_UNIT_BYTES) = {
                __float_as_uint(scale), Integers::prepare_zero_point(static_cast<int>(zero_point_codes_[unit]))};
        }
    }

  private:
    template <typename ScaleCode>
    __device__ __forceinline__ void load(const smm_stream_params &params) {
        const smm_stream_integers &integers = params.integers;
#pragma unroll
        for (int unit = 0; unit < kUnits; unit++) {
            const uint32_t k = k_ + unit * kUnitK;
            const uint32_t block = k >> integers.block_shift;
            const bool exists = k < params.schedule.k;
            const char *scale = scales_ + block * params.b.scales.word_stride;
            scale_codes_[unit] = zero_point_codes_[unit] = 0;
            smm_load_global_if<ScaleCode>(exists, scale, scale_codes_[unit]);
            smm_load_global_if<int8_t>(exists && integers.zero_points != nullptr,
                                       zero_points_ + block * integers.block_stride, zero_point_codes_[unit]);
        }
    }

    const char *scales_;
    const int8_t *zero_points_;
    uint32_t k_;
    uint32_t scale_codes_[kUnits] = {};
    uint32_t zero_point_codes_[kUnits] = {};
};

// The scales and zero points of an integer B, for one step of a lane's four rows.
//
// They may lie at any strides and are too narrow for cp.async, so they come through registers, a step early. The four
// lanes that have the same rows each fetch those of one run of 32, and hand them round.
#pragma once

#include "cuda/portable/device/loader.cuh"

constexpr int kRunK = 32;
constexpr int kStepRuns = kStepK / kRunK;
constexpr int kLaneRows = 2 * kFragmentsN;

/// kGroupK is 64, 32 or 16, and divides B's blocks. `Decoder` is an IntegerDecoder.
template <typename Decoder, int kGroupK>
class GroupScales {
  public:
    static constexpr int kRunGroups = kGroupK < kRunK ? 2 : 1;

    __device__ __forceinline__ GroupScales(const smm_portable_params &params, const smm_tile &tile)
        : b_(params.b), tile_(tile) {
#pragma unroll
        for (int i = 0; i < kLaneRows; i++) {
            rows_[i] = smm_b_row(params, tile, smm_lane_b_row(i / 2, i % 2));
        }
    }

    /// Past the end of K it takes the last block's, which meet only zeros of A.
    __device__ __forceinline__ void fetch(uint32_t step) {
        const smm_scales &layout = b_.layout.scales;
        const bool is_16_bit = smm_type_is_in(layout.type, SMM_TYPES_16_BIT);
        const int shift = is_16_bit ? 1 : 2;
        const char *scales = layout.type == SMM_TYPE_NONE ? reinterpret_cast<const char *>(&smm_unit_scale) : b_.scales;
#pragma unroll
        for (int group = 0; group < kRunGroups; group++) {
            const uint32_t k = step * kStepK + smm_lane() % 4 * kRunK + group * kGroupK;
            const uint32_t block = min(k / static_cast<uint32_t>(layout.block_k), b_.k_blocks - 1U);
            const char *column = scales + ((tile_.group * layout.group_stride + block * layout.k_stride) << shift);
            const char *zeros = reinterpret_cast<const char *>(smm_tile_zero_point(b_, tile_, 0, block));
#pragma unroll
            for (int i = 0; i < kLaneRows; i++) {
                const char *scale = smm_mad_wide(rows_[i], static_cast<uint32_t>(layout.row_stride) << shift, column);
                codes_[group][i] = is_16_bit ? __ldca(reinterpret_cast<const uint16_t *>(scale))
                                             : __ldca(reinterpret_cast<const uint32_t *>(scale));
                const char *zero = smm_mad_wide(rows_[i], b_.zero_points_layout.row_stride, zeros);
                zero_points_[group][i] = b_.zero_points != nullptr ? __ldca(reinterpret_cast<const int8_t *>(zero)) : 0;
            }
        }
    }

    /// Makes current what was fetched.
    __device__ __forceinline__ void advance() {
        const smm_type type = b_.layout.scales.type;
#pragma unroll
        for (int i = 0; i < kLaneRows; i++) {
#pragma unroll
            for (int group = 0; group < kRunGroups; group++) {
                const uint32_t code = codes_[group][i];
                const float wide = __uint_as_float(code << (type == SMM_TYPE_BF16 ? 16 : 0));
                scales_[group][i] = (type == SMM_TYPE_F16 ? smm_cvt_f32_f16(code) : wide) * Decoder::kFactor;
                const uint32_t addend = Decoder::prepare_zero_point(zero_points_[group][i]);
                addends_[i] = group == 0 ? addend : __byte_perm(addends_[i], addend, 0x5410);
            }
        }
    }

    /// What the sums of a group within a run are multiplied by. The whole warp calls it, and the next.
    __device__ __forceinline__ float scale(int run, int group, int row) const {
        return __shfl_sync(kAllLanes, scales_[group][row], run, kStepRuns);
    }

    /// For the lane's own eight elements of a run.
    __device__ __forceinline__ uint32_t addend(int run, int row) const {
        const uint32_t addends = __shfl_sync(kAllLanes, addends_[row], run, kStepRuns);
        return kRunGroups == 1 ? addends : __byte_perm(addends, 0, smm_lane() % 4 < 2 ? 0x1010 : 0x3232);
    }

  private:
    const smm_portable_operand &b_;
    const smm_tile &tile_;
    uint32_t rows_[kLaneRows];
    uint32_t codes_[kRunGroups][kLaneRows];
    int zero_points_[kRunGroups][kLaneRows];
    float scales_[kRunGroups][kLaneRows];
    uint32_t addends_[kLaneRows];  // With two groups to a run, one in each half.
};

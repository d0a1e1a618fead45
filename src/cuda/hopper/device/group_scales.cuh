// The scales and zero points of integer weights. They come in several types and at any alignment, which no bulk copy
// takes, so the consumers read them from global memory, ahead of need. The scale warp has brought them into L2.
//
// K goes by in units of kUnitK, of which a group has one or more.
#pragma once

#include "cuda/device/decode/integer.cuh"
#include "cuda/device/epilogue.cuh"
#include "cuda/hopper/device/consumer.cuh"
#include "cuda/hopper/device/load_stage_scales.cuh"

constexpr int kUnitK = kInGroups ? smm_hopper_traits_of(kLoop).unit_k : kTileK;
constexpr int kStepUnits = kTileK / kUnitK;
using Integers =
    IntegerDecoder<kBBits == 4 ? SMM_TYPE_I4 : SMM_TYPE_I8, kAType == SMM_TYPE_F16 ? SMM_TYPE_F16 : SMM_TYPE_BF16>;

/// Where the scales and zero points of one row of B lie.
class GroupRow {
  public:
    __device__ __forceinline__ GroupRow(const smm_hopper_params &params, int column) {
        const uint32_t row = smm_b_scale_row(params, min(column, params.epilogue.n - 1));
        scales_ = (row >> params.b_scales.row_shift) * params.b_scales.row_stride;
        zero_points_ = row * params.groups.row_stride;
    }

    static __device__ __forceinline__ uint32_t block_of(const smm_hopper_params &params, uint32_t unit) {
        return __umulhi(2 * unit, params.groups.units_reciprocal);
    }

    __device__ __forceinline__ const void *scale(const smm_hopper_params &params, int group, uint32_t block) const {
        const smm_scale_words &scales = params.b_scales;
        return scales.data + group * scales.group_stride + (scales_ + block * scales.word_stride);
    }

    __device__ __forceinline__ const int8_t *zero_point(const smm_hopper_params &params, int group,
                                                        uint32_t block) const {
        const smm_integer_groups &groups = params.groups;
        return groups.zero_points + group * groups.group_stride + (zero_points_ + block * groups.block_stride);
    }

  private:
    uint32_t scales_;
    uint32_t zero_points_;
};

/// For a thread's two rows in one unit.
struct UnitScales {
    float of_rows[2];  ///< What the unit's sums are multiplied by.
    uint32_t addends;  ///< For Integers::decode(), with a row in each half.
};

/// The four lanes that share two rows each read one of four units, and pass them round.
class GroupScales {
  public:
    __device__ __forceinline__ GroupScales(const smm_hopper_params &params, const Consumer &consumer, const Work &work)
        : params_(params),
          group_(work.group),
          k_end_(work.steps > 0 ? params.schedule.k : 0),
          rows_{{params, work.column + consumer.index * 64 + consumer.slab_row},
                {params, work.column + consumer.index * 64 + consumer.slab_row + 8}},
          unit_(work.k / kUnitK + (consumer.team + smm_lane() % 4 / kStepUnits * kTeams) * kStepUnits +
                smm_lane() % 4 % kStepUnits) {
        fetch(0);
    }

    /// Those of this consumer's next unit, which is number `unit` of its step number `step`.
    __device__ __forceinline__ UnitScales take(uint32_t step, int unit) {
        const uint32_t lane = (step * kStepUnits + unit) % 4;
        if (lane == 0) {
#pragma unroll
            for (int i = 0; i < 2; i++) {
                own_.of_rows[i] = smm_widen(params_.groups.scale_type, codes_[i]) * Integers::kFactor;
            }
            own_.addends = __byte_perm(Integers::prepare_zero_point(zero_points_[0]),
                                       Integers::prepare_zero_point(zero_points_[1]), 0x5410);
            // The other teams' steps lie between this one's.
            fetch(kStepUnits <= 4 ? 4 * kTeams : unit + 4 < kStepUnits ? 4 : 4 + (kTeams - 1) * kStepUnits);
        }
        return {{__shfl_sync(kAllLanes, own_.of_rows[0], lane, 4), __shfl_sync(kAllLanes, own_.of_rows[1], lane, 4)},
                __shfl_sync(kAllLanes, own_.addends, lane, 4)};
    }

  private:
    __device__ __forceinline__ void fetch(uint32_t advance) {
        unit_ += advance;
        const bool exists = unit_ * kUnitK < k_end_;
        const bool has_scale = exists && params_.b_scales.data != nullptr;
        const bool is_wide = params_.groups.scale_type == SMM_TYPE_F32;
        const uint32_t block = GroupRow::block_of(params_, unit_);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const void *scale = rows_[i].scale(params_, group_, block);
            codes_[i] = __float_as_uint(1.0F);  // As 16 bits it is zero. Either is right past K, where A is zero.
            zero_points_[i] = 0;
            smm_load_global_if<uint32_t>(has_scale && is_wide, scale, codes_[i]);
            smm_load_global_if<uint16_t>(has_scale && !is_wide, scale, codes_[i]);
            smm_load_global_if<int8_t>(exists && params_.groups.zero_points != nullptr,
                                       rows_[i].zero_point(params_, group_, block), zero_points_[i]);
        }
    }

    const smm_hopper_params &params_;
    const int group_;
    const uint32_t k_end_;  ///< A tile with no steps may have no group either.
    const GroupRow rows_[2];
    uint32_t unit_;  ///< This lane's, of the four that are on their way.
    uint32_t codes_[2];
    uint32_t zero_points_[2];
    UnitScales own_ = {};
};

/// What the scale warp does for one tile. It goes round the stage ring to keep pace with the weights, and to
/// copy any scales of A.
class GroupPrefetcher {
  public:
    __device__ __forceinline__ GroupPrefetcher(const smm_hopper_params &params, const Work &work)
        : params_(params), work_(work) {}

    __device__ __forceinline__ void prefetch() const {
#pragma unroll 1
        for (int unit = 0; unit < kLeadUnits; unit += kSectorUnits) {
            prefetch_unit(unit);
        }
    }

    __device__ __forceinline__ void load(StageRing &stages, ScaleRing &) const {
        prefetch();
#pragma unroll 1
        for (int step = 0; step < work_.steps; step++, stages.advance()) {
            stages.wait_empty();
            if constexpr (kScalesInStages) {
                smm_copy_a_scales(params_, work_, step, stages.slot);
                smm_cp_async_hold_mbarrier(stages.full());
            }
            smm_arrive_for_warp(stages.full());
            if (step % (kSectorUnits / kStepUnits) == 0) {
                prefetch_unit(step * kStepUnits + kLeadUnits);
            }
        }
    }

  private:
    static constexpr int kSectorUnits = 16;
    static constexpr int kLeadUnits = 2 * kSectorUnits;

    __device__ __forceinline__ void prefetch_unit(int in_tile) const {
        const uint32_t unit = work_.k / kUnitK + in_tile;
        if (in_tile >= work_.steps * kStepUnits || unit * kUnitK >= static_cast<uint32_t>(params_.schedule.k)) {
            return;
        }
        const uint32_t block = GroupRow::block_of(params_, unit);
#pragma unroll 1
        for (int column = smm_lane(); column < kTileN; column += 32) {
            const GroupRow row(params_, work_.column + column);
            smm_prefetch_l2_if(params_.b_scales.data != nullptr, row.scale(params_, work_.group, block));
            smm_prefetch_l2_if(params_.groups.zero_points != nullptr, row.zero_point(params_, work_.group, block));
        }
    }

    const smm_hopper_params &params_;
    const Work &work_;
};

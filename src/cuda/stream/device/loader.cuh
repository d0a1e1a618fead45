// Fetches a warp's steps of one tile: both operands and their scales.
#pragma once

#include "cuda/stream/device/copier.cuh"
#include "cuda/stream/device/variant.cuh"

class TileLoader {
    using CopierOfA = StepCopier<kA, kTileM, kStepK>;
    using CopierOfB = StepCopier<kB, kTileN, kStepK>;
    static_assert(kTileM <= 32 && kTileN <= 32, "each row is looked up by one lane");

  public:
    __device__ __forceinline__ explicit TileLoader(const smm_stream_params &params) : params_(params) {}

    /// Turns to a step of a tile. Past an edge the last row repeats: its sums are never stored.
    __device__ __forceinline__ void aim(const smm_tile &tile, uint32_t step) {
        const uint32_t column = smm_stream_column(kTileN, params_.spread_shift, tile.column_tile, smm_lane() % kTileN);
        const uint32_t b_row = smm_stored_row(
            params_.b_row_order, smm_true_column(params_.epilogue.half_n, min(column, params_.epilogue.n - 1U)));
        b_.aim(params_.b, tile.group, 0, b_row, step, params_.schedule.k);
#pragma unroll
        for (int pass = 0; pass < CopierOfB::kPasses; pass++) {
            b_rows_[pass] = __shfl_sync(kAllLanes, b_row, CopierOfB::first_row() + pass * CopierOfB::kPassRows);
        }
        const int64_t padding =
            params_.a.scales.pads_groups ? smm_padded_group_row(tile.group_row, tile.group) - tile.group_row : 0;
        a_.aim(params_.a, tile.group, tile.row + CopierOfA::first_row(),
               static_cast<uint32_t>(padding) + tile.row + min(smm_lane(), tile.rows - 1), step, params_.schedule.k);
        a_rows_ = tile.rows - CopierOfA::first_row();
    }

    __device__ __forceinline__ void advance(uint32_t steps) {
        a_.advance(params_.a, steps);
        b_.advance(params_.b, steps);
    }

    /// Starts the present step's copies. `stage` is a shared-memory address.
    __device__ __forceinline__ void copy(uint32_t stage) const {
#pragma unroll
        for (int pass = 0; pass < CopierOfB::kPasses; pass++) {
            b_.copy_chunk(params_.b, stage, pass, b_rows_[pass], true);
        }
        b_.copy_scales(stage + kStage.b_scales);
        if (kA != SMM_STREAM_CAST || params_.cast_scales == SMM_CAST_GIVEN) {
            a_.copy_scales(stage + kStage.a_scales);
        }
#pragma unroll
        for (int pass = 0; pass < CopierOfA::kPasses; pass++) {
            // A branch round the passes costs less than their predicates, where one row is common.
            if (pass == 1 && CopierOfA::kPasses > 2 && kTileM == 8 && params_.stage_rows <= CopierOfA::kPassRows) {
                break;
            }
            const int row = pass * CopierOfA::kPassRows;
            a_.copy_chunk(params_.a, stage + kStage.a, pass, row, row < a_rows_);
        }
    }

  private:
    const smm_stream_params &params_;
    CopierOfA a_;
    CopierOfB b_;
    int a_rows_;  // From the first that this lane copies.
    uint32_t b_rows_[CopierOfB::kPasses];
};

// Fetches a warp's steps of one tile: both operands and their scales.
#pragma once

#include <type_traits>

#include "cuda/stream/device/copier.cuh"
#include "cuda/stream/device/units.cuh"
#include "cuda/stream/device/variant.cuh"

struct RoutedTile : smm_tile {
    uint32_t tokens;  ///< The mask of the rows of A to take, under SMM_ROUTING_FROM_TOKENS.
};

using Tile = std::conditional_t<kIsRouted, RoutedTile, smm_tile>;

class TileLoader {
    using CopierOfA = StepCopier<kA, kTileM, kStepK>;
    using CopierOfB = StepCopier<kB, kTileN, kStepK>;
    static_assert(kTileM <= 32 && kTileN <= 32, "each row is looked up by one lane");

  public:
    __device__ __forceinline__ explicit TileLoader(const smm_stream_params &params) : params_(params) {}

    /// Turns to a step of a tile. Past an edge the last row repeats: its sums are never stored.
    __device__ __forceinline__ void aim(const Tile &tile, uint32_t step) {
        const uint32_t column = smm_stream_column(kTileN, params_.spread_shift, tile.column_tile, smm_lane() % kTileN);
        const uint32_t b_row = smm_stored_row(
            params_.b_row_order, smm_true_column(params_.epilogue.half_n, min(column, params_.epilogue.n - 1U)));
        b_.aim(params_.b, tile.group, 0, b_row, step, params_.schedule.k);
#pragma unroll
        for (int pass = 0; pass < CopierOfB::kPasses; pass++) {
            b_rows_[pass] = __shfl_sync(kAllLanes, b_row, CopierOfB::first_row() + pass * CopierOfB::kPassRows);
        }
        if constexpr (kHasIntegers) {
            units_.aim(params_, tile.group, b_row, step);
        }
        if constexpr (kIsRouted) {
            aim_at_listed_rows(tile, step);
            return;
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
            a_.copy_chunk(params_.a, stage + kStage.a, pass, kIsRouted ? a_list_ >> 4 * row & 0xF : row, row < a_rows_);
        }
    }

    /// For integers, once in every turn. `last_stage` is that of the turn before, and `copies` says whether this one
    /// has called copy().
    __device__ __forceinline__ void load_units(uint32_t last_stage, bool copies, uint32_t steps) {
        units_.store(params_, last_stage);
        if (copies) {
            units_.fetch(params_, steps);
        }
    }

  private:
    template <typename ListedTile>
    __device__ __forceinline__ void aim_at_listed_rows(const ListedTile &tile, uint32_t step) {
        static_assert(!kIsRouted || (kTileM == 8 && SMM_MOST_ROUTED_TOKENS == 16), "a word lists a tile's rows");
        const bool takes_tokens = params_.routing == SMM_ROUTING_FROM_TOKENS;
        const uint32_t first = takes_tokens ? 0 : tile.row;
        const uint32_t taken = takes_tokens ? tile.tokens : (1U << tile.rows) - 1;
        const uint32_t lane = smm_lane();
        const uint32_t entry = (taken >> lane & 1) != 0 ? lane << 4 * __popc(taken & ((1U << lane) - 1)) : 0;
        const uint32_t list = __reduce_or_sync(kAllLanes, entry);
        a_.aim(params_.a, 0, first, first + (list >> lane % kTileM * 4 & 0xF), step, params_.schedule.k);
        a_list_ = list >> 4 * CopierOfA::first_row();
        a_rows_ = tile.rows - CopierOfA::first_row();
    }

    const smm_stream_params &params_;
    CopierOfA a_;
    CopierOfB b_;
    int a_rows_;       // From the first that this lane copies.
    uint32_t a_list_;  // In a routed kernel: where those rows lie, four bits for each.
    UnitLoader units_;
    uint32_t b_rows_[CopierOfB::kPasses];
};

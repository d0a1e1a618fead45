// The tile scheduler of a product with an smm_routing. A whole warp uses it.
//
// Each expert has a mask of the tokens that chose it, in half a word of shared memory. A lane counts the tiles and
// the rows in `lane_words` neighbouring words, so finding a tile takes one search among lanes and one among a lane's
// experts.
#pragma once

#include "cuda/device/choices.cuh"
#include "cuda/device/problem.h"
#include "cuda/device/routed_rows.h"
#include "cuda/device/warp.cuh"

/// An expert has a row of tiles for each kTileRows of its tokens.
template <int kTileRows>
class RoutedScheduler {
  public:
    /// `masks` has 32 * `routed.lane_words` words.
    __device__ __forceinline__ RoutedScheduler(const smm_routed_rows &routed, const smm_schedule &schedule,
                                               uint32_t *masks)
        : routed_(routed), column_tiles_(schedule.column_tiles), masks_(masks) {}

    /// For a warp that has the masks to itself.
    __device__ __forceinline__ void read_choices() {
        mark_choices(0, 1);
        __syncwarp();
        count_rows();
    }

    /// Marks one warp's share of the routes. Any ids are safe.
    __device__ __forceinline__ void mark_choices(uint32_t warp, uint32_t warps) const {
        constexpr int kLoadsInFlight = 4;
        const smm_moe_choices &choices = routed_.choices;
#pragma unroll 1
        for (uint32_t first = smm_lane() + 32 * kLoadsInFlight * warp; first - smm_lane() < choices.route_count;
             first += 32 * kLoadsInFlight * warps) {
            uint32_t experts[kLoadsInFlight];
            smm_find_experts(choices, first, 32, choices.route_count, experts);
#pragma unroll
            for (int i = 0; i < kLoadsInFlight; i++) {
                if (experts[i] != kNoExpert) {
                    atomicOr(&masks_[experts[i] / 2], 1U << (token_of(first + 32 * i) + experts[i] % 2 * 16));
                }
            }
        }
    }

    /// Every warp that is to find tiles calls it, once all routes are marked.
    __device__ __forceinline__ void count_rows() {
        uint32_t counts = 0;
#pragma unroll 2
        for (uint32_t i = 0; i < routed_.lane_words; i++) {
            const uint32_t word = masks_[smm_lane() * routed_.lane_words + i];
            counts += counts_of(word & 0xFFFF) + counts_of(word >> 16);
        }
        ends_ = smm_warp_scan_sum(counts);
        starts_ = ends_ - counts;
    }

    /// Comes before any route is marked.
    __device__ __forceinline__ void clear() const {
        __syncwarp();
#pragma unroll 1
        for (uint32_t i = 0; i < routed_.lane_words; i++) {
            masks_[32 * i + smm_lane()] = 0;
        }
        __syncwarp();
    }

    /// Fills the tile's group, column and first row, and returns the mask of its tokens; 0 if `index` is past the last.
    __device__ __forceinline__ uint32_t find(uint32_t index, smm_tile &tile) const {
        const uint32_t rank = smm_quotient(index, column_tiles_);
        const int owner = first_lane(rank < (ends_ & 0xFFFF));
        if (owner < 0) {
            return 0;
        }
        const uint32_t first_expert = 2 * routed_.lane_words * owner;
        const uint32_t mask = smm_lane() < 2 * routed_.lane_words ? mask_of(first_expert + smm_lane()) : 0;
        const uint32_t ends = __shfl_sync(kAllLanes, starts_, owner) + smm_warp_scan_sum(counts_of(mask));
        const int lane = first_lane(rank < (ends & 0xFFFF));
        tile.group = static_cast<int32_t>(first_expert) + lane;
        tile.column_tile = static_cast<int32_t>(index - rank * column_tiles_);
        const uint32_t starts = __shfl_sync(kAllLanes, ends - counts_of(mask), lane);
        tile.row = static_cast<int32_t>(starts >> 16);
        const uint32_t tokens = __shfl_sync(kAllLanes, mask, lane);
        if constexpr (kOneTileHoldsAll) {
            return tokens;
        } else {
            const uint32_t row_tile = rank - (starts & 0xFFFF);
            const uint32_t earlier_tokens = __popc(tokens & ((1U << smm_lane()) - 1));
            tile.row += static_cast<int32_t>(row_tile * kTileRows);
            return tokens & __ballot_sync(kAllLanes, earlier_tokens / kTileRows == row_tile);
        }
    }

    /// Writes one warp's share of them.
    __device__ __forceinline__ void write_routes(uint32_t warp = 0, uint32_t warps = 1) const {
        const smm_moe_choices &choices = routed_.choices;
#pragma unroll 1
        for (uint32_t route = smm_lane() + 32 * warp; route - smm_lane() < choices.route_count; route += 32 * warps) {
            uint32_t found[1];
            smm_find_experts(choices, route, 32, choices.route_count, found);
            const uint32_t expert = found[0] == kNoExpert ? 0 : found[0];
            const uint32_t owner = expert / (2 * routed_.lane_words);
            uint32_t row = __shfl_sync(kAllLanes, starts_, owner) >> 16;
#pragma unroll 1
            for (uint32_t earlier = 2 * routed_.lane_words * owner; earlier < expert; earlier++) {
                row += __popc(mask_of(earlier));
            }
            if (route < choices.route_count) {
                row += __popc(mask_of(expert) & ((1U << token_of(route)) - 1));
                const float weight =
                    choices.weights_on_input ? 1.0F : smm_widen_weight(choices, smm_load_weight(choices, route));
                choices.routes[route] = {found[0] == kNoExpert ? -1 : static_cast<int32_t>(row), weight};
            }
        }
    }

  private:
    static constexpr bool kOneTileHoldsAll = kTileRows >= SMM_MOST_ROUTED_TOKENS;

    /// Rows of tiles are counted in the low half, and rows in the high one.
    static __device__ __forceinline__ uint32_t counts_of(uint32_t mask) {
        return (kOneTileHoldsAll ? min(mask, 1U) : (__popc(mask) + kTileRows - 1U) / kTileRows) + (__popc(mask) << 16);
    }

    __device__ __forceinline__ uint32_t mask_of(uint32_t expert) const {
        return masks_[expert / 2] >> expert % 2 * 16 & 0xFFFF;
    }

    static __device__ __forceinline__ int first_lane(bool condition) {
        return __ffs(static_cast<int>(__ballot_sync(kAllLanes, condition))) - 1;
    }

    __device__ __forceinline__ uint32_t token_of(uint32_t route) const {
        return route * routed_.top_k_reciprocal >> 16;
    }

    const smm_routed_rows &routed_;
    const uint32_t column_tiles_;
    uint32_t *const masks_;
    uint32_t starts_ = 0;
    uint32_t ends_ = 0;
};

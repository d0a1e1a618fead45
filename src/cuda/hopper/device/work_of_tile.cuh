// From a tile to a block's share of it.
#pragma once

#include "cuda/device/problem.h"
#include "cuda/hopper/device/shared_memory.cuh"

static __device__ __forceinline__ uint32_t smm_start_of(smm_shares shares, uint32_t index) {
    return index * shares.each + min(index, shares.over);
}

static __device__ __forceinline__ Work smm_share_of_tile(const smm_hopper_params &params, const smm_tile &tile) {
    uint32_t begin = 0;
    uint32_t end = tile.k_size;
    int column_tile = tile.column_tile;
    if (params.split > 1) {
        begin = smm_start_of(params.split_units, smm_cluster_rank()) * kSplitUnit;
        end = max(begin, min(end, smm_start_of(params.split_units, smm_cluster_rank() + 1) * kSplitUnit));
    } else {
        column_tile = column_tile * params.multicast + static_cast<int>(smm_cluster_rank());
    }
    const bool ends_d = tile.row + tile.rows == params.schedule.m;
    // TMA is slow to fill rows that do not exist.
    const int overlap = params.overlaps_last_tile && tile.row > 0 ? smm_parts_of(tile.rows) * kPartRows - tile.rows : 0;
    const int row = tile.row - overlap;
    const int rows = tile.rows + overlap;
    const uint32_t k = tile.k_begin + begin;
    const smm_scale_words &scales = params.a_scales;
    const uint32_t scale_bytes = tile.group * static_cast<uint32_t>(scales.group_stride) + row * scales.row_stride +
                                 k / SMM_HOPPER_SCALE_K * scales.word_stride;
    return {.rows = rows,
            .steps = static_cast<int32_t>((end - begin + kTileK - 1) / kTileK),
            .group = tile.group,
            .column = column_tile * kTileN,
            .row = row,
            .k = static_cast<int32_t>(k),
            .first_scale = kCanRoute                                     ? (1 << rows) - 1
                           : params.a_scale_route == SMM_SCALES_BY_WORDS ? 0
                                                                         : static_cast<int32_t>(scale_bytes / 4 % 4),
            .first_own_row = !params.tma_store ? overlap
                             : ends_d          ? rows
                                               : rows / kPartRows * kPartRows};
}

static __device__ __forceinline__ bool smm_has_only_tile(const smm_hopper_params &params) {
    return params.only_tiles.row_tiles != 0;
}

struct OnlyPlace {
    uint32_t group;
    uint32_t row_tile;
    uint32_t column_tile;
};

static __device__ __forceinline__ OnlyPlace smm_place_of_only_tile(const smm_hopper_params &params) {
    const smm_only_tiles &tiles = params.only_tiles;
    const uint32_t column = smm_cluster_index() * tiles.row_tiles_reciprocal >> 20;
    const uint32_t group = column * tiles.column_tiles_reciprocal >> 20;
    return {group, smm_cluster_index() - column * tiles.row_tiles, column - group * params.schedule.column_tiles};
}

/// The scheduler's divisions would hold up a small product's first load for half a microsecond, so this has none.
static __device__ __forceinline__ Work smm_only_work(const smm_hopper_params &params) {
    const OnlyPlace place = smm_place_of_only_tile(params);
    const auto begin = static_cast<int32_t>(smm_start_of(params.only_tiles.parts, place.row_tile) * kPartRows);
    const auto end = static_cast<int32_t>(smm_start_of(params.only_tiles.parts, place.row_tile + 1) * kPartRows);
    return smm_share_of_tile(params, {.group = static_cast<int32_t>(place.group),
                                      .row = begin,
                                      .rows = min(end, params.schedule.m) - begin,
                                      .column_tile = static_cast<int32_t>(place.column_tile),
                                      .k_size = params.schedule.k});
}

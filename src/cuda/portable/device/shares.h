// Equal shares of the tiles that would leave a last round part empty. Plain C, shared by host and device code.
//
// The 16-row bands of a static product stand in a line, in the order of their tiles, and each block takes an equal
// length of the line's end. No sum changes. A share that runs into the next column has to widen another B, which costs
// about as much as a band, so an empty place stands before each column.
#ifndef SMM_CUDA_PORTABLE_DEVICE_SHARES_H
#define SMM_CUDA_PORTABLE_DEVICE_SHARES_H

#include "cuda/device/problem.h"

enum { SMM_PORTABLE_BAND_ROWS = 16 };

typedef struct smm_shares {
    uint32_t whole_rounds;   ///< Of whole tiles, which come first.
    uint32_t first;          ///< The place in the line where they end.
    uint32_t places;         ///< From there on; 0 if there are only whole tiles.
    uint32_t column_places;  ///< In a column of the schedule's `band` of row tiles.
    uint32_t row_places;     ///< In such columns from a group's first row to its last.
} smm_shares;

/// The rest of one block's share.
typedef struct smm_share {
    uint32_t next;
    uint32_t end;
} smm_share;

/// Shares out what follows `whole_rounds`, which must not take every tile.
SMM_INLINE smm_shares smm_shares_after(const smm_schedule *schedule, uint32_t tile_m, uint32_t blocks,
                                       uint32_t whole_rounds) {
    const uint32_t columns = (uint32_t)schedule->column_tiles;
    const uint32_t stacked = (uint32_t)schedule->band;
    const uint32_t tile_bands = tile_m / SMM_PORTABLE_BAND_ROWS;
    const uint32_t bands = ((uint32_t)schedule->m + SMM_PORTABLE_BAND_ROWS - 1) / SMM_PORTABLE_BAND_ROWS;
    const uint32_t row_tiles = (bands + tile_bands - 1) / tile_bands;
    const uint32_t column_places = stacked * tile_bands + 1;
    const uint32_t row_places = bands + (row_tiles + stacked - 1) / stacked;

    const uint32_t group = whole_rounds * blocks / (row_tiles * columns);
    const uint32_t in_group = whole_rounds * blocks % (row_tiles * columns);
    const uint32_t stack = in_group / (stacked * columns);
    const uint32_t in_stack = in_group % (stacked * columns);
    const uint32_t tiles_high = row_tiles - stack * stacked < stacked ? row_tiles - stack * stacked : stacked;
    const uint32_t passed = tiles_high > 1 ? in_stack / tiles_high : in_stack;
    const uint32_t above = stack * column_places;
    const uint32_t height = row_places - above < column_places ? row_places - above : column_places;
    const uint32_t first =
        (group * row_places + above) * columns + passed * height + 1 + (in_stack - passed * tiles_high) * tile_bands;
    const smm_shares shares = {whole_rounds, first, (uint32_t)schedule->groups * row_places * columns - first,
                               column_places, row_places};
    return shares;
}

SMM_INLINE smm_share smm_share_of(const smm_shares *shares, uint32_t blocks, uint32_t block) {
    const smm_share share = {shares->first + smm_share_start(shares->places, blocks, block),
                             shares->first + smm_share_start(shares->places, blocks, block + 1)};
    return share;
}

/// Takes the next tile off a share, or returns false if none is left.
SMM_INLINE bool smm_share_take(const smm_schedule *schedule, const smm_shares *shares, uint32_t tile_m,
                               smm_share *share, smm_tile *tile) {
    const uint32_t columns = (uint32_t)schedule->column_tiles;
    const uint32_t tile_bands = tile_m / SMM_PORTABLE_BAND_ROWS;
    if (share->next >= share->end) {
        return false;
    }
    const uint32_t group = smm_quotient(share->next, shares->row_places * columns);
    const smm_tile_place at = smm_place_tile(share->next - group * shares->row_places * columns, shares->row_places,
                                             columns, shares->column_places);
    const uint32_t stack = smm_quotient(at.row_tile, shares->column_places);
    const uint32_t empty = at.row_tile == stack * shares->column_places ? 1 : 0;
    share->next += empty;
    if (share->next == share->end) {
        return false;
    }
    const uint32_t place = at.row_tile + empty;
    const uint32_t stack_end = (stack + 1) * shares->column_places;
    const uint32_t in_column = (stack_end < shares->row_places ? stack_end : shares->row_places) - place;
    const uint32_t left = share->end - share->next < in_column ? share->end - share->next : in_column;
    const uint32_t taken = smm_share_start(left, (left + tile_bands - 1) / tile_bands, 1);
    const int32_t row = (int32_t)((place - stack - 1) * SMM_PORTABLE_BAND_ROWS);
    const int32_t rows = (int32_t)(taken * SMM_PORTABLE_BAND_ROWS);
    const smm_tile found = {.group = (int32_t)group,
                            .row = row,
                            .rows = rows < schedule->m - row ? rows : schedule->m - row,
                            .column_tile = (int32_t)at.column_tile,
                            .k_size = schedule->k};
    *tile = found;
    share->next += taken;
    return true;
}

#endif

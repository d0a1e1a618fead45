// The tile scheduler: the only device code that knows how a product is grouped.
//
// Tiles are numbered a group at a time. A whole warp looks them up together, in rising order. Where counts are on the
// device it keeps a window of 32 groups, one to a lane, and slides it forward, so any number of groups needs no memory.
// It makes bad counts safe by the rules in scalemm.h.
#pragma once

#include "cuda/device/problem.h"
#include "cuda/device/warp.cuh"

/// A group's rows are cut into parts of kPartRows, and those are shared evenly among its tiles of up to kTileRows.
template <int kTileRows, int kPartRows = kTileRows>
class TileScheduler {
  public:
    /// Reads device memory unless the schedule is static.
    __device__ __forceinline__ explicit TileScheduler(const smm_schedule &schedule) : schedule_(schedule) {
        groups_ = schedule.grouping == SMM_GROUPING_ROW_INDEX ? schedule.row_runs->count : schedule.groups;
    }

    /// How far a lane has come with find(), for a kernel of uncut tiles that cannot keep its scheduler in registers.
    struct Bookmark {
        uint32_t next_group;
        uint32_t window_tiles_end;
        uint32_t reached;
        uint32_t first;
        uint32_t size;
        uint32_t tiles_end;
    };

    __device__ __forceinline__ Bookmark bookmark() const {
        return {next_group_, window_tiles_end_, reached_, first_, size_, tiles_end_};
    }

    __device__ __forceinline__ void resume(const Bookmark &bookmark) {
        next_group_ = smm_uniform(bookmark.next_group);
        window_tiles_end_ = smm_uniform(bookmark.window_tiles_end);
        reached_ = smm_uniform(bookmark.reached);
        first_ = bookmark.first;
        size_ = bookmark.size;
        tiles_end_ = bookmark.tiles_end;
    }

    /// Goes back to before the first tile, and forgets the counts.
    __device__ __forceinline__ void restart() {
        next_group_ = window_tiles_end_ = reached_ = 0;
    }

    /// Reads the counts again, and returns whether all tiles found so far would be the same. If not sure, it says no.
    __device__ __forceinline__ bool has_final_counts() const {
        const bool exists = smm_lane() < groups_;
        const bool offsets = schedule_.grouping == SMM_GROUPING_OFFSETS;
        if (next_group_ != 32 || (!offsets && schedule_.grouping != SMM_GROUPING_MASKED)) {
            return false;
        }
        const uint32_t first = exists && offsets ? clamped(smm_lane(), schedule_.m) : 0;
        const uint32_t end = exists ? clamped(smm_lane() + offsets, schedule_.m) : 0;
        return __all_sync(kAllLanes, !exists || (first == first_ && end == first_ + size_));
    }

    /// Finds a tile, or returns false if `index` is past the last. All lanes pass the same index, never a falling one.
    __device__ __forceinline__ bool find(uint32_t index, smm_tile &tile) {
        tile.group_row = 0;
        tile.k_begin = 0;
        tile.k_size = schedule_.k;
        uint32_t rows = schedule_.m;
        if (smm_grouping_is_static(schedule_.grouping)) {
            const uint32_t tiles = tiles_of(rows);
            const uint32_t group = smm_quotient(index, tiles);
            if (group >= groups_) {
                return false;
            }
            tile.group = static_cast<int32_t>(group);
            index -= group * tiles;
        } else {
            while (index >= window_tiles_end_) {
                if (next_group_ >= groups_) {
                    return false;
                }
                slide_window();
            }
            const bool holds = index < tiles_end_ && (!kLargeGroupsFirst || index >= tiles_begin_);
            const int lane = __ffs(static_cast<int>(__ballot_sync(kAllLanes, holds))) - 1;
            const uint32_t first = __shfl_sync(kAllLanes, first_, lane);
            const uint32_t size = __shfl_sync(kAllLanes, size_, lane);
            if (smm_groups_along_k(schedule_.grouping)) {
                tile.k_begin = static_cast<int32_t>(first);
                tile.k_size = static_cast<int32_t>(size);
            } else {
                tile.group_row = static_cast<int32_t>(first);
                rows = size;
            }
            tile.group = schedule_.grouping == SMM_GROUPING_ROW_INDEX ? schedule_.counts[first]
                                                                      : static_cast<int32_t>(next_group_) - 32 + lane;
            index -= __shfl_sync(kAllLanes, tiles_end_, lane) - tiles_of(rows);
        }
        place(index, rows, tile);
        return true;
    }

    /// Where whole tiles would leave the last of a few rounds mostly empty, this lines up the parts of all columns and
    /// gives each worker an equal length of them, for find_in_share() to cut into tiles. Returns whether it did.
    /// It comes before any find(), and is for up to 32 groups of rows.
    __device__ __forceinline__ bool take_equal_share(uint32_t worker, uint32_t workers) {
        constexpr uint32_t kTileParts = kTileRows / kPartRows;
        slide_window();
        const uint32_t parts = parts_of(size_);
        const uint32_t row_tiles = max((parts + kTileParts - 1) / kTileParts, 1);
        const uint32_t tallest = __reduce_max_sync(kAllLanes, smm_quotient(parts + row_tiles - 1, row_tiles));
        const uint32_t rounds = smm_quotient(window_tiles_end_ + workers - 1, workers);
        const uint32_t parts_end = smm_warp_scan_sum(parts * schedule_.column_tiles);
        const uint32_t total = __shfl_sync(kAllLanes, parts_end, 31);
        const uint32_t length = smm_quotient(total + workers - 1, workers);
        // A short tile takes far more than its parts' worth, so shares of a short group would not be equal.
        if (!__all_sync(kAllLanes, parts == 0 || parts > 2) ||
            !smm_equal_shares_pay(length, rounds, tallest, total, window_tiles_end_)) {
            return false;
        }
        parts_end_ = parts_end;
        share_next_ = worker * length;
        share_end_ = min(share_next_ + length, total);
        return true;
    }

    __device__ __forceinline__ bool find_in_share(smm_tile &tile) {
        constexpr uint32_t kTileParts = kTileRows / kPartRows;
        if (share_next_ >= share_end_) {
            return false;
        }
        const int lane = __ffs(static_cast<int>(__ballot_sync(kAllLanes, share_next_ < parts_end_))) - 1;
        const uint32_t rows = __shfl_sync(kAllLanes, size_, lane);
        const uint32_t parts = parts_of(rows);
        const uint32_t index = share_next_ + parts * schedule_.column_tiles - __shfl_sync(kAllLanes, parts_end_, lane);
        const uint32_t column = smm_quotient(index, parts);
        const uint32_t begin = index - column * parts;
        const uint32_t left = min(parts - begin, share_end_ - share_next_);
        const uint32_t taken = smm_share_start(left, (left + kTileParts - 1) / kTileParts, 1);
        const auto first = static_cast<int32_t>(__shfl_sync(kAllLanes, first_, lane));
        share_next_ += taken;
        tile = {.group = lane,
                .row = first + static_cast<int32_t>(begin * kPartRows),
                .rows = static_cast<int32_t>(min(taken * kPartRows, rows - begin * kPartRows)),
                .column_tile = static_cast<int32_t>(column),
                .k_size = schedule_.k,
                .group_row = first};
        return true;
    }

    /// Where there are only a few rounds, this cuts groups into more and shorter tiles until the last round is full,
    /// and puts the tallest first, so that no worker gets more of those than it must. find_sorted() then stands for
    /// find(). Returns whether it did. It comes before any find(), and is for up to 16 groups of rows.
    __device__ __forceinline__ bool sort_by_height(uint32_t workers) {
        constexpr uint32_t kTileParts = kTileRows / kPartRows;
        constexpr uint32_t kLeastHeight = (kTileParts + 1) / 2;
        slide_window();
        const uint32_t rounds = smm_quotient(window_tiles_end_ + workers - 1, workers);
        const uint32_t room = smm_quotient(rounds * workers, schedule_.column_tiles);
        const uint32_t parts = parts_of(size_);
        uint32_t height = kTileParts;
        uint32_t row_tiles = (parts + kTileParts - 1) / kTileParts;
#pragma unroll
        for (uint32_t lower = kTileParts - 1; lower >= kLeastHeight; lower--) {
            if (height == lower + 1) {
                const uint32_t wanted = (parts + lower - 1) / lower - row_tiles;
                const uint32_t spare = room - __reduce_add_sync(kAllLanes, row_tiles);
                // Groups that one cut leaves with no tall tile go first, since a group's tiles then stay together.
                const uint32_t singles = __ballot_sync(kAllLanes, wanted == 1);
                const uint32_t of_others = smm_warp_scan_sum(wanted == 1 ? 0 : wanted);
                const uint32_t wanted_so_far =
                    wanted == 1 ? __popc(singles << (31 - smm_lane())) : __popc(singles) + of_others;
                row_tiles += min(wanted, spare - min(spare, wanted_so_far - wanted));
                height -= __all_sync(kAllLanes, wanted_so_far <= spare);
            }
        }
        const uint32_t tall = parts - min(parts, row_tiles * (height - 1));
        const uint32_t tall_tiles = __reduce_add_sync(kAllLanes, tall) * schedule_.column_tiles;
        if (rounds > SMM_MOST_SORTED_ROUNDS || (height == kTileParts && tall_tiles + workers > rounds * workers)) {
            return false;
        }
        // The lower half of the lanes has each group's tall tiles, and the upper half its others.
        const uint32_t others = __shfl_up_sync(kAllLanes, row_tiles - tall, SMM_MOST_SORTED_GROUPS);
        row_tiles_ = row_tiles;
        sorted_row_tiles_ = smm_lane() < SMM_MOST_SORTED_GROUPS ? tall : others;
        tiles_end_ = smm_warp_scan_sum(sorted_row_tiles_ * schedule_.column_tiles);
        return true;
    }

    __device__ __forceinline__ bool find_sorted(uint32_t index, smm_tile &tile) const {
        const int lane = __ffs(static_cast<int>(__ballot_sync(kAllLanes, index < tiles_end_))) - 1;
        if (lane < 0) {
            return false;
        }
        const int group = lane % SMM_MOST_SORTED_GROUPS;
        const uint32_t count = __shfl_sync(kAllLanes, sorted_row_tiles_, lane);
        const uint32_t row_tiles = __shfl_sync(kAllLanes, row_tiles_, group);
        index -= __shfl_sync(kAllLanes, tiles_end_, lane) - count * schedule_.column_tiles;
        const uint32_t column = smm_quotient(index, count);
        tile = {.group = group,
                .k_size = schedule_.k,
                .group_row = static_cast<int32_t>(__shfl_sync(kAllLanes, first_, group))};
        set_rows({index - column * count + (lane == group ? 0 : row_tiles - count), column}, row_tiles,
                 __shfl_sync(kAllLanes, size_, group), tile);
        return true;
    }

    /// Once find() has returned false, calls `visit(begin, end)` for each range of rows that zero_unused_rows covers.
    template <typename Visit>
    __device__ __forceinline__ void for_each_unused_range(Visit visit) const {
        const bool offsets = schedule_.grouping == SMM_GROUPING_OFFSETS;
        const uint32_t m = schedule_.m;
        uint32_t begin = 0;
#pragma unroll 1
        for (uint32_t i = 0; i < (offsets ? 2 : groups_); i++) {
            uint32_t end;
            if (offsets) {
                begin = i == 0 ? 0 : rows_end();
                end = i == 0 ? rows_begin() : m;
            } else {
                const uint32_t alignment = schedule_.group_alignment;
                const bool has_runs = schedule_.grouping == SMM_GROUPING_ROW_INDEX;
                const smm_row_run *runs = has_runs ? schedule_.row_runs->runs : nullptr;
                begin = has_runs ? runs[i].end : max(begin, clamped(i, schedule_.m));
                end = min((begin + alignment - 1) / alignment * alignment,
                          has_runs && i + 1 < groups_ ? runs[i + 1].first : m);
            }
            visit(begin, end);
        }
    }

  private:
    /// Where a tile's cost follows its rows, a window's groups of over the mean size come first. Every worker then gets
    /// as many of their tiles, and the last round is a short one.
    static constexpr bool kLargeGroupsFirst = kPartRows != kTileRows;

    /// Under SMM_GROUPING_OFFSETS, the first group's first row.
    __device__ __forceinline__ uint32_t rows_begin() const {
        return clamped(0, schedule_.m);
    }

    /// Under SMM_GROUPING_OFFSETS and once find() has returned false, the row after the last group.
    __device__ __forceinline__ uint32_t rows_end() const {
        return max(reached_, rows_begin());
    }

    static __device__ __forceinline__ uint32_t parts_of(uint32_t rows) {
        return (rows + kPartRows - 1) / kPartRows;
    }

    __device__ __forceinline__ uint32_t tiles_of(uint32_t rows) const {
        return (rows + kTileRows - 1) / kTileRows * schedule_.column_tiles;
    }

    __device__ __forceinline__ uint32_t clamped(uint32_t index, int32_t limit) const {
        return min(max(__ldcg(schedule_.counts + index), 0), limit);  // Not through L1, which may hold an early read.
    }

    __device__ __forceinline__ void place(uint32_t index, uint32_t rows, smm_tile &tile) const {
        const uint32_t row_tiles = (rows + kTileRows - 1) / kTileRows;
        set_rows(smm_place_tile(index, row_tiles, schedule_.column_tiles, schedule_.band), row_tiles, rows, tile);
    }

    static __device__ __forceinline__ void set_rows(smm_tile_place at, uint32_t row_tiles, uint32_t rows,
                                                    smm_tile &tile) {
        uint32_t begin = at.row_tile;
        uint32_t end = begin + 1;
        if constexpr (kPartRows != kTileRows) {
            const uint32_t parts = parts_of(rows);
            begin = smm_share_start(parts, row_tiles, begin);
            end = smm_share_start(parts, row_tiles, end);
        }
        tile.row = tile.group_row + static_cast<int32_t>(begin * kPartRows);
        tile.rows = static_cast<int32_t>(min(end * kPartRows, rows) - begin * kPartRows);
        tile.column_tile = static_cast<int32_t>(at.column_tile);
    }

    /// Sets this lane's group from its end, which is no less than the lane's below, and moves `reached_` past them all.
    __device__ __forceinline__ void follow_ends(uint32_t end, uint32_t alignment) {
        const uint32_t below = __shfl_up_sync(kAllLanes, end, 1);
        first_ = ((smm_lane() == 0 ? reached_ : below) + alignment - 1) / alignment * alignment;
        size_ = end - min(first_, end);
        reached_ = __shfl_sync(kAllLanes, end, 31);
    }

    __device__ __forceinline__ void slide_window() {
        const uint32_t group = next_group_ + smm_lane();
        const bool exists = group < groups_;
        const smm_grouping grouping = schedule_.grouping;
        const uint32_t alignment = schedule_.group_alignment;
        first_ = 0;
        if (smm_grouping_is_static(grouping)) {
            size_ = exists ? schedule_.m : 0;
        } else if (grouping == SMM_GROUPING_MASKED) {
            size_ = exists ? clamped(group, schedule_.m) : 0;
        } else if (grouping == SMM_GROUPING_ROW_INDEX) {
            const smm_row_run *runs = schedule_.row_runs->runs;
            first_ = exists ? runs[group].first : 0;
            size_ = exists ? runs[group].end - first_ : 0;
        } else if (smm_groups_along_k(grouping)) {
            const uint32_t k = schedule_.k;
            const auto add = [k](uint32_t a, uint32_t b) { return min(a + b, k); };
            const uint32_t size = exists ? clamped(group, schedule_.k) / alignment * alignment : 0;
            follow_ends(add(reached_, smm_warp_scan(size, add)), 1);
        } else {
            const bool offsets = grouping == SMM_GROUPING_OFFSETS;
            const uint32_t end = exists ? clamped(group + offsets, schedule_.m) : 0;
            reached_ = offsets ? rows_end() : reached_;
            follow_ends(smm_warp_scan(max(end, reached_), [](uint32_t a, uint32_t b) { return max(a, b); }),
                        offsets ? 1 : alignment);
        }
        const uint32_t rows = smm_groups_along_k(grouping) ? schedule_.m : size_;
        const uint32_t tiles = exists ? tiles_of(rows) : 0;
        const uint32_t so_far = smm_warp_scan_sum(tiles);
        tiles_end_ = window_tiles_end_ + so_far;
        if constexpr (kLargeGroupsFirst) {
            const bool is_large =
                size_ * __popc(__ballot_sync(kAllLanes, size_ != 0)) > __reduce_add_sync(kAllLanes, size_);
            const uint32_t large_so_far = smm_warp_scan_sum(is_large ? tiles : 0);
            const uint32_t large = __shfl_sync(kAllLanes, large_so_far, 31);
            tiles_end_ = window_tiles_end_ + (is_large ? large_so_far : large + so_far - large_so_far);
            tiles_begin_ = tiles_end_ - tiles;
        }
        window_tiles_end_ += __shfl_sync(kAllLanes, so_far, 31);
        next_group_ += 32;
    }

    const smm_schedule &schedule_;
    uint32_t groups_;
    uint32_t next_group_ = 0;  // The first after the window.
    uint32_t reached_ = 0;     // The furthest row, or column of K, that a group so far ends at.
    // This lane's group: its rows or its part of K.
    uint32_t first_ = 0;
    uint32_t size_ = 0;
    // A dealer has few registers, so the three ways to deal share these.
    union {
        uint32_t tiles_end_ = 0;  // The number of the first tile after this lane's group.
        uint32_t parts_end_;      // After take_equal_share(), that of the first part.
    };
    union {
        uint32_t tiles_begin_ = 0;   // With kLargeGroupsFirst alone.
        uint32_t share_next_;        // After take_equal_share(), the start of what is left of the share.
        uint32_t sorted_row_tiles_;  // After sort_by_height(), how many row tiles the lane stands for.
    };
    union {
        uint32_t window_tiles_end_ = 0;
        uint32_t share_end_;
        uint32_t row_tiles_;  // After sort_by_height(), those of this lane's group.
    };
};

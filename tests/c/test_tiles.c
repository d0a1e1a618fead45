// The index arithmetic that the GPU's tile scheduler is built on.
#include "cuda/device/problem.h"
#include "cuda/portable/device/shares.h"
#include "support.h"

enum { MOST = 20 };

TEST(bands_visit_every_tile_once) {
    for (uint32_t rows = 1; rows < MOST; rows++) {
        for (uint32_t columns = 1; columns < MOST; columns++) {
            for (uint32_t band = 1; band <= 16; band *= 2) {
                bool seen[MOST][MOST] = {{false}};
                for (uint32_t index = 0; index < rows * columns; index++) {
                    const smm_tile_place place = smm_place_tile(index, rows, columns, band);
                    assert_true(place.row_tile < rows && place.column_tile < columns);
                    assert_false(seen[place.row_tile][place.column_tile]);
                    seen[place.row_tile][place.column_tile] = true;
                }
            }
        }
    }
}

TEST(shares_cover_the_total_and_differ_by_one_at_most) {
    for (uint32_t total = 0; total < 3 * MOST; total++) {
        for (uint32_t shares = 1; shares < MOST; shares++) {
            assert_int_equal(smm_share_start(total, shares, 0), 0);
            assert_int_equal(smm_share_start(total, shares, shares), total);
            for (uint32_t i = 0; i < shares; i++) {
                const uint32_t size = smm_share_start(total, shares, i + 1) - smm_share_start(total, shares, i);
                assert_true(size == total / shares || size == total / shares + 1);
            }
        }
    }
}

// The scheduler's window only slides forward, so a worker's tiles must rise.
TEST(rounds_deal_each_tile_once_and_in_rising_order) {
    for (uint32_t workers = 1; workers < MOST; workers++) {
        bool seen[MOST * MOST] = {false};
        for (uint32_t round = 0; round < MOST; round++) {
            for (uint32_t worker = 0; worker < workers; worker++) {
                const uint32_t tile = smm_tile_of_round(worker, workers, round);
                assert_int_equal(tile / workers, round);
                assert_false(seen[tile]);
                seen[tile] = true;
            }
        }
    }
}

enum { GROUPS = 2, TILE_M = 48, STACKED = 2, MOST_COLUMNS = 4 };

static void cover(const smm_schedule *schedule, smm_tile tile, int seen[GROUPS][MOST_COLUMNS][MOST]) {
    assert_true(tile.group < GROUPS && tile.column_tile < schedule->column_tiles && tile.row % 16 == 0);
    assert_true(tile.rows > 0 && tile.rows <= TILE_M && tile.row + tile.rows <= schedule->m);
    assert_true(tile.rows % 16 == 0 || tile.row + tile.rows == schedule->m);
    for (int32_t row = tile.row; row < tile.row + tile.rows; row += 16) {
        seen[tile.group][tile.column_tile][row / 16]++;
    }
}

static void check_equal_shares(const smm_schedule *schedule, uint32_t blocks, uint32_t whole_rounds) {
    const uint32_t columns = (uint32_t)schedule->column_tiles;
    const uint32_t row_tiles = (uint32_t)(schedule->m + TILE_M - 1) / TILE_M;
    int seen[GROUPS][MOST_COLUMNS][MOST] = {{{0}}};
    for (uint32_t index = 0; index < whole_rounds * blocks; index++) {
        const smm_tile_place at = smm_place_tile(index % (row_tiles * columns), row_tiles, columns, STACKED);
        const int32_t row = (int32_t)at.row_tile * TILE_M;
        const smm_tile tile = {.group = (int32_t)(index / (row_tiles * columns)),
                               .row = row,
                               .rows = schedule->m - row < TILE_M ? schedule->m - row : TILE_M,
                               .column_tile = (int32_t)at.column_tile};
        cover(schedule, tile, seen);
    }
    const smm_shares shares = smm_shares_after(schedule, TILE_M, blocks, whole_rounds);
    for (uint32_t block = 0; block < blocks; block++) {
        smm_share share = smm_share_of(&shares, blocks, block);
        for (smm_tile tile; smm_share_take(schedule, &shares, TILE_M, &share, &tile);) {
            cover(schedule, tile, seen);
        }
    }
    for (uint32_t line = 0; line < GROUPS * columns; line++) {
        for (int32_t row = 0; row < schedule->m; row += 16) {
            assert_int_equal(seen[line / columns][line % columns][row / 16], 1);
        }
    }
}

TEST(whole_rounds_and_equal_shares_cover_every_band_once) {
    for (int32_t m = 1; m <= 16 * MOST; m += 5) {
        for (int32_t columns = 1; columns <= MOST_COLUMNS; columns++) {
            const smm_schedule schedule = {.groups = GROUPS, .m = m, .column_tiles = columns, .band = STACKED};
            const uint32_t tiles = (uint32_t)(GROUPS * columns * ((m + TILE_M - 1) / TILE_M));
            for (uint32_t blocks = 1; blocks < MOST; blocks++) {
                for (uint32_t whole_rounds = 0; whole_rounds * blocks < tiles; whole_rounds++) {
                    check_equal_shares(&schedule, blocks, whole_rounds);
                }
            }
        }
    }
}

TEST(interleaved_halves_put_each_gate_beside_its_partner) {
    for (int32_t j = 0; j < MOST; j++) {
        assert_int_equal(smm_true_column(MOST, 2 * j), j);
        assert_int_equal(smm_true_column(MOST, 2 * j + 1), MOST + j);
        assert_int_equal(smm_true_column(0, j), j);
    }
}

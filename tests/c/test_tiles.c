// The index arithmetic that the GPU's tile scheduler is built on.
#include "cuda/problem.h"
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

TEST(interleaved_halves_put_each_gate_beside_its_partner) {
    for (int32_t j = 0; j < MOST; j++) {
        assert_int_equal(smm_true_column(MOST, 2 * j), j);
        assert_int_equal(smm_true_column(MOST, 2 * j + 1), MOST + j);
        assert_int_equal(smm_true_column(0, j), j);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bands_visit_every_tile_once),
        cmocka_unit_test(shares_cover_the_total_and_differ_by_one_at_most),
        cmocka_unit_test(rounds_deal_each_tile_once_and_in_rising_order),
        cmocka_unit_test(interleaved_halves_put_each_gate_beside_its_partner),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

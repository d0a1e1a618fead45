// Moves one-byte scales between plain rows and the 128x4 layout, either way and in any row orders, as a sweep.
//
// A vector of a tile is a word from each of four rows that lie 32 apart. A thread takes one from each of `Tiles` tiles
// that follow each other along K, and so `Tiles` words of each row. A task is some threads along K by
// smm_retile_vectors(), so that both sides are whole sectors. Assumes (checked by the host): rows are whole aligned
// runs of `Tiles` words, and tiles are aligned to 16 bytes.
#include "cuda/convert/device/sweep.cuh"

constexpr int tile_bytes = 512;
constexpr int tile_vectors = tile_bytes / 16;
constexpr int vector_rows = 4;

template <int Rows, int Columns>
SMM_DEVICE void transpose(const uint32_t (&from)[Rows][Columns], uint32_t (&to)[Columns][Rows]) {
#pragma unroll
    for (int i = 0; i < Rows * Columns; i++) {
        to[i % Columns][i / Columns] = from[i / Columns][i % Columns];
    }
}

template <bool MakesTiles, int Tiles>
SMM_DEVICE void retile(const smm_sweep &sweep, const smm_task &task) {
    const smm_sweep_side &plain = MakesTiles ? sweep.source : sweep.target;
    const smm_sweep_side &tiled = MakesTiles ? sweep.target : sweep.source;
    const uint32_t across = smm_retile_vectors(MakesTiles, Tiles);
    const uint32_t tile = (task.span * (32 / across) + smm_lane() / across) * Tiles;
    const uint32_t vector = task.row * across + smm_lane() % across;
    const uint32_t band = vector / tile_vectors;
    // A shuffle stays within 32 rows, so it moves the four rows of a vector alike.
    const uint32_t row = 128 * band + smm_stored_row(sweep.retile.plain_order,
                                                     smm_logical_row(sweep.retile.tiled_order, vector % tile_vectors));
    char *const in_rows = smm_row_address(plain, task.group, row) + 4 * tile;
    char *const in_tiles =
        smm_row_address(tiled, task.group, band) + (int64_t{tile} * tile_bytes + vector % tile_vectors * 16);
    // Unless something needs an address first, ptxas puts all the work on it after the wait. One lane is enough for
    // that, and scales are usually in L2 already.
    smm_prefetch_l2_if(smm_lane() == 0 && row < sweep.rows, MakesTiles ? in_rows : in_tiles);
    smm_grid_dependency_wait();
    if (4 * tile >= sweep.k) {
        return;
    }
    uint32_t rows[vector_rows][Tiles] = {};
    uint32_t vectors[Tiles][vector_rows];
    const auto for_each_row = [&](auto move) {
#pragma unroll
        for (int r = 0; r < vector_rows; r++) {
            if (row + r * tile_vectors < sweep.rows) {
                move(in_rows + r * tile_vectors * plain.row, rows[r]);
            }
        }
    };
    if constexpr (MakesTiles) {
        for_each_row([](const char *address, auto &words) { smm_load_vectors(address, words); });
        transpose(rows, vectors);
    }
#pragma unroll
    for (int t = 0; t < Tiles; t++) {
        if constexpr (MakesTiles) {
            smm_store_vectors(in_tiles + t * tile_bytes, vectors[t]);
        } else {
            smm_load_vectors(in_tiles + t * tile_bytes, vectors[t]);
        }
    }
    if constexpr (!MakesTiles) {
        transpose(vectors, rows);
        for_each_row([](char *address, const auto &words) { smm_store_vectors(address, words); });
    }
}

template <bool MakesTiles>
SMM_DEVICE void retile_all(const smm_sweep &sweep) {
    if (sweep.retile.tiles == 1) {
        smm_for_each_task(sweep.tasks,
                          [&](uint32_t index) { retile<MakesTiles, 1>(sweep, smm_task_at(sweep, index)); });
    } else {
        smm_for_each_task(sweep.tasks, [&](uint32_t index) {
            retile<MakesTiles, SMM_RETILE_MOST_TILES>(sweep, smm_task_at(sweep, index));
        });
    }
}

extern "C" __global__ void __launch_bounds__(SMM_SWEEP_MAX_THREADS)
    SMM_KERNEL_NAME(const __grid_constant__ smm_sweep sweep) {
    if (sweep.retile.makes_tiles) {
        retile_all<true>(sweep);
    } else {
        retile_all<false>(sweep);
    }
}

// Moves one-byte scales between plain rows and the 128x4 layout, either way, as a sweep.
//
// A vector of a tile is a word from each of four rows that lie 32 apart, and a thread takes one. A task is eight tiles
// along K and four neighbouring vectors of each, so that both sides are whole sectors.
// Assumes (checked by the host): rows are whole aligned words, and tiles are aligned to 16 bytes.
#include "cuda/kernels/convert/sweep.cuh"

constexpr int tile_bytes = 512;
constexpr int tile_vectors = tile_bytes / 16;

SMM_DEVICE void retile(const smm_sweep &sweep, const smm_task &task) {
    const bool makes_tiles = sweep.retile.makes_tiles;
    const smm_sweep_side &plain = makes_tiles ? sweep.source : sweep.target;
    const smm_sweep_side &tiled = makes_tiles ? sweep.target : sweep.source;
    const uint32_t k = task.span * SMM_RETILE_SPAN + smm_lane() / SMM_RETILE_VECTORS * 4;
    const uint32_t vector = task.row * SMM_RETILE_VECTORS + smm_lane() % SMM_RETILE_VECTORS;
    const uint32_t band = vector / tile_vectors;
    const uint32_t row = 128 * band + vector % tile_vectors;
    char *const in_rows = smm_row_address(plain, task.group, row) + k;
    char *const in_tile =
        smm_row_address(tiled, task.group, band) + (int64_t{k / 4} * tile_bytes + vector % tile_vectors * 16);
    smm_grid_dependency_wait();
    if (k >= sweep.k) {
        return;
    }
    uint32_t words[4] = {};
    if (!makes_tiles) {
        smm_load_vectors(in_tile, words);
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
        auto *word = reinterpret_cast<uint32_t *>(in_rows + i * tile_vectors * plain.row);
        const bool exists = row + i * tile_vectors < sweep.rows;
        if (exists && makes_tiles) {
            words[i] = __ldca(word);
        } else if (exists) {
            __stwb(word, words[i]);
        }
    }
    if (makes_tiles) {
        smm_store_vectors(in_tile, words);
    }
}

extern "C" __global__ void __launch_bounds__(SMM_SWEEP_MAX_THREADS)
    SMM_KERNEL_NAME(const __grid_constant__ smm_sweep sweep) {
    smm_for_each_task(sweep.tasks, [&](uint32_t index) { retile(sweep, smm_task_at(sweep, index)); });
}

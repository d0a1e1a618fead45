// The path for many rows. For each K_STEP of K:
//
//   B's block is decoded into panels of PANEL columns, K slowest       (stays in L2)
//   TILE_ROWS rows of A are decoded                                    (stay in L1)
//   a micro-kernel multiplies them by each panel, and adds to the sums (pass through L2)
//
// Each element's products are summed in the order of K, from zero in every step, so its bits depend on no other row.
#ifndef SMM_CPU_TUNED_PACKED_H
#define SMM_CPU_TUNED_PACKED_H

#include "cpu/epilogue.h"
#include "cpu/tuned/decode.h"

enum {
    PANEL = PANEL_VECTORS * LANES,
    // The padding keeps rows from sharing cache sets.
    ROW_PITCH = K_STEP + RUN,
    SUMS_PITCH = SMM_TILE_MAX_COLUMNS + RUN,
    PANEL_PITCH = K_STEP * PANEL + RUN,
    PREFETCH_STEPS = 8,
};

_Static_assert(PANEL % RUN == 0 && SMM_TILE_MAX_COLUMNS % PANEL == 0, "B is packed RUN columns at a time");
_Static_assert(TILE_ROWS <= (int)RUN, "the rows of A take the place of those of B");

typedef struct packed_scratch {
    float rows[RUN][ROW_PITCH];  // Of B while it is packed, and then of A.
    float column_scales[K_STEP / RUN][SMM_TILE_MAX_COLUMNS];
    float panels[SMM_TILE_MAX_COLUMNS / PANEL][PANEL_PITCH];
    float sums[][SUMS_PITCH];
} packed_scratch;

static float *packed_column(packed_scratch *scratch, int64_t column) {
    return scratch->panels[column / PANEL] + column % PANEL;
}

// Packs RUN columns by decoding their rows of B and transposing them.
static void pack_along_k(const smm_tile *tile, int64_t first, int64_t k, int64_t count, packed_scratch *scratch) {
    for (int64_t i = 0; i < RUN; i++) {
        if (first + i + PREFETCH_STEPS < tile->columns) {
            prefetch_row(&tile->b, smm_tile_b_row(tile, first + i + PREFETCH_STEPS), k, count);
        }
        if (first + i < tile->columns) {
            decode_row(&tile->b, smm_tile_b_row(tile, first + i), k, count, scratch->rows[i]);
        } else {
            memset(scratch->rows[i], 0, sizeof scratch->rows[i]);
        }
    }
    float *panel = packed_column(scratch, first);
    for (int64_t step = 0; step < count; step += 8) {
        for (int64_t i = 0; i < RUN; i += 8) {
            transpose_8x8(&scratch->rows[i][step], ROW_PITCH, panel + step * PANEL + i, PANEL);
        }
    }
}

// Whether RUN columns lie side by side in B, as in a row-major (K, N) matrix.
static bool columns_are_adjacent(const smm_tile *tile, int64_t first) {
    const smm_view *b = &tile->b;
    return b->row_stride == 1 && b->row_order == SMM_ROWS_IN_ORDER && has_whole_runs(b) && !b->zero_points &&
           first + RUN <= tile->columns &&
           smm_tile_b_row(tile, first + RUN - 1) == smm_tile_b_row(tile, first) + RUN - 1;
}

static void load_column_scales(const smm_tile *tile, int64_t first, int64_t k, int64_t count, packed_scratch *scratch) {
    for (int64_t column = first; column < first + RUN; column++) {
        float scales[SCALE_ROOM];
        expand_scales(&tile->b, smm_tile_b_row(tile, column), k, count, scales);
        for (int64_t run = 0; run * RUN < count; run++) {
            scratch->column_scales[run][column] = scales[run];
        }
    }
}

// Packs the adjacent columns that start at each of `firsts`, which need no transposing.
SPECIALISED void pack_along_n(smm_type type, const smm_tile *tile, const int64_t *firsts, int64_t length, int64_t k,
                              int64_t count, packed_scratch *scratch) {
    const int64_t pitch = smm_type_bytes(type, tile->b.k_stride);
    const uint8_t *origins[SMM_TILE_MAX_COLUMNS / RUN];
    for (int64_t i = 0; i < length; i++) {
        origins[i] = codes_at(&tile->b, smm_tile_b_row(tile, firsts[i]), k);
    }
    for (int64_t step = 0; step < count; step++) {
        const int64_t ahead = smm_min(step + PREFETCH_STEPS, count - 1);
        for (int64_t i = 0; i < length; i++) {
            __builtin_prefetch(origins[i] + ahead * pitch);
            vector run[RUN_VECTORS];
            decode_run(type, origins[i] + step * pitch, run);
            const float *scales = &scratch->column_scales[step / RUN][firsts[i]];
            float *packed = packed_column(scratch, firsts[i]) + step * PANEL;
            UNROLLED for (int64_t j = 0; j < RUN_VECTORS; j++) {
                store(packed + j * LANES, run[j] * decode_shortfall(type) * load(scales + j * LANES));
            }
        }
    }
}

static void pack_b(const smm_tile *tile, int64_t k, int64_t count, packed_scratch *scratch) {
    int64_t adjacent[SMM_TILE_MAX_COLUMNS / RUN];
    int64_t length = 0;
    for (int64_t first = 0; first < smm_round_up(tile->columns, PANEL); first += RUN) {
        if (columns_are_adjacent(tile, first)) {
            load_column_scales(tile, first, k, count, scratch);
            adjacent[length++] = first;
        } else {
            pack_along_k(tile, first, k, count, scratch);
        }
    }
    if (length) {
        WITH_ELEMENT_TYPE(tile->b.type, pack_along_n, tile, adjacent, length, k, count, scratch)
    }
}

SPECIALISED void multiply_panel(int64_t rows, int64_t count, const float *a, const float *panel, float *sums) {
    vector partial[TILE_ROWS][PANEL_VECTORS];
    UNROLLED for (int64_t row = 0; row < rows; row++) {
        UNROLLED for (int64_t i = 0; i < PANEL_VECTORS; i++) {
            partial[row][i] = splat(0);
            __builtin_prefetch(sums + row * SUMS_PITCH + i * LANES);
        }
    }
    _Pragma("GCC unroll 4") for (int64_t k = 0; k < count; k++) {
        vector b[PANEL_VECTORS];
        UNROLLED for (int64_t i = 0; i < PANEL_VECTORS; i++) {
            b[i] = load(panel + k * PANEL + i * LANES);
        }
        UNROLLED for (int64_t i = 0; i < PANEL; i += SMM_CACHE_LINE / sizeof(float)) {
            __builtin_prefetch(panel + (k + PREFETCH_STEPS) * PANEL + i);
        }
        UNROLLED for (int64_t row = 0; row < rows; row++) {
            const vector element = splat(a[row * ROW_PITCH + k]);
            UNROLLED for (int64_t i = 0; i < PANEL_VECTORS; i++) {
                partial[row][i] = multiply_add(element, b[i], partial[row][i]);
            }
        }
    }
    UNROLLED for (int64_t row = 0; row < rows; row++) {
        UNROLLED for (int64_t i = 0; i < PANEL_VECTORS; i++) {
            float *sum = sums + row * SUMS_PITCH + i * LANES;
            store(sum, load(sum) + partial[row][i]);
        }
    }
}

static void multiply_rows(const smm_tile *tile, int64_t first, int64_t k, int64_t count, packed_scratch *scratch) {
    const int64_t rows = smm_min(TILE_ROWS, tile->rows - first);
    for (int64_t i = 0; i < rows; i++) {
        decode_row(&tile->a, tile->first_row + first + i, k, count, scratch->rows[i]);
        if (first + i + TILE_ROWS < tile->rows) {
            prefetch_row(&tile->a, tile->first_row + first + i + TILE_ROWS, k, count);
        }
    }
    memset(scratch->rows + rows, 0, (size_t)(TILE_ROWS - rows) * sizeof scratch->rows[0]);
    const float *a = (const float *)scratch->rows;
    for (int64_t column = 0; column < tile->columns; column += PANEL) {
        float *sums = (float *)scratch->sums + first * SUMS_PITCH + column;
        if (rows > TILE_ROWS / 2) {
            multiply_panel(TILE_ROWS, count, a, packed_column(scratch, column), sums);
        } else {
            multiply_panel(TILE_ROWS / 2, count, a, packed_column(scratch, column), sums);
        }
    }
}

static size_t packed_scratch_bytes(int64_t rows) {
    return sizeof(packed_scratch) + (size_t)smm_round_up(rows, TILE_ROWS) * sizeof(float[SUMS_PITCH]);
}

static void compute_packed(const smm_tile *tile, packed_scratch *scratch) {
    memset(scratch->sums, 0, (size_t)smm_round_up(tile->rows, TILE_ROWS) * sizeof scratch->sums[0]);
    for (int64_t k = 0; k < tile->segment.k; k += K_STEP) {
        const int64_t count = smm_min(K_STEP, tile->segment.k - k);
        pack_b(tile, k, count, scratch);
        for (int64_t row = 0; row < tile->rows; row += TILE_ROWS) {
            multiply_rows(tile, row, k, count, scratch);
        }
    }
    for (int64_t row = 0; row < tile->rows; row++) {
        smm_finish_row_f32(tile, row, scratch->sums[row]);
    }
}

#endif

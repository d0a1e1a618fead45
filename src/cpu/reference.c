// The oracle: each element is decoded on its own, and products are summed in FP64 in the order of K.
#include "cpu/device.h"
#include "cpu/epilogue.h"
#include "cpu/kernel.h"

enum { K_STEP = 64 };

typedef struct reference_scratch {
    double b[K_STEP][SMM_TILE_MAX_COLUMNS];
    double sums[][SMM_TILE_MAX_COLUMNS];
} reference_scratch;

static size_t scratch_bytes(int64_t rows) {
    return sizeof(reference_scratch) + (size_t)rows * sizeof(double[SMM_TILE_MAX_COLUMNS]);
}

static double scaled_element(const smm_view *view, int64_t row, int64_t k) {
    return (double)smm_view_element(view, row, k) * smm_view_scale(view, row, k);
}

static void add_products(const smm_tile *tile, int64_t first_k, int64_t count, reference_scratch *scratch) {
    for (int64_t column = 0; column < tile->columns; column++) {
        for (int64_t k = 0; k < count; k++) {
            scratch->b[k][column] = scaled_element(&tile->b, smm_tile_b_row(tile, column), first_k + k);
        }
    }
    for (int64_t row = 0; row < tile->rows; row++) {
        for (int64_t k = 0; k < count; k++) {
            const double a = scaled_element(&tile->a, tile->first_row + row, first_k + k);
            for (int64_t column = 0; column < tile->columns; column++) {
                scratch->sums[row][column] += a * scratch->b[k][column];
            }
        }
    }
}

static void compute(const smm_tile *tile, void *memory) {
    reference_scratch *scratch = memory;
    memset(scratch->sums, 0, (size_t)tile->rows * sizeof scratch->sums[0]);
    for (int64_t k = 0; k < tile->segment.k; k += K_STEP) {
        add_products(tile, k, smm_min(K_STEP, tile->segment.k - k), scratch);
    }
    for (int64_t row = 0; row < tile->rows; row++) {
        smm_finish_row(tile, row, scratch->sums[row]);
    }
}

const smm_cpu_kernel smm_cpu_reference_kernel = {
    .name = "reference",
    .summary = "FP64 sums, one element at a time",
    .supports = SMM_CPU_SHARED_FEATURES | SMM_FEATURES_OF_FLOAT_OPERANDS | SMM_FEATURES_OF_INTEGER_OPERANDS,
    .tile_m = 1,
    .tile_n = SMM_TILE_COLUMN_STEP,
    .tile_k = K_STEP,
    .runs_here = smm_cpu_has_baseline,
    .scratch_bytes = scratch_bytes,
    .compute = compute};

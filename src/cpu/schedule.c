// Cuts each segment into tiles, which threads claim one at a time. K is never split, so no sum depends on the threads.
#include <omp.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "core/error.h"
#include "core/scaling.h"
#include "cpu/kernel.h"

// Decoding an element costs about as much as this many multiply-adds.
enum { DECODE_COST = 12 };

// Below this many multiply-adds, waking the other threads takes longer than the work.
static const double LEAST_PARALLEL_COST = 1 << 20;

typedef struct schedule {
    const smm_cpu_kernel *kernel;
    const smm_gemm_desc *desc;
    const smm_gemm_args *args;
    int64_t tile_rows;
    int64_t tile_columns;
    atomic_int_fast64_t next_tile;
} schedule;

typedef struct workload {
    int64_t segments;  // Those that have rows.
    int64_t rows;
    int64_t most_rows;
    double cost;
} workload;

static workload measure(const smm_gemm_desc *desc, const int32_t *counts) {
    workload work = {0};
    for (smm_segment segment = SMM_BEFORE_FIRST_SEGMENT; smm_next_segment(desc, counts, &segment);) {
        if (segment.rows) {
            work.segments++;
            work.rows += segment.rows;
            work.most_rows = smm_max(work.most_rows, segment.rows);
            work.cost += (double)(segment.rows + DECODE_COST) * (double)desc->n * (double)(segment.k + DECODE_COST);
        }
    }
    return work;
}

_Static_assert(SMM_TILE_MAX_COLUMNS % (2 * SMM_D_SCALE_BLOCK) == 0, "a tile must hold whole blocks of a gated D");

// A block of D's scales lies within one tile.
static int64_t column_step(const smm_gemm_desc *desc) {
    if (desc->d_scales.type == SMM_TYPE_NONE) {
        return SMM_TILE_COLUMN_STEP;
    }
    return smm_is_gated(desc->activation) ? 2 * SMM_D_SCALE_BLOCK : SMM_D_SCALE_BLOCK;
}

// Large tiles decode each element fewer times; small ones leave fewer threads idle in the last round.
static void choose_tile(schedule *plan, const workload *work, int threads) {
    const int64_t step = plan->kernel->tile_m;
    const int64_t typical_rows = smm_ceil_div(work->rows, work->segments);
    const int64_t fewest_cuts = smm_ceil_div(work->most_rows, SMM_TILE_MAX_ROWS / step * step);
    double least_cost = 0;
    for (int64_t cuts = fewest_cuts; cuts <= fewest_cuts * threads; cuts *= 2) {
        const int64_t rows = smm_round_up(smm_ceil_div(work->most_rows, cuts), step);
        const int64_t row_tiles = work->segments * smm_ceil_div(typical_rows, rows);
        const int64_t height = smm_min(rows, typical_rows);
        for (int64_t columns = SMM_TILE_MAX_COLUMNS; columns > 0; columns -= column_step(plan->desc)) {
            const int64_t width = smm_min(columns, plan->desc->n);
            const int64_t rounds = smm_ceil_div(row_tiles * smm_ceil_div(plan->desc->n, columns), threads);
            const double cost = (double)rounds * (double)(height * width + DECODE_COST * (height + width));
            if (least_cost == 0 || cost < least_cost) {
                least_cost = cost;
                plan->tile_rows = rows;
                plan->tile_columns = columns;
            }
        }
    }
}

static smm_view view_of(const smm_gemm_desc *desc, const smm_operand *operand, const smm_operand_args *buffers,
                        int64_t rows, const smm_segment *segment) {
    smm_view view = {.type = operand->type,
                     .row_order = operand->row_order,
                     .data = buffers->data,
                     .origin = segment->group * operand->group_stride + segment->first_k * operand->k_stride,
                     .row_stride = operand->row_stride,
                     .k_stride = operand->k_stride,
                     .scales = &operand->scales,
                     .scale_data = buffers->scales,
                     .scale_origin = segment->group * operand->scales.group_stride,
                     .first_k = segment->first_k,
                     .k_blocks = smm_ceil_div(desc->k, operand->scales.block_k)};
    if (desc->grouping == SMM_GROUPING_K_PACKED) {
        view.origin = segment->first_k * rows;
        view.row_stride = segment->k;
    }
    if (operand->scales.layout == SMM_SCALES_TILED_128X4_PER_GROUP) {
        view.scale_row_shift = smm_padded_group_row(segment->first_row, segment->group) - segment->first_row;
    }
    return view;
}

static void compute_tile(const schedule *plan, const smm_segment *segment, int64_t row_tile, int64_t column_tile,
                         void *scratch) {
    const smm_gemm_desc *desc = plan->desc;
    const int64_t skipped_rows = row_tile * plan->tile_rows;
    const int64_t first_column = column_tile * plan->tile_columns;
    smm_tile tile = {.desc = desc,
                     .args = plan->args,
                     .segment = *segment,
                     .a = view_of(desc, &desc->a, &plan->args->a, desc->m, segment),
                     .b = view_of(desc, &desc->b, &plan->args->b, desc->n, segment),
                     .first_row = segment->first_row + skipped_rows,
                     .rows = smm_min(plan->tile_rows, segment->rows - skipped_rows),
                     .first_column = first_column,
                     .columns = smm_min(plan->tile_columns, desc->n - first_column)};
    const smm_matrix *zeros = &desc->b_zero_points;
    const smm_scales as_scales = {
        zeros->type,          SMM_SCALES_STRIDED, 1, desc->b.scales.block_k, zeros->row_stride,
        zeros->column_stride, zeros->group_stride};
    smm_view zero_points = tile.b;
    zero_points.scales = &as_scales;
    zero_points.scale_data = plan->args->b_zero_points;
    zero_points.scale_origin = segment->group * zeros->group_stride;
    tile.b.zero_points = zeros->type == SMM_TYPE_NONE ? NULL : &zero_points;
    plan->kernel->compute(&tile, scratch);
}

// Tiles are numbered through the segments in order, so each thread walks the counts once and no list is needed.
static void claim_tiles(schedule *plan, void *scratch) {
    const int64_t column_tiles = smm_ceil_div(plan->desc->n, plan->tile_columns);
    int64_t claimed = atomic_fetch_add(&plan->next_tile, 1);
    int64_t first = 0;
    for (smm_segment segment = SMM_BEFORE_FIRST_SEGMENT; smm_next_segment(plan->desc, plan->args->counts, &segment);) {
        const int64_t end = first + smm_ceil_div(segment.rows, plan->tile_rows) * column_tiles;
        for (; claimed < end; claimed = atomic_fetch_add(&plan->next_tile, 1)) {
            compute_tile(plan, &segment, (claimed - first) / column_tiles, (claimed - first) % column_tiles, scratch);
        }
        first = end;
    }
}

smm_status smm_cpu_schedule(const smm_cpu_kernel *kernel, const smm_gemm_desc *desc, const smm_gemm_args *args,
                            int threads) {
    const workload work = measure(desc, args->counts);
    if (work.segments == 0) {
        return SMM_OK;
    }
    if (work.cost < LEAST_PARALLEL_COST) {
        threads = 1;
    }
    schedule plan = {
        .kernel = kernel, .desc = desc, .args = args, .tile_rows = kernel->tile_m, .tile_columns = column_step(desc)};
    choose_tile(&plan, &work, threads);

    // Plain malloc, because glibc reuses its blocks from call to call more readily than aligned ones.
    const size_t thread_bytes = (size_t)smm_round_up((int64_t)kernel->scratch_bytes(plan.tile_rows), SMM_CACHE_LINE);
    char *block = malloc(thread_bytes * (size_t)threads + SMM_CACHE_LINE);
    if (!block) {
        return smm_fail(SMM_ERROR_MEMORY, "no memory for %zu bytes of scratch on each of %d threads", thread_bytes,
                        threads);
    }
    char *scratch = block + -(uintptr_t)block % SMM_CACHE_LINE;
    if (threads == 1) {
        claim_tiles(&plan, scratch);
    } else {
#pragma omp parallel num_threads(threads)
        claim_tiles(&plan, scratch + thread_bytes * (size_t)omp_get_thread_num());
    }
    free(block);
    return SMM_OK;
}

// The path for a few rows, where reading B is the whole cost. A is decoded into L1; B is decoded in registers on its
// way from memory, and never stored. Each lane sums its own share of K, so the bits differ from the packed path's.
#ifndef SMM_CPU_TUNED_STREAM_H
#define SMM_CPU_TUNED_STREAM_H

#include "cpu/epilogue.h"
#include "cpu/tuned/decode.h"

enum { STREAM_MAX_ROWS = 8, STREAM_PREFETCH_ROWS = 4 };

typedef struct stream_scratch {
    float a[SCALE_SPAN];  // Shared equally among the rows.
    float scales[SCALE_ROOM];
    float zero_points[SCALE_ROOM];
    float sums[STREAM_MAX_ROWS][SMM_TILE_MAX_COLUMNS];
} stream_scratch;

// The part of K for which A is decoded.
typedef struct stream_span {
    int64_t k;
    int64_t count;
    int64_t vectorised;  // The rest, less than one step, is summed element by element.
    int64_t a_pitch;
} stream_span;

SPECIALISED int64_t stream_step(smm_type type) {
    return smm_type_is_4_bit(type) ? NIBBLE_CHUNK : 2 * RUN;
}

static bool can_stream(const smm_tile *tile) {
    const smm_view *b = &tile->b;
    const int64_t one_scale = smm_type_is_4_bit(b->type) ? RUN : stream_step(b->type);
    return tile->segment.rows <= STREAM_MAX_ROWS && !tile->desc->batch_invariant && b->k_stride == 1 &&
           b->first_k % one_scale == 0 && b->scales->block_k % one_scale == 0;
}

static void reorder_for_nibbles(float *chunk) {
    float in_order[NIBBLE_CHUNK];
    memcpy(in_order, chunk, sizeof in_order);
    UNROLLED for (int index = 0; index < NIBBLE_CHUNK_VECTORS; index++) {
        UNROLLED for (int lane = 0; lane < LANES; lane++) {
            chunk[index * LANES + lane] = in_order[nibble_chunk_element(index, lane)];
        }
    }
}

static void decode_a(const smm_tile *tile, const stream_span *span, stream_scratch *scratch) {
    for (int64_t row = 0; row < tile->rows; row++) {
        float *a = scratch->a + row * span->a_pitch;
        for (int64_t k = 0; k < span->vectorised; k += K_STEP) {
            decode_row(&tile->a, tile->first_row + row, span->k + k, smm_min(K_STEP, span->vectorised - k), a + k);
        }
        for (int64_t k = 0; smm_type_is_4_bit(tile->b.type) && k < span->vectorised; k += NIBBLE_CHUNK) {
            reorder_for_nibbles(a + k);
        }
    }
    const int64_t used = tile->rows * span->a_pitch;
    memset(scratch->a + used, 0, (size_t)(SCALE_SPAN - used) * sizeof(float));
}

// Adds one step of one column to `partial`, which has a vector for each row of A. `zero_points` may be NULL.
SPECIALISED void multiply_step(smm_type type, int64_t rows, const uint8_t *codes, const float *run_scales,
                               const float *zero_points, const float *a, vector *partial) {
    const int64_t vectors = stream_step(type) / LANES;
    const int64_t sets = smm_type_is_4_bit(type) ? 2 : 1;  // Vector i takes scales[i % sets].
    vector b[NIBBLE_CHUNK_VECTORS];
    vector scales[2];
    if (smm_type_is_4_bit(type)) {
        decode_nibble_chunk(type, codes, b);
        scales[0] = nibble_chunk_scales(run_scales, 0);
        scales[1] = nibble_chunk_scales(run_scales, 1);
    } else {
        decode_run(type, codes, b);
        decode_run(type, codes + smm_type_bytes(type, RUN), b + RUN_VECTORS);
        scales[0] = splat(run_scales[0]);
    }
    UNROLLED for (int64_t i = 0; zero_points && i < vectors; i++) {
        b[i] -= smm_type_is_4_bit(type) ? nibble_chunk_scales(zero_points, i % 2) : splat(zero_points[0]);
    }
    // Scale whichever are fewer: B's vectors, or the sums that they go into.
    if (rows * sets >= vectors) {
        UNROLLED for (int64_t i = 0; i < vectors; i++) {
            const vector scaled = b[i] * scales[i % sets];
            UNROLLED for (int64_t row = 0; row < rows; row++) {
                partial[row] = multiply_add(load(a + row * (SCALE_SPAN / rows) + i * LANES), scaled, partial[row]);
            }
        }
        return;
    }
    UNROLLED for (int64_t row = 0; row < rows; row++) {
        const float *a_row = a + row * (SCALE_SPAN / rows);
        UNROLLED for (int64_t set = 0; set < sets; set++) {
            vector sum = load(a_row + set * LANES) * b[set];
            UNROLLED for (int64_t i = set + sets; i < vectors; i += sets) {
                sum = multiply_add(load(a_row + i * LANES), b[i], sum);
            }
            partial[row] = multiply_add(sum, scales[set], partial[row]);
        }
    }
}

SPECIALISED float sum_lanes(vector value) {
    typedef float quad __attribute__((vector_size(4 * sizeof(float))));
    quad quads[LANES / 4];
    memcpy(quads, &value, sizeof value);
    UNROLLED for (int i = 1; i < LANES / 4; i++) {
        quads[0] += quads[i];
    }
    return (quads[0][0] + quads[0][2]) + (quads[0][1] + quads[0][3]);
}

typedef struct stream_column {
    const uint8_t *codes;
    const uint8_t *later_codes;  // To prefetch.
    int64_t expanded;            // Which scales are in the scratch; the rows of a block share theirs.
} stream_column;

SPECIALISED void start_column(const smm_tile *tile, const stream_span *span, int64_t index, stream_scratch *scratch,
                              stream_column *column) {
    const int64_t b_row = smm_tile_b_row(tile, index);
    const int64_t later_row = smm_tile_b_row(tile, smm_min(index + STREAM_PREFETCH_ROWS, tile->columns - 1));
    const int64_t scale_index = smm_view_scale_index(&tile->b, b_row, 0);
    if (scale_index != column->expanded) {
        column->expanded = scale_index;
        expand_scales(&tile->b, b_row, span->k, span->vectorised, scratch->scales);
        prefetch_scales(&tile->b, later_row, span->k, span->vectorised);
    }
    if (tile->b.zero_points) {
        expand_scales(tile->b.zero_points, b_row, span->k, span->vectorised, scratch->zero_points);
        prefetch_scales(tile->b.zero_points, later_row, span->k, span->vectorised);
    }
    column->codes = codes_at(&tile->b, b_row, span->k);
    column->later_codes = codes_at(&tile->b, later_row, span->k);
}

SPECIALISED void stream_columns(smm_type type, int64_t rows, const smm_tile *tile, const stream_span *span,
                                stream_scratch *scratch) {
    const int64_t step = stream_step(type);
    const int64_t steps = span->vectorised / step;
    const bool is_shifted = smm_type_is_in(type, SMM_TYPES_INTEGER) && tile->b.zero_points;
    stream_column b = {.expanded = -1};
    for (int64_t column = 0; column < tile->columns; column++) {
        start_column(tile, span, column, scratch, &b);
        vector partial[STREAM_MAX_ROWS];
        UNROLLED for (int64_t row = 0; row < rows; row++) {
            partial[row] = splat(0);
        }
        for (int64_t done = 0; done < steps; done++) {
            const int64_t offset = done * smm_type_bytes(type, step);
            __builtin_prefetch(b.later_codes + offset, 0, 2);
            const int64_t run = done * (step / RUN);
            multiply_step(type, rows, b.codes + offset, scratch->scales + run,
                          is_shifted ? scratch->zero_points + run : NULL, scratch->a + done * step, partial);
        }
        UNROLLED for (int64_t row = 0; row < rows; row++) {
            scratch->sums[row][column] += sum_lanes(partial[row]) * decode_shortfall(type);
        }
    }
}

SPECIALISED void stream_typed(smm_type type, const smm_tile *tile, const stream_span *span, stream_scratch *scratch) {
    switch (SCALE_SPAN / span->a_pitch) {
        case 1:
            stream_columns(type, 1, tile, span, scratch);
            break;
        case 2:
            stream_columns(type, 2, tile, span, scratch);
            break;
        case 4:
            stream_columns(type, 4, tile, span, scratch);
            break;
        default:
            stream_columns(type, STREAM_MAX_ROWS, tile, span, scratch);
    }
}

// GCC interleaves independent sums on x86 only when asked. That gains a fifth here, but makes the packed path spill.
#ifndef __clang__
__attribute__((noinline, optimize("schedule-insns", "sched-pressure")))
#endif
static void
add_steps(const smm_tile *tile, const stream_span *span, stream_scratch *scratch) {
    decode_a(tile, span, scratch);
    WITH_ELEMENT_TYPE(tile->b.type, stream_typed, tile, span, scratch)
}

static void add_remainder(const smm_tile *tile, const stream_span *span, stream_scratch *scratch) {
    const int64_t count = span->count - span->vectorised;
    for (int64_t row = 0; count && row < tile->rows; row++) {
        decode_row(&tile->a, tile->first_row + row, span->k + span->vectorised, count, scratch->a + row * NIBBLE_CHUNK);
    }
    for (int64_t column = 0; count && column < tile->columns; column++) {
        float b[NIBBLE_CHUNK];
        decode_row(&tile->b, smm_tile_b_row(tile, column), span->k + span->vectorised, count, b);
        for (int64_t row = 0; row < tile->rows; row++) {
            const float *a = scratch->a + row * NIBBLE_CHUNK;
            float sum = 0;
            for (int64_t i = 0; i < count; i++) {
                sum += a[i] * b[i];
            }
            scratch->sums[row][column] += sum;
        }
    }
}

/// Adds the vectorised part of a span to the sums.
typedef void (*stream_steps)(const smm_tile *tile, const stream_span *span, stream_scratch *scratch);

/// Each instruction set defines this: add_steps(), unless it has a quicker way for the tile.
static stream_steps choose_steps(const smm_tile *tile);

static void compute_streamed(const smm_tile *tile, stream_scratch *scratch) {
    // Going by the segment's rows, not the tile's, keeps the order of sums the same however it was cut.
    stream_span span = {.a_pitch = SCALE_SPAN};
    while (SCALE_SPAN / span.a_pitch < tile->segment.rows) {
        span.a_pitch /= 2;
    }
    memset(scratch->sums, 0, sizeof scratch->sums);
    for (; span.k < tile->segment.k; span.k += span.a_pitch) {
        span.count = smm_min(span.a_pitch, tile->segment.k - span.k);
        span.vectorised = span.count - span.count % stream_step(tile->b.type);
        if (span.vectorised) {
            choose_steps(tile)(tile, &span, scratch);
        }
        add_remainder(tile, &span, scratch);
    }
    for (int64_t row = 0; row < tile->rows; row++) {
        smm_finish_row_f32(tile, row, scratch->sums[row]);
    }
}

#endif

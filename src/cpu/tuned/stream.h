// The path for a few rows, where reading B is the whole cost. A is decoded into L1; B is decoded in registers on its
// way from memory, and never stored. Each lane sums its own share of K, so the bits differ from the packed path's.
#ifndef SMM_CPU_TUNED_STREAM_H
#define SMM_CPU_TUNED_STREAM_H

#include "cpu/epilogue.h"
#include "cpu/tuned/decode.h"

enum { STREAM_MAX_ROWS = 8, STREAM_MAX_COLUMNS = 4 };

typedef struct stream_scratch {
    float a[SCALE_SPAN];  // Shared equally among the rows.
    float scales[STREAM_MAX_COLUMNS][SCALE_ROOM];
    float sums[STREAM_MAX_ROWS][SMM_TILE_MAX_COLUMNS];
} stream_scratch;

// The part of K for which A is decoded.
typedef struct stream_span {
    int64_t k;
    int64_t count;
    int64_t vectorised;  // The rest, less than one step, is summed element by element.
    int64_t a_pitch;
} stream_span;

static bool can_stream(const smm_tile *tile) {
    return tile->segment.rows <= STREAM_MAX_ROWS && !tile->desc->batch_invariant && tile->b.k_stride == 1 &&
           has_whole_runs(&tile->b);
}

static void reorder_for_e2m1(float *chunk) {
    float in_order[E2M1_CHUNK];
    memcpy(in_order, chunk, sizeof in_order);
    UNROLLED for (int index = 0; index < E2M1_CHUNK_VECTORS; index++) {
        UNROLLED for (int lane = 0; lane < LANES; lane++) {
            chunk[index * LANES + lane] = in_order[e2m1_chunk_element(index, lane)];
        }
    }
}

static void decode_a(const smm_tile *tile, const stream_span *span, stream_scratch *scratch) {
    for (int64_t row = 0; row < tile->rows; row++) {
        float *a = scratch->a + row * span->a_pitch;
        for (int64_t k = 0; k < span->count; k += K_STEP) {
            decode_row(&tile->a, tile->first_row + row, span->k + k, smm_min(K_STEP, span->count - k), a + k);
        }
        for (int64_t k = 0; tile->b.type == SMM_TYPE_E2M1 && k < span->vectorised; k += E2M1_CHUNK) {
            reorder_for_e2m1(a + k);
        }
    }
    const int64_t used = tile->rows * span->a_pitch;
    memset(scratch->a + used, 0, (size_t)(SCALE_SPAN - used) * sizeof(float));
}

SPECIALISED int64_t stream_step(smm_type type) {
    return type == SMM_TYPE_E2M1 ? E2M1_CHUNK : 2 * RUN;
}

SPECIALISED void decode_step(smm_type type, const uint8_t *codes, const float *scales, vector *values) {
    if (type == SMM_TYPE_E2M1) {
        decode_e2m1_chunk(codes, scales, values);
        return;
    }
    UNROLLED for (int64_t run = 0; run < 2; run++) {
        decode_run(type, codes + smm_type_bytes(type, run * RUN), values + run * RUN_VECTORS);
        UNROLLED for (int64_t i = 0; i < RUN_VECTORS; i++) {
            values[run * RUN_VECTORS + i] *= scales[run];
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

SPECIALISED int64_t stream_columns(int64_t rows) {
    return smm_min(STREAM_SUMS / rows, STREAM_MAX_COLUMNS);
}

// Adds to the sums of stream_columns(rows) columns from `first`. Past the tile's edge it repeats the last column.
SPECIALISED void stream_block(smm_type type, int64_t rows, const smm_tile *tile, const stream_span *span, int64_t first,
                              stream_scratch *scratch) {
    const int64_t columns = stream_columns(rows);
    const uint8_t *codes[STREAM_MAX_COLUMNS];
    const uint8_t *upcoming[STREAM_MAX_COLUMNS];
    vector partial[STREAM_MAX_COLUMNS][STREAM_MAX_ROWS];
    UNROLLED for (int64_t column = 0; column < columns; column++) {
        const int64_t b_row = smm_tile_b_row(tile, smm_min(first + column, tile->columns - 1));
        const int64_t later_row = smm_tile_b_row(tile, smm_min(first + column + STREAM_MAX_COLUMNS, tile->columns - 1));
        codes[column] = codes_at(&tile->b, b_row, span->k);
        upcoming[column] = codes_at(&tile->b, later_row, span->k);
        expand_scales(&tile->b, b_row, span->k, span->vectorised, scratch->scales[column]);
        UNROLLED for (int64_t row = 0; row < rows; row++) {
            partial[column][row] = splat(0);
        }
    }
    const int64_t step = stream_step(type);
    const int64_t steps = span->vectorised / step;
    for (int64_t done = 0; done < steps; done++) {
        const int64_t offset = done * smm_type_bytes(type, step);
        UNROLLED for (int64_t column = 0; column < columns; column++) {
            __builtin_prefetch(upcoming[column] + offset, 0, 2);
            vector b[E2M1_CHUNK_VECTORS];
            decode_step(type, codes[column] + offset, &scratch->scales[column][done * (step / RUN)], b);
            UNROLLED for (int64_t i = 0; i < step / LANES; i++) {
                UNROLLED for (int64_t row = 0; row < rows; row++) {
                    const vector a = load(scratch->a + row * (SCALE_SPAN / rows) + done * step + i * LANES);
                    partial[column][row] = multiply_add(a, b[i], partial[column][row]);
                }
            }
        }
    }
    UNROLLED for (int64_t column = 0; column < columns; column++) {
        UNROLLED for (int64_t row = 0; row < rows; row++) {
            scratch->sums[row][first + column] += sum_lanes(partial[column][row]) * decode_shortfall(type);
        }
    }
}

SPECIALISED void stream_blocks(smm_type type, int64_t rows, const smm_tile *tile, const stream_span *span,
                               stream_scratch *scratch) {
    for (int64_t first = 0; first < tile->columns; first += stream_columns(rows)) {
        stream_block(type, rows, tile, span, first, scratch);
    }
}

SPECIALISED void stream_typed(smm_type type, const smm_tile *tile, const stream_span *span, stream_scratch *scratch) {
    switch (SCALE_SPAN / span->a_pitch) {
        case 1:
            stream_blocks(type, 1, tile, span, scratch);
            break;
        case 2:
            stream_blocks(type, 2, tile, span, scratch);
            break;
        case 4:
            stream_blocks(type, 4, tile, span, scratch);
            break;
        default:
            stream_blocks(type, STREAM_MAX_ROWS, tile, span, scratch);
    }
}

static void add_remainder(const smm_tile *tile, const stream_span *span, stream_scratch *scratch) {
    const int64_t count = span->count - span->vectorised;
    for (int64_t column = 0; count && column < tile->columns; column++) {
        float b[E2M1_CHUNK];
        decode_row(&tile->b, smm_tile_b_row(tile, column), span->k + span->vectorised, count, b);
        for (int64_t row = 0; row < tile->rows; row++) {
            const float *a = scratch->a + row * span->a_pitch + span->vectorised;
            float sum = 0;
            for (int64_t i = 0; i < count; i++) {
                sum += a[i] * b[i];
            }
            scratch->sums[row][column] += sum;
        }
    }
}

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
        decode_a(tile, &span, scratch);
        if (span.vectorised) {
            WITH_ELEMENT_TYPE(tile->b.type, stream_typed, tile, &span, scratch)
        }
        add_remainder(tile, &span, scratch);
    }
    for (int64_t row = 0; row < tile->rows; row++) {
        smm_finish_row_f32(tile, row, scratch->sums[row]);
    }
}

#endif

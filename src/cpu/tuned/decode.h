// From part of an operand's row to scaled f32 values.
#ifndef SMM_CPU_TUNED_DECODE_H
#define SMM_CPU_TUNED_DECODE_H

#include "cpu/kernel.h"
#include "cpu/tuned/vector.h"
#include "cpu/with_type.h"

enum {
    K_STEP = 256,       // The most elements that decode_row() takes.
    SCALE_SPAN = 4096,  // The most that expand_scales() takes.
    SCALE_ROOM = SCALE_SPAN / RUN + RUN,
};

/// Whether runs counted from the segment's start each have one scale, and start on a byte.
static bool has_whole_runs(const smm_view *view) {
    return view->first_k % RUN == 0;
}

SPECIALISED const uint8_t *codes_at(const smm_view *view, int64_t row, int64_t k) {
    return (const uint8_t *)view->data + smm_type_bytes(view->type, smm_view_index(view, row, k));
}

SPECIALISED void store_run(smm_type type, const uint8_t *codes, const float *scale, const float *zero_point,
                           float *values) {
    vector run[RUN_VECTORS];
    decode_run(type, codes, run);
    UNROLLED for (int64_t i = 0; i < RUN_VECTORS; i++) {
        const bool is_shifted = smm_type_is_in(type, SMM_TYPES_INTEGER) && zero_point;
        const vector exact = is_shifted ? run[i] - *zero_point : run[i] * decode_shortfall(type);
        store(values + i * LANES, scale ? exact * *scale : exact);
    }
}

// Writes whole runs, but reads only `count` elements. `scales` and `zero_points` have one for each run, or are NULL.
SPECIALISED void decode_typed(smm_type type, const uint8_t *codes, int64_t count, const float *scales,
                              const float *zero_points, float *values) {
    const int64_t run_bytes = smm_type_bytes(type, RUN);
    const int64_t runs = count / RUN;
    for (int64_t run = 0; run < runs; run++) {
        store_run(type, codes + run * run_bytes, scales ? scales + run : NULL, zero_points ? zero_points + run : NULL,
                  values + run * RUN);
    }
    if (count % RUN) {
        uint8_t padded[RUN * sizeof(uint16_t)] = {0};
        memcpy(padded, codes + runs * run_bytes, (size_t)smm_type_bytes(type, count % RUN));
        store_run(type, padded, scales ? scales + runs : NULL, zero_points ? zero_points + runs : NULL,
                  values + runs * RUN);
    }
}

// Returns a row's one-byte scales side by side: where they lie if they are so already, or else in `gathered`.
static const uint8_t *gather_scale_codes(const smm_view *view, const uint8_t *row, int64_t first, int64_t count,
                                         uint8_t *gathered) {
    const smm_scales *scales = view->scales;
    if (scales->layout == SMM_SCALES_STRIDED && scales->k_stride == 1) {
        return row + first;
    }
    if (scales->layout != SMM_SCALES_STRIDED && first % 4 == 0) {
        const int64_t tile_bytes = smm_scale_offset(scales, view->k_blocks, 0, 4);
        for (int64_t i = 0; i < count; i += 4) {
            memcpy(gathered + i, row + (first + i) / 4 * tile_bytes, 4);
        }
        return gathered;
    }
    for (int64_t i = 0; i < count; i++) {
        gathered[i] = row[smm_scale_offset(scales, view->k_blocks, 0, first + i)];
    }
    return gathered;
}

// Writes each value `copies` times. Codes 0 and 255, which are 2^-127 and NaN, both need the top bit of the mantissa;
// working in the upper half of an f32 lets the compiler test twice as many at once.
SPECIALISED void decode_e8m0_scales(const uint8_t *codes, int64_t count, int64_t copies, float *restrict values) {
    for (int64_t i = 0; i < count; i++) {
        const uint8_t mantissa = (uint8_t)(codes[i] + 1) <= 1 ? 0x40 : 0;
        const uint16_t upper_half = (uint16_t)(codes[i] << 7 | mantissa);
        UNROLLED for (int64_t copy = 0; copy < copies; copy++) {
            values[i * copies + copy] = smm_decode_bf16(upper_half);
        }
    }
}

static void load_scales(const smm_view *view, int64_t row, int64_t first, int64_t count, float *restrict values) {
    const int64_t origin = smm_view_scale_index(view, row, 0);
    if (view->scales->type == SMM_TYPE_F32) {
        for (int64_t i = 0; i < count; i++) {
            values[i] = ((const float *)view->scale_data)[origin + (first + i) * view->scales->k_stride];
        }
        return;
    }
    uint16_t gathered[SCALE_ROOM];
    const uint8_t *codes = (const uint8_t *)gathered;
    if (!smm_type_is_in(view->scales->type, SMM_TYPES_16_BIT)) {
        codes = gather_scale_codes(view, (const uint8_t *)view->scale_data + origin, first, count, (uint8_t *)gathered);
    } else if (view->scales->k_stride == 1) {
        codes = (const uint8_t *)view->scale_data + (origin + first) * 2;
    } else {
        for (int64_t i = 0; i < count; i++) {
            gathered[i] = ((const uint16_t *)view->scale_data)[origin + (first + i) * view->scales->k_stride];
        }
    }
    if (view->scales->type == SMM_TYPE_E8M0) {
        decode_e8m0_scales(codes, count, 1, values);
        return;
    }
    WITH_ELEMENT_TYPE(view->scales->type, decode_typed, codes, count, NULL, NULL, values)
}

SPECIALISED void fill(float *values, int64_t first, int64_t end, float value) {
    for (int64_t i = first; i < end; i += LANES) {
        store(values + i, splat(value));
    }
}

/// Writes the scale of each run in `count` elements from `k`, and may write over the rest of `scales`.
static void expand_scales(const smm_view *view, int64_t row, int64_t k, int64_t count, float scales[SCALE_ROOM]) {
    const uint32_t runs = (uint32_t)smm_ceil_div(count, RUN);
    if (view->scales->type == SMM_TYPE_NONE) {
        fill(scales, 0, runs, 1);
        return;
    }
    const uint32_t first_run = (uint32_t)((view->first_k + k) / RUN);
    const uint32_t block_runs = (uint32_t)(view->scales->block_k / RUN);
    if (block_runs == 1) {
        load_scales(view, row, first_run, runs, scales);
        return;
    }
    const uint32_t skipped = first_run % block_runs;
    const int64_t blocks = (skipped + runs + block_runs - 1) / block_runs;
    if (view->scales->type == SMM_TYPE_E8M0 && block_runs == 2 && skipped == 0) {
        uint8_t gathered[SCALE_ROOM];
        const uint8_t *codes = (const uint8_t *)view->scale_data + smm_view_scale_index(view, row, 0);
        decode_e8m0_scales(gather_scale_codes(view, codes, first_run / 2, blocks, gathered), blocks, 2, scales);
        return;
    }
    float values[SCALE_ROOM];
    load_scales(view, row, first_run / block_runs, blocks, values);
    if (block_runs == 2 && skipped == 0) {
        for (int64_t i = 0; i < blocks; i++) {
            scales[2 * i] = scales[2 * i + 1] = values[i];
        }
        return;
    }
    for (int64_t i = 0, first = -(int64_t)skipped; i < blocks; i++, first += block_runs) {
        fill(scales, smm_max(first, 0), smm_min(first + block_runs, runs), values[i]);
    }
}

// For an operand whose K is not contiguous, which never has 4 bits.
static void gather_codes(const smm_view *view, int64_t row, int64_t k, int64_t count, uint16_t *gathered) {
    const int64_t first = smm_view_index(view, row, k);
    const int64_t stride = view->k_stride;
    if (smm_type_bits(view->type) == 16) {
        for (int64_t i = 0; i < count; i++) {
            gathered[i] = ((const uint16_t *)view->data)[first + i * stride];
        }
        return;
    }
    const uint8_t *codes = view->data;
    for (int64_t i = 0; i < count; i++) {
        ((uint8_t *)gathered)[i] = codes[first + i * stride];
    }
}

/// Decodes and scales up to K_STEP elements from `k`, a multiple of RUN. `values` has room for whole runs.
static void decode_row(const smm_view *view, int64_t row, int64_t k, int64_t count, float *values) {
    if (!has_whole_runs(view)) {
        for (int64_t i = 0; i < count; i++) {
            values[i] = smm_view_element(view, row, k + i) * smm_view_scale(view, row, k + i);
        }
        return;
    }
    float scales[SCALE_ROOM];
    expand_scales(view, row, k, count, scales);
    float zero_points[SCALE_ROOM];
    if (view->zero_points) {
        expand_scales(view->zero_points, row, k, count, zero_points);
    }
    uint16_t gathered[K_STEP];
    const uint8_t *codes = codes_at(view, row, k);
    if (view->k_stride != 1) {
        gather_codes(view, row, k, count, gathered);
        codes = (const uint8_t *)gathered;
    }
    WITH_ELEMENT_TYPE(view->type, decode_typed, codes, count, scales, view->zero_points ? zero_points : NULL, values)
}

SPECIALISED void prefetch_bytes(const uint8_t *first, int64_t count) {
    const int64_t skipped = (int64_t)((uintptr_t)first % SMM_CACHE_LINE);
    for (int64_t i = 0; i < skipped + count; i += SMM_CACHE_LINE) {
        __builtin_prefetch(first + i - skipped);
    }
}

// Only scales of one or two bytes are dense enough to be worth it.
SPECIALISED void prefetch_scales(const smm_view *view, int64_t row, int64_t k, int64_t count) {
    if (view->scales->k_stride == 1 && view->scales->type != SMM_TYPE_F32) {
        const uint32_t block_k = (uint32_t)view->scales->block_k;
        const int64_t first = smm_view_scale_index(view, row, (uint32_t)(view->first_k + k) / block_k);
        const int shift = smm_type_is_in(view->scales->type, SMM_TYPES_16_BIT);
        prefetch_bytes((const uint8_t *)view->scale_data + (first << shift), (int64_t)((uint32_t)count / block_k)
                                                                                 << shift);
    }
}

/// Rows lie too far apart for the processor to see the next one coming. These functions must be inlined, or the
/// compiler finds that they do nothing and drops the calls.
SPECIALISED void prefetch_row(const smm_view *view, int64_t row, int64_t k, int64_t count) {
    if (view->k_stride == 1) {
        prefetch_bytes(codes_at(view, row, k), smm_type_bytes(view->type, count));
    }
    prefetch_scales(view, row, k, count);
}

#endif

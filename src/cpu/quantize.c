// Work goes by runs: up to RUN consecutive elements of one row, held as f32. Each loop over a run has one type, so
// that the compiler can vectorise it.
#include "cpu/quantize.h"

#include <stdlib.h>

#include "core/checks.h"
#include "core/rewrite.h"
#include "cpu/threads.h"
#include "cpu/with_type.h"

enum { RUN = 256, ELEMENTS_PER_THREAD = 1 << 14 };

typedef struct run {
    int32_t group;
    int32_t row;
    int64_t k;
    int32_t count;
} run;

// Rows `row` to `row_end` and columns `k` to `k_end` of one matrix.
typedef struct region {
    int32_t group;
    int32_t row;
    int32_t row_end;
    int64_t k;
    int64_t k_end;
} region;

#define ALWAYS_INLINE static inline __attribute__((always_inline))

ALWAYS_INLINE void load_codes(smm_type type, const smm_side *side, run at, uint32_t *restrict codes) {
    const int64_t stride = side->layout.k_stride;
    const int64_t first = smm_row_start(side, at.group, at.row) + at.k * stride;
    if (stride == 1) {
        for (int32_t i = 0; i < at.count; i++) {
            codes[i] = smm_load_code(type, side->data, first + i);
        }
        return;
    }
    for (int32_t i = 0; i < at.count; i++) {
        codes[i] = smm_load_code(type, side->data, first + i * stride);
    }
}

ALWAYS_INLINE void store_codes(smm_type type, const smm_side *side, run at, const uint32_t *restrict codes) {
    void *data = side->data;
    const int64_t stride = side->layout.k_stride;
    const int64_t first = smm_row_start(side, at.group, at.row) + at.k * stride;
    if (smm_type_is_4_bit(type)) {  // Its runs start on even elements.
        for (int32_t i = 0; i < at.count; i += 2) {
            ((uint8_t *)data)[(first + i) / 2] = (uint8_t)(codes[i] | (i + 1 < at.count ? codes[i + 1] << 4 : 0));
        }
        return;
    }
    for (int32_t i = 0; i < at.count; i++) {
        smm_store_code(type, data, first + i * stride, codes[i]);
    }
}

ALWAYS_INLINE void decode_codes(smm_type type, int32_t count, const uint32_t *codes, float *restrict values) {
    for (int32_t i = 0; i < count; i++) {
        values[i] = smm_decode(type, codes[i]);
    }
}

ALWAYS_INLINE void encode_values(smm_type type, int32_t count, const float *values, uint32_t *restrict codes) {
    for (int32_t i = 0; i < count; i++) {
        codes[i] = smm_encode(type, values[i]);
    }
}

static void read_packed_codes(const smm_conversion *conversion, run at, uint32_t *codes) {
    const smm_side *from = &conversion->from;
    const int32_t row = smm_stored_row(from->layout.row_order, at.row);
    smm_k_span span = {0, 0};
    for (int32_t i = 0; i < at.count; i++) {
        const int32_t k = (int32_t)at.k + i;
        if (k - span.start >= span.size) {
            span = smm_k_span_of(conversion, k);
        }
        codes[i] =
            span.size ? smm_load_code(from->layout.type, from->data, smm_packed_offset(conversion, span, row, k)) : 0;
    }
}

static void read_codes(const smm_conversion *conversion, run at, uint32_t *codes) {
    if (conversion->grouping == SMM_GROUPING_K_PACKED) {
        read_packed_codes(conversion, at, codes);
        return;
    }
    WITH_TYPE(conversion->from.layout.type, load_codes, &conversion->from, at, codes)
}

static void write_codes(const smm_conversion *conversion, run at, const uint32_t *codes) {
    WITH_TYPE(conversion->to.layout.type, store_codes, &conversion->to, at, codes)
}

static void read_stored_values(const smm_conversion *conversion, run at, float *values) {
    uint32_t codes[RUN];
    read_codes(conversion, at, codes);
    WITH_TYPE(conversion->from.layout.type, decode_codes, at.count, codes, values)
}

static void read_values(const smm_conversion *conversion, run at, float *values) {
    read_stored_values(conversion, at, values);
    if (!conversion->is_gated) {
        return;
    }
    const smm_type type = conversion->from.layout.type;
    float linear[RUN];
    at.k += conversion->k;
    read_stored_values(conversion, at, linear);
    for (int32_t i = 0; i < at.count; i++) {
        // In f32, as a model's own activation is, so that the two round alike.
        values[i] = smm_decode(type, smm_encode(type, values[i] / (1 + expf(-values[i])) * linear[i]));
    }
}

static void write_values(const smm_conversion *conversion, run at, const float *values) {
    uint32_t codes[RUN];
    WITH_TYPE(conversion->to.layout.type, encode_values, at.count, values, codes)
    write_codes(conversion, at, codes);
}

static run run_at(region area, int32_t row, int64_t k) {
    return (run){area.group, row, k, (int32_t)smm_min(RUN, area.k_end - k)};
}

static uint32_t amax_of(const smm_conversion *conversion, region area, bool finite_only) {
    uint32_t amax = 0;
    float values[RUN];
    for (int32_t row = area.row; row < area.row_end; row++) {
        for (int64_t k = area.k; k < area.k_end; k += RUN) {
            const run at = run_at(area, row, k);
            read_values(conversion, at, values);
            for (int32_t i = 0; i < at.count; i++) {
                amax = smm_amax_with(amax, values[i], finite_only);
            }
        }
    }
    return amax;
}

static void scale_region(const smm_conversion *conversion, region area, smm_block_scale scale) {
    float values[RUN];
    for (int32_t row = area.row; row < area.row_end; row++) {
        for (int64_t k = area.k; k < area.k_end; k += RUN) {
            const run at = run_at(area, row, k);
            read_values(conversion, at, values);
            for (int32_t i = 0; i < at.count; i++) {
                values[i] = smm_apply_scale(conversion->scaling.rule, values[i], scale);
            }
            write_values(conversion, at, values);
        }
    }
}

static region row_of(region area, int32_t row) {
    return (region){area.group, row, row + 1, area.k, area.k_end};
}

// Entering a parallel region costs more than a small block does, even with one thread.
static uint32_t shared_amax_of(const smm_conversion *conversion, region area, bool finite_only, int threads) {
    if (threads == 1) {
        return amax_of(conversion, area, finite_only);
    }
    uint32_t amax = 0;
#pragma omp parallel for num_threads(threads) reduction(max : amax)
    for (int32_t row = area.row; row < area.row_end; row++) {
        amax = (uint32_t)smm_max(amax, amax_of(conversion, row_of(area, row), finite_only));
    }
    return amax;
}

static void shared_scale_region(const smm_conversion *conversion, region area, smm_block_scale scale, int threads) {
    if (threads == 1) {
        scale_region(conversion, area, scale);
        return;
    }
#pragma omp parallel for num_threads(threads)
    for (int32_t row = area.row; row < area.row_end; row++) {
        scale_region(conversion, row_of(area, row), scale);
    }
}

static float stored_scale(const smm_conversion *conversion, const smm_side *side, smm_block_index block) {
    int64_t row_block = smm_stored_row_block(side, block.row_block);
    if (side->layout.scales.layout == SMM_SCALES_TILED_128X4_PER_GROUP) {
        row_block = smm_per_group_scale_row(conversion, block.row_block, 0, 0);
    }
    return row_block < 0 ? 1.0F : smm_read_scale(conversion, side, block.group, row_block, block.k_block);
}

static smm_range range_of(const smm_conversion *conversion, region area) {
    smm_range range = {0, 0};
    float values[RUN];
    for (int64_t k = area.k; k < area.k_end; k += RUN) {
        const run at = run_at(area, area.row, k);
        read_values(conversion, at, values);
        for (int32_t i = 0; i < at.count; i++) {
            range = smm_range_with(range, values[i]);
        }
    }
    return range;
}

// `area` is one row of a block.
static void shift_region(const smm_conversion *conversion, region area, float factor, int32_t zero_point) {
    const bool quantizes = conversion->kind == SMM_CONVERSION_QUANTIZE;
    float values[RUN];
    for (int64_t k = area.k; k < area.k_end; k += RUN) {
        const run at = run_at(area, area.row, k);
        read_values(conversion, at, values);
        for (int32_t i = 0; i < at.count; i++) {
            values[i] = quantizes ? smm_apply_zero_point(values[i], factor, zero_point)
                                  : (values[i] - (float)zero_point) * factor;
        }
        write_values(conversion, at, values);
    }
}

// Quantises or dequantises one scale block.
static void convert_block(const smm_conversion *conversion, smm_block_index block, int threads) {
    const smm_side *side = conversion->kind == SMM_CONVERSION_QUANTIZE ? &conversion->to : &conversion->from;
    const smm_scales *scales = &side->layout.scales;
    const int64_t row = block.row_block * scales->block_rows;
    const int64_t k = block.k_block * scales->block_k;
    const region area = {block.group, (int32_t)row,
                         (int32_t)smm_min(row + scales->block_rows, smm_rows_of(conversion, block.group)), k,
                         smm_min(k + scales->block_k, conversion->k)};
    if (area.row >= area.row_end) {
        return;
    }
    const smm_scaling *scaling = &conversion->scaling;
    const float global = smm_read_global_scale(side, block.group);
    int8_t *zero_point =
        smm_has_zero_points(conversion) ? smm_zero_point_at(conversion, block.group, area.row, block.k_block) : NULL;
    smm_block_scale scale = {0};
    if (conversion->kind == SMM_CONVERSION_DEQUANTIZE) {
        scale.factor =
            smm_dequantizing_factor(side->layout.global_scale, stored_scale(conversion, side, block), global);
    } else if (scaling->rule == SMM_SCALE_GIVEN) {
        scale = smm_given_scale(scaling, stored_scale(conversion, side, block), global);
    } else {
        if (zero_point) {
            *zero_point = (int8_t)smm_find_zero_point(scaling, side->layout.type, range_of(conversion, area), &scale);
        } else {
            scale = smm_find_scale(scaling, shared_amax_of(conversion, area, scaling->finite_only, threads), global);
        }
        smm_write_scale(conversion, block.group, smm_stored_row_block(side, block.row_block), block.k_block,
                        scale.code);
    }
    if (zero_point) {
        shift_region(conversion, area, scale.factor, *zero_point);
    } else {
        shared_scale_region(conversion, area, scale, threads);
    }
}

static void convert_blocks(const smm_conversion *conversion, int threads) {
    const int64_t blocks = smm_scale_count(conversion);
    if (blocks < threads) {
        for (int64_t item = 0; item < blocks; item++) {
            convert_block(conversion, smm_block_at(conversion, item), threads);
        }
        return;
    }
#pragma omp parallel for num_threads(threads)
    for (int64_t item = 0; item < blocks; item++) {
        convert_block(conversion, smm_block_at(conversion, item), 1);
    }
}

static void find_global_scales(const smm_conversion *conversion, int threads) {
    const bool per_group = conversion->to.layout.global_scale_per_group;
    uint32_t overall = 0;
    for (int32_t group = 0; group < conversion->groups; group++) {
        const region matrix = {group, 0, smm_rows_of(conversion, group), 0, conversion->k};
        const uint32_t amax = shared_amax_of(conversion, matrix, true, threads);
        overall = amax > overall ? amax : overall;
        if (per_group) {
            conversion->to.global_scale[group] = smm_global_scale_for(&conversion->scaling, amax);
        }
    }
    if (!per_group) {
        conversion->to.global_scale[0] = smm_global_scale_for(&conversion->scaling, overall);
    }
}

static void copy_operand(const smm_conversion *conversion, int threads) {
    const bool has_elements = conversion->to.layout.type != SMM_TYPE_NONE && conversion->k > 0;
    const int64_t rows = has_elements ? (int64_t)conversion->groups * conversion->rows : 0;
#pragma omp parallel for num_threads(threads)
    for (int64_t line = 0; line < rows; line++) {
        const region matrix = {.group = (int32_t)(line / conversion->rows), .k_end = conversion->k};
        uint32_t codes[RUN];
        for (int64_t k = 0; k < conversion->k; k += RUN) {
            const run at = run_at(matrix, (int32_t)(line % conversion->rows), k);
            read_codes(conversion, at, codes);
            write_codes(conversion, at, codes);
        }
    }
    const int64_t scales = conversion->to.layout.scales.type == SMM_TYPE_NONE ? 0 : smm_scale_count(conversion);
#pragma omp parallel for num_threads(threads)
    for (int64_t item = 0; item < scales; item++) {
        smm_copy_scale(conversion, item);
    }
}

static void convert(const smm_conversion *conversion, int most_threads) {
    const int64_t elements = (int64_t)conversion->groups * conversion->rows * conversion->k;
    const int threads = (int)smm_min(most_threads, 1 + elements / ELEMENTS_PER_THREAD);
    if (conversion->compute_global_scale) {
        find_global_scales(conversion, threads);
    }
    if (conversion->kind == SMM_CONVERSION_COPY) {
        copy_operand(conversion, threads);
    } else {
        convert_blocks(conversion, threads);
    }
    const int64_t padding = conversion->groups * smm_scale_padding(conversion);
    for (int64_t item = 0; item < padding; item++) {
        smm_zero_scale_padding(conversion, item);
    }
}

size_t smm_cpu_convert_workspace(const smm_conversion *conversion) {
    (void)conversion;
    return 0;
}

smm_status smm_cpu_convert(const smm_conversion *conversion, const smm_device *device, void *stream) {
    if (stream) {
        return smm_fail(SMM_ERROR_INVALID, "stream is %p but must be NULL on the CPU", stream);
    }
    for (int32_t group = 0; conversion->grouping == SMM_GROUPING_MASKED && group < conversion->groups; group++) {
        const int32_t count = conversion->counts[group];
        if (count < 0 || count > conversion->rows) {
            return smm_fail(SMM_ERROR_INVALID, "counts[%d] is %d but must be from 0 to rows (%d)", group, count,
                            conversion->rows);
        }
    }
    convert(conversion, smm_cpu_threads(conversion->sm_limit ? conversion->sm_limit : device->processors));
    return SMM_OK;
}

smm_status smm_cpu_cast_operands(smm_gemm_desc *desc, smm_gemm_args *args, int threads, void **memory) {
    *memory = NULL;
    if (desc->a.cast_type == SMM_TYPE_NONE && desc->b.cast_type == SMM_TYPE_NONE) {
        return SMM_OK;
    }
    // A cast unpacks groups that were packed along K, and then the other operand must follow.
    const bool unpacks = desc->grouping == SMM_GROUPING_K_PACKED;
    smm_operand *operands[] = {&desc->a, &desc->b};
    smm_operand_args *buffers[] = {&args->a, &args->b};
    smm_rewrite rewrites[2] = {{.result = desc->a}, {.result = desc->b}};
    size_t bytes = SMM_REWRITE_ALIGNMENT;  // An allocation of none may fail.
    for (int i = 0; i < 2; i++) {
        const bool casts = operands[i]->cast_type != SMM_TYPE_NONE;
        if (casts || unpacks) {
            smm_rewrite_describe(desc, operands[i], casts ? SMM_CONVERSION_QUANTIZE : SMM_CONVERSION_COPY,
                                 &rewrites[i]);
            bytes += rewrites[i].data_bytes + rewrites[i].scales_bytes;
        }
    }
    char *next = aligned_alloc(SMM_REWRITE_ALIGNMENT, bytes);
    if (!next) {
        return smm_fail(SMM_ERROR_MEMORY, "no memory for the %zu bytes of the cast operands", bytes);
    }
    *memory = next;
    for (int i = 0; i < 2; i++) {
        smm_rewrite *rewrite = &rewrites[i];
        if (rewrite->data_bytes || rewrite->scales_bytes) {
            smm_rewrite_bind(rewrite, args->counts, next, next + rewrite->data_bytes, buffers[i]);
            convert(&rewrite->scales, threads);
            convert(&rewrite->elements, threads);
            next += rewrite->data_bytes + rewrite->scales_bytes;
        }
        *operands[i] = rewrite->result;
    }
    if (unpacks) {
        desc->grouping = SMM_GROUPING_K_SIZES;
    }
    return SMM_OK;
}

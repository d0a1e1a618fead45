#include "cuda/convert/job.h"

enum {
    WARP = 32,
    // Small blocks spread a small operand over many SMs, and leave room for the next kernel beside them.
    SMALL_BLOCK_THREADS = 128,
    // In chunks. Narrower tiles would waste part of each memory transaction.
    LEAST_WIDTH = 16,
    // A warp then covers 16 rows of 4 chunks: whole sectors both of a transposed source and of the result.
    TRANSPOSED_WIDTH = 4,
    // Steps along K share a tile's set-up, and are taken once there are this many threads: a few times what a GPU
    // holds.
    PLENTY_OF_THREADS = 1 << 19,
    MOST_WRITTEN_BYTES = 128,  // By a thread in one tile.
    // About what memory delivers while a block works on a tile.
    LOOKAHEAD_BYTES = 4 << 20,
};

static uint32_t ceil_log2(int64_t value) {
    return value <= 1 ? 0 : 64 - (uint32_t)__builtin_clzll((uint64_t)value - 1);
}

static int64_t ceil_pow2(int64_t value) {
    return INT64_C(1) << ceil_log2(value);
}

smm_divisor smm_divisor_of(int64_t value) {
    const uint32_t shift = ceil_log2(value);
    const uint64_t excess = (UINT64_C(1) << shift) - (uint64_t)value;
    return (smm_divisor){(uint32_t)value, excess ? (uint32_t)((excess << 32) / (uint64_t)value + 1) : 0, shift};
}

smm_scale_map smm_scale_map_of(const smm_scales *scales, int64_t k_blocks) {
    if (scales->layout == SMM_SCALES_STRIDED) {
        return (smm_scale_map){.row_tile_stride = scales->row_stride, .k_tile_stride = scales->k_stride};
    }
    const uint32_t row_shift = scales->layout == SMM_SCALES_TILED_8X4 ? 3 : 7;
    return (smm_scale_map){.row_tile_stride = smm_scale_offset(scales, k_blocks, INT64_C(1) << row_shift, 0),
                           .k_tile_stride = smm_scale_offset(scales, k_blocks, 0, 4),
                           .row_shift = row_shift,
                           .k_shift = 2,
                           .row_step = (uint32_t)smm_scale_offset(scales, k_blocks, 1, 0)};
}

static int64_t chunk_elements(smm_routine routine, smm_type type) {
    if (routine == SMM_ROUTINE_COPY) {
        return smm_max(1, smm_type_count(type, SMM_COPY_CHUNK_BITS / 8));
    }
    return routine == SMM_ROUTINE_DEQUANTIZE ? SMM_DEQUANTIZE_CHUNK : SMM_QUANTIZE_CHUNK;
}

// K, or under `owns_padding` the whole row.
static int64_t written_k(smm_routine routine, const smm_conversion *conversion) {
    if (routine == SMM_ROUTINE_EXPAND) {
        return smm_round_up(conversion->k, SMM_EXPAND_RUN);
    }
    return conversion->owns_padding && routine != SMM_ROUTINE_AMAX ? conversion->to.layout.row_stride : conversion->k;
}

// The chunks across a scale block: a power of two if one block holds all of K, and the padding after it.
static int64_t block_width(const smm_conversion *conversion) {
    if (conversion->k_blocks > 1) {
        return conversion->to.layout.scales.block_k / SMM_QUANTIZE_CHUNK;
    }
    return ceil_pow2(smm_ceil_div(written_k(SMM_ROUTINE_QUANTIZE, conversion), SMM_QUANTIZE_CHUNK));
}

static bool reads_common_source(const smm_conversion *conversion) {
    return smm_is_plain(conversion) && smm_type_is_in(conversion->from.layout.type, SMM_TYPES_16_BIT);
}

// What SMM_QUANTIZE_CAST and SMM_QUANTIZE_FP8_BLOCKS have in common.
static bool is_common_8_bit(const smm_conversion *conversion) {
    const smm_operand *to = &conversion->to.layout;
    return reads_common_source(conversion) && smm_type_bits(to->type) == 8 && smm_has_f32_or_no_scales(to) &&
           to->global_scale == SMM_GLOBAL_SCALE_NONE && to->row_order == SMM_ROWS_IN_ORDER;
}

static smm_quantize_case choose_case(const smm_conversion *conversion, smm_reduction reduction) {
    const smm_operand *to = &conversion->to.layout;
    const smm_scale_rule rule = conversion->scaling.rule;
    if (reduction == SMM_REDUCTION_COLUMNS) {
        return SMM_QUANTIZE_FP8_COLUMNS;
    }
    if (is_common_8_bit(conversion)) {
        if (reduction != SMM_REDUCTION_NONE && reduction != SMM_REDUCTION_SLOTS) {
            return SMM_QUANTIZE_FP8_BLOCKS;
        }
        return conversion->k_blocks == 1 && rule != SMM_SCALE_POW2_EPSILON ? SMM_QUANTIZE_CAST : SMM_QUANTIZE_ANY;
    }
    if (!reads_common_source(conversion) || !smm_type_is_in(to->type, SMM_TYPES_QUANTIZED) ||
        reduction != SMM_REDUCTION_LANES || block_width(conversion) * SMM_QUANTIZE_CHUNK != to->scales.block_k) {
        return SMM_QUANTIZE_ANY;
    }
    const bool has_mx_blocks = to->scales.block_k == 32 || (to->scales.block_k == 16 && to->type == SMM_TYPE_E2M1);
    if (to->scales.type == SMM_TYPE_E8M0 && has_mx_blocks && to->global_scale == SMM_GLOBAL_SCALE_NONE) {
        return SMM_QUANTIZE_MX;
    }
    const bool is_nvfp4 = to->type == SMM_TYPE_E2M1 && to->scales.type == SMM_TYPE_E4M3 && to->scales.block_k == 16;
    return is_nvfp4 && rule == SMM_SCALE_AMAX ? SMM_QUANTIZE_NVFP4 : SMM_QUANTIZE_ANY;
}

smm_reduction smm_choose_reduction(const smm_conversion *conversion) {
    const smm_scales *scales = &conversion->to.layout.scales;
    if (conversion->scaling.rule == SMM_SCALE_GIVEN || smm_has_zero_points(conversion)) {
        return SMM_REDUCTION_NONE;
    }
    if (scales->block_k == 1) {
        const int64_t threads = scales->block_rows / 2 * SMM_COLUMN_TILE_CHUNKS;
        const bool fills_tile = scales->block_rows % 8 == 0 && threads <= SMM_CONVERT_MAX_THREADS;
        return fills_tile && is_common_8_bit(conversion) && conversion->scaling.rule != SMM_SCALE_POW2_EPSILON
                   ? SMM_REDUCTION_COLUMNS
                   : SMM_REDUCTION_NONE;
    }
    const int64_t most_threads = is_common_8_bit(conversion) ? SMM_CONVERT_MAX_THREADS : SMM_CONVERT_WIDE_THREADS;
    const int64_t width = block_width(conversion);
    if (width != ceil_pow2(width) || width > most_threads) {
        return SMM_REDUCTION_SLOTS;
    }
    if (scales->block_rows == 1) {
        return width <= WARP ? SMM_REDUCTION_LANES : SMM_REDUCTION_ROWS;
    }
    if (conversion->row_blocks <= 1) {
        return smm_ceil_div(conversion->rows, 2) * width <= most_threads ? SMM_REDUCTION_TILE : SMM_REDUCTION_SLOTS;
    }
    const int64_t threads = scales->block_rows / 2 * width;
    const bool fills_tile = scales->block_rows % 2 == 0 && threads % WARP == 0 && threads <= most_threads;
    return fills_tile ? SMM_REDUCTION_TILE : SMM_REDUCTION_SLOTS;
}

uint32_t smm_default_threads(const smm_conversion *conversion) {
    return conversion->sm_limit ? SMM_CONVERT_WIDE_THREADS : SMALL_BLOCK_THREADS;
}

bool smm_rows_are_aligned(const smm_conversion *conversion, const smm_side *side, int64_t row_stride, int64_t bytes) {
    const int64_t strides =
        (conversion->rows > 1 ? row_stride : 0) | (conversion->groups > 1 ? side->layout.group_stride : 0);
    return (((uintptr_t)side->data | (uintptr_t)smm_type_bytes(side->layout.type, strides)) & (uintptr_t)(bytes - 1)) ==
           0;
}

static int64_t vector_bytes(const smm_side *side, int64_t elements) {
    return smm_min(smm_type_bytes(side->layout.type, elements), 16);
}

static smm_access choose_access(const smm_conversion *conversion, int64_t elements) {
    const smm_side *from = &conversion->from;
    const smm_operand *layout = &from->layout;
    if (conversion->grouping == SMM_GROUPING_K_PACKED) {
        if (conversion->group_alignment % elements) {
            return SMM_ACCESS_ACROSS_K_GROUPS;
        }
        return smm_rows_are_aligned(conversion, from, 0, vector_bytes(from, elements)) ? SMM_ACCESS_ALIGNED
                                                                                       : SMM_ACCESS_SHIFTED;
    }
    if (layout->k_stride == 1) {
        return smm_rows_are_aligned(conversion, from, layout->row_stride, vector_bytes(from, elements))
                   ? SMM_ACCESS_ALIGNED
                   : SMM_ACCESS_SHIFTED;
    }
    const bool has_pairs = layout->row_stride == 1 && layout->row_order == SMM_ROWS_IN_ORDER &&
                           layout->k_stride % 2 == 0 &&
                           smm_rows_are_aligned(conversion, from, 0, smm_type_bytes(layout->type, 2));
    return has_pairs ? SMM_ACCESS_ROW_PAIRS : SMM_ACCESS_GATHER;
}

const char *smm_source_end(const smm_conversion *conversion) {
    const smm_operand *layout = &conversion->from.layout;
    const int64_t last = (conversion->groups - 1) * layout->group_stride + (conversion->rows - 1) * layout->row_stride +
                         (conversion->k - 1) * layout->k_stride;
    const char *data = conversion->from.data;
    return data ? data + smm_type_bytes(layout->type, last + 1) : NULL;
}

// A stride along an axis of one may be of any size, so these products wrap.
static smm_byte_strides byte_strides(const smm_operand *layout, int64_t elements, uint32_t width_shift) {
    const uint64_t row = (uint64_t)smm_type_bytes(layout->type, layout->row_stride);
    const uint64_t chunk = (uint64_t)smm_type_bytes(layout->type, elements) * (uint64_t)layout->k_stride;
    return (smm_byte_strides){.group = smm_type_bytes(layout->type, layout->group_stride),
                              .row = (int64_t)row,
                              .chunk = (int64_t)chunk,
                              .step = (int64_t)(chunk << width_shift),
                              .pair = (int64_t)(row * (uint64_t)smm_stored_row(layout->row_order, 1))};
}

// The width of a tile, from `least` up, that leaves the fewest threads idle.
static int64_t choose_width(const smm_conversion *conversion, int64_t chunks, int64_t least, int64_t threads) {
    const smm_operand *layout = &conversion->from.layout;
    if (layout->row_stride < layout->k_stride && conversion->rows > 2) {
        return smm_max(least, smm_min(TRANSPOSED_WIDTH, ceil_pow2(chunks)));
    }
    int64_t best = 0;
    int64_t fewest = INT64_MAX;
    for (int64_t width = smm_max(least, smm_min(LEAST_WIDTH, ceil_pow2(chunks))); width <= threads; width *= 2) {
        const int64_t tile_rows = 2 * threads >> ceil_log2(width);
        const int64_t tiles =
            ((chunks + width - 1) >> ceil_log2(width)) * ((conversion->rows + tile_rows - 1) >> ceil_log2(tile_rows));
        if (tiles <= fewest) {
            fewest = tiles;
            best = width;
        }
    }
    return best;
}

// Sets the tile's shape, and returns the threads that cover it.
static uint32_t shape_tile(int64_t chunks, smm_convert_job *job) {
    const smm_conversion *conversion = &job->conversion;
    int64_t threads = smm_default_threads(conversion);
    int64_t width = 0;
    if (job->reduction == SMM_REDUCTION_ROWS) {
        width = block_width(conversion);
        threads = smm_round_up(smm_min(width, chunks), WARP);
    } else if (job->reduction == SMM_REDUCTION_COLUMNS) {
        width = SMM_COLUMN_TILE_CHUNKS;
        threads = conversion->to.layout.scales.block_rows / 2 * width;
    } else if (job->reduction == SMM_REDUCTION_TILE) {
        const int64_t rows = conversion->row_blocks > 1 ? conversion->to.layout.scales.block_rows : conversion->rows;
        width = block_width(conversion);
        threads = smm_round_up(smm_ceil_div(rows, 2) * width, WARP);
    } else {
        job->block_lanes = job->reduction == SMM_REDUCTION_LANES ? (uint32_t)block_width(conversion) : 1;
        const int64_t least =
            job->routine == SMM_ROUTINE_EXPAND ? SMM_EXPAND_RUN / SMM_QUANTIZE_CHUNK : job->block_lanes;
        width = choose_width(conversion, chunks, least, threads);
    }
    job->width_shift = ceil_log2(width);
    job->tile_rows = 2 * (uint32_t)smm_ceil_div(threads, width);
    return (uint32_t)threads;
}

static bool has_barriers(const smm_convert_job *job) {
    return job->reduction == SMM_REDUCTION_ROWS || job->reduction == SMM_REDUCTION_TILE ||
           job->reduction == SMM_REDUCTION_COLUMNS;
}

static void cut_into_tiles(int64_t chunks, int64_t elements, uint32_t threads, smm_convert_job *job) {
    const smm_conversion *conversion = &job->conversion;
    job->row_tiles = smm_divisor_of(smm_ceil_div(conversion->rows, job->tile_rows));
    const int64_t bands = (int64_t)job->row_tiles.value * conversion->groups;
    const int64_t band_steps = smm_ceil_div(chunks, INT64_C(1) << job->width_shift);
    const int64_t spare_steps = has_barriers(job) ? 0 : bands * band_steps / (PLENTY_OF_THREADS / threads);
    const int64_t most_steps =
        MOST_WRITTEN_BYTES / smm_max(1, 2 * smm_type_bytes(conversion->to.layout.type, elements));
    job->k_tiles = smm_divisor_of(smm_ceil_div(band_steps, smm_max(1, smm_min(spare_steps, most_steps))));
    job->band_steps = (uint32_t)band_steps;
    job->steps = (uint32_t)smm_ceil_div(band_steps, job->k_tiles.value);
}

static int64_t choose_lookahead(const smm_convert_job *job) {
    const smm_conversion *conversion = &job->conversion;
    if (!has_barriers(job) || job->access != SMM_ACCESS_ALIGNED || !smm_is_plain(conversion) ||
        conversion->grouping == SMM_GROUPING_MASKED) {
        return 0;
    }
    const int64_t row_bytes = smm_type_bytes(conversion->from.layout.type, conversion->k);
    const int64_t rows = smm_round_up(smm_ceil_div(LOOKAHEAD_BYTES, row_bytes), job->tile_rows);
    return rows + 1 < conversion->rows ? rows * job->source.row : 0;
}

uint32_t smm_plan_chunk_job(smm_routine routine, const smm_conversion *conversion, smm_convert_job *job) {
    *job = (smm_convert_job){.routine = routine, .conversion = *conversion};
    if (conversion->groups == 0 || conversion->rows == 0 || conversion->k == 0) {
        return smm_default_threads(conversion);
    }
    const smm_side *to = &conversion->to;
    const smm_side *scaled = conversion->kind == SMM_CONVERSION_QUANTIZE ? to : &conversion->from;
    const int64_t elements = chunk_elements(routine, conversion->from.layout.type);
    job->written_k = (uint32_t)written_k(routine, conversion);
    job->access = choose_access(conversion, elements);
    job->source_end = smm_source_end(conversion);
    job->stores_vectors = to->layout.k_stride == 1 &&
                          smm_rows_are_aligned(conversion, to, to->layout.row_stride, vector_bytes(to, elements));
    job->reduction = routine == SMM_ROUTINE_QUANTIZE ? smm_choose_reduction(conversion) : SMM_REDUCTION_NONE;
    if (routine == SMM_ROUTINE_QUANTIZE) {
        job->quantize_case = choose_case(conversion, job->reduction);
    } else if (routine == SMM_ROUTINE_AMAX && reads_common_source(conversion)) {
        job->quantize_case = SMM_QUANTIZE_CAST;
    }
    job->block_rows = smm_divisor_of(scaled->layout.scales.block_rows);
    job->block_k = smm_divisor_of(scaled->layout.scales.block_k);
    job->scale_map = smm_scale_map_of(&scaled->layout.scales, conversion->k_blocks);
    job->slots = conversion->workspace;
    job->slot_row_stride = conversion->k_blocks;
    job->slot_group_stride = (int64_t)conversion->row_blocks * conversion->k_blocks;

    const int64_t chunks = smm_ceil_div(job->written_k, elements);
    const uint32_t threads = shape_tile(chunks, job);
    const bool splits = routine == SMM_ROUTINE_EXPAND && conversion->from.layout.type == SMM_TYPE_F16;
    job->source = byte_strides(&conversion->from.layout, elements, job->width_shift);
    job->target = byte_strides(&to->layout, splits ? 2 * elements : elements, job->width_shift);
    job->step_k = (uint32_t)elements << job->width_shift;
    cut_into_tiles(chunks, elements, threads, job);
    job->lookahead = choose_lookahead(job);
    if (job->lookahead != 0 && job->source_end != NULL) {
        job->lookahead_end = job->source_end - job->lookahead - job->source.pair;
    }
    const int64_t tiles = (int64_t)job->row_tiles.value * job->k_tiles.value * conversion->groups;
    job->tiles = tiles <= INT32_MAX ? (uint32_t)tiles : UINT32_MAX;
    return threads;
}

void smm_plan_item_job(smm_routine routine, const smm_conversion *conversion, int64_t items, uint32_t threads,
                       smm_convert_job *job) {
    *job = (smm_convert_job){.routine = routine,
                             .tiles = (uint32_t)smm_min(smm_ceil_div(items, threads), INT32_MAX),
                             .items = items,
                             .slots = conversion->workspace,
                             .conversion = *conversion};
}

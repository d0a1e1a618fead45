// Each draw is a statement of its own, since C leaves open the order of the parts of an expression.
#include "descriptors.h"

#define COUNT(array) ((int64_t)(sizeof(array) / sizeof(array)[0]))
#define ONE_OF(state, ...) ((const int[]){__VA_ARGS__})[draw_below(state, COUNT(((const int[]){__VA_ARGS__})))]

typedef struct format {
    smm_type type;
    smm_type scale_type;
    int block_rows;
    int block_k;
} format;

enum {
    BF16,
    F16,
    FP8,
    TENSOR,
    ROW,
    FP8_1X128,
    FP8_128X128,
    MXFP8,
    MXFP4,
    NVFP4,
    INT8,
    INT4,
    INT4_G32,
    INT4_G16,
    INT8_G32,
    INT8_G16
};

static const format formats[] = {
    [BF16] = {SMM_TYPE_BF16, SMM_TYPE_NONE, 0, 0},
    [F16] = {SMM_TYPE_F16, SMM_TYPE_NONE, 0, 0},
    [FP8] = {SMM_TYPE_E4M3, SMM_TYPE_NONE, 0, 0},
    [TENSOR] = {SMM_TYPE_E4M3, SMM_TYPE_F32, 0, 0},
    [ROW] = {SMM_TYPE_E4M3, SMM_TYPE_F32, 1, 0},
    [FP8_1X128] = {SMM_TYPE_E4M3, SMM_TYPE_F32, 1, 128},
    [FP8_128X128] = {SMM_TYPE_E4M3, SMM_TYPE_F32, 128, 128},
    [MXFP8] = {SMM_TYPE_E4M3, SMM_TYPE_E8M0, 1, 32},
    [MXFP4] = {SMM_TYPE_E2M1, SMM_TYPE_E8M0, 1, 32},
    [NVFP4] = {SMM_TYPE_E2M1, SMM_TYPE_E4M3, 1, 16},
    [INT8] = {SMM_TYPE_I8, SMM_TYPE_F32, 1, 0},
    [INT4] = {SMM_TYPE_I4, SMM_TYPE_BF16, 1, 128},
    [INT4_G32] = {SMM_TYPE_I4, SMM_TYPE_BF16, 1, 32},
    [INT4_G16] = {SMM_TYPE_I4, SMM_TYPE_F16, 1, 16},
    [INT8_G32] = {SMM_TYPE_I8, SMM_TYPE_F16, 1, 32},
    [INT8_G16] = {SMM_TYPE_I8, SMM_TYPE_F16, 1, 16},
};

// SplitMix64.
int64_t draw_below(uint64_t *state, int64_t count) {
    uint64_t bits = *state += 0x9E3779B97F4A7C15U;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9U;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBU;
    return (int64_t)((bits ^ bits >> 31) % (uint64_t)count);
}

static bool one_in(uint64_t *state, int64_t count) {
    return draw_below(state, count) == 0;
}

static bool is_4_bit(smm_type type) {
    return type == SMM_TYPE_E2M1 || type == SMM_TYPE_I4;
}

static int64_t round_up(int64_t value, int64_t step) {
    return (value + step - 1) / step * step;
}

// As often small as large, and mostly a multiple of `step`.
static int64_t draw_extent(uint64_t *state, int bits, int64_t step) {
    const int64_t least = INT64_C(1) << draw_below(state, bits);
    const int64_t value = least + draw_below(state, least);
    if (one_in(state, 100)) {
        return 0;
    }
    return one_in(state, 5) ? value : round_up(value, step);
}

static format draw_rare_format(uint64_t *state) {
    format rare = {.type = ONE_OF(state, SMM_TYPE_F16, SMM_TYPE_BF16, SMM_TYPE_E4M3, SMM_TYPE_E5M2, SMM_TYPE_E2M1)};
    rare.scale_type = ONE_OF(state, SMM_TYPE_F32, SMM_TYPE_E4M3, SMM_TYPE_E8M0);
    rare.block_rows = ONE_OF(state, 0, 1, 1, 1, 5, 32, 128, 256);
    rare.block_k = ONE_OF(state, 0, 16, 32, 48, 128, 256);
    return rare;
}

// Leaves most matrices packed. The others are padded, unaligned or transposed.
static void draw_strides(uint64_t *state, int64_t rows, int64_t columns, int64_t *row, int64_t *column,
                         int64_t *group) {
    if (!one_in(state, 4)) {
        return;
    }
    const int64_t step = ONE_OF(state, 2, 4, 32, 32);
    const bool transposes = one_in(state, 3);
    *row = transposes ? 1 : round_up(columns + 1, step);
    *column = transposes ? round_up(rows + 1, step) : 1;
    *group = transposes ? *column * columns : *row * rows;
}

static void draw_scale_layout(uint64_t *state, int64_t rows, int64_t k, smm_operand *operand) {
    smm_scales *scales = &operand->scales;
    const bool is_bytes = scales->type == SMM_TYPE_E4M3 || scales->type == SMM_TYPE_E8M0;
    if (is_bytes) {
        operand->scales_alignment = ONE_OF(state, 0, 0, 0, 16, 16, 16, 1);
    }
    if (is_bytes && scales->block_rows == 1 && one_in(state, 2)) {
        scales->layout = one_in(state, 5) ? SMM_SCALES_TILED_8X4 : SMM_SCALES_TILED_128X4;
        return;
    }
    const int64_t row_blocks = scales->block_rows ? round_up(rows, scales->block_rows) / scales->block_rows : 1;
    const int64_t k_blocks = scales->block_k ? round_up(k, scales->block_k) / scales->block_k : 1;
    draw_strides(state, row_blocks, k_blocks, &scales->row_stride, &scales->k_stride, &scales->group_stride);
}

static smm_operand draw_operand(uint64_t *state, format kind, int64_t rows, int64_t k, int64_t casts_one_in) {
    if (one_in(state, 10)) {
        kind = draw_rare_format(state);
    }
    smm_operand operand = {.type = kind.type == SMM_TYPE_E4M3 && one_in(state, 12) ? SMM_TYPE_E5M2 : kind.type,
                           .scales = {kind.scale_type, .block_rows = kind.block_rows, .block_k = kind.block_k}};
    if (kind.type != SMM_TYPE_F16 && kind.type != SMM_TYPE_BF16 && one_in(state, casts_one_in)) {
        operand.cast_type = operand.type;
        operand.type = ONE_OF(state, SMM_TYPE_F16, SMM_TYPE_BF16);
        operand.cast_rule = kind.scale_type == SMM_TYPE_NONE ? SMM_SCALE_GIVEN : draw_below(state, SMM_SCALE_POW2 + 1);
    }
    draw_strides(state, rows, k, &operand.row_stride, &operand.k_stride, &operand.group_stride);
    if (is_4_bit(operand.type) && operand.k_stride > 1) {
        operand.row_stride = operand.k_stride = operand.group_stride = 0;
    }
    operand.alignment = one_in(state, 12) ? 2 : 0;
    if (kind.scale_type != SMM_TYPE_NONE) {
        draw_scale_layout(state, rows, k, &operand);
    }
    if (one_in(state, 4)) {
        operand.global_scale = ONE_OF(state, SMM_GLOBAL_SCALE_MULTIPLIES, SMM_GLOBAL_SCALE_DIVIDES);
        operand.global_scale_per_group = operand.cast_type == SMM_TYPE_NONE && one_in(state, 2);
    }
    return operand;
}

static void draw_operands(uint64_t *state, smm_gemm_desc *desc) {
    static const int pairs[][2] = {{BF16, BF16},     {F16, F16},      {FP8, FP8},         {TENSOR, TENSOR},
                                   {ROW, ROW},       {MXFP8, MXFP8},  {MXFP4, MXFP4},     {NVFP4, NVFP4},
                                   {MXFP8, MXFP4},   {BF16, NVFP4},   {BF16, MXFP4},      {FP8_1X128, FP8_128X128},
                                   {F16, NVFP4},     {BF16, MXFP8},   {BF16, ROW},        {BF16, FP8_128X128},
                                   {INT8, INT8},     {BF16, INT4},    {F16, INT8},        {F16, INT4},
                                   {BF16, INT4_G32}, {F16, INT4_G32}, {F16, MXFP4},       {F16, MXFP8},
                                   {ROW, MXFP4},     {ROW, NVFP4},    {FP8_1X128, MXFP4}, {FP8_1X128, MXFP8}};
    const int *pair = pairs[draw_below(state, COUNT(pairs))];
    const int64_t a = one_in(state, 6) ? draw_below(state, COUNT(formats)) : pair[0];
    const int64_t b = one_in(state, 6) ? draw_below(state, COUNT(formats)) : pair[1];
    desc->a = draw_operand(state, formats[a], desc->m, desc->k, 6);
    desc->b = draw_operand(state, formats[b], desc->n, desc->k, 20);
    if (is_4_bit(desc->a.type) || is_4_bit(desc->b.type)) {
        desc->k -= desc->k % 2;
    }
    if (desc->n % 32 == 0 && one_in(state, 10)) {
        desc->b.row_order = SMM_ROWS_SHUFFLED;
    } else if (desc->b.type == SMM_TYPE_I4 && one_in(state, 2)) {
        desc->b_zero_points.type = SMM_TYPE_I8;
    }
    if (desc->grouping == SMM_GROUPING_OFFSETS && desc->a.scales.layout == SMM_SCALES_TILED_128X4 && one_in(state, 2)) {
        desc->a.scales.layout = SMM_SCALES_TILED_128X4_PER_GROUP;
    }
    if (desc->grouping == SMM_GROUPING_K_PACKED) {
        desc->a.row_stride = desc->a.k_stride = desc->a.group_stride = 0;
        desc->b.row_stride = desc->b.k_stride = desc->b.group_stride = 0;
    }
}

static smm_broadcast draw_broadcast(uint64_t *state) {
    smm_broadcast values = {.type = ONE_OF(state, SMM_TYPE_F32, SMM_TYPE_F32, SMM_TYPE_F16, SMM_TYPE_BF16)};
    values.row_stride = one_in(state, 5);
    values.column_stride = one_in(state, 2);
    values.group_stride = one_in(state, 3);
    return values;
}

static void draw_quantized_result(uint64_t *state, smm_gemm_desc *desc) {
    desc->d.type = SMM_TYPE_E4M3;
    desc->d_scales = (smm_scales){SMM_TYPE_F32, .block_rows = 1, .block_k = 128};
    desc->d_rule = ONE_OF(state, SMM_SCALE_AMAX, SMM_SCALE_POW2);
    // As a layer of experts has it.
    desc->activation = desc->n % 2 == 0 && one_in(state, 2) ? SMM_ACTIVATION_SWIGLU : desc->activation;
}

static void draw_epilogue(uint64_t *state, smm_gemm_desc *desc) {
    desc->alpha = one_in(state, 6) ? draw_broadcast(state) : desc->alpha;
    desc->bias = one_in(state, 5) ? draw_broadcast(state) : desc->bias;
    desc->c.type = one_in(state, 10) ? SMM_TYPE_F32 : SMM_TYPE_NONE;
    desc->d.type = one_in(state, 5) ? ONE_OF(state, SMM_TYPE_F32, SMM_TYPE_F16, SMM_TYPE_E4M3) : SMM_TYPE_BF16;
    desc->activation = desc->n % 2 == 0 && one_in(state, 4) ? draw_below(state, SMM_ACTIVATION_SWIGLU_OSS + 1) : 0;
    desc->has_output_scale = one_in(state, 10);
    if (one_in(state, 8)) {
        draw_quantized_result(state, desc);
    }
    draw_strides(state, desc->m, desc->n, &desc->d.row_stride, &desc->d.column_stride, &desc->d.group_stride);
}

// Most formats and shapes have no packed layout, and stay plain.
static void pack_b(smm_gemm_desc *desc) {
    const smm_device hopper = {.size = sizeof hopper, .kind = SMM_DEVICE_CUDA, .capability = 90};
    smm_pack_info info = {.size = sizeof info};
    if (smm_pack_query(desc, &hopper, &info) == SMM_OK) {
        desc->b_packing = info.packing;
    }
}

smm_gemm_desc draw_descriptor(uint64_t *state) {
    smm_gemm_desc desc = {.size = sizeof desc};
    desc.m = draw_extent(state, 14, 1);
    desc.n = draw_extent(state, 15, 64);
    desc.k = draw_extent(state, 15, 128);
    if (one_in(state, 2)) {
        desc.grouping = 1 + draw_below(state, SMM_GROUPING_K_PACKED);
        desc.groups = draw_extent(state, 8, 1);
        desc.group_alignment = ONE_OF(state, 0, 0, 0, 16, 256);
        desc.expected_rows = one_in(state, 3) ? draw_extent(state, 10, 1) : 0;
        desc.zero_unused_rows = desc.grouping == SMM_GROUPING_OFFSETS && one_in(state, 2);
    }
    draw_operands(state, &desc);
    draw_epilogue(state, &desc);
    desc.batch_invariant = one_in(state, 10);
    desc.b_is_constant = one_in(state, 2);
    desc.sm_limit = one_in(state, 8) ? ONE_OF(state, 1, 7, 100) : 0;
    if (desc.b_is_constant) {
        pack_b(&desc);
    }
    return desc;
}

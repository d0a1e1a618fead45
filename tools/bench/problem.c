#include "problem.h"

#include <inttypes.h>
#include <math.h>

#include "messages.h"
#include "numbers.h"

#define FP8_TYPES (BIT(DTYPE_E4M3) | BIT(DTYPE_E5M2))
#define HALF_TYPES (BIT(DTYPE_BF16) | BIT(DTYPE_F16))
#define ALL_TYPES (FP8_TYPES | HALF_TYPES | BIT(DTYPE_F32))

/// No memory holds more elements than this, and below it no size overflows.
#define MOST_ELEMENTS 0x1p56

typedef struct routine_traits {
    smm_grouping grouping;
    enum dtype usual_input;
    int64_t inputs;  ///< BIT(dtype) for each that is allowed.
    void (*store)(const options *given, problem *task, operand *which, smm_type type);
} routine_traits;

void store_k_major(operand *which, smm_type type, int64_t row_stride) {
    which->format.type = type;
    which->format.cast_type = SMM_TYPE_NONE;
    which->format.row_stride = row_stride;
    which->format.k_stride = 1;
    which->format.group_stride = which->rows * row_stride;
}

void use_block_scales(const problem *task, operand *which, int64_t block_rows, int64_t block_k, bool k_major,
                      int64_t padding) {
    int64_t rows = round_up(divide_up(which->rows, block_rows), k_major ? 1 : padding);
    int64_t columns = round_up(divide_up(task->k, block_k), k_major ? padding : 1);
    which->format.scales = (smm_scales){.type = SMM_TYPE_F32,
                                        .block_rows = block_rows,
                                        .block_k = block_k,
                                        .row_stride = k_major ? columns : 1,
                                        .k_stride = k_major ? 1 : rows,
                                        .group_stride = rows * columns};
    which->scale_count = task->groups * rows * columns;
    which->rule = SMM_SCALE_AMAX;
}

static void store_groupwise(const options *given, problem *task, operand *which, smm_type type) {
    bool is_a = which == &task->a;
    store_k_major(which, type, task->k);
    use_block_scales(task, which, is_a ? 1 : given->tile_size, given->tile_size, given->scale_major_mode == MAJOR_K, 1);
    if (is_a && given->scale_major_mode == MAJOR_MN) {  // The groups' rows are one matrix, and so are their scales.
        which->format.scales.k_stride = task->groups * task->m;
        which->format.scales.group_stride = task->m;
    }
    which->deviation /= is_a ? 1 : sqrt((double)task->k);
}

static void use_one_scale(operand *which) {
    // One stride is not zero, so that the zero group stride is taken as written.
    which->format.scales = (smm_scales){.type = SMM_TYPE_F32, .row_stride = 1};
    which->scale_count = 1;
}

static void store_per_tensor(const options *given, problem *task, operand *which, smm_type type) {
    (void)given;
    store_k_major(which, type, task->k);
    use_one_scale(which);
    task->least_cosine = 0.99;
}

/// NVFP4, or else the MX format of `type`.
static void use_tiled_scales(const problem *task, operand *which, smm_type type, bool nvfp4, bool small_tiles) {
    int64_t block = nvfp4 ? 16 : 32;
    int64_t scales = round_up(which->rows, small_tiles ? 8 : 128) * round_up(divide_up(task->k, block), 4);
    store_k_major(which, type, round_up(task->k, type == SMM_TYPE_E2M1 ? 2 : 1));
    which->format.scales = (smm_scales){.type = nvfp4 ? SMM_TYPE_E4M3 : SMM_TYPE_E8M0,
                                        .layout = small_tiles ? SMM_SCALES_TILED_8X4 : SMM_SCALES_TILED_128X4,
                                        .block_rows = 1,
                                        .block_k = block,
                                        .group_stride = scales};
    which->scale_count = task->groups * scales;
    which->rule = SMM_SCALE_AMAX;
    which->has_global_scale = nvfp4;
}

static void store_microscaled(const options *given, problem *task, operand *which, smm_type type) {
    bool is_mm_fp4 = given->routine == ROUTINE_MM_FP4;
    bool four_bits = is_mm_fp4 || (given->routine == ROUTINE_MASKED && !given->input_dtype && !given->mat2_dtype);
    bool small_tiles = is_mm_fp4 && which == &task->a && !given->use_128x4_sf_layout;
    use_tiled_scales(task, which, four_bits ? SMM_TYPE_E2M1 : type, four_bits && !given->use_mxfp4, small_tiles);
    task->least_cosine = is_mm_fp4 ? 0.97 : 0;
}

static void store_16_bits(const options *given, problem *task, operand *which, smm_type type) {
    store_k_major(which, type, task->k);
    if (which == &task->b && (given->row_major_b || given->routine != ROUTINE_MM_BF16)) {
        which->format.row_stride = 1;
        which->format.k_stride = task->n;
    }
    which->source = (smm_matrix){type, which->format.row_stride, which->format.k_stride, 0};
}

static void store_for_cast(const options *given, problem *task, operand *which, smm_type type) {
    store_16_bits(given, task, which, type);
    use_one_scale(which);
    which->unit_scale = true;
    which->format.cast_type = SMM_TYPE_E4M3;
}

static void store_weight_only(const options *given, problem *task, operand *which, smm_type type) {
    int64_t format = given->weight_format;
    if (which == &task->a) {
        store_16_bits(given, task, which, type);
    } else if (format == WEIGHT_FP8_ROW || format == WEIGHT_FP8_128X128) {
        bool by_row = format == WEIGHT_FP8_ROW;
        store_k_major(which, SMM_TYPE_E4M3, task->k);
        use_block_scales(task, which, by_row ? 1 : 128, by_row ? task->k : 128, true, 1);
        which->format.scales.block_k = by_row ? 0 : 128;
        which->rule = SMM_SCALE_POW2;  // So that a peer's bf16 copy of the weights holds the same values.
    } else {
        use_tiled_scales(task, which, format == WEIGHT_MXFP8 ? SMM_TYPE_E4M3 : SMM_TYPE_E2M1, format == WEIGHT_NVFP4,
                         false);
    }
}

static void store_for_experts(const options *given, problem *task, operand *which, smm_type type) {
    store_weight_only(given, task, which, SMM_TYPE_BF16);
    if (which == &task->b) {
        which->deviation /= sqrt((double)task->k);
    } else if (type == SMM_TYPE_E4M3) {
        which->format.cast_type = type;
        which->format.cast_rule = SMM_SCALE_AMAX;
        which->format.scales = (smm_scales){SMM_TYPE_F32, .block_rows = 1,
                                            .block_k = given->weight_format == WEIGHT_FP8_128X128 ? 128 : 0};
    }
}

static const routine_traits routines[] = {
    [ROUTINE_GROUPWISE] = {SMM_GROUPING_DENSE, DTYPE_E4M3, FP8_TYPES, store_groupwise},
    [ROUTINE_GROUP_GROUPWISE] = {SMM_GROUPING_OFFSETS, DTYPE_E4M3, FP8_TYPES, store_groupwise},
    [ROUTINE_BMM_FP8] = {SMM_GROUPING_BATCHED, DTYPE_E4M3, FP8_TYPES, store_per_tensor},
    [ROUTINE_MM_FP4] = {SMM_GROUPING_DENSE, DTYPE_E4M3, ALL_TYPES, store_microscaled},
    [ROUTINE_MASKED] = {SMM_GROUPING_MASKED, DTYPE_E4M3, FP8_TYPES, store_microscaled},
    [ROUTINE_MM_MXFP8] = {SMM_GROUPING_DENSE, DTYPE_E4M3, FP8_TYPES, store_microscaled},
    [ROUTINE_MM_BF16] = {SMM_GROUPING_DENSE, DTYPE_BF16, BIT(DTYPE_BF16), store_16_bits},
    [ROUTINE_MATMUL_GELU] = {SMM_GROUPING_DENSE, DTYPE_F16, HALF_TYPES, store_16_bits},
    [ROUTINE_MATMUL_FP8] = {SMM_GROUPING_DENSE, DTYPE_BF16, HALF_TYPES, store_for_cast},
    [ROUTINE_WEIGHT_ONLY] = {SMM_GROUPING_DENSE, DTYPE_BF16, HALF_TYPES, store_weight_only},
    [ROUTINE_MOE] = {SMM_GROUPING_OFFSETS, DTYPE_BF16, BIT(DTYPE_BF16) | BIT(DTYPE_E4M3), store_for_experts},
};

static bool choose_type(const options *given, const char *flag, int64_t dtype, int64_t allowed, smm_type *type) {
    static const smm_type types[] = {[DTYPE_E4M3] = SMM_TYPE_E4M3,
                                     [DTYPE_E5M2] = SMM_TYPE_E5M2,
                                     [DTYPE_BF16] = SMM_TYPE_BF16,
                                     [DTYPE_F16] = SMM_TYPE_F16,
                                     [DTYPE_F32] = SMM_TYPE_F32};
    char choices[128] = "";
    for (int i = 1; dtype_names[i]; i++) {
        if (allowed & BIT(i)) {
            append(choices, sizeof choices, "%s%s", *choices ? ", " : "", dtype_names[i]);
        }
    }
    *type = types[dtype];
    return (allowed & BIT(dtype)) || FAIL("--%s is '%s'; for %s choose from %s", flag, dtype_names[dtype],
                                          routine_names[given->routine], choices);
}

static bool check_rules(const options *given, const problem *task) {
    double elements =
        (double)task->groups * ((double)(task->m + task->n) * (double)task->k + (double)task->m * (double)task->n);
    if (elements > MOST_ELEMENTS) {
        return FAIL("the problem needs at least %.0f GiB of memory, which no device has", elements / 2 / 0x1p30);
    }
    if (task->grouping == SMM_GROUPING_OFFSETS && task->groups * task->m > INT32_MAX) {
        return FAIL("--group_size times --m is %" PRId64 " but must be below 2^31", task->groups * task->m);
    }
    if (routines[given->routine].store == store_groupwise && given->tile_size % 16) {
        return FAIL("--tile_size is %" PRId64 " but must be a multiple of 16", given->tile_size);
    }
    if (task->top_k > task->groups) {
        return FAIL("--top_k is %" PRId64 " but must be at most --group_size (%" PRId64 ")", task->top_k, task->groups);
    }
    if (task->used_rows > task->m) {
        return FAIL("--masked_m is %" PRId64 " but must be at most --m (%" PRId64 ")", task->used_rows, task->m);
    }
    bool masked_fp8 = given->routine == ROUTINE_MASKED && (given->input_dtype || given->mat2_dtype);
    return given->use_nvfp4 + given->use_mxfp4 + masked_fp8 <= 1 ||
           FAIL("the formats conflict: give one of --use_nvfp4, --use_mxfp4 and, for masked MXFP8, --input_dtype");
}

static operand drawn_operand(const options *given, int64_t rows, uint64_t stream) {
    return (operand){.rows = rows,
                     .source = {SMM_TYPE_BF16, given->k, 1, 0},
                     .deviation = given->uniform ? 0 : 1,
                     .seed = (uint64_t)given->random_seed * 2 + stream};
}

bool describe_problem(const options *given, problem *out) {
    if (!require_case(given)) {
        return false;
    }
    const routine_traits *traits = &routines[given->routine];
    int64_t groups = traits->grouping == SMM_GROUPING_BATCHED ? given->batch_size : given->group_size;
    *out =
        (problem){.m = given->m,
                  .used_rows = traits->grouping == SMM_GROUPING_MASKED && given->masked_m ? given->masked_m : given->m,
                  .n = given->n,
                  .k = given->k,
                  .groups = traits->grouping == SMM_GROUPING_DENSE ? 1 : groups,
                  .top_k = given->routine == ROUTINE_MOE ? given->top_k : 0,
                  .grouping = traits->grouping,
                  .a = drawn_operand(given, given->m, 0),
                  .b = drawn_operand(given, given->n, 1),
                  .activation = given->routine == ROUTINE_MATMUL_GELU ? SMM_ACTIVATION_GELU : SMM_ACTIVATION_NONE,
                  .has_bias = given->routine == ROUTINE_MM_BF16 && given->bias};

    // In the 16-bit routines, A's type is the default for B and the result.
    int64_t a_dtype = given->input_dtype ? given->input_dtype : traits->usual_input;
    bool follows_a = !out->top_k && (BIT(traits->usual_input) & HALF_TYPES) != 0;
    int64_t b_dtype = follows_a ? a_dtype : traits->usual_input;
    b_dtype = given->mat2_dtype && given->routine != ROUTINE_WEIGHT_ONLY && !out->top_k ? given->mat2_dtype : b_dtype;
    int64_t out_dtype = follows_a ? a_dtype : DTYPE_BF16;
    smm_type a_type = SMM_TYPE_NONE;
    smm_type b_type = SMM_TYPE_NONE;
    if (!check_rules(given, out) || !choose_type(given, "input_dtype", a_dtype, traits->inputs, &a_type) ||
        !choose_type(given, "mat2_dtype", b_dtype, traits->inputs, &b_type) ||
        !choose_type(given, "out_dtype", given->out_dtype ? given->out_dtype : out_dtype, HALF_TYPES | BIT(DTYPE_F32),
                     &out->out_type)) {
        return false;
    }
    traits->store(given, out, &out->a, a_type);
    traits->store(given, out, &out->b, b_type);
    return true;
}

static smm_operand gemm_operand(const operand *which, bool has_group_axis) {
    smm_operand format = which->format;
    format.scales_alignment = 16;
    if (!has_group_axis) {
        format.group_stride = 0;
        format.scales.group_stride = 0;
    }
    return format;
}

smm_gemm_desc gemm_desc(const problem *task) {
    bool grouped = task->grouping != SMM_GROUPING_DENSE;
    bool joined_rows = task->grouping == SMM_GROUPING_OFFSETS;
    return (smm_gemm_desc){
        .size = sizeof(smm_gemm_desc),
        .m = joined_rows ? task->groups * task->m : task->m,
        .n = task->n,
        .k = task->k,
        .groups = task->groups,
        .grouping = task->grouping,
        .a = gemm_operand(&task->a, grouped && !joined_rows),
        .b = gemm_operand(&task->b, grouped),
        .alpha = {.type = task->b.has_global_scale ? SMM_TYPE_F32 : SMM_TYPE_NONE},
        .bias = {.type = task->has_bias ? SMM_TYPE_BF16 : SMM_TYPE_NONE, .column_stride = task->has_bias},
        .d = {.type = task->out_type},
        .activation = task->activation,
        .b_is_constant = task->b.is_constant,
        .b_packing = task->b.packing};
}

smm_type multiplied_type(const operand *which) {
    if (which->expanded) {
        return SMM_TYPE_BF16;
    }
    return which->format.cast_type ? which->format.cast_type : which->format.type;
}

double problem_flops(const problem *task) {
    if (task->top_k) {
        return 6 * (double)(task->m * task->top_k) * (double)task->n * (double)task->k;
    }
    return 2 * (double)task->groups * (double)task->used_rows * (double)task->n * (double)task->k;
}

double problem_bytes(const problem *task) {
    if (task->top_k) {
        size_t tokens =
            type_bytes(task->a.format.type, task->m * task->k) + type_bytes(task->out_type, task->m * task->k);
        return (double)tokens +
               3 * (double)task->used_experts * (double)type_bytes(task->b.format.type, task->n * task->k);
    }
    int64_t rows = task->used_rows;
    size_t bytes = type_bytes(task->a.format.type, rows * task->k) +
                   type_bytes(task->b.format.type, task->n * task->k) + type_bytes(task->out_type, rows * task->n);
    return (double)task->groups * (double)bytes;
}

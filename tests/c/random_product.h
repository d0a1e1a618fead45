// Random products whose sums are exact in f32, in buffers of exactly the size that they need, so that any two kernels
// must give the same bits and a sanitizer sees any stray access.
#ifndef SMM_TESTS_RANDOM_PRODUCT_H
#define SMM_TESTS_RANDOM_PRODUCT_H

#include <stdlib.h>

#include "core/formats.h"
#include "support.h"

typedef struct product {
    smm_gemm_desc desc;
    smm_gemm_args args;
    size_t d_bytes;
    void *owned[12];
    int owned_count;
} product;

static uint64_t random_state;

static int64_t below(int64_t limit) {
    random_state = random_state * 6364136223846793005U + 1442695040888963407U;
    return (int64_t)(random_state >> 33) % limit;
}

#define PICK(...) ((const int64_t[]){__VA_ARGS__}[below(LENGTH(((const int64_t[]){__VA_ARGS__})))])

static void *own(product *problem, size_t bytes) {
    void *memory = calloc(bytes ? bytes : 1, 1);
    assert_true(memory != NULL);
    problem->owned[problem->owned_count++] = memory;
    return memory;
}

static void free_product(product *problem) {
    while (problem->owned_count) {
        free(problem->owned[--problem->owned_count]);
    }
}

// Elements are from -2 to 2 in halves, and scales are 1 or 2.
static void *random_values(product *problem, smm_type type, size_t bytes, bool are_scales) {
    void *values = own(problem, bytes);
    for (int64_t i = 0; i * smm_type_bits(type) < (int64_t)bytes * 8; i++) {
        smm_store(type, values, i, are_scales ? (float)(1 + below(2)) : (float)(below(9) - 4) / 2);
    }
    return values;
}

static smm_operand random_operand(const smm_gemm_desc *desc, int64_t rows) {
    smm_operand operand = {.type = PICK(SMM_TYPE_E4M3, SMM_TYPE_E5M2, SMM_TYPE_E2M1, SMM_TYPE_F16, SMM_TYPE_BF16,
                                        SMM_TYPE_I8, SMM_TYPE_I4)};
    if (desc->grouping != SMM_GROUPING_K_PACKED) {
        const bool transposed = !smm_type_is_4_bit(operand.type) && below(3) == 0;
        operand.row_stride = transposed ? 1 : smm_round_up(desc->k + below(5), 2);
        operand.k_stride = transposed ? rows + below(3) : 1;
        operand.group_stride = 2 * (rows + 3) * (desc->k + 3);
    }
    smm_scales *scales = &operand.scales;
    scales->type = PICK(SMM_TYPE_NONE, SMM_TYPE_F32, SMM_TYPE_E4M3, SMM_TYPE_E8M0, SMM_TYPE_F16, SMM_TYPE_BF16);
    if (scales->type != SMM_TYPE_NONE) {
        scales->block_rows = PICK(0, 1, 1, 1, 32);
        scales->block_k = PICK(0, 16, 32, 48, 128);
    }
    if (smm_type_bits(scales->type) == 8 && scales->block_rows == 1) {
        scales->layout = PICK(SMM_SCALES_STRIDED, SMM_SCALES_TILED_128X4, SMM_SCALES_TILED_8X4);
    }
    return operand;
}

static const int32_t *random_counts(product *problem) {
    const smm_gemm_desc *desc = &problem->desc;
    const smm_grouping grouping = desc->grouping;
    const int64_t length =
        grouping == SMM_GROUPING_ROW_INDEX ? desc->m : desc->groups + (grouping == SMM_GROUPING_OFFSETS);
    int32_t *counts = own(problem, (size_t)length * sizeof *counts);
    for (int64_t i = 0, total = 0; i < length; i++) {
        if (grouping == SMM_GROUPING_ROW_INDEX) {
            counts[i] = i && below(8) ? counts[i - 1] : (int32_t)below(desc->groups + 1) - 1;
        } else if (smm_groups_along_k(grouping)) {
            counts[i] = (int32_t)(below((desc->k - total) / desc->group_alignment + 1) * desc->group_alignment);
            total += counts[i];
        } else {
            total = grouping == SMM_GROUPING_MASKED ? below(desc->m + 1) : total + below(desc->m - total + 1);
            counts[i] = (int32_t)total;
        }
    }
    return counts;
}

static void fill_product(product *problem) {
    const smm_gemm_desc *desc = &problem->desc;
    smm_plan *plan = NULL;
    smm_plan_info info = {.size = sizeof info};
    assert_ok(smm_plan_create(desc, NULL, &plan));
    assert_ok(smm_plan_query(plan, &info));
    smm_plan_destroy(plan);
    smm_gemm_args *args = &problem->args;
    args->size = sizeof *args;
    args->a.data = random_values(problem, desc->a.type, info.a_bytes, false);
    args->a.scales = random_values(problem, desc->a.scales.type, info.a_scales_bytes, true);
    args->b.data = random_values(problem, desc->b.type, info.b_bytes, false);
    args->b.scales = random_values(problem, desc->b.scales.type, info.b_scales_bytes, true);
    args->b_zero_points = random_values(problem, SMM_TYPE_I8, info.b_zero_points_bytes, false);
    args->bias = random_values(problem, desc->bias.type, (size_t)smm_type_bytes(desc->bias.type, desc->n), false);
    args->counts = random_counts(problem);
    problem->d_bytes = info.d_bytes;
}

static inline product random_product(uint64_t seed) {
    random_state = seed;
    product problem = {.desc = plain_product(1, 1, 1)};
    smm_gemm_desc *desc = &problem.desc;
    desc->m = 1 + below(PICK(2, 8, 40));
    desc->n = 1 + below(PICK(40, 300));
    desc->k = below(PICK(40, 600));
    if (below(10) == 0) {  // Past the blocks of rows and of K.
        desc->n = 1 + below(20);
        *(below(2) ? &desc->m : &desc->k) += 600 + below(4000);
    }
    desc->grouping = below(2) ? SMM_GROUPING_DENSE : (smm_grouping)below(SMM_GROUPING_K_PACKED + 1);
    desc->groups = desc->grouping == SMM_GROUPING_DENSE ? 1 : 1 + below(3);
    desc->group_alignment = (int32_t)PICK(2, 16, 32);
    desc->activation = PICK(SMM_ACTIVATION_NONE, SMM_ACTIVATION_RELU, SMM_ACTIVATION_SWIGLU, SMM_ACTIVATION_SWIGLU_OSS);
    const bool shuffled = below(6) == 0;
    desc->n = smm_round_up(desc->n, shuffled ? 32 : 1 + smm_is_gated(desc->activation));
    desc->k += desc->grouping == SMM_GROUPING_K_PACKED ? desc->k % 2 : 0;
    desc->a = random_operand(desc, desc->m);
    desc->b = random_operand(desc, desc->n);
    desc->b.row_order = shuffled ? SMM_ROWS_SHUFFLED : SMM_ROWS_IN_ORDER;
    if (smm_type_is_in(desc->b.type, SMM_TYPES_INTEGER) && desc->b.scales.block_rows == 1 &&
        desc->b.scales.layout == SMM_SCALES_STRIDED && !shuffled && below(4)) {
        const bool transposed = below(2);
        desc->b_zero_points = (smm_matrix){SMM_TYPE_I8, transposed, transposed * desc->n, transposed * desc->n * 300};
    }
    desc->bias = (smm_broadcast){.type = PICK(SMM_TYPE_NONE, SMM_TYPE_F32, SMM_TYPE_BF16), .column_stride = 1};
    desc->d.type = PICK(SMM_TYPE_F32, SMM_TYPE_F32, SMM_TYPE_BF16, SMM_TYPE_F16, SMM_TYPE_E4M3);
    fill_product(&problem);
    return problem;
}

#endif

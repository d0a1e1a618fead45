// What smm_gemm() checks before it writes anything: addresses, overlaps and counts.
#include "support.h"

enum { M = 8, N = 4, K = 16, GROUPS = 2, E4M3_ONE = 0x38, UNTOUCHED = -7 };

static _Alignas(16) uint8_t ones[GROUPS * M * K];
static _Alignas(16) float d[GROUPS * M * N];

// Every sum is K.
static smm_gemm_args fresh_args(void) {
    memset(ones, E4M3_ONE, sizeof ones);
    for (size_t i = 0; i < LENGTH(d); i++) {
        d[i] = UNTOUCHED;
    }
    return (smm_gemm_args){.size = sizeof(smm_gemm_args), .a.data = ones, .b.data = ones, .d = d};
}

static void assert_rows(const float expected[M]) {
    for (int i = 0; i < M * N; i++) {
        assert_true(d[i] == expected[i / N]);
    }
}

static void assert_untouched(void) {
    for (size_t i = 0; i < LENGTH(d); i++) {
        assert_true(d[i] == UNTOUCHED);
    }
}

TEST(missing_and_misaligned_buffers_are_named) {
    smm_gemm_desc desc = plain_product(M, N, K);
    smm_gemm_args args = fresh_args();
    args.b.data = NULL;
    assert_invalid(multiply(&desc, &args), "b.data is NULL");
    args.b.data = ones + 1;
    assert_invalid(multiply(&desc, &args), "aligned to 16");
    desc.b.alignment = 1;
    desc.a.scales.type = SMM_TYPE_F32;
    assert_invalid(multiply(&desc, &args), "a.scales is NULL");
    assert_invalid(multiply(&desc, NULL), "args is NULL");
    assert_invalid(smm_gemm(NULL, &args, NULL), "plan is NULL");
    assert_untouched();
}

TEST(empty_buffers_may_be_null) {
    smm_gemm_desc desc = plain_product(0, N, K);
    smm_gemm_args args = {.size = sizeof args};
    assert_ok(multiply(&desc, &args));
    desc = plain_product(M, N, 0);
    args.d = fresh_args().d;
    assert_ok(multiply(&desc, &args));
    assert_rows((const float[M]){0});
}

TEST(d_must_not_overlap_an_input) {
    smm_gemm_desc desc = plain_product(M, N, K);
    smm_gemm_args args = fresh_args();
    args.a.data = d + M * N - 4;
    assert_invalid(multiply(&desc, &args), "must not overlap a.data");
    assert_untouched();
    args.a.data = d + M * N;
    assert_ok(multiply(&desc, &args));
}

TEST(d_and_an_input_may_be_column_slices_of_one_buffer) {
    struct {
        _Alignas(16) uint8_t a[K];
        float d[N];
    } rows[M];
    memset(rows, E4M3_ONE, sizeof rows);
    smm_gemm_desc desc = plain_product(M, N, K);
    desc.a = (smm_operand){.type = SMM_TYPE_E4M3, .row_stride = sizeof rows[0], .k_stride = 1};
    desc.d = (smm_matrix){.type = SMM_TYPE_F32, .row_stride = sizeof rows[0] / sizeof(float), .column_stride = 1};
    smm_gemm_args args = fresh_args();
    args.a.data = rows;
    args.d = rows[0].d;
    assert_ok(multiply(&desc, &args));
    assert_true(rows[M - 1].d[N - 1] == K);
    desc.k = K + 1;
    assert_invalid(multiply(&desc, &args), "must not overlap a.data");
}

TEST(c_may_be_d_only_if_laid_out_alike) {
    smm_gemm_desc desc = plain_product(M, N, K);
    smm_gemm_args args = fresh_args();
    args.c = d;
    desc.c = (smm_matrix){.type = SMM_TYPE_F32, .row_stride = 1, .column_stride = M};
    assert_invalid(multiply(&desc, &args), "must not overlap c");
    desc.c = (smm_matrix){.type = SMM_TYPE_F32};
    assert_ok(multiply(&desc, &args));
    assert_true(d[0] == K + UNTOUCHED && d[M * N - 1] == K + UNTOUCHED);
}

static smm_status multiply_groups(smm_grouping grouping, const int32_t *counts) {
    smm_gemm_desc desc = plain_product(M, N, K);
    desc.groups = GROUPS;
    desc.grouping = grouping;
    desc.group_alignment = 4;
    smm_gemm_args args = fresh_args();
    args.counts = counts;
    return multiply(&desc, &args);
}

TEST(bad_counts_are_errors) {
    static const struct {
        smm_grouping grouping;
        int32_t counts[M];
        const char *words;
    } cases[] = {
        {SMM_GROUPING_OFFSETS, {-1, 2, 4}, "counts[0] is -1"},
        {SMM_GROUPING_OFFSETS, {0, 4, 3}, "counts[2] is 3"},
        {SMM_GROUPING_OFFSETS, {0, 4, M + 1}, "counts[2] is 9"},
        {SMM_GROUPING_ALIGNED_ENDS, {3, 2}, "counts[1] is 2"},
        {SMM_GROUPING_MASKED, {1, M + 1}, "counts[1] is 9"},
        {SMM_GROUPING_ROW_INDEX, {0, 1, GROUPS}, "counts[2] is 2"},
        {SMM_GROUPING_ROW_INDEX, {0, -2}, "counts[1] is -2"},
        {SMM_GROUPING_K_SIZES, {4, 6}, "multiple of group_alignment"},
        {SMM_GROUPING_K_PACKED, {12, 8}, "counts[1] is 8"},
    };
    for (size_t i = 0; i < LENGTH(cases); i++) {
        assert_invalid(multiply_groups(cases[i].grouping, cases[i].counts), cases[i].words);
        assert_untouched();
    }
    assert_invalid(multiply_groups(SMM_GROUPING_MASKED, NULL), "counts is NULL");
}

TEST(only_the_rows_of_a_group_are_written) {
    const float u = UNTOUCHED;
    assert_ok(multiply_groups(SMM_GROUPING_OFFSETS, (const int32_t[]){1, 3, 6}));
    assert_rows((const float[]){u, K, K, K, K, K, u, u});
    assert_ok(multiply_groups(SMM_GROUPING_ALIGNED_ENDS, (const int32_t[]){1, 6}));
    assert_rows((const float[]){K, u, u, u, K, K, u, u});
    assert_ok(multiply_groups(SMM_GROUPING_MASKED, (const int32_t[]){2, 0}));
    assert_rows((const float[]){K, K, u, u, u, u, u, u});
    assert_ok(multiply_groups(SMM_GROUPING_ROW_INDEX, (const int32_t[]){1, -1, 0, 1, -1, -1, 0, -1}));
    assert_rows((const float[]){K, u, K, K, u, u, K, u});
}

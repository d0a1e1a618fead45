// A stride left at zero beside one that is set: refused as a slip, unless the descriptor says that it is meant.
#include "support.h"

enum { M = 2, N = 3, K = 32, E4M3_ONE = 0x38, E4M3_TWO = 0x40 };

#define assert_slip(words, edits)                        \
    do {                                                 \
        smm_gemm_desc desc = scaled_product();           \
        (void)(edits);                                   \
        assert_invalid(smm_gemm_validate(&desc), words); \
        desc.zero_strides_repeat = true;                 \
        assert_ok(smm_gemm_validate(&desc));             \
    } while (0)

#define assert_accepted(edits)                 \
    do {                                       \
        smm_gemm_desc desc = scaled_product(); \
        (void)(edits);                         \
        assert_ok(smm_gemm_validate(&desc));   \
    } while (0)

static smm_gemm_desc scaled_product(void) {
    smm_gemm_desc desc = plain_product(M, N, K);
    desc.a.scales = desc.b.scales = (smm_scales){.type = SMM_TYPE_F32, .block_rows = 1, .block_k = 16};
    desc.c.type = SMM_TYPE_F32;
    return desc;
}

TEST(a_product_names_the_stride_that_was_left_out) {
    assert_slip("a.k_stride is 0", desc.a.row_stride = K);
    assert_slip("b.k_stride is 0", desc.b.row_stride = 1);
    assert_slip("a.row_stride is 0", desc.a.k_stride = 1);
    assert_slip("b.row_stride is 0", desc.b.k_stride = N);
    assert_slip("b.row_stride is 0", (desc.b.type = SMM_TYPE_E2M1, desc.b.k_stride = 1));
    assert_slip("b.k_stride is 0",
                (desc.grouping = SMM_GROUPING_BATCHED, desc.groups = 2, desc.b.group_stride = N * K));
    assert_slip("a.scales.k_stride is 0", desc.a.scales.row_stride = 1);
    assert_slip("b.scales.row_stride is 0", desc.b.scales.k_stride = N);
    assert_slip("c.column_stride is 0", desc.c.row_stride = N);
    assert_slip("c.row_stride is 0", desc.c.column_stride = M);
}

TEST(zeros_that_are_plainly_meant_need_no_leave) {
    assert_accepted((desc.m = 1, desc.a.k_stride = 1));
    assert_accepted((desc.k = 1, desc.a.row_stride = 16));
    assert_accepted((desc.m = 0, desc.a.row_stride = K));
    assert_accepted((desc.a.scales.block_k = 0, desc.a.scales.row_stride = 1));
    assert_accepted(desc.b.scales.k_stride = 1);
    assert_accepted(desc.c.column_stride = 1);
    assert_accepted((desc.bias = (smm_broadcast){.type = SMM_TYPE_F32, .row_stride = 1}));
    assert_accepted(
        (desc.grouping = SMM_GROUPING_BATCHED, desc.groups = 2, desc.b.row_stride = K, desc.b.k_stride = 1));
}

TEST(an_output_may_never_repeat) {
    smm_gemm_desc desc = plain_product(M, N, K);
    desc.zero_strides_repeat = true;
    desc.d.row_stride = N;
    assert_invalid(smm_gemm_validate(&desc), "d.row_stride, column_stride and group_stride are 3, 0 and 0");
}

TEST(a_column_repeats_when_that_is_meant) {
    _Alignas(16) const uint8_t a[M] = {E4M3_ONE, E4M3_TWO};
    _Alignas(16) uint8_t b[K];
    memset(b, E4M3_TWO, sizeof b);
    float d[M][N] = {{0}};
    smm_gemm_desc desc = plain_product(M, N, K);
    desc.a.row_stride = desc.b.k_stride = 1;
    desc.zero_strides_repeat = true;
    assert_ok(multiply(&desc, &(smm_gemm_args){.size = sizeof(smm_gemm_args), .a.data = a, .b.data = b, .d = d}));
    assert_true(d[0][N - 1] == 2 * K && d[1][N - 1] == 4 * K);
}

TEST(conversions_refuse_the_same_slips) {
    float real[M][K] = {{0}};
    uint8_t data[2][M * K] = {{0}};
    float scales[2][M * 2] = {{0}};
    const smm_quantize_desc valid = {
        .size = sizeof valid, .rows = M, .k = K, .real.type = SMM_TYPE_F32, .quantized = scaled_product().a};
    const smm_quantize_args args = {.size = sizeof args, .real = real, .data = data[0], .scales = scales[0]};
    const smm_dequantize_args back = {
        .size = sizeof back, .quantized = {.data = data[0], .scales = scales[0]}, .real = real};
    smm_quantize_desc desc = valid;
    desc.real.row_stride = K;
    assert_invalid(smm_quantize(&desc, NULL, &args, NULL), "real.column_stride is 0");
    assert_invalid(smm_dequantize(&desc, NULL, &back, NULL), "the strides of real");
    desc.zero_strides_repeat = true;
    assert_ok(smm_quantize(&desc, NULL, &args, NULL));
    assert_invalid(smm_dequantize(&desc, NULL, &back, NULL), "the strides of real");
    desc = valid;
    desc.quantized.row_stride = K;
    assert_invalid(smm_quantize(&desc, NULL, &args, NULL), "quantized.k_stride is 0");
    assert_invalid(smm_dequantize(&desc, NULL, &back, NULL), "quantized.k_stride is 0");
    desc = valid;
    desc.quantized.scales.row_stride = 2;
    assert_invalid(smm_quantize(&desc, NULL, &args, NULL), "quantized.scales.k_stride is 0");
    assert_invalid(smm_dequantize(&desc, NULL, &back, NULL), "quantized.scales.k_stride is 0");

    smm_repack_desc repack = {.size = sizeof repack, .rows = M, .k = K, .from = desc.quantized, .to = valid.quantized};
    const smm_repack_args buffers = {sizeof buffers, data[0], scales[0], data[1], scales[1]};
    assert_invalid(smm_repack(&repack, NULL, &buffers, NULL), "from.scales.k_stride is 0");
    repack.zero_strides_repeat = true;
    assert_ok(smm_repack(&repack, NULL, &buffers, NULL));
    repack.to.row_stride = K;
    assert_invalid(smm_repack(&repack, NULL, &buffers, NULL), "the strides of to");
}

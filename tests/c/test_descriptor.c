// Validation, and what a plan says about its buffers.
#include "support.h"

// Changes one valid descriptor with `edits` and expects an error that holds `words`.
#define assert_refused(words, edits)                     \
    do {                                                 \
        smm_gemm_desc desc = plain_product(8, 64, 128);  \
        (void)(edits);                                   \
        assert_invalid(smm_gemm_validate(&desc), words); \
    } while (0)

static smm_plan_info query(const smm_gemm_desc *desc) {
    smm_plan *plan = NULL;
    smm_plan_info info = {.size = sizeof info};
    assert_ok(smm_plan_create(desc, NULL, &plan));
    assert_ok(smm_plan_query(plan, &info));
    assert_int_equal(smm_plan_workspace_bytes(plan), info.workspace_bytes);
    smm_plan_destroy(plan);
    return info;
}

TEST(sizes_and_options_are_checked) {
    assert_refused("m is -1", desc.m = -1);
    assert_refused("k is 2147483648", desc.k = INT64_C(1) << 31);
    assert_refused("groups is 2", desc.groups = 2);
    assert_refused("grouping is 99", desc.grouping = 99);
    assert_refused("activation is 99", desc.activation = 99);
    assert_refused("sm_limit is -1", desc.sm_limit = -1);
    assert_refused("zero_unused_rows", desc.zero_unused_rows = true);
    assert_refused("gate_limit is 10", desc.gate_limit = 10);
    assert_refused("gate_limit is -1", (desc.gate_limit = -1, desc.activation = SMM_ACTIVATION_GEGLU));
    assert_refused("n is 63", (desc.n = 63, desc.activation = SMM_ACTIVATION_SWIGLU));
}

TEST(operands_are_checked) {
    assert_refused("a.type is f32", desc.a.type = SMM_TYPE_F32);
    assert_refused("b.type is 1000", desc.b.type = 1000);
    assert_refused("a.row_stride is -128", desc.a.row_stride = -128);
    assert_refused("b.alignment is 24", desc.b.alignment = 24);
    assert_refused("a.alignment is 1", (desc.a.type = SMM_TYPE_BF16, desc.a.alignment = 1));
    assert_refused("b.k_stride is 2", (desc.b.type = SMM_TYPE_E2M1, desc.b.k_stride = 2));
    assert_refused("b.row_stride is 127", (desc.b.type = SMM_TYPE_E2M1, desc.k = 127));
    assert_refused("a.row_order", desc.a.row_order = SMM_ROWS_SHUFFLED);
    assert_refused("multiple of 32", (desc.b.row_order = SMM_ROWS_SHUFFLED, desc.n = 48));
    assert_refused("a.cast_type", desc.a.cast_type = SMM_TYPE_E4M3);
    assert_refused("a.cast_rule is 1", desc.a.cast_rule = SMM_SCALE_AMAX);
    assert_refused("a_computes_global_scale", desc.a_computes_global_scale = true);
    assert_refused("packed along K", (desc.grouping = SMM_GROUPING_K_PACKED, desc.a.k_stride = 1));
}

TEST(scales_are_checked) {
    const smm_scales tiled = {.type = SMM_TYPE_E8M0, .layout = SMM_SCALES_TILED_128X4, .block_rows = 1, .block_k = 32};
    assert_refused("a.scales.type is i8", desc.a.scales.type = SMM_TYPE_I8);
    assert_refused("elements must be i8 or i4", desc.b_zero_points.type = SMM_TYPE_I8);
    assert_refused("with block_rows 1", desc.b.type = desc.b_zero_points.type = SMM_TYPE_I8);
    assert_refused("a.scales.type is none", desc.a.scales.block_k = 128);
    assert_refused("b.scales.block_k is 24", (desc.b.scales = tiled, desc.b.scales.block_k = 24));
    assert_refused("b.scales.block_rows is 2", (desc.b.scales = tiled, desc.b.scales.block_rows = 2));
    assert_refused("tiled layout is f32", (desc.b.scales = tiled, desc.b.scales.type = SMM_TYPE_F32));
    assert_refused("by offsets", (desc.a.scales = tiled, desc.a.scales.layout = SMM_SCALES_TILED_128X4_PER_GROUP));
}

TEST(results_are_checked) {
    assert_refused("d.type is none", desc.d.type = SMM_TYPE_NONE);
    assert_refused("d.type is e2m1", desc.d.type = SMM_TYPE_E2M1);
    assert_refused("bias.type is e4m3", desc.bias.type = SMM_TYPE_E4M3);
    assert_refused("overlap", (desc.d.row_stride = 63, desc.d.column_stride = 1));
    assert_refused("overlap", desc.d.column_stride = 1);
}

TEST(a_quantised_result_is_checked) {
    smm_gemm_desc valid = plain_product(8, 600, 128);
    valid.activation = SMM_ACTIVATION_SWIGLU;
    valid.d.type = SMM_TYPE_E4M3;
    valid.d_scales = (smm_scales){.type = SMM_TYPE_F32, .block_rows = 1, .block_k = 128};
    valid.d_rule = SMM_SCALE_AMAX;
    assert_int_equal(query(&valid).d_scales_bytes, sizeof(float[8][3]));
    assert_refused("d_scales.row_stride, k_stride", (desc = valid, desc.d_scales.row_stride = 1));
    assert_refused("d_scales.k_stride is -1", (desc = valid, desc.d_scales.k_stride = -1));
    assert_refused("d_scales.type is none", desc.d_rule = SMM_SCALE_AMAX);
    valid.d_rule = SMM_SCALE_GIVEN;
    assert_status(smm_gemm_validate(&valid), SMM_ERROR_UNSUPPORTED, "d_rule is 0");
    valid.d.type = SMM_TYPE_E2M1;
    assert_status(smm_gemm_validate(&valid), SMM_ERROR_UNSUPPORTED, "d.type is e2m1");
}

TEST(sizes_that_overflow_are_refused) {
    assert_refused("overflows", (desc.m = INT32_MAX, desc.a.row_stride = INT64_C(1) << 57));
    assert_refused("overflows", (desc.grouping = SMM_GROUPING_BATCHED, desc.m = desc.k = desc.groups = INT32_MAX));
    assert_refused("overflows", (desc.m = desc.k = INT32_MAX, desc.a.k_stride = 1));
    assert_refused("d.row_stride is 9223372036854775807", desc.d.row_stride = INT64_MAX);
}

TEST(spans_follow_strides_and_layouts) {
    smm_gemm_desc desc = plain_product(200, 200, 96);
    desc.a = (smm_operand){.type = SMM_TYPE_BF16, .row_stride = 100, .k_stride = 1};
    desc.a.scales = (smm_scales){.type = SMM_TYPE_E4M3, .layout = SMM_SCALES_TILED_8X4, .block_rows = 1, .block_k = 16};
    desc.b = (smm_operand){.type = SMM_TYPE_E2M1, .scales = desc.a.scales};
    desc.b.scales.layout = SMM_SCALES_TILED_128X4;
    desc.activation = SMM_ACTIVATION_SWIGLU;
    smm_plan_info info = query(&desc);
    assert_int_equal(info.a_bytes, (199 * 100 + 96) * 2);
    assert_int_equal(info.a_scales_bytes, 1600);
    assert_int_equal(info.b_bytes, 200 * 48);
    assert_int_equal(info.b_scales_bytes, 2048);
    assert_int_equal(info.d_bytes, 200 * 100 * 4);

    desc.m = 300;
    desc.groups = 4;
    desc.grouping = SMM_GROUPING_OFFSETS;
    desc.a.scales.layout = SMM_SCALES_TILED_128X4_PER_GROUP;
    info = query(&desc);
    assert_int_equal(info.a_scales_bytes, 768 * 8);
    assert_int_equal(info.b_scales_bytes, 4 * 2048);
}

TEST(a_description_is_cut_like_snprintf) {
    smm_gemm_desc desc = plain_product(1, 1, 1);
    desc.kernel = "ref";
    smm_plan *plan = NULL;
    assert_ok(smm_plan_create(&desc, NULL, &plan));
    char text[10];
    assert_int_equal(smm_plan_describe(plan, text, sizeof text), smm_plan_describe(plan, NULL, 0));
    assert_string_equal(text, "reference");
    smm_plan_destroy(plan);

    desc.kernel = "no_such_kernel";
    assert_invalid(smm_plan_create(&desc, NULL, &plan), "no_such_kernel");
    assert_true(plan == NULL);
}

TEST(devices_and_kernels_can_be_listed) {
    smm_device device = {.size = sizeof device};
    assert_ok(smm_device_query(SMM_DEVICE_CPU, 0, &device));
    assert_true(device.processors > 0 && device.name[0]);
    assert_invalid(smm_device_query(SMM_DEVICE_CPU, 1, &device), "index is 1");
    assert_invalid(smm_device_query(7, 0, &device), "kind is 7");

    int32_t gpus = -1;
    const smm_status status = smm_device_count(SMM_DEVICE_CUDA, &gpus);
    assert_true(status == SMM_OK ? gpus >= 0 : gpus == 0 && smm_last_error()[0]);

    smm_kernel_info info = {.size = sizeof info};
    for (int32_t i = 0; i < smm_kernel_count(); i++) {
        assert_ok(smm_kernel_query(i, &info));
        assert_true(info.name[0] && info.tile_m > 0 && info.tile_n > 0 && info.tile_k > 0);
    }
    assert_invalid(smm_kernel_query(smm_kernel_count(), &info), "index");
}

// A layer of experts: what it refuses, and the workspace and launches that it plans.
#include "support.h"

static const smm_device h200 = {.size = sizeof h200,
                                .kind = SMM_DEVICE_CUDA,
                                .capability = 90,
                                .processors = 132,
                                .shared_memory_bytes = 227 << 10};

static const smm_operand bf16 = {.type = SMM_TYPE_BF16};
static const smm_operand fp8_blocks = {.type = SMM_TYPE_E4M3,
                                       .scales = {SMM_TYPE_F32, .block_rows = 128, .block_k = 128}};
static const smm_operand mxfp4 = {.type = SMM_TYPE_E2M1,
                                  .scales = {SMM_TYPE_E8M0, SMM_SCALES_TILED_128X4, .block_rows = 1, .block_k = 32}};
static const smm_operand cast_1x128 = {.type = SMM_TYPE_BF16,
                                       .scales = {SMM_TYPE_F32, .block_rows = 1, .block_k = 128},
                                       .cast_type = SMM_TYPE_E4M3,
                                       .cast_rule = SMM_SCALE_AMAX};

static const smm_operand f16 = {.type = SMM_TYPE_F16};
static const smm_operand fp8_rows = {.type = SMM_TYPE_E4M3, .scales = {SMM_TYPE_F32, .block_rows = 1}};
static const smm_operand mxfp8 = {.type = SMM_TYPE_E4M3,
                                  .scales = {SMM_TYPE_E8M0, SMM_SCALES_TILED_128X4, .block_rows = 1, .block_k = 32}};
static const smm_operand nvfp4 = {.type = SMM_TYPE_E2M1,
                                  .scales = {SMM_TYPE_E4M3, SMM_SCALES_TILED_128X4, .block_rows = 1, .block_k = 16},
                                  .global_scale = SMM_GLOBAL_SCALE_MULTIPLIES};
static const smm_operand int8_rows = {.type = SMM_TYPE_I8, .scales = {SMM_TYPE_F32, .block_rows = 1}};
static const smm_operand int8_1x128 = {.type = SMM_TYPE_I8, .scales = {SMM_TYPE_F16, .block_rows = 1, .block_k = 128}};
static const smm_operand int4_1x128 = {.type = SMM_TYPE_I4, .scales = {SMM_TYPE_BF16, .block_rows = 1, .block_k = 128}};
static const smm_operand int4_1x32 = {.type = SMM_TYPE_I4, .scales = {SMM_TYPE_BF16, .block_rows = 1, .block_k = 32}};

static const smm_operand *const plain_weights[] = {&fp8_blocks, &fp8_rows,   &mxfp8,      &mxfp4,    &nvfp4,
                                                   &int8_rows,  &int8_1x128, &int4_1x128, &int4_1x32};

enum { EXPERTS = 128, TOP_K = 8, HIDDEN = 2048, WIDTH = 768 };

static smm_gemm_desc first, up, down;
static smm_moe_desc layer;

static void describe(int64_t tokens, smm_operand a, smm_operand b) {
    first = (smm_gemm_desc){sizeof first, tokens, (int64_t)2 * WIDTH, HIDDEN, EXPERTS, .a = a, .b = b};
    up = (smm_gemm_desc){sizeof up, tokens, WIDTH, HIDDEN, EXPERTS, .b = b};
    down = (smm_gemm_desc){sizeof down, tokens, HIDDEN, WIDTH, EXPERTS, .a = a, .b = b, .d.type = SMM_TYPE_BF16};
    first.activation = SMM_ACTIVATION_SWIGLU;
    layer = (smm_moe_desc){.size = sizeof layer, .gate_up = &first, .down = &down, .top_k = TOP_K};
}

static smm_status query(const smm_device *device, smm_plan_info *info) {
    smm_plan *plan = NULL;
    smm_status status = smm_moe_plan_create(&layer, device, &plan);
    *info = (smm_plan_info){.size = sizeof *info};
    status = status == SMM_OK ? smm_plan_query(plan, info) : status;
    smm_plan_destroy(plan);
    return status;
}

static smm_plan_info planned(const smm_device *device) {
    smm_plan_info info;
    assert_ok(query(device, &info));
    return info;
}

// The hidden values and the second product's rows, and a tenth more.
static size_t allowed_bytes(void) {
    return (size_t)(down.m * layer.top_k * (down.n + down.k) * 2 * 11 / 10);
}

// In a build for the CPU alone, there is no GPU to plan for.
static const smm_device *if_built(const smm_device *device) {
    smm_plan_info info;
    describe(1, bf16, bf16);
    return query(device, &info) == SMM_OK ? device : NULL;
}

#define assert_refused(words, edits)               \
    do {                                           \
        smm_plan_info info;                        \
        describe(4, cast_1x128, fp8_blocks);       \
        (void)(edits);                             \
        assert_invalid(query(NULL, &info), words); \
    } while (0)

TEST(limits_and_disagreements_are_refused_by_name) {
    assert_refused("top_k is 33", layer.top_k = SMM_MOE_MAX_TOP_K + 1);
    assert_refused("top_k is 0", layer.top_k = 0);
    assert_refused("count of tokens, is 1048577", first.m = down.m = SMM_MOE_MAX_TOKENS + 1);
    assert_refused("count of experts, is 1025", first.groups = down.groups = SMM_MOE_MAX_EXPERTS + 1);
    assert_refused("mapped_experts is -1", layer.mapped_experts = -1);
    assert_refused("weights_type is e4m3", layer.weights_type = SMM_TYPE_E4M3);
    assert_refused("down is NULL", layer.down = NULL);
    assert_refused("down: m is 5 but must be 4", down.m = 5);
    assert_refused("down: groups is 2", down.groups = 2);
    assert_refused("down: k is 768 but must be 1536", first.activation = SMM_ACTIVATION_GELU);
    assert_refused("up: n is 768 but must be 1536", layer.up = &up);
    assert_refused("must be gated", (layer.up = &up, first.n = WIDTH, first.activation = SMM_ACTIVATION_SILU));
    assert_refused("gate_up: grouping is set", first.grouping = SMM_GROUPING_OFFSETS);
    assert_refused("gate_up: d.type is set", first.d.type = SMM_TYPE_BF16);
    assert_refused("down: alpha.type is set", down.alpha.type = SMM_TYPE_F32);
    assert_refused("down: d.type is e4m3", down.d.type = SMM_TYPE_E4M3);
    assert_refused("gate_up: a.k_stride is 4", (first.a.row_stride = 1, first.a.k_stride = 4));
    assert_refused("down: the cast of a is given scales for blocks", down.a.cast_rule = SMM_SCALE_GIVEN);
    assert_refused("down: b.type", down.b.type = SMM_TYPE_F32);
    assert_refused("down: batch_invariant", (first.batch_invariant = true, down.a.scales.block_rows = 128));
}

TEST(each_kind_of_plan_has_its_own_call) {
    const smm_gemm_desc one = plain_product(1, 1, 1);
    const smm_gemm_args buffers = {.size = sizeof buffers};
    const smm_moe_args args = {.size = sizeof args, .gate_up = &buffers, .down = &buffers};
    smm_plan *product = NULL;
    smm_plan *whole = NULL;
    describe(1, bf16, bf16);
    assert_ok(smm_plan_create(&one, NULL, &product));
    assert_ok(smm_moe_plan_create(&layer, NULL, &whole));
    assert_invalid(smm_gemm(whole, &buffers, NULL), "smm_moe()");
    assert_invalid(smm_moe(product, &args, NULL), "smm_moe_plan_create()");
    assert_invalid(smm_moe(NULL, &args, NULL), "plan is NULL");
    assert_invalid(smm_moe(whole, &args, NULL), "workspace_bytes is 0");

    char whole_text[512];
    char start[9];
    const size_t length = smm_plan_describe(whole, whole_text, sizeof whole_text);
    assert_int_equal(length, strlen(whole_text));
    assert_int_equal(smm_plan_describe(whole, NULL, 0), length);
    assert_int_equal(smm_plan_describe(whole, start, sizeof start), length);
    assert_string_equal(start, "sort rou");
    smm_plan_destroy(product);
    smm_plan_destroy(whole);
}

TEST(the_bound_covers_every_smaller_count_of_tokens) {
    smm_device ampere = h200;
    ampere.capability = 80;
    const smm_device *devices[] = {if_built(&h200), if_built(&ampere)};
    const smm_operand formats[][2] = {{cast_1x128, fp8_blocks}, {bf16, mxfp4}, {bf16, bf16}};
    for (size_t i = 0; i < LENGTH(devices) * LENGTH(formats); i++) {
        const smm_operand *pair = formats[i / LENGTH(devices)];
        size_t bound = 0;
        describe(333, pair[0], pair[1]);
        layer.slice_tokens = i % 3 == 0 ? 150 : 0;
        assert_ok(smm_moe_workspace_bound(&layer, devices[i % LENGTH(devices)], &bound));
        for (; first.m >= 0; down.m = --first.m) {
            require(planned(devices[i % LENGTH(devices)]).workspace_bytes <= bound, "%d tokens", (int)first.m);
        }
    }
}

TEST(the_bound_covers_a_few_tokens_whose_hidden_values_stay_16_bit) {
    const smm_device *device = if_built(&h200);
    for (int64_t tokens = 1; tokens <= 20; tokens++) {
        size_t bound = 0;
        describe(tokens, cast_1x128, fp8_blocks);
        first.k = down.n = 7168;
        down.k = 2048;
        first.n = 2 * down.k;
        assert_ok(smm_moe_workspace_bound(&layer, device, &bound));
        require(planned(device).workspace_bytes <= bound, "%d tokens", (int)tokens);
    }
}

TEST(slices_of_one_token_are_gathered_unless_each_starts_on_16_bytes) {
    const smm_device *device = if_built(&h200);
    for (int64_t padding = 0; padding <= 8; padding += 4) {
        describe(3, cast_1x128, fp8_blocks);
        layer.top_k = 1;
        layer.slice_tokens = 1;
        first.a.row_stride = HIDDEN + padding;
        first.a.k_stride = 1;
        require(!device || (planned(device).launches == 3 * 3) == (padding % 8 == 0), "padding %d", (int)padding);
    }
}

TEST(the_workspace_is_little_more_than_the_hidden_values_and_the_rows) {
    const smm_device *device = if_built(&h200);
    for (int64_t tokens = 1; tokens < 20000; tokens += tokens / 3 + 1) {
        describe(tokens, cast_1x128, fp8_blocks);
        require(planned(device).workspace_bytes <= allowed_bytes(), "FP8, %d tokens", (int)tokens);
        describe(tokens, bf16, bf16);
        require(planned(device).workspace_bytes <= allowed_bytes(), "bf16, %d tokens", (int)tokens);
    }
    describe(SMM_MOE_MAX_TOKENS, bf16, bf16);
    assert_true(planned(device).workspace_bytes < (size_t)1100 << 20);
}

TEST(an_fp8_layer_takes_at_most_five_launches) {
    const smm_device *device = if_built(&h200);
    for (int64_t tokens = 1; tokens <= 8192; tokens *= 2) {
        describe(tokens, cast_1x128, fp8_blocks);
        assert_true(planned(device).launches <= (device ? 5 : 0));
    }
}

static void require_three_launches(const smm_device *device, const smm_operand *a, const smm_operand *b) {
    const int64_t shapes[][3] = {{EXPERTS, HIDDEN, WIDTH}, {1, 7168, 2048}, {SMM_MOE_MAX_EXPERTS, 160, 96}};
    for (size_t i = 0; i < LENGTH(shapes); i++) {
        for (int64_t tokens = 1; tokens <= 16; tokens++) {
            describe(tokens, *a, *b);
            first.groups = down.groups = shapes[i][0];
            first.k = down.n = shapes[i][1];
            down.k = shapes[i][2];
            first.n = 2 * down.k;
            const smm_plan_info info = planned(device);
            require(info.launches == (device ? 3 : 0), "%d launches for %d tokens, with %s", info.launches, (int)tokens,
                    info.kernel);
            require(!device || i > 0 || info.workspace_bytes <= allowed_bytes(), "%d tokens, with %s", (int)tokens,
                    info.kernel);
        }
    }
}

TEST(a_few_tokens_take_three_launches_with_plain_weights) {
    smm_device ada = h200;
    ada.capability = 89;
    ada.shared_memory_bytes = 99 << 10;
    const smm_device *devices[] = {if_built(&h200), if_built(&ada)};
    const smm_operand *for_fp8_inputs[] = {&mxfp8, &mxfp4, &nvfp4, &int4_1x128, &int4_1x32};
    for (size_t i = 0; i < LENGTH(devices); i++) {
        require_three_launches(devices[i], &bf16, &bf16);
        require_three_launches(devices[i], &f16, &f16);
        for (size_t b = 0; b < LENGTH(plain_weights); b++) {
            require_three_launches(devices[i], &bf16, plain_weights[b]);
            require_three_launches(devices[i], &f16, plain_weights[b]);
        }
        for (size_t b = 0; b < LENGTH(for_fp8_inputs); b++) {
            require_three_launches(devices[i], &cast_1x128, for_fp8_inputs[b]);
        }
    }
}

TEST(batch_invariant_mode_streams_no_layer) {
    const smm_device *device = if_built(&h200);
    for (size_t b = 0; b < LENGTH(plain_weights); b++) {
        describe(1, bf16, *plain_weights[b]);
        first.batch_invariant = true;
        require(!device || strstr(planned(device).kernel, "hopper"), "%s", planned(device).kernel);
    }
}

static void require_five_launches(const smm_device *device, const smm_operand *a, const smm_operand *b) {
    const int64_t shapes[][2] = {{HIDDEN, WIDTH}, {2880, 2880}, {4096, 14336}, {2048, 352}};
    for (size_t i = 0; i < LENGTH(shapes) * 2; i++) {
        for (int64_t tokens = 17; tokens < 3000; tokens = 2 * tokens + 1) {
            describe(tokens, *a, *b);
            first.k = down.n = shapes[i / 2][0];
            down.k = shapes[i / 2][1];
            first.n = 2 * down.k;
            first.batch_invariant = i % 2;
            const smm_plan_info info = planned(device);
            require(info.launches <= 5, "%d launches for %d tokens, with %s", info.launches, (int)tokens, info.kernel);
            require(!device || info.workspace_bytes <= allowed_bytes(), "%d tokens, with %s", (int)tokens, info.kernel);
        }
    }
}

TEST(plain_weights_take_five_launches_and_no_copy_of_their_inputs) {
    const smm_device *device = if_built(&h200);
    smm_operand cast_rows = cast_1x128;
    cast_rows.type = SMM_TYPE_F16;
    cast_rows.scales.block_k = 0;
    for (size_t i = 0; i < LENGTH(plain_weights); i++) {
        const smm_operand *b = plain_weights[i];
        const bool has_byte_scales = b->scales.type == SMM_TYPE_E8M0 || b->scales.type == SMM_TYPE_E4M3;
        require_five_launches(device, &bf16, b);
        require_five_launches(device, &f16, b);
        require_five_launches(device, &cast_rows, b);
        if (has_byte_scales || b->type == SMM_TYPE_E4M3) {
            require_five_launches(device, &cast_1x128, b);
        }
    }
    cast_rows.type = SMM_TYPE_BF16;
    require_five_launches(device, &cast_rows, &bf16);
}

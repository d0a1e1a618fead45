// Quantising on the CPU: known bytes, buffers of exactly the queried size, and refusals.
#include "random_product.h"

static smm_quantize_desc nvfp4(int64_t rows, int64_t k) {
    return (smm_quantize_desc){.size = sizeof(smm_quantize_desc),
                               .rows = rows,
                               .k = k,
                               .real.type = SMM_TYPE_F32,
                               .quantized = {.type = SMM_TYPE_E2M1,
                                             .scales = {.type = SMM_TYPE_E4M3, .block_rows = 1, .block_k = 16},
                                             .global_scale = SMM_GLOBAL_SCALE_DIVIDES},
                               .rule = SMM_SCALE_AMAX};
}

TEST(nvfp4_gives_known_bytes) {
    const float real[32] = {1, -0.5F, 0.3F, 0.1F, -0.02F, 0.7F, [16] = 10.5F};
    uint8_t data[16];
    uint8_t scales[2];
    float global = 0;
    smm_quantize_desc desc = nvfp4(1, 32);
    desc.compute_global_scale = true;
    const smm_quantize_args args = {
        .size = sizeof args, .real = real, .data = data, .scales = scales, .global_scale = &global};
    assert_ok(smm_quantize(&desc, NULL, &args, NULL));
    assert_true(global == 256);
    assert_memory_equal(scales, "\x63\x7E", 2);
    assert_memory_equal(data, "\xD7\x13\x68", 4);

    float restored[32];
    const smm_dequantize_args back = {.size = sizeof back, .quantized = {data, scales, &global}, .real = restored};
    assert_ok(smm_dequantize(&desc, NULL, &back, NULL));
    assert_memory_equal(restored, ((const float[]){1.03125F, -0.515625F, 0.2578125F, 0.0859375F, -0.0F, 0.6875F}), 24);
}

TEST(int4_gives_known_bytes_with_and_without_a_zero_point) {
    const float real[5] = {-3.75F, 15, 0, 7, 2.4F};
    uint8_t data[3];
    uint16_t scale = 0;
    int8_t zero_point = 0;
    smm_quantize_desc desc = nvfp4(1, 5);
    desc.quantized =
        (smm_operand){.type = SMM_TYPE_I4, .row_stride = 6, .k_stride = 1, .scales = {SMM_TYPE_F16, .block_rows = 1}};
    const smm_quantize_args args = {
        .size = sizeof args, .real = real, .data = data, .scales = &scale, .zero_points = &zero_point};
    assert_ok(smm_quantize(&desc, NULL, &args, NULL));
    assert_true(smm_decode_f16(scale) == 2);
    assert_memory_equal(data, "\xF6\xC8\x09", 3);

    desc.zero_points.type = SMM_TYPE_I8;
    assert_ok(smm_quantize(&desc, NULL, &args, NULL));
    assert_true(smm_decode_f16(scale) == 1.25F && zero_point == -5);
    assert_memory_equal(data, "\xF0\x93\x05", 3);
    float restored[5];
    const smm_dequantize_args back = {
        .size = sizeof back, .quantized = {data, &scale, NULL}, .real = restored, .zero_points = &zero_point};
    assert_ok(smm_dequantize(&desc, NULL, &back, NULL));
    assert_memory_equal(restored, ((const float[]){-3.75F, 15, 0, 7.5F, 2.5F}), sizeof restored);

    desc.rule = SMM_SCALE_POW2;
    assert_invalid(smm_quantize(&desc, NULL, &args, NULL), "zero_points.type is set, so rule");
}

static int mx_scale(smm_type type, smm_scale_rule rule, float amax) {
    uint8_t scale = 0;
    const float real[2] = {amax};
    uint8_t elements[2];
    smm_quantize_desc desc = nvfp4(1, 2);
    desc.quantized = (smm_operand){.type = type, .scales = {.type = SMM_TYPE_E8M0, .block_rows = 1, .block_k = 32}};
    desc.rule = rule;
    const smm_quantize_args args = {.size = sizeof args, .real = real, .data = elements, .scales = &scale};
    assert_ok(smm_quantize(&desc, NULL, &args, NULL));
    return scale;
}

TEST(the_mx_rules_differ_as_documented) {
    const smm_type types[] = {SMM_TYPE_E2M1, SMM_TYPE_E2M1, SMM_TYPE_E2M1, SMM_TYPE_E4M3, SMM_TYPE_E4M3};
    const float amax[] = {3.25F, 3.5F, 6.5F, 400, 480};
    const int expected[][3] = {{126, 127, 126}, {126, 127, 127}, {127, 128, 127}, {127, 127, 127}, {127, 128, 128}};
    for (size_t i = 0; i < LENGTH(types); i++) {
        assert_int_equal(mx_scale(types[i], SMM_SCALE_MX_FLOOR, amax[i]), expected[i][0]);
        assert_int_equal(mx_scale(types[i], SMM_SCALE_AMAX, amax[i]), expected[i][1]);
        assert_int_equal(mx_scale(types[i], SMM_SCALE_MX_ROUNDED, amax[i]), expected[i][2]);
    }
}

TEST(scales_are_shuffled_then_tiled) {
    static uint8_t linear[224][6];
    static uint8_t tiled[2048];
    linear[37][5] = 9;
    memset(tiled, 0xFF, sizeof tiled);
    smm_repack_desc desc = {.size = sizeof desc, .rows = 224, .k = 96, .from.scales = nvfp4(0, 0).quantized.scales};
    desc.to = desc.from;
    desc.to.scales.layout = SMM_SCALES_TILED_128X4;
    desc.to.row_order = SMM_ROWS_SHUFFLED;
    const smm_repack_args args = {.size = sizeof args, .from_scales = linear, .to_scales = tiled};
    assert_ok(smm_repack(&desc, NULL, &args, NULL));
    for (size_t i = 0; i < sizeof tiled; i++) {
        assert_int_equal(tiled[i], i == 661 ? 9 : 0);
    }
    desc.to.scales.block_k = 32;
    assert_invalid(smm_repack(&desc, NULL, &args, NULL), "to.scales has blocks of 1 x 32");
}

// Halves from -2 to 2 survive every format under a power-of-two scale.
TEST(exact_values_survive_any_layout) {
    for (int trial = 0; trial < 400; trial++) {
        const smm_gemm_desc extents = {.k = PICK(0, 2, 30, 48, 300)};
        smm_quantize_desc desc = nvfp4(PICK(0, 1, 7, 64, 130), extents.k);
        desc.grouping = SMM_GROUPING_BATCHED;
        desc.groups = below(4);
        desc.quantized = random_operand(&extents, desc.rows);
        const bool rounds_halves =
            smm_type_is_in(desc.quantized.type, SMM_TYPES_INTEGER) && desc.quantized.scales.type == SMM_TYPE_NONE;
        if (smm_type_bits(desc.quantized.type) == 16 || desc.quantized.scales.type == SMM_TYPE_E4M3 || rounds_halves) {
            continue;
        }
        desc.rule = desc.quantized.scales.type == SMM_TYPE_NONE ? SMM_SCALE_GIVEN : SMM_SCALE_POW2;
        desc.real.type = PICK(SMM_TYPE_F32, SMM_TYPE_F16, SMM_TYPE_BF16, SMM_TYPE_E4M3);
        smm_quantize_info info = {.size = sizeof info};
        assert_ok(smm_quantize_query(&desc, NULL, &info));
        product memory = {0};
        const smm_quantize_args args = {.size = sizeof args,
                                        .real = random_values(&memory, desc.real.type, info.real_bytes, false),
                                        .data = own(&memory, info.data_bytes),
                                        .scales = own(&memory, info.scales_bytes)};
        const smm_dequantize_args back = {
            .size = sizeof back, .quantized = {args.data, args.scales, NULL}, .real = own(&memory, info.real_bytes)};
        assert_ok(smm_quantize(&desc, NULL, &args, NULL));
        assert_ok(smm_dequantize(&desc, NULL, &back, NULL));
        assert_memory_equal(back.real, args.real, info.real_bytes);
        free_product(&memory);
    }
}

#define assert_refuses(change, words)                                  \
    do {                                                               \
        smm_quantize_desc desc = nvfp4(2, 16);                         \
        smm_quantize_args args = valid;                                \
        change;                                                        \
        assert_invalid(smm_quantize(&desc, NULL, &args, NULL), words); \
    } while (0)

TEST(bad_requests_are_named_and_write_nothing) {
    float real[32] = {1};
    uint8_t data[16] = {0};
    uint8_t scales[2] = {0};
    float global = 1;
    const int32_t count = 3;
    const smm_quantize_args valid = {
        .size = sizeof valid, .real = real, .counts = &count, .data = data, .scales = scales, .global_scale = &global};
    assert_refuses(desc.rows = -1, "rows is -1");
    assert_refuses(desc.grouping = SMM_GROUPING_OFFSETS, "grouping is 2");
    assert_refuses(desc.real.type = SMM_TYPE_E2M1, "real.type is e2m1");
    assert_refuses(desc.quantized.type = SMM_TYPE_BF16, "quantized.type is bf16");
    assert_refuses(desc.quantized.scales.block_k = 1, "quantized.scales.block_k is 1");
    assert_refuses(desc.quantized.cast_type = SMM_TYPE_E4M3, "quantized.cast_type");
    assert_refuses(desc.quantized.k_stride = 1, "the strides of quantized");
    assert_refuses(desc.quantized.scales.k_stride = 1; desc.k = 32, "the strides of quantized.scales");
    assert_refuses(desc.rule = SMM_SCALE_MX_FLOOR, "has no global scale");
    assert_refuses(desc.amax_floor = -1, "amax_floor is -1");
    assert_refuses(desc.grouping = SMM_GROUPING_MASKED; desc.groups = 1, "counts[0] is 3");
    assert_refuses(args.scales = NULL, "scales is NULL");
    assert_refuses(args.data = real, "must not overlap real");
    assert_true(data[0] == 0 && scales[0] == 0 && real[0] == 1);
}

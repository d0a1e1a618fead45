// A kernel refuses, by name, whatever it does not list. These descriptors skip validation, as a new value would pass
// it.
#include "core/backend.h"
#include "support.h"

static smm_status plan_unchecked(smm_gemm_desc desc, const char *kernel) {
    desc.kernel = kernel;
    smm_plan plan = {.desc = desc, .features = smm_features_of(&desc)};
    return smm_cpu_backend.plan(&plan);
}

static void check_refused_by_every_kernel(const smm_gemm_desc *desc, const char *words) {
    assert_status(plan_unchecked(*desc, NULL), SMM_ERROR_UNSUPPORTED, words);
    for (int32_t i = 0; i < smm_cpu_backend.kernel_count(); i++) {
        smm_kernel_info info = {.size = sizeof info};
        smm_cpu_backend.kernel_query(i, &info);
        assert_status(plan_unchecked(*desc, info.name), SMM_ERROR_UNSUPPORTED, words);
        assert_true(strstr(smm_last_error(), info.name));
    }
}

#define assert_unsupported(words, edits)                \
    do {                                                \
        smm_gemm_desc desc = plain_product(8, 64, 128); \
        (void)(edits);                                  \
        check_refused_by_every_kernel(&desc, words);    \
    } while (0)

TEST(a_known_type_in_a_new_place_is_refused) {
    assert_ok(plan_unchecked(plain_product(8, 64, 128), NULL));
    assert_unsupported("b.type e8m0", desc.b.type = SMM_TYPE_E8M0);
    assert_unsupported("a.scales.type i8", desc.a.scales.type = SMM_TYPE_I8);
    assert_unsupported("a.cast_type f16", desc.a.cast_type = SMM_TYPE_F16);
    assert_unsupported("d.type e2m1", desc.d.type = SMM_TYPE_E2M1);
    assert_unsupported("b.scales.layout 128x4 per group", desc.b.scales.layout = SMM_SCALES_TILED_128X4_PER_GROUP);
}

TEST(a_value_without_a_feature_is_refused) {
    const char *words = "newer than its kernels";
    assert_unsupported(words, desc.a.type = (smm_type)(SMM_LAST_TYPE + 1));
    assert_unsupported(words, desc.b.scales.type = (smm_type)(SMM_LAST_TYPE + 1));
    assert_unsupported(words, desc.activation = (smm_activation)(SMM_LAST_ACTIVATION + 1));
    assert_unsupported(words, desc.grouping = (smm_grouping)(SMM_LAST_GROUPING + 1));
    assert_unsupported(words, desc.a.cast_rule = SMM_SCALE_MX_FLOOR);
    assert_unsupported(words, desc.a.row_order = SMM_ROWS_SHUFFLED);
    assert_unsupported(words, desc.bias.type = SMM_TYPE_E4M3);
    assert_unsupported(words, desc.d_scales.type = SMM_TYPE_E8M0);
}

#define assert_adds(name, edits)                                                                     \
    do {                                                                                             \
        smm_gemm_desc desc = plain_product(8, 64, 128);                                              \
        const smm_features plain = smm_features_of(&desc);                                           \
        (void)(edits);                                                                               \
        assert_status(smm_check_features("k", smm_features_of(&desc), plain), SMM_ERROR_UNSUPPORTED, \
                      "kernel k does not support " name);                                            \
    } while (0)

TEST(each_field_that_changes_the_result_is_a_feature) {
    assert_adds("a.type e5m2", desc.a.type = SMM_TYPE_E5M2);
    assert_adds("b.scales.type e8m0", desc.b.scales.type = SMM_TYPE_E8M0);
    assert_adds("a.scales.layout 8x4", desc.a.scales.layout = SMM_SCALES_TILED_8X4);
    assert_adds("b.row_order shuffled", desc.b.row_order = SMM_ROWS_SHUFFLED);
    assert_adds("b.global_scale divides", desc.b.global_scale = SMM_GLOBAL_SCALE_DIVIDES);
    assert_adds("global_scale_per_group", desc.b.global_scale_per_group = true);
    assert_adds("b.cast_type e2m1", desc.b.cast_type = SMM_TYPE_E2M1);
    assert_adds("a.cast_rule pow2", desc.a.cast_rule = SMM_SCALE_POW2);
    assert_adds("grouping k_packed", desc.grouping = SMM_GROUPING_K_PACKED);
    assert_adds("activation swiglu_oss", desc.activation = SMM_ACTIVATION_SWIGLU_OSS);
    assert_adds("gate_limit", desc.gate_limit = 10);
    assert_adds("alpha", desc.alpha.type = SMM_TYPE_F16);
    assert_adds("bias", desc.bias.type = SMM_TYPE_BF16);
    assert_adds("c", desc.c.type = SMM_TYPE_F32);
    assert_adds("has_output_scale", desc.has_output_scale = true);
    assert_adds("d_scales", desc.d_scales.type = SMM_TYPE_F32);
    assert_adds("zero_unused_rows", desc.zero_unused_rows = true);
    assert_adds("b_zero_points", desc.b_zero_points.type = SMM_TYPE_I8);
    assert_adds("batch_invariant", desc.batch_invariant = true);
}

TEST(no_two_features_share_a_name) {
    for (int bit = 0; bit <= SMM_AT_UNKNOWN; bit++) {
        const smm_feature_text name = smm_feature_name((smm_features)1 << bit);
        for (int other = 0; other < bit; other++) {
            require(strcmp(name.chars, smm_feature_name((smm_features)1 << other).chars) != 0, "%s", name.chars);
        }
    }
}

// Each GPU kernel refuses what it does not list. Validation is passed over, as if it had learnt something new.
#include "core/descriptor.h"
#include "core/device.h"
#include "support.h"

static const smm_device h200 = {.size = sizeof h200,
                                .kind = SMM_DEVICE_CUDA,
                                .capability = 90,
                                .processors = 132,
                                .shared_memory_bytes = 227 << 10};

static smm_gemm_desc resolved(smm_gemm_desc desc) {
    smm_gemm_desc result;
    smm_gemm_footprints footprints;
    assert_ok(smm_gemm_resolve(&desc, &result, &footprints));
    return result;
}

// Unforced, it is refused by `words`. A kernel may lack something else that comes first.
static void check_refused(const smm_gemm_desc *valid, const smm_gemm_desc *desc, const char *words) {
    smm_plan plan = {.desc = *valid};
    if (smm_device_resolve(&h200, &plan.device, &plan.backend) != SMM_OK) {
        return;  // A build for the CPU alone.
    }
    assert_ok(plan.backend->plan(&plan));
    plan.desc = *desc;
    assert_status(plan.backend->plan(&plan), SMM_ERROR_UNSUPPORTED, words);
    for (int32_t i = 0; i < plan.backend->kernel_count(); i++) {
        smm_kernel_info info = {.size = sizeof info};
        plan.backend->kernel_query(i, &info);
        plan.desc.kernel = info.name;
        assert_status(plan.backend->plan(&plan), SMM_ERROR_UNSUPPORTED, info.name);
        assert_false(strstr(smm_last_error(), "this product"));
    }
}

#define assert_refused(valid, edits, words)    \
    do {                                       \
        smm_gemm_desc desc = valid;            \
        (void)(edits);                         \
        check_refused(&(valid), &desc, words); \
    } while (0)

static const char *const newer = "newer than its kernels";

TEST(no_kernel_takes_a_new_value) {
    const smm_gemm_desc plain = resolved(plain_product(8, 64, 128));
    assert_refused(plain, desc.b.type = (smm_type)(SMM_LAST_TYPE + 1), newer);
    assert_refused(plain, desc.activation = (smm_activation)(SMM_LAST_ACTIVATION + 1), newer);
    assert_refused(plain, desc.grouping = (smm_grouping)(SMM_LAST_GROUPING + 1), newer);
    assert_refused(plain, desc.bias.type = SMM_TYPE_E4M3, newer);
}

TEST(no_kernel_takes_a_known_type_in_a_new_place) {
    const smm_gemm_desc plain = resolved(plain_product(8, 64, 128));
    assert_refused(plain, desc.b.type = SMM_TYPE_E8M0, "b.type e8m0");
    assert_refused(plain, desc.b.scales.type = SMM_TYPE_I8, "b.scales.type i8");
    assert_refused(plain, desc.d.type = SMM_TYPE_E2M1, "d.type e2m1");
}

TEST(the_passes_around_a_kernel_hide_nothing_new) {
    smm_gemm_desc product = plain_product(8, 256, 128);
    product.a = (smm_operand){.type = SMM_TYPE_BF16, .cast_type = SMM_TYPE_E4M3};
    product.d.type = SMM_TYPE_E4M3;
    product.d_scales = (smm_scales){.type = SMM_TYPE_F32, .block_rows = 1, .block_k = 128};
    product.d_rule = SMM_SCALE_AMAX;
    const smm_gemm_desc both = resolved(product);
    assert_refused(both, desc.a.cast_type = SMM_TYPE_F16, "a.cast_type f16");
    assert_refused(both, desc.a.cast_rule = SMM_SCALE_MX_FLOOR, newer);
    assert_refused(both, desc.d_scales.type = SMM_TYPE_E8M0, newer);
    assert_refused(both, desc.d.type = SMM_TYPE_E2M1, "d.type e2m1");
}

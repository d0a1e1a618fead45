// The table of portable kernels, and the ways to launch each.
#include "cuda/portable/portable.h"

enum { MOST_SHARED_ROUNDS = 2 };

#define SMM_KERNEL(name, ...) extern smm_cuda_image smm_image_##name;
#include "cuda/portable/kernels.def"
#undef SMM_KERNEL

static const smm_portable_kernel kernels[] = {
#define SMM_KERNEL(name, source, kind, tile_m) {&smm_image_##name, SMM_PORTABLE_##kind, tile_m},
#include "cuda/portable/kernels.def"
#undef SMM_KERNEL
};

#define FEATURES_OF_WIDENING                                                                    \
    (SMM_FEATURES_OF_EXPANDED_A | SMM_A_TYPES(SMM_TYPES_INTEGER) | SMM_FEATURES_OF_F32_SCALES | \
     SMM_B_SCALE_TYPES(SMM_TYPES_16_BIT) | SMM_FEATURE_B_ZERO_POINTS)

static const smm_features features_of_kinds[] = {
    [SMM_PORTABLE_FP8] = SMM_FEATURES_OF_PLAIN_FP8 | SMM_FEATURES_OF_K_GROUPS,
    [SMM_PORTABLE_FP8_STRIPS] = SMM_FEATURES_OF_PLAIN_FP8 | SMM_FEATURES_OF_K_GROUPS,
    [SMM_PORTABLE_16_BIT] = SMM_FEATURES_OF_16_BIT | SMM_A_TYPES(SMM_TYPES_INTEGER) | SMM_FEATURES_OF_K_GROUPS,
    [SMM_PORTABLE_DECODE_FP4] = SMM_FEATURES_OF_EXPANDED_A | SMM_A_SCALE_TYPES(SMM_TYPE_BIT(SMM_TYPE_F32)) |
                                SMM_B_TYPES(SMM_TYPE_BIT(SMM_TYPE_E2M1)) | SMM_B_SCALE_TYPES(SMM_TYPES_BYTE_SCALES),
    [SMM_PORTABLE_DECODE_FP8] = SMM_FEATURES_OF_EXPANDED_A | SMM_A_SCALE_TYPES(SMM_TYPE_BIT(SMM_TYPE_F32)) |
                                SMM_B_TYPES(SMM_TYPES_FP8) |
                                SMM_B_SCALE_TYPES(SMM_TYPE_BIT(SMM_TYPE_F32) | SMM_TYPE_BIT(SMM_TYPE_E8M0)),
    [SMM_PORTABLE_INT8] =
        SMM_A_TYPES(SMM_TYPE_BIT(SMM_TYPE_I8)) | SMM_B_TYPES(SMM_TYPE_BIT(SMM_TYPE_I8)) | SMM_FEATURES_OF_F32_SCALES,
    [SMM_PORTABLE_DECODE_INT4] = FEATURES_OF_WIDENING | SMM_B_TYPES(SMM_TYPE_BIT(SMM_TYPE_I4)),
    [SMM_PORTABLE_DECODE_INT8] = FEATURES_OF_WIDENING | SMM_B_TYPES(SMM_TYPE_BIT(SMM_TYPE_I8)),
    [SMM_PORTABLE_GENERAL] =
        SMM_FEATURES_OF_FLOAT_OPERANDS | SMM_FEATURES_OF_INTEGER_OPERANDS | SMM_FEATURES_OF_K_GROUPS,
};

static smm_kernel_row row(int32_t index) {
    const smm_portable_kernel *kernel = &kernels[index];
    return (smm_kernel_row){
        .name = kernel->image->name,
        .tile_m = kernel->tile_m,
        .tile_n = SMM_PORTABLE_TILE_N,
        .tile_k = smm_portable_geometry_of(kernel->kind, kernel->tile_m).step_k,
        .features = SMM_FEATURES_OF_SHARED_CODE | SMM_FEATURE_BATCH_INVARIANT | features_of_kinds[kernel->kind]};
}

static bool route(int32_t index, const smm_product *given, smm_route *route) {
    return smm_portable_route(&kernels[index], given, route);
}

static int list(int32_t index, const smm_product *product, smm_candidate candidates[SMM_MOST_CANDIDATES]) {
    const smm_portable_kernel *kernel = &kernels[index];
    const smm_gemm_desc *desc = &product->desc;
    if (!smm_portable_takes(kernel, desc)) {
        return 0;
    }
    const bool has_strips = smm_portable_has_strips(kernel->kind);
    const int64_t tiles = smm_most_tiles(desc, kernel->tile_m, smm_portable_column_tiles(desc));
    const int64_t slots = (int64_t)product->sms * smm_portable_residents(kernel, product);
    int count = 0;
    for (int32_t rounds = 0; rounds <= (has_strips ? MOST_SHARED_ROUNDS : 0); rounds++) {
        for (int32_t splits = 1; splits <= SMM_MOST_SPLIT; splits++) {
            smm_settings settings = {.workspace_split = splits, .shared_rounds = rounds};
            if (has_strips) {
                settings.dealing = rounds > 0 ? SMM_DEAL_EQUAL_SHARES : SMM_DEAL_WHOLE_TILES;
            }
            if (smm_portable_allows(desc, tiles, &settings)) {
                candidates[count++] = (smm_candidate){
                    .settings = settings,
                    .blocks = (int32_t)(rounds > 0 ? slots : smm_max(smm_min(tiles * splits, slots), 1)),
                    .helpers = splits > 1,
                    .workspace_bytes = (size_t)smm_portable_partial_bytes(desc, splits),
                    .nanoseconds = SMM_NANOSECONDS_PER_CLOCK * smm_portable_clocks(kernel, product, &settings)};
            }
        }
    }
    return count;
}

static smm_status run(int32_t index, const smm_call *call) {
    return smm_portable_run(&kernels[index], call);
}

const smm_family smm_portable_family = {sizeof kernels / sizeof kernels[0], row, route, list, run};

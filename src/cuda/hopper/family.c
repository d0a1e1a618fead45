// The table of Hopper kernels, and the ways to launch each.
#include "cuda/hopper/hopper.h"

#define SMM_KERNEL(name, ...) extern smm_cuda_image smm_image_##name;
#include "cuda/hopper/kernels.def"
#undef SMM_KERNEL

static const smm_hopper_kernel kernels[] = {
#define SMM_KERNEL(name, loop, tile_m, tile_n, tile_k, residents, teams, a, b, a_scales, b_scales, extras) \
    {&smm_image_##name,                                                                                    \
     SMM_LOOP_##loop,                                                                                      \
     tile_m,                                                                                               \
     tile_n,                                                                                               \
     tile_k,                                                                                               \
     residents,                                                                                            \
     teams,                                                                                                \
     SMM_TYPE_##a,                                                                                         \
     SMM_TYPE_##b,                                                                                         \
     SMM_TYPE_##a_scales,                                                                                  \
     SMM_TYPE_##b_scales,                                                                                  \
     SMM_EXTRAS_##extras},
#include "cuda/hopper/kernels.def"
#undef SMM_KERNEL
};

#define FEATURES_OF_CONVERTED_A                                                                         \
    (SMM_FEATURES_OF_EXPANDED_A | SMM_A_TYPES(SMM_TYPE_BIT(SMM_TYPE_I8)) | SMM_FEATURES_OF_F32_SCALES | \
     SMM_FEATURE_BATCH_INVARIANT)
#define FEATURES_OF_GROUPS (FEATURES_OF_CONVERTED_A | SMM_B_SCALE_TYPES(SMM_TYPES_16_BIT) | SMM_FEATURE_B_ZERO_POINTS)

#define FEATURES_OF_PACKED_B \
    (SMM_FEATURE_B_PACKED | SMM_FEATURE_BATCH_INVARIANT | SMM_A_SCALE_TYPES(SMM_TYPE_BIT(SMM_TYPE_F32)))
#define FEATURES_OF_SCALED_WEIGHTS(scales) (FEATURES_OF_PACKED_B | SMM_B_SCALE_TYPES(SMM_TYPE_BIT(scales)))
#define FEATURES_OF_PACKED_INT4                                                                \
    (FEATURES_OF_PACKED_B | SMM_FEATURES_OF_EXPANDED_A | SMM_B_SCALE_TYPES(SMM_TYPES_16_BIT) | \
     SMM_FEATURE_B_ZERO_POINTS)

static smm_features features_of(const smm_hopper_kernel *kernel) {
    static const smm_features of_loops[] = {
        [SMM_LOOP_PACKED_NVFP4] = FEATURES_OF_SCALED_WEIGHTS(SMM_TYPE_E4M3) | SMM_FEATURES_OF_EXPANDED_A,
        [SMM_LOOP_PACKED_MXFP4] = FEATURES_OF_SCALED_WEIGHTS(SMM_TYPE_E8M0) | SMM_FEATURES_OF_EXPANDED_A,
        [SMM_LOOP_PACKED_FP8] = FEATURES_OF_SCALED_WEIGHTS(SMM_TYPE_E8M0) | SMM_A_TYPES(SMM_TYPE_BIT(SMM_TYPE_E4M3)),
        [SMM_LOOP_PACKED_INT4] = FEATURES_OF_PACKED_INT4,
        [SMM_LOOP_PACKED_G32] = FEATURES_OF_PACKED_INT4,
        [SMM_LOOP_PACKED_RELATIVE] =
            FEATURES_OF_SCALED_WEIGHTS(SMM_TYPE_BF16) | SMM_A_TYPES(SMM_TYPE_BIT(SMM_TYPE_F16)),
        [SMM_LOOP_GROUPS] = FEATURES_OF_GROUPS,
        [SMM_LOOP_SHORT_GROUPS] = FEATURES_OF_GROUPS,
        [SMM_LOOP_GROUPS_OF_16] = FEATURES_OF_GROUPS,
        [SMM_LOOP_I8] =
            SMM_A_TYPES(SMM_TYPE_BIT(SMM_TYPE_I8)) | SMM_FEATURES_OF_F32_SCALES | SMM_FEATURE_BATCH_INVARIANT,
        [SMM_LOOP_FP8] = SMM_FEATURES_OF_PLAIN_FP8 | SMM_FEATURES_OF_K_GROUPS | SMM_FEATURE_BATCH_INVARIANT,
        [SMM_LOOP_FP8_SWAPPED] = SMM_FEATURES_OF_PLAIN_FP8 | SMM_FEATURES_OF_K_GROUPS | SMM_FEATURE_BATCH_INVARIANT,
        [SMM_LOOP_16BIT] = FEATURES_OF_CONVERTED_A | SMM_B_TYPES(SMM_TYPES_16_BIT) | SMM_FEATURES_OF_K_GROUPS,
        [SMM_LOOP_16BIT_A128] = FEATURES_OF_CONVERTED_A,
        [SMM_LOOP_TF32] = SMM_FEATURES_OF_EXPANDED_A | SMM_FEATURE_BATCH_INVARIANT,
        [SMM_LOOP_DECODE] = FEATURES_OF_CONVERTED_A,
        // One row that cannot be folded changes the route, and so the last bits, of all in its tile.
        [SMM_LOOP_FOLD] = SMM_A_TYPES(SMM_TYPE_BIT(SMM_TYPE_E4M3) | SMM_TYPE_BIT(SMM_TYPE_E2M1)) |
                          SMM_A_SCALE_TYPES(SMM_TYPE_BIT(SMM_TYPE_E8M0)) | SMM_FEATURES_OF_TILED_SCALES,
    };
    const smm_features of_casts = SMM_A_TYPES(SMM_TYPES_16_BIT) | SMM_A_CAST_TYPES(SMM_TYPE_BIT(SMM_TYPE_E4M3)) |
                                  SMM_A_CAST_RULE(SMM_SCALE_AMAX) | SMM_A_CAST_RULE(SMM_SCALE_POW2) |
                                  SMM_FEATURES_OF_F32_SCALES | SMM_FEATURE_BATCH_INVARIANT |
                                  (smm_hopper_is_packed(kernel->loop) ? of_loops[kernel->loop] : 0);
    const smm_features features =
        SMM_FEATURES_OF_SHARED_CODE | (smm_hopper_casts(kernel) ? of_casts : of_loops[kernel->loop]) |
        SMM_B_TYPES(SMM_TYPE_BIT(kernel->b_type)) | SMM_B_SCALE_TYPES(SMM_TYPE_BIT(kernel->b_scale_type));
    const smm_features of_unused_rows = SMM_FEATURE_ZERO_UNUSED_ROWS | SMM_FEATURE_ZERO_ROWS_AFTER_RUNS;
    return smm_hopper_quantizes(kernel) ? (features | SMM_FEATURE_D_SCALES) & ~of_unused_rows : features;
}

static smm_kernel_row row(int32_t index) {
    const smm_hopper_kernel *kernel = &kernels[index];
    return (smm_kernel_row){
        .name = kernel->image->name,
        .tile_m = kernel->tile_m,
        .tile_n = kernel->tile_n,
        .tile_k = kernel->tile_k,
        .features = features_of(kernel),
        .sums_in_fp8 = smm_hopper_traits_of(kernel->loop).sums_in_fp8,
        .can_route = smm_hopper_can_route(kernel->loop, kernel->tile_m, kernel->a_type, kernel->extras),
        .is_for_routing = kernel->extras == SMM_EXTRAS_ROUTES,
        .gathers = smm_hopper_gathers(kernel)};
}

static bool route(int32_t index, const smm_product *given, smm_route *route) {
    return smm_hopper_route(&kernels[index], given, route);
}

static int list(int32_t index, const smm_product *product, smm_candidate candidates[SMM_MOST_CANDIDATES]) {
    const smm_hopper_kernel *kernel = &kernels[index];
    const smm_gemm_desc *desc = &product->desc;
    if (!smm_hopper_takes(kernel, product)) {
        return 0;
    }
    smm_candidate candidate = {0};
    if (smm_hopper_needs_group_maps(desc)) {
        candidate.helpers = 1;
        candidate.workspace_bytes = 2 * (size_t)desc->groups * sizeof(smm_tensor_map);
    }
    int count = 0;
    for (int32_t per_sm = 1; per_sm <= kernel->residents; per_sm++) {
        for (smm_dealing dealing = SMM_DEAL_WHOLE_TILES; dealing <= SMM_DEAL_TALLEST_FIRST; dealing++) {
            for (int32_t split = 0; split <= SMM_MOST_SPLIT; split++) {  // 0 is multicast, which excludes a split.
                candidate.settings = (smm_settings){.cluster_split = split == 0 ? 1 : split,
                                                    .multicast = split == 0 ? 2 : 1,
                                                    .per_sm = per_sm,
                                                    .dealing = dealing};
                if (smm_hopper_allows(kernel, desc, &candidate.settings)) {
                    candidates[count++] = candidate;
                }
            }
        }
    }
    return smm_hopper_predict(kernel, product, candidates, count);
}

static smm_status run(int32_t index, const smm_call *call) {
    return smm_hopper_run(&kernels[index], call);
}

const smm_family smm_hopper_family = {sizeof kernels / sizeof kernels[0], row, route, list, run};

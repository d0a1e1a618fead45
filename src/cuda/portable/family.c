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

static smm_kernel_row row(int32_t index) {
    const smm_portable_kernel *kernel = &kernels[index];
    const int32_t step_k = smm_portable_geometry_of(kernel->kind, kernel->tile_m).step_k;
    return (smm_kernel_row){kernel->image->name, kernel->tile_m, SMM_PORTABLE_TILE_N, step_k, .sums_in_fp8 = false};
}

static bool route(int32_t index, const smm_product *given, smm_route *route) {
    return smm_portable_route(&kernels[index], given, route);
}

static int list(int32_t index, const smm_product *product, smm_candidate candidates[SMM_MOST_CANDIDATES]) {
    const smm_portable_kernel *kernel = &kernels[index];
    const smm_gemm_desc *desc = &product->desc;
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

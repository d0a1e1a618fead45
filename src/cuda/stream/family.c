// The table of streaming kernels, and the ways to launch each.
#include "cuda/stream/stream.h"

#define SMM_KERNEL(name, ...) extern smm_cuda_image smm_image_##name;
#include "cuda/stream/kernels.def"
#undef SMM_KERNEL

static const smm_stream_kernel kernels[] = {
#define SMM_KERNEL(name, a, b, ...) {&smm_image_##name, SMM_STREAM_##a, SMM_STREAM_##b, __VA_ARGS__},
#include "cuda/stream/kernels.def"
#undef SMM_KERNEL
};

static smm_kernel_row row(int32_t index) {
    const smm_stream_kernel *kernel = &kernels[index];
    const smm_stream_traits a = smm_stream_traits_of(kernel->a);
    const smm_stream_traits b = smm_stream_traits_of(kernel->b);
    const smm_features formats = SMM_A_TYPES(SMM_TYPE_BIT(a.element)) | SMM_A_SCALE_TYPES(SMM_TYPE_BIT(a.scale)) |
                                 SMM_B_TYPES(SMM_TYPE_BIT(b.element)) | SMM_B_SCALE_TYPES(SMM_TYPE_BIT(b.scale));
    const smm_features cast = SMM_A_TYPES(SMM_TYPES_16_BIT) | SMM_A_CAST_TYPES(SMM_TYPE_BIT(SMM_TYPE_E4M3)) |
                              SMM_A_CAST_RULE(SMM_SCALE_AMAX) | SMM_A_CAST_RULE(SMM_SCALE_POW2);
    const smm_features integers = SMM_B_SCALE_TYPES(SMM_TYPES_16_BIT) | SMM_FEATURE_B_ZERO_POINTS;
    return (smm_kernel_row){.name = kernel->image->name,
                            .tile_m = kernel->tile_m,
                            .tile_n = kernel->tile_n,
                            .tile_k = kernel->step_k,
                            .features = SMM_FEATURES_OF_SHARED_CODE | SMM_FEATURES_OF_TILED_SCALES | formats |
                                        (kernel->a == SMM_STREAM_CAST ? cast : 0) |
                                        (smm_stream_is_integer(kernel->b) ? integers : 0),
                            .can_route = kernel->is_routed,
                            .is_for_routing = kernel->is_routed};
}

static bool route(int32_t index, const smm_product *given, smm_route *route) {
    route->rank = kernels[index].a == SMM_STREAM_CAST ? -1 : 0;  // One launch is quicker than two.
    return smm_stream_takes(&kernels[index], given);
}

static int list(int32_t index, const smm_product *product, smm_candidate candidates[SMM_MOST_CANDIDATES]) {
    const smm_stream_kernel *kernel = &kernels[index];
    const int64_t tiles = smm_stream_most_tiles(kernel, &product->desc);
    int count = 0;
    for (int32_t warps = 1; warps <= SMM_STREAM_MOST_WARPS; warps++) {
        const int32_t slots = smm_stream_slots(kernel, product, warps);
        // Under an SM limit, only one block to an SM is sure to keep to it.
        const int32_t blocks_on_sm = product->desc.sm_limit != 0 ? 1 : slots;
        if (slots > 0) {
            candidates[count++] = (smm_candidate){
                .settings.warps = warps,
                .blocks = (int32_t)smm_max(smm_min(tiles, product->sms * blocks_on_sm), 1),
                .nanoseconds = SMM_NANOSECONDS_PER_CLOCK * smm_stream_clocks(kernel, product, warps, blocks_on_sm)};
        }
    }
    return count;
}

static smm_status run(int32_t index, const smm_call *call) {
    return smm_stream_run(&kernels[index], call);
}

const smm_family smm_stream_family = {sizeof kernels / sizeof kernels[0], row, route, list, run};

// From a choice and its buffers to the argument of a portable kernel.
#include "core/conversion.h"
#include "core/error.h"
#include "cuda/occupancy.h"
#include "cuda/portable/portable.h"

extern smm_cuda_image smm_image_portable_reduce;

enum { STACKED_ROWS = 1024 };  // Of the row tiles that are walked together.

int32_t smm_portable_residents(const smm_portable_kernel *kernel, const smm_product *product) {
    const smm_portable_geometry geometry = smm_portable_geometry_of(kernel->kind, kernel->tile_m);
    const int64_t by_memory = smm_blocks_that_fit(product->device, geometry.shared_bytes);
    // Under an SM limit, only one is sure to keep to it.
    return product->desc.sm_limit != 0 ? 1 : (int32_t)smm_max(smm_min(by_memory, geometry.blocks_by_registers), 1);
}

smm_shares smm_portable_shares(const smm_portable_kernel *kernel, const smm_product *product, int32_t shared_rounds) {
    const smm_gemm_desc *desc = &product->desc;
    const smm_schedule schedule = {.groups = (int32_t)desc->groups,
                                   .m = (int32_t)desc->m,
                                   .column_tiles = (int32_t)smm_portable_column_tiles(desc),
                                   .band = STACKED_ROWS / kernel->tile_m};
    const int64_t tiles = smm_most_tiles(desc, kernel->tile_m, schedule.column_tiles);
    const int32_t slots = product->sms * smm_portable_residents(kernel, product);
    const int64_t whole_rounds = smm_max(smm_ceil_div(tiles, slots) - shared_rounds, 0);
    return smm_shares_after(&schedule, (uint32_t)kernel->tile_m, (uint32_t)slots, (uint32_t)whole_rounds);
}

static smm_portable_operand operand_params(const smm_operand *operand, const smm_operand_args *args, int64_t rows,
                                           int64_t k) {
    return (smm_portable_operand){.data = args->data,
                                  .scales = args->scales,
                                  .layout = *operand,
                                  .rows = (int32_t)rows,
                                  .k_blocks = (int32_t)smm_ceil_div(k, operand->scales.block_k)};
}

static bool shares_b_scale(const smm_gemm_desc *desc) {
    return desc->a.type == SMM_TYPE_E4M3 && desc->b.type == SMM_TYPE_E4M3 && desc->b.scales.block_rows % 32 == 0 &&
           smm_gating_of(desc->activation) != SMM_GATING_HALVES;
}

static smm_status queue_reduction(const smm_gemm_desc *desc, const smm_portable_params *params,
                                  const smm_device *device, void *stream) {
    const int64_t sums_per_block = (int64_t)SMM_PORTABLE_REDUCE_THREADS * 8;
    const int64_t needed =
        smm_ceil_div(desc->groups * desc->m * smm_portable_column_tiles(desc) * SMM_PORTABLE_TILE_N, sums_per_block);
    const smm_cuda_launch launch = {
        .image = &smm_image_portable_reduce,
        .blocks = (uint32_t)(desc->sm_limit != 0 ? smm_min(needed, desc->sm_limit) : needed),
        .threads = SMM_PORTABLE_REDUCE_THREADS,
        .params = params};
    return smm_cuda_run(device, &launch, stream);
}

smm_status smm_portable_run(const smm_portable_kernel *kernel, const smm_call *call) {
    const smm_gemm_desc *desc = &call->product->desc;
    const smm_device *device = call->product->device;
    const smm_settings *settings = &call->launch->settings;
    const smm_portable_geometry geometry = smm_portable_geometry_of(kernel->kind, kernel->tile_m);
    smm_portable_params params = {
        .schedule = call->schedule,
        .epilogue = call->epilogue,
        .a = operand_params(&desc->a, &call->args.a, desc->m, desc->k),
        .b = operand_params(&desc->b, &call->args.b, desc->n, desc->k),
        .partials = call->args.workspace,
        .splits = settings->workspace_split,
        .shares_b_scale = shares_b_scale(desc),
        .a_has_remainders =
            call->route->a == SMM_PREPASS_EXPAND && desc->a.row_stride > smm_round_up(desc->k, SMM_EXPAND_RUN),
        .prefetches_b = desc->b_is_constant,
    };
    params.b.zero_points = desc->b_zero_points.type == SMM_TYPE_NONE ? NULL : call->args.b_zero_points;
    params.b.zero_points_layout = desc->b_zero_points;
    params.schedule.column_tiles = (int32_t)smm_portable_column_tiles(desc);
    params.schedule.band = STACKED_ROWS / kernel->tile_m;
    if (settings->shared_rounds > 0) {
        params.shares = smm_portable_shares(kernel, call->product, settings->shared_rounds);
    }
    const smm_cuda_launch launch = {.image = kernel->image,
                                    .blocks = (uint32_t)call->launch->blocks,
                                    .threads = (uint32_t)geometry.threads,
                                    .shared_bytes = (uint32_t)geometry.shared_bytes,
                                    .params = &params};
    SMM_TRY(smm_cuda_run(device, &launch, call->stream));
    return params.splits == 1 ? SMM_OK : queue_reduction(desc, &params, device, call->stream);
}

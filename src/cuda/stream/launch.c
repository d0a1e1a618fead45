// From a choice and its buffers to the argument of a streaming kernel.
#include "cuda/occupancy.h"
#include "cuda/stream/stream.h"

static int64_t stage_rows(const smm_stream_kernel *kernel, const smm_gemm_desc *desc) {
    return smm_max(smm_min(desc->m, kernel->tile_m), 1);
}

static int64_t stage_bytes(const smm_stream_kernel *kernel, const smm_gemm_desc *desc) {
    const smm_stream_stage stage =
        smm_stream_stage_of(kernel->a, kernel->b, kernel->tile_m, kernel->tile_n, kernel->step_k);
    const int64_t sums_bytes = kernel->tile_m * (kernel->tile_n + SMM_STREAM_SUMS_PADDING) * (int64_t)sizeof(float);
    const int64_t a_bytes = stage_rows(kernel, desc) * kernel->step_k * smm_stream_traits_of(kernel->a).bits / 8;
    return smm_round_up(smm_max(stage.a + a_bytes, sums_bytes), SMM_SHARED_GRANULE);
}

int32_t smm_stream_slots(const smm_stream_kernel *kernel, const smm_product *product, int32_t warps) {
    const int64_t mask_bytes = smm_reads_choices(product->routing)
                                   ? (int64_t)sizeof(uint32_t) * 32 * smm_routed_lane_words(product->desc.groups)
                                   : 0;
    const int64_t block_bytes =
        smm_stream_stages(kernel->tile_n) * stage_bytes(kernel, &product->desc) * warps + mask_bytes;
    return (int32_t)smm_min(smm_stream_warps_on_sm(kernel->a, kernel->tile_m) / warps,
                            smm_blocks_that_fit(product->device, block_bytes));
}

// As much as leaves each SM room for its share of the blocks.
static uint32_t shared_bytes(const smm_stream_kernel *kernel, const smm_product *product, int32_t warps) {
    const int64_t tiles = smm_max(smm_stream_most_tiles(kernel, &product->desc), 1);
    const int64_t share =
        smm_min(smm_stream_slots(kernel, product, warps), smm_ceil_div(tiles, product->device->processors));
    return (uint32_t)(smm_shared_bytes_each(product->device, share) / SMM_SHARED_GRANULE * SMM_SHARED_GRANULE);
}

static smm_stream_scales scales_params(const smm_scales *scales, const void *data, int64_t rows, int64_t k) {
    if (scales->type == SMM_TYPE_NONE) {
        return (smm_stream_scales){0};
    }
    if (smm_type_is_in(scales->type, SMM_TYPES_WIDE)) {
        return (smm_stream_scales){
            .data = data,
            .group_stride = smm_type_bytes(scales->type, scales->group_stride),
            .band_shift = scales->block_rows >= rows ? 0 : (uint32_t)__builtin_ctzll((uint64_t)scales->block_rows),
            .band_stride = (uint32_t)smm_type_bytes(scales->type, scales->row_stride),
            .word_stride = (uint32_t)smm_type_bytes(scales->type, scales->k_stride)};
    }
    const int64_t k_blocks = smm_ceil_div(k, scales->block_k);
    const uint32_t band_shift = scales->layout == SMM_SCALES_STRIDED     ? 0
                                : scales->layout == SMM_SCALES_TILED_8X4 ? 3
                                                                         : 7;
    const uint32_t band_mask = (1U << band_shift) - 1;
    return (smm_stream_scales){.data = data,
                               .group_stride = scales->group_stride,
                               .band_shift = band_shift,
                               .band_stride = (uint32_t)smm_scale_offset(scales, k_blocks, band_mask + 1, 0),
                               .row_mask = band_mask & 31,
                               .row_stride = (uint32_t)smm_scale_offset(scales, k_blocks, 1, 0),
                               .quarter_stride = (uint32_t)smm_scale_offset(scales, k_blocks, band_mask & 32, 0),
                               .word_stride = (uint32_t)smm_scale_offset(scales, k_blocks, 0, 4),
                               .pads_groups = scales->layout == SMM_SCALES_TILED_128X4_PER_GROUP};
}

static smm_stream_operand operand_params(const smm_operand *operand, const smm_operand_args *args, int64_t rows,
                                         int64_t k) {
    return (smm_stream_operand){.data = args->data,
                                .group_stride = smm_type_bytes(operand->type, operand->group_stride),
                                .row_stride = (uint32_t)smm_type_bytes(operand->type, operand->row_stride),
                                .scales = scales_params(&operand->scales, args->scales, rows, k)};
}

static smm_stream_integers integers_params(const smm_gemm_desc *desc, const void *zero_points) {
    const smm_matrix *layout = &desc->b_zero_points;
    const int64_t block_k = desc->b.scales.block_k;
    return (smm_stream_integers){.zero_points = layout->type == SMM_TYPE_NONE ? NULL : zero_points,
                                 .group_stride = layout->group_stride,
                                 .row_stride = (uint32_t)layout->row_stride,
                                 .block_stride = (uint32_t)layout->column_stride,
                                 .block_shift = block_k >= desc->k ? 31 : (uint32_t)__builtin_ctzll((uint64_t)block_k),
                                 .scale_type = desc->b.scales.type};
}

smm_status smm_stream_run(const smm_stream_kernel *kernel, const smm_call *call) {
    const smm_gemm_desc *desc = &call->product->desc;
    const int32_t warps = call->launch->settings.warps;
    const int64_t k_tiles = smm_ceil_div(desc->k, kernel->step_k);
    smm_stream_params params = {
        .a = operand_params(&desc->a, &call->args.a, desc->m, desc->k),
        .b = operand_params(&desc->b, &call->args.b, desc->n, desc->k),
        .b_row_order = desc->b.row_order,
        .spread_shift = (uint32_t)smm_stream_spread_shift(kernel, desc),
        .steps = (uint32_t)k_tiles,
        .end_step = (uint32_t)smm_round_up(k_tiles, warps),
        .stage_bytes = (uint32_t)stage_bytes(kernel, desc),
        .stage_rows = (uint32_t)stage_rows(kernel, desc),
        .cast_source = desc->a.type,
        .cast_rule = desc->a.cast_rule,
        .cast_scales = smm_stream_cast_scales_of(desc),
        .schedule = call->schedule,
        .epilogue = call->epilogue,
        .routing = call->product->routing,
    };
    if (smm_stream_is_integer(kernel->b)) {
        params.integers = integers_params(desc, call->args.b_zero_points);
    }
    if (smm_reads_choices(call->product->routing)) {
        params.routed = smm_routed_rows_of(call->choices);
        // An expert has no more rows than there are tokens.
        params.stage_rows = (uint32_t)smm_min(params.stage_rows, call->choices->route_count / call->choices->top_k);
    }
    params.schedule.column_tiles = (int32_t)smm_stream_column_tiles(kernel, desc);
    // The row tiles of a column run together, so that B is read from memory once.
    params.schedule.band = (int32_t)smm_max(smm_min(smm_ceil_div(desc->m, kernel->tile_m), 8), 1);
    const smm_cuda_launch launch = {.image = kernel->image,
                                    .blocks = (uint32_t)call->launch->blocks,
                                    .threads = 32 * (uint32_t)warps,
                                    .shared_bytes = shared_bytes(kernel, call->product, warps),
                                    .params = &params};
    return smm_cuda_run(call->product->device, &launch, call->stream);
}

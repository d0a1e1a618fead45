#include "cuda/plan/postpass.h"

#include "core/backend.h"
#include "core/scaling.h"
#include "cuda/convert/device/quantize_result.h"

extern smm_cuda_image smm_image_convert_quantize_result;

enum { ROW_GRANULE = 128 / sizeof(float), BLOCKS_ON_SM = 8 };

static int64_t column_tiles(const smm_gemm_desc *desc) {
    return smm_ceil_div(smm_output_columns(desc), SMM_D_SCALE_BLOCK);
}

size_t smm_postpass_plan(smm_gemm_desc *desc) {
    if (desc->d_scales.type == SMM_TYPE_NONE ||
        smm_most_tiles(desc, SMM_RESULT_TILE_ROWS, column_tiles(desc)) > INT32_MAX) {
        return 0;
    }
    const bool has_group_axis = smm_d_has_group_axis(desc->grouping);
    const int64_t row_stride = smm_round_up(smm_output_columns(desc), ROW_GRANULE);
    desc->d = (smm_matrix){SMM_TYPE_F32, row_stride, 1, has_group_axis ? desc->m * row_stride : 0};
    desc->d_scales = (smm_scales){.block_rows = SMM_WHOLE_AXIS, .block_k = SMM_WHOLE_AXIS};
    desc->d_rule = SMM_SCALE_GIVEN;
    const int64_t rows = desc->m * (has_group_axis ? desc->groups : 1);
    return (size_t)smm_max(rows * row_stride, ROW_GRANULE) * sizeof(float);
}

smm_status smm_postpass_run(const smm_gemm_desc *desc, const smm_gemm_args *args, const smm_call *call) {
    const smm_matrix *source = &call->product->desc.d;
    const uint64_t row_starts = (uintptr_t)args->d | (uint64_t)(desc->d.row_stride | desc->d.group_stride);
    smm_result_params params = {.schedule = call->schedule,
                                .source = call->args.d,
                                .source_row_stride = source->row_stride,
                                .source_group_stride = source->group_stride,
                                .d = args->d,
                                .d_layout = desc->d,
                                .scales = args->d_scales,
                                .scales_layout = desc->d_scales,
                                .rule = desc->d_rule,
                                .columns = (int32_t)smm_output_columns(desc),
                                .stores_words = desc->d.column_stride == 1 && row_starts % 4 == 0,
                                .zero_unused_rows = desc->zero_unused_rows};
    params.schedule.column_tiles = (int32_t)column_tiles(desc);
    params.schedule.band = 1;
    const int64_t tiles = smm_most_tiles(desc, SMM_RESULT_TILE_ROWS, params.schedule.column_tiles);
    const int64_t most_blocks = (int64_t)call->product->sms * (desc->sm_limit != 0 ? 1 : BLOCKS_ON_SM);
    const smm_cuda_launch launch = {
        .image = &smm_image_convert_quantize_result,
        .blocks = (uint32_t)smm_max(smm_min(smm_ceil_div(tiles, SMM_RESULT_THREADS / 32), most_blocks), 1),
        .threads = SMM_RESULT_THREADS,
        .params = &params};
    return smm_cuda_run(call->product->device, &launch, call->stream);
}

#include "cuda/device/problem.h"

#include "core/backend.h"
#include "core/formats.h"
#include "cuda/device/row_runs.h"
#include "cuda/driver.h"

extern smm_cuda_image smm_image_row_runs;

int64_t smm_most_tiles(const smm_gemm_desc *desc, int64_t tile_m, int64_t column_tiles) {
    int64_t row_tiles = smm_ceil_div(desc->m, tile_m);
    if (desc->grouping == SMM_GROUPING_ROW_INDEX) {
        row_tiles = desc->m;
    } else if (smm_d_has_group_axis(desc->grouping)) {
        row_tiles *= desc->groups;
    } else {
        row_tiles = smm_min(row_tiles + desc->groups - 1, desc->m);
    }
    int64_t tiles = 0;
    return __builtin_mul_overflow(row_tiles, column_tiles, &tiles) ? INT64_MAX : tiles;
}

size_t smm_schedule_workspace_bytes(const smm_gemm_desc *desc) {
    if (desc->grouping != SMM_GROUPING_ROW_INDEX) {
        return 0;
    }
    return (size_t)smm_round_up((int64_t)sizeof(smm_row_runs) + desc->m * (int64_t)sizeof(smm_row_run), 128);
}

smm_status smm_schedule_prepare(const smm_gemm_desc *desc, const int32_t *counts, void *workspace,
                                const smm_device *device, void *stream, smm_schedule *schedule) {
    *schedule = (smm_schedule){
        .counts = counts,
        .grouping = desc->grouping,
        .group_alignment = desc->group_alignment,
        .groups = (int32_t)desc->groups,
        .m = (int32_t)desc->m,
        .k = (int32_t)desc->k,
    };
    if (desc->grouping != SMM_GROUPING_ROW_INDEX) {
        return SMM_OK;
    }
    schedule->row_runs = workspace;
    const smm_row_runs_params params = {counts, workspace, schedule->m, schedule->groups};
    const smm_cuda_launch launch = {
        .image = &smm_image_row_runs, .blocks = 1, .threads = SMM_ROW_RUNS_THREADS, .params = &params};
    return smm_cuda_run(device, &launch, stream);
}

static bool alpha_is_a_factor(const smm_broadcast *alpha) {
    return alpha->type == SMM_TYPE_F32 && alpha->row_stride == 0 && alpha->column_stride == 0;
}

bool smm_epilogue_is_columnwise(const smm_gemm_desc *desc) {
    const smm_broadcast *bias = &desc->bias;
    return (desc->alpha.type == SMM_TYPE_NONE || alpha_is_a_factor(&desc->alpha)) &&
           (bias->type == SMM_TYPE_NONE || (bias->row_stride == 0 && bias->column_stride == 1)) &&
           desc->c.type == SMM_TYPE_NONE && !smm_is_gated(desc->activation) && !desc->has_output_scale;
}

bool smm_epilogue_is_only_factors(const smm_gemm_desc *desc) {
    return smm_epilogue_is_columnwise(desc) && desc->bias.type == SMM_TYPE_NONE &&
           desc->activation == SMM_ACTIVATION_NONE;
}

bool smm_scales_are_a_factor(const smm_gemm_desc *desc, const smm_scales *scales) {
    // A sum of no products must not depend on the scale.
    return desc->k > 0 && !smm_groups_along_k(desc->grouping) && scales->type == SMM_TYPE_F32 &&
           scales->block_rows == SMM_WHOLE_AXIS && scales->block_k == SMM_WHOLE_AXIS;
}

void smm_epilogue_take_scales(smm_epilogue *epilogue, int operand, const smm_scales *scales, const void *data) {
    epilogue->factors[SMM_GROUP_FACTORS - 2 + operand] = (smm_group_factor){data, scales->group_stride, false};
    epilogue->has_factors = true;
}

static smm_group_factor global_scale_factor(const smm_operand *operand, const smm_operand_args *args) {
    return (smm_group_factor){
        .data = operand->global_scale == SMM_GLOBAL_SCALE_NONE ? NULL : args->global_scale,
        .group_stride = operand->global_scale_per_group ? 1 : 0,
        .divides = operand->global_scale == SMM_GLOBAL_SCALE_DIVIDES,
    };
}

static smm_epilogue_input broadcast_input(const smm_broadcast *layout, const void *data) {
    return (smm_epilogue_input){layout->type == SMM_TYPE_NONE ? NULL : data, layout->row_stride, layout->column_stride,
                                layout->group_stride, layout->type};
}

void smm_epilogue_prepare(const smm_gemm_desc *desc, const smm_gemm_args *args, smm_epilogue *epilogue) {
    const smm_matrix *c = &desc->c;
    const smm_matrix *d = &desc->d;
    const bool alpha_factor = alpha_is_a_factor(&desc->alpha);
    const uint64_t row_starts = (uintptr_t)args->d | (uint64_t)smm_type_bytes(d->type, d->row_stride) |
                                (uint64_t)smm_type_bytes(d->type, d->group_stride);
    *epilogue = (smm_epilogue){
        .d = args->d,
        .d_layout = *d,
        .n = (int32_t)desc->n,
        .half_n = desc->activation == SMM_ACTIVATION_SWIGLU ? (int32_t)(desc->n / 2) : 0,
        .activation = desc->activation,
        .vector_stores = d->column_stride == 1 && row_starts % 16 == 0,
        .only_factors = smm_epilogue_is_only_factors(desc),
        .zero_unused_rows = desc->zero_unused_rows,
        .factors = {global_scale_factor(&desc->a, &args->a),
                    global_scale_factor(&desc->b, &args->b),
                    {alpha_factor ? args->alpha : NULL, desc->alpha.group_stride, false}},
        .alpha = broadcast_input(&desc->alpha, alpha_factor ? NULL : args->alpha),
        .bias = broadcast_input(&desc->bias, args->bias),
        .c = {c->type == SMM_TYPE_NONE ? NULL : args->c, c->row_stride, c->column_stride, c->group_stride, c->type},
        .output_scale = desc->has_output_scale ? args->output_scale : NULL,
    };
    for (int i = 0; i < SMM_GROUP_FACTORS; i++) {
        epilogue->has_factors = epilogue->has_factors || epilogue->factors[i].data != NULL;
    }
    epilogue->is_simple = epilogue->vector_stores && smm_type_bits(d->type) == 16 && desc->n % 8 == 0 &&
                          epilogue->alpha.data == NULL && epilogue->c.data == NULL && !desc->has_output_scale;
}

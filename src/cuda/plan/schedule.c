#include "core/backend.h"
#include "core/formats.h"
#include "cuda/device/problem.h"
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

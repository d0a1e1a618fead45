// Adds up the shares of a product whose K was split, always in the same order, and applies the epilogue.

#include "cuda/device/epilogue.cuh"
#include "cuda/device/ptx/grid.cuh"
#include "cuda/portable/device/params.h"
#include "cuda/portable/device/partials.cuh"

extern "C" __global__ void __launch_bounds__(SMM_PORTABLE_REDUCE_THREADS, 1)
    SMM_KERNEL_NAME(const __grid_constant__ smm_portable_params params) {
    const smm_schedule &schedule = params.schedule;
    const uint32_t runs_in_row = schedule.column_tiles * (SMM_PORTABLE_TILE_N / kRunColumns);
    const uint32_t runs = schedule.groups * schedule.m * runs_in_row;
    smm_grid_dependency_wait();
    smm_grid_launch_dependents();
    for (uint32_t run = blockIdx.x * blockDim.x + threadIdx.x; run < runs; run += gridDim.x * blockDim.x) {
        const int line = static_cast<int>(run / runs_in_row);
        const int column = static_cast<int>(run % runs_in_row) * kRunColumns;
        if (column >= params.epilogue.n) {
            continue;
        }
        const int group = line / schedule.m;
        const float factor = smm_group_factor_product(params.epilogue, group);
        const float4 *share = smm_partial_run(params.partials, run * kRunColumns);
        float x[kRunColumns] = {};
        // Loading several shares before adding any overlaps their latency.
        constexpr int kBatch = 8;
        for (int first = 0; first < params.splits; first += kBatch) {
            float4 parts[kBatch][2] = {};
#pragma unroll
            for (int i = 0; i < kBatch; i++, share += 2 * runs) {
                if (first + i < params.splits) {
                    parts[i][0] = share[0];
                    parts[i][1] = share[kPartialHalves];
                }
            }
#pragma unroll
            for (int i = 0; i < 2 * kBatch; i++) {
                const float4 part = parts[i / 2][i % 2];
                float *half = x + i % 2 * 4;
                half[0] += part.x;
                half[1] += part.y;
                half[2] += part.z;
                half[3] += part.w;
            }
        }
        smm_finish_run(params.epilogue, group, line % schedule.m, column, factor, x);
    }
}

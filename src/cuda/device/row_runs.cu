// Turns a group index for each row into the list of runs of equal, valid indices, which the tile scheduler walks as it
// would groups. One block: each thread looks at a few neighbouring rows, and a scan numbers the runs that start there.
#include "cuda/device/ptx/grid.cuh"
#include "cuda/device/row_runs.h"
#include "cuda/device/warp.cuh"

constexpr int kRowsPerThread = 16;
constexpr int kWarps = SMM_ROW_RUNS_THREADS / 32;

extern "C" __global__ void __launch_bounds__(SMM_ROW_RUNS_THREADS) SMM_KERNEL_NAME(const smm_row_runs_params params) {
    __shared__ uint32_t warp_starts[kWarps];
    smm_grid_launch_dependents();
    smm_grid_dependency_wait();
    smm_row_run *runs = params.result->runs;
    uint32_t runs_before = 0;
    // The row after the last is visited too, since it ends the last run.
    for (int64_t base = 0; base <= params.m; base += SMM_ROW_RUNS_THREADS * kRowsPerThread) {
        const int64_t first = base + threadIdx.x * kRowsPerThread;
        int32_t group[kRowsPerThread + 1];  // From the row before `first`.
#pragma unroll
        for (int i = 0; i <= kRowsPerThread; i++) {
            const int64_t row = first + i - 1;
            const int32_t index = row >= 0 && row < params.m ? params.row_groups[row] : -1;
            group[i] = index >= 0 && index < params.groups ? index : -1;
        }
        uint32_t starts = 0;
#pragma unroll
        for (int i = 0; i < kRowsPerThread; i++) {
            starts += group[i + 1] != group[i] && group[i + 1] >= 0;
        }
        const uint32_t in_warp = smm_warp_scan_sum(starts);
        if (smm_lane() == 31) {
            warp_starts[threadIdx.x / 32] = in_warp;
        }
        __syncthreads();
        const uint32_t own = warp_starts[smm_lane()];
        const uint32_t in_block = smm_warp_scan_sum(own);
        uint32_t run = runs_before + __shfl_sync(kAllLanes, in_block - own, threadIdx.x / 32) + in_warp - starts;
        runs_before += __shfl_sync(kAllLanes, in_block, 31);
#pragma unroll
        for (int i = 0; i < kRowsPerThread; i++) {
            if (group[i + 1] != group[i] && group[i] >= 0) {
                runs[run - 1].end = static_cast<int32_t>(first + i);
            }
            if (group[i + 1] != group[i] && group[i + 1] >= 0) {
                runs[run++].first = static_cast<int32_t>(first + i);
            }
        }
        __syncthreads();
    }
    if (threadIdx.x == 0) {
        params.result->count = static_cast<int32_t>(runs_before);
    }
}

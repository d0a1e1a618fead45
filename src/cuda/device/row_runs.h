// The argument of the pre-pass in row_runs.cu.
#ifndef SMM_CUDA_DEVICE_ROW_RUNS_H
#define SMM_CUDA_DEVICE_ROW_RUNS_H

#include "cuda/device/problem.h"

enum { SMM_ROW_RUNS_THREADS = 1024 };

typedef struct smm_row_runs_params {
    const int32_t *row_groups;
    smm_row_runs *result;
    int32_t m;
    int32_t groups;
} smm_row_runs_params;

#endif

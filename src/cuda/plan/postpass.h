// The post-pass: for a kernel that cannot quantise its result, which then passes through the workspace as f32.
#ifndef SMM_CUDA_PLAN_POSTPASS_H
#define SMM_CUDA_PLAN_POSTPASS_H

#include "cuda/plan/family.h"

/// Gives `desc` an f32 D in place of its quantised one, and returns its bytes, a multiple of 128. Returns 0, and
/// changes nothing, if there is nothing to quantise or too much.
size_t smm_postpass_plan(smm_gemm_desc *desc);

/// Queues it after the main kernel. `desc` and `args` are the caller's.
smm_status smm_postpass_run(const smm_gemm_desc *desc, const smm_gemm_args *args, const smm_call *call);

#endif

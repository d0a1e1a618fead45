// Quantises real values of any type, in any layout, by any rule.
#define SMM_SOURCE_TYPE SMM_TYPE_F32
#include "cuda/convert/device/quantize.cuh"

extern "C" __global__ void __launch_bounds__(SMM_CONVERT_WIDE_THREADS, 1)
    SMM_KERNEL_NAME(const __grid_constant__ smm_convert_params params) {
    const smm_convert_job &job = params.jobs[smm_start_block(params) ? 0 : 1];
    if (job.routine == SMM_ROUTINE_QUANTIZE) {
        quantize<SMM_TYPES_NARROW>(job, job.reduction == SMM_REDUCTION_NONE || job.reduction == SMM_REDUCTION_SLOTS);
    } else if (job.routine == SMM_ROUTINE_AMAX) {
        gather_amax(job);
    } else {
        pad_scales(job);
    }
}

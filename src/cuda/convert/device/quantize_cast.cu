// SMM_QUANTIZE_CAST, and the amax of large blocks, for f16 or bf16 at any alignment or transposed.
#include "cuda/convert/device/quantize.cuh"

SMM_DEVICE void cast(const smm_convert_job &job) {
    smm_convert_job fixed = with_f32_scales(job);
    const bool has_scales = job.conversion.to.layout.scales.type != SMM_TYPE_NONE;
    fixed.conversion.to.layout.scales.type = has_scales ? SMM_TYPE_F32 : SMM_TYPE_NONE;

    fixed.conversion.k_blocks = 1;
    fixed.block_k = {1U << 31, 0, 31};
    __builtin_assume(fixed.conversion.scaling.rule != SMM_SCALE_POW2_EPSILON);
    quantize<kElementsOfWidth<8>>(fixed, true);
}

extern "C" __global__ void __maxnreg__(80) SMM_KERNEL_NAME(const __grid_constant__ smm_convert_params params) {
    smm_run_either_job(params, [](const smm_convert_job &job) {
        if (job.routine == SMM_ROUTINE_AMAX) {
            gather_amax(smm_as_plain(job));
        } else {
            cast(job);
        }
    });
}

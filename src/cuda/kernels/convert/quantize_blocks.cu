// The cases of smm_quantize_case that find their scales within a tile, for f16 or bf16. A second job pads the scales.
#include "cuda/kernels/convert/quantize.cuh"

/// Blocks of 2^shift elements of one row.
SMM_DEVICE smm_convert_job with_short_blocks(const smm_convert_job &job, smm_type type, smm_global_scale global_scale,
                                             uint32_t shift) {
    smm_convert_job fixed = smm_as_plain(job);
    fix_scales(fixed, type, global_scale);
    fixed.reduction = SMM_REDUCTION_LANES;
    fixed.block_lanes = (1U << shift) / elements;
    fixed.block_rows = {1, 0, 0};
    fixed.block_k = {1U << shift, 0, shift};
    fixed.conversion.scaling.finite_only = false;

    __builtin_assume(fixed.conversion.scaling.rule != SMM_SCALE_POW2_EPSILON);
    __builtin_assume(fixed.conversion.scaling.rule != SMM_SCALE_RECIPROCAL);
    return fixed;
}

SMM_DEVICE void quantize_blocks(const smm_convert_job &job) {
    if (job.quantize_case == SMM_QUANTIZE_FP8_BLOCKS) {
        quantize<8>(with_f32_scales(job), false);
    } else if (job.quantize_case == SMM_QUANTIZE_MX) {
        quantize<0>(with_short_blocks(job, SMM_TYPE_E8M0, SMM_GLOBAL_SCALE_NONE, 5), false);
    } else {
        smm_convert_job fixed = with_short_blocks(job, SMM_TYPE_E4M3, job.conversion.scaling.global_scale, 4);
        fixed.conversion.scaling.rule = SMM_SCALE_AMAX;
        fixed.conversion.scaling.largest = smm_type_largest(SMM_TYPE_E2M1);
        quantize<4>(fixed, false);
    }
}

extern "C" __global__ void __launch_bounds__(SMM_CONVERT_MAX_THREADS)
    SMM_KERNEL_NAME(const __grid_constant__ smm_convert_params params) {
    if (smm_start_block(params)) {
        quantize_blocks(with_simple_reads(params.jobs[0]));
    } else {
        pad_scales(params.jobs[1]);
    }
}

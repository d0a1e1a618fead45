// SMM_CASE, one of smm_quantize_case that finds its scales within a tile, for f16 or bf16. A second job pads the
// scales.
#include "cuda/convert/device/quantize.cuh"

/// Blocks of 2^shift elements of one row.
[[maybe_unused]] SMM_DEVICE smm_convert_job with_short_blocks(const smm_convert_job &job, smm_type type,
                                                              smm_global_scale global_scale, uint32_t shift) {
    smm_convert_job fixed = smm_as_plain(job);
    fix_scales(fixed, type, global_scale);
    fixed.reduction = SMM_REDUCTION_LANES;
    fixed.lookahead_end = nullptr;
    fixed.block_lanes = (1U << shift) / elements;
    fixed.block_rows = {1, 0, 0};
    fixed.block_k = {1U << shift, 0, shift};
    fixed.conversion.scaling.finite_only = false;

    __builtin_assume(fixed.conversion.scaling.rule != SMM_SCALE_POW2_EPSILON);
    __builtin_assume(fixed.conversion.scaling.rule != SMM_SCALE_RECIPROCAL);
    return fixed;
}

SMM_DEVICE void quantize_blocks(const smm_convert_job &job) {
    if constexpr (SMM_CASE == SMM_QUANTIZE_FP8_BLOCKS) {
        quantize<kElementsOfWidth<8>>(with_f32_scales(job), false);
    } else if constexpr (SMM_CASE == SMM_QUANTIZE_MX) {
        const auto with_blocks = [&](uint32_t shift) {
            return with_short_blocks(job, SMM_TYPE_E8M0, SMM_GLOBAL_SCALE_NONE, shift);
        };
        if (job.conversion.to.layout.type != SMM_TYPE_E2M1) {
            quantize<SMM_TYPES_FP8>(with_blocks(5), false);
        } else if (job.block_lanes == 2) {
            quantize<SMM_TYPE_BIT(SMM_TYPE_E2M1)>(with_blocks(5), false);
        } else {
            quantize<SMM_TYPE_BIT(SMM_TYPE_E2M1)>(with_blocks(4), false);
        }
    } else {
        smm_convert_job fixed = with_short_blocks(job, SMM_TYPE_E4M3, job.conversion.scaling.global_scale, 4);
        fixed.conversion.scaling.rule = SMM_SCALE_AMAX;
        fixed.conversion.scaling.largest = smm_type_largest(SMM_TYPE_E2M1);
        quantize<SMM_TYPE_BIT(SMM_TYPE_E2M1)>(fixed, false);
    }
}

// Short scale blocks never need the most threads, and from sm_120 on NVFP4's would spill in the registers of so many.
#if __CUDA_ARCH__ >= 1200
constexpr int most_threads = SMM_CASE == SMM_QUANTIZE_NVFP4 ? SMM_CONVERT_WIDE_THREADS : SMM_CONVERT_MAX_THREADS;
#else
constexpr int most_threads = SMM_CONVERT_MAX_THREADS;
#endif

extern "C" __global__ void __launch_bounds__(most_threads)
    SMM_KERNEL_NAME(const __grid_constant__ smm_convert_params params) {
    if (smm_start_block(params)) {
        quantize_blocks(with_simple_reads(params.jobs[0]));
    } else {
        pad_scales(params.jobs[1]);
    }
}

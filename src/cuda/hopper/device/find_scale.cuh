// The scales and factors of core/scaling.h, to the bit, with no division. Its subroutine would make ptxas serialise
// wgmma.
#pragma once

#include "core/scaling.h"

/// One Newton step rounds a reciprocal correctly, once the scale is well inside f32's range.
static __device__ __forceinline__ float smm_factor_of_scale(float scale) {
    const float shift = fabsf(scale) < 0x1p-100F ? 0x1p48F : fabsf(scale) > 0x1p100F ? 0x1p-48F : 1.0F;
    const float shifted = scale * shift;
    float estimate;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(shifted));
    const float refined = fmaf(estimate, fmaf(-shifted, estimate, 1.0F), estimate);
    return smm_finite_factor((isnan(refined) ? estimate : refined) * shift);
}

/// Under SMM_SCALE_AMAX or SMM_SCALE_POW2. FP8's largest values are 7 times a power of two, so no quotient is near a
/// tie.
static __device__ __forceinline__ float smm_scale_of_amax(float amax, smm_scale_rule rule, smm_type element) {
    const bool is_e4m3 = element == SMM_TYPE_E4M3;
    const float largest = is_e4m3 ? 448.0F : 57344.0F;
    const float reciprocal = is_e4m3 ? 1 / 448.0F : 1 / 57344.0F;
    const float estimate = amax * reciprocal;
    const float exact = isinf(amax) ? amax : fmaf(fmaf(-largest, estimate, amax), reciprocal, estimate);
    const float scale = rule == SMM_SCALE_POW2 ? smm_decode_e8m0(smm_encode_e8m0(exact)) : exact;
    return scale < FLT_MIN ? FLT_MIN : scale;
}

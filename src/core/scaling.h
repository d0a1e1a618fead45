// The arithmetic of quantising, written once for host and device code so that both give the same bits. No product here
// feeds a sum except through fmaf(), so a compiler has nothing to fuse.
#ifndef SMM_CORE_SCALING_H
#define SMM_CORE_SCALING_H

#include <float.h>
#include <math.h>

#include "core/formats.h"

/// The columns of D that share a scale when a product quantises its result.
enum { SMM_D_SCALE_BLOCK = 128 };

/// How to find and apply the scales of one operand.
typedef struct smm_scaling {
    smm_scale_rule rule;
    smm_type type;  ///< Of the scales.
    smm_global_scale global_scale;
    float largest;  ///< Of the elements.
    float amax_floor;
    bool finite_only;     ///< Leaves NaN and infinity out of amax.
    smm_type steps_type;  ///< NONE, or the 16-bit type to which SMM_SCALE_POW2_EPSILON rounds each of its steps.
} smm_scaling;

/// One block's scale, and what turns its real values into elements.
typedef struct smm_block_scale {
    uint32_t code;
    float factor;
    float divisor;  ///< 1 / factor, under SMM_SCALE_POW2_EPSILON alone. Negated if quotients are rounded to bf16.
} smm_block_scale;

/// What a block's amax is scaled to. In I4 both ends then lie half a step from a code, and none of the 16 is wasted.
SMM_INLINE float smm_reach_of(smm_type element) {
    return element == SMM_TYPE_I4 ? 7.5F : smm_type_largest(element);
}

SMM_INLINE smm_scaling smm_scaling_of(const smm_operand *operand, smm_type element, smm_scale_rule rule,
                                      float amax_floor) {
    const smm_scaling scaling = {rule,
                                 operand->scales.type,
                                 operand->global_scale,
                                 smm_reach_of(element),
                                 amax_floor,
                                 operand->scales.block_rows != 1,
                                 SMM_TYPE_NONE};
    return scaling;
}

/// For a result that leaves as `element`, with an f32 scale for each SMM_D_SCALE_BLOCK columns of a row.
SMM_INLINE smm_scaling smm_scaling_of_result(smm_type element, smm_scale_rule rule) {
    const smm_scaling scaling = {rule, SMM_TYPE_F32, SMM_GLOBAL_SCALE_NONE, smm_type_largest(element),
                                 0,    false,        SMM_TYPE_NONE};
    return scaling;
}

/// Takes `value` into a running amax, which is kept as smm_magnitude_bits().
SMM_INLINE uint32_t smm_amax_with(uint32_t amax, float value, bool finite_only) {
    const uint32_t magnitude = smm_magnitude_bits(value);
    const uint32_t counted = finite_only && magnitude >= SMM_F32_INFINITY ? 0 : magnitude;
    return counted > amax ? counted : amax;
}

/// Keeps a factor finite, so that zeros stay zeros under a scale of zero. NaN passes.
SMM_INLINE float smm_finite_factor(float factor) {
    return factor > FLT_MAX ? FLT_MAX : factor;
}

/// What real values are multiplied by under a scale. `global` is 1 where there is none.
SMM_INLINE float smm_quantizing_factor(smm_global_scale kind, float scale, float global) {
    const bool multiplies = kind == SMM_GLOBAL_SCALE_MULTIPLIES;
    return smm_finite_factor((multiplies ? 1.0F : global) / (multiplies ? scale * global : scale));
}

/// What elements are multiplied by under a scale. `global` is 1 where there is none.
SMM_INLINE float smm_dequantizing_factor(smm_global_scale kind, float scale, float global) {
    return kind == SMM_GLOBAL_SCALE_DIVIDES ? scale / global : scale * global;
}

/// The global scale of an operand whose finite amax has these bits.
SMM_INLINE float smm_global_scale_for(const smm_scaling *scaling, uint32_t amax_bits) {
    const float amax = smm_f32_from_bits(amax_bits);
    const float range = smm_type_largest(SMM_TYPE_E4M3) * scaling->largest;
    if (amax_bits == 0) {
        return 1.0F;
    }
    return scaling->global_scale == SMM_GLOBAL_SCALE_DIVIDES ? smm_finite_factor(range / amax)
                                                             : fmaxf(amax / range, FLT_MIN);
}

/// 2^(floor(log2 amax) - floor(log2 largest)), and at least 2^-127; NaN if amax is not finite.
SMM_INLINE float smm_mx_scale(uint32_t amax_bits, uint32_t rounding, float largest) {
    const int32_t code = (int32_t)((amax_bits + rounding) >> 23) + 127 - (int32_t)(smm_f32_bits(largest) >> 23);
    return smm_decode_e8m0(amax_bits >= SMM_F32_INFINITY ? 0xFF : (uint32_t)(code > 0 ? code : 0));
}

/// 2^ceil(log2(scale)) with the logarithm rounded to f32, which loses the last few bits of a scale just above a power.
SMM_INLINE float smm_pow2_of_rounded_log(float scale) {
    const uint32_t bits = smm_f32_bits(scale);
    const float exponent = (float)((int32_t)(bits >> 23) - 127);
    const float log2_near_power = fmaf((float)(bits & SMM_F32_MANTISSA), 0x1.715476p-23F, exponent);
    return smm_decode_e8m0(log2_near_power > exponent || !(scale <= FLT_MAX) ? smm_encode_e8m0(scale) : bits >> 23);
}

/// A block's scale before it is rounded to its type.
SMM_INLINE float smm_exact_scale(const smm_scaling *scaling, float amax, float global) {
    if (scaling->rule == SMM_SCALE_MX_FLOOR || scaling->rule == SMM_SCALE_MX_ROUNDED) {
        const uint32_t rounding = scaling->rule == SMM_SCALE_MX_ROUNDED ? 1U << 21 : 0;
        return smm_mx_scale(smm_f32_bits(amax), rounding, scaling->largest);
    }
    const float plain = amax / scaling->largest;
    const float scale = scaling->global_scale == SMM_GLOBAL_SCALE_MULTIPLIES ? plain / global : plain * global;
    if (scaling->rule == SMM_SCALE_AMAX) {
        return amax == 0 ? 0 : scale;  // Even under the infinite global scale that callers find for all zeros.
    }
    return scaling->rule == SMM_SCALE_POW2 ? smm_decode_e8m0(smm_encode_e8m0(scale)) : smm_pow2_of_rounded_log(scale);
}

SMM_INLINE smm_block_scale smm_given_scale(const smm_scaling *scaling, float scale, float global) {
    const smm_block_scale block = {0, smm_quantizing_factor(scaling->global_scale, scale, global), 0};
    return block;
}

/// Rounds `scale` to f16 or bf16, and never to zero. Returns its code.
SMM_INLINE uint32_t smm_round_to_16_bits(smm_type type, float *scale) {
    const bool is_f16 = type == SMM_TYPE_F16;
    const float least = is_f16 ? 0x1p-24F : FLT_MIN;
    const float raised = *scale < least ? least : *scale;
    const uint32_t code = is_f16 ? smm_encode_f16(raised) : smm_encode_bf16(raised);
    *scale = is_f16 ? smm_decode_f16(code) : smm_decode_bf16(code);
    return code;
}

SMM_INLINE float smm_rounded_to(smm_type type, float value) {
    return type == SMM_TYPE_F16 ? smm_decode_f16(smm_encode_f16(value)) : smm_decode_bf16(smm_encode_bf16(value));
}

/// SMM_SCALE_POW2_EPSILON in 16-bit arithmetic. The series need only tell whether the logarithm rounds to the exponent.
SMM_INLINE smm_block_scale smm_find_rounded_scale(const smm_scaling *scaling, float amax) {
    const smm_type type = scaling->steps_type;
    const float plain = smm_rounded_to(type, smm_rounded_to(type, amax) / scaling->largest);
    const uint32_t bits = smm_f32_bits(plain);
    const float exponent = (float)((int32_t)(bits >> 23) - 127);
    const float excess = (float)(bits & SMM_F32_MANTISSA) * 0x1p-23F;
    const float log2 = fmaf(excess, fmaf(excess, fmaf(excess, 0.4809F, -0.72135F), 1.442695F), exponent);
    const bool is_above = smm_rounded_to(type, log2) > exponent || !(plain <= FLT_MAX);
    const float power = smm_decode_e8m0(is_above ? smm_encode_e8m0(plain) : bits >> 23);
    const float scale = power < FLT_MIN ? FLT_MIN : power;
    const float divisor = smm_rounded_to(type, scale + 1e-8F);
    // In f16, and for all but the smallest scales in bf16, the divisor is still a power of two, so quotients are exact.
    const smm_block_scale block = {smm_encode(SMM_TYPE_F32, scale), smm_finite_factor(1.0F / divisor),
                                   divisor > scale ? -divisor : divisor};
    return block;
}

/// For every rule but SMM_SCALE_GIVEN.
SMM_INLINE smm_block_scale smm_find_scale(const smm_scaling *scaling, uint32_t amax_bits, float global) {
    const uint32_t floor_bits = smm_f32_bits(scaling->amax_floor);
    const float amax = smm_f32_from_bits(amax_bits > floor_bits ? amax_bits : floor_bits);
    if (scaling->rule == SMM_SCALE_POW2_EPSILON && scaling->steps_type != SMM_TYPE_NONE) {
        return smm_find_rounded_scale(scaling, amax);
    }
    smm_block_scale block = {0, 0, 0};
    if (scaling->rule == SMM_SCALE_RECIPROCAL) {
        const float factor = scaling->largest / amax;
        block.factor = factor > 1.0F / FLT_MIN ? 1.0F / FLT_MIN : factor;
        block.code = smm_encode(SMM_TYPE_F32, 1.0F / block.factor);
        return block;
    }
    float scale = smm_exact_scale(scaling, amax, global);
    if (scaling->type == SMM_TYPE_E4M3) {
        // The scale saturates, so an infinity would read back finite. Under the largest e8m0 it overflows again.
        block.code = smm_encode_e4m3(amax_bits >= SMM_F32_INFINITY ? smm_f32_from_bits(SMM_F32_NAN) : scale);
        scale = smm_decode_e4m3(block.code);
    } else if (scaling->type == SMM_TYPE_E8M0) {
        block.code = smm_encode_e8m0(scale);
        scale = smm_decode_e8m0(block.code);
    } else if (scaling->type == SMM_TYPE_F16 || scaling->type == SMM_TYPE_BF16) {
        block.code = smm_round_to_16_bits(scaling->type, &scale);
    } else {
        scale = scale < FLT_MIN ? FLT_MIN : scale;
        block.code = smm_encode(SMM_TYPE_F32, scale);
        if (scaling->rule == SMM_SCALE_POW2_EPSILON) {
            scale = block.divisor = scale + 1e-8F;
        }
    }
    block.factor = smm_quantizing_factor(scaling->global_scale, scale, global);
    return block;
}

/// value / divisor, by one Newton step from value * factor: a GPU's own division takes three times as long.
SMM_INLINE float smm_divide_by_scale(float value, smm_block_scale block) {
    const float estimate = value * block.factor;
    const float quotient = fmaf(-fmaf(estimate, fabsf(block.divisor), -value), block.factor, estimate);
    return block.divisor < 0 ? smm_rounded_to(SMM_TYPE_BF16, quotient) : quotient;
}

/// A real value in the elements' range, before it is rounded.
SMM_INLINE float smm_apply_scale(smm_scale_rule rule, float value, smm_block_scale block) {
    return rule == SMM_SCALE_POW2_EPSILON ? smm_divide_by_scale(value, block) : value * block.factor;
}

// ---- Integers with zero points ----

/// How far a block's values reach each side of zero, as smm_magnitude_bits().
typedef struct smm_range {
    uint32_t below;
    uint32_t above;
} smm_range;

SMM_INLINE smm_range smm_range_with(smm_range range, float value) {
    range.below = smm_amax_with(range.below, value < 0 ? value : 0, false);
    range.above = smm_amax_with(range.above, value < 0 ? 0 : value, false);
    return range;
}

/// Spreads the codes of `element` over a range, and returns the zero point.
SMM_INLINE int32_t smm_find_zero_point(const smm_scaling *scaling, smm_type element, smm_range range,
                                       smm_block_scale *block) {
    const int32_t most = (int32_t)smm_type_largest(element);
    const float below = smm_f32_from_bits(range.below);
    // Halving first keeps the sum finite.
    const float half_width = fmaf(below, 0.5F, smm_f32_from_bits(range.above) / 2);
    const smm_scaling centred = {SMM_SCALE_AMAX,      scaling->type, SMM_GLOBAL_SCALE_NONE, (float)most + 0.5F,
                                 scaling->amax_floor, false,         SMM_TYPE_NONE};
    *block = smm_find_scale(&centred, smm_magnitude_bits(half_width), 1.0F);
    return smm_nearest_integer(below * block->factor, 2 * most + 1) - most - 1;
}

/// A real value as an element, before it is saturated. It is rounded first, so that zero stays exact.
SMM_INLINE float smm_apply_zero_point(float value, float factor, int32_t zero_point) {
    return (float)(smm_nearest_integer(value * factor, 255) + zero_point);
}

#endif

// The activations, in f64. Comparisons are written so that NaN passes through them.
#ifndef SMM_CPU_ACTIVATION_H
#define SMM_CPU_ACTIVATION_H

#include "core/formats.h"

static inline double smm_sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

/// A plain activation, or what a gated one makes of its gate.
static inline double smm_activation_curve(smm_activation activation, double x) {
    switch (activation) {
        case SMM_ACTIVATION_RELU:
            return x < 0 ? 0 : x;
        case SMM_ACTIVATION_RELU2:
            return x < 0 ? 0 : x * x;
        case SMM_ACTIVATION_GELU:
        case SMM_ACTIVATION_GEGLU:
            return 0.5 * x * erfc(-x * M_SQRT1_2);
        case SMM_ACTIVATION_GELU_TANH:
        case SMM_ACTIVATION_GEGLU_TANH:
            return x * smm_sigmoid(M_SQRT2 * M_2_SQRTPI * (x + 0.044715 * x * x * x));
        case SMM_ACTIVATION_SILU:
        case SMM_ACTIVATION_SWIGLU:
            return x * smm_sigmoid(x);
        case SMM_ACTIVATION_SWIGLU_OSS:
            return x * smm_sigmoid(1.702 * x);
        case SMM_ACTIVATION_NONE:
            break;
    }
    return x;
}

static inline double smm_gated(smm_activation activation, float gate_limit, double gate, double linear) {
    const double limit = smm_gate_limit(activation, gate_limit);
    gate = gate > limit ? limit : gate;
    linear = fabs(linear) > limit ? copysign(limit, linear) : linear;
    return smm_activation_curve(activation, gate) * (activation == SMM_ACTIVATION_SWIGLU_OSS ? linear + 1 : linear);
}

#endif

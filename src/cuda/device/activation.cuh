// The activations, in f32. Each keeps a NaN.
#pragma once

static __device__ __forceinline__ float smm_max_nan(float a, float b) {
    float larger;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
    return larger;
}

static __device__ __forceinline__ float smm_min_nan(float a, float b) {
    return -smm_max_nan(-a, -b);
}

static __device__ __forceinline__ float smm_ex2(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

/// x * sigmoid(y).
static __device__ __forceinline__ float smm_times_sigmoid(float x, float y) {
    constexpr float kLog2E = 1.4426950409F;
    return __fdividef(x, 1.0F + smm_ex2(-kLog2E * y));
}

/// The erf form, as max(x, 0) - t * Phi(-t) with t = |x|. A polynomial gives log2 Phi(-t), to an error in the result of
/// 1.4e-6, at a third of the cost of erff(). Past 6 the second term is below 1e-8.
static __device__ __forceinline__ float smm_gelu(float x) {
    const float t = fminf(fabsf(x), 6.0F);
    float p = 3.0173853e-5F;
    p = fmaf(p, t, -7.2085497e-4F);
    p = fmaf(p, t, 7.8174258e-3F);
    p = fmaf(p, t, -0.052792128F);
    p = fmaf(p, t, -0.45941412F);
    p = fmaf(p, t, -1.1509532F);
    p = fmaf(p, t, -1.0000120F);
    return fmaf(-t, smm_ex2(p), smm_max_nan(x, 0.0F));
}

/// (1 + tanh(u)) / 2 is sigmoid(2u), which keeps its relative precision where tanh is near -1.
static __device__ __forceinline__ float smm_gelu_tanh(float x) {
    constexpr float kTwiceRootTwoOverPi = 1.5957691216F;
    return smm_times_sigmoid(x, kTwiceRootTwoOverPi * x * fmaf(0.044715F * x, x, 1.0F));
}

static __device__ __forceinline__ float smm_silu(float x) {
    return smm_times_sigmoid(x, x);
}

/// SwiGLU in all its forms but for the clamp. See smm_gate.
static __device__ __forceinline__ float smm_sigmoid_gate(float gate, float linear, float exponent, float offset) {
    return __fmul_rn(__fdividef(gate, 1.0F + smm_ex2(exponent * gate)), __fadd_rn(linear, offset));
}

// The one epilogue of every GPU kernel: from f32 sums to elements of D.
//
// Its steps are written once, on single values, and round in a fixed order, so that every kernel makes the same bits of
// the same sums. smm_finish_run() takes them over neighbouring columns, for any epilogue. The Hopper kernels take the
// usual ones over their accumulators, where those lie.
#pragma once

#include "cuda/device/activation.cuh"
#include "cuda/device/encode.cuh"
#include "cuda/device/problem.h"
#include "cuda/device/warp.cuh"
#include "cuda/device/with_type.cuh"

constexpr int kRunColumns = 8;

/// The product of the scalars that apply to a whole group.
static __device__ __forceinline__ float smm_group_factor_product(const smm_epilogue &epilogue, int group) {
    if (!epilogue.has_factors) {
        return 1.0F;
    }
    float values[SMM_GROUP_FACTORS];
#pragma unroll
    for (int i = 0; i < SMM_GROUP_FACTORS; i++) {
        const smm_group_factor &factor = epilogue.factors[i];
        values[i] = factor.data == nullptr ? 1.0F : factor.data[group * factor.group_stride];
    }
    float product = 1.0F;
#pragma unroll
    for (int i = 0; i < SMM_GROUP_FACTORS; i++) {
        // A true division calls a subroutine, and a call makes ptxas serialise wgmma. This one is within 2 ulp.
        product = epilogue.factors[i].divides ? __fdividef(product, values[i]) : __fmul_rn(product, values[i]);
    }
    return product;
}

/// Adding it changes nothing, not even the sign of a zero.
constexpr float kNoBias = -0.0F;

/// A sum with its scales and bias. `column_scale` includes the group's factors. The scales meet first, so that a large
/// one and a small one cannot overflow on the way.
static __device__ __forceinline__ float smm_scale_and_bias(float sum, float row_scale, float column_scale, float bias) {
    return fmaf(sum, __fmul_rn(row_scale, column_scale), bias);
}

/// Where a run lies. `column` is a multiple of kRunColumns, counted as in smm_true_column(); `count` of them exist.
struct RunPlace {
    int group;
    int row;
    int column;
    int count;
};

/// An f32, f16 or bf16 as a float.
static __device__ __forceinline__ float smm_widen(smm_type type, uint32_t code) {
    return type == SMM_TYPE_F16 ? smm_cvt_f32_f16(code) : __uint_as_float(code << (type == SMM_TYPE_F32 ? 0 : 16));
}

/// The code of one value of an input, for smm_widen(). `column` is the true one.
static __device__ __forceinline__ uint32_t smm_load_input(const smm_epilogue_input &input, int group, int row,
                                                          int column) {
    const int64_t at = group * input.group_stride + row * input.row_stride + column * input.column_stride;
    return input.type == SMM_TYPE_F32 ? static_cast<const uint32_t *>(input.data)[at]
                                      : static_cast<const uint16_t *>(input.data)[at];
}

/// An optional f32 for each row, or 1.
static __device__ __forceinline__ float smm_row_scale(const smm_epilogue_input &input, int group, int row) {
    return input.data == nullptr
               ? 1.0F
               : static_cast<const float *>(input.data)[group * input.group_stride + row * input.row_stride];
}

template <typename Combine>
static __device__ __forceinline__ void smm_apply_input(const smm_epilogue_input &input, int half_n, RunPlace at,
                                                       float (&x)[kRunColumns], Combine combine) {
    if (input.data == nullptr) {
        return;
    }
    const int bytes = input.type == SMM_TYPE_F32 ? 4 : 2;
    const int64_t first = at.group * input.group_stride + at.row * input.row_stride +
                          smm_true_column(half_n, at.column) * input.column_stride;
    const char *pair = static_cast<const char *>(input.data) + first * bytes;
    const int64_t to_odd = smm_true_column(half_n, 1) * input.column_stride * bytes;
    const int64_t to_next_pair = smm_true_column(half_n, 2) * input.column_stride * bytes;
    uint32_t codes[kRunColumns] = {};
#pragma unroll
    for (int i = 0; i < kRunColumns; i++) {
        const char *element = i % 2 == 0 ? pair : pair + to_odd;
        if (i < at.count) {
            codes[i] = bytes == 4 ? *reinterpret_cast<const uint32_t *>(element)
                                  : *reinterpret_cast<const uint16_t *>(element);
        }
        pair += i % 2 == 0 ? 0 : to_next_pair;
    }
#pragma unroll
    for (int i = 0; i < kRunColumns; i++) {
        x[i] = combine(x[i], smm_widen(input.type, codes[i]));
    }
}

template <int kCount, typename Function>
static __device__ __forceinline__ void smm_for_run(float (&x)[kCount], Function function) {
#pragma unroll
    for (float &value : x) {
        value = function(value);
    }
}

/// Leaves the results in the first half of the run.
template <typename Function>
static __device__ __forceinline__ void smm_gate_run(float (&x)[kRunColumns], Function function) {
#pragma unroll
    for (int i = 0; i < kRunColumns / 2; i++) {
        x[i] = function(x[2 * i], x[2 * i + 1]);
    }
}

/// Calls `apply` with the activation as a function of one float, unless there is none or it is gated.
template <typename Apply>
static __device__ __forceinline__ void smm_with_plain_activation(smm_activation activation, Apply apply) {
    if (activation == SMM_ACTIVATION_GELU) {
        apply([](float v) { return smm_gelu(v); });
    } else if (activation == SMM_ACTIVATION_RELU || activation == SMM_ACTIVATION_RELU2) {
        apply([squares = activation == SMM_ACTIVATION_RELU2](float v) {
            v = smm_max_nan(v, 0.0F);
            return squares ? __fmul_rn(v, v) : v;
        });
    } else if (activation == SMM_ACTIVATION_GELU_TANH) {
        apply([](float v) { return smm_gelu_tanh(v); });
    } else if (activation == SMM_ACTIVATION_SILU) {
        apply([](float v) { return smm_silu(v); });
    }
}

/// Calls `apply` with a gated activation, as a function of the gate and its partner.
template <typename Apply>
static __device__ __forceinline__ void smm_with_gate(smm_activation activation, const smm_gate &constants,
                                                     Apply apply) {
    const auto apply_clamped = [&](auto function) {
        apply([&](float gate, float linear) {
            const float limit = constants.limit;
            return function(smm_min_nan(gate, limit), smm_max_nan(smm_min_nan(linear, limit), -limit));
        });
    };
    if (activation == SMM_ACTIVATION_SWIGLU || activation == SMM_ACTIVATION_SWIGLU_OSS) {
        apply_clamped([&](float gate, float linear) {
            return smm_sigmoid_gate(gate, linear, constants.exponent, constants.offset);
        });
    } else if (activation == SMM_ACTIVATION_GEGLU) {
        apply_clamped([](float gate, float linear) { return __fmul_rn(smm_gelu(gate), linear); });
    } else if (activation == SMM_ACTIVATION_GEGLU_TANH) {
        apply_clamped([](float gate, float linear) { return __fmul_rn(smm_gelu_tanh(gate), linear); });
    }
}

template <int kWords>
static __device__ __forceinline__ void smm_store_words(void *target, const uint32_t *words) {
    if constexpr (kWords == 1) {
        *static_cast<uint32_t *>(target) = words[0];
    } else if constexpr (kWords == 2) {
        *static_cast<uint2 *>(target) = {words[0], words[1]};
    } else {
#pragma unroll
        for (int i = 0; i < kWords; i += 4) {
            static_cast<uint4 *>(target)[i / 4] = {words[i], words[i + 1], words[i + 2], words[i + 3]};
        }
    }
}

/// Stores `at.count` elements, which are packed in `words`.
template <typename Element, int kWords>
static __device__ __forceinline__ void smm_store_packed(const smm_epilogue &epilogue, RunPlace at,
                                                        const uint32_t (&words)[kWords]) {
    constexpr int kPerWord = kRunColumns / kWords;
    const smm_matrix &d = epilogue.d_layout;
    Element *target = static_cast<Element *>(epilogue.d) + at.group * d.group_stride + at.row * d.row_stride +
                      at.column * d.column_stride;
    if (epilogue.vector_stores && at.count == kRunColumns) {
        smm_store_words<kWords>(target, words);
    } else if (epilogue.vector_stores && at.count == kRunColumns / 2) {
        smm_store_words<kWords / 2>(target, words);
    } else {
#pragma unroll
        for (int i = 0; i < kRunColumns; i++, target += d.column_stride) {
            if (i < at.count) {
                *target = static_cast<Element>(words[i / kPerWord] >> (i % kPerWord * 32 / kPerWord));
            }
        }
    }
}

template <smm_type kType, int kWords>
static __device__ __forceinline__ void smm_encode_run(const float (&x)[kRunColumns], uint32_t (&words)[kWords]) {
#pragma unroll
    for (int i = 0; i < kWords; i++) {
        words[i] = smm_encode_word<kType>(x + i * kRunColumns / kWords);
    }
}

template <typename Element>
static __device__ __forceinline__ void smm_store_run_as(const smm_epilogue &epilogue, RunPlace at,
                                                        const float (&x)[kRunColumns]) {
    uint32_t words[kRunColumns * sizeof(Element) / 4];
    smm_with_type<kTypesOfWidth<8 * sizeof(Element)>>(epilogue.d_layout.type,
                                                      [&]<smm_type kType>() { smm_encode_run<kType>(x, words); });
    smm_store_packed<Element>(epilogue, at, words);
}

static __device__ __forceinline__ void smm_store_run(const smm_epilogue &epilogue, RunPlace at,
                                                     const float (&x)[kRunColumns]) {
    if (smm_type_is_in(epilogue.d_layout.type, kTypesOfWidth<16>)) {
        smm_store_run_as<uint16_t>(epilogue, at, x);
    } else if (smm_type_is_in(epilogue.d_layout.type, kTypesOfWidth<8>)) {
        smm_store_run_as<uint8_t>(epilogue, at, x);
    } else {
        smm_store_run_as<uint32_t>(epilogue, at, x);
    }
}

static __device__ __forceinline__ void smm_scale_and_bias_run(const smm_epilogue &epilogue, RunPlace at, float factor,
                                                              float (&x)[kRunColumns]) {
    const auto multiply = [](float a, float b) { return __fmul_rn(a, b); };
    const float row_scale = smm_row_scale(epilogue.row_scale, at.group, at.row);
    float scales[kRunColumns] = {};
    float biases[kRunColumns] = {};
    smm_for_run(scales, [factor](float) { return factor; });
    smm_for_run(biases, [](float) { return kNoBias; });
    smm_apply_input(epilogue.column_scale, epilogue.half_n, at, scales, multiply);
    smm_apply_input(epilogue.alpha, epilogue.half_n, at, scales, multiply);
    smm_apply_input(epilogue.bias, epilogue.half_n, at, biases, [](float, float bias) { return bias; });
#pragma unroll
    for (int i = 0; i < kRunColumns; i++) {
        x[i] = smm_scale_and_bias(x[i], row_scale, scales[i], biases[i]);
    }
}

/// Finishes and stores the run of sums at `row` and `column` (a multiple of kRunColumns, below n).
/// `factor` is from smm_group_factor_product().
static __device__ __forceinline__ void smm_finish_run(const smm_epilogue &epilogue, int group, int row, int column,
                                                      float factor, float (&x)[kRunColumns]) {
    RunPlace at = {group, row, column, min(epilogue.n - column, kRunColumns)};
    if (epilogue.only_factors) {
        smm_for_run(x, [factor](float v) { return __fmul_rn(v, factor); });
    } else {
        smm_scale_and_bias_run(epilogue, at, factor, x);
        smm_apply_input(epilogue.c, epilogue.half_n, at, x, [](float a, float b) { return __fadd_rn(a, b); });
        if (smm_is_gated(epilogue.activation)) {
            smm_with_gate(epilogue.activation, epilogue.gate, [&](auto gate) { smm_gate_run(x, gate); });
            at.column /= 2;
            at.count /= 2;
        } else {
            smm_with_plain_activation(epilogue.activation, [&](auto function) { smm_for_run(x, function); });
        }
        if (epilogue.output_scale != nullptr) {
            smm_for_run(x, [scale = *epilogue.output_scale](float v) { return __fmul_rn(v, scale); });
        }
    }
    smm_store_run(epilogue, at, x);
}

/// Writes zeros to this worker's share of the rows of D from `begin` to `end`. A whole warp calls it.
static __device__ __forceinline__ void smm_zero_rows(const smm_epilogue &epilogue, uint32_t begin, uint32_t end,
                                                     uint32_t worker, uint32_t workers) {
    const int columns = smm_is_gated(epilogue.activation) ? epilogue.n / 2 : epilogue.n;
    for (uint32_t row = begin + worker; row < end; row += workers) {
#pragma unroll 1
        for (int column = smm_lane() * kRunColumns; column < columns; column += 32 * kRunColumns) {
            smm_store_run(epilogue, {0, static_cast<int>(row), column, min(columns - column, kRunColumns)}, {});
        }
    }
}

// The number formats and activations, for host and device code: their traits, and conversions that give the same bits
// on every machine. No switch here has a default, so that the compiler names each one that a new value must join.
//
// Encoding rounds once, to nearest even. f16 and bf16 overflow to infinity; the narrower formats saturate. Every NaN
// becomes the code with the sign clear and all other bits set, as on a GPU (+6 in e2m1, which has no NaN). As an
// integer, NaN becomes zero.
#ifndef SMM_CORE_FORMATS_H
#define SMM_CORE_FORMATS_H

#include <math.h>
#include <string.h>

#include "core/layout.h"
#include "scalemm.h"

/// A set of smm_type values is a union of these.
#define SMM_TYPE_BIT(type) (1U << (unsigned)(type))
#define SMM_TYPES_16_BIT (SMM_TYPE_BIT(SMM_TYPE_F16) | SMM_TYPE_BIT(SMM_TYPE_BF16))
#define SMM_TYPES_WIDE (SMM_TYPE_BIT(SMM_TYPE_F32) | SMM_TYPES_16_BIT)
#define SMM_TYPES_FP8 (SMM_TYPE_BIT(SMM_TYPE_E4M3) | SMM_TYPE_BIT(SMM_TYPE_E5M2))
#define SMM_TYPES_QUANTIZED (SMM_TYPES_FP8 | SMM_TYPE_BIT(SMM_TYPE_E2M1))  ///< Floats alone.
#define SMM_TYPES_INTEGER (SMM_TYPE_BIT(SMM_TYPE_I8) | SMM_TYPE_BIT(SMM_TYPE_I4))
#define SMM_TYPES_NARROW (SMM_TYPES_QUANTIZED | SMM_TYPES_INTEGER)  ///< All that quantising makes.
#define SMM_TYPES_BYTE_SCALES (SMM_TYPE_BIT(SMM_TYPE_E4M3) | SMM_TYPE_BIT(SMM_TYPE_E8M0))

typedef enum smm_number_kind {
    SMM_NUMBER_NONE,
    SMM_NUMBER_FLOAT,  ///< A sign, an exponent and a mantissa.
    SMM_NUMBER_INTEGER,
    SMM_NUMBER_POWER_OF_TWO,  ///< An exponent alone.
} smm_number_kind;

typedef struct smm_format {
    smm_number_kind kind;
    int32_t bits;  ///< 0 for SMM_TYPE_NONE and for a value that is no type.
    int32_t mantissa_bits;
    int32_t bias;  ///< Of the exponent, or of an integer's code.
    uint32_t largest_code;
    float largest;  ///< The largest finite value.
    bool has_infinity;
    bool saturates;
    const char *name;
} smm_format;

/// The traits table. It is a switch so that device code can use it, and a constant `type` folds away.
SMM_INLINE smm_format smm_format_of(smm_type type) {
#define SMM_FORMAT_ROW(type, ...)             \
    case type: {                              \
        const smm_format row = {__VA_ARGS__}; \
        return row;                           \
    }
    switch (type) {
        SMM_FORMAT_ROW(SMM_TYPE_F32, SMM_NUMBER_FLOAT, 32, 23, 127, 0x7F7FFFFF, 0x1.FFFFFEp127F, true, false, "f32")
        SMM_FORMAT_ROW(SMM_TYPE_F16, SMM_NUMBER_FLOAT, 16, 10, 15, 0x7BFF, 65504.0F, true, false, "f16")
        SMM_FORMAT_ROW(SMM_TYPE_BF16, SMM_NUMBER_FLOAT, 16, 7, 127, 0x7F7F, 0x1.FEp127F, true, false, "bf16")
        SMM_FORMAT_ROW(SMM_TYPE_E4M3, SMM_NUMBER_FLOAT, 8, 3, 7, 0x7E, 448.0F, false, true, "e4m3")
        SMM_FORMAT_ROW(SMM_TYPE_E5M2, SMM_NUMBER_FLOAT, 8, 2, 15, 0x7B, 57344.0F, true, true, "e5m2")
        SMM_FORMAT_ROW(SMM_TYPE_E2M1, SMM_NUMBER_FLOAT, 4, 1, 1, 0x7, 6.0F, false, true, "e2m1")
        SMM_FORMAT_ROW(SMM_TYPE_E8M0, SMM_NUMBER_POWER_OF_TWO, 8, 0, 127, 0xFE, 0x1p127F, false, true, "e8m0")
        SMM_FORMAT_ROW(SMM_TYPE_I8, SMM_NUMBER_INTEGER, 8, 0, 0, 0x7F, 127.0F, false, true, "i8")
        SMM_FORMAT_ROW(SMM_TYPE_I4, SMM_NUMBER_INTEGER, 4, 0, 8, 0xF, 7.0F, false, true, "i4")
        SMM_FORMAT_ROW(SMM_TYPE_NONE, SMM_NUMBER_NONE, 0, 0, 0, 0, 0.0F, false, false, "none")
    }
#undef SMM_FORMAT_ROW
    const smm_format unknown = {SMM_NUMBER_NONE, 0, 0, 0, 0, 0.0F, false, false, "unknown"};
    return unknown;
}

/// Whether `type`, which may be any number, is in a union of SMM_TYPE_BIT().
SMM_INLINE bool smm_type_is_in(smm_type type, unsigned types) {
    return (unsigned)type < 32 && (types & SMM_TYPE_BIT(type)) != 0;
}

SMM_INLINE bool smm_type_is_fp8(smm_type type) {
    return smm_type_is_in(type, SMM_TYPES_FP8);
}

/// Whether two elements share a byte.
SMM_INLINE bool smm_type_is_4_bit(smm_type type) {
    return type == SMM_TYPE_E2M1 || type == SMM_TYPE_I4;
}

SMM_INLINE const char *smm_type_name(smm_type type) {
    return smm_format_of(type).name;
}

SMM_INLINE int32_t smm_type_bits(smm_type type) {
    return smm_format_of(type).bits;
}

SMM_INLINE float smm_type_largest(smm_type type) {
    return smm_format_of(type).largest;
}

/// The bytes that `count` elements in a row take up.
SMM_INLINE int64_t smm_type_bytes(smm_type type, int64_t count) {
    const int32_t bits = smm_type_bits(type);
    return bits == 4 ? (count + 1) / 2 : count * (bits / 8);
}

/// The elements in `bytes` bytes.
SMM_INLINE int64_t smm_type_count(smm_type type, int64_t bytes) {
    const int32_t bits = smm_type_bits(type);
    return bits == 0 ? 0 : bytes * 8 / bits;
}

/// Which columns of the product a gated activation combines into column j of D.
typedef enum smm_gating {
    SMM_GATING_NONE,
    SMM_GATING_HALVES,  ///< j and j + n/2.
    SMM_GATING_PAIRS,   ///< 2j and 2j + 1.
} smm_gating;

SMM_INLINE smm_gating smm_gating_of(smm_activation activation) {
    switch (activation) {
        case SMM_ACTIVATION_SWIGLU:
        case SMM_ACTIVATION_GEGLU:
        case SMM_ACTIVATION_GEGLU_TANH:
            return SMM_GATING_HALVES;
        case SMM_ACTIVATION_SWIGLU_OSS:
            return SMM_GATING_PAIRS;
        case SMM_ACTIVATION_NONE:
        case SMM_ACTIVATION_RELU:
        case SMM_ACTIVATION_RELU2:
        case SMM_ACTIVATION_GELU:
        case SMM_ACTIVATION_GELU_TANH:
        case SMM_ACTIVATION_SILU:
            break;
    }
    return SMM_GATING_NONE;
}

SMM_INLINE bool smm_is_gated(smm_activation activation) {
    return smm_gating_of(activation) != SMM_GATING_NONE;
}

/// What a gate and its partner are clamped to; infinity for no clamp.
SMM_INLINE float smm_gate_limit(smm_activation activation, float gate_limit) {
    if (gate_limit > 0) {
        return gate_limit;
    }
    return activation == SMM_ACTIVATION_SWIGLU_OSS ? 7.0F : INFINITY;
}

/// The columns of D.
SMM_INLINE int64_t smm_output_columns(const smm_gemm_desc *desc) {
    return smm_is_gated(desc->activation) ? desc->n / 2 : desc->n;
}

#define SMM_F32_INFINITY 0x7F800000U
#define SMM_F32_NAN 0x7FFFFFFFU
#define SMM_F32_MANTISSA 0x007FFFFFU

SMM_INLINE uint32_t smm_f32_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

SMM_INLINE float smm_f32_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/// The bits of |value|. They order as magnitudes do, with NaN above infinity.
SMM_INLINE uint32_t smm_magnitude_bits(float value) {
    return smm_f32_bits(value) & 0x7FFFFFFFU;
}

// ---- Decoding, which is always exact ----

/// For f16 and the narrower signed formats.
SMM_INLINE float smm_decode_narrow(smm_format format, uint32_t code) {
    const uint32_t magnitude = code & ((1U << (format.bits - 1)) - 1);
    uint32_t bits = (magnitude << (23 - format.mantissa_bits)) + ((uint32_t)(127 - format.bias) << 23);
    if (magnitude < 1U << format.mantissa_bits) {
        const float least = smm_f32_from_bits((uint32_t)(128 - format.bias - format.mantissa_bits) << 23);
        bits = smm_f32_bits((float)magnitude * least);
    }
    if (magnitude > format.largest_code) {
        bits = format.has_infinity && magnitude == format.largest_code + 1 ? SMM_F32_INFINITY : SMM_F32_NAN;
    }
    return smm_f32_from_bits(bits | (code >> (format.bits - 1) << 31));
}

SMM_INLINE float smm_decode_f16(uint32_t code) {
    return smm_decode_narrow(smm_format_of(SMM_TYPE_F16), code);
}

SMM_INLINE float smm_decode_bf16(uint32_t code) {
    return smm_f32_from_bits(code << 16);
}

SMM_INLINE float smm_decode_e4m3(uint32_t code) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    float value;
    asm("{ .reg .b32 pair; .reg .b16 low, high; cvt.rn.f16x2.e4m3x2 pair, %1; mov.b32 {low, high}, pair;"
        "cvt.f32.f16 %0, low; }"
        : "=f"(value)
        : "h"((uint16_t)code));
    return value;
#else
    return smm_decode_narrow(smm_format_of(SMM_TYPE_E4M3), code);
#endif
}

SMM_INLINE float smm_decode_e5m2(uint32_t code) {
    return smm_decode_narrow(smm_format_of(SMM_TYPE_E5M2), code);
}

SMM_INLINE float smm_decode_e2m1(uint32_t code) {
    return smm_decode_narrow(smm_format_of(SMM_TYPE_E2M1), code);
}

SMM_INLINE float smm_decode_e8m0(uint32_t code) {
    if (code == 0xFF) {
        return smm_f32_from_bits(SMM_F32_NAN);
    }
    return smm_f32_from_bits(code == 0 ? 1U << 22 : code << 23);
}

SMM_INLINE float smm_decode_i8(uint32_t code) {
    return (float)((int32_t)(code ^ 0x80) - 128);
}

SMM_INLINE float smm_decode_i4(uint32_t code) {
    return (float)((int32_t)code - 8);
}

SMM_INLINE float smm_decode(smm_type type, uint32_t code) {
    switch (type) {
        case SMM_TYPE_F16:
            return smm_decode_f16(code);
        case SMM_TYPE_BF16:
            return smm_decode_bf16(code);
        case SMM_TYPE_E4M3:
            return smm_decode_e4m3(code);
        case SMM_TYPE_E5M2:
            return smm_decode_e5m2(code);
        case SMM_TYPE_E2M1:
            return smm_decode_e2m1(code);
        case SMM_TYPE_E8M0:
            return smm_decode_e8m0(code);
        case SMM_TYPE_I8:
            return smm_decode_i8(code);
        case SMM_TYPE_I4:
            return smm_decode_i4(code);
        case SMM_TYPE_F32:
        case SMM_TYPE_NONE:
            break;
    }
    return smm_f32_from_bits(code);
}

// ---- Encoding ----

/// For the signed formats narrower than f32.
SMM_INLINE uint32_t smm_encode_narrow(smm_format format, float value) {
    const uint32_t magnitude = smm_magnitude_bits(value);
    const uint32_t sign_bit = 1U << (format.bits - 1);
    const int32_t dropped = 23 - format.mantissa_bits;
    // The sum's last place is the format's least subnormal, so the addition does the rounding.
    const float subnormal_rounder = smm_f32_from_bits((uint32_t)(128 - format.bias + dropped) << 23);
    const uint32_t subnormal =
        smm_f32_bits(smm_f32_from_bits(magnitude) + subnormal_rounder) - smm_f32_bits(subnormal_rounder);
    const uint32_t rebiased = magnitude - ((uint32_t)(127 - format.bias) << 23);
    const uint32_t normal = (rebiased + (1U << (dropped - 1)) - 1 + (rebiased >> dropped & 1)) >> dropped;
    const uint32_t code = magnitude < (uint32_t)(128 - format.bias) << 23 ? subnormal : normal;
    const uint32_t limit = format.largest_code + (format.saturates ? 0 : 1);
    const uint32_t sign = smm_f32_bits(value) >> 31 << (format.bits - 1);
    return magnitude > SMM_F32_INFINITY ? sign_bit - 1 : sign | (code < limit ? code : limit);
}

SMM_INLINE uint32_t smm_encode_f16(float value) {
    return smm_encode_narrow(smm_format_of(SMM_TYPE_F16), value);
}

SMM_INLINE uint32_t smm_encode_bf16(float value) {
    const uint32_t bits = smm_f32_bits(value);
    return smm_magnitude_bits(value) > SMM_F32_INFINITY ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

SMM_INLINE uint32_t smm_encode_e4m3(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    uint16_t code;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, 0f00000000, %1;" : "=h"(code) : "f"(value));
    return code;
#else
    return smm_encode_narrow(smm_format_of(SMM_TYPE_E4M3), value);
#endif
}

SMM_INLINE uint32_t smm_encode_e5m2(float value) {
    return smm_encode_narrow(smm_format_of(SMM_TYPE_E5M2), value);
}

SMM_INLINE uint32_t smm_encode_e2m1(float value) {
    return smm_encode_narrow(smm_format_of(SMM_TYPE_E2M1), value);
}

/// Rounds the magnitude up, not to nearest, so that a scale never makes its block clip.
SMM_INLINE uint32_t smm_encode_e8m0(float value) {
    const uint32_t magnitude = smm_magnitude_bits(value);
    if (magnitude > SMM_F32_INFINITY) {
        return 0xFF;
    }
    const uint32_t code = magnitude <= 1U << 22 ? 0 : (magnitude + SMM_F32_MANTISSA) >> 23;
    return code < 0xFE ? code : 0xFE;
}

/// The nearest integer from -`most` - 1 to `most`, which is below 2^22.
SMM_INLINE int32_t smm_nearest_integer(float value, int32_t most) {
#ifdef __CUDA_ARCH__
    return max(min(__float2int_rn(value), most), -most - 1);
#else
    const float rounder = 0x1.8p23F;  // Its last place is 1, so the addition does the rounding.
    const float capped = value > (float)most ? (float)most : value;
    const float clamped = capped < (float)(-most - 1) ? (float)(-most - 1) : capped;
    const int32_t nearest = (int32_t)(smm_f32_bits(clamped + rounder) - smm_f32_bits(rounder));
    return smm_magnitude_bits(value) > SMM_F32_INFINITY ? 0 : nearest;
#endif
}

SMM_INLINE uint32_t smm_encode_i8(float value) {
    return (uint32_t)smm_nearest_integer(value, 127) & 0xFF;
}

SMM_INLINE uint32_t smm_encode_i4(float value) {
    return (uint32_t)(smm_nearest_integer(value, 7) + 8);
}

SMM_INLINE uint32_t smm_encode(smm_type type, float value) {
    switch (type) {
        case SMM_TYPE_F16:
            return smm_encode_f16(value);
        case SMM_TYPE_BF16:
            return smm_encode_bf16(value);
        case SMM_TYPE_E4M3:
            return smm_encode_e4m3(value);
        case SMM_TYPE_E5M2:
            return smm_encode_e5m2(value);
        case SMM_TYPE_E2M1:
            return smm_encode_e2m1(value);
        case SMM_TYPE_E8M0:
            return smm_encode_e8m0(value);
        case SMM_TYPE_I8:
            return smm_encode_i8(value);
        case SMM_TYPE_I4:
            return smm_encode_i4(value);
        case SMM_TYPE_F32:
        case SMM_TYPE_NONE:
            break;
    }
    return smm_magnitude_bits(value) > SMM_F32_INFINITY ? SMM_F32_NAN : smm_f32_bits(value);
}

/// Rounds a double once. An inexact f32 on the way is given an odd last bit, which no narrower format takes for a tie.
SMM_INLINE uint32_t smm_encode_double(smm_type type, double value) {
    const float nearest = (float)value;
    uint32_t bits = smm_f32_bits(nearest);
    if (type != SMM_TYPE_F32 && ((double)nearest < value || (double)nearest > value)) {
        const bool overshot = ((double)nearest > value) == (value > 0);
        bits = (bits - (overshot ? 1 : 0)) | 1;
    }
    return smm_encode(type, smm_f32_from_bits(bits));
}

// ---- Element `index` of a buffer that is aligned to its elements ----

SMM_INLINE uint32_t smm_load_code(smm_type type, const void *data, int64_t index) {
    switch (type) {
        case SMM_TYPE_F32:
            return smm_f32_bits(((const float *)data)[index]);
        case SMM_TYPE_F16:
        case SMM_TYPE_BF16:
            return ((const uint16_t *)data)[index];
        case SMM_TYPE_E2M1:
        case SMM_TYPE_I4:
            return (uint32_t)((const uint8_t *)data)[index >> 1] >> (4 * (index & 1)) & 0xF;
        case SMM_TYPE_E4M3:
        case SMM_TYPE_E5M2:
        case SMM_TYPE_E8M0:
        case SMM_TYPE_I8:
        case SMM_TYPE_NONE:
            break;
    }
    return ((const uint8_t *)data)[index];
}

/// A 4-bit store rewrites its whole byte, so one thread must own both elements of it.
SMM_INLINE void smm_store_code(smm_type type, void *data, int64_t index, uint32_t code) {
    switch (type) {
        case SMM_TYPE_F32:
            ((float *)data)[index] = smm_f32_from_bits(code);
            return;
        case SMM_TYPE_F16:
        case SMM_TYPE_BF16:
            ((uint16_t *)data)[index] = (uint16_t)code;
            return;
        case SMM_TYPE_E2M1:
        case SMM_TYPE_I4: {
            uint8_t *byte = (uint8_t *)data + (index >> 1);
            *byte = (uint8_t)((index & 1) != 0 ? (*byte & 0x0FU) | code << 4 : (*byte & 0xF0U) | code);
            return;
        }
        case SMM_TYPE_E4M3:
        case SMM_TYPE_E5M2:
        case SMM_TYPE_E8M0:
        case SMM_TYPE_I8:
        case SMM_TYPE_NONE:
            break;
    }
    ((uint8_t *)data)[index] = (uint8_t)code;
}

SMM_INLINE float smm_load(smm_type type, const void *data, int64_t index) {
    return smm_decode(type, smm_load_code(type, data, index));
}

SMM_INLINE void smm_store(smm_type type, void *data, int64_t index, float value) {
    smm_store_code(type, data, index, smm_encode(type, value));
}

SMM_INLINE void smm_store_double(smm_type type, void *data, int64_t index, double value) {
    smm_store_code(type, data, index, smm_encode_double(type, value));
}

#endif

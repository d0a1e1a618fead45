#include "numbers.h"

#include <float.h>
#include <math.h>
#include <string.h>

static const struct format {
    const char *name;
    int bits, mantissa_bits, bias;
    double largest;
} formats[] = {
    [SMM_TYPE_NONE] = {"", 0, 0, 0, 0},
    [SMM_TYPE_F32] = {"torch.float32", 32, 23, 127, FLT_MAX},
    [SMM_TYPE_F16] = {"torch.float16", 16, 10, 15, 65504},
    [SMM_TYPE_BF16] = {"torch.bfloat16", 16, 7, 127, 0x1.FEp127},
    [SMM_TYPE_E4M3] = {"torch.float8_e4m3fn", 8, 3, 7, 448},
    [SMM_TYPE_E5M2] = {"torch.float8_e5m2", 8, 2, 15, 57344},
    [SMM_TYPE_E2M1] = {"torch.float4_e2m1fn_x2", 4, 1, 1, 6},
    [SMM_TYPE_E8M0] = {"torch.float8_e8m0fnu", 8, 0, 127, 0x1p127},
};

int type_bits(smm_type type) {
    return formats[type].bits;
}

double type_largest(smm_type type) {
    return formats[type].largest;
}

const char *type_name(smm_type type) {
    return formats[type].name;
}

size_t type_bytes(smm_type type, int64_t count) {
    return (size_t)divide_up(count * type_bits(type), 8);
}

double load_number(smm_type type, const void *array, int64_t index) {
    const struct format *format = &formats[type];
    uint32_t code = 0;
    memcpy(&code, (const char *)array + index * format->bits / 8, type_bytes(type, 1));
    if (type == SMM_TYPE_E8M0) {
        return code == 255 ? NAN : ldexp(1, (int)code - format->bias);
    }
    if (type == SMM_TYPE_E2M1) {
        code = (code >> (index % 2 * 4)) & 15;
    }
    uint32_t sign = 1U << (format->bits - 1);
    uint32_t leading_one = 1U << format->mantissa_bits;
    int exponent = (int)((code & (sign - 1)) >> format->mantissa_bits);
    uint32_t significand = (code & (leading_one - 1)) | (exponent ? leading_one : 0);
    double size = ldexp(significand, (exponent ? exponent : 1) - format->bias - format->mantissa_bits);
    if (size > format->largest) {
        return NAN;
    }
    return code & sign ? -size : size;
}

/// The exponent field that `value` has in the type, with subnormals counted as 1.
static int exponent_field(const struct format *format, double value) {
    int exponent = value == 0 ? 1 : ilogb(value) + format->bias;
    return exponent < 1 ? 1 : exponent;
}

double unit_in_last_place(smm_type type, double value) {
    const struct format *format = &formats[type];
    return ldexp(1, exponent_field(format, value) - format->bias - format->mantissa_bits);
}

double round_to(smm_type type, double value) {
    double unit = unit_in_last_place(type, value);
    return copysign(fmin(nearbyint(fabs(value) / unit) * unit, type_largest(type)), value);
}

uint16_t encode_16_bits(smm_type type, double value) {
    const struct format *format = &formats[type];
    // The leading one, and any carry from rounding, add themselves to the exponent field.
    long significand = lrint(fabs(value) / unit_in_last_place(type, value));
    long code = ((long)(exponent_field(format, value) - 1) << format->mantissa_bits) + significand;
    return (uint16_t)(code | (value < 0 ? 0x8000 : 0));
}

uint64_t next_random(uint64_t *state) {
    uint64_t mixed = *state += 0x9E3779B97F4A7C15U;
    mixed = (mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9U;
    mixed = (mixed ^ (mixed >> 27)) * 0x94D049BB133111EBU;
    return mixed ^ (mixed >> 31);
}

double random_fraction(uint64_t *state) {
    return (double)(next_random(state) >> 11) * 0x1p-53;
}

// Box and Muller's transform.
double random_normal(uint64_t *state) {
    double radius = sqrt(-2 * log(1 - random_fraction(state)));
    return radius * cos(2 * M_PI * random_fraction(state));
}

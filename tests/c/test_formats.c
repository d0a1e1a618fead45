// The number formats, against their definitions.
#include <math.h>

#include "core/scaling.h"
#include "support.h"

static const smm_type narrow_types[] = {SMM_TYPE_F16, SMM_TYPE_BF16, SMM_TYPE_E4M3, SMM_TYPE_E5M2, SMM_TYPE_E2M1};

TEST(every_finite_code_has_its_value_and_comes_back) {
    for (size_t i = 0; i < LENGTH(narrow_types); i++) {
        const smm_type type = narrow_types[i];
        const smm_format format = smm_format_of(type);
        const uint32_t sign = 1U << (format.bits - 1);
        const uint32_t one = 1U << format.mantissa_bits;
        for (uint32_t code = 0; code <= format.largest_code; code++) {
            const int exponent = (int)(code / one);
            const double value = ldexp(code % one + (exponent ? one : 0),
                                       (exponent ? exponent : 1) - format.bias - format.mantissa_bits);
            assert_true(smm_decode(type, code) == value && smm_decode(type, code | sign) == -value);
            assert_int_equal(smm_encode(type, (float)value), code);
            assert_int_equal(smm_encode(type, (float)-value), code | sign);
        }
        assert_true(smm_decode(type, format.largest_code) == format.largest);
    }
}

// These doubles become exact ties if they are first rounded to f32.
TEST(a_double_is_rounded_once) {
    for (size_t i = 0; i < LENGTH(narrow_types); i++) {
        const smm_type type = narrow_types[i];
        const uint32_t sign = 1U << (smm_type_bits(type) - 1);
        for (uint32_t code = 0; code < smm_format_of(type).largest_code; code++) {
            const double tie = ((double)smm_decode(type, code) + smm_decode(type, code + 1)) / 2;
            assert_int_equal(smm_encode_double(type, tie), code + code % 2);
            assert_int_equal(smm_encode_double(type, nextafter(tie, 0)), code);
            assert_int_equal(smm_encode_double(type, nextafter(tie, INFINITY)), code + 1);
            assert_int_equal(smm_encode_double(type, -nextafter(tie, 0)), code | sign);
        }
    }
}

TEST(narrow_formats_saturate_and_wide_ones_overflow) {
    assert_int_equal(smm_encode_double(SMM_TYPE_E4M3, 1e300), 0x7E);
    assert_int_equal(smm_encode_double(SMM_TYPE_E5M2, -INFINITY), 0xFB);
    assert_int_equal(smm_encode_double(SMM_TYPE_E2M1, NAN), 0x7);
    assert_int_equal(smm_encode_double(SMM_TYPE_F16, 65520), 0x7C00);
    assert_int_equal(smm_encode_double(SMM_TYPE_BF16, -1e300), 0xFF80);
    assert_int_equal(smm_encode_double(SMM_TYPE_BF16, -1e-300), 0x8000);
}

TEST(integers_round_to_even_and_saturate) {
    for (int quarters = -600; quarters <= 600; quarters++) {
        const float value = (float)quarters / 4;
        assert_true(smm_decode(SMM_TYPE_I8, smm_encode(SMM_TYPE_I8, value)) == fminf(fmaxf(rintf(value), -128), 127));
        assert_true(smm_decode(SMM_TYPE_I4, smm_encode(SMM_TYPE_I4, value)) == fminf(fmaxf(rintf(value), -8), 7));
    }
    assert_int_equal(smm_encode(SMM_TYPE_I8, -INFINITY), 0x80);
    assert_int_equal(smm_encode(SMM_TYPE_I8, -NAN), 0);
    assert_int_equal(smm_encode(SMM_TYPE_I4, INFINITY), 15);
    assert_int_equal(smm_encode(SMM_TYPE_I4, NAN), 8);
}

TEST(the_even_element_is_the_low_nibble) {
    uint8_t byte = 0xFF;
    smm_store(SMM_TYPE_E2M1, &byte, 0, 1);
    smm_store(SMM_TYPE_E2M1, &byte, 1, -6);
    assert_int_equal(byte, 0xF2);
    assert_true(smm_load(SMM_TYPE_E2M1, &byte, 1) == -6);
}

TEST(a_rounded_logarithm_loses_the_bits_just_above_a_power) {
    for (int exponent = -30; exponent < 120; exponent++) {
        for (int step = 0; step < 100; step++) {
            const float scale = ldexpf(1 + (float)step * FLT_EPSILON, exponent);
            assert_true(smm_pow2_of_rounded_log(scale) == exp2f(ceilf((float)log2((double)scale))));
        }
    }
}

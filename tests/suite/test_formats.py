"""Every code of every format, both ways, against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
import torch
from support.binding import ScaleRule, Type
from support.formats import BITS, CODE_DTYPES
from support.quantizing import Buffers, Conversion, Layout, Scheme, all_ones

NUMPY_TYPES = {
    Type.F32: np.float32,
    Type.F16: np.float16,
    Type.BF16: ml_dtypes.bfloat16,
    Type.E4M3: ml_dtypes.float8_e4m3fn,
    Type.E5M2: ml_dtypes.float8_e5m2,
    Type.E2M1: ml_dtypes.float4_e2m1fn,
    Type.E8M0: ml_dtypes.float8_e8m0fnu,
}
ELEMENT_TYPES = [Type.E4M3, Type.E5M2, Type.E2M1]

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")


def every_code(type_):
    return torch.arange(2 ** BITS[type_]).to(CODE_DTYPES[type_])


def values_of(codes, type_):
    return codes.numpy().view(NUMPY_TYPES[type_]).astype(np.float32)


def codes_of(values, type_):
    """Narrow formats saturate, and every NaN gets the code with all bits set but the sign."""
    if BITS[type_] <= 8:
        largest = np.float32(ml_dtypes.finfo(NUMPY_TYPES[type_]).max)
        values = values.clip(-largest, largest)
    codes = torch.from_numpy(values.astype(NUMPY_TYPES[type_]).view(np.uint8)).view(CODE_DTYPES[type_])
    return codes.masked_fill(torch.from_numpy(np.isnan(values)), 2 ** (BITS[type_] - 1) - 1)


def around_every_tie(type_):
    """Each f32 at or beside a value of the type, or a midpoint of two, then what lies beyond them all."""
    values = np.unique(values_of(every_code(type_), type_).astype(np.float64))
    values = values[np.isfinite(values)]
    beyond = values[-1] + (values[-1] - values[-2]) / 2
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2, [beyond, -beyond]]).astype(np.float32)
    special = np.array([np.inf, -np.inf, np.nan, -np.nan, -0.0, 3e38, -3e38, 1e-45], dtype=np.float32)
    return np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf), special])


def assert_encodes(codes, real_type, type_, device):
    scheme = Scheme(type_, rule=ScaleRule.GIVEN)
    got = Conversion(scheme, codes.view(1, 1, -1), real_type, device).quantize()
    expected = codes_of(values_of(codes, real_type), type_).view(1, 1, -1)
    if type_ != Type.E2M1:
        assert torch.equal(got.data.codes.cpu(), expected)
    else:
        assert torch.equal(got.data.codes.cpu(), Buffers(scheme, Layout(), expected.shape, "cpu", expected).data.codes)


def dequantized(codes, type_, scale_codes, scale_type, real_type, device):
    """Each row of `codes` times its scale."""
    scheme = Scheme(type_, scale_type, (1, 0), ScaleRule.GIVEN)
    conversion = Conversion(
        scheme, all_ones((1, *codes.shape), real_type), real_type, device, None, None, scale_codes.view(1, -1, 1)
    )
    conversion.buffers.data.write(codes[None].to(device))
    return conversion.dequantize().codes[0].cpu()


@pytest.mark.parametrize("type_", ELEMENT_TYPES, ids=repr)
@pytest.mark.parametrize("real_type", [Type.F16, Type.BF16, Type.E4M3, Type.E5M2], ids=repr)
def test_every_narrow_value_encodes(real_type, type_, device):
    assert_encodes(every_code(real_type), real_type, type_, device)


@pytest.mark.parametrize("type_", ELEMENT_TYPES, ids=repr)
def test_f32_rounds_to_nearest_even_and_saturates(type_, device):
    assert_encodes(codes_of(around_every_tie(type_), Type.F32), Type.F32, type_, device)


@pytest.mark.parametrize("scale_type", [Type.E4M3, Type.E8M0], ids=repr)
@pytest.mark.parametrize("type_", ELEMENT_TYPES, ids=repr)
def test_every_element_decodes_under_every_scale(type_, scale_type, device):
    codes, scale_codes = every_code(type_).repeat(256, 1), every_code(scale_type)
    expected = values_of(codes, type_) * values_of(scale_codes, scale_type)[:, None]
    assert torch.equal(
        dequantized(codes, type_, scale_codes, scale_type, Type.F32, device), codes_of(expected, Type.F32)
    )


@pytest.mark.parametrize("real_type", [Type.F16, Type.BF16, Type.E4M3, Type.E5M2], ids=repr)
def test_results_round_to_nearest_even(real_type, device):
    values = around_every_tie(real_type)
    ones = codes_of(np.ones((len(values), 1), dtype=np.float32), Type.E4M3)
    got = dequantized(ones, Type.E4M3, codes_of(values, Type.F32), Type.F32, real_type, device)
    assert torch.equal(got[:, 0], codes_of(values, real_type))


def test_e8m0_scales_round_up(device):
    powers = np.exp2(np.arange(-120, 119)).astype(np.float32)
    amax = np.concatenate([448 * powers, 449 * powers, 225 * powers, [0, 1e-45, np.inf, np.nan]]).astype(np.float32)
    scheme = Scheme(Type.E4M3, Type.E8M0, (1, 32))
    got = Conversion(scheme, codes_of(amax, Type.F32).view(1, -1, 1), Type.F32, device).quantize()
    expected = [*range(7, 246), *range(8, 247), *range(7, 246), 0, 0, 254, 255]
    assert got.scales.codes.flatten().tolist() == expected

"""smm_quantize() of a gated source, bit for bit against the reference quantiser of a SwiGLU in f64."""

import dataclasses
import itertools

import pytest
import torch
from support import binding, quantizing, storage
from support.binding import Activation, ScaleRule, Type
from support.formats import decode, encode
from support.quantizing import Buffers, Conversion, Layout
from support.schemes import NVFP4, SCHEMES, random_codes

from suite.test_quantize import assert_same_memory, unless_masked

GATED_SCHEMES = {name: SCHEMES[name] for name in ("nvfp4", "nvfp4_multiplier", "mxfp8")}
every_scheme = pytest.mark.parametrize("scheme", GATED_SCHEMES.values(), ids=GATED_SCHEMES)
every_type = pytest.mark.parametrize("real_type", [Type.BF16, Type.F16], ids=["bf16", "f16"])


def swiglu(gate, linear, real_type, error=0.0):
    gate, linear = (decode(half, real_type).double() for half in (gate, linear))
    return encode((torch.nn.functional.silu(gate) * linear * (1 + error)).float(), real_type)


def random_halves(shape, real_type):
    """No product lies so near a tie that the last bits of an exponential could decide its rounding."""
    gate = encode(3 * torch.randn(shape, generator=torch.Generator().manual_seed(1)), real_type)
    linear = random_codes(shape, real_type)
    is_clear = swiglu(gate, linear, real_type, -1e-5) == swiglu(gate, linear, real_type, 1e-5)
    return gate, linear * is_clear


def gated(scheme, gate, linear, real_type, device, layout=None, counts=None, sm_limit=0):
    conversion = Conversion(scheme, gate, real_type, device, layout, counts, sm_limit=sm_limit)
    both = unless_masked(torch.cat([gate, linear], 2), real_type, counts)
    conversion.real = storage.store(both.to(device), real_type, conversion.layout.real)
    desc = conversion.desc
    desc.real.group_stride, desc.real.row_stride, desc.real.column_stride = conversion.real.strides
    desc.activation, desc.compute_global_scale = Activation.SWIGLU, False
    return conversion


def check(scheme, shape, real_type, device, layout, counts=None, sm_limit=0):
    """Compares all memory, guards and padding included."""
    halves = random_halves(shape, real_type)
    values = decode(swiglu(*halves, real_type), real_type).float()
    codes, scales = quantizing.reference_quantize(values, scheme)
    codes, scales = unless_masked(codes, scheme.type, counts), unless_masked(scales, scheme.scale_type, counts)
    conversion = gated(scheme, *halves, real_type, device, layout, counts, sm_limit)
    conversion.global_scale = quantizing.reference_global_scales(values, scheme).flatten().to(device)
    expected = Buffers(scheme, layout, shape, "cpu", codes, scales, padding=0)
    assert_same_memory(conversion.quantize(), expected, f"{shape} {layout} {counts=} {sm_limit=}")


@every_scheme
@every_type
def test_every_layout_of_scales(scheme, real_type, device):
    shapes = [(1, 1, scheme.block[1]), (2, 131, 96), (1, 9, 1056)]
    for shape, scales in itertools.product(shapes, ["128x4", "8x4", "packed", "transposed"]):
        check(scheme, shape, real_type, device, Layout(scales=scales))


@every_scheme
@every_type
def test_any_source_mask_and_limit(scheme, real_type, device):
    floored = dataclasses.replace(scheme, amax_floor=0.01)
    for real, sm_limit in [("packed", 0), ("padded", 1), ("odd", 3), ("sliced", 0), ("transposed", 1)]:
        for counts in (None, [37, 0, 70]):
            check(floored, (3, 70, 544), real_type, device, Layout(real, "padded", "128x4"), counts, sm_limit)


@every_scheme
def test_special_values_spoil_what_they_would_unfused(scheme, device):
    gate, linear = torch.zeros(2, 1, 6, 64)
    gate[0, :, 3] = torch.tensor([torch.nan, torch.inf, -torch.inf, 300, -200, 32])
    linear[0, :, 3] = 300  # The fourth product overflows f16.
    halves = [encode(half, Type.F16) for half in (gate, linear)]
    scheme = dataclasses.replace(scheme, global_value=2.0)
    expected = Conversion(scheme, swiglu(*halves, Type.F16), Type.F16, device).quantize()
    assert_same_memory(gated(scheme, *halves, Type.F16, device).quantize(), expected, scheme)


def test_what_cannot_be_gated_is_refused_by_name(device):
    def request(scheme=NVFP4, k=32, real_type=Type.BF16, layout=None, **fields):
        conversion = gated(scheme, *random_halves((1, 32, k), real_type), real_type, device, layout)
        for name, value in fields.items():
            setattr(conversion.desc, name, value)
        return conversion

    assert quantizing.query(request().desc, device).real_bytes == 32 * 64 * 2
    for words, conversion in {
        "real.type": request(real_type=Type.F32),
        "quantized must be": request(SCHEMES["mxfp4"]),
        "k must be a multiple": request(k=24),
        "quantized.row_order": request(layout=Layout(shuffled=True)),
        "rule": request(rule=ScaleRule.POW2),
        "compute_global_scale": request(compute_global_scale=True),
    }.items():
        with pytest.raises(binding.UnsupportedError, match=f"activation is set, so {words}"):
            conversion.quantize()
    for call in (request(activation=Activation.GEGLU).quantize, request().dequantize):
        with pytest.raises(binding.InvalidError, match="SwiGLU when quantising"):
            call()
    if device != "cpu":
        with pytest.raises(binding.UnsupportedError, match="aligned to 8 bytes"):
            request(layout=Layout(data="odd")).quantize()

"""`Quantized`, and the calls that make it and multiply by it."""

import copy
import pickle
from functools import partial

import pytest
import torch
from operands import BF16, F16, F32, FORMATS, assert_same_bits, check, check_groups, normal, offsets, scaled

import scalemm

# The RMS error of normal data is under 2^-4 / sqrt(3) with three bits of mantissa, and under 2^-2 / sqrt(3) with one.
RMS_ERRORS = {name: 0.145 if name.endswith("fp4") else 0.036 for name in FORMATS}


@pytest.fixture(params=FORMATS)
def format_(request):
    return request.param


def weight(device, shape, format_):
    w = scaled(device, shape, format_)
    global_scale = torch.rand(shape[:-2], device=device) + 0.5 if format_ == "nvfp4" else None
    packed = scalemm.pack_weight(w.data, w.scales, format=format_, global_scale=global_scale)
    return packed, w.values if global_scale is None else w.values * global_scale[..., None, None]


@pytest.mark.parametrize("shape", [(130, 200), (2, 40, 256)])
def test_round_trip(device, format_, shape):
    x = normal(device, *shape, dtype=F16)
    q = scalemm.quantize(x, format_)
    assert (q.shape, q.device, q.format) == (shape, x.device, format_)
    assert scalemm.dequantize(q).dtype == F16
    assert (scalemm.dequantize(q, F32) - x).norm() < RMS_ERRORS[format_] * x.float().norm()


def test_zeros_stay_zeros(device, format_):
    q = scalemm.quantize(torch.zeros(4, 128, dtype=BF16, device=device), format_)
    assert q.scales.float().isfinite().all()
    assert not scalemm.linear(normal(device, 2, 128), q).any()


def test_packing_keeps_the_values_and_aligns_rows(device, format_):
    packed, values = weight(device, (2, 130, 200), format_)
    assert packed.data.stride(-2) % 16 == 0
    torch.testing.assert_close(scalemm.dequantize(packed, F32).double(), values, rtol=2**-22, atol=0)


@pytest.mark.parametrize("shape", [(1, 64), (130, 200), (256, 256), (128, 8192), (2, 128, 512)])
def test_packing_its_own_parts_rebuilds_a_quantized_or_refuses(device, format_, shape):
    """At the last three sizes, tiled scales are as many as plain ones."""
    q = scalemm.quantize(normal(device, *shape) * normal(device, *shape[:-1], 1), format_)
    pack = partial(scalemm.pack_weight, q.data, q.scales.clone(), format=format_, global_scale=q.global_scale)
    if scalemm.FORMATS[format_].has_tiled_scales:
        with pytest.raises(ValueError, match="scales are tiled"):
            pack()
        again = scalemm.Quantized.from_parts(format_, q.parts())
    else:
        again = pack()
    assert_same_bits(scalemm.dequantize(again), scalemm.dequantize(q))


def test_a_quantisers_scales_are_refused_where_another_layout_is_read(device):
    w = normal(device, 128, 128)
    data, tiled = scalemm.mxfp4_quantize(w)
    _, plain = scalemm.mxfp4_quantize(w, sfLayout=scalemm.SfLayout.layout_linear)
    assert tiled.shape == plain.shape
    with pytest.raises(ValueError, match="made in the 128x4 layout"):
        scalemm.pack_weight(data, tiled, format="mxfp4")
    with pytest.raises(ValueError, match="made in the linear layout"):
        scalemm.scaled_mm(data, data.T, *[plain.view(torch.float8_e8m0fnu)] * 2, out_dtype=BF16)
    assert scalemm.pack_weight(data, plain, format="mxfp4").shape == w.shape


def test_parts_and_matrices(device, format_):
    q = scalemm.quantize(normal(device, 3, 20, 64), format_)
    values = scalemm.dequantize(q)
    assert_same_bits(scalemm.dequantize(scalemm.Quantized.from_parts(format_, q.parts())), values)
    for which in (1, -1, slice(1, 3)):
        assert_same_bits(scalemm.dequantize(q.matrices(which)), values[which])
    assert q.scales.dtype == getattr(torch, scalemm.FORMATS[format_].scale_dtype)


def test_checkpoint_variations(device):
    for format_, change in [
        ("mxfp4", lambda w: (w.data.view(2, 8, 4, 16), w.scales.view(torch.uint8))),
        ("fp8_row", lambda w: (w.data, w.scales[..., 0])),
        ("fp8_128x128", lambda w: (w.data, w.scales.to(BF16))),
    ]:
        w = scaled(device, (2, 8, 128), format_)
        w = w._replace(scales=w.scales.to(BF16).to(w.scales.dtype))
        plain = scalemm.dequantize(scalemm.pack_weight(*w.pair, format=format_))
        halved = scalemm.pack_weight(*change(w), format=format_, global_scale=0.5)
        assert_same_bits(2 * scalemm.dequantize(halved), plain)


@pytest.mark.parametrize(("m", "k", "dtype"), [(1, 256, BF16), (17, 200, F16), (140, 384, BF16)])
def test_linear(device, format_, m, k, dtype):
    x, bias = normal(device, m, k, dtype=dtype), normal(device, 136, dtype=dtype)
    packed, values = weight(device, (136, k), format_)
    out = scalemm.linear(x, packed, bias)
    assert out.dtype == dtype
    check(out, x, values, narrow=False, add=[bias])


@pytest.mark.parametrize("shape", [(9, 256), (2, 5, 256)])
def test_quantised_activations(device, format_, shape):
    x = scalemm.quantize(normal(device, *shape), format_)
    packed, values = weight(device, (64, 256), format_)
    check(scalemm.linear(x, packed, activation="swiglu"), scalemm.dequantize(x, F32), values, activation="swiglu")


def test_leading_axes_and_a_plain_weight(device):
    x, w = normal(device, 2, 3, 6, 32), normal(device, 24, 32)
    for view in (x, x[0, 0, 0], x[:, :, -1], x.transpose(0, 2), x[:0]):
        check(scalemm.linear(view, w), view, w, narrow=False)


@pytest.mark.parametrize("activation", [None, "swiglu_oss"])
def test_grouped_linear(device, format_, activation):
    rows = (1, 33, 0, 5)
    x, bias = normal(device, 44, 192), normal(device, 4, 144)
    packed, values = weight(device, (4, 144, 192), format_)
    out = scalemm.grouped_linear(x, packed, offsets(device, rows), bias, activation=activation)
    check_groups(out, x, values, rows, bias=bias, narrow=False, activation=activation)
    assert not out[sum(rows) :].any()


def test_copies_pickles_and_moves(device, format_):
    q = scalemm.quantize(normal(device, 20, 40), format_)
    for other in (copy.deepcopy(q), pickle.loads(pickle.dumps(q)), q.to("cpu").to(device)):
        assert other.data.stride() == q.data.stride()
        assert_same_bits(scalemm.dequantize(other), scalemm.dequantize(q))


def test_bad_input(device):
    x, w = normal(device, 4, 64), scaled(device, (8, 64), "nvfp4")
    packed = scalemm.pack_weight(*w.pair, format="nvfp4")
    for call, message in [
        (lambda: scalemm.quantize(x, "int4"), "format is 'int4' but must be one of 'fp8', .*'nvfp4'"),
        (lambda: scalemm.quantize(x[0], "fp8"), r"x has shape \(64,\) but must have 2 or 3 axes"),
        (lambda: scalemm.quantize(x[:, :63], "mxfp4"), "needs an even K"),
        (lambda: scalemm.quantize(x.double(), "fp8"), "x has dtype float64"),
        (lambda: scalemm.dequantize(x), "q is a Tensor but must be a Quantized"),
        (lambda: scalemm.pack_weight(w.data, w.scales[:, :2], format="nvfp4"), r"must have shape \(8, 4\)"),
        (lambda: scalemm.pack_weight(*w.pair, format="mxfp4"), "scales has dtype float8_e4m3fn"),
        (lambda: scalemm.pack_weight(*w.pair, format="nvfp4", global_scale=x[0]), "global_scale holds 64 values"),
        (lambda: scalemm.linear(x[:, :32], packed), "their K must agree: 32 and 64"),
        (lambda: scalemm.grouped_linear(x, packed, offsets(device, [4])), "weight has shape .* must have 3 axes"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_quantised_tensor_refuses_another_dtype(device):
    with pytest.raises(ValueError, match="must be a device"):
        scalemm.quantize(normal(device, 8, 32), "nvfp4").to(torch.float16)

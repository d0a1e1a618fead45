"""INT4 and INT8 weights, with and without zero points and an order of K, through the calls and the layers."""

import copy
import dataclasses
import io
import pickle

import pytest
import torch
from operands import BF16, F16, F32, assert_same_bits, check, check_groups, normal, offsets

import scalemm
from scalemm import nn

GROUPS = {"int4_1x32": 32, "int4_1x128": 128, "int4_row": 0, "int8_1x64": 64, "int8_row": 0}
every_format = pytest.mark.parametrize("format_", GROUPS)
with_and_without = pytest.mark.parametrize("zero_points", [False, True])


def weight(device, shape, format_, zero_points, dtype=F16, ordered=False):
    """A weight packed from random codes, and its values."""
    (*leading, k), half = shape, 8 if format_.startswith("int4") else 128
    grid = (*leading, -(-k // (GROUPS[format_] or k)))
    levels, zeros = (torch.randint(-half, half, each, dtype=torch.int8, device=device) for each in (shape, grid))
    scales = ((torch.rand(grid, device=device) + 0.25) / half).to(dtype)

    def spread(blocks):
        return blocks.double().repeat_interleave(GROUPS[format_] or k, -1)[..., :k]

    values, data = (levels - spread(zeros) * zero_points) * spread(scales), levels
    if half == 8:
        codes, zeros = (levels + 8).byte(), (zeros + 8).byte()
        data = codes[..., 0::2] | codes[..., 1::2] << 4
    packed = scalemm.pack_weight(data, scales, format=format_, zero_points=zeros if zero_points else None)
    if not ordered:
        return packed, values
    order = torch.rand(*shape[:-2], k, device=device).argsort()
    values = torch.empty_like(values).scatter_(-1, order[..., None, :].expand(shape), values)
    return dataclasses.replace(packed, k_order=order.int()), values


@every_format
@with_and_without
@pytest.mark.parametrize("dtype", [F16, BF16, F32])
def test_packing_keeps_values_and_scales(device, format_, zero_points, dtype):
    packed, values = weight(device, (2, 10, 200), format_, zero_points, dtype)
    assert packed.scales.dtype == (F32 if format_ == "int8_row" else dtype)
    again = scalemm.pack_weight(packed.data, packed.scales, format=format_, zero_points=packed.zero_points)
    for each in (packed, again, copy.deepcopy(packed), pickle.loads(pickle.dumps(packed)), packed.to("cpu").to(device)):
        assert torch.equal(scalemm.dequantize(each, F32), values.float())
    assert torch.equal(scalemm.dequantize(packed.matrices(1), F32), values[1].float())


@every_format
@pytest.mark.parametrize("dtype", [F16, BF16, F32])
def test_quantising_errs_by_half_a_step(device, format_, dtype):
    x = normal(device, 2, 9, 328, dtype=dtype) + 3
    errors = []
    for zero_points in (False, True):
        q = scalemm.quantize(x, format_, zero_points=zero_points)
        assert q.scales.dtype == (F32 if format_ == "int8_row" else F16 if dtype == F16 else BF16)
        steps = q.scales.float().repeat_interleave(GROUPS[format_] or 328, -1)[..., :328]
        errors.append((scalemm.dequantize(q, F32) - x).abs())
        # A scale that was rounded down clips the largest value by that much more.
        levels = 16 if format_.startswith("int4") else 256
        assert (errors[-1] <= steps * (0.501 + levels * torch.finfo(q.scales.dtype).eps / 2)).all()
    assert errors[1].norm() < 0.65 * errors[0].norm()


@every_format
@with_and_without
def test_products(device, format_, zero_points):
    for m, k, dtype, ordered in [(1, 512, BF16, False), (17, 200, F16, True), (140, 384, BF16, False)]:
        x, bias = normal(device, m, k, dtype=dtype), normal(device, 136, dtype=dtype)
        packed, values = weight(device, (136, k), format_, zero_points, ordered=ordered)
        check(scalemm.linear(x, packed, bias), x, values, narrow=False, add=[bias])
        assert torch.equal(scalemm.dequantize(packed, F32), values.float())
        rows, x = (1, m, 0, 5), normal(device, m + 9, k, dtype=dtype)
        packed, values = weight(device, (4, 48, k), format_, zero_points, ordered=ordered)
        check_groups(scalemm.grouped_linear(x, packed, offsets(device, rows)), x, values, rows, narrow=False)


@pytest.mark.parametrize("format_", ["int8_row", "int4_1x128"])
@pytest.mark.parametrize("input_format", ["int8_row", "int8", "fp8_row"])
def test_eight_bit_inputs(device, format_, input_format):
    packed, values = weight(device, (72, 640), format_, False)
    for m in (1, 70):
        x = normal(device, m, 640)
        held = scalemm.dequantize(scalemm.quantize(x, input_format), F32)
        check(scalemm.linear(x, packed, input_format=input_format, out_dtype=F32), held, values, narrow=False)


@pytest.mark.parametrize("ordered", [False, True])
def test_experts(device, ordered):
    (gate_up, first), (down, second) = (
        weight(device, (3, n, 128), "int4_1x32", True, F16, ordered) for n in (256, 128)
    )
    layer = nn.Experts(nn.GroupedLinear(gate_up, activation="swiglu"), nn.GroupedLinear(down))
    x, indices = normal(device, 6, 128) / 8, torch.arange(6, device=device)[:, None] % 3
    gate, up = (first[indices[:, 0]] @ x.double()[..., None]).chunk(2, 1)
    expected = (second[indices[:, 0]] @ (torch.nn.functional.silu(gate) * up))[..., 0]
    assert (layer(x, indices, torch.ones(6, 1, device=device)) - expected).norm() < 2**-7 * expected.norm()


def test_a_quantised_result(device):
    x, (packed, _) = normal(device, 5, 128), weight(device, (128, 128), "int4_1x32", True)
    apart = scalemm.quantize(scalemm.linear(x, packed, out_dtype=F32), "fp8_1x128")
    assert_same_bits(scalemm.linear(x, packed, out_format="fp8_1x128").data, apart.data)


@pytest.mark.parametrize("ordered", [False, True])
def test_a_layer_is_stored_traced_and_differentiated(device, ordered):
    packed, values = weight(device, (24, 128), "int4_1x32", True, ordered=ordered)
    layer, x = nn.Linear(packed), normal(device, 3, 128)
    expected = scalemm.linear(x, packed)
    other = nn.Linear(weight(device, (24, 128), "int4_1x32", True, ordered=ordered)[0]).bfloat16()
    other.load_state_dict(layer.state_dict())
    torch.export.save(torch.export.export(layer, (x,)), file := io.BytesIO())
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for each in (layer, other, pickle.loads(pickle.dumps(layer)), torch.export.load(file).module(), compiled):
        assert_same_bits(each(x), expected)
    assert torch.equal(layer.weight.float(), values.bfloat16().float())
    layer(x.requires_grad_()).sum().backward()
    assert (x.grad - values.sum(0)).norm() < 6e-3 * x.grad.double().norm()


def test_bad_input(device):
    x, (w, _) = normal(device, 4, 64), weight(device, (8, 64), "int4_1x32", True)
    symmetric = nn.Linear(dataclasses.replace(w, zero_points=None))

    def pack(data=w.data, scales=w.scales, zero_points=None):
        return scalemm.pack_weight(data, scales, format="int4_1x32", zero_points=zero_points)

    for call, message in [
        (lambda: pack(w.data.view(torch.int8)), "data has dtype int8 but must be uint8"),
        (lambda: pack(scales=w.scales.double()), "dtype of scales is 'float64'"),
        (lambda: pack(zero_points=w.zero_points.int()), "dtype of zero_points is 'int32'"),
        (lambda: pack(zero_points=w.zero_points[:, :1]), r"zero_points has shape \(8, 1\)"),
        (lambda: pack(zero_points=torch.full_like(w.zero_points, 8)), "zero_points is out of range"),
        (lambda: scalemm.quantize(x, "nvfp4", zero_points=True), "nvfp4 is no integer format"),
        (lambda: scalemm.linear(scalemm.quantize(x, "int8_row", zero_points=True), w), "must have no zero points"),
        (lambda: symmetric.load_state_dict(nn.Linear(w).state_dict(), strict=False), "zero_points must be in both"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()

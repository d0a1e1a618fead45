"""FlashInfer's FP8 GEMMs with f32 scales."""

import pytest
import torch
from operands import (
    BF16,
    F16,
    F32,
    Type,
    assert_same_bits,
    check,
    check_groups,
    check_masked,
    int32,
    normal,
    offsets,
    scaled,
    shuffle,
    values_of,
)

import scalemm


def in_mode(scales, mode):
    return scales if mode == "K" else scales.mT.contiguous()


def dense_operands(device, m, n, k):
    return scaled(device, (m, k), "fp8_1x128"), scaled(device, (n, k), "fp8_128x128")


@pytest.mark.parametrize("mode", ["K", "MN"])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 576, 576), (83, 200, 160), (4, 512, 512), (130, 256, 384)])
def test_groupwise(device, mode, m, n, k):
    a, b = dense_operands(device, m, n, k)
    for dtype in (None, F16, F32):
        out = scalemm.gemm_fp8_nt_groupwise(
            a.data, b.data, in_mode(a.scales, mode), in_mode(b.scales, mode), mode, out_dtype=dtype
        )
        assert out.dtype == (dtype or BF16)
        check(out, a.values, b.values)


@pytest.mark.parametrize("n", [512, 640])
def test_trtllm_scales_are_read_however_callers_pass_the_same_bytes(device, n):
    a, b = dense_operands(device, 4, n, 512)
    a_bytes = in_mode(a.scales, "MN")
    for a_scale, b_scale in [(a_bytes, b.scales), (a_bytes.T, b.scales.T)]:
        check(scalemm.gemm_fp8_nt_groupwise(a.data, b.data, a_scale, b_scale, backend="trtllm"), a.values, b.values)


def test_views_of_data_scales_and_output(device):
    a, b = dense_operands(device, 10, 256, 256)
    storage = torch.zeros(1 + b.data.numel(), dtype=torch.uint8, device=device).view(b.data.dtype)
    odd_b = storage[1:].view(256, 256).copy_(b.data)
    canvas = torch.full((256, 11), 7.0, dtype=F16, device=device)
    out = canvas[:, 1::2].T
    result = scalemm.gemm_fp8_nt_groupwise(
        a.data[::2], odd_b, a.scales[::2], in_mode(b.scales, "MN").T, "K", out=out, out_dtype=BF16
    )
    assert result is out
    check(out, a.values[::2], b.values)
    assert (canvas[:, ::2] == 7).all()


def test_expanded_scales_repeat(device):
    a, b = dense_operands(device, 5, 256, 384)
    half = torch.full((), 0.5, device=device)
    out = scalemm.gemm_fp8_nt_groupwise(a.data, b.data, half.expand(5, 3), half.expand(2, 3), "K")
    check(out, a.data.double() / 2, b.data.double() / 2)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 128, 128), (3, 0, 128), (3, 128, 0)])
def test_empty_axes(device, m, n, k):
    a, b = dense_operands(device, m, n, k)
    out = scalemm.gemm_fp8_nt_groupwise(a.data, b.data, a.scales, b.scales, "K")
    assert_same_bits(out, torch.zeros(m, n, dtype=BF16, device=device))


def test_blockscaled(device):
    a, b = scaled(device, (200, 384), "fp8_128x128", Type.E5M2), scaled(device, (256, 384), "fp8_128x128", Type.E5M2)
    out = scalemm.gemm_fp8_nt_blockscaled(a.data, b.data, in_mode(a.scales, "MN"), in_mode(b.scales, "MN"))
    check(out, a.values, b.values)


@pytest.mark.parametrize("m", [3, 7])
@pytest.mark.parametrize("weight_format", ["fp8_128x128", "fp8_1x128"])
def test_sm90_call_with_fp8_operands(device, m, weight_format):
    a, b = scaled(device, (m, 384), "fp8_1x128"), scaled(device, (192, 384), weight_format)
    padded = torch.nn.functional.pad(a.scales.T, (0, -m % 4)).contiguous()[:, :m]
    check(scalemm.fp8_blockscale_gemm_sm90(a.data, b.data, padded, b.scales), a.values, b.values)


def test_sm90_call_quantises_16_bit_operands(device):
    x, w = normal(device, 9, 256), normal(device, 192, 256)
    a, b = scalemm.quantize(x, "fp8_1x128"), scalemm.quantize(w, "fp8_128x128")
    values = values_of(a.data, a.scales, 1, 128), values_of(b.data, b.scales, 128, 128)
    check(scalemm.fp8_blockscale_gemm_sm90(x, w), *values)
    check(scalemm.fp8_blockscale_gemm_sm90(x, b.data, None, b.scales), *values)
    with pytest.raises(ValueError, match="input_scale is given but must be None"):
        scalemm.fp8_blockscale_gemm_sm90(x, w, a.scales)
    with pytest.raises(ValueError, match="weight_scale is None"):
        scalemm.fp8_blockscale_gemm_sm90(x, b.data)


@pytest.mark.parametrize("mode", ["K", "MN"])
@pytest.mark.parametrize("rows", [(1, 3, 129, 0, 33), (0, 16, 0, 24), (0, 0), (5,), (1, 0) * 512], ids=len)
def test_group_gemm(device, mode, rows):
    total, n, k = sum(rows), *((200, 256) if len(rows) < 9 else (16, 128))
    a, b = scaled(device, (total + 24, k), "fp8_1x128"), scaled(device, (len(rows), n, k), "fp8_128x128")
    args = a.data, b.data, in_mode(a.scales, mode), in_mode(b.scales, mode), offsets(device, rows)
    new = scalemm.group_gemm_fp8_nt_groupwise(*args, scale_major_mode=mode, out_dtype=F16)
    given = torch.full_like(new, 7, dtype=BF16)
    scalemm.group_gemm_fp8_nt_groupwise(*args, scale_major_mode=mode, out=given)
    for out, filler in ((new, 0), (given, 7)):
        if len(rows) < 9:
            check_groups(out, a.values, b.values, rows)
        else:
            check(out[:total, None], a.values[:total, None], b.values[::2])
        assert (out[total:] == filler).all()


def test_bad_offsets_on_the_host_are_an_error():
    a, b = scaled("cpu", (8, 128), "fp8_1x128"), scaled("cpu", (2, 128, 128), "fp8_128x128")
    out = torch.full((8, 128), 7, dtype=BF16)
    for bad in ([0, 5, 3], [-1, 2, 4], [0, 4, 9]):
        with pytest.raises(ValueError, match="m_indptr"):
            scalemm.group_gemm_fp8_nt_groupwise(a.data, b.data, a.scales, b.scales, int32("cpu", bad), out=out)
    assert (out == 7).all()


def test_group_deepgemm(device):
    a, b = scaled(device, (256, 256), "fp8_1x128"), scaled(device, (2, 128, 256), "fp8_128x128")
    indices = int32(device, [0] * 128 + [1] * 128)
    out = scalemm.group_deepgemm_fp8_nt_groupwise(a.data, b.data, a.scales, b.scales, indices)
    check_groups(out, a.values, b.values, (128, 128))


def test_batch_deepgemm(device):
    rows = (5, 0, 16)
    a, b = scaled(device, (3, 16, 256), "fp8_1x128"), scaled(device, (3, 128, 256), "fp8_128x128")
    args = a.data, b.data, a.scales, b.scales, int32(device, rows), 8
    out = torch.full_like(scalemm.batch_deepgemm_fp8_nt_groupwise(*args), 7)
    check_masked(scalemm.batch_deepgemm_fp8_nt_groupwise(*args, out=out), a.values, b.values, rows, 7)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("b_type", [Type.E4M3, Type.E5M2])
@pytest.mark.parametrize("a_type", [Type.E4M3, Type.E5M2])
def test_bmm(device, batch, a_type, b_type):
    a, b = scaled(device, (batch, 48, 64), "fp8", a_type), scaled(device, (batch, 80, 64), "fp8", b_type)
    shared = a.scales[0, 0, 0]
    out = scalemm.bmm_fp8(a.data, b.data.mT, shared, b.scales.flatten(), F16)
    check(out, a.data.double() * shared, b.values)


def test_grouped_mm(device):
    rows, alpha = (7, 0, 40), torch.tensor([0.3], device=device)
    a, b = scaled(device, (47, 96), "fp8").data, scaled(device, (3, 72, 96), "fp8", Type.E5M2).data
    out = scalemm.grouped_mm.grouped_mm_fp8(a, b, offsets(device, rows), alpha)
    check_groups(out, a, b, rows, alpha=alpha.expand(3))


def test_mm_fp8_with_plain_and_prepared_weights(device):
    a, b, alpha = (
        scaled(device, (5, 256), "fp8").data,
        scaled(device, (64, 256), "fp8").data,
        torch.ones((), device=device) / 3,
    )
    prepared = scalemm.prepare_low_latency_gemm_weights(b, {})
    assert_same_bits(prepared, shuffle(b).view(64, 2, 128).transpose(0, 1))
    for weights in (b, prepared, prepared.view(torch.uint8).contiguous().view(b.dtype)):
        check(scalemm.mm_fp8(a, weights, alpha), a, b, alpha=alpha)


def test_bmm_with_a_bias(device):
    a, bias, one = scaled(device, (2, 8, 32), "fp8").data, normal(device, 8), torch.ones((), device=device)
    check(scalemm.bmm_fp8(a, a.mT, one, one, BF16, bias=bias), a, a, add=[bias])


def test_batch_invariant_calls_give_a_row_the_same_bits(device):
    a, b = dense_operands(device, 70, 128, 2048)
    x, w, one = normal(device, 70, 2048), normal(device, 128, 2048), torch.ones((), device=device)
    (q, scales), (weights, weight_scales) = scalemm.mxfp8_quantize(x), scalemm.mxfp8_quantize(w)
    settings = {"backend": "auto", "batch_invariant": True}
    for call in [
        lambda m: scalemm.gemm_fp8_nt_groupwise(
            a.data[:m], b.data, a.scales[:m], b.scales, "K", out_dtype=F32, **settings
        ),
        lambda m: scalemm.bmm_fp8(a.data[None, :m], b.data.T[None], one, one, F32, **settings)[0],
        lambda m: scalemm.mm_bf16(x[:m], w.T, out_dtype=F32, **settings),
        lambda m: scalemm.mm_mxfp8(q[:m], weights.T, scales, weight_scales, out_dtype=F32, **settings),
    ]:
        assert_same_bits(call(1), call(70)[:1])


BAD_ARGUMENTS = [
    (lambda t: {"a": t["a"][:, :128]}, r"a has shape \(4, 128\) and b has shape \(256, 256\), but their K must agree"),
    (lambda t: {"a": t["a"][0]}, r"a has shape \(256,\) but must have 2 axes"),
    (lambda t: {"a": [1.0]}, "a is a list but must be"),
    (lambda t: {"b": None}, "b is None"),
    (lambda t: {"b": t["b"].to(BF16)}, "b has dtype bfloat16 but must be float8_e4m3fn or float8_e5m2"),
    (lambda t: {"a_scale": t["a_scale"][:3]}, r"a_scale has shape \(3, 2\) but must have shape \(4, 2\)"),
    (lambda t: {"a_scale": 1.0}, "a_scale must be a tensor"),
    (lambda t: {"b_scale": t["b_scale"].half()}, "b_scale has dtype float16 but must be float32"),
    (lambda t: {"b_scale": t["b_scale"].clone().requires_grad_()}, "requires grad"),
    (lambda t: {"scale_major_mode": "NM"}, "scale_major_mode is 'NM' but must be one of 'K', 'MN'"),
    (lambda t: {"scale_major_mode": None}, r"b_scale has shape \(2, 2\), which fits both layouts"),
    (lambda t: {"scale_major_mode": "MN"}, r"(?s)must have shape \(2, 4\).*scale_major_mode is 'MN'"),
    (lambda t: {"scale_granularity_mnk": (1, 128)}, r"scale_granularity_mnk is \(1, 128\)"),
    (lambda t: {"out": t["out"][:3]}, r"out has shape \(3, 256\) but must have shape \(4, 256\)"),
    (lambda t: {"out": t["out"].view(torch.int16)}, "out has dtype int16"),
    (lambda t: {"out": None, "out_dtype": torch.int32}, "out_dtype is 'int32'"),
    (lambda t: {"a": t["out"].view(t["a"].dtype)[:, :256]}, r"out \(at 0x\w+\) overlaps a "),
    (
        lambda t: {name: t[name][:1].expand(2**31, -1) for name in ("a", "a_scale", "out")},
        "m is 2147483648",
    ),
]


@pytest.mark.parametrize(("change", "message"), BAD_ARGUMENTS, ids=[message for _, message in BAD_ARGUMENTS])
def test_bad_input_is_named_and_leaves_the_output_alone(device, change, message):
    a, b = dense_operands(device, 4, 256, 256)
    out = torch.full((4, 256), 7, dtype=BF16, device=device)
    good = {"a": a.data, "b": b.data, "a_scale": a.scales, "b_scale": b.scales, "scale_major_mode": "K", "out": out}
    with pytest.raises(ValueError, match=message):
        scalemm.gemm_fp8_nt_groupwise(**good | change(good))
    assert (out == 7).all()


def test_bad_counts_are_named(device):
    a, b = scaled(device, (8, 128), "fp8_1x128"), scaled(device, (2, 128, 128), "fp8_128x128")
    for counts, message in [
        (int32(device, [0, 8]), r"m_indptr has shape \(2,\) but must have shape \(3,\)"),
        (int32(device, [0, 4, 8]).long(), "m_indptr has dtype int64 but must be int32"),
        (int32(device, range(6))[::2], "m_indptr has stride 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            scalemm.group_gemm_fp8_nt_groupwise(a.data, b.data, a.scales, b.scales, counts)


@pytest.mark.gpu
def test_operands_on_two_devices_are_refused():
    a, b = dense_operands("cuda", 4, 256, 256)
    with pytest.raises(ValueError, match=r"b_scale is on cpu but must be on the device of a \(cuda:0\)"):
        scalemm.gemm_fp8_nt_groupwise(a.data, b.data, a.scales, b.scales.cpu(), "K")

"""FlashInfer's GEMMs on NVFP4, MXFP4 and MXFP8."""

import io
import itertools
import sys
import types

import pytest
import torch
from operands import (
    BF16,
    F16,
    Type,
    check,
    check_groups,
    check_masked,
    int32,
    normal,
    offsets,
    scaled,
    shuffle,
    store,
    tile,
)
from support.hopper_layouts import packs as packs

import scalemm
from scalemm.cute_dsl.blockscaled_gemm import Sm100BlockScaledPersistentDenseGemmKernel, create_scale_factor_tensor
from scalemm.cute_dsl.utils import get_cutlass_dtype, is_cute_dsl_available

ELEMENTS = {"float4_e2m1fn": Type.E2M1, "float8_e4m3fn": Type.E4M3, "float8_e5m2": Type.E5M2}
MASKED_FORMATS = [
    ("float4_e2m1fn", "float8_e4m3fn", 16),
    ("float4_e2m1fn", "float8_e8m0fnu", 16),
    ("float4_e2m1fn", "float8_e8m0fnu", 32),
    ("float8_e4m3fn", "float8_e8m0fnu", 32),
    ("float8_e5m2", "float8_e8m0fnu", 32),
]
MASKED_OUTPUTS = ["float16", "bfloat16", "float32", "float8_e4m3fn", "float8_e5m2"]


@pytest.mark.parametrize(("backend", "tile_rows"), [("auto", 128), ("trtllm", 128), ("trtllm", 8)])
@pytest.mark.parametrize("format_", ["nvfp4", "mxfp4", "mxfp8"])
@pytest.mark.parametrize("m", [7, 130])
def test_dense(device, format_, m, backend, tile_rows):
    a, b = scaled(device, (m, 160), format_), scaled(device, (160, 160), format_)
    b_data, b_scales = map(shuffle, b.pair) if backend == "trtllm" else b.pair
    args = a.data, b_data.T, tile(a.scales, tile_rows)
    settings = {"use_8x4_sf_layout": tile_rows == 8, "backend": backend}
    if format_ == "mxfp8":
        check(scalemm.mm_mxfp8(*args, tile(b_scales), **settings), a.values, b.values)
        return
    alpha, is_nvfp4 = torch.tensor(-0.3, device=device), format_ == "nvfp4"
    out = scalemm.mm_fp4(
        *args, tile(b_scales).view(256, -1).T, alpha, F16, None, 16 if is_nvfp4 else 32, use_nvfp4=is_nvfp4, **settings
    )
    check(out, a.values, b.values, narrow=not is_nvfp4, alpha=alpha)


def test_typed_fp4_and_a_plain_alpha(device):
    a = scaled(device, (16, 64), "nvfp4")
    data, scales = a.data.view(torch.float4_e2m1fn_x2), tile(a.scales).view(torch.float8_e4m3fn)
    check(scalemm.mm_fp4(data, data.T, scales, scales, 0.5), a.values / 2, a.values, narrow=False)


def test_a_row_major_fp4_weight_and_an_alpha_for_each_row(device):
    a, b = scaled(device, (5, 64), "nvfp4"), scaled(device, (24, 64), "nvfp4")
    alpha = torch.randn(5, device=device)
    out = scalemm.mm_fp4(a.data, b.data.T.contiguous(), tile(a.scales), tile(b.scales), alpha, backend="any new one")
    check(out, a.values, b.values, alpha=alpha[:, None], narrow=False)


@pytest.mark.parametrize(("a_format", "b_format"), [("nvfp4",) * 2, ("mxfp4",) * 2, ("mxfp8", "mxfp4"), ("mxfp8",) * 2])
def test_tgv_and_the_mixed_product(device, a_format, b_format):
    a, b, bias = scaled(device, (5, 128), a_format), scaled(device, (24, 128), b_format), normal(device, 24, dtype=F16)
    scales = [tile(each.scales).view(each.scales.dtype) for each in (a, b)]
    out = scalemm.tgv_gemm_sm100(a.data, b.data.T, bias, False, None, *scales)
    assert out.dtype == F16
    check(out, a.values, b.values, add=[bias])
    if a_format != b_format:
        check(scalemm.mm_mxfp8_mxfp4(a.data, b.data.T, *scales, 2.0), 2 * a.values, b.values)


def test_16_bit_rows_by_fp4_weights(device):
    x, b, alpha = normal(device, 5, 96), scaled(device, (136, 96), "nvfp4"), torch.tensor([0.3], device=device)
    prepared = scalemm.prepare_bf16_fp4_weights(b.data, tile(b.scales), alpha, backend="cute-dsl")
    check(scalemm.mm_bf16_fp4(x, *prepared, backend="cute-dsl"), x, b.values, alpha=alpha, narrow=False)


def prepared_weight(device, backend="cute-dsl"):
    b, alpha = scaled(device, (192, 256), "nvfp4"), torch.tensor([0.3], device=device)
    return b, scalemm.prepare_bf16_fp4_weights(b.data, tile(b.scales), alpha, backend=backend)


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("rows", [1, 200])
def test_prepared_weights_are_packed_and_are_still_tensors(packs, rows, dtype):
    x, (b, prepared) = normal(packs, rows, 256, dtype=dtype), prepared_weight(packs)
    assert (prepared[0].ndim, prepared[1].numel()) == (1, 0)
    layer = torch.nn.ParameterList(torch.nn.Parameter(part, requires_grad=False) for part in prepared)
    torch.save(layer.state_dict(), file := io.BytesIO())
    stored = torch.load(io.BytesIO(file.getvalue())).values()
    compiled = torch.compile(scalemm.mm_bf16_fp4, fullgraph=True, backend="aot_eager", dynamic=True)
    for out in (scalemm.mm_bf16_fp4(x, *layer), scalemm.mm_bf16_fp4(x, *stored), compiled(x, *prepared)):
        check(out, x, b.values, alpha=prepared[2], narrow=False)


def test_the_back_end_that_needs_no_preparation_gets_none(packs):
    b, prepared = prepared_weight(packs, "cute-dsl-native")
    assert prepared[0] is b.data


def test_a_prepared_weight_is_never_misread(packs):
    x, (b, (data, label, _)) = normal(packs, 3, 256), prepared_weight(packs)
    older = label.new_empty(label.shape[0], 0, label.shape[2] - 1, *label.shape[3:])
    for args, message in [
        ((x, data, older), "prepared by another version of scalemm"),
        ((x, data, tile(b.scales)), "b is packed, so b_descale must be"),
        ((x, b.data, label), "b has shape"),
        ((x, data[: len(data) // 2], label), r"\bb "),
        ((x[:, :128], data, label), "K must agree: 128 and 256"),
    ]:
        with pytest.raises(ValueError, match=message):
            scalemm.mm_bf16_fp4(*args)
    with pytest.raises(ValueError, match="already prepared"):
        scalemm.prepare_bf16_fp4_weights(data, label)


@pytest.mark.parametrize("format_", ["nvfp4", "mxfp4", "mxfp8"])
def test_grouped_mm(device, format_):
    rows = (5, 0, 129, 3)
    a, b = scaled(device, (sum(rows), 128), format_), scaled(device, (4, 72, 128), format_)
    call = scalemm.grouped_mm.grouped_mm_mxfp8 if format_ == "mxfp8" else scalemm.grouped_mm.grouped_mm_fp4
    rest = tile(b.scales).view(4, 128, -1), offsets(device, rows)
    settings = {"block_size": 32} if format_ == "mxfp4" else {}
    check_groups(call(a.data, b.data, tile(a.scales), *rest, **settings), a.values, b.values, rows)
    padded_for_each_group = torch.cat([tile(part) for part in a.scales.split(rows) if len(part)]).view(512, -1)
    with pytest.raises(ValueError, match="must tile 137 rows as one matrix"):
        call(a.data, b.data, padded_for_each_group, *rest, **settings)


def test_the_types_of_an_installed_cute_are_given_and_taken(monkeypatch):
    cutlass = types.SimpleNamespace(
        **{name: type(name, (), {}) for name in ("Float4E2M1FN", "Float8E4M3FN", "BFloat16")}
    )
    monkeypatch.setitem(sys.modules, "cutlass", cutlass)
    fp4, fp8, bf16 = map(get_cutlass_dtype, ("float4_e2m1fn", "float8_e4m3fn", "bfloat16"))
    assert (fp4, fp8, bf16) == tuple(vars(cutlass).values())
    sizes = (128, 128), (1, 1), 8, 8, 64, 1
    assert Sm100BlockScaledPersistentDenseGemmKernel.can_implement(fp4, fp8, 16, bf16, *sizes, "k", "k", "n")
    assert create_scale_factor_tensor(1, 8, 64, 16, fp8, "cpu")[2].dtype == torch.float8_e4m3fn


def test_bmm_mxfp8(device):
    a, b = scaled(device, (3, 20, 96), "mxfp8", Type.E5M2), scaled(device, (3, 136, 96), "mxfp8")
    check(scalemm.bmm_mxfp8(a.data, b.data.mT, tile(a.scales), tile(b.scales), BF16), a.values, b.values)


def tile_per_group(scales, rows):
    """Padding is NaN, which must not reach a result."""
    ends = [0, *itertools.accumulate(rows)]
    starts = [(end + 127 * group) // 128 * 128 for group, end in enumerate(ends)]
    padded = torch.full((starts[-1], scales.shape[1]), 0xFF, dtype=torch.uint8, device=scales.device)
    for start, part in zip(starts, scales.view(torch.uint8).split(rows), strict=False):
        padded[start : start + len(part)] = part
    return tile(padded).view(starts[-1], -1)


@pytest.mark.parametrize("rows", [(4, 256, 0, 40), (1, 33, 5)])
@pytest.mark.parametrize(("a_format", "b_format"), [("nvfp4", "nvfp4"), ("mxfp8", "mxfp4")])
def test_offset_groups(device, rows, a_format, b_format):
    a, b = scaled(device, (sum(rows), 256), a_format), scaled(device, (len(rows), 136, 256), b_format)
    args = (
        a.data,
        b.data,
        tile_per_group(a.scales, rows),
        tile(b.scales).view(len(rows), 256, -1),
        offsets(device, rows),
    )
    alpha = torch.randn(len(rows), device=device) if a_format == "nvfp4" else None
    if alpha is None:
        out = scalemm.group_gemm_mxfp8_mxfp4_nt_groupwise(*args)
    else:
        out = scalemm.group_gemm_nvfp4_nt_groupwise(*args, alpha)
    check_groups(out, a.values, b.values, rows, alpha=alpha, narrow=alpha is None)


def integer_operand(device, groups, rows, k, format_):
    ab_dtype, sf_dtype, block = format_
    integers = torch.randint(-2, 2, (groups, rows, k), device=device, dtype=torch.float32)
    spread, _, scales = create_scale_factor_tensor(groups, rows, k, block, get_cutlass_dtype(sf_dtype), device)
    return (store(integers, ELEMENTS[ab_dtype]).permute(1, 2, 0), scales), (integers * spread.permute(2, 0, 1)).double()


def check_masked_as_the_peer_does(device, format_, groups, m, n, k):
    (lhs, a), (rhs, b) = (integer_operand(device, groups, rows, k, format_) for rows in (m, n))
    exact = (a @ b.mT).float()
    masks = torch.randint(0, m, (groups,), device=device, dtype=torch.int32)
    valid = (torch.arange(m, device=device) < masks[:, None])[..., None]
    names = dict(zip(("ab_dtype", "sf_dtype", "sf_vec_size"), format_, strict=True))
    alphas = None, torch.randn(groups, device=device)
    for c_dtype, sm_count, alpha in itertools.product(MASKED_OUTPUTS, (132, None), alphas):
        dtype = getattr(torch, c_dtype)
        out = torch.full((groups, m, n), 7.0, device=device).to(dtype).permute(1, 2, 0)
        settings = {"c_dtype": c_dtype, "sm_count": sm_count, "alpha": alpha, "alpha_dtype": "float32"}
        assert scalemm.grouped_gemm_nt_masked(lhs, rhs, out, masks, **names, **settings) is out
        largest = torch.finfo(dtype).max
        expected = (exact if alpha is None else exact * alpha[:, None, None]).clamp(-largest, largest)
        expected = torch.where(valid, expected, 7).to(dtype).float()
        torch.testing.assert_close(
            out.permute(2, 0, 1).float(), expected, atol=0.1, rtol=0.01, msg=lambda text, s=settings: f"{s}: {text}"
        )


@pytest.mark.parametrize("format_", MASKED_FORMATS, ids=str)
def test_masked(device, format_):
    check_masked_as_the_peer_does(device, format_, 3, 40, 136, 544)


@pytest.mark.gpu
@pytest.mark.parametrize("format_", MASKED_FORMATS, ids=str)
@pytest.mark.parametrize(("k", "n"), [(7168, 4096), (2048, 7168)])
@pytest.mark.parametrize(("groups", "m"), [(1, 1024), (2, 512), (4, 256)])
def test_masked_on_the_grid_of_the_peer(format_, groups, m, k, n):
    check_masked_as_the_peer_does("cuda", format_, groups, m, n, k)


def test_masked_on_the_grouped_quantiser(device):
    rows, global_scales = (2, 3, 0, 0, 1), 100 + 50 * torch.rand(5, device=device)
    x, masks = torch.randn(5, 8, 128, device=device, dtype=BF16), int32(device, rows)
    lhs = scalemm.scaled_fp4_grouped_quantize(x, masks, global_scales)
    one_by_one = [scalemm.nvfp4_quantize(*each) for each in zip(x, global_scales, strict=True)]
    a = torch.stack([scalemm.nvfp4_dequantize(*each, None) for each in one_by_one])
    rhs, b = integer_operand(device, 5, 64, 128, MASKED_FORMATS[0])
    out = torch.full((5, 8, 64), 7, dtype=BF16, device=device)
    names = {"ab_dtype": "float4_e2m1fn", "sf_dtype": "float8_e4m3fn", "c_dtype": "bfloat16", "sf_vec_size": 16}
    scalemm.grouped_gemm_nt_masked(lhs, rhs, out.permute(1, 2, 0), masks, **names)
    check_masked(out, a, b, rows, 7, narrow=False)


def test_can_implement():
    def can(format_, a_major="k"):
        sizes = (128, 128), (1, 1), 1024, 4096, 7168, 1
        return Sm100BlockScaledPersistentDenseGemmKernel.can_implement(*format_, "float16", *sizes, a_major, "k", "n")

    assert is_cute_dsl_available()
    assert all(map(can, MASKED_FORMATS))
    assert not can(("float8_e4m3fn", "float8_e4m3fn", 16))
    assert not can(MASKED_FORMATS[0], "m")


def test_bad_dense_input(device):
    a = scaled(device, (8, 128), "nvfp4")
    good = {"a": a.data, "b": a.data.T, "a_descale": tile(a.scales), "b_descale": tile(a.scales)}
    for change, message in [
        ({"a_descale": a.scales}, "a_descale holds 64 bytes but the 128x4 layout needs 1024"),
        ({"b_descale": tile(a.scales).repeat(2)[::2]}, "b_descale has shape .* without gaps"),
        ({"block_size": 32}, "block_size is 32 but must be 16 with use_nvfp4=True"),
        ({"alpha": torch.ones(2, device=device)}, r"alpha has shape \(2,\)"),
        ({"out": torch.empty(8, 8, dtype=F16, device=device), "out_dtype": BF16}, "out has dtype torch.float16"),
    ]:
        with pytest.raises(ValueError, match=message):
            scalemm.mm_fp4(**good | change)
    x = scaled(device, (128, 128), "mxfp8")
    with pytest.raises(ValueError, match=r"a_descale has shape \(128, 4\) but must be a flat buffer"):
        scalemm.mm_mxfp8(x.data, x.data.T, x.scales, tile(x.scales))


def test_bad_masked_input(device):
    lhs, _ = integer_operand(device, 2, 8, 128, MASKED_FORMATS[0])
    out = torch.empty(2, 8, 8, dtype=F16, device=device).permute(1, 2, 0)
    good = {"lhs": lhs, "rhs": lhs, "out": out, "masked_m": int32(device, [1, 2])}
    good |= {"ab_dtype": "float4_e2m1fn", "sf_dtype": "float8_e4m3fn", "c_dtype": "float16", "sf_vec_size": 16}
    for change, message in [
        ({"sf_vec_size": 32}, "do not go together"),
        ({"c_dtype": "bfloat16"}, "out has dtype float16 but must be bfloat16"),
        ({"out": out.permute(2, 0, 1)}, r"out has shape \(2, 8, 8\) but must have shape \(8, 8, 2\)"),
        ({"rhs": (lhs[0], lhs[1].contiguous())}, r"rhs\[1\] has shape .* but must have shape .* and strides"),
        ({"sm_count": 0}, "sm_count is 0"),
        ({"tile": 1}, "tile is not an argument"),
    ]:
        with pytest.raises(ValueError, match=message):
            scalemm.grouped_gemm_nt_masked(**good | change)
    for name in ("dst_signals", "activation_type", "a_per_token_scale"):
        with pytest.raises(NotImplementedError, match=f"{name} must be None"):
            scalemm.grouped_gemm_nt_masked(**good, **{name: good["masked_m"]})

"""`scalemm.deep_gemm`, called as code written for DeepGEMM calls it."""

import os
import re

import pytest
import torch
from operands import (
    BF16,
    E4M3,
    F32,
    Type,
    assert_same_bits,
    check,
    check_masked,
    int32,
    normal,
    scaled,
    store,
    values_of,
)

import scalemm
from scalemm import deep_gemm


@pytest.fixture(params=["fp8", "bf16"])
def kind(request):
    return request.param


def operand(kind, device, shape, format_):
    """What the call takes, and its values."""
    if kind == "bf16":
        x = normal(device, *shape)
        return x, x
    x = scaled(device, shape, format_)
    return (x.data, deep_gemm.get_mn_major_tma_aligned_tensor(x.scales)), x.values


def transposed(x):
    return tuple(map(transposed, x)) if isinstance(x, tuple) else x.mT.contiguous()


def sevens(device, *shape, dtype=BF16):
    return torch.full(shape, 7, dtype=dtype, device=device)


@pytest.mark.parametrize("layout", ["nt", "nn", "tn", "tt"])
def test_dense(device, kind, layout):
    a, a_values = operand(kind, device, (37, 320), "fp8_1x128")
    b, b_values = operand(kind, device, (200, 320), "fp8_128x128")
    d = sevens(device, 37, 200)
    gemm = getattr(deep_gemm, f"{kind}_gemm_{layout}")
    assert gemm(transposed(a) if layout[0] == "t" else a, transposed(b) if layout[1] == "n" else b, d) is None
    check(d, a_values, b_values, narrow=kind == "fp8")


@pytest.mark.parametrize("recipe", [{"recipe": (1, 1, 128)}, {"recipe_a": (1, 128), "recipe_b": (1, 128)}])
@pytest.mark.parametrize("k", [0, 256])
def test_accumulating_recipe(device, recipe, k):
    a, b = scaled(device, (70, k), "fp8_1x128"), scaled(device, (136, k), "fp8_1x128")
    c = normal(device, 70, 136, dtype=F32)
    d = c.clone()
    deep_gemm.fp8_gemm_nt(a.pair, b.pair, d, c=d, **recipe)
    check(d, a.values, b.values, add=[c])


@pytest.mark.parametrize("use_psum_layout", [False, True])
@pytest.mark.parametrize("ensure_zero_padding", [False, True])
def test_contiguous(device, kind, use_psum_layout, ensure_zero_padding):
    spans = [(0, 100), (128, 128), (128, 300)]
    a, a_values = operand(kind, device, (512, 256), "fp8_1x128")
    b, b_values = operand(kind, device, (3, 128, 256), "fp8_128x128")
    owners = torch.full((512,), -1, dtype=torch.int32, device=device)
    for group, (start, end) in enumerate(spans):
        owners[start:end] = group
    layout = int32(device, [end for _, end in spans]) if use_psum_layout else owners
    d = sevens(device, 512, 128)
    gemm = getattr(deep_gemm, f"m_grouped_{kind}_gemm_nt_contiguous")
    gemm(a, b, d, layout, use_psum_layout=use_psum_layout, ensure_zero_padding=ensure_zero_padding)
    for group, (start, end) in enumerate(spans):
        check(d[start:end], a_values[start:end], b_values[group], narrow=kind == "fp8")
    assert (d[:384][owners[:384] < 0] == (7 if use_psum_layout and not ensure_zero_padding else 0)).all()
    assert (d[384:] == 7).all()


def test_masked(device, kind):
    rows = (2, 32, 0, 17)
    a, a_values = operand(kind, device, (4, 32, 256), "fp8_1x128")
    b, b_values = operand(kind, device, (4, 192, 256), "fp8_128x128")
    d = sevens(device, 4, 32, 192)
    getattr(deep_gemm, f"m_grouped_{kind}_gemm_nt_masked")(a, b, d, int32(device, rows), 16)
    check_masked(d, a_values, b_values, rows, 7, narrow=kind == "fp8")


@pytest.mark.parametrize("form", ["fp8_gemm_nt", "fp8_gemm_tn", "bf16_gemm_tn"])
def test_k_grouped(device, form):
    kind, ks = form.split("_")[0], [256, 0, 128]
    (a, a_values), (b, b_values) = (operand(kind, device, (rows, 384), "fp8_1x128") for rows in (72, 136))
    if form.endswith("nt"):
        a, b = (
            (torch.cat([part.flatten() for part in data.view(torch.uint8).split(ks, 1)]).view(E4M3), scales)
            for data, scales in (a, b)
        )
    else:
        a, b = transposed(a), transposed(b)
    c = normal(device, 3, 72, 136, dtype=F32)
    d = c.clone()
    getattr(deep_gemm, f"k_grouped_{form}_contiguous")(a, b, d, ks, int32(device, ks), d)
    for group, parts in enumerate(zip(a_values.split(ks, 1), b_values.split(ks, 1), strict=True)):
        check(d[group], *parts, narrow=kind == "fp8", add=[c[group]])


def test_older_argument_names(device):
    a, b = scaled(device, (128, 128), "fp8_1x128"), scaled(device, (1, 128, 128), "fp8_128x128")
    d = sevens(device, 128, 128)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a.pair, b.pair, d, m_indices=int32(device, [0] * 128))
    check(d, a.values, b.values[0])
    d = sevens(device, 1, 128, 128, dtype=F32)
    deep_gemm.k_grouped_fp8_gemm_nt_contiguous(a.pair, a.pair, d, ks=[128], ks_tensor=int32(device, [128]))
    check(d[0], a.values, a.values)
    x = normal(device, 128, 128)
    deep_gemm.k_grouped_bf16_gemm_tn_contiguous(x, x, d, ks=[128], ks_tensor=int32(device, [128]))
    check(d[0], x.T, x.T, narrow=False)


def test_fp4_weights_under_the_newer_names(device):
    a, b = scaled(device, (37, 256), "mxfp8"), scaled(device, (72, 256), "mxfp4")
    d = sevens(device, 37, 72)
    pairs = (a.data, a.scales.float()), (b.data.view(torch.int8), b.scales.float())
    deep_gemm.fp8_fp4_gemm_nt(*pairs, d, recipe=(1, 1, 32))
    check(d, a.values, b.values)


@pytest.mark.parametrize("gran_k", [32, 128])
@pytest.mark.parametrize("b_is_mn_major", [False, True])
def test_packed_scales_fp4_and_alpha(device, gran_k, b_is_mn_major):
    x, w = normal(device, 37, 384) * torch.logspace(-2, 2, 384, device=device), normal(device, 72, 384)
    a, b = deep_gemm.per_token_cast_to_fp8(x, True, gran_k, True), deep_gemm.per_token_cast_to_fp4(w, True, gran_k)
    values = deep_gemm.cast_back_from_fp8(*a, gran_k, True), deep_gemm.cast_back_from_fp4(*b, gran_k)
    torch.testing.assert_close(values[0], x, rtol=2**-4, atol=1e-3)
    b_data = deep_gemm.transpose_packed_fp4(b[0]).T if b_is_mn_major else b[0]
    d, b = sevens(device, 37, 72), (b_data, deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor(b[1]))
    deep_gemm.fp8_fp4_gemm_nt(a, b, d, recipe=None if gran_k == 128 else (1, 1, 32), alpha=-0.5)
    check(d, *values, alpha=torch.tensor(-0.5, device=device))


def test_the_fp4_cast_follows_its_formula(device):
    x = normal("cpu", 9, 80)
    scales = torch.nn.functional.max_pool1d(x.float().abs(), 32, ceil_mode=True) / 6
    codes = store(x * (1 / scales).repeat_interleave(32, 1)[:, :80], Type.E2M1)
    data, found = deep_gemm.per_token_cast_to_fp4(x.to(device), False, 32)
    nibbles = torch.stack([data & 15, data >> 4 & 15])
    assert data.dtype == torch.int8
    assert (nibbles != 8).all()
    assert_same_bits(found.cpu(), scales)
    assert torch.equal(values_of(data.cpu().view(torch.uint8), scales, 1, 32), values_of(codes, scales, 1, 32))


@pytest.mark.parametrize("dims", [(0,), (1,), (0, 2), ()])
def test_the_cast_along_chosen_axes(device, dims):
    x = normal("cpu", 3, 20, 5)
    scales = x.float().abs().amax([axis for axis in range(3) if axis not in dims], keepdim=True) / 448
    data, found = deep_gemm.per_custom_dims_cast_to_fp8(x.to(device), dims, False)
    assert_same_bits(found.cpu(), scales.squeeze())
    assert_same_bits(data.cpu(), (x * (1 / scales)).to(E4M3))


def test_powers_of_two(device):
    raised = deep_gemm.ceil_to_ue8m0(torch.tensor([0, -1, 1 + 2**-23, 3e38], device=device))
    assert raised.tolist() == [2**-126, 1, 2, 2**127]
    assert_same_bits(deep_gemm.unpack_ue8m0_from_int(deep_gemm.pack_ue8m0_to_int(raised)), raised)


@pytest.mark.parametrize(("form", "gran_k"), [("fp8_gemm_tn", 128), ("fp8_gemm_tn", 32), ("fp4_gemm_nt", 32)])
@pytest.mark.parametrize("use_psum_layout", [False, True])
def test_k_grouped_with_ends_and_packed_scales(device, form, gran_k, use_psum_layout):
    ks, x = [256, 0, 128], normal(device, 40, 384) * torch.logspace(-1, 1, 384, device=device)
    x[:, 250:256] = x[:, 300:] = 0
    counts = int32(device, [250, 256, 300] if use_psum_layout else ks)
    data, scales = getattr(deep_gemm, f"per_token_cast_to_{form[:3]}")(x, True, gran_k)
    values = getattr(deep_gemm, f"cast_back_from_{form[:3]}")(data, scales, gran_k)
    pack = deep_gemm.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor
    data, words = data.T if form.endswith("tn") else data, pack(scales.T, counts, None, gran_k, 128, use_psum_layout)
    d, host_ks = sevens(device, 3, 40, 40, dtype=F32), None if use_psum_layout and gran_k == 32 else ks
    gemm = getattr(deep_gemm, f"k_grouped_{form}_contiguous")
    gemm((data, scales.T), (data, words), d, host_ks, counts, None, (1, 1, gran_k), use_psum_layout=use_psum_layout)
    for group, part in enumerate(values.split(ks, 1)):
        check(d[group], part, part)


@pytest.mark.parametrize("expr", ["bmk,bnk->mn", "bhr,hdr->bhd", "bhd,hdr->bhr", "bhd,bhr->hdr"])
def test_einsum(device, expr):
    sizes = {"b": 5, "m": 7, "n": 9, "k": 16, "h": 2, "r": 136, "d": 144}
    a, b, c = (
        torch.randint(-3, 4, [sizes[axis] for axis in axes], device=device).float() for axes in re.split(",|->", expr)
    )
    d = c.clone()
    deep_gemm.einsum(expr, a.to(BF16), b.to(BF16), d, d)
    assert torch.equal(d, torch.einsum(expr, a, b) + c)
    if expr.startswith("bh") and not expr.endswith("hdr"):
        b_scales = torch.randint(1, 3, (2, 2, 2), device=device).float()
        a_scales = torch.randint(1, 3, (5, 2, 2), device=device).float()
        deep_gemm.fp8_einsum(expr, (a.to(E4M3), a_scales), (b.to(E4M3), b_scales), d)
        assert torch.equal(
            d.double(), torch.einsum(expr, values_of(a, a_scales, 1, 128), values_of(b, b_scales, 128, 128))
        )


def test_skipping_the_middle_of_heads_and_unscaled_fp8(device):
    a, b = scaled(device, (5, 128), "fp8_1x128"), scaled(device, (3 * 24, 128), "fp8_128x128")
    d = sevens(device, 5, 3 * 32)
    deep_gemm.fp8_gemm_nt_skip_head_mid(a.pair, b.pair, d, (16, 8, 8))
    left, middle, right = d.view(5, 3, 32).split((16, 8, 8), -1)
    check(torch.cat([left, right], -1).flatten(1), a.values, b.values)
    assert (middle == 7).all()
    deep_gemm.cublaslt_gemm_nn(a.data, b.data.T, d[:, :72])
    check(d[:, :72], a.data, b.data)


def test_what_chooses_among_tests(monkeypatch):
    monkeypatch.setenv("SCALEMM_TEST_VARIABLE", "1")
    seen = []
    for holds in (False, True):
        deep_gemm.testing.test_filter(lambda holds=holds: holds)(seen.append)(holds)
        hide = deep_gemm.testing.ignore_env("SCALEMM_TEST_VARIABLE", lambda holds=holds: holds)
        hide(lambda: seen.append(os.environ.get("SCALEMM_TEST_VARIABLE")))()
    assert (seen, os.environ["SCALEMM_TEST_VARIABLE"]) == (["1", True, None], "1")
    with pytest.raises(AssertionError, match="1 of 4 bytes differ"):
        deep_gemm.testing.assert_bitwise_equal(torch.tensor([0.0]), torch.tensor([-0.0]))


@pytest.mark.gpu
def test_timers_give_seconds():
    x = torch.zeros(1024, device="cuda")
    whole, rest = deep_gemm.testing.bench_kineto(x.zero_, ("gemm", "reduce"), 2)
    assert (
        min(whole, deep_gemm.testing.bench(x.zero_), scalemm.testing.bench_gpu_time_with_cuda_event(x.zero_, 1, 1)[0])
        > rest
        == 0
    )


def test_measures_for_tests():
    x, y = torch.tensor([3.0, 4.0]), torch.tensor([4.0, 3.0])
    assert deep_gemm.testing.calc_diff(x, y) == pytest.approx(1 - 2 * 24 / 50)
    assert deep_gemm.testing.calc_diff(0 * x, 0 * y) == 0
    assert deep_gemm.testing.count_bytes((x, [y.half()]), None) == 12


def test_set_num_sms_limits_the_calls(device):
    a, d = normal(device, 512, 64), sevens(device, 512, 512)
    every = deep_gemm.get_num_sms()
    with scalemm.explain() as plans:
        with scalemm.options(sm_count=1):
            deep_gemm.bf16_gemm_nt(a, a, d)
        deep_gemm.set_num_sms(1)
        try:
            assert deep_gemm.get_num_sms() == 1
            deep_gemm.bf16_gemm_nt(a, a, d.zero_())
        finally:
            deep_gemm.set_num_sms(0)
    assert plans[0] == plans[1]
    assert deep_gemm.get_num_sms() == every
    check(d, a, a, narrow=False)


@pytest.mark.parametrize("use_ue8m0", [False, True])
@pytest.mark.parametrize(("name", "block"), [("token", (1, 128)), ("block", (128, 128)), ("channel", (128, 1))])
def test_casts_give_the_bits_of_the_formula(device, name, block, use_ue8m0):
    x = normal("cpu", 200, 320)
    x[:128, :128] = 0
    amax = torch.nn.functional.max_pool2d(x.float().abs()[None], block, ceil_mode=True)[0]
    scales = amax.clamp(min=1e-4) / 448
    if use_ue8m0:
        scales = scales.double().log2().ceil().exp2().float()
    factors = (1 / scales).repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:200, :320]
    data, found = getattr(deep_gemm, f"per_{name}_cast_to_fp8")(x.to(device), use_ue8m0)
    assert_same_bits(found.cpu(), scales)
    assert_same_bits(data.cpu(), (x * factors).to(E4M3))


def test_scale_layouts(device):
    scales = torch.tensor([1, 2, 0.5, 2**-7, 4], device=device).repeat(2, 3, 1)
    aligned = deep_gemm.transform_sf_into_required_layout(scales, 3, 640, (1, 128, 128), 2, is_sfa=True)
    assert aligned.stride() == (20, 1, 4)
    assert torch.equal(aligned, scales)
    assert deep_gemm.get_mn_major_tma_aligned_tensor(aligned) is aligned
    packed = deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales)
    assert packed.stride() == (8, 1, 4)
    assert packed.tolist() == [[[0x787E807F, 0x81]] * 3] * 2
    _, words = deep_gemm.per_token_cast_to_fp8(torch.full((1, 256), 448.0, device=device), True, use_packed_ue8m0=True)
    assert words.tolist() == [[0x7F7F]]
    assert deep_gemm.get_tma_aligned_size(5, 2) == 8


def test_bad_input(device):
    a, d = scaled(device, (128, 256), "fp8_1x128"), sevens(device, 128, 128)
    counts = int32(device, [100])
    for call, message in [
        (lambda: deep_gemm.fp8_gemm_nt(a.data, a.pair, d), "a is a Tensor but must be a pair"),
        (lambda: deep_gemm.fp8_gemm_nt(a.pair, a.pair, d), r"b\[1\] has shape \(128, 2\) but must have shape \(1, 2\)"),
        (lambda: deep_gemm.fp8_gemm_nt(a.pair, a.pair, d, recipe_a=(1, 128)), "recipe_a and recipe_b"),
        (lambda: deep_gemm.fp8_gemm_nt(a.pair, a.pair, d, d[:2], (1, 1, 128)), r"c has shape \(2, 128\)"),
        (lambda: deep_gemm.fp8_gemm_nt(a.pair, (a.data, a.scales.int()), d), "must have 1 words of packed scales"),
        (lambda: deep_gemm.einsum("ab,bc->ac", d, d, d), "expr is 'ab,bc->ac'"),
        (lambda: deep_gemm.k_grouped_fp8_gemm_nt_contiguous(a.pair, a.pair, d[None], [100], counts), "ks_cpu is"),
        (lambda: deep_gemm.set_num_sms(-1), "num_sms is -1"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(NotImplementedError, match="epilogue must be None"):
        deep_gemm.fp8_gemm_nt(a.pair, a.pair, d, recipe=(1, 1, 128), epilogue=object())
    assert (d == 7).all()

"""`scalemm.deep_gemm`, called as code written for DeepGEMM calls it."""

import pytest
import torch
from operands import BF16, E4M3, F32, assert_same_bits, check, check_masked, int32, normal, scaled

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
    a, a_values = operand(kind, device, (384, 256), "fp8_1x128")
    b, b_values = operand(kind, device, (3, 128, 256), "fp8_128x128")
    owners = torch.full((384,), -1, dtype=torch.int32, device=device)
    for group, (start, end) in enumerate(spans):
        owners[start:end] = group
    layout = int32(device, [end for _, end in spans]) if use_psum_layout else owners
    d = sevens(device, 384, 128)
    gemm = getattr(deep_gemm, f"m_grouped_{kind}_gemm_nt_contiguous")
    gemm(a, b, d, layout, use_psum_layout=use_psum_layout, ensure_zero_padding=ensure_zero_padding)
    for group, (start, end) in enumerate(spans):
        check(d[start:end], a_values[start:end], b_values[group], narrow=kind == "fp8")
    assert (d[owners < 0] == (0 if use_psum_layout and ensure_zero_padding else 7)).all()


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
        (lambda: deep_gemm.fp8_gemm_nt(a.pair, a.pair, d, compiled_dims="x"), "compiled_dims is 'x'"),
        (lambda: deep_gemm.k_grouped_fp8_gemm_nt_contiguous(a.pair, a.pair, d[None], [100], counts), "ks_cpu is"),
        (lambda: deep_gemm.set_num_sms(-1), "num_sms is -1"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert (d == 7).all()

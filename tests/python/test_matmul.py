"""`matmul`, `matmul_fp8`, `scaled_mm` and FlashInfer's 16-bit calls."""

import itertools

import pytest
import torch
from operands import BF16, E4M3, E5M2, F16, F32, assert_same_bits, check, check_groups, normal, offsets, scaled, tile

import scalemm
from scalemm import benchmark

ACTIVATIONS = [None, "relu", "gelu", "gelu_tanh", "silu", "swiglu", "swiglu_oss", "relu2", "geglu", "geglu_tanh"]
ACTIVATIONS += ["swiglu:1.5", "swiglu_oss:2", "geglu:1"]


def layouts(x):
    return x, x.mT.contiguous().mT


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize(("m", "k", "n"), [(65, 253, 130), (1, 1, 1), (128, 64, 72), (3, 15, 1)])
def test_all_four_layouts(device, dtype, m, k, n):
    a, b = normal(device, m, k, dtype=dtype), normal(device, k, n, dtype=dtype)
    for operands in itertools.product(layouts(a), layouts(b)):
        out = scalemm.matmul(*operands)
        assert out.dtype == dtype
        check(out, a, b.T, narrow=False)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_bias_and_activation(device, activation):
    a, b, bias = normal(device, 33, 40) / 4, normal(device, 40, 144), normal(device, 144, dtype=F32)
    out = scalemm.matmul(a, b, bias=bias, activation=activation, out_dtype=F32)
    check(out, a, b.T, narrow=False, add=[bias], activation=activation)


@pytest.mark.parametrize(("activation", "value"), [("gelu", -0.00405), ("gelu_tanh", -0.00364)])
def test_the_two_gelus_differ(device, activation, value):
    one = torch.ones(1, 1, dtype=F16, device=device)
    assert scalemm.matmul(-3 * one, one, activation=activation).item() == pytest.approx(value, abs=1e-5)


@pytest.mark.parametrize(("a_batch", "b_batch"), [((3,), (3,)), ((3,), ()), ((), (3,)), ((1,), (3,)), ((3,), (1,))])
def test_batches(device, a_batch, b_batch):
    a, b, bias = normal(device, *a_batch, 9, 24), normal(device, *b_batch, 24, 40), normal(device, 3, 40)
    check(scalemm.matmul(a, b, bias=bias), a, b.mT, narrow=False, add=[bias[:, None]])


def test_k_of_zero_gives_the_epilogue_of_zero(device):
    bias = normal(device, 5)
    out = scalemm.matmul(normal(device, 2, 0), normal(device, 0, 5), bias=bias, activation="relu")
    assert torch.equal(out, bias.relu().expand(2, 5))


def test_flashinfer_calls(device):
    a, w, bias, rows = normal(device, 3, 20, 64), normal(device, 3, 48, 64), normal(device, 48), (7, 0, 13)
    check(scalemm.mm_bf16(a[0], w[0].T, bias), a[0], w[0], narrow=False, add=[bias])
    check(scalemm.bmm_bf16(a, w.mT, out_dtype=F32), a, w, narrow=False)
    check_groups(scalemm.grouped_mm_bf16(a[0], w, offsets(device, rows)), a[0], w, rows, narrow=False)


def cast(x, scale, dtype):
    """In f32 on the CPU, where a division is not turned into a multiplication."""
    largest = torch.finfo(dtype).max
    real = x.cpu().float()
    scale = real.abs().amax((-2, -1), keepdim=True) / largest if scale is None else torch.tensor(scale)
    return ((real * (1 / scale)).clamp(-largest, largest).to(dtype).double() * scale).to(x.device)


@pytest.mark.parametrize("fp8_dtype", [E4M3, E5M2])
@pytest.mark.parametrize(("scale_a", "scale_b"), [(None, None), (1.0, 0.003), (0.3, None)])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_matmul_fp8(device, fp8_dtype, scale_a, scale_b, batch):
    a, b, bias = (
        normal(device, *batch, 65, 253, dtype=F16),
        normal(device, *batch, 253, 70, dtype=F16),
        normal(device, 70),
    )
    scales = {"scale_a": scale_a, "scale_b": scale_b and torch.tensor(scale_b, device=device)}
    for operands in zip(layouts(a), layouts(b), strict=True):
        out = scalemm.matmul_fp8(*operands, **scales, fp8_dtype=fp8_dtype, bias=bias, activation="relu")
        assert out.dtype == F16
        check(out, cast(a, scale_a, fp8_dtype), cast(b, scale_b, fp8_dtype).mT, add=[bias], activation="relu")


def test_matmul_fp8_takes_an_operand_that_is_already_fp8(device):
    a, b = normal(device, 5, 48), scaled(device, (24, 48), "fp8")
    check(scalemm.matmul_fp8(a, b.data.T, scale_b=b.scales), cast(a, None, E4M3), b.values)
    check(scalemm.matmul_fp8(b.data, b.data.T), b.data, b.data)


@pytest.mark.parametrize(
    ("a_format", "b_format"),
    [
        ("fp8", "fp8"),
        ("fp8_row", "fp8_row"),
        ("fp8_1x128", "fp8_128x128"),
        ("fp8_1x128", "fp8_1x128"),
        ("fp8_128x128", "fp8_1x128"),
        ("mxfp8", "mxfp8"),
        ("nvfp4", "nvfp4"),
    ],
)
@pytest.mark.parametrize("m", [3, 131])
def test_scaled_mm(device, a_format, b_format, m):
    k = 333 if a_format.startswith("fp8") else 352
    a, b, bias = scaled(device, (m, k), a_format), scaled(device, (141, k), b_format), normal(device, 141)
    scales = a.scales, b.scales.T
    if a.scales.itemsize == 1:
        scales = [tile(x.scales).view(x.scales.dtype) for x in (a, b)]
    check(scalemm.scaled_mm(a.data, b.data.T, *scales, bias, out_dtype=BF16), a.values, b.values, add=[bias])


def test_scaled_mm_defaults_to_fp8_and_divides_only_that(device):
    a, one = scaled(device, (16, 64), "fp8").data, torch.ones(1, device=device)
    out = scalemm.scaled_mm(a, a.T, one, one, scale_result=4 * one)
    assert out.dtype == E4M3
    check(out, a, a, alpha=one / 4)
    check(scalemm.scaled_mm(a, a.T, one, one, scale_result=4 * one, out_dtype=F32), a, a)


@pytest.mark.parametrize(("dims", "padding"), [(0, (0, 0, 0, 11)), (1, (0, 15)), ((0, 1), (0, 15, 0, 11))])
def test_pad_tensor_for_matmul(device, dims, padding):
    x = normal(device, 5, 17)
    assert_same_bits(scalemm.pad_tensor_for_matmul(x, dims), torch.nn.functional.pad(x, padding))


def test_bad_input(device):
    a, b = normal(device, 4, 8), normal(device, 8, 5)
    for call, message in [
        (lambda: scalemm.matmul(a, b, activation="tanh"), "activation is 'tanh' but must be one of .*'gelu_tanh'"),
        (lambda: scalemm.matmul(a, b, bias=a[0]), r"bias has shape \(8,\) but must have shape \(5,\)"),
        (lambda: scalemm.matmul(a, b, activation="gelu:3"), "only a gated one takes a limit"),
        (lambda: scalemm.matmul(a, b, activation="swiglu:nan"), "a positive number"),
        (lambda: scalemm.matmul(a, b, activation="swiglu"), "b has N = 5 but a gated activation needs an even N"),
        (lambda: scalemm.matmul(a.float(), b), "a has dtype float32 but must be float16 or bfloat16"),
        (lambda: scalemm.matmul(a, a), "their K must agree: 8 and 4"),
        (lambda: scalemm.matmul(a.expand(2, 4, 8), b.expand(3, 8, 5)), "counts of groups must agree: 2 and 3"),
        (lambda: scalemm.matmul_fp8(a, b, fp8_dtype=F16), "fp8_dtype is 'float16'"),
        (lambda: scalemm.matmul_fp8(a, b, scale_a=a.float()), r"scale_a has shape \(4, 8\) but must hold one scale"),
        (lambda: scalemm.scaled_mm(a, b, 1.0, 1.0), "scale_a and scale_b must be tensors"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def fused_gelu(a, b):
    return scalemm.matmul(a, b, activation="gelu")


def test_the_benchmark_fails_a_wrong_answer_and_averages_speed_ups():
    a, b = normal("cpu", 8, 64, dtype=F16), normal("cpu", 64, 16, dtype=F16)
    times = iter([4.0, 1.0, 1.0, 1.0])
    rows = [
        benchmark._measure(answer, torch.matmul, a, b, lambda _: next(times)) for answer in (fused_gelu, torch.matmul)
    ]
    assert [row["passed"] for row in rows] == [True, False]
    assert rows[0]["answer_tflops"] == pytest.approx(2 * 8 * 16 * 64 / 1e-3 / 1e12)
    means = {"arithmetic_mean_speedup": 2.5, "geometric_mean_speedup": pytest.approx(2), "median_speedup": 2.5}
    assert benchmark._summarize(rows) == {"rows": rows, **means, "pass_all": False}


@pytest.mark.gpu
def test_every_shape_of_the_benchmark_passes(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("triton.testing"), "do_bench", lambda run, return_mode: 1.0)
    result = benchmark.run_benchmark(fused_gelu)
    assert len(set(benchmark.SHAPES)) == len(result["rows"]) == 96
    assert [row for row in result["rows"] if not row["passed"]] == []


@pytest.mark.parametrize("product", [scalemm.matmul, scalemm.matmul_fp8])
def test_several_batch_axes(device, product):
    a, b = normal(device, 2, 5, 3, 32).transpose(1, 2), normal(device, 2, 3, 32, 8)
    expected = product(a.flatten(0, 1), b.flatten(0, 1), activation="relu").view(2, 3, 5, 8)
    assert torch.equal(product(a, b, activation="relu"), expected)
    out = torch.empty_like(expected)
    assert product(a, b, activation="relu", out=out) is out
    assert torch.equal(out, expected)
    assert product(a, b[0, 0]).shape == (2, 3, 5, 8)
    with pytest.raises(ValueError, match="their batch axes must agree"):
        product(a, b.transpose(0, 1))
    with pytest.raises(ValueError, match="must be contiguous"):
        product(a, b, out=out.new_empty(3, 2, 5, 8).transpose(0, 1))

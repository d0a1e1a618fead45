"""Products that quantise their input or their result, which must give the bits of the separate calls."""

import pytest
import torch
from operands import BF16, F16, F32, assert_same_bits, int32, normal, offsets

import scalemm

POOLED = ["fp8", "fp8_128x128", "nvfp4", "int8"]
every_format = pytest.mark.parametrize("format_", scalemm.FORMATS)


def assert_same_parts(actual, expected):
    assert actual.format == expected.format
    assert_same_bits(actual.data, expected.data)
    assert_same_bits(actual.scales, expected.scales)


@every_format
@pytest.mark.parametrize(("shape", "dtype"), [((200,), BF16), ((2, 3, 256), F16), ((140, 384), BF16), ((5, 256), F32)])
def test_input_format(device, format_, shape, dtype):
    x, bias = normal(device, *shape, dtype=dtype), normal(device, 72)
    for weight_format in dict.fromkeys((format_, "fp8_128x128", "mxfp4")):
        w = scalemm.quantize(normal(device, 72, shape[-1]), weight_format)
        apart = scalemm.linear(scalemm.quantize(x.view(-1, shape[-1]), format_), w, bias, activation="swiglu")
        fused = scalemm.linear(x, w, bias, activation="swiglu", input_format=format_)
        assert fused.dtype == dtype
        assert_same_bits(fused, apart.view(*shape[:-1], 36))


@pytest.mark.parametrize("format_", ["fp8", "fp8_row", "nvfp4"])
def test_a_given_scale_is_used_and_saturates(device, format_):
    x, w = normal(device, 9, 256), scalemm.quantize(normal(device, 2, 40, 256), format_)
    largest = 448 * 6 if format_ == "nvfp4" else 448
    scale = torch.full((9, 1) if format_ == "fp8_row" else (), 1 / largest, device=device)
    q, settings = scalemm.quantize(x, format_, scale=scale), {"input_format": format_, "input_scale": scale}
    assert (scalemm.dequantize(q, F32) - x.clamp(-1, 1)).abs().max() < (0.17 if format_ == "nvfp4" else 0.04)
    assert_same_bits(scalemm.linear(x, w.matrices(0), **settings), scalemm.linear(q, w.matrices(0)))
    indptr = offsets(device, (4, 5))
    assert_same_bits(scalemm.grouped_linear(x, w, indptr, **settings), scalemm.grouped_linear(q, w, indptr))


@pytest.mark.parametrize("format_", ["fp8", "nvfp4"])
def test_a_stack_takes_one_scale_or_one_for_each_matrix(device, format_):
    x = normal(device, 2, 5, 64)
    for scale, each in [(0.25, (0.25, 0.25)), (torch.tensor([0.5, 0.125], device=device), (0.5, 0.125))]:
        apart = [scalemm.dequantize(scalemm.quantize(x[i], format_, scale=each[i])) for i in range(2)]
        assert_same_bits(scalemm.dequantize(scalemm.quantize(x, format_, scale=scale)), torch.stack(apart))


@every_format
def test_rows_of_no_group_do_not_reach_a_scale(device, format_):
    x, w = normal(device, 40, 256), scalemm.quantize(normal(device, 3, 32, 256), format_)
    x[:2] = x[35:] = 0
    indptr = int32(device, (2, 9, 9, 35))
    apart = scalemm.grouped_linear(scalemm.quantize(x, format_), w, indptr, out_dtype=F32)
    x[:2], x[35:] = 1e30, torch.nan
    assert_same_bits(scalemm.grouped_linear(x, w, indptr, input_format=format_, out_dtype=F32), apart)


@every_format
def test_batch_invariant_mode_keeps_its_promise_or_refuses(device, format_):
    x, w = normal(device, 40, 512), scalemm.quantize(normal(device, 64, 512), format_)
    x[-1] *= 3
    calls = [
        lambda x: scalemm.linear(x, w, input_format=format_, out_dtype=F32),
        lambda x: scalemm.linear(scalemm.quantize(x, format_), w, out_dtype=F32),
    ]
    if format_ == "fp8":
        calls.append(lambda x: scalemm.matmul_fp8(x, w.data.T))
    with scalemm.options(batch_invariant=True):
        for call in calls:
            if format_ in POOLED:
                with pytest.raises(ValueError, match="found from several of its rows"):
                    call(x)
            else:
                assert_same_bits(call(x[:1]), call(x)[:1])
        if format_ in ("fp8", "nvfp4"):
            alone, whole = (scalemm.linear(x[:m], w, input_format=format_, input_scale=0.01) for m in (1, 40))
            assert_same_bits(alone, whole[:1])


@pytest.mark.parametrize(("n", "k"), [(256, 1024), (1, 1024), (64, 128)])
@pytest.mark.parametrize("format_", ["fp8", "fp8_row", "fp8_1x128", "fp8_128x128"])
def test_one_row_of_scaled_mm_has_its_bits_in_a_batch(device, format_, n, k):
    """With one row, the shape of its scales does not say how many rows each is for."""
    a, b = scalemm.quantize(normal(device, 200, k), format_), scalemm.quantize(normal(device, n, k), "fp8_row")
    with scalemm.options(batch_invariant=True):
        alone = scalemm.scaled_mm(a.data[:1], b.data.T, a.scales[:1], b.scales.T, out_dtype=F32)
        assert_same_bits(alone, scalemm.scaled_mm(a.data, b.data.T, a.scales, b.scales.T, out_dtype=F32)[:1])


@pytest.mark.parametrize("format_", ["fp8_1x128", "fp8_1x128_pow2"])
@pytest.mark.parametrize(("shape", "activation"), [((70, 256), "swiglu"), ((2, 3, 256), None)])
def test_out_format(device, format_, shape, activation):
    x, w = normal(device, *shape, dtype=F16), scalemm.quantize(normal(device, 400, 256), "fp8_128x128")
    for operand in (x, scalemm.quantize(x, "fp8_1x128")):
        with scalemm.options(batch_invariant=True):  # The sums then have one order, whatever the epilogue.
            apart = scalemm.quantize(scalemm.linear(operand, w, activation=activation, out_dtype=F32), format_)
            new = scalemm.linear(operand, w, activation=activation, out_format=format_)
            given = scalemm.quantize(normal(device, *apart.shape), format_)
            assert scalemm.linear(operand, w, activation=activation, out=given) is given
        assert_same_parts(new, apart)
        assert_same_parts(given, apart)
        assert new.dtype == "float16"


def test_a_quantised_result_in_groups(device):
    x, w = normal(device, 20, 128), scalemm.quantize(normal(device, 2, 256, 128), "nvfp4")
    indptr, given = offsets(device, (3, 12)), scalemm.quantize(normal(device, 20, 256), "fp8_1x128")
    expected = scalemm.dequantize(given)
    apart = scalemm.quantize(scalemm.grouped_linear(x, w, indptr, out_dtype=F32), "fp8_1x128")
    assert_same_parts(scalemm.grouped_linear(x, w, indptr, out_format="fp8_1x128"), apart)
    expected[:15] = scalemm.dequantize(apart, BF16)[:15]
    assert_same_bits(scalemm.dequantize(scalemm.grouped_linear(x, w, indptr, out=given)), expected)


def test_a_plan_gives_its_shape_and_formats(device):
    x, w = normal(device, 2, 3, 256), scalemm.quantize(normal(device, 4, 64, 256), "nvfp4")
    e5m2, one = x[0].to(torch.float8_e5m2), torch.ones((), device=device)
    with scalemm.explain(dry_run=True) as plans:
        scalemm.linear(x, w.matrices(0), input_format="mxfp8", activation="swiglu", out_format="fp8_1x128")
        scalemm.grouped_linear(x[0], w, offsets(device, (1, 0, 0, 2)))
        scalemm.scaled_mm(e5m2, x[1].to(torch.float8_e4m3fn).T, one, one, out_dtype=F32)
    assert [(plan.shape, plan.groups, plan.formats) for plan in plans] == [
        ((6, 64, 256), 1, ("mxfp8", "nvfp4", "fp8_1x128")),
        ((3, 64, 256), 4, ("bfloat16", "nvfp4", "bfloat16")),
        ((3, 3, 256), 1, ("float8_e5m2 with float32 scales for each rows x K", "fp8", "float32")),
    ]


def test_bad_input(device):
    x, w = normal(device, 4, 64), normal(device, 8, 64)
    for settings, message in [
        ({"input_format": "int4"}, "input_format is 'int4' but must be one of 'fp8'"),
        ({"input_scale": 0.5}, "with input_scale given, the format is None but must be one of 'fp8'"),
        ({"input_format": "mxfp8", "input_scale": 0.5}, "the format is 'mxfp8'"),
        ({"input_format": "fp8", "input_scale": 0.0}, "input_scale is 0.0 but must be positive"),
        ({"input_format": "nvfp4", "input_scale": x[0].float()}, r"input_scale has shape \(64,\) but must hold one"),
        ({"out_format": "nvfp4"}, "out_format is 'nvfp4' but must be one of 'fp8_1x128'"),
        ({"out": scalemm.quantize(x[:, :8], "fp8_row")}, "out_format is 'fp8_row'"),
        ({"out": scalemm.quantize(x, "fp8_1x128")}, r"out has shape \(4, 64\) but must have shape \(4, 8\)"),
        ({"out": x, "out_format": "fp8_1x128"}, "out is a Tensor but must be a Quantized"),
        ({"out": x[:, :8].clone(), "out_dtype": F32}, "must have the dtype asked for"),
    ]:
        with pytest.raises(ValueError, match=message):
            scalemm.linear(x, w, **settings)
    with pytest.raises(ValueError, match="x is already in fp8"):
        scalemm.linear(scalemm.quantize(x, "fp8"), w, input_format="nvfp4")


@pytest.mark.gpu
@pytest.mark.parametrize("input_format", ["fp8_1x128", "fp8_1x128_pow2"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_kernel_that_casts_finds_the_scale_of_every_magnitude(dtype, input_format):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper's kernels cast without dividing")
    largest = torch.arange(2**15, dtype=torch.int16, device="cuda").view(dtype)
    largest = largest[largest.isfinite()].view(-1, 16, 1).float()
    x = (largest * torch.linspace(-1, 0.9, 128, device="cuda")).to(dtype).repeat(1, 1, 2)
    weight = scalemm.quantize(torch.eye(256, device="cuda"), "fp8_128x128")
    indptr = torch.arange(0, 16 * len(x) + 1, 16, dtype=torch.int32, device="cuda")
    stack = scalemm.Quantized(weight.format, *(part.expand(len(x), -1, -1) for part in (weight.data, weight.scales)))
    results = []
    for kernel in ("hopper_fp8_cast", "hopper_fp8_swapped"):
        with scalemm.options(kernel=f"{kernel}_16x128:split=1"):
            results.append(
                scalemm.grouped_linear(x.view(-1, 256), stack, indptr, input_format=input_format, out_dtype=F32)
            )
    assert_same_bits(*results)

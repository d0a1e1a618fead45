"""Gradients of the input and the bias through frozen weights, against PyTorch's in FP64."""

import itertools

import pytest
import torch
from operands import BF16, F16, F32, assert_same_bits, int32, normal
from torch.nn import functional

import scalemm
from scalemm import _gradients

N, K = 48, 160
ACTIVATIONS = {
    None: lambda z: z,
    "relu": torch.relu,
    "gelu": lambda z: z * torch.special.ndtr(z),
    "gelu_tanh": lambda z: functional.gelu(z, approximate="tanh"),
    "silu": lambda z: z * z.sigmoid(),
    "swiglu": lambda z: functional.silu(z[..., : N // 2]) * z[..., N // 2 :],
    "relu2": lambda z: z.relu() ** 2,
    "geglu": lambda z: functional.gelu(z[..., : N // 2]) * z[..., N // 2 :],
    "geglu_tanh": lambda z: functional.gelu(z[..., : N // 2], approximate="tanh") * z[..., N // 2 :],
    "swiglu:1": lambda z: functional.silu(z[..., : N // 2].clamp(max=1)) * z[..., N // 2 :].clamp(-1, 1),
    "swiglu_oss": lambda z: (g := z[..., ::2].clamp(max=7)) * (1.702 * g).sigmoid() * (z[..., 1::2].clamp(-7, 7) + 1),
}


def leaves(device, x_shape, bias_shape, dtype=BF16):
    return [normal(device, *shape, dtype=dtype).requires_grad_() for shape in (x_shape, bias_shape)]


def frozen(device, format_, *stack):
    values = normal(device, *stack, N, K) / 3
    weight = values if format_ is None else scalemm.quantize(values, format_)
    return weight, (values if format_ is None else scalemm.dequantize(weight, F32)).double()


def assert_same_gradients(result, expected, inputs):
    """Both operands of the backward product are rounded to bfloat16, and so is its result."""
    upstream = torch.randn_like(result)
    exact = torch.autograd.grad(expected, inputs, upstream.double())
    for found, wanted in zip(torch.autograd.grad(result, inputs, upstream), exact, strict=True):
        assert (found.double() - wanted.double()).norm() < 6e-3 * wanted.double().norm()


@pytest.mark.parametrize("format_", [None, *scalemm.FORMATS])
@pytest.mark.parametrize(("shape", "dtype"), [((K,), BF16), ((2, 5, K), F16)])
def test_every_weight(device, format_, shape, dtype):
    (x, bias), (weight, values) = leaves(device, shape, (N,), dtype), frozen(device, format_)
    assert_same_gradients(scalemm.linear(x, weight, bias), x.double() @ values.T + bias, (x, bias))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("input_format", "scale"), [(None, None), ("mxfp4", None), ("fp8", 0.01)])
def test_activations_and_straight_through_inputs(device, activation, input_format, scale):
    (x, bias), (weight, values) = leaves(device, (9, K), (N,), F32 if scale else BF16), frozen(device, "nvfp4")
    rounded = x.double()
    if input_format:
        held = scalemm.dequantize(scalemm.quantize(x.detach(), input_format, scale=scale), F32)
        rounded = rounded + (held - rounded).detach()
    settings = {"activation": activation, "input_format": input_format, "input_scale": scale}
    result = scalemm.linear(x, weight, bias, **settings)
    assert_same_bits(result.detach(), scalemm.linear(x.detach(), weight, bias.detach(), **settings))
    assert_same_gradients(result, ACTIVATIONS[activation](rounded @ values.T + bias), (x, bias))


@pytest.mark.parametrize(("bias_shape", "activation"), [((N,), None), ((3, N), "swiglu")])
@pytest.mark.parametrize("at_once", [1, 3])
def test_groups(device, bias_shape, activation, at_once, monkeypatch):
    monkeypatch.setattr(_gradients, "_MOST_EXPANDED", at_once * N * K)
    (x, bias), (weight, values) = leaves(device, (20, K), bias_shape), frozen(device, "nvfp4", 3)
    bounds = (2, 9, 9, 17)
    pieces = [
        ACTIVATIONS[activation](x[start:end].double() @ values[group].T + bias.double().expand(3, N)[group])
        for group, (start, end) in enumerate(itertools.pairwise(bounds))
    ]
    result = scalemm.grouped_linear(x, weight, int32(device, bounds), bias, activation=activation)
    assert_same_gradients(result, functional.pad(torch.cat(pieces), (0, 0, 2, 3)), (x, bias))


def test_a_bias_alone(device):
    (x, bias), (weight, values) = leaves(device, (2, 4, K), (N,)), frozen(device, "mxfp8")
    q = scalemm.quantize(x.detach(), "mxfp8")
    expected = functional.silu(scalemm.dequantize(q, F32).double() @ values.T + bias)
    assert_same_gradients(scalemm.linear(q, weight, bias, activation="silu"), expected, (bias,))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_compiled_calls_agree_and_save_no_expanded_weight(device, backend):
    (x, bias), indptr = leaves(device, (6, K), (N,)), int32(device, (0, 2, 5))
    dense, stack = frozen(device, "mxfp4")[0], frozen(device, "fp8_128x128", 2)[0]

    def layers(x, bias):
        grouped = scalemm.grouped_linear(x, stack, indptr, bias, activation="gelu", input_format="fp8_1x128")
        return scalemm.linear(x, dense, bias) + grouped

    torch.compiler.reset()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        results = layers(x, bias), torch.compile(layers, backend=backend, fullgraph=True, dynamic=True)(x, bias)
    assert max(tensor.numel() for tensor in saved if tensor.itemsize > 1) < N * K
    assert_same_gradients(results[1], results[0].double(), (x, bias))


def test_what_has_no_gradient_is_refused(device):
    (x, scale), (weight, values) = leaves(device, (4, K), (1,), F32), frozen(device, "fp8")
    trained = scalemm.Quantized.from_parts("fp8", weight.parts() | {"scales": scale})
    for operand, settings in [
        (values.to(BF16).requires_grad_(), {}),
        (trained, {}),
        (weight, {"input_scale": scale}),
        (weight, {"out": normal(device, 4, N)}),
        (weight, {"out_format": "fp8_1x128"}),
    ]:
        with pytest.raises(ValueError, match="requires grad"):
            scalemm.linear(x, operand, input_format="fp8", **settings)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        torch.autograd.grad(scalemm.linear(x, weight, input_format="fp8").sum(), x, create_graph=True)


def test_a_weight_that_changes_before_the_backward_pass_is_noticed(device):
    (x, _), (weight, _) = leaves(device, (4, K), (N,)), frozen(device, "fp8")
    result = scalemm.linear(x, weight)
    weight.scales.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()

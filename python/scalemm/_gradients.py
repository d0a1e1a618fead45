"""The gradients of `x` and `bias` through a frozen weight. Quantising `x` counts as the identity (straight-through).

The forward pass is the ordinary call, with the same bits. It saves the weight as it is, and `x` only for an
activation, whose input the backward pass computes again.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from scalemm._forms import GATED, Activation, parse_activation
from scalemm._product import product
from scalemm._quantized import Quantized, Weight, dequantize
from scalemm._torch import refuse_gradient, refuse_tangent, refuse_transforms
from scalemm._tracing import COMPOSITES

_MOST_EXPANDED = 1 << 28
"""A stack of experts is expanded to 16 bits in pieces of about this many elements."""

_CURVES: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.NONE: lambda x: x,
    Activation.RELU: functional.relu,
    Activation.RELU2: lambda x: functional.relu(x).square(),
    Activation.GELU: functional.gelu,
    Activation.GELU_TANH: partial(functional.gelu, approximate="tanh"),
    Activation.SILU: functional.silu,
    Activation.SWIGLU: functional.silu,
    Activation.SWIGLU_OSS: lambda x: x * torch.sigmoid(1.702 * x),
    Activation.GEGLU: functional.gelu,
    Activation.GEGLU_TANH: partial(functional.gelu, approximate="tanh"),
}
"""Each plain activation, and what each gated one makes of its gate."""


def activate(activation: str | None, sums: Tensor) -> Tensor:
    """An activation in PyTorch's own operations, which have derivatives."""
    kind, limit = parse_activation(activation)
    if kind not in GATED:
        return _CURVES[kind](sums)
    is_oss = kind == Activation.SWIGLU_OSS
    gate, up = (sums[..., 0::2], sums[..., 1::2]) if is_oss else sums.chunk(2, -1)
    if limit := limit or 7 * is_oss:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return _CURVES[kind](gate) * (up + 1 if is_oss else up)


def _through_activation(activation: str, sums: Tensor, grad: Tensor) -> Tensor:
    with torch.enable_grad():
        result = activate(activation, sums.requires_grad_())
    return torch.autograd.grad(result, sums, grad.float())[0]


def _x_gradient(grad: Tensor, weight: Any, m_indptr: Tensor | None, dtype: torch.dtype) -> Any:
    # float16 has the finer steps, but too little range for what came from another dtype.
    fits_float16 = dtype == torch.float16 and (isinstance(weight, Weight) or weight.dtype == dtype)
    half = torch.float16 if fits_float16 else torch.bfloat16
    grad = grad.to(half).contiguous()

    def transposed(matrices: Any) -> Tensor:
        values: Tensor = dequantize(matrices, half) if isinstance(matrices, Weight) else matrices.to(half)
        return values.mT

    if m_indptr is None or not isinstance(weight, Weight):
        return product(grad, transposed(weight), m_indptr, out_dtype=dtype)
    stack: Any = weight
    groups, n, k = stack.shape
    step, out = max(1, _MOST_EXPANDED // max(1, n * k)), None
    for first in range(0, max(1, groups), step):
        # The first piece zeroes the rows of all other groups, and each later one fills its own.
        piece, offsets = stack.matrices(slice(first, first + step)), m_indptr[first : first + step + 1]
        out = product(grad, transposed(piece), offsets, out_dtype=dtype, out=out)
    return out


def _bias_gradient(grad: Tensor, m_indptr: Tensor | None, shape: torch.Size) -> Tensor:
    if m_indptr is None:
        return grad[None].flatten(0, -2).sum(0, dtype=torch.float32).view(shape)
    # Rows before the first group and past the last go to two more sums, which are dropped.
    rows = torch.arange(grad.shape[0], dtype=m_indptr.dtype, device=grad.device)
    slots = torch.searchsorted(m_indptr.cummax(0).values, rows, right=True)
    sums = grad.new_zeros(m_indptr.shape[0] + 1, grad.shape[1], dtype=torch.float32)
    return sums.index_add_(0, slots, grad.float())[1:-1].sum_to_size(shape)


class _Product(torch.autograd.Function):
    """Takes the arguments of `product`, up to `out_dtype`."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        result = product(*args)
        x, weight, m_indptr, bias, activation, input_format, input_scale, _ = args
        ctx.x_dtype, ctx.bias_shape = x.dtype, None if bias is None else bias.shape
        ctx.activation, ctx.input_format = activation, input_format
        _save(ctx, [weight, m_indptr, *([x, bias, input_scale] if activation else [])])
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("scalemm has no second derivatives, so create_graph must be False")
        weight, m_indptr, *inputs = _load(ctx)
        if ctx.activation:
            x, bias, input_scale = inputs
            sums = product(x, weight, m_indptr, bias, None, ctx.input_format, input_scale, torch.float32)
            grad = _through_activation(ctx.activation, sums, grad)
        x_grad = _x_gradient(grad, weight, m_indptr, ctx.x_dtype) if ctx.needs_input_grad[0] else None
        bias_grad = _bias_gradient(grad, m_indptr, ctx.bias_shape) if ctx.needs_input_grad[3] else None
        return x_grad, None, None, bias_grad, None, None, None, None


def _fields(value: Any) -> tuple[Any, ...]:
    return value._flatten() if isinstance(value, Weight) else (value,)


def _tensors_in(value: Any) -> list[Tensor]:
    return [field for field in _fields(value) if isinstance(field, Tensor)]


def _save(ctx: Any, values: list[Any]) -> None:
    """Autograd must hold every tensor itself, to notice a later write and to let checkpointing free it."""
    ctx.save_for_backward(*(tensor for value in values for tensor in _tensors_in(value)))
    ctx.outlines = [[Tensor if isinstance(field, Tensor) else field for field in _fields(value)] for value in values]


def _load(ctx: Any) -> list[Any]:
    saved = iter(ctx.saved_tensors)
    filled = [[next(saved) if field is Tensor else field for field in outline] for outline in ctx.outlines]
    return [COMPOSITES[first](*rest) if rest else first for first, *rest in filled]


def differentiable_product(
    x: Any, weight: Any, m_indptr: Any, bias: Any, activation: Any, input_format: Any, input_scale: Any, out_dtype: Any
) -> Any:
    # The refusals within `product` would see nothing, since `forward` runs with derivatives off.
    refuse_transforms()
    for frozen in (weight, input_scale, x if isinstance(x, Quantized) else None):
        for tensor in _tensors_in(frozen):
            refuse_gradient(tensor)
    for value in (x, weight, bias, input_scale):
        for tensor in _tensors_in(value):
            refuse_tangent(tensor)
    args = x, weight, m_indptr, bias, activation, input_format, input_scale, out_dtype
    return _Product.apply(*args)  # type: ignore[no-untyped-call]

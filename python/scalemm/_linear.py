"""Activations times weights, either of which may be quantised."""

from __future__ import annotations

from importlib import import_module
from math import prod
from typing import Any

from scalemm._arrays import DType, Tensor, framework_of, is_contiguous, known_framework, spell_dtype
from scalemm._prepacked import Prepacked
from scalemm._product import product
from scalemm._quantized import Quantized, operand_of
from scalemm._tracing import is_compiling, traceable


def _linear(
    x: Any,
    weight: Any,
    m_indptr: Any,
    bias: Any,
    activation: str | None,
    input_format: str | None,
    input_scale: Any,
    out_dtype: DType | None,
    out: Any,
    out_format: str | None,
) -> Any:
    """`product` under autocast and autograd. As in PyTorch, neither applies to a call with `out`."""
    elements = x.data if isinstance(x, Quantized) else x
    framework = framework_of(elements, "x")
    if elements is x and getattr(x, "ndim", 2) > 2 and not is_contiguous(x):
        x = x.reshape(prod(x.shape[:-1]), x.shape[-1]).reshape(x.shape)  # Copies only if rows are unevenly spaced.
    if out is None:
        if dtype := framework.autocast_dtype(elements):
            x, weight = framework.autocast(x, dtype), framework.autocast(weight, dtype)
            out_dtype = dtype if out_dtype is None else out_dtype
        if out_format is None and framework.needs_gradient(x, bias):
            differentiable = import_module("scalemm._gradients").differentiable_product
            return differentiable(x, weight, m_indptr, bias, activation, input_format, input_scale, out_dtype)
    return product(x, weight, m_indptr, bias, activation, input_format, input_scale, out_dtype, out, out_format)


_dense = traceable(_linear, title="linear")
_grouped = traceable(_linear, title="grouped_linear")


def _quantized(parts: tuple[Tensor, Tensor], format: str, x: Any, dtype: DType | None) -> Quantized:
    """A graph can return only tensors, so torch.compile must see the object being made."""
    return Quantized(format, *parts, None, spell_dtype(x.dtype if dtype is None else dtype))


def linear(
    x: Tensor | Quantized,
    weight: Tensor | Quantized | Prepacked,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    input_format: str | None = None,
    input_scale: Tensor | float | None = None,
    out: Tensor | Quantized | None = None,
    out_dtype: DType | None = None,
    out_format: str | None = None,
) -> Any:
    """`activation(x @ weight.T + bias)` for `x` (..., K) and `weight` (N, K), each 16-bit or `Quantized`.

    A quantised weight is decoded as it is multiplied. `x` and `bias` get gradients; the weight must be frozen.

    Args:
        activation: As for `matmul`.
        input_format: Quantises the rows of `x`, which may then be float32 too, inside the call. They get the
            values that `quantize(x, input_format, scale=input_scale)` would give them.
        input_scale: A calibrated f32 multiplier, in place of one found from `x`. See `quantize`.
        out: Receives the result. A `Quantized` implies its format as `out_format`.
        out_dtype: By default the dtype of `x`.
        out_format: "fp8_1x128" or "fp8_1x128_pow2" gives a `Quantized` with the bytes that `quantize` would make of
            the float32 result.
    """
    if out is None and out_format is None and not is_compiling() and (framework := known_framework(type(x))):
        result = framework.shortcut(x, operand_of(weight), None, bias, activation, input_format, input_scale, out_dtype)
        if result is not None:
            return result
    result = _dense(x, weight, None, bias, activation, input_format, input_scale, out_dtype, out, out_format)
    return out if out is not None else result if out_format is None else _quantized(result, out_format, x, out_dtype)


def grouped_linear(
    x: Tensor | Quantized,
    weight: Tensor | Quantized | Prepacked,
    m_indptr: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    input_format: str | None = None,
    input_scale: Tensor | float | None = None,
    out: Tensor | Quantized | None = None,
    out_dtype: DType | None = None,
    out_format: str | None = None,
) -> Any:
    """`linear` of rows `m_indptr[g]` to `m_indptr[g + 1]` of `x` (T, K) with `weight[g]`, for `weight` (G, N, K).

    `m_indptr` is int32 and stays on the device. `bias` is (N,) or (G, N). Rows of no group count as zeros for
    `input_format`. They are left alone in a given `out`, and are zero in a new one.
    """
    if m_indptr is None:
        raise ValueError("m_indptr is None but must be a tensor")
    if out is None and out_format is None and not is_compiling() and (framework := known_framework(type(x))):
        operand = operand_of(weight)
        result = framework.shortcut(x, operand, m_indptr, bias, activation, input_format, input_scale, out_dtype)
        if result is not None:
            return result
    result = _grouped(x, weight, m_indptr, bias, activation, input_format, input_scale, out_dtype, out, out_format)
    return out if out is not None else result if out_format is None else _quantized(result, out_format, x, out_dtype)

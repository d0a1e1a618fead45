"""Activations times weights, either of which may be quantised."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from math import prod
from typing import Any

from scalemm._arrays import DType, Tensor, framework_of, half_dtype_of, is_contiguous
from scalemm._formats import FORMATS, operand_in
from scalemm._forms import HALVES, REAL, Axes, Gemm, Grouping, Operand, activation_named, is_gated
from scalemm._quantized import Quantized
from scalemm._tracing import traceable

_Parts = tuple[str | None, Tensor, Tensor | None, Tensor | None]


def _parts(value: Tensor | Quantized) -> _Parts:
    if isinstance(value, Quantized):
        return value.format, value.data, value.stored_scales, value.global_scale
    return None, value, None, None


def _operand(name: str, format: str | None) -> Operand:
    return Operand(name, HALVES) if format is None else operand_in(FORMATS[format], name, f"{name}.scales")


@cache
def _form(x_format: str | None, weight_format: str | None, grouped: bool, folded: bool, activation: str | None) -> Gemm:
    axes = Axes.FOLDED if folded else Axes.ROWS_FIRST
    return Gemm(
        replace(_operand("x", x_format), axes=axes),
        _operand("weight", weight_format),
        Grouping.OFFSETS if grouped else Grouping.DENSE,
        out_types=REAL,
        out_axes=axes,
        activation=activation_named(activation),
    )


def _result_dtype(x: Tensor | Quantized) -> DType | None:
    if isinstance(x, Quantized):
        return x.dtype if x.dtype in ("float32", "float16") else None
    return half_dtype_of(x)


def _run(
    x: Tensor | Quantized,
    weight: Tensor | Quantized,
    m_indptr: Tensor | None,
    bias: Tensor | None,
    activation: str | None,
    out: Tensor | None,
    folded: bool = False,
) -> Tensor:
    x_format, a, a_scales, a_global = _parts(x)
    weight_format, b, b_scales, b_global = _parts(weight)
    form = _form(x_format, weight_format, m_indptr is not None, folded, activation)
    dtype = _result_dtype(x) if out is None else None
    return form.run(out, dtype, a, b, a_scales, b_scales, m_indptr, None, bias, None, a_global, b_global)


def _linear_of_stack(x: Quantized, weight: Any, bias: Any, activation: str | None, out: Tensor | None) -> Tensor:
    """Each matrix of a stack has its own tiles and global scale, so they cannot be read as one matrix."""
    framework = framework_of(x.data, "x")
    n = weight.shape[0] // (2 if is_gated(activation) else 1)
    shape = (*x.shape[:2], n)
    if out is None and not framework.mutable and shape[0]:
        results = [_run(x.matrices(i), weight, None, bias, activation, None) for i in range(shape[0])]
        return x.data.__array_namespace__().stack(results)
    if out is None:
        out = framework.empty(x.data, shape, _result_dtype(x) or "bfloat16")
    elif tuple(out.shape) != shape:
        raise ValueError(f"out has shape {tuple(out.shape)} but must have shape {shape}")
    for i in range(shape[0]):
        _run(x.matrices(i), weight, None, bias, activation, out[i])
    return out


@traceable
def linear(
    x: Tensor | Quantized,
    weight: Tensor | Quantized,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`activation(x @ weight.T + bias)` for `x` (..., K) and `weight` (N, K), each 16-bit or `Quantized`.

    A quantised weight is decoded as it is multiplied, and a 16-bit `x` is used as it is. The result has the dtype of
    `x`. Activations are those of `matmul`.
    """
    if isinstance(x, Quantized):
        if x.data.ndim == 3:
            return _linear_of_stack(x, weight, bias, activation, out)
        return _run(x, weight, None, bias, activation, out)
    rank = getattr(x, "ndim", 2)
    if rank > 2 and not is_contiguous(x):
        x = x.reshape(prod(x.shape[:-1]), x.shape[-1]).reshape(x.shape)  # Copies only if rows are unevenly spaced.
    return _run(x, weight, None, bias, activation, out, rank != 2)


@traceable
def grouped_linear(
    x: Tensor | Quantized,
    weight: Tensor | Quantized,
    m_indptr: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`linear` of rows `m_indptr[g]` to `m_indptr[g + 1]` of `x` (T, K) with `weight[g]`, for `weight` (G, N, K).

    `m_indptr` is int32 and stays on the device. `bias` is (N,) or (G, N). Rows of no group are left alone in a given
    `out`, and are zero in a new one.
    """
    if m_indptr is None:
        raise ValueError("m_indptr is None but must be a tensor")
    return _run(x, weight, m_indptr, bias, activation, out)

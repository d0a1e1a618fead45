"""The commonest calls, with the least work for the host: eager, on plain PyTorch tensors, into a new result.

They decide nothing of their own. Whatever needs more than an allocation and a launch is left to `_linear` and `_moe`.
"""

from __future__ import annotations

from functools import cache
from types import NoneType
from typing import Any

import torch

from scalemm._arrays import DType, Tensor, dtype_name
from scalemm._formats import FORMATS, check_given_scale
from scalemm._forms import GATED
from scalemm._moe import moe_form
from scalemm._product import form_of
from scalemm._quantized import Kind
from scalemm._torch import is_autocasting, is_plain, quick_allocator

_TENSOR, _HALVES = torch.Tensor, (torch.bfloat16, torch.float16)


def _allocator(x: Any, args: tuple[Any, ...]) -> Any:
    """What makes a result beside `x`, or None if the call is not a plain one."""
    return quick_allocator(x) if not is_autocasting() and is_plain(args) else None


@cache
def _bound(
    kind: Kind | None,
    x_dtype: torch.dtype,
    rank: int,
    is_dense: bool,
    activation: str | None,
    input_format: str | None,
    lacks_scale: bool,
    out_dtype: DType | None,
) -> tuple[Any, ...] | None:
    """The library's function, any packed N, a gate's shift of N, the result's dtype, and if the scale is global."""
    takes_x = x_dtype in _HALVES or (x_dtype == torch.float32 and input_format is not None)
    if not takes_x or rank not in (2, 3) or out_dtype not in (None, *_HALVES, torch.float32):
        return None
    is_f16, is_folded = input_format is not None and x_dtype == torch.float16, is_dense and rank != 2
    scale_is_global = not lacks_scale and check_given_scale("input_scale", None, input_format).has_global_scale
    form = form_of(None, False, input_format, not lacks_scale, is_f16, kind, not is_dense, is_folded, activation, None)
    if not is_dense and lacks_scale and input_format is not None and FORMATS[input_format].pools_rows:
        return None
    dtype = out_dtype or x_dtype
    return form.function, form.b.packing.rows, int(form.activation in GATED), dtype, scale_is_global


def shortcut(
    x: Tensor,
    weight: tuple[Any, ...],
    m_indptr: Tensor | None,
    bias: Tensor | None,
    activation: str | None,
    input_format: str | None,
    scale: Any,
    out_dtype: DType | None,
) -> Tensor | None:
    """`weight` is from `operand_of`. None means that nothing was done, as with any argument that is wrong."""
    kind, b, b_scales, b_global, zeros, k_order = weight
    if k_order is not None or not (scale is None or type(scale) is _TENSOR):
        return None
    if not (allocate := _allocator(x, (x, b, b_scales, b_global, zeros, m_indptr, bias, scale))):
        return None
    shape = x.shape
    rank = len(shape)
    try:
        bound = _bound(kind, x.dtype, rank, m_indptr is None, activation, input_format, scale is None, out_dtype)
        if bound is None or (rank == 3 and not x.is_contiguous()):
            return None
        function, n, shift, dtype, scale_is_global = bound
        n = (n or b.shape[-2]) >> shift
        if rank == 2:
            out = allocate((shape[0], n), (n, 1), dtype)
        else:
            out = allocate((shape[0], shape[1], n), (shape[1] * n, n, 1), dtype)
        a_scales, a_global = (None, scale) if scale_is_global else (scale, None)
        if zeros is None:
            function(None, True, out, x, b, a_scales, b_scales, m_indptr, None, bias, None, a_global, b_global)
        else:
            rest = a_global, b_global, None, None, None, zeros
            function(None, True, out, x, b, a_scales, b_scales, m_indptr, None, bias, None, *rest)
    except (ValueError, AttributeError, IndexError):
        return None
    return out


@cache
def _bound_layer(
    dtype: torch.dtype,
    input_format: Any,
    scale_types: tuple[type, type],
    kinds: tuple[Kind | None, ...],
    has_up: bool,
    activation: str | None,
    weights_on_input: bool,
) -> tuple[Any, ...] | None:
    """The form, any packed N of the result, and whether each input's scale is a global one."""
    formats = input_format if isinstance(input_format, tuple) else (input_format, input_format)
    if dtype not in _HALVES or len(formats) != 2 or not set(scale_types) <= {_TENSOR, NoneType}:
        return None
    has_scales = tuple(each is _TENSOR for each in scale_types)
    are_global = [
        has_scale and check_given_scale("input_scales", None, format).has_global_scale
        for has_scale, format in zip(has_scales, formats, strict=True)
    ]
    form = moe_form(None, False, dtype_name(dtype), formats, has_scales, kinds, has_up, activation, weights_on_input)
    return form, form.down.packing.rows, *are_global


def layer_shortcut(
    x: Tensor,
    operands: tuple[Any, Any, Any],
    biases: tuple[Any, Any, Any],
    routing: tuple[Any, Any, Any, Any],
    settings: tuple[Any, Any, Any, Any],
) -> Tensor | None:
    """The same for `moe`, with a result like `x`. The tuples hold that function's arguments, as it groups them."""
    (kind, b, scales, factor, zeros, k_order), up, down = operands
    indices, weights, expert_map, workspace = routing
    activation, input_format, input_scales, weights_on_input = settings
    if not (k_order is up[5] is down[5] is None and (input_scales is None or type(input_scales) is tuple)):
        return None
    try:
        x_scale, hidden_scale = (None, None) if input_scales is None else input_scales
        scale_types: tuple[type, type] = type(x_scale), type(hidden_scale)
        kinds, has_up = (kind, up[0], down[0]), up[1] is not None
        bound = _bound_layer(x.dtype, input_format, scale_types, kinds, has_up, activation, bool(weights_on_input))
        if bound is None:
            return None
        form, n, x_is_global, hidden_is_global = bound
        x_scale, x_global = (None, x_scale) if x_is_global else (x_scale, None)
        hidden_scale, hidden_global = (None, hidden_scale) if hidden_is_global else (hidden_scale, None)
        args = (
            x, x_scale, x_global, hidden_scale, hidden_global, indices, weights, expert_map, workspace,
            b, scales, factor, biases[0], zeros,
            up[1], up[2], up[3], biases[1], up[4],
            down[1], down[2], down[3], biases[2], down[4],
        )  # fmt: skip
        if not (allocate := _allocator(x, args)):
            return None
        shape = tuple(x.shape)
        is_dense = x.is_contiguous() and indices.is_contiguous() and weights.is_contiguous()
        if not is_dense or (n or down[1].shape[1]) != shape[-1]:
            return None
        out = allocate(shape, x.stride(), x.dtype)
        form.function(None, True, out, *args)
    except (ValueError, AttributeError, IndexError, TypeError):
        return None
    return out

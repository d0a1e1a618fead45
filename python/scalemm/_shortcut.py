"""The commonest product, with the least work for the host: eager, on plain PyTorch tensors, into a new result.

It decides nothing of its own. Whatever needs more than an allocation and a launch is left to `scalemm._linear`.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch.autograd import profiler

from scalemm._arrays import DType, Tensor
from scalemm._formats import FORMATS, check_given_scale
from scalemm._forms import GATED
from scalemm._product import form_of
from scalemm._quantized import Kind
from scalemm._torch import is_autocasting, is_plain

_TENSOR, _HALVES = torch.Tensor, (torch.bfloat16, torch.float16)
# These are how torch.compile's own code allocates. They bypass the dispatcher, which halves their time.
_empty_on_cpu: Any = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
_empty_on_current_device: Any = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
_current_device: Any = getattr(torch._C, "_cuda_getDevice", None)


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
    if type(x) is not _TENSOR or not (scale is None or type(scale) is _TENSOR) or k_order is not None:
        return None
    if profiler._is_profiler_enabled or is_autocasting():
        return None
    if not is_plain((x, b, b_scales, b_global, zeros, m_indptr, bias, scale)):
        return None
    if x.is_cuda and x.get_device() == _current_device():
        allocate = _empty_on_current_device
    elif x.is_cpu:
        allocate = _empty_on_cpu
    else:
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

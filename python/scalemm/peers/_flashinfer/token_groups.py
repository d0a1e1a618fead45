"""FlashInfer's quantiser to 8 bits with an f32 scale for each group of a token's elements."""

from __future__ import annotations

import struct
from functools import cache
from importlib import import_module
from math import prod

from scalemm._arrays import DType, New, Tensor, dtype_name, framework_of
from scalemm._checks import check_count, check_rank, choose, round_up
from scalemm._forms import F32, FP8, REAL, Operand, Quantize, ScaleRule
from scalemm._tracing import traceable

__all__ = ["per_token_group_quant_8bit"]

_LARGEST = {"float8_e4m3fn": 448, "float8_e5m2": 57344, "int8": 127}


@cache
def _form(group_size: int, eps: float, is_power_of_two: bool) -> Quantize:
    rule = ScaleRule.POW2 if is_power_of_two else ScaleRule.AMAX
    quantized = Operand("the elements", FP8, "the scales", F32, 1, group_size, scale_rule=rule)
    return Quantize(Operand("x", REAL), quantized, amax_floor_bits=struct.unpack("I", struct.pack("f", eps))[0])


def _in_torch(x: Tensor, group_size: int, eps: float, dtype: str, is_power_of_two: bool) -> tuple[Tensor, Tensor]:
    """The kernels round int8's ties to even, and have no groups that are not a multiple of 16."""
    largest, groups = _LARGEST[dtype], x.detach().float().unflatten(-1, (-1, group_size))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=eps) / groups.new_full((), largest)
    scales = scales.log2().ceil().exp2() if is_power_of_two else scales
    values = (groups / scales).clamp(-largest, largest).flatten(-2)
    values = (values + 0.5).floor() if dtype == "int8" else values
    return values.to(getattr(import_module("torch"), dtype)), scales.squeeze(-1)


@traceable
def per_token_group_quant_8bit(
    x: Tensor,
    group_size: int,
    eps: float = 1e-10,
    dst_dtype: DType | None = None,
    column_major_scales: bool = False,
    scale_tma_aligned: bool = False,
    scale_ue8m0: bool = False,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """FP8 or int8 elements shaped like `x` (..., K), and f32 scales (..., K / group_size) of `max(amax, eps)`.

    `scale_ue8m0` raises scales to powers of two. `scale_tma_aligned` pads column-major scales to 16 bytes a column.
    """
    framework = framework_of(x, "x")
    dtype = dtype_name(dst_dtype or "float8_e4m3fn")
    choose("dst_dtype", dtype, _LARGEST)
    check_count("group_size", group_size)
    if x.ndim == 0 or x.shape[-1] % group_size:
        raise ValueError(f"x has shape {tuple(x.shape)} but K must be a multiple of group_size, {group_size}")
    rows, groups = prod(x.shape[:-1]), x.shape[-1] // group_size
    if dtype == "int8" or group_size % 16:
        data, scales = _in_torch(x, group_size, eps, dtype, scale_ue8m0)
    else:
        args = x.reshape(rows, x.shape[-1]), New((rows, x.shape[-1]), dtype), New((rows, groups), "float32")
        _, data, scales = framework.call(_form(group_size, eps, scale_ue8m0), x, args)
    if column_major_scales:
        check_rank("x", x, 2)
        columns = framework.empty(x, (groups, round_up(rows, 4 if scale_tma_aligned else 1)), "float32")[:, :rows].T
        columns[...] = scales
        return data, columns
    return data.reshape(x.shape), scales.reshape(*x.shape[:-1], groups)

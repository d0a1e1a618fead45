"""Weights that are stored as their values in bfloat16, as other readers would misread them quantised.

bfloat16 is finer than any element, so the values and the scales, which lie in a side file, give the elements back.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import scalemm
from scalemm import FORMATS
from scalemm._checks import choose
from scalemm.nn._checkpoints.families import integers
from scalemm.nn._checkpoints.families.family import FLOATS, checked
from scalemm.nn._plain import Plain, stack_matrices

_E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
_BYTES_OF_ONES = {1: 0x38, 2: 0x22}
"""By elements to a byte."""
_KEPT = ("scales", "global_scale", "input_scale", "zero_points", "k_order")


class FloatForm(NamedTuple):
    """How a model holds a weight that is not quantised."""

    name: str
    bias: str
    """The attribute, beside the weight's, for its bias."""
    is_transposed: bool


def values_of(plain: Plain, dtype: torch.dtype) -> Tensor:
    values: Tensor = scalemm.dequantize(plain.weight(), dtype)
    return values


def expand(pieces: Sequence[Plain], is_transposed: bool) -> Tensor:
    """The values of the pieces, one above the other, in the CPU's memory. Only a matrix at a time is made elsewhere."""
    *stack, rows, k = pieces[0].shape
    rows *= len(pieces)
    whole = torch.empty(*stack, *((k, rows) if is_transposed else (rows, k)), dtype=torch.bfloat16, device="cpu")
    for piece, place in zip(pieces, (whole.mT if is_transposed else whole).chunk(len(pieces), -2), strict=True):
        for number, matrix in enumerate(place if stack else [place]):
            matrix.copy_(values_of(piece.matrices(number) if stack else piece, torch.bfloat16))
    return whole


def scales_to_keep(name: str, plain: Plain) -> dict[str, Tensor]:
    # With a zero point, int8 can be finer than bfloat16, so its elements are kept too.
    is_finer = plain.zero_points is not None and integers.bits_of(plain.format) == 8
    parts = (*_KEPT, "data") if is_finer else _KEPT
    return {f"{name}.{part}": tensor for part in parts if (tensor := getattr(plain, part)) is not None}


def contract(name: str, values: Tensor, format: str, kept: Mapping[str, Tensor]) -> Plain:
    """The weight that has these values, given what `scales_to_keep` kept of it."""
    spec, (*stack, rows, k) = choose(f"the format of {name}", format, FORMATS), values.shape
    scale_dtypes = (torch.uint8,) if spec.has_tiled_scales else FLOATS
    grid = (*stack, *spec.scale_grid(rows, k))
    scales = checked(f"{name}.scales", kept.get(f"{name}.scales"), scale_dtypes, grid)
    global_scale, input_scale = (
        checked(key, kept[key], (torch.float32,), tuple(stack)) if key in kept else None
        for key in (f"{name}.global_scale", f"{name}.input_scale")
    )
    zero_points, k_order = (
        checked(key, kept[key], (dtype,), shape) if key in kept else None
        for key, dtype, shape in (
            (f"{name}.zero_points", torch.int8, grid),
            (f"{name}.k_order", torch.int32, (*stack, k)),
        )
    )
    if k_order is not None and (k_order.sort().values != torch.arange(k, device=k_order.device)).any():
        raise ValueError(f"{name}.k_order must name each of the {k} columns once")
    outline = Plain(format, values, scales, global_scale, input_scale, None, zero_points, k_order)
    if (key := f"{name}.data") in kept:
        plain = outline._replace(data=checked(key, kept[key], (torch.int8,), tuple(values.shape)))
        return _unchanged(name, plain, values)
    if stack:
        return stack_matrices([_with_elements(name, outline.matrices(number)) for number in range(stack[0])])
    return _with_elements(name, outline)


def _float_elements(matrix: Plain) -> Tensor:
    spec, values = FORMATS[matrix.format], matrix.data
    packed, dtype = spec.elements_per_byte, getattr(torch, spec.data_dtype)
    ones = torch.full_like(values[:, ::packed], _BYTES_OF_ONES[packed], dtype=torch.uint8).contiguous()
    steps = values_of(matrix._replace(data=ones.view(dtype)), torch.float32)
    elements = (values.float() / steps.where(steps != 0, 1)).contiguous()
    if packed == 1:
        return elements.to(dtype)
    codes = torch.bucketize(elements.abs(), elements.new_tensor(_E2M1_MIDPOINTS), out_int32=True).byte()
    codes |= elements.signbit().byte() << 3
    return codes[:, 0::2] | codes[:, 1::2] << 4


def _integer_elements(matrix: Plain) -> Tensor:
    values = matrix.data if matrix.k_order is None else matrix.data[:, matrix.k_order]
    k, bits, steps = values.shape[1], integers.bits_of(matrix.format), matrix.scales.float()
    groups = torch.arange(k, device=values.device) // (FORMATS[matrix.format].block_k or k)
    levels = (values.float() / steps.where(steps != 0, 1)[:, groups]).round()
    codes = (levels + integers.zero_point_codes(matrix)[:, groups]).clamp(0, (1 << bits) - 1).byte()
    return integers.data_of(codes, bits)


def _with_elements(name: str, matrix: Plain) -> Plain:
    """`matrix` holds values in place of its elements."""
    find = _integer_elements if FORMATS[matrix.format].is_integer else _float_elements
    return _unchanged(name, matrix._replace(data=find(matrix)), matrix.data)


def _unchanged(name: str, matrix: Plain, values: Tensor) -> Plain:
    if not torch.equal(values_of(matrix, torch.bfloat16), values):
        raise ValueError(
            f"{name} has been changed since it was saved, and no longer fits its scales in {matrix.format}"
        )
    return matrix

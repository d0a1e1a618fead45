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
from scalemm.nn._checkpoints.families.family import checked
from scalemm.nn._plain import Plain, stack_matrices

_E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
_BYTES_OF_ONES = {1: 0x38, 2: 0x22}
"""By elements to a byte."""
_KEPT = ("scales", "global_scale", "input_scale")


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
    return {f"{name}.{part}": tensor for part in _KEPT if (tensor := getattr(plain, part)) is not None}


def contract(name: str, values: Tensor, format: str, kept: Mapping[str, Tensor]) -> Plain:
    """The weight that has these values, given what `scales_to_keep` kept of it."""
    spec, (*stack, rows, k) = choose(f"the format of {name}", format, FORMATS), values.shape
    scale_dtype = torch.uint8 if spec.has_tiled_scales else torch.float32
    grid = (*stack, *spec.scale_grid(rows, k))
    scales = checked(f"{name}.scales", kept.get(f"{name}.scales"), (scale_dtype,), grid)
    global_scale, input_scale = (
        checked(key, kept[key], (torch.float32,), tuple(stack)) if key in kept else None
        for key in (f"{name}.global_scale", f"{name}.input_scale")
    )
    outline = Plain(format, values, scales, global_scale, input_scale)
    if stack:
        return stack_matrices([_with_elements(name, outline.matrices(number)) for number in range(stack[0])])
    return _with_elements(name, outline)


def _with_elements(name: str, matrix: Plain) -> Plain:
    """`matrix` holds values in place of its elements."""
    spec, values = FORMATS[matrix.format], matrix.data
    packed, dtype = spec.elements_per_byte, getattr(torch, spec.data_dtype)
    ones = torch.full_like(values[:, ::packed], _BYTES_OF_ONES[packed], dtype=torch.uint8).contiguous()
    steps = values_of(matrix._replace(data=ones.view(dtype)), torch.float32)
    elements = (values.float() / steps.where(steps != 0, 1)).contiguous()
    if packed == 1:
        data = elements.to(dtype)
    else:
        codes = torch.bucketize(elements.abs(), elements.new_tensor(_E2M1_MIDPOINTS), out_int32=True).byte()
        codes |= elements.signbit().byte() << 3
        data = codes[:, 0::2] | codes[:, 1::2] << 4
    matrix = matrix._replace(data=data)
    if not torch.equal(values_of(matrix, torch.bfloat16), values):
        raise ValueError(
            f"{name} has been changed since it was saved, and no longer fits its scales in {matrix.format}"
        )
    return matrix

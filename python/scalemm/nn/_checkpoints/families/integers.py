"""What the families of integer weights share: codes in 32-bit words, zero points, and activation order.

A code is unsigned, and stands for itself less half the range. Field i of a word lies above field i - 1.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from scalemm import FORMATS
from scalemm._checks import ceil_div, check_choice
from scalemm._formats import INTEGER_GROUPS
from scalemm.nn._checkpoints.families.family import FLOATS, Parts, Shape, check_finite
from scalemm.nn._plain import Plain

WORDS = (torch.int32,)
ROW_FORMATS = tuple(name for name, spec in FORMATS.items() if spec.is_integer and spec.block_rows)


def integer_format(bits: object, group_size: object, widths: tuple[int, ...] = (4, 8)) -> str:
    """A `group_size` of -1 is all of K."""
    check_choice("bits", bits, widths)
    check_choice("group_size", group_size, (-1, *INTEGER_GROUPS))
    return next(name for name in ROW_FORMATS if (bits_of(name), group_size_of(name)) == (bits, group_size))


def bits_of(format: str) -> int:
    return 8 // FORMATS[format].elements_per_byte


def group_size_of(format: str) -> int:
    return FORMATS[format].block_k or -1


def word_count(codes: int, bits: int) -> int:
    return ceil_div(codes * bits, 32)


def _bytes_of(words: Tensor) -> Tensor:
    return words.flatten().contiguous().view(torch.uint8).view(*words.shape[:-1], -1)


def _split(data: Tensor, bits: int) -> Tensor:
    return data if bits == 8 else torch.stack((data & 15, data >> 4), -1).flatten(-2)


def _join(codes: Tensor, bits: int) -> Tensor:
    return codes if bits == 8 else codes[..., 0::2] | codes[..., 1::2] << 4


def codes_in(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` along the last axis, one to a byte."""
    return _split(_bytes_of(words), bits)[..., :count]


def words_of(codes: Tensor, bits: int) -> Tensor:
    data = _join(functional.pad(codes, (0, -codes.shape[-1] % (32 // bits))), bits)
    return data.flatten().contiguous().view(torch.int32).view(*codes.shape[:-1], -1)


def signed(codes: Tensor, bits: int) -> Tensor:
    return (codes - (1 << bits - 1)).view(torch.int8)


def unsigned(values: Tensor, bits: int) -> Tensor:
    return values.view(torch.uint8) + (1 << bits - 1)


def data_of(codes: Tensor, bits: int) -> Tensor:
    """The `data` of a `Plain`."""
    return (signed(codes, bits) if bits == 8 else _join(codes, bits)).contiguous()


def data_in(words: Tensor, bits: int, k: int) -> Tensor:
    """The same from words along K. Four-bit codes lie there as they do in `data`."""
    return _bytes_of(words)[..., : k // 2] if bits == 4 else data_of(codes_in(words, bits, k), bits)


def stored_codes(plain: Plain) -> Tensor:
    return unsigned(plain.data, 8) if bits_of(plain.format) == 8 else _split(plain.data, 4)


def natural_codes(plain: Plain) -> Tensor:
    """With K in the order of the inputs, as checkpoints have it."""
    codes = stored_codes(plain)
    return codes if plain.k_order is None else codes[..., plain.k_order.argsort()]


def zero_point_codes(plain: Plain) -> Tensor:
    zero_points = torch.zeros_like(plain.scales, dtype=torch.int8) if plain.zero_points is None else plain.zero_points
    return unsigned(zero_points, bits_of(plain.format))


def groups_of_columns(plain: Plain) -> Tensor:
    k = plain.shape[-1]
    places = torch.arange(k, device=plain.data.device) if plain.k_order is None else plain.k_order.argsort()
    return (places // (FORMATS[plain.format].block_k or k)).int()


def narrowed(scales: Tensor) -> Tensor:
    """In float16, which readers expect, unless that would round them. Any scale serves a block of zeros."""
    halves = scales.half()
    return halves if ((halves.float() - scales.float()).abs() <= torch.finfo(torch.float32).tiny).all() else scales


def matrix_shape(parts: Parts, part: str, *dtypes: torch.dtype) -> Shape:
    stored = parts.read(part, dtypes)
    if stored.ndim not in (2, 3) or not stored.numel():
        raise ValueError(f"{parts.name(part)} has shape {tuple(stored.shape)} but must be a matrix or a stack of them")
    return tuple(stored.shape)


def count_groups(parts: Parts, format: str, k: int) -> int:
    if k % FORMATS[format].elements_per_byte:
        raise ValueError(f"{parts.layer} cannot be {format}, as the layer has {k} input features")
    return FORMATS[format].scale_grid(1, k)[1]


def read_scales(parts: Parts, part: str, *shapes: Shape) -> Tensor:
    scales = parts.read(part, FLOATS, *shapes)
    check_finite(parts.name(part), scales)
    return scales


def integer_plain(format: str, data: Tensor, scales: Tensor, zero_points: Tensor | None) -> Plain:
    """Zero points that are all zero are left out."""
    zero_points = zero_points.contiguous() if zero_points is not None and zero_points.any() else None
    scales = scales if FORMATS[format].keeps_scale_dtype else scales.float()
    return Plain(format, data, scales.contiguous(), zero_points=zero_points)


def sorted_by_group(plain: Plain, parts: Parts, part: str) -> Plain:
    """Brings each group's columns together, given the group of each column in `part`."""
    *stack, _, k = plain.shape
    groups, natural = parts.read(part, (torch.int32, torch.int64), (*stack, k)), groups_of_columns(plain)
    if (groups == natural).all():
        return plain
    in_order, k_order = groups.sort(stable=True)
    if (in_order != natural).any():
        size = int((natural == 0).sum())
        raise ValueError(f"{parts.name(part)} has unequal groups, but must give each of them {size} columns")
    codes = stored_codes(plain).gather(-1, k_order[..., None, :].expand(plain.shape))
    return plain._replace(data=data_of(codes, bits_of(plain.format)), k_order=k_order.int())


def named_tensors(name: str, plain: Plain, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """With the bias, by their whole names."""
    if plain.global_scale is not None:
        raise ValueError(f"{name} has a global scale, which no checkpoint of {plain.format} holds")
    if plain.zero_points is not None and (zero_point_codes(plain) >> bits_of(plain.format) - 1 > 1).any():
        raise ValueError(f"{name} has a zero point outside the range of {plain.format}")
    every = tensors | {"bias": plain.bias}
    return {f"{name}.{part}": tensor for part, tensor in every.items() if tensor is not None}

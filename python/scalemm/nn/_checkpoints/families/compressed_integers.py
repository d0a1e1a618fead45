"""The tensors of compressed-tensors' integer layers: `pack-quantized` in words, and `int-quantized` one to a byte.

Its writers have put 4-bit weights and zero points in either form under both names, so the tensors decide.
"""

from __future__ import annotations

import torch
from torch import Tensor

from scalemm import FORMATS
from scalemm.nn._checkpoints.families import integers
from scalemm.nn._checkpoints.families.family import FLOATS, Parts, Scheme, Shape
from scalemm.nn._plain import Plain

PARTS = ("weight_shape", "weight_zero_point", "weight_g_idx", "input_zero_point")
"""Those that no layer of floats has."""
LAYOUTS = ("pack-quantized", "int-quantized")
_DATA = ("weight_packed", "weight")
_BYTES = (torch.int8,)
_SIZES = (torch.int64, torch.int32)


def layout_of(scheme: Scheme) -> str:
    return LAYOUTS[scheme.input_format is not None and integers.bits_of(scheme.format) == 8]


def stored_shape(parts: Parts, scheme: Scheme) -> Shape:
    part = parts.first(_DATA)
    *leading, columns = integers.matrix_shape(parts, part, *integers.WORDS, *_BYTES)
    if parts.tensors[part].dtype in _BYTES:
        return (*leading, columns)
    if "weight_shape" in parts.tensors:
        return (*leading, int(parts.read("weight_shape", _SIZES, (len(leading) + 1,))[-1]))
    return (*leading, columns * 32 // integers.bits_of(scheme.format))


def _read_bytes(parts: Parts, part: str, bits: int, *shapes: Shape) -> Tensor:
    values = parts.read(part, _BYTES, *shapes)
    if bits == 4 and ((values < -8) | (values > 7)).any():
        raise ValueError(f"{parts.name(part)} holds a value outside -8 to 7, but the config gives it 4 bits")
    return values


def _is_in_words(parts: Parts, part: str) -> bool:
    return part in parts.tensors and parts.tensors[part].dtype in integers.WORDS


def _read_data(parts: Parts, bits: int, shape: Shape) -> Tensor:
    part, (*leading, k) = parts.first(_DATA), shape
    if "weight_shape" in parts.tensors and (noted := parts.read("weight_shape", _SIZES).tolist()) != list(shape):
        raise ValueError(f"{parts.name('weight_shape')} is {noted} but must be {list(shape)}")
    if _is_in_words(parts, part):
        return integers.data_in(parts.read(part, integers.WORDS, (*leading, integers.word_count(k, bits))), bits, k)
    values = _read_bytes(parts, part, bits, shape)
    return values if bits == 8 else integers.data_of(integers.unsigned(values, bits), bits)


def _read_zero_points(parts: Parts, bits: int, grids: list[Shape]) -> Tensor:
    part, (*stack, rows, groups) = "weight_zero_point", grids[0]
    if not _is_in_words(parts, part):
        return _read_bytes(parts, part, bits, *grids)
    words = parts.read(part, integers.WORDS, (*stack, integers.word_count(rows, bits), groups))
    return integers.signed(integers.codes_in(words.mT, bits, rows).mT, bits)


def _read_input_scale(parts: Parts, scheme: Scheme, stack: list[int]) -> Tensor | None:
    """Inputs that have a zero point stay 16-bit, and need neither tensor."""
    is_shifted = "input_zero_point" in parts.tensors and parts.read("input_zero_point", (*_BYTES, *_SIZES)).any()
    if is_shifted and scheme.input_format is not None:
        raise ValueError(f"{parts.name('input_zero_point')} is not zero, but the config has symmetric inputs")
    if "input_scale" not in parts.tensors:
        return None
    scale = parts.read("input_scale", FLOATS, tuple(stack), (*stack, 1), (*stack, 1, 1)).float()
    return scale if scheme.calibrated and (scale.isfinite() & (scale > 0)).all() else None


def read(parts: Parts, scheme: Scheme, shape: Shape) -> Plain:
    format, (*stack, rows, k) = scheme.format, shape
    bits, groups = integers.bits_of(format), integers.count_groups(parts, format, k)
    grids: list[Shape] = [(*stack, rows, groups), *([(*stack, rows)] if groups == 1 else [])]
    if not FORMATS[format].block_rows:
        grids = [(*stack, 1, 1), (*stack, 1), tuple(stack)]
    data, scales = _read_data(parts, bits, shape), integers.read_scales(parts, "weight_scale", *grids)
    # Early writers stored zeros for a symmetric weight too.
    has_zero_points = scheme.has_zero_points or "weight_zero_point" in parts.tensors
    zero_points = _read_zero_points(parts, bits, grids) if has_zero_points else None
    plain = integers.integer_plain(format, data, scales, zero_points)
    if plain.zero_points is not None and not scheme.has_zero_points:
        raise ValueError(f"{parts.name('weight_zero_point')} is not zero, but the config has symmetric weights")
    if scheme.has_order or "weight_g_idx" in parts.tensors:
        is_unset = (parts.read("weight_g_idx", _SIZES) == -1).any()
        plain = plain if is_unset else integers.sorted_by_group(plain, parts, "weight_g_idx")
    return plain._replace(input_scale=_read_input_scale(parts, scheme, stack))


def encode(name: str, plain: Plain, scheme: Scheme) -> dict[str, Tensor]:
    bits, codes = integers.bits_of(plain.format), integers.natural_codes(plain)
    is_packed = layout_of(scheme) == LAYOUTS[0]
    tensors = {"weight_scale": plain.scales if FORMATS[plain.format].block_rows else plain.scales.reshape(1)}
    if is_packed:
        tensors["weight_packed"] = integers.words_of(codes, bits)
        tensors["weight_shape"] = torch.tensor(plain.shape, device="cpu")
    else:
        tensors["weight"] = integers.signed(codes, bits)
    if plain.zero_points is not None:
        in_words = integers.words_of(integers.zero_point_codes(plain).mT, bits).mT
        tensors["weight_zero_point"] = in_words if is_packed else plain.zero_points
    if plain.k_order is not None:
        tensors["weight_g_idx"] = integers.groups_of_columns(plain)
    if scheme.calibrated and plain.input_scale is not None:
        tensors["input_scale"] = plain.input_scale.reshape(1)
    return integers.named_tensors(name, plain, tensors)

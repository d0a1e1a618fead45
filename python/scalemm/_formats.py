"""The named formats. All that the package knows of one is its row in this table."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from math import inf
from numbers import Real
from typing import Any, NamedTuple

from scalemm._arrays import Tensor, half_dtype_of
from scalemm._checks import ceil_div, choose, round_up
from scalemm._forms import F32, FP4, FP8, TYPE_NAMES, WIDE, Operand, ScaleLayout, ScaleRule, Type, Types

TILE_ROWS, TILE_BLOCKS = 128, 4


class Format(NamedTuple):
    """How the elements and scales of a `Quantized` are held. A block size of 0 spans its whole axis."""

    element: Type
    scale: Type
    block_rows: int
    block_k: int
    elements_per_byte: int = 1
    """Along K, the first in the lowest bits."""
    has_tiled_scales: bool = False
    """Whether the scales are in the 128x4 layout."""
    has_global_scale: bool = False
    """Whether `quantize` finds a global scale. `pack_weight` takes one in any format."""
    scale_rule: ScaleRule = ScaleRule.AMAX

    @property
    def element_dtype(self) -> str:
        return TYPE_NAMES[self.element]

    @property
    def data_dtype(self) -> str:
        return self.element_dtype if self.elements_per_byte == 1 else "uint8"

    @property
    def scale_dtype(self) -> str:
        return TYPE_NAMES[self.scale]

    @property
    def stored_scale_dtype(self) -> str:
        """PyTorch cannot save an exported program that holds e8m0, so such scales are kept as bytes."""
        return "uint8" if self.scale == Type.E8M0 else self.scale_dtype

    @property
    def is_integer(self) -> bool:
        return self.element in (Type.I8, Type.I4)

    @property
    def keeps_scale_dtype(self) -> bool:
        """Whether scales may also be float16 or float32, since neither 16-bit type holds the other's values."""
        return self.scale == Type.BF16

    def scale_dtype_for(self, x: Tensor) -> str:
        """That in which `quantize` stores the scales of `x`."""
        return half_dtype_of(x) if self.keeps_scale_dtype else self.stored_scale_dtype

    @property
    def pools_rows(self) -> bool:
        """Whether a scale that is found from the values depends on more than one row."""
        return self.block_rows != 1 or self.has_global_scale

    def scale_grid(self, rows: int, k: int) -> tuple[int, int]:
        """The counts of row blocks and K blocks, which are the shape of scales in plain order."""
        row_blocks = ceil_div(rows, self.block_rows) if self.block_rows else 1
        return row_blocks, ceil_div(k, self.block_k) if self.block_k else 1

    def stored_scales_shape(self, rows: int, k: int) -> tuple[int, int]:
        row_blocks, k_blocks = self.scale_grid(rows, k)
        if self.has_tiled_scales:
            return round_up(row_blocks, TILE_ROWS), round_up(k_blocks, TILE_BLOCKS)
        return row_blocks, k_blocks


INTEGER_GROUPS = (16, 32, 64, 128, 256, 512, 1024)

FORMATS: Mapping[str, Format] = {
    "fp8": Format(Type.E4M3, Type.F32, 0, 0),
    "fp8_row": Format(Type.E4M3, Type.F32, 1, 0),
    "fp8_1x128": Format(Type.E4M3, Type.F32, 1, 128),
    "fp8_1x128_pow2": Format(Type.E4M3, Type.F32, 1, 128, scale_rule=ScaleRule.POW2),
    "fp8_128x128": Format(Type.E4M3, Type.F32, 128, 128),
    "mxfp8": Format(Type.E4M3, Type.E8M0, 1, 32, has_tiled_scales=True),
    "mxfp4": Format(Type.E2M1, Type.E8M0, 1, 32, elements_per_byte=2, has_tiled_scales=True),
    "nvfp4": Format(Type.E2M1, Type.E4M3, 1, 16, elements_per_byte=2, has_tiled_scales=True, has_global_scale=True),
    "int8": Format(Type.I8, Type.F32, 0, 0),
    "int8_row": Format(Type.I8, Type.F32, 1, 0),
    **{f"int8_1x{group}": Format(Type.I8, Type.BF16, 1, group) for group in INTEGER_GROUPS},
    "int4_row": Format(Type.I4, Type.BF16, 1, 0, elements_per_byte=2),
    **{f"int4_1x{group}": Format(Type.I4, Type.BF16, 1, group, elements_per_byte=2) for group in INTEGER_GROUPS},
}


def format_name(element: int, scale: int, block_rows: int, block_k: int) -> str:
    """What to call an operand of any call, whose elements and scales may be of no named format."""
    for name, spec in FORMATS.items():
        takes_scale = spec.scale == scale or (spec.keeps_scale_dtype and WIDE.allowed >> scale & 1)
        if takes_scale and (spec.element, spec.block_rows, spec.block_k) == (element, block_rows, block_k):
            return name
    block = f"{block_rows or 'rows'} x {block_k or 'K'}"
    return TYPE_NAMES[Type(element)] + (f" with {TYPE_NAMES[Type(scale)]} scales for each {block}" if scale else "")


_TAKE_A_SCALE = {name: spec for name, spec in FORMATS.items() if spec.has_global_scale or not spec.block_k}


def check_given_scale(name: str, scale: Any, format: str | None) -> Format:
    """Returns the format, which must have a scale that spans K."""
    if isinstance(scale, Real) and not 0 < float(scale) < inf:
        raise ValueError(f"{name} is {scale} but must be positive and finite")
    return _TAKE_A_SCALE.get(format or "") or choose(f"with {name} given, the format", format, _TAKE_A_SCALE)


# CuPy has no FP8, so its elements may come as bytes too.
_DATA_TYPES = {
    Type.E4M3: replace(FP8, bytes=Type.E4M3),
    Type.E2M1: FP4,
    Type.I8: Types.of(Type.I8),
    Type.I4: Types.of(Type.I4),
}


def operand_in(spec: Format, name: str, scale_name: str) -> Operand:
    """How the library reads or writes the parts of a `Quantized`."""
    scale_types = WIDE if spec.keeps_scale_dtype else Types.of(spec.scale)
    return Operand(
        name,
        _DATA_TYPES[spec.element],
        scale_name,
        Types.or_bytes(spec.scale) if spec.has_tiled_scales else scale_types,
        spec.block_rows,
        spec.block_k,
        ScaleLayout.TILED_128X4 if spec.has_tiled_scales else ScaleLayout.STRIDED,
    )


def cast_operand(format: str, has_scale: bool, is_f16: bool) -> Operand:
    """An `x` that the library quantises inside the product."""
    spec = FORMATS[format]
    cast = Operand("x", WIDE, "input_scale", block_rows=spec.block_rows, block_k=spec.block_k, cast_type=spec.element)
    if has_scale and not spec.has_global_scale:
        return replace(cast, scale_types=F32)
    scale_type = Type.F16 if spec.keeps_scale_dtype and is_f16 else spec.scale
    return replace(cast, global_name="input_scale", scale_rule=spec.scale_rule, cast_scale_type=scale_type)

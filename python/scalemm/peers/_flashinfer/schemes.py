"""The formats and layouts that FlashInfer's quantisers write, as forms."""

from __future__ import annotations

from enum import IntEnum
from functools import cache
from typing import NamedTuple

from scalemm._checks import ceil_div, choose, round_up
from scalemm._forms import (
    FP4,
    FP8,
    REAL,
    Activation,
    Axes,
    GlobalScale,
    Grouping,
    Operand,
    Quantize,
    RowOrder,
    ScaleLayout,
    ScaleRule,
    Type,
    Types,
)


class SfLayout(IntEnum):
    """Where one-byte scales lie: in tiles of 128 or 8 rows by 4 blocks, or in plain rows."""

    layout_128x4 = 0
    layout_8x4 = 1
    layout_linear = 2


_LAYOUTS = {
    SfLayout.layout_128x4: (ScaleLayout.TILED_128X4, 128),
    SfLayout.layout_8x4: (ScaleLayout.TILED_8X4, 8),
    SfLayout.layout_linear: (ScaleLayout.STRIDED, 1),
}


def layout_of(is_swizzled: bool, is_8x4: bool = False, layout: SfLayout | None = None) -> SfLayout:
    if layout is not None:
        return layout
    return SfLayout(bool(is_8x4)) if is_swizzled else SfLayout.layout_linear


class Scheme(NamedTuple):
    element: Type
    scale: Type
    block: int
    layout: SfLayout = SfLayout.layout_128x4
    shuffled: bool = False
    global_scale: GlobalScale = GlobalScale.DIVIDES
    activation: Activation = Activation.NONE

    def scales_shape(self, rows: int, k: int) -> tuple[int, int]:
        blocks = ceil_div(k, self.block)
        if self.layout == SfLayout.layout_linear:
            return rows, blocks
        return round_up(rows, choose("the scale layout", self.layout, _LAYOUTS)[1]), round_up(blocks, 4)


@cache
def form_of(
    scheme: Scheme, names: tuple[str, str, str, str], grouping: Grouping = Grouping.DENSE, inverse: bool = False
) -> Quantize:
    """`names` are those of the real values, the elements, the scales and the global scale."""
    real_name, data_name, scale_name, global_name = names
    if scheme.shuffled and scheme.layout != SfLayout.layout_128x4:
        raise ValueError(f"sfLayout is {scheme.layout!r} but must be layout_128x4 with do_shuffle")
    quantized = Operand(
        data_name,
        FP4 if scheme.element == Type.E2M1 else FP8,
        scale_name,
        Types.or_bytes(scheme.scale),
        1,
        scheme.block,
        choose("the scale layout", scheme.layout, _LAYOUTS)[0],
        axes=Axes.FOLDED,
        row_order=RowOrder(scheme.shuffled),
        global_name=global_name,
        global_scale=scheme.global_scale,
        scale_rule=ScaleRule.AMAX,
    )
    real = Operand(real_name, REAL, axes=Axes.FOLDED)
    return Quantize(real, quantized, grouping, inverse=inverse, activation=scheme.activation)

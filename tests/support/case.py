"""A test case: a value on every axis of the descriptor, and the kind of data to run it on. It holds no buffers."""

import dataclasses
import math
from typing import NamedTuple

from support import binding
from support.binding import (
    Activation,
    GlobalScale,
    Grouping,
    ScaleLayout,
    ScaleRule,
    Type,
)
from support.formats import BITS, NIBBLES

STRIDED_LAYOUTS = ("packed", "padded", "odd", "transposed", "transposed_padded", "sliced")
TILED_LAYOUTS = {
    "128x4": ScaleLayout.TILED_128X4,
    "8x4": ScaleLayout.TILED_8X4,
    "128x4_per_group": ScaleLayout.TILED_128X4_PER_GROUP,
}
ROW_GROUPINGS = (Grouping.OFFSETS, Grouping.ALIGNED_ENDS, Grouping.ROW_INDEX)
K_GROUPINGS = (Grouping.K_SIZES, Grouping.K_PACKED)
GATED = (Activation.SWIGLU, Activation.SWIGLU_OSS, Activation.GEGLU, Activation.GEGLU_TANH)
CAST_RULES = (ScaleRule.GIVEN, ScaleRule.AMAX, ScaleRule.POW2)


def ceil_div(value, step):
    return -(-value // step)


def round_up(value, step):
    return ceil_div(value, step) * step


def strides_of(layout, shape, type_):
    """The element strides of a (groups, rows, columns) array. An "odd" array also starts off alignment."""
    _, rows, columns = (max(extent, 1) for extent in shape)
    step = 2 if type_ in NIBBLES else 1
    if layout.startswith("transposed"):
        column = rows if layout == "transposed" else round_up(rows, 16) + 16
        return columns * column, 1, column
    row, column, spare_rows = {
        "packed": (round_up(columns, step), 1, 0),
        "padded": (round_up(columns, 32) + 32, 1, 3),
        "odd": ((ceil_div(columns, step) + 1 | 1) * step, 1, 1),
        "sliced": (2 * columns + 3, 2, 0),
        # Rows so far apart that the last one's offset overflows 32 bits.
        "distant": (round_up(max(columns, 2**32 * step // max(rows - 1, 1)), 32), 1, 0),
    }[layout]
    return (rows + spare_rows) * row, row, column


class _Record:
    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def __repr__(self):
        """Python source for the value, without its defaults: paste it into a test to replay a failure."""
        fields = [field.name for field in dataclasses.fields(self) if getattr(self, field.name) != field.default]
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in fields)})"


@dataclasses.dataclass(frozen=True, repr=False)
class Format(_Record):
    """How a scaled matrix is stored."""

    type: Type
    scale_type: Type = Type.NONE
    block_rows: int = 0
    block_k: int = 0
    scale_layout: str = "packed"
    layout: str = "packed"
    shuffled: bool = False
    global_scale: GlobalScale = GlobalScale.NONE
    global_scale_per_group: bool = False
    cast_type: Type = Type.NONE
    cast_rule: ScaleRule = ScaleRule.GIVEN
    computes_global_scale: bool = False  # For A, where every row is in use.
    zero_points: str | None = None  # For B: their layout.
    prepacked: bool = False  # For B: all that, and then smm_pack().

    @property
    def multiplied_type(self):
        return self.cast_type or self.type

    @property
    def passes_scales(self):
        return self.scale_type != Type.NONE and self.cast_rule == ScaleRule.GIVEN

    def scale_shape(self, shape):
        groups, rows, k = shape
        row_blocks = ceil_div(rows, self.block_rows) if self.block_rows else 1
        return groups, row_blocks, ceil_div(k, self.block_k) if self.block_k else 1

    def descriptor(self, shape):
        operand = binding.Operand(
            type=self.type,
            row_order=int(self.shuffled),
            alignment=ceil_div(BITS[self.type], 8) if self.layout == "odd" else 0,
            global_scale=self.global_scale,
            global_scale_per_group=self.global_scale_per_group,
            cast_type=self.cast_type,
            cast_rule=self.cast_rule,
        )
        if self.layout != "packed":
            operand.group_stride, operand.row_stride, operand.k_stride = strides_of(self.layout, shape, self.type)
        if self.scale_type != Type.NONE:
            operand.scales = self.scales_descriptor(shape)
            operand.scales_alignment = BITS[self.scale_type] // 8 if self.scale_layout == "odd" else 16
        return operand

    def scales_descriptor(self, shape):
        scales = binding.Scales(type=self.scale_type, block_rows=self.block_rows, block_k=self.block_k)
        if self.scale_layout in TILED_LAYOUTS:
            scales.layout = TILED_LAYOUTS[self.scale_layout]
        elif self.scale_layout != "packed":
            strides = strides_of(self.scale_layout, self.scale_shape(shape), self.scale_type)
            scales.group_stride, scales.row_stride, scales.k_stride = strides
        return scales


class Spread(NamedTuple):
    """Alpha or bias. `axes` holds those of g(roup), m and n along which it varies."""

    type: Type
    axes: str


@dataclasses.dataclass(frozen=True, repr=False)
class Case(_Record):
    m: int
    n: int
    k: int
    a: Format
    b: Format
    grouping: Grouping = Grouping.DENSE
    groups: int = 1
    counts: tuple = ()
    group_alignment: int = 0
    alpha: Spread | None = None
    bias: Spread | None = None
    c_type: Type = Type.NONE
    c_layout: str = "packed"  # Or "in_place", with D's type.
    d_type: Type = Type.F32
    d_layout: str = "packed"
    d_rule: ScaleRule | None = None  # Quantises the result, with an f32 scale for each 1 x 128.
    d_scale_layout: str = "packed"
    activation: Activation = Activation.NONE
    gate_limit: float = 0.0
    output_scale: float | None = None
    batch_invariant: bool = False
    b_is_constant: bool = False
    zero_unused_rows: bool = False
    sm_limit: int = 0
    expected_rows: int = 0
    kernel: str | None = None
    data: str = "normal"  # Or "exact", "same_sign" or "outliers".
    padding: int = 0xFF  # The byte in every unused place of an input. 0xFF is NaN in each type that has one.
    seed: int = 0

    @property
    def a_shape(self):
        return self.groups if self.grouping in (Grouping.BATCHED, Grouping.MASKED) else 1, self.m, self.k

    @property
    def b_shape(self):
        return 1 if self.grouping in K_GROUPINGS else self.groups, self.n, self.k

    @property
    def c_shape(self):
        return 1 if self.grouping in ROW_GROUPINGS else self.groups, self.m, self.n

    @property
    def d_shape(self):
        return *self.c_shape[:2], self.n // 2 if self.activation in GATED else self.n

    @property
    def d_format(self):
        """With a `d_rule`."""
        return Format(self.d_type, Type.F32, 1, 128, self.d_scale_layout, self.d_layout)

    @property
    def is_exact(self):
        """Whether no step before the last rounding has an error, in any order of summing."""
        return (
            self.data == "exact"
            and self.activation in (Activation.NONE, Activation.RELU)
            and ScaleRule.AMAX not in (self.a.cast_rule, self.b.cast_rule)
            and math.frexp(self.output_scale or 1)[0] == 0.5
        )

    def spread_shape(self, spread):
        extents = {"g": self.groups, "m": self.m, "n": self.n}
        return tuple(extent if axis in spread.axes else 1 for axis, extent in extents.items())

    def _spread_descriptor(self, spread):
        if spread is None:
            return binding.Broadcast()
        strides = strides_of("packed", self.spread_shape(spread), spread.type)
        group, row, column = (stride * (axis in spread.axes) for axis, stride in zip("gmn", strides, strict=True))
        return binding.Broadcast(type=spread.type, row_stride=row, column_stride=column, group_stride=group)

    def descriptor(self):
        c_layout = self.d_layout if self.c_layout == "in_place" else self.c_layout
        same_names = "m n k groups grouping group_alignment activation batch_invariant b_is_constant zero_unused_rows"
        desc = binding.GemmDesc(
            **{name: getattr(self, name) for name in (*same_names.split(), "sm_limit", "expected_rows", "gate_limit")},
            a=self.a.descriptor(self.a_shape),
            b=self.b.descriptor(self.b_shape),
            alpha=self._spread_descriptor(self.alpha),
            bias=self._spread_descriptor(self.bias),
            c=_matrix_descriptor(self.c_type, c_layout, self.c_shape),
            d=_matrix_descriptor(self.d_type, self.d_layout, self.d_shape),
            has_output_scale=self.output_scale is not None,
            kernel=self.kernel and self.kernel.encode(),
            d_scales=self.d_format.scales_descriptor(self.d_shape) if self.d_rule else binding.Scales(),
            d_rule=self.d_rule or 0,
            a_computes_global_scale=self.a.computes_global_scale,
            b_zero_points=_matrix_descriptor(
                Type.I8 if self.b.zero_points else Type.NONE, self.b.zero_points, self.b.scale_shape(self.b_shape)
            ),
        )
        if self.b.prepacked:
            desc.b_packing = binding.query_packing(desc).packing
            if not desc.b_packing:
                raise binding.UnsupportedError("no packed layout holds this B")
        return desc

    def plan(self, device):
        return binding.Plan(self.descriptor(), device)


def _matrix_descriptor(type_, layout, shape):
    matrix = binding.Matrix(type=type_)
    if type_ != Type.NONE and layout != "packed":
        matrix.group_stride, matrix.row_stride, matrix.column_stride = strides_of(layout, shape, type_)
    return matrix

"""Forms: all that a call fixes ahead of its tensors. They mirror the structs of src/ffi, which does the checking.

Each public function builds its form once for each combination of its settings. After that a call is one allocation and
one crossing into C.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, cached_property
from typing import Any

from scalemm._arrays import OUTPUT_DTYPES, DType, Tensor, dtype_name, framework_of
from scalemm._checks import choose
from scalemm._library import Form


class Type(IntEnum):
    NONE = 0
    F32 = 1
    F16 = 2
    BF16 = 3
    E4M3 = 4
    E5M2 = 5
    E2M1 = 6
    E8M0 = 7
    I8 = 8
    I4 = 9


class Axes(IntEnum):
    ROWS_FIRST = 0
    COLUMNS_FIRST = 1
    GROUPS_LAST = 2
    FOLDED = 3


class ScaleLayout(IntEnum):
    STRIDED = 0
    TILED_128X4 = 1
    TILED_8X4 = 2
    TILED_128X4_PER_GROUP = 3


class ScaleOrder(IntEnum):
    K = 0
    MN = 1
    SQUARE_REFUSED = 6  # The values between are in programs that 0.1.0 exported.


class RowOrder(IntEnum):
    IN_ORDER = 0
    SHUFFLED = 1


class GlobalScale(IntEnum):
    MULTIPLIES = 1
    DIVIDES = 2


class ScaleRule(IntEnum):
    GIVEN = 0
    AMAX = 1
    POW2 = 2
    POW2_EPSILON_ROUNDED = 7


class Grouping(IntEnum):
    DENSE = 0
    BATCHED = 1
    OFFSETS = 2
    ALIGNED_ENDS = 3
    MASKED = 4
    ROW_INDEX = 5
    K_SIZES = 6
    K_PACKED = 7


class Activation(IntEnum):
    NONE = 0
    RELU = 1
    GELU = 2
    GELU_TANH = 3
    SILU = 4
    SWIGLU = 5
    SWIGLU_OSS = 6
    RELU2 = 7
    GEGLU = 8
    GEGLU_TANH = 9


GATED = frozenset({Activation.SWIGLU, Activation.SWIGLU_OSS, Activation.GEGLU, Activation.GEGLU_TANH})

TYPE_NAMES = {
    Type.F32: "float32",
    Type.F16: "float16",
    Type.BF16: "bfloat16",
    Type.E4M3: "float8_e4m3fn",
    Type.E5M2: "float8_e5m2",
    Type.E2M1: "float4_e2m1fn",
    Type.E8M0: "float8_e8m0fnu",
    Type.I8: "int8",
    Type.I4: "int4",
}


@cache
def type_named(name: str, dtype: DType, *choices: Type) -> Type:
    return choose(name, dtype_name(dtype), {TYPE_NAMES[choice]: choice for choice in choices})


def parse_activation(name: str | None) -> tuple[Activation, float]:
    """The kind, and the limit that may follow a gated one after a colon, as in "swiglu:10", or else 0."""
    stem, colon, limit = name.partition(":") if isinstance(name, str) else (name, "", "")
    kind = choose("activation", stem, {kind.name.lower() if kind else None: kind for kind in Activation})
    if not colon:
        return kind, 0.0
    with suppress(ValueError):
        if kind in GATED and 2.0**-126 <= float(limit) <= 2.0**127:
            return kind, float(limit)
    raise ValueError(f"activation is {name!r} but only a gated one takes a limit, a positive number as in 'swiglu:10'")


def activation_settings(name: str | None) -> dict[str, Any]:
    """The fields of a form that hold this activation."""
    kind, limit = parse_activation(name)
    return {"activation": kind, "gate_limit_bits": int.from_bytes(struct.pack("<f", limit), "little")}


def is_gated(activation: str | None) -> bool:
    """Whether this activation makes one column of two, and so halves N. An unknown name is a ValueError."""
    return parse_activation(activation)[0] in GATED


def gates_halves(activation: str | None) -> bool:
    """Whether the gates are the first half of the columns, and their partners the second."""
    return parse_activation(activation)[0] in GATED - {Activation.SWIGLU_OSS}


@dataclass(frozen=True)
class Types:
    """The dtypes that an argument may have."""

    allowed: int = 0
    bytes: Type = Type.NONE
    recast: bool = False

    @staticmethod
    def of(*types: Type) -> Types:
        return Types(sum(1 << each for each in types))

    @staticmethod
    def or_bytes(only: Type, *, recast: bool = False) -> Types:
        """One type, which may also come as one-byte integers or, with `recast`, as any one-byte dtype."""
        return Types(1 << only, only, recast)


NOTHING = Types()
F32 = Types.of(Type.F32)
FP8 = Types.of(Type.E4M3, Type.E5M2)
FP4 = Types.or_bytes(Type.E2M1)
FP8_OR_FP4 = Types(FP8.allowed | FP4.allowed, Type.E2M1)
HALVES = Types.of(Type.F16, Type.BF16)
WIDE = Types.of(Type.F32, Type.F16, Type.BF16)
REAL = Types(WIDE.allowed | FP8.allowed)


Packing = tuple[int, int, int, int, bool]
"""The fields of a `Packed`, as torch.compile can hold them."""


@dataclass(frozen=True)
class Packed:
    """All that the bytes of a packed weight do not tell."""

    code: int = 0
    rows: int = 0
    k: int = 0
    scale_type: int = Type.NONE
    has_zero_points: bool = False


@dataclass(frozen=True)
class Operand:
    name: str
    types: Types
    scale_name: str = "scales"
    scale_types: Types = NOTHING
    block_rows: int = 0
    block_k: int = 0
    scale_layout: ScaleLayout = ScaleLayout.STRIDED
    scale_order: ScaleOrder = ScaleOrder.K
    axes: Axes = Axes.ROWS_FIRST
    row_order: RowOrder = RowOrder.IN_ORDER
    global_name: str = "global_scale"
    global_scale: GlobalScale = GlobalScale.MULTIPLIES
    cast_type: Type = Type.NONE
    scale_rule: ScaleRule = ScaleRule.GIVEN
    cast_scale_type: Type = Type.NONE
    has_pooled_scale: bool = False
    scale_may_be_per_row: bool = False
    is_constant: bool = False
    packing: Packed = Packed()


@cache
def _output_name(dtype: DType | None, allowed: int) -> str:
    choices = [kind for kind, name in TYPE_NAMES.items() if name in OUTPUT_DTYPES and allowed >> kind & 1]
    return TYPE_NAMES[type_named("out_dtype", "bfloat16" if dtype is None else dtype, *choices)]


@dataclass(frozen=True)
class Gemm(Form):
    entry = "gemm"
    takes_parameters = False

    a: Operand
    b: Operand
    grouping: Grouping = Grouping.DENSE
    counts_name: str = "m_indptr"
    out_name: str = "out"
    out_types: Types = WIDE
    out_axes: Axes = Axes.ROWS_FIRST
    group_alignment: int = 0
    activation: Activation = Activation.NONE
    sm_limit: int = 0
    zero_padding: bool = False
    computes_global_scale: bool = False
    out_scale_block: int = 0
    out_scale_rule: ScaleRule = ScaleRule.GIVEN
    batch_invariant: bool = False
    gate_limit_bits: int = 0

    @cached_property
    def out_shape(self) -> Callable[[Any, Any], tuple[int, ...]]:
        n_axis = -1 if self.b.axes == Axes.COLUMNS_FIRST else -2
        halves = int(self.activation in GATED)
        if self.b.packing.code:
            columns = self.b.packing.rows >> halves
            return lambda a, b: (*a[:-1], columns)
        if self.out_axes == Axes.FOLDED:
            return lambda a, b: (*a[:-1], b[n_axis] >> halves)
        if self.grouping in (Grouping.BATCHED, Grouping.MASKED):
            return lambda a, b: (b[0] if len(b) > 2 and (len(a) < 3 or a[0] == 1) else a[0], a[-2], b[n_axis] >> halves)
        return lambda a, b: (a[-2], b[n_axis] >> halves)

    def run(self, out: Tensor | None, out_dtype: DType | None, a: Tensor, b: Tensor, *rest: Any) -> Tensor:
        """Returns `out`, or a new tensor of `out_dtype`, by default bfloat16.

        `rest` is any leading part of: a_scales, b_scales, counts, alpha, bias, c, a_global_scale, b_global_scale,
        output_scale, expected_rows, out_scales, b_zero_points.
        """
        framework = framework_of(a, self.a.name)
        if out is None:
            try:
                shape = self.out_shape(a.shape, b.shape)
            except (AttributeError, IndexError):
                shape = ()  # The library will say what is wrong with the operands.
            return framework.multiply(self, None, shape, _output_name(out_dtype, self.out_types.allowed), (a, b, *rest))
        if out_dtype is not None and dtype_name(getattr(out, "dtype", out_dtype)) != dtype_name(out_dtype):
            raise ValueError(f"{self.out_name} has dtype {out.dtype} but must have the dtype asked for, {out_dtype}")
        return framework.multiply(self, out, (), "", (a, b, *rest))


@dataclass(frozen=True)
class Quantize(Form):
    """A call takes real, data, scales, global_scale, counts and zero_points."""

    entry = "quantize"

    real: Operand
    quantized: Operand
    grouping: Grouping = Grouping.DENSE
    floors_amax: bool = False
    compute_global_scale: bool = False
    inverse: bool = False
    amax_floor_bits: int = 0
    activation: Activation = Activation.NONE


@dataclass(frozen=True)
class Repack(Form):
    """A call takes groups, rows and K, then the data and scales of the source, then those of the target."""

    entry = "repack"

    source: Operand
    target: Operand
    grouped: bool = False

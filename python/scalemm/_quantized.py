"""Tensors in a named format: making them from real values or from a checkpoint, and reading them back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from typing import Any, ClassVar, Self

from scalemm._arrays import ROW_PITCH, DType, New, Tensor, as_tensor, dtype_name, framework_of, spell_dtype, strides_of
from scalemm._checks import ceil_div, check_rank, choose
from scalemm._formats import FORMATS, TILE_ROWS, Format, check_given_scale, operand_in
from scalemm._forms import (
    FP8,
    REAL,
    TYPE_NAMES,
    Grouping,
    Operand,
    Packing,
    Quantize,
    Repack,
    ScaleLayout,
    ScaleRule,
    Type,
    Types,
    type_named,
)
from scalemm._k_order import in_natural_order
from scalemm._scale_notes import check_layout
from scalemm._tracing import Composite, is_compiling, traceable

Kind = tuple[str, bool, Packing | None]
"""All that a form must know of a weight: its format, whether it is constant, and how it is packed."""


class Weight(Composite):
    """What `Quantized` and `Prepacked` share."""

    dtype: DType
    k_order: Tensor | None

    def _operand(self) -> tuple[Any, ...]:
        """Its `Kind`, then its elements, scales, global scale, zero points and order of K, as a product takes them."""
        raise NotImplementedError

    def _plain(self) -> Quantized:
        raise NotImplementedError

    def _dequantized(self, kind: Type) -> Tensor:
        """With K in the order that is stored."""
        q = self._plain()
        args = New(q.shape, TYPE_NAMES[kind]), q.data, q.stored_scales, q.global_scale, None, q.zero_points
        return framework_of(q.data, "q.data").call(_conversion(q.format, q.data.ndim == 3, True), q.data, args)[0]


def operand_of(weight: Any) -> tuple[Any, ...]:
    """`Weight._operand`, also of a plain tensor, which has no `Kind`."""
    return weight._operand() if isinstance(weight, Weight) else (None, weight, None, None, None, None)


@dataclass(frozen=True, eq=False, repr=False)
class Quantized(Weight):
    """A matrix (rows, K), or a stack of them, as `quantize` and `pack_weight` make it.

    A value is `(element - zero_point) * scale * global_scale`. Each matrix of a stack has its own scales.
    """

    PARTS: ClassVar[tuple[str, ...]] = ("data", "scales", "global_scale", "zero_points", "k_order")
    """The names of its tensors, in the order of their fields."""

    format: str
    data: Tensor
    """FP8 or int8 elements, or uint8 with two 4-bit ones to a byte. CuPy, which has no FP8, holds that as uint8."""
    stored_scales: Tensor
    """The memory of `scales`, in the shape and dtype that the `Format` gives for storing them."""
    global_scale: Tensor | None = None
    dtype: str = "bfloat16"
    """The name of the dtype that was quantised, and that `dequantize` gives by default."""
    has_pooled_scale: bool = False
    """Whether `quantize` found a scale from several rows, which batch-invariant mode refuses in activations."""
    zero_points: Tensor | None = None
    """Of an integer weight: an int8 for each scale, signed as the elements are."""
    k_order: Tensor | None = None
    """Of a weight that was loaded with an activation order: the input feature of each stored column, ([G,] K)."""

    _padded: ClassVar[Any] = None
    """For PyTorch's `data` with gaps between its rows: a view that includes them, and the width without them."""

    def __post_init__(self) -> None:
        if not is_compiling() and type(self.data).__name__ == "Tensor" and not self.data.is_contiguous():
            object.__setattr__(self, "_padded", import_module("scalemm._torch").with_gaps(self.data))

    def _flatten(self) -> tuple[Any, ...]:
        key, format, data, *rest = super()._flatten()
        # torch.export.save loses a GPU constant that has gaps. To torch.compile, is_exporting() is always true.
        if self._padded is not None:
            import torch

            data = self._padded[0][..., : self._padded[1]] if torch.compiler._is_exporting_flag else data
        return key, format, data, *rest

    def parts(self) -> dict[str, Tensor]:
        """Its tensors as they are stored, by name. One that it lacks is None."""
        tensors = self.data, self.stored_scales, self.global_scale, self.zero_points, self.k_order
        return dict(zip(self.PARTS, tensors, strict=True))

    @classmethod
    def from_parts(cls, format: str, parts: Mapping[str, Tensor | None], dtype: str = "bfloat16") -> Self:
        """The inverse of `parts`. It copies nothing, and ignores other names."""
        rest = parts.get("global_scale"), dtype, False, parts.get("zero_points"), parts.get("k_order")
        return cls(format, parts["data"], parts["scales"], *rest)

    def _operand(self) -> tuple[Any, ...]:
        kind = self.format, False, None
        return kind, self.data, self.stored_scales, self.global_scale, self.zero_points, self.k_order

    def _plain(self) -> Quantized:
        return self

    def _copy(self, names: Collection[str]) -> Quantized:
        """The same values, with the named parts in new memory."""
        framework = framework_of(self.data, "data")

        def copy(name: str, part: Tensor) -> Tensor:
            if name not in names or not framework.mutable:
                return part
            new = framework.allocate(part, New(part.shape, part.dtype, pitched=name == "data"))
            # PyTorch cannot copy every one-byte dtype on every device.
            carrier = "uint8" if part.itemsize == 1 else part.dtype
            framework.view(new, carrier)[...] = framework.view(part, carrier)
            return new

        return self._map(copy)

    def _map(self, change: Callable[[str, Tensor], Tensor]) -> Quantized:
        parts = {name: change(name, part) for name, part in self.parts().items() if part is not None}
        return replace(Quantized.from_parts(self.format, parts, self.dtype), has_pooled_scale=self.has_pooled_scale)

    def matrices(self, which: int | slice) -> Quantized:
        """One matrix of a stack, or a range of them, sharing its memory."""
        check_rank("a stack", self.data, 3)

        def select(name: str, part: Tensor) -> Tensor:
            is_shared = name == "global_scale" and part.shape[:1] != self.data.shape[:1]
            return part if is_shared else part[which]

        return self._map(select)

    @property
    def scales(self) -> Tensor:
        """(row blocks, K blocks), but one-byte scales are in the 128x4 layout, a row for each 128 rows of elements."""
        return _tiles(self) if FORMATS[self.format].has_tiled_scales else self.stored_scales

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.data.shape[:-1], self.data.shape[-1] * FORMATS[self.format].elements_per_byte)

    @property
    def device(self) -> Any:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return sum(int(part.nbytes) for part in self.parts().values() if part is not None)

    def to(self, device: Any) -> Quantized:
        """The same values on another device."""
        framework = framework_of(self.data, "data")

        def move(name: str, part: Tensor) -> Tensor:
            moved = framework.move(part, device)
            if moved.dtype != part.dtype:
                raise ValueError(f"device is {device} but must be a device: use dequantize() for another dtype")
            if name != "data" or not framework.mutable or strides_of(moved)[-2] % ROW_PITCH == 0:
                return moved
            pitched = framework.allocate(moved, New(moved.shape, moved.dtype, pitched=True))
            pitched[...] = moved
            return pitched

        return self._map(move)

    def __reduce__(self) -> tuple[Any, ...]:
        # PyTorch cannot unpickle its FP8 dtypes, so they travel as bytes.
        framework = framework_of(self.data, "data")
        data, scales, global_scale, *rest = self.parts().values()
        typed = [(framework.view(x, "uint8") if x.itemsize == 1 else x, dtype_name(x.dtype)) for x in (data, scales)]
        return _restore, (self.format, typed, global_scale, self.dtype, *rest)

    def __repr__(self) -> str:
        return f"Quantized(format={self.format!r}, shape={self.shape}, device={str(self.device)!r})"


def _restore(
    format: str, parts: list[tuple[Tensor, str]], global_scale: Tensor | None, dtype: str, *rest: Tensor | None
) -> Quantized:
    """Stored pickles name this function and its arguments."""
    (data, data_dtype), (scales, _) = parts
    view = framework_of(data, "data").view
    if scales.itemsize == 1:
        scales = view(scales, FORMATS[format].stored_scale_dtype)
    return Quantized(format, view(data, data_dtype), scales, global_scale, dtype, False, *rest)


def _tiles_shape(spec: Format, rows: int, k: int) -> tuple[int, int]:
    """Unlike the stored shape, this is never that of scales in plain order, so nobody can take one for the other."""
    return ceil_div(rows, TILE_ROWS), spec.stored_scales_shape(rows, k)[1] * TILE_ROWS


@traceable
def _tiles(q: Quantized) -> Tensor:
    spec, (*stack, rows, k) = FORMATS[q.format], q.shape
    tiles = q.stored_scales.reshape(*stack, *_tiles_shape(spec, rows, k))
    return framework_of(tiles, "scales").view(tiles, spec.scale_dtype)


@cache
def _conversion(name: str, stacked: bool, inverse: bool, has_scale: bool = False) -> Quantize:
    spec = FORMATS[name]
    rule = ScaleRule.GIVEN if has_scale and not spec.has_global_scale else spec.scale_rule
    quantized = replace(operand_in(spec, "q.data", "scale" if has_scale else "q.scales"), scale_rule=rule)
    grouping = Grouping.BATCHED if stacked else Grouping.DENSE
    finds_global_scale = spec.has_global_scale and not has_scale
    return Quantize(Operand("x", REAL), quantized, grouping, compute_global_scale=finds_global_scale, inverse=inverse)


def _given_scale(scale: Tensor | float, x: Tensor, spec: Format) -> Tensor:
    """A copy in the shape of the scale that it stands in for."""
    stack = x.shape[:-2]
    if spec.block_rows and not spec.has_global_scale:
        return _as_f32(as_tensor(scale, x), "scale")
    factors = framework_of(x, "x").full(x, stack or (1,), 1, "float32") * _factors(scale, x, "scale")
    return factors.reshape(stack if spec.has_global_scale else (*stack, 1, 1))


def _check_takes_zero_points(format: str) -> None:
    if not FORMATS[format].is_integer or FORMATS[format].block_rows != 1:
        raise ValueError(f"zero_points is given, but {format} is no integer format with scales for each row")


@traceable
def _quantize(x: Tensor, format: str, scale: Tensor | float | None, has_zero_points: bool) -> list[Tensor]:
    spec = choose("format", format, FORMATS) if scale is None else check_given_scale("scale", scale, format)
    framework = framework_of(x, "x")
    check_rank("x", x, 2, 3)
    *stack, rows, k = x.shape
    if k % spec.elements_per_byte:
        raise ValueError(f"x has shape {tuple(x.shape)} but {format} needs an even K")
    data = New((*stack, rows, k // spec.elements_per_byte), spec.data_dtype, True)
    scales = New((*stack, *spec.stored_scales_shape(rows, k)), spec.scale_dtype_for(x))
    global_scale, more = None, []
    if has_zero_points:
        _check_takes_zero_points(format)
        if scale is not None:
            raise ValueError("scale is given, so zero_points must be False")
        more = [None, New(scales.shape, "int8")]
    if spec.has_global_scale:
        global_scale = New(stack, "float32") if scale is None else _given_scale(scale, x, spec)
    elif scale is not None:
        scales = _given_scale(scale, x, spec)
    form = _conversion(format, bool(stack), False, scale is not None)
    _, data, scales, global_scale, *more = framework.call(form, x, (x, data, scales, global_scale, *more))
    return [data, scales, global_scale, more[-1] if more else None]


def quantize(x: Tensor, format: str, *, scale: Tensor | float | None = None, zero_points: bool = False) -> Quantized:
    """Quantises a matrix (rows, K), or each matrix of a stack (G, rows, K), in blocks that run along K.

    Args:
        format: A name in `FORMATS`.
        scale: A multiplier to use in place of the one that would be found from `x`, so larger values saturate: the
            scale of "fp8" or "int8" or the global scale of "nvfp4", for all or for each matrix, or those of a format
            that has one for each row, ([G,] rows, 1).
        zero_points: Gives each block of an integer weight a zero point, so that its codes span its own range.
    """
    data, scales, global_scale, zeros = _quantize(x, format, scale, zero_points)
    has_pooled_scale = scale is None and FORMATS[format].pools_rows
    return Quantized(format, data, scales, global_scale, spell_dtype(x.dtype), has_pooled_scale, zeros)


@traceable
def dequantize(q: Weight, dtype: DType | None = None) -> Tensor:
    """The values that `q` stands for, rounded to `dtype`, by default the one that was quantised."""
    if not isinstance(q, Weight):
        raise ValueError(f"q is a {type(q).__name__} but must be a Quantized")
    kind = type_named("dtype", q.dtype if dtype is None else dtype, Type.F32, Type.F16, Type.BF16, Type.E4M3, Type.E5M2)
    values = q._dequantized(kind)
    return values if q.k_order is None else in_natural_order(values, q.k_order)


@cache
def _packing(name: str, stacked: bool) -> Repack:
    spec = FORMATS[name]
    packed = operand_in(spec, "data", "scales")
    # In a checkpoint, bytes are FP4.
    source = replace(packed, types=FP8) if spec.element == Type.E4M3 else packed
    return Repack(replace(source, scale_layout=ScaleLayout.STRIDED), packed, stacked)


@cache
def _copying_zero_points(stacked: bool) -> Repack:
    zero_points = Operand("zero_points", Types.of(Type.I8))
    return Repack(zero_points, zero_points, stacked)


def _pack_zero_points(given: Tensor, format: str, scales: Tensor) -> Tensor:
    _check_takes_zero_points(format)
    framework, is_int4 = framework_of(given, "zero_points"), FORMATS[format].element == Type.I4
    lowest_codes = {"int8": -8, "uint8": 0} if is_int4 else {"int8": -128}
    lowest = choose("the dtype of zero_points", dtype_name(given.dtype), lowest_codes)
    if scales.shape[-1] == 1 and given.ndim == scales.ndim - 1:
        given = given[..., None]
    if given.shape != scales.shape or given.device != scales.device:
        raise ValueError(
            f"zero_points has shape {tuple(given.shape)} on {given.device} but must be as the scales are, "
            f"{tuple(scales.shape)} on {scales.device}"
        )
    has_values = type(given).__name__ not in ("FakeTensor", "FunctionalTensor") and not getattr(given, "is_meta", 0)
    if is_int4 and has_values and ((given < lowest) | (given > lowest + 15)).any():
        raise ValueError("zero_points is out of range: it must be uint8 codes from 0 to 15, or int8 from -8 to 7")
    signed = framework.view(given, "int8") - 8 if lowest == 0 else given
    *stack, rows, blocks = scales.shape
    args = stack[0] if stack else 1, rows, blocks, signed, None, New(scales.shape, "int8")
    return framework.call(_copying_zero_points(bool(stack)), signed, args)[-1]


def _as_f32(tensor: Tensor, name: str) -> Tensor:
    """Checkpoints keep f32 scales in whichever float type the model has."""
    framework = framework_of(tensor, name)
    type_named(f"the dtype of {name}", tensor.dtype, Type.F32, Type.F16, Type.BF16)
    return framework.convert(tensor, "float32")


def _factors(value: Tensor | float, matrices: Tensor, name: str) -> Tensor:
    scale = _as_f32(as_tensor(value, matrices), name).reshape(-1)
    groups = matrices.shape[0] if matrices.ndim == 3 else 1
    if scale.shape[0] not in (1, groups):
        raise ValueError(f"{name} holds {scale.shape[0]} values but must hold one, or one for each matrix")
    if scale.device != matrices.device:
        raise ValueError(f"{name} is on {scale.device} but must be on the device of the elements ({matrices.device})")
    return scale


@traceable
def _pack_weight(
    data: Tensor, scales: Tensor, format: str, global_scale: Tensor | float | None, zero_points: Tensor | None
) -> list[Tensor]:
    spec = choose("format", format, FORMATS)
    framework = framework_of(data, "data")
    if data.ndim == 4 and spec.elements_per_byte > 1:
        data = data.reshape(*data.shape[:2], data.shape[2] * data.shape[3])
    check_rank("data", data, 2, 3)
    *stack, rows, row_bytes = data.shape
    k = row_bytes * spec.elements_per_byte
    scale_dtype = spec.stored_scale_dtype
    if spec.keeps_scale_dtype:
        framework_of(scales, "scales")
        scale_dtype = TYPE_NAMES[type_named("the dtype of scales", scales.dtype, Type.F32, Type.F16, Type.BF16)]
    elif spec.scale == Type.F32:
        scales = _as_f32(scales, "scales")
    if (spec.block_rows, spec.block_k) == (1, 0) and scales.ndim == data.ndim - 1:
        scales = scales[..., None]
    if global_scale is not None:
        global_scale = _factors(global_scale, data, "global_scale")
    if spec.has_tiled_scales and getattr(scales, "shape", ()) == (*stack, *_tiles_shape(spec, rows, k)):
        raise ValueError("scales are tiled, as those of a Quantized are, but must be in plain order: see from_parts()")
    check_layout("scales", scales, "linear")
    packed_data = New(data.shape, spec.data_dtype if spec.elements_per_byte > 1 else data.dtype, pitched=True)
    packed_scales = New((*stack, *spec.stored_scales_shape(rows, k)), scale_dtype)
    args = (stack[0] if stack else 1, rows, k, data, scales, packed_data, packed_scales)
    data, scales = framework.call(_packing(format, bool(stack)), data, args)[-2:]
    return [data, scales, global_scale, None if zero_points is None else _pack_zero_points(zero_points, format, scales)]


def pack_weight(
    data: Tensor,
    scales: Tensor,
    *,
    format: str,
    global_scale: Tensor | float | None = None,
    zero_points: Tensor | None = None,
) -> Quantized:
    """Copies a checkpoint's weight (N, K), or stack of weights (G, N, K), into the layout that kernels read fastest.

    Args:
        data: FP8, int8, or 4-bit elements with the even one in each byte's low half. INT4 is uint8, with codes 0 to 15
            for -8 to 7. gpt-oss's (G, N, K/32, 16) is accepted too.
        scales: Multipliers in plain order, ([G,] row blocks, K blocks).
        format: As for `quantize`.
        global_scale: A further multiplier, for all or for each matrix, such as ModelOpt's `weight_scale_2`. Pass the
            reciprocal of compressed-tensors' `weight_global_scale`.
        zero_points: For an integer format, one for each scale, which is subtracted from the elements. They are int8,
            and signed as the elements are; for INT4 they may also be uint8 codes, as in `data`.
    """
    data, scales, global_scale, zero_points = _pack_weight(data, scales, format, global_scale, zero_points)
    return Quantized(format, data, scales, global_scale, zero_points=zero_points)

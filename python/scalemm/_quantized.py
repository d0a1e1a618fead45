"""Tensors in a named format: making them from real values or from a checkpoint, and reading them back."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

from scalemm._arrays import ROW_PITCH, DType, New, Tensor, as_tensor, dtype_name, framework_of, spell_dtype, strides_of
from scalemm._checks import ceil_div, check_rank, choose, round_up
from scalemm._forms import (
    FP4,
    FP8,
    REAL,
    TYPE_NAMES,
    Grouping,
    Operand,
    Quantize,
    Repack,
    ScaleLayout,
    ScaleRule,
    Type,
    Types,
    type_named,
)
from scalemm._tracing import traceable


class Format(NamedTuple):
    element: Type
    scale: Type
    block_rows: int
    block_k: int

    @property
    def elements_per_byte(self) -> int:
        return 2 if self.element == Type.E2M1 else 1

    def operand(self, name: str, scale_name: str) -> Operand:
        """How a `Quantized` of this format is laid out."""
        tiled = self.scale != Type.F32
        return Operand(
            name,
            FP4 if self.element == Type.E2M1 else replace(FP8, bytes=self.element),
            scale_name,
            Types.or_bytes(self.scale) if tiled else Types.of(self.scale),
            self.block_rows,
            self.block_k,
            ScaleLayout.TILED_128X4 if tiled else ScaleLayout.STRIDED,
        )

    def scales_shape(self, rows: int, k: int) -> tuple[int, int]:
        row_blocks = ceil_div(rows, self.block_rows) if self.block_rows else 1
        k_blocks = ceil_div(k, self.block_k) if self.block_k else 1
        return (row_blocks, k_blocks) if self.scale == Type.F32 else (round_up(rows, 128), round_up(k_blocks, 4))


FORMATS = {
    "fp8": Format(Type.E4M3, Type.F32, 0, 0),
    "fp8_row": Format(Type.E4M3, Type.F32, 1, 0),
    "fp8_1x128": Format(Type.E4M3, Type.F32, 1, 128),
    "fp8_128x128": Format(Type.E4M3, Type.F32, 128, 128),
    "mxfp8": Format(Type.E4M3, Type.E8M0, 1, 32),
    "mxfp4": Format(Type.E2M1, Type.E8M0, 1, 32),
    "nvfp4": Format(Type.E2M1, Type.E4M3, 1, 16),
}


@dataclass(frozen=True, eq=False, repr=False)
class Quantized:
    """A matrix (rows, K), or a stack of them, as `quantize` and `pack_weight` make it.

    A value is `element * scale * global_scale`. Each matrix of a stack has its own scales.
    """

    format: str
    data: Tensor
    """FP8 elements, or uint8 with two FP4 elements to a byte. CuPy, which has no FP8, holds its bytes as uint8."""
    scales: Tensor
    """f32 scales are (row blocks, K blocks). One-byte scales are in the 128x4 layout."""
    global_scale: Tensor | None = None
    dtype: str = "bfloat16"
    """The name of the dtype that was quantised, and that `dequantize` gives by default."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.data.shape[:-1], self.data.shape[-1] * FORMATS[self.format].elements_per_byte)

    @property
    def device(self) -> Any:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return sum(int(part.nbytes) for part in (self.data, self.scales, self.global_scale) if part is not None)

    def to(self, device: Any) -> Quantized:
        """The same values on another device."""
        framework = framework_of(self.data, "data")
        data, scales = framework.move(self.data, device), framework.move(self.scales, device)
        if data.dtype != self.data.dtype or scales.dtype != self.scales.dtype:
            raise ValueError(f"device is {device} but must be a device: use dequantize() for another dtype")
        if framework.mutable and strides_of(data)[-2] % ROW_PITCH:
            packed = data
            data = framework.allocate(packed, New(packed.shape, packed.dtype, pitched=True))
            data[...] = packed
        global_scale = None if self.global_scale is None else framework.move(self.global_scale, device)
        return replace(self, data=data, scales=scales, global_scale=global_scale)

    def __reduce__(self) -> tuple[Any, ...]:
        # PyTorch cannot unpickle its FP8 dtypes, so they travel as bytes.
        framework = framework_of(self.data, "data")
        parts = [
            (framework.view(part, "uint8") if part.itemsize == 1 else part, dtype_name(part.dtype))
            for part in (self.data, self.scales)
        ]
        return _restore, (self.format, parts, self.global_scale, self.dtype)

    def __repr__(self) -> str:
        return f"Quantized(format={self.format!r}, shape={self.shape}, device={str(self.device)!r})"


def _restore(format: str, parts: list[tuple[Tensor, str]], global_scale: Tensor | None, dtype: str) -> Quantized:
    data, scales = (framework_of(part, "data").view(part, name) for part, name in parts)
    return Quantized(format, data, scales, global_scale, dtype)


@cache
def _conversion(name: str, stacked: bool, inverse: bool) -> Quantize:
    quantized = replace(FORMATS[name].operand("q.data", "q.scales"), scale_rule=ScaleRule.AMAX)
    grouping = Grouping.BATCHED if stacked else Grouping.DENSE
    return Quantize(Operand("x", REAL), quantized, grouping, compute_global_scale=name == "nvfp4", inverse=inverse)


@traceable
def _quantize(x: Tensor, format: str) -> list[Tensor]:
    spec = choose("format", format, FORMATS)
    framework = framework_of(x, "x")
    check_rank("x", x, 2, 3)
    *stack, rows, k = x.shape
    if k % spec.elements_per_byte:
        raise ValueError(f"x has shape {tuple(x.shape)} but {format} needs an even K")
    data_dtype = "uint8" if spec.element == Type.E2M1 else TYPE_NAMES[spec.element]
    data = New((*stack, rows, k // spec.elements_per_byte), data_dtype, True)
    scales = New((*stack, *spec.scales_shape(rows, k)), TYPE_NAMES[spec.scale])
    global_scale = New(stack, "float32") if format == "nvfp4" else None
    return framework.call(_conversion(format, bool(stack), False), x, (x, data, scales, global_scale))[1:]


def quantize(x: Tensor, format: str) -> Quantized:
    """Quantises a matrix (rows, K), or each matrix of a stack (G, rows, K), in blocks that run along K.

    `format` is "fp8" (one scale), "fp8_row", "fp8_1x128", "fp8_128x128", "mxfp8", "mxfp4" or "nvfp4".
    """
    data, scales, global_scale = _quantize(x, format)
    return Quantized(format, data, scales, global_scale, spell_dtype(x.dtype))


@traceable
def dequantize(q: Quantized, dtype: DType | None = None) -> Tensor:
    """The values that `q` stands for, rounded to `dtype`, by default the one that was quantised."""
    if not isinstance(q, Quantized):
        raise ValueError(f"q is a {type(q).__name__} but must be a Quantized")
    kind = type_named("dtype", q.dtype if dtype is None else dtype, Type.F32, Type.F16, Type.BF16, Type.E4M3, Type.E5M2)
    framework = framework_of(q.data, "q.data")
    form = _conversion(q.format, q.data.ndim == 3, True)
    return framework.call(form, q.data, (New(q.shape, TYPE_NAMES[kind]), q.data, q.scales, q.global_scale))[0]


@cache
def _packing(name: str, stacked: bool) -> Repack:
    packed = FORMATS[name].operand("data", "scales")
    # In a checkpoint, bytes are FP4.
    types = FP4 if FORMATS[name].element == Type.E2M1 else FP8
    return Repack(replace(packed, types=types, scale_layout=ScaleLayout.STRIDED), packed, stacked)


def _as_f32(tensor: Tensor, name: str) -> Tensor:
    """Checkpoints keep f32 scales in whichever float type the model has."""
    framework = framework_of(tensor, name)
    type_named(f"the dtype of {name}", tensor.dtype, Type.F32, Type.F16, Type.BF16)
    return framework.convert(tensor, "float32")


def _global_scale(value: Tensor | float, data: Tensor) -> Tensor:
    scale = _as_f32(as_tensor(value, data), "global_scale").reshape(-1)
    groups = data.shape[0] if data.ndim == 3 else 1
    if scale.shape[0] not in (1, groups):
        raise ValueError(f"global_scale holds {scale.shape[0]} values but must hold one, or one for each matrix")
    if scale.device != data.device:
        raise ValueError(f"global_scale is on {scale.device} but must be on the device of data ({data.device})")
    return scale


@traceable
def _pack(data: Tensor, scales: Tensor, format: str, global_scale: Tensor | float | None) -> list[Tensor]:
    spec = choose("format", format, FORMATS)
    framework = framework_of(data, "data")
    if data.ndim == 4 and spec.element == Type.E2M1:
        data = data.reshape(*data.shape[:2], data.shape[2] * data.shape[3])
    check_rank("data", data, 2, 3)
    *stack, rows, row_bytes = data.shape
    k = row_bytes * spec.elements_per_byte
    if spec.scale == Type.F32:
        scales = _as_f32(scales, "scales")
        if format == "fp8_row" and scales.ndim == data.ndim - 1:
            scales = scales[..., None]
    if global_scale is not None:
        global_scale = _global_scale(global_scale, data)
    packed_data = New(data.shape, "uint8" if spec.element == Type.E2M1 else data.dtype, pitched=True)
    packed_scales = New((*stack, *spec.scales_shape(rows, k)), TYPE_NAMES[spec.scale])
    args = (stack[0] if stack else 1, rows, k, data, scales, packed_data, packed_scales)
    return [*framework.call(_packing(format, bool(stack)), data, args)[-2:], global_scale]


def pack_weight(data: Tensor, scales: Tensor, *, format: str, global_scale: Tensor | float | None = None) -> Quantized:
    """Copies a checkpoint's weight (N, K), or stack of weights (G, N, K), into the layout that kernels read fastest.

    Args:
        data: FP8, or FP4 with two elements to a byte. gpt-oss's (G, N, K/32, 16) is accepted too.
        scales: Multipliers in plain order, ([G,] row blocks, K blocks).
        format: As for `quantize`.
        global_scale: A further multiplier, for all or for each matrix, such as ModelOpt's `weight_scale_2`. Pass the
            reciprocal of compressed-tensors' `weight_global_scale`.
    """
    return Quantized(format, *_pack(data, scales, format, global_scale))

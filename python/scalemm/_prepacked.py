"""Weights that are rearranged once, into the order in which their device multiplies them fastest."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache
from math import prod
from typing import Any

from scalemm._arrays import New, Tensor, dtype_name, framework_of
from scalemm._checks import check_choice, check_rank
from scalemm._formats import FORMATS, cast_operand, operand_in
from scalemm._forms import (
    HALVES,
    TYPE_NAMES,
    Activation,
    Operand,
    Packed,
    Packing,
    Type,
    gates_halves,
    is_gated,
    type_named,
)
from scalemm._library import Form, Question
from scalemm._quantized import Quantized, Weight
from scalemm._tracing import is_called_from, traceable

MOST_GROWTH = 1.03
"""A layout pads N to a multiple of 64. A weight that would grow by more than this stays plain."""

assumed_capability = 0
"""If not 0, layouts are chosen as for a card of this capability. Any device can run them, by unpacking."""


class PackStep(IntEnum):
    CHOOSE = 0
    MEASURE = 1
    PACK = 2
    UNPACK = 3


@dataclass(frozen=True)
class _Pack(Form):
    """It mirrors the struct in src/ffi/pack.c. A call takes packed, data, scales, zero_points and changed."""

    entry = "pack"

    x: Operand
    weight: Operand
    step: PackStep
    grouped: bool
    activation: Activation
    packing: int
    capability: int


@dataclass(frozen=True)
class _Values(Form):
    """It mirrors the struct in src/ffi/pack.c. A call takes out, packed and global_scale."""

    entry = "packed_values"

    weight: Operand
    grouped: bool


@cache
def _values_form(format: str, packing: Packing, grouped: bool) -> _Values:
    return _Values(replace(operand_in(FORMATS[format], "q", "q.scales"), packing=Packed(*packing)), grouped)


Purpose = tuple[str | None, bool]
"""All that a layout depends on besides the weight: the input's format, and whether one half of N gates the other."""


def purpose_of(input_format: str | None, activation: str | None) -> Purpose:
    check_choice("input_format", input_format, (None, *FORMATS))
    return input_format, gates_halves(activation)


@cache
def _form(step: PackStep, format: str, grouped: bool, code: int, purpose: Purpose, capability: int = 0) -> _Pack:
    x = Operand("x", HALVES) if purpose[0] is None else cast_operand(purpose[0], False, False)
    weight = operand_in(FORMATS[format], "weight", "weight.scales")
    return _Pack(x, weight, step, grouped, Activation.SWIGLU if purpose[1] else Activation.NONE, code, capability)


@dataclass(frozen=True, eq=False, repr=False)
class Prepacked(Weight):
    """A constant weight (N, K), or a stack of them, as `prepack` makes it. Its layout is private."""

    format: str
    shape: tuple[int, ...]
    dtype: str
    """As for `Quantized`."""
    _purpose: Purpose
    _packing: Packing | None
    """None where the device has no better layout. The next three are then the parts of a plain weight."""
    _memory: Tensor
    _scales: Tensor | None
    _zero_points: Tensor | None
    global_scale: Tensor | None
    k_order: Tensor | None

    def _operand(self) -> tuple[Any, ...]:
        kind = self.format, True, self._packing
        return kind, self._memory, self._scales, self.global_scale, self._zero_points, self.k_order

    @property
    def device(self) -> Any:
        return self._memory.device

    @property
    def nbytes(self) -> int:
        return sum(int(part.nbytes) for part in self._operand()[1:] if part is not None)

    def unpack(self) -> Quantized:
        """The same values, in new memory."""
        plain = self._plain()
        shared = Quantized.PARTS if self._packing is None else ("global_scale", "k_order")
        return plain._copy(shared)

    def _plain(self) -> Quantized:
        """The same values, sharing what memory can be shared."""
        is_plain = self._packing is None
        data, scales, zeros = (self._memory, self._scales, self._zero_points) if is_plain else _unpack(self)
        return Quantized(self.format, data, scales, self.global_scale, self.dtype, False, zeros, self.k_order)

    def _dequantized(self, kind: Type) -> Tensor:
        if self._packing is None or kind not in (Type.F16, Type.BF16):
            return Weight._dequantized(self, kind)
        form = _values_form(self.format, self._packing, len(self.shape) == 3)
        args = New(self.shape, TYPE_NAMES[kind]), self._memory, self.global_scale
        return framework_of(self._memory, "q").call(form, self._memory, args)[0]

    def matrices(self, which: int | slice) -> Prepacked:
        """One matrix of a stack, or a range of them, sharing its memory."""
        if len(self.shape) != 3:
            raise ValueError(f"a stack has shape {self.shape} but must have 3 axes")
        memory, scales, zeros, k_order = (
            None if part is None else part[which]
            for part in (self._memory, self._scales, self._zero_points, self.k_order)
        )
        factor = self.global_scale
        if factor is not None and factor.shape[:1] == self.shape[:1]:
            factor = factor[which]
        shape = (*self._memory[which].shape[:1], *self.shape[1:]) if isinstance(which, slice) else self.shape[1:]
        return Prepacked(
            self.format, shape, self.dtype, self._purpose, self._packing, memory, scales, zeros, factor, k_order
        )

    def to(self, device: Any) -> Prepacked:
        """The same values, packed for another device."""
        return settled(self._plain().to(device), self._purpose)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._plain(), self._purpose)

    def __repr__(self) -> str:
        return f"Prepacked(format={self.format!r}, shape={self.shape}, device={str(self.device)!r})"


def plain_parts(format: str, shape: tuple[int, ...], packing: Packing) -> tuple[New, New, New | None]:
    """The data, scales and zero points that unpacking makes."""
    spec, (*stack, rows, k) = FORMATS[format], shape
    _, _, _, scale_type, has_zero_points = packing
    scale_dtype = TYPE_NAMES[Type(scale_type)] if spec.keeps_scale_dtype else spec.stored_scale_dtype
    grid = spec.stored_scales_shape(rows, k)
    scales = New((*stack, *grid), scale_dtype, zeroed=grid != spec.scale_grid(rows, k))
    data = New((*stack, rows, k // spec.elements_per_byte), spec.data_dtype)
    return data, scales, New(scales.shape, "int8") if has_zero_points else None


@traceable
def _unpack(weight: Prepacked) -> list[Tensor]:
    assert weight._packing is not None
    form = _form(PackStep.UNPACK, weight.format, len(weight.shape) == 3, weight._packing[0], (None, False))
    args = weight._memory, *plain_parts(weight.format, weight.shape, weight._packing)
    return framework_of(weight._memory, "weight").call(form, weight._memory, args)[1:]


def packed(weight: Quantized, purpose: Purpose, spare: Tensor | None = None) -> Prepacked | None:
    """None if the weight is to stay plain. It waits for the device, and uses `spare` memory if that has the size."""
    like, stack = weight.data, weight.shape[:-2]
    framework, parts = framework_of(like, "weight"), (like, weight.stored_scales, weight.zero_points)

    def ask(step: PackStep) -> int:
        question = Question(_form(step, weight.format, bool(stack), 0, purpose, assumed_capability).function)
        framework.call(question, like, (None, *parts))
        return question.answer

    code = ask(PackStep.CHOOSE) if 0 not in weight.shape else 0
    size = ask(PackStep.MEASURE) if code else 0
    if not code or size > MOST_GROWTH * sum(part.nbytes for part in parts if part is not None):
        framework.wait(like)
        return None
    shape = (*stack, size // prod(stack))
    memory = spare if spare is not None and spare.shape == shape else New(shape, "uint8")
    form = _form(PackStep.PACK, weight.format, bool(stack), code, (None, False))
    memory, *_, changed = framework.call(form, like, (memory, *parts, New((1,), "int32", zeroed=True)))
    if changed.item():
        return None
    scale_type = FORMATS[weight.format].scale
    if FORMATS[weight.format].keeps_scale_dtype:
        scale_type = type_named("the dtype of scales", dtype_name(parts[1].dtype), Type.F16, Type.BF16)
    packing = code, weight.shape[-2], weight.shape[-1], int(scale_type), weight.zero_points is not None
    return replace(holding(weight, purpose), _packing=packing, _memory=memory, _scales=None, _zero_points=None)


def holding(weight: Quantized, purpose: Purpose) -> Prepacked:
    parts = weight.data, weight.stored_scales, weight.zero_points, weight.global_scale, weight.k_order
    return Prepacked(weight.format, weight.shape, dtype_name(weight.dtype), purpose, None, *parts)


def settled(weight: Quantized, purpose: Purpose) -> Prepacked:
    """`prepack` of a weight whose memory nobody else writes."""
    has_values = framework_of(weight.data, "weight").has_values(weight.data)
    return (packed(weight, purpose) if has_values else None) or holding(weight, purpose)


def are_values_yet_to_be_read() -> bool:
    """Whether this is torch.load on a file of PyTorch's old kind, which fills the tensors once all objects are made."""
    return is_called_from("torch.serialization", "_legacy_load")


def _restore(weight: Quantized, purpose: Purpose) -> Prepacked:
    """Stored pickles name this function and its arguments."""
    return holding(weight, purpose) if are_values_yet_to_be_read() else settled(weight, purpose)


def prepack(weight: Quantized, *, input_format: str | None = None, activation: str | None = None) -> Prepacked:
    """A constant copy of a weight (N, K) or (G, N, K), in the layout that its device multiplies fastest.

    No value changes. It waits for the device, so that products may start to read the weight early.

    Args:
        input_format: The format that `x` will have or be quantised to; None for 16 bits.
        activation: That of the products. One with another `input_format` or `activation` is right, but may be slower.
    """
    if not isinstance(weight, Weight):
        raise ValueError(f"weight is a {type(weight).__name__} but must be a Quantized: see quantize and pack_weight")
    plain, purpose = weight._plain(), purpose_of(input_format, activation)
    check_rank("weight", plain.data, 2, 3)
    if is_gated(activation) and plain.shape[-2] % 2:
        raise ValueError(f"weight has {plain.shape[-2]} rows but {activation} needs an even number")
    framework = framework_of(plain.data, "weight")
    if framework.is_capturing(plain.data):
        raise ValueError("prepack waits for the device, so it must be called before a CUDA graph is captured")
    result = settled(plain._copy(("global_scale", "k_order")), purpose)
    if result._packing is None:
        result = holding(plain._copy(Quantized.PARTS), purpose)
        framework.wait(plain.data)
    return result

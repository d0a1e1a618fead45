"""A layer's tensors with scales in plain order, as checkpoints have them, so that they can be cut and joined."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

import scalemm
from scalemm import FORMATS, Quantized
from scalemm._checks import ceil_div
from scalemm.nn._layers import QuantizedLayer
from scalemm.nn._uploading import upload, upload_stack

Layer = TypeVar("Layer", bound=QuantizedLayer)


class Plain(NamedTuple):
    """One matrix, or a stack of them, in which case every tensor has a leading axis for the stack."""

    format: str
    data: Tensor
    scales: Tensor
    """(row blocks, K blocks): floats, or uint8 for one-byte scales."""
    global_scale: Tensor | None = None
    input_scale: Tensor | None = None
    """A calibrated multiplier for the layer's input."""
    bias: Tensor | None = None
    zero_points: Tensor | None = None
    k_order: Tensor | None = None

    @staticmethod
    def of(source: QuantizedLayer | Quantized) -> Plain:
        """The tensors of a layer or of a weight. Elements that are not packed are not copied."""
        weight = (source.weight if isinstance(source, QuantizedLayer) else source)._plain()
        spec, (*stack, rows, k) = FORMATS[weight.format], weight.shape
        scales = weight.stored_scales
        if spec.has_tiled_scales:
            scales = scalemm.block_scale_deinterleave(scales.view(torch.uint8), (*stack, *spec.scale_grid(rows, k)))
        factors = (weight.global_scale, getattr(source, "input_scale", None))
        global_scale, input_scale = (None if factor is None else factor.squeeze().expand(stack) for factor in factors)
        rest = getattr(source, "bias", None), weight.zero_points, weight.k_order
        return Plain(weight.format, weight.data, scales, global_scale, input_scale, *rest)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the weight: ([G,] N, K)."""
        return (*self.data.shape[:-1], self.data.shape[-1] * FORMATS[self.format].elements_per_byte)

    def weight(self) -> Quantized:
        """A copy of the weight, as products take it."""
        global_scale = None if self.global_scale is None else self.global_scale.clone()
        weight = scalemm.pack_weight(
            self.data, self.scales, format=self.format, global_scale=global_scale, zero_points=self.zero_points
        )
        return weight if self.k_order is None else replace(weight, k_order=self.k_order.clone())

    def pack(
        self, kind: type[Layer], input_format: str | None = None, activation: str | None = None, prepack: bool = True
    ) -> Layer:
        """A layer that owns a copy of these tensors."""
        layer = kind(self.weight(), self.bias, input_format=input_format, activation=activation, prepack=prepack)
        layer.input_scale = None if self.input_scale is None else self.input_scale.reshape(-1).clone()
        return layer

    def map(self, change: Callable[[Tensor], Tensor]) -> Plain:
        parts: list[Any] = [None if part is None else change(part) for part in self[1:]]
        return Plain(self.format, *parts)

    def to(self, device: torch.device | str) -> Plain:
        return self.map(lambda part: upload(part, device))

    def matrices(self, which: int | slice) -> Plain:
        return self.map(lambda part: part[which])

    def rows(self, start: int, stop: int) -> Plain:
        blocks = self._blocks("rows", start, stop, self.shape[-2], FORMATS[self.format].block_rows)
        bias = None if self.bias is None else self.bias[..., start:stop]
        return self._with_blocks(blocks, slice(None))._replace(data=self.data[..., start:stop, :], bias=bias)

    def columns(self, start: int, stop: int) -> Plain:
        if self.k_order is not None and (start, stop) != (0, self.shape[-1]):
            raise ValueError(f"columns {start} to {stop} would cut groups that an activation order has scattered")
        spec = FORMATS[self.format]
        packed = spec.elements_per_byte
        blocks = self._blocks("columns", start, stop, self.shape[-1], spec.block_k)
        data = self.data[..., start // packed : stop // packed]
        return self._with_blocks(slice(None), blocks)._replace(data=data)

    def take_rows(self, rows: Tensor) -> Plain | None:
        """The rows with these numbers, in this order, or None if a block of them would need two scales."""
        rows, taken = rows.to(self.data.device), self
        if block := FORMATS[self.format].block_rows:
            blocks = rows // block
            if not torch.equal(blocks, blocks[::block].repeat_interleave(block)[: len(rows)]):
                return None
            taken = self._with_blocks(blocks[::block], slice(None))
        data = self.data.view(torch.uint8)[..., rows, :].view(self.data.dtype)
        return taken._replace(data=data, bias=None if self.bias is None else self.bias[..., rows])

    def with_scales_for_each_row(self) -> Plain:
        """The same values, in a format that can be cut between any two rows."""
        spec, rows = FORMATS[self.format], self.shape[-2]
        if spec.block_rows == 1:
            return self
        format = next(name for name, other in FORMATS.items() if other == spec._replace(block_rows=1))
        blocks = torch.arange(rows, device=self.scales.device) // (spec.block_rows or rows)
        return self._with_blocks(blocks, slice(None))._replace(format=format)

    def _with_blocks(self, rows: slice | Tensor, columns: slice) -> Plain:
        zero_points = None if self.zero_points is None else self.zero_points[..., rows, columns]
        return self._replace(scales=self.scales[..., rows, columns], zero_points=zero_points)

    def _blocks(self, axis: str, start: int, stop: int, size: int, block: int) -> slice:
        if not block:
            return slice(None)
        if start % block or (stop % block and stop != size):
            raise ValueError(f"{axis} {start} to {stop} would cut a block of {self.format}, which has {block} {axis}")
        return slice(start // block, ceil_div(stop, block))


def _combine(join: Callable[[list[Tensor]], Tensor], parts: Sequence[Any]) -> Any:
    if parts[0] is None:
        return None
    # PyTorch cannot copy every one-byte dtype on every device.
    return join([part.view(torch.uint8) if part.itemsize == 1 else part for part in parts]).view(parts[0].dtype)


def _made_alike(matrices: Sequence[Plain]) -> list[Plain]:
    """The same values, with scales of one dtype, and with zero points and an order in all if any has them."""
    differ = len({each.scales.dtype for each in matrices}) > 1
    has_zero_points = any(each.zero_points is not None for each in matrices)
    has_order = any(each.k_order is not None for each in matrices)

    def completed(plain: Plain) -> Plain:
        if has_zero_points and plain.zero_points is None:
            plain = plain._replace(zero_points=torch.zeros_like(plain.scales, dtype=torch.int8))
        if has_order and plain.k_order is None:
            natural = torch.arange(plain.shape[-1], dtype=torch.int32, device=plain.data.device)
            plain = plain._replace(k_order=natural.expand(*plain.shape[:-2], -1))
        return plain._replace(scales=plain.scales.float()) if differ else plain

    return [completed(matrix) for matrix in matrices]


def stack_matrices(matrices: Sequence[Plain], device: torch.device | str | None = None) -> Plain:
    """Calibration misses the experts that no token reached, so a matrix with no input scale gets the largest."""
    if known := [matrix.input_scale for matrix in matrices if matrix.input_scale is not None]:
        largest = torch.stack(known).max()
        matrices = [each._replace(input_scale=largest) if each.input_scale is None else each for each in matrices]
    formats, *parts = zip(*_made_alike(matrices), strict=True)
    return Plain(formats[0], *(_combine(partial(upload_stack, device=device), each) for each in parts))


def join_rows(top: Plain, *below: Plain) -> Plain | None:
    """Each above the next, or None if that would change a value."""
    every, block_rows = (top, *below), FORMATS[top.format].block_rows
    if any(each.shape[-2] % (block_rows or 1) for each in every[:-1]):
        return None
    for other in below:
        if other.format != top.format or (other.bias is None) != (top.bias is None):
            return None
        for name in ("global_scale", "input_scale", "k_order", *(() if block_rows else ("scales",))):
            first, second = getattr(top, name), getattr(other, name)
            if first is not second and (first is None or second is None or not torch.equal(first, second)):
                return None

    alike = _made_alike(every)

    def joined(name: str, axis: int) -> Any:
        return _combine(lambda parts: torch.cat(parts, axis), [getattr(each, name) for each in alike])

    scales = joined("scales", -2) if block_rows else top.scales
    return top._replace(
        data=joined("data", -2), scales=scales, bias=joined("bias", -1), zero_points=joined("zero_points", -2)
    )

"""A layer's tensors with scales in plain order, as checkpoints have them, so that they can be cut and joined."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from scalemm._checks import ceil_div
from scalemm._quantized import FORMATS, pack_weight
from scalemm.nn._layers import QuantizedLayer
from scalemm.peers._flashinfer.layouts import block_scale_deinterleave

Layer = TypeVar("Layer", bound=QuantizedLayer)


def scale_grid(format: str, rows: int, k: int) -> tuple[int, int]:
    spec = FORMATS[format]
    return ceil_div(rows, spec.block_rows or rows), ceil_div(k, spec.block_k or k)


class Plain(NamedTuple):
    """One matrix, or a stack of them, in which case every tensor has a leading axis for the stack."""

    format: str
    data: Tensor
    scales: Tensor
    """f32, or uint8 for one-byte scales."""
    global_scale: Tensor | None = None
    input_scale: Tensor | None = None
    bias: Tensor | None = None

    @staticmethod
    def of(layer: QuantizedLayer) -> Plain:
        *stack, rows, k = layer.weight.shape
        scales = layer.scales
        if scales.itemsize == 1:
            scales = block_scale_deinterleave(scales.view(torch.uint8), (*stack, *scale_grid(layer.format, rows, k)))
        factors = (
            None if factor is None else factor.squeeze().expand(stack)
            for factor in (layer.global_scale, layer.input_scale)
        )
        return Plain(layer.format, layer.data, scales, *factors)._replace(bias=layer.bias)

    def pack(self, kind: type[Layer], input_format: str | None, activation: str | None = None) -> Layer:
        """A layer that owns a copy of these tensors."""
        weight = pack_weight(self.data, self.scales, format=self.format, global_scale=self.global_scale)
        layer = kind(weight, self.bias, input_format=input_format, activation=activation)
        layer.input_scale = None if self.input_scale is None else self.input_scale.reshape(-1).clone()
        return layer

    def map(self, change: Callable[[Tensor], Tensor]) -> Plain:
        parts: list[Any] = [None if part is None else change(part) for part in self[1:]]
        return Plain(self.format, *parts)

    def matrices(self, which: int | slice) -> Plain:
        return self.map(lambda part: part[which])

    def rows(self, start: int, stop: int) -> Plain:
        blocks = self._blocks("rows", start, stop, self.data.shape[-2], FORMATS[self.format].block_rows)
        bias = None if self.bias is None else self.bias[..., start:stop]
        return self._replace(data=self.data[..., start:stop, :], scales=self.scales[..., blocks, :], bias=bias)

    def columns(self, start: int, stop: int) -> Plain:
        spec = FORMATS[self.format]
        packed = spec.elements_per_byte
        blocks = self._blocks("columns", start, stop, self.data.shape[-1] * packed, spec.block_k)
        return self._replace(data=self.data[..., start // packed : stop // packed], scales=self.scales[..., blocks])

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


def stack_matrices(matrices: Sequence[Plain]) -> Plain:
    formats, *parts = zip(*matrices, strict=True)
    return Plain(formats[0], *(_combine(torch.stack, each) for each in parts))


def join_rows(top: Plain, bottom: Plain) -> Plain | None:
    """One above the other, or None if that would change a value."""
    block_rows = FORMATS[top.format].block_rows
    if top.format != bottom.format or top.data.shape[-2] % (block_rows or 1):
        return None
    for name in ("global_scale", "input_scale", *(() if block_rows else ("scales",))):
        first, second = getattr(top, name), getattr(bottom, name)
        if first is not second and (first is None or second is None or not torch.equal(first, second)):
            return None

    def joined(name: str, axis: int) -> Any:
        return _combine(lambda parts: torch.cat(parts, axis), (getattr(top, name), getattr(bottom, name)))

    scales = joined("scales", -2) if block_rows else top.scales
    return top._replace(data=joined("data", -2), scales=scales, bias=joined("bias", -1))

"""Modules that own one quantised weight, or one stack of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

import scalemm
from scalemm._checks import check_choice, check_rank
from scalemm._forms import Activation, activation_named
from scalemm._quantized import FORMATS, Quantized

_PARTS = ("data", "scales", "global_scale")
_INTEGERS = {1: torch.uint8, 4: torch.int32}


class QuantizedLayer(torch.nn.Module):
    """What `Linear` and `GroupedLinear` share. The weight's parts are buffers, which no change of dtype touches."""

    weight_rank: ClassVar[int]
    data: Tensor
    scales: Tensor
    global_scale: Tensor | None
    bias: Tensor | None
    input_scale: Tensor | None
    """A checkpoint's calibrated multiplier for activations. It is kept for saving, and is not applied."""

    def __init__(
        self,
        weight: Quantized,
        bias: Tensor | None = None,
        *,
        input_format: str | None = None,
        activation: str | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(weight, Quantized) or not isinstance(weight.data, Tensor):
            raise ValueError(f"weight is a {type(weight).__name__} but must be a Quantized of PyTorch tensors")
        check_rank("weight", weight.data, self.weight_rank)
        check_choice("input_format", input_format, (None, *FORMATS))
        if bias is not None and bias.shape != weight.shape[:-1]:
            raise ValueError(f"bias has shape {tuple(bias.shape)} but must have shape {weight.shape[:-1]}")
        rows, self.in_features = weight.shape[-2:]
        self.is_gated = activation_named(activation) >= Activation.SWIGLU
        if self.is_gated and rows % 2:
            raise ValueError(f"weight has {rows} rows but {activation} needs an even number")
        self.out_features = rows // 2 if self.is_gated else rows
        self.format, self.input_format, self.activation = weight.format, input_format, activation
        self._hold(weight)
        self.register_buffer("input_scale", None)
        self.bias = None if bias is None else torch.nn.Parameter(bias.detach().clone(), requires_grad=False)

    @classmethod
    def from_float(
        cls,
        weight: Tensor,
        format: str,
        bias: Tensor | None = None,
        *,
        input_format: str | None = None,
        activation: str | None = None,
    ) -> Self:
        """The layer whose weight is `scalemm.quantize(weight, format)`."""
        return cls(scalemm.quantize(weight, format), bias, input_format=input_format, activation=activation)

    @property
    def weight(self) -> Quantized:
        return Quantized(self.format, self.data, self.scales, self.global_scale)

    def _hold(self, weight: Quantized) -> None:
        self.register_buffer("data", weight.data)
        self.register_buffer("scales", weight.scales.reshape(weight.stored_scales.shape))
        # One shape, whether it was computed or loaded, so that either state_dict fits the other.
        self.register_buffer("global_scale", None if weight.global_scale is None else weight.global_scale.reshape(-1))

    def _operand(self, rows: Tensor) -> Tensor | Quantized:
        """The rows of activations as the product takes them."""
        if rows.requires_grad and torch.is_grad_enabled():
            raise ValueError("x requires grad, but scalemm computes no gradients: call under torch.no_grad()")
        if rows.shape[-1] != self.in_features:
            raise ValueError(f"x has {rows.shape[-1]} features but must have {self.in_features}")
        if self.input_format is not None:
            return scalemm.quantize(rows, self.input_format)
        return rows.bfloat16() if rows.dtype == torch.float32 else rows

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Shows the buffers to `.to()`, `.half()` and their kin as integers, which those move but do not convert."""

        def apply(tensor: Tensor) -> Tensor:
            if not any(tensor is buffer for buffer in self._buffers.values()):
                return fn(tensor)
            return fn(tensor.view(_INTEGERS[tensor.itemsize])).view(tensor.dtype)

        super()._apply(apply, recurse)  # type: ignore[no-untyped-call]
        self._hold(self.weight.to(self.data.device))  # A move closes the gaps that align rows.
        return self

    def __getstate__(self) -> dict[str, Any]:
        # PyTorch cannot unpickle its FP8 dtypes, but a Quantized can.
        buffers = self._buffers | dict.fromkeys(_PARTS)
        return {**self.__dict__, "_compiled_call_impl": None, "_buffers": buffers, "weight": self.weight}

    def __setstate__(self, state: dict[str, Any]) -> None:
        weight = state.pop("weight")
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._hold(weight)

    def extra_repr(self) -> str:
        names = ("in_features", "out_features", "format", "input_format", "activation")
        settings = [f"{name}={value!r}" for name in names if (value := getattr(self, name)) is not None]
        return ", ".join([*settings, f"bias={self.bias is not None}"])


class Linear(QuantizedLayer):
    """`activation(x @ weight.T + bias)` for a quantised `weight` (N, K).

    With an `input_format`, `x` is quantised on each call. Without one it is used as it is, or as bfloat16 if it is
    float32.
    """

    weight_rank = 2

    def forward(self, x: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
        """The result has the dtype of `x` unless `out_dtype` is given."""
        rows = x.flatten(0, -2) if x.ndim > 1 else x[None]
        operand, out = self._operand(rows), None
        if out_dtype is not None or x.dtype == torch.float32:
            out = rows.new_empty((rows.shape[0], self.out_features), dtype=out_dtype)
        result: Tensor = scalemm.linear(operand, self.weight, self.bias, activation=self.activation, out=out)
        return result.view(*x.shape[:-1], self.out_features)


class GroupedLinear(QuantizedLayer):
    """A `Linear` for each group of rows, with `weight` (G, N, K) and `bias` (G, N)."""

    weight_rank = 3

    def forward(self, x: Tensor, m_indptr: Tensor) -> Tensor:
        """Group `g` is rows `m_indptr[g]` to `m_indptr[g + 1]` of `x` (T, K). Other rows of the result are zero."""
        operand = self._operand(x)
        result: Tensor = scalemm.grouped_linear(operand, self.weight, m_indptr, self.bias, activation=self.activation)
        return result.to(x.dtype)

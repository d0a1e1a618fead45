"""Modules that own one quantised weight, or one stack of them."""

from __future__ import annotations

from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

import scalemm
from scalemm import FORMATS, Prepacked, Quantized
from scalemm._checks import check_choice, check_rank
from scalemm._shortcut import shortcut
from scalemm.nn._holder import WeightHolder

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
TENSOR_SCALE_RANGES = {"fp8": 448, "nvfp4": 448 * 6, "int8": 127}
"""The formats that have a scale for the whole tensor, and the largest value that each holds under a scale of one."""


def result_dtype(x: Tensor) -> torch.dtype:
    """That which torch.nn.Linear would give."""
    device = x.device.type
    is_cast = device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_cast else x.dtype


class QuantizedLayer(WeightHolder):
    """What `Linear` and `GroupedLinear` share."""

    weight_rank: ClassVar[int]
    bias: Any
    input_scale: Tensor | None
    """A calibrated multiplier for inputs, or one for each group. It is applied if `input_format` has such a scale."""

    def __init__(
        self,
        weight: Quantized | Prepacked,
        bias: Tensor | None = None,
        *,
        input_format: str | None = None,
        activation: str | None = None,
        prepack: bool = True,
    ) -> None:
        torch.nn.Module.__init__(self)  # Not that of torch.nn.Linear, which would make a weight.
        if isinstance(weight, (Quantized, Prepacked)):
            weight = weight.unpack() if isinstance(weight, Prepacked) else weight._plain()
        if not isinstance(weight, Quantized) or not isinstance(weight.data, Tensor):
            raise ValueError(f"weight is a {type(weight).__name__} but must be a Quantized of PyTorch tensors")
        check_rank("weight", weight.data, self.weight_rank)
        check_choice("input_format", input_format, (None, *FORMATS))
        if bias is not None and bias.shape != weight.shape[:-1]:
            raise ValueError(f"bias has shape {tuple(bias.shape)} but must have shape {weight.shape[:-1]}")
        self.format, self.input_format, self.in_features = weight.format, input_format, weight.shape[-1]
        self._shape = weight.shape
        self.set_activation(activation)
        if not prepack:
            self.prepack = False
        self._hold(weight)
        self.register_buffer("input_scale", None)
        self.bias = None if bias is None else torch.nn.Parameter(bias.detach().clone(), requires_grad=False)
        self._settle()

    @classmethod
    def from_float(
        cls,
        weight: Tensor,
        format: str,
        bias: Tensor | None = None,
        *,
        input_format: str | None = None,
        activation: str | None = None,
        prepack: bool = True,
    ) -> Self:
        """The layer whose weight is `scalemm.quantize(weight, format)`."""
        quantized = scalemm.quantize(weight, format)
        return cls(quantized, bias, input_format=input_format, activation=activation, prepack=prepack)

    def set_activation(self, activation: str | None) -> None:
        rows, is_gated = self._shape[-2], scalemm.is_gated(activation)
        if is_gated and rows % 2:
            raise ValueError(f"weight has {rows} rows but {activation} needs an even number")
        self.activation, self.is_gated, self.out_features = activation, is_gated, rows // 2 if is_gated else rows

    def _applied_scale(self) -> Tensor | None:
        return self._buffers["input_scale"] if self.input_format in TENSOR_SCALE_RANGES else None

    def _bias(self) -> Tensor | None:
        """A Module is slow to find its parameters by name."""
        bias = self._parameters.get("bias")
        return self.bias if bias is None else bias

    def _checked_input(self, x: Tensor) -> Tensor:
        if x.ndim == 0 or x.shape[-1] != self.in_features:
            raise ValueError(f"x has {x.shape[-1] if x.ndim else 'no'} features but must have {self.in_features}")
        if x.dtype not in FLOATS:
            raise ValueError(f"x is {x.dtype} but must be bfloat16, float16 or float32")
        is_wide = x.dtype == torch.float32 and self.input_format is None and result_dtype(x) == torch.float32
        return x.bfloat16() if is_wide else x

    def extra_repr(self) -> str:
        names = ("in_features", "out_features", "format", "input_format", "activation")
        settings = [f"{name}={value!r}" for name in names if (value := getattr(self, name)) is not None]
        return ", ".join([*settings, f"bias={self.bias is not None}"])


class Linear(QuantizedLayer, torch.nn.Linear):  # type: ignore[misc]
    """`activation(x @ weight.T + bias)` for a quantised `weight` (N, K).

    With an `input_format`, `x` is quantised on each call. Without one it is used as it is, or as bfloat16 if it is
    float32. The class derives from torch.nn.Linear so that libraries such as PEFT take it for one.
    """

    weight_rank = 2

    def forward(self, x: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
        """The result has the dtype of `x`, or that of autocast, unless `out_dtype` is given."""
        if not is_dynamo_compiling() and (weight := self._operand()):
            format = self.input_format
            scale = format and self._applied_scale()
            quick: Tensor | None = shortcut(x, weight, None, self._bias(), self.activation, format, scale, out_dtype)
            if quick is not None:
                return quick
        result: Tensor = scalemm.linear(
            self._checked_input(x),
            self._for_product(),
            self.bias,
            activation=self.activation,
            input_format=self.input_format,
            input_scale=self._applied_scale(),
            out_dtype=out_dtype or result_dtype(x),
        )
        return result


class GroupedLinear(QuantizedLayer):
    """A `Linear` for each group of rows, with `weight` (G, N, K) and `bias` (G, N)."""

    weight_rank = 3

    def forward(self, x: Tensor, m_indptr: Tensor) -> Tensor:
        """Group `g` is rows `m_indptr[g]` to `m_indptr[g + 1]` of `x` (T, K). Other rows of the result are zero."""
        check_rank("x", x, 2)
        format, scale = self.input_format, self._applied_scale()
        if format is not None and scale is not None and scale.numel() > 1:
            if FORMATS[format].has_global_scale:
                scale = scale.amax()  # A product has one global scale, and the largest clips no group's inputs.
            else:
                rows = torch.arange(x.shape[0], dtype=torch.int32, device=x.device)
                format, scale = f"{format}_row", scale[torch.searchsorted(m_indptr[1:-1], rows, right=True), None]
        if m_indptr is not None and not is_dynamo_compiling() and (weight := self._operand()):
            quick: Tensor | None = shortcut(x, weight, m_indptr, self._bias(), self.activation, format, scale, None)
            if quick is not None:
                return quick
        result: Tensor = scalemm.grouped_linear(
            self._checked_input(x),
            self._for_product(),
            m_indptr,
            self.bias,
            activation=self.activation,
            input_format=format,
            input_scale=scale,
            out_dtype=result_dtype(x),
        )
        return result

"""Modules that own one quantised weight, or one stack of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

import scalemm
from scalemm import FORMATS, Quantized
from scalemm._arrays import ROW_PITCH
from scalemm._checks import check_choice, check_rank
from scalemm.nn._weight import LayerWeight, refuse_merging

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
TENSOR_SCALE_RANGES = {"fp8": 448, "nvfp4": 448 * 6, "int8": 127}
"""The formats that have a scale for the whole tensor, and the largest value that each holds under a scale of one."""


def result_dtype(x: Tensor) -> torch.dtype:
    """That which torch.nn.Linear would give."""
    device = x.device.type
    is_cast = device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_cast else x.dtype


class QuantizedLayer(torch.nn.Module):
    """What `Linear` and `GroupedLinear` share. The weight's parts are buffers, which no change of dtype touches."""

    buffer_names = (*Quantized.PARTS, "input_scale")
    weight_rank: ClassVar[int]
    data: Tensor
    """Each row ends in `_gap` zeros that align the next. A view without them is lost by torch.export.save on a GPU."""
    scales: Tensor
    global_scale: Tensor | None
    zero_points: Tensor | None
    k_order: Tensor | None
    bias: Any
    input_scale: Tensor | None
    """A calibrated multiplier for inputs, or one for each group. It is applied if `input_format` has such a scale."""
    weight_dtype = torch.bfloat16
    """The dtype that the weight would have unquantised. Models convert their inputs to it."""

    def __init__(
        self,
        weight: Quantized,
        bias: Tensor | None = None,
        *,
        input_format: str | None = None,
        activation: str | None = None,
    ) -> None:
        torch.nn.Module.__init__(self)  # Not that of torch.nn.Linear, which would make a weight.
        if not isinstance(weight, Quantized) or not isinstance(weight.data, Tensor):
            raise ValueError(f"weight is a {type(weight).__name__} but must be a Quantized of PyTorch tensors")
        check_rank("weight", weight.data, self.weight_rank)
        check_choice("input_format", input_format, (None, *FORMATS))
        if bias is not None and bias.shape != weight.shape[:-1]:
            raise ValueError(f"bias has shape {tuple(bias.shape)} but must have shape {weight.shape[:-1]}")
        self.format, self.input_format, self.in_features = weight.format, input_format, weight.shape[-1]
        self._hold(weight)
        self.set_activation(activation)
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
    def weight(self) -> LayerWeight:
        refuse_merging()
        dtype: Any = self.weight_dtype
        return LayerWeight.from_parts(self.format, self._quantized().parts(), dtype)

    def set_activation(self, activation: str | None) -> None:
        rows, is_gated = self.data.shape[-2], scalemm.is_gated(activation)
        if is_gated and rows % 2:
            raise ValueError(f"weight has {rows} rows but {activation} needs an even number")
        self.activation, self.is_gated, self.out_features = activation, is_gated, rows // 2 if is_gated else rows

    def _quantized(self) -> Quantized:
        return Quantized.from_parts(self.format, {**self._buffers, "data": self._elements()})

    def _elements(self) -> Tensor:
        return self.data[..., : self.in_features // FORMATS[self.format].elements_per_byte] if self._gap else self.data

    def _with_gap(self, data: Tensor) -> Tensor:
        return torch.nn.functional.pad(data.view(torch.uint8), (0, self._gap)).view(data.dtype) if self._gap else data

    def _hold(self, weight: Quantized) -> None:
        for name, part in weight.parts().items():
            self.register_buffer(name, part)
        self._gap: int = -weight.data.shape[-1] % ROW_PITCH
        self.data = self._with_gap(weight.data)
        if self.scales.itemsize == 1:
            self.scales = self.scales.view(getattr(torch, FORMATS[self.format].stored_scale_dtype))
        if self.global_scale is not None:
            # One shape, whether it was computed or loaded, so that either state_dict fits the other.
            self.global_scale = self.global_scale.reshape(-1)

    def _public_scale_dtype(self) -> torch.dtype:
        return getattr(torch, FORMATS[self.format].scale_dtype) if self.scales.itemsize == 1 else self.scales.dtype

    def _applied_scale(self) -> Tensor | None:
        return self.input_scale if self.input_format in TENSOR_SCALE_RANGES else None

    def _checked_input(self, x: Tensor) -> Tensor:
        if x.ndim == 0 or x.shape[-1] != self.in_features:
            raise ValueError(f"x has {x.shape[-1] if x.ndim else 'no'} features but must have {self.in_features}")
        if x.dtype not in FLOATS:
            raise ValueError(f"x is {x.dtype} but must be bfloat16, float16 or float32")
        return x.bfloat16() if self.input_format is None and result_dtype(x) == torch.float32 else x

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Lets `.to()`, `.half()`, `.type()` and their kin move the weight, but not convert it."""

        def apply(tensor: Tensor) -> Tensor:
            if not any(tensor is self._buffers[name] for name in self.buffer_names):
                return fn(tensor)
            integers = tensor.view(_INTEGERS[tensor.itemsize])
            probe = fn(integers.new_empty(0))  # Only .type() converts integers too.
            return (fn(integers) if probe.dtype == integers.dtype else integers.to(probe.device)).view(tensor.dtype)

        if (dtype := fn(self.data.new_empty(0, dtype=self.weight_dtype)).dtype).is_floating_point:
            self.weight_dtype = dtype
        super()._apply(apply, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._gap:
            destination[f"{prefix}data"] = self._elements().clone(memory_format=torch.contiguous_format)
        if self.scales.dtype != (dtype := self._public_scale_dtype()):
            destination[f"{prefix}scales"] = self.scales.view(dtype)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any, **more: Any) -> None:
        """PyTorch would convert a part of another dtype, and so change the weight without a word."""
        for name in ("zero_points", "k_order") if f"{prefix}data" in state_dict else ():
            if (prefix + name in state_dict) == (self._buffers[name] is None):
                raise ValueError(f"{prefix}{name} must be in both the state_dict and the layer, or in neither")
        for name, own in self._quantized().parts().items():
            if own is not None and isinstance(part := state_dict.get(prefix + name), Tensor):
                public = self._public_scale_dtype() if name == "scales" else own.dtype
                if part.dtype not in (own.dtype, public):
                    raise ValueError(f"{prefix}{name} is {part.dtype} but this {self.format} layer needs {public}")
                state_dict[prefix + name] = self._with_gap(part) if name == "data" else part.view(own.dtype)
        super()._load_from_state_dict(state_dict, prefix, *rest, **more)

    def __getstate__(self) -> dict[str, Any]:
        # PyTorch cannot unpickle its FP8 dtypes, but a Quantized can.
        buffers = self._buffers | dict.fromkeys(Quantized.PARTS)
        return {**self.__dict__, "_compiled_call_impl": None, "_buffers": buffers, "weight": self._quantized()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        weight = state.pop("weight")
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._hold(weight)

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
        result: Tensor = scalemm.linear(
            self._checked_input(x),
            self._quantized(),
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
        result: Tensor = scalemm.grouped_linear(
            self._checked_input(x),
            self._quantized(),
            m_indptr,
            self.bias,
            activation=self.activation,
            input_format=format,
            input_scale=scale,
            out_dtype=result_dtype(x),
        )
        return result

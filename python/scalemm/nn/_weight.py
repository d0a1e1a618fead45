"""The weight of a layer, as the model around that layer sees it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from scalemm import Prepacked, Quantized, dequantize

_NEEDS_NO_VALUES = frozenset(("ndim", "dim", "size", "numel", "is_cuda", "is_meta", "requires_grad", "grad"))
_OPERATORS = ("matmul", "mul", "add", "sub", "truediv", "pow")


def writes_in_place(name: str) -> bool:
    """By PyTorch's rule for the names of functions."""
    return name.endswith("_") and not name.endswith("__")


def refuse_merging() -> None:
    """For a layer's `weight` to call. PEFT would add an adapter to the encoded elements, which in INT8 adds nothing.

    It asks a layer nothing else before it merges, so only the caller's name tells.
    """
    if not torch.compiler.is_compiling():
        caller = sys._getframe(2)
        if caller.f_code.co_name == "merge" and caller.f_globals["__name__"].startswith("peft."):
            raise ValueError(
                "a quantised weight is read-only: merge the adapter into the unquantised model, and quantise that"
            )


def _on_values(name: str) -> Callable[..., Any]:
    return lambda weight, *args: getattr(weight._values(), name)(*args)


class LayerWeight(Quantized):
    """A `Quantized` that PyTorch's functions take for a read-only tensor of its values.

    Models ask a layer's weight for its dtype, and some multiply by it without calling the layer. Each use of the values
    decodes them again.
    """

    dtype: Any
    """The torch dtype of the weight that this stands for."""

    def _values(self) -> Tensor:
        is_half = self.dtype in (torch.bfloat16, torch.float16)
        values: Tensor = dequantize(self, self.dtype if is_half else torch.float32)
        return values.to(self.dtype)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        written = (args[0] if args else kwargs.get("tensor")) if writes_in_place(name) else kwargs.get("out")
        if isinstance(written, LayerWeight):
            raise ValueError(f"{name} would change a quantised weight, which is read-only")
        args, kwargs = tree_map_only(LayerWeight, LayerWeight._values, (args, kwargs))
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"a quantised weight has no attribute {name!r}")
        if writes_in_place(name):
            raise AttributeError(f"{name} would change a quantised weight, which is read-only")
        if name in _NEEDS_NO_VALUES:
            return getattr(self._operand()[1].new_empty(()).expand(self.shape), name)
        return getattr(self._values(), name)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """A `Quantized` on another device or, given a dtype, a tensor of the values."""
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        return super().to(device) if dtype is None else self._values().to(*args, **kwargs)


class PackedLayerWeight(LayerWeight):
    """It unpacks only for whoever asks for elements or scales. Products take the packed bytes."""

    _packed: Prepacked

    @classmethod
    def of(cls, packed: Prepacked) -> LayerWeight:
        weight = object.__new__(cls)
        object.__setattr__(weight, "_packed", packed)
        return weight

    def _plain(self) -> Quantized:
        return self._packed._plain()

    def _dequantized(self, kind: Any) -> Any:
        return self._packed._dequantized(kind)

    def parts(self) -> dict[str, Any]:
        return self._plain().parts()

    data = property(lambda self: self._plain().data)
    stored_scales = property(lambda self: self._plain().stored_scales)
    zero_points = property(lambda self: self._plain().zero_points)
    dtype = property(lambda self: self._packed.dtype)
    format = property(lambda self: self._packed.format)
    global_scale = property(lambda self: self._packed.global_scale)
    k_order = property(lambda self: self._packed.k_order)
    shape = property(lambda self: self._packed.shape)
    device = property(lambda self: self._packed.device)
    nbytes = property(lambda self: self._packed.nbytes)

    def _operand(self) -> tuple[Any, ...]:
        return self._packed._operand()

    def matrices(self, which: int | slice) -> Quantized:
        return PackedLayerWeight.of(self._packed.matrices(which))

    def _flatten(self) -> tuple[Any, ...]:
        return self._packed._flatten()


for _name in ("getitem", "neg", *_OPERATORS, *(f"r{operator}" for operator in _OPERATORS)):
    setattr(LayerWeight, f"__{_name}__", _on_values(f"__{_name}__"))

"""How a layer holds its weight: as plain buffers, or on a GPU as packed bytes alone. What it stores is always plain."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import Module

from scalemm import FORMATS, Prepacked, Quantized, _prepacked
from scalemm._arrays import ROW_PITCH
from scalemm._forms import Packing
from scalemm._prepacked import Purpose, packed, plain_parts, purpose_of
from scalemm._torch import TORCH
from scalemm._tracing import is_called_from
from scalemm.nn._weight import LayerWeight, PackedLayerWeight, refuse_merging

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PACKED_PARTS = ("data", "scales", "zero_points")
_TRANSIENT: dict[str, Any] = {"_layout": None, "_shelf": (), "_kept": (), "_finished": None}


class _Outline(OrderedDict[str, Any]):
    """A state_dict for which nothing is unpacked."""


def outline_of_state(model: Module) -> dict[str, Any]:
    """The state_dict with the model's own tensors, but with stand-ins on the meta device for what is packed."""
    return model.state_dict(destination=_Outline(), keep_vars=True)


def _part(name: str) -> Any:
    def get(layer: WeightHolder) -> Tensor | None:
        own = layer._buffers[name]
        return own if own is not None or layer._layout is None else layer._packed_weight()._plain().parts()[name]

    return property(get, doc="A buffer or, if the weight is packed, a copy of what that buffer would hold.")


class WeightHolder(Module):
    """The weight's parts are buffers, which no change of dtype touches.

    While it is packed, the buffers of `_PACKED_PARTS` are None. Whoever sets one by name makes the weight plain again.
    """

    buffer_names = (*Quantized.PARTS, "input_scale", "_packed")
    data = _part("data")
    """Each row ends in `_gap` zeros that align the next. A view without them is lost by torch.export.save on a GPU."""
    scales = _part("scales")
    zero_points = _part("zero_points")
    global_scale: Tensor | None
    k_order: Tensor | None
    format: str
    input_format: str | None
    activation: str | None
    weight_dtype = torch.bfloat16
    """The dtype that the weight would have unquantised. Models convert their inputs to it."""
    prepack = True
    """Whether the weight is packed on a GPU."""

    _outer_activation: str | None = None
    """One that `Experts` fuses into this layer's product."""
    _shape: tuple[int, ...]
    _layout: tuple[Purpose, Packing] | None
    _shelf: tuple[Tensor | None, ...]
    """Not empty while packing is put off. It holds any memory that was packed, as a CUDA graph may still name that."""
    _kept: tuple[Tensor | None, ...]
    _finished: tuple[Any, Any, int | None] | None
    """The plain elements and scales, weakly, and their versions, as they were when the device was last waited for."""

    # ---- The weight ----

    @property
    def weight(self) -> LayerWeight:
        refuse_merging()
        held, dtype = self._held(), self.weight_dtype
        if isinstance(held, Prepacked):
            return PackedLayerWeight.of(self._packed_weight(dtype))
        return LayerWeight.from_parts(self.format, held.parts(), dtype)  # type: ignore[arg-type]

    def _held(self) -> Quantized | Prepacked:
        buffers = self._buffers
        if self._layout is not None:
            if buffers["data"] is None and buffers["scales"] is None and buffers["zero_points"] is None:
                return self._packed_weight()
            self._unpack()
            self._shelf = ()
        data: Any = buffers["data"]
        elements = self._without_gap(data) if self._gap else data
        return Quantized.from_parts(self.format, {**buffers, "data": elements})

    def _packed_weight(self, dtype: Any = "bfloat16") -> Prepacked:
        assert self._layout is not None
        buffers = self._buffers
        rest = buffers["_packed"], None, None, buffers["global_scale"], buffers["k_order"]
        return Prepacked(self.format, self._shape, dtype, *self._layout, *rest)

    def _for_product(self) -> Quantized | Prepacked:
        """The weight, as a constant if it is known to be one."""
        if torch.compiler.is_compiling():
            return self._held()
        if self._shelf:
            self._settle()
        if (operand := self._operand()) is None:
            return self._held()
        (_, is_constant, packing), data, scales, factor, zeros, k_order = operand
        if not is_constant:
            return self._held()
        return Prepacked(
            self.format, self._shape, "bfloat16", (None, False), packing, data, scales, zeros, factor, k_order
        )

    def _operand(self) -> tuple[Any, ...] | None:
        """`operand_of` the weight, without making the weight. None if there is more to do than to name the buffers."""
        buffers, is_constant = self._buffers, False
        data, scales, zeros = buffers["data"], buffers["scales"], buffers["zero_points"]
        if self._layout is not None:
            if data is not None or scales is not None or zeros is not None:
                return None
            kind = self.format, True, self._layout[1]
            return kind, buffers["_packed"], None, buffers["global_scale"], None, buffers["k_order"]
        if self._shelf or data is None or scales is None:
            return None
        if self._finished is not None:
            data_then, scales_then, versions = self._finished
            is_same = data_then() is data and scales_then() is scales and zeros is None
            is_constant = is_same and (versions is None or versions == data._version + scales._version)
        if self._gap:
            data = self._without_gap(data)
        return (self.format, is_constant, None), data, scales, buffers["global_scale"], zeros, buffers["k_order"]

    def _without_gap(self, data: Tensor) -> Tensor:
        return data[..., : self._shape[-1] // FORMATS[self.format].elements_per_byte]

    def _with_gap(self, data: Tensor) -> Tensor:
        return torch.nn.functional.pad(data.view(torch.uint8), (0, self._gap)).view(data.dtype) if self._gap else data

    def _hold(self, weight: Quantized) -> None:
        vars(self).update(_TRANSIENT, _shape=weight.shape)
        self._gap: int = -weight.data.shape[-1] % ROW_PITCH
        parts = weight.parts() | {"data": self._with_gap(weight.data), "_packed": None}
        if weight.stored_scales.itemsize == 1:
            parts["scales"] = weight.stored_scales.view(getattr(torch, FORMATS[self.format].stored_scale_dtype))
        if weight.global_scale is not None:
            # One shape, whether it was computed or loaded, so that either state_dict fits the other.
            parts["global_scale"] = weight.global_scale.reshape(-1)
        self._buffers.update(parts)
        self._non_persistent_buffers_set.add("_packed")

    # ---- Packing ----

    def _purpose(self) -> Purpose:
        return purpose_of(self.input_format, self.activation or self._outer_activation)

    def _unpack(self) -> None:
        """Makes the weight plain until `_settle`."""
        self._finished = None
        if self._layout is None:
            return
        with torch.inference_mode(False):
            parts = self._packed_weight()._plain().parts()
        buffers = self._buffers
        buffers.update({name: parts[name] for name in _PACKED_PARTS if buffers[name] is None})
        self._layout, self._shelf, buffers["_packed"] = None, (buffers["_packed"],), None

    def _settle(self) -> None:
        """Packs the weight if it should be, or else waits for it, so that products may take it for constant."""
        if self._layout is not None and self.prepack and self._layout[0] == self._purpose():
            return
        self._unpack()
        plain, buffers = self._held()._plain(), self._buffers
        if TORCH.is_capturing(plain.data):
            # The graph will name the plain buffers, so they must stay.
            self._kept, self._shelf = self._kept + self._shelf, ()
            return
        (spare,), self._shelf = self._shelf or (None,), ()
        is_placed = all(part is None or part.device == plain.device for part in plain.parts().values())
        if not (self.prepack and is_placed and TORCH.has_values(plain.data)):
            return
        if not (plain.data.is_cuda or _prepacked.assumed_capability):
            return
        with torch.inference_mode(False), torch.no_grad():
            result = packed(plain, self._purpose(), None if spare is None or spare.device != plain.device else spare)
        if result is None or result._packing is None:
            data, scales = self.data, self.scales
            versions = None if data.is_inference() or scales.is_inference() else data._version + scales._version
            self._finished = weakref.ref(data), weakref.ref(scales), versions
        else:
            buffers.update(dict.fromkeys(_PACKED_PARTS), _packed=result._memory)
            self._layout = result._purpose, result._packing

    def __setattr__(self, name: str, value: Any) -> None:
        changes_layout = name in ("input_format", "activation", "_outer_activation", "prepack") and "_layout" in vars(
            self
        )
        before = (self.prepack, self._purpose()) if changes_layout else None
        if changes_layout and name != "prepack":
            purpose_of(*((value, None) if name == "input_format" else (None, value)))  # Refuses a bad name in time.
        super().__setattr__(name, value)
        if changes_layout and before != (self.prepack, self._purpose()):
            self._settle()
        elif name in _PACKED_PARTS and "_layout" in vars(self):
            self._held()

    def named_modules(
        self, memo: set[Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        """torch.export stores the buffers that it finds, and asks a layer nothing else before it looks for them."""
        if not remove_duplicate and self._layout is not None and is_called_from("torch.export._trace"):
            self._unpack()
        yield from super().named_modules(memo, prefix, remove_duplicate)

    # ---- Moving and storing ----

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Lets `.to()`, `.half()`, `.type()` and their kin move the weight, but not convert it."""

        def apply(tensor: Tensor) -> Tensor:
            if not any(tensor is self._buffers[name] for name in self.buffer_names):
                return fn(tensor)
            integers = tensor.view(_INTEGERS[tensor.itemsize])
            probe = fn(integers.new_empty(0))  # Only .type() converts integers too.
            return (fn(integers) if probe.dtype == integers.dtype else integers.to(probe.device)).view(tensor.dtype)

        own = self._held()._operand()[1]
        probe = fn(own.new_empty(0, dtype=self.weight_dtype))
        if probe.dtype.is_floating_point:
            self.weight_dtype = probe.dtype
        if probe.device != own.device:
            self._unpack()
            self._shelf = ()
        del own
        super()._apply(apply, recurse)  # type: ignore[no-untyped-call]
        self._settle()
        return self

    def _public_dtype(self, name: str, own: Tensor) -> torch.dtype:
        is_byte_scale = name == "scales" and own.itemsize == 1
        return getattr(torch, FORMATS[self.format].scale_dtype) if is_byte_scale else own.dtype

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        held, rest = self._held(), dict[str, Any]()
        super()._save_to_state_dict(rest, "", keep_vars)
        if isinstance(held, Prepacked) and held._packing is not None and isinstance(destination, _Outline):
            news = zip(_PACKED_PARTS, plain_parts(held.format, held.shape, held._packing), strict=True)
            rest |= {name: TORCH.allocate(torch.empty(0, device="meta"), new) for name, new in news if new is not None}
        elif isinstance(held, Prepacked):
            rest |= {
                name: part for name, part in held._plain().parts().items() if part is not None and name not in rest
            }
        elif self._gap:
            rest["data"] = held.data.clone(memory_format=torch.contiguous_format)
        if (dtype := self._public_dtype("scales", rest["scales"])) != rest["scales"].dtype:
            rest["scales"] = rest["scales"].view(dtype)
        ordered = [name for name in (*self._parameters, *self._buffers) if name in rest]
        destination.update({prefix + name: rest[name] for name in (*ordered, *rest)})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any, **more: Any) -> None:
        self._unpack()
        try:
            self._check_and_encode(state_dict, prefix)
            super()._load_from_state_dict(state_dict, prefix, *rest, **more)
        finally:
            self._settle()

    def _check_and_encode(self, state_dict: Any, prefix: str) -> None:
        """PyTorch would convert a part of another dtype, and so change the weight without a word."""
        for name in ("zero_points", "k_order") if f"{prefix}data" in state_dict else ():
            if (prefix + name in state_dict) == (self._buffers[name] is None):
                raise ValueError(f"{prefix}{name} must be in both the state_dict and the layer, or in neither")
        for name in Quantized.PARTS:
            if (own := self._buffers[name]) is not None and isinstance(part := state_dict.get(prefix + name), Tensor):
                if part.dtype not in (own.dtype, public := self._public_dtype(name, own)):
                    raise ValueError(f"{prefix}{name} is {part.dtype} but this {self.format} layer needs {public}")
                state_dict[prefix + name] = self._with_gap(part) if name == "data" else part.view(own.dtype)

    def __getstate__(self) -> dict[str, Any]:
        # PyTorch cannot unpickle its FP8 dtypes, but a Quantized can.
        weight = self._held()._plain()
        state = {name: value for name, value in vars(self).items() if name not in (*_TRANSIENT, "_shape")}
        state["_buffers"] = self._buffers | dict.fromkeys(Quantized.PARTS)
        del state["_buffers"]["_packed"]
        state["_non_persistent_buffers_set"] = self._non_persistent_buffers_set - {"_packed"}
        return {**state, "_compiled_call_impl": None, "weight": weight}

    def __setstate__(self, state: dict[str, Any]) -> None:
        weight = state.pop("weight")
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._hold(weight)
        if _prepacked.are_values_yet_to_be_read():
            self._shelf = (None,)
        else:
            self._settle()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copies packed bytes as they are, since `memo` would keep every unpacked weight of a model."""
        self._held()
        copy = memo[id(self)] = object.__new__(type(self))
        state = vars(self) | _TRANSIENT | {"_layout": self._layout, "_compiled_call_impl": None}
        vars(copy).update(deepcopy(state, memo))
        copy._settle()
        TORCH.wait(copy._held()._operand()[1])
        return copy

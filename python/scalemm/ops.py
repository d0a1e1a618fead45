"""The operators `torch.ops.scalemm.*`, of which compiled and exported graphs are made.

Tracing imports this module by itself. Import it by hand before loading a graph that another process made.

There is an operator for each entry point of the library, and all have the same arguments:

    form       the call's settings, as text, so that a graph means the same in any process
    slots      a word for each argument of the entry point: none, number, out, in:dtype or new:dtype:rank:pitched
    tensors    the tensors that it reads
    numbers    its integers and the sizes of its new tensors, in the order of the slots

A new tensor whose word has a further ":1" starts as zeros.

One-byte floats are read and returned as uint8, since much of PyTorch, `opcheck` included, cannot compare or copy them.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from functools import cache, partial
from hashlib import sha256
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils.flop_counter import flop_registry

from scalemm._arrays import ROW_PITCH, New, Tensor, dtype_name
from scalemm._flops import gemm_flops, moe_flops
from scalemm._library import Form, bind, library
from scalemm._torch import TORCH, allocate_real, refuse_gradient, refuse_tangent
from scalemm._tracing import BODIES, COMPOSITES, Composite

__all__ = ["cache_keys"]

_ARGUMENTS = "str form, str slots, Tensor[] tensors, SymInt[] numbers"
_ALLOCATES = f"({_ARGUMENTS}) -> Tensor[]"
_WRITES = f"({_ARGUMENTS}, Tensor(a!) out) -> ()"
_OPERATORS = {
    "gemm": ("gemm", _ALLOCATES),
    "gemm_out": ("gemm", _WRITES),
    "gemm_out_scales": ("gemm", f"({_ARGUMENTS}, Tensor(a!) out, Tensor(b!) scales) -> ()"),
    "moe": ("moe", _ALLOCATES),
    "moe_out": ("moe", _WRITES),
    "pack": ("pack", _ALLOCATES),
    "packed_values": ("packed_values", _ALLOCATES),
    "quantize": ("quantize", _ALLOCATES),
    "repack": ("repack", _ALLOCATES),
}
_SUFFIXES = ("", "_out", "_out_scales")
"""Of an operator's name, by the count of tensors that it writes."""


def _carrier(dtype: torch.dtype) -> torch.dtype:
    return torch.uint8 if dtype.itemsize == 1 else dtype


def _view(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def _saveable(tensor: Tensor) -> Tensor:
    """torch.export.save loses a GPU constant that has gaps between its rows, so this makes the gaps a part of it."""
    if not (torch.compiler.is_exporting() and type(tensor) is torch.Tensor and tensor.ndim > 1):
        return tensor
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        width, gap = tensor.shape[-1], tensor.stride(-2) - tensor.shape[-1]
        if tensor.itemsize > 1 or tensor.stride(-1) != 1 or not 0 < gap < ROW_PITCH:
            return tensor
        whole = torch.nn.functional.pad(tensor.view(torch.uint8), (0, gap))
    return whole[..., :width]


def _write(operator: Any, encoded: tuple[Any, ...], outs: list[Tensor]) -> None:
    """Inductor cannot write through a view of another dtype, and takes a view's symbolic offset for zero."""
    targets = [out if statically_known_true(out.storage_offset() == 0) else out.clone() for out in outs]
    operator(*encoded, *targets)
    for out, target in zip(outs, targets, strict=True):
        if target is not out:
            out.copy_(target)


@cache
def _without_constants(form: str) -> str:
    """A compiler may copy a plain weight just before its product."""
    return ",".join(setting for setting in form.split(",") if ".is_constant=" not in setting)


def dispatch(form: Form, args: Sequence[Any], written: Sequence[int]) -> list[Any]:
    """`Framework.call` by way of an operator."""
    if torch.compiler.is_exporting() and (form.entry == "pack" or ".packing.code=" in form.text):
        raise ValueError(
            "torch.export would store a packed weight, whose layout is private to a build and a card: "
            "use its unpack(), or make the layer with prepack=False"
        )
    for mode in _get_current_dispatch_mode_stack():
        # A FlopCounterMode copies the formulas when it is made, which may have been before this module was imported.
        if hasattr(counter := getattr(mode, "counter", None), "flop_registry"):
            counter.flop_registry = _FLOP_FORMULAS | counter.flop_registry  # type: ignore[union-attr]
    slots: list[str] = []
    tensors: list[Tensor] = []
    numbers: list[Any] = []
    for index, arg in enumerate(args):
        if arg is None:
            slots.append("none")
        elif isinstance(arg, New):
            slots.append(f"new:{dtype_name(arg.dtype)}:{len(arg.shape)}:{arg.pitched:d}{':1' * arg.zeroed}")
            numbers += arg.shape
        elif index in written:
            slots.append("out")
        elif isinstance(arg, torch.Tensor):
            slots.append(f"in:{dtype_name(arg.dtype)}")
            is_recorded = arg.requires_grad and torch.is_grad_enabled()  # A parameter that is being converted.
            tensors.append(_view(arg.detach() if is_recorded else _saveable(arg), _carrier(arg.dtype)))
        elif isinstance(arg, (Integral, torch.SymInt)):
            slots.append("number")
            numbers.append(int(arg) if isinstance(arg, Integral) else arg)
        else:
            raise ValueError(f"an argument is a {type(arg).__name__} but must be a PyTorch tensor")
    encoded = _without_constants(form.text), " ".join(slots), tensors, numbers
    operator = getattr(torch.ops.scalemm, form.entry + _SUFFIXES[len(written)]).default
    if written:
        _write(operator, encoded, [args[index] for index in written])
        return list(args)
    results = iter(operator(*encoded))
    return [_view(next(results), getattr(torch, dtype_name(a.dtype))) if isinstance(a, New) else a for a in args]


class _Result(NamedTuple):
    place: int
    sizes: slice
    """Among the numbers."""
    carrier: torch.dtype
    dtype: torch.dtype
    pitched: bool
    zeroed: bool


class _Places(NamedTuple):
    """Where an operator's arguments go among those of the entry point."""

    count_of_all: int
    inputs: list[tuple[int, torch.dtype | None]]
    """With the dtype that each is to be viewed as, if it comes as bytes."""
    numbers: list[tuple[int, int]]
    outs: list[int]
    results: list[_Result]


@cache
def _places(slots: str) -> _Places:
    places, taken = _Places(len(slots.split()), [], [], [], []), 0
    for place, word in enumerate(slots.split()):
        role, *details = word.split(":")
        dtype: Any = getattr(torch, details[0]) if details else None
        if role == "in":
            places.inputs.append((place, None if _carrier(dtype) == dtype else dtype))
        elif role == "number":
            places.numbers.append((place, taken))
            taken += 1
        elif role == "out":
            places.outs.append(place)
        elif role == "new":
            sizes = slice(taken, taken + int(details[1]))
            places.results.append(
                _Result(place, sizes, _carrier(dtype), dtype, details[2] == "1", details[3:] == ["1"])
            )
            taken = sizes.stop
    return places


def _run(entry: str, form: str, slots: str, tensors: list[Tensor], numbers: list[int], *outs: Tensor) -> Any:
    """Every operator. A compiled model pays for this at each call, so its slots are parsed only once."""
    count, inputs, number_places, out_places, news = _places(slots)
    args: list[Any] = [None] * count
    for (place, dtype), tensor in zip(inputs, tensors, strict=True):
        args[place] = tensor if dtype is None else tensor.view(dtype)
    for place, index in number_places:
        args[place] = numbers[index]
    results = []
    for place, sizes, carrier, dtype, pitched, zeroed in news:
        result = allocate_real(tensors[0], numbers[sizes], carrier, pitched, zeroed)
        args[place] = result if dtype is carrier else result.view(dtype)
        results.append(result)
    if not outs:
        bind(entry, form)(None, *args)
        return results
    for place, out in zip(out_places, outs, strict=True):
        args[place] = out
    bind(entry, form)(None, *args)
    torch._C._increment_version(outs)
    return None


def _fake(form: str, slots: str, tensors: list[Tensor], numbers: list[int], *outs: Tensor) -> list[Tensor] | None:
    news = (New(numbers[new.sizes], new.carrier, new.pitched, new.zeroed) for new in _places(slots).results)
    return None if outs else [TORCH.allocate(tensors[0], new) for new in news]


def _refuse_derivatives(operator: Any, keys: torch.DispatchKeySet, *args: Any) -> Any:
    for tensor in (*args[2], *args[4:]):
        refuse_gradient(tensor)
        refuse_tangent(tensor)
    with torch._C._AutoDispatchBelowAutograd():
        return operator.redispatch(keys & torch._C._after_autograd_keyset, *args)


def _register() -> torch.library.Library:
    registry = torch.library.Library("scalemm", "DEF")
    for name, (entry, schema) in _OPERATORS.items():
        # Strides carry meaning: those of tiled scales, of FP4 data and of square scales.
        registry.define(name + schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
        operator = getattr(torch.ops.scalemm, name).default
        registry.impl(name, partial(_run, entry), "CompositeExplicitAutograd")
        registry.impl(name, partial(_refuse_derivatives, operator), "Autograd", with_keyset=True)
        torch.library.register_fake(operator, _fake, lib=registry)
    return registry


_registry = _register()  # The operators last as long as this does.

_FLOP_FORMULAS = {getattr(torch.ops.scalemm, f"gemm{suffix}"): gemm_flops for suffix in _SUFFIXES}
_FLOP_FORMULAS |= {torch.ops.scalemm.moe: moe_flops, torch.ops.scalemm.moe_out: moe_flops}
flop_registry.update(_FLOP_FORMULAS)

_SIZES = ("expected_m", "expected_m_for_psum_layout", "mn", "k", "shape")
"""Arguments that may follow M. Every other number is a setting, for which the graph is specialised."""

_PLAIN_TYPES: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_signature = cache(inspect.signature)


def _flatten(value: Any) -> Any:
    return value._flatten() if isinstance(value, Composite) else value


def _restore(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        if value and isinstance(value[0], str) and value[0] in COMPOSITES:
            return COMPOSITES[value[0]](*map(_restore, value[1:]))
        return tuple(map(_restore, value))
    return _PLAIN_TYPES[type(value)](value) if type(value) in _PLAIN_TYPES else value


def _call(name: str, settings: tuple[int, ...], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    _restore(settings)  # Specialises the graph for them.
    bound = _signature(BODIES[name]).bind(*args, **kwargs)
    for key, value in bound.arguments.items():
        bound.arguments[key] = value if key in _SIZES else _restore(value)
    return BODIES[name](*bound.args, **bound.kwargs)


# PyTorch pickles a graph only if it can find each function again under `torch`.
_call.__module__ = "torch.ops.scalemm"
torch.ops.scalemm._call = torch.compiler.allow_in_graph(_call)  # type: ignore[attr-defined]


def cache_keys() -> dict[str, str]:
    """For Inductor's `unsafe_marked_cacheable_functions`. Any change to this package gives another key."""
    return {f"{_call.__module__}.{_call.__name__}": _digest()}


@cache
def _digest() -> str:
    digest = sha256(str(library().version()).encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()


def record(name: str, settings: tuple[int, ...], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Puts a call of a `traceable` function into the graph. This is the only code of ours that torch.compile reads."""
    return _call(name, settings, [_flatten(arg) for arg in args], {key: _flatten(kwargs[key]) for key in kwargs})

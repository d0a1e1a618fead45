"""The places in a model where a quantised layer can stand, and how it takes over from the module that is there."""

from __future__ import annotations

from collections.abc import Collection
from importlib import import_module
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from scalemm.nn import _originals
from scalemm.nn._experts import BatchedExperts, Experts
from scalemm.nn._holder import outline_of_state
from scalemm.nn._layers import Linear, QuantizedLayer
from scalemm.nn._parallel import ParallelLayer

_LINEAR_STATE = frozenset((*Linear.buffer_names, "bias"))
_EXPERTS_STATE = frozenset(("gate", "up", "down"))
_LINEAR_NAMES = _LINEAR_STATE | {"format", "input_format", "activation", "is_gated", "weight_dtype", "prepack"}
_EXPERTS_NAMES = _EXPERTS_STATE | {"activation", "arrangement", "is_interleaved", "norm"}


class Outline(NamedTuple):
    """What a layer and its replacement must have in common."""

    shape: tuple[int, ...]
    """(N, K) of a linear layer, or the (E, H, I) of experts."""
    has_bias: bool
    activation: str | None = None
    """For experts, their `Experts.arrangement`."""

    @property
    def is_experts(self) -> bool:
        return len(self.shape) == 3


def _state_names(module: Module) -> Collection[str]:
    """The attributes that hold a layer's weights and biases, be it quantised or not."""
    if isinstance(module, (Linear, Experts)):
        return _EXPERTS_STATE if isinstance(module, Experts) else _LINEAR_STATE
    return _originals.source_names(module)


def _extras(module: Module) -> dict[str, Any]:
    """What the module holds besides its weights, which hooks and parents may use."""
    members = {**vars(module), **module._parameters, **module._buffers, **module._modules}
    names = members.keys() - _originals.MACHINERY - {*_state_names(module)}
    return {name: member for name, member in members.items() if name in names}


def outline_of(module: Module) -> Outline | None:
    """None if no layer of ours can do what the module does."""
    if isinstance(module, Linear):
        return Outline(module.weight.shape, module.bias is not None, module.activation)
    if isinstance(module, Experts):
        return Outline(module.down.weight.shape, module.down.bias is not None, module.arrangement)
    if _originals.is_plain_linear(module):
        arrangement, taken = None, _LINEAR_NAMES
    elif _originals.is_stacked_experts(module):
        arrangement, taken = _originals.arrangement_of(module), _EXPERTS_NAMES
    else:
        return None
    is_patched = "forward" in vars(module) and "_hf_hook" not in vars(module)
    if is_patched or not taken.isdisjoint(_extras(module)):
        return None
    shape = tuple(_originals.float_weights(module)[-1].shape)
    return Outline(shape, _originals.float_biases(module)[-1] is not None, arrangement)


class Site(NamedTuple):
    names: list[str]
    """A module may be in a model more than once."""
    outline: Outline


def find_sites(model: Module) -> list[Site]:
    if not isinstance(model, Module):
        raise ValueError(f"model is a {type(model).__name__} but must be a torch.nn.Module")
    if outline_of(model) is not None:
        raise ValueError("model is a single layer, which cannot be replaced in place: put it in a torch.nn.Sequential")
    sites: dict[Module, Site] = {}
    inside: str | None = None
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, ParallelLayer):
            raise ValueError(f"{name or 'model'} holds one rank's share: quantise, load and save before sharding")
        # What a layer holds, such as a parametrisation, goes with it.
        if not (inside and name.startswith(inside)) and (outline := outline_of(module)):
            sites.setdefault(module, Site([], outline)).names.append(name)
            inside = f"{name}."
    return list(sites.values())


def replace(model: Module, site: Site, layer: Module) -> None:
    """Puts `layer`, which need only fit the site's outline, in the site, with all else that made its module behave."""
    module = model.get_submodule(site.names[0])
    if isinstance(layer, Experts):
        layer = _computing_as(module, layer)
    layer.train(module.training)
    dtype = _dtype_of(module)
    for part in layer.modules():
        if isinstance(part, QuantizedLayer):
            part.weight_dtype = dtype
    _take_extras(module, layer)
    _take_hooks(module, layer)
    for name in site.names:
        model.set_submodule(name, layer)


def _dtype_of(module: Module) -> Any:
    if isinstance(module, (Linear, Experts)):
        return (module.down if isinstance(module, Experts) else module).weight_dtype
    return _originals.float_weights(module)[0].dtype


def _computing_as(module: Module, layer: Experts) -> Experts:
    """Experts with the weights of `layer`, and the activation, norm and call of `module`."""
    if isinstance(module, Experts):
        kind, activation, norm = type(module), module.activation, module.norm
    else:
        kind = BatchedExperts if _originals.takes_batches(module) else Experts
        activation, norm = _originals.own_activation(module), _originals.own_norm(module)
    is_interleaved = layer.arrangement == "swiglu_oss"
    if activation is not None:
        layer.gate.set_activation(None)
    experts = kind(layer.gate, layer.down, layer.up, activation=activation)
    experts.is_interleaved, experts.norm = is_interleaved, norm
    return experts


def _take_extras(module: Module, layer: Module) -> None:
    ours = _EXPERTS_NAMES if isinstance(layer, Experts) else _LINEAR_NAMES
    for name, member in _extras(module).items():
        if name in module._buffers:
            layer.register_buffer(name, member, persistent=name not in module._non_persistent_buffers_set)
        elif name not in ours and name not in vars(layer):
            setattr(layer, name, member)


def _take_hooks(module: Module, layer: Module) -> None:
    """The tables themselves move, so that the handles of their hooks can still remove them."""
    for name, hooks in vars(module).items():
        if name.startswith(("_forward_hooks", "_forward_pre_hooks", "_backward_", "_is_full_backward_hook")):
            vars(layer)[name] = hooks
    for key, hook in list(layer._forward_pre_hooks.items()):
        if isinstance(hook, _originals.WEIGHT_HOOKS):
            del layer._forward_pre_hooks[key]
    if "_hf_hook" in vars(module):  # Accelerate's, which move the inputs of a model that lies on several devices.
        import_module("accelerate.hooks").add_hook_to_module(layer, module._hf_hook)


def state_outside(model: Module, layers: Collection[str]) -> dict[Tensor, list[str]]:
    """The tensors of the state_dict but for the weights and biases of `layers`, each with all of its names."""
    inside = {f"{layer}.{name}" for layer in layers for name in _state_names(model.get_submodule(layer))}
    names: dict[Tensor, list[str]] = {}
    for name, tensor in outline_of_state(model).items():
        if not isinstance(tensor, Tensor):
            raise ValueError(f"{name} is a {type(tensor).__name__}, but safetensors holds only tensors")
        steps = name.split(".")
        if not any(".".join(steps[: depth + 1]) in inside for depth in range(len(steps))):
            names.setdefault(tensor, []).append(name)
    return names

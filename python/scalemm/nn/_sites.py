"""The places in a model where a quantised layer can stand."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from scalemm.nn._experts import Experts
from scalemm.nn._layers import Linear
from scalemm.nn._parallel import ParallelLayer

_EXPERTS_WEIGHTS = ("gate_up_proj", "down_proj")
_EXPERTS_BIASES = ("gate_up_proj_bias", "down_proj_bias")


class Outline(NamedTuple):
    """What a layer and its replacement must have in common."""

    shape: tuple[int, ...]
    """(N, K) of a linear layer, or the (E, H, I) of experts."""
    has_bias: bool
    activation: str | None = None

    @property
    def is_experts(self) -> bool:
        return len(self.shape) == 3


def float_weights(module: Any) -> list[Tensor]:
    """The weights, with K last, of a module that `outline_of` knows and that is not yet quantised."""
    if hasattr(module, "gate_up_proj"):
        weights = [getattr(module, name) for name in _EXPERTS_WEIGHTS]
        return [weight.mT if module.is_transposed else weight for weight in weights]
    return [module.weight if isinstance(module, torch.nn.Linear) else module.weight.T]


def float_biases(module: Module) -> list[Any]:
    return [getattr(module, name, None) for name in (_EXPERTS_BIASES if hasattr(module, "gate_up_proj") else ("bias",))]


def _is_linear(module: Module) -> bool:
    kind = type(module)
    if (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D"):
        return True
    # MultiheadAttention marks its projection with this subclass, and reads the weight without calling it.
    read_directly = torch.nn.modules.linear.NonDynamicallyQuantizableLinear
    return kind.forward is torch.nn.Linear.forward and kind is not read_directly


def _gating_of(module: Any, width: int) -> str | None:
    """The fused activation that matches that of transformers' experts. Models differ in ways that no flag tells."""
    probe = torch.arange(width, device="cpu").sin() * torch.tensor([[1.0], [10.0], [1000.0]], device="cpu")
    gate, up = probe.chunk(2, -1)
    oss_gate, oss_up = probe[:, 0::2].clamp(max=7), probe[:, 1::2].clamp(-7, 7)
    known = {
        "swiglu": torch.nn.functional.silu(gate) * up,
        "swiglu_oss": oss_gate * torch.sigmoid(1.702 * oss_gate) * (oss_up + 1),
    }
    found = module._apply_gate(probe)
    return next((name for name, values in known.items() if torch.allclose(found, values, atol=1e-6)), None)


def is_float_experts(module: Module) -> bool:
    return hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")


def outline_of(module: Module) -> Outline | None:
    """None if no layer of ours can do what the module does."""
    if isinstance(module, Linear):
        return Outline(module.weight.shape, module.bias is not None, module.activation)
    if isinstance(module, Experts):
        gating = module.gate.activation if module.up is None else "swiglu"
        return Outline(module.down.weight.shape, module.down.bias is not None, gating)
    if _is_linear(module):
        return Outline(tuple(float_weights(module)[0].shape), module.bias is not None)
    if is_float_experts(module):
        state = set(module.state_dict())
        if state in ({*_EXPERTS_WEIGHTS}, {*_EXPERTS_WEIGHTS, *_EXPERTS_BIASES}):
            gate_up, down = float_weights(module)
            if gating := _gating_of(module, gate_up.shape[1]):
                return Outline(tuple(down.shape), _EXPERTS_BIASES[0] in state, gating)
    return None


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
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, ParallelLayer):
            raise ValueError(f"{name or 'model'} holds one rank's share: quantise, load and save before sharding")
        if outline := outline_of(module):
            sites.setdefault(module, Site([], outline)).names.append(name)
    return list(sites.values())


def replace(model: Module, site: Site, layer: Module) -> None:
    layer.train(model.get_submodule(site.names[0]).training)
    for name in site.names:
        model.set_submodule(name, layer)
        steps = name.split(".")
        for depth in range(len(steps)):
            _leave_fused_path(model.get_submodule(".".join(steps[:depth])))


def _leave_fused_path(ancestor: Module) -> None:
    """In inference PyTorch's encoders would otherwise read their layers' weights without calling the layers."""
    if isinstance(ancestor, torch.nn.TransformerEncoderLayer):
        ancestor.activation_relu_or_gelu = 0
    elif isinstance(ancestor, torch.nn.TransformerEncoder):
        ancestor.use_nested_tensor = False


def state_outside(model: Module, layers: Collection[str]) -> dict[Tensor, list[str]]:
    """The tensors of the state_dict that belong to none of `layers`, each with all of its names."""
    prefixes = tuple(f"{layer}." for layer in layers)
    names: dict[Tensor, list[str]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not isinstance(tensor, Tensor):
            raise ValueError(f"{name} is a {type(tensor).__name__}, but safetensors holds only tensors")
        if not name.startswith(prefixes):
            names.setdefault(tensor, []).append(name)
    return names

"""The modules of PyTorch and transformers that quantised layers stand in for: their weights, and what they compute."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from scalemm._gradients import activate

WEIGHT_HOOKS = (BasePruningMethod, SpectralNorm, WeightNorm)
"""The hooks by which PyTorch computes a weight from its sources before each call."""
_SOURCE_ENDINGS = ("", "_orig", "_mask", "_g", "_u", "_v")

MACHINERY = frozenset((*vars(Module()), "_compiled_call_impl", "forward", "_old_forward", "_hf_hook"))
"""The attributes by which PyTorch and Accelerate run a module."""

_HARMLESS_MEMBERS = frozenset(("reset_parameters", "extra_repr", "__init__"))
_UNMARKED_EXPERTS = {"Llama4TextExperts": True, "LongcatFlashExperts": False}
"""Experts that lack the attributes of transformers' interface, and whether their weights have K first."""


def _name_in_transformers(module: Module) -> str | None:
    kind = parametrize.type_before_parametrizations(module)
    return kind.__name__ if kind.__module__.startswith("transformers.") else None


def is_conv1d(module: Module) -> bool:
    """GPT-2's linear layer, whose weight has K first."""
    return _name_in_transformers(module) == "Conv1D"


def is_plain_linear(module: Module) -> bool:
    """False for a subclass of Linear with behaviour of its own, which its replacement would lack."""
    if not isinstance(module, torch.nn.Linear) or _name_in_transformers(module) == "FalconLinear":
        return _name_in_transformers(module) in ("Conv1D", "FalconLinear")
    added = set(parametrize.type_before_parametrizations(module).__mro__) - set(torch.nn.Linear.__mro__)
    return all(
        name in _HARMLESS_MEMBERS or (name.startswith(("__", "_abc_")) and not callable(member))
        for kind in added
        for name, member in vars(kind).items()
    )


def is_stacked_experts(module: Module) -> bool:
    is_marked = hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")
    is_known = is_marked or _name_in_transformers(module) in _UNMARKED_EXPERTS
    if not is_known or any(getattr(module, name, None) is None for name in weight_names(module)):
        return False
    # In transformers 5.17, LongCat's stack also has experts with no down projection, which pass their input on.
    return len({getattr(module, name).shape[0] for name in weight_names(module)}) == 1


def takes_batches(experts: Module) -> bool:
    """Whether the experts are called with a batch of rows for each, and no routing."""
    return _name_in_transformers(experts) == "Llama4TextExperts"


def weight_names(module: Module) -> tuple[str, ...]:
    if isinstance(module, torch.nn.Linear) or is_conv1d(module):
        return ("weight",)
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def bias_names(module: Module) -> list[str]:
    return ["bias" if name == "weight" else f"{name}_bias" for name in weight_names(module)]


def source_names(module: Module) -> set[str]:
    """The attributes that may hold the weights and biases, or what pruning and parametrisations compute them from."""
    names = (*weight_names(module), *bias_names(module))
    return {"parametrizations", *(name + ending for name in names for ending in _SOURCE_ENDINGS)}


def refresh_weights(module: Module) -> None:
    """A pruned or normalised weight is that of the last call, whatever has happened to its sources since."""
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, WEIGHT_HOOKS):
            hook(module, None)


def float_weights(module: Module) -> list[Tensor]:
    """With K last. Experts have their first projection and then their down projection."""
    weights = [getattr(module, name) for name in weight_names(module)]
    unmarked = _UNMARKED_EXPERTS.get(_name_in_transformers(module) or "", False)
    has_k_first = is_conv1d(module) or (len(weights) > 1 and getattr(module, "is_transposed", unmarked))
    return [weight.mT if has_k_first else weight for weight in weights]


def float_biases(module: Module) -> list[Any]:
    return [getattr(module, name, None) for name in bias_names(module)]


def arrangement_of(experts: Module) -> str:
    """What the rows of the first projection are, as `Experts.arrangement` names it."""
    if not getattr(experts, "has_gate", True):
        return "ungated"
    is_gpt_oss = _name_in_transformers(experts) == "GptOssExperts"
    return "swiglu" if getattr(experts, "is_concatenated", not is_gpt_oss) else "swiglu_oss"


def _method(experts: Module, name: str) -> Callable[..., Tensor]:
    """A method of the experts that can be pickled, and keeps none of their weights alive."""
    rest: Module = object.__new__(parametrize.type_before_parametrizations(experts))
    sources = source_names(experts)
    Module.__init__(rest)
    for key, value in vars(experts).items():
        if key in ("_parameters", "_buffers", "_modules"):
            vars(rest)[key] = {name: member for name, member in value.items() if name not in sources}
        elif key not in sources and key not in MACHINERY:
            vars(rest)[key] = value
    return partial(getattr(type(rest), name), rest)


def _gate_halves(activation: Callable[[Tensor], Tensor], gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return activation(gate) * up


_FUSED_ACTIVATIONS = {
    "swiglu": ("swiglu", "geglu", "geglu_tanh"),
    "swiglu_oss": ("swiglu_oss",),
    "ungated": ("silu", "gelu", "gelu_tanh", "relu", "relu2"),
}


def own_activation(experts: Any) -> str | Callable[[Tensor], Tensor] | None:
    """What the experts do between their projections: by name if it can be fused, or None for the usual one."""
    arrangement, act_fn = arrangement_of(experts), getattr(experts, "act_fn", None)
    own: Callable[[Tensor], Tensor]
    if arrangement == "ungated":
        own = experts.act_fn
    elif hasattr(experts, "_apply_gate"):
        own = _method(experts, "_apply_gate")
    else:
        own = partial(_gate_halves, experts.act_fn)
    if isinstance(act_fn, Module) and [*act_fn.parameters(), *act_fn.buffers()]:
        return own
    names = [*_FUSED_ACTIVATIONS[arrangement]]
    for limit in (getattr(experts, name, None) for name in ("limit", "swiglu_limit")):
        if arrangement != "ungated" and isinstance(limit, (int, float)) and 1e-30 < limit < 1e30:
            names += [f"{name}:{limit}" for name in _FUSED_ACTIVATIONS[arrangement]]
    # Models differ in ways that no flag tells, such as a clamp, so this compares values.
    steps = torch.arange(float_weights(experts)[0].shape[1], dtype=torch.float32, device="cpu")
    probe = steps.sin() * torch.tensor([[1.0], [10.0], [-10.0], [1e5], [-1e5]], dtype=torch.float32, device="cpu")
    values = own(probe.clone())
    name = next((name for name in names if torch.allclose(values, activate(name, probe), atol=1e-6)), None)
    return None if name == arrangement else name or own


def own_norm(experts: Module) -> Callable[[Tensor, Tensor], Tensor] | None:
    """What the experts do to each result, given its expert's index, before the results are weighted."""
    return _method(experts, "_apply_post_expert_norm") if getattr(experts, "has_post_expert_norm", False) else None

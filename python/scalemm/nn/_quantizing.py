"""Quantising a whole model in place."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import TypeVar

import torch
from torch.nn import Module
from tqdm.auto import tqdm

from scalemm._checks import check_choice
from scalemm._quantized import FORMATS
from scalemm.nn._experts import Experts
from scalemm.nn._layers import Linear
from scalemm.nn._siblings import fused_sets, quantize_under
from scalemm.nn._sites import Site, find_sites, float_biases, float_weights, is_float_experts, outline_of, replace

_Model = TypeVar("_Model", bound=Module)
_OUTPUT_HEAD = "lm_head"


def _matches(name: str, pattern: str) -> bool:
    """Whether the pattern fits some run of the name's dotted parts."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _tied_modules(model: Module) -> set[Module]:
    owners = defaultdict(set)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if parameter.ndim > 1:
                owners[parameter].add(module)
    return {module for modules in owners.values() if len(modules) > 1 for module in modules}


def _choose_sites(model: Module, skip: Collection[str]) -> list[Site]:
    sites, tied = find_sites(model), _tied_modules(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    for pattern in skip:
        if pattern != _OUTPUT_HEAD and not any(_matches(name, pattern) for name in modules):
            raise ValueError(f"skip holds {pattern!r}, which matches no module of the model")
    wanted = {name for name in modules if not any(_matches(name, pattern) for pattern in skip)}
    if others := sorted(name for name in wanted if is_float_experts(modules[name]) and not outline_of(modules[name])):
        warnings.warn(f"{', '.join(others)}: left unquantised, as these are not SwiGLU experts", stacklevel=3)
    return [
        site
        for site in sites
        if wanted.issuperset(site.names)
        and modules[site.names[0]] not in tied
        and not isinstance(modules[site.names[0]], (Linear, Experts))
    ]


def _check_weights(name: str, module: Module, formats: Collection[str]) -> None:
    for weight in float_weights(module):
        check_choice(f"the dtype of {name}", weight.dtype, (torch.bfloat16, torch.float16, torch.float32))
        check_choice(f"the device of {name}", weight.device.type, ("cpu", "cuda"))
        for format in formats:
            if weight.shape[-1] % FORMATS[format].elements_per_byte:
                raise ValueError(f"{name} has {weight.shape[-1]} input features but {format} needs an even number")
        if weight.numel() == 0 or not torch.stack(weight.aminmax()).isfinite().all():
            raise ValueError(f"{name} has a weight that is empty or holds NaN or infinity")


@torch.no_grad()
def quantize_model(
    model: _Model,
    format: str,
    *,
    input_format: str | None = None,
    skip: Collection[str] = (_OUTPUT_HEAD,),
    progress: bool = True,
) -> _Model:
    """Replaces the model's linear layers and SwiGLU experts with quantised ones, and returns the model.

    Every layer is checked before any is replaced, and each old weight is let go before the next is quantised. A layer
    whose weight is tied to another module's is left as it is.

    Args:
        format: That of the weights, as for `scalemm.quantize`.
        input_format: The format that each layer quantises its input to, if any.
        skip: Modules to leave, with all that they hold: dotted parts of a name, in which `*` is a wildcard.
        progress: Whether to show a progress bar.
    """
    check_choice("format", format, FORMATS)
    check_choice("input_format", input_format, (None, *FORMATS))
    sites = _choose_sites(model, (skip,) if isinstance(skip, str) else skip)
    if not sites:
        raise ValueError("model has no layer to quantise: each is skipped, tied, already quantised or of another kind")
    for site in sites:
        _check_weights(site.names[0], model.get_submodule(site.names[0]), {format, input_format or format})
    shared = {}
    for names in fused_sets({site.names[0]: site.outline.shape[1] for site in sites if not site.outline.is_experts}):
        amax = max(float(float_weights(model.get_submodule(name))[0].abs().max()) for name in names)
        shared |= dict.fromkeys(names, amax)
    for site in tqdm(sites, desc=f"Quantising to {format}", unit="layer", disable=not progress):
        module = model.get_submodule(site.names[0])
        weights, biases = float_weights(module), float_biases(module)
        if gating := site.outline.activation:
            gate_up, down = weights
            layer: Module = Experts.from_float(
                gate_up, down, format, *biases, input_format=input_format, activation=gating
            )
        else:
            layer = Linear(
                quantize_under(weights[0], format, shared.get(site.names[0])), biases[0], input_format=input_format
            )
        replace(model, site, layer)
    return model

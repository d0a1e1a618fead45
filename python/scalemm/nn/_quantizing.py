"""Quantising a whole model in place."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Collection
from typing import TypeVar

import torch
from torch.nn import Module
from tqdm.auto import tqdm

from scalemm import FORMATS
from scalemm._checks import check_choice
from scalemm.nn._checkpoints.pretrained import hook_save_pretrained
from scalemm.nn._choosing import OUTPUT_HEAD, reasons_to_leave, skipped_names, unknown_layers
from scalemm.nn._experts import Experts
from scalemm.nn._layers import FLOATS, Linear
from scalemm.nn._originals import float_biases, float_weights, refresh_weights
from scalemm.nn._siblings import fused_sets, quantize_under
from scalemm.nn._sites import Site, find_sites, replace

_Model = TypeVar("_Model", bound=Module)
_NAMES_IN_A_WARNING = 4


def _odd_width(module: Module, formats: Collection[str]) -> tuple[int, str] | None:
    """A count of input features that does not fill the bytes of a format, with that format."""
    widths = [weight.shape[-1] for weight in float_weights(module)]
    return next(((k, format) for k in widths for format in formats if k % FORMATS[format].elements_per_byte), None)


def choose_sites(model: Module, format: str, input_format: str | None, skip: Collection[str]) -> list[Site]:
    """Those that `quantize_model` replaces. The model may be on the meta device."""
    formats, skip = (format, input_format or format), (skip,) if isinstance(skip, str) else skip
    sites, modules = find_sites(model), dict(model.named_modules(remove_duplicate=False))
    skipped, left = skipped_names(modules, skip), reasons_to_leave(modules, sites)
    chosen, surprises = [], defaultdict(list)
    for name in unknown_layers(modules, sites):
        if name not in skipped:
            surprises[f"no quantised layer computes what this {type(modules[name]).__name__} does"].append(name)
    for site in sites:
        name = site.names[0]
        if name in left or not skipped.isdisjoint(site.names):
            continue
        if not (odd := _odd_width(modules[name], formats)):
            chosen.append(site)
        elif hasattr(model, "config"):  # The user chose a published architecture, and not its layers.
            surprises[f"{odd[1]} needs an even number of input features"].append(name)
        else:
            raise ValueError(f"{name} has {odd[0]} input features but {odd[1]} needs an even number")
    for reason, names in surprises.items():
        more = f" and {len(names) - _NAMES_IN_A_WARNING} more" if len(names) > _NAMES_IN_A_WARNING else ""
        warnings.warn(f"{', '.join(names[:_NAMES_IN_A_WARNING])}{more}: left unquantised, as {reason}", stacklevel=4)
    return chosen


def _checked_amax(name: str, module: Module) -> float:
    """The largest magnitude in the module's weights."""
    refresh_weights(module)
    amax = 0.0
    for weight in float_weights(module):
        check_choice(f"the dtype of {name}", weight.dtype, FLOATS)
        check_choice(f"the device of {name}", weight.device.type, ("cpu", "cuda"))
        if weight.numel() == 0 or not (ends := torch.stack(weight.aminmax())).isfinite().all():
            raise ValueError(f"{name} has a weight that is empty or holds NaN or infinity")
        amax = max(amax, float(ends.abs().max()))
    return amax


def _quantized(
    module: Module, site: Site, format: str, input_format: str | None, amax: float | None, prepack: bool
) -> Module:
    weights, biases = float_weights(module), float_biases(module)
    if arrangement := site.outline.activation:
        activation = torch.nn.Identity() if arrangement == "ungated" else arrangement  # replace() puts in the model's.
        return Experts.from_float(
            weights[0], weights[1], format, *biases, input_format=input_format, activation=activation, prepack=prepack
        )
    return Linear(quantize_under(weights[0], format, amax), biases[0], input_format=input_format, prepack=prepack)


@torch.no_grad()
def quantize_model(
    model: _Model,
    format: str,
    *,
    input_format: str | None = None,
    skip: Collection[str] = (OUTPUT_HEAD,),
    progress: bool = True,
    prepack: bool = True,
) -> _Model:
    """Replaces the model's linear layers and experts with quantised ones, and returns the model.

    Every layer is checked before any is replaced, and each old weight is let go before the next is quantised. Layers
    that a model needs unquantised, such as routers and those with tied weights, are left as they are.

    Args:
        format: That of the weights, as for `scalemm.quantize`.
        input_format: The format that each layer quantises its input to, if any.
        skip: Modules to leave, with all that they hold: dotted parts of a name, in which `*` is a wildcard.
        progress: Whether to show a progress bar.
        prepack: Whether the layers pack their weights on a GPU.
    """
    check_choice("format", format, FORMATS)
    check_choice("input_format", input_format, (None, *FORMATS))
    sites = choose_sites(model, format, input_format, skip)
    if not sites:
        raise ValueError("model has no layer to quantise: each is skipped, tied, already quantised or of another kind")
    amax = {site.names[0]: _checked_amax(site.names[0], model.get_submodule(site.names[0])) for site in sites}
    shared: dict[str, float] = {}
    for names in fused_sets({site.names[0]: site.outline.shape[1] for site in sites if not site.outline.is_experts}):
        shared |= dict.fromkeys(names, max(amax[name] for name in names))
    for site in tqdm(sites, desc=f"Quantising to {format}", unit="layer", disable=not progress):
        name = site.names[0]
        layer = _quantized(model.get_submodule(name), site, format, input_format, shared.get(name), prepack)
        replace(model, site, layer)
    hook_save_pretrained(model)
    return model

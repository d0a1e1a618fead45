"""Loading a checkpoint into a model."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from itertools import chain
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from tqdm.auto import tqdm

from scalemm.nn._checkpoint import FLOATS, Checkpoint, Device
from scalemm.nn._experts import Experts
from scalemm.nn._layers import Linear
from scalemm.nn._sites import Site, find_sites, replace, state_outside

_Model = TypeVar("_Model", bound=Module)
_CACHE_SCALES = (".k_scale", ".v_scale")
"""These are for an engine that quantises its key-value cache, and mean nothing to one that does not."""


def _read_layer(checkpoint: Checkpoint, model: Module, site: Site, meta_device: Device) -> Module | None:
    """None if the layer stays as it is, and gets its tensors like any other module."""
    module = model.get_submodule(site.names[0])
    names = [name for name in site.names if checkpoint.is_quantized(name, site.outline)]
    if not names:
        if isinstance(module, (Linear, Experts)):
            raise ValueError(
                f"{site.names[0]} is quantised in the model, but has no quantised weight in the checkpoint"
            )
        return None
    device = next(chain(module.parameters(), module.buffers())).device
    read = checkpoint.read_experts if site.outline.is_experts else checkpoint.read_linear
    # Reading under each of its names checks each copy, and marks it as read.
    return [read(name, site.outline, meta_device if device.type == "meta" else device) for name in names][-1]


def _read_state(checkpoint: Checkpoint, model: Module, replaced: Collection[str]) -> dict[Tensor, Tensor]:
    """The new value of each of the model's other tensors. Of those that are tied, one name is enough."""
    values = {}
    for target, names in state_outside(model, replaced).items():
        dtypes = (*FLOATS, torch.float64) if target.is_floating_point() and target.itemsize > 1 else (target.dtype,)
        stored = [name for name in names if name in checkpoint.tensors] or names
        first, *others = (checkpoint.read(name, dtypes, tuple(target.shape)) for name in stored)
        if not all(torch.equal(first, other) for other in others):
            raise ValueError(f"{' and '.join(stored)} differ in the checkpoint, but are tied in the model")
        values[target] = first
    return values


def _check_nothing_is_left(checkpoint: Checkpoint, model: Module) -> None:
    if unread := [name for name in checkpoint.unread if not name.endswith(_CACHE_SCALES)]:
        more = f", and {len(unread) - 1} more," if len(unread) > 1 else ""
        raise ValueError(f"{unread[0]}{more} has no place in the model: pass `rename` to place it or to leave it out")
    state = model.state_dict()
    for name, buffer in model.named_buffers():
        if buffer.is_meta and name not in state:
            raise ValueError(f"{name} is on the meta device, but is a buffer that no checkpoint holds")


@torch.no_grad()
def load_checkpoint(
    model: _Model,
    path: str | os.PathLike[str],
    *,
    rename: Callable[[str], str | None] | None = None,
    device: Device = "cpu",
    progress: bool = True,
) -> _Model:
    """Loads every tensor of a checkpoint, replacing the layers that are quantised in it, and returns the model.

    The whole checkpoint is checked before the model is touched.

    Args:
        path: A folder, or a safetensors file with its config beside it.
        rename: Given a tensor's stored name, returns its name in the model, or None to leave it out.
        device: Where tensors go that the model has on the meta device. All others stay where the model has them.
        progress: Whether to show a progress bar.
    """
    sites = find_sites(model)
    checkpoint = Checkpoint(path, rename)
    with tqdm(sites, desc="Loading", unit="layer", disable=not progress) as bar:
        layers = [(site, layer) for site in bar if (layer := _read_layer(checkpoint, model, site, device)) is not None]
    replaced = [name for site, _ in layers for name in site.names]
    values = _read_state(checkpoint, model, replaced)
    _check_nothing_is_left(checkpoint, model)
    # Whatever allocates comes before the first change, so that running out of memory also leaves the model alone.
    fresh = {target: value.to(device, target.dtype, copy=True) for target, value in values.items() if target.is_meta}
    for site, layer in layers:
        replace(model, site, layer)
    for target, value in values.items():
        if not target.is_meta:
            target.copy_(value)
    _materialize(model, fresh)
    return model


def _materialize(model: Module, fresh: dict[Tensor, Tensor]) -> None:
    """Puts real tensors in the places of meta ones, keeping those that were tied so."""
    real = {
        meta: torch.nn.Parameter(value, meta.requires_grad) if isinstance(meta, torch.nn.Parameter) else value
        for meta, value in fresh.items()
    }
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor in real:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, real[tensor])

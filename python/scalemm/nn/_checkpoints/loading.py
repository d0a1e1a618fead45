"""Loading a checkpoint into a model."""

from __future__ import annotations

import os
from collections.abc import Callable
from importlib import import_module
from itertools import chain
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from tqdm.auto import tqdm

from scalemm.nn._checkpoints.architecture import computed_buffers, uncompiled, unwrapped
from scalemm.nn._checkpoints.checkpoint import Checkpoint, Device
from scalemm.nn._checkpoints.dtypes import is_mostly_16_bit, is_real, noted_dtypes
from scalemm.nn._checkpoints.experts import Projection, assemble
from scalemm.nn._checkpoints.files import GENERATION_CONFIG, read_json
from scalemm.nn._checkpoints.pretrained import hook_save_pretrained
from scalemm.nn._checkpoints.reader import Reader
from scalemm.nn._checkpoints.source import Source
from scalemm.nn._experts import Experts
from scalemm.nn._holder import outline_of_state
from scalemm.nn._layers import Linear, QuantizedLayer
from scalemm.nn._siblings import fused_sets
from scalemm.nn._sites import Outline, Site, find_sites, replace

_Model = TypeVar("_Model", bound=Module)


def _layer_of(name: str, projections: list[Projection], outline: Outline, device: Device, prepack: bool) -> Module:
    plain, input_format = projections[-1]
    if plain.shape != tuple(outline.shape) or (plain.bias is not None) != outline.has_bias:
        found = Outline(plain.shape, plain.bias is not None, outline.activation)
        raise ValueError(f"{name} has {found} in the checkpoint, but {outline} in the model")
    if outline.is_experts:
        return assemble(projections, outline.activation, device, prepack)
    return plain.to(device).pack(Linear, input_format, outline.activation, prepack)


def _read_layers(
    reader: Reader, sites: list[Site], meta_device: Device, progress: bool, prepack: bool
) -> dict[str, Module]:
    """By the first name of each site that is quantised in the checkpoint."""
    layers = {}

    def read_site(site: Site, read: Callable[[str], list[Projection] | None]) -> None:
        module = reader.model.get_submodule(site.names[0])
        device = next(chain(module.parameters(), module.buffers())).device
        # Reading under each of its names checks each copy, and marks it as read.
        for name in map(uncompiled, site.names):
            if projections := read(name):
                layers[site.names[0]] = _layer_of(
                    name, projections, site.outline, meta_device if device.type == "meta" else device, prepack
                )

    for site in tqdm(sites, desc="Loading", unit="layer", disable=not progress):
        read_site(site, reader.quantized)
    reader.convert_the_rest()
    checkpoint = reader.checkpoint
    for site in sites:
        read_site(
            site, lambda name: checkpoint.read_expanded(name, reader.read) if name in checkpoint.expanded else None
        )
        if site.names[0] not in layers and isinstance(reader.model.get_submodule(site.names[0]), (Linear, Experts)):
            raise ValueError(
                f"{site.names[0]} is quantised in the model, but has no quantised weight in the checkpoint"
            )
    _fill_input_scales(checkpoint, {uncompiled(name): x for name, x in layers.items() if isinstance(x, Linear)})
    return layers


def _fill_input_scales(checkpoint: Checkpoint, layers: dict[str, Linear]) -> None:
    """Layers that an engine fuses read one input, and it needs all of them calibrated or none."""
    stored = {name: checkpoint.layers[name] for name in layers if name in checkpoint.layers}
    calibrated = [name for name, layer in stored.items() if checkpoint.family.scheme(*layer.config_names).calibrated]
    for names in fused_sets({name: layers[name].in_features for name in calibrated}):
        known = {layers[name].format: scale for name in names if (scale := layers[name].input_scale) is not None}
        for layer in (layers[name] for name in names):
            if layer.input_scale is None and layer.format in known:
                layer.input_scale = known[layer.format].to(layer.weight.device, copy=True)


def _new_tensors(
    reader: Reader, values: dict[Tensor, tuple[str, Tensor]], source: Source, meta_device: Device
) -> dict[Tensor, Tensor]:
    """What replaces each tensor that cannot just be written into: it is on the meta device, or has another dtype."""
    model, checkpoint, fresh = reader.model, reader.checkpoint, {}
    noted = noted_dtypes(checkpoint.notes["dtype"], model)
    is_narrow = is_mostly_16_bit(checkpoint.config, (value for _, value in values.values()))
    for target, (name, value) in values.items():
        dtype = noted.get(name) if is_real(target) else target.dtype
        if value.dtype == torch.float32 and target.itemsize == 2 and is_narrow:
            # Any other parameter in float32 could turn the activations into it, and break the model.
            is_buffer = not isinstance(target, torch.nn.Parameter)
            dtype = dtype or (torch.float32 if is_buffer or reader.architecture.keeps_float32(name) else None)
            if dtype != torch.float32:
                source.precise[name] = value.clone()
        if target.is_meta or dtype not in (None, target.dtype):
            fresh[target] = value.to(meta_device if target.is_meta else target.device, dtype or target.dtype, copy=True)
    state = outline_of_state(model)
    others = {name: buffer for name, buffer in model.named_buffers() if name not in state}
    computed = dict(computed_buffers(model)) if any(buffer.is_meta for buffer in others.values()) else {}
    for name, buffer in others.items():
        dtype = noted.get(uncompiled(name), buffer.dtype)
        if buffer.is_meta and name not in computed:
            raise ValueError(f"{name} is on the meta device, but is a buffer that no checkpoint holds")
        if buffer.is_meta or dtype != buffer.dtype:
            fresh[buffer] = computed[name].to(meta_device, dtype) if buffer.is_meta else buffer.to(dtype)
    return fresh


def _put_in_place(model: Module, fresh: dict[Tensor, Tensor]) -> None:
    """Tensors that were tied stay so."""
    real = {
        old: torch.nn.Parameter(value, old.requires_grad) if isinstance(old, torch.nn.Parameter) else value
        for old, value in fresh.items()
    }
    for module in model.modules():
        for name, tensor in [*module._parameters.items(), *module._buffers.items()]:
            if tensor is not None and tensor in real:
                setattr(module, name, real[tensor])


@torch.no_grad()
def load_checkpoint(
    model: _Model,
    path: str | os.PathLike[str],
    *,
    rename: Callable[[str], str | None] | None = None,
    device: Device = "cpu",
    progress: bool = True,
    prepack: bool = True,
) -> _Model:
    """Loads every tensor of a checkpoint, replacing the layers that are quantised in it, and returns the model.

    The whole checkpoint is checked before the model is touched. The model is left in evaluation mode.

    Args:
        path: A folder, or a safetensors file with its config beside it.
        rename: Given a tensor's stored name, returns its name in the model, or None to leave it out.
        device: Where tensors go that the model has on the meta device. All others stay where the model has them.
        progress: Whether to show a progress bar.
        prepack: Whether the layers pack their weights on a GPU.
    """
    inner = unwrapped(model)
    sites, checkpoint = find_sites(inner), Checkpoint(path, rename)
    reader = Reader(inner, checkpoint, sites, rename is not None)
    layers = _read_layers(reader, sites, device, progress, prepack)
    sites = [site for site in sites if site.names[0] in layers]
    values = reader.state([name for site in sites for name in site.names])
    source = Source(checkpoint.family.settings, checkpoint.config, read_json(checkpoint.folder / GENERATION_CONFIG))
    reader.keep_the_rest(source)
    for part in chain.from_iterable(layer.modules() for layer in layers.values()):
        if isinstance(part, QuantizedLayer) and part.global_scale is not None:
            source.global_scales.update(part.global_scale.tolist())
    # Whatever allocates comes before the first change, so that running out of memory also leaves the model alone.
    fresh = _new_tensors(reader, values, source, device)
    if source.generation_config and reader.architecture.is_known and inner.can_generate():
        inner.generation_config = import_module("transformers").GenerationConfig.from_dict(source.generation_config)
    for site in sites:
        replace(inner, site, layers[site.names[0]])
    for target, (_, value) in values.items():
        if target not in fresh:
            target.copy_(value)
    _put_in_place(inner, fresh)
    source.attach(inner)
    hook_save_pretrained(inner)
    return model.eval()

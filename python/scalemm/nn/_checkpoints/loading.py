"""Loading a checkpoint into a model."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Container, Iterator
from functools import cached_property
from importlib import import_module
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from tqdm.auto import tqdm

from scalemm.nn._checkpoints.architecture import Architecture, computed_buffers, first_float, uncompiled, unwrapped
from scalemm.nn._checkpoints.checkpoint import CACHE_SCALE, Checkpoint, Device, is_real
from scalemm.nn._checkpoints.expanded import values_of
from scalemm.nn._checkpoints.experts import JOINED, Projection, assemble, naming_of
from scalemm.nn._checkpoints.families.family import FLOATS, Shape, checked
from scalemm.nn._checkpoints.files import GENERATION_CONFIG, read_json
from scalemm.nn._checkpoints.pretrained import hook_save_pretrained
from scalemm.nn._checkpoints.source import Source
from scalemm.nn._experts import Experts
from scalemm.nn._layers import Linear, QuantizedLayer
from scalemm.nn._sites import Outline, Site, find_sites, replace, state_outside

_Model = TypeVar("_Model", bound=Module)
_DTYPES = {str(dtype): dtype for dtype in (*FLOATS, torch.float64)}


def placed(model: Any, name: str) -> str:
    """A base model reads the checkpoint of a model with a head, and the reverse, as in transformers."""
    prefix, head = getattr(model, "base_model_prefix", ""), name.partition(".")[0]
    if not prefix or hasattr(model, head):
        return name
    if head == prefix:
        return name.removeprefix(f"{prefix}.")
    return f"{prefix}.{name}" if hasattr(getattr(model, prefix, None), head) else name


def model_name(architecture: Architecture, name: str, own: Container[str]) -> str:
    """What the renamings make of a stored name, unless they lead away from a name that the model has."""
    renamed, kept = (placed(architecture.model, uncompiled(each)) for each in (architecture.renamed(name), name))
    return kept if kept in own and renamed not in own else renamed


class _Reader:
    """Reads a checkpoint under a model's names, without touching the model."""

    def __init__(self, model: Any, checkpoint: Checkpoint, sites: list[Site], is_renamed: bool) -> None:
        self.model, self.checkpoint, self.architecture = model, checkpoint, Architecture(model, saving=False)
        self.outlines = {uncompiled(name): site.outline for site in sites for name in site.names}
        self.own = {*map(uncompiled, model.state_dict()), *(f"{name}.weight" for name in self.outlines)}
        layers = {}
        for layer in checkpoint.layers.values():
            name = self._name(layer.weight).removesuffix(".weight")
            if name in layers:
                raise ValueError(f"{name}.weight is in the checkpoint twice, the second time as {layer.weight}")
            aliases = () if is_renamed else (name,)
            if not layer.weight.endswith(".weight"):  # A config names stacked experts as if they were numbered.
                aliases = (*aliases, f"{layer.config_names[0].rpartition('.')[0]}.0.down_proj")
            layers[name] = layer._replace(config_names=(*layer.config_names, *aliases))
        checkpoint.layers = layers
        checkpoint.expanded = {placed(model, name): stored for name, stored in checkpoint.expanded.items()}
        self.converted = dict(self._converted_layers())
        self.tensors: dict[str, Tensor] = {}
        self.unread: dict[str, Collection[str]] = {}
        """For each of `tensors` that is still unread, the stored tensors that it is made of."""

    def _name(self, name: str) -> str:
        return model_name(self.architecture, name, self.own)

    def _is_final(self, name: str, target: str) -> bool:
        return name in self.own and target not in self.own

    def _converted_layers(self) -> Iterator[tuple[str, Projection]]:
        """The quantised weights that the model holds joined, cut or reordered."""
        layers = self.checkpoint.layers
        names = {name + ".weight" * layer.weight.endswith(".weight"): name for name, layer in layers.items()}
        for conversion in self.architecture.conversions(names, self._is_final):
            owner, first = conversion.target.rpartition(".")[0], next(iter(conversion.sources))
            if conversion.converter is None or owner not in self.outlines or first == conversion.target:
                continue
            if "*" in str(conversion.sources[first]):  # Numbered experts are found by their names.
                continue
            stored = {source: self.checkpoint.read_layer(names[source]) for source in conversion.sources}
            moved = self.architecture.convert_weights(conversion, {name: each.plain for name, each in stored.items()})
            if moved is None or len({each.input_format for each in stored.values()}) > 1:
                raise ValueError(
                    f"{' and '.join(stored)} cannot become {conversion.target} without being rounded again"
                )
            for name, plain in moved.items():
                yield name.removesuffix(".weight"), stored[first]._replace(plain=plain)

    @cached_property
    def _numbered(self) -> dict[str, list[list[str]]]:
        """For experts that are stored under another module than the model's."""
        stacks = {
            f"{name}.{stack}": (outline.shape[0], width)
            for name, outline in self.outlines.items()
            if outline.activation == "swiglu" and outline.is_experts
            for stack, width in zip(JOINED, (2, 1), strict=True)
        }
        stored = self.architecture.reversed().numbered_experts(stacks)
        return {
            stack: [[self._name(f"{x}.weight").removesuffix(".weight") for x in names] for names in lists]
            for stack, lists in stored.items()
        }

    def quantized(self, name: str) -> list[Projection] | None:
        checkpoint, outline = self.checkpoint, self.outlines[name]
        if not outline.is_experts:
            if name in self.converted:
                return [self.converted.pop(name)]
            return [checkpoint.read_layer(name, outline.shape, outline.has_bias)] if name in checkpoint.layers else None
        if (first := f"{name}.{JOINED[0]}") in self.converted:
            down = f"{name}.{JOINED[1]}"
            return [self.converted.pop(first), self.converted.pop(down, None) or checkpoint.read_layer(down)]
        if naming := naming_of(name, checkpoint.layers, outline.activation):
            return checkpoint.read_projections(naming.layers(name, outline.shape[0]), naming.is_numbered, outline)
        layers = [names for stack in JOINED for names in self._numbered.get(f"{name}.{stack}", [])]
        return (
            checkpoint.read_projections(layers, True, outline) if layers and layers[0][0] in checkpoint.layers else None
        )

    def convert_the_rest(self) -> None:
        """Makes `tensors`. A quantised weight that no layer of ours can hold gives the model its values."""
        checkpoint = self.checkpoint
        wanted = {uncompiled(name): tensor for name, tensor in self.model.state_dict().items()}
        layers = {name: checkpoint.layers[name] for name in checkpoint.unread_layers()}
        weights = {name + ".weight" * layer.weight.endswith(".weight"): name for name, layer in layers.items()}
        floats = {}
        for conversion in self.architecture.conversions(weights, self._is_final):
            if conversion.target in wanted and is_real(wanted[conversion.target]):
                for source in conversion.sources:
                    plain = checkpoint.read_layer(weights[source], None, False).plain
                    floats[source] = values_of(plain, wanted[conversion.target].dtype), layers[weights[source]].weight
        for stored in checkpoint.unread:
            if (name := self._name(stored)) in floats:
                raise ValueError(f"{name} is in the checkpoint twice, the second time as {stored}")
            floats[name] = checkpoint.tensors[stored], stored
        for conversion in self.architecture.conversions(floats, self._is_final):
            if conversion.target in self.own and not any(
                CACHE_SCALE.search(x) and conversion.converter for x in conversion.sources
            ):
                results = self.architecture.convert(conversion, lambda name: floats[name][0])
            else:
                results = {name: floats[name][0] for name in conversion.sources}
            self.tensors |= results
            for name in results:
                self.unread[name] = [floats[each][1] for each in ([name] if name in floats else conversion.sources)]

    def read(self, name: str, *shapes: Shape, dtypes: Collection[torch.dtype] = tuple(_DTYPES.values())) -> Tensor:
        self.unread.pop(name, None)
        return checked(name, self.tensors.get(name), dtypes, *shapes)

    def state(self, replaced: Collection[str]) -> dict[Tensor, tuple[str, Tensor]]:
        """A name and the new value of each of the model's other tensors. Of tied ones, one name is enough."""
        values = {}
        never_saved = getattr(self.model, "_keys_to_ignore_on_save", None) or ()
        for target, aliases in state_outside(self.model, replaced).items():
            names = list(map(uncompiled, aliases))
            stored = [name for name in names if name in self.tensors] or names
            if stored[0] not in self.tensors and stored[0] in never_saved and not target.is_meta:
                continue
            dtypes = tuple(_DTYPES.values()) if is_real(target) else (target.dtype,)
            first, *others = (self.read(name, tuple(target.shape), dtypes=dtypes) for name in stored)
            if not all(torch.equal(first, other) for other in others):
                raise ValueError(f"{' and '.join(stored)} differ in the checkpoint, but are tied in the model")
            values[target] = stored[0], first
        return values

    def keep_the_rest(self, source: Source) -> None:
        checkpoint, spare = self.checkpoint, self.architecture.spare_pattern()
        buffers = {uncompiled(name) for name, _ in self.model.named_buffers(remove_duplicate=False)}
        for name in checkpoint.unread_layers():
            if spare.search((layer := checkpoint.layers[name]).weight) and layer.weight.endswith(".weight"):
                plain, input_format = checkpoint.read_layer(name)
                source.spare[layer.name] = plain.pack(Linear, input_format)
        unplaced = [f"{name}.weight" for name in self.converted]
        for name, members in self.unread.items():
            if CACHE_SCALE.search(name):
                source.cache_scales[name] = self.tensors[name].clone()
                continue
            for member in filter(checkpoint.unread.__contains__, members):
                tensor = checkpoint.tensors[member]
                is_spare = (
                    spare.search(member) or spare.search(name) or (self.architecture.is_known and name in buffers)
                )
                if is_spare and (is_real(tensor) or not tensor.is_floating_point()):
                    source.spare[member] = tensor.clone()
                else:
                    unplaced.append(member)
        if unplaced:
            more = f", and {len(unplaced) - 1} more," if len(unplaced) > 1 else ""
            raise ValueError(
                f"{unplaced[0]}{more} has no place in the model: pass `rename` to place it or to leave it out"
            )


def _layer_of(name: str, projections: list[Projection], outline: Outline, device: Device) -> Module:
    plain, input_format = projections[-1]
    if plain.shape != tuple(outline.shape) or (plain.bias is not None) != outline.has_bias:
        found = Outline(plain.shape, plain.bias is not None, outline.activation)
        raise ValueError(f"{name} has {found} in the checkpoint, but {outline} in the model")
    if outline.is_experts:
        return assemble(projections, outline.activation, device)
    return plain.to(device).pack(Linear, input_format, outline.activation)


def _read_layers(reader: _Reader, sites: list[Site], meta_device: Device, progress: bool) -> dict[str, Module]:
    """By the first name of each site that is quantised in the checkpoint."""
    layers = {}

    def read_site(site: Site, read: Callable[[str], list[Projection] | None]) -> None:
        module = reader.model.get_submodule(site.names[0])
        device = next(chain(module.parameters(), module.buffers())).device
        # Reading under each of its names checks each copy, and marks it as read.
        for name in map(uncompiled, site.names):
            if projections := read(name):
                layers[site.names[0]] = _layer_of(
                    name, projections, site.outline, meta_device if device.type == "meta" else device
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
    return layers


def _new_tensors(
    reader: _Reader, values: dict[Tensor, tuple[str, Tensor]], source: Source, meta_device: Device
) -> dict[Tensor, Tensor]:
    """What replaces each tensor that cannot just be written into: it is on the meta device, or has another dtype."""
    model, fresh = reader.model, {}
    first = first_float(model)
    main = next((value.dtype for target, (_, value) in values.items() if first and target is first[1]), None)
    # A model of another dtype than the checkpoint's asks for a conversion, to which the noted dtypes do not apply.
    noted = reader.checkpoint.notes["dtype"] if first and main == first[1].dtype else {}
    for target, (name, value) in values.items():
        dtype = _DTYPES.get(str(noted.get(name))) if is_real(target) else target.dtype
        if value.dtype == torch.float32 and target.itemsize == 2 and main is not None and main.itemsize == 2:
            if dtype is None and (
                not isinstance(target, torch.nn.Parameter) or reader.architecture.keeps_float32(name)
            ):
                dtype = torch.float32
            if dtype != torch.float32:
                source.precise[name] = value.clone()
        if target.is_meta or dtype not in (None, target.dtype):
            fresh[target] = value.to(meta_device if target.is_meta else target.device, dtype or target.dtype, copy=True)
    state = model.state_dict()
    others = {name: buffer for name, buffer in model.named_buffers() if name not in state}
    computed = dict(computed_buffers(model)) if any(buffer.is_meta for buffer in others.values()) else {}
    for name, buffer in others.items():
        dtype = _DTYPES.get(str(noted.get(uncompiled(name)))) or buffer.dtype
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
) -> _Model:
    """Loads every tensor of a checkpoint, replacing the layers that are quantised in it, and returns the model.

    The whole checkpoint is checked before the model is touched. The model is left in evaluation mode.

    Args:
        path: A folder, or a safetensors file with its config beside it.
        rename: Given a tensor's stored name, returns its name in the model, or None to leave it out.
        device: Where tensors go that the model has on the meta device. All others stay where the model has them.
        progress: Whether to show a progress bar.
    """
    inner = unwrapped(model)
    sites, checkpoint = find_sites(inner), Checkpoint(path, rename)
    reader = _Reader(inner, checkpoint, sites, rename is not None)
    layers = _read_layers(reader, sites, device, progress)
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

"""A checkpoint's contents under the names that a model has for them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from scalemm.nn._checkpoints.architecture import Architecture, uncompiled
from scalemm.nn._checkpoints.checkpoint import CACHE_SCALE, Checkpoint
from scalemm.nn._checkpoints.dtypes import REALS, is_real
from scalemm.nn._checkpoints.expanded import values_of
from scalemm.nn._checkpoints.experts import JOINED, Projection, naming_of
from scalemm.nn._checkpoints.families.family import Shape, checked
from scalemm.nn._checkpoints.source import Source
from scalemm.nn._holder import outline_of_state
from scalemm.nn._layers import Linear
from scalemm.nn._sites import Site, state_outside


class Reader:
    """It takes the checkpoint over, and does not touch the model."""

    def __init__(self, model: Any, checkpoint: Checkpoint, sites: list[Site], is_renamed: bool) -> None:
        self.model, self.checkpoint, self.architecture = model, checkpoint, Architecture(model, saving=False)
        self.outlines = {uncompiled(name): site.outline for site in sites for name in site.names}
        self.own = {*map(uncompiled, outline_of_state(model)), *(f"{name}.weight" for name in self.outlines)}
        layers = {}
        for layer in checkpoint.layers.values():
            name = self._name(layer.weight).removesuffix(".weight")
            if name in layers:
                raise ValueError(f"{name}.weight is in the checkpoint twice, the second time as {layer.weight}")
            aliases = [] if is_renamed else [name]
            if not layer.weight.endswith(".weight"):  # A config names stacked experts as if they were numbered.
                aliases.append(f"{layer.config_names[0].rpartition('.')[0]}.0.down_proj")
            layers[name] = layer._replace(config_names=(*layer.config_names, *aliases))
        checkpoint.layers = layers
        checkpoint.expanded = {self.architecture.placed(name): stored for name, stored in checkpoint.expanded.items()}
        self.converted = dict(self._converted_layers())
        self.tensors: dict[str, Tensor] = {}
        self.unread: dict[str, Collection[str]] = {}
        """For each of `tensors` that is still unread, the stored tensors that it is made of."""

    def _name(self, name: str) -> str:
        return self.architecture.model_name(name, self.own)

    def _by_weight(self, layers: Iterable[str]) -> dict[str, str]:
        """Converters know a layer by the name of its weight."""
        return {name + ".weight" * self.checkpoint.layers[name].weight.endswith(".weight"): name for name in layers}

    def _converted_layers(self) -> Iterator[tuple[str, Projection]]:
        """The quantised weights that the model holds joined, cut or reordered. Numbered experts are found by name."""
        names = self._by_weight(self.checkpoint.layers)
        for conversion in self.architecture.conversions(names, self.own):
            owner, (first, pattern) = conversion.target.rpartition(".")[0], next(iter(conversion.sources.items()))
            if owner not in self.outlines or first == conversion.target or "*" in str(pattern):
                continue
            stored = {source: self.checkpoint.read_layer(names[source]) for source in conversion.sources}
            if not (moved := self.architecture.convert_weights(conversion, stored)):
                raise ValueError(f"{' and '.join(stored)} cannot become {conversion.target} without a new rounding")
            yield from ((name.removesuffix(".weight"), projection) for name, projection in moved.items())

    @cached_property
    def _numbered(self) -> dict[str, list[list[str]]]:
        """For experts that are stored under another module than the model's."""
        return Architecture(self.model, saving=True).numbered_experts(self.outlines)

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
        stored = self._numbered.get(name, [])
        layers = [[self._name(f"{each}.weight").removesuffix(".weight") for each in names] for names in stored]
        if layers and layers[0][0] in checkpoint.layers:
            return checkpoint.read_projections(layers, True, outline)
        return None

    def convert_the_rest(self) -> None:
        """Makes `tensors`. A quantised weight that no layer of ours can hold gives the model its values."""
        checkpoint = self.checkpoint
        wanted = {uncompiled(name): tensor for name, tensor in outline_of_state(self.model).items()}
        weights = self._by_weight(checkpoint.unread_layers())
        floats: dict[str, tuple[Tensor, str]] = {}
        for conversion in self.architecture.conversions(weights, self.own):
            if (target := wanted.get(conversion.target)) is not None and is_real(target):
                for source in conversion.sources:
                    plain = checkpoint.read_layer(weights[source], None, False).plain
                    floats[source] = values_of(plain, target.dtype), checkpoint.layers[weights[source]].weight
        for stored in checkpoint.unread:
            if (name := self._name(stored)) in floats:
                raise ValueError(f"{name} is in the checkpoint twice, the second time as {stored}")
            floats[name] = checkpoint.tensors[stored], stored
        for conversion in self.architecture.conversions(floats, self.own):
            if conversion.target in self.own:
                results = self.architecture.convert(conversion, lambda name: floats[name][0])
            else:
                results = {name: floats[name][0] for name in conversion.sources}
            self.tensors |= results
            for name in results:
                self.unread[name] = [floats[each][1] for each in ([name] if name in floats else conversion.sources)]

    def read(self, name: str, *shapes: Shape, dtypes: Collection[torch.dtype] = REALS) -> Tensor:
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
            dtypes = REALS if is_real(target) else (target.dtype,)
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

"""Saving a quantised model under the names that transformers gives its tensors."""

from __future__ import annotations

import json
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from scalemm._checks import choose
from scalemm.nn._checkpoints.architecture import Conversion, names_its_tensors, uncompiled, unwrapped
from scalemm.nn._checkpoints.dtypes import dtypes_to_note, main_dtype, with_dtype
from scalemm.nn._checkpoints.expanded import FloatForm
from scalemm.nn._checkpoints.experts import JOINED, Projection, parts_of, projections_of
from scalemm.nn._checkpoints.families import WRITERS
from scalemm.nn._checkpoints.families.family import Config
from scalemm.nn._checkpoints.files import CONFIG, GENERATION_CONFIG, read_json
from scalemm.nn._checkpoints.folder import replacing
from scalemm.nn._checkpoints.placement import Layer, Placement, default_family, has_scales_by_row
from scalemm.nn._checkpoints.shards import DEFAULT_SHARD_SIZE, size_in_bytes, write_json
from scalemm.nn._checkpoints.source import Source
from scalemm.nn._checkpoints.writing import Writer
from scalemm.nn._experts import Experts
from scalemm.nn._layers import GroupedLinear, Linear, QuantizedLayer
from scalemm.nn._sites import find_sites, outline_of, state_outside


class _Saver:
    def __init__(self, model: Any, layers: Mapping[str, Linear | Experts], placement: Placement, writer: Writer):
        self.placement, self.writer, self.source = placement, writer, Source.of(model)
        self.architecture = architecture = placement.architecture
        self.layers = {uncompiled(name): layer for name, layer in layers.items()}
        self.state = {
            name: tensor
            for tensor, names in state_outside(model, layers).items()
            for name in architecture.tied_names(list(map(uncompiled, names)))
        }

    def write(self) -> None:
        aliases = defaultdict(list)
        for name, layer in self.layers.items():
            if name not in self.placement.expanded:
                aliases[layer].append(f"{name}.weight")
        quantized = {
            name.removesuffix(".weight"): layer
            for layer, names in aliases.items()
            for name in (self.architecture.tied_names(names) if self.architecture.twin else names)
        }
        self._write_tensors()
        self._write_linear({name: layer for name, layer in quantized.items() if isinstance(layer, Linear)})
        for name, layer in quantized.items():
            if isinstance(layer, Experts):
                self._write_experts(name, layer)
        self.source.write(self.writer, self.architecture.renamed)

    def _write_tensors(self) -> None:
        architecture, writer = self.architecture, self.writer
        makers: dict[str, Callable[[], Tensor]] = {name: partial(self._most_precise, name) for name in self.state}
        for name in self.placement.expanded:
            for form, parts in zip(self.placement.float_forms(name), parts_of(self.layers[name]), strict=True):
                makers[form.name] = partial(self._expanded, form, parts)
                if parts[0].bias is not None:
                    makers[f"{name}.{form.bias}"] = partial(torch.cat, [part.bias for part in parts], -1)
        left = dict.fromkeys(self.placement.unquantized(self.layers.keys() - self.placement.expanded.keys()))
        writer.unquantized += [*left, *map(self.placement.stored, left)]
        for conversion in architecture.conversions(makers):
            is_left = next(iter(conversion.sources)).rpartition(".")[0] in left
            for name, tensor in architecture.convert(conversion, lambda name: makers[name]()).items():
                writer.shards.add(stored := architecture.renamed(name), tensor)
                if is_left and conversion.converter is not None and stored.endswith(".weight"):
                    writer.unquantized.append(stored.removesuffix(".weight"))
        notes = dtypes_to_note(architecture.model, architecture.twin, self.state, self.source.precise)
        writer.shards.notes["dtype"] |= notes

    def _most_precise(self, name: str) -> Tensor:
        tensor, precise = self.state[name], self.source.precise.get(name)
        if precise is None or tensor.is_meta or not torch.equal(precise.to(tensor), tensor):
            return tensor
        return precise

    def _expanded(self, form: FloatForm, parts: list[QuantizedLayer]) -> Tensor:
        return self.writer.expand(form, list(map(Projection.of, parts)), parts[0].bias is not None)

    def _write_linear(self, layers: Mapping[str, Linear]) -> None:
        for conversion in self.architecture.conversions(f"{name}.weight" for name in layers):
            names = [weight.removesuffix(".weight") for weight in conversion.sources]
            projections = {f"{name}.weight": Projection.of(layers[name]) for name in names}
            if converted := self._converted(conversion, projections):
                for stored, projection in converted.items():
                    self.writer.add_layer(stored.removesuffix(".weight"), projection, *names)
            else:  # transformers takes a model's own names too.
                for name, projection in zip(names, projections.values(), strict=True):
                    self.writer.add_layer(name, projection, name)

    def _converted(self, conversion: Conversion, projections: dict[str, Projection]) -> dict[str, Projection]:
        """The weights under their stored names. Empty if they cannot take that form while quantised."""
        if conversion.converter is not None:
            if not all(has_scales_by_row(plain.format, inputs) for plain, inputs in projections.values()):
                return {}
            projections = self.architecture.convert_weights(conversion, projections)
        stored = {self.architecture.renamed(name): projection for name, projection in projections.items()}
        return stored if all(name.endswith(".weight") for name in stored) else {}

    def _write_experts(self, name: str, layer: Experts) -> None:
        if self.writer.family.stacks_experts:
            for stack, (part,) in zip(JOINED, parts_of(layer), strict=True):
                self.writer.add_layer(self.architecture.renamed(f"{name}.{stack}"), Projection.of(part))
            return
        projections = list(zip(self.placement.matrices(name), projections_of(layer), strict=True))
        for number in range(layer.num_experts):
            for names, (plain, input_format) in projections:
                self.writer.add_layer(names[number], Projection(plain.matrices(number), input_format))

    def check_shared_scales(self) -> None:
        """Unequal scales are only warned of if they came so, or if vLLM could not build the model anyway."""
        unshared, came_with = self.writer.unshared, self.source.global_scales
        ours = [pair for pair in unshared if self.architecture.is_known and not came_with.issuperset(pair.values())]
        if unshared:
            message = (
                f"{' and '.join((ours or unshared)[0])} have different global scales, so vLLM, which fuses them, would "
                "give wrong results: quantise the original weights again, in one call of quantize_model"
            )
            if ours:
                raise ValueError(message)
            warnings.warn(message, stacklevel=4)


def _write_side_files(model: Any, folder: Path) -> None:
    if hasattr(getattr(model, "generation_config", None), "to_json_file"):
        model.generation_config.to_json_file(folder / GENERATION_CONFIG)
    elif generation_config := Source.of(model).generation_config:
        write_json(folder / GENERATION_CONFIG, generation_config)
    if getattr(model, "_auto_class", None):  # Its code lies beside its weights.
        import_module("transformers.dynamic_module_utils").custom_object_save(model, folder, config=model.config)


def _config_of(model: Any, folder: Path) -> Config:
    """That of a transformers model, or else the one that it came with and the one that is in the folder."""
    if hasattr(getattr(model, "config", None), "to_json_string"):
        config = json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__], "dtype": None}
        if names_its_tensors(model.config):
            config["model_type"] = model.config.model_type
    else:
        config = read_json(folder / CONFIG) | Source.of(model).config
    return with_dtype(config, main_dtype(model))


def quantized_layers(model: Module) -> dict[str, Linear | Experts]:
    modules = {name: model.get_submodule(name) for site in find_sites(model) for name in site.names}
    layers = {name: module for name, module in modules.items() if isinstance(module, (Linear, Experts))}
    for name, module in model.named_modules():
        if isinstance(module, GroupedLinear) and name.rpartition(".")[0] not in layers:
            raise ValueError(f"{name or 'model'} is a GroupedLinear, which checkpoints hold only as a part of Experts")
        if isinstance(module, QuantizedLayer) and module.weight.device.type == "meta":
            raise ValueError(f"{name} is on the meta device, and so has no values to save")
    if not layers:
        raise ValueError("model has no quantised layer: call quantize_model() first")
    return layers


def described(layer: Linear | Experts) -> Layer:
    outline = outline_of(layer)
    assert outline is not None
    return Layer(outline, frozenset((part.format, part.input_format) for parts in parts_of(layer) for part in parts))


@torch.no_grad()
def save_checkpoint(
    model: Module,
    folder: str | os.PathLike[str],
    family: str | None = None,
    *,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
    portable: bool = True,
) -> None:
    """Writes the weights and the configs into `folder`, which at every moment holds the old model or the new.

    Args:
        family: "compressed-tensors", "deepseek", "modelopt", "gpt-oss", "awq", "gptq" or "gptq_v2". The default is
            the first, or "gpt-oss" for gpt-oss in mxfp4.
        max_shard_size: The most that a file holds, in bytes or as a size such as "5GB", unless one tensor is larger.
        portable: Whether the layers that transformers would misread quantised are stored as their values.
    """
    folder, model, max_size = Path(folder), unwrapped(model), size_in_bytes(max_shard_size)
    if folder.suffix == ".safetensors" or folder.is_file():
        raise ValueError(f"folder is {folder} but must be a folder, as the weights need a config beside them")
    layers = quantized_layers(model)
    descriptions = {uncompiled(name): described(layer) for name, layer in layers.items()}
    chosen = choose("family", default_family(descriptions.values()) if family is None else family, WRITERS)
    placement = Placement(model, descriptions, chosen, portable)
    placement.warn_of_size()
    with replacing(folder) as new:
        writer = Writer(new, placement, max_size)
        saver = _Saver(model, layers, placement, writer)
        saver.write()
        saver.check_shared_scales()
        _write_side_files(model, new)
        writer.close(_config_of(model, folder))

"""Saving a quantised model under the names that transformers gives its tensors."""

from __future__ import annotations

import json
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from scalemm import FORMATS
from scalemm._checks import choose
from scalemm.nn._checkpoints import expanded
from scalemm.nn._checkpoints.architecture import Architecture, first_float, uncompiled, unwrapped
from scalemm.nn._checkpoints.experts import APART, JOINED, UNGATED, Naming, Projection, projections_of, stacks_of
from scalemm.nn._checkpoints.families import WRITERS, family_of
from scalemm.nn._checkpoints.families.family import Config, Family
from scalemm.nn._checkpoints.files import CONFIG, GENERATION_CONFIG, read_json
from scalemm.nn._checkpoints.folder import replacing
from scalemm.nn._checkpoints.shards import DEFAULT_SHARD_SIZE, size_in_bytes, write_json
from scalemm.nn._checkpoints.source import Source
from scalemm.nn._checkpoints.writing import Writer
from scalemm.nn._experts import Experts
from scalemm.nn._layers import GroupedLinear, Linear, QuantizedLayer
from scalemm.nn._originals import bias_names, float_weights, weight_names
from scalemm.nn._siblings import fused_sets
from scalemm.nn._sites import find_sites, state_outside

Layers = Mapping[str, Linear | Experts]
_CACHE_SCALE_NAMES = {r"([kv])_proj\.(?:[kv]|output)_scale$": (r"\1_scale",), r"kv_scale$": ("k_scale", "v_scale")}
"""From the names of ModelOpt and AutoFP8 to those that every reader takes."""


def default_family(formats: Collection[str], has_gpt_oss_experts: bool) -> str:
    return "gpt-oss" if has_gpt_oss_experts and set(formats) == {"mxfp4"} else "compressed-tensors"


def is_readable(architecture: Architecture, family: type[Family], name: str, is_numbered: bool) -> bool:
    """False if transformers opens this family, but would misread the layer of this name if it were quantised."""
    kind = "numbered experts" if is_numbered else architecture.kind(name)
    return kind is None or family.read_by_transformers is None or kind in family.read_by_transformers


def numbered_experts(architecture: Architecture, counts: Mapping[str, tuple[int, str]]) -> dict[str, list[list[str]]]:
    """Given the count and arrangement of experts, the stored names of those that transformers stores numbered."""
    stacks = {}
    for name, (count, arrangement) in counts.items():
        first, down = UNGATED if arrangement == "ungated" else JOINED
        stacks[name] = {f"{name}.{first}": (count, 1 if arrangement == "ungated" else 2), f"{name}.{down}": (count, 1)}
    found = architecture.numbered_experts({stack: size for each in stacks.values() for stack, size in each.items()})
    return {
        name: [names for stack in each for names in found[stack]]
        for name, each in stacks.items()
        if found.keys() >= each.keys()
    }


def unquantized_modules(model: Module, quantized: Collection[str]) -> list[str]:
    """Readers take a name here for all that lies under it, so those with quantised layers in them are left out."""
    holders = {name.rsplit(".", steps)[0] for name in quantized for steps in range(name.count(".") + 1)}
    return [
        name
        for name, module in ((uncompiled(name), each) for name, each in model.named_modules(remove_duplicate=False))
        if name
        and name not in holders
        and not isinstance(module, (GroupedLinear, torch.nn.Embedding))
        and (isinstance(module, (Linear, Experts)) or any(each.ndim > 1 for each in module.parameters(recurse=False)))
    ]


class _Saver:
    def __init__(self, model: Any, layers: Layers, writer: Writer, portable: bool) -> None:
        self.model, self.writer, self.source = model, writer, Source.of(model)
        self.architecture = architecture = Architecture(model, saving=True)
        self.layers = {uncompiled(name): layer for name, layer in layers.items()}
        experts = {name: layer for name, layer in self.layers.items() if isinstance(layer, Experts)}
        self.numbered = numbered_experts(
            architecture, {name: (x.num_experts, x.arrangement) for name, x in experts.items()}
        )
        self.expanded = [name for name in self.layers if self._is_expanded(name, portable)]
        self.unquantized = unquantized_modules(model, self.layers.keys() - {*self.expanded})
        self.state = {
            name: tensor
            for tensor, names in state_outside(model, layers).items()
            for name in architecture.tied_names(list(map(uncompiled, names)))
        }

    def _is_expanded(self, name: str, portable: bool) -> bool:
        family, layer = self.writer.family, self.layers[name]
        is_interleaved = isinstance(layer, Experts) and layer.arrangement == "swiglu_oss"
        is_held = is_interleaved == family.stacks_experts
        if family.stacks_experts and not any(
            getattr(x, "arrangement", "") == "swiglu_oss" for x in self.layers.values()
        ):
            raise ValueError(
                f"{name} is quantised, but family 'gpt-oss' holds only experts with the swiglu_oss activation"
            )
        if is_interleaved and not is_held and (not portable or self.architecture.kind(name) is None):
            raise ValueError(f"{name} has the swiglu_oss activation, which only family 'gpt-oss' holds")
        return not is_held or (portable and not is_readable(self.architecture, family, name, name in self.numbered))

    def write(self) -> None:
        aliases = defaultdict(list)
        for name, layer in self.layers.items():
            aliases[layer].append(f"{name}.weight")
        kept = {
            name
            for names in aliases.values()
            for name in (self.architecture.tied_names(names) if self.architecture.twin else names)
        }
        quantized = {
            name: layer for name, layer in self.layers.items() if f"{name}.weight" in kept and name not in self.expanded
        }
        self._write_tensors()
        self._write_linear({name: layer for name, layer in quantized.items() if isinstance(layer, Linear)})
        for name, layer in quantized.items():
            if isinstance(layer, Experts):
                self._write_experts(name, layer)
        for name, spare in self.source.spare.items():
            if isinstance(spare, Linear):
                self.writer.add_layer(name, Projection.of(spare))
            else:
                self.writer.shards.add(name, spare)
                if spare.ndim > 1 and name.endswith(".weight"):
                    self.unquantized.append(name.removesuffix(".weight"))

    def _stored(self, layer: str) -> str:
        return self.architecture.renamed(f"{layer}.weight").removesuffix(".weight")

    def _write_tensors(self) -> None:
        makers: dict[str, Callable[[], Tensor]] = {name: partial(self._most_precise, name) for name in self.state}
        for name in self.expanded:
            makers |= self._expand(name)
        left, shards = set(self.unquantized), self.writer.shards
        self.unquantized += [self._stored(name) for name in self.unquantized]
        for conversion in self.architecture.conversions(makers):
            is_left = next(iter(conversion.sources)).rpartition(".")[0] in left
            for name, tensor in self.architecture.convert(conversion, lambda name: makers[name]()).items():
                shards.add(stored := self.architecture.renamed(name), tensor)
                if is_left and conversion.converter is not None and tensor.ndim > 1:
                    self.unquantized.append(stored.rpartition(".")[0])
        shards.notes["dtype"] |= self._unexpected_dtypes()

    def _most_precise(self, name: str) -> Tensor:
        tensor, precise = self.state[name], self.source.precise.get(name)
        is_unchanged = precise is not None and not tensor.is_meta and torch.equal(precise.to(tensor), tensor)
        return precise if precise is not None and is_unchanged else tensor

    def _unexpected_dtypes(self) -> dict[str, str]:
        """Those that a model built from the config may not have. Buffers that are not saved count too."""
        first, twin = first_float(self.model), self.architecture.twin
        built = {} if twin is None else dict(chain(twin.named_parameters(), twin.named_buffers()))
        tensors = {
            uncompiled(name): buffer for name, buffer in self.model.named_buffers() if name in built
        } | self.state
        return {
            name: str(tensor.dtype)
            for name, tensor in tensors.items()
            if first and tensor.is_floating_point()
            if name in self.source.precise or tensor.dtype != built.get(name, first[1]).dtype
        }

    def _expand(self, name: str) -> dict[str, Callable[[], Tensor]]:
        """What makes each tensor that the layer had before it was quantised."""
        layer, makers = self.layers[name], {}
        module = self.architecture.twin_modules.get(name) or torch.nn.Linear(1, 1, device="meta")
        parts = [[layer]] if isinstance(layer, Linear) else [[x for x in (layer.gate, layer.up) if x], [layer.down]]
        is_transposed = float_weights(module)[0] is not getattr(module, weight_names(module)[0])
        notes = {}

        def weight_of(weight: str, pieces: list[Any]) -> Tensor:
            projections = list(map(Projection.of, pieces))
            for number, projection in enumerate(projections):
                for key, tensor in expanded.scales_to_keep(f"{name}.{weight}.{number}", projection.plain).items():
                    self.writer.shards.add_scales(key, tensor)
            self.writer.shards.notes["expanded"][name] = notes
            return expanded.expand([each.plain for each in projections], is_transposed)

        for weight, bias, pieces in zip(weight_names(module), bias_names(module), parts, strict=True):
            biases = [piece.bias for piece in pieces if piece.bias is not None]
            formats = [[piece.format, piece.input_format] for piece in pieces]
            notes[weight] = {"formats": formats, "bias": bias if biases else None, "is_transposed": is_transposed}
            makers[f"{name}.{weight}"] = partial(weight_of, weight, pieces)
            if biases:
                makers[f"{name}.{bias}"] = partial(torch.cat, biases, -1)
        return makers

    def _write_linear(self, layers: Mapping[str, Linear]) -> None:
        # Layers that an engine fuses must all be calibrated, or none.
        input_scales = {}
        for names in fused_sets({name: layer.in_features for name, layer in layers.items()}):
            for name in names:
                kin = (layers[each] for each in names if layers[each].format == layers[name].format)
                known = [each.input_scale.max().cpu() for each in kin if each.input_scale is not None]
                if known and layers[name].input_scale is None and layers[name].input_format is None:
                    input_scales[name] = torch.stack(known).max()
        for conversion in self.architecture.conversions(f"{name}.weight" for name in layers):
            owners = {weight: weight.removesuffix(".weight") for weight in conversion.sources}
            projections = {weight: Projection.of(layers[name]) for weight, name in owners.items()}
            plains = {weight: each.plain for weight, each in projections.items()}
            for weight, name in owners.items():
                plains[weight] = plains[weight]._replace(input_scale=input_scales.get(name, plains[weight].input_scale))
            if moved := self._converted(conversion, projections, plains):
                input_format = next(iter(projections.values())).input_format
                for weight, plain in moved.items():
                    stored = self._stored(weight.removesuffix(".weight"))
                    self.writer.add_layer(stored, Projection(plain, input_format), *owners.values())
                continue
            for weight, name in owners.items():
                # transformers takes a model's own names too, where a weight cannot have the form of its checkpoints.
                is_module = conversion.converter is None and self.architecture.renamed(weight).endswith(".weight")
                self.writer.add_layer(
                    self._stored(name) if is_module else name, projections[weight]._replace(plain=plains[weight]), name
                )

    def _converted(self, conversion: Any, projections: Mapping[str, Projection], plains: Any) -> Any:
        """transformers runs a converter on scales as on weights, which is right only where each row has its own."""
        specs = [FORMATS[plain.format] for plain in plains.values()]
        if conversion.converter is None or len({each.input_format for each in projections.values()}) > 1:
            return None
        if any(spec.block_rows != 1 or spec.has_global_scale for spec in specs):
            return None
        moved = self.architecture.convert_weights(conversion, plains) or {}
        return all(self.architecture.renamed(name).endswith(".weight") for name in moved) and moved

    def _write_experts(self, name: str, layer: Experts) -> None:
        if self.writer.family.stacks_experts:
            for stack, (projection,) in zip(JOINED, stacks_of(layer), strict=True):
                self.writer.add_layer(self.architecture.renamed(f"{name}.{stack}"), projection)
            return
        naming = Naming(UNGATED if layer.arrangement == "ungated" else APART, True)
        own = naming.layers(name, layer.num_experts)
        stored = self.numbered.get(name) or [list(map(self._stored, names)) for names in own]
        projections = projections_of(layer)
        for number in range(layer.num_experts):
            for names, (plain, input_format) in zip(stored, projections, strict=True):
                self.writer.add_layer(names[number], Projection(plain.matrices(number), input_format))

    def close(self, config: Config) -> None:
        writer, source = self.writer, self.source
        earlier = family_of(source.settings)
        is_same = type(earlier) is writer.family
        for name, tensor in source.cache_scales.items():
            for each in [name] if is_same else _common_names(name):
                writer.shards.add(self.architecture.renamed(each), tensor if is_same else torch.atleast_1d(tensor))
        if not writer.schemes:  # Every layer is expanded, but a config needs some scheme.
            name, layer = next(iter(self.layers.items()))
            writer.schemes[name] = writer.declare(
                name, Projection.of(layer.down if isinstance(layer, Experts) else layer)
            )
        cache = earlier.cache_scheme() if is_same or source.cache_scales else None
        writer.close(config, self.unquantized, source.settings if is_same else None, cache)


def _common_names(name: str) -> Iterator[str]:
    for pattern, replacements in _CACHE_SCALE_NAMES.items():
        if re.search(pattern, name):
            return (re.sub(pattern, replacement, name) for replacement in replacements)
    return iter([name])


def _with_dtype(config: Config, dtype: str) -> Config:
    """Sets it in the configs of a model's parts too."""
    config = {
        key: _with_dtype(each, dtype) if key.endswith("config") and isinstance(each, dict) else each
        for key, each in config.items()
    }
    return config | {key: dtype for key in ("dtype", "torch_dtype") if key in config}


def _write_configs(model: Any, folder: Path, new: Path) -> Config:
    """Writes all but config.json, and returns that: the model's own, or else the one that it came with or finds."""
    source = Source.of(model)
    if hasattr(getattr(model, "generation_config", None), "to_json_file"):
        model.generation_config.to_json_file(new / GENERATION_CONFIG, keys_to_pop=["compile_config"])
    elif source.generation_config:
        write_json(new / GENERATION_CONFIG, source.generation_config)
    if getattr(model, "_auto_class", None):  # Its code lies beside its weights.
        import_module("transformers.dynamic_module_utils").custom_object_save(model, new, config=model.config)
    if hasattr(getattr(model, "config", None), "to_json_string"):
        config = json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__], "dtype": None}
    else:
        config = source.config | read_json(folder / CONFIG)
    first = first_float(model)
    return _with_dtype(config, str(first[1].dtype).removeprefix("torch.")) if first else config


def _check_shared_scales(saver: _Saver) -> None:
    for scales in saver.writer.unshared:
        problem = f"{' and '.join(scales)} have different global scales, so vLLM, which fuses them, gives wrong results"
        remedy = "quantise the original weights again, in one call of quantize_model"
        if saver.architecture.is_known and not saver.source.global_scales.issuperset(scales.values()):
            raise ValueError(f"{problem}: {remedy}")
    if saver.writer.unshared:  # They came so, or vLLM could not build this model anyway.
        warnings.warn(f"{problem}. To serve this model there, {remedy}", stacklevel=4)


def quantized_layers(model: Module) -> Layers:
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
        family: "compressed-tensors", "deepseek", "modelopt" or "gpt-oss". The default is the first, or the last for
            gpt-oss in mxfp4.
        max_shard_size: The most that a file holds, in bytes or as a size such as "5GB", unless one tensor is larger.
        portable: Whether the layers that transformers cannot read quantised are stored as their values.
    """
    folder, model, max_size = Path(folder), unwrapped(model), size_in_bytes(max_shard_size)
    if folder.suffix == ".safetensors" or folder.is_file():
        raise ValueError(f"folder is {folder} but must be a folder, as the weights need a config beside them")
    layers = quantized_layers(model)
    if family is None:
        interleaved = [x for x in layers.values() if isinstance(x, Experts) and x.arrangement == "swiglu_oss"]
        parts = [part for layer in interleaved for part in (layer.gate, layer.down)]
        fits = all(part.input_format is None and part.in_features % FORMATS["mxfp4"].block_k == 0 for part in parts)
        family = default_family({part.format for part in parts}, fits)
    chosen = choose("family", family, WRITERS)
    with replacing(folder) as new:
        saver = _Saver(model, layers, Writer(new, chosen, max_size), portable)
        saver.write()
        _check_shared_scales(saver)
        saver.close(_write_configs(model, folder, new))
    if saver.expanded and not chosen.stacks_experts:
        warnings.warn(
            f"{saver.expanded[0]} and the layers like it are stored at their full size, as transformers would misread "
            "them quantised. Pass portable=False for a smaller checkpoint that it cannot open",
            stacklevel=3,
        )

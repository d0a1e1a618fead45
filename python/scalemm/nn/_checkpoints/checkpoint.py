"""Finding the quantised layers among a checkpoint's tensors, and reading them with errors that name the tensor."""

from __future__ import annotations

import os
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scalemm._checks import check_choice
from scalemm.nn._checkpoints import expanded
from scalemm.nn._checkpoints.dtypes import is_real
from scalemm.nn._checkpoints.experts import Projection, assemble, fit_together, naming_of
from scalemm.nn._checkpoints.families import FAMILIES, family_of
from scalemm.nn._checkpoints.families.family import FLOATS, Parts, Scheme, Shape, checked
from scalemm.nn._checkpoints.files import CONFIG, SHARD, map_tensors, object_in, read_json, read_settings
from scalemm.nn._experts import Experts
from scalemm.nn._layers import Linear
from scalemm.nn._plain import stack_matrices
from scalemm.nn._sites import Outline

Device = torch.device | str
CACHE_SCALE = re.compile(r"\.(([qkv]|kv|prob)_(scale|zero_point)|[kv]_proj\.([kv]_bias|output_scale))$")
"""These are for an engine that quantises its key-value cache, and mean nothing to one that does not."""
_EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts")
_ACTIVATIONS = ("hidden_act", "hidden_activation", "mlp_hidden_act", "activation_function")
_GPT_OSS_LIMIT = 7


def _endings(part: str) -> tuple[str, ...]:
    """A stack is a parameter, not a module, so writers join its parts' names on in several ways."""
    return (f".{part}", "") if part == "weight" else (f".{part}", f"_{part}", "_" + part.removeprefix("weight_"))


_ENDINGS = {ending for family in FAMILIES for part in family.parts for ending in _endings(part) if ending}
_ENDING = re.compile(f"({'|'.join(map(re.escape, _ENDINGS))})$")


def _exact(read: Tensor | None, noted: object) -> Tensor | None:
    """The noted scale, if the one that was read is the reciprocal of its reciprocal."""
    if read is None or not isinstance(noted, float) or not (1 / (1 / read.new_tensor(noted)) == read).all():
        return read
    return torch.full_like(read, noted)


class StoredLayer(NamedTuple):
    name: str
    parts: dict[str, str]
    """The name of each of its tensors."""
    config_names: tuple[str, ...]
    """The names that the config may know it by. The first is the one in the file."""
    weight: str
    """The name that its weight would have if it were not quantised."""


class Checkpoint:
    """A safetensors file, or a folder of them, with the quantisation config that lies beside them.

    `rename` is given each tensor's stored name, and returns the name to know it by, or None to leave it out.
    """

    def __init__(self, path: str | os.PathLike[str], rename: Callable[[str], str | None] | None = None) -> None:
        self.path = Path(path)
        self.folder = self.path if self.path.is_dir() else self.path.parent
        stored, self.notes = map_tensors(self.path)
        self.config = read_json(self.folder / CONFIG)
        self._rename = rename or str
        self._stored_names: dict[str, str] = {}
        for stored_name in stored:
            if (name := self._rename(stored_name)) in self._stored_names:
                raise ValueError(f"{name} is in the checkpoint twice, the second time as {stored_name}")
            if name is not None:
                self._stored_names[name] = stored_name
        self.tensors = {name: stored[stored_name] for name, stored_name in self._stored_names.items()}
        self.unread = dict.fromkeys(self.tensors)
        narrow = [name for name, tensor in self.tensors.items() if tensor.ndim > 1 and not is_real(tensor)]
        settings = read_settings(self.folder, self.config)
        try:
            self.family = family_of(settings)
        except ValueError as error:
            raise ValueError(f"cannot load {next(iter(narrow), path)}: {error}") from error
        self.layers = dict(self._find_layers(narrow))
        self.expanded = self._find_expanded()
        """For each layer that is stored as its values, the stored names of its weights."""

    def _find_layers(self, narrow: list[str]) -> Iterator[tuple[str, StoredLayer]]:
        tensors = self.tensors
        endings = [(part, ending) for part in (*self.family.parts, "bias") for ending in _endings(part)]
        for name, member in {_ENDING.sub("", member): member for member in narrow}.items():
            is_stack = name in tensors or (tensors[member].ndim > 2 and f"{name}.weight" not in tensors)
            weight = name if is_stack else f"{name}.weight"
            if weight in tensors and is_real(tensors[weight]):
                continue
            if name == member and (tensors[name].ndim != 3 or tensors[name].itemsize > 1):
                continue  # Of the tensors with no known ending, only a stack of bytes can be a quantised weight.
            roles = {name + ending: part for part, ending in reversed(endings) if name + ending in tensors}
            parts = {part: each for each, part in roles.items()}
            yield name, StoredLayer(name, parts, (_ENDING.sub("", self._stored_names[member]),), weight)

    def _find_expanded(self) -> dict[str, list[str]]:
        layers = defaultdict(list)
        for weight in sorted(self.notes["expanded"], key=lambda weight: weight.endswith(".down_proj")):
            # Without its scales, such a layer is one of the unquantised.
            if f"{weight}.0.scales" in self.notes["scales"] and (name := self._rename(weight)):
                layers[name.rpartition(".")[0]].append(weight)
        return dict(layers)

    def linear(self, name: str, device: Device = "cpu") -> Linear:
        """The layer whose tensors' names start with `name`, such as "model.layers.0.mlp.down_proj"."""
        if name in self.expanded:
            projection = self.read_expanded(name, self._read_real)[0]
        elif name in self.layers:
            projection = self.read_layer(name)
        else:
            raise ValueError(f"cannot load {name}.weight: the checkpoint has no quantised weight of that name")
        self._check_all_is_read(f"{name}.")
        return projection.plain.to(device).pack(Linear, projection.input_format)

    def experts(self, name: str, device: Device = "cpu") -> Experts:
        """The experts under `name`, such as "model.layers.0.mlp.experts", or gpt-oss's original "block.0.mlp"."""
        config = self.config | object_in(self.config, "text_config", self.folder / CONFIG)
        if name in self.expanded:
            projections = self.read_expanded(name, self._read_real)
        elif naming := naming_of(name, self.layers):
            layers = naming.layers(name, self._count_numbered(name))
            projections = self.read_projections(layers, naming.is_numbered)
            for prefix in [f"{name}."] if naming.is_numbered else [names[0] for names in layers]:
                self._check_all_is_read(prefix)
        else:
            raise ValueError(f"cannot load {name}.0.down_proj.weight: the checkpoint has no quantised experts there")
        count, key = projections[0].plain.shape[0], next((key for key in _EXPERT_COUNTS if config.get(key)), None)
        if key is not None and config[key] != count:
            raise ValueError(f"{self.path} holds {count} experts under {name}, but {key} is {config[key]!r}")
        if key is None and len(projections) > 2 and (shard := SHARD.fullmatch(self.path.name)) and int(shard[2]) > 1:
            raise ValueError(f"{self.path} is one shard, which may hold only some of {name}: open its folder")
        is_gpt_oss = self.family.stacks_experts or config.get("model_type") == "gpt_oss"
        subject = f"cannot load {name} without its model, as"
        for key in _ACTIVATIONS:
            check_choice(f"{subject} {key}", config.get(key) or "silu", ("silu", "swish", "swiglu"))
        limits = (None, _GPT_OSS_LIMIT) if is_gpt_oss else (None, 0)
        check_choice(f"{subject} swiglu_limit", config.get("swiglu_limit"), limits)
        return assemble(projections, "swiglu_oss" if is_gpt_oss else "swiglu", device)

    @cached_property
    def _sorted_names(self) -> list[str]:
        return sorted(self.tensors)

    def _names_under(self, prefix: str) -> list[str]:
        names = self._sorted_names
        return names[bisect_left(names, prefix) : bisect_left(names, prefix + "\U0010ffff")]

    def _count_numbered(self, experts: str) -> int:
        """Going by how many numbers there are, and not by the largest, which may be absurd."""
        steps = {name[len(experts) + 1 :].partition(".")[0] for name in self._names_under(f"{experts}.")}
        return sum(step.isdigit() for step in steps)

    def _check_all_is_read(self, prefix: str) -> None:
        for name in self._names_under(prefix):
            if name in self.unread and not CACHE_SCALE.search(name):
                raise ValueError(f"{name} has no place in the layer: pass `rename` to leave it out")

    def _read_real(self, name: str, *shapes: Shape) -> Tensor:
        self.unread.pop(name, None)
        return checked(name, self.tensors.get(name), FLOATS, *shapes)

    def _parts(self, name: str, has_bias: bool | None) -> tuple[Parts, Scheme]:
        if name not in self.layers:
            raise ValueError(f"{name}.weight is missing from the checkpoint, or is not quantised as its neighbours are")
        layer = self.layers[name]
        names = {part: each for part, each in layer.parts.items() if part != "bias" or has_bias is not False}
        spare = layer.parts.get("bias") if has_bias is False and self.family.has_spare_biases else None
        if spare and not self.tensors[spare].any():
            self.unread.pop(spare, None)
        if has_bias and "bias" not in names:
            raise ValueError(
                f"{layer.name}{'_' if layer.weight == layer.name else '.'}bias is missing from the checkpoint"
            )
        tensors = {part: self.tensors[each] for part, each in names.items()}
        return Parts(layer.name, tensors, names), self.family.scheme(*layer.config_names)

    def read_layer(
        self, name: str, shape: Shape | None = None, has_bias: bool | None = None, *, is_transposed: bool = False
    ) -> Projection:
        parts, scheme = self._parts(name, has_bias)
        plain = self.family.read(parts.transposed() if is_transposed else parts, scheme, shape)
        for member in parts.names.values():
            self.unread.pop(member, None)
        # A note counts only while the files still say what they said when it was made.
        stored = self.layers[name].config_names[0]
        plain = plain._replace(
            global_scale=_exact(plain.global_scale, self.notes["global_scale"].get(stored)),
            input_scale=_exact(plain.input_scale, self.notes["input_scale"].get(stored)),
        )
        match self.notes["input_format"].get(stored):
            case [scheme.input_format, actual]:
                return Projection(plain, actual)
        return Projection(plain, scheme.input_format)

    def read_projections(
        self, layers: Sequence[Sequence[str]], is_numbered: bool, outline: Outline | None = None
    ) -> list[Projection]:
        """`layers` has the names for each projection. Without an `outline`, the tensors tell the sizes."""
        first, down = (self._parts(names[0], None) for names in (layers[0], layers[-1]))
        is_transposed = False
        if not is_numbered:  # Gate and up together cannot be square if down is, so one way round fits at most.
            is_transposed = not fit_together(*(self.family.stored_shape(*each) for each in (first, down)))
        if outline is None:
            *stack, hidden, inner = self.family.stored_shape(
                down[0].transposed() if is_transposed else down[0], down[1]
            )
            outline = Outline((stack[0] if stack else len(layers[0]), hidden, inner), "bias" in down[0].tensors)
        count, hidden, inner = outline.shape
        rows = inner if len(layers) == 3 or outline.activation == "ungated" else 2 * inner
        shapes = [(rows, hidden)] * (len(layers) - 1) + [(hidden, inner)]
        if is_numbered:
            return [self._read_numbered(*each, outline.has_bias) for each in zip(layers, shapes, strict=True)]
        return [
            self.read_layer(names[0], (count, *shape), outline.has_bias, is_transposed=is_transposed)
            for names, shape in zip(layers, shapes, strict=True)
        ]

    def _read_numbered(self, names: Sequence[str], shape: Shape, has_bias: bool) -> Projection:
        matrices = [self.read_layer(name, shape, has_bias) for name in names]
        first = matrices[0]
        for name, (plain, input_format) in zip(names, matrices, strict=True):
            if (plain.format, input_format) != (first.plain.format, first.input_format):
                raise ValueError(f"{name}.weight must be quantised in the same way as {names[0]}.weight")
        return first._replace(plain=stack_matrices([matrix.plain for matrix in matrices]))

    def read_expanded(self, name: str, read: Callable[..., Tensor]) -> list[Projection]:
        """`read` gives the layer's unquantised tensors, by name and optionally by shape."""
        projections = []
        try:
            for weight in self.expanded[name]:
                note = self.notes["expanded"][weight]
                values, formats = read(f"{name}.{weight.rpartition('.')[2]}"), note["formats"]
                values = values.mT if note["is_transposed"] else values
                pieces: list[Any] = [None] * len(formats)
                if note["bias"]:
                    pieces = list(read(f"{name}.{note['bias']}", tuple(values.shape[:-1])).chunk(len(formats), -1))
                for number, (rows, bias) in enumerate(zip(values.chunk(len(formats), -2), pieces, strict=True)):
                    format, input_format = formats[number]
                    plain = expanded.contract(f"{weight}.{number}", rows, format, self.notes["scales"])
                    projections.append(Projection(plain._replace(bias=bias), input_format))
        except (KeyError, TypeError, RuntimeError) as error:
            raise ValueError(f"cannot load {name}: its note in the file's metadata is malformed: {error}") from error
        return projections

    def unread_layers(self) -> Collection[str]:
        return [name for name, layer in self.layers.items() if not self.unread.keys().isdisjoint(layer.parts.values())]

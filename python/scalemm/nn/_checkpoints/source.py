"""What a checkpoint came with that its model has no place for. The model keeps it, so that saving loses nothing."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import Module

from scalemm.nn._checkpoints.experts import Projection
from scalemm.nn._checkpoints.families import family_of
from scalemm.nn._checkpoints.families.family import Config
from scalemm.nn._checkpoints.writing import Writer
from scalemm.nn._layers import Linear

_ATTRIBUTE = "_scalemm_source"
_CACHE_SCALE_NAMES = {r"([kv])_proj\.(?:[kv]|output)_scale$": (r"\1_scale",), r"kv_scale$": ("k_scale", "v_scale")}
"""From the names of ModelOpt and AutoFP8 to those that every reader takes."""


@dataclass
class Source:
    """Pickles of loaded models name this class and its fields."""

    settings: Config = field(default_factory=dict)
    config: Config = field(default_factory=dict)
    generation_config: Config = field(default_factory=dict)
    cache_scales: dict[str, Tensor] = field(default_factory=dict)
    """By the names that they would have in the model."""
    spare: dict[str, Tensor | Linear] = field(default_factory=dict)
    """By their stored names."""
    precise: dict[str, Tensor] = field(default_factory=dict)
    """The float32 tensors that the model holds in 16 bits."""
    global_scales: set[float] = field(default_factory=set)
    """Those of its layers, by which to tell that unequal ones came so."""

    @staticmethod
    def of(model: Module) -> Source:
        source: Source = vars(model).get(_ATTRIBUTE) or Source()
        return source

    def attach(self, model: Module) -> None:
        vars(model)[_ATTRIBUTE] = self

    def write(self, writer: Writer, stored_name: Callable[[str], str]) -> None:
        for name, spare in self.spare.items():
            if isinstance(spare, Linear):
                writer.add_layer(name, Projection.of(spare))
                continue
            writer.shards.add(name, spare)
            if spare.ndim > 1 and name.endswith(".weight"):
                writer.unquantized.append(name.removesuffix(".weight"))
        family = family_of(self.settings)
        is_same = type(family) is writer.family
        if is_same:
            writer.earlier = self.settings
        if is_same or self.cache_scales:
            writer.cache_scheme = family.cache_scheme()
        for name, tensor in self.cache_scales.items():
            for each in [name] if is_same else _common_names(name):
                writer.shards.add(stored_name(each), tensor if is_same else torch.atleast_1d(tensor))


def _common_names(name: str) -> list[str]:
    for pattern, replacements in _CACHE_SCALE_NAMES.items():
        if re.search(pattern, name):
            return [re.sub(pattern, replacement, name) for replacement in replacements]
    return [name]

"""What a checkpoint came with that its model has no place for. The model keeps it, so that saving loses nothing."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch import Tensor
from torch.nn import Module

from scalemm.nn._checkpoints.families.family import Config
from scalemm.nn._layers import Linear

_ATTRIBUTE = "_scalemm_source"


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

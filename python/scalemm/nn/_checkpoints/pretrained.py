"""transformers' `save_pretrained`, which would store a quantised layer's buffers under names that nothing reads."""

from __future__ import annotations

import inspect
import sys
from functools import wraps
from typing import Any

from torch.nn import Module

from scalemm.nn._checkpoints.families import family_of
from scalemm.nn._checkpoints.placement import default_family
from scalemm.nn._checkpoints.saving import described, quantized_layers, save_checkpoint
from scalemm.nn._checkpoints.source import Source
from scalemm.nn._layers import QuantizedLayer

_PASSED_ON = ("family", "max_shard_size", "portable")
_REFUSED = ("state_dict", "push_to_hub", "variant", "distributed_checkpoint")


class _Hook:
    """A model holds one, so that unpickling the model in another process wraps `save_pretrained` there too."""

    def __init__(self) -> None:
        wrap_save_pretrained()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


def hook_save_pretrained(model: Module) -> None:
    if "transformers.modeling_utils" in sys.modules:
        vars(model)["_scalemm_hook"] = _Hook()


def wrap_save_pretrained() -> None:
    """The base class is wrapped, as the model that is saved may hold, or be a part of, the one that was quantised."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if base is None or hasattr(base.save_pretrained, "saves_scalemm"):
        return
    original = base.save_pretrained

    @wraps(original)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        saves_adapters = getattr(model, "_hf_peft_config_loaded", False)
        if saves_adapters or not any(isinstance(module, QuantizedLayer) for module in model.modules()):
            return original(model, *args, **kwargs)
        given = inspect.signature(original).bind(model, *args, **kwargs).arguments | kwargs
        for name in _REFUSED:
            if given.get(name):
                raise ValueError(f"save_pretrained takes no {name} for a model with scalemm's layers")
        if given.get("is_main_process", True):
            options: dict[str, Any] = {"family": _family_for(model)}
            options |= {name: given[name] for name in _PASSED_ON if name in given}
            save_checkpoint(model, given["save_directory"], **options)
        return None

    vars(save_pretrained)["saves_scalemm"] = True
    base.save_pretrained = save_pretrained


def _family_for(model: Module) -> str:
    """That which the model came in if it still fits, and otherwise one that transformers reads it from."""
    layers, settings = list(map(described, quantized_layers(model).values())), Source.of(model).settings
    if settings and all(format in family_of(settings).formats for layer in layers for format, _ in layer.formats):
        return family_of(settings).name
    return default_family(layers, for_readers=True)


wrap_save_pretrained()

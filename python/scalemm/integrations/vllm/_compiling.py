"""What vLLM must know to compile a model on scalemm, and to load that model's graphs at its next start."""

from __future__ import annotations

from dataclasses import fields
from hashlib import sha256
from importlib import import_module
from itertools import chain
from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config

from scalemm import Prepacked

_CACHEABLE = "unsafe_marked_cacheable_functions"


def prepare_inductor() -> None:
    compilation = get_current_vllm_config().compilation_config
    settings = compilation.inductor_compile_config
    # Inductor pads a 16-bit product's rows if it times that as quicker, and vLLM's kernels may not read the stride.
    # A router of 60 experts then sends tokens to the wrong ones, in some compilations and not in others.
    settings["shape_padding"] = False
    if compilation.mode:
        # Without the keys, vLLM compiles every block of a model apart. A graph from its cache needs the import too.
        settings[_CACHEABLE] = settings.get(_CACHEABLE, {}) | import_module("scalemm.ops").cache_keys()


def _as_a_graph_sees(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.dtype, value.shape, value.stride()
    if isinstance(value, Prepacked):
        return [_as_a_graph_sees(getattr(value, field.name)) for field in fields(value)]
    return value


def add_to_cache_key(config: Any, method: Any) -> None:
    """vLLM finds graphs by its config, but they hold each weight's layout, which follows the card and the values."""
    if isinstance(key := config.additional_config, dict):
        parts = getattr(method, "features", None), *chain.from_iterable(method.products)
        facts = key.get("scalemm"), *map(_as_a_graph_sees, parts)
        key["scalemm"] = sha256(repr(facts).encode()).hexdigest()

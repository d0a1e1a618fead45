"""The dtypes of a model's unquantised tensors, of which a config can tell only one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import chain

import torch
from torch import Tensor
from torch.nn import Module

from scalemm.nn._checkpoints.families.family import FLOATS, Config
from scalemm.nn._layers import QuantizedLayer

REALS = (*FLOATS, torch.float64)
_BY_NAME = {str(dtype): dtype for dtype in REALS}
_MAIN = ""
"""The name under which the notes hold the model's own dtype."""


def is_real(tensor: Tensor) -> bool:
    return tensor.dtype in REALS


def main_dtype(model: Module) -> torch.dtype:
    """That of most linear layers, as a model may keep any of its other parameters in float32."""
    counts = Counter(
        vars(module).get("weight_dtype") if isinstance(module, QuantizedLayer) else module.weight.dtype
        for module in model.modules()
        if isinstance(module, (QuantizedLayer, torch.nn.Linear))
    )
    # A layer that replaced none has no dtype of its own.
    dtypes = chain((dtype for dtype, _ in counts.most_common()), (each.dtype for each in model.parameters()))
    return next((dtype for dtype in dtypes if dtype is not None and dtype in REALS), torch.get_default_dtype())


def with_dtype(config: Config, dtype: torch.dtype) -> Config:
    """Sets it wherever the config, or that of a part of the model, has one."""
    parts = {key: part for key, part in config.items() if key.endswith("config") and isinstance(part, dict)}
    own = {key: str(dtype).removeprefix("torch.") for key in ("dtype", "torch_dtype") if key in config}
    return config | {key: with_dtype(part, dtype) for key, part in parts.items()} | own


def dtypes_to_note(model: Module, twin: Module | None, state: Mapping[str, Tensor], also: Iterable[str]) -> Config:
    """Those that a model built from the config would not have, be it in buffers that are not saved."""
    main = main_dtype(model)
    built = {} if twin is None else dict(chain(twin.named_parameters(), twin.named_buffers()))
    tensors = {name: buffer for name, buffer in model.named_buffers() if name in built} | dict(state)
    expected = {name: tensor.dtype for name, tensor in built.items()} | dict.fromkeys(also)
    notes = {name: str(x.dtype) for name, x in tensors.items() if is_real(x) and x.dtype != expected.get(name, main)}
    return notes and notes | {_MAIN: str(main)}


def noted_dtypes(notes: Config, model: Module) -> dict[str, torch.dtype]:
    """A model of another dtype than the saved one asks for a conversion, to which the notes do not apply."""
    if notes.get(_MAIN) != str(main_dtype(model)):
        return {}
    return {name: _BY_NAME[str(dtype)] for name, dtype in notes.items() if str(dtype) in _BY_NAME}


def is_mostly_16_bit(config: Config, tensors: Iterable[Tensor]) -> bool:
    """If so, a checkpoint's float32 tensors are so on purpose."""
    if named := config.get("dtype") or config.get("torch_dtype"):
        return named in ("bfloat16", "float16")
    counts: Counter[int] = Counter()
    for tensor in filter(is_real, tensors):
        counts[tensor.itemsize] += tensor.numel()
    return counts[2] > 0 and counts[2] >= counts[4]

"""Takes a layer's stored tensors from an engine's loader, so that the checkpoint's family can decode them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import scalemm
from scalemm.integrations._shares import Piece
from scalemm.nn import Family, Plain, upload

NO_RELOADING = "scalemm cannot replace the weights of a running model: start the engine again"
NO_SAVING = "scalemm keeps the weights in a layout that must not be stored: save them from an engine without the flag"

_ENGINES_OWN_LAYOUTS = (
    "sharded_state",
    "runai_streamer_sharded",
    "presharded",
    "remote_instance",
    "ipc_cache",
    "model_share",
)
"""These loaders write straight into parameters what an engine once made of a checkpoint."""
_DUMMY_LIMIT = 1e-3
"""That of the values in vLLM's own dummy weights."""


class Receiver:
    """The layer gets an empty parameter for each name that the family knows, whose loader only keeps what it is given.

    That is normally a view of a mapped file. So the device keeps no more than its share, and keeps that once.
    """

    def __init__(self, family: Family, device: Any, load_format: str) -> None:
        if load_format in _ENGINES_OWN_LAYOUTS:
            raise RuntimeError(f"the load format is {load_format}, but scalemm needs the checkpoint's own tensors")
        self.family, self.device, self.is_dummy = family, device, load_format == "dummy"
        self._is_closed = False
        self.tensors: dict[Any, dict[str, Tensor]] = defaultdict(dict)
        self._names: list[str] = []
        self._dummies: dict[Hashable, Plain] = {}

    def add_parameters(self, layer: Any, prefix: str, more: Iterable[str], load: Callable[..., Any]) -> None:
        """`load` is given the part's name, and then the arguments of the engine's weight loader."""
        # Models take a weight of bytes for a packed one, which they must not read themselves.
        empty = torch.empty(0, dtype=torch.uint8)
        for part in dict.fromkeys((*self.family.parts, "weight", *more)):
            if "." not in part:
                parameter: Any = torch.nn.Parameter(empty, requires_grad=False)
                parameter.weight_loader = partial(load, part)
                parameter.weight_loader.supports_moe_loading = True
                layer.register_parameter(prefix + part, parameter)
                self._names.append(prefix + part)

    def keep(self, key: Hashable, part: str, tensor: Tensor) -> None:
        if self._is_closed:
            raise NotImplementedError(NO_RELOADING)
        self.tensors[key][part] = tensor.cpu()  # A loader that reads straight to the device reuses its buffers.

    def decode(self, key: Hashable, name: str, shape: tuple[int, int]) -> Piece:
        scheme = self.family.scheme(name)
        if not self.is_dummy:
            tensors = self.tensors.pop(key, {})
            if "qweight" in tensors:  # AWQ's and GPTQ's are transposed, which would take the host many seconds in all.
                tensors = {part: upload(tensor, self.device) for part, tensor in tensors.items()}
            return Piece.of(self.family.decode(name, tensors, shape), scheme)
        if (scheme, shape) not in self._dummies:
            self._dummies[scheme, shape] = self.dummy(scheme.format, shape, scheme.calibrated)
        return Piece.of(self._dummies[scheme, shape], scheme)

    def dummy(self, format: str, shape: tuple[int, ...], calibrated: bool = False) -> Plain:
        values = torch.empty(shape, dtype=torch.bfloat16, device=self.device)
        values.uniform_(-_DUMMY_LIMIT, _DUMMY_LIMIT, generator=torch.Generator(self.device).manual_seed(0))
        plain = Plain.of(scalemm.quantize(values, format))
        # Other elements than vLLM's would draw other power, and so run at another clock. It puts these values straight
        # into FP8, and leaves bytes as they were allocated, which is zero.
        data = values.to(plain.data.dtype) if plain.data.is_floating_point() else plain.data.zero_()
        return plain._replace(data=data, input_scale=values.new_ones((), dtype=torch.float32) if calibrated else None)

    def close(self, layer: Any) -> None:
        """Only `weight` stays, as engines ask it for the layer's device."""
        self._is_closed = True
        for name in self._names:
            if name != "weight":
                layer._parameters.pop(name, None)
        self.tensors.clear()
        self._dummies.clear()

"""Quantising a model while its weights arrive, so that the unquantised model never exists."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor
from torch.nn import Module

from scalemm import FORMATS
from scalemm._checks import check_choice
from scalemm.nn._checkpoints.pretrained import hook_save_pretrained
from scalemm.nn._choosing import OUTPUT_HEAD
from scalemm.nn._originals import float_weights, source_names
from scalemm.nn._quantizing import _checked_amax, _quantized, choose_sites
from scalemm.nn._siblings import fused_sets
from scalemm.nn._sites import replace


class StepwiseQuantizer:
    """Does what `quantize_model` does, with the same arguments, to a model that starts on the meta device.

    Give each parameter that `wanted` names to `put`, and then call `finish`. Until then the model keeps its modules.
    """

    def __init__(
        self,
        model: Module,
        format: str,
        *,
        input_format: str | None = None,
        skip: Collection[str] = (OUTPUT_HEAD,),
        prepack: bool = True,
    ) -> None:
        check_choice("format", format, FORMATS)
        check_choice("input_format", input_format, (None, *FORMATS))
        self._model, self._formats, self._prepack = model, (format, input_format), prepack
        self._sites = {site.names[0]: site for site in choose_sites(model, format, input_format, skip)}
        if not self._sites:
            raise ValueError("model has no layer to quantise: each is skipped, tied or of another kind")
        widths = {name: site.outline.shape[1] for name, site in self._sites.items() if not site.outline.is_experts}
        self._siblings = {name: names for names in fused_sets(widths) for name in names}
        self.wanted: dict[str, Tensor] = {
            f"{name}.{key}": parameter
            for name in self._sites
            for key, parameter in model.get_submodule(name).named_parameters(recurse=False)
            if key in source_names(model.get_submodule(name))
        }
        """The parameters that `put` takes, by name."""
        self._layers: dict[str, Module] = {}

    def put(self, name: str, value: Tensor) -> None:
        """A layer is quantised, and its values let go, once it and those that share its scale have all of theirs."""
        if value.shape != (shape := self.wanted[name].shape):
            raise ValueError(f"{name} has shape {tuple(value.shape)} but must have shape {tuple(shape)}")
        layer, _, key = name.rpartition(".")
        setattr(self._model.get_submodule(layer), key, torch.nn.Parameter(value, requires_grad=False))
        names = self._siblings.get(layer, [layer])
        if not any(self._missing(each) for each in names):
            self._quantize(names)

    def _own(self, layer: str) -> list[str]:
        keys = self._model.get_submodule(layer)._parameters
        return [key for key in keys if f"{layer}.{key}" in self.wanted]

    def _missing(self, layer: str) -> list[str]:
        return [key for key in self._own(layer) if self._model.get_parameter(f"{layer}.{key}").is_meta]

    @torch.no_grad()
    def _quantize(self, names: list[str]) -> None:
        modules = {name: self._model.get_submodule(name) for name in names}
        amax = max(_checked_amax(name, module) for name, module in modules.items())
        for name, module in modules.items():
            dtype, own = float_weights(module)[0].dtype, self._own(name)
            if dtype == torch.float32 and all(self.wanted[f"{name}.{key}"].dtype != dtype for key in own):
                del self._sites[name]  # The loader keeps it wider than the rest of the model.
                continue
            shared = amax if len(names) > 1 else None
            self._layers[name] = _quantized(module, self._sites[name], *self._formats, shared, self._prepack)
            for key in own:
                setattr(module, key, self.wanted[f"{name}.{key}"])

    def finish(self) -> None:
        """Puts the quantised layers in the model. Any whose parameters were set without `put` are quantised first."""
        for name in list(self._sites):
            if name in self._sites and name not in self._layers:
                names = self._siblings.get(name, [name])
                for missing in (f"{each}.{key}" for each in names for key in self._missing(each)):
                    raise ValueError(f"{missing} has no values")
                self._quantize(names)
        for name, site in self._sites.items():
            replace(self._model, site, self._layers.pop(name))
        hook_save_pretrained(self._model)

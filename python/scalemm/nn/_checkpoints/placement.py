"""Under which names, and in which form, each quantised layer of a model is stored."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch

from scalemm import FORMATS
from scalemm.nn._checkpoints.architecture import Architecture, uncompiled
from scalemm.nn._checkpoints.expanded import FloatForm
from scalemm.nn._checkpoints.experts import APART, UNGATED, Naming
from scalemm.nn._checkpoints.families.family import Family
from scalemm.nn._experts import Experts
from scalemm.nn._layers import GroupedLinear, Linear
from scalemm.nn._originals import bias_names, float_weights, weight_names
from scalemm.nn._sites import Outline


def _is_interleaved(outline: Outline) -> bool:
    return outline.is_experts and outline.activation == "swiglu_oss"


class Layer(NamedTuple):
    outline: Outline
    formats: frozenset[tuple[str, str | None]]
    """The format and input format of each of its parts."""

    def is_ragged(self) -> bool:
        """Whether a row ends in part of a block that is its own."""
        specs = [FORMATS[format] for format, _ in self.formats]
        return any(k % (spec.block_k or 1) for spec in specs if spec.block_rows == 1 for k in self.outline.shape[1:])


def default_family(layers: Collection[Layer], *, for_readers: bool = False) -> str:
    """`for_readers` prefers the family from which transformers reads experts with blocks of 128 x 128."""
    interleaved = [layer for layer in layers if _is_interleaved(layer.outline)]
    if interleaved and all(layer.formats == {("mxfp4", None)} and not layer.is_ragged() for layer in interleaved):
        return "gpt-oss"
    in_blocks = all(layer.formats <= {("fp8_128x128", None), ("fp8_128x128", "fp8_1x128")} for layer in layers)
    has_experts = any(layer.outline.is_experts for layer in layers)
    return "deepseek" if for_readers and in_blocks and has_experts else "compressed-tensors"


def has_scales_by_row(format: str, input_format: str | None = None) -> bool:
    """transformers runs a converter on each tensor as it does on weights, which is right only in such formats.

    Integers that are packed into words also have a tensor that holds their shape.
    """
    spec = FORMATS[format]
    is_in_words = spec.is_integer and (spec.elements_per_byte > 1 or input_format is None)
    return spec.block_rows == 1 and not spec.has_global_scale and not is_in_words


class Placement:
    def __init__(self, model: torch.nn.Module, layers: Mapping[str, Layer], family: type[Family], portable: bool):
        self.architecture, self.family, self._layers = Architecture(model, saving=True), family, layers
        self.outlines = outlines = {name: layer.outline for name, layer in layers.items()}
        if family.stacks_experts and not any(map(_is_interleaved, outlines.values())):
            reason = f"family {family.name!r} holds only experts with the swiglu_oss activation"
            raise ValueError(f"{next(iter(outlines))} is quantised, but {reason}")
        self._numbered = self.architecture.numbered_experts(outlines)
        self.expanded = dict.fromkeys(name for name in outlines if self._is_expanded(name, portable))
        """The layers that are stored as their values."""

    def _is_expanded(self, name: str, portable: bool) -> bool:
        kind = "numbered experts" if name in self._numbered else self.architecture.kind(name)
        is_interleaved, readable = _is_interleaved(self.outlines[name]), self.family.read_by_transformers
        if is_interleaved == self.family.stacks_experts:
            is_ragged = self.family.needs_whole_blocks and self._layers[name].is_ragged()
            return portable and kind is not None and readable is not None and (kind not in readable or is_ragged)
        if is_interleaved and not (portable and kind):
            raise ValueError(f"{name} has the swiglu_oss activation, which only family 'gpt-oss' holds")
        return True

    def warn_of_size(self) -> None:
        if self.expanded and not self.family.stacks_experts:
            warnings.warn(
                f"{next(iter(self.expanded))} and the layers like it are stored at their full size, as transformers "
                "would misread them quantised. Turn `portable` off for a smaller checkpoint that it cannot open",
                stacklevel=4,
            )

    def stored(self, layer: str) -> str:
        return self.architecture.renamed(f"{layer}.weight").removesuffix(".weight")

    def matrices(self, experts: str) -> list[list[str]]:
        """For each projection, the stored name of each expert's matrix."""
        outline = self.outlines[experts]
        own = Naming(UNGATED if outline.activation == "ungated" else APART, True).layers(experts, outline.shape[0])
        return self._numbered.get(experts) or [list(map(self.stored, names)) for names in own]

    def float_forms(self, layer: str) -> list[FloatForm]:
        """Those of a layer's one or two weights."""
        module = self.architecture.twin_modules.get(layer)
        if module is None:
            return [FloatForm(f"{layer}.weight", "bias", False)]
        return [
            FloatForm(f"{layer}.{name}", bias, weight is not getattr(module, name))
            for name, bias, weight in zip(weight_names(module), bias_names(module), float_weights(module), strict=True)
        ]

    def unquantized(self, quantized: Collection[str]) -> list[str]:
        """The model's other layers. Readers take such a name for all that lies under it, so parents are left out."""
        holders = {name.rsplit(".", steps)[0] for name in quantized for steps in range(name.count(".") + 1)}
        modules = self.architecture.model.named_modules(remove_duplicate=False)
        return [
            name
            for name, module in ((uncompiled(name), module) for name, module in modules)
            if name and name not in holders and not isinstance(module, (GroupedLinear, torch.nn.Embedding))
            if isinstance(module, (Linear, Experts)) or any(each.ndim > 1 for each in module.parameters(recurse=False))
        ]

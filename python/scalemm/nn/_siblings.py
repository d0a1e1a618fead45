"""One scale for the projections that engines fuse.

An engine stacks the layers that read the same input, such as q, k and v, into one matrix. It has one scale for that
whole matrix, and takes the largest of the stored ones without quantising anything again.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

import scalemm
from scalemm._arrays import framework_of
from scalemm._forms import ScaleRule
from scalemm._quantized import Quantized, _conversion

_RANGES = {"fp8": 448, "nvfp4": 448 * 6}
"""The formats that have a scale for the whole tensor, and the largest value that each holds under a scale of one."""

_READS_ANOTHER_INPUT = re.compile(r"\d+|(.*_)?(o|out|down|wo|w2|c_proj|dense|fc2)(_proj|_lin)?|proj|output", re.I)
"""The steps of a Sequential, and the names of the projections that end a block."""

_WRAPPED = re.compile(r"(\.base_layer|\.linear)+$")
"""A projection may be a wrapper around its linear layer, as under PEFT."""


def fused_sets(in_features: Mapping[str, int]) -> list[list[str]]:
    """Given linear layers by name, the sets of them that an engine may fuse.

    These are the children of one module that take inputs of one width. Only those that surely read another input are
    left out, as a needless share costs next to no precision, and a missing one ruins the model.
    """
    sets = defaultdict(list)
    for name, width in in_features.items():
        parent, _, child = _WRAPPED.sub("", name).rpartition(".")
        if not _READS_ANOTHER_INPUT.fullmatch(child):
            sets[parent, width].append(name)
    return [names for names in sets.values() if len(names) > 1]


def quantize_under(weight: Tensor, format: str, amax: float | None) -> Quantized:
    """`scalemm.quantize`, but any scale for the whole tensor is that of a tensor whose largest magnitude is `amax`."""
    own = scalemm.quantize(weight, format)
    if not amax or format not in _RANGES:
        return own
    scale = (torch.tensor(amax, dtype=torch.float32, device="cpu") / _RANGES[format]).clamp(min=2.0**-126)
    form = replace(_conversion(format, False, False), compute_global_scale=False)
    if own.global_scale is None:
        form = replace(form, quantized=replace(form.quantized, scale_rule=ScaleRule.GIVEN))
    (own.scales if own.global_scale is None else own.global_scale).copy_(scale)
    framework_of(weight, "weight").call(form, weight, (weight, own.data, own.scales, own.global_scale))
    return own

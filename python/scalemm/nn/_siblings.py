"""One scale for the projections that engines fuse.

An engine stacks the layers that read the same input, such as q, k and v, into one matrix. It has one scale for that
whole matrix, and takes the largest of the stored ones without quantising anything again.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

import scalemm
from scalemm import Quantized
from scalemm.nn._layers import TENSOR_SCALE_RANGES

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
    if not amax or format not in TENSOR_SCALE_RANGES:
        return scalemm.quantize(weight, format)
    # A GPU would divide by multiplying, and so find another scale than the library does.
    scale = torch.tensor(amax, dtype=torch.float32, device="cpu") / TENSOR_SCALE_RANGES[format]
    return scalemm.quantize(weight, format, scale=scale.clamp(min=torch.finfo(torch.float32).tiny).to(weight.device))

"""How checkpoints name experts, whatever their encoding, and how a layer is made of their projections."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import NamedTuple

import torch

from scalemm.nn._experts import Experts
from scalemm.nn._layers import GroupedLinear, Linear, QuantizedLayer
from scalemm.nn._plain import Plain, join_rows

APART = ("gate_proj", "up_proj", "down_proj")
JOINED = ("gate_up_proj", "down_proj")
UNGATED = ("up_proj", "down_proj")
_GATED = (APART, JOINED, ("w1", "w3", "w2"), ("fc1", "fc3", "fc2"), ("mlp1", "mlp2"), ("input_linear", "output_linear"))


class Projection(NamedTuple):
    """A layer's tensors, and what its input is quantised to."""

    plain: Plain
    input_format: str | None

    @staticmethod
    def of(layer: QuantizedLayer) -> Projection:
        return Projection(Plain.of(layer), layer.input_format)


class Naming(NamedTuple):
    projections: tuple[str, ...]
    is_numbered: bool
    """Whether each matrix is `<experts>.<number>.<projection>`. If not, `<experts>.<projection>` is a stack."""

    def layers(self, experts: str, count: int) -> list[list[str]]:
        """For each projection, the names of the layers that hold it."""
        prefixes = [f"{experts}.{number}" for number in range(count)] if self.is_numbered else [experts]
        return [[f"{prefix}.{projection}" for prefix in prefixes] for projection in self.projections]


def naming_of(experts: str, layers: Container[str], arrangement: str | None = None) -> Naming | None:
    """The naming that fits the most of `layers`, so that incomplete experts are found too, and can be reported."""

    def found(naming: Naming) -> tuple[int, bool]:
        present = [names[0] in layers for names in naming.layers(experts, 1)]
        return sum(present), all(present)

    choices = [UNGATED] if arrangement == "ungated" else _GATED
    best = max((Naming(each, is_numbered) for each in choices for is_numbered in (True, False)), key=found)
    return best if found(best)[0] else None


def fit_together(first: Sequence[int], down: Sequence[int]) -> bool:
    """Whether these can be the (N, K) of a first projection, alone or with another, and of the down projection."""
    return first[-1] == down[-2] and first[-2] in (down[-1], 2 * down[-1])


def assemble(
    projections: Sequence[Projection], arrangement: str | None, device: torch.device | str, prepack: bool = True
) -> Experts:
    def pack(projection: Projection, activation: str | None = None) -> GroupedLinear:
        return projection.plain.to(device).pack(GroupedLinear, projection.input_format, activation, prepack)

    first, *others, down = projections
    if arrangement == "ungated":
        return Experts(pack(first), pack(down), activation=torch.nn.Identity())
    for up in others:
        if arrangement != "swiglu":
            raise ValueError(f"experts with the {arrangement} activation need their gate and up projections as one")
        if first.input_format != up.input_format or not (joined := join_rows(first.plain, up.plain)):
            return Experts(pack(first, "silu"), pack(down), pack(up))
        first = first._replace(plain=joined)
    return Experts(pack(first, arrangement), pack(down))


def parts_of(layer: Linear | Experts) -> list[list[QuantizedLayer]]:
    """For each weight that the layer had before it was quantised, the one or two parts that hold it."""
    if isinstance(layer, Linear):
        return [[layer]]
    return [[layer.gate] if layer.up is None else [layer.gate, layer.up], [layer.down]]


def projections_of(layer: Experts) -> list[Projection]:
    """Those of `APART` or of `UNGATED`."""
    first, down = (list(map(Projection.of, parts)) for parts in parts_of(layer))
    if len(first) == 1 and layer.arrangement == "swiglu":
        (plain, input_format), inner = first[0], layer.down.in_features
        first = [Projection(plain.rows(start, start + inner), input_format) for start in (0, inner)]
    return [*first, *down]

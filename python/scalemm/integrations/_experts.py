"""An engine's routed experts, as one call of `scalemm.moe`. The engine routes tokens, and adds up ranks' results."""

from __future__ import annotations

from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

import scalemm
from scalemm import FORMATS
from scalemm.integrations._receiving import Receiver
from scalemm.integrations._shares import Piece, Product, joined, share_of_blocks, stacked

GATE, UP, DOWN = "w1", "w3", "w2"
"""The engines' names for the projections."""


class Cut(NamedTuple):
    """The sizes of a whole expert, and the ranks that share its intermediate features."""

    hidden: int
    inner: int
    rank: int
    ranks: int


class ExpertsMethod:
    """`name` and the values of `projections` are the checkpoint's. Tensors are kept by projection and expert."""

    activation = "swiglu"

    def __init__(self, receiver: Receiver, name: str, projections: dict[str, str], is_invariant: bool) -> None:
        self.receiver, self.name, self.projections, self.is_invariant = receiver, name, projections, is_invariant
        family = receiver.family
        schemes = {family.scheme(f"{name}.0.{projection}") for projection in self.projections.values()}
        if len(schemes) > 1:
            raise NotImplementedError("their projections are quantised in different ways")
        (scheme,) = schemes
        if scheme.has_order or family.settings.get("desc_act"):
            raise NotImplementedError("they have an activation order")
        self.formats = scheme.format
        self.products: list[Product] | None = None
        self.handle: Tensor | None = None
        """In batch-invariant mode."""

    def _share(self, expert: int, cut: Cut, start: int, stop: int) -> list[Piece]:
        """Each projection of one expert, with the intermediate features that `down` stores from `start` to `stop`."""
        hidden, inner = cut.hidden, cut.inner
        shapes = {GATE: (inner, hidden), UP: (inner, hidden), DOWN: (hidden, inner)}
        *first, down = (
            self.receiver.decode((shard, expert), f"{self.name}.{expert}.{projection}", shapes[shard])
            for shard, projection in self.projections.items()
        )
        if stop - start < inner:
            order, down = down.plain.k_order, down.columns(start, stop)
            first = [each.rows(start, stop) if order is None else each.take_rows(order[start:stop]) for each in first]
        if cut.rank:
            down = down._replace(plain=down.plain._replace(bias=None))
        return [*first, down]

    def pieces(self, experts: list[int], cut: Cut) -> list[Piece]:
        # The ranks' results are added, so any cut of the intermediate features will do, and ours splits no block.
        spec = FORMATS[self.formats]
        block = max(spec.block_k, spec.block_rows, spec.elements_per_byte)
        start, stop = share_of_blocks(cut.inner, block, cut.rank, cut.ranks)
        if start == stop:
            return []
        projections = zip(*(self._share(each, cut, start, stop) for each in experts), strict=True)
        *first, down = (stacked(matrices, self.receiver.device) for matrices in projections)
        return [*joined(_with_one_input_scale(first)), down]

    def finish(self, layer: Any, pieces: list[Piece]) -> None:
        """Of three pieces, the first is the gate alone."""
        activations = [self.activation, None] if len(pieces) == 2 else [None] * len(pieces)
        self.products = list(map(Piece.product, pieces, activations))
        if self.is_invariant:
            self.handle = import_module("scalemm.integrations._invariant").handle_for(self, self.receiver.device)
        self.receiver.close(layer)

    def run(
        self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, expert_map: Tensor | None, weights_on_input: bool
    ) -> Tensor:
        if not self.products:  # There are fewer blocks than ranks.
            return torch.zeros_like(x)
        arguments = x, topk_ids, topk_weights, expert_map, weights_on_input
        if self.handle is None:
            return self.multiply(*arguments)
        result: Tensor = torch.ops.scalemm_engines.invariant_experts(*arguments, self.handle)
        return result

    def multiply(
        self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, expert_map: Tensor | None, weights_on_input: bool
    ) -> Tensor:
        first, *others, down = self.products or []
        up = others[0] if others else None
        result: Tensor = scalemm.moe(
            x,
            first.weight,
            down.weight,
            topk_ids,
            topk_weights,
            up=None if up is None else up.weight,
            gate_up_bias=first.bias,
            up_bias=None if up is None else up.bias,
            down_bias=down.bias,
            activation=self.activation,
            input_format=(first.input_format, down.input_format),
            input_scales=(first.input_scale, down.input_scale),
            expert_map=expert_map,
            weights_on_input=weights_on_input,
        )
        return result


def _with_one_input_scale(pieces: list[Piece]) -> list[Piece]:
    """Gate and up read one quantised copy of the tokens."""
    scales = [piece.plain.input_scale for piece in pieces if piece.plain.input_scale is not None]
    if not scales:
        return pieces
    return [Piece(piece.plain._replace(input_scale=torch.stack(scales).amax(0)), "fp8") for piece in pieces]

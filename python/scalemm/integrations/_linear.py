"""An engine's linear layers, whole or cut by rows or columns, and with any number of projections fused."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

import scalemm
from scalemm.integrations._receiving import Receiver
from scalemm.integrations._shares import Piece, Product, covering_blocks, joined

_QKV = {"q": 0, "k": 1, "v": 2}


class LinearMethod(ABC):
    """`names` are those that the checkpoint has for the layer's projections."""

    def __init__(self, receiver: Receiver, names: list[str], is_invariant: bool) -> None:
        self.formats = "+".join(dict.fromkeys(receiver.family.scheme(name).format for name in names))
        self.names, self.receiver, self.is_invariant = names, receiver, is_invariant
        self.products: list[Product] = []
        self.activation: str | None = None
        self.handle: Tensor | None = None
        """In batch-invariant mode."""
        self.padding = (0, 0)
        """A rank keeps whole blocks of scales, and multiplies the columns in them that are not its own by zeros."""
        self.features: Tensor | None = None
        """Under GPTQ's activation order, a rank's stored columns meet these inputs, which come from every rank."""

    @abstractmethod
    def rank(self, layer: Any) -> int:
        """Among the ranks that share the layer."""

    @abstractmethod
    def gather(self, layer: Any, x: Tensor) -> Tensor:
        """Those ranks' inputs, side by side."""

    def take_activation(self, layer: Any) -> str | None:
        """A gated activation that the model would apply next, and now leaves to the layer's one product."""
        return None

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **more: Any,
    ) -> None:
        layer.input_size_per_partition = input_size_per_partition
        self.own_rows, self.own_columns = output_partition_sizes, input_size_per_partition
        self.ranks = output_size // sum(self.own_rows)
        self.whole_rows = [rows * self.ranks for rows in self.own_rows]
        # With more ranks than heads, several hold the same keys and values.
        if replicas := getattr(layer, "num_kv_head_replicas", None):
            self.whole_rows[1:] = [rows // replicas for rows in self.whole_rows[1:]]
        self.receiver.add_parameters(layer, "", (), self._load)

    def _load(self, part: str, param: Any, loaded_weight: Tensor, loaded_shard_id: Any = None) -> None:
        """The checkpoint may hold one projection, several as one matrix, or all."""
        which = range(len(self.own_rows)) if loaded_shard_id is None else _QKV.get(loaded_shard_id, loaded_shard_id)
        self.receiver.keep((which,) if isinstance(which, int) else tuple(which), part, loaded_weight)

    def _own_rows(self, layer: Any) -> Iterator[Piece]:
        first, count = 0, len(self.own_rows)
        while first < count:
            stored = next((key for key in self.receiver.tensors if key[0] == first), (first,))
            name = self.names[first if len(self.names) == count else 0]
            piece = self.receiver.decode(stored, name, (sum(self.whole_rows[i] for i in stored), layer.input_size))
            # vLLM reads this weight by multiplying a unit matrix, which a calibrated scale would round.
            if name.endswith("kv_b_proj") and piece.plain.input_scale is not None:
                piece = Piece(piece.plain._replace(input_scale=None), "fp8_row")
            if self.ranks == 1:
                yield piece
            for index in stored if self.ranks > 1 else ():
                own, shares = self.own_rows[index], self.whole_rows[index] // self.own_rows[index]
                start = sum(self.whole_rows[first:index]) + self.rank(layer) * shares // self.ranks * own
                yield piece.rows(start, start + own)
            first += len(stored)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.products:
            return
        pieces = list(self._own_rows(layer))
        if self.own_columns != layer.input_size:
            (piece,) = pieces
            start, stop = (self.own_columns * rank for rank in (self.rank(layer), self.rank(layer) + 1))
            first, last = covering_blocks(piece.plain, start, stop)
            if (order := piece.plain.k_order) is not None:
                self.features = order[start:stop].to(self.receiver.device, copy=True)
            pieces, self.padding = [piece.columns(first, last)], (start - first, last - stop)
        pieces = joined(piece.to(self.receiver.device) for piece in pieces)
        self.activation = self.take_activation(layer) if len(pieces) == 1 else None
        self.products = [piece.product(self.activation) for piece in pieces]
        if self.is_invariant:
            self.handle = import_module("scalemm.integrations._invariant").handle_for(self, self.receiver.device)
        self.receiver.close(layer)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.features is not None:
            x = self.gather(layer, x.contiguous()).index_select(-1, self.features)
        if self.padding != (0, 0):
            x = torch.nn.functional.pad(x, self.padding)
        if self.handle is None:
            return self.multiply(x, bias)
        features = sum(self.own_rows) // (2 if self.activation else 1)
        result: Tensor = torch.ops.scalemm_engines.invariant_linear(x, bias, self.handle, features)
        return result

    def multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if len(self.products) == 1:
            return self._one_product(x, self.products[0], bias)
        results, start = [], 0
        for product in self.products:
            stop = start + product.weight.shape[0]
            results.append(self._one_product(x, product, None if bias is None else bias[start:stop]))
            start = stop
        return torch.cat(results, -1)

    def _one_product(self, x: Tensor, product: Product, bias: Tensor | None) -> Tensor:
        weight, format, scale, _ = product
        result: Tensor = scalemm.linear(
            x, weight, bias, activation=self.activation, input_format=format, input_scale=scale
        )
        return result

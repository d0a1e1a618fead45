"""Layers cut across the ranks of a `torch.distributed` group. Each keeps its share of a whole layer."""

from __future__ import annotations

from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from scalemm._checks import check_choice
from scalemm._quantized import FORMATS
from scalemm.nn._experts import Experts
from scalemm.nn._layers import GroupedLinear, Linear
from scalemm.nn._plain import Plain, join_rows


class _Ranks:
    """A process group, which copies of a layer share."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if not dist.is_initialized():
            raise RuntimeError("a parallel layer needs torch.distributed.init_process_group(), as under torchrun")
        self.group, self.own, self.count = group, dist.get_rank(group), dist.get_world_size(group)
        if self.own < 0:
            raise ValueError(f"group must include this process, which is rank {dist.get_rank()}")

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def share(self, name: str, size: int, block: int = 1) -> tuple[int, int]:
        """This rank's part of an axis. All ranks refuse alike, so that none is left waiting for the others."""
        if self.count > 1 and size % (self.count * block):
            blocks = f" in whole blocks of {block}" if block > 1 else ""
            raise ValueError(f"{name} is {size} but must divide among {self.count} ranks{blocks}")
        each = size // self.count
        return self.own * each, (self.own + 1) * each

    def add(self, partial: Tensor) -> Tensor:
        dist.all_reduce(partial, group=self.group)
        return partial

    def gather_columns(self, part: Tensor) -> Tensor:
        parts = [torch.empty_like(part) for _ in range(self.count)]
        dist.all_gather(parts, part, group=self.group)
        return torch.cat(parts, -1)


class ParallelLayer(torch.nn.Module):
    def __init__(self, whole: torch.nn.Module, kind: type, group: dist.ProcessGroup | None) -> None:
        super().__init__()
        if not isinstance(whole, kind):
            raise ValueError(f"the layer is a {type(whole)} but must be a scalemm.nn.{kind.__name__}")
        self.ranks = _Ranks(group)


class ColumnParallelLinear(ParallelLayer):
    """Each rank computes a share of the output features from all of `x`. With `gather_output` it gets all of them."""

    def __init__(self, whole: Linear, group: dist.ProcessGroup | None = None, *, gather_output: bool = False) -> None:
        super().__init__(whole, Linear, group)
        plain, width = Plain.of(whole), whole.out_features
        start, stop = self.ranks.share("out_features", width, FORMATS[whole.format].block_rows or 1)
        if whole.activation == "swiglu" and self.ranks.count > 1:
            own = join_rows(plain.rows(start, stop), plain.rows(width + start, width + stop))
            assert own is not None, "whole blocks of one matrix can always be joined"
        else:
            own = plain.rows(2 * start, 2 * stop) if whole.is_gated else plain.rows(start, stop)
        self.local = own.pack(Linear, whole.input_format, whole.activation)
        self.gather_output = gather_output

    def forward(self, x: Tensor) -> Tensor:
        part: Tensor = self.local(x)
        return self.ranks.gather_columns(part) if self.gather_output else part


class RowParallelLinear(ParallelLayer):
    """Each rank multiplies a share of the input features, and all get the sum, which is taken in float32.

    `x` is this rank's share, as a `ColumnParallelLinear` gives it, or all of the features with `split_input`.
    """

    def __init__(self, whole: Linear, group: dist.ProcessGroup | None = None, *, split_input: bool = False) -> None:
        super().__init__(whole, Linear, group)
        check_choice("the activation of a row-parallel layer", whole.activation, (None,))
        start, stop = self.ranks.share("in_features", whole.in_features, FORMATS[whole.format].block_k or 1)
        own = Plain.of(whole).columns(start, stop)
        self.local = (own._replace(bias=None) if self.ranks.own else own).pack(Linear, whole.input_format)
        self.split_input = split_input

    def forward(self, x: Tensor) -> Tensor:
        if self.split_input:
            x = x.tensor_split(self.ranks.count, -1)[self.ranks.own]
        return self.ranks.add(self.local(x, torch.float32)).to(x.dtype)


class ParallelExperts(ParallelLayer):
    """Each rank holds a share of the experts. All take the same tokens and routing, and get the whole result."""

    def __init__(self, whole: Experts, group: dist.ProcessGroup | None = None) -> None:
        super().__init__(whole, Experts, group)
        self.first_expert, stop = self.ranks.share("num_experts", whole.num_experts)

        def own(layer: GroupedLinear) -> GroupedLinear:
            share = Plain.of(layer).matrices(slice(self.first_expert, stop))
            return share.pack(GroupedLinear, layer.input_format, layer.activation)

        self.local = Experts(own(whole.gate), own(whole.down), None if whole.up is None else own(whole.up))

    def forward(self, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        return self.ranks.add(self.local(x, indices - self.first_expert, weights, torch.float32)).to(x.dtype)

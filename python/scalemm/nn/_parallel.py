"""Layers cut across the ranks of a `torch.distributed` group. Each keeps its share of a whole layer."""

from __future__ import annotations

from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from scalemm import FORMATS
from scalemm._checks import check_choice, round_up
from scalemm._forms import gates_halves
from scalemm.nn._experts import BatchedExperts, Experts, checked_indices
from scalemm.nn._layers import GroupedLinear, Linear, result_dtype
from scalemm.nn._plain import Plain, join_rows


def _needs_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


class _Shared(torch.autograd.Function):
    """An input that all ranks hold alike. Each finds a part of its gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return total.to(gradient.dtype), None


class _Ranks:
    """A process group, which copies of a layer share."""

    gathers_on_host = False
    """Gloo goes through the host in any case, and the gather that torch.compile asks of it crashes on a GPU."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if not dist.is_initialized():
            raise RuntimeError("a parallel layer needs torch.distributed.init_process_group(), as under torchrun")
        self.group, self.own, self.count = group, dist.get_rank(group), dist.get_world_size(group)
        if self.own < 0:
            raise ValueError(f"group must include this process, which is rank {dist.get_rank()}")
        self.gathers_on_host = dist.get_backend(group) == "gloo"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def share(self, name: str, size: int) -> tuple[int, int]:
        """This rank's part of an axis. All ranks refuse alike, so that none is left waiting for the others."""
        if size % self.count:
            raise ValueError(f"{name} is {size} but must divide among {self.count} ranks")
        each = size // self.count
        return self.own * each, (self.own + 1) * each

    def shared(self, tensor: Tensor) -> Tensor:
        return _Shared.apply(tensor, self.group) if _needs_gradient(tensor) else tensor  # type: ignore[no-untyped-call]

    def add(self, partial: Tensor) -> Tensor:
        """All ranks go on to the same loss, so the sum's gradient is each part's."""
        if _needs_gradient(partial):
            return self.add(partial.detach().clone()) + (partial - partial.detach())
        dist.all_reduce(partial, group=self.group)
        return partial

    def gather_columns(self, part: Tensor) -> Tensor:
        sent = part.detach().cpu() if self.gathers_on_host else part.detach()
        parts = [torch.empty_like(sent) for _ in range(self.count)]
        dist.all_gather(parts, sent, group=self.group)
        parts = [each.to(part.device) for each in parts]
        return torch.cat([*parts[: self.own], part, *parts[self.own + 1 :]], -1)


class ParallelLayer(torch.nn.Module):
    def __init__(self, whole: torch.nn.Module, kind: type, group: dist.ProcessGroup | None) -> None:
        super().__init__()
        if not isinstance(whole, kind):
            raise ValueError(f"the layer is a {type(whole)} but must be a scalemm.nn.{kind.__name__}")
        self.ranks = _Ranks(group)


class ColumnParallelLinear(ParallelLayer):
    """Each rank computes a share of the output features from all of `x`. With `gather_output` it gets all of them."""

    def __init__(
        self,
        whole: Linear,
        group: dist.ProcessGroup | None = None,
        *,
        gather_output: bool = False,
        prepack: bool = True,
    ) -> None:
        super().__init__(whole, Linear, group)
        plain, width = Plain.of(whole), whole.out_features
        start, stop = self.ranks.share("out_features", width)
        has_halves = gates_halves(whole.activation) and self.ranks.count > 1
        if whole.is_gated and not has_halves:
            start, stop = 2 * start, 2 * stop
        if self.ranks.count > 1 and (stop - start) % (FORMATS[whole.format].block_rows or 1):
            plain = plain.with_scales_for_each_row()
        own = plain.rows(start, stop)
        if has_halves:
            joined = join_rows(own, plain.rows(width + start, width + stop))
            assert joined is not None, "whole blocks of one matrix can always be joined"
            own = joined
        self.local = own.pack(Linear, whole.input_format, whole.activation, prepack and whole.prepack)
        self.gather_output = gather_output

    def forward(self, x: Tensor) -> Tensor:
        part: Tensor = self.local(self.ranks.shared(x))
        return self.ranks.gather_columns(part) if self.gather_output else part


class RowParallelLinear(ParallelLayer):
    """Each rank multiplies a share of the input features, and all get the sum, which is taken in float32.

    `x` is this rank's share, as a `ColumnParallelLinear` gives it, or all of the features with `split_input`.
    """

    padding = (0, 0)
    """A rank keeps whole blocks of scales. It multiplies this many columns, before and after its own, by zeros."""

    def __init__(
        self, whole: Linear, group: dist.ProcessGroup | None = None, *, split_input: bool = False, prepack: bool = True
    ) -> None:
        super().__init__(whole, Linear, group)
        check_choice("the activation of a row-parallel layer", whole.activation, (None,))
        start, stop = self.ranks.share("in_features", whole.in_features)
        block = FORMATS[whole.format].block_k or FORMATS[whole.format].elements_per_byte
        first, last = start - start % block, min(round_up(stop, block), whole.in_features)
        own = Plain.of(whole)._replace(k_order=None).columns(first, last)
        own = own._replace(bias=None) if self.ranks.own else own
        self.local = own.pack(Linear, whole.input_format, None, prepack and whole.prepack)
        self.split_input, self.padding = split_input, (start - first, last - stop)
        # Under an activation order, the stored columns of a share meet inputs from every rank.
        self.register_buffer("features", None if whole.k_order is None else whole.k_order[start:stop].clone())

    def forward(self, x: Tensor) -> Tensor:
        width = (self.local.in_features - sum(self.padding)) * (self.ranks.count if self.split_input else 1)
        if x.shape[-1] != width:
            raise ValueError(f"x has {x.shape[-1]} features but must have {width}")
        if (features := self._buffers.get("features")) is not None:
            x = x if self.split_input else self.ranks.gather_columns(x.contiguous())
            x = self.ranks.shared(x).index_select(-1, features)
        elif self.split_input:
            x = self.ranks.shared(x).tensor_split(self.ranks.count, -1)[self.ranks.own]
        if any(self.padding):
            x = torch.nn.functional.pad(x, self.padding)
        return self.ranks.add(self.local(x, torch.float32)).to(result_dtype(x))


class ParallelExperts(ParallelLayer):
    """Each rank holds a share of the experts. All take the same tokens and routing, and get the whole result."""

    def __init__(self, whole: Experts, group: dist.ProcessGroup | None = None, *, prepack: bool = True) -> None:
        super().__init__(whole, Experts, group)
        if whole.norm is not None or isinstance(whole, BatchedExperts):
            raise ValueError("experts that have a norm of their own, or take no routing, cannot be shared among ranks")
        self.first_expert, stop = self.ranks.share("num_experts", whole.num_experts)

        def own(layer: GroupedLinear) -> GroupedLinear:
            share = Plain.of(layer).matrices(slice(self.first_expert, stop))
            return share.pack(GroupedLinear, layer.input_format, layer.activation, prepack and layer.prepack)

        up = None if whole.up is None else own(whole.up)
        self.local = Experts(own(whole.gate), own(whole.down), up, activation=whole.activation)

    def forward(self, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        own = checked_indices(x, indices, weights).long() - self.first_expert
        partial = self.local(self.ranks.shared(x), own, self.ranks.shared(weights), torch.float32)
        return self.ranks.add(partial).to(x.dtype)

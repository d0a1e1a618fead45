"""The experts of a mixture-of-experts block."""

from __future__ import annotations

from typing import Self

import torch
from torch import Tensor

from scalemm._checks import check_choice, check_rank, choose
from scalemm._quantized import FORMATS
from scalemm.nn._layers import GroupedLinear


class Experts(torch.nn.Module):
    """Sends each token through the gated MLPs that a router chose for it, and sums their weighted results.

    The host never learns the routing, so a call can be captured in a CUDA graph.

    Args:
        gate: The gate and up projections as one, with a gated activation. With `up`, the gate projection alone.
        down: The down projection.
        up: The up projection, where its scales cannot be joined with those of the gate. It costs a third product.
    """

    def __init__(self, gate: GroupedLinear, down: GroupedLinear, up: GroupedLinear | None = None) -> None:
        super().__init__()
        check_choice("gate.activation", gate.activation, ("swiglu", "swiglu_oss") if up is None else ("silu",))
        self.num_experts = gate.weight.shape[0]
        shapes = {
            "down": (down, (self.num_experts, gate.in_features, gate.out_features)),
            "up": (up, gate.weight.shape),
        }
        for name, (layer, shape) in shapes.items():
            if layer is not None:
                check_choice(f"{name}.activation", layer.activation, (None,))
                if layer.weight.shape != shape:
                    raise ValueError(f"{name} has shape {layer.weight.shape} but must have shape {shape}")
        self.gate, self.up, self.down = gate, up, down

    @classmethod
    def from_float(
        cls,
        gate_up: Tensor,
        down: Tensor,
        format: str,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        *,
        input_format: str | None = None,
        activation: str = "swiglu",
    ) -> Self:
        """Quantises `gate_up` (E, 2 I, H), with rows in the order that `activation` reads, and `down` (E, H, I)."""

        def layer(weight: Tensor, bias: Tensor | None, activation: str | None = None) -> GroupedLinear:
            return GroupedLinear.from_float(weight, format, bias, input_format=input_format, activation=activation)

        check_rank("gate_up", gate_up, 3)
        block_rows = choose("format", format, FORMATS).block_rows or 1
        if activation != "swiglu" or gate_up.shape[1] // 2 % block_rows == 0:
            return cls(layer(gate_up, gate_up_bias, activation), layer(down, down_bias))
        # Checkpoints keep the two projections apart, so no block of scales may lie across both.
        gate, up = gate_up.chunk(2, 1)
        gate_bias, up_bias = (None, None) if gate_up_bias is None else gate_up_bias.chunk(2, -1)
        return cls(layer(gate, gate_bias, "silu"), layer(down, down_bias), layer(up, up_bias))

    def forward(self, x: Tensor, indices: Tensor, weights: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
        """`x` is (..., H); `indices` and `weights` are (..., top_k). An index that names no expert adds nothing."""
        if indices.shape != weights.shape or indices.shape[:-1] != x.shape[:-1] or indices.is_floating_point():
            raise ValueError(
                f"indices is {indices.dtype} {tuple(indices.shape)} and weights is {tuple(weights.shape)}, but they "
                f"must be an integer and a weight for each choice of each token of x {tuple(x.shape)}"
            )
        if weights.requires_grad and torch.is_grad_enabled():
            raise ValueError("weights requires grad, but scalemm computes no gradients: call under torch.no_grad()")
        order, m_indptr = _route(indices.flatten(), self.num_experts)
        rows = x.reshape(-1, x.shape[-1]).index_select(0, order // indices.shape[-1])
        hidden = self.gate(rows, m_indptr)
        if self.up is not None:
            hidden = hidden * self.up(rows, m_indptr)
        by_expert = self.down(hidden, m_indptr)
        # Unlike a scattered addition, this sums each token's terms in a fixed order.
        by_token = torch.empty_like(by_expert).index_copy_(0, order, by_expert).view(*indices.shape, x.shape[-1])
        return (by_token * weights.float().unsqueeze(-1)).sum(-2).to(out_dtype or x.dtype)


def _route(choices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The order that sorts `choices` by expert, and where each expert's run starts. Choices of no expert go last."""
    keys, order = choices.int().where((choices >= 0) & (choices < experts), experts).sort(stable=True)
    bounds = torch.arange(experts + 1, dtype=torch.int32, device=choices.device)
    return order, torch.searchsorted(keys, bounds, out_int32=True)

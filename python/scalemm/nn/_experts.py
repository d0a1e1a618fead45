"""The experts of a mixture-of-experts block."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any, Self

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

import scalemm
from scalemm import FORMATS
from scalemm._checks import check_choice, check_rank, choose
from scalemm._forms import gates_halves
from scalemm._gradients import activate
from scalemm._moe import takes_counts
from scalemm._quantized import operand_of
from scalemm._shortcut import layer_shortcut
from scalemm.nn._layers import FLOATS, GroupedLinear

_Activation = str | Callable[[Tensor], Tensor]
_NO_OPERAND = operand_of(None)


class Experts(torch.nn.Module):
    """Sends each token through the MLPs that a router chose for it, and sums their weighted results.

    A call is one `scalemm.moe`, unless it needs gradients or a step that only PyTorch can take. Either way the host
    never learns the routing, so a call can be captured in a CUDA graph.

    Args:
        gate: The gate and up projections as one, with a gated activation. With `up`, the gate projection alone.
        down: The down projection.
        up: The up projection, where its scales cannot be joined with those of the gate. It costs a third product.
        activation: Where `gate` has none: any name that `scalemm.moe` takes, or a function. A function is given the
            results of `gate` and of any `up` side by side, and gives the input of `down`.
        prepack: False makes the three layers hold plain weights.
    """

    # The defaults are also those of layers that were pickled without these.
    activation: _Activation | None = None
    norm: Callable[[Tensor, Tensor], Tensor] | None = None
    """Applied to each result of `down`, with the index of its expert, before the results are weighted."""
    is_interleaved = False
    """Whether a function in `activation` reads gate and up in turn, as "swiglu_oss" does."""

    def __init__(
        self,
        gate: GroupedLinear,
        down: GroupedLinear,
        up: GroupedLinear | None = None,
        *,
        activation: _Activation | None = None,
        prepack: bool = True,
    ) -> None:
        super().__init__()
        fused = ("swiglu", "swiglu_oss") if up is None else ("silu",)
        check_choice("gate.activation", gate.activation, fused if activation is None else (None,))
        halves = activation is not None and up is None and gate.out_features == 2 * down.in_features
        if isinstance(activation, str):
            halves = scalemm.is_gated(activation) and up is None
            if up is not None and not gates_halves(activation):
                raise ValueError(f"activation is {activation!r} but must gate one half by the other when up is given")
        self.num_experts = gate.weight.shape[0]
        shapes = {
            "down": (down, (self.num_experts, gate.in_features, gate.out_features // (2 if halves else 1))),
            "up": (up, gate.weight.shape),
        }
        for name, (layer, shape) in shapes.items():
            if layer is not None:
                check_choice(f"{name}.activation", layer.activation, (None,))
                if layer.weight.shape != shape:
                    raise ValueError(f"{name} has shape {layer.weight.shape} but must have shape {shape}")
        self.gate, self.up, self.down = gate, up, down
        vars(self)["activation"] = activation  # Never as a child: a model holds its activation under another name.
        for part in () if prepack else (gate, up, down):
            if part is not None:
                part.prepack = False
        outer = activation if isinstance(activation, str) and up is None else None
        if outer != gate._outer_activation:
            gate._outer_activation = outer

    @property
    def arrangement(self) -> str:
        """The first rows: gate then up ("swiglu"), the two in turn ("swiglu_oss"), or up alone ("ungated")."""
        name = self._activation_name()
        if self.is_interleaved or (scalemm.is_gated(name) and not gates_halves(name)):
            return "swiglu_oss"
        return "ungated" if self.up is None and self.gate.weight.shape[1] == self.down.in_features else "swiglu"

    def _activation_name(self) -> str | None:
        """As `scalemm.moe` takes it; None for a function."""
        if self.activation is None:
            gate, up, _ = self._parts()
            name: str | None = gate.activation if up is None else "swiglu"
            return name
        return self.activation if isinstance(self.activation, str) else None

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
        activation: _Activation = "swiglu",
        prepack: bool = True,
    ) -> Self:
        """Quantises `gate_up` (E, 2 I, H), with rows in the order that `activation` reads, and `down` (E, H, I)."""

        def layer(weight: Tensor, bias: Tensor | None, activation: str | None = None) -> GroupedLinear:
            return GroupedLinear.from_float(
                weight, format, bias, input_format=input_format, activation=activation, prepack=prepack
            )

        check_rank("gate_up", gate_up, 3)
        block_rows = choose("format", format, FORMATS).block_rows or 1
        own = None if activation in ("swiglu", "swiglu_oss") else activation
        if callable(activation) or not gates_halves(activation) or gate_up.shape[1] // 2 % block_rows == 0:
            first = layer(gate_up, gate_up_bias, None if own else str(activation))
            return cls(first, layer(down, down_bias), activation=own)
        # Checkpoints keep the two projections apart, so no block of scales may lie across both.
        gate, up = gate_up.chunk(2, 1)
        gate_bias, up_bias = (None, None) if gate_up_bias is None else gate_up_bias.chunk(2, -1)
        first = layer(gate, gate_bias, None if own else "silu")
        return cls(first, layer(down, down_bias), layer(up, up_bias), activation=own)

    def forward(self, x: Tensor, indices: Tensor, weights: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
        """`x` is (..., H); `indices` and `weights` are (..., top_k). An index that names no expert adds nothing."""
        gate, up, down = self._parts()
        is_fused = self._is_fused(gate, up, down)
        is_usual = is_fused and out_dtype is None and not is_dynamo_compiling()
        if is_usual and (quick := self._shortcut(x, indices, weights, gate, up, down)) is not None:
            return quick
        indices = checked_indices(x, indices, weights)
        if not (is_fused and self._is_one_call(x, weights)):
            return self._in_steps(x, indices.long(), weights).to(out_dtype or x.dtype)
        dtype = out_dtype or x.dtype
        result: Tensor = scalemm.moe(
            gate._checked_input(x),
            gate._for_product(),
            down._for_product(),
            indices,
            weights if weights.dtype in FLOATS else weights.float(),
            up=None if up is None else up._for_product(),
            gate_up_bias=gate._bias(),
            up_bias=None if up is None else up._bias(),
            down_bias=down._bias(),
            activation=self._activation_name(),
            input_format=(gate.input_format, down.input_format),
            input_scales=(_one_scale(gate), _one_scale(down)),
            out_dtype=dtype if dtype in FLOATS else torch.float32,
        )
        return result if dtype in FLOATS else result.to(dtype)

    def _shortcut(self, x: Tensor, indices: Tensor, weights: Tensor, gate: Any, up: Any, down: Any) -> Tensor | None:
        """It declines all that `checked_indices` and `_is_one_call` would, so those can wait."""
        operands = gate._operand(), _NO_OPERAND if up is None else up._operand(), down._operand()
        if None in operands:
            return None
        biases = gate._bias(), None if up is None else up._bias(), down._bias()
        formats, scales = (gate.input_format, down.input_format), (_one_scale(gate), _one_scale(down))
        settings = self._activation_name(), formats, scales, False
        result: Tensor | None = layer_shortcut(x, operands, biases, (indices, weights, None, None), settings)
        return result

    def _parts(self) -> tuple[Any, Any, Any]:
        """A Module is slow to find its children by name."""
        return self._modules["gate"], self._modules.get("up"), self._modules["down"]

    def _is_fused(self, gate: Any, up: Any, down: Any) -> bool:
        """Whether `scalemm.moe` has all of this layer's steps."""
        if self.norm is not None or callable(self.activation) or not (_can_be_fused(gate) and _can_be_fused(down)):
            return False
        return up is None or (
            _can_be_fused(up)
            and up.input_format == gate.input_format
            and up._applied_scale() is gate._applied_scale() is None
        )

    def _is_one_call(self, x: Tensor, weights: Tensor) -> bool:
        """Whether `scalemm.moe` takes these arguments."""
        if torch.is_grad_enabled():
            for each in (x, weights, *[part._bias() for part in self._parts() if part is not None]):
                if each is not None and each.requires_grad:
                    return False
        return takes_counts(prod(x.shape[:-1]), weights.shape[-1], self.num_experts)

    def _in_steps(self, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        """The layer as grouped products with PyTorch's operations around them. The result is in float32."""
        is_routed = (indices >= 0) & (indices < self.num_experts)
        # Choices of no expert go last, past the rows of every group.
        chosen, order = indices.where(is_routed, self.num_experts).flatten().int().sort(stable=True)
        bounds = torch.arange(self.num_experts + 1, dtype=torch.int32, device=indices.device)
        m_indptr = torch.searchsorted(chosen, bounds, out_int32=True)
        rows = x.reshape(-1, x.shape[-1]).index_select(0, order // indices.shape[-1])
        by_expert = self.down(self._hidden(rows, m_indptr), m_indptr)
        if self.norm is not None:
            by_expert = self.norm(by_expert, chosen.clamp(max=self.num_experts - 1))
        # Unlike a scattered addition, this sums each token's terms in a fixed order.
        by_token = torch.empty_like(by_expert).index_copy_(0, order, by_expert).view(*indices.shape, x.shape[-1])
        return (by_token * weights.float().where(is_routed, 0).unsqueeze(-1)).sum(-2)

    def _hidden(self, rows: Tensor, m_indptr: Tensor) -> Tensor:
        gate: Tensor = self.gate(rows, m_indptr)
        up = None if self.up is None else self.up(rows, m_indptr)
        if self.activation is None:
            return gate if up is None else gate * up
        sums = gate if up is None else torch.cat((gate, up), -1)
        return activate(self.activation, sums) if isinstance(self.activation, str) else self.activation(sums)


def _can_be_fused(part: GroupedLinear) -> bool:
    """False if something expects the part itself to be called, or if each expert scales or orders its own inputs."""
    if type(part) is not GroupedLinear or part._forward_hooks or part._forward_pre_hooks or "_hf_hook" in part.__dict__:
        return False
    if part._buffers["k_order"] is not None:
        return False
    scale = part._applied_scale()
    return scale is None or scale.numel() == 1 or FORMATS[str(part.input_format)].has_global_scale


def _one_scale(part: GroupedLinear) -> Tensor | None:
    """A product has one global scale, and the largest clips no expert's inputs."""
    scale = part._applied_scale()
    return scale if scale is None or scale.numel() == 1 else scale.amax()


class BatchedExperts(Experts):
    """Llama 4's experts. Each is given every token: weighted if the token chose it, and zero if not."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        batches = x.view(self.num_experts, -1, x.shape[-1])
        experts = torch.arange(self.num_experts, device=x.device).view(-1, 1, 1)
        # A row of zeros would give zeros, so the weights of an idle expert need not be read.
        indices = experts.where((batches != 0).any(-1, keepdim=True), -1)
        return super().forward(batches, indices, torch.ones_like(indices)).view(-1, x.shape[-1])


def checked_indices(x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """As int32 or int64, since comparisons wrap around in narrower types, and are missing in unsigned ones."""
    dtype, shape = indices.dtype, indices.shape
    is_integer = not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)
    if not is_integer or not shape or shape != weights.shape or shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"indices is {indices.dtype} {tuple(indices.shape)} and weights is {tuple(weights.shape)}, but they "
            f"must be an integer and a weight for each choice of each token of x {tuple(x.shape)}"
        )
    return indices if indices.dtype in (torch.int32, torch.int64) else indices.long()

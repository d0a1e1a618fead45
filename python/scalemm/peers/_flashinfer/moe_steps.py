"""A layer of experts as grouped products among PyTorch's operations, for activations that no kernel applies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import IntEnum
from importlib import import_module
from math import inf
from typing import Any, NamedTuple

from scalemm._arrays import DType, Tensor
from scalemm._checks import check_choice
from scalemm._forms import Gemm


class ActivationType(IntEnum):
    Gelu = 0
    Relu = 1
    Silu = 2
    Swiglu = 3
    Geglu = 4
    SwigluBias = 5
    Relu2 = 6
    SwigluStep = 7
    GegluTanh = 8
    Identity = 9
    Situ = 10
    ClampedRelu2 = 12


def _silu(x: Tensor) -> Tensor:
    return import_module("torch").nn.functional.silu(x)


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return import_module("torch").nn.functional.gelu(x, approximate=approximate)


def _swiglu(up: Tensor, gate: Tensor, swiglu_alpha: Any = 1, swiglu_beta: Any = 0, swiglu_limit: Any = inf) -> Tensor:
    gate = gate.clamp(max=swiglu_limit)
    return gate * (gate * swiglu_alpha).sigmoid() * (up.clamp(-swiglu_limit, swiglu_limit) + swiglu_beta)


def _swiglu_step(up: Tensor, gate: Tensor, swiglu_limit: Any = 7) -> Tensor:
    return _silu(gate).clamp(max=swiglu_limit) * up.clamp(-swiglu_limit, swiglu_limit)


def _situ(up: Tensor, gate: Tensor, situ_beta: Any = 4, situ_linear_beta: Any = 25) -> Tensor:
    return situ_beta * (gate / situ_beta).tanh() * gate.sigmoid() * situ_linear_beta * (up / situ_linear_beta).tanh()


def _clamped_relu2(x: Tensor, clamped_relu2_limit: Tensor = None) -> Tensor:
    if clamped_relu2_limit is None:
        raise ValueError("clamped_relu2_limit is None but ClampedRelu2 needs it")
    return (clamped_relu2_limit * (x.relu() / clamped_relu2_limit).tanh()).square()


_SWIGLU_SETTINGS = ("swiglu_alpha", "swiglu_beta", "swiglu_limit")
# The function, the parts of a row that it takes (two are up, then gate), and its settings.
ACTIVATIONS: dict[ActivationType, tuple[Callable[..., Tensor], int, tuple[str, ...]]] = {
    ActivationType.Gelu: (_gelu, 1, ()),
    ActivationType.Relu: (lambda x: x.relu(), 1, ()),
    ActivationType.Silu: (_silu, 1, ()),
    ActivationType.Relu2: (lambda x: x.relu().square(), 1, ()),
    ActivationType.Identity: (lambda x: x, 1, ()),
    ActivationType.ClampedRelu2: (_clamped_relu2, 1, ("clamped_relu2_limit",)),
    ActivationType.Swiglu: (lambda up, gate: _silu(gate) * up, 2, ()),
    ActivationType.Geglu: (lambda up, gate: _gelu(gate) * up, 2, ()),
    ActivationType.GegluTanh: (lambda up, gate: _gelu(gate, "tanh") * up, 2, ()),
    ActivationType.SwigluBias: (_swiglu, 2, _SWIGLU_SETTINGS),
    ActivationType.SwigluStep: (_swiglu_step, 2, ("swiglu_limit",)),
    ActivationType.Situ: (_situ, 2, ("situ_beta", "situ_linear_beta")),
}


class Projection(NamedTuple):
    """`alpha * (encoded(factor * rows) @ weights.T) + bias`, with one alpha and factor or one for each expert."""

    form: Gemm
    format: str | None
    weights: Tensor
    bias: Tensor | None
    scales: Tensor = None
    alpha: Tensor = None
    factor: Tensor = None


def run_in_steps(
    tokens: tuple[Tensor, Tensor | None],
    indices: Tensor,
    weights: Tensor | None,
    projections: Sequence[Projection],
    activation: Callable[..., Tensor],
    settings: dict[str, Tensor],
    encode: Callable[[Tensor], tuple[Tensor, Tensor | None]] | None,
    dtype: DType,
) -> Tensor:
    """The layer itself, in f32, for tokens with linear scales or none. An index that names no expert adds nothing."""
    torch = import_module("torch")
    experts = len(projections[0].weights)
    is_routed = (indices >= 0) & (indices < experts)
    chosen, order = indices.where(is_routed, experts).flatten().sort(stable=True)
    m_indptr = torch.searchsorted(chosen, torch.arange(experts + 1, device=chosen.device), out_int32=True)

    def of_each_row(name: str, values: Tensor) -> Tensor:
        check_choice(f"the size of {name}", values.numel(), (1, experts))
        return values.reshape(-1).expand(experts)[chosen.clamp(max=experts - 1), None]

    def gathered(part: Tensor) -> Tensor:
        plain = part.view(torch.uint8) if part.itemsize == 1 else part
        return plain.index_select(0, order // indices.shape[1]).view(part.dtype)

    def project(by: Projection, rows: Tensor, scales: Tensor | None = None) -> Tensor:
        if encode is not None and rows.itemsize > 1:
            rows, scales = encode(rows if by.factor is None else rows * of_each_row("a quant scale", by.factor))
        return by.form.run(None, dtype, rows, by.weights, scales, by.scales, m_indptr, by.alpha, by.bias)

    hidden = project(projections[0], *(gathered(part) for part in tokens if part is not None)).float()
    hidden = activation(hidden, **{name: of_each_row(name, values) for name, values in settings.items()})
    by_expert = project(projections[1], hidden.to(dtype))
    # Unlike a scattered addition, this sums each token's terms in a fixed order.
    terms = torch.empty_like(by_expert).index_copy_(0, order, by_expert).unflatten(0, indices.shape)
    return (terms * (is_routed if weights is None else weights.where(is_routed, 0)).float()[..., None]).sum(1)

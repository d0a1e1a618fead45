"""FlashInfer's layer of experts in the terms of `scalemm.moe`."""

from __future__ import annotations

from typing import Any

from scalemm._arrays import Tensor, dtype_name
from scalemm._formats import FORMATS, TILE_ROWS
from scalemm._moe import moe, takes_counts
from scalemm._quantized import Quantized
from scalemm.peers._flashinfer.layouts import block_scale_deinterleave, block_scale_interleave
from scalemm.peers._flashinfer.moe_steps import ACTIVATIONS, ActivationType, Projection
from scalemm.peers._flashinfer.quantizers import fp4_quantize

# Its name here, and the power of a factor that, applied to its last input, multiplies its result by that factor.
_FUSED = {
    ActivationType.Gelu: ("gelu", None),
    ActivationType.Silu: ("silu", None),
    ActivationType.Relu: ("relu", 1),
    ActivationType.Relu2: ("relu2", 0.5),
    ActivationType.Identity: (None, 1),
    ActivationType.Swiglu: ("swiglu", 1),
    ActivationType.Geglu: ("geglu", 1),
    ActivationType.GegluTanh: ("geglu_tanh", 1),
}


def _is_for_each_expert(factor: Tensor | None) -> bool:
    return factor is not None and factor.numel() > 1


def is_one_call(kind: ActivationType, indices: Tensor, first: Projection, second: Projection) -> bool:
    tokens, top_k = indices.shape
    if not takes_counts(tokens * (top_k if _is_for_each_expert(first.factor) else 1), top_k, len(first.weights)):
        return False
    return kind in _FUSED and not (_FUSED[kind][1] is None and _is_for_each_expert(second.factor))


def _halves(both: Projection) -> list[Projection]:
    """Views of the up rows and the gate rows. Scales are copied only if the halves meet inside a tile or a block."""
    (experts, rows, columns), format, scales = both.weights.shape, both.format or "", both.scales
    if scales is None:
        halves = [None, None]
    elif rows % (2 * TILE_ROWS) == 0:
        halves = scales.tensor_split(2, 1)
    elif (spec := FORMATS[format]).has_tiled_scales:
        grid = spec.scale_grid(rows, columns * spec.elements_per_byte)
        linear = block_scale_deinterleave(scales, (experts, *grid))
        halves = [block_scale_interleave(half) for half in linear.tensor_split(2, 1)]
    else:
        both, halves = both._replace(format="fp8_1x128"), scales.repeat_interleave(128, 1)[:, :rows].tensor_split(2, 1)
    biases = (None, None) if both.bias is None else both.bias.tensor_split(2, -1)
    parts = zip(both.weights.tensor_split(2, 1), biases, halves, strict=True)
    return [both._replace(weights=weights, bias=bias, scales=half) for weights, bias, half in parts]


def _weight(of: Projection) -> Any:
    if of.format is None:
        return of.weights
    return Quantized(of.format, of.weights, *((of.alpha,) if of.scales is None else (of.scales, of.alpha)))


def run_in_one_call(
    format: str | None,
    x: Tensor,
    x_tiles: Tensor | None,
    indices: Tensor,
    weights: Tensor,
    first: Projection,
    second: Projection,
    kind: ActivationType,
    out: Tensor,
) -> Tensor:
    """`format` is that to which tokens and hidden values are quantised. `x` may be in it already."""
    if _is_for_each_expert(first.factor):  # Then each choice quantises its token anew, and so stands for a token.
        rows = x[:, None] * first.factor[indices.clamp(0, len(first.factor) - 1), None]
        terms = out.new_empty(indices.numel(), out.shape[1], dtype=rows.dtype)
        routes, first = (indices.reshape(-1, 1), weights.reshape(-1, 1)), first._replace(factor=None)
        run_in_one_call(format, rows.flatten(0, 1), None, *routes, first, second, kind, terms)
        return out.copy_(terms.unflatten(0, indices.shape).sum(1))

    (activation, power), dtype, hidden_scale = _FUSED[kind], dtype_name(out.dtype), None
    last, *gate = _halves(first) if ACTIVATIONS[kind][1] == 2 else [first]
    if _is_for_each_expert(second.factor):  # The layer takes one scale for all, so the first product applies these.
        factor = second.factor if power == 1 else second.factor**power
        last = last._replace(alpha=last.alpha * factor, bias=None if last.bias is None else last.bias * factor[:, None])
        hidden_scale, dtype = factor.new_ones(1), "float32" if dtype == "float16" else dtype  # f16 lacks the range.
    elif second.factor is not None:  # The second alpha undoes the factor, which the hidden values' scale now does.
        hidden_scale, second = second.factor.reciprocal(), second._replace(alpha=second.alpha * second.factor)

    if format == "nvfp4" and x.itemsize > 1:
        x, x_tiles = fp4_quantize(x, first.factor, nvfp4_4over6=None)
    if format is not None and x.itemsize == 1:
        x = Quantized(format, x, second.alpha.new_ones(1) if x_tiles is None else x_tiles, None, dtype)
    settings: dict[str, Any] = {"up": _weight(last), "up_bias": last.bias} if gate else {}
    settings |= {"activation": activation, "input_format": format, "input_scales": (None, hidden_scale), "out": out}
    first = gate[0] if gate else last
    return moe(
        x, _weight(first), _weight(second), indices, weights, gate_up_bias=first.bias, down_bias=second.bias, **settings
    )

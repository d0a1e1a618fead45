"""Whole layers of experts, from a router's choices to their weighted sum, and the layers that vLLM runs on Hopper.

The exact result is that of unquantised tokens and hidden values, so the tolerance is the size of their rounding.
"""

import json
from functools import lru_cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import scalemm
from scalemm import nn

from .operands import BF16, Weight, product, randn, weight
from .peers import humming_layer
from .problem import Prepared, Problem


class Mixture(NamedTuple):
    gate_up: Weight
    down: Weight
    input_format: str | None
    activation: str
    indices: torch.Tensor
    weights: torch.Tensor


def ours(m: Mixture) -> Prepared:
    """The layer packs its weights once, as the peers' do."""
    gate_up, down = (scalemm.pack_weight(w.data, w.scales, format=w.format) for w in (m.gate_up, m.down))
    layer = nn.Experts(
        nn.GroupedLinear(gate_up, input_format=m.input_format, activation=m.activation),
        nn.GroupedLinear(down, input_format=m.input_format),
    )
    return lambda x, layer: layer(x, m.indices, m.weights), (layer,)


# How Humming pairs the columns, and its activation as CUDA C++.
HUMMING_GATES = {
    "swiglu": ("binary_split", "a / (1.0f + __expf(-a)) * b"),
    "swiglu_oss": (
        "binary_interleaved",
        "fminf(a, 7.0f) / (1.0f + __expf(-1.702f * fminf(a, 7.0f))) * (fminf(fmaxf(b, -7.0f), 7.0f) + 1.0f)",
    ),
}


def _humming_layers(m: Mixture, kind: str) -> tuple[tuple[Any, ...], tuple[dict[str, str], ...]]:
    pairs = [humming_layer(w, m.input_format, kind, m.indices.numel()) for w in (m.gate_up, m.down)]
    return tuple(layer for layer, _ in pairs), tuple(settings for _, settings in pairs)


def _humming_down(m: Mixture, sums: torch.Tensor, down: Any, **settings: Any) -> torch.Tensor:
    """One launch activates and quantises. The result has a row for each choice of each token."""
    from humming.forward import may_process_input

    pairing, formula = HUMMING_GATES[m.activation]
    hidden, *scales = may_process_input(down.humming_config, sums, activation_type=pairing, activation_impl=formula)
    scale = next((each for each in scales if each is not None), None)
    return down(hidden, input_scale=scale, **settings).view(*m.indices.shape, -1)


def humming_indexed(m: Mixture) -> Prepared:
    """vLLM's default for Humming, whose products gather their own rows."""
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
    from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum

    layers, settings = _humming_layers(m, "indexed")
    heights = [json.loads(each["tuning_config"])["block_shape"][0] for each in settings]

    def aligned(height: int) -> dict[str, Any]:
        rows, experts, count = moe_align_block_size(m.indices, height, len(m.down.data), ignore_invalid_experts=True)
        return {
            "sorted_ids": rows,
            "expert_ids": experts,
            "num_tokens_padded": count,
            "valid_shape_m": m.indices.numel(),
        }

    def run(x: torch.Tensor, gate_up: Any, down: Any) -> torch.Tensor:
        routes = {height: aligned(height) for height in set(heights)}
        sums = gate_up(x, top_k=m.indices.shape[1], **routes[heights[0]], **settings[0])
        return moe_fused_mul_sum(_humming_down(m, sums, down, **routes[heights[1]], **settings[1]), m.weights)

    return run, layers


def humming_permuted(m: Mixture) -> Prepared:
    """vLLM's other way, which first copies the rows into the experts' order."""
    from vllm.model_executor.layers.fused_moe.moe_permute_unpermute import moe_permute, moe_unpermute

    layers, settings = _humming_layers(m, "grouped_contiguous")

    def run(x: torch.Tensor, gate_up: Any, down: Any) -> torch.Tensor:
        rows, _, offsets, places, _ = moe_permute(x, None, m.indices, len(m.down.data))
        groups = {"expert_layout": offsets, "valid_shape_m": m.indices.numel()}
        results = _humming_down(m, gate_up(rows, **groups, **settings[0]), down, **groups, **settings[1])
        moe_unpermute(out := torch.empty_like(x), results, m.weights, places, offsets)
        return out

    return run, layers


def vllm_triton(m: Mixture) -> Prepared:
    """Block-scaled FP8, with the tilings that vLLM ships for the card."""
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    def run(x: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor, *scales: torch.Tensor) -> torch.Tensor:
        blocks = fp8_w8a8_moe_quant_config(*scales, block_shape=[128, 128])
        return fused_experts(x, gate_up, down, m.weights, m.indices, quant_config=blocks)

    return run, (m.gate_up.data, m.down.data, m.gate_up.scales, m.down.scales)


def triton_kernels(m: Mixture) -> Prepared:
    """The MXFP4 layer that came with gpt-oss."""
    from vllm.model_executor.layers.fused_moe.config import mxfp4_w4a16_moe_quant_config
    from vllm.model_executor.layers.fused_moe.experts import gpt_oss_triton_kernels_moe as kernels
    from vllm.model_executor.layers.quantization.utils.mxfp4_utils import _swizzle_mxfp4

    matmul = import_module("triton_kernels.matmul_ogs")  # The imports above make vLLM's copy answer to this name.

    def swizzled(w: Weight) -> tuple[Any, Any]:
        data, flex, scales = _swizzle_mxfp4(w.data, w.scales.view(torch.uint8))
        return data, matmul.PrecisionConfig(weight_scale=scales, flex_ctx=matmul.FlexCtx(rhs_data=flex))

    def run(x: torch.Tensor, gate_up: tuple[Any, Any], down: tuple[Any, Any]) -> torch.Tensor:
        routes = kernels.make_routing_data(m.indices, m.weights, len(m.down.data))
        precisions = mxfp4_w4a16_moe_quant_config(gate_up[1], down[1])
        operands = torch.empty_like(x), x, gate_up[0], down[0]
        return kernels.triton_kernel_fused_experts(*operands, *routes, m.indices.shape[1], quant_config=precisions)

    return run, (swizzled(m.gate_up), swizzled(m.down))


PEERS = {
    "humming": humming_indexed,
    "humming-grouped": humming_permuted,
    "vllm-triton": vllm_triton,
    "triton-kernels": triton_kernels,
}


def exact(m: Mixture, x: torch.Tensor) -> torch.Tensor:
    result = torch.zeros_like(x, dtype=torch.float64)
    for expert in m.indices.unique().tolist():
        tokens, slots = (m.indices == expert).nonzero(as_tuple=True)
        sums = product(x[tokens], m.gate_up.values[expert])
        if m.activation == "swiglu":
            hidden = F.silu(sums.chunk(2, -1)[0]) * sums.chunk(2, -1)[1]
        else:
            gate = sums[:, 0::2].clamp(max=7)
            hidden = gate * (1.702 * gate).sigmoid() * (sums[:, 1::2].clamp(-7, 7) + 1)
        result[tokens] += m.weights[tokens, slots, None] * product(hidden, m.down.values[expert])
    return result


@lru_cache(maxsize=1)
def _stacks(format: str, experts: int, hidden: int, width: int) -> tuple[Weight, Weight]:
    return weight(format, experts, 2 * width, hidden), weight(format, experts, hidden, width)


def layer(formats: tuple[str, str | None], activation: str, peers: tuple[str, ...], *shape: int) -> Problem:
    """`formats` are those of the weights and of the inputs. A router favours some experts, as trained ones do."""
    experts, top_k, hidden, width, tokens = shape
    stacks = _stacks(formats[0], experts, hidden, width)
    torch.manual_seed(tokens)
    x = randn(tokens, hidden, dtype=BF16)
    scores, indices = (randn(tokens, experts) + 0.3 * randn(experts)).topk(top_k)
    m = Mixture(*stacks, formats[1], activation, indices.int(), scores.softmax(-1))
    read = x.nbytes + sum(stack.nbytes for stack in stacks) * len(indices.unique()) / experts
    p = Problem(6 * indices.numel() * hidden * width, read, x.nbytes, exact(m, x), 5.5e-2 if formats[1] else 6e-3)
    p.add_layer("scalemm", partial(ours, m), x)
    for name in peers:
        p.add_layer(f"peer:{name}", partial(PEERS[name], m), x)
    return p

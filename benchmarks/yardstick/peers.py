"""The kernels that serving engines run on Hopper, called as vLLM calls them, on the same weights as scalemm.

Each function imports its library, so it raises ModuleNotFoundError where that is absent. It prepares the weight, and
returns a function of (activations, state...) with that state.
"""

import json
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from .operands import BF16, Weight
from .problem import Prepared

HUMMING_WEIGHTS = {
    "fp8_128x128": {"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128},
    "fp8_row": {"dtype": "float8e4m3"},
    "nvfp4": {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3"},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "int4_1x128": {"dtype": "uint4", "group_size": 128},
    "int4_1x32": {"dtype": "uint4", "group_size": 32},
}
HUMMING_INPUTS = {None: {}, "fp8_row": {"dtype": "float8e4m3"}, "fp8_1x128": {"dtype": "float8e4m3", "group_size": 128}}


def humming_layer(w: Weight, input_format: str | None, kind: str, rows: int) -> tuple[Any, dict[str, str]]:
    """A layer, and the settings that name its default kernel for this many rows, so that it compiles no other."""
    from humming.config import GemmType
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    *groups, n, k = w.values.shape
    configs = dict(HUMMING_WEIGHTS[w.format]), dict(HUMMING_INPUTS[input_format])
    layer = HummingLayer(n, k, *configs, 256 if n % 128 else 1, 128, *groups, torch_dtype=BF16).cuda()
    layer.weight.data.copy_(w.data.view(torch.int32))
    layer.weight_scale.data.copy_(w.scales)
    layer.transform()
    ranges = get_heuristics_config(layer.humming_config, gemm_type=GemmType(kind))
    chosen = next(config for low, high, config in ranges if low < rows <= high)
    return layer, {"compute_config": json.dumps({"gemm_type": kind}), "tuning_config": json.dumps(chosen)}


def humming_linear(w: Weight, input_format: str | None, rows: int) -> Prepared:
    layer, settings = humming_layer(w, input_format, "dense", rows)
    return lambda x, layer: layer(x, **settings), (layer,)


def humming_grouped(w: Weight, m_indptr: torch.Tensor, rows: int) -> Prepared:
    (layer, settings), offsets = humming_layer(w, None, "grouped_contiguous", rows), m_indptr.long()
    return lambda x, layer: layer(x, expert_layout=offsets, valid_shape_m=rows, **settings), (layer,)


def machete_linear(w: Weight) -> Prepared:
    from vllm import _custom_ops as ops
    from vllm.scalar_type import scalar_types

    kind, group = scalar_types.uint4b8, w.values.shape[1] // w.scales.shape[1]
    data = ops.machete_prepack_B(w.data.view(torch.int32).T, BF16, kind, BF16)
    return lambda x, q, s: ops.machete_mm(x, q, kind, None, s, b_group_size=group), (data, w.scales.T.contiguous())


def marlin_linear(w: Weight) -> Prepared:
    return _marlin_int4(w) if w.format.startswith("int4") else _marlin_fp4(w)


def _marlin_int4(w: Weight) -> Prepared:
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.quantization.utils import marlin_utils as marlin
    from vllm.scalar_type import scalar_types

    (n, k), absent = w.values.shape, w.data.new_empty(0, dtype=torch.int32)
    data = ops.gptq_marlin_repack(w.data.view(torch.int32).T.contiguous(), absent, k, n, 4)
    scales = marlin.marlin_permute_scales(w.scales.T.contiguous(), k, n, k // w.scales.shape[1])
    rest = absent, absent, absent, marlin.marlin_make_workspace_new(w.data.device), scalar_types.uint4b8, n, k, True
    return lambda x, *weight: marlin.apply_gptq_marlin_linear(x, *weight, *rest), (data, scales)


def _marlin_fp4(w: Weight) -> Prepared:
    from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4 as marlin

    n, k = w.values.shape
    layer = SimpleNamespace(
        weight=w.data, weight_scale=w.scales, output_size_per_partition=n, input_size_per_partition=k, params_dtype=BF16
    )
    if w.format == "nvfp4":
        layer.weight_global_scale = torch.ones((), device="cuda")
    marlin.prepare_fp4_layer_for_marlin(layer)
    rest = getattr(layer, "weight_global_scale", None), layer.workspace, n, k
    return lambda x, *weight: marlin.apply_fp4_marlin_linear(x, *weight, *rest), (layer.weight, layer.weight_scale)


def _quantize_1x128(x: torch.Tensor, aligned: bool) -> tuple[torch.Tensor, torch.Tensor]:
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

    return per_token_group_quant_fp8(x, 128, column_major_scales=True, tma_aligned_scales=aligned, use_ue8m0=False)


def cutlass_linear(w: Weight, input_format: str | None) -> Prepared:
    """vLLM's quantiser, then its CUTLASS kernel."""
    from vllm import _custom_ops as ops

    def run(x: torch.Tensor, data: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        by_row = input_format == "fp8_row"
        q, s = ops.scaled_fp8_quant(x, use_per_token_if_dynamic=True) if by_row else _quantize_1x128(x, False)
        return ops.cutlass_scaled_mm(q, data.T, s, scales.T, BF16)

    return run, (w.data, w.scales.float())


@cache
def deep_gemm() -> ModuleType:
    """DeepGEMM, or else the copy inside vLLM, with dependent launch on."""
    module = import_module("deep_gemm" if find_spec("deep_gemm") else "vllm.third_party.deep_gemm")
    module.set_pdl(True)
    return module


def deepgemm_linear(w: Weight) -> Prepared:
    """vLLM's quantiser, then DeepGEMM."""
    library = deep_gemm()

    def run(x: torch.Tensor, *weight: torch.Tensor) -> torch.Tensor:
        out = x.new_empty(len(x), len(weight[0]))
        library.fp8_gemm_nt(_quantize_1x128(x, True), weight, out)
        return out

    return run, (w.data, w.scales)

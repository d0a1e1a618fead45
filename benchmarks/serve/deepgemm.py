"""Fills DeepGEMM's cache on many cores. Stock vLLM would wait for nvcc once for each kernel, for minutes in all."""

import torch

from .cases import Load

BLOCK = 128
Shape = tuple[int, int, int]


def shapes(configs: list[dict], loads: list[Load]) -> list[Shape]:
    """M, N and K of the dense products in block FP8, with the largest M first, as an engine meets them."""
    weights = set()
    for config in configs:
        if "weight_block_size" in config.get("quantization_config", {}):
            hidden, queries = config["hidden_size"], config["num_attention_heads"] * config["head_dim"]
            weights |= {(queries + 2 * config["num_key_value_heads"] * config["head_dim"], hidden), (hidden, queries)}
            if inner := config.get("intermediate_size"):
                weights |= {(2 * inner, hidden), (hidden, inner)}
            if experts := config.get("num_experts"):
                weights.add((experts, hidden))
    rows = {load.requests * load.prompt for load in loads} | {load.requests for load in loads if load.steps > 1}
    return [(m, n, k) for m in sorted(rows, reverse=True) for n, k in sorted(weights)]


def compile_kernels(some: list[Shape]) -> None:
    """If this fails or misses a shape, an engine only takes longer to start."""
    from vllm.utils import deep_gemm

    if not deep_gemm.is_deep_gemm_supported():
        return
    with torch.device("cuda"):
        for m, n, k in some:
            a, b = (torch.empty(rows, k, dtype=torch.float8_e4m3fn) for rows in (m, n))
            a_scales = torch.empty(k // BLOCK, m + -m % 4).T[:m]  # Columns are aligned for TMA, as in an engine.
            b_scales = torch.empty(-(-n // BLOCK), k // BLOCK)
            deep_gemm.fp8_gemm_nt((a, a_scales), (b, b_scales), torch.empty(m, n, dtype=torch.bfloat16))
    torch.cuda.synchronize()

"""Writes a model of `cases.py` as a checkpoint, with random weights that are the same in every block."""

import json
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

import scalemm
from scalemm.nn import Plain, family_of

SPREAD = 0.02
GLOBAL_SCALE = 1e-4
"""Writers of NVFP4 give one to all the projections that engines fuse."""


def _projections(config: dict) -> dict[str, tuple[int, int]]:
    """The shapes of one block's quantised layers."""
    hidden = config["hidden_size"]
    queries, keys = (config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value"))
    attention = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}
    shapes = {f"self_attn.{name}_proj": shape for name, shape in attention.items()}
    owners, inner = ["mlp"], config.get("intermediate_size")
    if experts := config.get("num_experts"):
        owners, inner = [f"mlp.experts.{expert}" for expert in range(experts)], config["moe_intermediate_size"]
        shapes["mlp.gate"] = experts, hidden
    mlp = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    return shapes | {f"{owner}.{name}_proj": shape for owner in owners for name, shape in mlp.items()}


def _block(config: dict, random: Callable[[tuple[int, int]], Tensor]) -> dict[str, Tensor]:
    family = family_of(config["quantization_config"])

    @cache
    def quantized(shape: tuple[int, int], format: str) -> Plain:
        scale = GLOBAL_SCALE if scalemm.FORMATS[format].has_global_scale else None
        return Plain.of(scalemm.quantize(random(shape), format, scale=scale))

    norms = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), config["hidden_size"])
    if config["model_type"] == "qwen3_moe":
        norms |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), config["head_dim"])
    tensors = {f"{name}.weight": torch.ones(size, dtype=torch.bfloat16) for name, size in norms.items()}
    for name, shape in _projections(config).items():
        scheme = family.scheme(name)
        tensors |= family.encode(name, quantized(shape, scheme.format), scheme)
    return {name: part.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, part in tensors.items()}


def write(config: dict, folder: Path) -> None:
    generator = torch.Generator("cuda" if torch.cuda.is_available() else "cpu").manual_seed(0)

    def random(shape: tuple[int, int]) -> Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device=generator.device).normal_(0, SPREAD, generator=generator)

    block, words = _block(config, random), (config["vocab_size"], config["hidden_size"])
    for index in range(config["num_hidden_layers"]):
        tensors = {f"model.layers.{index}.{name}": part for name, part in block.items()}
        save_file(tensors, folder / f"block-{index:03}.safetensors")
    ends = {name: random(words).cpu() for name in ("model.embed_tokens.weight", "lm_head.weight")}
    save_file(ends | {"model.norm.weight": torch.ones(words[1], dtype=torch.bfloat16)}, folder / "ends.safetensors")
    (folder / "config.json").write_text(json.dumps(config))

"""The models and the loads. Their names are the keys of results files."""

from typing import NamedTuple


class Load(NamedTuple):
    requests: int
    prompt: int
    """The tokens in each request."""
    steps: int
    """The tokens that each request generates. The first step reads the prompts."""


LOADS = {f"decode-{requests}": Load(requests, 8, 64) for requests in (1, 16, 128)} | {"prefill": Load(4, 2048, 1)}
ENGINES = ("stock", "scalemm")

_EVERY_MODEL = {
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
    "torch_dtype": "bfloat16",
    "num_attention_heads": 32,
    "head_dim": 128,
}
# Llama 3 8B's blocks.
_LLAMA = _EVERY_MODEL | {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 32}
_LLAMA |= {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
# Half of Qwen3-30B-A3B's.
_QWEN3 = _EVERY_MODEL | {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_hidden_layers": 24}
_QWEN3 |= {"hidden_size": 2048, "num_key_value_heads": 4}
_QWEN3 |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}


def _compressed_tensors(layout: str, inputs: dict | None = None, **weights: object) -> dict:
    weights["symmetric"] = True
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs and weights | inputs}
    settings = {"format": f"{layout}-quantized", "config_groups": {"all": group}, "ignore": ["lm_head"]}
    return {"quantization_config": {"quant_method": "compressed-tensors", **settings}}


_BLOCK_FP8 = {
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}
}
_ROW_FP8 = _compressed_tensors(
    "float", {"strategy": "token", "dynamic": True}, type="float", num_bits=8, strategy="channel"
)
_NVFP4 = _compressed_tensors("nvfp4-pack", type="float", num_bits=4, strategy="tensor_group", group_size=16)
_INT4 = _compressed_tensors("pack", type="int", num_bits=4, strategy="group", group_size=128)

MODELS = {
    "llama-fp8-block": _LLAMA | _BLOCK_FP8,
    "llama-fp8-row": _LLAMA | _ROW_FP8,
    "llama-nvfp4": _LLAMA | _NVFP4,
    "llama-int4": _LLAMA | _INT4,
    "qwen3-moe-fp8": _QWEN3 | _BLOCK_FP8,
}
"""The config.json of each."""

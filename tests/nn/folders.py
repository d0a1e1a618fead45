"""Tiny models of several architectures, and the files of checkpoints."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from scalemm import nn

from .models import BF16, VOCABULARY

_SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": VOCABULARY}
_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# Every token goes to every expert, so that a rounding cannot change the routing.
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
_LATENT = {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_rope_head_dim": 64, "qk_nope_head_dim": 64, "v_head_dim": 64}
_DEEPSEEK = {**_EXPERTS, **_LATENT, "n_routed_experts": 2, "first_k_dense_replace": 0, "n_group": 1, "topk_group": 1}
_SETTINGS = {
    "deepseek_v3": _DEEPSEEK | {"num_nextn_predict_layers": 1},
    "gpt_oss": {**_EXPERTS, "num_local_experts": 2, "layer_types": ["full_attention"]},
    "granitemoe": {**_EXPERTS, "num_local_experts": 2, "intermediate_size": 96},
    "hrm_text": {"num_layers_per_stack": 1, "H_cycles": 1, "L_cycles": 1, "use_cache": False},
    "llama4_text": {**_EXPERTS, "num_local_experts": 2, "intermediate_size_mlp": 128},
    "mixtral": {**_EXPERTS, "num_local_experts": 2},
    "qwen3_moe": {**_EXPERTS, "num_experts": 2},
}
_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}


def tiny(kind, device="cpu", **changes):
    transformers = pytest.importorskip("transformers", minversion="5")
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    settings = _SIZES | _HEADS | _TOKENS | _SETTINGS.get(kind, {}) | changes
    if kind == "gemma3":
        settings = {"text_config": settings, "vision_config": _VISION | {"image_size": 16}, "mm_tokens_per_image": 1}
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=BF16)
    for name, parameter in model.named_parameters():
        parameter.normal_(1.0 if "norm" in name else 0.0, 0.02 + 0.06 * torch.rand(()).item())
    return model.to(device).eval()


def loaded(folder, device="cpu", **options):
    """As the manual has it."""
    import transformers

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    return nn.load_checkpoint(model, folder, device=device, progress=False, **options)


def tensors_in(folder):
    return {name: each.clone() for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}


def config_in(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def write(folder, tensors, config):
    folder.mkdir(exist_ok=True)
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_close(actual, expected, share):
    error = (actual.float().cpu() - expected.float().cpu()).norm() / expected.float().norm().cpu()
    assert error <= share, f"off by {error:.1%}"

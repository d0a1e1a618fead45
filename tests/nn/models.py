"""Small models and layers with random weights, and ways to compare them."""

import pytest
import torch

import scalemm
from scalemm import nn

BF16, F32 = torch.bfloat16, torch.float32
FORMATS = ["fp8", "fp8_row", "fp8_1x128", "fp8_128x128", "mxfp8", "mxfp4", "nvfp4"]
VOCABULARY = 64
_MIXTURES = {
    "llama": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "layer_types": ["full_attention"]},
}


def normal(device, *shape, dtype=BF16):
    return torch.randn(shape).to(device, dtype)


def language_model(kind, device="cpu", **changes):
    transformers = pytest.importorskip("transformers", minversion="5")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": VOCABULARY}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
    config = transformers.AutoConfig.for_model(kind, **sizes | heads | _MIXTURES[kind] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=BF16, experts_implementation="eager")
    for name, parameter in model.named_parameters():
        parameter.normal_(1.0 if "norm" in name else 0.0, 0.1)
    return model.to(device).eval()


def logits(model):
    return model(torch.arange(24, device=model.device)[None]).logits


def mlp(device="cpu"):
    """Its sizes leave partial blocks in the FP8 formats."""
    layers = [torch.nn.Linear(160, 192), torch.nn.LayerNorm(192), torch.nn.Linear(192, 24, bias=False)]
    layers[1].weight.normal_()
    return torch.nn.Sequential(*layers).to(device, BF16)


def experts(device, format, inner=128, activation="swiglu", **settings):
    gate_up, down = normal(device, 4, 2 * inner, 128) / 8, normal(device, 4, 128, inner) / 8
    biases = normal(device, 4, 2 * inner), normal(device, 4, 128)
    return nn.Experts.from_float(gate_up, down, format, *biases, activation=activation, **settings)


def routed(device, tokens):
    """The arguments of `experts`."""
    weights, indices = torch.randn(tokens, 4).softmax(-1).topk(2)
    return normal(device, tokens, 128), indices.to(device), weights.to(device)


def gradients(function, *inputs):
    """Those of each input that has one, for a loss that weighs every element of the result differently."""
    inputs = [each.clone().requires_grad_(each.is_floating_point()) for each in inputs]
    with torch.enable_grad():
        out = function(*inputs)
        upstream = torch.arange(out.numel(), device=out.device).sin().view(out.shape).bfloat16().to(out.dtype)
        return torch.autograd.grad(out, [each for each in inputs if each.requires_grad], upstream)


def values(layer):
    return scalemm.dequantize(layer.weight, F32)


def snapshot(module):
    """Compares equal only if the modules' kinds and every bit of their state do."""
    state = {
        name: (tensor.dtype, tensor.shape, tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes())
        for name, tensor in module.state_dict().items()
    }
    return repr(module), state


def assert_near(actual, expected, share):
    """Each row's error is under `share` of that row's norm, for results that were rounded on the way."""
    assert actual.shape == expected.shape
    errors, norms = (actual.double() - expected.double()).norm(dim=-1), expected.double().norm(dim=-1)
    assert (errors <= share * norms).all(), f"a row is off by {(errors / norms).max():.3%}"

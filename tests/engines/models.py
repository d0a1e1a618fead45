"""Tiny models with random weights, quantised in every way, and what transformers computes with the same values."""

import copy
import json
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file

import scalemm
from scalemm import nn

VOCABULARY = 256
PROMPT = [(37 * position + 5) % VOCABULARY for position in range(12)]
# Every token takes every expert, as a near tie in the router would let rounding choose another.
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 384, "norm_topk_prob": True}
_KINDS = {
    "llama": {},
    "qwen2": {},
    "phi3": {"pad_token_id": 0, "eos_token_id": 1},
    "qwen2_moe": _EXPERTS | {"shared_expert_intermediate_size": 384},
    "qwen3_moe": _EXPERTS,
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 4, "layer_types": ["full_attention"]},
}

BF16_INPUTS, FP8_INPUTS = 0.02, 0.08
"""The limits on `distance`. A wrong scale or shard gives 0.3 or more."""

# The formats of a layer's weights and inputs in the checkpoint, and of the inputs in an engine.
EVERY_FORMAT = [
    ("fp8", "fp8", "fp8_row"),
    ("fp8_row", "fp8_row", "fp8_row"),
    ("fp8_128x128", "fp8_1x128", "fp8_1x128"),
    ("mxfp8", "mxfp8", "bfloat16"),
    ("mxfp4", None, "bfloat16"),
    ("int4_1x128", None, "bfloat16"),
    ("int8_row", "int8_row", "int8_row"),
    ("nvfp4", None, "bfloat16"),
]


class Served(NamedTuple):
    tokens: list[int]
    """The prompt, and then the two tokens that were generated."""
    logprobs: torch.Tensor
    """Of every token, after each but the last of `tokens`. The last row comes from a step of decoding."""
    formats: set[tuple[str, str]]
    """Those of the input and the weight, in each product that scalemm ran."""
    products: int
    log: list[str]


def plain_model(kind, **changes):
    """Projections differ in magnitude, so that one's scale is wrong for the next. Two ranks split blocks of 128."""
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 1, "vocab_size": VOCABULARY}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 64, "tie_word_embeddings": False}
    config = transformers.AutoConfig.for_model(kind, **sizes | heads | _KINDS[kind] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, experts_implementation="eager")
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        spread = 0.02 if "k_proj" in name else 0.3 if "embed" in name else 0.05
        parameter.data.normal_(float("norm" in name), spread, generator=generator)
        if ".gate_proj." in name:
            parameter.data *= 0.6
        if name.endswith("experts.gate_up_proj"):
            parameter.data[:, : parameter.shape[1] // 2] *= 0.6
    return model.eval()


def give_each_its_own_scale(model, plain, folder):
    """In the model and in its checkpoint, as others write them. We have the projections that engines fuse share one."""
    family = nn.family_of(json.loads((folder / "config.json").read_text())["quantization_config"])
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear):
            own = nn.Linear.from_float(plain.get_submodule(name).weight, layer.format, layer.bias)
            own.input_scale = layer.input_scale
            model.set_submodule(name, own)
            tensors |= family.encode(name, nn.Plain.of(own), family.scheme(name))
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")


def calibrate(model):
    for layer in model.modules():
        if isinstance(layer, (nn.Linear, nn.GroupedLinear)):
            layer.input_scale = torch.full(layer.weight.shape[:-2] or (1,), 32 / 448)


def shuffle_columns(model):
    """Gives each matrix an activation order. As under GPTQ, those that read the same input have the same."""
    for layer in model.modules():
        if isinstance(layer, (nn.Linear, nn.GroupedLinear)):
            *stack, _, k = layer.weight.shape
            order = torch.randperm(k, generator=torch.Generator().manual_seed(k), dtype=torch.int32)
            layer.k_order = order.expand(*stack, k).contiguous()


def with_the_values_of(model, plain):
    """An unquantised float32 model, so that scalemm multiplies nothing in it."""
    twin = copy.deepcopy(plain).float()
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            twin.get_submodule(name).weight.data = scalemm.dequantize(layer.weight, torch.float32)
        elif isinstance(layer, nn.Experts):
            experts = twin.get_submodule(name)
            *first, down = (
                scalemm.dequantize(x.weight, torch.float32) for x in (layer.gate, layer.up, layer.down) if x
            )
            for parameter, values in ((experts.gate_up_proj, torch.cat(first, 1)), (experts.down_proj, down)):
                parameter.data = values.mT.contiguous() if experts.is_transposed else values
    return twin


def saved(folder, kind, formats, family=None, calibrated=False, share_scales=False, **changes):
    """Writes a checkpoint with one of `formats` in each block, and returns an unquantised model of its values."""
    plain = plain_model(kind, num_hidden_layers=len(formats), **changes)
    model = copy.deepcopy(plain)
    for block, (format, input_format, *_) in zip(model.model.layers, formats, strict=True):
        nn.quantize_model(block.mlp if kind == "gpt_oss" else block, format, input_format=input_format, progress=False)
    if calibrated:
        calibrate(model)
    nn.save_checkpoint(model, folder, family)
    if not share_scales:
        give_each_its_own_scale(model, plain, folder)
    return with_the_values_of(model, plain)


@torch.no_grad()
def logits(model, tokens=PROMPT):
    return model(torch.tensor([tokens], device=model.device)).logits[0].float().cpu()


def distance(found, expected):
    """Relative, and blind to a constant in each row, so that log-probabilities can be compared with logits."""
    found, expected = (each - each.mean(-1, keepdim=True) for each in (found, expected))
    return float((found - expected).norm() / expected.norm())


def check(served, reference, limit):
    found = distance(served.logprobs, logits(reference, served.tokens[:-1]))
    print("distance", found)
    assert found < limit


def with_quantised_outputs(folder, formats):
    """The first block's config asks for something that scalemm refuses, and that the engines' FP8 kernels ignore."""
    reference = saved(folder, "llama", formats, calibrated=True, share_scales=True)
    config = json.loads((folder / "config.json").read_text())
    group = config["quantization_config"]["config_groups"]["group_0"]
    group["output_activations"] = group["input_activations"]
    (folder / "config.json").write_text(json.dumps(config))
    return reference

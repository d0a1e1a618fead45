"""A tiny checkpoint in the form of each much used quantised model, quantised here in plain PyTorch."""

import json
import re
from functools import partial
from typing import NamedTuple

import pytest
import torch
from support.binding import Type
from support.formats import decode

from scalemm import nn

from .folders import assert_close, config_in, loaded, tensors_in, tiny, write
from .models import BF16, F32, logits, snapshot, values

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
E2M1 = decode(torch.arange(16, dtype=torch.uint8), Type.E2M1).float()
CALIBRATED = torch.tensor(0.25)


def in_blocks(weight, rows, columns):
    """(..., row blocks, rows, column blocks, columns), where a size of 0 spans its axis."""
    n, k = weight.shape[-2:]
    return weight.float().unflatten(-1, (-1, columns or k)).unflatten(-3, (-1, min(rows or n, n)))


def fp8(weight, rows=0, columns=0, dtype=F32, powers=False):
    """Its elements, scales and values."""
    blocks = in_blocks(torch.nn.functional.pad(weight, (0, 0, 0, -weight.shape[-2] % (rows or 1))), rows, columns)
    scales = blocks.abs().amax((-3, -1), keepdim=True) / 440
    scales = (scales.log2().ceil().exp2() if powers else scales).to(dtype)
    data = (blocks / scales.float()).to(E4M3)
    whole = [x.flatten(-2).flatten(-3, -2)[..., : weight.shape[-2], :] for x in (data, data.float() * scales.float())]
    return whole[0], scales.squeeze(-1).squeeze(-2), whole[1]


def fp4(weight, block, factor=1.0):
    blocks = weight.float().unflatten(-1, (-1, block))
    scales = blocks.abs().amax(-1, keepdim=True) / 6 / factor
    scales = scales.to(E4M3) if block == 16 else scales.log2().ceil().exp2().to(E8M0)
    codes = ((blocks / (scales.float() * factor))[..., None] - E2M1).abs().argmin(-1)
    real = (E2M1[codes] * scales.float() * factor).flatten(-2)
    codes = codes.flatten(-2).byte()
    return codes[..., 0::2] | codes[..., 1::2] << 4, scales.squeeze(-1), real


def block_fp8(name, weight, scale=".weight_scale_inv", **options):
    data, scales, real = fp8(weight, 128, 128, **options)
    return {f"{name}.weight": data, name + scale: scales}, real


def deepseek_v4(name, weight):
    if ".experts." not in name:
        return block_fp8(name, weight, ".scale", dtype=E8M0, powers=True)
    data, scales, real = fp4(weight, 32)
    return {f"{name}.weight": data.view(torch.int8), f"{name}.scale": scales}, real


def tensor_fp8(name, weight, scale="weight_scale", inputs="input_scale", dtype=F32):
    data, scales, real = fp8(weight, dtype=dtype)
    parts = {"weight": data, scale: scales.reshape(()), inputs: CALIBRATED.to(dtype, copy=True)}
    return {f"{name}.{part}": tensor for part, tensor in parts.items()}, real


def row_fp8(name, weight, dtype=BF16):
    data, scales, real = fp8(weight, 1, dtype=dtype)
    return {f"{name}.weight": data, f"{name}.weight_scale": scales}, real


def modelopt_nvfp4(name, weight):
    data, scales, real = fp4(weight, 16, 2**-12)
    parts = {"weight": data, "weight_scale": scales, "weight_scale_2": torch.tensor(2**-12)}
    # Calibration reaches neither the first expert nor, here, the keys.
    inputs = {} if "k_proj" in name else {"input_scale": CALIBRATED * (torch.inf if ".experts.0." in name else 1)}
    return {f"{name}.{part}": tensor for part, tensor in (parts | inputs).items()}, real


def modelopt_mixed(name, weight):
    return (modelopt_nvfp4 if ".experts." in name else tensor_fp8)(name, weight)


def modelopt_llama4(name, weight, bits=8):
    """Its stacks have K first, and one scale for all of their experts."""
    if weight.ndim == 2:
        return (tensor_fp8 if bits == 8 else modelopt_nvfp4)(name, weight)
    if bits == 8:
        data, scale, real = fp8(weight.flatten(0, 1))
        parts = {"": data.view(weight.shape), "_weight_scale": scale.reshape(())}
        real = real.view(weight.shape)
    else:
        data, scales, real = (each.mT for each in fp4(weight.mT, 16, 2**-12))
        parts = {"": data, "_weight_scale": scales, "_weight_scale_2": torch.tensor(2**-12)}
    return {name + part: x for part, x in (parts | {"_input_scale": CALIBRATED.clone()}).items()}, real


def gpt_oss(name, weight):
    if weight.ndim == 2:
        return {f"{name}.weight": weight}, weight
    data, scales, real = fp4(weight.mT, 32)
    return {f"{name}_blocks": data.unflatten(-1, (-1, 16)), f"{name}_scales": scales.view(torch.uint8)}, real.mT


BLOCKS = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [128, 128]}
STATIC = {"quant_method": "fp8", "activation_scheme": "static"}
ROWS = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True, "dynamic": False, "actorder": None}
FP8_DYNAMIC = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": ROWS | {"observer": "minmax"},
            "input_activations": ROWS | {"strategy": "token", "dynamic": True},
        }
    },
    "ignore": ["lm_head", "re:vision_tower.*", "re:multi_modal_projector.*"],
}
MODELOPT = {"kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
NVFP4 = MODELOPT | {"quant_algo": "NVFP4", "group_size": 16}
MIXED = MODELOPT | {
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {
        "model.layers.0.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16},
        **{f"model.layers.0.self_attn.{part}_proj": {"quant_algo": "FP8"} for part in "qkvo"},
    },
}


class Form(NamedTuple):
    architecture: str
    quantize: object
    settings: dict
    formats: set
    """The format and input format of its layers once they are loaded."""
    place: str = "quantization_config"


IN_BLOCKS, IN_POWERS = {("fp8_128x128", "fp8_1x128")}, {("fp8_128x128", "fp8_1x128_pow2")}
UE8M0 = BLOCKS | {"scale_fmt": "ue8m0"}
FORMS = {
    "DeepSeek-V3, Kimi-K2": Form("deepseek_v3", block_fp8, BLOCKS, IN_BLOCKS),
    "DeepSeek-V3.1": Form("deepseek_v3", partial(block_fp8, powers=True), UE8M0, IN_POWERS),
    "DeepSeek-V4's tensors": Form(
        "deepseek_v3", deepseek_v4, UE8M0 | {"expert_dtype": "fp4"}, {*IN_POWERS, ("mxfp4", "fp8_1x128_pow2")}
    ),
    "Qwen3 FP8": Form("qwen3_moe", partial(block_fp8, dtype=BF16), BLOCKS, IN_BLOCKS),
    "MiniMax-M2's settings": Form("mixtral", block_fp8, BLOCKS | {"fmt": "float8_e4m3fn"}, IN_BLOCKS),
    "AutoFP8's Mixtral": Form("mixtral", tensor_fp8, STATIC | {"ignored_layers": ["lm_head"]}, {("fp8", "fp8")}),
    "Ministral-3": Form(
        "mistral",
        partial(tensor_fp8, scale="weight_scale_inv", inputs="activation_scale", dtype=BF16),
        STATIC | {"weight_block_size": None},
        {("fp8", "fp8")},
    ),
    "Meta's Llama-3.1 FP8": Form(
        "llama", partial(row_fp8, dtype=F32), {"quant_method": "fbgemm_fp8"}, {("fp8_row", None)}
    ),
    "Llama FP8-dynamic": Form("llama", row_fp8, FP8_DYNAMIC, {("fp8_row", "fp8_row")}, "compression_config"),
    "Gemma-3 FP8-dynamic": Form("gemma3", row_fp8, FP8_DYNAMIC, {("fp8_row", "fp8_row")}, "text_config"),
    "NVIDIA's Llama-3.1 FP8": Form("llama", tensor_fp8, MODELOPT | {"quant_algo": "FP8"}, {("fp8", "fp8")}, "side"),
    "ModelOpt 0.29's config": Form(
        "llama", tensor_fp8, {"quant_algo": "FP8", "kv_cache_scheme": "FP8"}, {("fp8", "fp8")}
    ),
    "NVIDIA's Qwen3 NVFP4": Form("qwen3_moe", modelopt_nvfp4, NVFP4, {("nvfp4", None)}, "side"),
    "NVIDIA's mixed precision": Form("qwen3_moe", modelopt_mixed, MIXED, {("nvfp4", None), ("fp8", "fp8")}, "side"),
    "NVIDIA's Llama-4 FP8": Form("llama4_text", modelopt_llama4, MODELOPT | {"quant_algo": "FP8"}, {("fp8", "fp8")}),
    "NVIDIA's Llama-4 FP4": Form("llama4_text", partial(modelopt_llama4, bits=4), NVFP4, {("nvfp4", None)}),
    "gpt-oss": Form("gpt_oss", gpt_oss, {"quant_method": "mxfp4"}, {("mxfp4", None)}),
}


def publish(folder, form):
    """Returns the model with the values of the quantised weights, as transformers reads them."""
    model = tiny(form.architecture)
    model.save_pretrained(folder / "original")
    stored, real, config = {}, tensors_in(folder / "original"), config_in(folder / "original")
    for name, tensor in real.items():
        if re.search(r"(proj\w*|\.w[123])(\.weight)?$", name) and not re.search("vision|bias|modal", name):
            parts, real[name] = form.quantize(name.removesuffix(".weight"), tensor)
            stored |= parts
        else:
            stored[name] = tensor
    reference = type(model).from_pretrained(write(folder / "real", real, config), dtype=BF16)
    if form.place == "text_config":
        config["text_config"]["quantization_config"] = form.settings
    elif form.place != "side":
        config[form.place] = form.settings
    write(folder / "published", stored, config)
    if form.place == "side":
        (folder / "published" / "hf_quant_config.json").write_text(json.dumps({"quantization": form.settings}))
    return reference


@pytest.mark.parametrize("name", FORMS)
def test_it_loads_as_it_is_and_is_saved_again(device, name, tmp_path):
    form = FORMS[name]
    reference, model = publish(tmp_path, form), loaded(tmp_path / "published", device)
    layers = [layer for layer in model.modules() if isinstance(layer, (nn.Linear, nn.GroupedLinear))]
    assert {(layer.format, layer.input_format) for layer in layers} == form.formats
    for part, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            assert torch.equal(values(layer).to("cpu", BF16), reference.get_submodule(part).weight), part
    # FP8 inputs move each product by about 2.6%.
    assert_close(logits(model), logits(reference), 0.1 if any(layer.input_format for layer in layers) else 0.02)

    nn.save_checkpoint(model, tmp_path / "again")
    assert torch.equal(logits(loaded(tmp_path / "again", device)), logits(model))


def test_a_cache_scheme_that_is_only_a_name_is_saved_as_a_scheme(tmp_path):
    publish(tmp_path, FORMS["ModelOpt 0.29's config"])
    loaded(tmp_path / "published").save_pretrained(tmp_path / "again")
    assert config_in(tmp_path / "again")["quantization_config"]["kv_cache_scheme"]["num_bits"] == 8


@pytest.mark.parametrize(
    ("fields", "format"),
    [
        ({"strategy": "block", "block_structure": "128x128"}, "fp8_128x128"),
        ({"strategy": "CHANNEL", "type": "FLOAT"}, "fp8_row"),
        ({}, "fp8"),
        ({"strategy": None, "group_size": -1}, "fp8_row"),
        ({"group_size": 128}, "fp8_1x128"),
    ],
)
def test_the_other_spellings_that_compressed_tensors_takes(fields, format):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float"} | fields}
    assert nn.family_of(FP8_DYNAMIC | {"config_groups": {"group_0": group}}).scheme("a").format == format


def test_a_saved_config_promises_only_scales_that_are_there(tmp_path):
    publish(tmp_path, FORMS["NVIDIA's Qwen3 NVFP4"])
    loaded(tmp_path / "published").save_pretrained(tmp_path / "again")
    stored = tensors_in(tmp_path / "again")
    assert config_in(tmp_path / "again")["quantization_config"]["quant_algo"] == "NVFP4"
    scales = [stored[name.replace("weight_scale_2", "input_scale")] for name in stored if name.endswith("_scale_2")]
    assert scales == [CALIBRATED] * 10


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(("hidden", "inner"), [(256, 128), (128, 128), (128, 256)])
@pytest.mark.parametrize("block", [128, 0], ids=["Qwen3-VL", "Mistral-Small-4"])
def test_stacked_experts_in_either_orientation(device, block, hidden, inner, is_transposed, tmp_path):
    tensors, real = {}, []
    for name, shape in {"gate_up_proj": (3, 2 * inner, hidden), "down_proj": (3, hidden, inner)}.items():
        data, scales, weight = fp8(torch.randn(shape) * torch.rand(3, 1, 1), block, block)
        parts = {"": data, "_scale_inv": scales}
        tensors |= {f"experts.{name}{end}": x.mT if is_transposed else x for end, x in parts.items()}
        tensors |= {} if block else {f"experts.{name}_activation_scale": torch.rand(3)}
        real.append(weight)
    write(tmp_path, tensors, {"quantization_config": BLOCKS if block else STATIC})
    experts = nn.Checkpoint(tmp_path).experts("experts", device)
    assert torch.equal(values(experts.gate).cpu(), real[0])
    assert torch.equal(values(experts.down).cpu(), real[1])
    model = torch.nn.ModuleDict({"experts": nn.Experts.from_float(*real, "mxfp4").to(device)})
    assert snapshot(nn.load_checkpoint(model, tmp_path, progress=False)["experts"]) == snapshot(experts)


def test_layers_for_further_tokens_are_kept(tmp_path):
    publish(tmp_path, FORMS["DeepSeek-V3, Kimi-K2"])
    stored = tensors_in(tmp_path / "published")
    stored |= {name.replace("layers.0.", "layers.1."): x.clone() for name, x in stored.items() if "layers.0." in name}
    model = loaded(write(tmp_path / "published", stored, config_in(tmp_path / "published")))
    model.save_pretrained(tmp_path / "published")
    again = tensors_in(tmp_path / "published")
    assert again.keys() == stored.keys()
    assert all(torch.equal(again[name].float(), stored[name].float()) for name in stored)
    assert (
        "model.layers.1.mlp.gate" in config_in(tmp_path / "published")["quantization_config"]["modules_to_not_convert"]
    )


def test_kimis_integer_experts(tmp_path):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": True}
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    settings["config_groups"] = {"group_0": {"targets": ["Linear"], "weights": weights}}
    tensors = {"a.weight_packed": torch.full((4, 4), 0x76543210).int(), "a.weight_scale": torch.ones(4, 1)}
    write(tmp_path, tensors, {"text_config": {"quantization_config": settings}})
    assert torch.equal(nn.Checkpoint(tmp_path).linear("a").weight.float(), torch.arange(-8.0, 0).repeat(4, 4))


def test_a_weight_that_no_layer_of_ours_can_hold_gives_its_values(tmp_path):
    tensors, real = block_fp8("table", torch.randn(200, 128))
    model = torch.nn.ModuleDict({"table": torch.nn.Embedding(200, 128)})
    nn.load_checkpoint(model, write(tmp_path, tensors, {"quantization_config": BLOCKS}), progress=False)
    assert torch.equal(model["table"].weight, real)


def test_a_family_decodes_tensors_with_no_files(device):
    family = nn.family_of(NVFP4)
    assert family.scheme("gate") == nn.Scheme("nvfp4", None, calibrated=True)
    made = [modelopt_nvfp4("x", torch.randn(32, 64) / 8) for _ in range(2)]
    parts = [{name[2:]: tensor.to(device) for name, tensor in tensors.items()} for tensors, _ in made]
    whole = nn.join_rows(*(family.decode("gate", each) for each in parts))
    share = whole.rows(16, 48).columns(32, 64).pack(nn.Linear)
    assert torch.equal(values(share).cpu(), torch.cat([real for _, real in made])[16:48, 32:])
    assert nn.join_rows(whole, whole._replace(global_scale=2 * whole.global_scale)) is None
    with pytest.raises(ValueError, match=r"gate\.pre_quant_scale has no place"):
        family.decode("gate", parts[0] | {"pre_quant_scale": torch.ones(64)})


@pytest.mark.parametrize("scale", [0.004, 0.0, torch.inf, None])
def test_a_calibrated_fp8_scale_is_applied_and_a_useless_one_is_found_on_each_call(device, scale, tmp_path):
    tensors, real = tensor_fp8("layer", torch.randn(16, 128))
    del tensors["layer.input_scale"]
    tensors |= {} if scale is None else {"layer.input_scale": torch.tensor(scale)}
    layer = nn.Checkpoint(write(tmp_path, tensors, {"quantization_config": STATIC})).linear("layer", device)
    x = 4 * torch.randn(8, 128).to(BF16)
    limit = 448 * scale if scale == 0.004 else torch.inf
    assert_close(layer(x.to(device)), x.float().clamp(-limit, limit) @ real.T, 0.04)

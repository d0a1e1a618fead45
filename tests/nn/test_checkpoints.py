"""Each family's tensors, written here from its published layout, and round trips of whole models."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.binding import Type
from support.formats import decode

from scalemm import nn

from .models import BF16, FORMATS, language_model, logits, mlp, snapshot, values

E4M3 = torch.float8_e4m3fn
DEEPSEEK_CONFIG = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
MODELOPT_CONFIG = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16, "exclude_modules": []}


def fp4(*shape):
    data = torch.randint(256, shape, dtype=torch.uint8)
    return data, decode(torch.stack([data & 15, data >> 4], -1).flatten(-2), Type.E2M1).float()


def deepseek_weight(n, k, scale_dtype=torch.float32):
    data, scales = torch.randn(n, k).to(E4M3), (torch.rand(-(-n // 128), -(-k // 128)) + 0.1).to(scale_dtype)
    spread = scales.float().repeat_interleave(128, 0).repeat_interleave(128, 1)[:n, :k]
    return {"weight": data, "weight_scale_inv": scales}, data.float() * spread


def modelopt_weight(n, k):
    (data, elements), scales, factor = fp4(n, k // 2), (torch.rand(n, k // 16) * 448).to(E4M3), torch.rand(()) / 100
    tensors = {"weight": data, "weight_scale": scales, "weight_scale_2": factor, "input_scale": torch.tensor(0.01)}
    return tensors, elements * scales.float().repeat_interleave(16, 1) * factor


WEIGHTS = {
    "deepseek": deepseek_weight,
    "qwen": lambda n, k: deepseek_weight(n, k, BF16),
    "modelopt": modelopt_weight,
}


def write(folder, family, shapes):
    """Returns the tensors, and the real weight of each layer."""
    made = {layer: WEIGHTS[family](*shape) for layer, shape in shapes.items()}
    tensors = {f"{layer}.{name}": tensor for layer, (parts, _) in made.items() for name, tensor in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    if family == "modelopt":
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": MODELOPT_CONFIG}))
    else:
        (folder / "config.json").write_text(json.dumps({"quantization_config": DEEPSEEK_CONFIG}))
    return tensors, {layer: weight for layer, (_, weight) in made.items()}


def assert_values(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, rtol=2**-22, atol=0)


def assert_saved_as(tensors, layers, folder, family):
    nn.save_checkpoint(torch.nn.ModuleDict(layers), folder, family)
    saved = load_file(folder / "model.safetensors")
    assert saved.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert saved[name].dtype == (torch.float32 if name.endswith("_inv") else tensor.dtype)
        assert torch.equal(saved[name].float(), tensor.float()), name


@pytest.mark.parametrize("family", WEIGHTS)
@pytest.mark.parametrize("inner", [128, 160])
def test_a_family_is_read_and_written(device, family, inner, tmp_path):
    shapes = {"gate_proj": (inner, 144), "up_proj": (inner, 144), "down_proj": (144, inner)}
    names = {f"experts.{number}.{name}": shape for number in range(3) for name, shape in shapes.items()}
    tensors, real = write(tmp_path, family, {"dense": (200, 144), **names})
    checkpoint = nn.Checkpoint(tmp_path)
    dense, experts = checkpoint.linear("dense", device), checkpoint.experts("experts", device)
    assert_values(values(dense), real["dense"])
    assert dense.input_format == experts.down.input_format == (None if family == "modelopt" else "fp8_1x128")

    # Global scales that differ, or a block that would lie across both projections, keep the two apart.
    assert (experts.up is None) == (family != "modelopt" and inner == 128)
    gate, up = values(experts.gate).chunk(2, 1) if experts.up is None else (values(experts.gate), values(experts.up))
    for name, stack in zip(shapes, (gate, up, values(experts.down)), strict=True):
        assert_values(stack, torch.stack([real[f"experts.{number}.{name}"] for number in range(3)]))
    layers = {"dense": dense, "experts": experts}
    assert_saved_as(tensors, layers, tmp_path / "again", family.replace("qwen", "deepseek"))


@pytest.mark.parametrize("original_names", [False, True])
def test_gpt_oss_is_read_and_written(device, original_names, tmp_path):
    hub, original, real = {}, {}, []
    for hub_name, original_name, n, k in (("gate_up_proj", "mlp1", 192, 64), ("down_proj", "mlp2", 64, 96)):
        (blocks, elements), scales = fp4(3, n, k // 32, 16), torch.randint(118, 130, (3, n, k // 32), dtype=torch.uint8)
        real.append((elements * torch.exp2(scales[..., None] - 127.0)).flatten(-2))
        bias = torch.randn(3, n).to(BF16)
        hub |= {f"mlp.{hub_name}_{end}": x for end, x in (("blocks", blocks), ("scales", scales), ("bias", bias))}
        endings = (("weight.blocks", blocks), ("weight.scales", scales), ("bias", bias))
        original |= {f"mlp.{original_name}_{end}": x for end, x in endings}
    save_file(original if original_names else hub, tmp_path / "experts.safetensors")
    experts = nn.Checkpoint(tmp_path / "experts.safetensors").experts("mlp", device)
    assert experts.gate.activation == "swiglu_oss"
    assert_values(values(experts.gate), real[0])
    assert_values(values(experts.down), real[1])
    assert_saved_as(hub, {"mlp": experts}, tmp_path / "again", "gpt-oss")


@pytest.mark.parametrize(
    ("kind", "family", "format", "input_format", "changes"),
    [
        *(("qwen3_moe", "compressed-tensors", format, None, {}) for format in FORMATS),
        *(("llama", "compressed-tensors", "mxfp4", format, {}) for format in FORMATS if format != "fp8_128x128"),
        ("qwen3_moe", "deepseek", "fp8_128x128", "fp8_1x128", {"moe_intermediate_size": 96}),
        ("qwen3_moe", "modelopt", "nvfp4", None, {"tie_word_embeddings": True, "attention_bias": True}),
        ("gpt_oss", "gpt-oss", "mxfp4", None, {}),
    ],
    ids=str,
)
def test_a_model_comes_back_the_same(device, kind, family, format, input_format, changes, tmp_path):
    model, other = (language_model(kind, device, **changes) for _ in range(2))
    skip = ["lm_head", "self_attn"] if family == "gpt-oss" else ["lm_head"]
    nn.save_checkpoint(nn.quantize_model(model, format, input_format=input_format, skip=skip), tmp_path, family)
    assert nn.load_checkpoint(other, tmp_path) is other
    assert snapshot(other) == snapshot(model)
    assert torch.equal(logits(other), logits(model))
    assert type(model.config).from_pretrained(tmp_path).hidden_size == model.config.hidden_size


def test_a_model_on_the_meta_device_is_filled_and_stays_tied(device, tmp_path):
    def build():
        model = torch.nn.ModuleDict({"table": torch.nn.Embedding(8, 32), "mlp": mlp(torch.get_default_device())})
        model["norm"], model["lm_head"] = torch.nn.BatchNorm1d(4), torch.nn.Linear(32, 8, bias=False)
        model["lm_head"].weight = model["table"].weight
        return model

    model = nn.quantize_model(build(), "mxfp4")
    nn.save_checkpoint(model, tmp_path)
    with torch.device("meta"):
        empty = build()
    nn.load_checkpoint(empty, tmp_path, device=device)
    assert snapshot(empty) == snapshot(model)
    assert {tensor.device.type for tensor in empty.state_dict().values()} == {device}
    assert empty["lm_head"].weight is empty["table"].weight


def test_tensors_can_be_renamed_and_left_out(tmp_path):
    first, spare = mlp(), mlp()
    nn.save_checkpoint(nn.quantize_model(torch.nn.ModuleDict({"old": first, "spare": spare}), "fp8"), tmp_path)
    model = nn.load_checkpoint(mlp(), tmp_path, rename=lambda name: name[4:] if name.startswith("old.") else None)
    assert snapshot(model) == snapshot(first)


def test_a_quantised_model_takes_another_format_and_owns_its_tensors(tmp_path):
    saved = nn.quantize_model(mlp(), "mxfp8")
    nn.save_checkpoint(saved, tmp_path)
    model = nn.load_checkpoint(nn.quantize_model(mlp(), "nvfp4"), tmp_path)
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.write(bytes((tmp_path / "model.safetensors").stat().st_size))
    assert snapshot(model) == snapshot(saved)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor(encoding, tmp_path):
    _, real = write(tmp_path, "deepseek", {"dense": (8, 16)})
    config = json.dumps({"quantization_config": DEEPSEEK_CONFIG}, indent=2)
    (tmp_path / "config.json").write_text(config, encoding, newline="\r\n")
    assert_values(values(nn.Checkpoint(tmp_path).linear("dense")), real["dense"])

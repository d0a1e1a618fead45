"""A refused checkpoint leaves the model as it was, and a failed save leaves the folder as it was."""

import json
import os
import resource
from functools import reduce
from operator import getitem

import pytest
import torch
from safetensors.torch import load_file, save_file

from scalemm import nn
from scalemm.nn._checkpoints.families.family import check_finite

from .models import experts, language_model, mlp, snapshot


def saved(folder, family="compressed-tensors"):
    format = "fp8_128x128" if family == "deepseek" else "nvfp4"
    nn.save_checkpoint(nn.quantize_model(mlp(), format), folder, family)


def assert_refused(folder, message, model=None, error=ValueError):
    model = model or mlp()
    before = snapshot(model)
    with pytest.raises(error, match=message):
        nn.load_checkpoint(model, folder)
    assert snapshot(model) == before


def change_tensor(folder, name, change):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    tensor = tensors.pop(name, None)
    save_file(tensors | ({name: change(tensor).contiguous()} if change else {}), folder / "model.safetensors")


# All but the last layer's tensors are in order, so each fault is found after other layers have been read.
@pytest.mark.parametrize(
    ("family", "name", "change", "message"),
    [
        ("compressed-tensors", "2.weight_scale", None, "is missing"),
        ("compressed-tensors", "2.weight_global_scale", None, "is missing"),
        ("compressed-tensors", "2.weight_packed", None, "is missing"),
        ("compressed-tensors", "2.weight_packed", lambda x: x[:-1], r"has shape \(23, 96\) but must .* \(24, 96\)"),
        (
            "compressed-tensors",
            "2.weight_scale",
            lambda x: x.view(torch.uint8).T.view(x.dtype),
            r"has shape \(12, 24\)",
        ),
        ("compressed-tensors", "2.weight_scale", lambda x: x.float(), "is torch.float32 but must be"),
        ("compressed-tensors", "2.weight_scale", lambda x: (x.float() * torch.nan).to(x.dtype), "holds NaN"),
        ("compressed-tensors", "2.weight_global_scale", lambda x: 0 * x, "is 0.0 but must be finite and positive"),
        ("compressed-tensors", "2.weight_zero_point", lambda _: torch.zeros(1), "has no place in a layer of nvfp4"),
        ("modelopt", "2.weight_scale_2", None, "is missing"),
        ("modelopt", "2.weight_scale_2", lambda x: x.expand(2), r"has shape \(2,\)"),
        ("modelopt", "2.bias", lambda _: torch.zeros(24), "has no place in the model"),
        ("deepseek", "2.weight_scale_inv", None, "is missing"),
        ("deepseek", "2.weight_scale_inv", lambda x: x / 0, "holds NaN or infinity"),
        ("deepseek", "2.weight", lambda x: x.view(torch.int8), "is torch.int8 but must be"),
        ("deepseek", "0.bias", None, "is missing"),
        ("deepseek", "1.bias", None, "is missing"),
        ("deepseek", "1.bias", lambda x: x[:1], r"has shape \(1,\) but must have shape \(192,\)"),
    ],
)
def test_a_bad_tensor_is_named(family, name, change, message, tmp_path):
    saved(tmp_path, family)
    change_tensor(tmp_path, name, change)
    assert_refused(tmp_path, f"{name} {message}")


@pytest.mark.parametrize(
    "dtype", [torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.uint8, torch.bfloat16, torch.float16, torch.float32]
)
def test_one_scale_that_is_not_finite_is_found_among_many(dtype, device):
    carrier = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[dtype.itemsize]
    high_bytes = torch.arange(256) << 8 * (dtype.itemsize - 1)
    codes = torch.cat([high_bytes | low << 8 * dtype.itemsize >> 16 for low in (0, 0x80, 0xFF)]).unique().to(carrier)
    are_finite = codes.view(torch.float8_e8m0fnu if dtype == torch.uint8 else dtype).float().isfinite()
    assert 0 < are_finite.sum() < len(codes)
    check_finite("scales", codes[are_finite].to(device).view(dtype))
    for place, code in enumerate(codes[~are_finite]):
        scales = codes[are_finite].clone()
        scales[-37 * place % len(scales) - 1] = code
        with pytest.raises(ValueError, match="scales holds NaN or infinity"):
            check_finite("scales", scales.to(device).view(dtype))


@pytest.mark.parametrize(
    ("family", "path", "value", "message"),
    [
        ("deepseek", "quant_method", "hqq", "quant_method is 'hqq'"),
        ("deepseek", "quant_method", "mxfp4", "for gpt-oss's experts alone"),
        ("deepseek", "weight_block_size", [64, 64], r"weight_block_size is \[64, 64\]"),
        ("deepseek", "activation_scheme", "static", "activation_scheme is 'static'"),
        ("modelopt", "quant_algo", "W4A16_AWQ", "quant_algo is 'W4A16_AWQ'"),
        ("modelopt", "group_size", 32, "group_size is 32"),
        ("compressed-tensors", "config_groups", {}, "none of config_groups"),
        ("compressed-tensors", "config_groups", [], "malformed"),
        ("compressed-tensors", "config_groups.group_0", {}, "lacks 'weights'"),
        ("compressed-tensors", "config_groups.group_0.format", "marlin-24", "format is 'marlin-24'"),
        ("compressed-tensors", "config_groups.group_0.weights.group_size", 64, "'group_size': 64.* no format"),
        ("compressed-tensors", "config_groups.group_0.weights.symmetric", False, "symmetric is False"),
        ("compressed-tensors", "transform_config", {"config_groups": {"u": {}}}, "applies no transforms"),
        ("compressed-tensors", "sparsity_config", {"format": "sparse-bitmask"}, "'sparse-bitmask'"),
    ],
)
def test_an_unknown_config_is_refused_with_a_tensors_name(family, path, value, message, tmp_path):
    saved(tmp_path, family)
    config = json.loads((tmp_path / "config.json").read_text())
    *parents, key = ["quantization_config", *path.split(".")]
    reduce(getitem, parents, config)[key] = value
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_refused(tmp_path, rf"cannot load 0\.weight.*{message}")


def test_a_missing_expert_is_named(tmp_path):
    nn.save_checkpoint(nn.quantize_model(language_model("qwen3_moe"), "fp8_row"), tmp_path)
    name = "model.layers.0.mlp.experts.3.up_proj.weight_scale"
    change_tensor(tmp_path, name, None)
    assert_refused(tmp_path, f"{name} is missing", language_model("qwen3_moe"))


def test_weights_that_only_the_model_ties_are_refused(tmp_path):
    nn.save_checkpoint(nn.quantize_model(language_model("llama"), "fp8"), tmp_path)
    assert_refused(tmp_path, "lm_head.weight differ", language_model("llama", tie_word_embeddings=True))


def test_damaged_and_absent_files(tmp_path):
    saved(tmp_path)
    weights, config = tmp_path / "model.safetensors", tmp_path / "config.json"
    config.write_text(config.read_text()[:-9])
    assert_refused(tmp_path, r"config\.json is not valid JSON")
    config.unlink()
    assert_refused(tmp_path, r"0\.weight: it is quantised, but no config\.json")
    weights.write_bytes(weights.read_bytes()[:-9])
    assert_refused(tmp_path, r"model\.safetensors is not a whole safetensors file")
    weights.unlink()
    assert_refused(tmp_path, "holds no safetensors file", error=FileNotFoundError)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"0.bias": "part-1.safetensors"}}')
    assert_refused(tmp_path, r"part-1\.safetensors", error=FileNotFoundError)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("make", "family", "message"),
    [
        (mlp, "compressed-tensors", "no quantised layer"),
        (lambda: nn.quantize_model(mlp(), "fp8"), "gguf", "family is 'gguf'"),
        (lambda: nn.quantize_model(mlp(), "fp8"), "deepseek", "the format of 0 is 'fp8'"),
        (lambda: nn.quantize_model(mlp(), "nvfp4", input_format="fp8"), "modelopt", "the input_format of 0 is 'fp8'"),
        (lambda: nn.quantize_model(mlp(), "mxfp4"), "gpt-oss", "0 is quantised, but .* holds only experts"),
        (lambda: nn.quantize_model(mlp(), "fp8").to("meta"), "compressed-tensors", "on the meta device"),
        (lambda: torch.nn.Sequential(experts("cpu", "nvfp4", 96, "swiglu_oss")), "modelopt", "only family 'gpt-oss'"),
    ],
)
def test_a_model_that_the_family_cannot_hold_is_not_saved(make, family, message, tmp_path):
    saved(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=message):
        nn.save_checkpoint(make(), tmp_path, family)
    assert contents(tmp_path) == before


def test_a_file_is_not_saved_over(tmp_path):
    with pytest.raises(ValueError, match="must be a folder"):
        saved(tmp_path / "model.safetensors")
    assert not contents(tmp_path)


def test_running_out_of_space_loses_nothing(tmp_path):
    saved(tmp_path)
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    model = nn.quantize_model(mlp(), "fp8")
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"cannot write .*model\.safetensors"):
            nn.save_checkpoint(model, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("old", "new"), [("modelopt", "deepseek"), ("deepseek", "modelopt")])
def test_an_interruption_between_the_files_loses_nothing(old, new, tmp_path, monkeypatch):
    saved(tmp_path, old)
    before, replace = contents(tmp_path), os.replace

    def replace_all_but_the_weights(source, target):
        if target.name == "model.safetensors":
            raise KeyboardInterrupt
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_all_but_the_weights)
    with pytest.raises(KeyboardInterrupt):
        saved(tmp_path, new)
    assert contents(tmp_path) == before


def test_saving_over_another_family_keeps_only_what_is_still_true(tmp_path):
    (tmp_path / "config.json").write_text('{"width": 160}')
    (tmp_path / "tokenizer.json").write_text("{}")
    saved(tmp_path, "modelopt")
    saved(tmp_path, "deepseek")
    assert contents(tmp_path).keys() == {"config.json", "model.safetensors", "tokenizer.json"}
    assert json.loads((tmp_path / "config.json").read_text())["width"] == 160
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


def test_deep_nesting_is_refused(tmp_path):
    saved(tmp_path)
    for depth in (100, 100_000):
        (tmp_path / "config.json").write_text('{"a":' + "[" * depth + "]" * depth + "}")
        assert_refused(tmp_path, "nested more than 64 levels")


@pytest.mark.parametrize(
    ("tensor", "settings", "message"),
    [
        ("experts.2000000000.up_proj.bias", {}, r"experts\.4\.gate_proj\.weight is missing"),
        ("experts.1.up_proj.weight_g_idx", {}, r"experts\.1\.up_proj\.weight_g_idx has no place"),
        ("other", {"num_local_experts": 10**12}, "holds 4 experts .* num_local_experts is 1000000000000"),
        ("other", {"text_config": {"hidden_activation": "gelu"}}, "hidden_activation is 'gelu'"),
        ("other", {"swiglu_limit": 10.0}, "swiglu_limit is 10.0"),
    ],
)
def test_experts_without_their_model_ignore_nothing(tensor, settings, message, tmp_path):
    nn.save_checkpoint(torch.nn.ModuleDict({"experts": experts("cpu", "fp8_row")}), tmp_path)
    change_tensor(tmp_path, tensor, lambda _: torch.ones(1))
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    with pytest.raises(ValueError, match=message):
        nn.Checkpoint(tmp_path).experts("experts")


def test_a_layer_without_its_model_ignores_nothing(tmp_path):
    saved(tmp_path)
    change_tensor(tmp_path, "0.pre_quant_scale", lambda _: torch.ones(160))
    assert nn.Checkpoint(tmp_path).linear("2").out_features == 24
    with pytest.raises(ValueError, match=r"0\.pre_quant_scale has no place"):
        nn.Checkpoint(tmp_path).linear("0")

"""A saved model is the same model: in scalemm to the bit, and under the names and config that others read."""

import copy
import pickle

import pytest
import torch

from scalemm import nn

from .folders import assert_close, config_in, loaded, tensors_in, tiny, write
from .models import BF16, F32, FORMATS, logits, mlp, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:.*stored at their full size")


def quantized(model, format="fp8_row", **options):
    return nn.quantize_model(model, format, progress=False, **options)


def assert_same(first, second):
    assert snapshot(first) == snapshot(second)
    assert torch.equal(logits(first), logits(second))


@pytest.mark.parametrize(
    ("kind", "format", "is_renamed"),
    [
        ("mixtral", "mxfp4", False),  # Its experts have other names in files.
        ("gemma3", "nvfp4", False),  # Its files have other prefixes, and its head is tied.
        ("hrm_text", "mxfp8", False),  # Its files hold projections joined.
        ("hrm_text", "fp8", True),  # transformers cannot cut the one scale of those.
        ("hrm_text", "int4_1x32", True),  # Nor the tensor that holds their shape.
        ("gpt2", "nvfp4", False),  # transformers reads neither its layers quantised, nor the next one's experts.
        ("granitemoe", "fp8_128x128", False),
        ("gpt_oss", "fp8_row", False),
        ("gpt_oss", "mxfp4", True),
        ("llama4_text", "fp8_row", True),
    ],
)
def test_every_reader_gets_the_same_model(device, kind, format, is_renamed, tmp_path):
    model = tiny(kind)
    model.save_pretrained(tmp_path / "float")
    quantized(model.to(device), format).save_pretrained(tmp_path / "ours", max_shard_size="100KB")
    assert_same(loaded(tmp_path / "ours", device), model)
    names = {name.replace("weight_packed", "weight") for name in tensors_in(tmp_path / "ours") if "scale" not in name}
    assert (names != tensors_in(tmp_path / "float").keys()) == is_renamed
    if device == "cpu":
        pytest.importorskip("compressed_tensors")
        theirs, info = type(model).from_pretrained(tmp_path / "ours", output_loading_info=True)
        assert not info["missing_keys"] and not info["unexpected_keys"]
        assert_close(logits(theirs), logits(model), 0.03)


@pytest.mark.parametrize(
    ("format", "inner", "dtype"), [("mxfp4", 144, BF16), ("mxfp4", 128, F32), ("mxfp8", 128, torch.half)]
)
def test_transformers_opens_what_it_cannot_keep_packed(format, inner, dtype, tmp_path):
    pytest.importorskip("compressed_tensors")
    model = quantized(tiny("llama", intermediate_size=inner).to(dtype), format)
    nn.save_checkpoint(model, tmp_path)
    assert_same(loaded(tmp_path), model)
    assert_close(logits(type(model).from_pretrained(tmp_path)), logits(model), 0.03)


def test_a_model_that_was_opened_through_the_class_of_another_keeps_its_type(tmp_path):
    model = tiny("exaone", num_layers=1)
    model.save_pretrained(tmp_path / "float")
    model = quantized(type(model).from_pretrained(tmp_path / "float"))
    assert type(model.config).model_type != "exaone"
    nn.save_checkpoint(model, tmp_path / "ours")
    assert config_in(tmp_path / "ours")["model_type"] == "exaone"
    assert_same(loaded(tmp_path / "ours"), model)


def test_transformers_tells_experts_from_layers_of_another_format(tmp_path):
    pytest.importorskip("compressed_tensors")
    model = quantized(quantized(tiny("mixtral"), skip=["lm_head", "experts"]), "mxfp4")
    nn.save_checkpoint(model, tmp_path)
    assert_same(loaded(tmp_path), model)
    assert_close(logits(type(model).from_pretrained(tmp_path)), logits(model), 0.03)


@pytest.mark.parametrize("format", FORMATS)
def test_expanded_weights_come_back_to_the_bit(device, format, tmp_path):
    model = quantized(tiny("gpt2", device), format, input_format="fp8_row")
    with pytest.warns(UserWarning, match="stored at their full size"):
        nn.save_checkpoint(model, tmp_path)
    assert_same(loaded(tmp_path, device), model)
    name = "transformer.h.0.mlp.c_fc"
    assert snapshot(nn.Checkpoint(tmp_path).linear(name, device)) == snapshot(model.get_submodule(name))


def test_without_portability_stacked_experts_stay_small(tmp_path):
    model = quantized(tiny("granitemoe"))
    nn.save_checkpoint(model, tmp_path, portable=False)
    assert {x.dtype for name, x in tensors_in(tmp_path).items() if name.endswith("proj.weight")} == {
        torch.float8_e4m3fn
    }
    assert_same(loaded(tmp_path), model)


def test_a_model_reads_its_own_names_and_those_of_its_base(tmp_path):
    """0.1.0 wrote the former."""
    model = quantized(tiny("mixtral"))
    nn.save_checkpoint(torch.nn.ModuleDict(dict(model.named_children())), tmp_path)
    assert "model.layers.0.mlp.experts.0.gate_proj.weight" in tensors_in(tmp_path)
    assert_same(nn.load_checkpoint(tiny("mixtral"), tmp_path, progress=False), model)
    model.model.save_pretrained(tmp_path)
    assert snapshot(nn.load_checkpoint(tiny("mixtral").model, tmp_path, progress=False)) == snapshot(model.model)


@pytest.mark.parametrize("family", ["compressed-tensors", "modelopt"])
def test_every_global_scale_comes_back_to_the_bit(device, family, tmp_path):
    def build():
        layers = [nn.Linear.from_float(torch.randn(4, 16) * torch.rand(()), "nvfp4") for _ in range(60)]
        return torch.nn.Sequential(*layers).to(device)

    model = build()
    assert any(1 / (1 / layer.global_scale.cpu()) != layer.global_scale.cpu() for layer in model)
    nn.save_checkpoint(model, tmp_path, family)
    assert snapshot(nn.load_checkpoint(build(), tmp_path, progress=False)) == snapshot(model)


@pytest.mark.parametrize(
    ("format", "input_format", "family"),
    [("nvfp4", "nvfp4", None), ("fp8_128x128", None, "deepseek"), ("fp8_128x128", "fp8_1x128_pow2", "deepseek")],
)
def test_inputs_that_a_config_cannot_tell_come_back(format, input_format, family, tmp_path):
    model = quantized(mlp(), format, input_format=input_format)
    nn.save_checkpoint(model, tmp_path, family)
    assert snapshot(nn.load_checkpoint(mlp(), tmp_path, progress=False)) == snapshot(model)
    settings = config_in(tmp_path)["quantization_config"]
    assert "scale_fmt" not in settings
    assert family or settings["config_groups"]["group_0"]["input_activations"] is None


def test_siblings_with_unequal_global_scales_are_never_saved_in_silence(tmp_path):
    model = quantized(tiny("llama"), "nvfp4")
    nn.save_checkpoint(model, tmp_path)
    model.model.layers[0].self_attn.k_proj.global_scale *= 2
    with pytest.raises(ValueError, match=r"q_proj and .*k_proj have different global scales"):
        nn.save_checkpoint(model, tmp_path)
    tensors = tensors_in(tmp_path)
    tensors["model.layers.0.mlp.up_proj.weight_global_scale"] *= 2
    with pytest.warns(UserWarning, match=r"gate_proj and .*up_proj have different global scales"):
        nn.save_checkpoint(loaded(write(tmp_path, tensors, config_in(tmp_path))), tmp_path)


def test_the_dtypes_of_a_converted_model_and_its_generation_config(tmp_path):
    model = tiny("gemma3").half()  # This rounds the rotary frequencies too.
    model.model.multi_modal_projector.float().mm_input_projection_weight.normal_()
    model.generation_config.max_new_tokens = 7
    nn.save_checkpoint(torch.compile(quantized(model)), tmp_path)
    config = config_in(tmp_path)
    assert config["dtype"] == config["text_config"]["dtype"] == "float16"
    again = loaded(tmp_path)
    assert_same(again, model)
    assert (again.generation_config.max_new_tokens, again.training) == (7, False)


def test_compiled_parts_leave_no_trace_in_names(tmp_path):
    model = quantized(mlp())
    nn.save_checkpoint(torch.nn.Sequential(*map(torch.compile, model)), tmp_path)
    assert snapshot(nn.load_checkpoint(mlp(), tmp_path, progress=False)) == snapshot(model)


@pytest.mark.parametrize("family", ["modelopt", "compressed-tensors"])
def test_what_a_checkpoint_came_with_is_saved_again(family, tmp_path):
    nn.save_checkpoint(quantized(tiny("deepseek_v3"), "nvfp4"), tmp_path, "modelopt")
    layer, config = "model.layers.0.", config_in(tmp_path)
    precise = {f"{layer}mlp.gate.e_score_correction_bias": torch.rand(2), "model.norm.weight": torch.rand(128)}
    config["quantization_config"] |= {"kv_cache_quant_algo": "FP8"}
    write(tmp_path, tensors_in(tmp_path) | precise | {f"{layer}self_attn.k_proj.k_scale": torch.tensor(0.03)}, config)
    model = pickle.loads(pickle.dumps(nn.load_checkpoint(tiny("deepseek_v3").to(BF16), tmp_path, progress=False)))
    assert (model.model.layers[0].mlp.gate.e_score_correction_bias.dtype, model.model.norm.weight.dtype) == (F32, BF16)

    nn.save_checkpoint(copy.deepcopy(model), tmp_path, family)
    stored = tensors_in(tmp_path)
    assert all(torch.equal(stored[name], tensor) for name, tensor in precise.items())
    assert stored[f"{layer}self_attn.{'k_proj.' * (family == 'modelopt')}k_scale"] == 0.03
    assert config_in(tmp_path)["quantization_config"]["kv_cache_scheme"]["num_bits"] == 8
    assert_same(loaded(tmp_path), model)


def test_save_pretrained_of_a_model_whose_part_was_quantised(tmp_path):
    model = tiny("llama")
    quantized(model.model.layers)
    model.save_pretrained(tmp_path, is_main_process=False)
    with pytest.raises(ValueError, match="takes no variant"):
        model.save_pretrained(tmp_path, variant="fp8")
    assert not any(tmp_path.iterdir())
    model.save_pretrained(save_directory=tmp_path)
    assert_same(loaded(tmp_path), model)

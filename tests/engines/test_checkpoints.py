"""Checkpoints in whichever real engine is installed, against transformers on the weights' values."""

import copy
import json
import os
from importlib import import_module
from importlib.metadata import version

import pytest

if (ENGINE := os.environ.get("SCALEMM_ENGINE")) is None:
    pytest.skip("an engine needs the environment of tests/engines/run", allow_module_level=True)

import transformers
from huggingface_hub import snapshot_download

import scalemm
from scalemm import nn
from scalemm.integrations.transformers import ScalemmConfig

from .models import BF16_INPUTS, EVERY_FORMAT, FP8_INPUTS, PROMPT, check, saved, with_the_values_of

serve = import_module(".serving_sglang" if ENGINE == "sglang" else ".serving", __package__).serve

IS_SLOW = ENGINE == "vllm" and not version("vllm").startswith("0.26.")
slow = pytest.mark.skipif(
    IS_SLOW and os.environ["SCALEMM_ENGINE_TESTS"] != "all", reason="needs ENGINE_TESTS=all in this release"
)
MIXTURE = "qwen2_moe" if ENGINE == "vllm" else "qwen3_moe"  # SGLang gates a shared expert with a GPU's kernel.
only_in_vllm = pytest.mark.skipif(ENGINE != "vllm", reason="SGLang keeps these layers")


@slow
@pytest.mark.parametrize(
    ("kind", "family", "format", "calibrated", "inputs"),
    [
        ("llama", "deepseek", "fp8_128x128", False, "fp8_1x128"),
        ("qwen3_moe", "deepseek", "fp8_128x128", False, "fp8_1x128"),
        ("qwen3_moe", "modelopt", "fp8", True, "fp8"),
        ("qwen2", "modelopt", "nvfp4", True, "bfloat16"),
        pytest.param("gpt_oss", "gpt-oss", "mxfp4", False, "bfloat16", marks=only_in_vllm),
        ("qwen2", "awq", "int4_1x128", False, "bfloat16"),
        (MIXTURE, "awq", "int4_1x128", False, "bfloat16"),
        ("qwen2", "gptq", "int4_1x128", False, "bfloat16"),
        (MIXTURE, "gptq", "int8_1x32", False, "bfloat16"),
        ("phi3", "compressed-tensors", "mxfp8", False, "bfloat16"),
    ],
)
def test_each_family_of_checkpoints(tmp_path, kind, family, format, calibrated, inputs):
    reference = saved(tmp_path, kind, [(format, None)], family, calibrated)
    served = serve(tmp_path, PROMPT)
    check(served, reference, BF16_INPUTS if inputs == "bfloat16" else FP8_INPUTS)
    assert (inputs, format) in served.formats


@slow
@pytest.mark.parametrize(("family", "key"), [("modelopt", "unread"), ("compressed-tensors", "compression_config")])
def test_settings_where_early_writers_put_them(tmp_path, family, key):
    reference = saved(tmp_path, "llama", [("fp8", "fp8")], family, calibrated=True)
    config = json.loads((tmp_path / "config.json").read_text())
    config[key] = config.pop("quantization_config")
    (tmp_path / "config.json").write_text(json.dumps(config))
    for file in tmp_path.glob("hf_quant_config.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"producer": {"name": "modelopt"}}))
    served = serve(tmp_path, PROMPT)
    check(served, reference, FP8_INPUTS)
    assert {inputs for inputs, _ in served.formats} == {"fp8"}


@pytest.fixture(scope="module")
def source():
    return snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"], ignore_patterns="*/*"
    )


@slow
def test_a_real_model_in_transformers(source):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, quantization_config=ScalemmConfig("fp8_row"))
    with scalemm.explain() as plans:
        tokens = model.generate(**tokenizer("one, two, three,", return_tensors="pt"), max_new_tokens=2, do_sample=False)
    assert tokenizer.decode(tokens[0, -2:]) == " four,"
    assert len(plans) == 2 * 7 * model.config.num_hidden_layers


def test_a_real_model(source, tmp_path):
    tokenizer, plain = (
        transformers.AutoTokenizer.from_pretrained(source),
        transformers.AutoModelForCausalLM.from_pretrained(source),
    )
    model = nn.quantize_model(copy.deepcopy(plain), "fp8_row", progress=False)
    nn.save_checkpoint(model, tmp_path)
    served = serve(tmp_path, tokenizer("one, two, three,").input_ids)
    check(served, with_the_values_of(model, plain), 3 * BF16_INPUTS)  # Thirty blocks round in bfloat16.
    assert tokenizer.decode(served.tokens[-2:]) == " four,"
    assert served.products == 2 * 4 * plain.config.num_hidden_layers


@slow
def test_dummy_weights(tmp_path):
    saved(tmp_path, "qwen3_moe", EVERY_FORMAT)
    (tmp_path / "model.safetensors").unlink()
    served = serve(tmp_path, PROMPT, load_format="dummy")
    assert served.logprobs.isfinite().all()
    assert served.formats >= {(inputs, weights) for weights, _, inputs in EVERY_FORMAT}

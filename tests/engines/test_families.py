"""Each writer's checkpoints in whichever real engine is installed, against transformers on the weights' values."""

import os
from importlib import import_module
from importlib.metadata import version

import pytest

if (ENGINE := os.environ.get("SCALEMM_ENGINE")) is None:
    pytest.skip("an engine needs the environment of tests/engines/run", allow_module_level=True)

from .models import BF16_INPUTS, FP8_INPUTS, PROMPT, check, saved

serve = import_module(".serving_sglang" if ENGINE == "sglang" else ".serving", __package__).serve

# The model, the family, the format of the weights, whether inputs are calibrated, and their format in an engine.
QUICK = {
    "vllm": [
        ("qwen3_moe", "deepseek", "fp8_128x128", False, "fp8_1x128"),
        ("qwen3_moe", "modelopt", "fp8", True, "fp8"),
        ("qwen2", "modelopt", "nvfp4", True, "bfloat16"),
        ("gpt_oss", "gpt-oss", "mxfp4", False, "bfloat16"),
        ("qwen2_moe", "awq", "int4_1x128", False, "bfloat16"),
    ],
    "sglang": [("llama", "deepseek", "fp8_128x128", False, "fp8_1x128")],
}
FURTHER = {
    "vllm": [
        ("qwen2_moe", "gptq", "int8_1x32", False, "bfloat16"),
        ("phi3", "compressed-tensors", "mxfp8", False, "bfloat16"),
    ],
    "sglang": [*QUICK["vllm"][:3], ("qwen2", "awq", "int4_1x128", False, "bfloat16")],
}


def cases():
    is_full = os.environ["SCALEMM_ENGINE_TESTS"] == "all"
    quick = QUICK[ENGINE] if ENGINE == "sglang" or version("vllm").startswith("0.26.") else []
    for case in QUICK[ENGINE] + FURTHER[ENGINE]:
        yield pytest.param(
            *case, marks=pytest.mark.skipif(not is_full and case not in quick, reason="ENGINE_TESTS=all")
        )


@pytest.mark.parametrize(("kind", "family", "format", "calibrated", "inputs"), list(cases()))
def test_each_family_of_checkpoints(tmp_path, kind, family, format, calibrated, inputs):
    reference = saved(tmp_path, kind, [(format, None)], family, calibrated)
    served = serve(tmp_path, PROMPT)
    check(served, reference, BF16_INPUTS if inputs == "bfloat16" else FP8_INPUTS)
    assert (inputs, format) in served.formats

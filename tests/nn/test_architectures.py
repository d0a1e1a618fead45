"""A sample of transformers' architectures. `architectures.py` says how to check them all."""

import random

import pytest
import torch

from scalemm import nn

transformers = pytest.importorskip("transformers", minversion="5")

from . import architectures  # noqa: E402

# One of each kind, with a word from each reason for which it has a layer left.
KINDS = {
    "bert": {"tied"},
    "gpt2": {"tied"},
    "falcon": {"tied"},
    "t5": {"tied"},
    "mamba": {"tied", "tensor"},
    "rwkv": {"tensor"},
    "jamba": {"router", "tensor"},
    "deepseek_v3": set(),
    "deepseek_v4": {"DeepseekV4GroupedLinear"},
    "gpt_oss": set(),
    "llama4_text": set(),
    "longcat_flash": {"router", "LongcatFlashExperts"},
    "nemotron_h": set(),
    "ergo": {"ErgoLinearWithFP32Output"},
}
OTHERS = random.Random(0).sample(sorted(architectures.TASKS["AutoModelForCausalLM"].keys() - KINDS.keys()), 6)


@pytest.mark.parametrize("model_type", [*KINDS, *OTHERS])
def test_it_quantises_runs_saves_and_reloads(device, model_type):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip("this version of transformers lacks it")
    try:
        left = architectures.check(model_type, device)
    except architectures.NotTinyError as error:
        pytest.skip(str(error))
    if model_type in KINDS:
        assert all(any(word in reason for word in KINDS[model_type]) for reason in left.values()), left


def test_experts_whose_projections_differ_in_number_are_left():
    model = architectures.build("qwen3_moe")
    experts = next(module for module in model.modules() if hasattr(module, "gate_up_proj"))
    experts.gate_up_proj = torch.nn.Parameter(experts.gate_up_proj.repeat(2, 1, 1))
    with pytest.warns(UserWarning, match="left unquantised, as no quantised layer computes what this Qwen3MoeExperts"):
        nn.quantize_model(model, "fp8_row", progress=False)
    assert experts in model.modules()

"""Whole models in a real SGLang, against transformers on the weights' values."""

import json
import os
import re

import pytest

if os.environ.get("SCALEMM_ENGINE") != "sglang":
    pytest.skip("SGLang needs the environment of tests/engines/run", allow_module_level=True)

import sglang
from sglang.srt.configs.model_config import ModelConfig

from .models import BF16_INPUTS, EVERY_FORMAT, FP8_INPUTS, PROMPT, check, plain_model, saved, with_quantised_outputs
from .serving_sglang import EngineError, serve


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    return folder, saved(folder, "qwen3_moe", EVERY_FORMAT)


def test_linear_layers_and_experts_in_every_format(mixed):
    folder, reference = mixed
    served = serve(folder, PROMPT)
    check(served, reference, FP8_INPUTS)
    assert served.formats >= {(inputs, weights) for weights, _, inputs in EVERY_FORMAT}
    (line,) = served.log
    assert all(f"2 linear in {format}, 1 experts in {format}" in line for format, *_ in EVERY_FORMAT)
    assert line.endswith("on SGLang's: 0.")


@pytest.mark.parametrize(("kind", "ep_size"), [("qwen2", 1), ("qwen3_moe", 1), ("qwen3_moe", 2)])
def test_two_ranks_whose_shares_start_inside_blocks(tmp_path, kind, ep_size):
    reference = saved(tmp_path, kind, [("fp8_128x128", None), ("nvfp4", None)])
    served = serve(tmp_path, PROMPT, tp_size=2, ep_size=ep_size)
    check(served, reference, BF16_INPUTS)
    assert {weights for _, weights in served.formats} == {"fp8_1x128", "fp8_128x128", "nvfp4"}


def test_a_layer_that_we_cannot_run_stays_with_sglang(tmp_path):
    reference = with_quantised_outputs(tmp_path, [("fp8", None), ("nvfp4", None)])
    config = json.loads((tmp_path / "config.json").read_text())
    # SGLang's Llama looks for the names of its fused layers.
    config["quantization_config"]["config_groups"]["group_0"]["targets"].append(r"re:model\.layers\.0\..*_proj")
    (tmp_path / "config.json").write_text(json.dumps(config))
    served = serve(tmp_path, PROMPT)
    check(served, reference, FP8_INPUTS)
    assert served.formats == {("bfloat16", "nvfp4")}
    assert re.search(r"kernels: 4 linear in nvfp4\. .* on SGLang's: 4 linear \(.*output_activations", *served.log)


def test_deterministic_inference(tmp_path):
    reference = saved(tmp_path, "qwen3_moe", [EVERY_FORMAT[2], EVERY_FORMAT[-1]])
    served = serve(tmp_path, PROMPT, enable_deterministic_inference=True)
    check(served, reference, FP8_INPUTS)
    assert ("fp8_1x128", "fp8_128x128") in served.formats


def test_saving_is_refused(tmp_path):
    def save(engine):
        engine.save_sharded_model(path=str(tmp_path / "state"), pattern=None, max_size=None)

    saved(tmp_path, "llama", [("fp8_row", None)])
    with pytest.raises(EngineError, match="must not be stored"):
        serve(tmp_path, PROMPT, inspect=save)


def test_new_weights_are_refused(tmp_path):
    def update(engine):
        raise RuntimeError(engine.update_weights_from_disk(str(tmp_path)))

    saved(tmp_path, "llama", [("fp8_row", None)])
    with pytest.raises(EngineError, match="cannot replace the weights"):
        serve(tmp_path, PROMPT, inspect=update)


def test_nothing_changes_without_the_flag(tmp_path):
    model = plain_model("llama")
    model.save_pretrained(tmp_path)
    served = serve(tmp_path, PROMPT, quantization=None)
    check(served, model, BF16_INPUTS)
    assert (served.formats, served.log) == (set(), [])


def test_only_the_flag_claims_a_checkpoint(mixed):
    assert not hasattr(ModelConfig(str(mixed[0])), "scalemm_family")
    assert hasattr(ModelConfig(str(mixed[0]), quantization="scalemm"), "scalemm_family")


def test_another_release_is_refused(mixed, monkeypatch):
    monkeypatch.setattr(sglang, "__version__", "1.1.0")
    with pytest.raises(ValueError, match=r"SGLang is version 1\.1\.0, but scalemm supports 1\.0$"):
        ModelConfig(str(mixed[0]), quantization="scalemm")


@pytest.mark.parametrize(
    ("settings", "message"),
    [(None, "needs a quantised checkpoint"), ({"quant_method": "fp_quant"}, "cannot read this checkpoint.*modelopt")],
)
def test_a_checkpoint_that_we_cannot_read_is_refused(mixed, tmp_path, settings, message):
    config = json.loads((mixed[0] / "config.json").read_text()) | {"quantization_config": settings}
    (tmp_path / "config.json").write_text(json.dumps({key: each for key, each in config.items() if each is not None}))
    with pytest.raises(ValueError, match=message):
        ModelConfig(str(tmp_path), quantization="scalemm")

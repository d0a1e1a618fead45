"""Whole models in a real vLLM, against transformers on the weights' values. `make test-engines` runs these."""

import copy
import gc
import json
import os
import pickle
import re
from importlib import import_module

import pytest

if os.environ.get("SCALEMM_ENGINE") != "vllm":
    pytest.skip("vLLM needs the environment of tests/engines/run", allow_module_level=True)

import vllm
from vllm.compilation.counter import compilation_counter

import scalemm
from scalemm import nn
from scalemm.integrations.vllm._gating import feeds_only_its_activation

from .models import (
    BF16_INPUTS,
    EVERY_FORMAT,
    FP8_INPUTS,
    PROMPT,
    check,
    plain_model,
    saved,
    shuffle_columns,
    with_quantised_outputs,
    with_the_values_of,
)
from .serving import ON_A_CPU, EngineError, serve

IS_OLDEST = vllm.__version__.startswith("0.26")
IS_FULL = os.environ["SCALEMM_ENGINE_TESTS"] == "all"
in_the_oldest = pytest.mark.skipif(not (IS_OLDEST or IS_FULL), reason="needs ENGINE_TESTS=all in this release")
only_in_full = pytest.mark.skipif(not IS_FULL, reason="needs ENGINE_TESTS=all")


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    return folder, saved(folder, "qwen3_moe", EVERY_FORMAT)


def survives_pickling(llm):
    """As it must on its way to the workers."""
    config = pickle.loads(pickle.dumps(llm.llm_engine.vllm_config.quant_config))
    assert config.get_quant_method.__self__.stock is config


def test_linear_layers_and_experts_in_every_format(mixed):
    folder, reference = mixed
    served = serve(folder, PROMPT, inspect=survives_pickling)
    check(served, reference, FP8_INPUTS)
    assert served.formats >= {(inputs, weights) for weights, _, inputs in EVERY_FORMAT}
    (line,) = served.log
    assert all(f"2 linear in {format}, 1 experts in {format}" in line for format, *_ in EVERY_FORMAT)
    assert line.endswith("on vLLM's: 0.")


@pytest.mark.skipif(not ON_A_CPU, reason="needs two GPUs")
@pytest.mark.parametrize("by_expert", [False, pytest.param(True, marks=in_the_oldest)])
def test_two_ranks_whose_shares_start_inside_blocks(tmp_path, by_expert):
    reference = saved(tmp_path, "qwen2_moe", [("fp8_128x128", None), ("nvfp4", None)])
    served = serve(tmp_path, PROMPT, ranks=2, enable_expert_parallel=by_expert)
    check(served, reference, BF16_INPUTS)
    assert {weights for _, weights in served.formats} == {"fp8_1x128", "fp8_128x128", "nvfp4"}


@pytest.mark.skipif(not (IS_OLDEST and ON_A_CPU), reason="later releases refuse an activation order")
def test_two_ranks_with_gptqs_activation_order(tmp_path):
    plain = plain_model("qwen2")
    model = nn.quantize_model(copy.deepcopy(plain), "int4_1x128", progress=False)
    shuffle_columns(model)
    nn.save_checkpoint(model, tmp_path, "gptq")
    check(serve(tmp_path, PROMPT, ranks=2), with_the_values_of(model, plain), BF16_INPUTS)


@in_the_oldest
def test_a_layer_that_we_cannot_run_stays_with_vllm(tmp_path):
    reference = with_quantised_outputs(tmp_path, [("fp8", None), ("nvfp4", None)])
    served = serve(tmp_path, PROMPT)
    check(served, reference, FP8_INPUTS)
    assert served.formats == {("bfloat16", "nvfp4")}
    assert re.search(r"kernels: 4 linear in nvfp4\. .* on vLLM's: 4 linear \(.*output_activations", *served.log)


@in_the_oldest
def test_a_checkpoint_with_no_layer_for_us_is_refused(tmp_path):
    with_quantised_outputs(tmp_path, [("fp8", None)])
    with pytest.raises(EngineError, match=r"can read no layer of this checkpoint: .*output_activations"):
        serve(tmp_path, PROMPT)


def gating(*expected):
    """Checks which blocks' products have taken over their MLP's activation."""

    def inspect(llm):
        (mlps,) = llm.apply_model(lambda model: [block.mlp for block in model.model.layers])
        assert tuple("Identity" in repr(mlp.act_fn) for mlp in mlps) == expected

    return inspect


def test_an_mlp_that_is_one_product_applies_its_activation(tmp_path):
    """NVFP4's gate and up have their own global scales here, and so are two products."""
    reference = saved(tmp_path, "llama", [("int4_1x128", None), ("nvfp4", None), ("fp8", None)], mlp_bias=True)
    check(serve(tmp_path, PROMPT, inspect=gating(True, False, True)), reference, BF16_INPUTS)


@in_the_oldest
def test_under_lora_an_mlp_keeps_its_activation(tmp_path):
    reference = saved(tmp_path, "llama", [("int4_1x128", None)])
    check(serve(tmp_path, PROMPT, inspect=gating(False), enable_lora=True), reference, BF16_INPUTS)


class Rereads:
    def forward(self, x):
        both, _ = self.gate_up_proj(x)
        x = self.act_fn(both)
        return x, both


class Branches:
    def forward(self, x):
        if x is None:
            return self.act_fn(self.other)
        x, _ = self.gate_up_proj(x)
        x = self.act_fn(x)
        return x.T


def test_an_activation_that_others_would_miss_is_not_moved():
    llama, falcon = (import_module(f"vllm.model_executor.models.{name}") for name in ("llama", "falcon_h1"))
    extended = type("Extended", (llama.LlamaMLP,), {"peek": lambda self, x: self.gate_up_proj(x)})
    assert feeds_only_its_activation(llama.LlamaMLP)
    assert not any(map(feeds_only_its_activation, (falcon.FalconH1MLP, Rereads, Branches, extended)))


@only_in_full
def test_checkpoints_that_make_other_graphs_have_other_keys(tmp_path):
    def key(llm):
        raise LookupError(llm.llm_engine.vllm_config.additional_config["scalemm"])

    keys = []
    for share_scales in (True, True, False):
        saved(tmp_path, "llama", [("nvfp4", None)], share_scales=share_scales)
        with pytest.raises(EngineError, match="LookupError") as caught:
            serve(tmp_path, PROMPT, inspect=key)
        keys.append(str(caught.value))
    assert keys[0] == keys[1] != keys[2]


def plain_weights():
    return {id(each) for each in gc.get_objects() if type(each) in (scalemm.Quantized, nn.Plain)}


@in_the_oldest
def test_weights_are_held_once_and_packed(tmp_path):
    def inspect(llm):
        gc.unfreeze()  # vLLM has hidden its objects from the collector.
        assert plain_weights() <= inherited
        (methods,) = llm.apply_model(lambda model: [getattr(each, "quant_method", None) for each in model.modules()])
        weights = [product.weight for method in methods for product in getattr(method, "products", ())]
        assert [weight._packing is not None for weight in weights] == [True] * 4

    saved(tmp_path, "qwen3_moe", [("int4_1x128", None)])
    inherited = plain_weights()
    serve(tmp_path, PROMPT, inspect=inspect)


def test_weights_are_neither_replaced_nor_saved(tmp_path):
    def try_each(llm):
        for method, arguments in (("reload_weights", ()), ("save_sharded_state", (str(tmp_path / "state"),))):
            with pytest.raises(NotImplementedError, match=r"^scalemm .* the weights"):
                llm.collective_rpc(method, args=arguments)
        # The CPU's worker ignores a request to sleep.
        sleep = import_module("vllm.v1.worker.gpu_worker").Worker.sleep
        with pytest.raises(NotImplementedError, match="use level 1"):
            llm.collective_rpc(sleep, kwargs={"level": 2})

    reference = saved(tmp_path, "llama", [("int4_1x128", None)])
    check(serve(tmp_path, PROMPT, inspect=try_each), reference, BF16_INPUTS)
    with pytest.raises(EngineError, match="load format is sharded_state, but scalemm needs the checkpoint's own"):
        serve(tmp_path, PROMPT, load_format="sharded_state")


def compiles_like_blocks_once(llm):
    """Inductor pads only on a GPU, so it is against_stock.py that sees the logits go wrong if it may."""
    assert llm.llm_engine.vllm_config.compilation_config.inductor_compile_config["shape_padding"] is False
    gc.unfreeze()
    (manager,) = (each for each in gc.get_objects() if type(each).__name__ == "CompilerManager")
    # Pieces end at attention, so the two between blocks of the same format are alike.
    assert 0 < len(manager.loaded_artifacts) < compilation_counter.num_backend_compilations


def compiles_nothing(llm):
    assert (compilation_counter.num_aot_compiles, compilation_counter.num_aot_artifacts_loaded) == (0, 1)


@pytest.mark.parametrize(
    ("setting", "checks"),
    [
        ({}, (compiles_like_blocks_once, compiles_nothing)),
        pytest.param({"VLLM_USE_AOT_COMPILE": "0"}, (compiles_like_blocks_once, None), marks=only_in_full),
        pytest.param({"VLLM_BATCH_INVARIANT": "1"}, (compiles_like_blocks_once, None), marks=only_in_full),
    ],
    ids=["default", "not ahead of time", "batch-invariant"],
)
def test_a_compiled_model_starts_again_from_the_cache(tmp_path, setting, checks):
    folder, environment = tmp_path / "model", setting | {"VLLM_CACHE_ROOT": str(tmp_path / "cache")}
    reference = saved(folder, "qwen3_moe", [EVERY_FORMAT[2], *[EVERY_FORMAT[-1]] * 3])
    first, second = (
        serve(folder, PROMPT, enforce_eager=False, environment=environment, inspect=each) for each in checks
    )
    check(first, reference, FP8_INPUTS)
    assert ("fp8_1x128", "fp8_128x128") in first.formats == second.formats
    assert first.logprobs.equal(second.logprobs)


@only_in_full
def test_nothing_changes_without_the_flag(tmp_path):
    model = plain_model("llama")
    model.save_pretrained(tmp_path)
    served = serve(tmp_path, PROMPT, quantization=None)
    check(served, model, BF16_INPUTS)
    assert (served.products, served.log) == (0, [])


def test_only_the_flag_claims_a_checkpoint(mixed):
    config = vllm.config.ModelConfig(str(mixed[0]), skip_tokenizer_init=True)
    assert config.quantization == "compressed-tensors"
    assert (
        config.hf_config.quantization_config
        == json.loads((mixed[0] / "config.json").read_text())["quantization_config"]
    )


def test_another_release_is_refused(mixed, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.25.1")
    with pytest.raises(ValueError, match=r"vLLM is version 0\.25\.1, but scalemm supports 0\.26 to 0\.36"):
        vllm.config.ModelConfig(str(mixed[0]), quantization="scalemm", skip_tokenizer_init=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [(None, "needs a quantised checkpoint"), ({"quant_method": "fp_quant"}, "cannot read this checkpoint.*modelopt")],
)
def test_a_checkpoint_that_we_cannot_read_is_refused(mixed, tmp_path, settings, message):
    config = json.loads((mixed[0] / "config.json").read_text()) | {"quantization_config": settings}
    (tmp_path / "config.json").write_text(
        json.dumps({key: value for key, value in config.items() if value is not None})
    )
    with pytest.raises(EngineError, match=message):
        serve(tmp_path, PROMPT)

"""`from_pretrained` with our config, against `quantize_model` and `load_checkpoint`."""

import copy
import json
import weakref

import pytest

transformers = pytest.importorskip("transformers", minversion="5.17")
pytest.importorskip("accelerate")

import torch  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402

import scalemm  # noqa: E402
from scalemm import nn  # noqa: E402
from scalemm.integrations.transformers import ScalemmConfig  # noqa: E402

from .models import PROMPT, logits, plain_model  # noqa: E402


def load(folder, *formats, device_map=None, kind=transformers.AutoModelForCausalLM, **settings):
    return kind.from_pretrained(folder, quantization_config=ScalemmConfig(*formats, **settings), device_map=device_map)


def quantized(plain, format, **settings):
    return nn.quantize_model(copy.deepcopy(plain), format, progress=False, **settings)


def reloaded(folder):
    """Unlike a model made from a config, it has its rotary frequencies as any loaded model has."""
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def assert_same_state(found, expected):
    found, expected = found.state_dict(), expected.state_dict()
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert torch.equal(*(each.cpu().contiguous().view(torch.uint8) for each in (found[name], tensor))), name


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    plain_model("llama", num_hidden_layers=2).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("kind", "format", "input_format", "changes"),
    [
        ("qwen2", "nvfp4", None, {"tie_word_embeddings": True}),
        ("qwen3_moe", "fp8_128x128", "fp8_1x128", {}),
        ("gpt_oss", "mxfp4", None, {}),
    ],
)
def test_it_quantises_generates_and_saves(tmp_path, device, kind, format, input_format, changes):
    plain_model(kind, **changes).save_pretrained(tmp_path / "plain")
    skip = ["lm_head", "self_attn"] if kind == "gpt_oss" else ["lm_head"]
    expected = quantized(reloaded(tmp_path / "plain").to(device), format, input_format=input_format, skip=skip)
    model = load(tmp_path / "plain", format, input_format=input_format, skip=skip, device_map=device)
    assert_same_state(model, expected)
    prompt, settings = torch.tensor([PROMPT], device=device), {"max_new_tokens": 3, "do_sample": False}
    with scalemm.explain() as plans:
        tokens = model.generate(prompt, **settings)
    assert {plan.formats[1] for plan in plans} == {format}
    assert torch.equal(tokens, expected.generate(prompt, **settings))

    model.save_pretrained(tmp_path / "saved")
    assert "scalemm" not in (tmp_path / "saved" / "config.json").read_text()
    again = load(tmp_path / "saved", device_map=device)
    assert torch.equal(logits(again), logits(expected))
    again.save_pretrained(tmp_path / "twice")
    assert_same_state(load(tmp_path / "twice"), again)


def test_a_model_that_initialises_its_childrens_weights(tmp_path):
    """T5 does, and also keeps one layer in float32 among float16 ones."""
    config = transformers.T5Config(vocab_size=64, d_model=64, d_kv=32, d_ff=128, num_layers=1, num_heads=2)
    transformers.T5ForConditionalGeneration(config).half().save_pretrained(tmp_path)
    kind = transformers.AutoModelForSeq2SeqLM
    assert_same_state(load(tmp_path, "fp8_row", kind=kind), quantized(kind.from_pretrained(tmp_path), "fp8_row"))


def test_a_tied_bias_keeps_no_other_layer_unquantised(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    kind = transformers.AutoModelForMaskedLM
    kind.from_config(transformers.BertConfig(vocab_size=64, **sizes)).save_pretrained(tmp_path)
    assert_same_state(load(tmp_path, "fp8_row", kind=kind), quantized(kind.from_pretrained(tmp_path), "fp8_row"))


def test_only_a_few_layers_are_ever_unquantised(llama, monkeypatch):
    put, arrived, held = nn.StepwiseQuantizer.put, [], []

    def watched(self, name, value):
        arrived.append(weakref.ref(value.untyped_storage()))
        held.append(sum(each() is not None for each in arrived))
        put(self, name, value)

    monkeypatch.setattr(nn.StepwiseQuantizer, "put", watched)
    load(llama, "nvfp4")
    assert len(held) == 14
    assert max(held) == 3  # q, k and v, which share a scale.


@pytest.mark.parametrize("family", ["compressed-tensors", "modelopt"])
def test_a_quantised_checkpoint_in_shards(llama, tmp_path, family):
    expected = quantized(reloaded(llama), "nvfp4")
    nn.save_checkpoint(expected, tmp_path, family, max_shard_size="200KB")
    assert torch.equal(logits(load(tmp_path)), logits(expected))


@pytest.mark.parametrize("is_quantised", [False, True])
def test_device_maps(llama, tmp_path, is_quantised):
    expected, settings = quantized(reloaded(llama), "mxfp4"), {"offload_folder": tmp_path / "offloaded"}
    nn.save_checkpoint(expected, tmp_path / "saved")
    folder, config = (tmp_path / "saved", ScalemmConfig()) if is_quantised else (llama, ScalemmConfig("mxfp4"))

    def placed(device_map, **more):
        kind = transformers.AutoModelForCausalLM
        return kind.from_pretrained(folder, quantization_config=config, device_map=device_map, **settings, **more)

    # Unquantised, the model takes 2.1 MB.
    assert torch.equal(logits(placed("auto", max_memory={"cpu": 1_400_000})), logits(expected))
    assert torch.equal(logits(placed({"model": "cpu", "lm_head": "disk"})), logits(expected))
    with pytest.raises(ValueError, match=r"offloads model\.layers\.0\..* to the disk"):
        placed({"model": "disk", "lm_head": "cpu"})


def test_an_adapter_loads_on_top(llama, tmp_path):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    expected = peft.get_peft_model(load(llama, "fp8_row"), settings, autocast_adapter_dtype=False)
    expected.save_pretrained(tmp_path)
    model = load(llama, "fp8_row")
    model.load_adapter(str(tmp_path))
    assert torch.equal(logits(model), logits(expected))


def test_what_cannot_be_done_is_refused(llama, tmp_path):
    with pytest.raises(ValueError, match="format is 'fp3' but must be None or one of"):
        ScalemmConfig("fp3")
    with pytest.raises(ValueError, match="input_format and skip need a format"):
        ScalemmConfig(input_format="fp8_row")
    with pytest.raises(ValueError, match="has no quantised layer"):
        load(llama)
    nn.save_checkpoint(quantized(reloaded(llama), "fp8"), tmp_path, "modelopt")
    with pytest.raises(ValueError, match="quantised already"):
        load(tmp_path, "nvfp4")

    config = json.loads((tmp_path / "config.json").read_text())
    del config["quantization_config"]  # ModelOpt's early checkpoints have only a file of their own.
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert isinstance(load(tmp_path).model.layers[0].mlp.up_proj, nn.Linear)
    with pytest.raises(ValueError, match="quantised already"):
        load(tmp_path, "nvfp4")

    tensors = load_file(llama / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][0, 0] = torch.nan
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"model\.layers\.1\.mlp\.up_proj has a weight that .* NaN"):
        load(tmp_path, "nvfp4")

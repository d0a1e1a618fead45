"""AWQ, GPTQ and compressed-tensors' integers: layers that those tools packed, whole models, and bad files."""

import dataclasses
import json
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import scalemm
from scalemm import nn

from .folders import config_in, loaded, tensors_in, tiny, write
from .models import F32, logits, snapshot

PACKED = Path(__file__).with_name("packed") / "layers.safetensors"
CONFIGS = json.loads(safe_open(PACKED, "pt").metadata()["configs"])
FAMILIES = ["awq", "gptq", "gptq_v2", "compressed-tensors"]


def packed(name):
    """The tensors of layer "0", its settings, and its values."""
    tensors = {f"0.{key[len(name) + 1 :]}": x for key, x in load_file(PACKED).items() if key.startswith(f"{name}.")}
    return tensors, dict(CONFIGS[name]), tensors.pop("0.values").float()


def model(device="cpu", bias=True):
    return torch.nn.Sequential(torch.nn.Linear(96, 32, bias, device, torch.float16))


def load(folder, tensors, settings, into=None):
    return nn.load_checkpoint(into or model(), write(folder, tensors, {"quantization_config": settings}))


def values(layer):
    return scalemm.dequantize(layer.weight, F32).cpu()


@pytest.mark.parametrize("name", CONFIGS)
def test_what_the_tools_packed_loads_and_is_saved_as_it_was(device, name, tmp_path):
    (tensors, settings, real), family = packed(name), name.partition("-")[0]
    is_ambiguous = name == "gptq-with-zeros"
    with pytest.warns(UserWarning, match="0.qzeros holds a field of 15") if is_ambiguous else nullcontext():
        ours = load(tmp_path / "theirs", tensors, settings, model(device))
    assert torch.equal(values(ours[0]), real)
    assert torch.equal(ours(torch.eye(96, device=device)).cpu(), real.T + tensors["0.bias"])
    assert (ours[0].zero_points is None, ours[0].k_order is None) == (
        settings.get("sym", False),
        not settings.get("desc_act"),
    )
    if is_ambiguous:
        with pytest.raises(ValueError, match="use family 'gptq_v2'"):
            nn.save_checkpoint(ours, tmp_path / "ours", family)
        return
    nn.save_checkpoint(ours, tmp_path / "ours", family)
    torch.testing.assert_close(tensors_in(tmp_path / "ours"), tensors, rtol=0, atol=0)
    assert config_in(tmp_path / "ours")["quantization_config"].items() >= settings.items()


def test_other_writers_of_version_1_wrap_each_field(tmp_path):
    tensors, settings, real = packed("gptq_v2-ordered")
    fields = [(tensors["0.qzeros"] >> shift) - 1 & 15 for shift in range(0, 32, 4)]
    tensors["0.qzeros"] = sum(field << 4 * place for place, field in enumerate(fields))
    with pytest.warns(UserWarning, match="holds a field of 15"):
        assert torch.equal(
            values(load(tmp_path, tensors, settings | {"checkpoint_format": "gptq", "meta": {}})[0]), real
        )


@pytest.mark.parametrize(
    ("name", "file", "settings"),
    [
        ("gptq-symmetric", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM", "zero_point": True}),
    ],
)
def test_early_checkpoints_have_their_settings_apart(name, file, settings, tmp_path):
    tensors, _, real = packed(name)
    (write(tmp_path, tensors, {}) / file).write_text(json.dumps(settings))
    assert torch.equal(values(nn.Checkpoint(tmp_path).linear("0")), real)


def test_only_a_bias_of_zeros_is_spare(tmp_path):
    tensors, settings, _ = packed("gptq-symmetric")
    with pytest.raises(ValueError, match=r"0\.bias has no place"):
        load(tmp_path / "real", tensors, settings, model(bias=False))
    assert load(tmp_path / "zeros", tensors | {"0.bias": torch.zeros(32)}, settings, model(bias=False))[0].bias is None


def with_zero_points_and_orders(quantized, has_orders):
    for layer in quantized.modules():
        if isinstance(layer, (nn.Linear, nn.GroupedLinear)):
            weight = scalemm.quantize(scalemm.dequantize(layer.weight), layer.format, zero_points=True)
            *stack, _, k = weight.shape
            order = torch.rand(*stack, k).argsort().unflatten(-1, (-1, 32)).sort().values
            layer._hold(
                dataclasses.replace(weight, k_order=order.flatten(-2).int().to(weight.device) if has_orders else None)
            )
    return quantized


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_with_experts_comes_back_to_the_bit(device, kind, family, tmp_path):
    ours = nn.quantize_model(tiny(kind, device), "int4_1x32")
    ours = with_zero_points_and_orders(ours, family != "awq") if kind == "qwen3_moe" else ours
    nn.save_checkpoint(ours, tmp_path / "first", family)
    again = loaded(tmp_path / "first", device)
    assert torch.equal(logits(again), logits(ours))
    again.save_pretrained(tmp_path / "second")
    torch.testing.assert_close(tensors_in(tmp_path / "second"), tensors_in(tmp_path / "first"), rtol=0, atol=0)
    first, second = (config_in(tmp_path / name)["quantization_config"] for name in ("first", "second"))
    assert first == second


@pytest.mark.parametrize("format", ["int4_1x32", "int8_1x32"])
def test_layers_that_are_stored_as_values_come_back(format, tmp_path):
    ours = with_zero_points_and_orders(nn.quantize_model(tiny("granitemoe"), format), True)
    with pytest.warns(UserWarning, match="stored at their full size"):
        nn.save_checkpoint(ours, tmp_path)
    assert torch.equal(logits(loaded(tmp_path)), logits(ours))


def test_mixed_formats_and_calibrated_inputs(tmp_path):
    def new():
        return torch.nn.Sequential(*(torch.nn.Linear(64, 64, dtype=torch.bfloat16) for _ in range(3)))

    ours = nn.quantize_model(nn.quantize_model(new(), "int4_1x32", skip="2"), "int8_row", input_format="int8")
    x = torch.randn(3, 64).bfloat16()
    nn.save_checkpoint(ours, tmp_path, "gptq")
    assert torch.equal(nn.load_checkpoint(new(), tmp_path)(x), ours(x))
    ours[2].input_scale = torch.tensor([0.01])
    nn.save_checkpoint(ours, tmp_path)
    assert torch.equal(nn.load_checkpoint(new(), tmp_path)(x), ours(x))
    with pytest.raises(ValueError, match="holds one format"):
        nn.save_checkpoint(
            nn.quantize_model(nn.quantize_model(new(), "int4_row", skip="2"), "int4_1x32"), tmp_path, "awq"
        )


@pytest.mark.parametrize(
    ("name", "settings", "part", "change", "message"),
    [
        ("awq", {"bits": 8}, None, None, "bits is 8"),
        ("awq", {"version": "GEMV"}, None, None, "version is 'gemv'"),
        ("awq", {"format": "gemv_fast"}, None, None, "format is 'gemv_fast'"),
        ("awq", {"backend": "llm-awq"}, None, None, "backend is 'llm-awq'"),
        ("awq", {"group_size": 64}, None, None, r"0\.qzeros has shape \(3, 4\)"),
        ("awq", {}, "scales", lambda x: x / 0, r"0\.scales holds NaN or infinity"),
        ("gptq-ordered", {"bits": 3}, None, None, "bits is 3"),
        ("gptq-ordered", {"group_size": 24}, None, None, "group_size is 24"),
        ("gptq-ordered", {"checkpoint_format": "marlin"}, None, None, "checkpoint_format is 'marlin'"),
        ("gptq-ordered", {"dynamic": {"+:0": {"bits": 2}}}, None, None, "bits is 2"),
        ("gptq-ordered", {}, "g_idx", lambda x: x.clamp(max=1), r"0\.g_idx has unequal groups"),
        ("gptq-ordered", {}, "g_idx", lambda x: x + 1, r"0\.g_idx has unequal groups"),
        ("gptq-ordered", {}, "g_idx", None, r"0\.g_idx is missing"),
        ("gptq-ordered", {}, "qweight", None, r"0\.qweight is missing"),
        ("gptq-ordered", {}, "qweight", lambda x: x.view(torch.int16), r"dtype of 0\.qweight"),
    ],
)
def test_a_bad_checkpoint_is_refused_by_name_and_changes_nothing(name, settings, part, change, message, tmp_path):
    (tensors, own, _), target = packed(name), model()
    tensor, before = tensors.pop(f"0.{part}", None), snapshot(target)
    with pytest.raises(ValueError, match=message):
        load(tmp_path, tensors | ({f"0.{part}": change(tensor)} if change else {}), own | settings, target)
    assert snapshot(target) == before


def test_compressed_tensors_of_another_width_are_refused(tmp_path):
    nn.save_checkpoint(nn.quantize_model(model(), "int4_1x32"), tmp_path / "ours")
    settings = config_in(tmp_path / "ours")["quantization_config"]
    settings["config_groups"]["group_0"]["weights"]["num_bits"] = 3
    with pytest.raises(ValueError, match=r"weights\.num_bits is 3"):
        load(tmp_path / "bad", tensors_in(tmp_path / "ours"), settings)

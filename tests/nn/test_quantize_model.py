"""Which layers `quantize_model` replaces, and with what."""

import copy
import weakref

import pytest
import torch

import scalemm
from scalemm import nn

from .models import BF16, F32, assert_near, language_model, logits, mlp, normal, routed, snapshot, values


def quantized_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, (nn.Linear, nn.Experts))]


def test_layers_are_replaced_in_place_and_the_old_weights_freed(device, capsys):
    model = mlp(device).eval()
    expected, bias = scalemm.dequantize(scalemm.quantize(model[0].weight, "nvfp4"), F32), model[0].bias.clone()
    old = weakref.ref(model[0].weight)
    assert nn.quantize_model(model, "nvfp4", input_format="mxfp8") is model
    assert quantized_names(model) == ["0", "2"]
    assert torch.equal(values(model[0]), expected) and torch.equal(model[0].bias, bias)
    assert (model[0].input_format, model[0].training, old()) == ("mxfp8", False, None)
    assert "2/2" in capsys.readouterr().err


def test_skipped_tied_and_shared_layers(capsys):
    blocks = torch.nn.ModuleList(torch.nn.Sequential(torch.nn.Linear(8, 8)) for _ in range(12))
    model = torch.nn.ModuleDict({"blocks": blocks, "table": torch.nn.Embedding(8, 8), "lm_head": torch.nn.Linear(8, 8)})
    blocks[0][0].weight, blocks[3][0] = model["table"].weight, blocks[2][0]
    nn.quantize_model(model, "fp8", skip=["blocks.1", "blocks.[4-9]", "lm_*"], progress=False)
    assert quantized_names(model) == ["blocks.2.0", "blocks.10.0", "blocks.11.0"]
    assert blocks[3][0] is blocks[2][0]
    assert not capsys.readouterr().err
    nn.quantize_model(model, "mxfp8")
    assert (blocks[1][0].format, blocks[2][0].format, type(model["lm_head"])) == ("mxfp8", "fp8", torch.nn.Linear)


def test_pytorchs_encoder_calls_its_quantised_layers(device):
    layer = torch.nn.TransformerEncoderLayer(64, 2, 128, batch_first=True)
    model, x = torch.nn.TransformerEncoder(layer, 1).to(device).eval(), normal(device, 2, 5, 64, dtype=F32)
    padding = (torch.arange(5, device=device) > 3).expand(2, 5)
    expected = model(x[:, :4])
    nn.quantize_model(model, "fp8_row")
    assert quantized_names(model) == ["layers.0.linear1", "layers.0.linear2"]
    assert_near(model(x, src_key_padding_mask=padding)[:, :4], expected, 2**-4)


def test_gpt2s_transposed_layers(device):
    conv = pytest.importorskip("transformers.pytorch_utils").Conv1D(48, 96)
    model, x = torch.nn.Sequential(conv).to(device, BF16), normal(device, 3, 96)
    expected = model(x)
    assert_near(nn.quantize_model(model, "mxfp8")(x), expected, 2**-4)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_experts_stand_in_for_those_of_transformers(device, kind):
    model = language_model(kind, device)
    original = copy.deepcopy(model.model.layers[0].mlp.experts).float()
    ours = nn.quantize_model(model, "mxfp4").model.layers[0].mlp.experts
    for weight, layer in ((original.gate_up_proj, ours.gate), (original.down_proj, ours.down)):
        weight.copy_(values(layer).mT if kind == "gpt_oss" else values(layer))
    x, indices, weights = routed(device, 20)
    assert_near(ours(4 * x, indices, weights), original(4 * x.float(), indices, weights), 2**-7)
    assert logits(model).isfinite().all()


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (None, {"format": "int4"}, "format is 'int4'"),
        (None, {"input_format": "bf16"}, "input_format is 'bf16'"),
        (None, {"skip": "head"}, "skip holds 'head', which matches no module"),
        (None, {"skip": "*"}, "no layer to quantise"),
        (lambda model: model.append(torch.nn.Linear(7, 8, dtype=BF16)), {}, "3 has 7 input features but nvfp4"),
        (lambda model: model[2].weight[3, 3].fill_(torch.nan), {}, "2 has a weight that .* holds NaN"),
        (lambda model: model[2].double(), {}, "the dtype of 2 is torch.float64"),
    ],
)
def test_bad_input_leaves_the_model_as_it_was(change, settings, message):
    model = mlp()
    if change:
        change(model)
    before = snapshot(model)
    with pytest.raises(ValueError, match=message):
        nn.quantize_model(model, **{"format": "nvfp4"} | settings)
    assert snapshot(model) == before


def test_a_lone_layer_is_refused():
    with pytest.raises(ValueError, match="single layer"):
        nn.quantize_model(torch.nn.Linear(8, 8), "fp8")


@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
@pytest.mark.parametrize(
    ("fused", "alone"),
    [
        (("q_proj", "k_proj", "v_proj"), "o_proj"),
        (("gate_proj", "up_proj"), "down_proj"),
        (("w1", "w3"), "w2"),
        (("q_a_proj", "kv_a_proj_with_mqa"), "out_proj"),
        (("query", "key", "value"), "dense"),
        (("in_proj_qkv", "in_proj_z"), "wo"),
    ],
)
def test_projections_that_engines_fuse_have_the_scale_of_their_stack(device, format, fused, alone):
    model = torch.nn.ModuleDict({name: torch.nn.Linear(64, 24) for name in (*fused, alone)}).to(device, BF16)
    for number, layer in enumerate(model.values()):
        layer.weight *= 1.7**number
    stack = scalemm.quantize(torch.cat([model[name].weight for name in fused]), format)
    single = scalemm.quantize(model[alone].weight, format)
    nn.quantize_model(model, format, progress=False)
    assert torch.equal(torch.cat([values(model[name]) for name in fused]), scalemm.dequantize(stack, F32))
    assert torch.equal(values(model[alone]), scalemm.dequantize(single, F32))

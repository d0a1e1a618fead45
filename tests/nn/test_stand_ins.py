"""A model keeps its behaviour under `quantize_model`, whatever it does with its layers."""

import copy
import pickle
import weakref

import pytest
import torch
from torch.nn import functional
from torch.nn.utils import parametrizations, prune

import scalemm
from scalemm import nn

from .models import BF16, F32, assert_near, language_model, normal, routed, values

FP8_ERROR = 2**-4


def quantized(model, **settings):
    return nn.quantize_model(model, "fp8_row", progress=False, **settings)


def chain(device, *layers):
    return torch.nn.Sequential(*(layers or [torch.nn.Linear(64, 64)]), torch.nn.Linear(64, 64)).to(device).eval()


def test_hooks_and_what_they_read_are_kept(device):
    model, x = chain(device), normal(device, 4, 64, dtype=F32)
    model[0].register_buffer("smoothing", torch.rand(64, device=device) * 4)
    model[0].shift = 0.5
    model[0].register_forward_pre_hook(lambda layer, args: (args[0] * layer.smoothing,))
    handle = model[0].register_forward_hook(lambda layer, args, kwargs, y: y + layer.shift, with_kwargs=True)
    expected = model[0](x)
    assert isinstance(quantized(model)[0], nn.Linear)
    assert_near(model[0](x), expected, FP8_ERROR)
    handle.remove()
    assert_near(model[0](x), expected - 0.5, FP8_ERROR)


def prune_both(layer):
    return prune.l1_unstructured(prune.l1_unstructured(layer, "weight", 0.5), "bias", 0.5)


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize(
    "derive", [prune_both, torch.nn.utils.weight_norm, parametrizations.weight_norm, parametrizations.spectral_norm]
)
def test_a_derived_weight_is_evaluated(device, derive, tmp_path):
    def build():
        return chain(device, derive(torch.nn.Linear(64, 64)))

    source, model, x = build(), build(), normal(device, 4, 64, dtype=F32)
    model.load_state_dict(source.state_dict())  # The weight that a hook last computed is now stale.
    assert_near(quantized(model)(x), source(x), FP8_ERROR)
    assert list(model[0].state_dict()) == ["bias", "data", "scales"]
    nn.save_checkpoint(model, tmp_path)
    assert torch.equal(nn.load_checkpoint(build(), tmp_path, progress=False)(x), model(x))


class Initialised(torch.nn.Linear):
    def reset_parameters(self):
        torch.nn.init.eye_(self.weight)


class Doubling(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_only_layers_that_compute_as_linear_does_are_replaced():
    patched, scaled = torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)
    patched.forward, scaled.scales = torch.neg, 3
    model = chain("cpu", Initialised(64, 64), Doubling(64, 64), patched, scaled)
    with pytest.warns(UserWarning, match="left unquantised") as caught:
        quantized(model)
    assert [str(each.message).split(":")[0] for each in caught] == ["1", "2, 3"]
    assert [isinstance(layer, nn.Linear) for layer in model] == [True, False, False, False, True]


class Reader(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.called, self.read, self.written = (torch.nn.Linear(64, 64) for _ in range(3))

    def forward(self, x):
        self.written.weight.mul_(1)
        x = self.called(x.to(self.called.weight.dtype)) + x.to(self.called.weight.dtype) @ self.called.weight.T
        return self.written(functional.linear(x, self.read.weight))


@pytest.mark.parametrize("dtype", [F32, torch.float16])
def test_a_parent_may_read_weights(device, dtype):
    model, x = Reader().to(device, dtype), normal(device, 4, 64)
    expected = model(x)
    assert [isinstance(layer, nn.Linear) for layer in quantized(model).children()] == [True, False, False]
    assert model(x).dtype == dtype
    assert_near(model(x), expected, FP8_ERROR)


def test_a_weight_reads_as_a_tensor_of_its_values(device):
    layer = quantized(chain(device))[0]
    weight, plain, x = layer.weight, values(layer), normal(device, 64, 64, dtype=F32)
    for use in (
        lambda w: w @ x + x @ w - 2 * w + (1 - w),
        lambda w: torch.cat([w[:, 3:9], w.t().reshape(64, 64)], 1),
        lambda w: functional.linear(x, weight=w),
        lambda w: w.to(BF16),
        lambda w: x.new_ones(w.size()) * w.ndim * w.float(),
    ):
        assert torch.equal(use(weight), use(plain))
    for write in (lambda w: w.mul_(2), torch.nn.init.normal_, lambda w: torch.neg(x, out=w)):
        with pytest.raises((AttributeError, ValueError), match="read-only"):
            write(weight)


def test_float32_layers_of_a_16_bit_model_are_left():
    model = chain("cpu", *(torch.nn.Linear(64, 64) for _ in range(2))).half()
    model[1].float()
    assert [isinstance(layer, nn.Linear) for layer in quantized(model)] == [True, False, True]


@pytest.mark.parametrize("format", ["mxfp8", "fp8_128x128"])
@pytest.mark.parametrize(("kind", "changes"), [("qwen3_moe", {"hidden_act": "gelu"}), ("gpt_oss", {})])
def test_experts_keep_their_own_gating(device, format, kind, changes):
    model = language_model(kind, device, moe_intermediate_size=96, **changes)
    model.model.layers[0].mlp.experts.limit = 0.5
    original = copy.deepcopy(model.model.layers[0].mlp.experts).float()
    old = weakref.ref(model.model.layers[0].mlp.experts.gate_up_proj)
    ours = nn.quantize_model(model, format, progress=False).model.layers[0].mlp.experts
    assert old() is None
    assert ours.activation == ("swiglu_oss:0.5" if kind == "gpt_oss" else "geglu")
    gate_up = torch.cat([values(part) for part in (ours.gate, ours.up) if part is not None], 1)
    for weight, rounded in ((original.gate_up_proj, gate_up), (original.down_proj, values(ours.down))):
        weight.copy_(rounded.mT if kind == "gpt_oss" else rounded)
    x, indices, weights = routed(device, 20)
    for each in (ours, pickle.loads(pickle.dumps(ours))):
        assert_near(each(x, indices, weights), original(x.float(), indices, weights), 2**-6)


@pytest.mark.parametrize("adapter_first", [False, True])
def test_lora_trains_on_a_quantised_model(device, adapter_first):
    peft = pytest.importorskip("peft")
    model, ids = language_model("llama", device), torch.arange(24, device=device)[None]
    for number, parameter in enumerate(model.model.layers.parameters()):
        parameter.mul_(0.9**number)
    config = peft.LoraConfig(r=4, target_modules="all-linear")
    if adapter_first:
        model = nn.quantize_model(peft.get_peft_model(model, config), "nvfp4", progress=False)
    else:
        model = peft.get_peft_model(nn.quantize_model(model, "nvfp4", progress=False), config)
    scales = {name: layer.global_scale.item() for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    assert all(name.endswith("_proj.base_layer") for name in scales)
    assert (len(scales), len(set(scales.values()))) == (7, 4)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, losses = torch.optim.Adam(trained, 0.01), []
    with torch.enable_grad():
        for _ in range(8):
            optimizer.zero_grad()
            loss = model(ids, labels=ids).loss
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    assert len(trained) == 14 and all(parameter.grad.any() for parameter in trained)
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("format", ["nvfp4", "fp8_row", "int8_row"])
@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_an_adapter_is_refused(format, safe_merge):
    peft = pytest.importorskip("peft")
    model = nn.quantize_model(torch.nn.Sequential(torch.nn.Linear(64, 32)), format, progress=False)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"], init_lora_weights=False))
    expected = model(x := torch.randn(3, 64))
    with pytest.raises(ValueError, match="merge the adapter into the unquantised model"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert torch.equal(model(x), expected)


def test_a_layers_weight_serves_in_a_compiled_call_and_in_another_layer():
    layer, x = nn.Linear.from_float(torch.randn(32, 64), "nvfp4"), torch.randn(3, 64).bfloat16()
    weight = layer.weight
    for call in (lambda x: scalemm.linear(x, weight), lambda x: scalemm.linear(x, layer.weight), nn.Linear(weight)):
        assert torch.equal(torch.compile(call, fullgraph=True, backend="aot_eager")(x), layer(x))


def test_layers_under_dora_are_left():
    peft = pytest.importorskip("peft")
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 32))
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"], use_dora=True))
    expected = model(x := torch.randn(3, 64))
    assert (nn.quantize_model(model, "fp8_row", progress=False)(x) - expected).norm() < 0.1 * expected.norm()
    assert sum(isinstance(module, nn.Linear) for module in model.modules()) == 1


def test_experts_that_peft_adapts_are_left():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    model = peft.get_peft_model(language_model("qwen3_moe"), config)
    block, inputs = model.get_base_model().model.layers[0].mlp, routed("cpu", 5)
    expected = block.experts(*inputs)
    quantized(model)
    assert torch.equal(block.experts(*inputs), expected)

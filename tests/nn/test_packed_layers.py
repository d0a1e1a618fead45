"""Layers that pack their own weights: they hold them once, and store what plain layers store."""

import copy
import io
import pickle

import pytest
import torch

import scalemm
from scalemm import _prepacked, nn

from .models import experts, gradients, language_model, logits, normal, routed

N, K = 192, 512
FORMATS = ["nvfp4", "mxfp4", "int4_1x128"]


def is_packed(layer):
    return "_packed" in dict(layer.named_buffers())


def pair(device, format="nvfp4", **settings):
    """A packed layer and its plain twin."""
    weight = scalemm.quantize(normal(device, N, K) / 16, format, zero_points=format.startswith("int"))
    bias = normal(device, N)
    return [nn.Linear(weight, bias, prepack=prepack, **settings) for prepack in (True, False)]


def assert_same_state(actual, expected):
    actual, expected = actual.state_dict(), expected.state_dict()
    assert list(actual) == list(expected)
    for ours, theirs in zip(actual.values(), expected.values(), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert torch.equal(ours.cpu().view(torch.uint8), theirs.cpu().view(torch.uint8))


def assert_close(actual, expected):
    """On a GPU, a packed weight has a kernel of its own, which sums in another order."""
    tolerance = 2**-6 * actual.is_cuda
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance * expected.abs().max().item())


def assert_alike(layer, plain):
    x = normal(plain.weight.device, 3, K)
    assert_same_state(layer, plain)
    assert_close(layer(x), plain(x))


@pytest.fixture
def forbid_unpacking(monkeypatch):
    return lambda: monkeypatch.setattr(_prepacked, "_unpack", lambda weight: pytest.fail("a weight was unpacked"))


@pytest.mark.parametrize("format", FORMATS)
def test_a_layer_holds_its_packed_weight_alone(packs, format):
    layer, plain = pair(packs, format, activation="swiglu")
    assert is_packed(layer) and not is_packed(plain)
    assert sum(buffer.nbytes for buffer in layer.buffers()) <= 1.03 * plain.weight.nbytes
    assert_alike(layer, plain)
    for name in ("data", "scales"):
        for ours, theirs in ((layer, plain), (layer.weight, plain.weight)):
            assert torch.equal(getattr(ours, name).view(torch.uint8), getattr(theirs, name).view(torch.uint8))
    assert torch.equal(layer.weight.float(), plain.weight.float())
    assert scalemm.dequantize(layer.half().weight).dtype == layer.weight.dtype == torch.float16
    layer.bfloat16()
    assert torch.equal(torch.add(layer.weight, plain.weight), 2 * plain.weight)


def test_what_models_do_on_each_step_unpacks_nothing(packs, forbid_unpacking):
    layer, x = pair(packs)[0], normal(packs, 3, K)
    forbid_unpacking()

    def step(x):
        weight = layer.weight
        assert (weight.shape, weight.device.type) == ((N, K), packs)
        return layer(x.to(weight.dtype)), scalemm.linear(x, weight, layer.bias)

    assert layer.weight.ndim == 2 and isinstance(layer.weight, scalemm.Quantized)
    for result in (*step(x), *torch.compile(step, backend="aot_eager", fullgraph=True)(x)):
        assert torch.equal(result, layer(x))
    address = layer._packed.data_ptr()
    assert layer.to(packs).half().bfloat16()._packed.data_ptr() == address
    assert copy.deepcopy(layer)._packed.data_ptr() != address


def test_copies_and_moves_end_packed(packs):
    layer, plain = pair(packs, "mxfp4")
    moved = copy.deepcopy(layer).to("meta").to_empty(device=packs)
    moved.load_state_dict(layer.state_dict())
    for other in (copy.deepcopy(layer), copy.copy(layer), pickle.loads(pickle.dumps(layer)), moved):
        assert is_packed(other)
        assert_alike(other, plain)
    assert_same_state(layer.cpu(), plain)
    assert is_packed(layer.to(packs)) and not is_packed(pickle.loads(pickle.dumps(plain)))


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickle_holds_plain_bytes(packs, is_zip):
    (layer, plain), file = pair(packs), io.BytesIO()
    torch.save(layer, file, _use_new_zipfile_serialization=is_zip)
    assert plain.data.cpu().numpy().tobytes() in file.getvalue() and b"_packed" not in file.getvalue()
    assert_alike(loaded := torch.load(io.BytesIO(file.getvalue()), weights_only=False), plain)
    assert is_packed(loaded)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_loading_a_state_dict_packs_into_the_same_memory(packs, format, assign):
    layer, other = pair(packs, format)[0], pair(packs, format)[1]
    address = layer._packed.data_ptr()
    layer.load_state_dict(other.state_dict(), assign=assign)
    assert layer._packed.data_ptr() == address  # A CUDA graph may hold it.
    assert_alike(layer, other)
    empty = copy.deepcopy(layer).to("meta")
    empty.load_state_dict(other.state_dict(), assign=True)
    assert is_packed(empty)
    assert_alike(empty, other)


def test_a_state_dict_that_is_partial_or_wrong(packs):
    layer, plain = pair(packs, "int4_1x128")
    for each in (layer, plain):
        assert "data" in each.load_state_dict({"scales": 2 * each.scales}, strict=False).missing_keys
    with pytest.raises(ValueError, match=r"scales is torch\.float16"):
        layer.load_state_dict(plain.state_dict() | {"scales": plain.scales.half()})
    assert is_packed(layer)
    assert_alike(layer, plain)


def test_a_part_that_is_set_by_name_takes_effect(packs):
    layer, plain = pair(packs, "int4_1x128")
    x, doubled = normal(packs, 3, K), {"scales": 2 * plain.scales}
    assert_close(*(torch.func.functional_call(each, doubled, x) for each in (copy.deepcopy(layer), plain)))
    layer.scales = plain.scales = doubled["scales"]
    assert_alike(layer, plain)


@pytest.mark.parametrize("offload_buffers", [False, True])
def test_accelerate_can_offload_a_model(packs, offload_buffers):
    accelerate = pytest.importorskip("accelerate")
    (layer, plain), x = pair(packs, "int4_1x128"), normal(packs, 3, K)
    model = accelerate.cpu_offload(torch.nn.Sequential(layer), torch.device(packs), offload_buffers=offload_buffers)
    for _ in range(2):
        assert_close(model(x), plain(x))
    target, other = pair(packs, "int4_1x128")[0], plain.state_dict()
    for name, value in other.items():
        accelerate.utils.set_module_tensor_to_device(target, name, packs, value)
    assert_alike(target, plain)


def test_the_layout_follows_the_settings(packs):
    layer, plain = pair(packs, "mxfp4")
    for name, value in (("input_format", "fp8_row"), ("activation", "swiglu"), ("input_format", "fp8_1x128")):
        for each in (layer, plain):
            each.set_activation(value) if name == "activation" else setattr(each, name, value)
        wanted = scalemm.prepack(plain.weight, input_format=layer.input_format, activation=layer.activation)
        assert layer.weight._operand()[0][2] == wanted._packing
        assert_alike(layer, plain)
    layer.input_format = plain.input_format = None
    layer.prepack, plain.prepack = False, True
    assert is_packed(plain) and not is_packed(layer)


def test_a_plain_weight_is_constant_until_it_is_written(packs):
    def is_constant(layer):
        return layer._operand()[0][1]

    layer = nn.Linear.from_float(normal(packs, N, K), "fp8_row")
    assert is_constant(layer) and is_constant(copy.deepcopy(layer)) and is_constant(layer.half())
    layer.scales.mul_(2)
    assert not is_constant(layer)
    layer.load_state_dict(layer.state_dict())
    assert is_constant(layer)
    layer.scales = layer.scales.clone()
    assert not is_constant(layer)


@pytest.mark.parametrize("activation", ["swiglu", "geglu", "swiglu_oss", "relu2"])
def test_experts(packs, activation):
    layers = []
    for prepack in (True, False):
        torch.manual_seed(0)
        first, down = normal(packs, 4, 128 if activation == "relu2" else 256, 128), normal(packs, 4, 128, 128)
        layers.append(nn.Experts.from_float(first / 8, down / 8, "nvfp4", activation=activation, prepack=prepack))
    (layer, plain), inputs = layers, routed(packs, 5)
    assert is_packed(layer.gate) and is_packed(layer.down) and not is_packed(plain.gate)
    assert layer.gate.weight._operand()[0][2] == scalemm.prepack(plain.gate.weight, activation=activation)._packing
    assert_close(layer(*inputs), plain(*inputs))
    assert torch.equal(torch.compile(layer, backend="aot_eager", fullgraph=True)(*inputs), layer(*inputs))
    for ours, theirs in zip(gradients(layer, *inputs), gradients(plain, *inputs), strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_holds_the_plain_weight(packs, strict):
    (layer, plain), x, file = pair(packs), normal(packs, 3, K), io.BytesIO()
    address = layer._packed.data_ptr()
    program = torch.export.export(torch.nn.Sequential(layer), (x,), strict=strict)
    assert torch.equal(program.state_dict["0.data"], plain.data) and not program.constants
    assert_close(layer(x), plain(x))
    assert layer._packed.data_ptr() == address
    torch.export.save(program, file)
    assert torch.equal(torch.export.load(io.BytesIO(file.getvalue())).module()(x), plain(x))


def test_a_layer_that_was_made_in_inference_mode(packs):
    with torch.inference_mode():
        layers = experts(packs, "nvfp4"), experts(packs, "fp8_row")
        inputs = routed(packs, 3)
        results = [layer(*inputs) for layer in layers]
    for layer, result in zip(layers, results, strict=True):
        assert torch.equal(layer(*inputs), result)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_a_model_is_quantised_saved_and_loaded(packs, kind, tmp_path):
    def packed_share(model):
        parts = [each for each in model.modules() if isinstance(each, (nn.Linear, nn.GroupedLinear))]
        return sum(map(is_packed, parts)) / len(parts)

    original = language_model(kind, packs)
    model, plain = (nn.quantize_model(copy.deepcopy(original), "nvfp4", prepack=each) for each in (True, False))
    assert (packed_share(model), packed_share(plain)) == (1, 0)
    assert_same_state(model, plain)
    for name, each in (("packed", model), ("plain", plain)):
        nn.save_checkpoint(each, tmp_path / name)
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("packed", "plain")}) == 1
    loaded = nn.load_checkpoint(original, tmp_path / "plain")
    assert packed_share(loaded) == 1 and torch.equal(logits(loaded), logits(model))
    assert packed_share(nn.load_checkpoint(loaded, tmp_path / "plain", prepack=False)) == 0
    assert torch.equal(logits(loaded), logits(plain))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["nvfp4", "fp8_row"])
def test_a_cuda_graph_sees_a_state_dict_that_is_loaded_later(format):
    layer, other = (nn.Linear.from_float(normal("cuda", N, K), format) for _ in range(2))
    x, graph = normal("cuda", 5, K), torch.cuda.CUDAGraph()
    layer(x)
    with torch.cuda.graph(graph):
        result = layer(x)
    layer.load_state_dict(other.state_dict())
    graph.replay()
    assert torch.equal(result, other(x))

"""`Linear` and `Experts` against FP64, and as modules."""

import copy
import io
import pickle
from functools import partial

import pytest
import torch
from support.checker import FP8_TENSOR_CORE_TOLERANCE, SUM_TOLERANCE, assert_within_bound, expected_product
from torch._dynamo.testing import CompileCounterWithBackend

import scalemm
from scalemm import nn

from .models import BF16, F32, FORMATS, assert_near, experts, gradients, normal, routed, snapshot, values


def linear(device, format, k=200, **settings):
    return nn.Linear.from_float(normal(device, 136, k), format, normal(device, 136), **settings)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", [BF16, torch.float16, F32])
@pytest.mark.parametrize("quantizes_input", [False, True])
def test_linear(device, format, dtype, quantizes_input):
    layer = linear(device, format, input_format=format if quantizes_input else None)
    x = normal(device, 2, 3, 200).to(dtype)
    rows = scalemm.dequantize(scalemm.quantize(x.view(6, 200), format), F32) if quantizes_input else x.view(6, 200)
    tolerance = FP8_TENSOR_CORE_TOLERANCE if quantizes_input and device == "cuda" else SUM_TOLERANCE
    product = expected_product(rows, values(layer), tolerance)
    out = layer(x)
    assert (out.shape, out.dtype) == ((2, 3, 136), dtype)
    assert_within_bound(out.view(6, 136), product._replace(value=product.value + layer.bias))


@pytest.mark.parametrize("input_format", [None, "fp8_row"])
def test_linear_takes_any_leading_axes(device, input_format):
    layer, x = linear(device, "fp8_row", input_format=input_format, activation="swiglu"), normal(device, 4, 3, 200)
    with scalemm.options(batch_invariant=True):
        whole = layer(x)
        assert whole.shape == (4, 3, 68)
        for view in (lambda t: t[0, 0], lambda t: t[:, -1], lambda t: t.transpose(0, 1), lambda t: t[:0]):
            assert torch.equal(layer(view(x)), view(whole))


def looped_experts(layer, x, indices, weights):
    def project(part, rows, expert):
        return rows @ values(part)[expert].double().T + part.bias[expert]

    out = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(layer.num_experts):
        first = project(layer.gate, x.double(), expert)
        if layer.gate.activation == "swiglu_oss":
            gate, up = first[:, 0::2].clamp(max=7), first[:, 1::2].clamp(-7, 7)
            hidden = gate * torch.sigmoid(1.702 * gate) * (up + 1)
        else:
            gate, up = first.chunk(2, -1) if layer.up is None else (first, project(layer.up, x.double(), expert))
            hidden = torch.nn.functional.silu(gate) * up
        out += (weights * (indices == expert)).sum(-1, keepdim=True) * project(layer.down, hidden, expert)
    return out


# At most five roundings to bfloat16, each of at most 2^-8 and typically half of that, which add as squares.
EXPERTS_ERROR = 2**-7


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("activation", "inner"), [("swiglu", 128), ("swiglu", 96), ("swiglu_oss", 96)])
def test_experts(device, format, activation, inner):
    layer = experts(device, format, inner, activation)
    x, indices, weights = routed(device, 37)
    indices[indices == 2] = 3  # An idle expert, and some tokens that choose another twice.
    indices[0], indices[1, 0], indices[2, 1] = -1, 4, 2**32
    assert_near(layer(x, indices, weights), looped_experts(layer, x, indices, weights), EXPERTS_ERROR)


@pytest.mark.parametrize(("format", "input_format"), [("fp8_128x128", "fp8_1x128"), ("mxfp4", "mxfp8")])
def test_experts_quantise_their_inputs(device, format, input_format):
    layer, (x, indices, weights) = experts(device, format, input_format=input_format), routed(device, 150)
    rounded_x = scalemm.dequantize(scalemm.quantize(x, input_format), F32)
    out, expected = layer(x, indices, weights), looped_experts(layer, rounded_x, indices, weights)
    assert_near(out, expected, 2**-4)  # The hidden values are rounded to three bits too.
    assert (out - expected).norm() > EXPERTS_ERROR * expected.norm()


@pytest.mark.parametrize("activation", ["swiglu", "geglu", "swiglu:0.5", "swiglu_oss:2"])
@pytest.mark.parametrize("inner", [128, 96])
def test_experts_are_one_call_unless_a_part_has_a_hook(device, activation, inner):
    layer, inputs, seen = experts(device, "fp8_128x128", inner, activation), routed(device, 9), []
    with scalemm.explain() as plans:
        fused = layer(*inputs)
    assert [plan.text.splitlines()[-1] for plan in plans] == ["sum each token's rows"]
    layer.down.register_forward_hook(lambda *_: seen.append(True))
    assert_near(layer(*inputs), fused.double(), EXPERTS_ERROR)
    assert seen


def test_experts_take_any_leading_axes(device):
    layer, inputs = experts(device, "nvfp4"), routed(device, 6)
    assert torch.equal(layer(*(part.view(2, 3, -1) for part in inputs)), layer(*inputs).view(2, 3, 128))
    assert layer(*(part[:0] for part in inputs)).shape == (0, 128)


@pytest.fixture(params=["linear", "experts"])
def make(request, device):
    """Gives a layer of a format, and arguments for it."""
    if request.param == "linear":
        return lambda format, **settings: (linear(device, format, **settings), (normal(device, 5, 200),))
    return lambda format, **settings: (experts(device, format, **settings), routed(device, 5))


def through_torch_save(layer):
    file = io.BytesIO()
    torch.save(layer, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("format", ["fp8_128x128", "mxfp8", "nvfp4"])
def test_layers_survive_copies_moves_and_casts(device, make, format):
    layer, inputs = make(format)
    restored, _ = make(format)
    restored.load_state_dict(layer.state_dict())
    copies = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), through_torch_save(layer), restored]
    copies += [copy.deepcopy(layer).to("cpu").to(device), copy.deepcopy(layer).float().to(device, BF16)]
    emptied = copy.deepcopy(layer).to("meta").to_empty(device=device)
    emptied.load_state_dict(layer.state_dict())
    expected = layer(*inputs)
    for other in (*copies, emptied):
        assert snapshot(other) == snapshot(layer)
        assert torch.equal(other(*inputs), expected)
        for mine, theirs in zip(layer.buffers(), other.buffers(), strict=True):
            assert mine.stride() == theirs.stride()
            assert mine.data_ptr() != theirs.data_ptr()


@pytest.mark.parametrize(
    ("format", "input_format", "dtype"),
    [("fp8_128x128", "fp8_1x128", BF16), ("nvfp4", None, F32), ("mxfp4", None, BF16)],
)
def test_one_compiled_graph_serves_every_number_of_tokens(device, make, format, input_format, dtype):
    layer, (x, *routing) = make(format, input_format=input_format)
    torch.compiler.reset()
    # On the CPU, Inductor would spend most of a minute in the C++ compiler.
    backend = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for tokens in (5, 3):
        inputs = [part[:tokens].clone() for part in (x.to(dtype), *routing)]
        for part in inputs:
            torch._dynamo.mark_dynamic(part, 0)
        assert_near(compiled(*inputs), layer(*inputs), 2**-8)
    assert backend.frame_count == 1


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize(("format", "input_format"), [("fp8_128x128", "fp8_1x128"), ("nvfp4", None)])
def test_a_cuda_graph_follows_new_inputs_and_routing(make, format, input_format):
    (layer, inputs), (_, later) = make(format, input_format=input_format), make(format)
    expected = layer(*later)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(*inputs)
    for static, new in zip(inputs, later, strict=True):
        static.copy_(new)
    graph.replay()
    assert torch.equal(out, expected)


@pytest.mark.parametrize("format", ["fp8_row", "mxfp8", "nvfp4"])
def test_no_change_of_dtype_touches_the_weight(make, format):
    layer, _ = make(format)
    before = {name: buffer.clone() for name, buffer in layer.named_buffers()}
    for dtype in (torch.float16, torch.float64, F32):
        for changed in (copy.deepcopy(layer).type(dtype), copy.deepcopy(layer).to(dtype)):
            assert {bias.dtype for bias in changed.parameters()} == {dtype}
            assert {part.weight.dtype for part in changed.modules() if hasattr(part, "weight")} == {dtype}
            for name, buffer in changed.named_buffers():
                assert buffer.dtype == before[name].dtype
                assert torch.equal(buffer.view(torch.uint8), before[name].view(torch.uint8))


def test_a_state_dict_that_was_converted_is_refused(device):
    layer = linear(device, "fp8_row")
    state = layer.state_dict()
    with pytest.raises(ValueError, match=r"scales is torch\.float16 but this fp8_row layer needs torch\.float32"):
        layer.load_state_dict(state | {"scales": state["scales"].half()})


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("input_format", [None, "fp8_row"])
def test_under_autocast_a_layer_stands_in_for_pytorchs(device, dtype, input_format):
    layer = linear(device, "mxfp8", input_format=input_format)
    for x in (normal(device, 5, 200, dtype=each) for each in (F32, BF16, torch.float16)):
        with torch.autocast(device, dtype):
            out = layer(x)
        assert out.dtype == dtype
        assert torch.equal(out, layer(x.to(dtype)))


@pytest.mark.parametrize("format", FORMATS)
def test_an_exported_layer_can_be_saved(make, format):
    (layer, inputs), file = make(format), io.BytesIO()
    torch.export.save(torch.export.export(layer, inputs), file)
    for part in layer.modules():
        part.prepack = False  # The program holds plain weights, whose kernels sum in their own order.
    assert torch.equal(torch.export.load(io.BytesIO(file.getvalue())).module()(*inputs), layer(*inputs))


@pytest.mark.parametrize("format", ["fp8_row", "mxfp4"])
def test_rows_that_need_aligning_are_stored_whole(device, format):
    """PyTorch's exporter and safetensors take only tensors that fill their memory."""
    safetensors = pytest.importorskip("safetensors.torch")
    layer, restored, x = linear(device, format), linear(device, format), normal(device, 5, 200)
    for each in (layer, copy.deepcopy(layer).to("cpu"), through_torch_save(layer)):
        assert each.weight.data.stride(0) % 16 == 0
        assert all(buffer.is_contiguous() for buffer in each.buffers())
    state = layer.state_dict()
    assert state["data"].shape == layer.weight.data.shape
    assert torch.equal(torch.func.functional_call(restored, state, x), layer(x))
    state["scales"] = state["scales"].view(layer.scales.dtype)
    restored.load_state_dict(safetensors.load(safetensors.save(state)))
    assert torch.equal(restored(x), layer(x))
    with pytest.raises(RuntimeError, match="size mismatch for data"):
        linear(device, format, k=202).load_state_dict(state)


@pytest.mark.parametrize("input_format", [None, *FORMATS])
def test_batch_invariance_is_kept_or_refused(make, input_format):
    layer, (x, *routing) = make("fp8_row", input_format=input_format)
    x[3] *= 3
    with scalemm.options(batch_invariant=True):
        if input_format in ("fp8", "fp8_128x128", "nvfp4"):
            with pytest.raises((ValueError, NotImplementedError), match="batch_invariant"):
                layer(x, *routing)
        else:
            assert torch.equal(layer(*(part[:1] for part in (x, *routing))), layer(x, *routing)[:1])


@pytest.mark.parametrize("input_format", [None, *FORMATS])
@pytest.mark.parametrize("junk", [1e30, torch.inf, torch.nan])
def test_what_is_routed_to_no_expert_affects_nothing(device, input_format, junk):
    layer, (x, indices, weights) = experts(device, "fp8_row", input_format=input_format), routed(device, 9)
    indices[2], indices[5], indices[7, 1] = -1, 4, -1
    expected = layer(x, indices, weights)
    x[2], x[5], weights[2], weights[5], weights[7, 1] = (junk,) * 5
    assert torch.equal(layer(x, indices, weights), expected)
    assert not expected[[2, 5]].any()
    assert all(each.isfinite().all() for each in gradients(layer, x, indices, weights))


@pytest.mark.parametrize("name", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "uint64"])
def test_indices_may_have_any_integer_type(device, name):
    """There are more experts than the narrow types can count."""
    layer = nn.Experts.from_float(normal(device, 260, 32, 16), normal(device, 260, 16, 16), "fp8_row")
    x, weights = normal(device, 3, 16), normal(device, 3, 2)
    indices = torch.tensor([[0, 127], [100, 3], [5, 255 if name != "int8" else -1]])
    expected = layer(x, indices.to(device), weights)
    assert torch.equal(layer(x, indices.to(getattr(torch, name)).to(device), weights), expected)


def test_a_calibrated_input_scale_is_applied(device):
    """The scales are small enough to clip, which those found from the input never do."""
    x, scales = normal(device, 6, 128), torch.tensor([2.0**-9, 2.0**-10, 2.0**-8], device=device)
    grouped = nn.GroupedLinear.from_float(normal(device, 3, 40, 128), "fp8", input_format="fp8")
    grouped.input_scale = scales
    out = grouped(x, torch.tensor([0, 2, 2, 6], dtype=torch.int32, device=device))
    for group, rows in ((0, slice(2)), (2, slice(2, 6))):
        rounded = (x[rows] / scales[group]).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scales[group]
        dense = nn.Linear(grouped.weight.matrices(group), input_format="fp8")
        dense.input_scale = scales[group].reshape(1)
        with scalemm.options(batch_invariant=True):
            assert_near(dense(x[rows]), rounded @ values(dense).T, 2**-8)
        assert_near(out[rows], rounded @ values(dense).T, 2**-8)


@pytest.mark.parametrize(("format", "count"), [("fp8", 1), ("nvfp4", 4)])
def test_experts_apply_calibrated_input_scales(device, format, count):
    stacks = normal(device, 4, 64, 128), normal(device, 4, 128, 32)
    layer = nn.Experts.from_float(*stacks, format, input_format=format)
    args = normal(device, 2, 128), torch.tensor([[0, 3], [2, 1]], device=device), normal(device, 2, 2)
    uncalibrated, steps = layer(*args), torch.arange(1, count + 1, device=device) / count
    layer.gate.input_scale, layer.down.input_scale = steps * 2.0**-10, steps * 2.0**-6
    weights = layer.gate._for_product(), layer.down._for_product()
    expected = scalemm.moe(args[0], *weights, *args[1:], input_format=format, input_scales=(2.0**-10, 2.0**-6))
    assert not torch.equal(uncalibrated, expected)
    assert torch.equal(layer(*args), expected)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("format", "inner"), [("nvfp4", 128), ("fp8_128x128", 96)])
def test_gradients(device, format, inner, compiled):
    def run(layer):
        torch.compiler.reset()
        return torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer

    dense, x = linear(device, format, activation="gelu"), normal(device, 2, 3, 200) / 8
    (expected,) = gradients(lambda x: torch.nn.functional.gelu(x @ values(dense).T + dense.bias), x.float())
    assert_near(gradients(run(dense), x)[0], expected, 2**-6)
    mixture, (x, indices, weights) = experts(device, format, inner), routed(device, 11)
    indices[0, 1] = -1
    wanted = gradients(partial(looped_experts, mixture), x.double(), indices, weights.double())
    for actual, expected in zip(gradients(run(mixture), x, indices, weights), wanted, strict=True):
        assert_near(actual.flatten(), expected.flatten(), 2**-6)


def test_bad_input(device):
    weight, mixture = scalemm.quantize(normal(device, 7, 32), "fp8"), experts(device, "fp8")
    x, indices, weights = routed(device, 3)
    for call, message in [
        (lambda: nn.Linear(x), "weight is a Tensor but must be a Quantized"),
        (lambda: nn.GroupedLinear(weight), "must have 3 axes"),
        (lambda: nn.Linear(weight, x[0]), r"bias has shape \(128,\) but must have shape \(7,\)"),
        (lambda: nn.Linear(weight, input_format="int3"), "input_format is 'int3'"),
        (lambda: nn.Linear(weight, activation="swiglu"), "7 rows but swiglu needs an even number"),
        (lambda: nn.Linear(weight)(x), "x has 128 features but must have 32"),
        (lambda: nn.Linear(weight).double()(x[:, :32].double()), "x is torch.float64 but must be"),
        (lambda: nn.Experts(mixture.down, mixture.down), "gate.activation is None"),
        (lambda: nn.Experts(mixture.gate, experts(device, "fp8", 96).down), r"down has shape \(4, 128, 96\)"),
        (lambda: mixture(x, indices[:2], weights[:2]), r"each token of x \(3, 128\)"),
        (lambda: mixture(x, weights, indices), "indices is torch.float32"),
        (lambda: mixture(x, indices.bool(), weights), "indices is torch.bool"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()

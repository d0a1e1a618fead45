"""`prepack`: the values and products of the plain weight, under every mode of PyTorch and in every framework."""

import copy
import io
import pickle
from dataclasses import replace

import pytest
import torch
from operands import BF16, F16, F32, assert_same_bits, check, normal, offsets
from torch.utils.flop_counter import FlopCounterMode

import scalemm

N, K = 192, 512
LAYOUTS = {
    "nvfp4": ("nvfp4", BF16, False, None),
    "mxfp4": ("mxfp4", BF16, False, None),
    "mxfp4 for fp8": ("mxfp4", BF16, False, "fp8_row"),
    "int4 in f16": ("int4_1x128", F16, True, None),
    "int4 in long groups": ("int4_1x256", BF16, False, None),
    "int4 in short groups": ("int4_1x32", F16, True, None),
}


def is_packed(weight):
    return weight._packing is not None


def assert_same_parts(actual, expected):
    assert (actual.format, actual.shape, actual.dtype) == (expected.format, expected.shape, expected.dtype)
    for name, part in expected.parts().items():
        if part is None:
            assert actual.parts()[name] is None
        else:
            assert_same_bits(actual.parts()[name], part)


def assert_close(actual, expected):
    """On a GPU, a packed weight has a kernel of its own, which sums in another order."""
    tolerance = 2**-6 * actual.is_cuda
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance * expected.abs().max().item())


def nvfp4(device, *stack, n=N, k=K):
    return scalemm.quantize(normal(device, *stack, n, k) / 16, "nvfp4")


@pytest.mark.parametrize("stack", [(), (3,)])
@pytest.mark.parametrize("activation", [None, "swiglu"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_packed_weight_has_the_bytes_and_products_of_the_plain_one(packs, layout, activation, stack):
    format, dtype, zero_points, input_format = LAYOUTS[layout]
    values = normal(packs, *stack, N, K, dtype=dtype)
    values[..., 5, :64] = 0
    weight = scalemm.quantize(values, format, zero_points=zero_points)
    settings = {"input_format": input_format, "activation": activation}
    packed = scalemm.prepack(weight, **settings)
    assert is_packed(packed) and not hasattr(packed, "data")
    assert (packed.format, packed.shape, packed.device) == (format, weight.shape, weight.device)
    assert packed.nbytes <= 1.03 * weight.nbytes
    assert_same_parts(packed.unpack(), weight)
    for result_dtype in (BF16, F16, F32):
        assert_same_bits(scalemm.dequantize(packed, result_dtype), scalemm.dequantize(weight, result_dtype))

    x, rows = normal(packs, 7, K, dtype=dtype), [offsets(packs, (2, 0, 4))] if stack else []
    product = scalemm.grouped_linear if stack else scalemm.linear
    for each in (settings, {"input_format": "fp8_1x128", "activation": "relu"}):
        assert_close(product(x, packed, *rows, **each), product(x, weight, *rows, **each))


def test_a_product_is_within_the_bound(packs):
    x, weight = normal(packs, 2, 5, K), nvfp4(packs)
    out = scalemm.linear(x, scalemm.prepack(weight), out_dtype=F32)
    check(out.flatten(0, 1), x.flatten(0, 1).double(), scalemm.dequantize(weight, F32).double(), narrow=False)


@pytest.mark.parametrize("format", scalemm.FORMATS)
@pytest.mark.parametrize("shape", [(64, 1024), (10, 200), (0, 128)])
def test_every_format_gives_a_weight_that_shares_no_memory(packs, format, shape):
    x, weight = normal(packs, 3, shape[1]), scalemm.quantize(normal(packs, *shape), format)
    kept, packed = copy.deepcopy(weight), scalemm.prepack(weight)
    for part in (*weight.parts().values(), *packed.unpack().parts().values()):
        if part is not None:
            (part.view(torch.uint8) if part.itemsize == 1 else part).zero_()
    assert_same_parts(packed.unpack(), kept)
    if shape[0]:
        assert_close(scalemm.linear(x, packed), scalemm.linear(x, kept))


def test_a_weight_stays_plain_if_the_layout_would_grow_or_change_it(packs):
    assert not is_packed(scalemm.prepack(scalemm.quantize(normal(packs, 65, K), "int4_1x128")))
    values = normal(packs, N, K)
    values[3, :32] *= 2.0**-40
    weight = scalemm.quantize(values, "mxfp4")
    packed = scalemm.prepack(weight)
    assert not is_packed(packed)
    assert_same_parts(packed.unpack(), weight)


def test_an_order_of_k_is_kept(packs):
    order = torch.randperm(K, device=packs).int()
    x, weight = normal(packs, 3, K), replace(scalemm.quantize(normal(packs, N, K), "int4_1x128"), k_order=order)
    packed = scalemm.prepack(weight)
    assert is_packed(packed)
    assert_same_parts(packed.unpack(), weight)
    assert_close(scalemm.linear(x, packed), scalemm.linear(x, weight))


def test_copies_are_packed_and_pickles_hold_plain_bytes(packs):
    weight = nvfp4(packs, 2)
    packed, stored = scalemm.prepack(weight, activation="swiglu"), io.BytesIO()
    torch.save(packed, stored)
    assert weight.data.cpu().numpy().tobytes() in stored.getvalue()
    for other in (copy.deepcopy(packed), pickle.loads(pickle.dumps(packed)), packed.to(packs)):
        assert other._packing == packed._packing
        assert_same_parts(other.unpack(), weight)
    torch.save(packed, old_kind := io.BytesIO(), _use_new_zipfile_serialization=False)
    assert_same_parts(torch.load(io.BytesIO(old_kind.getvalue()), weights_only=False).unpack(), weight)
    assert_same_parts(packed.to("cpu").unpack(), weight.to("cpu"))
    for which in (1, slice(1, 2)):
        assert_same_parts(packed.matrices(which).unpack(), weight.matrices(which))


def test_quantised_inputs_and_results(packs):
    weight, x = nvfp4(packs, n=256), scalemm.quantize(normal(packs, 2, 3, K), "nvfp4")
    packed = scalemm.prepack(weight, input_format="nvfp4")
    assert_close(scalemm.linear(x, packed), scalemm.linear(x, weight))
    result = scalemm.linear(x.matrices(0), packed, out_format="fp8_1x128")
    expected = scalemm.linear(x.matrices(0), weight, out_dtype=F32)
    torch.testing.assert_close(scalemm.dequantize(result, F32), expected, rtol=0.07, atol=0.01)


@pytest.mark.parametrize("has_up", [False, True])
def test_a_layer_of_experts(packs, has_up):
    first, up, down = nvfp4(packs, 4, n=128 if has_up else 256), nvfp4(packs, 4, n=128), nvfp4(packs, 4, n=K, k=128)
    plain = {"gate_up": first, "down": down} | ({"up": up} if has_up else {})
    packed = {name: scalemm.prepack(weight) for name, weight in plain.items()}
    packed["gate_up"] = scalemm.prepack(first, activation=None if has_up else "swiglu")
    weights, indices = torch.randn(5, 4, device=packs).softmax(-1).topk(2)
    call = {"x": normal(packs, 5, K), "indices": indices, "weights": weights}
    workspace = torch.empty(scalemm.moe_workspace_bytes(16, 2, **packed), dtype=torch.uint8, device=packs)
    assert_close(scalemm.moe(**call, **packed, workspace=workspace), scalemm.moe(**call, **plain))
    with FlopCounterMode(display=False) as counter:
        scalemm.moe(**call, **packed)
    assert counter.get_total_flops() == 2 * 10 * 3 * 128 * K


@pytest.mark.parametrize("activation", [None, "swiglu"])
@pytest.mark.parametrize("stack", [(), (3,)])
def test_gradients(packs, stack, activation):
    weight, x = nvfp4(packs, *stack), normal(packs, 6, K).requires_grad_()
    product, rows = (scalemm.grouped_linear, [offsets(packs, (2, 0, 4))]) if stack else (scalemm.linear, [])

    def gradient(weight, product=product):
        return torch.autograd.grad(product(x, weight, *rows, activation=activation).square().sum(), x)[0]

    packed = scalemm.prepack(weight, activation=activation)
    assert_close(gradient(packed), gradient(weight))
    torch.compiler.reset()
    assert_close(gradient(packed, torch.compile(product, backend="aot_eager", fullgraph=True)), gradient(weight))


def test_compiling_serves_weights_of_several_shapes(packs):
    torch.compiler.reset()
    compiled = torch.compile(scalemm.linear, backend="aot_eager", fullgraph=True)
    for rows, n in ((3, 64), (5, 128), (9, 70), (2, 192)):
        x, packed = normal(packs, rows, K), scalemm.prepack(nvfp4(packs, n=n))
        assert_same_bits(compiled(x, packed), scalemm.linear(x, packed))


@pytest.mark.parametrize("strict", [False, True])
def test_exporting_packed_bytes_is_refused(packs, strict):
    packed = scalemm.prepack(nvfp4(packs))

    class Layer(torch.nn.Module):
        def forward(self, x):
            return scalemm.linear(x, packed)

    with pytest.raises(Exception, match="prepack=False"):
        torch.export.export(Layer(), (normal(packs, 3, K),), strict=strict)


def test_plans_profiles_and_counts(packs):
    x, weight = normal(packs, 3, K), nvfp4(packs)
    with FlopCounterMode(display=False) as counter, scalemm.explain() as plans:
        scalemm.linear(x, packed := scalemm.prepack(weight))
    assert is_packed(packed) and counter.get_total_flops() == 2 * 3 * N * K
    assert [(plan.shape, plan.formats) for plan in plans] == [((3, N, K), ("bfloat16", "nvfp4", "bfloat16"))]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        scalemm.linear(x, packed)
    assert "scalemm::linear" in {event.name for event in profile.events()}


def test_what_does_not_fit_is_refused_by_name(packs):
    packed = scalemm.prepack(nvfp4(packs))
    with pytest.raises(ValueError, match=rf"weight has shape \({N}, {K}\), but their K must agree"):
        scalemm.linear(normal(packs, 3, 256), packed)
    with pytest.raises(ValueError, match=rf"weight has shape \({N}, {K}\) but must have 3 axes"):
        scalemm.grouped_linear(normal(packs, 3, K), packed, offsets(packs, (3,)))
    with pytest.raises(ValueError, match="weight is a Tensor"):
        scalemm.prepack(normal(packs, N, K))
    for setting in ("input_format", "activation"):
        with pytest.raises(ValueError, match=f"{setting} is 'other'"):
            scalemm.prepack(nvfp4(packs), **{setting: "other"})
    if packs == "cuda":
        with pytest.raises(ValueError, match="weight is on cuda:0 but must be on the device of x"):
            scalemm.linear(normal("cpu", 3, K), packed)


@pytest.mark.parametrize("module", ["numpy", "jax.numpy"])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8_row"])
def test_other_frameworks(monkeypatch, module, format):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    monkeypatch.setattr("scalemm._prepacked.assumed_capability", 90)
    arrays, half = pytest.importorskip(module), pytest.importorskip("ml_dtypes").bfloat16
    x, values = (arrays.asarray(torch.randint(-2, 3, (rows, K)).numpy().astype(half)) for rows in (3, N))
    packed = scalemm.prepack(weight := scalemm.quantize(values, format))
    assert is_packed(packed) == ("fp4" in format)
    assert packed.unpack().stored_scales.tobytes() == weight.stored_scales.tobytes()
    assert arrays.allclose(*(scalemm.linear(x, each, out_dtype="float32") for each in (packed, weight)), atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["nvfp4", "fp8_row"])
def test_a_cuda_graph_replays_a_product(format):
    x, graph = normal("cuda", 5, K), torch.cuda.CUDAGraph()
    packed = scalemm.prepack(scalemm.quantize(normal("cuda", N, K), format))
    scalemm.linear(x, packed)
    with torch.cuda.graph(graph):
        result = scalemm.linear(x, packed)
    x.copy_(normal("cuda", 5, K))
    graph.replay()
    assert_same_bits(result, scalemm.linear(x, packed))

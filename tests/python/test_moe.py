"""`moe` against FP64 and against its own parts, with bad routes, and under PyTorch's tools."""

import random
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from operands import BF16, F16, F32, assert_same_bits, normal
from support.binding import Activation
from support.checker import Expected
from support.oracle import activate
from torch.utils.flop_counter import FlopCounterMode

import scalemm
from scalemm import FORMATS, Quantized

ACTIVATIONS = ["swiglu", "swiglu:1", "swiglu_oss", "geglu", "geglu_tanh", "silu", "gelu", "relu2"]
NAN = float("nan")


def values(operand):
    return (scalemm.dequantize(operand, F32) if not isinstance(operand, torch.Tensor) else operand).double()


@dataclass
class Layer:
    gate_up: object
    down: object
    settings: dict = field(default_factory=dict)

    @staticmethod
    def random(device, format_, experts=5, h=256, i=128, dtype=BF16, biases=False, has_up=False, **settings):
        def matrices(rows, k):
            real = (normal(device, experts, rows, k, dtype=F32) * k**-0.5).to(dtype)
            return real if format_ is None else scalemm.quantize(real, format_)

        n = 2 * i if scalemm.is_gated(settings.get("activation", "swiglu")) and not has_up else i
        if has_up:
            settings["up"] = matrices(i, h)
        for name, columns in {"gate_up_bias": n, "down_bias": h, **({"up_bias": i} if has_up else {})}.items():
            if biases:
                settings[name] = normal(device, experts, columns, dtype=dtype) / 4
        return Layer(matrices(n, h), matrices(h, i), settings)

    def __call__(self, x, indices, weights, **more):
        return scalemm.moe(x, self.gate_up, self.down, indices, weights, **{**self.settings, **more})

    def _quantized(self, rows, which):
        """The values that a product reads of these rows, which all count towards a scale that they share."""
        format_, scales = self.settings.get("input_format"), self.settings.get("input_scales")
        if format_ is None or len(rows) == 0:
            return rows.double()
        return values(scalemm.quantize(rows, format_, scale=scales and scales[which]))

    def _times(self, name, rows, chosen):
        matrices = values(
            {"gate_up": self.gate_up, "down": self.down}.get(name) if name != "up" else self.settings[name]
        )
        result = rows.new_zeros(len(rows), matrices.shape[1])
        for expert in chosen.unique().tolist():
            result[chosen == expert] = rows[chosen == expert] @ matrices[expert].T
        return result

    def _bias(self, name, chosen):
        return self.settings[f"{name}_bias"].double()[chosen] if f"{name}_bias" in self.settings else 0

    def expected(self, x, indices, weights, hidden_dtype):
        """In FP64, but with the inputs of both products quantised."""
        get, chosen = self.settings.get, indices.flatten().long()
        if (expert_map := get("expert_map")) is not None:
            is_named = (chosen >= 0) & (chosen < len(expert_map))
            chosen = expert_map.long()[chosen.where(is_named, 0)].where(is_named, -1)
        routes = ((chosen >= 0) & (chosen < self.down.shape[0])).nonzero()[:, 0]
        chosen, order = chosen[routes].sort(stable=True)
        tokens, factors = routes[order] // indices.shape[-1], weights.flatten()[routes[order], None].double()
        rows = values(x)[tokens] if isinstance(x, Quantized) else self._quantized(x[tokens], 0)
        before, after = (factors, 1) if get("weights_on_input") else (1, factors)
        names = ("gate_up", "up") if "up" in self.settings else ("gate_up",)
        sums = [before * self._times(name, rows, chosen) + self._bias(name, chosen) for name in names]
        name, _, limit = get("activation", "swiglu").partition(":")
        sums = torch.stack(sums, -1).flatten(1) if name == "swiglu_oss" else torch.cat(sums, -1)
        hidden = activate(Expected(sums, 0 * sums), Activation[name.upper()], float(limit or 0)).value
        results = self._times("down", self._quantized(hidden.to(hidden_dtype), 1), chosen) + self._bias("down", chosen)
        return results.new_zeros(x.shape[0], results.shape[1]).index_add_(0, tokens, after * results)

    def check(self, x, indices, weights, **more):
        """The least error in a hidden value can move it by a whole step of `input_format`, but only now and then."""
        out = self(x, indices, weights, **more)
        # The hidden values are rounded to the dtype of x, unless the first product's epilogue quantises them.
        choices = [self.expected(x, indices, weights, dtype) for dtype in (F32, F16 if x.dtype == F16 else BF16)]
        expected = min(choices, key=lambda choice: (out - choice).norm())
        format_ = self.settings.get("input_format")
        step = 2**-6 if format_ is None else 2**-1 if FORMATS[format_].elements_per_byte == 2 else 2**-3
        assert out.shape == expected.shape
        assert ((out - expected).norm(dim=-1) <= step * expected.norm(dim=-1)).all()
        assert (out - expected).norm() <= max(step / 5, 0.006) * expected.norm()
        return out


def routing(device, tokens, top_k, experts, dtype=torch.int32, least=0):
    generator = torch.Generator().manual_seed(tokens)
    indices = torch.randint(least, experts, (tokens, top_k), generator=generator)
    return indices.to(device, dtype), (0.2 + torch.rand(tokens, top_k, generator=generator)).to(device)


@pytest.mark.parametrize("format_", [None, *FORMATS])
def test_every_format_of_weights(device, format_):
    Layer.random(device, format_, biases=True).check(normal(device, 19, 256), *routing(device, 19, 3, 5))


@pytest.mark.parametrize("format_", FORMATS)
@pytest.mark.parametrize("tokens", [1, 70])
def test_every_format_of_inputs(device, format_, tokens):
    layer = Layer.random(device, format_, i=384, input_format=format_)
    x, routes = normal(device, tokens, 256), routing(device, tokens, 3, 6, least=-1)
    layer.check(x, *routes)
    layer.check(quantized := scalemm.quantize(x, format_), *routes)
    if FORMATS[format_].element == FORMATS["fp8"].element and FORMATS[format_][1:3] == FORMATS["fp8_row"][1:3]:
        with scalemm.options(batch_invariant=tokens <= 16):  # Otherwise a row's scale is applied at another point.
            assert_same_bits(layer(x, *routes), layer(quantized, *routes))


@pytest.mark.gpu
@pytest.mark.parametrize("format_", [None, "fp8_128x128", "mxfp4", "nvfp4", "int4_1x128"])
@pytest.mark.parametrize("input_format", [None, "fp8_1x128"])
def test_the_portable_kernels_run_a_layer(format_, input_format):
    layer = Layer.random("cuda", format_, input_format=input_format)
    with scalemm.options(kernel="portable"):
        layer.check(normal("cuda", 90, 256), *routing("cuda", 90, 3, 6, least=-1))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("has_up", [False, True])
def test_activations(device, activation, has_up):
    x, routes = 2 * normal(device, 9, 136), routing(device, 9, 2, 5)
    layer = Layer.random(device, "fp8_row", h=136, i=75, biases=True, has_up=has_up, activation=activation)
    if has_up and not scalemm.is_gated(activation):
        with pytest.raises(ValueError, match="must be a gated one"):
            layer(x, *routes)
    else:
        layer.check(x, *routes)


@pytest.mark.parametrize("seed", range(32))
def test_random_layers(device, seed):
    draw = random.Random(seed)
    experts, top_k = draw.choice([1, 3, 8, 33, 70]), draw.choice([1, 2, 6, 8, 32])
    tokens = draw.choice([1, 2, 16, 17, 100, 333, 1500 if device != "cpu" else 5])
    h, i = draw.choice([(64, 64), (256, 128), (160, 288), (72, 88), (640, 96)])
    format_ = draw.choice([None, "fp8", "fp8_row", "fp8_128x128", "mxfp4", "nvfp4", "mxfp8"])
    dtype, activation = draw.choice([BF16, BF16, F16]), draw.choice(ACTIVATIONS)
    settings = {"input_format": draw.choice([None, None, "fp8", "fp8_row", "fp8_1x128", "fp8_1x128_pow2", "mxfp8"])}
    if settings["input_format"] == "fp8" and draw.random() < 0.5:
        settings["input_scales"] = 0.02, torch.tensor(0.1, device=device)
    named = experts
    if draw.random() < 0.3:
        named = 3 * experts
        settings["expert_map"] = torch.tensor([draw.randrange(-2, experts + 2) for _ in range(named)]).int().to(device)
    has_up = scalemm.is_gated(activation) and draw.random() < 0.25
    settings |= {"activation": activation, "weights_on_input": draw.random() < 0.25}
    layer = Layer.random(device, format_, experts, h, i, dtype, draw.random() < 0.5, has_up, **settings)
    x = normal(device, tokens, h + 9, dtype=dtype)[:, 1 : h + 1]
    x = x.contiguous() if draw.random() < 0.7 else x
    indices, weights = routing(device, tokens, top_k, named + 1, draw.choice([torch.int32, torch.int64]), least=-1)
    weights = weights.to(draw.choice([F32, F32, BF16, F16]))
    with scalemm.options(sm_count=draw.choice([None, None, 1, 3])):
        out = layer.check(x, indices, weights, out_dtype=draw.choice([None, F32]))
        size = scalemm.moe_workspace_bytes(
            tokens + 7, top_k, layer.gate_up, layer.down,
            up=layer.settings.get("up"), activation=activation, input_format=settings["input_format"],
        )  # fmt: skip
        workspace = torch.full((size,), 0xFF, dtype=torch.uint8, device=device)
        assert_same_bits(layer(x, indices, weights, out=torch.full_like(out, NAN), workspace=workspace), out)


FEW_TOKENS = [
    ("fp8_128x128", "fp8_1x128"),
    ("fp8_row", "fp8_row"),
    ("mxfp4", "fp8_row"),
    ("mxfp4", "fp8_1x128_pow2"),
    ("mxfp4", None),
    ("nvfp4", None),
    ("int4_1x32", None),
    ("int4_1x128", None),
]


@pytest.mark.parametrize(("format_", "input_format"), FEW_TOKENS)
@pytest.mark.parametrize(
    ("experts", "top_k", "tokens"), [(4, 1, 1), (8, 6, 7), (3, 2, 16), (70, 8, 9), (130, 7, 16), (1024, 32, 16)]
)
def test_few_tokens_with_packed_weights(device, format_, input_format, experts, top_k, tokens):
    draw = random.Random(f"{format_} {input_format} {experts}")
    experts, dtype = min(experts, 40) if device == "cpu" else experts, draw.choice([BF16, F16])
    settings = {"input_format": input_format, "activation": draw.choice(["swiglu", "swiglu_oss", "relu2"])}
    if draw.random() < 0.5:
        settings["expert_map"] = (
            torch.tensor([draw.randrange(-1, experts + 1) for _ in range(experts)]).int().to(device)
        )
    layer = Layer.random(device, format_, experts, 640, 128, dtype, draw.random() < 0.5, **settings)
    gate_up = scalemm.prepack(layer.gate_up, input_format=input_format, activation=settings["activation"])
    packed = Layer(gate_up, scalemm.prepack(layer.down, input_format=input_format), layer.settings)
    x = normal(device, tokens, 648, dtype=dtype)[:, :640]
    indices, weights = routing(device, tokens, top_k, experts + 1, draw.choice([torch.int32, torch.int64]), least=-1)
    with scalemm.options(sm_count=draw.choice([None, None, 3])), scalemm.explain() as plans:
        out = packed.check(x, indices, weights)
        lost = tokens // 2
        x[lost] = NAN
        others = torch.arange(tokens, device=device) != lost
        assert_same_bits(packed(x, indices, weights)[others], out[others])
    if device != "cpu" and torch.cuda.get_device_capability() == (9, 0):
        assert plans[0].launches == 3


PLAIN_WEIGHTS = ["fp8_128x128", "fp8_row", "mxfp8", "mxfp4", "nvfp4", "int8_row", "int4_1x128", "int4_1x32"]


@pytest.mark.parametrize(
    ("format_", "input_format", "dtype"),
    [(format_, None, dtype) for format_ in (None, *PLAIN_WEIGHTS) for dtype in (BF16, F16)]
    + [(format_, "fp8_1x128", BF16) for format_ in ("mxfp8", "mxfp4", "nvfp4", "int4_1x128", "int4_1x32")]
    + [("nvfp4", "fp8", F16)],
    ids=str,
)
@pytest.mark.parametrize(
    ("experts", "top_k", "tokens", "h", "i"),
    [(4, 1, 1, 2304, 640), (3, 5, 16, 640, 384), (70, 8, 9, 416, 160), (1024, 32, 16, 160, 96)],
)
def test_few_tokens_with_plain_weights(device, format_, input_format, dtype, experts, top_k, tokens, h, i):
    """The second shape gives an expert more tokens than one tile holds."""
    draw = random.Random(f"{format_} {input_format} {dtype} {experts}")
    experts = min(experts, 12) if device == "cpu" else experts
    settings = {"input_format": input_format, "activation": draw.choice(["swiglu", "swiglu_oss", "relu2"])}
    if input_format == "fp8":
        settings["input_scales"] = 0.02, 0.1
    if experts > 4 and draw.random() < 0.5:
        settings["expert_map"] = routing(device, 1, experts, experts + 1, least=-1)[0][0]
    layer = Layer.random(device, format_, experts, h, i, dtype, draw.random() < 0.5, **settings)
    x, spare = normal(device, tokens, h + 8, dtype=dtype)[:, :h], int(tokens > 1)
    routes = routing(device, tokens, top_k, experts + spare, draw.choice([torch.int32, torch.int64]), least=-spare)
    with scalemm.options(sm_count=draw.choice([None, None, 3])), scalemm.explain() as plans:
        out = layer.check(x, *routes)
        x[tokens // 2] = NAN
        others = torch.arange(tokens, device=device) != tokens // 2
        assert_same_bits(layer(x, *routes)[others], out[others])
    assert device == "cpu" or plans[0].launches == 3


@pytest.mark.parametrize(
    ("format_", "input_format"),
    [*((format_, None) for format_ in PLAIN_WEIGHTS), ("mxfp4", "fp8_1x128"), ("int4_1x128", "fp8_row")],
)
def test_many_tokens_with_plain_weights(device, format_, input_format):
    tokens = 40 if device == "cpu" else 1500
    layer = Layer.random(device, format_, 8, h=416, i=608, input_format=input_format)
    size = scalemm.moe_workspace_bytes(tokens, 4, layer.gate_up, layer.down, input_format=input_format)
    workspace = torch.full((size,), 0xFF, dtype=torch.uint8, device=device)
    with scalemm.explain() as plans:
        layer.check(normal(device, tokens, 416), *routing(device, tokens, 4, 9, least=-1), workspace=workspace)
    assert plans[0].launches <= 5


@pytest.mark.parametrize("tokens", [5, 40])
@pytest.mark.parametrize("formats", [("mxfp4", None), (None, "mxfp4"), ("int4_1x128", "nvfp4")], ids=str)
@pytest.mark.parametrize("packs", [False, True])
def test_products_of_different_kinds(device, tokens, formats, packs):
    gate_up, down = Layer.random(device, formats[0]).gate_up, Layer.random(device, formats[1]).down
    if packs and formats[0]:
        gate_up = scalemm.prepack(gate_up, activation="swiglu")
    elif packs:
        down = scalemm.prepack(down)
    Layer(gate_up, down).check(normal(device, tokens, 256), *routing(device, tokens, 3, 6, least=-1))


@pytest.mark.gpu
def test_layers_follow_each_other_with_new_ids():
    """A second product reads the ids before it waits, and in a graph the kernel that writes them comes just before."""
    layer = Layer.random("cuda", "mxfp4", experts=16)
    x, (indices, weights) = normal("cuda", 7, 256), routing("cuda", 7, 4, 16)
    choices = [(indices + step) % 17 for step in range(50)]
    expected = torch.stack([layer(x, each, weights) for each in choices])
    found = torch.zeros_like(expected)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for each, out in zip(choices, found, strict=True):
            layer(x, torch.add(each, 0, out=indices), weights, out=out)
    graph.replay()
    assert_same_bits(found, expected)


@pytest.mark.parametrize(("experts", "top_k", "tokens"), [(1024, 32, 70), (130, 7, 1), (2, 31, 5000), (256, 8, 3000)])
@pytest.mark.parametrize("input_format", [None, "fp8_row"])
def test_many_routes(device, experts, top_k, tokens, input_format):
    tokens = min(tokens, 200) if device == "cpu" else tokens
    layer = Layer.random(device, "fp8_row", experts, h=144, i=32, input_format=input_format)
    layer.check(normal(device, tokens, 144), *routing(device, tokens, top_k, experts + 1, least=-1))


@pytest.mark.parametrize(
    ("format_", "input_format", "dtype", "h", "i"),
    [
        *(("fp8_128x128", input_format, BF16, 400, 256) for input_format in (None, "fp8_row", "fp8_1x128_pow2")),
        # On Hopper, the layer's steps expand what the products alone would expand in a pre-pass.
        *((format_, None, dtype, 416, 160) for format_ in PLAIN_WEIGHTS for dtype in (BF16, F16)),
        ("mxfp4", "fp8_1x128", BF16, 416, 160),
        ("nvfp4", "fp8_row", F16, 640, 2304),
        ("int4_1x128", "fp8_row", BF16, 2304, 384),
        ("int8_row", None, BF16, 144, 80),
    ],
    ids=str,
)
def test_it_has_the_bits_of_its_parts(device, format_, input_format, dtype, h, i):
    layer = Layer.random(device, format_, h=h, i=i, dtype=dtype, input_format=input_format)
    x, (indices, weights) = normal(device, 37, h, dtype=dtype), routing(device, 37, 3, 5)
    chosen, order = indices.flatten().sort(stable=True)
    offsets = torch.searchsorted(chosen, torch.arange(6, dtype=torch.int32, device=device), out_int32=True)
    with scalemm.options(batch_invariant=True):
        hidden = scalemm.grouped_linear(x[order // 3], layer.gate_up, offsets, activation="swiglu", **layer.settings)
        rows = scalemm.grouped_linear(hidden, layer.down, offsets, **layer.settings)[order.argsort()].view(37, 3, -1)
        out = layer(x, indices, weights, out_dtype=F32)
        alone = [layer(x[t : t + 1], indices[t : t + 1], weights[t : t + 1], out_dtype=F32) for t in (0, 20)]
    total = torch.zeros_like(out)
    for slot in range(3):
        total = (total.double() + weights[:, slot, None].double() * rows[:, slot].double()).float()
    assert_same_bits(out, total)
    assert_same_bits(torch.cat(alone), out[[0, 20]])


@pytest.mark.parametrize("input_format", [None, "fp8", "fp8_1x128", "fp8_128x128", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("weights_on_input", [False, True])
def test_a_route_to_no_expert_adds_nothing(device, input_format, weights_on_input):
    expert_map = torch.tensor([0, 1, -1, 2, 5, 2**31 - 1], dtype=torch.int32, device=device)
    layer = Layer.random(device, "mxfp4", biases=True, input_format=input_format, weights_on_input=weights_on_input)
    indices = torch.tensor([[0, 2], [-1, 4], [3, 3], [2**32, 1], [5, -(2**63)], [6, 2**32 + 1]], device=device)
    is_routed = torch.tensor([[1, 0], [0, 0], [1, 1], [0, 1], [0, 0], [0, 0]], device=device).bool()
    x, weights = normal(device, 6, 256), routing(device, 6, 2, 1)[1]
    clean = layer(x, indices.where(is_routed, -1), weights, expert_map=expert_map)
    x[1], x[4], x[5] = NAN, 1e30, float("inf")
    for junk in (0x77, 0xFF):
        workspace = torch.full((1 << 20,), junk, dtype=torch.uint8, device=device)
        out = layer(x, indices, weights.where(is_routed, NAN), expert_map=expert_map, workspace=workspace)
        assert_same_bits(out, clean)
    assert out.isfinite().all()
    assert torch.equal(out.any(-1), is_routed.any(-1))


@pytest.mark.parametrize("formats", [("fp8", "fp8"), ("nvfp4", "fp8"), ("fp8", "nvfp4")])
@pytest.mark.parametrize("given", [(0,), (1,), (0, 1)])
@pytest.mark.parametrize("weights_on_input", [False, True])
def test_scales_in_tensors_act_as_numbers_do(device, formats, given, weights_on_input):
    """They are small enough to clip. Only tensors take the shortcut."""
    layer = Layer.random(device, "fp8_row", input_format=formats, weights_on_input=weights_on_input)
    args = normal(device, 9, 256), *routing(device, 9, 2, 5)
    numbers = tuple(2.0 ** (-10 - which) if which in given else None for which in range(2))
    tensors = tuple(number and torch.tensor(number, device=device) for number in numbers)
    expected = layer(*args, input_scales=numbers)
    assert not torch.equal(layer(*args), expected)
    assert_same_bits(layer(*args, input_scales=tensors), expected)


def test_a_token_of_nan_spoils_only_itself(device):
    layer, x = Layer.random(device, "fp8_row", input_format="fp8_row"), normal(device, 8, 256)
    clean = layer(x, *routing(device, 8, 2, 5))
    x[3, 7] = NAN
    out, others = layer(x, *routing(device, 8, 2, 5)), torch.arange(8, device=device) != 3
    assert out[3].isnan().all()
    assert_same_bits(out[others], clean[others])


def test_shapes_and_views(device):
    layer, x, (indices, weights) = Layer.random(device, "fp8"), normal(device, 12, 256), routing(device, 12, 2, 5)
    out = layer(x, indices, weights)
    assert_same_bits(layer(x.view(3, 4, 256), indices.view(3, 4, 2), weights.view(3, 4, 2)), out.view(3, 4, 256))
    assert_same_bits(layer(*(each.T.contiguous().T for each in (x, indices, weights))), out)
    assert_same_bits(layer(copy := x.clone(), indices, weights, out=copy), out)
    padded = x.new_zeros(12, 259)
    assert_same_bits(layer(x, indices, weights, out=padded[:, 1:257]), out)
    assert not padded[:, [0, 257, 258]].any()
    assert layer(x[0], indices[0], weights[0]).shape == (256,)
    assert layer(x[:0], indices[:0], weights[:0]).shape == (0, 256)
    assert not Layer.random(device, None, experts=0)(x, indices, weights).any()
    Layer.random(device, "fp8_row", input_format="fp8_row").check(x.float(), indices, weights)
    with torch.autocast(device, BF16):
        assert_same_bits(layer(x.float(), indices, weights), out)


def test_numpy_arrays():
    layer, x, routes = Layer.random("cpu", None, dtype=F16), normal("cpu", 4, 256, dtype=F16), routing("cpu", 4, 2, 5)
    arrays = [each.numpy() for each in (x, layer.gate_up, layer.down, *routes)]
    workspace = np.empty(scalemm.moe_workspace_bytes(4, 2, *arrays[1:3]), np.uint8)
    assert np.array_equal(scalemm.moe(*arrays, workspace=workspace), layer(x, *routes).numpy())


def test_bad_arguments_are_named(device):
    layer, x, (indices, weights) = Layer.random(device, "fp8"), normal(device, 4, 256), routing(device, 4, 2, 5)
    many = torch.zeros(1, 1, 2, dtype=BF16, device=device).expand(1025, 2, 2)
    crowd = x[:1].expand(2**20 + 1, 256)
    calls = {
        "indices has shape .3, 2. but must have shape .4, 2.": lambda: layer(x, indices[:3], weights),
        "weights has shape .4, 1.": lambda: layer(x, indices, weights[:, :1]),
        "dtype of indices": lambda: layer(x, indices.short(), weights),
        "weights has dtype": lambda: layer(x, indices, weights.double()),
        "x has K = 255 and gate_up has K = 256": lambda: layer(x[:, 1:], indices, weights),
        "x has dtype float32": lambda: layer(x.float(), indices, weights),
        "down has shape .5, 256, 128. but must have shape .5, 256, 256.": lambda: layer(
            x, indices, weights, activation="silu"
        ),
        "up has shape": lambda: layer(x, indices, weights, up=layer.down),
        "down_bias has shape": lambda: layer(x, indices, weights, down_bias=x[:3]),
        "top_k is 33": lambda: layer(x, *routing(device, 4, 33, 5)),
        "top_k is 0": lambda: layer(x, indices[:, :0], weights[:, :0]),
        "1025 experts": lambda: scalemm.moe(x, many, many, indices, weights),
        "1048577 tokens": lambda: layer(crowd, indices, weights, out=x),
        "expert_map has dtype int64": lambda: layer(x, indices, weights, expert_map=indices[0].long()),
        "expert_map has shape .0,.": lambda: layer(x, indices, weights, expert_map=indices[0, :0]),
        "out has shape": lambda: layer(x, indices, weights, out=x[:3].clone()),
        "out .* must not overlap": lambda: layer(x[:3], indices[:3], weights[:3], out=x[1:]),
        "workspace holds 64 bytes": lambda: layer(x, indices, weights, workspace=x.new_empty(32)),
        "input_scales must be a pair": lambda: layer(x, indices, weights, input_format="fp8", input_scales=1.0),
        "with input_scales given": lambda: layer(x, indices, weights, input_scales=(1.0, 1.0)),
        "x is already in fp8": lambda: layer(scalemm.quantize(x, "fp8"), indices, weights, input_format="mxfp8"),
        "requires grad": lambda: layer(x, indices, weights.clone().requires_grad_()),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
    with scalemm.options(batch_invariant=True), pytest.raises(ValueError, match="batch_invariant"):
        layer(x, indices, weights, input_format="fp8")


def test_explain_and_the_profiler(device):
    layer = Layer.random(device, "fp8_128x128", h=1024, input_format="fp8_1x128")
    x, routes = normal(device, 100, 1024), routing(device, 100, 4, 5)
    with (
        scalemm.explain() as plans,
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
    ):
        layer(x, *routes)
    (plan,) = plans
    assert (plan.shape, plan.groups, plan.formats) == ((100, 256, 1024), 5, ("fp8_1x128", "fp8_128x128", "bfloat16"))
    assert plan.text.startswith("sort routes, quantise and gather tokens")
    assert "scalemm::moe" in [event.name for event in profile.events()]
    with FlopCounterMode(display=False) as counter:
        layer(x, *routes)
    assert counter.get_total_flops() == 2 * 400 * 3 * 128 * 1024


def test_compiled(device):
    layer = Layer.random(device, "fp8_row", biases=True, input_format="fp8", input_scales=(0.02, 0.1))

    def twice(x, indices, weights, out):
        return layer(layer(x, indices, weights), indices, weights, out=out)

    compiled = torch.compile(twice, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (3, 20):
        x, routes = normal(device, tokens, 256), routing(device, tokens, 2, 5)
        assert_same_bits(compiled(x, *routes, torch.empty_like(x)), twice(x, *routes, torch.empty_like(x)))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 200])
def test_a_graph_follows_new_routes(tokens):
    layer = Layer.random("cuda", "fp8_128x128", experts=16, input_format="fp8_1x128")
    x, (indices, weights) = normal("cuda", tokens, 256), routing("cuda", tokens, 4, 16)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer(x, indices, weights)
    for _ in range(3):
        indices.copy_((3 * indices + 1) % 19)
        graph.replay()
        assert_same_bits(out, layer(x, indices, weights))

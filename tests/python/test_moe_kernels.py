"""The Hopper kernels that only a layer of experts launches, and the steps that serve them."""

import pytest
import torch
from operands import BF16, F16, assert_same_bits, normal
from support.kernels import GATHERING, each_of
from test_moe import FEW_TOKENS, NAN, Layer, routing

import scalemm

pytestmark = pytest.mark.gpu

FORMATS_OF_LOOPS = {
    "fp8": ("fp8_128x128", "fp8_1x128"),
    "unscaled": ("fp8_row", "fp8_row"),
    "16bit": (None, None),
    "nvfp4": ("nvfp4", None),
    "mxfp4": ("mxfp4", None),
    "w4a8": ("mxfp4", "fp8_row"),
    "int4": ("int4_1x128", None),
    "rel": ("int4_1x32", None),
}


@pytest.fixture(autouse=True)
def _on_hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("these kernels need Hopper")


def packed_layer(format_, input_format, experts, h, i, dtype=BF16, biases=False, **settings):
    layer = Layer.random("cuda", format_, experts, h, i, dtype, biases, input_format=input_format, **settings)
    if format_ is None:
        return layer
    gate_up = scalemm.prepack(layer.gate_up, input_format=input_format, activation=settings.get("activation", "swiglu"))
    return Layer(gate_up, scalemm.prepack(layer.down, input_format=input_format), layer.settings)


@each_of(GATHERING)
@pytest.mark.parametrize(
    ("experts", "top_k", "tokens", "sms", "settings"),
    [
        (3, 2, 17, None, {}),
        (5, 3, 700, 2, {"biases": True}),
        (70, 11, 333, None, {"activation": "swiglu_oss", "weights_on_input": True}),
        (9, 1, 1500, 5, {"activation": "relu2"}),
    ],
)
def test_each_kernel_that_gathers(kernel, experts, top_k, tokens, sms, settings):
    format_, input_format = FORMATS_OF_LOOPS[kernel.name.split("_")[2]]
    h = 1152 if format_ in ("nvfp4", "mxfp4", "int4_1x128", "int4_1x32") else 1104  # The last ends within a step.
    layer = packed_layer(format_, input_format, experts, h, 384, **settings)
    x, routes = normal("cuda", tokens, h + 8)[:, :h], routing("cuda", tokens, top_k, experts + 1, least=-1)
    with scalemm.options(kernel=kernel.name, sm_count=sms), scalemm.explain() as plans:
        out = layer.check(x, *routes)
        x[0] = NAN
        assert_same_bits(layer(x, *routes)[1:], out[1:])
    assert plans[0].kernel == kernel.name
    assert plans[0].launches <= 5


@pytest.mark.parametrize(("loop", "dtype"), [("16bit", F16), ("mxfp4", BF16), ("unscaled", BF16), ("w4a8", F16)])
def test_gathered_rows_give_the_bits_of_copied_ones(loop, dtype):
    layer = packed_layer(*FORMATS_OF_LOOPS[loop], 6, 512, 256, dtype)
    x, routes = normal("cuda", 900, 512, dtype=dtype), routing("cuda", 900, 4, 6)
    with scalemm.options(batch_invariant=True):
        alone = layer(x[:20], *(each[:20] for each in routes))
        with scalemm.options(kernel="hopper_gathering"):
            assert_same_bits(layer(x, *routes)[:20], alone)


def test_quantized_tokens_are_gathered_in_place():
    layer = packed_layer("fp8_128x128", "fp8_1x128", 4, 640, 256)
    x, routes = normal("cuda", 300, 640), routing("cuda", 300, 3, 5, least=-1)
    with scalemm.options(kernel="hopper_gathering"):
        assert_same_bits(layer(scalemm.quantize(x, "fp8_1x128"), *routes), layer.check(x, *routes))


@pytest.mark.parametrize(("format_", "input_format"), FEW_TOKENS)
@pytest.mark.parametrize(("experts", "tokens"), [(4, 1), (2, 16), (40, 13)])
def test_few_tokens_weigh_their_one_choice_on_the_input(format_, input_format, experts, tokens):
    layer = packed_layer(format_, input_format, experts, 640, 128, biases=experts == 2, weights_on_input=True)
    x, spare = normal("cuda", tokens, 640), int(tokens > 1)
    indices, weights = routing("cuda", tokens, 1, experts + spare, least=-spare)
    with scalemm.explain() as plans:
        out = layer.check(x, indices, weights)
    assert plans[0].launches == 3
    assert_same_bits(layer(x, indices, weights.masked_fill((indices < 0) | (indices == experts), NAN)), out)
    layer.check(x, indices, weights.to(BF16))


@pytest.mark.parametrize(
    ("format_", "input_format"),
    [(format_, input_format) for format_ in ("fp8_128x128", "mxfp4") for input_format in ("fp8_1x128", "fp8_row")],
)
@pytest.mark.parametrize(("experts", "top_k", "tokens"), [(4, 3, 1), (3, 2, 16), (70, 1, 13), (130, 8, 9)])
def test_few_tokens_that_are_quantized_already(format_, input_format, experts, top_k, tokens):
    layer = packed_layer(format_, input_format, experts, 1152, 128, biases=experts == 3)
    x = normal("cuda", tokens, 1152) * torch.linspace(0.1, 2, tokens, device="cuda", dtype=BF16)[:, None]
    quantized, routes = scalemm.quantize(x, input_format), routing("cuda", tokens, top_k, experts, least=-(tokens > 1))
    with scalemm.explain() as plans:
        layer.check(quantized, *routes)
    assert plans[0].launches == 3
    if top_k == 1:
        packed_layer(format_, input_format, experts, 1152, 128, weights_on_input=True).check(quantized, *routes)
    layer.settings["input_format"] = None
    layer.check(scalemm.quantize(x, "fp8"), *routes)


@pytest.mark.parametrize("format_", [None, "mxfp8", "mxfp4", "nvfp4", "int8_row", "int4_1x128", "int4_1x32"])
@pytest.mark.parametrize("input_format", ["fp8_1x128", "fp8_row", "fp8"])
@pytest.mark.parametrize(("tokens", "h"), [(3, 384), (300, 416)])
def test_quantized_tokens_are_expanded_as_they_are_gathered(format_, input_format, tokens, h):
    layer = Layer.random("cuda", format_, 5, h, 128)
    x = normal("cuda", tokens, h) * torch.linspace(0.1, 2, tokens, device="cuda", dtype=BF16)[:, None]
    quantized, routes = scalemm.quantize(x, input_format), routing("cuda", tokens, 3, 6, least=-1)
    with scalemm.explain() as plans:
        layer.check(quantized, *routes)
    assert plans[0].launches <= 5


@pytest.mark.parametrize("format_", ["nvfp4", "int4_1x128"])
def test_weights_on_the_input_keep_a_tokens_bits(format_):
    layer = packed_layer(format_, None, 3, 640, 128, biases=True, weights_on_input=True)
    x, routes = normal("cuda", 200, 640), routing("cuda", 200, 1, 3)
    with scalemm.options(batch_invariant=True):
        for tokens in (1, 16):
            assert_same_bits(layer(x[:tokens], *(each[:tokens] for each in routes)), layer(x, *routes)[:tokens])


@pytest.mark.parametrize("h", [128, 640])
def test_tokens_of_any_magnitude_become_f16(h):
    layer = packed_layer("int4_1x32", None, 4, h, 128, activation="relu")
    x, routes = normal("cuda", 200, h), routing("cuda", 200, 2, 4)
    powers = 2.0 ** torch.linspace(-80, 80, 200, device="cuda").round().to(BF16)[:, None]
    with scalemm.options(kernel="hopper_gathering_rel"):
        assert_same_bits(layer(x * powers, *routes), layer.check(x, *routes) * powers)
        assert not layer(0 * x, *routes).any()


@pytest.mark.parametrize("format_", [None, "nvfp4", "int4_1x128", "fp8_row"])
@pytest.mark.parametrize(("h", "i"), [(384, 128), (128, 4224)])
def test_fp8_rows_take_five_launches_with_any_weights(format_, h, i):
    layer = Layer.random("cuda", format_, 3, h, i, input_format="fp8_row")
    if format_ is not None:
        layer = Layer(scalemm.prepack(layer.gate_up, activation="swiglu"), scalemm.prepack(layer.down), layer.settings)
    with scalemm.explain() as plans:
        layer.check(normal("cuda", 90, h), *routing("cuda", 90, 2, 4, least=-1))
    assert plans[0].launches == 5

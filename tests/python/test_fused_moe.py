"""`cutlass_fused_moe`, against each token's experts worked one by one in FP64."""

import pytest
import torch
from operands import BF16, F16, normal, scaled, tile
from torch.nn.functional import gelu, silu

import scalemm
from scalemm import fused_moe
from scalemm.fused_moe import ActivationType, cutlass_fused_moe

TOKENS, EXPERTS, HIDDEN, WIDTH = 9, 3, 128, 128


def routing(device, experts=EXPERTS):
    weights, indices = torch.randn(TOKENS, experts, device=device).softmax(-1).topk(2)
    return indices.int(), weights


def swiglu(expert, up, gate):
    return silu(gate) * up


def as_it_is(expert, row):
    return row


def reference(x, indices, weights, first, second, activation=swiglu, biases=None, rounded=as_it_is, entering=as_it_is):
    result = torch.zeros(x.shape, dtype=torch.float64, device=x.device)
    for token, chosen in enumerate(indices.tolist()):
        for choice, expert in enumerate(chosen):
            hidden = first[expert].double() @ entering(expert, x[token].double()) + (biases[0][expert] if biases else 0)
            hidden = rounded(expert, activation(expert, *hidden.split(second.shape[-1])))
            term = second[expert].double() @ hidden + (biases[1][expert] if biases else 0)
            result[token] += weights[token, choice] * term
    return result


def assert_near(results, expected, tolerance):
    assert (results[0] - expected).norm() <= tolerance * expected.norm()


SETTING = torch.tensor([0.5, 1.0, 2.0])
ACTIVATIONS = {
    "Swiglu": ({}, swiglu),
    "Geglu": ({}, lambda e, up, gate: gelu(gate) * up),
    "GegluTanh": ({}, lambda e, up, gate: gelu(gate, approximate="tanh") * up),
    "Relu2": ({}, lambda e, x: x.relu() ** 2),
    "Gelu": ({}, lambda e, x: gelu(x)),
    "SwigluBias": (
        {"swiglu_alpha": 2 * SETTING, "swiglu_beta": -SETTING, "swiglu_limit": SETTING},
        lambda e, up, gate: silu(2 * (s := float(SETTING[e])) * gate.clamp(max=s)) / (2 * s) * (up.clamp(-s, s) - s),
    ),
    "SwigluStep": ({"swiglu_limit": SETTING[:1]}, lambda e, up, gate: silu(gate).clamp(max=0.5) * up.clamp(-0.5, 0.5)),
    "Situ": ({}, lambda e, up, gate: 100 * (gate / 4).tanh() * gate.sigmoid() * (up / 25).tanh()),
    "ClampedRelu2": ({"clamped_relu2_limit": SETTING[2:]}, lambda e, x: 4 * (x.relu() / 2).tanh() ** 2),
}


def sixteen_bit(device, parts=2, experts=EXPERTS):
    x = normal(device, TOKENS, HIDDEN, dtype=F16)
    weights = [normal(device, experts, *shape, dtype=F16) / 8 for shape in [(parts * WIDTH, HIDDEN), (HIDDEN, WIDTH)]]
    return x, weights, [normal(device, *each.shape[:2], dtype=F16) for each in weights]


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(device, name):
    settings, activation = ACTIVATIONS[name]
    (x, weights, biases), routes = sixteen_bit(device, activation.__code__.co_argcount - 1), routing(device)
    settings = {key: value.to(device) for key, value in settings.items()}
    found = cutlass_fused_moe(
        x, *routes, *weights, F16, None, *biases, activation_type=ActivationType[name], **settings
    )
    assert_near(found, reference(x, *routes, *weights, activation, biases), 2e-3)


def test_the_ranks_add_up_to_the_layer(device):
    (x, (first, second), biases), routes = sixteen_bit(device, experts=4), routing(device, 4)
    total, out = torch.zeros(x.shape, device=device), torch.empty_like(x)
    for ep_rank, tp_rank in [(0, 0), (0, 1), (1, 0), (1, 1)]:
        held, columns = slice(2 * ep_rank, 2 * ep_rank + 2), torch.arange(64, device=device) + 64 * tp_rank
        rows = torch.cat([columns, columns + WIDTH])
        shares = first[held][:, rows], second[held][..., columns], F16, [], biases[0][held][:, rows], biases[1][held]
        ranks = {"ep_size": 2, "ep_rank": ep_rank, "tp_size": 2, "tp_rank": tp_rank}
        assert cutlass_fused_moe(x, *routes, *shares, output=out, **ranks)[0] is out
        total += out
    assert_near([total], reference(x, *routes, first, second, biases=biases), 2e-3)


def test_a_choice_of_no_expert_adds_nothing_whatever_its_weight(device):
    (x, weights, _), (indices, factors) = sixteen_bit(device), routing(device)
    expected = reference(x, indices[:, :1], factors, *weights)
    indices[:, 1], factors[:, 1] = -1, torch.nan
    assert_near(cutlass_fused_moe(x, indices, factors, *weights, F16, None), expected, 2e-3)


def through(format_, global_scales=None):
    def rounded(expert, row):
        scale = {} if global_scales is None else {"scale": 1 / global_scales[expert]}
        return scalemm.dequantize(scalemm.quantize(row[None].float(), format_, **scale))[0].double()

    return rounded


def words(weight):
    tiles = tile(weight.scales)
    return tiles.view(EXPERTS, -(-weight.scales.shape[1] // 128) * 128, -1).view(torch.int32)


def quantized_layer(device, x_format, weight_format, width, name="Swiglu", factors=1, is_quantized=True, dtype=F16):
    """The arguments of a call, and its result. `factors` counts those by which an input is scaled to be quantised."""
    settings, activation = ACTIVATIONS[name]
    shapes = ((activation.__code__.co_argcount - 1) * width, HIDDEN), (HIDDEN, width)
    pair, routes = [scaled(device, (EXPERTS, *shape), weight_format) for shape in shapes], routing(device)
    biases = [normal(device, EXPERTS, shape[0], dtype=dtype) for shape in shapes]
    settings = {key: value.to(device) for key, value in settings.items()} | {"activation_type": ActivationType[name]}
    has_factors = x_format in ("fp8", "nvfp4")
    factor = torch.tensor([0.3, 1.1, 0.02] if factors > 1 else [0.3], device=device) if has_factors else None
    alpha, values = SETTING.to(device) / 4, [each.values for each in pair]
    alphas = [each.scales.flatten() * alpha for each in pair] if weight_format == "fp8" else [alpha, alpha]
    if is_quantized:
        x = scaled(device, (TOKENS, HIDDEN), x_format)
        x, x_values, x_scales = x.data, x.values, x.scales
        if x_format == "fp8":
            alphas[0] = alphas[0] * x_scales.reshape(())
        else:
            settings["input_sf"] = tile(x_scales)
        entering = as_it_is
    else:
        x = x_values = normal(device, TOKENS, HIDDEN, dtype=dtype)
        entering = through(x_format, None if factor is None else factor.expand(EXPERTS))
        alphas[0] = alphas[0] / factor if has_factors else alphas[0]
    if weight_format == "fp8_128x128":
        scales, settings["use_deepseek_fp8_block_scale"] = [each.scales for each in pair], True
    else:
        values = [each * alpha[:, None, None] for each in values]
        scales = [[] if weight_format == "fp8" else [words(each)] for each in pair]
        scales = [
            *scales[0],
            alphas[0],
            *[factor] * has_factors,
            *scales[1],
            alphas[1] / (factor if has_factors else 1),
        ]
        scales = [factor, *scales] if x_format == "nvfp4" else [*scales, factor] if weight_format == "fp8" else scales
    weights = [each.data.view(torch.int64) if "fp4" in weight_format else each.data for each in pair]
    rounded = through(x_format, factor.expand(EXPERTS) if has_factors else None)
    expected = reference(x_values, *routes, *values, activation, biases, rounded, entering)
    settings["use_mxfp8_act_scaling"] = x_format == "mxfp8"
    return (x, *routes, *weights, dtype, scales, *biases), settings, expected - biases_of(routes, biases[1])


def biases_of(routes, bias):
    """What the second bias adds, which would otherwise hide errors in the products."""
    return (bias.double()[routes[0].long()] * routes[1][..., None]).sum(1)


def check_layer(args, settings, expected, is_one_call=True):
    with scalemm.explain() as plans:
        cutlass_fused_moe(*args, **settings)
    assert len(plans) == (1 if is_one_call else 2)
    (found,) = cutlass_fused_moe(*args, **settings)
    assert_near([found - biases_of(args[1:3], args[-1])], expected, 0.05)


SCHEMES = [
    ("fp8", "fp8", True),
    ("fp8", "mxfp4", True),
    ("fp8_1x128", "fp8_128x128", False),
    *[(*pair, each) for pair in [("mxfp8", "mxfp8"), ("mxfp8", "mxfp4"), ("nvfp4", "nvfp4")] for each in (False, True)],
]


@pytest.mark.parametrize(("width", "dtype"), [(128, BF16), (160, F16)])
@pytest.mark.parametrize(("x_format", "weight_format", "is_quantized"), SCHEMES)
def test_every_scheme_is_one_call_of_the_layer(device, x_format, weight_format, is_quantized, width, dtype):
    check_layer(*quantized_layer(device, x_format, weight_format, width, is_quantized=is_quantized, dtype=dtype))


@pytest.mark.parametrize("name", ["Swiglu", "Relu2", "Gelu"])
@pytest.mark.parametrize(("format_", "is_quantized"), [("fp8", True), ("nvfp4", True), ("nvfp4", False)])
def test_a_factor_for_each_expert(device, format_, is_quantized, name):
    layer = quantized_layer(device, format_, format_, WIDTH, name, EXPERTS, is_quantized)
    check_layer(*layer, is_one_call=name != "Gelu")


@pytest.mark.parametrize(("x_format", "weight_format", "is_quantized"), SCHEMES)
def test_every_scheme_takes_an_activation_with_settings(device, x_format, weight_format, is_quantized):
    check_layer(*quantized_layer(device, x_format, weight_format, WIDTH, "SwigluBias", 1, is_quantized), False)


@pytest.mark.parametrize("name", ["Swiglu", "SwigluBias"])
def test_the_scales_of_the_input_may_be_linear(device, name):
    args, settings, _ = quantized_layer(device, "mxfp8", "mxfp4", WIDTH, name)
    linear = {"input_sf": scalemm.block_scale_deinterleave(settings["input_sf"], (TOKENS, HIDDEN // 32))}
    found = cutlass_fused_moe(*args, **settings | linear, swizzled_input_sf=False)
    assert torch.equal(found[0], cutlass_fused_moe(*args, **settings)[0])


@pytest.mark.parametrize("name", ["Swiglu", "SwigluBias"])
def test_16_bit_tokens_by_mxfp4_experts(device, name):
    (settings, activation), x, routes = ACTIVATIONS[name], normal(device, TOKENS, HIDDEN), routing(device)
    pair = [scaled(device, (EXPERTS, *shape), "mxfp4") for shape in [(2 * WIDTH, HIDDEN), (HIDDEN, WIDTH)]]
    weights = [fused_moe.interleave_moe_weights_for_sm90_mixed_gemm(each.data, "fp4") for each in pair]
    linear = [each.scales.view(torch.uint8) for each in pair]
    scales = [fused_moe.interleave_moe_scales_for_sm90_mixed_gemm(each).view(torch.int32) for each in linear]
    size = fused_moe.cutlass_fused_moe_workspace_size(TOKENS, HIDDEN, WIDTH, EXPERTS, 2, x_dtype=BF16)
    settings = {key: value.to(device) for key, value in settings.items()} | {"use_w4_group_scaling": True}
    settings["workspace_buffer"] = torch.empty(size, dtype=torch.uint8, device=device)
    found = cutlass_fused_moe(x, *routes, *weights, BF16, scales, **settings)
    assert_near(found, reference(x, *routes, *(each.values for each in pair), activation), 0.02)
    with pytest.raises(ValueError, match="must come from scalemm's own interleave_moe_scales"):
        cutlass_fused_moe(x, *routes, *weights, BF16, linear, **settings)


@pytest.mark.parametrize("is_nvfp4", [False, True])
def test_it_compiles(device, is_nvfp4):
    (x, weights, _), routes = sixteen_bit(device), routing(device)
    args = x, *routes, *weights, F16, None
    if is_nvfp4:
        args = quantized_layer(device, "nvfp4", "nvfp4", WIDTH, is_quantized=False)[0]
    compiled = torch.compile(lambda: cutlass_fused_moe(*args), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(), cutlass_fused_moe(*args))


def test_what_is_not_applied_is_refused_by_name(device):
    (x, weights, _), routes = sixteen_bit(device), routing(device)
    for change, error, message in [
        ({"min_latency_mode": True}, NotImplementedError, "min_latency_mode must be False"),
        ({"use_packed_weights": True}, NotImplementedError, "use_packed_weights must be False"),
        ({"situ_beta": SETTING}, ValueError, "situ_beta is given but"),
        ({"activation_type": 13}, ValueError, "activation_type is 13"),
        ({"quant_scales": [SETTING]}, ValueError, "quant_scales holds 1 tensors but 16-bit experts need 0"),
        ({"input_sf": SETTING}, ValueError, "input_sf must be given for"),
        ({"ep_rank": 1}, ValueError, "ep_rank is 1"),
        ({"output": x[:2]}, ValueError, r"output is torch.float16 \(2, 128\)"),
    ]:
        with pytest.raises(error, match=message):
            cutlass_fused_moe(x, *routes, *weights, F16, **{"quant_scales": None} | change)

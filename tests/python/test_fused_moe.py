"""`cutlass_fused_moe`, against each token's experts worked one by one in FP64."""

import pytest
import torch
from operands import BF16, F16, normal, scaled, tile
from torch.nn.functional import gelu, silu

import scalemm
from scalemm.fused_moe import ActivationType, cutlass_fused_moe

TOKENS, EXPERTS, HIDDEN, WIDTH = 9, 3, 128, 128


def routing(device, experts=EXPERTS):
    weights, indices = torch.randn(TOKENS, experts, device=device).softmax(-1).topk(2)
    return indices.int(), weights


def swiglu(expert, up, gate):
    return silu(gate) * up


def reference(x, indices, weights, first, second, activation=swiglu, biases=None, rounded=lambda expert, row: row):
    result = torch.zeros(x.shape, dtype=torch.float64, device=x.device)
    for token, chosen in enumerate(indices.tolist()):
        for choice, expert in enumerate(chosen):
            hidden = first[expert].double() @ x[token].double() + (biases[0][expert] if biases else 0)
            hidden = rounded(expert, activation(expert, *hidden.split(WIDTH)))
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


def quantized(device, format_):
    return [scaled(device, (EXPERTS, *shape), format_) for shape in [(2 * WIDTH, HIDDEN), (HIDDEN, WIDTH)]]


def through(format_, global_scales=None):
    def rounded(expert, row):
        scale = {} if global_scales is None else {"scale": 1 / global_scales[expert]}
        return scalemm.dequantize(scalemm.quantize(row[None].float(), format_, **scale))[0].double()

    return rounded


def test_fp8_with_a_scale_for_each_expert(device):
    x, routes, (first, second) = scaled(device, (TOKENS, HIDDEN), "fp8"), routing(device), quantized(device, "fp8")
    factors, x_scale = 0.25 * SETTING.to(device), x.scales.reshape(())
    scales = [first.scales.flatten() * x_scale, factors, second.scales.flatten() / factors, x_scale]
    found = cutlass_fused_moe(x.data, *routes, first.data, second.data, BF16, scales)
    assert_near(found, reference(x.values, *routes, first.values, second.values, rounded=through("fp8", factors)), 0.03)


def test_block_scaled_fp8(device):
    x, routes, (first, second) = normal(device, TOKENS, HIDDEN), routing(device), quantized(device, "fp8_128x128")
    args = x, *routes, first.data, second.data, BF16, [first.scales, second.scales]
    rounded = through("fp8_1x128")
    x_values = torch.stack([rounded(0, row) for row in x])
    expected = reference(x_values, *routes, first.values, second.values, rounded=rounded)
    assert_near(cutlass_fused_moe(*args, use_deepseek_fp8_block_scale=True), expected, 0.03)


def words(weight):
    return tile(weight.scales).view(EXPERTS, weight.scales.shape[1], -1).view(torch.int32)


@pytest.mark.parametrize("is_swizzled", [False, True])
@pytest.mark.parametrize("weight_format", ["mxfp8", "mxfp4", "nvfp4"])
def test_microscaled_formats(device, weight_format, is_swizzled):
    x_format = "nvfp4" if weight_format == "nvfp4" else "mxfp8"
    x, routes, pair = scaled(device, (TOKENS, HIDDEN), x_format), routing(device), quantized(device, weight_format)
    alphas, factors = SETTING.to(device) / 8, 4 * SETTING.to(device) if x_format == "nvfp4" else None
    scales = [words(pair[0]), alphas, words(pair[1]), alphas]
    if factors is not None:
        scales = [torch.ones((), device=device), *scales[:2], factors, scales[2], alphas / factors]
    weights = [each.data if weight_format == "mxfp8" else each.data.view(torch.int64) for each in pair]
    settings = {"input_sf": tile(x.scales) if is_swizzled else x.scales, "swizzled_input_sf": is_swizzled}
    found = cutlass_fused_moe(x.data, *routes, *weights, F16, scales, use_mxfp8_act_scaling=factors is None, **settings)
    values = [each.values * alphas[:, None, None] for each in pair]
    assert_near(found, reference(x.values, *routes, *values, rounded=through(x_format, factors)), 0.03)


def test_it_compiles(device):
    (x, weights, _), routes = sixteen_bit(device), routing(device)
    args = x, *routes, *weights, F16, None
    compiled = torch.compile(lambda: cutlass_fused_moe(*args), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(), cutlass_fused_moe(*args))


def test_what_is_not_applied_is_refused_by_name(device):
    (x, weights, _), routes = sixteen_bit(device), routing(device)
    for change, error, message in [
        ({"min_latency_mode": True}, NotImplementedError, "min_latency_mode must be False"),
        ({"use_w4_group_scaling": True}, NotImplementedError, "use_w4_group_scaling must be False"),
        ({"situ_beta": SETTING}, ValueError, "situ_beta is given but"),
        ({"activation_type": 13}, ValueError, "activation_type is 13"),
        ({"quant_scales": [SETTING]}, ValueError, "quant_scales holds 1 tensors but 16-bit experts need 0"),
        ({"input_sf": SETTING}, ValueError, "input_sf must be given for"),
        ({"ep_rank": 1}, ValueError, "ep_rank is 1"),
        ({"output": x[:2]}, ValueError, r"output is torch.float16 \(2, 128\)"),
    ]:
        with pytest.raises(error, match=message):
            cutlass_fused_moe(x, *routes, *weights, F16, **{"quant_scales": None} | change)

"""A result that leaves as FP8 with scales: within the bound, and byte for byte as its f32 values quantise."""

import re

import pytest
import torch
from support import binding
from support.binding import Activation, Grouping, ScaleRule, Type
from support.case import GATED, K_GROUPINGS, STRIDED_LAYOUTS, Spread
from support.families import BIAS, case_of
from support.formats import decode, encode
from support.groups import grouped
from support.kernels import QUANTIZING, each_kernel, each_of
from support.problem import Problem, check_all
from support.quantizing import Conversion, Scheme
from support.random_cases import case_count, random_quantizing_case

QUANTIZED = {"d_type": Type.E4M3, "d_rule": ScaleRule.AMAX}
FAMILIES = ["groupwise", "fp8_row", "bf16", "bf16_by_mxfp4", "mxfp8_by_mxfp4", "cast_groupwise"]


def f32_twin(problem):
    """The same inputs, kernel and launch settings, so the same sums."""
    launch = re.search(rf"{problem.plan.kernel}\S*", str(problem.plan))[0]
    if loop := re.match("hopper_quantizing_([^_]+)", launch):  # A loop sums in one order, whatever its tile.
        launch = f"hopper_{loop[1].replace('unscaled', 'fp8_unscaled')}_128x128:split=1"
    twin = Problem(problem.case.but(d_type=Type.F32, d_layout="packed", d_rule=None, kernel=launch), problem.device)
    twin.a, twin.b = problem.a, problem.b
    return twin


def assert_as_quantize_would(problem):
    case, twin = problem.case, f32_twin(problem).run()
    written = problem.expected()[1].cpu()
    scheme = Scheme(case.d_type, Type.F32, (1, 128), case.d_rule)
    wanted = Conversion(scheme, twin.d.codes.cpu(), Type.F32, "cpu").quantize()
    for name, got, expected in [("scales", problem.d_scales, wanted.scales), ("elements", problem.d, wanted.data)]:
        places = ((got.codes.cpu() != expected.codes) & written).nonzero()
        assert len(places) == 0, f"{problem}\n{len(places)} {name} differ from smm_quantize()'s: {places[:6].tolist()}"


def check(case, device):
    assert_as_quantize_would(Problem(case, device).run().check())


def with_columns(case, columns):
    return case.but(n=columns * (2 if case.activation in GATED else 1))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_activation_and_width(device, family):
    heights = [1, 37, 9, 130] if device == "cpu" else [1, 16, 70, 600]
    cases = [
        with_columns(case_of(family, m, 0, 256, activation=activation, bias=BIAS, **QUANTIZED), columns)
        for shift, activation in enumerate(Activation)
        for m, columns in zip(heights[shift % 4 :] + heights[: shift % 4], [384, 136, 257, 5], strict=True)
    ]
    check_all(cases, device, check)


@pytest.mark.parametrize("layout", STRIDED_LAYOUTS)
def test_any_strides_type_and_rule(device, layout):
    case = case_of("groupwise", 21, 600, 128, grouping=Grouping.BATCHED, groups=2, **QUANTIZED)
    cases = [
        case.but(d_scale_layout=layout),
        case.but(d_scale_layout=layout, activation=Activation.SWIGLU, d_rule=ScaleRule.POW2),
        case.but(d_layout=layout, d_type=Type.E5M2, output_scale=0.7, c_type=Type.BF16, alpha=Spread(Type.F32, "g")),
    ]
    check_all(cases, device, check)


@pytest.mark.parametrize("grouping", Grouping)
def test_every_grouping_leaves_unused_rows_alone(device, grouping):
    case = case_of("groupwise", 20, 400, 256, activation=Activation.SWIGLU, d_scale_layout="transposed", **QUANTIZED)
    sizes = [1, 0, 133, 16]
    cases = [grouped(case, grouping, sizes, 128 if grouping in K_GROUPINGS else 8)]
    if grouping in (Grouping.OFFSETS, Grouping.ALIGNED_ENDS):
        cases.append(cases[0].but(zero_unused_rows=True))
    check_all([*cases, *(each.but(activation=Activation.NONE) for each in cases)], device, check)


@each_kernel
def test_each_kernel(kernel):
    m, k = kernel.m, 2 * kernel.k

    def ragged(family):
        case = kernel.case(family, 0, 528, k, activation=Activation.SWIGLU, sm_limit=3, **QUANTIZED)
        return grouped(case, Grouping.OFFSETS, [1, 0, m + 5, 7])

    makers = [
        kernel.shaped(m + 3, 512, k, **QUANTIZED),
        kernel.shaped(m - 1, 300, k, bias=BIAS, activation=Activation.GELU, d_scale_layout="transposed", **QUANTIZED),
        kernel.shaped(m, 768, k, activation=Activation.SWIGLU, **QUANTIZED),
        kernel.shaped(3, 2 * 133, k, bias=BIAS, activation=Activation.SWIGLU_OSS, **QUANTIZED),
        ragged,
    ]
    if kernel.device == "cuda":
        makers.append(kernel.shaped(m, 384, 4 * k, settings=":split=2", **QUANTIZED))
    kernel.check(kernel.one_each(*makers), check)


@each_of(QUANTIZING)
def test_each_kernel_that_quantizes_in_registers(kernel):
    m, k = kernel.m, 3 * kernel.k
    gate = {"activation": Activation.SWIGLU if kernel.n > 128 else Activation.SILU}

    def ragged(family):
        return grouped(
            kernel.case(family, 0, 512, k, sm_limit=3, **gate, **QUANTIZED), Grouping.OFFSETS, [1, 0, m + 5, 7]
        )

    makers = [
        kernel.shaped(m + 3, 384, k, **QUANTIZED),
        kernel.shaped(
            m - 1, 256, k - 16, bias=BIAS, activation=Activation.GELU, d_scale_layout="transposed", **QUANTIZED
        ),
        kernel.shaped(5 * m + 9, 768, k, sm_limit=2, bias=BIAS, **gate, **QUANTIZED),
        kernel.shaped(3 * m, 768, k, settings=":multicast=2", sm_limit=4, d_type=Type.E5M2, d_rule=ScaleRule.AMAX),
        kernel.shaped(3, 256, k, d_layout="odd", d_type=Type.E4M3, d_rule=ScaleRule.POW2, **gate),
        kernel.shaped(70, 256, k, grouping=Grouping.BATCHED, groups=3, alpha=Spread(Type.F32, "g"), **QUANTIZED),
        ragged,
    ]
    cases = kernel.one_each(*makers)
    assert len(cases) == len(makers) or binding.query_device("cuda").capability != 90
    assert all(case.plan(binding.query_device("cuda")).info.workspace_bytes == 0 for case in cases[:1])
    kernel.check(cases, check)


@pytest.mark.parametrize("rule", [ScaleRule.AMAX, ScaleRule.POW2])
@pytest.mark.parametrize("value", [0, 2.0**-120, 2.0**100, torch.inf, torch.nan])
@pytest.mark.parametrize(("n", "kernel"), [(300, None), (384, "hopper_quantizing")])
def test_extreme_blocks_keep_to_themselves(device, rule, value, n, kernel):
    if kernel and binding.query_device(device).capability != 90:
        pytest.skip("only Hopper quantises in registers")
    problem = Problem(case_of("bf16", 20, n, 64, d_type=Type.E4M3, d_rule=rule, kernel=kernel), device)
    problem.b.codes[0, 128:256] = 0
    problem.b.codes[0, 200, 3] = encode(torch.tensor(float(value)), Type.BF16).item()
    problem.store()
    assert_as_quantize_would(problem.run())
    assert decode(problem.d_scales.codes, Type.F32)[..., ::2].isfinite().all()


def test_empty_axes(device):
    check(case_of("groupwise", 5, 136, 0, bias=BIAS, **QUANTIZED), device)
    for shape in [(0, 128, 128), (4, 0, 128)]:
        Problem(case_of("groupwise", *shape, **QUANTIZED), device).run().check()


def test_random_descriptors(device):
    check_all(map(random_quantizing_case, range(case_count(100, share=0.02))), device, check)


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [("type", Type.E8M0, "e8m0"), ("block_k", 32, "1 x 32"), ("block_rows", 128, "128 x 128"), ("layout", 1, "layout")],
)
def test_other_formats_are_refused_by_name(device, field, value, words):
    desc = case_of("groupwise", 4, 256, 128, **QUANTIZED).descriptor()
    setattr(desc.d_scales, field, value)
    with pytest.raises(binding.UnsupportedError, match=words):
        binding.Plan(desc, binding.query_device(device))

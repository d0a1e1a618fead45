"""Every documented format times every other, with A quantised before the call or inside it."""

import itertools

import pytest
from support import binding
from support.binding import GlobalScale, Grouping, ScaleRule, Type
from support.case import Case
from support.families import BIAS, DOCUMENTED_FORMATS, cast_to
from support.groups import grouped
from support.problem import check_all

NVFP4 = DOCUMENTED_FORMATS["nvfp4"]
CASTS = {name: cast_to(format_) for name, format_ in DOCUMENTED_FORMATS.items() if format_.scale_type} | {
    "fp8_given": cast_to(DOCUMENTED_FORMATS["fp8"], ScaleRule.GIVEN),
    "nvfp4_computed": cast_to(NVFP4).but(computes_global_scale=True),
}
SPAN_ROWS = ("fp8", "fp8_128x128", "nvfp4_computed")


@pytest.mark.parametrize("a", DOCUMENTED_FORMATS.values(), ids=DOCUMENTED_FORMATS)
def test_every_pair(device, a):
    shapes = [(1, 136, 256), (19, 72, 416)] if device == "cpu" else [(1, 264, 1024), (40, 520, 416), (530, 776, 640)]
    cases = []
    for b in DOCUMENTED_FORMATS.values():
        cases += [Case(*shape, a, b, d_type=Type.BF16) for shape in shapes]
        cases.append(grouped(Case(0, 136, 256, a, b, bias=BIAS), Grouping.OFFSETS, [1, 0, 70]))
    check_all(cases, device)


@pytest.mark.parametrize("a", CASTS.values(), ids=CASTS)
def test_every_cast(device, a):
    shapes = [(1, 136, 256), (16, 72, 416)] if device == "cpu" else [(1, 264, 1024), (16, 520, 416), (300, 264, 640)]
    sources = itertools.cycle([Type.BF16, Type.BF16, Type.F16, Type.BF16, Type.F32])
    weights = [b for b in DOCUMENTED_FORMATS.values() if b.scale_type]
    pairs = itertools.product(weights, shapes)
    check_all((Case(*shape, a.but(type=next(sources)), b, d_type=Type.BF16) for b, shape in pairs), device)


@pytest.mark.parametrize("kind", [GlobalScale.MULTIPLIES, GlobalScale.DIVIDES])
@pytest.mark.parametrize("per_group", [False, True])
def test_a_cast_finds_the_global_scales_of_a_batch(device, kind, per_group):
    a = CASTS["nvfp4_computed"].but(global_scale=kind, global_scale_per_group=per_group)
    check_all([Case(9, 72, 160, a, NVFP4, Grouping.BATCHED, 3, data="outliers")], device)


@pytest.mark.parametrize("name", CASTS)
def test_batch_invariance_refuses_a_scale_found_over_several_rows(device, name):
    case = Case(1, 72, 256, CASTS[name], DOCUMENTED_FORMATS["fp8_row"], batch_invariant=True)
    if name in SPAN_ROWS:
        with pytest.raises(binding.InvalidError, match="batch_invariant"):
            case.plan(binding.query_device(device))
    else:
        check_all([case], device)

"""Plans for cards that need not be present."""

import itertools
import os
import re
import subprocess
from pathlib import Path

import pytest
from support import binding, families
from support.binding import DeviceKind, Grouping, ScaleRule, Type
from support.case import Case
from support.families import FAMILIES, case_of, cast_to
from support.groups import grouped
from support.random_cases import case_count, random_case, random_quantizing_case


def card(name, capability, processors, shared_kib, l2_mib, bytes_per_s):
    if all(info.device_kind != DeviceKind.CUDA for info in binding.kernel_table()):
        pytest.skip("this build has no CUDA kernels")
    return binding.Device(
        kind=DeviceKind.CUDA,
        capability=capability,
        processors=processors,
        shared_memory_bytes=shared_kib * 2**10,
        l2_bytes=l2_mib * 2**20,
        memory_bytes=48 * 2**30,
        memory_bytes_per_s=int(bytes_per_s),
        name=name.encode(),
    )


CARDS = {
    "A100": (80, 108, 163, 40, 2.0e12),
    "L40S": (89, 142, 99, 96, 0.86e12),
    "H200": (90, 132, 227, 50, 4.8e12),
    "B200": (100, 148, 227, 126, 8.0e12),
    "RTX 5090": (120, 170, 99, 96, 1.8e12),
}


def as_held_by(name, case):
    """Only Hopper has packed weights."""
    return case if name == "H200" else case.but(b=case.b.but(prepacked=False))


@pytest.fixture
def h200():
    return card("H200", *CARDS["H200"])


@pytest.mark.parametrize("name", CARDS)
def test_every_random_descriptor_plans(name):
    device = card(name, *CARDS[name])
    for seed in range(case_count(1500)):
        case = as_held_by(name, random_case(seed, (300, 400, 1200) if seed % 2 else (3000, 40000, 40000)))
        try:
            plan = case.plan(device)
        except binding.LibraryError as error:
            pytest.fail(f"{case!r}\n{error!r}")
        assert plan.kernel in str(plan)
        assert str(case.plan(device)) == str(plan)
        assert name == "H200" or not plan.kernel.startswith("hopper")


@pytest.mark.parametrize("family", ["groupwise", "groupwise_mn_major", "blockwise", "fp8_tensor", "fp8_row"])
@pytest.mark.parametrize("m", [1, 8, 33, 128, 4097])
def test_aligned_dense_fp8_takes_one_launch_and_no_workspace(h200, family, m):
    for n, k in [(576, 7168), (2112, 576), (7168, 16384), (32768, 512)]:
        plan = case_of(family, m, n, k, d_type=Type.BF16).plan(h200)
        assert plan.kernel.startswith("hopper"), str(plan)
        assert (plan.info.launches, plan.info.workspace_bytes) == (1, 0), str(plan)


@pytest.mark.parametrize("family", ["nvfp4", "mxfp4", "bf16_by_nvfp4", "bf16_by_mxfp4", "f16_by_nvfp4"])
def test_few_rows_never_expand_the_weights(h200, family):
    for m in (1, 16, 128):
        plan = case_of(family, m, 16384, 8192).plan(h200)
        assert plan.info.workspace_bytes < plan.info.b_bytes // 4, str(plan)


@pytest.mark.parametrize(("family", "by_default"), [("mxfp4", True), ("mxfp8", False), ("mxfp8_by_mxfp4", False)])
def test_scales_are_folded_by_default_only_where_outliers_do_not_stop_that(h200, family, by_default):
    case = case_of(family, 4096, 4096, 8192, d_type=Type.BF16)
    assert case.plan(h200).kernel.startswith("hopper_fp8_from") == by_default
    assert str(case.but(kernel="hopper_fp8_from").plan(h200)).startswith("fold a")
    assert str(case.but(batch_invariant=True).plan(h200)).startswith("expand a")


@pytest.mark.parametrize("name", CARDS)
@pytest.mark.parametrize("family", ["nvfp4", "mxfp4", "bf16_by_nvfp4", "bf16_by_mxfp4", "bf16_by_fp8_128x128"])
def test_a_few_rows_are_streamed_in_one_launch_unless_wide_tiles_are_quicker(name, family):
    device = card(name, *CARDS[name])
    for m, n, k in [(1, 1000, 2944), (4, 28672, 8192)]:
        case = case_of(family, m, n, k)
        plan = case.plan(device)
        if (name, n) == ("H200", 28672) and case.b.scale_layout == "128x4":  # These fill it, and TMA copies the scales.
            assert (plan.kernel, plan.info.launches) == (f"hopper_{family}_8x256", 2), str(plan)
            assert plan.info.workspace_bytes < 3 * m * k, str(plan)
        else:
            assert plan.kernel.startswith("portable_stream"), str(plan)
            assert (plan.info.launches, plan.info.workspace_bytes) == (1, 0), str(plan)
        assert not case.but(batch_invariant=True).plan(device).kernel.startswith("portable_stream")


@pytest.mark.parametrize("name", CARDS)
@pytest.mark.parametrize("kernel", [None, "portable"])
def test_routed_kernels_take_no_product_unless_it_names_them(name, kernel):
    for family in ("bf16", "bf16_by_int4", "bf16_by_nvfp4", "f16_by_mxfp4", "groupwise"):
        plan = case_of(family, 1, 4096, 4096, kernel=kernel).plan(card(name, *CARDS[name]))
        assert "routed" not in plan.kernel, str(plan)


def test_grouped_workspace_does_not_grow_with_the_weights(h200):
    cases = [grouped(case_of("groupwise", 0, n, 7168), Grouping.OFFSETS, [100] * 64) for n in (256, 16384)]
    small, large = (case.plan(h200).info.workspace_bytes for case in cases)
    assert large <= small


@pytest.mark.parametrize("family", FAMILIES)
def test_a_described_kernel_can_be_forced(h200, family):
    case = case_of(family, 48, 4096, 4096)
    kernel = case.plan(h200).kernel
    assert case.but(kernel=kernel).plan(h200).kernel == kernel


@pytest.mark.parametrize("kernel", [None, "portable"])
@pytest.mark.parametrize("limit", [1, 7, 112, 131])  # A limit of all 132 is none, and lets blocks share an SM.
def test_a_plan_has_no_more_blocks_than_its_sm_limit(h200, kernel, limit):
    for seed in range(300):
        plan = random_case(seed, (3000, 40000, 40000)).but(kernel=kernel, sm_limit=limit).plan(h200)
        assert 1 <= int(re.search(r" on (\d+) blocks", str(plan))[1]) <= limit, str(plan)


def test_an_unknown_kernel_is_refused_by_name(h200):
    with pytest.raises((binding.InvalidError, binding.UnsupportedError), match="no_such_kernel"):
        case_of("groupwise", 8, 128, 128, kernel="no_such_kernel").plan(h200)


def test_each_kernel_accepts_what_it_did(h200):
    """After changing that on purpose: build/scalemm-plans accepted > tests/suite/accepted.txt"""
    program = Path(os.environ.get("SCALEMM_LIBRARY_DIR") or Path(__file__).parents[2] / "build") / "scalemm-plans"
    found = subprocess.run([program, "accepted"], capture_output=True, text=True, check=True).stdout
    assert found.splitlines() == Path(__file__).with_name("accepted.txt").read_text().splitlines()


@pytest.mark.parametrize(
    ("kernel", "case", "feature"),
    [
        ("hopper_16bit", case_of("groupwise", 8, 128, 128), "b.type e4m3"),
        ("hopper_mxfp4", case_of("bf16_by_nvfp4", 8, 128, 128), "b.scales.type e4m3"),
        ("hopper_fp8_from", case_of("mxfp4", 8, 128, 128, batch_invariant=True), "batch_invariant"),
        ("portable_stream", case_of("bf16_by_nvfp4", 8, 128, 128, batch_invariant=True), "batch_invariant"),
        ("portable_w4", grouped(case_of("nvfp4", 8, 128, 0), Grouping.K_SIZES, [128], 128), "grouping k_sizes"),
    ],
)
def test_a_forced_kernel_names_the_feature_that_it_lacks(h200, kernel, case, feature):
    assert case.plan(h200).kernel
    with pytest.raises(binding.UnsupportedError, match=f'"{kernel}", which does not support {feature};'):
        case.but(kernel=kernel).plan(h200)


def test_byte_scales_that_repeat_along_k_are_read_at_their_strides(h200):
    desc = case_of("bf16_by_mxfp4", 64, 256, 512).descriptor()
    desc.b.scales.row_stride, desc.zero_strides_repeat = 4, True
    assert binding.Plan(desc, h200).kernel.startswith("portable_general")


QUANTIZED = {
    "fp8": families.FP8_TENSOR,
    "fp8_row": families.FP8_ROW,
    "fp8_1x128": families.FP8_1X128,
    "fp8_128x128": families.FP8_128X128,
    "mxfp8": families.MXFP8,
    "mxfp4": families.MXFP4,
    "nvfp4": families.NVFP4,
}
FORMATS = {"bf16": families.BF16, "f16": families.F16, **QUANTIZED}
ROWS = (1, 16, 200, 4096)


def fits_16_bit_weights(a, b):
    """Whether the type of such weights holds every value of the inputs, but for a scale that covers all of K."""
    return a in (b, "fp8", "fp8_row", "nvfp4") or (b == "bf16" and a.startswith("mx"))


INPUTS = {**FORMATS, "int8": families.INT8_ROW.but(block_rows=0), "int8_row": families.INT8_ROW}
WEIGHTS = {
    **INPUTS,
    "int4_row": families.INT4_1X128.but(block_k=0),
    **{
        f"{name}_1x{group}": families.INT4_1X128.but(type=type_, block_k=group)
        for name, type_ in [("int4", Type.I4), ("int8", Type.I8)]
        for group in (16, 32, 64, 128, 256, 512, 1024)
    },
}
SHORTEST_GROUPS = ("int4_1x16", "int8_1x16", "int8_1x32", "int8_1x64")


@pytest.mark.parametrize("b", WEIGHTS)
@pytest.mark.parametrize("a", INPUTS)
def test_every_pair_of_named_formats_has_a_tuned_kernel_on_hopper(h200, a, b):
    tuned = ("hopper", "portable_stream", *["portable_wi"] * (b in SHORTEST_GROUPS))
    for m, batch_invariant in itertools.product(ROWS, (False, True)):
        dense = Case(m, 2880, 4096, INPUTS[a], WEIGHTS[b], d_type=Type.BF16, batch_invariant=batch_invariant)
        for case in (dense, dense.but(n=28672), grouped(dense, Grouping.OFFSETS, [m, 3])):
            plan = case.plan(h200)
            assert plan.kernel.startswith(tuned), str(plan)
            assert " b\n" not in str(plan), "no step may copy the weights"


@pytest.mark.parametrize("name", ["H200", "A100"])
@pytest.mark.parametrize("b", ["bf16", "f16"])
def test_inputs_are_dequantized_only_where_that_is_exact(name, b):
    for a in QUANTIZED:
        plan = Case(200, 2880, 4096, FORMATS[a], FORMATS[b]).plan(card(name, *CARDS[name]))
        fits = fits_16_bit_weights(a, b) or (name == "H200" and a in ("fp8_1x128", "fp8_128x128"))
        assert str(plan).startswith("dequantise a\n") == fits, str(plan)
        assert ("_16bit_" in plan.kernel) == fits, str(plan)
        assert ("_a128_" in plan.kernel) == (fits and not fits_16_bit_weights(a, b)), str(plan)


@pytest.mark.parametrize("a", ["fp8", "fp8_row"])
def test_fp8_inputs_with_scales_over_all_of_k_take_no_general_kernel_on_ampere(a):
    for b, m in itertools.product(FORMATS.values(), ROWS):
        plan = Case(m, 2880, 4096, FORMATS[a], b).plan(card("A100", *CARDS["A100"]))
        assert "general" not in plan.kernel, str(plan)


@pytest.mark.parametrize("m", [512, 2048, 3000])
@pytest.mark.parametrize("k", [512, 1024, 1536])
def test_blocks_do_not_pair_up_for_one_column_of_tiles(h200, m, k):
    plan = case_of("f16_by_transposed", m, 64, k, d_type=Type.F16, activation=binding.Activation.GELU).plan(h200)
    assert "multicast=1" in str(plan)


@pytest.mark.parametrize(
    ("family", "kernel"),
    [
        ("bf16_by_int4", "hopper_int4_\\d"),
        ("f16_by_int4_awq", "hopper_int4_f16_"),
        ("bf16_by_int4_1x32_awq", "hopper_int4_g32_"),
        ("f16_by_int4_1x96", "hopper_int4_g32_f16_"),
        ("bf16_by_int8_row", "hopper_int8_"),
        ("cast_int8_row", "hopper_i8_"),
    ],
)
def test_hopper_has_its_own_kernels_for_integers(h200, family, kernel):
    for m in ROWS:
        assert re.match(kernel, case_of(family, m, 2880, 4096).plan(h200).kernel)


@pytest.mark.parametrize(
    ("name", "family"),
    [
        (name, family)
        for name, family in itertools.product(["H200", "A100"], FAMILIES)
        if "int" in family and (name == "H200" or family not in families.FP8_BLOCKS_BY_INTEGERS)
    ],
)
def test_no_integer_format_takes_the_general_kernel(name, family):
    for m in ROWS:
        plan = as_held_by(name, case_of(family, m, 2880, 4096)).plan(card(name, *CARDS[name]))
        assert "general" not in plan.kernel, str(plan)


@pytest.mark.parametrize("name", ["H200", "A100"])
@pytest.mark.parametrize("a", QUANTIZED)
def test_a_cast_gets_the_kernel_of_an_operand_that_was_quantized_before(name, a):
    device = card(name, *CARDS[name])
    plain = QUANTIZED[a].but(scale_layout="packed")
    for b, m, rule in itertools.product(QUANTIZED.values(), ROWS[2:], (ScaleRule.GIVEN, ScaleRule.AMAX)):
        case = Case(m, 2880, 4096, plain, b, d_type=Type.BF16)
        cast = case.but(a=cast_to(plain, rule)).plan(device)
        assert str(cast).startswith("cast a\n")
        assert cast.kernel == case.plan(device).kernel


@pytest.mark.parametrize("family", ["cast_rows_by_fp8_row", "cast_int8_row"])
@pytest.mark.parametrize("k", [16384, 18944, 29568, 49152])
def test_one_launch_finds_the_scales_of_long_rows_and_casts_them(h200, family, k):
    assert case_of(family, 64, 3584, k).plan(h200).info.launches == 2


@pytest.mark.parametrize("name", CARDS)
@pytest.mark.parametrize("b", QUANTIZED)
def test_a_given_input_scale_costs_no_launch_up_to_16_rows(name, b):
    for m, source in itertools.product((1, 8, 9, 16), (Type.BF16, Type.F16)):
        a = cast_to(families.FP8_TENSOR, ScaleRule.GIVEN, source)
        plan = Case(m, 4096, 4096, a, QUANTIZED[b], d_type=Type.BF16).plan(card(name, *CARDS[name]))
        assert (plan.info.launches, plan.info.workspace_bytes) == (1, 0), str(plan)


@pytest.mark.parametrize("name", CARDS)
@pytest.mark.parametrize("grouping", Grouping)
def test_any_kernel_gives_a_quantized_result_through_the_workspace(name, grouping):
    case = grouped(case_of("bf16", 40, 300, 256, kernel="portable"), grouping, [128, 0, 256], 128)
    plain = case.plan(card(name, *CARDS[name]))
    plan = case.but(d_type=Type.E4M3, d_rule=ScaleRule.AMAX).plan(card(name, *CARDS[name]))
    assert plan.kernel == plain.kernel
    assert str(plan).endswith("\nquantise d")
    assert plan.info.launches == plain.info.launches + 1
    assert 1 <= (plan.info.workspace_bytes - plain.info.workspace_bytes) / plain.info.d_bytes < 1.1


def test_a_card_older_than_ampere_is_refused():
    with pytest.raises(binding.UnsupportedError, match=r"7\.5"):
        case_of("f16", 8, 128, 128).plan(card("T4", 75, 40, 64, 4, 0.3e12))


@pytest.mark.parametrize("name", ["H200", "A100"])
def test_every_random_descriptor_that_quantizes_plans(name):
    device = card(name, *CARDS[name])
    for seed in range(case_count(500)):
        case = as_held_by(name, random_quantizing_case(seed))
        plan = case.plan(device)
        assert plan.kernel in str(plan), repr(case)

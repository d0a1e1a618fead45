"""The checker must reject the faults that a score over the whole matrix would pass."""

import pytest
import torch
from support.binding import Activation, Grouping, ScaleRule, Type
from support.checker import (
    FP8_TENSOR_CORE_TOLERANCE,
    assert_within_bound,
    expected_product,
)
from support.families import case_of
from support.formats import unit_in_last_place
from support.groups import grouped
from support.problem import Problem, check

OUTPUT_TYPES = [Type.F32, Type.BF16, Type.F16]


@pytest.mark.parametrize("d_type", OUTPUT_TYPES)
@pytest.mark.parametrize("factor", [1.05, -1, 0, torch.nan, torch.inf])
def test_one_wrong_element_fails(d_type, factor):
    problem = check(case_of("groupwise", 70, 130, 512, d_type=d_type), "cpu")
    column = int(problem.output[0, 37].abs().argmax())
    problem.output[0, 37, column] *= factor
    with pytest.raises(AssertionError, match=rf"(?s)1 of 9100 elements are wrong.*rows: 37\n  columns: {column}\n"):
        problem.check()


def test_one_last_place_fails_on_exact_data():
    problem = check(case_of("groupwise", 8, 8, 256, data="exact"), "cpu")
    problem.d.codes[0, 3, 4] += 1
    with pytest.raises(AssertionError, match="1 of 64 elements are wrong"):
        problem.check()


@pytest.mark.parametrize("data", ["normal", "same_sign", "outliers"])
@pytest.mark.parametrize("dropped", [16, 128])
def test_a_dropped_block_of_k_fails_even_the_wider_bound(data, dropped):
    problem = Problem(case_of("groupwise", 16, 16, 16384 if dropped == 128 else 1024, data=data), "cpu")
    a, b = problem.a.values(), problem.b.values()
    expected = expected_product(a, b, FP8_TENSOR_CORE_TOLERANCE)
    assert_within_bound((a @ b.mT).half(), expected)
    with pytest.raises(AssertionError, match="elements are wrong"):
        assert_within_bound((a[..., dropped:] @ b[..., dropped:].mT).half(), expected)


@pytest.mark.parametrize("activation", [each for each in Activation if each != Activation.NONE])
def test_a_dropped_block_of_k_fails_through_an_activation(activation):
    problem = Problem(case_of("bf16", 16, 32, 1024, activation=activation, d_type=Type.BF16), "cpu")
    problem.a.data.codes[..., -16:] = 0
    with pytest.raises(AssertionError, match="elements are wrong"):
        problem.run().check()


def test_one_gelu_fails_as_the_other():
    problem = check(case_of("bf16", 64, 64, 8, activation=Activation.GELU_TANH), "cpu")
    problem.case = problem.case.but(activation=Activation.GELU)
    with pytest.raises(AssertionError, match="elements are wrong"):
        problem.check()


@pytest.mark.parametrize("offset", [-1, 4 * 16, 4 * 64 * 2 + 1], ids=["before", "between_rows", "unused_row"])
def test_a_stray_write_fails(offset):
    problem = check(grouped(case_of("bf16", 0, 16, 16, d_layout="padded"), Grouping.OFFSETS, [2]), "cpu")
    problem.d.memory[problem.d.start + offset] = 0
    with pytest.raises(AssertionError, match="1 elements outside the result were written"):
        problem.check()


@pytest.mark.parametrize(
    ("array", "row", "change", "words"),
    [("d", 0, -2, "1 of 1400 elements"), ("d_scales", 0, 2**14, "1 of D's scales"), ("d_scales", 6, 1, "outside")],
)
def test_a_fault_in_a_quantised_result_fails(array, row, change, words):
    case = case_of("bf16", 0, 200, 16, d_type=Type.E4M3, d_rule=ScaleRule.AMAX)
    problem = check(grouped(case, Grouping.OFFSETS, [2]), "cpu")
    getattr(problem, array).codes[0, row, 1] += change
    with pytest.raises(AssertionError, match=words):
        problem.check()


def test_a_write_past_the_workspace_fails():
    problem = check(case_of("bf16", 2, 16, 16), "cpu")
    problem.workspace.memory[problem.workspace.start + problem.workspace.bytes] = 0
    with pytest.raises(AssertionError, match="outside the workspace"):
        problem.check()


def test_unit_in_last_place():
    values = torch.tensor([0, 1, -1.99, 256], dtype=torch.float64)
    assert unit_in_last_place(values, torch.float16).tolist() == [2**-24, 2**-10, 2**-10, 2**-2]
    assert unit_in_last_place(values, torch.float8_e4m3fn).tolist() == [2**-9, 2**-3, 2**-3, 32]

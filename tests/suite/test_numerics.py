"""Inputs on which a narrow sum, a folded scale or an approximate curve shows."""

import pytest
import torch
from support.binding import Activation, Type
from support.case import Case
from support.families import BF16, FAMILIES, FP8, MXFP4, MXFP8, NVFP4, case_of, cast_to
from support.formats import decode, encode
from support.problem import Problem, check

ROWS = pytest.mark.parametrize("m", [4, 200])


def problem_with(case, device, a, b):
    """A problem whose operands hold the given values, broadcast."""
    problem = Problem(case, device)
    for operand, values in ((problem.a, a), (problem.b, b)):
        operand.codes.copy_(encode(torch.as_tensor(values, dtype=torch.float32), operand.format.type))
    problem.store()
    return problem


@ROWS
def test_small_products_survive_a_large_one(device, m):
    vector = [448] + [1] * 4095
    problem = problem_with(case_of("fp8_unscaled", m, 16, 4096), device, vector, vector).run().check()
    assert (problem.expected()[0].value == 204799).all()


@ROWS
@pytest.mark.parametrize("family", ["fp8_tensor", "groupwise", "mxfp8"])
def test_a_long_sum_of_one_sign_does_not_drift(device, family, m):
    problem = check(case_of(family, m, 32, 8191, data="same_sign", d_type=Type.BF16), device)
    assert (problem.output / problem.expected()[0].value - 1).abs().max() < 2**-7


@pytest.mark.parametrize("target", [FAMILIES["groupwise"][0], FAMILIES["fp8_row"][0], MXFP8, MXFP4, NVFP4], ids=repr)
def test_a_cast_block_of_zeros_adds_nothing(device, target):
    problem = Problem(Case(4, 24, 256, cast_to(target), target), device)
    problem.a.codes[:, 1] = 0
    problem.a.codes[:, 2, :128] = 0
    problem.store()
    assert (problem.run().check().output[:, 1] == 0).all()


@pytest.mark.parametrize(("activation", "value"), [(Activation.GELU, -0.00405), (Activation.GELU_TANH, -0.00364)])
def test_the_two_gelus_differ(device, activation, value):
    problem = problem_with(case_of("bf16", 3, 8, 1, activation=activation), device, -3, 1).run()
    assert (problem.output - value).abs().max() < 2e-5


@pytest.mark.parametrize("activation", list(Activation))
def test_activations_over_their_whole_range(device, activation):
    inputs = torch.cat([torch.linspace(-12, 12, 193), torch.tensor([-3e4, -200, -90, 1e-6, 90, 200, 3e4])])
    case = case_of("bf16", len(inputs), 8, 1, activation=activation)
    problem_with(case, device, inputs[:, None], 1).run().check()


@pytest.mark.parametrize(("d_type", "factor", "largest"), [(Type.E4M3, 10, 448), (Type.E5M2, 1000, 57344)])
@pytest.mark.parametrize("sign", [1, -1])
def test_fp8_output_saturates(device, d_type, factor, largest, sign):
    problem = problem_with(case_of("bf16", 3, 16, 400, d_type=d_type), device, sign, factor).run()
    assert (problem.output.float() == sign * largest).all()


@ROWS
@pytest.mark.parametrize("type_", [Type.E4M3, Type.E5M2, Type.E2M1])
@pytest.mark.parametrize("partner", [FP8, BF16], ids=["fp8", "bf16"])
def test_every_finite_code_is_decoded(device, type_, partner, m):
    problem = Problem(Case(m, 256, 64, partner, FP8.but(type=type_), data="exact"), device)
    codes = torch.arange(256, dtype=torch.uint8, device=device) % (16 if type_ == Type.E2M1 else 255)
    codes = codes * decode(codes, type_).isfinite()
    problem.b.codes.zero_()[0, torch.arange(256), torch.arange(256) % 64] = codes
    problem.store()
    problem.run().check()


@ROWS
@pytest.mark.parametrize("family", ["f16_by_bf16", "bf16_by_f16"])
def test_neither_16_bit_type_is_rounded_to_the_other(device, family, m):
    """bf16 lacks the last bits of the one, and f16 the range of the other."""
    values = {Type.F16: 1 + 2**-10, Type.BF16: 2**40 + 2**33}
    case = case_of(family, m, 72, 8, d_type=Type.F32)
    problem = problem_with(case, device, values[case.a.type], values[case.b.type]).run()
    assert (problem.output == 8 * values[Type.F16] * values[Type.BF16]).all()


@ROWS
@pytest.mark.parametrize("family", ["nvfp4", "bf16_by_nvfp4", "f16_by_nvfp4"])
def test_every_finite_e4m3_scale_is_decoded(device, family, m):
    problem = Problem(case_of(family, m, 256, 64), device)
    codes = torch.arange(256, dtype=torch.uint8, device=device)
    problem.b.scale_codes[0] = (codes * (codes % 128 != 127))[:, None]
    problem.store()
    problem.run().check()


@ROWS
@pytest.mark.parametrize("family", ["mxfp8", "mxfp4", "mxfp8_by_mxfp4", "f16_by_mxfp4"])
def test_scales_far_apart_in_one_row(device, family, m):
    """B's small blocks meet A's large ones, or A's only values, so that losing them shows."""
    problem = Problem(case_of(family, m, 40, 512), device)
    problem.b.scale_codes[..., 0::2] += 20
    problem.b.scale_codes[..., 1::2] -= 20
    if problem.a.scale_codes is None:
        problem.a.codes.view(m, 8, 2, 32)[:, :, 0] = 0
    else:
        problem.a.scale_codes[..., 0::2] -= 20
        problem.a.scale_codes[..., 1::2] += 20
    problem.store()
    problem.run().check()


@ROWS
@pytest.mark.parametrize("family", ["groupwise", "bf16", "mxfp8", "nvfp4", "bf16_by_mxfp4", "cast_groupwise"])
def test_nan_spoils_only_the_outputs_that_use_it(device, family, m):
    problem = check(case_of(family, m, 136, 384), device)
    clean = problem.output.clone()
    spoiled = torch.zeros_like(clean, dtype=torch.bool)
    (problem.a.scale_codes if problem.case.a.type == Type.E2M1 else problem.a.codes).view(torch.uint8)[0, 2, 4:6] = 0xFF
    spoiled[0, 2] = True
    if problem.case.b.block_rows == 1:
        problem.b.scale_codes[0, 77, 1] = 0xFF
        spoiled[0, :, 77] = True
    problem.store()
    problem.run()
    assert torch.equal(problem.output.isnan(), spoiled)
    problem.output[spoiled] = clean[spoiled]
    problem.a, problem.b = (fresh := Problem(problem.case, device)).a, fresh.b
    problem.check()

"""MX operands at the edge of what folds into FP8. On Hopper the folding kernels are forced; elsewhere any will do."""

import pytest
import torch
from support import binding
from support.binding import Grouping, Type
from support.families import case_of
from support.formats import decode, encode
from support.groups import grouped
from support.problem import Problem

FAMILIES = pytest.mark.parametrize("family", ["mxfp8", "mxfp4", "mxfp8_by_mxfp4", "e2m1_with_e8m0_per_16"])
OPERANDS = pytest.mark.parametrize("operand", ["a", "b"])
STEP = 128


def folding(case, device):
    """A problem like a quantiser's, whose e4m3 blocks fill their format.

    Scales differ 16-fold, but only 4-fold with e4m3 elements, whose folded sums docs/numerics.md bounds only so far.
    """
    forced = "hopper_fp8_from" if binding.query_device(device).capability == 90 else None
    problem = Problem(case.but(kernel=forced), device)
    generator = torch.Generator().manual_seed(1)
    reach = 1 if Type.E4M3 in (case.a.type, case.b.type) else 2
    for operand in (problem.a, problem.b):
        operand.scale_codes.copy_(
            torch.randint(127 - reach, 128 + reach, operand.scale_codes.shape, generator=generator)
        )
        if operand.format.type == Type.E4M3:
            values = torch.randn(operand.codes.shape, generator=generator).to(device)
            operand.codes.copy_(encode((values.abs() if case.data == "same_sign" else values) * 128, Type.E4M3))
    return problem


def scales_of(operand, first_k, end_k):
    return operand.scale_codes[..., first_k // operand.format.block_k : end_k // operand.format.block_k]


def check(problem):
    problem.store()
    return problem.run().check()


@FAMILIES
@pytest.mark.parametrize("data", ["normal", "same_sign"])
def test_tiles_of_every_height(device, family, data):
    case = case_of(family, 0, 200, 9 * STEP + 32, data=data, sm_limit=3)
    check(folding(grouped(case, Grouping.MASKED, [1, 40, 0, 90, 128, 150, 192, 250, 300]), device))


@FAMILIES
@OPERANDS
@pytest.mark.parametrize("step", [0, 1, 2, 4])
def test_one_block_far_above_the_rest(device, family, operand, step):
    """It meets zeros, so the result is made of the blocks that folding would lose. More tiles follow on that SM."""
    problem = folding(case_of(family, 400, 264, 5 * STEP, sm_limit=1), device)
    large, other = (problem.a, problem.b) if operand == "a" else (problem.b, problem.a)
    k = step * STEP + 64
    scales_of(large, k, k + 32)[0, 70] += 40
    other.codes[..., k : k + 32] = 0
    check(problem)


@FAMILIES
@OPERANDS
@pytest.mark.parametrize("shift", [0, 1, 2, 4, 5, 6, 7, 8, 11, 12, 16, 33])
def test_every_code_at_every_shift(device, family, operand, shift):
    """The other operand picks single elements, so each must be within 2^-13 of its block's largest."""
    problem = folding(case_of(family, 256, 256, STEP), device)
    tested, picker = (problem.a, problem.b) if operand == "a" else (problem.b, problem.a)
    type_, block = tested.format.type, tested.format.block_k
    rows = torch.arange(256, device=device)
    codes = rows.to(torch.uint8) % (16 if type_ == Type.E2M1 else 255)
    tested.codes[0] = encode(torch.tensor(6.0 if type_ == Type.E2M1 else 256.0), type_).item()
    tested.codes[0, rows, rows % 96] = codes * decode(codes, type_).isfinite()
    tested.scale_codes[:] = 127
    scales_of(tested, 96, STEP)[:] += shift
    picker.codes[0] = encode((rows[:, None] % STEP == rows[:STEP]).float(), picker.format.type)
    picker.scale_codes[:] = 127
    problem.store()
    result = problem.run().output[0] if operand == "a" else problem.run().output[0].T
    values = tested.values()[0]
    allowed = values.abs().view(256, -1, block).amax(-1).repeat_interleave(block, -1) * 2.0**-13
    assert ((result[:, :STEP] - values).abs() <= allowed).all()


@FAMILIES
@pytest.mark.parametrize("code", [0, 90, 254])
def test_blocks_of_zeros_take_any_scale(device, family, code):
    problem = folding(case_of(family, 150, 136, 3 * STEP), device)
    for operand in (problem.a, problem.b):
        operand.codes[:, 3] = 0
        operand.scale_codes[:, 3] = code
        operand.codes[:, 10:20, STEP : STEP + 32] = 0
        scales_of(operand, STEP, STEP + 32)[:, 10:20] = code
    output = check(problem).output
    assert (output[:, 3] == 0).all()
    assert (output[:, :, 3] == 0).all()


@FAMILIES
@pytest.mark.parametrize(("a_exponent", "b_exponent"), [(-100, 100), (100, -100), (-30, 110), (40, -120), (-50, -50)])
def test_scales_near_the_ends_of_their_range(device, family, a_exponent, b_exponent):
    problem = folding(case_of(family, 70, 72, 2 * STEP), device)
    problem.a.scale_codes.copy_(problem.a.scale_codes.int() + a_exponent)
    problem.b.scale_codes.copy_(problem.b.scale_codes.int() + b_exponent)
    check(problem)


@FAMILIES
@OPERANDS
@pytest.mark.parametrize("place", ["scale", "element"])
def test_nan_stays_in_its_row(device, family, operand, place):
    problem = folding(case_of(family, 150, 136, 3 * STEP), device)
    spoiled = getattr(problem, operand)
    if place == "scale":
        scales_of(spoiled, STEP + 32, STEP + 64)[0, 77] = 0xFF
    elif spoiled.format.type == Type.E4M3:
        spoiled.codes[0, 77, STEP + 37] = 0x7F
        scales_of(spoiled, STEP + 32, STEP + 64)[0, 77] = 124
    else:
        pytest.skip("e2m1 has no NaN")
    problem.store()
    expected = problem.run().expected()[0]
    is_nan = problem.output.isnan()
    assert torch.equal(is_nan, expected.value.isnan())
    assert ((problem.output - expected.value).abs() <= expected.error)[~is_nan].all()

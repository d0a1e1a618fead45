"""The yardstick's calls, on shapes small enough for a CPU. Nothing is timed."""

import pytest
import torch
from benchmarks.yardstick import results
from benchmarks.yardstick.measure import our_contestants, parse_options
from benchmarks.yardstick.suites import SUITES, label
from benchmarks.yardstick.targets import TARGETS

import scalemm

SMALL_CASES = {
    "dense-decode": (16, 200, 256),
    "dense-prefill": (130, 200, 256),
    "grouped": (3, 20, 128, 256),
    "masked": (3, 20, 128, 256),
    "bmm": (2, 48, 80, 64),
    "fp4-decode": (16, 256, 256),
    "weight-only": ("nvfp4", 16, 256, 256),
    "weight-only-prefill": ("mxfp4", 130, 128, 256),
    "experts-4bit": (4, 8, 128, 288),
    **{f"masked-{name}": (2, 128, 16, 128, 256) for name in ("nvfp4", "mxfp4", "mxfp8")},
    "gelu": (64, 128, 512),
    "unaligned-bf16": (65, 253, 128),
    "unaligned-fp8": (65, 253, 128),
}


@pytest.mark.parametrize("suite", SMALL_CASES)
def test_our_call_passes_and_a_spoiled_row_does_not(suite):
    torch.manual_seed(0)
    problem = SUITES[suite][0](*SMALL_CASES[suite])
    for contestant in our_contestants(problem, ["batch_invariant=1 sm_count=1"]).values():
        out = contestant.valid(contestant.run(*contestant.args)).clone()
        assert problem.error(out) <= problem.tolerance
        out[-1] = 0
        assert problem.error(out) > problem.tolerance


@pytest.mark.skipif(torch.cuda.is_available(), reason="forces a CPU kernel")
def test_a_variant_runs_under_its_options():
    problem = SUITES["bmm"][0](*SMALL_CASES["bmm"])
    with scalemm.explain() as plans:
        for contestant in reversed(our_contestants(problem, ["kernel=reference"]).values()):
            contestant.run(*contestant.args)
    assert [plan.kernel == "reference" for plan in plans] == [True, False]


def test_options_are_parsed_or_refused():
    assert parse_options("kernel=hopper:split=2 batch_invariant=0") == {
        "kernel": "hopper:split=2",
        "batch_invariant": False,
    }
    with pytest.raises(ValueError, match="sm_count"):
        parse_options("kernal=portable")


def test_the_record_and_the_targets_cover_every_case():
    recorded = {tuple(line.split(",")[1:3]) for line in results.COMPLETE_RUN.read_text().splitlines()[1:]}
    assert recorded == {(suite, label(case)) for suite, (_, cases) in SUITES.items() for case in cases}
    assert TARGETS.keys() == SUITES.keys()

"""The yardstick's calls, on shapes small enough for a CPU. No time is judged."""

import csv

import pytest
import torch
from benchmarks.yardstick import __main__ as command
from benchmarks.yardstick.measure import our_contestants, parse_options
from benchmarks.yardstick.suites import SUITES
from benchmarks.yardstick.targets import BEST_PEER, TARGETS

import scalemm

SMALL_CASES = {
    "layer-fp8-block": ("fp8_128x128", 16, 256, 256),
    "layer-fp8-row": ("fp8_row", 16, 256, 256),
    "w4a8": ("mxfp4", 16, 256, 256),
    "int4": ("int4_1x128", 16, 256, 256),
    "any-pair": ("fp8_1x128", "nvfp4", 16, 256, 256),
    "epilogue": ("bfloat16", "nvfp4", "swiglu", 4, 128),
    "dense-decode": (16, 200, 256),
    "dense-prefill": (132, 200, 256),
    "grouped": (3, 20, 128, 256),
    "masked": (3, 20, 128, 256),
    "bmm": (2, 48, 80, 64),
    "fp4-decode": (16, 256, 256),
    "fp4-prefill": (130, 128, 256),
    "weight-only": ("nvfp4", 16, 256, 256),
    "weight-only-prefill": ("mxfp4", 130, 128, 256),
    "experts-4bit": (4, 8, 128, 288),
    **{f"masked-{name}": (2, 128, 16, 128, 256) for name in ("nvfp4", "mxfp4", "mxfp8")},
    **{f"moe-{name}": (4, 2, 256, 128, 5) for name in ("fp8", "mxfp4", "w4a8", "int4")},
    "gelu": (64, 128, 512),
    "unaligned-bf16": (65, 253, 128),
    "unaligned-fp8": (65, 253, 128),
}


def call(contestant):
    run, args = contestant.prepare()
    return run(*args)


@pytest.mark.parametrize("suite", SUITES)
def test_our_call_passes_and_a_spoiled_row_does_not(suite):
    torch.manual_seed(0)
    problem = SUITES[suite].build(*SMALL_CASES[suite])
    assert {name[5:] for name in problem.contestants if name.startswith("peer:")} == {*SUITES[suite].peers}
    assert TARGETS[suite].against in (BEST_PEER if SUITES[suite].peers else problem.contestants)
    for contestant in our_contestants(problem, ["batch_invariant=1 sm_count=1"]).values():
        out = contestant.valid(call(contestant)).clone()
        assert problem.error(out) <= problem.tolerance
        out[-1] = 0
        assert problem.error(out) > problem.tolerance


@pytest.mark.skipif(torch.cuda.is_available(), reason="forces a CPU kernel")
def test_a_variant_runs_under_its_options():
    problem = SUITES["bmm"].build(*SMALL_CASES["bmm"])
    with scalemm.explain() as plans:
        for contestant in reversed(our_contestants(problem, ["kernel=reference"]).values()):
            call(contestant)
    assert [plan.kernel == "reference" for plan in plans] == [True, False]


def test_options_are_parsed_or_refused():
    assert parse_options("kernel=hopper:split=2 batch_invariant=0") == {
        "kernel": "hopper:split=2",
        "batch_invariant": False,
    }
    with pytest.raises(ValueError, match="sm_count"):
        parse_options("kernal=portable")


@pytest.mark.skipif(torch.cuda.is_available(), reason="peers that are installed would compile their kernels")
def test_a_run_checks_and_times_whoever_can_take_part(tmp_path, monkeypatch, capsys):
    for name in ("weight-only", "gelu"):
        monkeypatch.setitem(SUITES, name, SUITES[name]._replace(cases=[SMALL_CASES[name]]))
    assert command.run(command.parse_arguments(["weight-only", "gelu", "--csv", str(tmp_path / "results.csv")])) == 1
    with (tmp_path / "results.csv").open() as file:
        checks = {(row["suite"], row["contestant"]): row["ok"] for row in csv.DictReader(file) if float(row["us"]) > 0}
    assert checks["weight-only", "scalemm"] == checks["gelu", "scalemm"] == "1"
    assert checks["weight-only", "ref:bf16-predecoded"] == ""
    assert ("gelu", "peer:matmul-then-gelu") in checks
    assert "no verdict: peer:humming and peer:marlin did not run" in capsys.readouterr().out

"""The same call gives the same bits: again, in another process, on other threads, and among other rows."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support.binding import Type
from support.families import case_of
from support.kernels import KERNELS
from support.problem import Problem, check

FAMILIES = ["groupwise", "fp8_row", "bf16", "nvfp4", "mxfp8", "bf16_by_mxfp4"]
each_family = pytest.mark.parametrize("family", FAMILIES)


@each_family
@pytest.mark.parametrize("m", [1, 16, 130])
def test_repeated_calls(device, family, m):
    problem = check(case_of(family, m, 512 if device == "cuda" else 24, 3584), device)
    first = problem.d.codes.clone()
    for byte in (0x00, 0x3C, 0x7F):
        problem.workspace.codes.fill_(byte)
        problem.clear_output()
        assert torch.equal(problem.run().d.codes, first), str(problem)


@pytest.mark.parametrize("family", [*FAMILIES, "f16_by_bf16", "fp8_1x128_by_bf16", "fp8_1x128_by_int4_awq"])
def test_batch_invariance(device, family):
    n, k = (520, 2048) if device == "cuda" else (24, 384)
    case = case_of(family, 1, n, k, batch_invariant=True)
    alone = check(case, device)
    for m in (31, 32, 33, 4096):
        problem, row = Problem(case.but(m=m), device), m * 2 // 3
        problem.b, problem.a.global_scale = alone.b, alone.a.global_scale
        problem.a.codes[:, row] = alone.a.codes[:, 0]
        if alone.a.scale_codes is not None:
            problem.a.scale_codes[:, row] = alone.a.scale_codes[:, 0]
        problem.store()
        assert torch.equal(problem.run().d.codes[:, row], alone.d.codes[:, 0]), f"{problem}\nagainst\n{alone}"


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["groupwise", "groupwise_e5m2", "fp8_tensor"])
def test_portable_fp8_kernels_agree_to_the_bit(family):
    # Batch-invariant mode chooses among them by the number of rows.
    prefixes = "portable_fp8", "portable_strips"
    kernels = [kernel for kernel in KERNELS if kernel.name.startswith(prefixes)]
    cases = [kernel.case(family, 203, 328, 1200, batch_invariant=True, d_type=Type.F32) for kernel in kernels]
    first, *others = (check(case, "cuda") for case in cases)
    for other in others:
        assert torch.equal(first.d.codes, other.d.codes), f"{other}\nagainst\n{first}"


@each_family
def test_cpu_results_do_not_depend_on_the_thread_count(family):
    first, *others = (check(case_of(family, 70, 200, 1100, sm_limit=limit), "cpu").d.codes for limit in (1, 2, 0))
    assert all(torch.equal(first, other) for other in others)


def four_bit_results(device):
    shapes = [(16, 512, 3584), (1, 512, 8192)]
    cases = [case_of("bf16_by_nvfp4", *shape, d_type=Type.F32) for shape in shapes]
    return [Problem(case, device).run().d.codes.tolist() for case in cases]


def test_another_process(device):
    script = f"from suite.test_determinism import four_bit_results; print(four_bit_results({device!r}))"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])}
    child = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=False)
    assert child.returncode == 0, child.stderr
    same = child.stdout.strip() == str(four_bit_results(device))
    assert same


def test_threads_share_a_plan(device):
    problems = [Problem(case_of("cast_groupwise", 16, 136, 1024, seed=seed), device) for seed in range(4)]
    for problem in problems:
        problem.plan = problems[0].plan
    with ThreadPoolExecutor(len(problems)) as pool:
        list(pool.map(lambda problem: [problem.launch() for _ in range(10)], problems))
    for problem in problems:
        problem.wait()
        problem.check()

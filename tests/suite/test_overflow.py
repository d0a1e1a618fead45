"""Offsets past 2^31 and 2^32. These run on the GPU alone, for the memory that they take."""

import pytest
import torch
from support import binding, gpu
from support.binding import Grouping, Type
from support.checker import Expected, assert_within_bound
from support.families import case_of
from support.problem import check

pytestmark = pytest.mark.gpu

LEAST_MEMORY_BYTES = 40 * 2**30


@pytest.fixture(autouse=True)
def _large_card():
    if binding.query_device("cuda").memory_bytes < LEAST_MEMORY_BYTES:
        pytest.skip("the card has too little memory")
    yield
    torch.cuda.empty_cache()


def run(case, a, b, counts=None):
    """Runs a case on packed (data, scales) pairs."""
    plan = case.plan(binding.query_device("cuda"))
    out = torch.full(case.d_shape[1:], torch.nan, dtype=torch.bfloat16, device="cuda")
    workspace = torch.empty(plan.info.workspace_bytes, dtype=torch.uint8, device="cuda")
    a, b = (
        binding.OperandArgs(data=data.data_ptr(), scales=scales[0].data_ptr() if scales else None)
        for data, *scales in (a, b)
    )
    args = binding.GemmArgs(a=a, b=b, d=out.data_ptr(), workspace=workspace.data_ptr(), workspace_bytes=len(workspace))
    args.counts = None if counts is None else counts.data_ptr()
    plan.run(args, torch.cuda.current_stream().cuda_stream)
    gpu.synchronize(f"{case!r}\n{plan}")
    return out


def after_zeros(tail, length, axis):
    """Zeros that end in `tail`."""
    whole = tail.new_zeros((*tail.shape[:axis], length, *tail.shape[axis + 1 :]))
    whole.narrow(axis, length - tail.shape[axis], tail.shape[axis]).copy_(tail)
    return whole


def assert_ends_in(out, small):
    expected, _ = small.expected()
    assert_within_bound(out[-small.case.m :], Expected(*(part[0] for part in expected)))
    assert not out[: -small.case.m].view(torch.int16).any()


@pytest.mark.parametrize("family", ["groupwise", "cast_groupwise"])
def test_last_of_524416_rows(family):
    rows = 524416
    small = check(case_of(family, 128, 4096, 4096, d_type=Type.BF16), "cuda")
    a = [after_zeros(codes, rows, 1) for codes in (small.a.codes, small.a.scale_codes) if codes is not None]
    assert_ends_in(run(small.case.but(m=rows), a, (small.b.codes, small.b.scale_codes)), small)


def test_last_of_160_experts():
    experts, rows = 160, 8
    small = check(case_of("groupwise", rows, 4096, 4096, d_type=Type.BF16), "cuda")
    a = [after_zeros(codes, experts * rows, 1) for codes in (small.a.codes, small.a.scale_codes)]
    b = [after_zeros(codes, experts, 0) for codes in (small.b.codes, small.b.scale_codes)]
    offsets = torch.arange(experts + 1, dtype=torch.int32, device="cuda") * rows
    case = small.case.but(m=experts * rows, grouping=Grouping.OFFSETS, groups=experts)
    assert_ends_in(run(case, a, b, offsets), small)


@pytest.mark.parametrize("family", ["groupwise", "nvfp4"])
def test_rows_far_apart(family):
    case = case_of(family, 9, 40, 256)
    check(case.but(a=case.a.but(layout="distant")), "cuda")
    check(case.but(b=case.b.but(layout="distant")), "cuda")

"""Graphs, streams, dependent launches and SM limits."""

import contextlib

import pytest
import torch
from support import gpu
from support.binding import Grouping, Type
from support.families import case_of
from support.groups import grouped
from support.problem import Problem, check, check_all

pytestmark = pytest.mark.gpu

SPLIT_SHAPE = (8, 512, 7168)  # So few tiles that a plan will divide K.


def capture(problem):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        problem.launch()
    return graph


@contextlib.contextmanager
def side_streams(count):
    """Streams that follow the current stream's work, and that it follows afterwards."""
    streams = [torch.cuda.Stream() for _ in range(count)]
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())
    yield streams
    for stream in streams:
        torch.cuda.current_stream().wait_stream(stream)


@pytest.mark.parametrize("family", ["groupwise", "nvfp4"])
@pytest.mark.parametrize("grouping", [Grouping.OFFSETS, Grouping.MASKED, Grouping.ROW_INDEX])
def test_a_graph_follows_changing_counts(family, grouping):
    full = grouped(case_of(family, 0, 264, 512, d_type=Type.BF16), grouping, [208, 208, 208])
    problem = Problem(full, "cuda")
    graph = capture(problem)
    for sizes in ([208, 208, 208], [0, 1, 130], [0, 0, 0], [77, 0, 3]):
        counts = grouped(full, grouping, sizes).counts
        problem.case = full.but(counts=counts + (-1,) * (len(full.counts) - len(counts)))
        problem.counts.copy_(torch.tensor(problem.case.counts))
        problem.clear_output()
        graph.replay()
        problem.wait()
        problem.check()


def test_a_graph_outlives_its_plan_and_a_larger_call():
    small = Problem(case_of("cast_groupwise", *SPLIT_SHAPE), "cuda")
    graph = capture(small)
    small.replan(small.case.descriptor())
    check(case_of("cast_groupwise", 700, 512, 7168), "cuda")
    sentinel = torch.full((2**24,), 7, dtype=torch.uint8, device="cuda")
    graph.replay()
    small.wait()
    small.check()
    assert (sentinel == 7).all()


@pytest.mark.parametrize("family", ["groupwise", "nvfp4", "bf16"])
def test_two_graphs_at_once(family):
    problems = [Problem(case_of(family, *SPLIT_SHAPE, seed=seed), "cuda") for seed in range(2)]
    graphs = [capture(problem) for problem in problems]
    with side_streams(2) as streams:
        for _ in range(20):
            for graph, stream in zip(graphs, streams, strict=True):
                with torch.cuda.stream(stream):
                    graph.replay()
    for problem in problems:
        problem.wait()
        problem.check()


@pytest.mark.parametrize(("m", "second_family"), [(16, "cast_groupwise"), (16, "bf16_by_nvfp4"), (300, "bf16")])
def test_a_chain_without_synchronisation(m, second_family):
    """Each step quantises new operands, multiplies, and feeds another product, in the buffers of the step before."""
    steps, variants = 1000, 4
    case = case_of("cast_groupwise", m, 512, 1024, d_type=Type.BF16)
    case = case.but(b=case.a.but(block_rows=128))
    inputs = [Problem(case.but(seed=seed), "cuda") for seed in range(variants)]
    first = inputs[0]
    second = Problem(case_of(second_family, m, 256, 512, b_is_constant=True), "cuda")
    results = torch.zeros((steps, m, 256), dtype=torch.int32, device="cuda")
    first_args, second_args = first.args(), second.args()
    second_args.a.data = first.d.address
    operands = [(each.a.args(), each.b.args()) for each in inputs]
    stream = torch.cuda.current_stream().cuda_stream

    def queue(step):
        first_args.a, first_args.b = operands[step % variants]
        second_args.d = results.data_ptr() + step * results.stride(0) * results.itemsize
        first.plan.run(first_args, stream)
        second.plan.run(second_args, stream)

    for step in range(variants):
        queue(step)
        gpu.synchronize(f"{first}\n{second}")
    synchronised = results[:variants].clone()
    assert synchronised.view(torch.float32).isfinite().all()
    assert not torch.equal(synchronised[0], synchronised[1])
    # In a graph the kernels follow each other closely, however slow the host is.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        stream = torch.cuda.current_stream().cuda_stream
        for step in range(steps):
            queue(step)
    stream = torch.cuda.current_stream().cuda_stream
    for run in (graph.replay, lambda: [queue(step) for step in range(steps)]):
        results.zero_()
        run()
        gpu.synchronize(f"{first}\n{second}")
        wrong = (results.view(-1, variants, m, 256) != synchronised).flatten(2).any(2).flatten().nonzero()
        assert not len(wrong), f"steps {wrong.flatten()[:20].tolist()} differ in\n{first}\n{second}"


@pytest.mark.parametrize("limit", [1, 7, 112, 132])
def test_sm_limits(limit):
    dense = [
        case_of(family, *shape, sm_limit=limit)
        for family in ("groupwise", "bf16_by_nvfp4")
        for shape in (SPLIT_SHAPE, (1100, 2100, 512))
    ]
    check_all([*dense, grouped(dense[1], Grouping.OFFSETS, [300, 0, 7])], "cuda")


def test_another_stream_keeps_the_card_busy():
    problems = [Problem(case_of("groupwise", *shape), "cuda") for shape in (SPLIT_SHAPE, (2048, 2048, 1024))]
    load = torch.ones((8192, 8192), dtype=torch.bfloat16, device="cuda")
    with side_streams(1) as (stream,):
        for _ in range(5):
            with torch.cuda.stream(stream):
                torch.mm(load, load)
            for problem in problems:
                problem.launch()
    for problem in problems:
        problem.wait()
        problem.check()


def test_a_device_that_is_not_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    check(case_of("groupwise", 16, 256, 512), "cuda:1")
    assert torch.cuda.current_device() == 0

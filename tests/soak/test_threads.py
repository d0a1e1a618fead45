"""Eight threads at once, each with a stream of its own on a GPU. Every result must have the bits of a lone call."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from support import gpu
from support.binding import Grouping, Type
from support.families import case_of
from support.groups import grouped
from support.problem import Problem

import scalemm

THREADS = 8
ROUNDS = {"cpu": 3, "cuda": 200}


def at_once(device, step):
    """For each thread, the results of `step(thread)` over all rounds. No thread waits for the GPU between them."""
    start = threading.Barrier(THREADS, timeout=60)
    on_gpu = device == "cuda"
    streams = [torch.cuda.Stream() if on_gpu else None for _ in range(THREADS)]
    if on_gpu:
        gpu.synchronize("preparing the threads' inputs")

    def work(thread):
        with torch.cuda.stream(streams[thread]) if on_gpu else contextlib.nullcontext():
            start.wait()
            results = [step(thread) for _ in range(ROUNDS[device])]
            if on_gpu:
                gpu.synchronize(f"the work of thread {thread}")
            return results

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(work, range(THREADS)))


def assert_all_are(results, alone, context):
    differing = (torch.stack(results) != alone).flatten(1).any(1).nonzero().flatten().tolist()
    assert not differing, f"rounds {differing[:20]} differ from a lone call of {context}"


def test_planning_and_running_through_the_c_api(device):
    n, k = (1024, 4096) if device == "cuda" else (72, 256)
    cases = [
        case_of("groupwise", 8, n, k),
        case_of("groupwise", 300, n, k, d_type=Type.BF16),
        case_of("cast_both", 65, n, k - 3),
        case_of("bf16_by_nvfp4", 16, n, k, d_type=Type.BF16),
        case_of("bf16", 16, n, k, kernel="portable" if device == "cuda" else "cpu_plain"),
        grouped(case_of("groupwise", 0, n, k), Grouping.OFFSETS, [130, 0, 7]),
        grouped(case_of("mxfp8", 0, n, k), Grouping.ROW_INDEX, [3, 40]),
        grouped(case_of("1x128_by_1x128", 70, n, 0), Grouping.K_PACKED, [128, 0, 256], 128),
    ]
    problems = [Problem(case, device) for case in cases]

    def step(thread):
        problem = problems[thread].replan(problems[thread].case.descriptor())
        problem.clear_output()
        problem.launch()
        return problem.d.memory.clone()

    for problem, results in zip(problems, at_once(device, step), strict=True):
        problem.clear_output()
        assert_all_are(results, problem.run().check().d.memory, problem)


def test_quantising_and_multiplying_from_python(device):
    n, k = (1024, 2048) if device == "cuda" else (40, 128)
    formats = [("fp8_1x128", "fp8_128x128"), ("nvfp4", "nvfp4"), ("mxfp8", "mxfp4"), ("fp8", "fp8_row")] * 2
    normal = torch.randn(n + 512, k, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)
    weights = {name: scalemm.quantize(normal[:n], name) for _, name in formats}

    def step(thread):
        x_format, w_format = formats[thread]
        # Each thread has options of its own, which must not reach the others.
        with scalemm.options(batch_invariant=thread >= THREADS // 2):
            scale = 0.01 if x_format in ("fp8", "nvfp4") else None  # That mode refuses one found over several rows.
            x = scalemm.quantize(normal[n : n + 1 + 9 * thread], x_format, scale=scale)
            return scalemm.linear(x, weights[w_format]).view(torch.int16)

    for thread, results in enumerate(at_once(device, step)):
        alone = step(thread)
        assert alone.view(torch.bfloat16).isfinite().all()
        assert_all_are(results, alone, formats[thread])

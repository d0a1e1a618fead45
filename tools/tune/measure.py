"""Times forced launches of seeded shapes on the GPU, for fit.py.

PYTHONPATH=tests python -m tools.tune.measure tools/tune/timings/h200.csv --seconds 90
"""

import argparse
import functools
import math
import time
from ctypes import byref

import torch
from support import binding
from support.binding import Type
from tools.tune import timings

COLD_BYTES = 150 << 20  # Three times an H100's L2.
MOST_CALLS = 64
LEAST_CALLS = 3
POOL_BYTES = 768 << 20
PIECE_BYTES = 16 << 20


@functools.cache
def pool(type_, of_scales=False):
    """Values of a type, in which any operand can lie. They are typical, since they affect the clock."""
    normal = torch.randn(PIECE_BYTES, device="cuda")
    if type_ in (Type.E2M1, Type.I4, Type.I8):
        piece = torch.randint(256, normal.shape, dtype=torch.uint8, device="cuda")
    elif type_ == Type.E8M0:
        piece = torch.randint(119, 122, normal.shape, dtype=torch.uint8, device="cuda")
    else:
        dtypes = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
        values = (normal.abs() + 1) / 64 if of_scales else normal * 64 if type_ == Type.E4M3 else normal
        piece = values.to(dtypes.get(type_, torch.float8_e4m3fn)).view(torch.uint8)[:PIECE_BYTES]
    return piece.repeat(POOL_BYTES // PIECE_BYTES)


@functools.cache
def packed_pool():
    return torch.empty(POOL_BYTES, dtype=torch.uint8, device="cuda")


def rotating_args(case, info, counts, output, workspace):
    """The arguments of enough calls, each with inputs of its own, that none finds them in L2."""
    a, b, a_scales, b_scales = (
        size + -size % 512 for size in (info.a_bytes, info.b_bytes, info.a_scales_bytes, info.b_scales_bytes)
    )
    copies = min(MOST_CALLS, math.ceil(COLD_BYTES / (a + b)))
    one = pool(Type.F32, True).data_ptr()

    def operand(format_, offset, scales_offset):
        scales = pool(format_.scale_type, True).data_ptr() + scales_offset if format_.passes_scales else None
        return binding.OperandArgs(data=pool(format_.type).data_ptr() + offset, scales=scales, global_scale=one)

    return [
        binding.GemmArgs(
            a=operand(case.a, copy * (a + b), copy * (a_scales + b_scales)),
            b=operand(case.b, copy * (a + b) + a, copy * (a_scales + b_scales) + a_scales),
            b_zero_points=pool(Type.I8).data_ptr() + copy * b_scales,
            counts=counts.data_ptr(),
            bias=pool(Type.BF16).data_ptr(),
            d=output.data_ptr(),
            workspace=workspace.data_ptr(),
            workspace_bytes=len(workspace),
        )
        for copy in (call % copies for call in range(max(copies, LEAST_CALLS)))
    ]


def packed_args(case, card, counts, output, workspace):
    """rotating_args() for a packed B, which is made from those of the plain one."""
    desc, plain = case.descriptor(), case.but(b=case.b.but(prepacked=False), kernel=None)
    calls = rotating_args(plain, plain.plan(card).info, counts, output, workspace)
    size, stream = binding.query_packing(desc).packed_bytes, torch.cuda.current_stream().cuda_stream
    places = {}
    for args in calls:
        if args.b.data not in places:
            places[args.b.data] = packed_pool().data_ptr() + len(places) * size
            buffers = binding.PackArgs(
                data=args.b.data,
                scales=args.b.scales,
                zero_points=args.b_zero_points,
                packed=places[args.b.data],
                changed=output.data_ptr(),
            )
            binding.raise_for(binding.library().smm_pack(byref(desc), byref(card), byref(buffers), stream))
        args.b.data = places[args.b.data]
    return calls


def args_of(case, card, *buffers):
    return (
        packed_args(case, card, *buffers) if case.b.prepacked else rotating_args(case, case.plan(card).info, *buffers)
    )


def microseconds(plan, calls):
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream().cuda_stream
    graph.capture_begin()
    try:
        for args in calls:
            plan.run(args, stream)
    finally:
        graph.capture_end()
    # The first replay is still running while the others are queued, which hides their launch.
    events = [torch.cuda.Event(enable_timing=True) for _ in range(3)]
    for event in events:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return min(events[i].elapsed_time(events[i + 1]) for i in range(2)) * 1e3 / len(calls)


def measure(options):
    deadline = time.monotonic() + options.seconds
    card = binding.query_device("cuda")
    output, workspace = (torch.empty(POOL_BYTES, dtype=torch.uint8, device="cuda") for _ in range(2))
    for seed in range(options.first, options.first + options.shapes):
        if time.monotonic() > deadline:
            break
        shape = timings.draw_shape(seed, options.families, options.groupings, options.flops)
        plans = timings.plans_to_time(shape, card, options.kernels)
        if plans and all(plan.info.workspace_bytes <= POOL_BYTES for plan in plans.values()):
            case = shape.case()
            counts = torch.tensor(case.counts or [0], dtype=torch.int32, device="cuda")
            calls = args_of(case, card, counts, output, workspace)
            yield timings.Timed(card, shape, {launch: microseconds(plan, calls) for launch, plan in plans.items()})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", help="the CSV file to write")
    parser.add_argument("--seconds", type=float, default=90, help="no shape is begun after this long")
    parser.add_argument("--shapes", type=int, default=1000, help="the most to time")
    parser.add_argument("--first", type=int, default=0, help="the seed of the first shape")
    parser.add_argument("--kernels", nargs="+", default=["hopper"], help="the starts of the kernels' names")
    parser.add_argument(
        "--families", nargs="+", help="pairs of formats from the tests' table, in place of the usual mix"
    )
    parser.add_argument("--groupings", nargs="+", choices=timings.GROUPINGS, help="in place of the usual mix")
    parser.add_argument(
        "--flops", type=float, nargs=2, default=timings.FLOPS, metavar=("LEAST", "MOST"), help="of a product"
    )
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    with torch.cuda.stream(torch.cuda.Stream()):
        timings.write(options.output, measure(options))


if __name__ == "__main__":
    main()

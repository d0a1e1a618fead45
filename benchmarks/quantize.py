"""How fast each quantiser moves its bytes, beside a copy on the same device.

python benchmarks/quantize.py

A GPU's calls are replayed from a CUDA graph. Bytes are those read and written; a scale that spans the whole tensor
must be found first, so those rows count two reads of the input.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch

import scalemm
from scalemm import deep_gemm, testing

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROWS, K = (16384, 7168) if DEVICE == "cuda" else (512, 7168)
CALLS = 4
ROUNDS = 5
GROUPS = 4
GLOBAL_SCALE = 400.0
FORMATS = ("fp8", "fp8_row", "fp8_1x128", "fp8_128x128", "mxfp8", "mxfp4", "nvfp4")


def seconds(call: Callable[[], object]) -> float:
    times = []
    if DEVICE == "cpu":
        for _ in range(ROUNDS):
            began = time.perf_counter()
            call()
            times.append(time.perf_counter() - began)
        return statistics.median(times)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS):
            call()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(ROUNDS):
        graph.replay()  # Keeps the GPU busy while the host queues the timed replay.
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3 / CALLS)
    return statistics.median(times)


def peer_quantizers(x: torch.Tensor) -> Iterator[tuple[str, Callable[[], object]]]:
    global_scale = torch.full((1,), GLOBAL_SCALE, device=DEVICE)
    for layout in scalemm.SfLayout:
        yield f"nvfp4_quantize {layout.name}", partial(scalemm.nvfp4_quantize, x, global_scale, layout)
    yield "nvfp4_quantize shuffled", partial(scalemm.nvfp4_quantize, x, global_scale, do_shuffle=True)
    yield "fp4_quantize e8m0 for 16", partial(scalemm.fp4_quantize, x, sf_use_ue8m0=True)
    yield "mxfp4_quantize", partial(scalemm.mxfp4_quantize, x)
    yield "mxfp8_quantize", partial(scalemm.mxfp8_quantize, x)
    mask = torch.full((GROUPS,), ROWS // GROUPS, dtype=torch.int32, device=DEVICE)
    stack = x.view(GROUPS, -1, K)
    yield "scaled_fp4_grouped_quantize", partial(scalemm.scaled_fp4_grouped_quantize, stack, mask, global_scale)
    yield "silu_and_mul nvfp4", partial(scalemm.silu_and_mul_nvfp4_quantize, x, global_scale)
    experts = scalemm.silu_and_mul_scaled_nvfp4_experts_quantize
    yield "silu_and_mul nvfp4 experts", partial(experts, stack, mask, global_scale)
    yield "silu_and_mul mxfp8 experts", partial(scalemm.silu_and_mul_mxfp8_experts_quantize, stack, mask)
    for rows in (1, 128):
        yield f"quantize_fp8 {rows}x128", partial(testing.quantize_fp8, x, (ROWS // rows, K // 128), (rows, 128), "K")
    for cast in (deep_gemm.per_token_cast_to_fp8, deep_gemm.per_block_cast_to_fp8, deep_gemm.per_channel_cast_to_fp8):
        yield cast.__name__, partial(cast, x, False)


def inverses_and_layouts(x: torch.Tensor) -> Iterator[tuple[str, Callable[..., object], tuple[object, ...]]]:
    global_scale = torch.full((1,), GLOBAL_SCALE, device=DEVICE)
    data, tiled = scalemm.nvfp4_quantize(x, global_scale)
    # Every input has x's shape. The scales of x alone would fit in L2, and move in little more than a launch's time.
    linear = torch.randint(0, 127, x.shape, dtype=torch.uint8, device=DEVICE)
    for function, arguments in (
        (scalemm.nvfp4_dequantize, (data, tiled, global_scale)),
        (scalemm.mxfp4_dequantize, scalemm.mxfp4_quantize(x)),
        (scalemm.mxfp8_dequantize, scalemm.mxfp8_quantize(x)),
        (scalemm.block_scale_interleave, (linear,)),
        (scalemm.block_scale_deinterleave, (scalemm.block_scale_interleave(linear), linear.shape)),
        (scalemm.shuffle_matrix_a, (data, 128)),
        (scalemm.unshuffle_matrix_a, (data, 128)),
        (scalemm.shuffle_matrix_sf_a, (linear, 128)),
    ):
        yield function.__name__, function, arguments


def cases(x: torch.Tensor) -> Iterator[tuple[str, Callable[[], object], int]]:
    """Each name, call and count of bytes read."""
    yield "copy", x.clone, x.nbytes
    for name in FORMATS:
        yield f"quantize {name}", partial(scalemm.quantize, x, name), x.nbytes * (2 if name in ("fp8", "nvfp4") else 1)
    for name in FORMATS:
        quantized = scalemm.quantize(x, name)
        yield f"dequantize {name}", partial(scalemm.dequantize, quantized), quantized.nbytes
    for name, call in peer_quantizers(x):
        yield name, call, x.nbytes
    for name, function, arguments in inverses_and_layouts(x):
        yield name, partial(function, *arguments), sum(getattr(argument, "nbytes", 0) for argument in arguments)


def main() -> None:
    x = torch.randn(ROWS, K, dtype=torch.bfloat16, device=DEVICE)
    print(f"{ROWS} x {K} bf16 on {torch.cuda.get_device_name() if DEVICE == 'cuda' else 'the CPU'}")
    print(f"{'':30}{'us':>10}{'GB/s':>9}{'of copy':>9}")
    copy_rate = None
    for name, call, bytes_read in cases(x):
        result = call()
        bytes_written = sum(part.nbytes for part in (result if isinstance(result, tuple) else [result]))
        duration = seconds(call)
        rate = (bytes_read + bytes_written) / duration
        copy_rate = copy_rate or rate
        print(f"{name:30}{duration * 1e6:10.1f}{rate / 1e9:9.1f}{rate / copy_rate:9.0%}")


if __name__ == "__main__":
    main()

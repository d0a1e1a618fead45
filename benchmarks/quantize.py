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


def cases(x: torch.Tensor) -> Iterator[tuple[str, Callable[[], object], int]]:
    """Each name, call and count of bytes read."""
    yield "copy", x.clone, x.nbytes
    for name in FORMATS:
        yield f"quantize {name}", partial(scalemm.quantize, x, name), x.nbytes * (2 if name in ("fp8", "nvfp4") else 1)
    global_scale = torch.full((1,), 400.0, device=DEVICE)
    yield "nvfp4_quantize", partial(scalemm.nvfp4_quantize, x, global_scale), x.nbytes
    yield "nvfp4_quantize shuffled", partial(scalemm.nvfp4_quantize, x, global_scale, do_shuffle=True), x.nbytes
    yield "quantize_fp8 1x128", partial(testing.quantize_fp8, x, (ROWS, K // 128), (1, 128), "K"), x.nbytes
    yield "per_channel_cast_to_fp8", partial(deep_gemm.per_channel_cast_to_fp8, x, False), x.nbytes
    for name in ("fp8_1x128", "mxfp8", "nvfp4"):
        quantized = scalemm.quantize(x, name)
        yield f"dequantize {name}", partial(scalemm.dequantize, quantized), quantized.nbytes


def main() -> None:
    x = torch.randn(ROWS, K, dtype=torch.bfloat16, device=DEVICE)
    print(f"{ROWS} x {K} bf16 on {torch.cuda.get_device_name() if DEVICE == 'cuda' else 'the CPU'}")
    print(f"{'':26}{'us':>10}{'GB/s':>9}{'of copy':>9}")
    copy_rate = None
    for name, call, bytes_read in cases(x):
        result = call()
        bytes_written = sum(part.nbytes for part in (result if isinstance(result, tuple) else [result]))
        duration = seconds(call)
        rate = (bytes_read + bytes_written) / duration
        copy_rate = copy_rate or rate
        print(f"{name:26}{duration * 1e6:10.1f}{rate / 1e9:9.1f}{rate / copy_rate:9.0%}")


if __name__ == "__main__":
    main()

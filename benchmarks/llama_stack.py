"""Times the linear layers of a Llama-8B-shaped stack with random weights, under CUDA graphs, against bf16.

python benchmarks/llama_stack.py
python benchmarks/llama_stack.py --tokens 1 --each    # also each projection alone, with its kernel

The projections are joined as in a serving engine: q, k and v in one, gate and up in another. Attention, norms and
activations are left out on both sides; quantising a layer's input is counted. The bf16 side is PyTorch's own linear.
The stack is far larger than L2, so every weight comes from memory. It needs about 24 GB.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch

import scalemm
from scalemm.nn import Linear
from scalemm.testing import bench_gpu_time_with_cudagraph

PROJECTIONS = {"qkv": (6144, 4096), "o": (4096, 4096), "gate_up": (28672, 4096), "down": (4096, 14336)}
# The format of the weights, and that of the activations.
RECIPES = [
    ("fp8_128x128", "fp8_1x128"),
    ("fp8_row", "fp8_row"),
    ("fp8_row", None),
    ("mxfp8", None),
    ("nvfp4", None),
    ("mxfp4", None),
]
REST_S = 1.0  # A prefill leaves the clock at the power limit, for longer than the next timing takes.

Layer = Callable[[torch.Tensor], torch.Tensor]
Stack = Sequence[tuple[str, Layer]]


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def milliseconds(stack: Stack, tokens: int) -> float:
    inputs = {name: normal(tokens, k) for name, (_, k) in PROJECTIONS.items()}

    def step() -> None:
        for name, layer in stack:
            layer(inputs[name])

    torch.cuda.synchronize()
    time.sleep(REST_S)
    times = bench_gpu_time_with_cudagraph(
        step, dry_run_iters=2, repeat_iters=9, num_iters_within_graph=1, cold_l2_cache=False
    )
    return statistics.median(times)


def report(label: str, stack: Stack, baseline: dict[tuple[str, int], float], args: argparse.Namespace) -> None:
    """Prints a row for the stack. The first stack reported fills `baseline`."""

    def cells(part: str, layers: Stack) -> str:
        times = {tokens: milliseconds(layers, tokens) for tokens in args.tokens}
        return "".join(f"{ms:10.3f} ms {baseline.setdefault((part, m), ms) / ms:5.2f}x" for m, ms in times.items())

    print(f"{label:<26}{cells('all', stack)}", flush=True)
    for name in PROJECTIONS if args.each else ():
        layers = [entry for entry in stack if entry[0] == name]
        with scalemm.explain() as plans:
            for tokens in args.tokens:
                layers[0][1](normal(tokens, PROJECTIONS[name][1]))
        print(f"  {name:<24}{cells(name, layers)}  {' '.join(plan.kernel for plan in plans)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 2048], help="few decode, many are a prefill")
    parser.add_argument("--blocks", type=int, default=32, help="transformer blocks in the stack")
    parser.add_argument("--each", action="store_true", help="also time each projection alone")
    args = parser.parse_args()
    if min(args.blocks, *args.tokens) < 1:
        parser.error("--tokens and --blocks must be at least 1")
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA device")

    torch.manual_seed(0)
    weights = [(name, normal(*shape).mul_(0.02)) for _ in range(args.blocks) for name, shape in PROJECTIONS.items()]
    print(f"{args.blocks} blocks on {torch.cuda.get_device_name()}: the time of a step, and the speed over bf16")
    print(f"{'weights, activations':<26}" + "".join(f"{f'{tokens} tokens':>20}" for tokens in args.tokens))
    baseline: dict[tuple[str, int], float] = {}
    report("bf16, bf16", [(name, partial(torch.nn.functional.linear, weight=w)) for name, w in weights], baseline, args)
    for format, input_format in RECIPES:
        stack = [(name, Linear.from_float(w, format, input_format=input_format)) for name, w in weights]
        report(f"{format}, {input_format or 'bf16'}", stack, baseline, args)
        del stack


if __name__ == "__main__":
    main()

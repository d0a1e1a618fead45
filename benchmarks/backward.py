"""Times the gradient of `linear`'s input through a quantised weight, beside PyTorch's bf16 product.

python -m benchmarks.backward

The exit status is 1 if one takes over 1.3 times as long. Our time includes unpacking and expanding the weight.
"""

import argparse
import itertools
import sys
from typing import Any

import torch

import scalemm
from scalemm._replay import Replay, cold_copies, race

from .yardstick.operands import DEVICE, randn

ALLOWED = 1.3
FORMATS = ("fp8_row", "fp8_128x128", "mxfp8", "mxfp4", "nvfp4", "int4_1x128")
SHAPES_NK = [(4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336)]


def backward_step(x: torch.Tensor, weight: scalemm.Quantized | scalemm.Prepacked) -> Any:
    """Autograd's node, which unlike its engine runs on the stream that is being captured."""
    with torch.enable_grad():
        result = scalemm.linear(x, weight)
    return result.grad_fn, result  # The node holds its saved tensors only while the result lives.


def microseconds(format: str, prepack: bool, m: int, n: int, k: int) -> dict[str, float]:
    x, grad = randn(m, k, dtype=torch.bfloat16).requires_grad_(), randn(m, n, dtype=torch.bfloat16)
    weight = scalemm.quantize(randn(n, k, dtype=torch.bfloat16), format)
    values = scalemm.dequantize(weight)
    weight = scalemm.prepack(weight) if prepack else weight
    copies = cold_copies((grad, weight), grad.nbytes + weight.nbytes, DEVICE)
    steps = [(grad, *backward_step(x, weight)) for grad, weight in copies]
    ours = Replay(lambda grad, node, _: node.apply(grad)[0], steps, DEVICE)
    theirs = Replay(torch.matmul, cold_copies((grad, values), grad.nbytes + values.nbytes, DEVICE), DEVICE)
    torch.testing.assert_close(ours.replayed_output(), theirs.replayed_output(), rtol=2**-6, atol=2**-6 * n**0.5)
    return race({"scalemm": ours, "bf16": theirs})


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--shape", type=int, nargs=2, action="append", metavar=("N", "K"), help="may be repeated")
    parser.add_argument("--prepack", action=argparse.BooleanOptionalAction, default=True, help="as layers do")
    options = parser.parse_args()
    print(f"{'format':<14}{'N':>7}{'K':>7}{'scalemm us':>12}{'bf16 us':>10}{'ratio':>7}")
    ratios = []
    for format, (n, k) in itertools.product(FORMATS, options.shape or SHAPES_NK):
        ours, theirs = microseconds(format, options.prepack, options.tokens, n, k).values()
        ratios.append(ours / theirs)
        print(f"{format:<14}{n:>7}{k:>7}{ours:>12.1f}{theirs:>10.1f}{ratios[-1]:>7.2f}", flush=True)
    return int(max(ratios) > ALLOWED)


if __name__ == "__main__":
    sys.exit(main())

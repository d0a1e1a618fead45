"""What a call costs the host: the first of a process, the first of a shape, and each eager one.

python benchmarks/host_time.py

On a GPU an eager call is timed up to the return of its launch. On the CPU the time includes a small product.
"""

import statistics
import time
from collections.abc import Callable

import torch

import scalemm
from scalemm import deep_gemm, nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
M, N, K = (16, 256, 512) if DEVICE == "cuda" else (2, 16, 128)
EXPERTS = 4
# Few enough that the launch queue never fills, which would time the GPU instead.
CALLS = 100
ROUNDS = 30


def microseconds(call: Callable[[], object], calls: int = 1) -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) / calls * 1e6


def kernel_of(call: Callable[[], object]) -> str:
    with scalemm.explain() as plans:
        call()
    return plans[0].kernel if plans else ""


def main() -> None:
    x, w = (torch.randn(rows, K, dtype=torch.bfloat16, device=DEVICE) for rows in (M, N))
    a, b, wt = x.to(torch.float8_e4m3fn), w.to(torch.float8_e4m3fn), w.T.contiguous()
    a_scale, b_scale = torch.ones(M, K // 128, device=DEVICE), torch.ones(-(-N // 128), K // 128, device=DEVICE)
    one, bt, out = torch.ones((), device=DEVICE), b.T, x.new_empty(M, N)

    def groupwise(a: torch.Tensor = a, a_scale: torch.Tensor = a_scale) -> torch.Tensor:
        return scalemm.gemm_fp8_nt_groupwise(a, b, a_scale, b_scale, "K")

    print(f"{'first call of the process':<40}{microseconds(groupwise) / 1e3:8.1f} ms")
    fewer = [(a[:rows], a_scale[:rows]) for rows in range(1, M)]
    new_shape = statistics.median(microseconds(lambda operands=operands: groupwise(*operands)) for operands in fewer)
    print(f"{'first call of a shape':<40}{new_shape:8.1f} us")

    weight = scalemm.quantize(w, "nvfp4")
    packed, layer = scalemm.prepack(weight), nn.Linear(weight)
    fp8_layer = nn.Linear.from_float(w, "fp8_128x128", w[:, 0], input_format="fp8_1x128")
    gate_up, down = (scalemm.quantize(x.new_ones(EXPERTS, *shape), "nvfp4") for shape in ((2 * N, K), (K, N)))
    experts = nn.Experts(nn.GroupedLinear(gate_up, activation="swiglu"), nn.GroupedLinear(down))
    gate_up, down = scalemm.prepack(gate_up, activation="swiglu"), scalemm.prepack(down)
    weights, indices = torch.randn(M, EXPERTS, device=DEVICE).topk(2)
    calls: dict[str, Callable[[], object]] = {
        "gemm_fp8_nt_groupwise": groupwise,
        "deep_gemm.fp8_gemm_nt": lambda: deep_gemm.fp8_gemm_nt((a, a_scale), (b, b_scale), out),
        "scaled_mm": lambda: scalemm.scaled_mm(a, bt, one, one, out_dtype=torch.bfloat16),
        "matmul with GELU": lambda: scalemm.matmul(x, wt, activation="gelu"),
        "linear with NVFP4 weights": lambda: scalemm.linear(x, weight),
        "linear with prepacked NVFP4 weights": lambda: scalemm.linear(x, packed),
        "nn.Linear in NVFP4": lambda: layer(x),
        "nn.Linear in FP8, quantising its input": lambda: fp8_layer(x),
        "moe with prepacked NVFP4 weights": lambda: scalemm.moe(x, gate_up, down, indices, weights),
        "nn.Experts in NVFP4": lambda: experts(x, indices, weights),
    }
    if DEVICE == "cuda":
        bias = x.new_zeros(N)
        calls["quantize"] = lambda: scalemm.quantize(x, "fp8_1x128")
        calls["torch.nn.functional.linear"] = lambda: torch.nn.functional.linear(x, w)
        calls["torch._scaled_mm"] = lambda: torch._scaled_mm(a, bt, one, one, out_dtype=torch.bfloat16)
        calls["torch._addmm_activation"] = lambda: torch._addmm_activation(bias, x, wt, use_gelu=True)
    kernels = [kernel_of(call) for call in calls.values()]
    # Everyone takes a turn in each round, so that a slow spell of the machine cannot fall on one alone.
    rounds = [[microseconds(call, CALLS) for call in calls.values()] for _ in range(ROUNDS)]
    for name, kernel, *times in zip(calls, kernels, *rounds, strict=True):
        print(f"{name:<40}{statistics.median(times):8.1f} us  {kernel}")


if __name__ == "__main__":
    main()

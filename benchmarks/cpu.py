"""The CPU back end against NumPy's OpenBLAS, which is given the same weights already expanded to f32.

Needs NumPy, cffi and a built library: `python benchmarks/cpu.py`. Each result is checked before it is timed.
"""

import argparse
import ctypes
import itertools
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support import binding
from support.binding import Type

N = K = 4096
# More than any cache holds, so that weights taken in turn always come from memory.
COLD_BYTES = 600 << 20
# OpenBLAS's idle threads spin for a while, and would take cores from ours.
POOL_SETTLE_SECONDS = 0.3
# The kernels that OpenBLAS should choose on a processor where scalemm chooses each of its own.
OPENBLAS_CORES = {"cpu_avx512": {"SkylakeX", "Cooperlake", "SapphireRapids"}, "cpu_avx2": {"Haswell", "Zen"}}

Call = Callable[[], object]


@dataclass(frozen=True)
class Format:
    element: Type
    scale: Type
    block_rows: int
    block_k: int


FP8_ACTIVATIONS = Format(Type.E4M3, Type.F32, 1, 128)
WEIGHT_FORMATS = {
    "fp8": Format(Type.E4M3, Type.F32, 128, 128),
    "nvfp4": Format(Type.E2M1, Type.E4M3, 1, 16),
    "mxfp4": Format(Type.E2M1, Type.E8M0, 1, 32),
}


def decode(codes: np.ndarray, type_: Type) -> np.ndarray:
    if type_ == Type.F32:
        return codes
    if type_ == Type.E8M0:
        return np.ldexp(np.float32(1), codes.astype(np.int32) - 127)
    bits, mantissa_bits, bias = (8, 3, 7) if type_ == Type.E4M3 else (4, 1, 1)
    exponent, mantissa = np.divmod(np.arange(1 << (bits - 1)), 1 << mantissa_bits)
    magnitudes = np.ldexp((exponent > 0) + mantissa / (1 << mantissa_bits), np.maximum(exponent, 1) - bias)
    table = np.concatenate([magnitudes, -magnitudes]).astype(np.float32)
    if type_ == Type.E2M1:
        table = np.stack([np.tile(table, 16), np.repeat(table, 16)], axis=1)
    return table.take(codes, axis=0).reshape(len(codes), -1)


class Matrix:
    """Random quantised rows of K elements, and their real values."""

    def __init__(self, rows: int, format_: Format) -> None:
        random = np.random.default_rng(rows)
        self.data = random.integers(0, 256, (rows, K // 2 if format_.element == Type.E2M1 else K), np.uint8)
        if format_.element == Type.E4M3:
            self.data &= 0xF7  # No NaN.
        shape = (rows // format_.block_rows, K // format_.block_k)
        if format_.scale == Type.F32:
            self.scales = random.uniform(0.5, 2, shape).astype(np.float32)
        else:
            self.scales = random.integers(120, 127, shape, np.uint8)
        blocks = decode(self.data, format_.element).reshape(shape[0], format_.block_rows, shape[1], format_.block_k)
        self.real = (blocks * decode(self.scales, format_.scale)[:, None, :, None]).reshape(rows, K)
        scales = binding.Scales(type=format_.scale, block_rows=format_.block_rows, block_k=format_.block_k)
        self.operand = binding.Operand(type=format_.element, scales=scales)


class OpenBlas:
    """The copy that NumPy has loaded."""

    def __init__(self) -> None:
        paths = [line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "openblas" in line]
        if not paths:
            sys.exit("this NumPy does not use OpenBLAS; install the one from PyPI")
        self._library = ctypes.CDLL(paths[0])
        self.set_threads = self._function("set_num_threads")
        core_name = self._function("get_corename")
        core_name.restype = ctypes.c_char_p
        self.core = core_name().decode()

    def _function(self, name: str) -> Callable:
        symbols = (f"{prefix}openblas_{name}{suffix}" for prefix in ("scipy_", "") for suffix in ("64_", ""))
        return next(getattr(self._library, symbol) for symbol in symbols if hasattr(self._library, symbol))


def cold_copies(*arrays: np.ndarray) -> list[tuple[np.ndarray, ...]]:
    count = -(-COLD_BYTES // sum(array.nbytes for array in arrays))
    return list(zip(*(np.repeat(array[None], count, axis=0) for array in arrays), strict=True))


def median_seconds(calls: Sequence[Call], clock: Callable[[], float], seconds: float) -> float:
    """Makes the calls in turn, for about `seconds`, after one to warm up."""
    calls[-1]()
    times = []
    for call in itertools.cycle(calls):
        start = clock()
        call()
        times.append(clock() - start)
        if sum(times) >= seconds:
            break
    return float(np.median(times))


def make_plan(a: Matrix, b: Matrix, threads: int, kernel: str) -> binding.Plan:
    desc = binding.GemmDesc(m=len(a.data), n=N, k=K, a=a.operand, b=b.operand, sm_limit=threads, kernel=kernel.encode())
    desc.d.type = Type.F32
    return binding.Plan(desc, binding.query_device("cpu"))


def operand_args(data: np.ndarray, scales: np.ndarray) -> binding.OperandArgs:
    return binding.OperandArgs(data=data.ctypes.data, scales=scales.ctypes.data)


def check(out: np.ndarray, a: Matrix, b: Matrix) -> None:
    """Compares a sample that falls in every tile, in FP64."""
    rows, columns = slice(None, None, 29), slice(None, None, 31)
    a_part, b_part = a.real[rows].astype(np.float64), b.real[columns].astype(np.float64)
    exact = np.einsum("ik,jk->ij", a_part, b_part)
    bound = 2.0**-13 * (np.abs(exact) + np.sqrt(np.einsum("ik,jk->ij", a_part**2, b_part**2)))
    if not (np.abs(out[rows, columns] - exact) <= bound).all():
        sys.exit("scalemm's result is wrong")


def measure_rows(m: int, weights: dict[str, Matrix], blas: OpenBlas, options: argparse.Namespace) -> None:
    a = Matrix(m, FP8_ACTIVATIONS)
    out = np.empty((m, N), np.float32)
    copies = cold_copies if m <= 8 else lambda *arrays: [arrays]
    timed = partial(median_seconds, clock=options.clock, seconds=options.seconds)

    # With one row NumPy calls sgemv, and otherwise sgemm. Neither's speed depends on which weights it is given.
    their_calls = [partial(np.matmul, a.real, real.T, out=out) for (real,) in copies(weights["fp8"].real)]
    buffers = {name: copies(b.data, b.scales) for name, b in weights.items()}
    our_calls = {}
    for (name, b), threads in itertools.product(weights.items(), options.threads):
        plan, a_args = make_plan(a, b, threads, options.kernel), operand_args(a.data, a.scales)
        args = [binding.GemmArgs(a=a_args, b=operand_args(*each), d=out.ctypes.data) for each in buffers[name]]
        out.fill(np.nan)
        plan.run(args[-1])
        check(out, a, b)
        our_calls[name, threads] = [partial(plan.run, each) for each in args]

    # Everyone takes a turn in each round, so that a slow spell of the machine cannot fall on one alone.
    samples = defaultdict(list)
    for _ in range(options.rounds):
        for threads in options.threads:
            blas.set_threads(threads)
            samples["OpenBLAS", threads].append(timed(their_calls))
        time.sleep(POOL_SETTLE_SECONDS)
        for key, calls in our_calls.items():
            samples[key].append(timed(calls))

    medians = {key: float(np.median(times)) for key, times in samples.items()}
    for name, threads in our_calls:
        ours, theirs = medians[name, threads], medians["OpenBLAS", threads]
        print(
            f"{m:4} {name:>7} {threads:7} {ours * 1e3:11.3f} {theirs * 1e3:12.3f}"
            f" {theirs / ours:11.2f}x {medians[name, options.threads[0]] / ours:9.2f}x",
            flush=True,
        )


def main() -> None:
    cores = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[512, 1], help="values of M")
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, min(2, cores), cores}))
    parser.add_argument("--kernel", default="", help="a CPU kernel to force")
    parser.add_argument("--seconds", type=float, default=0.1, help="the least time to spend on each turn")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each contestant; the median counts")
    parser.add_argument("--cpu-time", action="store_true", help="count one thread's CPU time, for a busy machine")
    options = parser.parse_args()
    options.clock = time.thread_time if options.cpu_time else time.perf_counter
    if options.cpu_time:
        options.threads = [1]
    os.environ["OMP_NUM_THREADS"] = str(max(options.threads))  # Read when the library is loaded, which is later.

    blas = OpenBlas()
    weights = {name: Matrix(N, format_) for name, format_ in WEIGHT_FORMATS.items()}
    kernel = make_plan(Matrix(1, FP8_ACTIVATIONS), weights["fp8"], 1, options.kernel).kernel
    print(f"{binding.query_device('cpu').name.decode()}; N = K = {N}; scalemm runs {kernel}, OpenBLAS {blas.core}")
    if blas.core not in OPENBLAS_CORES.get(kernel, {blas.core}):
        print("These use different instruction sets; set OPENBLAS_CORETYPE for a fair comparison.")
    print("   M weights threads  scalemm ms  OpenBLAS ms  vs OpenBLAS    scaling")
    for m in options.rows:
        measure_rows(m, weights, blas, options)


if __name__ == "__main__":
    main()

"""Problems whose operands are f16 or bf16, with B row-major K x N, against what PyTorch offers."""

import math
from functools import partial

import torch
import torch.nn.functional as F

import scalemm

from .operands import BF16, DEVICE, E4M3, product, randn
from .problem import Problem


def gelu(m: int, n: int, k: int) -> Problem:
    a, b = randn(m, k, dtype=torch.half), randn(k, n, dtype=torch.half)
    p = Problem(2 * m * n * k, 2 * (m + n) * k, 2 * m * n, F.gelu(product(a, b.T)), 3e-4)
    p.add("scalemm", partial(scalemm.matmul, activation="gelu"), a, b)
    p.add("peer:cublaslt-tanh-gelu", partial(torch._addmm_activation, b.new_zeros(n), use_gelu=True), a, b)
    p.add("peer:matmul-then-gelu", lambda a, b: F.gelu(a @ b), a, b)
    p.add("ref:spelled-out-gelu", lambda a, b: (x := a @ b) * 0.5 * (1 + torch.erf(x * math.sqrt(0.5))), a, b)
    p.add("ref:bare-matmul", torch.matmul, a, b)
    return p


def pad_k(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return F.pad(a, (0, -len(b) % 16)), F.pad(b, (0, 0, 0, -len(b) % 16))


def unaligned(m: int, k: int, n: int, multiplied_as: torch.dtype) -> tuple[Problem, torch.Tensor, torch.Tensor]:
    a, b = (torch.rand(shape, device=DEVICE, dtype=BF16) for shape in ((m, k), (k, n)))
    expected = product(a.to(multiplied_as), b.T.to(multiplied_as))
    return Problem(2 * m * n * k, 2 * (m + n) * k, 2 * m * n, expected, 2.5e-3), a, b


def unaligned_bf16(m: int, k: int, n: int) -> Problem:
    p, a, b = unaligned(m, k, n, BF16)
    p.add("scalemm", scalemm.matmul, a, b)
    p.add("peer:matmul", torch.matmul, a, b)
    p.add("peer:pad-then-matmul", lambda a, b: torch.matmul(*pad_k(a, b)), a, b)
    p.add("peer:pad-then-matmul-compiled", lambda a, b: torch.matmul(*pad_k(a, b)), a, b, compiled=True)
    return p


def unaligned_fp8(m: int, k: int, n: int) -> Problem:
    """bf16 operands in, cast to e4m3 with unit scales, bf16 out: the casts and copies are part of the work."""
    p, a, b = unaligned(m, k, n, E4M3)
    one = torch.ones((), device=DEVICE)

    def scaled_mm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        # Fast accumulation loses up to 13% on this all-positive data. The peer is raced all the same.
        return torch._scaled_mm(a, b, one, one, out_dtype=BF16, use_fast_accum=True)

    def cast(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        a, b = pad_k(a, b)
        return a.to(E4M3), b.to(E4M3).T.contiguous().T

    p.add("scalemm", partial(scalemm.matmul_fp8, scale_a=one, scale_b=one), a, b)
    p.add("peer:pad-cast-scaled-mm", lambda a, b: scaled_mm(*cast(a, b)), a, b)
    p.add("peer:pad-cast-compiled", lambda a, b: scaled_mm(*cast(a, b)), a, b, compiled=True)
    p.add("ref:precast-scaled-mm", scaled_mm, *cast(a, b))
    return p

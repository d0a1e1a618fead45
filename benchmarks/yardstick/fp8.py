"""FP8 problems with f32 scales, against DeepGEMM and cuBLASLt."""

import math
import random
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType

import torch

import scalemm
import scalemm.deep_gemm

from .cublaslt import CublasLtBmm
from .operands import (
    BF16,
    DEVICE,
    E4M3,
    counts,
    fp8_blocks,
    grouped_product,
    mn_major,
    offsets,
    product,
    randn,
    unwritten,
)
from .peers import deep_gemm
from .problem import Problem, into, valid_rows


def dense(m: int, n: int, k: int) -> Problem:
    a, sa, av = fp8_blocks(randn(m, k), 1)
    w, sw, wv = fp8_blocks(randn(n, k) / math.sqrt(k), 128)
    p = Problem(2 * m * n * k, (m + n) * k, 2 * m * n, product(av, wv))
    out, one = unwritten(m, n), torch.ones((), device=DEVICE)
    mode, scales = ("K", (sa, sw)) if m in (16, 512) else ("MN", (sa.T.contiguous(), sw.T.contiguous()))
    p.add("scalemm", partial(scalemm.gemm_fp8_nt_groupwise, scale_major_mode=mode, out_dtype=BF16), a, w, *scales)
    p.add("peer:deepgemm", into(out, lambda a, w: deep_gemm().fp8_gemm_nt(a, w, out)), (a, mn_major(sa)), (w, sw))
    scaled_mm = partial(torch._scaled_mm, out_dtype=BF16)
    if m % 4 == 0:  # cuBLASLt refuses other row counts.
        p.add("peer:cublaslt", lambda a, w, sa, sw: scaled_mm(a, w.T, sa, sw.T), a, w, mn_major(sa), sw)
    p.add("ref:unscaled-fp8", lambda a, w: scaled_mm(a, w.T, one, one, use_fast_accum=True), a, w)
    return p


def expert_rows(groups: int, mean: int) -> list[int]:
    rng = random.Random(groups * mean)
    return [max(1, round(mean * rng.uniform(0.5, 1.5))) for _ in range(groups)]


def grouped(groups: int, mean_m: int, n: int, k: int) -> Problem:
    rows = expert_rows(groups, mean_m)
    m = sum(rows)
    a, sa, av = fp8_blocks(randn(m, k), 1)
    w, sw, wv = fp8_blocks(randn(groups, n, k) / math.sqrt(k), 128)
    p = Problem(2 * m * n * k, (m + groups * n) * k, 2 * m * n, grouped_product(av, wv, rows))
    ours = partial(scalemm.group_gemm_fp8_nt_groupwise, scale_major_mode="MN", out_dtype=BF16)
    p.add("scalemm", ours, a, w, sa.T.contiguous(), sw.mT.contiguous(), offsets(rows))

    # DeepGEMM wants every group padded to 128 rows, and gets that untimed.
    owner = counts([g if i < r else -1 for g, r in enumerate(rows) for i in range(r + -r % 128)])
    real, out = owner >= 0, unwritten(len(owner), n)
    padded_a, padded_sa = a.view(torch.uint8).new_zeros(len(owner), k), sa.new_ones(len(owner), k // 128)
    padded_a[real], padded_sa[real] = a.view(torch.uint8), sa
    theirs = into(out, lambda a, w: deep_gemm().m_grouped_fp8_gemm_nt_contiguous(a, w, out, owner))
    p.add("peer:deepgemm", theirs, (padded_a.view(E4M3), mn_major(padded_sa)), (w, sw), valid=lambda out: out[real])
    return p


def masked(groups: int, mean_m: int, n: int, k: int) -> Problem:
    rows, capacity = expert_rows(groups, mean_m), max(256, 2 * mean_m)
    a, sa, av = fp8_blocks(randn(groups, capacity, k), 1)
    w, sw, wv = fp8_blocks(randn(groups, n, k) / math.sqrt(k), 128)
    m, valid, mask = sum(rows), valid_rows(rows), counts(rows)
    p = Problem(2 * m * n * k, (m + groups * n) * k, 2 * m * n, valid(product(av, wv)))

    def add(name: str, library: Callable[[], ModuleType]) -> None:
        out = unwritten(groups, capacity, n)
        run = into(out, lambda a, w: library().m_grouped_fp8_gemm_nt_masked(a, w, out, mask, int(1.2 * mean_m)))
        p.add(name, run, (a, mn_major(sa)), (w, sw), valid=valid)

    add("scalemm", lambda: scalemm.deep_gemm)
    add("peer:deepgemm", deep_gemm)
    return p


def bmm(batch: int, m: int, n: int, k: int) -> Problem:
    a, w = ((randn(batch, rows, k, dtype=BF16) * 64).to(E4M3) for rows in (m, n))
    scale = torch.full((), 1 / 64, device=DEVICE)
    expected = torch.stack([product(x, y) for x, y in zip(a, w, strict=True)]) / 64**2
    p = Problem(2 * batch * m * n * k, batch * (m + n) * k, 2 * batch * m * n, expected)
    p.add("scalemm", lambda a, w: scalemm.bmm_fp8(a, w.mT, scale, scale, BF16), a, w)
    set_up = cache(partial(CublasLtBmm, batch, m, n, k, scale, scale))  # Only if the peer is to run.
    p.add("peer:cublaslt", lambda a, w: set_up().multiply(a, w), a, w)
    return p

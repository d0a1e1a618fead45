"""Both operands in NVFP4, MXFP4 or MXFP8. No peer takes such inputs on Hopper, so the reference is cuBLAS on bf16."""

import torch

import scalemm

from .operands import (
    BF16,
    DEVICE,
    MXFP8,
    NVFP4,
    block_scaled,
    counts,
    predecoded,
    product,
    randn,
    swizzle_128x4,
    unwritten,
)
from .problem import Problem, into, valid_rows
from .targets import PREDECODED

MASKED_FORMATS = {"nvfp4": NVFP4, "mxfp4": ("float4_e2m1fn", "float8_e8m0fnu", 16), "mxfp8": MXFP8}


def fp4(m: int, n: int, k: int) -> Problem:
    a, sa, av = block_scaled(randn(m, k) * 256, *NVFP4)
    w, sw, wv = block_scaled(randn(n, k) * 256, *NVFP4)
    alpha = torch.full((), 2.0**-16, device=DEVICE)
    p = Problem(2 * m * n * k, (m + n) * k * 9 / 16, 2 * m * n, product(av, wv) * 2.0**-16)
    sa, sw = (swizzle_128x4(s).view(-1, k // 16) for s in (sa, sw))
    p.add("scalemm", lambda a, w, sa, sw: scalemm.mm_fp4(a, w.T, sa, sw.T, alpha, BF16), a, w, sa, sw)
    p.add(PREDECODED, predecoded, (av / 256).to(BF16), (wv / 256).to(BF16))
    return p


def masked(name: str, groups: int, m: int, filled: int, n: int, k: int) -> Problem:
    """Groups with room for `m` rows, and `filled` on average. The reference gets the same total, evenly spread."""
    element, scale_type, block = MASKED_FORMATS[name]
    a, sa, av = block_scaled(randn(groups, m, k), element, scale_type, block)
    w, sw, wv = block_scaled(randn(groups, n, k), element, scale_type, block)
    spread = min(filled, m - filled) * 3 // 4 if groups > 1 else 0
    rows = [filled + spread * (-1) ** g for g in range(groups)]
    total, valid, row_bytes = sum(rows), valid_rows(rows), a.shape[-1] + k // block
    p = Problem(2 * total * n * k, (total + groups * n) * row_bytes, 2 * total * n, valid(product(av, wv)))
    out, mask = unwritten(groups, m, n), counts(rows)
    sa, sw = (swizzle_128x4(s).view(getattr(torch, scale_type)).permute(3, 4, 1, 5, 2, 0) for s in (sa, sw))
    types = {"ab_dtype": element, "sf_dtype": scale_type, "c_dtype": "bfloat16", "sf_vec_size": block}
    run = into(out, lambda a, w: scalemm.grouped_gemm_nt_masked(a, w, out.permute(1, 2, 0), mask, **types))
    p.add("scalemm", run, (a.permute(1, 2, 0), sa), (w.permute(1, 2, 0), sw), valid=valid)
    p.add(PREDECODED, predecoded, av[:, :filled].to(BF16), wv.to(BF16))
    return p

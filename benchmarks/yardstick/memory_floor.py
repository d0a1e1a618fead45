"""A kernel that only reads memory."""

import torch
import triton
import triton.language as tl


@triton.jit
def _read_kernel(source, sums, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(source + at, mask=at < count, other=0)))


def read_all(words: torch.Tensor) -> torch.Tensor:
    """Reads every int32 once and does next to nothing else: the practical memory floor of one launch."""
    block = 4096
    sums = torch.empty(triton.cdiv(words.numel(), block), dtype=torch.int32, device="cuda")
    _read_kernel[(sums.numel(),)](words, sums, words.numel(), BLOCK=block)
    return sums

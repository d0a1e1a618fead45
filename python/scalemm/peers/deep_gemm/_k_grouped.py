"""DeepGEMM's K-grouped GEMMs: `d[g] = a_g @ b_g.T + c[g]`, where each group takes its own share of K."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from math import prod
from typing import Any

from scalemm._arrays import Tensor, dtype_name, framework_of
from scalemm._checks import ceil_div, check_rank, round_up, unpack_pair
from scalemm._forms import Grouping
from scalemm.peers.deep_gemm._products import (
    Blocks,
    Pair,
    Recipe,
    blocks_of,
    is_packed,
    renamed,
    run,
    scales_of,
    transposed,
    with_settings,
)
from scalemm.peers.deep_gemm._settings import settings
from scalemm.peers.deep_gemm.utils.math import exponents_of

__all__ = [
    "k_grouped_bf16_gemm_tn_contiguous",
    "k_grouped_fp4_gemm_nt_contiguous",
    "k_grouped_fp8_gemm_nt_contiguous",
    "k_grouped_fp8_gemm_tn_contiguous",
]


def _check_sizes(ks: Sequence[int] | None, groups: int, block_k: int) -> None:
    if ks is not None and (len(ks) != groups or any(k < 0 or k % settings.alignment for k in ks)):
        raise ValueError(
            f"ks_cpu is {list(ks)} but must hold {groups} multiples of {settings.alignment}, one for each group"
        )
    if any(start % block_k for start in ([settings.alignment] if ks is None else accumulate(ks[:-1]))):
        raise ValueError(f"ks_cpu is {ks} but each group must start with a block of scales, {block_k} long")


def _sizes_between(ends: Tensor) -> Tensor:
    framework = framework_of(ends, "grouped_layout")
    aligned = ends + -ends % settings.alignment
    sizes = framework.convert(aligned, aligned.dtype)
    sizes[1:] -= aligned[:-1]
    return sizes


def _as_matrix(name: str, data: Tensor, rows: int, ks: Sequence[int] | None) -> Tensor:
    """Flat data that holds each group's matrix in turn, in the shape of all of them side by side."""
    held = prod(data.shape)
    k = held // max(rows, 1) if ks is None else sum(ks)
    if held != rows * k:
        raise ValueError(f"{name}[0] has shape {tuple(data.shape)} but must hold {rows} x sum(ks_cpu) = {rows * k}")
    if tuple(data.shape) == (rows, k) and rows > 1 and max(ks or [0]) < k:
        raise ValueError(f"{name}[0] has the shape of one matrix, {(rows, k)}, but must be flat: each group's in turn")
    return data.reshape(-1).reshape(rows, k)


def _unpacked(name: str, words: Tensor, k: int, ks: Sequence[int] | None, block_k: int) -> Tensor:
    """Each group's packed scales begin a word of their own."""
    exponents, blocks = exponents_of(words), ceil_div(k, block_k)
    if settings.alignment % (4 * block_k) == 0:
        return scales_of(exponents[:, :blocks], block_k)
    if ks is None:
        raise ValueError(f"ks_cpu must be given with the packed scales of {name}, whose groups may end inside a word")
    counts = [ceil_div(size, block_k) for size in ks]
    starts = list(accumulate((round_up(count, 4) for count in counts), initial=0))
    if exponents.shape[1] < starts[-1]:
        raise ValueError(f"{name}[1] holds {words.shape[1]} words for each row but its groups need {starts[-1] // 4}")
    used = [start + i for start, count in zip(starts, counts, strict=False) for i in range(count)]
    return scales_of(exponents[:, used], block_k)


def _operand(name: str, operand: Any, layout: str, rows: int, ks: Sequence[int] | None, blocks: Blocks) -> Any:
    """With K last in its data and scales."""
    data, scales = (operand, None) if blocks is None else unpack_pair(name, operand)
    framework_of(data, name)
    data = _as_matrix(name, data, rows, ks) if layout == "flat" else transposed(name, data) if layout == "tn" else data
    is_fp4 = data.itemsize == 1 and not dtype_name(data.dtype).startswith("float8")
    k = data.shape[-1] * (2 if is_fp4 and data.shape[0] == rows else 1)
    if ks is not None and k < sum(ks):
        raise ValueError(f"ks_cpu adds up to {sum(ks)} but must not exceed the K of {name}, {k}")
    if blocks is None:
        return data
    scales = scales if layout == "flat" else transposed(f"{name}[1]", scales)
    return data, _unpacked(name, scales, k, ks, blocks[1]) if is_packed(scales) else scales


def _run(
    layout: str,
    blocks: Blocks,
    a: Any,
    b: Any,
    d: Tensor,
    ks: Sequence[int] | None,
    counts: Tensor,
    c: Tensor | None,
    use_psum_layout: bool,
    epilogue: None,
) -> None:
    framework_of(d, "d")
    check_rank("d", d, 3)
    if use_psum_layout:
        ks, counts = ks or None, _sizes_between(counts)
    elif ks is None:
        raise ValueError("ks_cpu is None but must be given without use_psum_layout")
    _check_sizes(ks, d.shape[0], blocks[1] if blocks else 1)
    a, b = _operand("a", a, layout, d.shape[1], ks, blocks), _operand("b", b, layout, d.shape[2], ks, blocks)
    run(Grouping.K_PACKED if layout == "flat" else Grouping.K_SIZES, blocks, a, b, d, epilogue, counts=counts, c=c)


def _scaled(name: str, layout: str, block_k: int, shapes: str) -> Callable[..., None]:
    def gemm(
        a: Pair,
        b: Pair,
        d: Tensor,
        ks_cpu: Sequence[int] | None = None,
        grouped_layout: Tensor | None = None,
        c: Tensor | None = None,
        recipe: Recipe = (1, 1, block_k),
        compiled_dims: str = "mn",
        use_psum_layout: bool = False,
        epilogue: None = None,
        *,
        ks: Sequence[int] | None = None,
        ks_tensor: Tensor | None = None,
    ) -> None:
        ks = ks_cpu if ks is None else renamed("ks_cpu", ks_cpu, ks)
        counts = renamed("grouped_layout", grouped_layout, ks_tensor)
        _run(layout, blocks_of(recipe), a, b, d, ks, counts, c, use_psum_layout, epilogue)

    gemm.__name__ = gemm.__qualname__ = f"k_grouped_{name}_contiguous"
    gemm.__doc__ = f"""`d[g]` is the product of group g's share of K, plus `c[g]`. {shapes}

    `ks_cpu` and `grouped_layout` both give each group's K. With `use_psum_layout`, `grouped_layout` gives its end, the
    elements from there up to the alignment must be zero, and `ks_cpu` may be None.
    """
    return with_settings(gemm)


k_grouped_fp8_gemm_nt_contiguous = _scaled(
    "fp8_gemm_nt", "flat", 128, "The data are the groups' matrices end to end, and scales are (rows, K blocks)."
)
k_grouped_fp8_gemm_tn_contiguous = _scaled("fp8_gemm_tn", "tn", 128, "Data are (K, rows), and scales (K blocks, rows).")
k_grouped_fp4_gemm_nt_contiguous = _scaled(
    "fp4_gemm_nt", "nt", 32, "Data are (rows, K/2), and scales (K blocks, rows)."
)


@with_settings
def k_grouped_bf16_gemm_tn_contiguous(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    ks_cpu: Sequence[int] | None = None,
    grouped_layout: Tensor | None = None,
    c: Tensor | None = None,
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
    epilogue: None = None,
    *,
    ks: Sequence[int] | None = None,
    ks_tensor: Tensor | None = None,
) -> None:
    """`k_grouped_fp8_gemm_tn_contiguous` for 16-bit operands."""
    ks = ks_cpu if ks is None else renamed("ks_cpu", ks_cpu, ks)
    _run("tn", None, a, b, d, ks, renamed("grouped_layout", grouped_layout, ks_tensor), c, use_psum_layout, epilogue)

"""DeepGEMM's GEMMs. Each writes `d` and returns None; an FP8 operand is a (data, scales) pair."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial, wraps
from itertools import accumulate
from math import prod
from typing import Any, TypeAlias

from scalemm._arrays import Tensor, framework_of
from scalemm._checks import check_blocks, check_rank, unpack_pair
from scalemm._forms import F32, FP8_OR_FP4, HALVES, Gemm, Grouping, Operand
from scalemm._tracing import traceable
from scalemm.peers.deep_gemm._settings import settings

Pair: TypeAlias = Sequence[Tensor]
Recipe: TypeAlias = Sequence[int] | None

_traceable = partial(traceable, settings=lambda: (settings.num_sms, settings.alignment))


@cache
def _form(
    grouping: Grouping, blocks: tuple[int, ...] | None, dims: str, num_sms: int, alignment: int, zero_padding: bool
) -> Gemm:
    """`blocks` is the scale block of A followed by that of B, or None for 16-bit operands."""
    if not set(dims) <= set("mnk"):
        raise ValueError(f"compiled_dims is {dims!r} but may hold only the letters m, n and k")
    a, b = Operand("a", HALVES), Operand("b", HALVES)
    if blocks is not None:
        a = Operand("a[0]", FP8_OR_FP4, "a[1]", F32, blocks[0], blocks[1])
        b = Operand("b[0]", FP8_OR_FP4, "b[1]", F32, blocks[2], blocks[3])
    counts_name = "masked_m" if grouping == Grouping.MASKED else "grouped_layout"
    if grouping not in (Grouping.ALIGNED_ENDS, Grouping.K_SIZES, Grouping.K_PACKED):
        alignment, zero_padding = 0, False
    return Gemm(
        a, b, grouping, counts_name, "d", group_alignment=alignment, sm_limit=num_sms, zero_padding=zero_padding
    )


def _blocks(recipe: Recipe, recipe_a: Recipe = None, recipe_b: Recipe = None) -> tuple[int, ...]:
    if recipe_a is None and recipe_b is None:
        if recipe is None:
            return 1, 128, 128, 128
        check_blocks("recipe", tuple(recipe), 3)
        return recipe[0], recipe[2], recipe[1], recipe[2]
    if recipe is not None or recipe_a is None or recipe_b is None:
        raise ValueError("recipe_a and recipe_b must be given together, and in place of recipe")
    check_blocks("recipe_a", tuple(recipe_a), 2)
    check_blocks("recipe_b", tuple(recipe_b), 2)
    return *recipe_a, *recipe_b


def _run(
    grouping: Grouping,
    blocks: tuple[int, ...] | None,
    compiled_dims: str,
    a: Any,
    b: Any,
    d: Tensor,
    counts: Tensor | None = None,
    c: Tensor | None = None,
    expected_m: int | None = None,
    zero_padding: bool = False,
) -> None:
    a_scales = b_scales = None
    if blocks is not None:
        (a, a_scales), (b, b_scales) = unpack_pair("a", a), unpack_pair("b", b)
    if d is None:
        raise ValueError("d is None but must be a tensor")
    form = _form(grouping, blocks, compiled_dims, settings.num_sms, settings.alignment, zero_padding)
    form.run(d, None, a, b, a_scales, b_scales, counts, None, None, c, None, None, None, expected_m)


def _renamed(new_name: str, value: Any, old_value: Any) -> Any:
    """An argument that older releases of DeepGEMM knew by another name."""
    if (value is None) == (old_value is None):
        raise ValueError(f"{new_name} must be given once, under that name or its older one")
    return old_value if value is None else value


def _contiguous(use_psum_layout: bool) -> Grouping:
    return Grouping.ALIGNED_ENDS if use_psum_layout else Grouping.ROW_INDEX


@_traceable
def fp8_gemm_nt(
    a: Pair,
    b: Pair,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """`d = a @ b.T + c` for `a` (M, K) and `b` (N, K), with f32 scales (row blocks, K blocks) of any strides.

    `recipe` is the (M, N, K) size of a scale block, by default (1, 128, 128). `c` may be `d`.
    """
    _run(Grouping.DENSE, _blocks(recipe, recipe_a, recipe_b), compiled_dims, a, b, d, None, c)


@_traceable
def m_grouped_fp8_gemm_nt_contiguous(
    a: Pair,
    b: Pair,
    d: Tensor,
    grouped_layout: Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
    *,
    m_indices: Tensor | None = None,
) -> None:
    """Multiplies each row of `a` (M, K) by its group's matrix in `b` (G, N, K).

    `grouped_layout` is each row's group, or -1 for a row that is not written. With `use_psum_layout` it is each group's
    end row, and the next group starts at that row rounded up to the alignment. `ensure_zero_padding`, which belongs to
    that layout, writes zeros to the rows in between.
    """
    counts = _renamed("grouped_layout", grouped_layout, m_indices)
    blocks = _blocks(recipe, recipe_a, recipe_b)
    grouping = _contiguous(use_psum_layout)
    _run(grouping, blocks, compiled_dims, a, b, d, counts, None, expected_m_for_psum_layout, ensure_zero_padding)


@_traceable
def m_grouped_fp8_gemm_nt_masked(
    a: Pair,
    b: Pair,
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """Multiplies the first `masked_m[g]` rows of `a[g]` by `b[g].T`. `expected_m` is a typical count, for speed."""
    _run(Grouping.MASKED, _blocks(recipe, recipe_a, recipe_b), compiled_dims, a, b, d, masked_m, None, expected_m)


@_traceable
def bf16_gemm_nt(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "nk") -> None:
    """`d = a @ b.T + c` for 16-bit operands."""
    _run(Grouping.DENSE, None, compiled_dims, a, b, d, None, c)


@_traceable
def m_grouped_bf16_gemm_nt_contiguous(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    grouped_layout: Tensor | None = None,
    compiled_dims: str = "nk",
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
    *,
    m_indices: Tensor | None = None,
) -> None:
    """`m_grouped_fp8_gemm_nt_contiguous` for 16-bit operands."""
    counts = _renamed("grouped_layout", grouped_layout, m_indices)
    grouping = _contiguous(use_psum_layout)
    _run(grouping, None, compiled_dims, a, b, d, counts, None, expected_m_for_psum_layout, ensure_zero_padding)


@_traceable
def m_grouped_bf16_gemm_nt_masked(
    a: Tensor, b: Tensor, d: Tensor, masked_m: Tensor, expected_m: int, compiled_dims: str = "nk"
) -> None:
    """`m_grouped_fp8_gemm_nt_masked` for 16-bit operands."""
    _run(Grouping.MASKED, None, compiled_dims, a, b, d, masked_m, None, expected_m)


def _transposed(name: str, operand: Any) -> Any:
    if isinstance(operand, (tuple, list)):
        return [_transposed(f"{name}[{i}]", part) for i, part in enumerate(operand)]
    framework_of(operand, name)
    check_rank(name, operand, 2, 3)
    return operand.mT


def _with_layout(nt: Callable[..., None], layout: str) -> Callable[..., None]:
    @wraps(nt)
    def gemm(a: Any, b: Any, d: Tensor, *args: Any, **kwargs: Any) -> None:
        a = _transposed("a", a) if layout[0] == "t" else a
        nt(a, _transposed("b", b) if layout[1] == "n" else b, d, *args, **kwargs)

    gemm.__name__ = gemm.__qualname__ = nt.__name__.replace("_nt", f"_{layout}")
    gemm.__doc__ = f"`{nt.__name__}` for `a` {'(K, M)' if layout[0] == 't' else '(M, K)'} and `b` "
    gemm.__doc__ += "(K, N)." if layout[1] == "n" else "(N, K)."
    return _traceable(gemm)


fp8_gemm_nn = _with_layout(fp8_gemm_nt, "nn")
fp8_gemm_tn = _with_layout(fp8_gemm_nt, "tn")
fp8_gemm_tt = _with_layout(fp8_gemm_nt, "tt")
bf16_gemm_nn = _with_layout(bf16_gemm_nt, "nn")
bf16_gemm_tn = _with_layout(bf16_gemm_nt, "tn")
bf16_gemm_tt = _with_layout(bf16_gemm_nt, "tt")
m_grouped_fp8_gemm_nn_contiguous = _with_layout(m_grouped_fp8_gemm_nt_contiguous, "nn")
m_grouped_bf16_gemm_nn_contiguous = _with_layout(m_grouped_bf16_gemm_nt_contiguous, "nn")
fp8_m_grouped_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked
fp8_fp4_gemm_nn = fp8_gemm_nn
fp8_fp4_gemm_nt = fp8_gemm_nt
fp8_fp4_gemm_tn = fp8_gemm_tn
fp8_fp4_gemm_tt = fp8_gemm_tt
m_grouped_fp8_fp4_gemm_nn_contiguous = m_grouped_fp8_gemm_nn_contiguous
m_grouped_fp8_fp4_gemm_nt_contiguous = m_grouped_fp8_gemm_nt_contiguous
m_grouped_fp8_fp4_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked
bf16_m_grouped_gemm_nt_masked = m_grouped_bf16_gemm_nt_masked


def _total_k(ks: Sequence[int], d: Tensor, use_psum_layout: bool, block_k: int = 1) -> int:
    if use_psum_layout:
        raise NotImplementedError("use_psum_layout must be False for K-grouped GEMMs: pass each group's K")
    framework_of(d, "d")
    check_rank("d", d, 3)
    if len(ks) != d.shape[0] or any(k < 0 or k % settings.alignment for k in ks):
        raise ValueError(
            f"ks_cpu is {list(ks)} but must hold {d.shape[0]} multiples of {settings.alignment}, one for each group"
        )
    if any(start % block_k for start in accumulate(ks[:-1])):
        raise ValueError(f"ks_cpu is {list(ks)} but each group must start with a block of scales, {block_k} long")
    return sum(ks)


def _as_packed(name: str, pair: Pair, rows: int, ks: Sequence[int]) -> Pair:
    k = sum(ks)
    data, scales = unpack_pair(name, pair)
    framework_of(data, f"{name}[0]")
    if prod(data.shape) != rows * k:
        raise ValueError(f"{name}[0] has shape {tuple(data.shape)} but must hold {rows} x sum(ks_cpu) = {rows * k}")
    if tuple(data.shape) == (rows, k) and rows > 1 and max(ks, default=0) < k:
        raise ValueError(f"{name}[0] has the shape of one matrix, {(rows, k)}, but must be flat: each group's in turn")
    return data.reshape(-1).reshape(rows, k), scales


@_traceable
def k_grouped_fp8_gemm_nt_contiguous(
    a: Pair,
    b: Pair,
    d: Tensor,
    ks_cpu: Sequence[int] | None = None,
    grouped_layout: Tensor | None = None,
    c: Tensor | None = None,
    recipe: Recipe = (1, 1, 128),
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
    *,
    ks: Sequence[int] | None = None,
    ks_tensor: Tensor | None = None,
) -> None:
    """`d[g] = a_g @ b_g.T + c[g]`, where the data of `a` and `b` hold the groups' matrices end to end.

    `ks_cpu` and `grouped_layout` both give each group's K. Scales are (rows, sum of K / 128).
    """
    ks = _renamed("ks_cpu", ks_cpu, ks)
    _total_k(ks, d, use_psum_layout, _blocks(recipe)[1])
    a, b = _as_packed("a", a, d.shape[1], ks), _as_packed("b", b, d.shape[2], ks)
    counts = _renamed("grouped_layout", grouped_layout, ks_tensor)
    _run(Grouping.K_PACKED, _blocks(recipe), compiled_dims, a, b, d, counts, c)


def _run_k_sizes(
    blocks: tuple[int, ...] | None, dims: str, a: Any, b: Any, d: Tensor, k: int, counts: Tensor, c: Tensor | None
) -> None:
    a, b = _transposed("a", a), _transposed("b", b)
    held = (a if blocks is None else unpack_pair("a", a)[0]).shape[-1]
    if held < k:
        raise ValueError(f"ks_cpu adds up to {k} but must not exceed the {held} rows of a")
    _run(Grouping.K_SIZES, blocks, dims, a, b, d, counts, c)


@_traceable
def k_grouped_fp8_gemm_tn_contiguous(
    a: Pair,
    b: Pair,
    d: Tensor,
    ks_cpu: Sequence[int] | None = None,
    grouped_layout: Tensor | None = None,
    c: Tensor | None = None,
    recipe: Recipe = (1, 1, 128),
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
    *,
    ks: Sequence[int] | None = None,
    ks_tensor: Tensor | None = None,
) -> None:
    """`d[g] = a_g.T @ b_g + c[g]`, where group `g` takes the next `ks_cpu[g]` rows of `a` (K, M) and `b` (K, N)."""
    k = _total_k(_renamed("ks_cpu", ks_cpu, ks), d, use_psum_layout, _blocks(recipe)[1])
    _run_k_sizes(_blocks(recipe), compiled_dims, a, b, d, k, _renamed("grouped_layout", grouped_layout, ks_tensor), c)


@_traceable
def k_grouped_bf16_gemm_tn_contiguous(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    ks_cpu: Sequence[int] | None = None,
    grouped_layout: Tensor | None = None,
    c: Tensor | None = None,
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
    *,
    ks: Sequence[int] | None = None,
    ks_tensor: Tensor | None = None,
) -> None:
    """`k_grouped_fp8_gemm_tn_contiguous` for 16-bit operands."""
    k = _total_k(_renamed("ks_cpu", ks_cpu, ks), d, use_psum_layout)
    _run_k_sizes(None, compiled_dims, a, b, d, k, _renamed("grouped_layout", grouped_layout, ks_tensor), c)

"""DeepGEMM's dense and M-grouped GEMMs. Each writes `d` and returns None; a scaled operand is a (data, scales) pair."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from scalemm._arrays import Tensor, framework_of
from scalemm._checks import check_count, check_rank
from scalemm._forms import Grouping
from scalemm.peers.deep_gemm._products import Pair, Recipe, blocks_of, renamed, run, transposed, with_settings

__all__ = [
    "bf16_gemm_nn",
    "bf16_gemm_nt",
    "bf16_gemm_tn",
    "bf16_gemm_tt",
    "bf16_m_grouped_gemm_nt_masked",
    "cublaslt_gemm_nn",
    "cublaslt_gemm_nt",
    "cublaslt_gemm_tn",
    "cublaslt_gemm_tt",
    "fp4_gemm_nt",
    "fp8_fp4_gemm_nn",
    "fp8_fp4_gemm_nt",
    "fp8_fp4_gemm_tn",
    "fp8_fp4_gemm_tt",
    "fp8_gemm_nn",
    "fp8_gemm_nt",
    "fp8_gemm_nt_skip_head_mid",
    "fp8_gemm_tn",
    "fp8_gemm_tt",
    "fp8_m_grouped_gemm_nt_masked",
    "m_grouped_bf16_gemm_nn_contiguous",
    "m_grouped_bf16_gemm_nt_contiguous",
    "m_grouped_bf16_gemm_nt_masked",
    "m_grouped_fp4_gemm_nt_contiguous",
    "m_grouped_fp4_gemm_nt_masked",
    "m_grouped_fp8_fp4_gemm_nn_contiguous",
    "m_grouped_fp8_fp4_gemm_nt_contiguous",
    "m_grouped_fp8_fp4_gemm_nt_masked",
    "m_grouped_fp8_gemm_nn_contiguous",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
]


def _contiguous(use_psum_layout: bool) -> Grouping:
    return Grouping.ALIGNED_ENDS if use_psum_layout else Grouping.ROW_INDEX


@with_settings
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
    alpha: float | None = None,
    epilogue: None = None,
) -> None:
    """`d = alpha * a @ b.T + c` for FP8 or FP4 `a` (M, K) and `b` (N, K). `c` may be `d`.

    Scales are f32 (row blocks, K blocks) of any strides, or their exponents packed in int32. `recipe` is the (M, N, K)
    size of a block, by default (1, 128, 128).
    """
    run(Grouping.DENSE, blocks_of(recipe, recipe_a, recipe_b), a, b, d, epilogue, c=c, alpha=alpha)


@with_settings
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
    epilogue: None = None,
    *,
    m_indices: Tensor | None = None,
) -> None:
    """Multiplies each row of `a` (M, K) by its group's matrix in `b` (G, N, K).

    `grouped_layout` is each row's group, or -1 for none. With `use_psum_layout` it is each group's end row, and the
    next group starts at that row rounded up to the alignment. Zeros are written from the end of each group up to the
    alignment, which in that layout `ensure_zero_padding` can turn off. Other rows of no group are not written.
    """
    counts, blocks = renamed("grouped_layout", grouped_layout, m_indices), blocks_of(recipe, recipe_a, recipe_b)
    rest: dict[str, Any] = {"expected_m": expected_m_for_psum_layout, "zero_padding": ensure_zero_padding}
    run(_contiguous(use_psum_layout), blocks, a, b, d, epilogue, counts=counts, **rest)


@with_settings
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
    epilogue: None = None,
) -> None:
    """Multiplies the first `masked_m[g]` rows of `a[g]` by `b[g].T`. `expected_m` is a typical count, for speed."""
    run(
        Grouping.MASKED,
        blocks_of(recipe, recipe_a, recipe_b),
        a,
        b,
        d,
        epilogue,
        counts=masked_m,
        expected_m=expected_m,
    )


@with_settings
def fp8_gemm_nt_skip_head_mid(
    a: Pair,
    b: Pair,
    d: Tensor,
    head_splits: Sequence[int],
    recipe: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """`fp8_gemm_nt` into heads of (left, middle, right) columns, whose middle ones are not written."""
    framework = framework_of(d, "d")
    check_rank("d", d, 2)
    for size in head_splits:
        check_count("a size in head_splits", size, 0)
    if len(head_splits) != 3 or sum(head_splits) == 0 or d.shape[1] % sum(head_splits):
        raise ValueError(f"head_splits is {tuple(head_splits)} but must be three sizes that divide d into whole heads")
    (left, middle, right), rows, heads = head_splits, d.shape[0], d.shape[1] // sum(head_splits)
    product = framework.empty(d, (rows, heads * (left + right)), d.dtype)
    fp8_gemm_nt(a, b, product, recipe=recipe)
    source, target = product.reshape(rows, heads, left + right), d.reshape(rows, heads, left + middle + right)
    target[..., :left], target[..., left + middle :] = source[..., :left], source[..., left:]


@with_settings
def bf16_gemm_nt(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    c: Tensor | None = None,
    compiled_dims: str = "nk",
    alpha: float | None = None,
    epilogue: None = None,
) -> None:
    """`d = alpha * a @ b.T + c` for 16-bit operands."""
    run(Grouping.DENSE, None, a, b, d, epilogue, c=c, alpha=alpha)


@with_settings
def cublaslt_gemm_nt(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None) -> None:
    """`d = a @ b.T + c` for 16-bit or unscaled FP8 operands. Despite its name it runs scalemm's kernels."""
    run(Grouping.DENSE, None, a, b, d, c=c, takes_fp8=True)


@with_settings
def m_grouped_bf16_gemm_nt_contiguous(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    grouped_layout: Tensor | None = None,
    compiled_dims: str = "nk",
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
    epilogue: None = None,
    *,
    m_indices: Tensor | None = None,
) -> None:
    """`m_grouped_fp8_gemm_nt_contiguous` for 16-bit operands."""
    counts = renamed("grouped_layout", grouped_layout, m_indices)
    rest: dict[str, Any] = {"expected_m": expected_m_for_psum_layout, "zero_padding": ensure_zero_padding}
    run(_contiguous(use_psum_layout), None, a, b, d, epilogue, counts=counts, **rest)


@with_settings
def m_grouped_bf16_gemm_nt_masked(
    a: Tensor, b: Tensor, d: Tensor, masked_m: Tensor, expected_m: int, compiled_dims: str = "nk", epilogue: None = None
) -> None:
    """`m_grouped_fp8_gemm_nt_masked` for 16-bit operands."""
    run(Grouping.MASKED, None, a, b, d, epilogue, counts=masked_m, expected_m=expected_m)


def _with_layout(nt: Callable[..., None], layout: str) -> Callable[..., None]:
    @wraps(nt)
    def gemm(a: Any, b: Any, d: Tensor, *args: Any, **kwargs: Any) -> None:
        a = transposed("a", a) if layout[0] == "t" else a
        nt(a, transposed("b", b) if layout[1] == "n" else b, d, *args, **kwargs)

    gemm.__name__ = gemm.__qualname__ = nt.__name__.replace("_nt", f"_{layout}")
    gemm.__doc__ = f"`{nt.__name__}` for `a` {'(K, M)' if layout[0] == 't' else '(M, K)'} and `b` "
    gemm.__doc__ += "(K, N)." if layout[1] == "n" else "(N, K)."
    return with_settings(gemm)


_LAYOUTS = ("nn", "tn", "tt")
fp8_gemm_nn, fp8_gemm_tn, fp8_gemm_tt = (_with_layout(fp8_gemm_nt, layout) for layout in _LAYOUTS)
bf16_gemm_nn, bf16_gemm_tn, bf16_gemm_tt = (_with_layout(bf16_gemm_nt, layout) for layout in _LAYOUTS)
cublaslt_gemm_nn, cublaslt_gemm_tn, cublaslt_gemm_tt = (_with_layout(cublaslt_gemm_nt, layout) for layout in _LAYOUTS)
m_grouped_fp8_gemm_nn_contiguous = _with_layout(m_grouped_fp8_gemm_nt_contiguous, "nn")
m_grouped_bf16_gemm_nn_contiguous = _with_layout(m_grouped_bf16_gemm_nt_contiguous, "nn")
fp4_gemm_nt = fp8_fp4_gemm_nt = fp8_gemm_nt
fp8_fp4_gemm_nn, fp8_fp4_gemm_tn, fp8_fp4_gemm_tt = fp8_gemm_nn, fp8_gemm_tn, fp8_gemm_tt
m_grouped_fp4_gemm_nt_contiguous = m_grouped_fp8_fp4_gemm_nt_contiguous = m_grouped_fp8_gemm_nt_contiguous
m_grouped_fp8_fp4_gemm_nn_contiguous = m_grouped_fp8_gemm_nn_contiguous
m_grouped_fp4_gemm_nt_masked = m_grouped_fp8_fp4_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked
fp8_m_grouped_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked
bf16_m_grouped_gemm_nt_masked = m_grouped_bf16_gemm_nt_masked

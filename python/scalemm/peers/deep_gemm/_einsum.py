"""DeepGEMM's einsums, as batched products of permuted views."""

from __future__ import annotations

from collections.abc import Sequence

from scalemm._arrays import Tensor, framework_of
from scalemm._checks import check_choice, check_rank, choose, unpack_pair
from scalemm._forms import Grouping
from scalemm.peers.deep_gemm._products import Pair, blocks_of, run, with_settings
from scalemm.peers.deep_gemm.utils.math import permuted

__all__ = ["einsum", "fp8_einsum"]

# The orders of axes that make a (batch, M, K), b (batch, N, K) and d (batch, M, N).
_BATCHED = {
    "bhr,hdr->bhd": ((1, 0, 2), (0, 1, 2), (1, 0, 2)),
    "bhd,hdr->bhr": ((1, 0, 2), (0, 2, 1), (1, 0, 2)),
    "bhd,bhr->hdr": ((1, 2, 0), (1, 2, 0), (0, 1, 2)),
}
_SUMMED = "bmk,bnk->mn"


def _view(name: str, tensor: Tensor, axes: Sequence[int]) -> Tensor:
    framework_of(tensor, name)
    check_rank(name, tensor, 3)
    return permuted(tensor, axes)


@with_settings
def einsum(
    expr: str,
    a: Tensor,
    b: Tensor,
    d: Tensor,
    c: Tensor | None = None,
    use_cublaslt: bool = False,
    epilogue: None = None,
) -> None:
    """`d = einsum(expr, a, b) + c` for 16-bit operands. "bmk,bnk->mn" copies both, to join the batch to K."""
    check_choice("expr", expr, (*_BATCHED, _SUMMED))
    if expr == _SUMMED:
        a, b = _view("a", a, (1, 0, 2)), _view("b", b, (1, 0, 2))
        check_choice("the batch and K of b", tuple(b.shape[1:]), (tuple(a.shape[1:]),))
        a, b = (each.reshape(each.shape[0], each.shape[1] * each.shape[2]) for each in (a, b))
        return run(Grouping.DENSE, None, a, b, d, epilogue, c=c)
    a_axes, b_axes, d_axes = _BATCHED[expr]
    c = None if c is None else _view("c", c, d_axes)
    run(Grouping.BATCHED, None, _view("a", a, a_axes), _view("b", b, b_axes), _view("d", d, d_axes), epilogue, c=c)


@with_settings
def fp8_einsum(
    expr: str,
    a: Pair,
    b: Pair,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Sequence[int] = (1, 128, 128),
    epilogue: None = None,
) -> None:
    """`einsum` for FP8 operands, whose scales have the axes of their data. `recipe` is as in `fp8_gemm_nt`."""
    a_axes, b_axes, d_axes = choose("expr", expr, _BATCHED)
    if isinstance(d, (tuple, list)):
        raise NotImplementedError("d must be a tensor: quantise the result with per_token_cast_to_fp8")
    a = [_view("a", part, a_axes) for part in unpack_pair("a", a)]
    b = [_view("b", part, b_axes) for part in unpack_pair("b", b)]
    c = None if c is None else _view("c", c, d_axes)
    run(Grouping.BATCHED, blocks_of(recipe), a, b, _view("d", d, d_axes), epilogue, c=c)

"""Weights whose columns are stored in another order than the inputs have, as under GPTQ's activation order.

Only checkpoints make them, so the tensors are PyTorch's.
"""

from __future__ import annotations

from scalemm._arrays import Tensor
from scalemm._checks import check_rank


def in_stored_order(x: Tensor, k_order: Tensor, m_indptr: Tensor | None) -> Tensor:
    """The columns of `x` in the order of the weight's, or for each row in that of its group's weight."""
    if getattr(x, "shape", ())[-1:] != k_order.shape[-1:]:
        raise ValueError(f"x has shape {tuple(x.shape)} but must have the weight's K, {k_order.shape[-1]}")
    check_rank("the weight's k_order", k_order, 1 if m_indptr is None else 2)
    if m_indptr is None:
        return x.index_select(-1, k_order)
    import torch

    check_rank("x", x, 2)
    if m_indptr.shape != (len(k_order) + 1,):
        raise ValueError(f"m_indptr has shape {tuple(m_indptr.shape)} but must have shape ({len(k_order) + 1},)")
    rows = torch.arange(x.shape[0], dtype=m_indptr.dtype, device=x.device)
    groups = torch.searchsorted(m_indptr.cummax(0).values[1:-1], rows, right=True)
    return x.gather(1, k_order[groups].long())


def in_natural_order(values: Tensor, k_order: Tensor) -> Tensor:
    """The inverse, for a weight's own values."""
    return values.gather(-1, k_order.argsort()[..., None, :].expand(values.shape))

"""The measures that tests written for DeepGEMM use. They take PyTorch tensors."""

from __future__ import annotations

from typing import Any

from scalemm._arrays import Tensor

__all__ = ["calc_diff", "count_bytes"]


def calc_diff(x: Tensor, y: Tensor) -> Tensor:
    """The squared distance of two tensors over the sum of their squared norms, in FP64; 0 if both are all zeros."""
    x, y = x.double(), y.double()
    energy = x.square().sum() + y.square().sum()
    return energy if energy == 0 else (x - y).square().sum() / energy


def count_bytes(*tensors: Any) -> int:
    """The bytes of tensors, which may be None or nested in tuples and lists."""
    present = (each for each in tensors if each is not None)
    return sum(count_bytes(*each) if isinstance(each, (tuple, list)) else each.nbytes for each in present)

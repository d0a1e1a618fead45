"""The measures that tests written for DeepGEMM use. They take PyTorch tensors."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from scalemm._arrays import Tensor

__all__ = ["assert_bitwise_equal", "calc_diff", "count_bytes"]


def calc_diff(x: Tensor, y: Tensor) -> Tensor:
    """The squared distance of two tensors over the sum of their squared norms, in FP64; 0 if both are all zeros."""
    x, y = x.double(), y.double()
    energy = x.square().sum() + y.square().sum()
    return energy if energy == 0 else (x - y).square().sum() / energy


def count_bytes(*tensors: Any) -> int:
    """The bytes of tensors, which may be None or nested in tuples and lists."""
    present = (each for each in tensors if each is not None)
    return sum(count_bytes(*each) if isinstance(each, (tuple, list)) else each.nbytes for each in present)


def assert_bitwise_equal(x: Tensor, y: Tensor, label: str = "") -> None:
    torch = import_module("torch")
    if (x.shape, x.dtype) != (y.shape, y.dtype):
        raise AssertionError(f"{label}: {x.dtype} {tuple(x.shape)} is not {y.dtype} {tuple(y.shape)}")
    x_bytes, y_bytes = (each.contiguous().view(-1).view(torch.uint8) for each in (x, y))
    if not torch.equal(x_bytes, y_bytes):
        raise AssertionError(f"{label}: {int((x_bytes != y_bytes).sum())} of {len(x_bytes)} bytes differ")

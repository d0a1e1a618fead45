"""A linear layer in batch-invariant mode. Registering an operator is slow, so only that mode imports this."""

from __future__ import annotations

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

import scalemm

_BY_HANDLE: WeakValueDictionary[int, Any] = WeakValueDictionary()


def handle_for(method: Any, device: Any) -> Tensor:
    """An operator cannot take a packed weight, so the address of this tensor stands for the layer's method.

    A number would be compiled into graphs, which engines reuse for other layers and in other processes.
    """
    handle = torch.zeros(1, device=device)
    _BY_HANDLE[handle.data_ptr()] = method
    return handle


@torch.library.custom_op("scalemm_engines::invariant_linear", mutates_args=())
def _invariant_linear(x: Tensor, bias: Tensor | None, handle: Tensor, features: int) -> Tensor:
    """An operator, as options hold for one thread, and a compiled graph cannot set them."""
    with scalemm.options(batch_invariant=True):
        result: Tensor = _BY_HANDLE[handle.data_ptr()].multiply(x, bias)
    return result


@_invariant_linear.register_fake
def _empty_result(x: Tensor, bias: Tensor | None, handle: Tensor, features: int) -> Tensor:
    return x.new_empty(*x.shape[:-1], features)

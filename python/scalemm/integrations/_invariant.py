"""Layers in batch-invariant mode. Registering an operator is slow, so only that mode imports this."""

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


def _multiply(handle: Tensor, *arguments: Any) -> Tensor:
    """Inside an operator, as options hold for one thread, and a compiled graph cannot set them."""
    with scalemm.options(batch_invariant=True):
        result: Tensor = _BY_HANDLE[handle.data_ptr()].multiply(*arguments)
    return result


@torch.library.custom_op("scalemm_engines::invariant_linear", mutates_args=())
def _linear(x: Tensor, bias: Tensor | None, handle: Tensor, features: int) -> Tensor:
    return _multiply(handle, x, bias)


@torch.library.custom_op("scalemm_engines::invariant_experts", mutates_args=())
def _experts(
    x: Tensor, ids: Tensor, weights: Tensor, expert_map: Tensor | None, weights_on_input: bool, handle: Tensor
) -> Tensor:
    return _multiply(handle, x, ids, weights, expert_map, weights_on_input)


_linear.register_fake(lambda x, bias, handle, features: x.new_empty(*x.shape[:-1], features))
_experts.register_fake(lambda x, *rest: x.new_empty(x.shape))

"""PyTorch tensors. An eager call goes straight to the library; only one that is being traced uses `scalemm.ops`."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch

from scalemm._arrays import OUTPUT_DTYPES, DType, Framework, New, Tensor
from scalemm._library import Form

# Older releases cannot lend their allocator, and tvm_ffi would compile a stand-in for it.
if torch.__version__ < "2.10.0a0":
    raise ImportError(f"PyTorch is version {torch.__version__} but scalemm needs 2.10 or later")

_DTYPES = {name: getattr(torch, name) for name in (*OUTPUT_DTYPES, "float8_e8m0fnu", "uint8", "int32")}
# Every tracer is a dispatch mode: those of torch.compile and torch.export, make_fx, and fake tensors.
_dispatch_modes = torch._C._len_torch_dispatch_stack
_grad_enabled = torch.is_grad_enabled


def gradient_error(tensor: Tensor) -> ValueError:
    return ValueError(
        f"a tensor of shape {tuple(tensor.shape)} requires grad, but scalemm computes no gradients: "
        "detach it, or call under torch.no_grad()"
    )


def _is_parameter(tensor: Tensor) -> bool:
    # torch.compile's second pass forgets which tensors are parameters, but its first has refused the others.
    return isinstance(tensor, torch.nn.Parameter) or type(tensor).__name__ == "FunctionalTensor"


class Torch(Framework):
    def empty(self, like: Tensor, shape: Sequence[int], dtype: DType) -> Tensor:
        # Not through DLPack: PyTorch would not own that memory, and record_stream() would silently do nothing.
        # It parses sizes much faster one by one than as a tuple.
        dtype = _DTYPES.get(dtype, dtype)
        return like.new_empty(*shape, dtype=dtype) if shape else like.new_empty((), dtype=dtype)

    def full(self, like: Tensor, shape: Sequence[int], value: float, dtype: DType) -> Tensor:
        return like.new_full(shape, value, dtype=_DTYPES.get(dtype, dtype))

    def view(self, tensor: Tensor, dtype: DType) -> Tensor:
        return tensor.view(_DTYPES.get(dtype, dtype))

    def convert(self, tensor: Tensor, dtype: DType) -> Tensor:
        return tensor.detach().to(_DTYPES.get(dtype, dtype), copy=True)

    def move(self, tensor: Tensor, device: Any) -> Tensor:
        return tensor.to(device)

    def call(self, form: Form, like: Tensor, args: Sequence[Any]) -> list[Any]:
        if _grad_enabled():
            for arg in args:
                # To quantise a model's weight is no step of a backward pass.
                if getattr(arg, "requires_grad", False) and not _is_parameter(arg):
                    raise gradient_error(arg)
        if _dispatch_modes():
            return _dispatch(form, args)
        filled = [self.allocate(like, arg) if type(arg) is New else arg for arg in args]
        form.function(None, *filled)
        return filled

    def multiply(self, form: Form, out: Tensor | None, shape: Sequence[int], dtype: str, args: Sequence[Any]) -> Tensor:
        if _grad_enabled():
            for arg in (out, *args):
                if arg is not None and getattr(arg, "requires_grad", False):
                    raise gradient_error(arg)
        is_new = out is None
        if _dispatch_modes():
            return _dispatch(form, (is_new, New(shape, dtype) if is_new else out, *args), None if is_new else 1)[1]
        if is_new:
            out = self.empty(args[0], shape, dtype)
        form.function(None, is_new, out, *args)
        return out


def _dispatch(form: Form, args: Sequence[Any], written: int | None = None) -> list[Any]:
    filled: list[Any] = import_module("scalemm.ops").dispatch(form, args, written)
    return filled

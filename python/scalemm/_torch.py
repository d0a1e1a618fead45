"""PyTorch tensors. An eager call goes straight to the library, so it must keep the dispatcher's rules by itself.

Only a call that is traced, or whose tensors do their own dispatching, uses `scalemm.ops`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from importlib import import_module
from typing import Any

import torch
from torch.autograd import forward_ad, profiler

from scalemm._arrays import OUTPUT_DTYPES, ROW_PITCH, DType, Framework, New, Tensor, dtype_name
from scalemm._library import Form

# Older releases cannot lend their allocator, and tvm_ffi would compile a stand-in for it.
if torch.__version__ < "2.10.0a0":
    raise ImportError(f"PyTorch is version {torch.__version__} but scalemm needs 2.10 or later")

_DTYPES = {name: getattr(torch, name) for name in (*OUTPUT_DTYPES, "float8_e8m0fnu", "uint8", "int8", "int32")}
_TENSOR = torch.Tensor
_AUTOCAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# Every tracer but torch.jit.trace is a dispatch mode: those of torch.compile and torch.export, make_fx, fake tensors.
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_jit_tracing = torch._C._is_tracing
_is_transformed = torch._C._are_functorch_transforms_active
is_autocasting = torch._C._is_any_autocast_enabled
_grad_enabled = torch.is_grad_enabled
_increment_versions = torch._C._increment_version
# These are how torch.compile's own code allocates. They bypass the dispatcher, which halves their time.
_empty_on_cpu: Any = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
_empty_on_current_device: Any = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
_current_device: Any = getattr(torch._C, "_cuda_getDevice", None)

_TRACERS = torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY

_plain_types: set[type] = {torch.Tensor}
"""The classes of tensor met so far that hold their own memory."""


def refuse_gradient(tensor: Tensor) -> None:
    if tensor.requires_grad and _grad_enabled():
        raise ValueError(
            f"a tensor of shape {tuple(tensor.shape)} requires grad, but scalemm computes gradients only for x and "
            "bias in linear and grouped_linear, without out or out_format: detach it, or call under torch.no_grad()"
        )


def refuse_tangent(tensor: Tensor) -> None:
    if forward_ad.unpack_dual(tensor).tangent is not None:
        raise NotImplementedError(
            f"a tensor of shape {tuple(tensor.shape)} has a tangent, but scalemm has no forward-mode derivatives"
        )


def refuse_transforms() -> None:
    if _is_jit_tracing():
        raise NotImplementedError("torch.jit.trace cannot record scalemm's calls: use torch.export or torch.compile")
    if _is_transformed():
        raise NotImplementedError("scalemm must be called outside the transforms of torch.func, such as vmap and jvp")


def _is_parameter(tensor: Tensor) -> bool:
    # torch.compile's second pass forgets which tensors are parameters, but its first has refused the others.
    return isinstance(tensor, torch.nn.Parameter) or type(tensor).__name__ == "FunctionalTensor"


def is_plain(args: Sequence[Any]) -> bool:
    """Whether none of the rules in `_call_by_the_rules` has anything to do. Nearly every eager call ends here."""
    if _dispatch_modes() or _is_jit_tracing() or _is_transformed() or forward_ad._current_level >= 0:
        return False
    records = _grad_enabled()
    for arg in args:
        if arg is None:
            continue
        if type(arg) in _plain_types:
            if arg.is_neg() or (records and arg.requires_grad):
                return False
        elif type(arg) is not New and isinstance(arg, torch.Tensor):
            return False
    return True


def quick_allocator(like: Tensor) -> Any:
    """What makes a tensor beside a real one from a shape, strides and dtype. None where only `new_empty` will do."""
    # A subclass gives results of its own class, and a profile is to show the allocation.
    if type(like) is not _TENSOR or profiler._is_profiler_enabled:
        return None
    if like.is_cuda:
        return _empty_on_current_device if like.get_device() == _current_device() else None
    return _empty_on_cpu if like.is_cpu else None


def allocate_real(like: Tensor, shape: Sequence[int], dtype: DType, pitched: bool, zeroed: bool) -> Tensor:
    """`allocate`, beside a tensor that holds its own memory, while nothing is being traced."""
    if len(shape) == 2 and not zeroed:
        rows, columns = shape
        is_dense = type(rows) is type(columns) is int and columns and not (pitched and columns % ROW_PITCH)
        if is_dense and (allocate := quick_allocator(like)):
            return allocate((rows, columns), (columns, 1), _DTYPES.get(dtype, dtype))
    return TORCH.allocate(like, New(shape, dtype, pitched, zeroed))


class Torch(Framework):
    def empty(self, like: Tensor, shape: Sequence[int], dtype: DType) -> Tensor:
        # Not through DLPack: PyTorch would not own that memory, and record_stream() would silently do nothing.
        # It parses sizes much faster one by one than as a tuple, and without keywords.
        dtype = _DTYPES.get(dtype, dtype)
        if not shape:
            return like.new_empty((), dtype=dtype)
        return like.new_empty(*shape) if dtype is like.dtype else like.new_empty(*shape, dtype=dtype)

    def full(self, like: Tensor, shape: Sequence[int], value: float, dtype: DType) -> Tensor:
        return like.new_full(shape, value, dtype=_DTYPES.get(dtype, dtype))

    def view(self, tensor: Tensor, dtype: DType) -> Tensor:
        return tensor.view(_DTYPES.get(dtype, dtype))

    def convert(self, tensor: Tensor, dtype: DType) -> Tensor:
        refuse_tangent(tensor)
        return tensor.detach().to(_DTYPES.get(dtype, dtype), copy=True)

    def move(self, tensor: Tensor, device: Any) -> Tensor:
        return tensor.to(device)

    def keep_rows(self, matrix: Tensor, start: Tensor, stop: Tensor) -> Tensor:
        rows = torch.arange(matrix.shape[0], device=matrix.device)[:, None]
        return matrix.where((rows >= start) & (rows < stop), 0)

    def autocast_dtype(self, like: Tensor) -> str | None:
        if is_autocasting() and like.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(like.device.type):
            return dtype_name(torch.get_autocast_dtype(like.device.type))
        return None

    def autocast(self, operand: Any, dtype: str) -> Any:
        is_wide = isinstance(operand, torch.Tensor) and operand.dtype in _AUTOCAST_DTYPES
        return operand.to(_DTYPES[dtype]) if is_wide else operand

    def needs_gradient(self, x: Any, bias: Any) -> bool:
        return _grad_enabled() and (getattr(x, "requires_grad", False) or getattr(bias, "requires_grad", False))

    def has_values(self, tensor: Tensor) -> bool:
        is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        is_traced = any(torch._C._get_dispatch_mode(key) is not None for key in _TRACERS)
        return is_plain and not is_traced and tensor.device.type in ("cpu", "cuda")

    def is_capturing(self, like: Tensor) -> bool:
        if not (like.is_cuda and self.has_values(like)):
            return False
        with torch.cuda.device(like.device):
            return torch.cuda.is_current_stream_capturing()

    def wait(self, like: Tensor) -> None:
        if like.is_cuda and self.has_values(like) and not self.is_capturing(like):
            torch.cuda.current_stream(like.device).synchronize()

    @cached_property
    def shortcut(self) -> Callable[..., Tensor | None]:
        function: Callable[..., Tensor | None] = import_module("scalemm._shortcut").shortcut
        return function

    @cached_property
    def layer_shortcut(self) -> Callable[..., Tensor | None]:
        function: Callable[..., Tensor | None] = import_module("scalemm._shortcut").layer_shortcut
        return function

    def call(self, form: Form, like: Tensor, args: Sequence[Any], written: Sequence[int] = ()) -> list[Any]:
        if written or not is_plain(args):
            return self._call_by_the_rules(form, like, list(args), written)
        filled = [allocate_real(like, *arg) if type(arg) is New else arg for arg in args]
        form.function(None, *filled)
        return filled

    def multiply(self, form: Form, out: Tensor | None, shape: Sequence[int], dtype: str, args: Sequence[Any]) -> Tensor:
        if out is None:
            if not is_plain(args):
                return self._call_by_the_rules(form, args[0], [True, New(shape, dtype), *args], ())[1]
            out = allocate_real(args[0], shape, dtype, False, False)
            form.function(None, True, out, *args)
        elif type(out) in _plain_types and is_plain((out, *args)):
            form.function(None, False, out, *args)
            _increment_versions((out,))
        else:
            self._call_by_the_rules(form, args[0], [False, out, *args], (1,))
        return out

    def _call_by_the_rules(self, form: Form, like: Tensor, args: list[Any], written: Sequence[int]) -> list[Any]:
        refuse_transforms()
        needs_dispatcher = bool(_dispatch_modes())
        for index, arg in enumerate(args):
            if not isinstance(arg, torch.Tensor):
                if index in written:
                    raise ValueError(f"{form.out_name} is a {type(arg).__name__} but must be a tensor of PyTorch")
                continue
            if not (form.takes_parameters and _is_parameter(arg)):
                refuse_gradient(arg)
            refuse_tangent(arg)
            if arg.is_neg():  # Its memory holds the opposite of its values.
                if index in written:
                    raise ValueError(f"{form.out_name} is a negated view but must hold its values: use resolve_neg()")
                args[index] = arg.resolve_neg()
            if type(arg).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
                _plain_types.add(type(arg))
            else:
                needs_dispatcher = True
        if needs_dispatcher and form.is_work:
            filled: list[Any] = import_module("scalemm.ops").dispatch(form, args, written)
            return filled
        filled = [self.allocate(like, arg) if type(arg) is New else arg for arg in args]
        form.function(None, *filled)
        _increment_versions([args[index] for index in written])
        return filled


TORCH = Torch()


def with_gaps(matrix: Tensor) -> tuple[Tensor, int] | None:
    """A contiguous view that includes the gaps between the rows, and the width without them; None if there is none."""
    if matrix.ndim < 2 or matrix.stride(-2) < matrix.shape[-1] or not TORCH.has_values(matrix):
        return None
    shape = (*matrix.shape[:-1], matrix.stride(-2))
    last = matrix.storage_offset() + sum((size - 1) * step for size, step in zip(shape, matrix.stride(), strict=True))
    if 0 in shape or last * matrix.itemsize >= matrix.untyped_storage().nbytes():
        return None
    whole = matrix.as_strided(shape, matrix.stride())
    return (whole, matrix.shape[-1]) if whole.is_contiguous() else None

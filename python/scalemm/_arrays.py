"""The little that scalemm needs from an array framework: to allocate, to view, and to hand arrays to the library."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from typing import Any, TypeAlias

from scalemm._library import library

Tensor: TypeAlias = Any
"""A PyTorch tensor or a NumPy array."""

DType: TypeAlias = Any
"""A dtype of the tensors' framework, or its name, such as "bfloat16"."""

OUTPUT_DTYPES = ("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
_NARROW_DTYPES = ("bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu")


@cache
def dtype_name(dtype: DType) -> str:
    return dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")


def half_dtype_of(tensor: Tensor) -> str:
    """The dtype of a result that follows its operand: float16 for float16, and bfloat16 for all else."""
    return "float16" if dtype_name(getattr(tensor, "dtype", None)) == "float16" else "bfloat16"


class Framework(ABC):
    @abstractmethod
    def empty(self, like: Tensor, shape: Sequence[int], dtype: DType) -> Tensor:
        """A new contiguous array on the device of `like`."""

    @abstractmethod
    def full(self, like: Tensor, shape: Sequence[int], value: float, dtype: DType) -> Tensor: ...

    @abstractmethod
    def view(self, tensor: Tensor, dtype: DType) -> Tensor:
        """The same bytes under another dtype."""

    @abstractmethod
    def convert(self, tensor: Tensor, dtype: DType) -> Tensor:
        """A copy of the values in another dtype."""

    @abstractmethod
    def call(self, function: Callable[..., None], args: tuple[Any, ...]) -> None:
        """Calls a bound function of the library, giving it a source of workspace before `args`."""

    @abstractmethod
    def multiply(self, function: Callable[..., None], args: tuple[Any, ...]) -> None:
        """Calls a bound GEMM with just `args`, refusing tensors for which the caller will expect a gradient."""


class _Torch(Framework):
    def __init__(self) -> None:
        torch = import_module("torch")
        # Older releases cannot lend their allocator, and tvm_ffi would compile a stand-in for it.
        if torch.__version__ < "2.10.0a0":
            raise ImportError(f"PyTorch is version {torch.__version__} but scalemm needs 2.10 or later")
        self._grad_enabled = torch.is_grad_enabled
        self._dtypes = {name: getattr(torch, name) for name in (*OUTPUT_DTYPES, "float8_e8m0fnu", "uint8", "int32")}

    def _dtype(self, dtype: DType) -> DType:
        return self._dtypes.get(dtype, dtype)

    def empty(self, like: Tensor, shape: Sequence[int], dtype: DType) -> Tensor:
        # Not through DLPack: PyTorch would not own that memory, and record_stream() would silently do nothing.
        # It parses sizes much faster one by one than as a tuple.
        dtype = self._dtypes.get(dtype, dtype)
        return like.new_empty(*shape, dtype=dtype) if shape else like.new_empty((), dtype=dtype)

    def full(self, like: Tensor, shape: Sequence[int], value: float, dtype: DType) -> Tensor:
        return like.new_full(shape, value, dtype=self._dtype(dtype))

    def view(self, tensor: Tensor, dtype: DType) -> Tensor:
        return tensor.view(self._dtype(dtype))

    def convert(self, tensor: Tensor, dtype: DType) -> Tensor:
        return tensor.detach().to(self._dtype(dtype), copy=True)

    def call(self, function: Callable[..., None], args: tuple[Any, ...]) -> None:
        function(None, *args)

    def multiply(self, function: Callable[..., None], args: tuple[Any, ...]) -> None:
        if self._grad_enabled():
            for arg in args:
                if arg is not None and getattr(arg, "requires_grad", False):
                    raise ValueError(
                        f"a tensor of shape {tuple(arg.shape)} requires grad, but scalemm computes no gradients: "
                        "detach it, or call under torch.no_grad()"
                    )
        function(*args)


class _NumPy(Framework):
    def __init__(self) -> None:
        self._numpy = import_module("numpy")

    def _dtype(self, dtype: DType) -> DType:
        name = dtype_name(dtype)
        return getattr(import_module("ml_dtypes") if name in _NARROW_DTYPES else self._numpy, name)

    def empty(self, like: Tensor, shape: Sequence[int], dtype: DType) -> Tensor:
        return self._numpy.empty(shape, self._dtype(dtype))

    def full(self, like: Tensor, shape: Sequence[int], value: float, dtype: DType) -> Tensor:
        return self._numpy.full(shape, value, self._dtype(dtype))

    def view(self, tensor: Tensor, dtype: DType) -> Tensor:
        return tensor.view(self._dtype(dtype))

    def convert(self, tensor: Tensor, dtype: DType) -> Tensor:
        return tensor.astype(self._dtype(dtype))

    def _export(self, value: Any) -> Any:
        if not isinstance(value, (self._numpy.ndarray, self._numpy.generic)):
            return value
        array = self._numpy.asarray(value)
        # DLPack in NumPy knows only NumPy's own dtypes, so those of ml_dtypes travel as integers.
        foreign = array.dtype.type.__module__ != "numpy"
        plain = array.view(f"u{array.itemsize}") if foreign else array
        tensor = import_module("tvm_ffi").from_dlpack(plain.__dlpack__(max_version=(1, 0)))
        return library().retype(tensor, array.dtype.name) if foreign else tensor

    def call(self, function: Callable[..., None], args: tuple[Any, ...]) -> None:
        function(None, *map(self._export, args))

    def multiply(self, function: Callable[..., None], args: tuple[Any, ...]) -> None:
        function(*map(self._export, args))


_KINDS: tuple[tuple[str, str, Callable[[], Framework]], ...] = (
    ("torch", "Tensor", _Torch),
    ("numpy", "ndarray", _NumPy),
)
_frameworks: dict[type, Framework] = {}


def framework_of(tensor: Tensor, name: str) -> Framework:
    known = _frameworks.get(type(tensor))
    if known is not None:
        return known
    for module, array_type, create in _KINDS:
        if sys.modules.get(module) and isinstance(tensor, getattr(sys.modules[module], array_type)):
            return _frameworks.setdefault(type(tensor), create())
    raise ValueError(f"{name} is a {type(tensor).__name__} but must be a PyTorch tensor or a NumPy array")


def as_tensor(value: Tensor | float | None, like: Tensor) -> Tensor | None:
    """Puts a plain number on the device of `like`, at the cost of a launch. Anything else is returned as it is."""
    if value is not None and isinstance(value, (int, float)):
        return framework_of(like, "the first operand").full(like, (), value, "float32")
    return value


def strides_of(tensor: Tensor) -> tuple[int, ...]:
    """In elements."""
    if hasattr(tensor, "stride"):
        return tuple(tensor.stride())
    return tuple(stride // tensor.itemsize for stride in tensor.strides)


def is_contiguous(tensor: Tensor) -> bool:
    return bool(tensor.is_contiguous() if hasattr(tensor, "is_contiguous") else tensor.flags.c_contiguous)

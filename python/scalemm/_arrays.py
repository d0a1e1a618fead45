"""The little that scalemm needs from an array framework: to allocate, to view, and to hand arrays to the library."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from math import prod
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

from scalemm._checks import round_up
from scalemm._library import Form

Tensor: TypeAlias = Any
"""A PyTorch tensor, or an array of NumPy, CuPy or JAX."""

DType: TypeAlias = Any
"""A dtype of the tensors' framework, or its name, such as "bfloat16"."""

OUTPUT_DTYPES = ("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")

ROW_PITCH = 16
"""The GPU's bulk copies read rows in place only if they start this many bytes apart."""


def spell_dtype(dtype: DType) -> str:
    """`dtype_name` without its cache, which torch.compile would warn of."""
    return dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")


dtype_name = cache(spell_dtype)


def half_dtype_of(tensor: Tensor) -> str:
    """The dtype of a result that follows its operand: float16 for float16, and bfloat16 for all else."""
    return "float16" if dtype_name(getattr(tensor, "dtype", None)) == "float16" else "bfloat16"


class New(NamedTuple):
    """Stands, among a call's arguments, for a result that is yet to be allocated."""

    shape: Sequence[int]
    dtype: DType
    pitched: bool = False
    """One-byte elements whose rows are `ROW_PITCH` apart."""
    zeroed: bool = False


class Framework(ABC):
    mutable = True
    """Whether arrays can be written, and have views that share their memory."""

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
    def move(self, tensor: Tensor, device: Any) -> Tensor: ...

    @abstractmethod
    def keep_rows(self, matrix: Tensor, start: Tensor, stop: Tensor) -> Tensor:
        """A copy with zeros in all other rows. The bounds stay on the device."""

    def autocast_dtype(self, like: Tensor) -> str | None:
        """The dtype in which the framework wants products on the device of `like`, if it wants one."""
        return None

    def autocast(self, operand: Any, dtype: str) -> Any:
        """Converts a 16-bit or 32-bit float tensor to the `autocast_dtype`, and returns anything else as it is."""
        return operand

    def needs_gradient(self, x: Any, bias: Any) -> bool:
        return False

    def shortcut(self, *args: Any) -> Tensor | None:
        """The result of a product that the framework has a quicker way to, or else None."""
        return None

    def layer_shortcut(self, *args: Any) -> Tensor | None:
        """The same for a layer of experts."""
        return None

    def has_values(self, tensor: Tensor) -> bool:
        """False for a tensor that has no memory, or is being traced."""
        return True

    def is_capturing(self, like: Tensor) -> bool:
        """Whether work on the device of `like` is going into a CUDA graph."""
        return False

    @abstractmethod
    def wait(self, like: Tensor) -> None:
        """Returns once the work that was queued for the device of `like` is done."""

    @abstractmethod
    def call(self, form: Form, like: Tensor, args: Sequence[Any], written: Sequence[int] = ()) -> list[Any]:
        """Runs a form, and returns `args` with each `New` replaced by its result, on the device of `like`.

        `written` has the index of each argument that is the caller's own output.
        """

    @abstractmethod
    def multiply(self, form: Form, out: Tensor | None, shape: Sequence[int], dtype: str, args: Sequence[Any]) -> Tensor:
        """Runs a product into `out` or, if that is None, a new array of `shape` and `dtype`. `args` start with A."""

    def allocate(self, like: Tensor, new: New) -> Tensor:
        shape, dtype, pitched, zeroed = new
        if zeroed:
            return self.full(like, shape, 0, dtype)
        if pitched and self.mutable and shape[-1] % ROW_PITCH:
            return self.empty(like, (*shape[:-1], round_up(shape[-1], ROW_PITCH)), dtype)[..., : shape[-1]]
        return self.empty(like, shape, dtype)


# A framework's module and its type of array, then our module and class for it.
_KINDS = (
    ("torch", "Tensor", "scalemm._torch", "Torch"),
    ("numpy", "ndarray", "scalemm._dlpack", "NumPy"),
    ("cupy", "ndarray", "scalemm._dlpack", "CuPy"),
    ("jax", "Array", "scalemm._dlpack", "Jax"),
)
_frameworks: dict[type, Framework] = {}
known_framework = _frameworks.get
"""That of a class of array that has been met before, or else None."""


def framework_of(tensor: Tensor, name: str) -> Framework:
    known = _frameworks.get(type(tensor))
    if known is not None:
        return known
    for module, array_type, our_module, our_class in _KINDS:
        # The type is missing while another thread is still importing its module.
        if isinstance(tensor, getattr(sys.modules.get(module), array_type, ())):
            return _frameworks.setdefault(type(tensor), getattr(import_module(our_module), our_class)())
    raise ValueError(f"{name} is a {type(tensor).__name__} but must be a PyTorch tensor or a NumPy, CuPy or JAX array")


def as_tensor(value: Tensor | float | None, like: Tensor) -> Tensor | None:
    """Puts a plain number on the device of `like`, at the cost of a launch. Anything else is returned as it is."""
    if value is not None and type(value) not in _frameworks and isinstance(value, Real):
        return framework_of(like, "the first operand").full(like, (), float(value), "float32")
    return value


def strides_of(tensor: Tensor) -> tuple[int, ...]:
    """In elements. An array that tells of none is contiguous."""
    if hasattr(tensor, "stride"):
        return tuple(tensor.stride())
    if hasattr(tensor, "strides"):
        return tuple(stride // tensor.itemsize for stride in tensor.strides)
    return tuple(prod(tensor.shape[axis + 1 :]) for axis in range(tensor.ndim))


def is_contiguous(tensor: Tensor) -> bool:
    if hasattr(tensor, "is_contiguous"):
        return bool(tensor.is_contiguous())
    return not hasattr(tensor, "flags") or bool(tensor.flags.c_contiguous)

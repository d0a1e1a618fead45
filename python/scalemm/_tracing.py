"""Shows a call to PyTorch as a whole: to the profiler by its name, and to torch.compile without its bytecode.

Under torch.compile the call runs as plain Python on fake tensors, where it reaches the operators of `scalemm.ops`. So
eager and compiled calls share one body, and a compiled model gains no guards on the caches and tables of this package.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from sys import _getframe, modules
from typing import Any, ClassVar, ParamSpec, TypeVar

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

BODIES: dict[str, Callable[..., Any]] = {}
"""A graph cannot hold a function as an argument, so it holds a key of this table."""

COMPOSITES: dict[str, type[Composite]] = {}
"""Nor can it hold an object, so it holds a key of this table and the object's fields."""


class Composite:
    """A dataclass of tensors and settings that a `traceable` function may take."""

    __match_args__: ClassVar[tuple[str, ...]]
    _key: ClassVar[str]

    def __init_subclass__(cls) -> None:
        cls._key = f"scalemm.{cls.__name__}"
        COMPOSITES[cls._key] = cls

    def _flatten(self) -> tuple[Any, ...]:
        return self._key, *[getattr(self, name) for name in self.__match_args__]


def _has_dynamo() -> bool:
    return "torch._dynamo" in modules


# As by torch.compiler.assume_constant_result. Dynamo would walk all of sys.modules, and fail if that imported another.
_has_dynamo._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_compiling() -> bool:
    """Whether torch.compile is reading the caller's bytecode."""
    if not _has_dynamo():
        return False
    import torch

    return torch.compiler.is_dynamo_compiling()


def is_called_from(module: str, function: str | None = None) -> bool:
    """For the few steps of PyTorch that an object must know of, and that give it no other sign."""
    frame: Any = _getframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == module and function in (None, frame.f_code.co_name):
            return True
        frame = frame.f_back
    return False


def _profiled(title: str, body: Callable[..., _Result], args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Result:
    torch, inputs = modules["torch"], []
    for arg in (*args, *kwargs.values()):
        parts = arg._flatten() if isinstance(arg, Composite) else arg if type(arg) is tuple else (arg,)
        inputs += [part for part in parts if isinstance(part, torch.Tensor)]
    with torch._C._profiler._RecordFunctionFast(title, inputs):
        return body(*args, **kwargs)


def traceable(
    body: Callable[_Parameters, _Result], settings: Callable[[], tuple[int, ...]] = tuple, title: str = ""
) -> Callable[_Parameters, _Result]:
    """Marks a function that returns tensors or None.

    `settings` gives the global values that it depends on, and `title` its name in a profile if that is not its own.
    """
    name, title = f"{body.__module__}.{body.__name__}", f"scalemm::{title or body.__name__.lstrip('_')}"
    BODIES[name] = body

    @wraps(body)
    def function(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        if is_compiling():
            # torch.compile really runs an import, which registers the operators in time for their first use.
            from scalemm.ops import record

            result: _Result = record(name, settings(), args, kwargs)
            return result
        if getattr(modules.get("torch.autograd.profiler"), "_is_profiler_enabled", False):
            return _profiled(title, body, args, kwargs)
        return body(*args, **kwargs)

    return function

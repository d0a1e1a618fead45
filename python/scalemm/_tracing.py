"""Lets torch.compile take a call whole, without reading its bytecode.

The call then runs as plain Python on fake tensors, where it reaches the operators of `scalemm.ops`. So eager and
compiled calls share one body, and a compiled model gains no guards on the caches and tables of this package.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from sys import modules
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


def traceable(
    body: Callable[_Parameters, _Result], settings: Callable[[], tuple[int, ...]] = tuple
) -> Callable[_Parameters, _Result]:
    """Marks a function that returns tensors or None. `settings` gives the global values that it depends on."""
    name = f"{body.__module__}.{body.__name__}"
    BODIES[name] = body

    @wraps(body)
    def function(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        if "torch._dynamo" in modules and modules["torch"].compiler.is_dynamo_compiling():
            # torch.compile really runs an import, which registers the operators in time for their first use.
            from scalemm.ops import record

            result: _Result = record(name, settings(), args, kwargs)
            return result
        return body(*args, **kwargs)

    return function

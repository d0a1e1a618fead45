"""What chooses among DeepGEMM's tests."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any

__all__ = ["get_arch_major", "ignore_env", "test_filter"]

_Test = Callable[..., None]


def get_arch_major() -> int:
    """The major compute capability of the current GPU. Without one it is 9, since scales are used as on Hopper."""
    cuda = import_module("torch").cuda
    return int(cuda.get_device_capability()[0]) if cuda.is_available() else 9


def test_filter(condition: Callable[[], bool]) -> Callable[[_Test], _Test]:
    """A decorator that runs a test only if `condition()` holds."""
    return lambda test: wraps(test)(lambda *args, **kwargs: test(*args, **kwargs) if condition() else None)


vars(test_filter)["__test__"] = False  # Or else pytest would collect it wherever it is imported.


def ignore_env(name: str, condition: Callable[[], bool]) -> Callable[[_Test], _Test]:
    """A decorator that hides an environment variable from a test if `condition()` holds."""

    def run(test: _Test, *args: Any, **kwargs: Any) -> None:
        hidden = {name: os.environ.pop(name)} if name in os.environ and condition() else {}
        try:
            test(*args, **kwargs)
        finally:
            os.environ.update(hidden)

    return lambda test: wraps(test)(lambda *args, **kwargs: run(test, *args, **kwargs))

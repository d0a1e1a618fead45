"""Finds and loads libscalemm_ffi, and binds forms to its entry points. Nothing is loaded before the first call."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cache, cached_property
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

_FILE_NAME = "libscalemm_ffi.so"

# tvm_ffi imports ml_dtypes where that is installed, which can take most of a second. Unlike tvm_ffi it does not start
# CUDA, so that wait can be part of importing and need not delay the first call.
with suppress(ImportError):
    import_module("ml_dtypes")


def library_path() -> Path:
    """The library's file: in SCALEMM_LIBRARY_DIR if that is set, else beside the package or in a checkout's build/."""
    package = Path(__file__).resolve().parent
    chosen = os.environ.get("SCALEMM_LIBRARY_DIR")
    folders = [Path(chosen)] if chosen else [package, package.parent.parent / "build"]
    for folder in folders:
        if (folder / _FILE_NAME).is_file():
            return folder / _FILE_NAME
    raise ImportError(
        f"{_FILE_NAME} is not in {' or '.join(map(str, folders))}: "
        "build it with `make`, or set SCALEMM_LIBRARY_DIR to the folder that holds it"
    )


def load_module(path: Path) -> Any:
    # Imported late, because it imports PyTorch and starts CUDA.
    tvm_ffi = import_module("tvm_ffi")
    tvm_ffi.register_error(NotImplementedError)  # A kind that it does not know would arrive as RuntimeError.
    return tvm_ffi.load_module(str(path))


@cache
def library() -> Any:
    return load_module(library_path())


def _settings(form: Any, prefix: str = "") -> Iterator[str]:
    for field in fields(form):
        value = getattr(form, field.name)
        if is_dataclass(value):
            yield from _settings(value, f"{prefix}{field.name}.")
        elif value:
            yield f"{prefix}{field.name}={value if isinstance(value, str) else int(value)}"


def parse_form(text: str) -> dict[str, int | str]:
    pairs = (setting.split("=") for setting in text.split(","))
    return {name: int(value) if value.isdigit() else value for name, value in pairs}


@cache
def bind(entry: str, text: str) -> Callable[..., None]:
    """The library's entry point of that name, bound to the form whose `text` is given."""
    bound: Callable[..., None] = library()[f"bind_{entry}"](*chain.from_iterable(parse_form(text).items()))
    return bound


class Form:
    """A dataclass of all that a call fixes ahead of its tensors."""

    entry: ClassVar[str]
    takes_parameters: ClassVar[bool] = True
    """Whether a tensor may be a parameter that requires grad. To convert a weight is no step of a backward pass."""
    is_work: ClassVar[bool] = True
    """Whether a call is a step that a tracer or a dispatch mode should see."""
    out_name: str = "out"

    @cached_property
    def text(self) -> str:
        """Each setting that is not zero, as name=value."""
        return ",".join(_settings(self))

    @cached_property
    def function(self) -> Callable[..., None]:
        return bind(self.entry, self.text)


class Question(Form):
    """Frameworks drop what the library returns, so this keeps it."""

    is_work = False

    def __init__(self, ask: Callable[..., Any]) -> None:
        self._ask, self.answer = ask, 0

    def function(self, *args: Any) -> None:
        self.answer = int(self._ask(*args))

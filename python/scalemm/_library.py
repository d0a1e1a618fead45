"""Finds and loads libscalemm_ffi. Nothing is loaded before the first call."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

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

"""Stands in for `flashinfer.cute_dsl.utils`."""

from importlib import import_module
from typing import Any

from scalemm._checks import choose
from scalemm.peers._flashinfer.masked import CUTLASS_NAMES

__all__ = ["get_cutlass_dtype", "is_cute_dsl_arch_supported", "is_cute_dsl_available"]


def get_cutlass_dtype(dtype: str) -> Any:
    """CuTe's class for a dtype's name, or the name itself where CuTe is not installed. scalemm takes either."""
    name = choose("dtype", dtype, CUTLASS_NAMES)
    try:
        return getattr(import_module("cutlass"), name, dtype)
    except ImportError:
        return dtype


def is_cute_dsl_arch_supported(major: int, minor: int, native_only: bool = False) -> bool:
    """True, because the calls that callers guard with it always work."""
    return True


def is_cute_dsl_available() -> bool:
    """True, because the calls that callers guard with it always work."""
    return True

"""Stands in for `flashinfer.cute_dsl.utils`."""

from scalemm._checks import check_choice
from scalemm._forms import TYPE_NAMES

__all__ = ["get_cutlass_dtype", "is_cute_dsl_available"]


def get_cutlass_dtype(dtype: str) -> str:
    """Checks a dtype's name and returns it, since scalemm takes names wherever FlashInfer takes CuTe types."""
    check_choice("dtype", dtype, TYPE_NAMES.values())
    return dtype


def is_cute_dsl_available() -> bool:
    """True, because the calls that callers guard with it always work."""
    return True

"""Stands in for `flashinfer.autotuner`."""

from collections.abc import Iterator
from contextlib import contextmanager

__all__ = ["autotune"]


@contextmanager
def autotune(tune_mode: bool = True, *hints: object, **named_hints: object) -> Iterator[None]:
    """FlashInfer's block within which kernels are timed. Here a cost model chooses them, and no cache is written."""
    yield

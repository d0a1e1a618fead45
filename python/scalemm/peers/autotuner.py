"""Stands in for `flashinfer.autotuner`."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def autotune(tune_mode: bool = True) -> Iterator[None]:
    """FlashInfer's block within which kernels are timed. Here a cost model chooses them, so it is only a hint."""
    yield

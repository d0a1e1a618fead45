"""Settings that hold for the calls of one thread, and ways to see which kernels those calls use."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from scalemm._checks import check_count
from scalemm._formats import format_name
from scalemm._library import library


class Plan(NamedTuple):
    """How one GEMM is carried out."""

    kernel: str
    text: str
    """Each step on a line, with its launch settings."""
    launches: int
    """GPU kernels queued, pre-passes included; 0 on the CPU."""
    workspace_bytes: int
    shape: tuple[int, int, int]
    """M, N and K. M counts the rows that A holds, and N the columns before any gate."""
    groups: int
    formats: tuple[str, str, str]
    """Of A after any cast, of B and of the result: a name in `FORMATS`, a dtype, or a dtype and its scales."""


class Kernel(NamedTuple):
    name: str
    device: str
    """Either "cpu" or "cuda"."""
    tile: tuple[int, int, int]
    """The M, N and K that one step covers."""


class _Settings(NamedTuple):
    sm_count: int = 0
    batch_invariant: bool = False
    kernel: str = ""
    dry_run: bool = False
    logs: tuple[list[Plan], ...] = ()


class _Thread(threading.local):
    settings = _Settings()


_thread = _Thread()


def _record(kernel: str, text: str, launches: int, workspace_bytes: int, *facts: int) -> None:
    m, n, k, groups = facts[:4]
    a, b, out = (format_name(*facts[start : start + 4]) for start in (4, 8, 12))
    plan = Plan(str(kernel), str(text).rstrip(), launches, workspace_bytes, (m, n, k), groups, (a, b, out))
    for log in _thread.settings.logs:
        log.append(plan)


def _install(settings: _Settings) -> None:
    library().set_options(*settings[:-1], _record if settings.logs else None)
    _thread.settings = settings


@contextmanager
def _using(settings: _Settings) -> Iterator[None]:
    outer = _thread.settings
    _install(settings)
    try:
        yield
    finally:
        _install(outer)


@contextmanager
def options(sm_count: int | None = None, batch_invariant: bool = False, kernel: str | None = None) -> Iterator[None]:
    """Applies to this thread's calls within the block. What is left at its default keeps an outer block's value.

    Args:
        sm_count: The most SMs, or CPU threads, that a call may use.
        batch_invariant: Give each row the same bits whatever other rows come with it.
        kernel: Force a GEMM kernel: a name from `kernels()`, or the start of several. A call that it cannot do raises
            NotImplementedError.
    """
    if sm_count is not None:
        check_count("sm_count", sm_count)
    outer = _thread.settings
    inner = outer._replace(
        sm_count=int(sm_count or outer.sm_count),
        batch_invariant=bool(batch_invariant) or outer.batch_invariant,
        kernel=outer.kernel if kernel is None else kernel,
    )
    with _using(inner):
        yield


@contextmanager
def explain(*, dry_run: bool = False) -> Iterator[list[Plan]]:
    """Yields a list that gains the plan of each GEMM that this thread calls within the block.

    With `dry_run`, GEMMs are checked and planned but not run, so their outputs are not written.
    """
    log: list[Plan] = []
    outer = _thread.settings
    with _using(outer._replace(dry_run=dry_run or outer.dry_run, logs=(*outer.logs, log))):
        yield log


def kernels() -> list[Kernel]:
    """Every GEMM kernel of this build."""
    found: list[Kernel] = []
    library().list_kernels(
        lambda name, on_gpu, m, n, k: found.append(Kernel(str(name), "cuda" if on_gpu else "cpu", (m, n, k)))
    )
    return found

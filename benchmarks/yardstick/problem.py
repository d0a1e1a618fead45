"""One case of a suite: its exact result, and the way each contestant is called on it.

A contestant's name says what it is. "scalemm" is ours, and "scalemm:..." the same call under other options. "peer:..."
computes the same result from the same operands. "ref:..." does different or less work, and is not checked.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

Run = Callable[..., torch.Tensor]
Selector = Callable[[torch.Tensor], torch.Tensor]
Prepared = tuple[Run, tuple[Any, ...]]  # A call, and the inputs that timing copies to keep them out of L2.


class Contestant(NamedTuple):
    prepare: Callable[[], Prepared]  # Untimed. It is called only if the contestant is to run.
    valid: Selector = lambda out: out  # Picks the rows of the output that hold results.
    compiled: bool = False  # Runs under torch.compile, which is slow to build.


@dataclass
class Problem:
    flops: float
    input_bytes: float
    output_bytes: float
    expected: torch.Tensor  # FP64, the valid rows only.
    tolerance: float = 2e-3  # On |out - expected| / |expected|.
    contestants: dict[str, Contestant] = field(default_factory=dict)

    def add(self, name: str, run: Run, *args: Any, **traits: Any) -> None:
        self.contestants[name] = Contestant(lambda: (run, args), **traits)

    def add_layer(self, name: str, load: Callable[[], Prepared], x: torch.Tensor) -> None:
        """One that first prepares its weights, as an engine does when it loads a model. `x` comes before them."""

        def prepare() -> Prepared:
            run, state = load()
            return run, (x, *state)

        self.contestants[name] = Contestant(prepare)

    def error(self, out: torch.Tensor) -> float:
        error = float((out.double() - self.expected).norm() / self.expected.norm())
        return math.inf if math.isnan(error) else error


def into(out: torch.Tensor, call: Callable[..., object]) -> Run:
    """Wraps a call that fills `out` so that it returns it."""

    def run(*args: Any) -> torch.Tensor:
        call(*args)
        return out

    return run


def valid_rows(rows: list[int]) -> Selector:
    return lambda out: torch.cat([group[:count] for group, count in zip(out, rows, strict=True)])

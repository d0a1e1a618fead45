"""Chooses a problem's contestants, then checks and times them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

import scalemm

from .operands import DEVICE
from .problem import Contestant, Problem
from .timing import Replay, race

OPTION_PARSERS = {"kernel": str, "sm_count": int, "batch_invariant": lambda text: bool(int(text))}


class Measurement(NamedTuple):
    microseconds: float
    error: float | None  # None for a point of reference.


def parse_options(text: str) -> dict[str, Any]:
    """The arguments of `scalemm.options`, from words such as "kernel=portable batch_invariant=1"."""
    options = {}
    for word in text.split():
        name, _, value = word.partition("=")
        if name not in OPTION_PARSERS or not value:
            raise ValueError(f"{word!r} is not NAME=VALUE with a name among {', '.join(OPTION_PARSERS)}")
        options[name] = OPTION_PARSERS[name](value)
    return options


def under_options(contestant: Contestant, options: dict[str, Any]) -> Contestant:
    def run(*args: Any) -> torch.Tensor:
        with scalemm.options(**options):
            return contestant.run(*args)

    return contestant._replace(run=run)


def our_contestants(problem: Problem, variants: Sequence[str] = ()) -> dict[str, Contestant]:
    ours = problem.contestants["scalemm"]
    return {"scalemm": ours} | {f"scalemm:{text}": under_options(ours, parse_options(text)) for text in variants}


def other_contestants(problem: Problem, with_compiled: bool) -> dict[str, Contestant]:
    from .memory_floor import read_all  # Triton is slow to import, and a run without peers needs none of it.

    others = {}
    for name, contestant in problem.contestants.items():
        if name != "scalemm" and not contestant.compiled:
            others[name] = contestant
        elif contestant.compiled and with_compiled:
            torch.compiler.reset()
            others[name] = contestant._replace(run=torch.compile(contestant.run, dynamic=False))
    count = int(problem.input_bytes + problem.output_bytes) // 4
    words = torch.randint(1 << 30, (count,), dtype=torch.int32, device=DEVICE)
    return others | {"ref:read-only": Contestant(read_all, (words,), cold_bytes=words.nbytes)}


def measure(problem: Problem, contestants: dict[str, Contestant]) -> dict[str, Measurement]:
    """A result for each of ours, and each other that runs. An error is the worse of an eager call's and the graph's."""
    replays, errors = {}, {}
    for name, contestant in contestants.items():
        try:
            if not name.startswith("ref:"):
                errors[name] = problem.error(contestant.valid(contestant.run(*contestant.args)))
            replays[name] = Replay(contestant.run, contestant.args, contestant.cold_bytes or problem.input_bytes)
        except ModuleNotFoundError:  # A peer that is not installed is taken from the record.
            continue
        except Exception as failure:  # One contestant's refusal must not end the run.
            print(f"  {name} did not run: {str(failure).strip()[:150]!r}", flush=True)
    times = race(replays)
    for name in errors.keys() & replays.keys():
        errors[name] = max(errors[name], problem.error(contestants[name].valid(replays[name].replayed_output())))
    failed = {name: Measurement(math.nan, math.inf) for name in contestants if name.startswith("scalemm")}
    return failed | {name: Measurement(microseconds, errors.get(name)) for name, microseconds in times.items()}

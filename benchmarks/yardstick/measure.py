"""Chooses a problem's contestants, then checks and times them."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

import scalemm
from scalemm._replay import Replay, cold_copies, race

from .operands import DEVICE
from .problem import Contestant, Prepared, Problem

OPTION_PARSERS = {"kernel": str, "sm_count": int, "batch_invariant": lambda text: bool(int(text))}


class Measurement(NamedTuple):
    microseconds: float
    error: float | None  # None for a point of reference.


@cache
def say_once(text: str) -> None:
    print(text, flush=True)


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
    def prepare() -> Prepared:
        run, args = contestant.prepare()
        return scalemm.options(**options)(run), args

    return contestant._replace(prepare=prepare)


def our_contestants(problem: Problem, variants: Sequence[str] = ()) -> dict[str, Contestant]:
    ours = problem.contestants["scalemm"]
    return {"scalemm": ours} | {f"scalemm:{text}": under_options(ours, parse_options(text)) for text in variants}


def other_contestants(problem: Problem, with_compiled: bool) -> dict[str, Contestant]:
    others = problem.contestants.items()
    return {name: each for name, each in others if name != "scalemm" and (with_compiled or not each.compiled)}


def read_only_microseconds(problem: Problem) -> float:
    from .memory_floor import read_all  # Triton is slow to import, and a run without peers needs none of it.

    count = int(problem.input_bytes + problem.output_bytes) // 4
    words = torch.randint(1 << 30, (count,), dtype=torch.int32, device=DEVICE)
    return race({"": Replay(read_all, cold_copies((words,), words.nbytes, DEVICE), DEVICE)})[""]


def measure(problem: Problem, contestants: dict[str, Contestant]) -> dict[str, Measurement]:
    """A result for each of ours, and each other that runs. An error is the worse of an eager call's and the graph's."""
    replays, errors = {}, {}
    for name, contestant in contestants.items():
        try:
            run, args = contestant.prepare()
            if contestant.compiled:
                torch.compiler.reset()
                run = torch.compile(run, dynamic=False)
            if not name.startswith("ref:"):
                errors[name] = problem.error(contestant.valid(run(*args)))
            replays[name] = Replay(run, cold_copies(args, problem.input_bytes, DEVICE), DEVICE)
        except Exception as failure:  # One contestant's refusal must not end the run.
            say_once(f"  {name} did not run: {str(failure).strip()[:150]!r}")
    times = race(replays)
    for name in errors.keys() & replays.keys():
        errors[name] = max(errors[name], problem.error(contestants[name].valid(replays[name].replayed_output())))
    failed = {name: Measurement(math.nan, math.inf) for name in contestants if name.startswith("scalemm")}
    return failed | {name: Measurement(microseconds, errors.get(name)) for name, microseconds in times.items()}

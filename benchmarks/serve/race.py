"""Starts the engines side by side, and then measures them one at a time."""

import csv
import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from multiprocessing.connection import Connection, wait
from pathlib import Path

from . import deepgemm
from .cases import Load
from .engine import answer
from .processes import end, quickest_context, receive, say
from .results import COLUMNS

COMPILERS = 8
ROUNDS = 5

Contestant = tuple[str, str]  # The model and the engine.


def _started(pipes: dict[Contestant, Connection], seconds: float) -> dict[Contestant, dict]:
    """The facts of each engine that is ready in time."""
    waiting, facts, deadline = {pipe: key for key, pipe in pipes.items()}, {}, time.monotonic() + seconds
    while waiting and (ready := wait(list(waiting), max(deadline - time.monotonic(), 0))):
        for pipe in ready:
            key = waiting.pop(pipe)
            facts[key] = receive(pipe)
            say(f"{', '.join(key)}: {facts[key] or 'FAILED to start'}")
    for key in waiting.values():
        say(f"{', '.join(key)}: NOT READY after {seconds:g} s")
    return {key: facts[key] for key in pipes if facts.get(key)}


def _ask_each(pipes: dict[Contestant, Connection], model: str, method: str, loads: dict[str, Load]) -> Iterator[tuple]:
    """An engine that fails leaves `pipes`."""
    for key, pipe in [(key, pipe) for key, pipe in pipes.items() if key[0] == model]:
        for name, load in loads.items():
            pipe.send((method, load))
            if (result := receive(pipe)) is None:
                say(f"{', '.join(key)}: FAILED to {method} {name}")
                del pipes[key]
                break
            yield key, name, result


def _take_turns(pipes: dict[Contestant, Connection], model: str, loads: dict[str, Load]) -> Iterator[tuple]:
    """Many steps wait for the host, so a slow spell of the machine must not fall on one engine alone."""
    for name, load in loads.items():
        times = defaultdict(list)
        for _ in range(ROUNDS):
            for (_, engine), _, ms in _ask_each(pipes, model, "time", {name: load}):
                times[engine].append(ms)
        yield from ((engine, name, statistics.median(each)) for engine, each in times.items() if len(each) == ROUNDS)


def race(
    models: dict[str, dict],
    engines: Sequence[str],
    loads: dict[str, Load],
    settings: dict,
    results: Path,
    profiles: Path | None,
    seconds: float,
) -> bool:
    """Whether every engine gave all that was asked. Each row is written as it comes, and so outlasts a time-out."""
    with ExitStack() as stack:
        table = csv.DictWriter(stack.enter_context(results.open("w", buffering=1, newline="")), COLUMNS)
        table.writeheader()
        notes = profiles and stack.enter_context(profiles.open("w", buffering=1))
        context, pipes, processes = quickest_context(), {}, {}

        def start(key: object, target: object, *arguments: object) -> None:
            processes[key] = context.Process(target=target, args=arguments, daemon=True)
            processes[key].start()
            stack.callback(end, processes[key])

        shapes = deepgemm.shapes(list(models.values()), list(loads.values())) if "stock" in engines else []
        for index in range(min(COMPILERS, len(shapes))):
            start(index, deepgemm.compile_kernels, shapes[index::COMPILERS])
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for model, config in models.items():
            (scratch / model).mkdir()
            (scratch / model / "config.json").write_text(json.dumps(config))
            for engine in engines:
                pipes[model, engine], theirs = context.Pipe()
                pipes[model, engine].send(("warm_up", list(loads.values())))
                start((model, engine), answer, theirs, scratch / model, engine, settings)
                theirs.close()

        facts = _started(pipes, seconds)
        for key in processes.keys() - facts.keys():  # Nothing else may run beside the timing.
            end(processes[key])
        pipes = {key: pipes[key] for key in facts}
        for model in models:
            for engine, load, ms in _take_turns(pipes, model, loads):
                row = {"model": model, "load": load, "engine": engine, "ms": f"{ms:.3f}"}
                table.writerow(row | facts[model, engine])
                say(f"{model}, {engine}, {load}: {ms:.3f} ms")
        # Last, as a process launches more slowly once it has been profiled.
        for model in models if notes else ():
            for key, load, text in _ask_each(pipes, model, "profile", loads):
                print(f"## {', '.join(key)}, {load}\n{text}\n", file=notes)
        return len(pipes) == len(models) * len(engines)

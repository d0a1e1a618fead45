"""Times how soon vLLM answers from a checkpoint, on its own kernels and on scalemm's. See benchmarks/README.md."""

import argparse
import csv
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib import import_module
from multiprocessing.context import BaseContext
from pathlib import Path
from statistics import median

from .cases import ENGINES, MODELS, Load
from .engine import ENVIRONMENT, SETTINGS, answer
from .processes import end, quickest_context, receive, say

COLUMNS = ("device", "vllm", "model", "engine", "round", "seconds", "weights_gib")
FIRST_REQUEST = Load(requests=1, prompt=8, steps=2)
START_SECONDS = 900


def _write(config: dict, folder: Path) -> None:
    """For a process of its own. Ours could not fork after using CUDA, and must leave scalemm's import to be timed."""
    import_module(".checkpoints", __package__).write(config, folder)


def _start(context: BaseContext, folder: Path, engine: str, settings: dict) -> dict[str, str]:
    ours, theirs = context.Pipe()
    ours.send(("first_answer", FIRST_REQUEST))
    process = context.Process(target=answer, args=(theirs, folder, engine, settings | {"load_format": "auto"}))
    process.start()
    try:
        theirs.close()
        facts = receive(ours, START_SECONDS)
    finally:
        end(process)
    if facts is None:
        raise SystemExit(f"{folder.name}, {engine}: FAILED to start")
    return facts


def starts(models: dict[str, dict], engines: Sequence[str], rounds: int, settings: dict) -> Iterator[dict]:
    """One engine runs at a time. Round 0 fills the caches of whatever an engine compiles."""
    context = quickest_context()
    for model, config in models.items():
        with tempfile.TemporaryDirectory() as scratch:
            (folder := Path(scratch, model)).mkdir()
            writer = context.Process(target=_write, args=(config, folder))
            writer.start()
            writer.join()
            if writer.exitcode:
                raise SystemExit(f"{model}: FAILED to write its checkpoint")
            for turn in range(rounds + 1):
                for engine in engines[:: -1 if turn % 2 else 1]:
                    facts = _start(context, folder, engine, settings)
                    say(f"{model}, {engine}, round {turn}: {facts['seconds']} s")
                    yield facts | {"model": model, "engine": engine, "round": turn}


def table(rows: Sequence[dict]) -> str:
    seconds = defaultdict(lambda: defaultdict(list))
    for row in rows:
        if row["round"]:
            seconds[row["model"]][row["engine"]].append(float(row["seconds"]))
    engines = list(dict.fromkeys(row["engine"] for row in rows))
    lines = [f"| model | {' | '.join(engines)} |", "|---" * (len(engines) + 1) + "|"]
    for model, times in seconds.items():
        cells = (f"{median(each):.1f} s ({min(each):.1f} to {max(each):.1f})" for each in map(times.get, engines))
        lines.append(f"| `{model}` | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serve.starts", description=__doc__)
    parser.add_argument("models", nargs="*", help=f"by default all: {', '.join(MODELS)}")
    parser.add_argument("--rounds", type=int, default=3, help="after one that is not counted")
    parser.add_argument("--compile", action="store_true", help="with vLLM's default compilation")
    parser.add_argument("--csv", type=Path, default=Path("starts.csv"))
    options = parser.parse_args()
    if unknown := set(options.models) - MODELS.keys():
        parser.error(f"there is no model {min(unknown)}: choose from {', '.join(MODELS)}")
    if options.rounds < 1:
        parser.error(f"--rounds is {options.rounds} but must be at least 1")
    os.environ.update(ENVIRONMENT)
    settings, rows = dict(SETTINGS), []
    if options.compile:
        sizes = SETTINGS["compilation_config"]["cudagraph_capture_sizes"]
        settings["compilation_config"] = {"cudagraph_capture_sizes": sizes}
    with options.csv.open("w", buffering=1, newline="") as file:
        results = csv.DictWriter(file, COLUMNS)
        results.writeheader()
        for row in starts({name: MODELS[name] for name in options.models or MODELS}, ENGINES, options.rounds, settings):
            results.writerow(row)
            rows.append(row)
    say(f"done, with vLLM {rows[0]['vllm']} on {rows[0]['device']}\n\n{table(rows)}")


if __name__ == "__main__":
    main()

"""Shows what each format would gain on a model's layers, on this machine.

It needs the model's config alone. Each distinct linear and expert layer of one rank is
checked and timed on random weights, beside PyTorch's bf16.

example:
  scalemm compare Qwen/Qwen3-30B-A3B --tp 2 --tokens 1 16 2048 --formats nvfp4 fp8_128x128 --csv layers.csv
"""

from __future__ import annotations

import argparse
import errno
import os
import shutil
import warnings
from importlib import import_module
from pathlib import Path

from scalemm import FORMATS, _charts
from scalemm.cli._findings import Findings, Recipe, Trial, as_chart, as_csv, as_text
from scalemm.cli._model import CONFIG, add_model_argument, chosen_device, find_model, read_config

# What published checkpoints in these formats quantise their inputs to. Other formats take bf16 inputs.
USUAL_INPUTS = {name: name for name in ("fp8", "fp8_row", "fp8_1x128", "int8_row")} | {"fp8_128x128": "fp8_1x128"}


def count(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 2**31):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 2^31 - 1")
    return int(text)


def recipe(text: str) -> Recipe:
    format, has_inputs, inputs = text.partition(":")
    input_format = (None if inputs in ("bf16", "bfloat16") else inputs) if has_inputs else USUAL_INPUTS.get(format)
    for name in (format, input_format):
        if name is not None and name not in FORMATS:
            raise argparse.ArgumentTypeError(f"{name!r} is not a format; choose from {', '.join(FORMATS)}")
    return Recipe(format, input_format)


def chart_path(text: str) -> Path:
    if Path(text).suffix[1:].lower() not in _charts.FORMATS:
        raise argparse.ArgumentTypeError(f"{text!r} must end in .{', .'.join(_charts.FORMATS)}")
    return Path(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("--tp", type=count, default=1, metavar="N", help="the ranks of tensor parallelism (1)")
    parser.add_argument(
        "--tokens", type=count, nargs="+", default=[1, 16, 128, 2048], metavar="N", help="in a step (1 16 128 2048)"
    )
    parser.add_argument(
        "--formats",
        type=recipe,
        nargs="+",
        default=[recipe("nvfp4"), recipe("fp8_128x128")],
        metavar="F",
        help=f"WEIGHTS or WEIGHTS:INPUTS, from {', '.join(FORMATS)}; INPUTS may be bf16 (nvfp4 fp8_128x128)",
    )
    parser.add_argument("--device", choices=("cuda", "cpu"), help="where to run (a GPU if there is one)")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="write a row for each layer, format and --tokens")
    parser.add_argument("--chart", type=chart_path, metavar="FILE", help="draw the times as .png, .svg or .pdf")


def _check_writable(path: Path, config: Path) -> None:
    """Before the timing, which a mistyped path would waste."""
    folder = path.resolve().parent
    if path.is_dir():
        raise ValueError(f"cannot write {path}: it is a folder")
    if path.exists() and path.samefile(config):
        raise ValueError(f"cannot write {path}: it is the model's config")
    if not os.access(path if path.exists() else folder, os.W_OK):
        raise ValueError(f"cannot write {path}: {os.strerror(errno.EACCES if folder.is_dir() else errno.ENOENT)}")


def _write(path: Path, content: bytes) -> None:
    """An old file is replaced only by a whole new one."""
    target = path.resolve()
    draft = target.with_name(f".scalemm-{os.getpid()}.tmp")
    try:
        if path.exists() and not path.is_file():  # A pipe or a device.
            path.write_bytes(content)
            return
        try:
            draft.write_bytes(content)
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from None


def _find(args: argparse.Namespace, folder: Path) -> Findings:
    import torch
    from tqdm.auto import tqdm

    from scalemm.cli._rank import empty_model, rank_of
    from scalemm.cli._trials import check_memory, measure_limits, run_trials

    device = chosen_device(args.device)
    with warnings.catch_warnings(record=True) as notes:
        rank = rank_of(empty_model(read_config(folder)), args.tp)
    for note in notes:  # They name the layers that scalemm cannot replace, which are not timed.
        print(f"Note: {note.message}")
    recipes, counts = list(dict.fromkeys(args.formats)), sorted(set(args.tokens))
    check_memory(rank.layers, len(recipes), counts[-1], device)
    limits = measure_limits(device)
    trials: list[Trial] = []
    with tqdm(total=len(rank.layers) * len(counts), desc="Timing", unit="case", leave=False, disable=None) as progress:
        for layer in rank.layers:
            for some in run_trials(layer, recipes, counts, device):
                trials += some
                progress.update()
    name = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    return Findings(args.model, name, args.tp, limits.raised_to(trials), 2 * rank.other_parameters, trials)


def run(args: argparse.Namespace) -> None:
    folder = find_model(args.model, only=[CONFIG])
    for path in filter(None, (args.csv, args.chart)):
        _check_writable(path, folder / CONFIG)
    if args.chart:
        import_module("matplotlib")
    findings = _find(args, folder)
    print(as_text(findings), flush=True)
    if args.csv:
        _write(args.csv, as_csv(findings))
    if args.chart:
        _write(args.chart, as_chart(findings, args.chart.suffix[1:].lower()))
    if wrong := [trial for trial in findings.trials if not trial.is_right]:
        first = wrong[0]
        where = f"{first.layer.name} in {first.recipe} with {first.tokens} tokens, on {first.kernel}"
        raise RuntimeError(f"{len(wrong)} results are wrong, the first being {where}")

"""The `scalemm` command.

Each subcommand is a module of this package with `add_arguments(parser)` and `run(args)`. Its docstring is its help. It
imports PyTorch and transformers only once it runs, so that `--help` is quick, and it reports bad input by raising one
of `EXPECTED_ERRORS`.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

__all__: list[str] = []

COMMANDS: tuple[str, ...] = ("compare", "quantize")
# RuntimeError is how PyTorch and the library report a lack of memory or a failure of the driver.
EXPECTED_ERRORS = (ValueError, OSError, RuntimeError, MemoryError, ImportError)
FAILED, REFUSED, INTERRUPTED = 1, 2, 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(REFUSED, f"{self.prog}: {_one_line(message)} (see {self.prog} --help)\n")


def _one_line(text: str) -> str:
    """Messages quote names from files, which must neither start a line nor steer the terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in " ".join(text.split()))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="scalemm", description="Works on whole models, given as a folder or a name on the hub.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = import_module(f"scalemm.cli._{name}")
        description = module.__doc__ or ""
        command = commands.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    args = _parser().parse_args(argv)
    try:
        args.run(args)
    except KeyboardInterrupt:
        print(f"scalemm {args.command}: interrupted", file=sys.stderr)
        return INTERRUPTED
    except EXPECTED_ERRORS as error:
        advice = "; pip install 'scalemm[cli]' brings what it needs" if isinstance(error, ModuleNotFoundError) else ""
        print(f"scalemm {args.command}: {_one_line(str(error) or type(error).__name__)}{advice}", file=sys.stderr)
        return FAILED
    return 0

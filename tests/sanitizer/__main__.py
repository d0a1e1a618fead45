"""Runs small cases of every kernel under compute-sanitizer's tools, side by side, and checks their results too.

The exit status is 0 only if every call ended in time, was right, and drew no report. On Hopper, each tool but memcheck
needs the library built with SCALEMM_FOR_TOOL.
"""

import argparse
import itertools
import shlex
import shutil
import sys
import tempfile
import time
from pathlib import Path

from sanitizer import cases
from sanitizer.watching import Watched

TOOL_FLAGS = {
    # The padding keeps a read past one buffer from landing in the next.
    "memcheck": "--padding 256 --destroy-on-device-error kernel",
    "racecheck": "--racecheck-num-workers 2",
    "initcheck": "",
    "synccheck": "",
}
# Each process takes one of the connections, and there are ten by default.
COMMON_FLAGS = "--error-exitcode 1 --show-backtrace no --print-limit 1000 --max-connections 128"
FAULTS_SHOWN = 3


def parse_arguments():
    parser = argparse.ArgumentParser(prog="PYTHONPATH=tests python -m sanitizer", description=__doc__)
    parser.add_argument("--tools", nargs="+", choices=TOOL_FLAGS, default=["memcheck"])
    parser.add_argument("--kernel", default="", help="only the product kernels whose names start so")
    parser.add_argument("--layers", action="store_true", help="only layers of experts")
    parser.add_argument("--processes", type=int, default=4, help="for each tool")
    parser.add_argument("--seconds", type=float, default=600, help="when to stop the tools")
    parser.add_argument("--log", type=Path, help="a file for all that the tools print")
    parser.add_argument("--command", default="compute-sanitizer", help="the program, and any flags of your own")
    options = parser.parse_args()
    options.command = shlex.split(options.command)
    if not shutil.which(options.command[0]):
        parser.error(f"{options.command[0]} is not on the PATH")
    return options


def deal(lists, hands):
    """Shares the lists out whole. A hand has the first call of each of its lists first, in case time runs out."""
    shares = [lists[hand::hands] for hand in range(min(hands, len(lists)))]
    return [[call for turn in itertools.zip_longest(*share) for call in turn if call] for share in shares]


def summarize(tool, processes):
    """Prints the first of a tool's faults, and returns them all."""
    faults = [fault for process in processes for fault in process.faults()]
    ended = [each for process in processes for each in process.recordings[: len(process.outputs())]]
    total, kernels = sum(len(process.recordings) for process in processes), {each.kernel for each in ended} - {None}
    print(f"{tool}: {len(ended)} of {total} calls ended, on {len(kernels)} product kernels; {len(faults)} faults")
    for fault in faults[:FAULTS_SHOWN]:
        print("\n".join(f"    {line[:200]}" for line in fault.splitlines()[:8]), end="\n\n")
    return faults


def main():
    options = parse_arguments()
    lists = cases.of_layers() if options.layers else cases.for_every_tool("cuda", options.kernel)
    hands = deal(lists, options.processes)
    if not hands:
        sys.exit(f"this card runs no kernel whose name starts with {options.kernel!r}")
    start, watched = time.monotonic(), {tool: [] for tool in options.tools}
    with tempfile.TemporaryDirectory(prefix="scalemm-sanitizer-") as folder:

        def watch(tool, recordings):
            launcher = [*options.command, "--tool", tool, *f"{COMMON_FLAGS} {TOOL_FLAGS[tool]}".split()]
            watched[tool].append(Watched(launcher, recordings, "cuda", Path(folder) / f"{tool}-{len(watched[tool])}"))

        try:
            for hand, tool in itertools.product(hands, options.tools):
                watch(tool, hand)
            if "memcheck" in options.tools and not (options.kernel or options.layers):
                watch("memcheck", cases.for_memcheck("cuda"))
            for process in itertools.chain(*watched.values()):
                process.finish(start + options.seconds)
        finally:
            for process in itertools.chain(*watched.values()):
                process.finish(start)
        print(f"the tools took {time.monotonic() - start:.0f} s")
        faults = [fault for tool, processes in watched.items() for fault in summarize(tool, processes)]
        if options.log:
            logs = [f"#### {tool}\n{process.log()}" for tool, processes in watched.items() for process in processes]
            options.log.write_text("\n\n".join([*faults, *logs]))
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())

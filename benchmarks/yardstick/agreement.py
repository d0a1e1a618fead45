"""Checks that scalemm-bench and the yardstick time the same products alike. The exit status is 1 if they do not."""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from .measure import measure, our_contestants
from .suites import SUITES, Case, label

TOLERANCE = 0.10
LEAST_MICROSECONDS = 20  # Shorter cases move by more than the tolerance from one run to the next.

# A suite, one of its cases, and the command's flags for the same product, with a place for each of the case's values.
GROUPWISE = "--routine gemm_fp8_nt_groupwise --m {} --n {} --k {} --scale_major_mode"
CASES: list[tuple[str, Case, str]] = [
    ("dense-decode", (16, 7168, 16384), f"{GROUPWISE} K"),
    ("dense-prefill", (512, 24576, 1536), f"{GROUPWISE} K"),
    ("dense-prefill", (4096, 4096, 7168), f"{GROUPWISE} MN"),
    ("bmm", (64, 4, 1024, 7168), "--routine bmm_fp8 --batch_size {} --m {} --n {} --k {}"),
    ("fp4-decode", (16, 28672, 8192), "--routine mm_fp4 --m {} --n {} --k {} --use_128x4_sf_layout"),
    ("unaligned-bf16", (2047, 3073, 8192), "--routine mm_bf16 --m {} --k {} --n {} --row_major_b --uniform"),
    ("unaligned-fp8", (2047, 3073, 8192), "--routine matmul_fp8 --m {} --k {} --n {} --uniform"),
]


def command_microseconds(command: Path, lines: list[str]) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        testlist, results = Path(folder) / "testlist.txt", Path(folder) / "results.csv"
        testlist.write_text("\n".join(lines))
        subprocess.run(
            [command, "--testlist", testlist, "--output_path", results], check=True, stdout=subprocess.DEVNULL
        )
        with results.open(newline="") as file:
            return [float(row["median_time"]) * 1e3 for row in csv.DictReader(file)]


def main() -> int:
    build = Path(os.environ.get("SCALEMM_LIBRARY_DIR", Path(__file__).resolve().parents[2] / "build"))
    parser = argparse.ArgumentParser(prog="python -m benchmarks.yardstick.agreement", description=__doc__)
    parser.add_argument("--command", type=Path, default=build / "scalemm-bench", help="the program to check")
    command = parser.parse_args().command
    if not torch.cuda.is_available():
        parser.error("timing needs a CUDA device, but PyTorch finds none")
    times = command_microseconds(command, [flags.format(*case) for _, case, flags in CASES])
    print(f"{torch.cuda.get_device_name():36}{'yardstick us':>13}{'command us':>12}{'apart':>8}")
    agree = True
    for (suite, case, _), theirs in zip(CASES, times, strict=True):
        problem = SUITES[suite][0](*case)
        ours = measure(problem, our_contestants(problem))["scalemm"].microseconds
        apart = theirs / ours - 1
        note = "too short to count" if ours < LEAST_MICROSECONDS else "" if abs(apart) <= TOLERANCE else "DIFFERS"
        agree &= note != "DIFFERS"
        print(f"{suite:16}{label(case):20}{ours:13.1f}{theirs:12.1f}{apart:+8.1%}  {note}", flush=True)
    return int(not agree)


if __name__ == "__main__":
    sys.exit(main())

"""Runs scalemm-bench, from $SCALEMM_LIBRARY_DIR or else from build/, and reads what it writes."""

import csv
import os
import re
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("SCALEMM_LIBRARY_DIR", ROOT / "build"))
SAMPLE_LIST = ROOT / "tools/bench/sample_testlist.txt"
SMALL = "--routine mm_bf16 --m 4 --n 8 --k 16"
PERF = re.compile(
    r"^\[PERF\] (?=.{15}::)(\S+) *:: median time \d+\.\d{3} ms; std \d+\.\d{3} ms; "
    r"achieved tflops \d+\.\d{3} TFLOPs/sec; achieved tb_per_sec \d+\.\d{3} TB/sec$",
    re.MULTILINE,
)


@dataclass
class Run:
    status: int
    text: str

    @property
    def timed(self):
        """The back end of each [PERF] line."""
        return PERF.findall(self.text)


def bench(flags, *words, device="cpu", program="scalemm-bench", environment=None, **settings):
    """Runs `flags`, split as a shell would, and then `words` as they are, with as little timing as possible."""
    done = subprocess.run(
        [BUILD / program, "--device", device, "-n", "2", "-d", "0", *shlex.split(flags), *words],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | (environment or {}),
        timeout=100,
        check=False,
        **settings,
    )
    return Run(done.returncode, done.stdout.decode(errors="replace"))


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def run_list(folder, content, flags="", **settings):
    """Runs a test list given as text or bytes, and returns the run and the rows of its results."""
    testlist, results = folder / "list.txt", folder / "results.csv"
    testlist.write_bytes(content if isinstance(content, bytes) else content.encode())
    run = bench(flags, "--testlist", testlist, "--output_path", results, **settings)
    return run, read_rows(results)

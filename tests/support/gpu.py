"""Waits for the GPU without trusting it.

A CUDA error spoils every later call of its process, and a hung kernel stalls all processes. Either is written to a
log that the session's workers share, and each of them stops at its next test.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import torch

LOG_VARIABLE = "SCALEMM_TEST_FAILURE_LOG"
HANG_SECONDS = 10


class GpuError(RuntimeError):
    """CUDA reported an error from which the process cannot recover."""


def open_failure_log(config):
    directory = tempfile.TemporaryDirectory(prefix="scalemm-tests-")
    config.add_cleanup(directory.cleanup)
    os.environ[LOG_VARIABLE] = str(Path(directory.name) / "failures")


def logged_failures():
    log = Path(os.environ[LOG_VARIABLE])
    return log.read_text() if log.exists() else ""


def _log(reason):
    entry = f"{os.environ.get('PYTEST_CURRENT_TEST')}: {reason}\n"
    if LOG_VARIABLE in os.environ:
        with Path(os.environ[LOG_VARIABLE]).open("a") as log:
            log.write(entry)
    return entry


def abandon(reason):
    """Ends the process, which is the only way to take a hung kernel off the GPU."""
    sys.__stderr__.write(_log(reason))
    sys.__stderr__.flush()
    os._exit(3)


def current_stream(device):
    return None if device == "cpu" else torch.cuda.current_stream(device).cuda_stream


def synchronize(work):
    """Waits for the current stream. `work` is printed if that goes wrong."""
    deadline = time.monotonic() + HANG_SECONDS
    try:
        stream = torch.cuda.current_stream()
        while not stream.query():
            if time.monotonic() > deadline:
                abandon(f"the GPU hangs in {work}")
    except RuntimeError as error:
        raise GpuError(_log(f"{str(error).splitlines()[0]} in {work}")) from None

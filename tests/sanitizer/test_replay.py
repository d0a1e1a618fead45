"""The recording, replaying and judging of calls, on the CPU and with no tool."""

import time

import pytest

from sanitizer import cases
from sanitizer.watching import Watched, reports_in


def watch(recordings, folder, launcher=(), seconds=100):
    process = Watched(launcher, recordings, "cpu", folder / "process")
    process.finish(time.monotonic() + seconds)
    return process


def test_every_call_is_right_and_a_changed_output_is_not(tmp_path):
    recordings = [each for calls in cases.for_every_tool("cpu") for each in calls]
    process = watch(recordings, tmp_path)
    assert process.faults() == []
    for recording, (first, *others) in zip(recordings, process.outputs(), strict=True):
        with pytest.raises(AssertionError):
            recording.check([first[::-1], *others])


@pytest.mark.parametrize(
    ("script", "seconds", "fault"),
    [("exit 3", 100, "status 3 after 0 of"), ('"$@"; exit 1', 100, "status 1 after 2 of 2"), ("sleep 60", 0, "time")],
)
def test_a_process_that_ends_badly_is_a_fault(tmp_path, script, seconds, fault):
    (recordings,) = cases.for_every_tool("cpu", "cpu_plain")
    (found,) = watch(recordings, tmp_path, ["sh", "-c", script, "sh"], seconds).faults()
    assert fault in found


def test_a_report_names_its_call():
    log = """========= COMPUTE-SANITIZER
calling one
calling two
========= Invalid __global__ read of size 4 bytes
=========
calling three
========= ERROR SUMMARY: 1 error"""
    assert list(reports_in(log.splitlines())) == ["Invalid __global__ read of size 4 bytes\ncalling two"]

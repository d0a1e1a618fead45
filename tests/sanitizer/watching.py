"""A process that replays calls under a tool, and what came of it."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

from sanitizer import replay

REPORT_PREFIX = "========="


class Watched:
    """`launcher` is the tool's command line, which may be empty. The process starts at once."""

    def __init__(self, launcher, recordings, device, stem):
        self.recordings = recordings
        calls, self._outputs, self._log = (stem.with_suffix(suffix) for suffix in (".calls", ".outputs", ".log"))
        calls.write_bytes(pickle.dumps([recording.call for recording in recordings]))
        self._outputs.touch()
        command = [*launcher, sys.executable, "-m", replay.__name__, device, calls, self._outputs]
        folders = [str(Path(__file__).resolve().parents[1]), os.environ.get("PYTHONPATH")]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}
        with self._log.open("w") as file:
            self._process = subprocess.Popen(command, env=environment, stdout=file, stderr=file, process_group=0)

    def finish(self, deadline):
        """Waits until `deadline` on the monotonic clock, and then ends the tool and its child."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(deadline - time.monotonic(), 0))
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def log(self):
        return self._log.read_text(errors="replace")

    def outputs(self):
        """Those of each call that ended."""
        ended = []
        with self._outputs.open("rb") as file, contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                ended.append(pickle.load(file))
        return ended

    def faults(self):
        """A text for each call that drew a report or gave a wrong result, and for a process that did not end well."""
        lines, outputs = self.log().splitlines(), self.outputs()
        faults = list(reports_in(lines))
        for recording, each in zip(self.recordings, outputs, strict=False):
            try:
                recording.check(each)
            except AssertionError as error:
                faults.append(f"wrong result: {error}")
        status = self._process.returncode
        if len(outputs) < len(self.recordings) or (status and not faults):
            ending = "ran out of time" if status == -signal.SIGKILL else f"ended with status {status}"
            faults.append("\n".join([f"{ending} after {len(outputs)} of {len(self.recordings)} calls", *lines[-3:]]))
        return faults


def reports_in(lines, shown=6):
    """For each call in a log that the tool said anything about, the first lines of that and then the call."""
    label, said = "at start-up", []
    for line in [*lines, replay.ANNOUNCEMENT]:
        if line.startswith(replay.ANNOUNCEMENT):
            if said:
                yield "\n".join([*said[:shown], label])
            label, said = line, []
        elif line.startswith(REPORT_PREFIX):
            text = line.removeprefix(REPORT_PREFIX).strip()
            if text not in ("", "COMPUTE-SANITIZER") and " SUMMARY: " not in text:
                said.append(text)

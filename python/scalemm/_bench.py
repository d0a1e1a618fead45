"""The `scalemm-bench` command of a wheel. The program itself lies beside the library that it links to."""

import os
import signal
import sys

from scalemm._library import library_path


def main() -> None:
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(library_path().with_name("scalemm-bench"), sys.argv)

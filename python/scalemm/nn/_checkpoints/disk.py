"""Keeps the disk busy while a checkpoint is being converted."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self


class Disk:
    """Moves files between the disk and the system's cache in the background.

    That is only a head start, so its errors are left for whoever reads the file, or flushes it for good.
    """

    def __init__(self) -> None:
        self._reader, self._writer, self._is_closed = ThreadPoolExecutor(1), ThreadPoolExecutor(1), False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._is_closed = True
        for threads in (self._reader, self._writer):
            threads.shutdown(cancel_futures=True)

    def fetch(self, file: Path) -> None:
        self._reader.submit(self._read, file)

    def flush(self, file: Path) -> None:
        self._writer.submit(self._write_back, file)

    def _read(self, file: Path) -> None:
        piece = bytearray(1 << 20)  # Linux takes advice to read ahead only for the first few megabytes.
        with file.open("rb", buffering=0) as opened:
            while not self._is_closed and opened.readinto(piece):
                pass

    @staticmethod
    def _write_back(file: Path) -> None:
        # Unlike fsync(), this starts the writing without using up the report of its failure.
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

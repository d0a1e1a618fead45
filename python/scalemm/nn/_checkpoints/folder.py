"""Replacing the checkpoint in a folder, so that at every moment any reader finds all of the old one or of the new.

No system call replaces several files at once. So each file first becomes a symbolic link through one link to a
folder, which holds the old files. Turning that link to the new files is the one step that counts. Then the links
become files again, which the next save finishes if this one is killed.

    config.json -> .saving/current/config.json        .saving/current -> old, and then new
"""

from __future__ import annotations

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from scalemm.nn._checkpoints.families import FAMILIES
from scalemm.nn._checkpoints.files import CONFIG, INDEX, SCALES_SUFFIX, SHARD, WEIGHTS, indexed_shards

_SCRATCH = ".saving"
_CURRENT = Path(_SCRATCH, "current")


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Gives an empty folder to write into, whose files then take the place of the checkpoint in `folder`."""
    made = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    lock = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network file systems lock no folders.
            fcntl.flock(lock, fcntl.LOCK_EX)
        _settle(folder)
        try:
            new = folder / _SCRATCH / "new"
            new.mkdir(parents=True)
            yield new
            for path in (*new.iterdir(), new):
                _flush(path)
            _install(folder, new)
        finally:
            _settle(folder)
            with suppress(OSError):  # Only an empty one goes.
                for each in made:
                    each.rmdir()
    finally:
        os.close(lock)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _outdated(folder: Path) -> set[str]:
    """The files that belong to the checkpoint in a folder, and would mislead a reader of the next."""
    present = {path.name for path in folder.iterdir()}
    weights = {WEIGHTS, *(name for name in present if (shard := SHARD.fullmatch(name)) and shard[1] == "model")}
    with suppress(ValueError):  # A damaged index is replaced like any other.
        weights |= {name for name in indexed_shards(folder) if name.endswith(".safetensors")}
    scales = {name.removesuffix(".safetensors") + SCALES_SUFFIX for name in weights}
    return present & {INDEX, *weights, *scales, *(family.side_file[0] for family in FAMILIES if family.side_file)}


def _link(target: Path, path: Path, scratch: Path) -> None:
    (scratch / "link").symlink_to(target)
    os.replace(scratch / "link", path)


def _install(folder: Path, new: Path) -> None:
    scratch, old = new.parent, new.with_name("old")
    names = sorted(_outdated(folder) | {path.name for path in new.iterdir()})
    old.mkdir()
    try:
        for path in (folder / name for name in names):
            if path.is_symlink():
                (old / path.name).symlink_to(path.resolve())
            elif path.exists():
                (old / path.name).hardlink_to(path)
        (folder / _CURRENT).symlink_to(old.name)
    except OSError:
        _install_without_links(folder, new, names)
        return
    for path in (old, scratch):
        _flush(path)
    for name in names:
        _link(_CURRENT / name, folder / name, scratch)
    _flush(folder)
    _link(Path(new.name), folder / _CURRENT, scratch)
    _flush(scratch)


def _install_without_links(folder: Path, new: Path, names: list[str]) -> None:
    """For file systems such as exFAT. The config goes first and comes last, so that no mixture passes for a model."""
    for name in names:
        if (folder / name).is_dir():
            raise IsADirectoryError(f"{folder / name} is a folder, where the checkpoint needs a file")
    (folder / CONFIG).unlink(missing_ok=True)
    for name in sorted(names, key=lambda name: name == CONFIG):
        _move_or_remove(new / name, folder / name)


def _move_or_remove(source: Path, target: Path) -> None:
    if source.is_dir() and not source.is_symlink():
        target.unlink(missing_ok=True)  # A folder cannot take the place of a link in one step.
    if os.path.lexists(source):
        os.replace(source, target)
    else:
        target.unlink(missing_ok=True)


def _is_link(path: Path) -> bool:
    return path.is_symlink() and path.readlink() == _CURRENT / path.name


def is_leftover(path: Path) -> bool:
    """Whether this is of a save that was killed, and is no part of a checkpoint."""
    return path.name == _SCRATCH or (_is_link(path) and not path.exists())


def _settle(folder: Path) -> None:
    """Makes files of the links that a save has made, and removes all else that saves have left."""
    for path in list(folder.iterdir()):
        if _is_link(path):
            _move_or_remove(folder / _CURRENT / path.name, path)
    _flush(folder)
    for scratch in (*folder.glob(_SCRATCH), *folder.glob(f"{_SCRATCH}-????????")):  # 0.1.0 left the latter.
        shutil.rmtree(scratch)

"""What a quantiser knows about its scales and their shape cannot tell, kept so that a later call need not guess.

At some sizes two layouts have the very same shape. A note lies on the scales' storage, so every view of them has it. A
copy has none, nor have scales that were written again, arrays other than PyTorch's, or tensors that are being traced.
"""

from __future__ import annotations

from typing import NamedTuple

from scalemm._arrays import Tensor


class Note(NamedTuple):
    layout: str | None = None
    """Of one-byte scales: "linear", "128x4", "8x4" or "shuffled 128x4"."""
    rows: int | None = None
    """The rows that were tiled as one matrix."""
    tile: tuple[int, ...] | None = None
    """The elements along each axis that an f32 scale stands for."""


_NOTHING = Note()


def _version(scales: Tensor) -> int | None:
    if type(scales).__name__ not in ("Tensor", "Parameter"):
        return None
    return 0 if scales.is_inference() else int(scales._version)


def with_note(scales: Tensor, note: Note) -> Tensor:
    if (version := _version(scales)) is not None:
        scales.untyped_storage()._scalemm_note = version, note
    return scales


def note_of(scales: Tensor) -> Note:
    if (version := _version(scales)) is None:
        return _NOTHING
    noted_version, note = getattr(scales.untyped_storage(), "_scalemm_note", (None, _NOTHING))
    return note if noted_version == version else _NOTHING


def check_layout(name: str, scales: Tensor, layout: str) -> Note:
    """Refuses scales that are known to have another layout, and returns their note."""
    note = note_of(scales)
    if note.layout not in (None, layout):
        raise ValueError(f"{name} was made in the {note.layout} layout but this call reads the {layout} layout")
    return note

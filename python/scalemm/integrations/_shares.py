"""From a checkpoint's layers to the products that one rank of an engine runs. No step changes a weight's value."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, cast

from torch import Tensor

from scalemm import FORMATS, Prepacked, prepack
from scalemm.nn import Plain, Scheme, join_rows, stack_matrices


class Product(NamedTuple):
    """The arguments of one call of `scalemm.linear`, or of one projection of `scalemm.moe`."""

    weight: Prepacked
    input_format: str | None
    input_scale: Tensor | None
    bias: Tensor | None


def _meet_in_8_bits(input_format: str | None, plain: Plain) -> bool:
    """Any other input would be quantised by one launch, and widened again by the next."""
    if input_format == "int8_row":
        return plain.format in ("int8", "int8_row") and plain.zero_points is None
    return (input_format or "").startswith("fp8") and (plain.format.startswith("fp8") or plain.format == "mxfp4")


class Piece(NamedTuple):
    """A matrix or a stack of them, and what its input is quantised to."""

    plain: Plain
    input_format: str | None

    @staticmethod
    def of(plain: Plain, scheme: Scheme) -> Piece:
        """Inputs are quantised only where that lets a product use 8-bit tensor cores."""
        if plain.input_scale is not None and FORMATS[plain.format].data_dtype == "float8_e4m3fn":
            return Piece(plain, "fp8")
        # One scale for a whole batch would make each request's result depend on the others.
        format = f"{scheme.input_format}_row" if scheme.input_format in ("fp8", "int8") else scheme.input_format
        return Piece(plain._replace(input_scale=None), format if _meet_in_8_bits(format, plain) else None)

    def rows(self, start: int, stop: int) -> Piece:
        plain, block = self.plain, FORMATS[self.plain.format].block_rows or 1
        if start % block or (stop % block and stop != plain.shape[-2]):
            plain = plain.with_scales_for_each_row()
        return self._replace(plain=plain.rows(start, stop))

    def take_rows(self, rows: Tensor) -> Piece:
        return self._replace(plain=cast(Plain, self.plain.with_scales_for_each_row().take_rows(rows.long())))

    def to(self, device: Any) -> Piece:
        return self._replace(plain=self.plain.to(device))

    def columns(self, start: int, stop: int) -> Piece:
        """These count stored columns, so the caller sees to any activation order."""
        return self._replace(plain=self.plain._replace(k_order=None).columns(start, stop))

    def product(self, activation: str | None = None) -> Product:
        """The largest of a stack's input scales clips the inputs of none of its matrices."""
        scale = self.plain.input_scale
        weight = prepack(self.plain.weight(), input_format=self.input_format, activation=activation)
        return Product(weight, self.input_format, None if scale is None else scale.max(), self.plain.bias)


def joined(pieces: Iterable[Piece]) -> list[Piece]:
    """The pieces, each above the next, in as few matrices as hold their values."""
    result: list[Piece] = []
    for piece in pieces:
        whole = None
        if result and result[-1].input_format == piece.input_format:
            pair = result[-1].plain, piece.plain
            whole = join_rows(*pair) or join_rows(*map(Plain.with_scales_for_each_row, pair))
        if whole is None:
            result.append(piece)
        else:
            result[-1] = piece._replace(plain=whole)
    return result


def stacked(matrices: Sequence[Piece], device: Any) -> Piece:
    """An expert that calibration never reached has no input scale, and so takes the others' input format."""
    input_format = next((each.input_format for each in matrices if each.input_format), None)
    return Piece(stack_matrices([each.plain for each in matrices], device), input_format)


def covering_blocks(plain: Plain, start: int, stop: int) -> tuple[int, int]:
    """The smallest range of whole blocks, or of whole bytes, that holds these columns."""
    block = FORMATS[plain.format].block_k or FORMATS[plain.format].elements_per_byte
    return start - start % block, min(stop + -stop % block, plain.shape[-1])


def share_of_blocks(size: int, block: int, rank: int, ranks: int) -> tuple[int, int]:
    """A rank's range when whole blocks are dealt out as evenly as they go. That of rank 0 is never empty."""
    blocks = -(-size // block)
    start, stop = (min(-(-blocks * each // ranks) * block, size) for each in (rank, rank + 1))
    return start, stop

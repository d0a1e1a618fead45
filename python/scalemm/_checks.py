"""Checks that come before the library's own, and rounding."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from numbers import Integral
from typing import Any, TypeVar

_Value = TypeVar("_Value")


def check_choice(name: str, value: object, choices: Collection[Any]) -> None:
    if value not in tuple(choices):
        raise ValueError(f"{name} is {value!r} but must be one of {', '.join(map(repr, choices))}")


def choose(name: str, value: object, choices: Mapping[Any, _Value]) -> _Value:
    check_choice(name, value, choices)
    return choices[value]


def check_count(name: str, value: Any, least: int = 1) -> None:
    # Under torch.compile a size may be a symbol.
    is_integer = isinstance(value, Integral) or type(value).__name__ == "SymInt"
    if not is_integer or isinstance(value, bool) or value < least:
        raise ValueError(f"{name} is {value!r} but must be an integer of at least {least}")


def check_blocks(name: str, blocks: tuple[int, ...], length: int) -> None:
    """Checks the sizes of a scale block, of which the last lies along K."""
    if (
        len(blocks) != length
        or not all(isinstance(size, Integral) and int(size) > 0 for size in blocks)
        or blocks[-1] % 16
    ):
        raise ValueError(f"{name} is {blocks} but must be {length} positive integers, the last a multiple of 16")


def check_rank(name: str, tensor: Any, *ranks: int) -> None:
    if tensor.ndim not in ranks:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)} but must have {' or '.join(map(str, ranks))} axes")


def unpack_pair(name: str, pair: Sequence[Any]) -> Sequence[Any]:
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise ValueError(f"{name} is a {type(pair).__name__} but must be a pair of tensors: (data, scales)")
    return pair


def ceil_div(value: int, step: int) -> int:
    return (value + step - 1) // step


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step

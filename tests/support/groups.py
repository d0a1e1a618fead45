"""What `counts` means under each grouping, with the header's rules for making bad counts safe."""

import itertools
from typing import NamedTuple

from support.binding import Grouping
from support.case import round_up


class Segment(NamedTuple):
    """Adjacent rows of one group, and the part of K that they sum."""

    group: int
    rows: slice
    k: slice


def _clamp(value, limit):
    return min(max(value, 0), limit)


def _rising(case):
    return list(itertools.accumulate((_clamp(count, case.m) for count in case.counts), max))


def _row_ranges(case):
    alignment = case.group_alignment or 128
    match case.grouping:
        case Grouping.OFFSETS:
            return [(group, *ends) for group, ends in enumerate(itertools.pairwise(_rising(case)))]
        case Grouping.ALIGNED_ENDS:
            ends = itertools.pairwise([0, *_rising(case)])
            return [(group, round_up(before, alignment), end) for group, (before, end) in enumerate(ends)]
        case Grouping.MASKED:
            return [(group, 0, _clamp(count, case.m)) for group, count in enumerate(case.counts)]
        case Grouping.ROW_INDEX:
            runs = [(group, list(rows)) for group, rows in itertools.groupby(range(case.m), case.counts.__getitem__)]
            return [(group, rows[0], rows[-1] + 1) for group, rows in runs if 0 <= group < case.groups]
    return [(group, 0, case.m) for group in range(case.groups)]


def rows_reached(case):
    """The ranges of rows that are written under `zero_unused_rows`."""
    alignment = case.group_alignment or 128
    if case.grouping == Grouping.OFFSETS:
        return [slice(case.m)]
    if case.grouping == Grouping.ROW_INDEX:
        return [slice(first, round_up(end, alignment)) for _, first, end in _row_ranges(case)]
    return [slice(round_up(max(_rising(case), default=0), alignment))]


def segments_of(case):
    if case.grouping in (Grouping.K_SIZES, Grouping.K_PACKED):
        alignment = case.group_alignment or 128
        sizes = (_clamp(count, case.k) // alignment * alignment for count in case.counts)
        ends = [min(end, case.k) for end in itertools.accumulate(sizes, initial=0)]
        return [Segment(group, slice(0, case.m), slice(*k)) for group, k in enumerate(itertools.pairwise(ends))]
    return [
        Segment(group, slice(first, end), slice(0, case.k)) for group, first, end in _row_ranges(case) if first < end
    ]


def grouped(case, grouping, sizes, alignment=16):
    """`case` split into groups of `sizes` rows (columns of K, under a K grouping), with some left over and unused."""
    case = case.but(grouping=grouping, groups=len(sizes))
    match grouping:
        case Grouping.DENSE:
            return case.but(groups=1, m=max(sizes))
        case Grouping.BATCHED:
            return case.but(m=max(sizes))
        case Grouping.MASKED:
            return case.but(m=max(sizes) + 3, counts=tuple(sizes))
        case Grouping.OFFSETS:
            return case.but(m=sum(sizes) + 5, counts=tuple(itertools.accumulate(sizes, initial=0)))
        case Grouping.ALIGNED_ENDS:
            ends = tuple(itertools.accumulate(sizes, lambda end, size: round_up(end, alignment) + size))
            return case.but(m=ends[-1] + 5, counts=ends, group_alignment=alignment)
        case Grouping.ROW_INDEX:
            runs = ([group] * size + [-1] * (-size % alignment) for group, size in enumerate(sizes))
            counts = (*itertools.chain.from_iterable(runs), -1)
            return case.but(m=len(counts), counts=counts)
    if grouping == Grouping.K_PACKED:
        case = case.but(a=case.a.but(layout="packed"), b=case.b.but(layout="packed"))
    sizes = tuple(round_up(size, alignment) for size in sizes)
    return case.but(k=sum(sizes) + alignment, counts=sizes, group_alignment=alignment)

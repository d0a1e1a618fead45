"""Counts that break each rule of their grouping."""

from support.binding import Grouping
from support.families import case_of

LARGEST = 2**31 - 1
BAD_COUNTS = {
    "offsets_fall": (Grouping.OFFSETS, (0, 40, 16, 50)),
    "offsets_negative": (Grouping.OFFSETS, (-5, 8, -LARGEST - 1, 30)),
    "offsets_past_the_rows": (Grouping.OFFSETS, (0, 16, 65, LARGEST)),
    "ends_fall": (Grouping.ALIGNED_ENDS, (40, 3, 60)),
    "ends_past_the_rows": (Grouping.ALIGNED_ENDS, (-1, 5, LARGEST)),
    "mask_above_capacity": (Grouping.MASKED, (65, 2, LARGEST)),
    "mask_negative": (Grouping.MASKED, (-1, 2, -LARGEST - 1)),
    "index_of_no_group": (Grouping.ROW_INDEX, (0,) * 16 + (3,) * 16 + (2,) * 16 + (LARGEST, -2) * 8),
    "k_sizes_past_k": (Grouping.K_SIZES, (128, LARGEST, 128)),
    "k_sizes_unaligned": (Grouping.K_SIZES, (-128, 130, 255)),
    "packed_k_sizes_past_k": (Grouping.K_PACKED, (256, 256, LARGEST)),
}


def bad_case(name, family):
    grouping, counts = BAD_COUNTS[name]
    alignment = 16 if grouping == Grouping.ALIGNED_ENDS else 0
    return case_of(family, 64, 72, 384, grouping=grouping, groups=3, counts=counts, group_alignment=alignment)

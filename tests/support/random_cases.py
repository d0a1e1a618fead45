"""Valid cases drawn at random from every axis of the descriptor. A seed names one case."""

import math
import os
import random

from support.binding import Activation, GlobalScale, Grouping, ScaleRule, Type
from support.case import (
    CAST_RULES,
    GATED,
    K_GROUPINGS,
    STRIDED_LAYOUTS,
    Case,
    Format,
    Spread,
    round_up,
)
from support.families import FAMILIES
from support.formats import BITS, INTEGER_RANGES, NIBBLES
from support.groups import grouped

WIDE_TYPES = (Type.F32, Type.F16, Type.BF16)
NARROW_TYPES = (Type.E4M3, Type.E5M2, Type.E2M1, Type.I8, Type.I4)


def case_count(default, share=1):
    """`default`, or else a share of SCALEMM_RANDOM_CASES."""
    asked = os.environ.get("SCALEMM_RANDOM_CASES")
    return default if asked is None else math.ceil(int(asked) * share)


class _Draw(random.Random):
    def sometimes(self, values, otherwise, chance=0.25):
        return self.choice(values) if self.random() < chance else otherwise

    def extent(self, largest):
        """As often small as large, and often at or beside a round number."""
        value = round(largest ** self.random())
        return max(1, self.sometimes([round_up(value, 16) + near for near in (-1, 0, 0, 0, 1)], value, 0.6))

    def scaled(self, format_, scale_type):
        format_ = format_.but(
            scale_type=scale_type,
            block_rows=self.choice([0, 1, 1, 1, 32, 128, 5]),
            block_k=self.choice([0, 16, 32, 48, 64, 128, 256]),
            scale_layout=self.choice(STRIDED_LAYOUTS),
        )
        if BITS[scale_type] == 8 and format_.block_rows == 1:
            return format_.but(scale_layout=self.sometimes(["128x4", "8x4"], format_.scale_layout, 0.5))
        return format_

    def format(self):
        format_ = Format(self.choice([Type.F16, Type.BF16, *NARROW_TYPES]))
        if self.random() < (0.8 if format_.type in NARROW_TYPES else 0.2):
            format_ = self.scaled(format_, self.choice([Type.F32, Type.F32, Type.E4M3, Type.E8M0, Type.F16, Type.BF16]))
        if format_.type in NARROW_TYPES and self.random() < 0.2:
            rule = self.choice(CAST_RULES) if format_.scale_type != Type.NONE else ScaleRule.GIVEN
            format_ = format_.but(type=self.choice([Type.F16, Type.BF16]), cast_type=format_.type, cast_rule=rule)
            format_ = format_ if rule == ScaleRule.GIVEN else format_.but(scale_layout="packed")
        return format_.but(global_scale=self.sometimes(list(GlobalScale), GlobalScale.NONE))

    def operand(self, format_, grouping):
        layouts = STRIDED_LAYOUTS[:3] if format_.type in NIBBLES else STRIDED_LAYOUTS
        format_ = format_.but(layout=self.sometimes(layouts, format_.layout, 0.4))
        if format_.global_scale != GlobalScale.NONE and format_.cast_type == Type.NONE and grouping != Grouping.DENSE:
            format_ = format_.but(global_scale_per_group=self.random() < 0.5)
        return format_

    def spread(self):
        return Spread(self.choice(WIDE_TYPES), self.choice(["", "g", "m", "n", "n", "gn", "gm", "mn"]))

    def epilogue(self):
        options = {
            "alpha": self.sometimes([self.spread()], None),
            "bias": self.sometimes([self.spread()], None),
            "c_type": self.sometimes(WIDE_TYPES, Type.NONE),
            "c_layout": self.choice(STRIDED_LAYOUTS),
            "d_type": self.sometimes([Type.E4M3, Type.E5M2], self.choice(WIDE_TYPES), 0.15),
            "d_layout": self.sometimes(STRIDED_LAYOUTS, "packed", 0.4),
            "activation": self.sometimes(list(Activation), Activation.NONE, 0.4),
            "output_scale": self.sometimes([0.25, 0.7], None),
        }
        if options["c_type"] == options["d_type"] and options["activation"] not in GATED:
            options["c_layout"] = "in_place"
        return options


def _finds_scales_across(format_, grouping):
    """Whether a cast would find one scale for the elements of several groups, or of none."""
    if format_.cast_type == Type.NONE:
        return False
    if grouping in K_GROUPINGS:
        return True
    return format_.cast_rule != ScaleRule.GIVEN and format_.block_rows != 1


def random_case(seed, largest=(300, 400, 1200)):
    draw = _Draw(seed)
    m, n, k = (draw.extent(extent) for extent in largest)
    grouping = draw.sometimes(list(Grouping), Grouping.DENSE, 0.65)
    a, b = draw.sometimes(list(FAMILIES.values()), (draw.format(), draw.format()), 0.6)
    if grouping not in (Grouping.DENSE, Grouping.BATCHED):
        a = Format(a.type) if _finds_scales_across(a, grouping) else a
        b = Format(b.type) if _finds_scales_across(b, grouping) else b
    a, b = draw.operand(a, grouping), draw.operand(b, grouping)
    if b.type in INTEGER_RANGES and b.block_rows == 1 and b.scale_layout in STRIDED_LAYOUTS:
        b = b.but(zero_points=draw.sometimes(STRIDED_LAYOUTS, b.zero_points, 0.4))
    if b.block_rows <= 1 and b.cast_type == Type.NONE and not b.zero_points and draw.random() < 0.1:
        b = b.but(shuffled=True)
    if grouping == Grouping.OFFSETS and a.scale_layout == "128x4" and a.cast_type == Type.NONE and draw.random() < 0.5:
        a = a.but(scale_layout="128x4_per_group")
    if b.prepacked:
        k = round_up(k, 128)
        b = b.but(layout="packed", prepacked=not b.shuffled and grouping not in K_GROUPINGS)
    epilogue = draw.epilogue()
    case = Case(
        m,
        round_up(n, 32 if b.shuffled else 2 if epilogue["activation"] in GATED else 1),
        round_up(k, 2 if a.multiplied_type in NIBBLES or b.multiplied_type in NIBBLES else 1),
        a,
        b,
        batch_invariant=draw.random() < 0.15 and not _finds_scales_across(a, Grouping.DENSE),
        b_is_constant=draw.random() < 0.5,
        zero_unused_rows=grouping in (Grouping.OFFSETS, Grouping.ALIGNED_ENDS) and draw.random() < 0.5,
        sm_limit=draw.sometimes([1, 2, 7, 112, 1000], 0),
        expected_rows=draw.sometimes([1, 20, 4000], 0),
        data=draw.choice(["normal", "normal", "exact", "same_sign", "outliers"]),
        seed=seed,
        **epilogue,
    )
    if grouping == Grouping.DENSE:
        return case
    sizes = [draw.sometimes([0], draw.extent(largest[0] // 2), 0.2) for _ in range(draw.extent(6) % 8 + 1)]
    alignment = draw.choice([1, 8, 64, 128])
    if grouping in K_GROUPINGS:
        alignment = draw.choice([2, 16, 48, 128, 128, 256])
    return grouped(case, grouping, sizes, alignment)


def random_quantizing_case(seed):
    """A random case whose result leaves with scales."""
    draw, case = _Draw(-seed - 1), random_case(seed, (200, 900, 500))
    return case.but(
        c_layout="packed" if case.c_layout == "in_place" else case.c_layout,
        d_type=draw.sometimes([Type.E5M2], Type.E4M3),
        d_rule=draw.sometimes([ScaleRule.POW2], ScaleRule.AMAX),
        d_scale_layout=draw.choice(STRIDED_LAYOUTS),
    )

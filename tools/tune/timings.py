"""Seeded shapes, the launches of each that are worth timing, and the file that holds their times."""

import csv
import random
import re
from typing import NamedTuple

from support import binding
from support.binding import Activation, DeviceKind, Grouping, Type
from support.case import round_up
from support.families import BIAS, case_of
from support.groups import grouped

# Pairs of formats, from the tests' table, and how often each is drawn.
FAMILIES = {
    **dict.fromkeys(["groupwise", "groupwise_mn_major", "fp8_row", "bf16", "f16_by_transposed"], 4),
    **dict.fromkeys(["bf16_by_nvfp4", "bf16_by_mxfp4", "mxfp4", "bf16_by_fp8_row", "bf16_by_fp8_128x128"], 2),
    **dict.fromkeys(["fp8_tensor", "nvfp4", "bf16_by_mxfp8", "f16_by_nvfp4", "f16_by_mxfp4", "f16_by_fp8_1x128"], 1),
    **dict.fromkeys(["fp8_row_by_mxfp4", "fp8_1x128_by_nvfp4", "fp8_1x128_by_mxfp4", "fp8_1x128_by_mxfp8"], 1),
    **dict.fromkeys(["f16_by_fp8_row", "f16_by_mxfp8", "bf16_by_int8_row"], 1),
    **dict.fromkeys(["bf16_by_int4", "f16_by_int4_awq", "bf16_by_int4_1x32_awq", "int8_row"], 2),
    **dict.fromkeys(["bf16_by_packed_nvfp4", "bf16_by_packed_mxfp4", "bf16_by_packed_int4"], 4),
    **dict.fromkeys(["bf16_by_packed_int4_1x32", "fp8_row_by_packed_mxfp4"], 4),
    **dict.fromkeys(["f16_by_packed_nvfp4", "f16_by_packed_int4_awq", "fp8_1x128_by_packed_mxfp4"], 1),
}
OF_ANY_K = ("bf16", "f16_by_transposed", "bf16_by_transposed", "fp8_tensor")
GROUPINGS = {"dense": 14, "batched": 1, "offsets": 3, "masked": 2}
EPILOGUES = {
    "plain": {},
    "bias": {"bias": BIAS},
    "gelu": {"activation": Activation.GELU},
    "swiglu": {"activation": Activation.SWIGLU},
}
VALUES = {"split": (1, 2, 3, 4, 6, 8), "multicast": (1, 2), "per_sm": (1, 2), "balance": (1, 2, 3)}
SETTINGS = [f"{name}={value}" for name, values in VALUES.items() for value in values]
CARD_FIELDS = ("capability", "processors", "shared_memory_bytes", "l2_bytes", "memory_bytes_per_s")
FLOPS = (0, 4e11)  # The least and the most.
MOST_BYTES = 500e6


class Shape(NamedTuple):
    family: str
    epilogue: str
    grouping: str
    groups: int
    rows: int  # In a group. Where groups differ, they have from a half to one and a half times as many.
    n: int
    k: int

    def case(self):
        case = case_of(self.family, self.rows, self.n, self.k, d_type=Type.BF16, **EPILOGUES[self.epilogue])
        case, grouping = case.but(b_is_constant=case.b.prepacked), Grouping[self.grouping.upper()]
        if grouping in (Grouping.DENSE, Grouping.BATCHED):
            return case.but(grouping=grouping, groups=self.groups)
        draw = random.Random(self.groups * self.rows)
        sizes = [round(self.rows * draw.uniform(0.5, 1.5)) for _ in range(self.groups)]
        if grouping == Grouping.MASKED:
            return grouped(case, grouping, sizes).but(m=round_up(2 * self.rows, 128), expected_rows=self.rows)
        return grouped(case, grouping, sizes)


def draw_shape(seed, families=None, groupings=None, flops=FLOPS):
    """`families` and `groupings` are drawn equally often, in place of FAMILIES and GROUPINGS."""
    draw = random.Random(seed)

    def one_of(chosen, usual):
        weights = dict.fromkeys(chosen, 1) if chosen else usual
        return draw.choices(list(weights), list(weights.values()))[0]

    def between(least, most):
        return round(least * (most / least) ** draw.random())

    while True:
        family = one_of(families, FAMILIES)
        is_skinny = family == "f16_by_transposed" and draw.random() < 0.7
        epilogue = "gelu" if is_skinny else draw.choices(list(EPILOGUES), [7, 1, 1, 1])[0]
        grouping = one_of(groupings, GROUPINGS)
        groups = 1 if grouping == "dense" else between(2, 128)
        rows = between(1 if draw.random() < 0.4 else 64, 8192)
        n = between(64 if draw.random() < 0.2 else 1024, 32768)
        n = round_up(n, 16 if n < 256 else draw.choice([64, 128, 128]))
        k = round_up(between(256, 16384), draw.choice([128, 512, 512]))
        if family in OF_ANY_K and draw.random() < 0.3:  # Rows that straddle L2's lines, and a K that may be tiny.
            k = round_up(between(16, 16384), 16)
        if is_skinny:  # Fused activations matter most where one side is short, and K is too.
            rows, n = (round_up(side, 16) for side in draw.sample([between(48, 320), between(768, 10000)], 2))
            grouping, groups, k = "dense", 1, round_up(between(384, 2560), 64)
        elif grouping == "dense" and draw.random() < 0.35:  # Engines spend most of their time decoding.
            rows, n, k = between(1, 160), round_up(between(1536, 32768), 128), round_up(between(1024, 16384), 256)
        elif epilogue == "plain" and draw.random() < 0.08:
            n += 1
        # Every N of the benchmarks is one of these times a power of two. Leaving them out keeps the fit honest.
        is_benchmarked = n // (n & -n) in (1, 3, 7, 33, 45)
        capacity = rows if grouping == "dense" else round_up(2 * rows, 128)
        bytes_ = 2 * groups * ((capacity + n) * k + capacity * n)
        if not is_benchmarked and flops[0] <= 2 * groups * rows * n * k <= flops[1] and bytes_ <= MOST_BYTES:
            return Shape(family, epilogue, grouping, groups, rows, n, k)


def plan_forced(desc, card, kernel):
    """None if that is refused."""
    desc.kernel = kernel.encode()
    try:
        return binding.Plan(desc, card)
    except binding.UnsupportedError:
        return None


def plans_to_time(shape, card, prefixes):
    """Each kernel's launch that is predicted to be fastest, and two more of its launches, by their full names."""
    desc, draw, plans = shape.case().descriptor(), random.Random(repr(shape)), {}
    for info in binding.kernel_table():
        name = info.name.decode()
        is_hopeless = info.tile_m < 64 and shape.rows > 16 * info.tile_m
        if info.device_kind != DeviceKind.CUDA or not name.startswith(tuple(prefixes)) or is_hopeless:
            continue
        if first := plan_forced(desc, card, name):
            others = (plan_forced(desc, card, f"{name}:{setting}") for setting in draw.sample(SETTINGS, len(SETTINGS)))
            launches = {re.search(rf"{name}\S*", str(plan))[0]: plan for plan in (first, *others) if plan}
            plans.update(list(launches.items())[:3])
    return plans


class Timed(NamedTuple):
    card: binding.Device
    shape: Shape
    microseconds: dict  # By the launch's full name.


# A row is a shape. Its last cell holds "NAME/1211=US" for each launch, with a digit for each setting or 0 for none.
def _shorten(launch):
    name, _, text = launch.partition(":")
    values = dict(setting.split("=") for setting in text.split(","))
    return f"{name}/{''.join(values.get(setting, '0') for setting in VALUES)}"


def _lengthen(short):
    name, digits = short.split("/")
    return f"{name}:{','.join(f'{key}={digit}' for key, digit in zip(VALUES, digits, strict=True) if digit != '0')}"


def write(path, timings):
    """Keeps each row as it comes, so that a run which is cut short loses nothing."""
    with open(path, "w", newline="", buffering=1) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*CARD_FIELDS, *Shape._fields, "microseconds"])
        for card, shape, microseconds in timings:
            launches = " ".join(f"{_shorten(launch)}={time:.4g}" for launch, time in microseconds.items())
            writer.writerow([*(getattr(card, field) for field in CARD_FIELDS), *shape, launches])


def read(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return [
            Timed(
                binding.Device(kind=DeviceKind.CUDA, **{field: int(row[field]) for field in CARD_FIELDS}),
                Shape(*(kind(row[field]) for field, kind in Shape.__annotations__.items())),
                {_lengthen(name): float(time) for name, time in re.findall(r"(\S+)=(\S+)", row["microseconds"])},
            )
            for row in csv.DictReader(file)
        ]

"""The speed each suite must reach, as (other contestant's time) / (scalemm's time)."""

from typing import NamedTuple

BEST_PEER = "best peer"  # the fastest "peer:" contestant, case by case
PREDECODED = "ref:bf16-predecoded"


class Target(NamedTuple):
    against: str
    bar: float  # geometric mean over the suite that must be reached
    worst: float  # no single case below this
    goal: float  # geometric mean to keep tuning towards


TARGETS = {
    "dense-decode": Target(BEST_PEER, 1.10, 0.90, 1.30),
    "dense-prefill": Target(BEST_PEER, 1.00, 0.90, 1.10),
    "grouped": Target(BEST_PEER, 1.05, 0.90, 1.25),
    "masked": Target(BEST_PEER, 1.05, 0.90, 1.20),
    "bmm": Target(BEST_PEER, 1.00, 0.90, 1.15),
    "fp4-decode": Target(PREDECODED, 1.70, 1.10, 2.60),
    "fp4-prefill": Target(PREDECODED, 0.85, 0.70, 1.05),
    "weight-only": Target(PREDECODED, 1.80, 1.15, 2.70),
    "weight-only-prefill": Target(PREDECODED, 0.85, 0.70, 1.05),
    "experts-4bit": Target(PREDECODED, 1.60, 0.70, 2.40),
    "masked-nvfp4": Target(PREDECODED, 1.05, 0.65, 1.40),
    "masked-mxfp4": Target(PREDECODED, 1.35, 0.80, 2.10),
    "masked-mxfp8": Target(PREDECODED, 1.10, 0.70, 1.70),
    "gelu": Target(BEST_PEER, 1.15, 0.90, 1.50),
    "unaligned-bf16": Target(BEST_PEER, 1.15, 0.90, 1.50),
    "unaligned-fp8": Target(BEST_PEER, 1.05, 0.75, 1.40),
}

# The geometric mean that our calls must reach under other options, as a share of their speed by default.
VARIANT_BARS = {"scalemm:kernel=portable": {"dense-prefill": 0.35, "dense-decode": 0.60, "weight-only": 0.60}}

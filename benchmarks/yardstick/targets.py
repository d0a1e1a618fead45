"""The speed each suite must reach, as (other contestant's time) / (scalemm's time)."""

from typing import NamedTuple

BEST_PEER = "best peer"  # the fastest "peer:" contestant, case by case
PREDECODED = "ref:bf16-predecoded"
PLAIN = "ref:plain"


class Target(NamedTuple):
    against: str
    bar: float  # geometric mean over the suite that must be reached
    worst: float  # no single case below this
    goal: float  # geometric mean to keep tuning towards


TARGETS = {
    # Whole layers, beside what serving engines run.
    "layer-fp8-block": Target(BEST_PEER, 1.18, 0.95, 1.40),
    "layer-fp8-row": Target(BEST_PEER, 1.10, 0.92, 1.35),
    "weight-only": Target(BEST_PEER, 1.65, 1.25, 2.00),
    "weight-only-prefill": Target(BEST_PEER, 1.20, 1.00, 1.30),
    "experts-4bit": Target(BEST_PEER, 1.60, 1.15, 2.00),
    "int4": Target(BEST_PEER, 1.22, 0.95, 1.50),
    "w4a8": Target(BEST_PEER, 1.15, 0.90, 1.45),
    "moe-fp8": Target(BEST_PEER, 1.18, 1.00, 1.45),
    "moe-mxfp4": Target(BEST_PEER, 1.25, 1.00, 1.70),
    "moe-w4a8": Target(BEST_PEER, 1.25, 1.00, 1.80),
    "moe-int4": Target(BEST_PEER, 1.15, 1.00, 1.60),
    # No slow corners.
    "any-pair": Target(PREDECODED, 1.20, 0.80, 1.50),
    "epilogue": Target(PLAIN, 0.92, 0.75, 0.99),
    # Single products, through the peers' own signatures.
    "dense-decode": Target(BEST_PEER, 1.20, 0.98, 1.35),
    "dense-prefill": Target(BEST_PEER, 1.02, 0.92, 1.10),
    "grouped": Target(BEST_PEER, 1.05, 0.90, 1.25),
    "masked": Target(BEST_PEER, 1.05, 0.90, 1.20),
    "bmm": Target(BEST_PEER, 1.10, 0.98, 1.25),
    "fp4-decode": Target(PREDECODED, 1.85, 1.25, 2.60),
    "fp4-prefill": Target(PREDECODED, 0.95, 0.80, 1.05),
    "masked-nvfp4": Target(PREDECODED, 1.10, 0.78, 1.40),
    "masked-mxfp4": Target(PREDECODED, 1.35, 0.80, 2.10),
    "masked-mxfp8": Target(PREDECODED, 1.10, 0.70, 1.70),
    "gelu": Target(BEST_PEER, 1.20, 0.92, 1.50),
    "unaligned-bf16": Target(BEST_PEER, 1.22, 0.90, 1.50),
    "unaligned-fp8": Target(BEST_PEER, 1.08, 0.80, 1.40),
}

# The geometric mean that our calls must reach under other options, as a share of their speed by default.
VARIANT_BARS = {"scalemm:kernel=portable": {"dense-prefill": 0.35, "dense-decode": 0.60, "weight-only": 0.60}}

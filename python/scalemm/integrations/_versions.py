"""What the modules of this package need of an engine and of a checkpoint, before a model is built."""

from __future__ import annotations

import re

SUPPORTED = {"vLLM": ((0, 26), (0, 36)), "SGLang": ((1, 0), (1, 0)), "transformers": ((5, 17), (5, 27))}
"""The first and the last. The tests run both."""

NOT_QUANTIZED = (
    "scalemm needs a quantised checkpoint, but this model's config has no quantization_config: "
    "make one with `scalemm quantize`"
)


def check_version(engine: str, version: str) -> None:
    first, last = SUPPORTED[engine]
    if not first <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= last:
        supported = " to ".join(".".join(map(str, each)) for each in sorted({first, last}))
        raise ValueError(f"{engine} is version {version}, but scalemm supports {supported}")

"""What `scalemm compare` found, and the tables and the chart that show it."""

from __future__ import annotations

import csv
import io
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from scalemm import FORMATS
from scalemm._charts import plain_text, save

if TYPE_CHECKING:
    from scalemm.cli._rank import Layer


class Recipe(NamedTuple):
    format: str
    input_format: str | None

    def __str__(self) -> str:
        return f"{self.format}:{self.input_format or 'bf16'}"

    @property
    def is_8_bit(self) -> bool:
        """Whether 8-bit tensor cores could take both operands. Packing turns MXFP4 weights into FP8 for FP8 inputs."""
        types = {name and FORMATS[name].element_dtype for name in self}
        return types in ({"float8_e4m3fn"}, {"int8"}) or (self.format == "mxfp4" and "float8_e4m3fn" in types)


class Trial(NamedTuple):
    layer: Layer
    recipe: Recipe
    tokens: int
    rows: int
    kernel: str
    microseconds: float
    bf16_microseconds: float
    weight_bytes: int
    moved_bytes: float
    error: float | None
    """None in a layer that stays in bf16."""
    is_right: bool

    @property
    def operations(self) -> int:
        return 2 * self.rows * self.layer.product.n * self.layer.product.k

    @property
    def bf16_weight_bytes(self) -> int:
        return 2 * math.prod(self.layer.product.shape)


class Limits(NamedTuple):
    """The machine's rates, for each microsecond."""

    bytes: float
    operations: float
    factor_of_8_bits: int

    def shares(self, trial: Trial) -> dict[str, float]:
        factor = self.factor_of_8_bits if trial.recipe.is_8_bit and trial.error is not None else 1
        least = {"memory": trial.moved_bytes / self.bytes, "compute": trial.operations / self.operations / factor}
        return {name: microseconds / trial.microseconds for name, microseconds in least.items()}

    def nearest(self, trial: Trial) -> tuple[str, float]:
        return max(self.shares(trial).items(), key=lambda each: each[1])

    def raised_to(self, trials: Sequence[Trial]) -> Limits:
        """A layer that beats a limit shows that the limit is higher."""
        memory, compute = (max(1, *(self.shares(each)[name] for each in trials)) for name in ("memory", "compute"))
        return self._replace(bytes=self.bytes * memory, operations=self.operations * compute)


class Findings(NamedTuple):
    model: str
    device: str
    tp: int
    limits: Limits
    other_bytes: int
    trials: list[Trial]
    """By layer, then by count of tokens, then by recipe."""

    @property
    def title(self) -> str:
        return f"{self.model}{f', one rank of {self.tp}' if self.tp > 1 else ''}, on {self.device}"

    def steps(self) -> dict[Recipe, dict[int, list[Trial]]]:
        """The trials of every layer, by recipe and count of tokens."""
        steps: dict[Recipe, dict[int, list[Trial]]] = {}
        for trial in self.trials:
            steps.setdefault(trial.recipe, {}).setdefault(trial.tokens, []).append(trial)
        return steps


def _milliseconds(trial: Trial) -> tuple[float, float]:
    """What all of a layer's repeats add to a step: quantised, and in bf16."""
    return trial.layer.repeats * trial.microseconds / 1e3, trial.layer.repeats * trial.bf16_microseconds / 1e3


def _total_milliseconds(step: Sequence[Trial]) -> tuple[float, float]:
    ours, bf16 = zip(*map(_milliseconds, step), strict=True)
    return sum(ours), sum(bf16)


def _tokens(count: int) -> str:
    return f"{count} token{'s' * (count > 1)}"


def size_text(nbytes: int) -> str:
    return f"{nbytes / 1e9:.2f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.2f} MB"


def _shape(layer: Layer) -> str:
    product = layer.product
    routing = f", {product.top_k} of {product.experts} experts a token" if product.experts else ""
    return f"{product.n} x {product.k}{routing}"


def _layer_lines(findings: Findings, width: int) -> Iterator[str]:
    yield f"  tokens  {'weights:inputs':{width}} {'us':>10} {'bf16 us':>10}  speed-up  share of limit  kernel"
    for layer, trials in itertools.groupby(findings.trials, lambda trial: trial.layer):
        yield f"\n{layer.name}: {_shape(layer)}; {layer.repeats} in a step"
        for each in trials:
            limit, share = findings.limits.nearest(each)
            times = f"{each.microseconds:10.1f} {each.bf16_microseconds:10.1f}"
            speed = f"{each.bf16_microseconds / each.microseconds:8.2f}x  {share:6.0%} {limit:7}"
            kernel = each.kernel if each.is_right else f"{each.kernel}  WRONG"
            yield f"{each.tokens:8}  {each.recipe!s:{width}} {times} {speed}  {kernel}"


def _total_lines(findings: Findings, width: int) -> Iterator[str]:
    steps = findings.steps()
    first = next(iter(steps.values()))
    yield f"\n{'Total for a step':{width}} {'weights':>10}" + "".join(f"{_tokens(count):>21}" for count in first)
    for recipe, by_tokens in [(None, first), *steps.items()]:
        step = next(iter(by_tokens.values()))
        size = sum(each.layer.repeats * (each.weight_bytes if recipe else each.bf16_weight_bytes) for each in step)
        totals = [(ours if recipe else bf16, bf16) for ours, bf16 in map(_total_milliseconds, by_tokens.values())]
        cells = "".join(f"{ms:11.3f} ms {bf16 / ms:5.2f}x" for ms, bf16 in totals)
        yield f"{recipe or 'bf16'!s:{width}} {size_text(size + findings.other_bytes):>10}{cells}"
    others = size_text(findings.other_bytes)
    yield f"\nThe weights include {others} outside these layers. The times are the layers' alone."


def as_text(findings: Findings) -> str:
    limits, width = findings.limits, max(16, *(len(str(trial.recipe)) for trial in findings.trials))
    rates = f"{limits.bytes / 1e3:.0f} GB/s and {limits.operations / 1e6:.3g} TFLOPS"
    heading = f"Measured limits: {rates}{', or twice that in 8 bits' * (limits.factor_of_8_bits > 1)}\n"
    return "\n".join([findings.title, heading, *_layer_lines(findings, width), *_total_lines(findings, width)])


def _as_cell(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe leads."""
    return f"'{text}" if re.match(r"\s*[-=+@]|[\t\r]", text) else text


def as_csv(findings: Findings) -> bytes:
    rows = [
        {
            "model": _as_cell(findings.model),
            "device": _as_cell(findings.device),
            "tp": findings.tp,
            "layer": _as_cell(each.layer.name),
            "count": each.layer.repeats,
            "experts": each.layer.product.experts or "",
            "n": each.layer.product.n,
            "k": each.layer.product.k,
            "tokens": each.tokens,
            "rows": each.rows,
            "format": each.recipe.format,
            "input_format": each.recipe.input_format or "bf16",
            "kernel": each.kernel,
            "us": round(each.microseconds, 3),
            "bf16_us": round(each.bf16_microseconds, 3),
            "speed_up": round(each.bf16_microseconds / each.microseconds, 3),
            "limit": findings.limits.nearest(each)[0],
            "share_of_limit": float(f"{findings.limits.nearest(each)[1]:.3g}"),
            "weight_bytes": each.weight_bytes,
            "bf16_weight_bytes": each.bf16_weight_bytes,
            "check": "" if each.error is None else "pass" if each.is_right else "FAIL",
        }
        for each in findings.trials
    ]
    text = io.StringIO()
    # Quoted, a name stays one cell also where a spreadsheet takes semicolons for the delimiter.
    writer = csv.DictWriter(text, list(rows[0]), quoting=csv.QUOTE_NONNUMERIC)
    text.write(",".join(writer.fieldnames) + "\r\n")
    writer.writerows(rows)
    return text.getvalue().encode(errors="replace")


def as_chart(findings: Findings, format: str) -> bytes:
    """A panel for each count of tokens, with what each layer adds to a step."""
    import matplotlib
    from matplotlib.figure import Figure

    steps = findings.steps()
    first = next(iter(steps.values()))
    layers = [trial.layer for trial in next(iter(first.values()))]
    thickness = 0.8 / (len(steps) + 1)
    size = (min(4 + 3 * len(first), 100), min(2 + len(layers) * (0.16 / thickness), 100))
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(1, len(first), sharey=True, squeeze=False)[0]
    for axes, tokens in zip(panels, first, strict=True):
        bf16 = [_milliseconds(trial)[1] for trial in first[tokens]]
        axes.barh(range(len(layers)), bf16, thickness, color="0.6", label="PyTorch's bf16")
        for place, (recipe, by_tokens) in enumerate(steps.items(), 1):
            ours = [_milliseconds(trial)[0] for trial in by_tokens[tokens]]
            bars = axes.barh(
                [row + place * thickness for row in range(len(layers))], ours, thickness, label=str(recipe)
            )
            axes.bar_label(bars, [f"{b / a:.2f}x" for a, b in zip(ours, bf16, strict=True)], padding=2, fontsize=7)
        speeds = [bf16 / ours for ours, bf16 in (_total_milliseconds(each[tokens]) for each in steps.values())]
        axes.set_title(f"{_tokens(tokens)}: {', '.join(f'{speed:.2f}x' for speed in speeds)}", fontsize=10)
        axes.set_xlabel("ms in a step")
        axes.margins(x=0.2)
        axes.spines[["top", "right"]].set_visible(False)
    labels = [f"{plain_text(layer.name, 60)}\n{_shape(layer)}" for layer in layers]
    panels[0].set_yticks([row + 0.4 - thickness / 2 for row in range(len(layers))], labels, fontsize=8)
    panels[0].set_ylim(len(layers) - thickness, -thickness)
    figure.suptitle(f"{plain_text(findings.title, 120)}: time of each layer, and speed-up over bf16")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    picture = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        save(figure, picture, format)
    return picture.getvalue()

"""Checks and times one layer on random weights, in each format and in PyTorch's bf16."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import scalemm
from scalemm import nn
from scalemm._replay import COLD_BYTES, Replay, cold_copies, cold_count, race
from scalemm.cli._findings import Limits, Recipe, Trial
from scalemm.cli._rank import Layer, Product

TOLERANCE = 2**-6
"""On an element's error over the sum of its size and the typical size. Rounding to bf16 takes a quarter of it."""
CHECKED_ROWS, CHECKED_COLUMNS = 32, 256
FAVOUR = 0.5
"""The spread of the experts' popularity, where that of a token's own liking is 1."""
UNQUANTIZED_KERNEL = "PyTorch's bf16 (not quantised)"


class Routing(NamedTuple):
    rows: list[int]
    """Of each expert."""
    m_indptr: Tensor


class Entrant(NamedTuple):
    run: Callable[[Any, Tensor, Routing], Tensor]
    states: list[Any]
    """Copies of the first argument of `run`, enough to keep each out of L2."""
    nbytes: int
    weight: scalemm.Quantized | None = None


def _normal(*shape: int, device: str, deviation: float = 1) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(0, deviation)


def uneven_rows(product: Product, tokens: int) -> list[int]:
    """How many rows each expert gets, from a router that favours some. A dense layer is one expert with them all."""
    if not product.experts:
        return [tokens]
    random = torch.Generator().manual_seed(tokens)
    popularity = FAVOUR * torch.randn(product.experts, generator=random)
    choices = (torch.randn(tokens, product.experts, generator=random) + popularity).topk(product.top_k).indices
    return choices.flatten().bincount(minlength=product.experts).tolist()


def _routing(rows: list[int], turn: int, device: str) -> Routing:
    """The same loads on each turn, but on the experts that have been idle longest, whose weights have left L2."""
    busy = [count for count in rows if count]
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0)).roll(-turn * len(busy)).tolist()
    loads = dict(zip(order, busy, strict=False))
    moved = [loads.get(expert, 0) for expert in range(len(rows))]
    return Routing(moved, torch.tensor([0, *itertools.accumulate(moved)], dtype=torch.int32, device=device))


def _bf16_entrant(weight: Tensor, bias: Tensor | None) -> Entrant:
    has_grouped_kernel = not weight.is_cuda or torch.cuda.get_device_capability()[0] in (9, 10)
    fits_it = len(weight) < 1024 and weight.shape[-1] % 8 == 0 and weight.shape[-2] % 8 == 0

    def run(weight: Tensor, x: Tensor, routing: Routing) -> Tensor:
        if weight.ndim == 2:
            return F.linear(x, weight, bias)
        if has_grouped_kernel and fits_it:
            return F.grouped_mm(x, weight.mT, offs=routing.m_indptr[1:])
        return torch.cat([F.linear(rows, weight[g]) for g, rows in enumerate(x.split(routing.rows)) if len(rows)])

    return Entrant(run, [each for (each,) in cold_copies((weight,), weight.nbytes, weight.device.type)], weight.nbytes)


def _our_entrant(weight: Tensor, bias: Tensor | None, recipe: Recipe) -> Entrant:
    quantized = scalemm.quantize(weight, recipe.format)
    layer = (nn.Linear if weight.ndim == 2 else nn.GroupedLinear)(quantized, bias, input_format=recipe.input_format)
    is_dense = weight.ndim == 2

    def run(layer: Callable[..., Tensor], x: Tensor, routing: Routing) -> Tensor:
        return layer(x) if is_dense else layer(x, routing.m_indptr)

    states = [each for (each,) in cold_copies((layer,), quantized.nbytes, weight.device.type)]
    return Entrant(run, states, quantized.nbytes, quantized)


def _spread(start: int, count: int, most: int, device: torch.device) -> Tensor:
    """Up to `most` indices, the first and the last among them."""
    steps = min(count, most)
    return start + torch.arange(steps, device=device) * (count - 1) // max(steps - 1, 1)


def _error(
    out: Tensor, x: Tensor, weight: scalemm.Quantized, bias: Tensor | None, recipe: Recipe, rows: list[int]
) -> float:
    """The worst over a sample of the first, the last and the busiest expert, against FP64 on the quantised values."""
    if recipe.input_format:
        x = scalemm.dequantize(scalemm.quantize(x, recipe.input_format), torch.float32)
    used, errors = [expert for expert, count in enumerate(rows) if count], []
    columns = _spread(0, out.shape[1], CHECKED_COLUMNS, out.device)
    for expert in {used[0], used[-1], rows.index(max(rows))}:
        sample = _spread(sum(rows[:expert]), rows[expert], CHECKED_ROWS, out.device)
        values = scalemm.dequantize(weight.matrices(expert) if len(weight.shape) == 3 else weight, torch.float32)
        exact = F.linear(x[sample].double(), values[columns].double(), None if bias is None else bias[columns].double())
        errors.append(((out[sample][:, columns] - exact).abs() / (exact.abs() + 1)).max())  # Results are of size 1.
    return float(torch.stack(errors).max().nan_to_num(math.inf))


def _replay(entrant: Entrant, x: Tensor, rows: list[int], read_bytes: float) -> Replay:
    device, copies = x.device.type, len(entrant.states)
    turns = range(cold_count(read_bytes, device))
    inputs = [(entrant.states[turn % copies], x.clone(), _routing(rows, turn // copies, device)) for turn in turns]
    return Replay(entrant.run, inputs, device)


def _applies(recipe: Recipe, product: Product) -> bool:
    formats = [scalemm.FORMATS[name] for name in recipe if name]
    return product.is_quantized and all(product.k % format.elements_per_byte == 0 for format in formats)


@torch.no_grad()
def run_trials(layer: Layer, recipes: Sequence[Recipe], counts: Sequence[int], device: str) -> Iterator[list[Trial]]:
    """Yields a trial of each recipe for each count of tokens. The layer's memory is let go after the last."""
    product = layer.product
    torch.manual_seed(0)
    weight = _normal(*product.shape, device=device, deviation=product.k**-0.5)
    bias = _normal(product.n, device=device) if product.has_bias else None
    entrants: dict[Recipe | None, Entrant] = {None: _bf16_entrant(weight, bias)}
    entrants |= {recipe: _our_entrant(weight, bias, recipe) for recipe in recipes if _applies(recipe, product)}
    for tokens in counts:
        rows = uneven_rows(product, tokens)
        x, routing = _normal(sum(rows), product.k, device=device), _routing(rows, 0, device)
        share_read = sum(map(bool, rows)) / len(rows)
        read = {key: x.nbytes + each.nbytes * share_read for key, each in entrants.items()}
        times = race({key: _replay(each, x, rows, read[key]) for key, each in entrants.items()})
        trials = []
        for recipe in recipes:
            key = recipe if recipe in entrants else None
            entrant, kernel, error = entrants[key], UNQUANTIZED_KERNEL, None
            if entrant.weight is not None:
                with scalemm.explain() as plans:
                    out = entrant.run(entrant.states[0], x, routing)
                kernel, error = plans[-1].kernel, _error(out, x, entrant.weight, bias, recipe, routing.rows)
            trial = Trial(
                layer=layer,
                recipe=recipe,
                tokens=tokens,
                rows=len(x),
                kernel=kernel,
                microseconds=times[key],
                bf16_microseconds=times[None],
                weight_bytes=entrant.nbytes,
                moved_bytes=read[key] + 2 * len(x) * product.n,
                error=error,
                is_right=error is None or error <= TOLERANCE,
            )
            trials.append(trial)
        yield trials
        if device == "cuda":
            torch.cuda.empty_cache()  # Each graph had a pool of its own.


def check_memory(layers: Sequence[Layer], recipes: int, tokens: int, device: str) -> None:
    """Refuses at once what would run out of memory minutes later, or be killed for it."""

    def needed(layer: Layer) -> float:
        product = layer.product
        weights = math.prod(product.shape) * (2 + 1.2 * recipes) + 4 * product.n * product.k
        activations = tokens * max(product.top_k, 1) * (product.n + product.k) * 4 * (recipes + 2)
        copies = 2 * COLD_BYTES * (recipes + 1) if device == "cuda" else 0
        return weights + activations + copies + 8 * tokens * product.experts

    if device == "cuda":
        free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    else:
        free = 1024 * int(re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[0])
    largest = max(layers, key=needed)
    if needed(largest) > free:
        raise MemoryError(
            f"{largest.name} needs about {needed(largest) / 1e9:.1f} GB of memory, but {free / 1e9:.1f} GB is free: "
            "raise --tp, or give fewer --tokens or --formats"
        )


@torch.no_grad()
def measure_limits(device: str) -> Limits:
    """The rates of a large copy and of PyTorch's large product."""
    on_gpu = device == "cuda"
    side, dtype = (8192, torch.bfloat16) if on_gpu else (512, torch.float32)  # The CPU's kernels multiply in f32.
    square = _normal(side, side, device=device).to(dtype)
    source = torch.ones(4 * COLD_BYTES if on_gpu else 32 << 20, dtype=torch.uint8, device=device)
    copy = Replay(torch.Tensor.copy_, [(torch.empty_like(source), source)], device)
    times = race({"copy": copy, "product": Replay(F.linear, [(square, square)], device)})
    has_fp8 = on_gpu and torch.cuda.get_device_capability() >= (8, 9)
    return Limits(2 * source.nbytes / times["copy"], 2 * side**3 / times["product"], 2 if has_fp8 else 1)

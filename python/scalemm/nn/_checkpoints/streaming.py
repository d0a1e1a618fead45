"""Quantising a checkpoint of transformers into another, a file at a time, with no model in memory."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from scalemm import FORMATS
from scalemm._checks import choose
from scalemm.nn._checkpoints.architecture import Architecture, Conversion
from scalemm.nn._checkpoints.disk import Disk
from scalemm.nn._checkpoints.dtypes import is_real
from scalemm.nn._checkpoints.expanded import FloatForm, values_of
from scalemm.nn._checkpoints.experts import Projection
from scalemm.nn._checkpoints.families import WRITERS
from scalemm.nn._checkpoints.families.family import FLOATS, Config, checked
from scalemm.nn._checkpoints.files import map_file, weight_files
from scalemm.nn._checkpoints.placement import Layer, Placement, default_family, has_scales_by_row
from scalemm.nn._checkpoints.shards import DEFAULT_SHARD_SIZE, size_in_bytes
from scalemm.nn._checkpoints.writing import Writer
from scalemm.nn._plain import Plain, stack_matrices
from scalemm.nn._quantizing import choose_sites
from scalemm.nn._siblings import fused_sets, quantize_under
from scalemm.nn._uploading import upload

_ELEMENTS_AT_A_TIME = {"cpu": 1 << 18, "cuda": 1 << 26}
"""When measuring an error, which takes several float32 copies."""


class Stored(NamedTuple):
    file: Path
    outline: Tensor
    """On the meta device."""


def list_tensors(folder: Path) -> dict[str, Stored]:
    stored = {}
    for file in weight_files(folder):
        for name, tensor in map_file(file)[0].items():
            if name in stored:
                raise ValueError(f"{name} is in the checkpoint twice, the second time in {file}")
            if tensor.is_floating_point() and not is_real(tensor):
                raise ValueError(f"the model is quantised already: {name} is {tensor.dtype}")
            stored[name] = Stored(file, tensor.to("meta"))
    return stored


class _Task(NamedTuple):
    """A stored tensor to quantise."""

    layers: list[str]
    """Those of the model that it holds weights of."""
    form: FloatForm | None = None
    """For a weight that is not stored as it came: one to expand, one with K first, or a stack."""
    conversion: Conversion | None = None
    """What turns the tensor into that form."""


class Quantizer:
    """Does to a checkpoint what `quantize_model` and `save_checkpoint` do to a model. `model` is on the meta device."""

    def __init__(
        self,
        model: Any,
        stored: Mapping[str, Stored],
        format: str,
        *,
        input_format: str | None,
        family: str | None,
        skip: Collection[str],
        portable: bool,
        device: str,
    ) -> None:
        self.stored, self.format, self.input_format, self.device = stored, format, input_format, torch.device(device)
        self._has_tensor_scale = FORMATS[format].has_global_scale or not FORMATS[format].block_rows
        self.architecture = Architecture(model, saving=False)
        sites = choose_sites(model, format, input_format, skip)
        layers = {
            name: Layer(site.outline, frozenset([(format, input_format)])) for site in sites for name in site.names
        }
        if not layers:
            raise ValueError("the model has no layer to quantise: each is skipped, tied or of another kind")
        chosen = choose("family", family or default_family(layers.values(), for_readers=True), WRITERS)
        self.placement = Placement(model, layers, chosen, portable)
        self.tasks: dict[str, _Task] = {}
        self.left: list[str] = []
        """The layers that `quantize_model` would quantise, but whose stored form does not allow it."""
        self._kin: dict[str, list[str]] = {}
        self._amax: dict[str, float] = {}
        self._errors: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        self._plan()
        for site in sites:
            if self._found.isdisjoint(site.names):
                raise ValueError(f"the weight of {site.names[0]} is missing from the checkpoint")
        if not self.tasks:
            raise ValueError(f"{self.left[0]} and the other layers are stored in a form that cannot be {format}")

    def _plan(self) -> None:
        architecture, outlines = self.architecture, self.placement.outlines
        state = architecture.model.state_dict()
        names = {architecture.model_name(name, state): name for name in self.stored}
        forms = {form.name: (layer, form) for layer in outlines for form in self.placement.float_forms(layer)}
        self._found: set[str] = set()
        for conversion in architecture.conversions(names, state):
            if conversion.target not in state:
                continue
            sources = [names[name] for name in conversion.sources]
            results = architecture.convert(conversion, lambda name: self.stored[names[name]].outline)
            if not (layers := [forms[name][0] for name in results if name in forms]):
                continue
            self._found.update(layers)
            for name in results.keys() & forms.keys():
                checked(" and ".join(sources[:3]), results[name], FLOATS, tuple(state[name].shape))
            form = forms.get(conversion.target, (None, None))[1]
            as_stored = len(layers) == len(results) and layers[0] not in self.placement.expanded
            as_stored &= all(name.endswith(".weight") and self.stored[name].outline.ndim == 2 for name in sources)
            as_stored &= not (form and form.is_transposed and conversion.converter is None)
            if as_stored and (
                conversion.converter is None
                or outlines[layers[0]].is_experts
                or has_scales_by_row(self.format, self.input_format)
            ):
                self.tasks |= {name: _Task(layers) for name in sources}
                self._note_kin_of_experts(sources if outlines[layers[0]].is_experts else [])
            elif form and len(sources) == len(results) == 1 and self._can_reshape(layers[0], conversion):
                self.tasks[sources[0]] = _Task(layers, form, conversion)
            else:
                self.left += layers
        self.tasks = {name: task for name, task in self.tasks.items() if {*task.layers}.isdisjoint(self.left)}
        dense = {task.layers[0]: name for name, task in self.tasks.items() if not outlines[task.layers[0]].is_experts}
        for layers in fused_sets({layer: outlines[layer].shape[1] for layer in dense}):
            self._kin |= dict.fromkeys(kin := [dense[layer] for layer in layers], kin)

    def _can_reshape(self, layer: str, conversion: Conversion) -> bool:
        """A stack's bias stays where it is. A converter must leave the name alone, as it runs again on loading."""
        outline, placement = self.placement.outlines[layer], self.placement
        keeps_stack = layer in placement.expanded or placement.family.stacks_experts
        if not (outline.is_experts or keeps_stack):
            return conversion.converter is None and placement.float_forms(layer)[0].is_transposed
        return conversion.target in conversion.sources and (keeps_stack or not outline.has_bias)

    def _note_kin_of_experts(self, matrices: list[str]) -> None:
        """An expert's gate and up projections share a scale."""
        by_expert = defaultdict(list)
        for name in matrices:
            by_expert[re.sub(r"\.\w+\.weight$", "", name)].append(name)
        self._kin |= {name: kin for kin in by_expert.values() for name in kin if len(kin) > 1}

    def run(self, folder: Path, config: Config, progress: bool) -> int:
        """Writes the weights and then `config` into an empty folder, and returns the size of the weights."""
        self.placement.warn_of_size()
        writer = Writer(folder, self.placement, size_in_bytes(DEFAULT_SHARD_SIZE))
        quantized = {layer for task in self.tasks.values() for layer in task.layers} - self.placement.expanded.keys()
        left = self.placement.unquantized(quantized)
        writer.unquantized += [*left, *map(self.placement.stored, left)]
        modules = dict(self.architecture.model.named_modules(remove_duplicate=False))
        tables = {f"{name}.weight" for name, module in modules.items() if isinstance(module, torch.nn.Embedding)}
        for name, (_, outline) in self.stored.items():  # Also those that the model has no place for.
            is_layer = name.endswith(".weight") and outline.ndim == 2 and name not in self.tasks
            if is_layer and self.architecture.model_name(name, tables) not in tables:
                writer.unquantized.append(name.removesuffix(".weight"))
        total = sum(each.outline.nbytes for each in self.stored.values())
        bar = tqdm(total=total, desc=f"Quantising to {self.format}", unit="B", unit_scale=True, disable=not progress)
        files = list(dict.fromkeys(each.file for each in self.stored.values()))
        with bar, Disk() as disk:
            writer.shards.on_written = disk.flush
            disk.fetch(files[0])
            for number, file in enumerate(files):
                for following in files[number + 1 : number + 2]:
                    disk.fetch(following)
                self._convert_file(file, writer, bar.update)
                writer.shards.end_file()  # This also lets go of the source's file.
        writer.close(config)
        return writer.shards.total_size

    def errors(self) -> dict[str, float]:
        """For each layer, the norm of the change in its weights over the norm of its weights."""
        return {layer: (change / size) ** 0.5 if size else 0.0 for layer, (change, size) in self._errors.items()}

    def _convert_file(self, file: Path, writer: Writer, advance: Callable[[int], object]) -> None:
        tensors = map_file(file)[0]
        for name, tensor in tensors.items():
            if (task := self.tasks.get(name)) is None:
                writer.shards.add(name, tensor)
            elif task.form is None:
                plain = self._quantize(task, name, tensor, self._shared_amax(name, tensors))
                self._add(writer, name.removesuffix(".weight"), plain, *task.layers)
            else:
                self._reshape(writer, name, task, task.form, tensors)
            advance(tensor.nbytes)

    def _add(self, writer: Writer, name: str, plain: Plain, *layers: str) -> None:
        is_expert = self.placement.outlines[layers[0]].is_experts
        # vLLM has no FP8 experts with 16-bit inputs, so the config names the inputs that it would choose.
        declared = self.format if is_expert and self.format in ("fp8", "fp8_row") and not self.input_format else None
        writer.add_layer(name, Projection(plain, self.input_format), *(() if is_expert else layers), inputs=declared)

    def _reshape(self, writer: Writer, name: str, task: _Task, form: FloatForm, tensors: dict[str, Tensor]) -> None:
        layer, placement = task.layers[0], self.placement
        assert task.conversion is not None
        (weight,) = self.architecture.convert(task.conversion, lambda _: tensors[name]).values()
        weight, outline = weight.mT if form.is_transposed else weight, placement.outlines[layer]
        if not outline.is_experts:
            plain = self._quantize(task, name, weight, self._shared_amax(name, tensors))
            if layer in placement.expanded:
                writer.shards.add(name, writer.expand(form, [Projection(plain, self.input_format)], outline.has_bias))
            else:
                self._add(writer, name.removesuffix(".weight"), plain, layer)
            return
        is_first = form == placement.float_forms(layer)[0]
        keeps_stack = layer in placement.expanded or placement.family.stacks_experts
        would_cross = outline.shape[2] % (FORMATS[self.format].block_rows or 1) != 0
        count = 2 if is_first and outline.activation == "swiglu" and (would_cross or not keeps_stack) else 1
        pieces: list[list[Plain]] = [[] for _ in range(count)]
        names = [] if keeps_stack else placement.matrices(layer)[slice(count) if is_first else slice(-1, None)]
        for number, matrix in enumerate(weight):
            amax = self._amax_of(matrix) if count > 1 and self._has_tensor_scale else None
            for piece, rows in enumerate(matrix.chunk(count)):
                plain = self._quantize(task, name, rows, amax)
                if keeps_stack:
                    pieces[piece].append(plain.to("cpu"))
                else:
                    self._add(writer, names[piece][number], plain, layer)
        if keeps_stack:
            stacks = [Projection(stack_matrices(piece), self.input_format) for piece in pieces]
            if layer in placement.expanded:
                writer.shards.add(name, writer.expand(form, stacks, outline.has_bias))
            else:
                writer.add_layer(name, stacks[0])

    def _amax_of(self, weight: Tensor) -> float:
        return float(torch.stack(upload(weight, self.device).aminmax()).abs().max())

    def _shared_amax(self, name: str, tensors: dict[str, Tensor]) -> float | None:
        """The largest magnitude among the weights that share a scale with this one. Some may lie in other files."""
        if name not in self._kin or not self._has_tensor_scale:
            return None
        if name not in self._amax:
            kin = self._kin[name]
            sizes = [self._amax_of(tensors[x] if x in tensors else map_file(self.stored[x].file)[0][x]) for x in kin]
            self._amax |= dict.fromkeys(kin, max(sizes))
        return self._amax[name]

    def _quantize(self, task: _Task, name: str, weight: Tensor, amax: float | None) -> Plain:
        weight = upload(weight, self.device)
        if not torch.stack(weight.aminmax()).isfinite().all():
            raise ValueError(f"{name} holds NaN or infinity")
        plain = Plain.of(quantize_under(weight, self.format, amax))
        block = FORMATS[self.format].block_rows or 1
        step = max(_ELEMENTS_AT_A_TIME[self.device.type] // weight.shape[1] // block, 1) * block
        squares = torch.zeros(2, dtype=torch.float64, device=self.device)
        for start in range(0, len(weight), step):
            rows = weight[start : start + step].float()
            change = values_of(plain.rows(start, start + len(rows)), torch.float32).sub_(rows)
            squares += torch.stack((change.norm(), rows.norm())).double().square()
        sums = self._errors[task.layers[0]]
        sums[:] = (old + new for old, new in zip(sums, squares.tolist(), strict=True))
        return plain

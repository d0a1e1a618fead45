"""What transformers knows of a model: its modules before any was quantised, and the names that its checkpoints use.

A stored name becomes the model's by renamings, and then by at most one converter, which may stack, join or cut
tensors. Converters know nothing of scales, so they are run on the numbers of rows, to learn where each row goes.
"""

from __future__ import annotations

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from functools import cached_property
from importlib import import_module
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from scalemm.nn._checkpoints.dtypes import main_dtype
from scalemm.nn._checkpoints.experts import JOINED, UNGATED, Projection
from scalemm.nn._plain import join_rows
from scalemm.nn._sites import Outline

_COMPILED = re.compile(r"(?<![^.])_orig_mod\.")


def is_pretrained(model: object) -> bool:
    """Whether it is a model of transformers, which this never imports for the sake of asking."""
    return isinstance(model, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def unwrapped(model: Module) -> Any:
    while isinstance(model, Module):
        if "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        elif isinstance(model, (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)):
            model = model.module
        else:
            break
    return model


def uncompiled(name: str) -> str:
    """The name that a module or tensor would have if torch.compile had wrapped none."""
    return _COMPILED.sub("", name)


def names_its_tensors(config: Any) -> bool:
    """Whether the config's `model_type` has names of its own for the tensors, which only that type's readers take.

    A config that was opened through another model's class keeps its type, but writes that of the class.
    """
    mapping = import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping
    return bool(getattr(config, "model_type", None) and mapping(config.model_type))


def float_twin(model: Any) -> Any:
    """The model as transformers builds it from its config, on the meta device. None if it needs more than that."""
    try:
        with torch.device("meta"):
            return type(model)._from_config(deepcopy(model.config), dtype=main_dtype(model))
    except (TypeError, ValueError, AttributeError, ImportError):
        return None


class Conversion(NamedTuple):
    """The tensors that one converter takes together, or one tensor that none takes."""

    target: str
    """The name of the first result."""
    converter: Any
    sources: dict[str, str | None]
    """The pattern that each tensor's name matched."""


class Architecture:
    """For a model that is not of transformers, every name stays as it is."""

    def __init__(self, model: Any, *, saving: bool) -> None:
        self.model, self.is_known = model, is_pretrained(model)
        transforms = self._transforms(saving) if self.is_known else []
        self._renamings = [each for each in transforms if not hasattr(each, "operations")]
        self._converters = [each for each in transforms if hasattr(each, "operations")]

    def _transforms(self, saving: bool) -> list[Any]:
        mapping = import_module("transformers.conversion_mapping").get_model_conversion_mapping
        transforms = mapping(self.model, add_legacy=not saving)
        if not saving:
            return list(transforms)
        # As in save_pretrained, those that loading used count. But transformers reads quantised experts only numbered.
        used = getattr(self.model, "_weight_conversions", None)
        if used is None or hasattr(self.model, "hf_quantizer"):
            transforms = [each for each in transforms if type(each).__name__ != "PrefixChange"]
        else:
            transforms = [*used, *(each for each in transforms if "experts.*" in each.source_patterns[0])]
        return [each.reverse_transform() for each in reversed(transforms)]

    @cached_property
    def twin(self) -> Any:
        return float_twin(self.model) if self.is_known else None

    @cached_property
    def twin_modules(self) -> dict[str, Module]:
        return {} if self.twin is None else dict(self.twin.named_modules(remove_duplicate=False))

    def kind(self, name: str) -> str | None:
        """What transformers has in a layer's place, or None if it has nothing there."""
        if (module := self.twin_modules.get(name)) is None:
            return None
        if isinstance(module, torch.nn.Linear) and type(module) is not torch.nn.Linear:
            return "subclass of Linear"
        return type(module).__name__

    def renamed(self, name: str) -> str:
        for renaming in self._renamings:
            name, _ = renaming.rename_source_key(name)
        return name

    def placed(self, name: str) -> str:
        """A base model reads the checkpoint of a model with a head, and the reverse, as in transformers."""
        prefix, head = self.model.base_model_prefix if self.is_known else "", name.partition(".")[0]
        if not prefix or hasattr(self.model, head):
            return name
        if head == prefix:
            return name.removeprefix(f"{prefix}.")
        return f"{prefix}.{name}" if hasattr(getattr(self.model, prefix, None), head) else name

    def model_name(self, name: str, own: Container[str]) -> str:
        """What the renamings make of a stored name, unless they lead away from one of the model's `own`."""
        renamed, kept = (self.placed(uncompiled(each)) for each in (self.renamed(name), name))
        return kept if kept in own and renamed not in own else renamed

    def conversions(self, names: Iterable[str], own: Container[str] = ()) -> list[Conversion]:
        """No converter leads away from one of the model's `own` names."""
        found: dict[tuple[str, bool], Conversion] = {}
        for name in names:
            conversion, pattern = Conversion(name, None, {}), None
            for converter in self._converters:
                target, matched = converter.rename_source_key(name)
                if matched is not None:
                    if name not in own or target in own:
                        conversion, pattern = Conversion(target, converter, {}), matched
                    break
            found.setdefault((conversion.target, pattern is None), conversion).sources[name] = pattern
        return list(found.values())

    def convert(self, conversion: Conversion, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        if conversion.converter is None:
            return {conversion.target: read(conversion.target)}
        converter = deepcopy(conversion.converter)
        for name in sorted(conversion.sources, key=natural_order):
            converter.add_tensor(conversion.target, name, conversion.sources[name], read(name))
        try:
            results = converter.convert(conversion.target, model=self.twin or self.model, config=self.model.config)
        except (RuntimeError, ValueError, IndexError, KeyError) as error:
            raise ValueError(f"{next(iter(conversion.sources))} and its kin do not make {conversion.target}") from error
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}

    def convert_weights(self, conversion: Conversion, weights: Mapping[str, Projection]) -> dict[str, Projection]:
        """Empty if the converter does more than move whole rows, or if moving them would change a value."""
        input_format, *others = {each.input_format for each in weights.values()}
        plains = {name: weights[name].plain for name in conversion.sources}
        starts = dict(zip(plains, accumulate((each.shape[-2] for each in plains.values()), initial=0), strict=False))

        def row_numbers(name: str) -> Tensor:
            *stack, rows, _ = plains[name].shape
            numbers = torch.arange(starts[name], starts[name] + rows, device="cpu")
            return torch.stack((numbers, ~numbers), -1).expand(*stack, rows, 2).contiguous()

        try:
            results, moved = self.convert(conversion, row_numbers), {}
        except ValueError:
            return {}
        if others or (whole := join_rows(*plains.values())) is None:
            return {}
        for name, result in results.items():
            if result.ndim != whole.data.ndim or result.shape[-1] != 2:
                return {}
            numbers = result.reshape(-1, *result.shape[-2:])[0]
            if not torch.equal(numbers[:, 0], ~numbers[:, 1]) or not (rows := whole.take_rows(numbers[:, 0])):
                return {}
            moved[name] = Projection(rows, input_format)
        return moved

    def numbered_experts(self, outlines: Mapping[str, Outline]) -> dict[str, list[list[str]]]:
        """For saving: of the experts that are stored a matrix at a time, each projection's stored names."""
        stacks: dict[str, Tensor] = {}  # Each has a number for each expert and projection.
        count = 0
        for layer, outline in outlines.items():
            for name in (UNGATED if outline.activation == "ungated" else JOINED) if outline.is_experts else ():
                numbers = torch.arange(outline.shape[0] * (2 if name == JOINED[0] else 1), device="cpu") + count
                stacks[f"{layer}.{name}"], count = numbers.view(outline.shape[0], -1), count + len(numbers)
        names: dict[int, str] = {}
        for conversion in self.conversions(stacks):
            if conversion.converter is not None and "*" in conversion.target:
                # Two rows and two columns to a matrix, as converters drop axes of length one.
                results = self.convert(
                    conversion, lambda x: stacks[x][..., None].repeat(1, 1, 2).repeat_interleave(2, 1)
                )
                names |= {int(x[0, 0]): self.renamed(name).removesuffix(".weight") for name, x in results.items()}
        found: dict[str, list[list[str]]] = defaultdict(list)
        for stack, numbers in stacks.items():
            if int(numbers[0, 0]) in names:
                found[stack.rpartition(".")[0]] += [[names[number] for number in each] for each in numbers.T.tolist()]
        return dict(found)

    def tied_names(self, names: Sequence[str]) -> list[str]:
        """Of the names of one tensor, those that it has to be stored under."""
        if self.twin is None:
            return [names[0]]
        followers = getattr(self.twin, "all_tied_weights_keys", None) or {}
        return [name for name in names if name not in followers] or [names[0]]

    def fails_with_packed(self, layers: Iterable[str]) -> bool:
        """Whether transformers fails if these layers stay packed until their first call.

        They have no `weight` while it initialises each module, and then get one in bfloat16.
        """
        if not self.is_known or (twin := float_twin(self.model)) is None:
            return False
        if main_dtype(self.model) != torch.bfloat16:
            return True
        modules = dict(twin.named_modules(remove_duplicate=False))
        for module in modules.values():
            module._is_hf_initialized = False
        for name in modules.keys() & layers:
            modules[name]._parameters.pop("weight", None)
        try:
            with torch.device("meta"):
                twin.initialize_weights()
        except AttributeError:
            return True
        return False

    def spare_pattern(self) -> re.Pattern[str]:
        """Matches the tensors that published checkpoints hold, and that transformers has no use for."""
        if not self.is_known:
            return re.compile("(?!)")
        patterns = [r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"^(model\.)?mtp\."]
        patterns += self.model._keys_to_ignore_on_load_unexpected or ()
        config = self.model.config.get_text_config()
        # The layers that predict further tokens, for engines that speculate, are numbered after the model's own.
        if isinstance(count := getattr(config, "num_nextn_predict_layers", None), int):
            patterns += [rf"layers\.{config.num_hidden_layers + more}\." for more in range(min(count, 64))]
        return re.compile("|".join(f"(?:{pattern})" for pattern in patterns))

    @cached_property
    def _dtype_plan(self) -> Iterable[str]:
        return self.model._get_dtype_plan(main_dtype(self.model)) if self.is_known else ()

    def keeps_float32(self, name: str) -> bool:
        return any(re.search(pattern.replace("*", ".*"), name) for pattern in self._dtype_plan)


def natural_order(name: str) -> list[tuple[int, str]]:
    """Puts expert 2 before expert 10."""
    return [(len(step) if step.isdigit() else 0, step) for step in name.split(".")]


def computed_buffers(model: Module) -> Iterator[tuple[str, Tensor]]:
    """Values for the buffers that no checkpoint holds, such as rotary frequencies, as transformers computes them."""
    if not is_pretrained(model):
        for prefix, child in model.named_children():
            yield from ((f"{prefix}.{name}", value) for name, value in computed_buffers(child))
    elif (twin := float_twin(model)) is not None:
        names = defaultdict(list)
        for name, buffer in list(twin.named_non_persistent_buffers(remove_duplicate=False)):
            names[buffer].append(name)
        for buffer, aliases in names.items():
            value = torch.full_like(buffer, torch.nan if buffer.is_floating_point() else 0, device="cpu")
            for owner, _, attribute in (name.rpartition(".") for name in aliases):
                setattr(twin.get_submodule(owner), attribute, value)
        for module in twin.modules():
            module._is_hf_initialized = False
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            twin.initialize_weights()
        for name, buffer in twin.named_non_persistent_buffers(remove_duplicate=False):
            if not buffer.is_meta and not buffer.isnan().any():
                yield name, buffer

"""Which of a model's layers are better left unquantised, and why."""

from __future__ import annotations

import dis
import inspect
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cache
from types import CodeType
from typing import Any

import torch
from torch.nn import Module

from scalemm.nn._experts import Experts
from scalemm.nn._layers import Linear, QuantizedLayer
from scalemm.nn._originals import float_weights, is_conv1d, source_names
from scalemm.nn._sites import Site
from scalemm.nn._weight import writes_in_place

OUTPUT_HEAD = "lm_head"
_NO_VALUES = ("dtype", "device", "shape", "size", "is_cuda")

Modules = Mapping[str, Module]


def _matches(name: str, pattern: str) -> bool:
    """Whether the pattern fits some run of the name's dotted parts."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def skipped_names(modules: Modules, skip: Collection[str]) -> set[str]:
    for pattern in skip:
        if pattern != OUTPUT_HEAD and not any(_matches(name, pattern) for name in modules):
            raise ValueError(f"skip holds {pattern!r}, which matches no module of the model")
    heads = {_output_head(module) for module in modules.values()} if OUTPUT_HEAD in skip else set()
    return {name for name, module in modules.items() if module in heads or any(_matches(name, each) for each in skip)}


def _output_head(model: Any) -> Module | None:
    """transformers knows a model's head under any name."""
    try:
        head = model.get_output_embeddings()
    except (AttributeError, NotImplementedError):
        return None
    return head if isinstance(head, Module) else None


def _attribute_chains(code: CodeType) -> Iterator[tuple[str, ...]]:
    """Each dotted expression of a function: ("self", "proj", "weight") for `self.proj.weight`."""
    chain: list[str] = []
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(step.argval)
        elif step.opname == "STORE_ATTR":
            chain += [step.argval, "copy_"]
        elif step.opname != "EXTENDED_ARG":
            if len(chain) > 1:
                yield tuple(chain)
            # Python 3.13 loads two variables with one instruction.
            chain = [str(step.argval[-1] if isinstance(step.argval, tuple) and step.argval else step.argval)]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _attribute_chains(constant)


@cache
def _uses_of_weights(kind: type) -> tuple[set[str], set[str], set[str]]:
    """The layers that a class calls, those whose weights it reads, and those whose weights it needs to be tensors."""
    methods = {
        name: member
        for base in reversed(kind.__mro__)
        if base.__name__ not in ("Module", "PreTrainedModel") and not base.__name__.endswith("Mixin")
        for name, member in vars(base).items()
        if inspect.isfunction(member) and not any(word in name for word in ("init", "reset", "resize", "tie_"))
    }
    called, read, changed = set(), set(), set()
    for method in methods.values():
        for root, *path in _attribute_chains(getattr(inspect.unwrap(method), "__code__", method.__code__)):
            at = path.index("weight") if "weight" in path else len(path)
            layer, use = ".".join(path[:at]), "".join(path[at + 1 : at + 2])
            if use == "data" or writes_in_place(use):
                changed.add(layer)
            elif root == "self" and at == len(path):
                called.add(layer)
            elif root == "self" and use not in _NO_VALUES:
                read.add(layer)
    return called, read, changed


def _ancestors(modules: Modules, name: str) -> Iterator[tuple[Any, str]]:
    """Each with the name that the module has within it."""
    steps = name.split(".")
    for depth in range(len(steps)):
        yield modules[".".join(steps[:depth])], ".".join(steps[depth:])


def _is_used_as_a_tensor(modules: Modules, name: str) -> bool:
    for ancestor, path in _ancestors(modules, name):
        called, read, changed = _uses_of_weights(ancestor.__class__)
        if path in read and (path not in called or is_conv1d(modules[name])):
            return True
        # PEFT may add an adapter to the tensor itself, and DoRA takes its norm.
        if path == "base_layer" and (
            hasattr(ancestor, "parameter_name") or any(getattr(ancestor, "use_dora", {}).values())
        ):
            return True
        if any(f".{path}".endswith(f".{layer}") for layer in changed):
            return True
    return False


def _is_router(modules: Modules, name: str) -> bool:
    for ancestor, path in _ancestors(modules, name):
        child = path.partition(".")[0]
        if child == "router" or ("experts" in ancestor._modules and child.endswith(("gate", "router"))):
            return True
    return False


def _is_adapter(modules: Modules, name: str) -> bool:
    """PEFT's layers list the children that it trains."""
    return any(
        path.partition(".")[0] in getattr(type(ancestor), "adapter_layer_names", ())
        for ancestor, path in _ancestors(modules, name)
    )


def _tied_modules(modules: Modules) -> set[Module]:
    unique = set(modules.values())
    owners = Counter(parameter for module in unique for parameter in module.parameters(recurse=False))
    return {module for module in unique if any(p.ndim > 1 and owners[p] > 1 for p in module.parameters())}


def _kept_in_float32(modules: Modules, sites: Collection[Site]) -> set[str]:
    """The float32 layers of a 16-bit model, and those that transformers keeps so in any model."""
    dtypes = {}
    for site in sites:
        layer = modules[site.names[0]]
        layer = layer.down if isinstance(layer, Experts) else layer
        weight = layer.weight if isinstance(layer, QuantizedLayer) else float_weights(layer)[0]
        if not _is_adapter(modules, site.names[0]):
            dtypes[site.names[0]] = weight.dtype
    wide = {name for name, dtype in dtypes.items() if dtype == torch.float32}
    if 2 * len(wide) <= len(dtypes):
        return wide
    strict = getattr(modules[""], "_keep_in_fp32_modules_strict", None) or ()
    return {name for name in wide if any(_matches(name, pattern) for pattern in strict)}


def reasons_to_leave(modules: Modules, sites: Collection[Site]) -> dict[str, str]:
    """By the first name of each site that should stay as it is. These are no surprise, and so get no warning."""
    tied, in_float32 = _tied_modules(modules), _kept_in_float32(modules, sites)
    rules = {
        "it is quantised already": lambda name: isinstance(modules[name], (Linear, Experts)),
        "it is an adapter": lambda name: _is_adapter(modules, name),
        "it is a router": lambda name: _is_router(modules, name),
        "its weight is tied to another": lambda name: modules[name] in tied,
        "it is kept in float32": in_float32.__contains__,
        "its weight is used as a tensor": lambda name: _is_used_as_a_tensor(modules, name) or _is_set(modules[name]),
    }
    reasons = {
        site.names[0]: next((reason for reason, holds in rules.items() if any(map(holds, site.names))), None)
        for site in sites
    }
    return {name: reason for name, reason in reasons.items() if reason}


def _is_set(layer: Module) -> bool:
    """Whether the weight comes from no parameter or buffer, so that other code must be setting it."""
    return source_names(layer).isdisjoint({*layer._parameters, *layer._buffers, *layer._modules} - {"bias"})


def unknown_layers(modules: Modules, sites: Collection[Site]) -> list[str]:
    """Linear layers and experts that no layer of ours can stand in for."""
    known = {name for site in sites for name in site.names}

    def is_layer(module: Module) -> bool:
        if isinstance(module, torch.nn.Linear) or is_conv1d(module):
            return True
        return "expert" in type(module).__name__.lower() and any(p.ndim > 1 for p in module.parameters(recurse=False))

    return [
        name
        for name, module in modules.items()
        if is_layer(module)
        and known.isdisjoint(name.rsplit(".", cut)[0] for cut in range(name.count(".") + 1))
        and not _is_router(modules, name)
    ]

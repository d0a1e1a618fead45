"""Moves an MLP's SiluAndMul into the product before it. That saves a launch, and a trip through memory."""

from __future__ import annotations

import ast
import inspect
import re
import textwrap
from functools import cache
from typing import Any

import torch
from vllm.model_executor.layers.activation import SiluAndMul

_NAMES = {"gate_up_proj", "act_fn"}
_ADJACENT_CALLS = re.compile(
    r"^    (\w+), _ = self\.gate_up_proj\(\w+\)\n"
    r"    (\w+) = (?:self\.act_fn\(\1\)|maybe_fused_act_quant\(self\.act_fn, \1, self\.down_proj\))$",
    re.MULTILINE,
)


@cache
def feeds_only_its_activation(kind: Any) -> bool:
    """Whether nothing but `act_fn` sees what `gate_up_proj` gives in this class, and `act_fn` sees nothing else.

    Some MLPs scale or adapt the values between the two. The source shows every branch, which a trace would not.
    """
    members = [member for base in kind.__mro__ for name, member in vars(base).items() if name != "__init__"]
    users = [each for each in members if inspect.isfunction(each) and _NAMES.intersection(each.__code__.co_names)]
    if users != [kind.forward]:
        return False
    try:
        source = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(kind.forward))))
    except (OSError, SyntaxError):
        return False
    if not (calls := _ADJACENT_CALLS.search(source)):
        return False
    product, activated = calls.groups()
    before, after = source[: calls.start()], source[calls.end() :]
    is_read_again = product != activated and re.search(rf"\b{product}\b", after)
    return not (is_read_again or any(name in before + after for name in _NAMES))


def take_activation(mlp: Any, layer: Any) -> str | None:
    """Removes the activation from `mlp` and gives its name, if `layer` can apply it with no other effect."""
    if getattr(mlp, "gate_up_proj", None) is not layer or getattr(layer, "gather_output", True):
        return None
    holder, name = mlp, "act_fn"
    # Later releases run some of transformers' models, and add this wrapper once they have found the same pattern.
    if type(wrapper := getattr(mlp, name, None)).__name__ == "ActAndMulQuant":
        holder, name = wrapper, "act"
    elif "forward" in vars(mlp) or not feeds_only_its_activation(mlp.__class__):
        return None
    if type(getattr(holder, name, None)) is not SiluAndMul:
        return None
    setattr(holder, name, torch.nn.Identity())
    return "swiglu"

"""The matrix products that one rank of a model runs, found from its config alone."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
import transformers
from torch.nn import Module

from scalemm._checks import ceil_div
from scalemm.cli._model import OWN_KERNELS, building
from scalemm.nn._choosing import OUTPUT_HEAD
from scalemm.nn._originals import float_weights
from scalemm.nn._quantizing import choose_sites
from scalemm.nn._sites import Site, find_sites

_TOP_K_NAMES = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")
_NUMBERED_EXPERT = re.compile(r"(.*\bexperts)\.(?:expert_)?(\d+)(\..+)")
N, K = -2, -1  # The axes of a weight.


class Product(NamedTuple):
    """What decides a layer's time. `experts` and `top_k` are 0 in a dense one."""

    n: int
    k: int
    has_bias: bool
    is_quantized: bool
    experts: int = 0
    top_k: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.experts, self.n, self.k) if self.experts else (self.n, self.k)


class Layer(NamedTuple):
    name: str
    repeats: int
    product: Product


class Rank(NamedTuple):
    layers: list[Layer]
    other_parameters: int
    """Those of embeddings, norms, routers and the like. It lacks what an output head shares with an embedding."""


def empty_model(config: dict[str, Any]) -> Any:
    """transformers' model on the meta device. Of one that also takes images or sound, it is the language model."""
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    with building({key: value for key, value in config.items() if key != "quantization_config"}) as whole:
        parsed = whole if whole.is_encoder_decoder else whole.get_text_config()
        if type(parsed) not in causal and type(parsed) not in transformers.MODEL_MAPPING:
            parsed = whole  # Mllama's language model is built only from that.
        is_causal = type(parsed) in causal and not parsed.is_encoder_decoder
        auto: Any = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
        return auto.from_config(parsed, dtype=torch.bfloat16, trust_remote_code=False, **OWN_KERNELS)


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _split_axes(model: Any, shapes: dict[str, tuple[int, ...]]) -> dict[str, int]:
    """The axis along which each linear layer is split among ranks, for those that are."""
    plan = getattr(model, "_tp_plan", None) or {}
    blocks = defaultdict(list)
    for name in shapes:
        blocks[_parent(name)].append(name)
    axes: dict[str, int] = {}
    for names in blocks.values():
        styles = {name: str(plan[key]) for name in names for key in plan if fnmatchcase(name, key)}
        axes |= {name: N for name, style in styles.items() if "colwise" in style}
        axes |= {name: K for name, style in styles.items() if "rowwise" in style}
        # With no plan, a block that fans out from the hidden state and back is split as engines split any such block.
        hidden = shapes[names[0]][K]
        last = next((name for name in reversed(names) if shapes[name][N] == hidden), None)
        others = [name for name in names if name != last]
        if not styles and last and others and all(shapes[name][K] == hidden for name in others):
            axes |= dict.fromkeys(others, N) | {last: K}
    return axes


def _share(size: int, tp: int, what: str) -> int:
    if size % tp:
        raise ValueError(f"--tp {tp} does not divide the {size} {what}")
    return size // tp


def _linear_share(model: Any, name: str, size: int, axis: int, tp: int) -> int:
    block, heads = model.get_submodule(_parent(name)), getattr(model.config, "num_attention_heads", None)
    if "Attention" in type(block).__name__ and isinstance(heads, int):
        _share(heads, tp, "attention heads")
        shared_heads = getattr(model.config, "num_key_value_heads", None) or heads
        head_size = getattr(block, "head_dim", None) or 0
        if axis == N and size == shared_heads * head_size:
            # With more ranks than heads for keys and values, several ranks hold the same one.
            return head_size * (1 if tp % shared_heads == 0 else _share(shared_heads, tp, "key and value heads"))
    return _share(size, tp, f"{'output' if axis == N else 'input'} features of {name}")


def _top_k(model: Any, name: str, experts: int) -> int:
    block = list(model.get_submodule(_parent(name)).modules())
    stated = [getattr(module, "top_k", None) for module in block]
    stated += [getattr(model.config, key, None) for key in _TOP_K_NAMES]
    stated += [int(found[1]) for module in block if (found := re.search(r"Top(\d+)Router", type(module).__name__))]
    top_k = next((value for value in stated if isinstance(value, int)), None)
    if top_k is None:
        raise ValueError(f"the config does not say how many of {name} each token uses")
    if not 0 < top_k <= experts:
        raise ValueError(f"the config sends each token to {top_k} of {experts} experts")
    return top_k


def _products(model: Any, sites: list[Site], quantized: set[str], tp: int) -> Iterator[tuple[str, Product]]:
    dense = {site.names[0]: site.outline.shape for site in sites if not site.outline.is_experts}
    axes = _split_axes(model, dense)
    if tp > 1 and not axes and len(dense) == len(sites):
        raise ValueError(f"transformers has no plan to split a {model.config.model_type}, so --tp must be 1")
    for site in sites:
        name, is_quantized = site.names[0], site.names[0] in quantized
        if site.outline.is_experts:
            experts, hidden, width = site.outline.shape
            share = _share(width, tp, f"inner features of {name}")
            first_rows = float_weights(model.get_submodule(name))[0].shape[N] // width * share
            routing = experts, _top_k(model, name, experts)
            first = "gate_up_proj" if first_rows > share else "up_proj"
            yield f"{name}.{first}", Product(first_rows, hidden, False, is_quantized, *routing)
            yield f"{name}.down_proj", Product(hidden, share, False, is_quantized, *routing)
            continue
        shape = list(site.outline.shape)
        if model.get_submodule(name) is model.get_output_embeddings():
            shape[N] = ceil_div(shape[N], tp)  # Engines pad the vocabulary.
        elif name in axes:
            shape[axes[name]] = _linear_share(model, name, shape[axes[name]], axes[name], tp)
        product = Product(shape[N], shape[K], site.outline.has_bias, is_quantized)
        if not (numbered := _NUMBERED_EXPERT.fullmatch(name)):
            yield from ((each, product) for each in site.names)
        elif numbered[2] == "0":  # Experts that are modules of their own count as one stack.
            experts = len(model.get_submodule(numbered[1]))
            top_k = _top_k(model, numbered[1], experts)
            yield numbered[1] + numbered[3], product._replace(has_bias=False, experts=experts, top_k=top_k)


def _joint_name(names: list[str]) -> str:
    """Such as "self_attn.k_proj, v_proj": each name from its block on, and each parent once."""
    short = list(dict.fromkeys(re.sub(r"^.*?\.\d+\.", "", name) for name in names))
    parents = [None, *map(_parent, short)]
    parts = [name.rpartition(".")[2] if _parent(name) == parents[i] else name for i, name in enumerate(short)]
    return ", ".join(parts[:4]) + (f" and {len(parts) - 4} more" if len(parts) > 4 else "")


def _other_parameters(model: Module, sites: list[Site], tp: int) -> int:
    inside = {
        id(each)
        for site in sites
        for each in model.get_submodule(site.names[0]).parameters()
        if each.ndim == len(site.outline.shape)  # Not a bias.
    }
    tables = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    others = [each for each in model.parameters() if id(each) not in inside]
    return sum(ceil_div(each.numel(), tp) if id(each) in tables else each.numel() for each in others)


def rank_of(model: Any, tp: int) -> Rank:
    """The distinct layers of one of `tp` ranks. Those that `quantize_model` would leave are not quantised."""
    sites = [site for site in find_sites(model) if 0 not in site.outline.shape]
    quantized = {site.names[0] for site in choose_sites(model, "fp8", None, (OUTPUT_HEAD,))}
    if not quantized:
        raise ValueError(f"a {model.config.model_type} has no layer that scalemm can quantise")
    names = defaultdict(list)
    for name, product in _products(model, sites, quantized, tp):
        names[product].append(name)
    layers = [Layer(_joint_name(alike), len(alike), product) for product, alike in names.items()]
    return Rank(layers, _other_parameters(model, sites, tp))

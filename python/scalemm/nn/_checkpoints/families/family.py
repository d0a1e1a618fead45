"""A family of checkpoints reads its config, and turns a layer's stored tensors into a `Plain` and back."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import torch
from torch import Tensor

from scalemm._checks import check_choice
from scalemm.nn._layers import FLOATS as FLOATS
from scalemm.nn._plain import Plain

Config: TypeAlias = dict[str, Any]
Shape: TypeAlias = tuple[int, ...]
FP8_CACHE = {"type": "float", "num_bits": 8, "strategy": "tensor", "symmetric": True, "dynamic": False}
"""An FP8 key-value cache, in the words of compressed-tensors, through which one family tells another."""


class Scheme(NamedTuple):
    """How a layer is quantised."""

    format: str
    input_format: str | None = None
    """What scalemm quantises the input to."""
    calibrated: bool = False
    """Whether the config has the input quantised under a stored scale."""
    has_zero_points: bool = False
    has_order: bool = False
    """Whether the config has the columns of a group scattered, by GPTQ's activation order."""


class Contents(NamedTuple):
    """What the config of a checkpoint has to describe."""

    schemes: Mapping[str, Scheme]
    """By the layer's stored name."""
    aliases: Mapping[str, Sequence[str]]
    """The model's names for those layers, against which transformers matches a config."""
    unquantized: list[str]
    cache_scheme: Config | None
    earlier: Config
    """The settings of the checkpoint that the model came from, if that is of this family."""
    fails_with_packed: Callable[[list[str]], bool]
    """Whether transformers fails if these layers, by the model's names, stay packed until their first call."""


def checked(name: str, tensor: Tensor | None, dtypes: Collection[torch.dtype], *shapes: Shape) -> Tensor:
    """The tensor, which may be stored in any of `shapes`, in the first of them."""
    if tensor is None:
        raise ValueError(f"{name} is missing from the checkpoint")
    check_choice(f"the dtype of {name}", tensor.dtype, dtypes)
    if shapes and tensor.shape not in shapes:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)} but must have shape {shapes[0]}")
    return tensor.reshape(shapes[0]) if shapes else tensor


def check_finite(name: str, scales: Tensor) -> None:
    """By their extremes alone, as a model has up to billions. Bytes are powers of two."""
    if not scales.numel():
        return
    if scales.itemsize > 1:
        is_finite = all(math.isfinite(end.item()) for end in scales.aminmax())
    else:
        # These have no infinity. NaN is a byte of ones, in e4m3 with either sign.
        kinds = (torch.uint8, torch.int8) if scales.dtype == torch.float8_e4m3fn else (torch.uint8,)
        is_finite = all(scales.view(kind).amax().item() < torch.iinfo(kind).max for kind in kinds)
    if not is_finite:
        raise ValueError(f"{name} holds NaN or infinity")


class Parts:
    """The stored tensors of one layer, by the last part of their names, such as "weight_scale"."""

    def __init__(self, layer: str, tensors: Mapping[str, Tensor], names: Mapping[str, str] | None = None) -> None:
        self.layer, self.tensors, self.names = layer, tensors, names or {}
        self.unread = dict.fromkeys(tensors)

    def name(self, part: str) -> str:
        return self.names.get(part, f"{self.layer}.{part}")

    def first(self, synonyms: Sequence[str]) -> str:
        """The name that this writer gave a part."""
        return next((part for part in synonyms if part in self.tensors), synonyms[0])

    def read(self, part: str, dtypes: Collection[torch.dtype], *shapes: Shape) -> Tensor:
        self.unread.pop(part, None)
        return checked(self.name(part), self.tensors.get(part), dtypes, *shapes)

    def transposed(self) -> Parts:
        """For a stack that is stored with K first."""
        tensors = {part: tensor.mT if tensor.ndim == 3 else tensor for part, tensor in self.tensors.items()}
        return Parts(self.layer, tensors, self.names)


class Family(ABC):
    """The checkpoints of one kind of `quantization_config`. An instance reads the layers of one checkpoint."""

    name: ClassVar[str]
    """Its name as the `family` of `save_checkpoint`."""
    methods: ClassVar[tuple[str, ...]]
    """Its values of `quant_method`."""
    parts: ClassVar[tuple[str, ...]]
    """The last parts of the names of a layer's tensors, but for "bias"."""
    formats: ClassVar[tuple[str, ...]] = ()
    """Those that it writes."""
    read_by_transformers: ClassVar[tuple[str, ...] | None] = None
    """The kinds of layer that transformers reads quantised, as `Architecture.kind` has them; None if it reads none."""
    needs_whole_blocks: ClassVar[bool] = False
    """Whether transformers cannot read a row that ends in part of a block."""
    stacks_experts: ClassVar[bool] = False
    """Whether it holds gpt-oss's experts, and nothing else."""
    side_file: ClassVar[tuple[str, str] | None] = None
    """A file beside config.json that may hold the settings, and their key in it, or "" if they are all of it."""
    has_spare_biases: ClassVar[bool] = False
    """Whether its writers may store a bias of zeros for a layer that has none."""

    def __init__(self, settings: Config) -> None:
        self.settings = settings

    @classmethod
    def claims(cls, settings: Config) -> bool:
        return str(settings.get("quant_method")).lower() in cls.methods

    def scheme(self, name: str, *aliases: str) -> Scheme:
        """How the config has the layer of this stored name quantised. `aliases` are other names that it may use."""
        subject = f"cannot load {name}.weight"
        try:
            return self._scheme((name, *aliases))
        except ValueError as error:
            raise ValueError(f"{subject}: in the quantisation config, {error}") from error
        except KeyError as error:
            raise ValueError(f"{subject}: the quantisation config lacks {error}") from error
        except (AttributeError, TypeError, OverflowError, RecursionError, re.error) as error:
            raise ValueError(f"{subject}: the quantisation config is malformed: {error}") from error

    def decode(self, name: str, tensors: Mapping[str, Tensor], shape: Shape | None = None) -> Plain:
        """The layer of this stored name, from its tensors by the last part of their names.

        A tensor that the scheme has no use for is refused. `shape` is the ([G,] N, K) that the weight must have.
        """
        parts = Parts(name, tensors)
        return self.read(parts, self.scheme(name), shape)

    def read(self, parts: Parts, scheme: Scheme, shape: Shape | None = None) -> Plain:
        shape = shape or self.stored_shape(parts, scheme)
        plain = self._read(parts, scheme, shape)
        if "bias" in parts.tensors:
            plain = plain._replace(bias=parts.read("bias", FLOATS, shape[:-1]))
        for part in parts.unread:
            raise ValueError(f"{parts.name(part)} has no place in a layer of {plain.format}")
        return plain

    def cache_scheme(self) -> Config | None:
        """How the config has an engine quantise its key-value cache."""
        return None

    @abstractmethod
    def stored_shape(self, parts: Parts, scheme: Scheme) -> Shape:
        """The weight's ([G,] N, K), going by its tensors."""

    @abstractmethod
    def _scheme(self, names: Sequence[str]) -> Scheme: ...

    @abstractmethod
    def _read(self, parts: Parts, scheme: Scheme, shape: Shape) -> Plain: ...

    @classmethod
    def declare(cls, name: str, plain: Plain, input_format: str | None) -> Scheme:
        """The scheme that the config will give such a layer. It promises no tensor that `plain` lacks."""
        raise NotImplementedError

    @classmethod
    def encode(cls, name: str, plain: Plain, scheme: Scheme) -> dict[str, Tensor]:
        """The layer's tensors, by their whole names."""
        raise NotImplementedError

    @classmethod
    def describe(cls, contents: Contents) -> Config:
        """The `quantization_config`. A key whose value is None is left out."""
        raise NotImplementedError

    @classmethod
    def side_config(cls, settings: Config) -> Config:
        """The contents of `side_file`."""
        raise NotImplementedError

"""`quant_method` "gptq", of AutoGPTQ and GPTQModel. Its two versions differ in their zero points alone."""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from scalemm._checks import check_choice
from scalemm.nn._checkpoints.families import integers
from scalemm.nn._checkpoints.families.family import Config, Contents, Family, Parts, Scheme, Shape
from scalemm.nn._plain import Plain

_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}
_LAST_TO_BORROW = (7, 7)
"""The last release of GPTQModel that is known to subtract from whole words, so that a field borrows from the next."""
_HEAD = "lm_head"


def _version_of(settings: Config) -> str:
    return str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()


def _fields(format: str) -> Config:
    return {"bits": integers.bits_of(format), "group_size": integers.group_size_of(format)}


class GptqV2(Family):
    name = "gptq_v2"
    methods = ("gptq",)
    parts = ("qweight", "qzeros", "scales", "g_idx")
    formats = integers.ROW_FORMATS
    side_file = ("quantize_config.json", "")
    has_spare_biases = True

    @classmethod
    def claims(cls, settings: Config) -> bool:
        """AutoGPTQ's own file left `quant_method` out."""
        is_gptq = super().claims(settings) or ("quant_method" not in settings and "bits" in settings)
        return is_gptq and (_version_of(settings) == GptqV2.name) == (cls is GptqV2)

    @cached_property
    def _overrides(self) -> list[tuple[re.Pattern[str], Config]]:
        """The first that matches a layer counts. One that starts with "-:" names layers that are not quantised."""
        dynamic = self.settings.get("dynamic") or {}
        return [(re.compile(key.removeprefix("+:")), dynamic[key]) for key in dynamic if not key.startswith("-:")]

    def _scheme(self, names: Sequence[str]) -> Scheme:
        check_choice("checkpoint_format", _version_of(self.settings), (Gptq.name, GptqV2.name))
        check_choice("is_marlin_format", self.settings.get("is_marlin_format"), (None, False))
        own = next((fields for pattern, fields in self._overrides if any(map(pattern.match, names))), {})
        fields = self.settings | own
        return Scheme(integers.integer_format(fields["bits"], fields.get("group_size", 128)))

    def stored_shape(self, parts: Parts, scheme: Scheme) -> Shape:
        *stack, words, rows = integers.matrix_shape(parts, "qweight", *integers.WORDS)
        k, groups = words * 32 // integers.bits_of(scheme.format), parts.tensors.get("g_idx")
        return (*stack, rows, k if groups is None or groups.ndim == 0 else groups.shape[-1])

    def _read(self, parts: Parts, scheme: Scheme, shape: Shape) -> Plain:
        (*stack, rows, k), bits = shape, integers.bits_of(scheme.format)
        groups = integers.count_groups(parts, scheme.format, k)
        words = parts.read("qweight", integers.WORDS, (*stack, integers.word_count(k, bits), rows))
        stored = parts.read("qzeros", integers.WORDS, (*stack, groups, integers.word_count(rows, bits)))
        zeros = integers.signed(self._zero_point_codes(parts.name("qzeros"), stored, bits, rows).mT, bits)
        scales = integers.read_scales(parts, "scales", (*stack, groups, rows)).mT
        plain = integers.integer_plain(scheme.format, integers.data_in(words.mT, bits, k), scales, zeros)
        needs_order = self.settings.get("desc_act") and groups > 1 and not self.settings.get("static_groups")
        return integers.sorted_by_group(plain, parts, "g_idx") if needs_order or "g_idx" in parts.tensors else plain

    def _zero_point_codes(self, name: str, words: Tensor, bits: int, rows: int) -> Tensor:
        return integers.codes_in(words, bits, rows)

    @classmethod
    def _stored_zero_points(cls, name: str, codes: Tensor) -> Tensor:
        return codes

    @classmethod
    def declare(cls, name: str, plain: Plain, input_format: str | None) -> Scheme:
        if plain.input_scale is not None:
            raise ValueError(f"{name} has an input scale, which family {cls.name!r} does not hold")
        return Scheme(plain.format, has_zero_points=plain.zero_points is not None, has_order=plain.k_order is not None)

    @classmethod
    def encode(cls, name: str, plain: Plain, scheme: Scheme) -> dict[str, Tensor]:
        bits = integers.bits_of(plain.format)
        tensors = {
            "qweight": integers.words_of(integers.natural_codes(plain), bits).mT,
            "qzeros": integers.words_of(cls._stored_zero_points(name, integers.zero_point_codes(plain)).mT, bits),
            "scales": integers.narrowed(plain.scales).mT,
            "g_idx": integers.groups_of_columns(plain),
        }
        return integers.named_tensors(name, plain, tensors)

    @classmethod
    def describe(cls, contents: Contents) -> Config:
        schemes = contents.schemes
        ((usual, _),) = Counter(scheme.format for scheme in schemes.values()).most_common(1)
        dynamic: Config = {f"-:^{re.escape(name)}$": {} for name in contents.unquantized if name != _HEAD}
        dynamic |= {f"+:^{re.escape(name)}$": _fields(x.format) for name, x in schemes.items() if x.format != usual}
        return _fields(usual) | {
            "quant_method": "gptq",
            "checkpoint_format": cls.name,
            "sym": not any(scheme.has_zero_points for scheme in schemes.values()),
            "desc_act": any(scheme.has_order for scheme in schemes.values()),
            "lm_head": _HEAD in schemes,
            "dynamic": dynamic or None,
        }

    @classmethod
    def side_config(cls, settings: Config) -> Config:
        return settings


class Gptq(GptqV2):
    """Version 1 stores each zero point less one. Writers differ in what becomes of a zero point of 0."""

    name = "gptq"
    _has_warned = False

    def _borrows(self) -> bool:
        meta = self.settings.get("meta")
        release = re.search(
            r"gptqmodel:(\d{1,9})\.(\d{1,9})", str(meta.get("quantizer")) if isinstance(meta, dict) else ""
        )
        return release is not None and (int(release[1]), int(release[2])) <= _LAST_TO_BORROW

    def _zero_point_codes(self, name: str, words: Tensor, bits: int, rows: int) -> Tensor:
        codes, most = integers.codes_in(words, bits, rows), (1 << bits) - 1
        if not self._has_warned and (codes == most).any():
            self._has_warned = True
            warnings.warn(
                f"{name} holds a field of {most}, on which the writers of GPTQ's version 1 disagree. It is read as a "
                "zero point of 0: check the model's quality, or use a checkpoint in gptq_v2",
                stacklevel=2,
            )
        if self._borrows():
            return integers.codes_in((words.long() + _ONE_IN_EACH_FIELD[bits]).to(torch.int32), bits, rows)
        return codes + 1 & most

    @classmethod
    def _stored_zero_points(cls, name: str, codes: Tensor) -> Tensor:
        if not codes.all():
            raise ValueError(f"{name} has a zero point of 0, which readers of 'gptq' misread: use family 'gptq_v2'")
        return codes - 1

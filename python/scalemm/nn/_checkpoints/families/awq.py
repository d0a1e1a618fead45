"""`quant_method` "awq", in AutoAWQ's layout "gemm": words run along N, with their fields interleaved."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from scalemm._checks import check_choice
from scalemm.nn._checkpoints.families import integers
from scalemm.nn._checkpoints.families.family import Config, Contents, Family, Parts, Scheme, Shape
from scalemm.nn._plain import Plain

_OUTPUT_OF_FIELD = [0, 2, 4, 6, 1, 3, 5, 7]
_FIELD_OF_OUTPUT = [_OUTPUT_OF_FIELD.index(output) for output in range(8)]
_OLD_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}


def _codes_in(words: Tensor) -> Tensor:
    """With N first."""
    fields = integers.codes_in(words, 4, 8 * words.shape[-1])
    return fields.reshape(*words.shape, 8)[..., _FIELD_OF_OUTPUT].flatten(-2).mT


def _words_of(codes: Tensor) -> Tensor:
    return integers.words_of(codes.mT.unflatten(-1, (-1, 8))[..., _OUTPUT_OF_FIELD].flatten(-2), 4)


class Awq(Family):
    name = "awq"
    methods = ("awq",)
    parts = ("qweight", "qzeros", "scales")
    formats = tuple(format for format in integers.ROW_FORMATS if integers.bits_of(format) == 4)
    side_file = ("quant_config.json", "")

    def __init__(self, settings: Config) -> None:
        super().__init__({_OLD_KEYS.get(key, key): value for key, value in settings.items()})

    @classmethod
    def claims(cls, settings: Config) -> bool:
        return super().claims(settings) or ("quant_method" not in settings and "w_bit" in settings)

    def _scheme(self, names: Sequence[str]) -> Scheme:
        settings = self.settings
        for key in ("version", "format", "checkpoint_format"):
            check_choice(key, str(settings.get(key) or "gemm").lower(), ("gemm",))
        if str(settings.get("backend")).lower() == "llm-awq":
            raise ValueError("backend is 'llm-awq', whose layout scalemm does not read")
        return Scheme(integers.integer_format(settings.get("bits", 4), settings.get("group_size", 128), (4,)))

    def stored_shape(self, parts: Parts, scheme: Scheme) -> Shape:
        *stack, k, words = integers.matrix_shape(parts, "qweight", *integers.WORDS)
        return (*stack, 8 * words, k)

    def _read(self, parts: Parts, scheme: Scheme, shape: Shape) -> Plain:
        *stack, rows, k = shape
        _check_rows(parts.layer, rows)
        groups = integers.count_groups(parts, scheme.format, k)
        codes = _codes_in(parts.read("qweight", integers.WORDS, (*stack, k, rows // 8)))
        zeros = _codes_in(parts.read("qzeros", integers.WORDS, (*stack, groups, rows // 8)))
        scales = integers.read_scales(parts, "scales", (*stack, groups, rows)).mT
        return integers.integer_plain(scheme.format, integers.data_of(codes, 4), scales, integers.signed(zeros, 4))

    @classmethod
    def declare(cls, name: str, plain: Plain, input_format: str | None) -> Scheme:
        if plain.k_order is not None or plain.input_scale is not None:
            raise ValueError(f"{name} has an activation order or an input scale, and family 'awq' holds neither")
        return Scheme(plain.format)

    @classmethod
    def encode(cls, name: str, plain: Plain, scheme: Scheme) -> dict[str, Tensor]:
        _check_rows(name, plain.shape[-2])
        tensors = {
            "qweight": _words_of(integers.natural_codes(plain)),
            "qzeros": _words_of(integers.zero_point_codes(plain)),
            "scales": integers.narrowed(plain.scales).mT,
        }
        return integers.named_tensors(name, plain, tensors)

    @classmethod
    def describe(cls, contents: Contents) -> Config:
        format, *others = sorted({scheme.format for scheme in contents.schemes.values()})
        if others:
            raise ValueError(f"the model has layers in {format} and in {others[0]}, but family 'awq' holds one format")
        return {
            "quant_method": "awq",
            "version": "gemm",
            "bits": 4,
            "group_size": integers.group_size_of(format),
            "zero_point": True,
            "modules_to_not_convert": contents.unquantized,
        }

    @classmethod
    def side_config(cls, settings: Config) -> Config:
        kept = {key: settings[key] for key in ("version", "zero_point", "modules_to_not_convert")}
        return kept | {old: settings[new] for old, new in _OLD_KEYS.items()}


def _check_rows(name: str, rows: int) -> None:
    if rows % 8:
        raise ValueError(f"{name} has {rows} output features, but AWQ needs a multiple of 8")

"""`quant_method` "fp8": the blocks of DeepSeek, Qwen and Kimi, and the one scale a tensor of AutoFP8 and Mistral."""

from __future__ import annotations

from collections.abc import Sequence

from scalemm._checks import check_choice, choose
from scalemm.nn._checkpoints.families.family import FP8_CACHE, Config, Contents, Scheme
from scalemm.nn._checkpoints.families.floats import FloatFamily, Layout, calibrated, parts_of
from scalemm.nn._plain import Plain

# Despite its name, weight_scale_inv is a multiplier.
_SCALES = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight")
_BLOCKS = Layout(("weight",), _SCALES)
_TENSOR = _BLOCKS._replace(input_scale=("input_scale", "activation_scale", "act_scale", "qscale_act"))
_BLOCK_FORMATS = {(128, 128): "fp8_128x128", (1, 128): "fp8_1x128", (1, 32): "mxfp8"}
_BLOCK_INPUTS = {None: "fp8_1x128", "float": "fp8_1x128", "ue8m0": "fp8_1x128_pow2"}
"""By `scale_fmt`."""
_LAYOUTS = {"fp8": _TENSOR, "mxfp4": _BLOCKS, **dict.fromkeys(_BLOCK_FORMATS.values(), _BLOCKS)}


class Fp8(FloatFamily):
    name = "deepseek"
    methods = ("fp8", "mxfp8")
    layouts = _LAYOUTS
    parts = parts_of(layouts)
    formats = ("fp8_128x128",)
    read_by_transformers = ("Linear", "numbered experts")

    def _scheme(self, names: Sequence[str]) -> Scheme:
        settings = self.settings
        check_choice("fmt", settings.get("fmt") or "e4m3", ("e4m3", "e4m3fn", "float8_e4m3fn"))
        inputs = str(settings.get("activation_scheme", "dynamic")).lower()
        block_inputs = choose("scale_fmt", settings.get("scale_fmt"), _BLOCK_INPUTS)
        block = settings.get("weight_block_size", [1, 32] if settings["quant_method"] == "mxfp8" else None)
        if block is None:
            check_choice("with no weight_block_size, scale_fmt", settings.get("scale_fmt"), (None, "float"))
            schemes = {"dynamic": Scheme("fp8", "fp8"), "static": calibrated("fp8")}
            return choose("activation_scheme", inputs, schemes)
        check_choice("activation_scheme", inputs, ("dynamic",))
        expert_dtype = settings.get("expert_dtype") or settings.get("store_dtype") or "fp8"
        check_choice("expert_dtype", expert_dtype, ("fp8", "fp4", "mxfp4"))
        if expert_dtype != "fp8" and "experts" in names[0].split("."):
            return Scheme("mxfp4", block_inputs)
        check_choice("weight_block_size", block, [list(size) for size in _BLOCK_FORMATS])
        format = _BLOCK_FORMATS[block[0], block[1]]
        return Scheme(format, "mxfp8" if format == "mxfp8" else block_inputs)

    def cache_scheme(self) -> Config | None:
        return FP8_CACHE if self.settings.get("kv_cache_scheme") else None

    @classmethod
    def declare(cls, name: str, plain: Plain, input_format: str | None) -> Scheme:
        check_choice(f"the input_format of {name}", input_format, (None, *dict.fromkeys(_BLOCK_INPUTS.values())))
        if input_format == "fp8_1x128_pow2" and not (plain.scales.frexp().mantissa == 0.5).all():
            input_format = None  # "ue8m0" speaks of the weight's scales too, which engines then round.
        return Scheme(plain.format, input_format or "fp8_1x128")

    @classmethod
    def describe(cls, contents: Contents) -> Config:
        are_powers = all(scheme.input_format == "fp8_1x128_pow2" for scheme in contents.schemes.values())
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "weight_block_size": [128, 128],
            "activation_scheme": "dynamic",
            "scale_fmt": "ue8m0" if are_powers else contents.earlier.get("scale_fmt"),
            "modules_to_not_convert": contents.unquantized,
            "kv_cache_scheme": "static" if contents.cache_scheme else None,
            **dict.fromkeys(("ignored_layers", "modules_to_convert", "expert_dtype", "store_dtype")),
        }

"""NVIDIA's ModelOpt: one `quant_algo` for the model, or one for each layer."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from scalemm._checks import check_choice, choose
from scalemm.nn._checkpoints.families.family import FP8_CACHE, Config, Contents, Scheme
from scalemm.nn._checkpoints.families.floats import FloatFamily, Layout, calibrated, parts_of, static_format
from scalemm.nn._plain import Plain

_ALGORITHMS = {
    "NVFP4": calibrated("nvfp4"),
    "W4A16_NVFP4": Scheme("nvfp4"),
    "FP8": calibrated("fp8"),
    "W8A16_FP8": Scheme("fp8"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8_row", "fp8_row"),
    "FP8_PB_WO": Scheme("fp8_128x128"),
    "MXFP8": Scheme("mxfp8", "mxfp8"),
}
_NAMES = {scheme: name for name, scheme in _ALGORITHMS.items()}
_GROUP_SIZES = {"nvfp4": 16, "fp8_128x128": 128, "mxfp8": 32}
_FP8 = Layout(("weight",), ("weight_scale",), input_scale=("input_scale",), scalar_shape=())


def _algorithm(scheme: Scheme) -> Config:
    return {"quant_algo": _NAMES[scheme]} | ({"group_size": 16} if scheme.format == "nvfp4" else {})


class ModelOpt(FloatFamily):
    name = "modelopt"
    methods = ("modelopt", "modelopt_fp4", "modelopt_mixed", "modelopt_mxfp8")
    layouts = {scheme.format: _FP8 for scheme in _NAMES} | {"nvfp4": _FP8._replace(global_scale=("weight_scale_2",))}
    parts = parts_of(layouts)
    formats = tuple(layouts)
    side_file = ("hf_quant_config.json", "quantization")

    def __init__(self, settings: Config) -> None:
        nested = settings.get("quantization")
        outer = {key: value for key, value in settings.items() if key != "quantization"}
        super().__init__(outer | nested if isinstance(nested, dict) else settings)

    @classmethod
    def claims(cls, settings: Config) -> bool:
        return super().claims(settings) or ("quant_method" not in settings and "quant_algo" in settings)

    def _scheme(self, names: Sequence[str]) -> Scheme:
        fields = self.settings
        for key in ("pre_quant_scale", "has_zero_point", "weight_scale_encoding"):
            check_choice(key, fields.get(key), (None, False))
        if str(fields.get("quant_algo")).upper() == "MIXED_PRECISION":
            # An entry may name the experts that a layer is one of.
            owners = (name.rsplit(".", steps)[0] for steps in range(3) for name in names)
            if not (owner := next((owner for owner in owners if owner in fields["quantized_layers"]), None)):
                raise ValueError("quantized_layers does not list it")
            fields = fields["quantized_layers"][owner]
        scheme = choose("quant_algo", str(fields.get("quant_algo")).upper(), _ALGORITHMS)
        if size := _GROUP_SIZES.get(scheme.format):
            check_choice("group_size", fields.get("group_size") or size, (size,))
        return scheme

    def cache_scheme(self) -> Config | None:
        scheme = self.settings.get("kv_cache_scheme") or self.settings.get("kv_cache_quant_algo")
        # Some versions have the algorithm's name in place of a scheme.
        return scheme if isinstance(scheme, dict) else FP8_CACHE if str(scheme).upper() == "FP8" else None

    @classmethod
    def declare(cls, name: str, plain: Plain, input_format: str | None) -> Scheme:
        if plain.format not in ("nvfp4", "fp8"):
            (scheme,) = (scheme for scheme in _NAMES if scheme.format == plain.format)
            check_choice(f"the input_format of {name}", input_format, (None, scheme.input_format or "fp8_1x128"))
            return scheme
        check_choice(f"the input_format of {name}", input_format, (None, static_format(plain.format)))
        return Scheme(plain.format) if plain.input_scale is None else calibrated(plain.format)

    @classmethod
    def encode(cls, name: str, plain: Plain, scheme: Scheme) -> dict[str, Tensor]:
        tensors = super().encode(name, plain, scheme)
        if plain.format == "fp8_row":
            tensors[f"{name}.weight_scale"] = plain.scales[:, 0]
        elif plain.format == "fp8_128x128":
            tensors[f"{name}.weight_scale"] = plain.scales[:, None, :, None]
        return tensors

    @classmethod
    def describe(cls, contents: Contents) -> Config:
        settings: Config = {"quant_method": "modelopt", "group_size": None, "config_groups": None}
        if len(schemes := set(contents.schemes.values())) == 1:
            settings |= _algorithm(schemes.pop()) | {"quantized_layers": None}
        else:
            layers = {name: _algorithm(scheme) for name, scheme in contents.schemes.items()}
            settings |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
        if contents.cache_scheme:
            algorithm = "NVFP4" if contents.cache_scheme.get("num_bits") == 4 else "FP8"
            settings |= {"kv_cache_quant_algo": algorithm, "kv_cache_scheme": contents.cache_scheme}
        # Readers of config.json look for the first of these, and readers of the side file for the second.
        return settings | {"ignore": contents.unquantized, "exclude_modules": contents.unquantized}

    @classmethod
    def side_config(cls, settings: Config) -> Config:
        own = {key: settings[key] for key in settings if key not in ("quant_method", "ignore", "kv_cache_scheme")}
        return {"producer": {"name": "scalemm"}, "quantization": {"kv_cache_quant_algo": None, **own}}

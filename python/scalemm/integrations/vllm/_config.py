"""Claims a checkpoint when the user asks for scalemm. Any release of vLLM must be able to import this module."""

from __future__ import annotations

from copy import deepcopy
from importlib import import_module
from typing import Any

import torch
import vllm
from vllm.model_executor.layers.quantization import (
    QUANTIZATION_METHODS,
    QuantizationConfig,
    get_quantization_config,
    register_quantization_config,
)

import scalemm
from scalemm.integrations._versions import NOT_QUANTIZED, check_version

NAME = "scalemm"
_STOCK_KEY = "scalemm_stock_method"


def _stock_method(settings: dict[str, Any], hf_config: Any) -> str:
    """The method that vLLM would choose without our flag."""
    for name in QUANTIZATION_METHODS:
        if claimed := get_quantization_config(name).override_quantization_method(settings, None, hf_config=hf_config):
            return str(claimed)
    return str(settings["quant_method"])


@register_quantization_config(NAME)
class ScalemmConfig(QuantizationConfig):
    """Never instantiated: `from_config` gives vLLM's own config for the checkpoint, but with our choice of methods.

    Models ask their config for its class, name and block size, and it knows which layers are left unquantised and how
    the cache is scaled. All of that stays as it is without the flag.
    """

    def __new__(cls) -> Any:
        raise ValueError(NOT_QUANTIZED)

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def override_quantization_method(cls, hf_quant_cfg: Any, user_quant: Any, hf_config: Any = None) -> str | None:
        if user_quant != NAME:
            return None
        check_version("vLLM", vllm.__version__)
        # The choice may depend on the model's config, which from_config is not given.
        method = _stock_method(hf_quant_cfg, hf_config)
        for owner in (hf_config, getattr(hf_config, "text_config", None)):
            for key in ("quantization_config", "compression_config"):
                if isinstance(settings := getattr(owner, key, None), dict):
                    settings[_STOCK_KEY] = method
        return NAME

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        settings = {key: value for key, value in config.items() if key != _STOCK_KEY}
        try:
            family = scalemm.nn.family_of(settings)
        except ValueError as error:
            raise ValueError(f"scalemm cannot read this checkpoint: {error}") from error
        method = config.get(_STOCK_KEY) or _stock_method(settings, None)
        stock = get_quantization_config(method).from_config(deepcopy(settings))
        chooser = import_module("scalemm.integrations.vllm._choosing").VllmChooser(stock, family)
        stock.get_quant_method, stock.apply_vllm_mapper = chooser.get_quant_method, chooser.apply_vllm_mapper
        stock.get_supported_act_dtypes, stock.get_min_capability = cls.get_supported_act_dtypes, cls.get_min_capability
        return stock

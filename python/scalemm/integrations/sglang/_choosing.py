"""Which of SGLang's layers scalemm runs. Importing this module hooks SGLang's loader."""

from __future__ import annotations

import logging
from typing import Any, ClassVar

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.quantization.kv_cache import BaseKVCacheMethod
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_exec

from scalemm.integrations._choosing import Chooser
from scalemm.integrations._receiving import NO_SAVING, Receiver
from scalemm.integrations.sglang._methods import ScalemmLinearMethod, ScalemmMoEMethod


class SglangChooser(Chooser):
    engine, cache_method, logger = "SGLang", BaseKVCacheMethod, logging.getLogger("sglang.scalemm")
    kinds: ClassVar[dict[str, type]] = {"experts": FusedMoE, "linear": LinearBase}

    def __init__(self, stock: Any, model: Any, load_format: str) -> None:
        super().__init__(stock, model.scalemm_family)
        self.load_format = load_format
        ranks = ("kv_lora_rank", "q_lora_rank")
        self.has_latent_attention = any(getattr(model.hf_text_config, rank, None) for rank in ranks)

    def apply_weight_name_mapper(self, mapper: Any) -> None:
        type(self.stock).apply_weight_name_mapper(self.stock, mapper)
        self.learn_names(mapper)

    def our_method(self, layer: Any, prefix: str) -> Any:
        if self.has_latent_attention:
            raise NotImplementedError("this model's own kernels read its weights")
        # SGLang builds a model with its device as the default.
        receiver = Receiver(self.family, torch.empty(0).device, self.load_format)
        is_invariant = get_exec().deterministic.enable_deterministic_inference
        if isinstance(layer, FusedMoE):
            return ScalemmMoEMethod(layer, receiver, self.stored(prefix), is_invariant)
        return ScalemmLinearMethod(layer, receiver, self.stored_projections(prefix), is_invariant)


def _take_over(stock: Any, model: Any, loading: Any, *rest: Any, **more: Any) -> None:
    if stock is not None and hasattr(model, "scalemm_family"):
        chooser = SglangChooser(stock, model, getattr(loading.load_format, "value", loading.load_format))
        stock.get_quant_method = chooser.get_quant_method
        stock.apply_weight_name_mapper = chooser.apply_weight_name_mapper
        stock.get_supported_act_dtypes, stock.get_min_capability = lambda: [torch.bfloat16, torch.float16], lambda: 80


def _refuse_saving(*arguments: Any, **more: Any) -> None:
    raise NotImplementedError(NO_SAVING)


for _loader in ("ShardedStateLoader", "RemoteModelLoader"):
    HookRegistry.register(f"sglang.srt.model_loader.loader.{_loader}.save_model", _refuse_saving, HookType.BEFORE)
HookRegistry.register("sglang.srt.model_loader.loader.get_quant_config", _take_over, HookType.AFTER)
HookRegistry.apply_hooks()

"""Which of vLLM's layers scalemm runs."""

from __future__ import annotations

from typing import Any, ClassVar

from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod

from scalemm.integrations._choosing import Chooser
from scalemm.integrations.vllm._compiling import prepare_inductor
from scalemm.integrations.vllm._experts import ScalemmMoEMethod
from scalemm.integrations.vllm._linear import ScalemmLinearMethod


class VllmChooser(Chooser):
    engine, cache_method = "vLLM", BaseKVCacheMethod
    logger = init_logger("vllm.scalemm")  # vLLM prints only what is logged under its own name.
    kinds: ClassVar[dict[str, type]] = {"experts": RoutedExperts, "linear": LinearBase}

    def apply_vllm_mapper(self, mapper: Any) -> None:
        type(self.stock).apply_vllm_mapper(self.stock, mapper)
        self.learn_names(mapper)

    def our_method(self, layer: Any, prefix: str) -> Any:
        prepare_inductor()
        if self.stock.get_name() == "deepseek_v4_fp8":
            raise NotImplementedError("this model's own kernels read its weights")
        if isinstance(layer, RoutedExperts):
            return ScalemmMoEMethod(layer, self.family, self.stored(prefix))
        return ScalemmLinearMethod(layer, self.family, self.stored_projections(prefix))

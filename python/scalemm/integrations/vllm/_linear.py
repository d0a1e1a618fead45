"""vLLM's linear layers."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from vllm import envs
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.linear import LinearMethodBase

from scalemm.integrations._linear import LinearMethod
from scalemm.integrations.vllm._receiving import receiver
from scalemm.nn import Family

_KNOWN = ("Replicated", "ColumnParallel", "MergedColumnParallel", "QKVParallel", "RowParallel")
_KNOWN_LOADERS = {getattr(linear, f"{name}Linear").weight_loader for name in _KNOWN}


class ScalemmLinearMethod(LinearMethod, LinearMethodBase):
    def __init__(self, layer: Any, family: Family, names: list[str]) -> None:
        if getattr(type(layer), "weight_loader", None) not in _KNOWN_LOADERS or vars(layer).get("padding_size"):
            raise NotImplementedError(f"{type(layer).__name__} arranges its weights in its own way")
        super().__init__(receiver(family), names, bool(envs.VLLM_BATCH_INVARIANT))

    def rank(self, layer: Any) -> int:
        return int(layer.tp_rank)

    def gather(self, layer: Any, x: Tensor) -> Tensor:
        result: Tensor = tensor_model_parallel_all_gather(x)
        return result

"""vLLM's linear layers."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn.modules.module import register_module_module_registration_hook
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.linear import LinearMethodBase

from scalemm.integrations._linear import LinearMethod
from scalemm.integrations.vllm._gating import take_activation
from scalemm.integrations.vllm._receiving import VllmReceiver
from scalemm.nn import Family

_KNOWN = ("Replicated", "ColumnParallel", "MergedColumnParallel", "QKVParallel", "RowParallel")
_KNOWN_LOADERS = {getattr(linear, f"{name}Linear").weight_loader for name in _KNOWN}


class ScalemmLinearMethod(LinearMethod, LinearMethodBase):
    def __init__(self, layer: Any, family: Family, names: list[str]) -> None:
        if getattr(type(layer), "weight_loader", None) not in _KNOWN_LOADERS or vars(layer).get("padding_size"):
            raise NotImplementedError(f"{type(layer).__name__} arranges its weights in its own way")
        super().__init__(VllmReceiver(family), names, bool(envs.VLLM_BATCH_INVARIANT))
        self.has_lora = get_current_vllm_config().lora_config is not None
        self.owners: list[Any] = []
        """The modules that hold the layer."""

    def take_activation(self, layer: Any) -> str | None:
        # An adapter's result is added between the product and the activation.
        return take_activation(self.owners[0], layer) if len(self.owners) == 1 and not self.has_lora else None

    def rank(self, layer: Any) -> int:
        return int(layer.tp_rank)

    def gather(self, layer: Any, x: Tensor) -> Tensor:
        result: Tensor = tensor_model_parallel_all_gather(x)
        return result


def _note_owner(owner: Any, name: str, layer: Any) -> None:
    """vLLM shows a method its layer, but never the model."""
    if isinstance(method := getattr(layer, "__dict__", {}).get("quant_method"), ScalemmLinearMethod):
        method.owners.append(owner)


register_module_module_registration_hook(_note_owner)

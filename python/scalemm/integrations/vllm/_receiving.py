"""What a `Receiver` needs to know of vLLM."""

from __future__ import annotations

import logging
from hashlib import sha256
from typing import Any

from vllm.config import get_current_vllm_config

import scalemm
from scalemm.integrations._receiving import Receiver
from scalemm.integrations.vllm._refusing import guard_workers
from scalemm.nn import Family


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """vLLM warns of each tensor whose dtype is not its parameter's, but our empty parameters convert nothing."""
    return not ("into parameter with dtype" in str(record.msg) and record.getMessage().endswith("torch.uint8"))


logging.getLogger("vllm.model_executor.models.utils").addFilter(_is_worth_logging)


class VllmReceiver(Receiver):
    def __init__(self, family: Family) -> None:
        guard_workers()
        config = get_current_vllm_config()
        super().__init__(family, config.device_config.device, config.load_config.load_format)
        self._cache_key = config.additional_config

    def close(self, layer: Any) -> None:
        """vLLM finds compiled graphs by its config, but they also depend on our release and a checkpoint's values."""
        super().close(layer)
        if isinstance(self._cache_key, dict):
            facts: list[Any] = [self._cache_key.get("scalemm"), scalemm.__version__]
            for weight, input_format, *_ in layer.quant_method.products:
                facts.append((weight.format, weight.shape, weight.nbytes, input_format))
            self._cache_key["scalemm"] = sha256(repr(facts).encode()).hexdigest()

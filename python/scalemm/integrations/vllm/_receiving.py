"""What a `Receiver` needs to know of vLLM."""

from __future__ import annotations

import logging
from typing import Any

from vllm.config import get_current_vllm_config

from scalemm.integrations._receiving import Receiver
from scalemm.integrations.vllm._compiling import add_to_cache_key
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
        self._config = config

    def close(self, layer: Any) -> None:
        super().close(layer)
        add_to_cache_key(self._config, layer.quant_method)

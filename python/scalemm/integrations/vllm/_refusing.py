"""Stops vLLM from saving, replacing or discarding weights that are not among its model's parameters."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from scalemm.integrations._receiving import NO_RELOADING, NO_SAVING
from scalemm.integrations.vllm._config import NAME

_REFUSALS = {
    "reload_weights": NO_RELOADING,
    "start_weight_update": NO_RELOADING,
    "update_weights": NO_RELOADING,
    "save_sharded_state": NO_SAVING,
    "save_tensorized_model": NO_SAVING,
    "sleep": "sleep level 2 discards the weights, which scalemm cannot load again: use level 1",
}


def _refusing(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    @wraps(method)
    def refusing(worker: Any, *arguments: Any, **more: Any) -> Any:
        keeps_weights = name == "sleep" and more.get("level", arguments[0] if arguments else 1) == 1
        if worker.model_config.quantization == NAME and not keeps_weights:
            raise NotImplementedError(_REFUSALS[name])
        return method(worker, *arguments, **more)

    return refusing


@cache
def guard_workers() -> None:
    """A refusal from a layer would come too late, once vLLM had taken the rest of the model apart."""
    from vllm.v1.worker.gpu_worker import Worker  # Only workers need its many imports.

    for name in _REFUSALS:
        setattr(Worker, name, _refusing(getattr(Worker, name), name))

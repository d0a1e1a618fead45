"""Which of a model's layers scalemm runs, and the line of the log that counts them."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod

from scalemm.integrations.vllm._experts import ScalemmMoEMethod
from scalemm.integrations.vllm._linear import ScalemmLinearMethod
from scalemm.nn import Family

logger = init_logger("vllm.scalemm")  # vLLM prints only what is logged under its own name.

_FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, (list, dict)):
        for member in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _strings(member)


@contextmanager
def _unlogged() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


def _is_quantized(method: Any) -> bool:
    return not (method is None or isinstance(method, BaseKVCacheMethod) or "Unquantized" in type(method).__name__)


class Chooser:
    """Stands in for two methods of vLLM's own config. It is pickled with that, on its way to the workers."""

    def __init__(self, stock: Any, family: Family) -> None:
        self.stock, self.family = stock, family
        self.stored_names: dict[str, str] = {}
        """By vLLM's names, those that the checkpoint's config uses."""
        self.ours: Counter[str] = Counter()
        self.left: Counter[str] = Counter()
        self.unreadable: list[str] = []

    def apply_vllm_mapper(self, mapper: Any) -> None:
        type(self.stock).apply_vllm_mapper(self.stock, mapper)
        for name in _strings(self.family.settings):
            self.stored_names |= dict.fromkeys(mapper.apply_list([name]) if "." in name else (), name)

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        is_experts = isinstance(layer, RoutedExperts)
        kind = "experts" if is_experts else "linear" if isinstance(layer, LinearBase) else type(layer).__name__
        ours, reason, is_unreadable = None, "it is no linear layer", False
        if is_experts or isinstance(layer, LinearBase):
            try:
                ours = self._our_method(layer, prefix)
            except NotImplementedError as error:
                reason = str(error)
            except ValueError as error:
                reason, is_unreadable = str(error).split(": ", 1)[-1], True
        if ours is not None and self._is_stored_quantized(layer, prefix):
            self.ours[f"{kind} in {ours.formats}"] += 1
            return self._reporting(ours)
        try:
            method = type(self.stock).get_quant_method(self.stock, layer, prefix)
        except Exception as error:
            error.add_note(f"scalemm left {prefix} to vLLM: {reason}")
            raise
        if not _is_quantized(method):
            return method
        self.left[f"{kind} ({reason})"] += 1
        self.unreadable += [reason] * is_unreadable
        return self._reporting(method)

    def _our_method(self, layer: Any, prefix: str) -> Any:
        if self.stock.get_name() == "deepseek_v4_fp8":
            raise NotImplementedError("this model's own kernels read its weights")
        if isinstance(layer, RoutedExperts):
            return ScalemmMoEMethod(layer, self.family, self._stored(prefix))
        parent, dot, child = prefix.rpartition(".")
        children = (_FUSED | self.stock.packed_modules_mapping).get(child, [child])
        return ScalemmLinearMethod(layer, self.family, [self._stored(parent + dot + each) for each in children])

    def _stored(self, name: str) -> str:
        return self.stored_names.get(name, name)

    def _is_stored_quantized(self, layer: Any, prefix: str) -> bool:
        """vLLM tells only by choosing a kernel, which it announces. It fails if it has none for this device."""
        try:
            with _unlogged():
                return _is_quantized(type(self.stock).get_quant_method(self.stock, layer, prefix))
        except Exception:
            return True
        finally:
            vars(layer).pop("scheme", None)

    def _reporting(self, method: Any) -> Any:
        """No hook marks the end of a model's construction, so the first layer to finish loading reports for all."""
        finish = method.process_weights_after_loading

        def report_and_finish(layer: Any) -> None:
            self._report()
            finish(layer)

        method.process_weights_after_loading = report_and_finish
        return method

    def _report(self) -> None:
        if self.left and not self.ours and self.unreadable:
            raise ValueError(f"scalemm can read no layer of this checkpoint: {self.unreadable[0]}")
        if self.ours or self.left:
            ours, left = (", ".join(f"{n} {kind}" for kind, n in each.items()) for each in (self.ours, self.left))
            logger.info("Layers on scalemm's kernels: %s. Quantised layers on vLLM's: %s.", ours or 0, left or 0)
            self.ours, self.left = Counter(), Counter()

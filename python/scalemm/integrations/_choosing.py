"""Which of a model's layers scalemm runs, and the line of the log that counts them."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from scalemm.nn import Family

_FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, (list, dict)):
        for member in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _strings(member)


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


def _handlers(logger: logging.Logger | None) -> list[logging.Handler]:
    return [] if logger is None else [*logger.handlers, *_handlers(logger.parent)]


@contextmanager
def _unlogged(logger: logging.Logger) -> Iterator[None]:
    """`logging.disable` would visit each of an engine's thousand loggers, twice for every layer."""
    for handler in (handlers := _handlers(logger)):
        handler.addFilter(_is_error)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(_is_error)


class Chooser(ABC):
    """Stands in for methods of the engine's own config. vLLM pickles it with that, on its way to the workers."""

    engine: ClassVar[str]
    logger: ClassVar[logging.Logger]
    kinds: ClassVar[dict[str, type]]
    """The engine's classes for "linear" layers and for "experts"."""
    cache_method: ClassVar[type]

    def __init__(self, stock: Any, family: Family) -> None:
        self.stock, self.family = stock, family
        self.stored_names: dict[str, str] = {}
        """By the engine's names, those that the checkpoint's config uses."""
        self.ours: Counter[str] = Counter()
        self.left: Counter[str] = Counter()
        self.unreadable: list[str] = []

    @abstractmethod
    def our_method(self, layer: Any, prefix: str) -> Any:
        """Raises `NotImplementedError`, with the reason, for a layer that must stay with the engine."""

    def learn_names(self, mapper: Any) -> None:
        for name in _strings(self.family.settings):
            self.stored_names |= dict.fromkeys(mapper.apply_list([name]) if "." in name else (), name)

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        kind = next((kind for kind, base in self.kinds.items() if isinstance(layer, base)), type(layer).__name__)
        ours, reason, is_unreadable = None, "it is no linear layer", False
        if kind in self.kinds:
            try:
                ours = self.our_method(layer, prefix)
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
            error.add_note(f"scalemm left {prefix} to {self.engine}: {reason}")
            raise
        if not self._is_quantized(method):
            return method
        self.left[f"{kind} ({reason})"] += 1
        self.unreadable += [reason] * is_unreadable
        return self._reporting(method)

    def stored_projections(self, prefix: str) -> list[str]:
        parent, dot, child = prefix.rpartition(".")
        children = (_FUSED | self.stock.packed_modules_mapping).get(child, [child])
        return [self.stored(parent + dot + each) for each in children]

    def stored(self, name: str) -> str:
        return self.stored_names.get(name, name)

    def _is_quantized(self, method: Any) -> bool:
        return not (method is None or isinstance(method, self.cache_method) or "Unquantized" in type(method).__name__)

    def _is_stored_quantized(self, layer: Any, prefix: str) -> bool:
        """An engine tells only by choosing a kernel, which it announces. It fails if it has none for this device."""
        try:
            with _unlogged(self.logger):
                return self._is_quantized(type(self.stock).get_quant_method(self.stock, layer, prefix))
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
            line = "Layers on scalemm's kernels: %s. Quantised layers on %s's: %s."
            self.logger.info(line, ours or 0, self.engine, left or 0)
            self.ours, self.left = Counter(), Counter()

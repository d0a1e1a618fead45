"""Claims a checkpoint when the user asks for scalemm. Any release of SGLang must be able to import this module.

SGLang resolves the checkpoint's method and builds its config as it does without the flag, as models ask for both by
name. Only that config's choice of a method for each layer becomes ours.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import sglang
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.server_args import add_quantization_method_choices

from scalemm.integrations._versions import NOT_QUANTIZED, check_version

NAME = "scalemm"


def register() -> None:
    add_quantization_method_choices([NAME])
    HookRegistry.register("sglang.srt.configs.model_config.ModelConfig._verify_quantization", _claim, HookType.AROUND)


def _settings(model: Any) -> Any:
    """From wherever SGLang finds them. ModelOpt's early checkpoints have only a file of their own."""
    from sglang.srt.model_loader.checkpoint_quantization import resolve_checkpoint_quant_spec
    from transformers.utils.hub import cached_file

    if found := resolve_checkpoint_quant_spec(model.hf_config):
        return found.config
    file = cached_file(
        model.model_path, "hf_quant_config.json", revision=model.revision, _raise_exceptions_for_missing_entries=False
    )
    return file and {"quant_method": "modelopt"} | json.loads(Path(file).read_bytes())


def _claim(verify: Callable[[Any], None], model: Any) -> None:
    if str(model.quantization).lower() == NAME:
        check_version("SGLang", sglang.__version__)
        model.quantization = None
        if settings := _settings(model):
            try:
                model.scalemm_family = import_module("scalemm.nn").family_of(settings)
            except ValueError as error:
                raise ValueError(f"scalemm cannot read this checkpoint: {error}") from error
            # Each worker builds its model's config anew, so only those that have the flag import the rest.
            import_module("scalemm.integrations.sglang._choosing")
        elif not model.is_draft_model:  # A draft inherits the flag, and is often unquantised.
            raise ValueError(NOT_QUANTIZED)
    verify(model)

"""`from_pretrained(..., quantization_config=ScalemmConfig(...))`. Importing this module registers the quantiser."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import partial, wraps
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import modeling_utils
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.hub import cached_file
from transformers.utils.loading_report import LoadStateDictInfo
from transformers.utils.quantization_config import QuantizationConfigMixin

from scalemm import FORMATS, nn
from scalemm.integrations._versions import check_version

check_version("transformers", transformers.__version__)

NAME = "scalemm"
_SIDE_FILE = "hf_quant_config.json"


@register_quantization_config(NAME)
class ScalemmConfig(QuantizationConfigMixin):
    """With a `format`, a plain checkpoint is quantised as it loads. Without one, the checkpoint must be quantised.

    The arguments are those of `scalemm.nn.quantize_model`.
    """

    quant_method: Any

    def __init__(
        self,
        format: str | None = None,
        *,
        input_format: str | None = None,
        skip: Collection[str] = ("lm_head",),
        quant_method: str = NAME,
    ) -> None:
        for name, value in {"format": format, "input_format": input_format}.items():
            if value not in (None, *FORMATS):
                raise ValueError(f"{name} is {value!r} but must be None or one of {', '.join(FORMATS)}")
        self.quant_method, self.format, self.input_format = NAME, format, input_format
        self.skip = [skip] if isinstance(skip, str) else list(skip)
        if format is None and (input_format is not None or self.skip != ["lm_head"]):
            raise ValueError("input_format and skip need a format, as a quantised checkpoint settles both itself")


def _device_of(name: str, device_map: Mapping[str, Any]) -> Any:
    steps = name.split(".")
    owners = (".".join(steps[:depth]) for depth in range(len(steps), -1, -1))
    return next((device_map[owner] for owner in owners if owner in device_map), "cpu")


def _check_placement(names: Collection[str], device_map: Mapping[str, Any]) -> None:
    """Beside a GPU, the CPU is only a store from which Accelerate streams parameters. Our weights are none."""
    stores = {"disk"} if {*map(str, device_map.values())} <= {"cpu", "disk"} else {"cpu", "disk"}
    for name in names:
        if (device := str(_device_of(name, device_map))) in stores:
            raise ValueError(f"device_map offloads {name} to the {device}, but a quantised layer cannot be offloaded")


@register_quantizer(NAME)
class ScalemmQuantizer(HfQuantizer):
    is_trainable = is_compileable = True
    has_finished = False
    quantization_config: Any

    def __init__(self, quantization_config: ScalemmConfig, **more: Any) -> None:
        super().__init__(quantization_config, pre_quantized=quantization_config.format is None)
        self._steps: nn.StepwiseQuantizer | None = None
        self._sizes: dict[str, float] = {}
        self._errors: list[Exception] = []

    def is_serializable(self, *args: Any, **more: Any) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **more: Any) -> None:
        config = self.quantization_config
        if not self.pre_quantized:
            # transformers ties weights only after loading them.
            tied = {name for pair in model.all_tied_weights_keys.items() for name in pair}
            matrices = [name for name, each in model.named_parameters(remove_duplicate=False) if each.ndim > 1]
            skip = [*config.skip, *(name.rpartition(".")[0] for name in matrices if name in tied and "." in name)]
            self._steps = nn.StepwiseQuantizer(model, config.format, input_format=config.input_format, skip=skip)
            spec = FORMATS[config.format]
            scale_bytes = getattr(torch, spec.scale_dtype).itemsize * bool(spec.block_k * spec.block_rows)
            size = 1 / spec.elements_per_byte + scale_bytes / (spec.block_k * spec.block_rows or 1)
            self._sizes = dict.fromkeys(self._steps.wanted, size)
            return
        if not checkpoint_files or not all(str(file).endswith(".safetensors") for file in checkpoint_files):
            raise ValueError("scalemm reads a quantised checkpoint from safetensors files, and this model has none")
        # What the files hold beyond the tensors that are surely plain is shared out among the others.
        plain = {model.get_output_embeddings(), *(x for x in model.modules() if isinstance(x, torch.nn.Embedding))}
        tensors = {name: each for name, each in model.named_parameters() if name not in model.all_tied_weights_keys}
        owners = {name: model.get_submodule(name.rpartition(".")[0]) for name in tensors}
        matrices = [name for name, each in tensors.items() if each.ndim > 1 and owners[name] not in plain]
        rest = sum(each.nbytes for each in tensors.values()) - sum(tensors[name].nbytes for name in matrices)
        stored = sum(Path(file).stat().st_size for file in checkpoint_files) - rest
        size = stored / max(sum(tensors[name].numel() for name in matrices), 1)
        self._sizes = dict.fromkeys(matrices, size) if size > 0 else {}

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """What `device_map="auto"` plans with."""
        return self._sizes.get(param_name, param.element_size())

    def param_needs_quantization(self, model: Any, param_name: str, **more: Any) -> bool:
        return self._steps is not None and param_name in self._steps.wanted

    def get_quantize_ops(self) -> ScalemmQuantizer:
        return self

    def convert(self, tensors: dict[str, Any], missing_keys: set[str], **more: Any) -> dict[str, Any]:
        """Takes the parameters of the layers to quantise, and gives back any others."""
        assert self._steps is not None
        for name in tensors.keys() & self._steps.wanted.keys():
            value = tensors.pop(name)
            missing_keys.discard(name)
            try:
                self._steps.put(name, value[0] if isinstance(value, list) else value)
            except ValueError as error:  # transformers would only log it.
                self._errors.append(error)
        return tensors

    def load(self, stock: Callable[[], Any], model: Any, files: Any, config: Any) -> Any:
        device_map = config.device_map or {"": "cpu"}
        if self._steps is not None:
            _check_placement(self._steps.wanted, device_map)
            return stock()
        source = config.pretrained_model_name_or_path
        cached_file(source, _SIDE_FILE, _raise_exceptions_for_missing_entries=False, **config.download_kwargs)
        devices = {*device_map.values()}
        device = torch.device(*devices if len(devices) == 1 and "disk" not in devices else ["cpu"])
        model.tie_weights()
        nn.load_checkpoint(model, files[0] if len(files) == 1 else Path(files[0]).parent, device=device)
        layers = [name for name, module in model.named_modules() if isinstance(module, (nn.Linear, nn.Experts))]
        if not layers:
            raise ValueError(f"{source} has no quantised layer: give ScalemmConfig a format to quantise it to")
        _check_placement(layers, device_map)
        for name in layers:
            model.get_submodule(name).to(_device_of(name, device_map))
        nothing: dict[str, Any] = {name: set() for name in LoadStateDictInfo.__dataclass_fields__}
        nothing.update(error_msgs=[], conversion_errors={})
        return LoadStateDictInfo(**nothing), None

    def finalize(self, stock: Callable[[], Any], model: Any, info: Any) -> Any:
        steps, self._steps, self._sizes, self.has_finished = self._steps, None, {}, True
        if steps is None:
            return info
        for error in self._errors:
            raise error
        layers = {name.rpartition(".")[0] for name in steps.wanted}
        for name in sorted(info.unexpected_keys):
            if name.rpartition(".")[0] in layers and "scale" in name.rpartition(".")[2]:
                raise ValueError(f"{name} shows that the checkpoint is quantised already: give ScalemmConfig no format")
        for name in steps.wanted.keys() - info.missing_keys:
            model.get_parameter(name)._is_hf_initialized = True
        info = stock()
        steps.finish()
        return info


def _get_quantizer(stock: Callable[..., Any], config: Any, ours: Any, *args: Any, **more: Any) -> Any:
    """transformers would refuse our config for a checkpoint that names another method."""
    if isinstance(ours, dict) and ours.get("quant_method") == NAME:
        ours = ScalemmConfig(**ours)
    if isinstance(ours, ScalemmConfig):
        for owner in (config, config.get_text_config(decoder=True)):
            if vars(owner).pop("quantization_config", None) and ours.format is not None:
                raise ValueError(f"format is {ours.format!r}, but the checkpoint is quantised already: give no format")
    return stock(config, ours, *args, **more)


def _is_loading(load_config: Any) -> bool:
    """False too for an adapter that is loaded on top."""
    return isinstance(load_config.hf_quantizer, ScalemmQuantizer) and not load_config.hf_quantizer.has_finished


def _load(stock: Any, model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, **more: Any) -> Any:
    load = partial(stock, model, state_dict, checkpoint_files, load_config, **more)
    return (
        load_config.hf_quantizer.load(load, model, checkpoint_files, load_config)
        if _is_loading(load_config)
        else load()
    )


def _finalize(stock: Any, model: Any, load_config: Any, loading_info: Any) -> Any:
    finalize = partial(stock, model, load_config, loading_info)
    return load_config.hf_quantizer.finalize(finalize, model, loading_info) if _is_loading(load_config) else finalize()


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """A quantiser has no hooks for these steps. For any other config, each wrapper only calls what it wraps."""
    stock = getattr(owner, name)
    wrapped = wraps(stock)(partial(wrapper, stock))
    setattr(owner, name, staticmethod(wrapped) if isinstance(owner, type) else wrapped)


_wrap(modeling_utils, "get_hf_quantizer", _get_quantizer)
_wrap(modeling_utils.PreTrainedModel, "_load_pretrained_model", _load)
_wrap(modeling_utils.PreTrainedModel, "_finalize_model_loading", _finalize)

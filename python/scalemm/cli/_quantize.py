"""Turns a checkpoint into a quantised one that vLLM and transformers open.

It reads one file of weights at a time, and copies the tokenizer and the model's other files. Weights are rounded to
the nearest value. For calibration on data use llm-compressor, whose checkpoints scalemm loads too.

    scalemm quantize HuggingFaceTB/SmolLM2-135M-Instruct smol-nvfp4 --format nvfp4
"""

from __future__ import annotations

import argparse
import logging
import shutil
import sys
import warnings
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from scalemm import FORMATS
from scalemm.cli._findings import size_text
from scalemm.cli._model import CONFIG, OWN_KERNELS, add_model_argument, building, chosen_device, find_model

_OTHER_WEIGHTS = ["*.bin", "*.pt", "*.pth", "*.ckpt", "*.h5", "*.msgpack", "*.ot", "*.onnx*", "*.gguf", "*.tflite"]
_NOT_FETCHED = [*_OTHER_WEIGHTS, "consolidated*.safetensors", "*/*.safetensors"]
_NOT_COPIED = [*_OTHER_WEIGHTS, "*.safetensors", "*.index.json", ".*", CONFIG]
_LAYERS_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("dest", metavar="DEST", type=Path, help="a new or empty folder")
    choices = ", ".join(FORMATS)
    parser.add_argument("--format", required=True, choices=FORMATS, metavar="F", help=f"of the weights: {choices}")
    parser.add_argument(
        "--input_format", "--input-format", choices=FORMATS, metavar="F", help="of the inputs (default: 16 bits)"
    )
    parser.add_argument(
        "--family",
        help="compressed-tensors, deepseek, modelopt, gpt-oss, awq, gptq or gptq_v2 (default: one that others open)",
    )
    parser.add_argument(
        "--skip",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="layers to leave besides the output head, such as self_attn, layers.0 or 'mlp.*_proj'",
    )
    parser.add_argument(
        "--portable",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="store at full size the layers that transformers would misread quantised",
    )
    parser.add_argument("--device", choices=("cuda", "cpu"), help="where to quantise (default: a GPU if there is one)")


def _check_destination(dest: Path, source: Path) -> None:
    from scalemm.nn._checkpoints.folder import is_leftover

    if dest.resolve().is_relative_to(source.resolve()):
        raise ValueError(f"DEST is {dest}, which is the model's own folder or lies in it")
    if dest.exists() and not (dest.is_dir() and all(map(is_leftover, dest.iterdir()))):
        raise ValueError(f"{dest} exists already, but DEST must be a new or empty folder")


def _empty_model(config: dict[str, Any], dtype: Any) -> Any:
    """The model that from_pretrained would make, on the meta device."""
    import transformers

    from scalemm.nn._checkpoints.architecture import Architecture

    with building(config) as settings:
        name = (settings.architectures or ["AutoModelForCausalLM"])[0]
        if not isinstance(kind := getattr(transformers, name, None), type):
            raise ValueError(f"it has no architecture {name!r}")
        build = getattr(kind, "_from_config", None) or kind.from_config  # type: ignore[attr-defined]
        model = build(settings, dtype=settings.dtype or dtype, **OWN_KERNELS)
    architecture = Architecture(model, saving=False)
    for name, parameter in model.named_parameters():
        if architecture.keeps_float32(name):
            parameter.data = parameter.data.float()
    return model


def _copy_other_files(source: Path, target: Path) -> None:
    """A folder with weights in it is another form of the model, such as "onnx" or "original"."""
    for path in source.iterdir():
        if any(fnmatch(path.name, pattern) for pattern in _NOT_COPIED):
            continue
        if not path.is_dir():
            shutil.copyfile(path, target / path.name)
        elif not any(any(path.rglob(pattern)) for pattern in (*_OTHER_WEIGHTS, "*.safetensors")):
            shutil.copytree(path, target / path.name, copy_function=shutil.copyfile)


def run(args: argparse.Namespace) -> None:
    import torch
    import transformers

    from scalemm.nn._checkpoints.dtypes import with_dtype
    from scalemm.nn._checkpoints.files import read_json, read_settings
    from scalemm.nn._checkpoints.folder import replacing
    from scalemm.nn._checkpoints.streaming import Quantizer, list_tensors

    transformers.logging.set_verbosity(logging.ERROR)
    device = chosen_device(args.device)
    dest, source = args.dest.expanduser(), find_model(args.model, only=["*config.json"])
    _check_destination(dest, source)
    config = read_json(source / CONFIG)
    if settings := read_settings(source, config):
        method = settings.get("quant_method") or settings.get("quant_algo")
        raise ValueError(f"{args.model} is quantised already ({method}): start from its unquantised weights")
    _empty_model(config, None)  # Before the weights are fetched.
    source = find_model(args.model, without=_NOT_FETCHED)
    stored = list_tensors(source)
    floats = [each.outline for each in stored.values() if each.outline.is_floating_point()]
    model = _empty_model(config, max(floats, key=torch.numel).dtype if floats else None)
    with warnings.catch_warnings(record=True) as notes, torch.no_grad():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", ".*(left unquantised|at their full size)")
        quantizer = Quantizer(
            model,
            stored,
            args.format,
            input_format=args.input_format,
            family=args.family,
            skip=["lm_head", *args.skip],
            portable=args.portable,
            device=device,
        )
        with replacing(dest) as new:
            _copy_other_files(source, new)
            after = quantizer.run(new, with_dtype({"dtype": None} | config, model.config.dtype), sys.stderr.isatty())
    before, errors = sum(each.outline.nbytes for each in stored.values()), quantizer.errors()
    print(f"Wrote {dest}: {len(errors)} layers in {args.format}, as {quantizer.placement.family.name}.")
    print(f"Weights: {size_text(before)} before, {size_text(after)} after ({after / before:.0%}).")
    for note in notes:
        print(f"Note: {note.message}.")
    if quantizer.left:
        print(f"Note: {quantizer.left[0]} and the layers like it are stored in a form that cannot be {args.format}.")
    print("The largest errors, as the norm of the change over that of the weight:")
    for layer in sorted(errors, key=errors.__getitem__, reverse=True)[:_LAYERS_SHOWN]:
        print(f"  {errors[layer]:6.2%}  {layer}")

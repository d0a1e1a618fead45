"""The files of a checkpoint folder."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from scalemm.nn._schemes import Config

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
CONFIG = "config.json"
MODELOPT_CONFIG = "hf_quant_config.json"


def read_json(path: Path) -> Config:
    """An absent file counts as empty."""
    if not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__} but must hold an object")
    return content


def _object_in(path: Path, key: str) -> Config:
    content = read_json(path).get(key) or {}
    if not isinstance(content, dict):
        raise ValueError(f"{key} in {path} is {content!r} but must be an object")
    return content


def read_quantization_config(folder: Path) -> Config:
    if config := _object_in(folder / CONFIG, "quantization_config"):
        return {"quant_method": "modelopt", **config} if "quant_algo" in config else config
    if config := _object_in(folder / MODELOPT_CONFIG, "quantization"):
        return {"quant_method": "modelopt", **config}
    return {}


def _weight_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if (path / WEIGHTS).exists():
        return [path / WEIGHTS]
    if shards := _object_in(path / INDEX, "weight_map"):
        return [path / name for name in sorted(set(map(str, shards.values())))]
    if found := sorted(path.glob("*.safetensors")):
        return found
    raise FileNotFoundError(f"{path} holds no safetensors file")


def map_tensors(path: Path, rename: Callable[[str], str | None] | None) -> dict[str, Tensor]:
    """Every tensor of a file or folder. They are mapped into memory, so bytes are read only as they are used."""
    tensors: dict[str, Tensor] = {}
    for file in _weight_files(path):
        try:
            opened: Any = safe_open(file, "pt")
            for stored in opened.offset_keys():
                name = stored if rename is None else rename(stored)
                if name in tensors:
                    raise ValueError(f"{name} is in the checkpoint twice, the second time in {file}")
                if name is not None:
                    tensors[name] = opened.get_tensor(stored)
        except SafetensorError as error:
            raise ValueError(f"{file} is not a whole safetensors file: {error}") from error
    return tensors


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _move_or_remove(source: Path, target: Path) -> None:
    if os.path.lexists(source):
        os.replace(source, target)
    else:
        target.unlink(missing_ok=True)


def write_folder(folder: Path, tensors: dict[str, Tensor], configs: Mapping[str, Config | None]) -> None:
    """Replaces the weights and the configs together, or on failure none of them. A config of None is removed."""
    if (folder / INDEX).exists():
        raise FileExistsError(f"{folder} holds a sharded checkpoint, which the new config would not fit: use another")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        new.mkdir()
        old.mkdir()
        for name, config in configs.items():
            if config is not None:
                (new / name).write_text(json.dumps(config, indent=2) + "\n")
            if (folder / name).exists():
                shutil.copy2(folder / name, old / name, follow_symlinks=False)
        try:
            save_file(tensors, new / WEIGHTS, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write {folder / WEIGHTS}: {error}") from error
        shutil.copymode(new / CONFIG, new / WEIGHTS)  # safetensors ignores the umask.
        for file in new.iterdir():
            _flush(file)
        # The weights go last, as they are too large to keep a copy of.
        try:
            for name in (*configs, WEIGHTS):
                _move_or_remove(new / name, folder / name)
        except BaseException:
            if (new / WEIGHTS).exists():
                for name in configs:
                    _move_or_remove(old / name, folder / name)
            raise
    _flush(folder)

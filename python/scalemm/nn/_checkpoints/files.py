"""Reading the files of a checkpoint."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from scalemm.nn._checkpoints.families import FAMILIES
from scalemm.nn._checkpoints.families.family import Config

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SHARD = re.compile(r"(.*)-\d+-of-(\d+)\.safetensors")
CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
SETTINGS_KEYS = ("quantization_config", "compression_config")
NOTES = "scalemm"
"""The key, in a safetensors file's metadata, of what scalemm needs to get a model back to the bit. It holds JSON:
for each topic, a value by name. No other reader needs any of it."""
SCALES_SUFFIX = ".scales"
"""That of the file, beside a safetensors file, with the scales of the weights that are stored expanded in it."""
_MAX_NESTING = 64

Notes = defaultdict[str, dict[str, Any]]


def _parse_object(text: str | bytes, source: object) -> Config:
    too_deep = ValueError(f"{source} is nested more than {_MAX_NESTING} levels deep")
    try:
        content = json.loads(text)
    except ValueError as error:
        raise ValueError(f"{source} is not valid JSON: {error}") from error
    except RecursionError:
        raise too_deep from None
    if not isinstance(content, dict):
        raise ValueError(f"{source} holds a {type(content).__name__} but must hold an object")
    level: list[Any] = [content]
    for _ in range(_MAX_NESTING):
        members = (member for each in level for member in (each.values() if isinstance(each, dict) else each))
        level = [member for member in members if isinstance(member, (dict, list))]
    if level:
        raise too_deep
    return content


def read_json(path: Path) -> Config:
    """An absent file counts as empty."""
    return _parse_object(path.read_bytes(), path) if path.exists() else {}


def object_in(config: Config, key: str, source: object) -> Config:
    content = config.get(key) or {}
    if not isinstance(content, dict):
        raise ValueError(f"{key} in {source} is a {type(content).__name__} but must be an object")
    return content


def read_settings(folder: Path, config: Config) -> Config:
    """The `quantization_config`, from wherever its writer put it.

    A side file counts before `text_config`, which may still describe the checkpoint that this one was made from.
    """
    text_config = object_in(config, "text_config", folder / CONFIG)
    places = [(config, SETTINGS_KEYS[0], folder / CONFIG)]
    for name, key in (family.side_file for family in FAMILIES if family.side_file):
        content = read_json(folder / name)
        places.append((content if key else {key: content}, key, folder / name))
    places += [(each, key, folder / CONFIG) for each in (config, text_config) for key in SETTINGS_KEYS]
    settings = next(filter(None, (object_in(*place) for place in places)), {})
    return {"expert_dtype": dtype, **settings} if settings and (dtype := expert_dtype(config)) else settings


def expert_dtype(config: Config) -> object:
    """DeepSeek-V4 has this setting beside the others, and its own default."""
    return config.get("expert_dtype", "fp4" if config.get("model_type") == "deepseek_v4" else None)


def indexed_shards(folder: Path) -> list[str]:
    return sorted(set(map(str, object_in(read_json(folder / INDEX), "weight_map", folder / INDEX).values())))


def weight_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if (path / WEIGHTS).exists():
        return [path / WEIGHTS]
    if shards := indexed_shards(path):
        return [path / name for name in shards]
    found = sorted(file for file in path.glob("*.safetensors") if file.exists())
    if not found:
        raise FileNotFoundError(f"{path} holds no safetensors file")
    counts = [shard[2] for file in found if (shard := SHARD.fullmatch(file.name))]
    if counts and len(counts) < int(counts[0]):
        raise ValueError(f"{path} holds {len(counts)} of its {int(counts[0])} shards")
    return found


def map_file(file: Path) -> tuple[dict[str, Tensor], Config]:
    """Its tensors, which are mapped into memory so that bytes are read only as they are used, and its notes."""
    try:
        opened: Any = safe_open(file, "pt")
        tensors = {name: opened.get_tensor(name) for name in opened.offset_keys()}
    except SafetensorError as error:
        raise ValueError(f"{file} is not a whole safetensors file: {error}") from error
    return tensors, _parse_object((opened.metadata() or {}).get(NOTES, "{}"), f"the metadata of {file}")


def map_tensors(path: Path) -> tuple[dict[str, Tensor], Notes]:
    """Those of a file or folder. The notes hold the scales of expanded weights under the topic "scales"."""
    tensors: dict[str, Tensor] = {}
    notes: Notes = defaultdict(dict)
    for file in weight_files(path):
        more, topics = map_file(file)
        for name in more:
            if name in tensors:
                raise ValueError(f"{name} is in the checkpoint twice, the second time in {file}")
        tensors |= more
        for topic in topics:
            notes[topic] |= object_in(topics, topic, f"the metadata of {file}")
        if file.with_suffix(SCALES_SUFFIX).exists():
            notes["scales"] |= map_file(file.with_suffix(SCALES_SUFFIX))[0]
    return tensors, notes

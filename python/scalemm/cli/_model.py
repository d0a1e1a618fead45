"""The MODEL argument, which is a folder or a name on the Hugging Face hub, and the device to run it on."""

from __future__ import annotations

import argparse
import json
import logging
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

CONFIG = "config.json"
OWN_KERNELS = {"attn_implementation": "eager", "experts_implementation": "eager"}
"""For building a model. Its config may name kernels that are not installed, or that would be fetched and imported."""
MOST_MODULES = 4096
"""Of layers, and of experts. Even on the meta device, building a model takes time and memory for each."""
_COUNT_OF_MODULES = re.compile(r"n(um)?_(\w+_)?(layers?|experts|blocks)|(en|de)coder_layers|moe_num_experts")


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder, or a name on the Hugging Face hub")


def chosen_device(asked: str | None) -> str:
    import torch

    if asked == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device is cuda, but PyTorch finds no GPU")
    return asked or ("cuda" if torch.cuda.is_available() else "cpu")


def find_model(model: str, *, only: Sequence[str] | None = None, without: Sequence[str] | None = None) -> Path:
    """The folder that holds the model's config. The patterns choose which files of a model on the hub are fetched."""
    folder = Path(model).expanduser()
    if folder.is_file():
        raise ValueError(f"{model} is a file, but MODEL must be the folder that holds {CONFIG}")
    if not folder.is_dir():
        folder = _fetch(model, only, without)
    if not (folder / CONFIG).is_file():
        raise ValueError(f"{model} has no {CONFIG}")
    return folder


def _fetch(name: str, only: Sequence[str] | None, without: Sequence[str] | None) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()
    try:
        patterns: dict[str, Any] = {"allow_patterns": only and list(only), "ignore_patterns": without and list(without)}
        return Path(snapshot_download(name, **patterns))
    except errors.HFValidationError:
        raise ValueError(f"there is no folder {name}, and that is not the form of a name on the hub") from None
    except errors.GatedRepoError:
        raise ValueError(f"{name} is gated: ask for access on its page, then run `hf auth login`") from None
    except errors.RepositoryNotFoundError:
        raise ValueError(f"there is no folder {name}, nor a model of that name on the hub that you may read") from None
    except OSError as error:
        if error.errno is not None and not isinstance(error, ConnectionError):  # The disk's, not the hub's.
            raise
        reason: Exception = error
    except Exception as error:  # The hub's versions use different HTTP libraries, each with its own exceptions.
        reason = error
    first_line = str(reason).strip().partition("\n")[0]
    raise ValueError(f"there is no folder {name}, and it could not be fetched from the hub: {first_line}")


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / CONFIG
    try:
        config = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return config


@contextmanager
def building(config: dict[str, Any]) -> Iterator[Any]:
    """Gives transformers' form of the config, for a block that builds its model, quietly and on the meta device."""
    import torch
    import transformers

    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise ValueError(f"the config's model_type is {kind!r}, which transformers {transformers.__version__} lacks")
    _check_counts(config)
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.CRITICAL)
    try:
        with tempfile.TemporaryDirectory() as clean, warnings.catch_warnings(action="ignore"), torch.device("meta"):
            # transformers decodes infinities only from a file, which must have no byte order mark.
            Path(clean, CONFIG).write_text(json.dumps(config))
            yield transformers.AutoConfig.from_pretrained(clean, trust_remote_code=False)
    except Exception as error:  # A bad value may fail anywhere in an architecture's code.
        reason = f"{type(error).__name__}: {error}"[:300]
        raise ValueError(f"transformers cannot build a {kind} from this config: {reason}") from None
    finally:
        transformers.logging.set_verbosity(verbosity)


def _check_counts(config: dict[str, Any]) -> None:
    for name, value in config.items():
        if isinstance(value, dict):
            _check_counts(value)
        elif isinstance(value, (int, float)) and value > MOST_MODULES and _COUNT_OF_MODULES.fullmatch(name):
            raise ValueError(f"the config's {name} is {value} but may be at most {MOST_MODULES}")

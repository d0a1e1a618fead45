"""Writing a checkpoint from tensors and quantised weights that come one at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import torch

from scalemm._checks import check_choice
from scalemm.nn._checkpoints.experts import Projection
from scalemm.nn._checkpoints.families.family import Config, Contents, Family, Scheme
from scalemm.nn._checkpoints.files import CONFIG, SETTINGS_KEYS
from scalemm.nn._checkpoints.shards import Shards, write_json

_FUSED_BY_VLLM = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("wq", "wk", "wv"),
    ("query", "key", "value"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wq_a", "wkv"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_LEADERS = {name: names[0] for names in _FUSED_BY_VLLM for name in names}


class Writer:
    def __init__(self, folder: Path, family: type[Family], max_shard_size: int) -> None:
        self.folder, self.family, self.shards = folder, family, Shards(folder, max_shard_size)
        self.schemes: dict[str, Scheme] = {}
        self._aliases: dict[str, tuple[str, ...]] = defaultdict(tuple)
        self._global_scales: dict[tuple[str, str], tuple[str, float]] = {}
        self.unshared: list[dict[str, float]] = []
        """The pairs of layers that vLLM fuses, but whose global scales differ."""

    def declare(self, name: str, projection: Projection) -> Scheme:
        plain, input_format = projection
        check_choice(f"for family {self.family.name!r}, the format of {name}", plain.format, self.family.formats)
        return self.family.declare(name, plain, input_format)

    def add_layer(self, name: str, projection: Projection, *model_names: str) -> None:
        (plain, input_format), scheme = projection, self.declare(name, projection)
        self.schemes[name], self._aliases[name] = scheme, model_names
        for tensor_name, tensor in self.family.encode(name, plain, scheme).items():
            self.shards.add(tensor_name, tensor)
        if input_format != scheme.input_format:
            self.shards.notes["input_format"][name] = [scheme.input_format, input_format]
        for field in ("global_scale", "input_scale"):
            # A family may store reciprocals, and about one float in seven is the reciprocal of no other.
            if (factor := getattr(plain, field)) is not None and not torch.equal(1 / (1 / factor.cpu()), factor.cpu()):
                self.shards.notes[field][name] = factor.item()
        parent, _, child = name.rpartition(".")
        if plain.global_scale is not None and child in _LEADERS:
            own = name, plain.global_scale.item()
            if (first := self._global_scales.setdefault((parent, _LEADERS[child]), own))[1] != own[1]:
                self.unshared.append(dict((first, own)))

    def close(
        self, config: Config, unquantized: Iterable[str], earlier: Config | None = None, cache: Config | None = None
    ) -> None:
        """Writes `config` with the settings. Those of `earlier`, a checkpoint of this family, stay where they can."""
        self.shards.close()
        contents = Contents(self.schemes, self._aliases, list(dict.fromkeys(unquantized)), cache, earlier or {})
        settings = contents.earlier | self.family.describe(contents)
        settings = {key: value for key, value in settings.items() if value is not None}
        config = _without_settings(config)
        if isinstance(config.get("text_config"), dict):
            config["text_config"] = _without_settings(config["text_config"])
        if "expert_dtype" in config:
            config["expert_dtype"] = "fp4" if any("fp4" in each.format for each in self.schemes.values()) else "fp8"
        write_json(self.folder / CONFIG, config | {SETTINGS_KEYS[0]: settings})
        if self.family.side_file:
            write_json(self.folder / self.family.side_file[0], self.family.side_config(settings))


def _without_settings(config: Config) -> Config:
    return {key: value for key, value in config.items() if key not in (*SETTINGS_KEYS, "transformers_weights")}

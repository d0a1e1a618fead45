"""Writing a checkpoint from tensors and quantised weights that come one at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from scalemm._checks import check_choice
from scalemm.nn._checkpoints import expanded
from scalemm.nn._checkpoints.expanded import FloatForm
from scalemm.nn._checkpoints.experts import Projection
from scalemm.nn._checkpoints.families.family import Config, Contents, Scheme
from scalemm.nn._checkpoints.files import CONFIG, SETTINGS_KEYS, expert_dtype
from scalemm.nn._checkpoints.placement import Placement
from scalemm.nn._checkpoints.shards import Shards, write_json
from scalemm.nn._plain import Plain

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
    def __init__(self, folder: Path, placement: Placement, max_shard_size: int) -> None:
        self.folder, self.family, self.shards = folder, placement.family, Shards(folder, max_shard_size)
        self._fails_with_packed = placement.architecture.fails_with_packed
        self.unquantized: list[str] = []
        self.earlier: Config = {}
        """The settings of a checkpoint of this family that the model came from. They stay unless they are outdated."""
        self.cache_scheme: Config | None = None
        self._schemes: dict[str, Scheme] = {}
        self._expanded: tuple[str, Scheme] | None = None
        self._aliases: dict[str, tuple[str, ...]] = defaultdict(tuple)
        self._global_scales: dict[tuple[str, str], tuple[str, float]] = {}
        self.unshared: list[dict[str, float]] = []
        """The pairs of layers that vLLM fuses, but whose global scales differ."""

    def _declare(self, name: str, plain: Plain, input_format: str | None) -> Scheme:
        check_choice(f"for family {self.family.name!r}, the format of {name}", plain.format, self.family.formats)
        return self.family.declare(name, plain, input_format)

    def add_layer(self, name: str, projection: Projection, *model_names: str, inputs: str | None = None) -> None:
        """`inputs` is an input format to declare to other readers, in place of the layer's."""
        plain, input_format = _as_stored(projection.plain), projection.input_format
        scheme = self._declare(name, plain, inputs or input_format)
        self._schemes[name], self._aliases[name] = scheme, model_names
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

    def expand(self, form: FloatForm, pieces: Sequence[Projection], has_bias: bool) -> Tensor:
        """The values of a weight, to be stored as if it were not quantised. This keeps what makes it so again."""
        for number, (plain, input_format) in enumerate(pieces):
            if self._expanded is None and not self.family.stacks_experts:
                self._expanded = form.name, self._declare(form.name, _as_stored(plain), input_format)
            for name, tensor in expanded.scales_to_keep(f"{form.name}.{number}", plain).items():
                self.shards.add_scales(name, tensor)
        self.shards.notes["expanded"][form.name] = {
            "formats": [[plain.format, input_format] for plain, input_format in pieces],
            "bias": form.bias if has_bias else None,
            "is_transposed": form.is_transposed,
        }
        return expanded.expand([plain for plain, _ in pieces], form.is_transposed)

    def close(self, config: Config) -> None:
        """Ends with `config`, with the settings in it."""
        self.shards.close()
        # A config needs a scheme even if every layer is expanded.
        schemes = self._schemes or dict([self._expanded] if self._expanded else [])
        unquantized = list(dict.fromkeys(self.unquantized))
        contents = Contents(
            schemes, self._aliases, unquantized, self.cache_scheme, self.earlier, self._fails_with_packed
        )
        settings = contents.earlier | self.family.describe(contents)
        settings = {key: value for key, value in settings.items() if value is not None}
        config = _without_settings(config)
        if isinstance(config.get("text_config"), dict):
            config["text_config"] = _without_settings(config["text_config"])
        if expert_dtype(config):
            config["expert_dtype"] = "fp4" if any("fp4" in each.format for each in schemes.values()) else "fp8"
        if self.family.side_file:
            write_json(self.folder / self.family.side_file[0], self.family.side_config(settings))
        write_json(self.folder / CONFIG, config | {SETTINGS_KEYS[0]: settings})


def _as_stored(plain: Plain) -> Plain:
    """No config tells how scales were found, and their values are kept."""
    return plain._replace(format="fp8_1x128") if plain.format == "fp8_1x128_pow2" else plain


def _without_settings(config: Config) -> Config:
    return {key: value for key, value in config.items() if key not in (*SETTINGS_KEYS, "transformers_weights")}

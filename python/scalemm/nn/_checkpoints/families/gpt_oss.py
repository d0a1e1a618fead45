"""`quant_method` "mxfp4": gpt-oss's experts, in stacks (E, N, K / 32, 16) of blocks."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from scalemm import FORMATS
from scalemm._checks import check_choice, check_rank
from scalemm.nn._checkpoints.families.family import Config, Contents, Parts, Scheme, Shape
from scalemm.nn._checkpoints.families.floats import FloatFamily, Layout, parts_of
from scalemm.nn._plain import Plain

_BLOCK_K = FORMATS["mxfp4"].block_k
_BLOCK_BYTES = _BLOCK_K // 2
# The second names are those of OpenAI's original files.
_LAYOUTS = {"mxfp4": Layout(("blocks", "weight.blocks"), ("scales", "weight.scales"))}


class GptOss(FloatFamily):
    name = "gpt-oss"
    methods = ("mxfp4", "gpt_oss_mxfp4")
    layouts = _LAYOUTS
    parts = parts_of(layouts)
    formats = ("mxfp4",)
    read_by_transformers = ("GptOssExperts",)
    stacks_experts = True

    @classmethod
    def claims(cls, settings: Config) -> bool:
        """The original files have no config, so only their names tell."""
        return super().claims(settings) or not settings

    def _scheme(self, names: Sequence[str]) -> Scheme:
        return Scheme("mxfp4")

    def _data(self, parts: Parts, scheme: Scheme, *shapes: Shape) -> Tensor:
        if parts.tensors.keys().isdisjoint(self.parts):
            reason = "quant_method 'mxfp4' is for gpt-oss's experts alone"
            reason = reason if self.settings else "no config.json beside it has a quantization_config"
            raise ValueError(f"cannot load {parts.layer}.weight: it is quantised, but {reason}")
        part = parts.first(self.layouts["mxfp4"].data)
        in_blocks = [(*shape[:-1], shape[-1] // _BLOCK_BYTES, _BLOCK_BYTES) for shape in shapes]
        blocks = parts.read(part, (torch.uint8,), *in_blocks)
        check_rank(parts.name(part), blocks, 4)
        return blocks.flatten(2)

    @classmethod
    def declare(cls, name: str, plain: Plain, input_format: str | None) -> Scheme:
        check_choice(f"the input_format of {name}", input_format, (None,))
        if (k := plain.shape[-1]) % _BLOCK_K:
            raise ValueError(f"{name} has {k} input features but needs a multiple of {_BLOCK_K}")
        return Scheme("mxfp4")

    @classmethod
    def encode(cls, name: str, plain: Plain, scheme: Scheme) -> dict[str, Tensor]:
        tensors = super().encode(name, plain._replace(data=plain.data.unflatten(-1, (-1, _BLOCK_BYTES))), scheme)
        return {"_".join(whole.rsplit(".", 1)): tensor for whole, tensor in tensors.items()}

    @classmethod
    def describe(cls, contents: Contents) -> Config:
        return {"quant_method": "mxfp4", "modules_to_not_convert": contents.unquantized}

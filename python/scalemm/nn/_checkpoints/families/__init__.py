"""The families of checkpoints. To add one, write its `Family` in a file of its own and list it here."""

from __future__ import annotations

from scalemm._checks import choose
from scalemm.nn._checkpoints.families.awq import Awq
from scalemm.nn._checkpoints.families.compressed_tensors import CompressedTensors
from scalemm.nn._checkpoints.families.family import Config, Family
from scalemm.nn._checkpoints.families.fbgemm import Fbgemm
from scalemm.nn._checkpoints.families.fp8 import Fp8
from scalemm.nn._checkpoints.families.gpt_oss import GptOss
from scalemm.nn._checkpoints.families.gptq import Gptq, GptqV2
from scalemm.nn._checkpoints.families.modelopt import ModelOpt

FAMILIES: tuple[type[Family], ...] = (CompressedTensors, Fp8, ModelOpt, GptOss, Fbgemm, Awq, Gptq, GptqV2)
WRITERS = {family.name: family for family in FAMILIES if family.formats}


def family_of(settings: Config) -> Family:
    """The family that reads the layers of a checkpoint with this `quantization_config`."""
    for family in FAMILIES:
        if family.claims(settings):
            return family(settings)
    methods = {method: family for family in FAMILIES for method in family.methods}
    return choose("quant_method", settings.get("quant_method"), methods)(settings)

"""Plug-ins that let SGLang's CUDA wheel run on a CPU, with PyTorch in place of its compiled kernels."""

from sglang.srt.arg_groups.choices import add_deterministic_attention_backend_choices
from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.interface import PlatformEnum, SRTPlatform
from sglang.srt.plugins.hook_registry import HookRegistry, HookType


class Platform(CpuDeviceMixin, SRTPlatform):
    _enum = PlatformEnum.OOT

    def get_default_attention_backend(self):
        return "torch_native"

    def is_pin_memory_available(self, device=None):
        return False


def platform():
    return "sglang_on_a_cpu.Platform"


def register():
    config = "sglang.srt.layers.quantization.compressed_tensors.compressed_tensors.CompressedTensorsConfig"
    HookRegistry.register(f"{config}._check_scheme_supported", lambda *arguments, **more: True, HookType.REPLACE)
    # As on a GPU, AWQ and GPTQ get Marlin's configs. The others know no experts, or do not exist.
    for name, stand_in in {
        "marlin_utils._check_marlin_supported": lambda *arguments, **more: (True, None),
        "awq.awq.AWQMarlinConfig.is_awq_marlin_compatible": lambda cls, settings: settings["quant_method"] == "awq",
    }.items():
        HookRegistry.register(f"sglang.srt.layers.quantization.{name}", stand_in, HookType.REPLACE)
    add_deterministic_attention_backend_choices(["torch_native"])
    # Its batch-invariant versions of PyTorch's operators are Triton kernels.
    invariance = "sglang.srt.batch_invariant_ops.batch_invariant_ops.enable_batch_invariant_mode"
    HookRegistry.register(invariance, lambda *arguments, **more: None, HookType.REPLACE)
    # As on a GPU, no size is padded to suit the number of ranks.
    padding = "sglang.srt.configs.update_config.adjust_config_with_unaligned_cpu_tp"
    HookRegistry.register(padding, lambda model_config, *arguments, **more: model_config, HookType.REPLACE)

"""SGLang's linear layers and routed experts."""

from __future__ import annotations

from typing import Any

from sglang.srt.distributed.utils import get_group_rank_size
from sglang.srt.layers import linear
from sglang.srt.layers.moe import get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase, LinearMethodBase
from sglang.srt.runtime_context import get_exec, get_lora
from torch import Tensor

from scalemm.integrations._experts import DOWN, GATE, UP, Cut, ExpertsMethod
from scalemm.integrations._linear import LinearMethod
from scalemm.integrations._receiving import NO_RELOADING, Receiver

_KNOWN = ("Replicated", "ColumnParallel", "MergedColumnParallel", "QKVParallel", "RowParallel")
_KNOWN_LOADERS = {getattr(linear, f"{name}Linear").weight_loader for name in _KNOWN}
_PROJECTIONS = {GATE: "gate_proj", UP: "up_proj", DOWN: "down_proj"}
_ACTIVATION_SETTINGS = ("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "swiglu_limit")


class _LoadedOnce:
    def restore_weights_before_loading(self, layer: Any) -> None:
        """SGLang calls this before it updates weights. It would then pass over those that have no parameter."""
        raise NotImplementedError(NO_RELOADING)


class ScalemmLinearMethod(LinearMethod, _LoadedOnce, LinearMethodBase):
    def __init__(self, layer: Any, receiver: Receiver, names: list[str], is_invariant: bool) -> None:
        if getattr(type(layer), "weight_loader", None) not in _KNOWN_LOADERS:
            raise NotImplementedError(f"{type(layer).__name__} arranges its weights in its own way")
        if get_group_rank_size(getattr(layer, "kv_tp_group", layer.tp_group)) != get_group_rank_size(layer.tp_group):
            raise NotImplementedError("other ranks share the keys and values than the queries")
        super().__init__(receiver, names, is_invariant)

    def rank(self, layer: Any) -> int:
        return int(get_group_rank_size(layer.tp_group)[0])

    def gather(self, layer: Any, x: Tensor) -> Tensor:
        result: Tensor = layer.tp_group.all_gather(x)
        return result


class ScalemmMoEMethod(ExpertsMethod, _LoadedOnce, FusedMoEMethodBase):
    def __init__(self, layer: Any, receiver: Receiver, name: str, is_invariant: bool) -> None:
        config, runner = layer.moe_runner_config, get_moe_runner_backend()
        is_plain = config.is_gated and all(getattr(config, key) is None for key in _ACTIVATION_SETTINGS)
        obstacles = {
            "tokens are exchanged between ranks": not get_moe_a2a_backend().is_none(),
            "experts move": get_exec().moe.enable_eplb or get_exec().moe.enable_paged_experts,
            "LoRA is on": get_lora().enable_lora or get_lora().lora_paths,
            f"the MoE runner is {runner.value}": not (runner.is_auto() or runner.is_triton()),
            "they are stored in stacks or with biases": receiver.family.stacks_experts or layer.with_bias,
            "the activation is not plain SwiGLU": config.activation != "silu" or not is_plain,
            "shared experts are fused with them": layer.num_fused_shared_experts,
            # Whether the kernel or the model applies that factor depends on the model and the device.
            "their sum is scaled": config.routed_scaling_factor not in (None, 1),
            "the model adds up their results": config.no_combine,
        }
        for reason in filter(obstacles.get, obstacles):
            raise NotImplementedError(reason)
        super().__init__(receiver, name, _PROJECTIONS, is_invariant)

    def create_weights(self, layer: Any, moe_intermediate_size: int, **more: Any) -> None:
        self.cut = Cut(layer.hidden_size, moe_intermediate_size, layer.moe_tp_rank, layer.moe_tp_size)

        def load(part: str, param: Any, loaded_weight: Tensor, weight_name: str, shard_id: str, expert_id: int) -> None:
            for own in layer._weight_loader_expert_ids(param, expert_id):
                self.receiver.keep((shard_id, own), part, loaded_weight)

        for prefix in ("w13_", "w2_"):
            self.receiver.add_parameters(layer, prefix, (), load)

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        """A method with no runner is given each token's choices, as numbers of this rank's experts or as -1."""

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.products is None:
            self.finish(layer, self.pieces(list(range(layer.num_local_experts)), self.cut))

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        x, choices = dispatch_output.hidden_states, dispatch_output.topk_output
        on_input = layer.moe_runner_config.apply_router_weight_on_input
        result = self.run(x, choices.topk_ids, choices.topk_weights, None, on_input)
        return StandardCombineInput(result)

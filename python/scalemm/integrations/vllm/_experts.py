"""vLLM's routed experts."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase

from scalemm import FORMATS
from scalemm.integrations._experts import DOWN, GATE, UP, Cut, ExpertsMethod
from scalemm.integrations._shares import Piece, stacked
from scalemm.integrations.vllm._receiving import VllmReceiver
from scalemm.nn import Family

_ACTIVATIONS = {
    "silu": "swiglu",
    "gelu": "geglu",
    "gelu_tanh": "geglu_tanh",
    "swigluoai": "swiglu_oss",
    "silu_no_mul": "silu",
    "gelu_no_mul": "gelu",
    "gelu_tanh_no_mul": "gelu_tanh",
    "relu2_no_mul": "relu2",
}
_GPT_OSS_SETTINGS = {"swiglu_limit": 7.0, "swiglu_alpha": 1.702, "swiglu_beta": 1.0}


def _activation(layer: Any) -> str:
    name = _ACTIVATIONS.get(layer.activation.value)
    settings = {key: value for key in _GPT_OSS_SETTINGS if (value := getattr(layer, key)) is not None}
    if name == "swiglu" and settings.keys() == {"swiglu_limit"}:
        return f"swiglu:{settings['swiglu_limit']:g}" if settings["swiglu_limit"] else name
    if name is None or not settings.items() <= (_GPT_OSS_SETTINGS if name == "swiglu_oss" else {}).items():
        raise NotImplementedError(f"the activation is {layer.activation.value}{f' with {settings}' * bool(settings)}")
    return name


class ScalemmMoEMethod(ExpertsMethod, FusedMoEMethodBase):
    """`name` is that which the checkpoint has for the experts."""

    def __init__(self, layer: Any, family: Family, name: str) -> None:
        FusedMoEMethodBase.__init__(self, layer.moe_config)
        parallel = self.moe.moe_parallel_config
        obstacles = {
            "tokens are exchanged between data-parallel ranks": parallel.use_all2all_kernels,
            "experts move between ranks": parallel.enable_eplb,
            "LoRA is on": self.moe.is_lora_enabled,
            "gate and up rows alternate": layer.activation.value == "swigluoai" and not family.stacks_experts,
        }
        for reason in filter(obstacles.get, obstacles):
            raise NotImplementedError(reason)
        self.activation = _activation(layer)
        projections = {shard: getattr(layer, f"ckpt_{role}_proj_name") for shard, role in self._roles().items()}
        super().__init__(VllmReceiver(family), name, projections, bool(envs.VLLM_BATCH_INVARIANT))

    def _roles(self) -> dict[str, str]:
        return {GATE: "gate", UP: "up", DOWN: "down"} if self.moe.is_act_and_mul else {GATE: "gate", DOWN: "down"}

    def create_weights(self, layer: Any, *sizes: Any, **more: Any) -> None:
        own = {layer.expert_map_manager.map_global_to_local(each): each for each in range(self.moe.num_experts)}
        self.own = [own[index] for index in range(self.moe.num_local_experts)]
        """The numbers that this rank's experts have in the whole layer."""
        further = ("bias",) * self.moe.has_bias + ("weight_scale",)
        if self.receiver.family.stacks_experts:
            for stack in ("w13", "w2"):
                self.receiver.add_parameters(layer, f"{stack}_", further, self._stack_loader(stack))
        else:
            for prefix in ("w13_", "w2_"):
                self.receiver.add_parameters(layer, prefix, further, self._load)

    def _stack_loader(self, stack: str) -> Any:
        return lambda part, param, loaded_weight, *rest, **more: self.receiver.keep(stack, part, loaded_weight)

    def _load(
        self,
        part: str,
        param: Any,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        if loaded_weight.ndim == 3:  # A model that loads a whole stack has chosen this rank's experts.
            for expert, matrix in zip(self.own, loaded_weight, strict=True):
                self.receiver.keep((shard_id, expert), part, matrix)
            return True
        if expert_id in self.own:
            self.receiver.keep((shard_id, expert_id), part, loaded_weight)
        return expert_id in self.own

    def _stacked(self, stack: str) -> Piece:
        """gpt-oss's own loader has cut out this rank's share, and has renamed its parts."""
        family, block, hidden = self.receiver.family, FORMATS[self.formats].block_k, self.moe.hidden_dim
        if self.receiver.is_dummy:
            inner = -(-self.moe.intermediate_size_per_partition // block) * block
            matrix = self.receiver.dummy(self.formats, (hidden, inner) if stack == "w2" else (2 * inner, hidden))
            return stacked([Piece(matrix, None)] * len(self.own), self.receiver.device)
        parts = {"weight": "blocks", "weight_scale": "scales"}
        tensors = {parts.get(part, part): tensor for part, tensor in self.receiver.tensors.pop(stack, {}).items()}
        if "blocks" in tensors:
            tensors["blocks"] = tensors["blocks"].flatten(2).unflatten(2, (-1, block // 2))
        return Piece(family.decode(f"{self.name}.{stack}", tensors).to(self.receiver.device), None)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.products is not None:
            return
        if self.receiver.family.stacks_experts:
            pieces = [self._stacked("w13"), self._stacked("w2")]
        else:
            cut = Cut(self.moe.hidden_dim, self.moe.intermediate_size, self.moe.tp_rank, self.moe.tp_size)
            pieces = self.pieces(self.own, cut)
        self.finish(layer, pieces)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *shared: Any, **more: Any) -> Tensor:
        return self.run(x, topk_ids, topk_weights, layer.expert_map, layer.apply_router_weight_on_input)

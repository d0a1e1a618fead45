"""vLLM's routed experts, as one call of `scalemm.moe`. vLLM routes the tokens, and adds up the ranks' results."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase

import scalemm
from scalemm import FORMATS
from scalemm.integrations._shares import Piece, Product, joined, share_of_blocks, stacked
from scalemm.integrations.vllm._receiving import Receiver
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
_GATE, _UP, _DOWN = "w1", "w3", "w2"


def _activation(layer: Any) -> str:
    name = _ACTIVATIONS.get(layer.activation.value)
    settings = {key: value for key in _GPT_OSS_SETTINGS if (value := getattr(layer, key)) is not None}
    if name == "swiglu" and settings.keys() == {"swiglu_limit"}:
        return f"swiglu:{settings['swiglu_limit']:g}" if settings["swiglu_limit"] else name
    if name is None or not settings.items() <= (_GPT_OSS_SETTINGS if name == "swiglu_oss" else {}).items():
        raise NotImplementedError(f"the activation is {layer.activation.value}{f' with {settings}' * bool(settings)}")
    return name


class ScalemmMoEMethod(FusedMoEMethodBase):
    """`name` is that which the checkpoint has for the experts."""

    def __init__(self, layer: Any, family: Family, name: str) -> None:
        super().__init__(layer.moe_config)
        parallel = self.moe.moe_parallel_config
        obstacles = {
            "tokens are exchanged between data-parallel ranks": parallel.use_all2all_kernels,
            "experts move between ranks": parallel.enable_eplb,
            "LoRA is on": self.moe.is_lora_enabled,
            "gate and up rows alternate": layer.activation.value == "swigluoai" and not family.stacks_experts,
        }
        for reason in filter(obstacles.get, obstacles):
            raise NotImplementedError(reason)
        self.activation, self.name, self.receiver = _activation(layer), name, Receiver(family)
        self.projections = {shard: getattr(layer, f"ckpt_{role}_proj_name") for shard, role in self._roles().items()}
        schemes = {family.scheme(f"{name}.0.{projection}") for projection in self.projections.values()}
        if len(schemes) > 1:
            raise NotImplementedError("their projections are quantised in different ways")
        (scheme,) = schemes
        if scheme.has_order or family.settings.get("desc_act"):
            raise NotImplementedError("they have an activation order")
        self.formats = scheme.format
        self.is_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        self.products: list[Product] | None = None

    def _roles(self) -> dict[str, str]:
        return {_GATE: "gate", _UP: "up", _DOWN: "down"} if self.moe.is_act_and_mul else {_GATE: "gate", _DOWN: "down"}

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

    def _share(self, expert: int, start: int, stop: int) -> list[Piece]:
        """Each projection of one expert, with the intermediate features that `down` stores from `start` to `stop`."""
        hidden, inner = self.moe.hidden_dim, self.moe.intermediate_size
        shapes = {_GATE: (inner, hidden), _UP: (inner, hidden), _DOWN: (hidden, inner)}
        *first, down = (
            self.receiver.decode((shard, expert), f"{self.name}.{expert}.{projection}", shapes[shard])
            for shard, projection in self.projections.items()
        )
        if stop - start < inner:
            order, down = down.plain.k_order, down.columns(start, stop)
            first = [each.rows(start, stop) if order is None else each.take_rows(order[start:stop]) for each in first]
        if self.moe.tp_rank:
            down = down._replace(plain=down.plain._replace(bias=None))
        return [each.to(self.receiver.device) for each in (*first, down)]

    def _stacked(self, stack: str) -> Piece:
        """gpt-oss's own loader has cut out this rank's share, and has renamed its parts."""
        family, block, hidden = self.receiver.family, FORMATS[self.formats].block_k, self.moe.hidden_dim
        if self.receiver.is_dummy:
            inner = -(-self.moe.intermediate_size_per_partition // block) * block
            matrix = self.receiver.dummy(self.formats, (hidden, inner) if stack == "w2" else (2 * inner, hidden))
            return stacked([Piece(matrix, None)] * len(self.own))
        parts = {"weight": "blocks", "weight_scale": "scales"}
        tensors = {parts.get(part, part): tensor for part, tensor in self.receiver.tensors.pop(stack, {}).items()}
        if "blocks" in tensors:
            tensors["blocks"] = tensors["blocks"].flatten(2).unflatten(2, (-1, block // 2))
        return Piece(family.decode(f"{self.name}.{stack}", tensors).to(self.receiver.device), None)

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.products is not None:
            return
        # The ranks' results are added, so any cut of the intermediate features will do, and ours splits no block.
        spec = FORMATS[self.formats]
        block = max(spec.block_k, spec.block_rows, spec.elements_per_byte)
        start, stop = share_of_blocks(self.moe.intermediate_size, block, self.moe.tp_rank, self.moe.tp_size)
        if self.receiver.family.stacks_experts:
            pieces = [self._stacked("w13"), self._stacked("w2")]
        elif start < stop:
            *first, down = map(stacked, zip(*(self._share(each, start, stop) for each in self.own), strict=True))
            pieces = [*joined(_with_one_input_scale(first)), down]
        else:
            pieces = []
        self.products = [piece.product() for piece in pieces]
        self.receiver.close(layer)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *shared: Any, **more: Any) -> Tensor:
        if not self.products:  # There are fewer blocks than ranks.
            return torch.zeros_like(x)
        first, *others, down = self.products
        up = others[0] if others else None
        with scalemm.options(batch_invariant=True) if self.is_invariant else nullcontext():
            result: Tensor = scalemm.moe(
                x,
                first.weight,
                down.weight,
                topk_ids,
                topk_weights,
                up=None if up is None else up.weight,
                gate_up_bias=first.bias,
                up_bias=None if up is None else up.bias,
                down_bias=down.bias,
                activation=self.activation,
                input_format=(first.input_format, down.input_format),
                input_scales=(first.input_scale, down.input_scale),
                expert_map=layer.expert_map,
                weights_on_input=layer.apply_router_weight_on_input,
            )
        return result


def _with_one_input_scale(pieces: list[Piece]) -> list[Piece]:
    """Gate and up read one quantised copy of the tokens."""
    scales = [piece.plain.input_scale for piece in pieces if piece.plain.input_scale is not None]
    if not scales:
        return pieces
    return [Piece(piece.plain._replace(input_scale=torch.stack(scales).amax(0)), "fp8") for piece in pieces]

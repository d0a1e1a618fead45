"""Lets vLLM's wheels, which are built for CUDA, run on a CPU: PyTorch stands in for attention and routing."""

from importlib import import_module
from importlib.util import find_spec
from itertools import pairwise

import torch


def platform():
    return "vllm.platforms.cpu.CpuPlatform"


def _cache(key, value, key_cache, value_cache, slots, *rest, **more):
    """A cache is (blocks, heads, block size, head size)."""
    is_used, size = slots >= 0, key_cache.shape[2]
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache[slots[is_used] // size, :, slots[is_used] % size] = new[: len(slots)][is_used]


def _attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, s_aux, **more):
    bounds = query_start_loc.tolist()
    for start, stop, length, blocks in zip(bounds, bounds[1:], seq_lens.tolist(), block_table.long(), strict=False):
        used, group = blocks[: -(-length // key_cache.shape[2])], query.shape[1] // key_cache.shape[1]
        keys, values = (
            cache[used].transpose(0, 1).flatten(1, 2)[:, :length].repeat_interleave(group, 0).float()
            for cache in (key_cache, value_cache)
        )
        scores = query[start:stop].transpose(0, 1).float() @ keys.mT * scale
        is_visible = torch.ones(stop - start, length, dtype=torch.bool).tril(length - (stop - start))
        scores = scores.where(is_visible, -torch.inf)
        if s_aux is not None:  # gpt-oss's sinks.
            scores = torch.cat((scores, s_aux.float().view(-1, 1, 1).expand(-1, stop - start, 1)), -1)
        output[start:stop] = (scores.softmax(-1)[..., :length] @ values).transpose(0, 1).view_as(output[start:stop])


def _route(weights, indices, unused, logits, renormalize=False, *rest, **more):
    best, chosen = logits.float().softmax(-1).topk(weights.shape[-1])
    weights.copy_(best / best.sum(-1, keepdim=True) if renormalize else best)
    indices.copy_(chosen)


def _map_slots(query_start_loc, positions, block_table, slots, block_size):
    bounds = query_start_loc.tolist()
    for request, (start, stop) in enumerate(pairwise(bounds)):
        own = positions[start:stop]
        slots[start:stop] = block_table[request, own // block_size] * block_size + own % block_size


def _quantize(output, values, scale, group_shape=None):
    output.copy_((values.float() / scale).clamp(-448, 448))


def _gate_and_quantize(output, values, scale):
    gate, up = values.chunk(2, -1)
    _quantize(output, torch.nn.functional.silu(gate) * up, scale)


def compile_as_on_a_gpu():
    """vLLM's own back end, which splits the graph and caches its pieces, but for the passes that name CUDA kernels."""
    cpu = import_module("vllm.platforms.cpu").CpuPlatform
    update = cpu.check_and_update_config

    def keep_the_mode(config):
        compilation, passes = config.compilation_config, config.compilation_config.pass_config
        mode = compilation.mode
        update(config)
        compilation.mode, compilation.backend, compilation.compile_sizes = mode, "inductor", []
        passes.fuse_norm_quant = passes.fuse_act_quant = passes.eliminate_noops = False

    cpu.check_and_update_config = staticmethod(keep_the_mode)
    fixing = import_module("vllm.compilation.passes.utility.fix_functionalization").FixFunctionalizationPass
    fixing.__call__ = lambda self, graph: None


def register():
    ops = import_module("vllm._cpu_ops" if find_spec("vllm._cpu_ops") else "vllm._custom_ops")
    ops.cpu_attn_get_scheduler_metadata = lambda **settings: None
    ops.cpu_attn_reshape_and_cache, ops.cpu_attention_with_kv_cache = _cache, _attend
    import_module("vllm._custom_ops").topk_softmax = _route
    import_module("vllm.model_executor.layers.utils").check_cpu_sgl_kernel = lambda *settings, **more: False
    # Its batch-invariant versions of PyTorch's operators are Triton kernels.
    home = "determinism" if find_spec("vllm.model_executor.determinism") else "layers"
    import_module(f"vllm.model_executor.{home}.batch_invariant").enable_batch_invariant_mode = lambda: None
    import_module("vllm.v1.attention.backends.cpu_attn").CPUAttentionBackend.supports_batch_invariance = lambda *cls: (
        True
    )
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.compute_slot_mapping_kernel_impl = _map_slots
    torch.ops._C.static_scaled_fp8_quant = _quantize
    torch.ops._C.silu_and_mul_quant = _gate_and_quantize
    torch.ops._C.cpu_topk_topp_exact = lambda logits, k, p: None  # Only the warm-up samples.
    torch.ops._C.silu_and_mul = None  # It is looked up, but with custom operators off it is never called.

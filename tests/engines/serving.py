"""Starts a real vLLM in a forked process, since importing it takes far longer than starting a tiny model."""

import gc
import logging
import multiprocessing.connection
import os
import socket
import traceback
from importlib import import_module

import torch
import vllm
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins

import scalemm
from scalemm import _prepacked

from .models import Served

SECONDS = 600
ON_A_CPU = not current_platform.is_cuda()
_SETTINGS = {
    "quantization": "scalemm",
    "dtype": "bfloat16",
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
    "max_logprobs": -1,
    "max_model_len": 32,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 32,
    "kv_cache_memory_bytes": 2**25,
    "gpu_memory_utilization": 0.02,
    **({"compilation_config": {"custom_ops": ["none"]}} if ON_A_CPU else {"attention_backend": "TRITON_ATTN"}),
}

load_general_plugins()
# What each engine would import for itself. vLLM inspects a model's class in a new process, which imports it all again.
import_module("vllm.model_executor.models.registry")._run_in_subprocess = lambda function: function()
import_module("vllm.model_executor.layers.quantization").get_quantization_config("scalemm")
for _name in ("entrypoints.llm", "v1.worker.cpu_worker" if ON_A_CPU else "v1.worker.gpu_worker"):
    import_module(f"vllm.{_name}")
gc.freeze()  # An engine collects garbage many times as it starts.


def generate(folder, prompt, inspect=None, **changes):
    log = []
    _prepacked.assumed_capability = 90 if ON_A_CPU else 0  # The CPU has no packed layout of its own.
    logging.getLogger("vllm.scalemm").addFilter(lambda record: log.append(record.getMessage()) or True)
    if changes.get("enforce_eager", True):
        torch.compiler.set_stance("force_eager")  # vLLM compiles some helpers even so.
    elif ON_A_CPU:
        import_module("vllm_on_a_cpu").compile_as_on_a_gpu()
    llm = vllm.LLM(str(folder), **_SETTINGS | changes)
    if inspect is not None:
        inspect(llm)
    sampling = vllm.SamplingParams(
        max_tokens=2, temperature=0, ignore_eos=True, detokenize=False, logprobs=-1, prompt_logprobs=-1
    )
    with scalemm.explain() as plans:
        (result,) = llm.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)
    rows = [
        [row[token].logprob for token in sorted(row)]
        for row in (*result.prompt_logprobs[1:], *result.outputs[0].logprobs)
    ]
    return Served([*prompt, *result.outputs[0].token_ids], rows, {plan.formats[:2] for plan in plans}, len(plans), log)


def _child(pipe, environment, arguments, changes):
    os.environ.update(environment)
    try:
        pipe.send(generate(*arguments, **changes))
    except BaseException as error:
        traceback.print_exc()
        pipe.send(f"{type(error).__name__}: {error}")
    os._exit(0)  # An orderly shutdown takes seconds.


class EngineError(Exception):
    """Has the type and the text of what the engine raised."""


def serve(folder, prompt, *, ranks=1, environment=None, **changes):
    """What rank 0 generates."""
    environments = [environment or {}]
    if ranks > 1:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(ranks)}
        environments = [environments[0] | group | dict.fromkeys(("RANK", "LOCAL_RANK"), str(r)) for r in range(ranks)]
        changes |= {"tensor_parallel_size": ranks, "distributed_executor_backend": "external_launcher"}
    context, pipes, processes = multiprocessing.get_context("fork"), [], []
    try:
        for each in environments:
            ours, theirs = context.Pipe(duplex=False)
            processes.append(context.Process(target=_child, args=(theirs, each, (folder, prompt), changes)))
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
        results = {}
        while len(results) < ranks:
            ready = multiprocessing.connection.wait([pipe for pipe in pipes if pipe not in results], SECONDS)
            assert ready, f"vLLM gave no answer in {SECONDS} s"
            results[ready[0]] = ready[0].recv()
            if isinstance(results[ready[0]], str):
                raise EngineError(results[ready[0]])
    finally:
        for process in processes:
            process.kill()
            process.join()
    return results[pipes[0]]._replace(logprobs=torch.tensor(results[pipes[0]].logprobs))

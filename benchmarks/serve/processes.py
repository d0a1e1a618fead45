"""The processes that hold the engines."""

import gc
import multiprocessing
import sys
import time
from importlib import import_module
from multiprocessing.connection import Connection

import torch

ANSWER_SECONDS = 60
_BEGAN = time.monotonic()


def say(text: str) -> None:
    """vLLM's log has the standard output."""
    print(f"[{time.monotonic() - _BEGAN:4.0f} s] {text}", file=sys.stderr, flush=True)


def _reach_the_gpu() -> None:
    from vllm.platforms import current_platform

    if current_platform.is_cuda():
        torch.cuda.init()


def quickest_context() -> multiprocessing.context.BaseContext:
    """Forking shares the import of vLLM's front end, unless that has touched CUDA, which a child then cannot use."""
    import_module("vllm.entrypoints.llm")
    import_module("vllm.model_executor.layers.quantization").get_quantization_config("fp8")
    gc.freeze()  # An engine collects garbage many times as it starts.
    probe = multiprocessing.get_context("fork").Process(target=_reach_the_gpu)
    probe.start()
    probe.join()
    method = "spawn" if probe.exitcode else "fork"
    say(f"vLLM is imported; starting engines by {method}")
    return multiprocessing.get_context(method)


def receive(pipe: Connection, seconds: float = ANSWER_SECONDS) -> object:
    """None if the engine failed, died or hangs."""
    try:
        return pipe.recv() if pipe.poll(seconds) else None
    except (EOFError, ConnectionError):
        return None


def end(process: multiprocessing.Process) -> None:
    process.kill()
    process.join()

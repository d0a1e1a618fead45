"""One vLLM, in a process of its own, that answers requests for measurements through a pipe."""

import json
import logging
import os
import random
import sys
import time
import traceback
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from .cases import LOADS, Load
from .steps import summary

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_DEEP_GEMM_WARMUP": "skip",  # It would compile for every count of tokens. Our warm-up has those that occur.
}
SETTINGS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
    "max_model_len": 4096,
    "max_num_seqs": max(load.requests for load in LOADS.values()),
    "max_num_batched_tokens": max(load.requests * load.prompt for load in LOADS.values()),
    "kv_cache_memory_bytes": 3 << 29,  # It holds each load whole.
    "gpu_memory_utilization": 0.05,  # With the cache's size given, this is only what must be free at the start.
    "attention_backend": "TRITON_ATTN",
    "compilation_config": {
        "mode": 0,
        "cudagraph_mode": "FULL_DECODE_ONLY",
        "cudagraph_capture_sizes": [load.requests for load in LOADS.values() if load.steps > 1],
    },
}


class Engine:
    def __init__(self, folder: Path, name: str, settings: dict) -> None:
        if name == "stock":
            os.environ["VLLM_PLUGINS"] = ""  # As if scalemm were not installed.
        import vllm  # It reads the environment as it is imported.

        config = json.loads((folder / "config.json").read_text())
        # Given only a class's name, vLLM would inspect it in a new process, which imports everything again.
        (kind,) = config["architectures"]
        vllm.ModelRegistry.register_model(kind, vllm.ModelRegistry.models[kind].load_model_cls())
        # This compiles every sampler, and the loads use only the greedy one.
        import_module("vllm.v1.worker.gpu_worker").warmup_kernels = lambda *arguments, **more: None
        self.vocabulary, self.log = config["vocab_size"], []
        logging.getLogger("vllm.scalemm").addFilter(lambda record: self.log.append(record.getMessage()) or True)
        began = time.perf_counter()
        self.llm = vllm.LLM(str(folder), quantization=None if name == "stock" else name, **settings)
        self.start_s = time.perf_counter() - began
        if name != "stock" and not any(line.endswith("on vLLM's: 0.") for line in self.log):
            raise RuntimeError(f"some layers are not on scalemm's kernels: {self.log}")
        (weights,) = self.llm.collective_rpc(lambda worker: getattr(worker.model_runner, "model_memory_usage", 0))
        self.facts = {
            "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU",
            "vllm": vllm.__version__,
            "weights_gib": f"{weights / 2**30:.4f}",
        }

    def _requests(self, load: Load) -> tuple:
        from vllm import SamplingParams

        draw = random.Random(0).randrange
        prompts = [[draw(self.vocabulary) for _ in range(load.prompt)] for _ in range(load.requests)]
        sampling = SamplingParams(temperature=0, max_tokens=load.steps, ignore_eos=True, detokenize=False)
        return [{"prompt_token_ids": prompt} for prompt in prompts], sampling

    def time(self, load: Load) -> float:
        """The milliseconds of a step."""
        requests = self._requests(load)
        began = time.perf_counter()
        self.llm.generate(*requests, use_tqdm=False)
        return 1000 * (time.perf_counter() - began) / load.steps

    def warm_up(self, loads: list[Load]) -> dict[str, str]:
        for load in loads:
            self.time(load)
        return self.facts

    def first_answer(self, load: Load) -> dict[str, str]:
        """With the seconds from the start to this answer, as an engine may leave work for its first request."""
        return self.facts | {"seconds": f"{self.start_s + self.time(load) * load.steps / 1000:.2f}"}

    def profile(self, load: Load) -> str:
        """Of the load's last step, were it cut to a few."""
        load = load._replace(steps=min(load.steps, 4))
        self.llm.enqueue(*self._requests(load), use_tqdm=False)
        for _ in range(load.steps - 1):
            self.llm.llm_engine.step()
        text = summary(self.llm.llm_engine.step)
        self.llm.wait_for_completion(use_tqdm=False)
        return text


def answer(pipe: Connection, folder: Path, name: str, settings: dict) -> None:
    """A request is the name of a method of `Engine`, and its argument. The answer to one that fails is None."""
    torch.set_num_threads(1)  # As in vLLM's own workers.
    engine = None
    while True:
        method, argument = pipe.recv()
        try:
            engine = engine or Engine(folder, name, settings)
            pipe.send(getattr(engine, method)(argument))
        except Exception:
            print(f"{folder.name}, {name}: {traceback.format_exc()}", file=sys.stderr, flush=True)
            pipe.send(None)
        sys.stdout.flush()
        if engine is None:
            os._exit(1)  # An orderly shutdown takes seconds.

"""Starts a real SGLang in forked processes, since importing it takes far longer than starting a tiny model."""

import gc
import json
import logging
import multiprocessing
import os
import signal
import tempfile
import traceback
from importlib import import_module
from pathlib import Path

import sglang
import torch
from sglang.srt.plugins import load_plugins

import scalemm
from scalemm import _prepacked

from .models import Served

SECONDS = 300
_SETTINGS = {
    "quantization": "scalemm",
    "device": "cpu",
    "dtype": "bfloat16",
    "attention_backend": "torch_native",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "skip_tokenizer_init": True,
    "disable_overlap_schedule": True,
    "max_total_tokens": 256,
    "context_length": 64,
    "max_running_requests": 2,
    "log_level": "info",
}

load_plugins()
for _name in ("entrypoints.engine", "models.registry"):
    import_module(f"sglang.srt.{_name}")
gc.freeze()  # An engine collects garbage many times as it starts.


def _watch(folder):
    """The model runs in SGLang's workers, which inherit these patches and report through files."""

    def note(file, value):
        with (folder / file).open("a") as lines:
            print(json.dumps(value), file=lines)
        return True

    runner = import_module("sglang.srt.model_executor.model_runner").ModelRunner
    forward = runner.forward

    def watched(*arguments, **more):
        with scalemm.explain() as plans:
            result = forward(*arguments, **more)
        for plan in plans:
            note("formats", plan.formats[:2])
        return result

    runner.forward = watched
    logging.getLogger("sglang.scalemm").addFilter(lambda record: note("log", record.getMessage()))
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *arguments, **more: None


def _child(pipe, notes, folder, prompt, inspect, changes):
    os.setpgid(0, 0)
    _prepacked.assumed_capability = 90  # The CPU has no packed layout of its own.
    os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join("0" * changes.get("tp_size", 1))  # Or each needs a NUMA node.
    try:
        _watch(notes)
        engine = sglang.Engine(model_path=str(folder), **_SETTINGS | changes)
        if inspect is not None:
            inspect(engine)
        result = engine.generate(
            input_ids=prompt,
            sampling_params={"max_new_tokens": 2, "temperature": 0, "ignore_eos": True},
            return_logprob=True,
            logprob_start_len=0,
            token_ids_logprob=list(range(json.loads((folder / "config.json").read_text())["vocab_size"])),
        )
        rows = result["meta_info"]["input_token_ids_logprobs"][1:] + result["meta_info"]["output_token_ids_logprobs"]
        pipe.send(([*prompt, *result["output_ids"]], [[entry[0] for entry in row] for row in rows]))
    except BaseException as error:
        traceback.print_exc()
        pipe.send(f"{type(error).__name__}: {error}")
    os._exit(0)  # An orderly shutdown takes seconds.


class EngineError(Exception):
    """Has the type and the text of what the engine raised."""


def serve(folder, prompt, inspect=None, **changes):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as name:
        files = [Path(name, each) for each in ("formats", "log")]
        for file in files:
            file.touch()
        process = context.Process(target=_child, args=(theirs, Path(name), folder, prompt, inspect, changes))
        process.start()
        theirs.close()
        try:
            assert ours.poll(SECONDS), f"SGLang gave no answer in {SECONDS} s"
            answer = ours.recv()
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.join()
        if isinstance(answer, str):
            raise EngineError(answer)
        formats, log = ([json.loads(line) for line in file.read_text().splitlines()] for file in files)
    return Served(answer[0], torch.tensor(answer[1]), set(map(tuple, formats)), len(formats), log)

"""On a GPU, compares the logits of tiny models in vLLM with our flag, without it, and in transformers.

PYTHONPATH=python:tests:tests/engines/checkout python -m engines.against_stock
"""

import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

LIMIT = 0.08
BLOCKS = ("fp8_128x128", "fp8_1x128")
GRAPHS = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
# Inductor would otherwise pad the router's product only when its timings say so.
PADDING = {"inductor_compile_config": {"force_shape_pad": True}}
# Stock vLLM cannot load a projection that is narrower than a block of scales.
WIDE_HEADS = {"num_attention_heads": 2, "head_dim": 128}
# The model, the family, the formats of weights and inputs, and how our run is compiled. Stock vLLM's is eager.
CASES = {
    "block FP8": ("llama", "deepseek", BLOCKS, GRAPHS),
    "row FP8": ("llama", "compressed-tensors", ("fp8_row", "fp8_row"), GRAPHS),
    "NVFP4": ("llama", "compressed-tensors", ("nvfp4", None), GRAPHS),
    "INT4, after sleep": ("llama", "compressed-tensors", ("int4_1x128", None), GRAPHS),
    "AWQ": ("llama", "awq", ("int4_1x128", None), GRAPHS),
    "experts": ("qwen3_moe", "deepseek", BLOCKS, GRAPHS),
    "default compilation": ("qwen2_moe", "deepseek", BLOCKS, {}),
    "compiled, where padding pays": ("qwen2_moe", "deepseek", BLOCKS, PADDING),
    "packed, default compilation": ("llama", "compressed-tensors", ("nvfp4", None), {}),
    "batch-invariant": ("qwen3_moe", "deepseek", BLOCKS, GRAPHS),
}


def sleep_and_wake(llm):
    llm.sleep(level=1)
    llm.wake_up()


def run(case, is_stock):
    os.environ.update(
        VLLM_NO_USAGE_STATS="1",
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_USE_FLASHINFER_SAMPLER="0",
        VLLM_USE_DEEP_GEMM="0",
        VLLM_LOGGING_LEVEL="WARNING",
        VLLM_BATCH_INVARIANT=str(int(case == "batch-invariant" and not is_stock)),
        OMP_NUM_THREADS="1",
    )
    import torch  # vLLM reads the environment as it is imported.

    from . import models, serving

    kind, family, formats, compilation = CASES[case]
    ours = {"enforce_eager": False, "compilation_config": compilation | {"cudagraph_capture_sizes": [1]}}
    if case.endswith("after sleep"):
        ours |= {"enable_sleep_mode": True, "inspect": sleep_and_wake}
    with tempfile.TemporaryDirectory() as folder:
        reference = models.saved(Path(folder), kind, [formats], family, share_scales=True, **WIDE_HEADS)
        served = serving.generate(folder, models.PROMPT, **{"quantization": None} if is_stock else ours)
    assert bool(served.products) != is_stock
    distance = models.distance(torch.tensor(served.logprobs), models.logits(reference, served.tokens[:-1]))
    print(f"{case}, {'stock' if is_stock else 'scalemm'}: {distance:.4f} from transformers", flush=True)
    return served.logprobs[: len(models.PROMPT)], distance


def main():
    context, failures = multiprocessing.get_context("spawn"), 0
    with ProcessPoolExecutor(2 * len(CASES), context, max_tasks_per_child=1) as pool:
        one_of_each_checkpoint = {CASES[case][:3]: case for case in reversed(CASES)}
        stock_runs = {checkpoint: pool.submit(run, case, True) for checkpoint, case in one_of_each_checkpoint.items()}
        runs = {case: [pool.submit(run, case, False), stock_runs[CASES[case][:3]]] for case in CASES}
        import torch

        from .models import distance

        for case, both in runs.items():
            if errors := [
                repr(each.exception()) + str(each.exception().__cause__) for each in both if each.exception()
            ]:
                print(f"{case}: FAILED", *errors, flush=True)
                failures += 1
                continue
            (ours, from_reference), (stock, _) = (each.result() for each in both)
            from_stock = distance(torch.tensor(ours), torch.tensor(stock))
            is_close = from_stock < LIMIT and from_reference < LIMIT
            print(f"{case}: {from_stock:.4f} from stock vLLM, {'passed' if is_close else 'FAILED'}", flush=True)
            failures += not is_close
    return failures


if __name__ == "__main__":
    sys.exit(main())

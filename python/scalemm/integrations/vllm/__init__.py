"""`--quantization scalemm` for vLLM, which finds `register` through its entry point."""

from importlib import import_module


def register() -> None:
    """vLLM calls this in each of its processes, with or without the flag. It only makes the name known."""
    import_module("scalemm.integrations.vllm._config")

"""`--quantization scalemm` for SGLang, which finds `register` through its entry point."""

from importlib import import_module


def register() -> None:
    """SGLang calls this in each of its processes, with or without the flag."""
    import_module("scalemm.integrations.sglang._config").register()

"""Times `scalemm quantize` beside plainly reading the same files and writing as many bytes as it does.

python benchmarks/quantize_command.py --folder /a/disk

The checkpoint has Llama-8B's layers, with random weights. Each run starts with its files dropped from the system's
cache, and ends with its own on the disk. Imports and the start of CUDA are not timed.
"""

import argparse
import contextlib
import io
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file

from scalemm import cli

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCABULARY = 1024
PIECE_BYTES = 16 << 20


def make_checkpoint(folder: Path, layers: int, hidden: int) -> None:
    """With a file for each layer."""
    inner = hidden * 7 // 2
    folder.mkdir()
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
    config |= {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": VOCABULARY}
    (folder / "config.json").write_text(json.dumps(config | {"num_attention_heads": 32, "num_key_value_heads": 8}))
    shapes = {f"self_attn.{name}_proj": (hidden // (4 if name in "kv" else 1), hidden) for name in "qkvo"}
    shapes |= {"mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden), "mlp.down_proj": (hidden, inner)}
    shapes |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    ends = {"model.embed_tokens": (VOCABULARY, hidden), "lm_head": (VOCABULARY, hidden), "model.norm": (hidden,)}
    values = {
        name: torch.randn(shape, dtype=torch.bfloat16, device=DEVICE).cpu() for name, shape in (shapes | ends).items()
    }
    for layer in range(layers):
        tensors = {f"model.layers.{layer}.{name}.weight": values[name] for name in shapes}
        tensors |= {f"{name}.weight": values[name] for name in ends if layer == 0}
        save_file(tensors, folder / f"model-{layer + 1:05}-of-{layers:05}.safetensors")


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def cold_seconds(source: Path, run: Callable[[], object]) -> float:
    for file in source.iterdir():
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def quantize(source: Path, target: Path, format: str) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        if status := cli.main(["quantize", str(source), str(target), "--format", format]):
            raise SystemExit(status)


def read_and_write(source: Path, target: Path, size: int) -> None:
    piece = memoryview(bytearray(PIECE_BYTES))
    for file in source.glob("*.safetensors"):
        with file.open("rb", buffering=0) as opened:
            while opened.readinto(piece):
                pass
    with target.open("wb", buffering=0) as opened:
        while size:
            size -= opened.write(piece[:size])
        os.fsync(opened.fileno())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", help="on the disk to measure (default: that of temporary files)")
    parser.add_argument("--format", default="nvfp4")
    parser.add_argument("--layers", type=int, default=5, help="of 436 MB each")
    parser.add_argument("--hidden", type=int, default=4096)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        source, target = Path(scratch, "source"), Path(scratch, "target")
        make_checkpoint(source, 1, 256)
        quantize(source, target, options.format)
        for folder in (source, target):
            shutil.rmtree(folder)
        make_checkpoint(source, options.layers, options.hidden)
        ours = cold_seconds(source, lambda: quantize(source, target, options.format))
        before, after = size_of(source), size_of(target)
        plain = cold_seconds(source, lambda: read_and_write(source, Path(scratch, "copy"), after))
    print(f"{before / 1e9:.2f} GB to {after / 1e9:.2f} GB of {options.format} on {DEVICE}")
    for name, seconds in (("scalemm quantize", ours), ("reading and writing alone", plain)):
        print(f"{name:<28}{seconds:6.2f} s{before / seconds / 1e9:7.2f} GB/s")


if __name__ == "__main__":
    main()

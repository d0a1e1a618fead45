"""Quantises a real model's linear weights, multiplies by each, and prints the error and the kernel that ran.

python examples/quantize_layers.py                                 # downloads a small model
python examples/quantize_layers.py model.safetensors --format nvfp4
"""

import argparse
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

import scalemm

FORMATS = ["fp8_128x128", "fp8_1x128", "fp8_row", "fp8", "mxfp8", "mxfp4", "nvfp4"]


def weights_file(model: str) -> Path:
    if Path(model).exists() or model.endswith(".safetensors"):
        return Path(model)
    from huggingface_hub import hf_hub_download  # A local file needs no hub.

    return Path(hf_hub_download(model, "model.safetensors"))


def linear_weights(path: Path, device: str) -> Iterator[tuple[str, torch.Tensor]]:
    with safe_open(path, "pt") as tensors:
        for name in tensors.offset_keys():
            is_table = any(word in name for word in ("embed", "wte", "wpe"))
            if name.endswith(".weight") and not is_table and len(tensors.get_slice(name).get_shape()) == 2:
                yield name, tensors.get_tensor(name).to(device, torch.bfloat16)


def multiply(x: torch.Tensor, weight: torch.Tensor, weight_format: str) -> torch.Tensor:
    w = scalemm.quantize(weight, weight_format)
    if weight_format != "fp8_128x128":
        return scalemm.linear(x, w)
    # DeepSeek's recipe, in which the activations are FP8 too.
    a = scalemm.quantize(x, "fp8_1x128")
    return scalemm.gemm_fp8_nt_groupwise(a.data, w.data, a.scales, w.scales, scale_major_mode="K")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a safetensors file"
    )
    parser.add_argument("--format", choices=FORMATS, default=FORMATS[0])
    parser.add_argument("--tokens", type=int, default=64, help="rows of random activations")
    parser.add_argument("--limit", type=int, help="the most layers to show")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    try:
        layers = list(islice(linear_weights(weights_file(args.model), args.device), args.limit))
    except (OSError, SafetensorError) as error:
        sys.exit(f"cannot read {args.model}: {error}")
    if not layers:
        sys.exit(f"{args.model} has no linear weights")

    torch.manual_seed(0)
    print(f"{args.format} on {args.device}; the error is against the unquantised product")
    for name, weight in layers:
        n, k = weight.shape
        x = torch.randn(args.tokens, k, dtype=torch.bfloat16, device=args.device)
        with scalemm.explain() as plans:
            result = multiply(x, weight, args.format)
        exact = x.double() @ weight.double().T
        print(f"{name:<44} {n:>5} x {k:<5} error {(result - exact).norm() / exact.norm():6.2%}  {plans[0].kernel}")


if __name__ == "__main__":
    main()

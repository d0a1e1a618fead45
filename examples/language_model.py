"""Quantises a language model in each format, generates text with it, and measures its perplexity.

python examples/language_model.py                              # downloads a small model
python examples/language_model.py --recipes nvfp4 --tokens 512

Each perplexity is compared with that of the same quantisation in plain PyTorch, and the exit status is 1 if any two
differ by more than 0.5%. The text is the first chapter of Mark Twain's "The Adventures of Tom Sawyer" (1876), which is
in the public domain.
"""

import argparse
import copy
import math
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from simulation import FORMATS, SimulatedLinear
from transformers import AutoModelForCausalLM, AutoTokenizer

import scalemm.nn

RECIPES = ["bf16", "fp8_row", "fp8_128x128+fp8_1x128", "mxfp8", "nvfp4", "mxfp4", "int4_1x32", "int4_1x128"]
DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}
WINDOW = 512
TOLERANCE = 0.005
FUSED = [("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")]
"""Projections that engines fuse, and to which `quantize_model` therefore gives one global scale."""


class Bfloat16Linear(torch.nn.Module):
    """The unquantised layer, on scalemm's kernels."""

    def __init__(self, linear: torch.nn.Linear, shared_amax: float) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight.detach().bfloat16(), linear.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return scalemm.linear(x.bfloat16(), self.weight, self.bias, out=x.new_empty(*x.shape[:-1], len(self.weight)))


def with_layers(model: torch.nn.Module, make: Callable[[torch.nn.Linear, float], torch.nn.Module]) -> torch.nn.Module:
    """A copy in which `make` has replaced the layers that `quantize_model` would."""
    changed = copy.deepcopy(model)
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and name != "lm_head":
            parent, _, child = name.rpartition(".")
            siblings = next((names for names in FUSED if child in names), (child,))
            amax = max(model.get_parameter(f"{parent}.{each}.weight").abs().max().item() for each in siblings)
            changed.set_submodule(name, make(module, amax))
    return changed


def perplexity(model: torch.nn.Module, tokens: torch.Tensor) -> float:
    """Over every token but the first, each predicted from those before it in its window."""
    loss = 0.0
    for inputs, targets in zip(tokens[:-1].split(WINDOW), tokens[1:].split(WINDOW), strict=True):
        logits = model(inputs[None], use_cache=False).logits[0]
        loss += torch.nn.functional.cross_entropy(logits.float(), targets, reduction="sum").item()
    return math.exp(loss / (len(tokens) - 1))


def parse_recipe(text: str) -> tuple[str, str | None]:
    format, _, input_format = text.partition("+")
    if text != "bf16" and not {format, input_format or format} <= FORMATS.keys():
        raise argparse.ArgumentTypeError(f"{text} must be bf16, WEIGHTS or WEIGHTS+INPUTS, of {', '.join(FORMATS)}")
    return format, input_format or None


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or folder")
    parser.add_argument("--recipes", type=parse_recipe, nargs="+", default=list(map(parse_recipe, RECIPES)))
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("tom_sawyer.txt"))
    parser.add_argument("--tokens", type=int, help="the most tokens of the text to use")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--new-tokens", type=int, default=16)
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16", help="of all that is not a linear layer")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args()


@torch.no_grad()
def main() -> None:
    args = parse_arguments()
    try:
        text = args.text.read_text(encoding="utf-8-sig")
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        original = AutoModelForCausalLM.from_pretrained(args.model, dtype=DTYPES[args.dtype]).to(args.device)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot read the text or the model: {error}")
    tokens = tokenizer(text, return_tensors="pt").input_ids[0, : args.tokens].to(args.device)
    if len(tokens) < 2:
        sys.exit("perplexity needs a text of at least two tokens")
    prompt = tokenizer(args.prompt, return_tensors="pt").to(args.device)

    print(f"{args.model} on {args.device}, over {len(tokens)} tokens")
    print(f"{'weights':<12}{'inputs':<10}{'perplexity':>11}{'simulated':>11}{'difference':>11}  {args.prompt}...")
    differences = []
    for format, input_format in args.recipes:
        if format == "bf16":
            model = with_layers(original, Bfloat16Linear)
        else:
            model = scalemm.nn.quantize_model(copy.deepcopy(original), format, input_format=input_format)
        output = model.generate(**prompt, max_new_tokens=args.new_tokens, do_sample=False)
        continuation = tokenizer.decode(output[0, prompt.input_ids.shape[1] :])
        measured = perplexity(model, tokens)
        simulate = partial(SimulatedLinear, format=format, input_format=input_format)
        simulated = perplexity(with_layers(original, simulate), tokens)
        differences.append(measured / simulated - 1)
        figures = f"{measured:11.3f}{simulated:11.3f}{differences[-1]:+11.3%}"
        print(f"{format:<12}{input_format or 'bf16':<10}{figures}  {continuation!r}", flush=True)
    if not all(abs(difference) <= TOLERANCE for difference in differences):
        sys.exit(f"a perplexity is not within {TOLERANCE:.1%} of its simulation")


if __name__ == "__main__":
    main()

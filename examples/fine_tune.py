"""Fine-tunes a language model whose weights are held in 4 bits, by training LoRA adapters beside them.

python examples/fine_tune.py                        # downloads a small model; needs transformers and peft
python examples/fine_tune.py --steps 5 --window 64  # short enough for a CPU

The text is the first chapter of Mark Twain's "The Adventures of Tom Sawyer" (1876), which is in the public domain. Its
last window is kept out of the training, and the exit status is 1 if the loss on that window does not fall.
"""

import argparse
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import scalemm.nn


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or folder")
    parser.add_argument("--format", choices=scalemm.FORMATS, default="nvfp4")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("tom_sawyer.txt"))
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--window", type=int, default=128, help="the tokens of one step")
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    parser.add_argument("--save", type=Path, help="a folder for the adapter")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if args.window < 2:
        parser.error("--window must be at least 2")
    return args


def main() -> None:
    args = parse_arguments()
    try:
        text = args.text.read_text(encoding="utf-8-sig")
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        original = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).to(args.device)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot read the text or the model: {error}")
    tokens = tokenizer(text, return_tensors="pt").input_ids.to(args.device)
    if tokens.shape[1] < 2 * args.window:
        sys.exit(f"the text has {tokens.shape[1]} tokens but must fill two windows of {args.window}")
    *training, held_out = tokens.unfold(1, args.window, args.window).unbind(1)

    torch.manual_seed(0)
    scalemm.nn.quantize_model(original, args.format)
    model = get_peft_model(original, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], args.learning_rate)

    def loss_on(window: torch.Tensor) -> torch.Tensor:
        return model(window, labels=window, use_cache=False).loss

    before = loss_on(held_out).item()
    for step in range(args.steps):
        loss = loss_on(training[step % len(training)])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1:3}: loss {loss.item():.3f}", flush=True)
    after = loss_on(held_out).item()
    print(f"loss on the held-out window: {before:.3f} before, {after:.3f} after")
    if args.save:
        model.save_pretrained(args.save)
    if not after < before:
        sys.exit("the loss did not fall")


if __name__ == "__main__":
    main()

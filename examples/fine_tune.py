"""Fine-tunes a language model whose weights are held in 4 bits, by training LoRA adapters beside them.

python examples/fine_tune.py                                      # downloads a small model; needs transformers and peft
python examples/fine_tune.py --epochs 4 --windows 2 --tokens 64   # short enough for a CPU

It prints the mean loss of each pass over the start of a text, and the exit status is 1 if that does not fall. The text
is the first chapter of Mark Twain's "The Adventures of Tom Sawyer" (1876), which is in the public domain.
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
    parser.add_argument("--epochs", type=int, default=5, help="passes over the text")
    parser.add_argument("--windows", type=int, default=4, help="the most steps of one pass")
    parser.add_argument("--tokens", type=int, default=128, help="the most tokens of one step")
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    parser.add_argument("--save", type=Path, help="a folder for the adapter")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if min(args.epochs, args.tokens) < 2 or args.windows < 1:
        parser.error("--epochs and --tokens must be at least 2, and --windows at least 1")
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
    windows = [window for window in tokens.split(args.tokens, 1)[: args.windows] if window.shape[1] > 1]
    if not windows:
        sys.exit("the text must have at least two tokens")

    torch.manual_seed(0)
    scalemm.nn.quantize_model(original, args.format)
    model = get_peft_model(original, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], args.learning_rate)

    losses = []
    for epoch in range(args.epochs):
        total = 0.0
        for window in windows:
            loss = model(window, labels=window, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            total += loss.item()
        losses.append(total / len(windows))
        print(f"epoch {epoch + 1}: loss {losses[-1]:.3f}", flush=True)
    if args.save:
        model.save_pretrained(args.save)
    if not losses[-1] < losses[0]:
        sys.exit("the loss did not fall")


if __name__ == "__main__":
    main()

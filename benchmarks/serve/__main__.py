"""Times steps of whole models in vLLM, on its own kernels and with quantization="scalemm". See benchmarks/README.md."""

import argparse
import os
from pathlib import Path

from .cases import ENGINES, LOADS, MODELS
from .engine import ENVIRONMENT, SETTINGS
from .race import race, say
from .results import read, table


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serve", description=__doc__)
    parser.add_argument("models", nargs="*", help=f"by default all: {', '.join(MODELS)}")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--csv", type=Path, default=Path("serve.csv"))
    parser.add_argument("--profile", type=Path, metavar="FILE", help="also write the kernels of one step of each case")
    parser.add_argument("--seconds", type=float, default=900, help="go on without engines that take longer to start")
    options = parser.parse_args()
    if unknown := set(options.models) - MODELS.keys():
        parser.error(f"there is no model {min(unknown)}: choose from {', '.join(MODELS)}")
    os.environ.update(ENVIRONMENT)
    models, engines = {name: MODELS[name] for name in options.models or MODELS}, list(dict.fromkeys(options.engines))
    is_whole = race(models, engines, LOADS, SETTINGS, options.csv, options.profile, options.seconds)
    if cases := read([options.csv]):
        say(f"done\n\n{table(cases)}")
    return int(not is_whole)


if __name__ == "__main__":
    raise SystemExit(main())

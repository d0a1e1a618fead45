"""Refits the constants of a family's cost model to timings from measure.py. It needs no GPU and no compiled kernel.

    PYTHONPATH=tests python -m tools.tune.fit tools/tune/timings/h200.csv [--family hopper] [--only REGEX] [--write]

The constants are the numbers in the initialiser of `costs` in the family's cost.c. A quarter of the shapes are held
out. A shape's loss is the time of the launch that the model prefers, over that of the fastest one that was timed.
"""

import argparse
import ctypes
import itertools
import os
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares
from support import binding
from tools.tune import timings

FOLDERS = {"hopper": "hopper_", "stream": "portable_stream_", "portable": "portable_(?!stream_)"}
COSTS = re.compile(r"static const (struct \{(?:(?!static).)*?\n\}|\w+) costs = (\{.*?\});\n", re.DOTALL)
NUMBER = re.compile(r"//.*|(?<![\w.\[])(\d+\.?\d*)(F?)(?![\w\]])")
NAME = re.compile(r"\.([a-z]\w*) =|\[(\w+)\] =")
PRIOR = 0.3  # What doubling a constant costs, as an error in the logarithm of one time. It holds the ill-determined.
CHOICE = 8  # What a time lost by choosing badly counts for, beside an error of that size in a prediction.
DOUBT = 0.02  # Predictions this close, in their logarithms, count as nearly a tie.


class Model:
    """A family's cost.c, built with constants that can be set."""

    def __init__(self, family):
        self.pattern = FOLDERS[family]
        self.path = binding.ROOT / "src/cuda" / family / "cost.c"
        self.source = self.path.read_text()
        self.found = COSTS.search(self.source)
        if not self.found:
            raise ValueError(f"{self.path} has no `static const ... costs = {{...}};`")
        self.constants = np.array([float(number) for number, _ in NUMBER.findall(self.found[2]) if number])
        self.library = self._build()

    def named(self, pattern):
        """Whether each constant belongs to a field, or a row of a table, whose name matches."""
        text = self.found[2]
        before = (NAME.findall(text, 0, found.start()) for found in NUMBER.finditer(text) if found[1])
        return np.array([bool(re.search(pattern, "".join(names[-1]) if names else "")) for names in before])

    def _with_numbers(self, text_of):
        index = itertools.count()
        return NUMBER.sub(lambda found: text_of(next(index), found[2]) if found[1] else found[0], self.found[2])

    def _build(self):
        build = Path(binding.library()._name).parent
        include = re.search(r"SCALEMM_CUDA_INCLUDE:PATH=(.*)", (build / "CMakeCache.txt").read_text())[1]
        settable = f"""static {self.found[1]} costs;
            SMM_API void smm_tune_set(const double *values) {{
                costs = (__typeof__(costs)){self._with_numbers(lambda index, _: f"values[{index}]")};
            }}"""
        with tempfile.TemporaryDirectory() as folder:
            source, result = Path(folder, "cost.c"), Path(folder, "tune.so")
            source.write_text(self.source.replace(self.found[0], settable))
            flags = ["-O2", "-shared", "-fPIC", "-fopenmp", "-ffp-contract=off", "-Wl,-Bsymbolic,-u,smm_plan_create"]
            includes = [f"-I{path}" for path in (binding.ROOT / "include", binding.ROOT / "src", include)]
            inputs = [source, Path(__file__).with_name("predict.c"), build / "libscalemm.a", "-lm"]
            subprocess.run([os.environ.get("CC", "cc"), *flags, *includes, *inputs, "-o", result], check=True)
            return ctypes.CDLL(str(result))

    def set(self, constants):
        self.library.smm_tune_set(np.ascontiguousarray(constants).ctypes)

    def write(self, constants):
        def text_of(index, suffix):
            text = np.format_float_positional(constants[index], precision=3, fractional=False, trim="-")
            return text + (suffix or "F" * ("float" in self.source)) * ("." in text)

        self.path.write_text(self.source.replace(self.found[2], self._with_numbers(text_of)))


class Launches:
    """The timed launches of a model's family, of some shapes. Any that this build refuses are left out."""

    def __init__(self, model, rows):
        self.model, self.plans, self.shapes, runs, times, starts = model, [], [], [], [], []
        model.set(model.constants)
        for card, shape, microseconds in rows:
            desc, start = shape.case().descriptor(), len(times)
            for launch, time in microseconds.items():
                plan, desc.kernel = ctypes.c_void_p(), launch.encode()
                arguments = map(ctypes.byref, (desc, card, plan))
                if re.match(model.pattern, launch) and model.library.smm_plan_create(*arguments) == 0:
                    self.plans.append(plan)
                    runs.append((start, launch.partition(":")[0]))
                    times.append(1e3 * time)
            if len(times) > start:
                self.shapes.append(shape)
                starts.append(start)
        if not times:
            raise ValueError(f"no launch that was timed is one of {model.path.parent.name}'s")
        self.times, self.starts = np.array(times), np.array(starts)
        self.handles = np.array([plan.value for plan in self.plans], np.uintp)
        self.runs = np.cumsum([0, *(one != other for one, other in itertools.pairwise(runs))], dtype=np.int32)
        self.shape_of = np.searchsorted(self.starts, np.arange(len(times)), side="right") - 1
        self.ranks = np.zeros(len(times), np.int32)
        self.predict(model.constants)
        # A launch of a higher rank is never chosen, however fast it is.
        self.outranked = self.ranks > np.minimum.reduceat(self.ranks, self.starts)[self.shape_of]
        self.best = np.minimum.reduceat(np.where(self.outranked, np.inf, self.times), self.starts)
        self.weights = np.minimum(self.best[self.shape_of] / self.times, 1) ** 3

    def predict(self, constants):
        self.model.set(constants)
        predicted = np.empty(len(self.times))
        arrays = (self.handles, self.runs, predicted, self.ranks)
        self.model.library.smm_tune_predict(len(predicted), *(array.ctypes for array in arrays))
        return predicted

    def errors(self, constants):
        """Weighted towards each shape's fastest launches. An error that they all share counts less."""
        predicted = np.log(self.predict(constants))
        errors = predicted - np.log(self.times)
        shared = np.add.reduceat(self.weights * errors, self.starts) / np.add.reduceat(self.weights, self.starts)
        weighted = np.sqrt(self.weights) * (errors - 0.75 * shared[self.shape_of])
        return np.concatenate([weighted, CHOICE * self.regrets(predicted)])

    def regrets(self, predicted):
        """The logarithm of each shape's loss, made smooth by choosing at random among near ties."""
        predicted = np.where(self.outranked, np.inf, predicted)
        odds = np.exp((np.minimum.reduceat(predicted, self.starts)[self.shape_of] - predicted) / DOUBT)
        lost = odds * np.log(self.times / self.best[self.shape_of])
        return np.add.reduceat(lost, self.starts) / np.add.reduceat(odds, self.starts)

    def losses(self, constants):
        order = np.lexsort((self.predict(constants), self.outranked, self.shape_of))
        return self.times[order[self.starts]] / self.best


def split(model, rows):
    """The launches to fit to, and those that are held out."""
    return Launches(model, [row for i, row in enumerate(rows) if i % 4 != 3]), Launches(model, rows[3::4])


def mean_loss(launches, constants):
    return float(np.exp(np.log(launches.losses(constants)).mean()))


def fit(launches, constants, free):
    def constants_at(logarithms):
        factors = np.ones(len(constants))
        factors[free] = np.exp(logarithms - 1)
        return constants * factors

    def errors(logarithms):
        return np.concatenate([launches.errors(constants_at(logarithms)), PRIOR * (logarithms - 1)])

    # The model works in f32 and has steps, so derivatives are taken over a long way. That is relative, hence the ones.
    found = least_squares(errors, np.ones(free.sum()), loss="soft_l1", f_scale=0.05, diff_step=0.01, max_nfev=20)
    return constants_at(found.x)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("timings", nargs="+", help="CSV files from measure.py")
    parser.add_argument("--family", choices=FOLDERS, default="hopper")
    parser.add_argument("--only", default="", metavar="REGEX", help="fit only the constants whose names match")
    parser.add_argument("--write", action="store_true", help="rewrite cost.c, if the held-out loss falls")
    options = parser.parse_args()
    model = Model(options.family)
    free = model.named(options.only)
    if not free.any():
        parser.error(f"no constant in {model.path} has a name that matches {options.only!r}")
    fitting, held_out = split(model, [row for path in options.timings for row in timings.read(path)])
    fitted = fit(fitting, model.constants, free)
    for title, launches in (("fitted to", fitting), ("held out", held_out)):
        print(f"{title}: {len(launches.shapes)} shapes, {len(launches.times)} launches")
        for when, constants in (("before", model.constants), ("after", fitted)):
            losses = launches.losses(constants)
            tail = f"95th percentile {np.quantile(losses, 0.95):.3f}, worst {losses.max():.3f}"
            print(f"  {when:6} loss: geometric mean {mean_loss(launches, constants):.4f}, {tail}")
        for index in np.argsort(-losses)[:5]:
            print(f"    {losses[index]:.2f} {launches.shapes[index]}")
    if options.write and mean_loss(held_out, fitted) < mean_loss(held_out, model.constants):
        model.write(fitted)
        print(f"wrote {model.path}")
    elif options.write:
        print(f"the held-out loss did not fall, so {model.path} is as it was")


if __name__ == "__main__":
    main()

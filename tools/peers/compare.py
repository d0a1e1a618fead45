"""Lists what a wheel of FlashInfer or DeepGEMM has and scalemm lacks or spells differently.

    pip download --no-deps --requirement requirements/peers.txt --dest build/peers
    python tools/peers/compare.py build/peers/*.whl

The wheel's source is parsed, never run. What "Left out" in docs/migrating.md names is passed over. The exit status is 1
if anything else differs, or if, with wheels of both peers, a name in that table no longer excuses anything.
"""

from __future__ import annotations

import argparse
import ast
import inspect
import re
import sys
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cache
from importlib import import_module
from pathlib import Path
from zipfile import BadZipFile, ZipFile

MANUAL = Path(__file__).resolve().parents[2] / "docs" / "migrating.md"
# For each peer: our package, and which names of which of its modules are products, quantisers or their helpers.
SURFACES = {
    "flashinfer": (
        "scalemm",
        {
            "": "*mm_* *gemm* *[mxv]fp[48]_*quantize* fp4_quantize SfLayout autotune cutlass_fused_moe",
            "gemm": "*",
            "grouped_mm": "*",
            "quantization": "*",
            "activation": "*_and_mul*",
            "autotuner": "autotune",
            "fused_moe": "cutlass_fused_moe* interleave_moe_*_for_sm90_mixed_gemm",
            "cute_dsl.utils": "get_cutlass_dtype",
            "testing.utils": "*_fp8 bench_*",
            "utils": "get_compute_capability is_sm*_supported get_shuffle_matrix_*",
        },
    ),
    "deep_gemm": ("scalemm.deep_gemm", {"": "*", "utils": "*", "testing": "*"}),
}
HINTS = ("backend", "compiled_dims")
"""Arguments whose default may differ, since it changes no result."""

Definition = ast.FunctionDef | ast.ClassDef | None


def statements(nodes: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Those of a module, and those within its `if` and `try` blocks."""
    for node in nodes:
        yield node
        if isinstance(node, (ast.If, ast.Try)):
            yield from statements(node.body + node.orelse)


class Wheel:
    def __init__(self, path: Path) -> None:
        self.archive = ZipFile(path)
        self.files = set(self.archive.namelist())
        self.bindings = cache(self._bindings)

    def _bindings(self, module: str) -> dict[str, Definition | tuple[str, str]]:
        """Each name that a module defines, and the module and name of each that it takes from its own package."""
        stem = module.replace(".", "/")
        file = next((each for each in (f"{stem}/__init__.py", f"{stem}.py") if each in self.files), None)
        found: dict[str, Definition | tuple[str, str]] = {}
        for node in statements(ast.parse(self.archive.read(file)).body) if file else ():
            if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
                found[node.name] = node
            elif isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Name):
                if isinstance(node.value, (ast.Name, ast.Attribute)) and target.id.islower():
                    found[target.id] = (module, node.value.id) if isinstance(node.value, ast.Name) else None
            elif isinstance(node, ast.ImportFrom) and node.level and node.module:
                source = ".".join([*str(file).split("/")[: -node.level], node.module])
                for alias in node.names:
                    names = self.bindings(source) if alias.name == "*" else [alias.name]
                    found |= {alias.asname or name: (source, name) for name in names}
        return found

    def definition(self, module: str, name: str) -> Definition:
        """None if it is compiled code, or no function or class."""
        binding = self.bindings(module).get(name)
        return self.definition(*binding) if isinstance(binding, tuple) else binding


def signature_differences(theirs: ast.arguments, ours: inspect.Signature) -> Iterator[tuple[str, str]]:
    """Each argument of the peer's that would not arrive as it does there, and why."""
    parameters = ours.parameters
    our_order = [name for name, each in parameters.items() if each.kind == each.POSITIONAL_OR_KEYWORD]
    takes_any_name = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    their_order = [each.arg for each in theirs.args]
    defaults = dict(zip(reversed(their_order), reversed(theirs.defaults), strict=False))
    defaults |= {each.arg: value for each, value in zip(theirs.kwonlyargs, theirs.kw_defaults, strict=True) if value}
    shared_order = [name for name in their_order if name in parameters]
    for name in (*their_order, *(each.arg for each in theirs.kwonlyargs)):
        if name not in parameters:
            if not takes_any_name:
                yield name, "is missing"
            continue
        if name in their_order:
            # A place may have another name here, if the peer's name is taken as a keyword too.
            here = our_order[shared_order.index(name) :][:1]
            if here != [name] and (name in our_order or not here or here[0] in their_order):
                yield name, f"is not argument {their_order.index(name) + 1}"
        our_default, their_default = parameters[name].default, defaults.get(name)
        if their_default is not None and our_default is inspect.Parameter.empty:
            yield name, "has no default"
        elif isinstance(their_default, (ast.Constant, ast.Tuple)):
            value = ast.literal_eval(their_default)
            if value != our_default and name not in HINTS:
                yield name, f"defaults to {our_default!r}, not {value!r}"


def differences(wheel: Wheel, peer: str) -> Iterator[tuple[str, str]]:
    """Each as a name, or a function's name and an argument's joined by a dot, and a sentence."""
    package, modules = SURFACES[peer]
    for module, patterns in modules.items():
        their_module, ours = f"{peer}.{module}".rstrip("."), import_module(f"{package}.{module}".rstrip("."))
        for name in sorted(wheel.bindings(their_module)):
            if name.startswith("_") or not any(fnmatchcase(name, pattern) for pattern in patterns.split()):
                continue
            if not hasattr(ours, name):
                yield name, f"{their_module}.{name} is missing"
            elif isinstance(theirs := wheel.definition(their_module, name), ast.FunctionDef):
                for argument, why in signature_differences(theirs.args, inspect.signature(getattr(ours, name))):
                    yield f"{name}.{argument}", f"{their_module}.{name}: {argument} {why}"


def left_out() -> list[str]:
    """The names, which may hold `*`, in the first column of the manual's table."""
    section = MANUAL.read_text(encoding="utf-8").split("\n## Left out\n")[1].split("\n## ")[0]
    return [name for cell in re.findall(r"^\|([^|]*)\|", section, re.MULTILINE) for name in re.findall("`(.*?)`", cell)]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wheels", nargs="+", type=Path)
    excuses, used, peers, problems = left_out(), set(), set(), []
    for path in parser.parse_args(arguments).wheels:
        try:
            wheel = Wheel(path)
        except (OSError, BadZipFile) as error:
            parser.error(f"{path}: {error}")
        if not (held := [peer for peer in SURFACES if f"{peer}/__init__.py" in wheel.files]):
            parser.error(f"{path} holds neither {' nor '.join(SURFACES)}")
        peers.update(held)
        for name, sentence in (each for peer in held for each in differences(wheel, peer)):
            matches = {excuse for excuse in excuses if fnmatchcase(name, excuse)}
            used |= matches
            problems += [] if matches else [sentence]
    if peers == SURFACES.keys():
        problems += [f"{MANUAL.name} leaves out {name}, which does not differ" for name in excuses if name not in used]
    print(*problems, f"{len(problems)} differences beyond what {MANUAL.name} leaves out", sep="\n")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())

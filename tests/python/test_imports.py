"""The package's modules import each other in one direction."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import scalemm

ROOT = Path(scalemm.__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "scalemm").rglob("*.py")
}
# The operators need PyTorch, so they are imported only once it is tracing.
LATE_IMPORTS = {("scalemm._tracing", "scalemm.ops")}


def imports_of(module):
    """Those within functions and those for type checkers count too."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def test_there_is_no_import_circle():
    graph = {module: {name for name in imports_of(module) if (module, name) not in LATE_IMPORTS} for module in MODULES}
    order = list(TopologicalSorter(graph).static_order())  # A circle raises CycleError, which names its modules.
    assert order.index("scalemm._arrays") < order.index("scalemm._forms") < order.index("scalemm")

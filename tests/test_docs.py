"""Runs the examples in the manual: each page's Python blocks in order, and each C block that is a whole program."""

import os
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
BUILD = Path(os.environ.get("SCALEMM_LIBRARY_DIR", ROOT / "build"))
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for number, block in enumerate(blocks(page, "python"), 1):
        exec(compile(block, f"{page.name}, example {number}", "exec"), names)


@pytest.mark.parametrize(
    "program",
    [pytest.param(block, id=page.name) for page in PAGES for block in blocks(page, "c") if "int main(" in block],
)
def test_c_examples_run(program, tmp_path):
    (tmp_path / "example.c").write_text(program)
    flags = ["-Wall", "-Werror", f"-I{ROOT / 'include'}", f"-L{BUILD}", f"-Wl,-rpath,{BUILD}", "-lscalemm", "-lm"]
    subprocess.run(["cc", "example.c", "-o", "example", *flags], cwd=tmp_path, check=True)
    assert subprocess.run(tmp_path / "example", check=False).returncode == 0

"""What holds for scalemm.integrations with no engine installed."""

import ast
import configparser
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

import scalemm
from scalemm.integrations._receiving import Receiver
from scalemm.integrations._shares import Piece, covering_blocks, joined, share_of_blocks
from scalemm.integrations._versions import check_version
from scalemm.nn import Plain, Scheme

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = ROOT / "python" / "scalemm"


def names_used(module):
    """Each dotted name that it imports, or reaches through `scalemm` or `nn`, or spells in a string."""
    for node in ast.walk(ast.parse(module.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and " " not in node.value:
            yield node.value


@pytest.mark.parametrize("module", sorted(PACKAGE.glob("integrations/**/*.py")), ids=lambda module: module.name)
def test_it_uses_only_public_names(module):
    ours = [name for name in names_used(module) if name.startswith(("scalemm.", "nn."))]
    assert [
        name for name in ours if re.search(r"\._(?!_)", name) and not name.startswith("scalemm.integrations.")
    ] == []


def test_importing_scalemm_imports_no_engine():
    modules = "scalemm.nn, scalemm.integrations.sglang, scalemm.integrations.vllm"
    program = f"import sys, {modules}; " + "print(*{name.split('.')[0] for name in sys.modules})"
    environment = os.environ | {"PYTHONPATH": str(PACKAGE.parent)}
    imported = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True).split()
    assert "scalemm" in imported
    assert {"vllm", "sglang", "transformers"}.isdisjoint(imported)


def test_a_checkout_has_the_entry_points_of_the_package():
    checkout = configparser.ConfigParser()
    checkout.read(Path(__file__).parent.glob("checkout/*/entry_points.txt"))
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    assert {group: dict(checkout[group]) for group in checkout.sections()} == declared


def test_versions():
    check_version("vLLM", "0.36.1rc1.dev5+g1234")
    for version in ("0.25.9", "0.37.0", "1.26.0", "dev"):
        with pytest.raises(ValueError, match=rf"vLLM is version {version}, but scalemm supports 0\.26 to 0\.36"):
            check_version("vLLM", version)


def piece(format, rows, k, spread=1.0):
    values = torch.randn(rows, k, generator=torch.Generator().manual_seed(rows)) * spread
    return Piece(Plain.of(scalemm.quantize(values, format)), None)


def values(*pieces):
    return torch.cat([scalemm.dequantize(each.product().weight, torch.float32) for each in pieces])


@pytest.mark.parametrize("format", scalemm.FORMATS)
def test_joining_changes_no_value(format):
    pieces = [piece(format, 192, 128), piece(format, 64, 128, 0.3), piece(format, 72, 128, 5.0)]
    assert torch.equal(values(*joined(pieces)), values(*pieces))
    assert len(joined(pieces)) == (3 if scalemm.FORMATS[format].has_global_scale else 1)


@pytest.mark.parametrize(
    ("format", "asked", "used"),
    [
        ("fp8", "fp8", "fp8_row"),
        ("fp8_128x128", "fp8_1x128_pow2", "fp8_1x128_pow2"),
        ("mxfp4", "fp8_1x128", "fp8_1x128"),
        ("int8_row", "int8", "int8_row"),
        ("fp8_row", None, None),
        ("mxfp8", "mxfp8", None),
        ("nvfp4", "fp8_row", None),
        ("int4_1x128", "fp8_row", None),
        ("int4_1x128", "int8_row", None),
        ("int8_1x128", "int8_row", None),
    ],
)
def test_inputs_are_quantised_only_for_8_bit_tensor_cores(format, asked, used):
    assert Piece.of(piece(format, 16, 128).plain, Scheme(format, asked)).input_format == used


@pytest.mark.parametrize(("format", "value"), [("int4_1x128", -8), ("nvfp4", 0), ("int8_row", 0)])
def test_dummy_elements_are_a_checkpoints_bytes_of_zeros(format, value):
    plain = Receiver(None, "cpu", "dummy").dummy(format, (16, 128))
    expected = value * plain.scales.float().expand(16, 128) if value else torch.zeros(16, 128)
    assert torch.equal(values(Piece(plain, None)), expected)


def test_18432_features_over_32_ranks():
    tall, wide = piece("fp8_128x128", 18432, 128), piece("fp8_128x128", 16, 18432)
    shares = [(start, start + 576) for start in range(0, 18432, 576)]
    assert torch.equal(values(*(tall.rows(*share) for share in shares)), values(tall))
    for start, stop in shares:
        first, last = covering_blocks(wide.plain, start, stop)
        assert last - first == 640
        assert torch.equal(
            values(wide.columns(first, last))[:, start - first : stop - first], values(wide)[:, start:stop]
        )


@pytest.mark.parametrize(("size", "ranks"), [(768, 4), (768, 8), (200, 2), (2048, 32)])
def test_whole_blocks_are_dealt_out_once_each(size, ranks):
    shares = [range(*share_of_blocks(size, 128, rank, ranks)) for rank in range(ranks)]
    assert [feature for share in shares for feature in share] == list(range(size))
    assert shares[0] and all(share.start % 128 == 0 for share in shares if share)
    assert max(map(len, shares)) <= 128 * -(-size // (128 * ranks))

"""What all subcommands share: the MODEL argument, and errors as one line."""

import errno
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from scalemm import cli
from scalemm.cli import _model


@pytest.fixture
def show(monkeypatch, capsys):
    """Runs a subcommand that prints a model's config, and gives the status and all that was printed."""

    def run(args):
        print(_model.read_config(_model.find_model(args.model, only=["config.json"])))

    def main(model):
        return cli.main(["show", str(model)]), "".join(capsys.readouterr())

    module = SimpleNamespace(__doc__="Shows.", add_arguments=_model.add_model_argument, run=run)
    monkeypatch.setitem(sys.modules, "scalemm.cli._show", module)
    monkeypatch.setattr(cli, "COMMANDS", ("show",))
    return main


@pytest.mark.parametrize(
    ("config", "message"),
    [(None, "has no config.json"), ("{", "is not valid JSON"), ("[" * 10**5, "is not valid JSON"), ("[]", "object")],
    ids=["absent", "cut short", "deep", "a list"],
)
def test_a_bad_folder_is_one_line(tmp_path, show, config, message):
    if config is not None:
        (tmp_path / "config.json").write_text(config)
    status, text = show(tmp_path)
    assert (status, text.count("\n")) == (1, 1)
    assert text.startswith("scalemm show: ")
    assert message in text


def test_a_name_is_fetched_from_the_hub(tmp_path, show, monkeypatch):
    hub, asked = pytest.importorskip("huggingface_hub"), []
    (tmp_path / "config.json").write_text('\ufeff{"a": 1}')
    monkeypatch.setattr(hub, "snapshot_download", lambda name, **kw: asked.append((name, kw)) or str(tmp_path))
    assert show("some/model") == (0, "{'a': 1}\n")
    assert asked == [("some/model", {"allow_patterns": ["config.json"], "ignore_patterns": None})]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), "show: [Errno 28] No space left on device\n"),
        (Exception("timed \x1b[2Jout\nat length"), "could not be fetched from the hub: timed ?[2Jout\n"),
    ],
)
def test_a_failed_fetch_is_one_line(show, monkeypatch, error, message):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(pytest.importorskip("huggingface_hub"), "snapshot_download", fail)
    status, text = show("some/model")
    assert (status, text.count("\n")) == (1, 1)
    assert text.endswith(message)


def test_refused_options_are_one_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["quantise"])
    assert capsys.readouterr().err.count("\n") == 1


def test_help_needs_no_pytorch():
    program = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('scalemm', run_name='__main__')"
    package = Path(cli.__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", program, "--help"], cwd=package, capture_output=True, check=True)
    assert b"usage: scalemm" in done.stdout

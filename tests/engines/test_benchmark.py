"""benchmarks.serve: its reports anywhere, and its race, with tiny models, where vLLM runs on the CPU."""

import csv
import os
from importlib.metadata import version

import pytest
from benchmarks.serve import deepgemm, engine, results, starts, steps
from benchmarks.serve.cases import LOADS, MODELS, Load
from benchmarks.serve.race import race

TINY = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1}


def written(path, *rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([results.COLUMNS, *(("H200", "0.26.0", *row) for row in rows)])
    return path


@pytest.fixture
def files(tmp_path):
    first = [("llama-int4", "prefill", "stock", 9, 4), ("llama-int4", "prefill", "scalemm", 9, 4)]
    first += [("llama-int4", "decode-1", "stock", 4, 4), ("llama-int4", "decode-1", "scalemm", 5, 4.04)]
    second = [("llama-int4", "prefill", "stock", 10, 4), ("llama-int4", "prefill", "scalemm", 2, 4.04)]
    second += [("llama-int4", "decode-1", "scalemm", 1, 4), ("llama-nvfp4", "prefill", "stock", 1, 4)]
    return written(tmp_path / "first.csv", *first), written(tmp_path / "second.csv", *second)


def test_only_times_from_one_run_are_compared(files):
    text = results.table(results.read(files))
    assert "| `llama-int4` | 0.80x (5.00 ms) | not run | not run | 5.00x (2.00 ms) | +1.0% |\n\n" in text
    assert "the 2 of 20 cases that ran is 2.00x, and the worst is 0.80x" in text


def test_publishing(files, tmp_path):
    publish = pytest.importorskip("benchmarks.serve.publish", reason="needs matplotlib").publish
    (tmp_path / "docs").mkdir()
    page = "before\n<!-- begin serving -->\n{}<!-- end serving -->\nafter\n"
    (tmp_path / "README.md").write_text(page.format("old\n"))
    publish(files, tmp_path)
    assert (tmp_path / "README.md").read_text() == page.format(results.table(results.read(files)))
    assert ">5.00<" in (tmp_path / "docs" / "serving.svg").read_text()


def test_kernels_that_overlap_share_no_time():
    found = steps.launches([(12, 20, "norm"), (0, 3, "cast"), (1, 10, "gemm"), (13, 15, "copy")])
    assert found == [("cast", 0, 3), ("gemm", 0, 7), ("norm", 2, 8), ("copy", 0, 0)]
    assert steps.describe(found).startswith("4 launches, 18.0 us in kernels, 2.0 us in gaps")


def test_the_shapes_that_deepgemm_compiles():
    shapes = deepgemm.shapes([MODELS["llama-int4"], MODELS["qwen3-moe-fp8"]], list(LOADS.values()))
    weights = [(128, 2048), (2048, 4096), (5120, 2048)]
    assert shapes == [(m, *each) for m in (8192, 1024, 128, 16, 8, 1) for each in weights]


def test_the_round_that_fills_caches_is_not_counted():
    times = {"stock": (40, 5.5, 5, 7), "scalemm": (1, 4, 4.2, 3.9)}
    rows = [
        {"model": "llama-int4", "engine": name, "round": turn, "seconds": str(seconds)}
        for name in times
        for turn, seconds in enumerate(times[name])
    ]
    assert starts.table(rows).endswith("| `llama-int4` | 5.5 s (5.0 to 7.0) | 4.0 s (3.9 to 4.2) |\n")


@pytest.fixture
def settings(monkeypatch):
    """Those with which vLLM runs on the CPU."""
    if os.environ.get("SCALEMM_ENGINE") != "vllm":
        pytest.skip("needs the environment of tests/engines/run")
    if not version("vllm").startswith("0.26.") and os.environ["SCALEMM_ENGINE_TESTS"] != "all":
        pytest.skip("needs ENGINE_TESTS=all in this release")
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    settings = engine.SETTINGS | {"attention_backend": None, "compilation_config": {"custom_ops": ["none"]}}
    settings |= {"enforce_eager": True, "max_model_len": 32, "max_num_batched_tokens": 32, "max_num_seqs": 2}
    return settings | {"kv_cache_memory_bytes": 2**25, "gpu_memory_utilization": 0.02}


def test_models_start_from_their_checkpoints(settings):
    experts = MODELS["qwen3-moe-fp8"] | TINY | {"num_experts": 8, "moe_intermediate_size": 128}
    rows = list(starts.starts({"dense": MODELS["llama-nvfp4"] | TINY, "experts": experts}, ["scalemm"], 1, settings))
    assert [(row["model"], row["round"]) for row in rows] == [
        ("dense", 0),
        ("dense", 1),
        ("experts", 0),
        ("experts", 1),
    ]
    assert all(row.keys() == set(starts.COLUMNS) and float(row["seconds"]) > 0 for row in rows)


def test_a_race_outlasts_an_engine_that_fails(settings, tmp_path):
    tiny = MODELS["llama-int4"] | TINY
    models = {"unreadable": tiny | {"quantization_config": {"quant_method": "fp_quant"}}, "tiny": tiny}
    times, profiles = tmp_path / "times.csv", tmp_path / "profiles.txt"
    assert not race(models, ["scalemm"], {"decode": Load(1, 2, 2)}, settings, times, profiles, 600)
    (row,) = csv.DictReader(times.read_text().splitlines())
    assert (row["model"], row["load"], row["engine"]) == ("tiny", "decode", "scalemm")
    assert float(row["ms"]) > 0
    (line,) = {line for line in profiles.read_text().split("In order")[0].splitlines() if "scalemm::linear" in line}
    assert line.split()[0] == "4"

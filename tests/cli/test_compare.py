"""scalemm compare: the layers that it finds in published architectures, and whole runs on tiny ones."""

import csv
import errno
import json
import math
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from support.hopper_layouts import packs  # noqa: F401 - a fixture.

pytest.importorskip("transformers")

from scalemm import cli, nn
from scalemm.cli import _rank, _trials
from scalemm.cli._compare import recipe
from scalemm.cli._findings import Limits, Trial

# For each layer of one rank: how many there are, the shape of the weight, and the experts that a token uses.
RANKS = {
    ("deepseek_v3", 8): {
        "self_attn.q_a_proj": (61, 1536, 7168, 0),
        "self_attn.q_b_proj": (61, 3072, 1536, 0),
        "self_attn.kv_a_proj_with_mqa": (61, 576, 7168, 0),
        "self_attn.kv_b_proj": (61, 4096, 512, 0),
        "self_attn.o_proj": (61, 7168, 2048, 0),
        "mlp.gate_proj, up_proj": (6, 2304, 7168, 0),
        "mlp.down_proj": (3, 7168, 2304, 0),
        "mlp.experts.gate_up_proj": (58, 256, 512, 7168, 8),
        "mlp.experts.down_proj": (58, 256, 7168, 256, 8),
        "mlp.shared_experts.gate_proj, up_proj": (116, 256, 7168, 0),
        "mlp.shared_experts.down_proj": (58, 7168, 256, 0),
        "lm_head": (1, 16160, 7168, 0),
    },
    ("qwen3_moe", 8): {
        "self_attn.q_proj": (24, 256, 2048, 0),
        "self_attn.k_proj, v_proj": (48, 64, 2048, 0),  # One of four heads.
        "self_attn.o_proj": (24, 2048, 256, 0),
        "mlp.experts.gate_up_proj": (24, 128, 192, 2048, 8),
        "mlp.experts.down_proj": (24, 128, 2048, 96, 8),
        "lm_head": (1, 18992, 2048, 0),
    },
    ("gpt_oss", 4): {
        "self_attn.q_proj": (36, 1024, 2880, 0),
        "self_attn.k_proj, v_proj": (72, 128, 2880, 0),
        "self_attn.o_proj": (36, 2880, 1024, 0),
        "mlp.experts.gate_up_proj": (36, 128, 1440, 2880, 4),
        "mlp.experts.down_proj": (36, 128, 2880, 720, 4),
        "lm_head": (1, 50272, 2880, 0),
    },
    ("llama", 2): {
        "self_attn.q_proj, k_proj, v_proj": (96, 2048, 4096, 0),
        "self_attn.o_proj": (32, 4096, 2048, 0),
        "mlp.gate_proj, up_proj": (64, 5504, 4096, 0),
        "mlp.down_proj": (32, 4096, 5504, 0),
        "lm_head": (1, 16000, 4096, 0),
    },
}
SMALL = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2, "vocab_size": 300}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
ROUTED = {"moe_intermediate_size": 72, "num_experts_per_tok": 2}
TINY = {
    "llama": HEADS | {"tie_word_embeddings": True},
    "qwen3_moe": HEADS | ROUTED | {"num_experts": 6},
    "gpt_oss": HEADS | {"num_local_experts": 6, "head_dim": 16},
    "deepseek_v3": ROUTED
    | {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 64, "kv_lora_rank": 32}
    | {"n_routed_experts": 16, "first_k_dense_replace": 1, "quantization_config": {"quant_method": "fp8"}},
}


@pytest.mark.parametrize(("kind", "tp"), RANKS)
def test_a_ranks_layers_follow_from_the_config(kind, tp):
    model = _rank.empty_model({"model_type": kind})
    layers = _rank.rank_of(model, tp).layers
    assert {name: (repeats, *each.shape, each.top_k) for name, repeats, each in layers} == RANKS[kind, tp]
    assert [layer.name for layer in layers if not layer.product.is_quantized] == ["lm_head"]

    whole = _rank.rank_of(model, 1)
    in_layers = sum(layer.repeats * math.prod(layer.product.shape) for layer in whole.layers)
    assert in_layers + whole.other_parameters == model.num_parameters()


@pytest.mark.parametrize(
    ("kind", "name", "top_k"),
    [
        ("bamba", "mamba.in_proj", 0),  # Its config holds an infinity.
        ("mllama", "cross_attn.q_proj", 0),
        ("switch_transformers", "experts", 1),
    ],
)
def test_configs_as_transformers_writes_them(kind, name, top_k):
    config = json.loads(_rank.transformers.AutoConfig.for_model(kind).to_json_string())
    layers = _rank.rank_of(_rank.empty_model(config), 1).layers
    assert {layer.product.top_k for layer in layers if name in layer.name} == {top_k}


@pytest.fixture
def compare(tmp_path, capsys, monkeypatch):
    """Runs the command on a tiny config, and gives its status, its output and its errors."""
    monkeypatch.chdir(tmp_path)

    def run(flags="", kind="llama", folder="model", device="cpu", **changes):
        Path(folder).mkdir(exist_ok=True)
        Path(folder, "config.json").write_text(json.dumps({"model_type": kind} | SMALL | TINY.get(kind, {}) | changes))
        try:
            status = cli.main(["compare", folder, "--device", device, "--tokens", "3", *flags.split()])
        except SystemExit as refusal:
            status = refusal.code
        return status, *capsys.readouterr()

    return run


def read_rows():
    with open("layers.csv", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("kind", TINY)
def test_the_totals_are_the_sums_of_the_rows(compare, kind, device):
    flags = "--tp 2 --tokens 1 40 --formats nvfp4 fp8_128x128 --csv layers.csv"
    status, out, errors = compare(flags, kind, device=device)
    assert (status, errors) == (0, "")
    rows = read_rows()
    layers = {row["layer"] for row in rows}
    assert len({(row["layer"], row["format"], row["tokens"]) for row in rows}) == len(rows) == 4 * len(layers)
    assert {row["check"] for row in rows if row["layer"] != "lm_head"} == {"pass"}
    assert {row["input_format"] for row in rows} == {"bf16", "fp8_1x128"}
    assert all(0 < float(row["share_of_limit"]) <= 1 and row["kernel"] in out for row in rows)
    assert any(row["experts"] and int(row["rows"]) > int(row["tokens"]) for row in rows) == (kind != "llama")

    step = [row for row in rows if (row["format"], row["tokens"]) == ("nvfp4", "40")]
    size, milliseconds = re.search(r"^nvfp4:bf16 +(\S+) MB .* (\S+) ms +\S+x$", out, re.MULTILINE).groups()
    others = float(re.search(r"include (\S+) MB", out)[1])
    total = {name: sum(int(row["count"]) * float(row[name]) for row in step) for name in ("us", "weight_bytes")}
    assert float(milliseconds) == pytest.approx(total["us"] / 1e3, abs=1e-3)
    assert float(size) == pytest.approx(total["weight_bytes"] / 1e6 + others, abs=0.011)


def test_names_stay_text_in_the_file_and_the_chart(compare):
    pytest.importorskip("matplotlib")
    name = '=1+1;"<b>&$\\x{$\x01'
    assert compare("--formats mxfp4:fp8_row --csv layers.csv --chart layers.svg", folder=name)[0] == 0
    assert {row["model"] for row in read_rows()} == {f"'{name}"}
    text = "".join(ElementTree.parse("layers.svg").getroot().itertext())
    for label in (name[:-1], "mlp.down_proj", "128 x 192", "3 tokens", "mxfp4:fp8_row", "ms in a step"):
        assert label in text


@pytest.mark.parametrize(
    ("flags", "changes", "message"),
    [
        ("--formats fp5", {}, "'fp5' is not a format; choose from fp8,"),
        ("--formats nvfp4:", {}, "'' is not a format"),
        ("--tokens 0", {}, "'0' is not a whole number"),
        ("--tokens 2000000000", {}, "GB of memory, but"),
        ("--tp 3", {}, "--tp 3 does not divide the 4 attention heads"),
        ("--tp 4", {"intermediate_size": 190}, "the 190 output features of model.layers.0.mlp.gate_proj"),
        ("--tp 4", {"kind": "qwen3_moe", "moe_intermediate_size": 70}, "the 70 inner features"),
        ("--chart a.doc", {}, "must end in .png"),
        ("--chart absent/a.png", {}, "cannot write absent/a.png: No such file"),
        ("--csv model/config.json", {}, "it is the model's config"),
        ("", {"kind": "novel"}, "model_type is 'novel'"),
        ("", {"hidden_size": "wide"}, "cannot build a llama"),
        ("", {"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000 but may be at most"),
        ("", {"kind": "qwen3_moe", "num_experts_per_tok": 7}, "7 of 6 experts"),
    ],
)
def test_bad_input_is_one_line_and_loses_nothing(compare, flags, changes, message):
    Path("layers.csv").write_text("precious")
    status, out, errors = compare(f"--csv layers.csv {flags}", **changes)
    assert (status != 0, out, errors.count("\n")) == (True, "", 1)
    assert message in errors
    assert Path("layers.csv").read_text() == "precious"


def test_a_full_disk_keeps_the_old_file_and_the_printed_results(compare, monkeypatch):
    def fill(path, content):
        path.write_text("part")
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("layers.csv").write_text("precious")
    monkeypatch.setattr(Path, "write_bytes", fill)
    status, out, errors = compare("--csv layers.csv")
    assert (status, errors) == (1, "scalemm compare: cannot write layers.csv: No space left on device\n")
    assert "Total for a step" in out
    assert Path("layers.csv").read_text() == "precious"
    assert {path.name for path in Path().iterdir()} == {"layers.csv", "model"}


@pytest.mark.parametrize("fault", [0.25, math.nan])
def test_one_wrong_element_fails_the_run(compare, monkeypatch, fault):
    forward = nn.GroupedLinear.forward

    def spoiled(*args):
        out = forward(*args)
        out[-1, -1] += fault
        return out

    monkeypatch.setattr(nn.GroupedLinear, "forward", spoiled)
    status, out, errors = compare("--formats nvfp4 --csv layers.csv", "qwen3_moe")
    assert (status, out.count("WRONG")) == (1, 2)
    assert "2 results are wrong, the first being mlp.experts.gate_up_proj in nvfp4" in errors
    assert {bool(row["experts"]) for row in read_rows() if row["check"] == "FAIL"} == {True}


def test_routing_is_uneven_and_moves_on_to_idle_experts():
    product = _rank.Product(8, 8, False, True, experts=64, top_k=4)
    many, few = (_trials.uneven_rows(product, tokens) for tokens in (2048, 2))
    assert sum(many) == 2048 * 4
    assert max(many) > 2 * 2048 * 4 / 64
    first, second = (_trials._routing(few, turn, "cpu").rows for turn in (0, 1))
    assert sorted(first) == sorted(second) == sorted(few)
    assert not any(a and b for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize(
    ("formats", "rows", "nearest"),
    [
        ("fp8_row:bf16", 1, ("memory", 0.25)),
        *((formats, 400, ("compute", 0.8)) for formats in ("fp8_row:bf16", "mxfp4", "nvfp4:fp8_row")),
        *((formats, 400, ("compute", 0.4)) for formats in ("fp8_row", "int8_row", "mxfp4:fp8_1x128")),
    ],
)
def test_a_layer_is_held_against_its_nearer_limit(formats, rows, nearest):
    layer = _rank.Layer("", 1, _rank.Product(10, 10, False, True))
    trial = Trial(layer, recipe(formats), rows, rows, "", 4, 8, 100, 100, 0, True)
    assert Limits(bytes=100, operations=25000, factor_of_8_bits=2).nearest(trial) == nearest


@pytest.mark.usefixtures("packs")
def test_the_weights_that_are_timed_are_packed_as_a_models_are(device, monkeypatch):
    monkeypatch.setattr("scalemm._replay.MAX_COPIES", 2)
    weight = torch.randn(128, 256, dtype=torch.bfloat16, device=device)
    for layer in _trials._our_entrant(weight, None, recipe("nvfp4")).states:
        assert "_packed" in dict(layer.named_buffers())

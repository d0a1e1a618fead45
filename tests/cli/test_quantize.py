"""scalemm quantize"""

import json
import resource
import weakref

import pytest
import torch
from nn.folders import assert_close, config_in, contents, loaded, tensors_in, tiny, write
from nn.models import logits, snapshot, values

from scalemm import cli, nn
from scalemm.nn._checkpoints import streaming


@pytest.fixture(autouse=True)
def _inference_on_the_same_data():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def quantize(tmp_path, capsys):
    """Gives the status and all that was printed."""

    def run(*options, dest=tmp_path / "dest"):
        capsys.readouterr()
        return cli.main(["quantize", str(tmp_path / "source"), str(dest), *options]), "".join(capsys.readouterr())

    return run


def publish(tmp_path, kind="llama", **changes):
    """Its files are so small that siblings lie in different ones."""
    model = tiny(kind, **changes)
    model.save_pretrained(tmp_path / "source", max_shard_size="70KB")
    return model


@pytest.mark.parametrize(
    ("kind", "format", "family"),
    [
        ("gemma3", "nvfp4", "compressed-tensors"),
        ("mixtral", "fp8", "compressed-tensors"),
        ("qwen3_moe", "fp8_128x128", "deepseek"),
        ("hrm_text", "mxfp4", "compressed-tensors"),
        ("llama4_text", "nvfp4", "compressed-tensors"),
        ("granitemoe", "fp8_128x128", "deepseek"),
        ("gpt_oss", "mxfp4", "gpt-oss"),
        ("gpt2", "fp8_row", "compressed-tensors"),
    ],
)
def test_it_gives_the_model_that_quantize_model_does(device, kind, format, family, tmp_path, quantize):
    model = nn.quantize_model(publish(tmp_path, kind).to(device), format, progress=False)
    status, text = quantize("--format", format, "--device", device)
    assert status == 0 and f"as {family}." in text, text
    assert snapshot(loaded(tmp_path / "dest", device)) == snapshot(model)
    if device == "cpu" and kind != "granitemoe":  # transformers misreads partial blocks.
        pytest.importorskip("compressed_tensors")
        theirs, info = type(model).from_pretrained(tmp_path / "dest", output_loading_info=True)
        assert not info["missing_keys"]
        assert_close(logits(theirs), logits(model), 0.03)


@pytest.mark.parametrize(
    ("kind", "format", "options"),
    [
        ("gpt2", "int4_1x32", ["--family", "gptq"]),
        ("gpt2", "nvfp4", ["--no-portable"]),
        ("granitemoe", "mxfp4", ["--no-portable"]),
        ("llama", "fp8_1x128_pow2", []),
    ],
)
def test_layers_that_are_stored_in_another_form_keep_their_values(kind, format, options, tmp_path, quantize):
    model = nn.quantize_model(publish(tmp_path, kind), format, progress=False)
    status, text = quantize("--format", format, "--device", "cpu", *options)
    assert status == 0, text
    assert torch.equal(logits(loaded(tmp_path / "dest")), logits(model))


def test_its_options_its_report_and_the_other_files(tmp_path, quantize):
    model, source, dest = publish(tmp_path), tmp_path / "source", tmp_path / "dest"
    others = ["tokenizer.json", "chat_template.jinja", "additional_chat_templates/tools.jinja"]
    for name in [*others, "pytorch_model.bin", "original/consolidated.pth"]:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    (source / "config.json").write_text(json.dumps(config_in(source), indent=1), "utf-8-sig", newline="\r\n")
    status, text = quantize("--format", "fp8_row", "--input_format", "fp8_row", "--family", "modelopt", "--skip", "mlp")
    assert status == 0
    copied = {
        str(path.relative_to(dest)) for path in dest.rglob("*") if path.is_file() and "safetensors" not in path.name
    }
    assert copied == {*others, "config.json", "generation_config.json", "hf_quant_config.json"}
    assert all((dest / name).read_text() == name for name in others)
    assert "model.layers.0.mlp.up_proj" in config_in(dest)["quantization_config"]["ignore"]

    layers = {name: layer for name, layer in loaded(dest).named_modules() if isinstance(layer, nn.Linear)}
    assert [layer.input_format for layer in layers.values()] == ["fp8_row"] * 4
    weights = {name: model.get_submodule(name).weight.float() for name in layers}
    errors = sorted((float((values(layers[x]) - weights[x]).norm() / weights[x].norm()), x) for x in layers)
    assert text.splitlines()[-4:] == [f"  {error:6.2%}  {name}" for error, name in reversed(errors)]
    before, after = (sum(each.nbytes for each in tensors_in(folder).values()) / 1e6 for folder in (source, dest))
    assert f"{before:.2f} MB before, {after:.2f} MB after" in text


def test_it_holds_no_more_than_two_of_the_sources_files(tmp_path, quantize, monkeypatch):
    publish(tmp_path, num_hidden_layers=3)
    map_file, storages, most = streaming.map_file, [], [0]

    def map_and_watch(file):
        tensors, notes = map_file(file)
        storages.append([weakref.ref(tensor.untyped_storage()) for tensor in tensors.values()])
        most[0] = max(most[0], sum(any(storage() is not None for storage in each) for each in storages))
        return tensors, notes

    monkeypatch.setattr(streaming, "map_file", map_and_watch)
    assert quantize("--format", "nvfp4")[0] == 0
    assert len(storages) > 20 and 1 <= most[0] <= 2


def edit_config(**changes):
    return lambda folder: (folder / "config.json").write_text(json.dumps(config_in(folder) | changes))


def edit_weight(change):
    def edit(folder):
        tensors, name = tensors_in(folder), "model.layers.0.mlp.up_proj.weight"
        weight = tensors.pop(name)
        write(folder, tensors | ({name: change(weight)} if change else {}), config_in(folder))

    return edit


@pytest.mark.parametrize(
    ("edit", "options", "message"),
    [
        (edit_config(model_type="nothing"), [], "model_type is 'nothing'"),
        (edit_config(architectures=["Nothing\nForCausalLM"]), [], "no architecture"),
        (edit_config(hidden_size="wide"), [], "cannot build a llama"),
        (edit_config(num_hidden_layers=10**9), [], "num_hidden_layers is 1000000000 but may be at most"),
        (edit_config(quantization_config={"quant_method": "awq"}), [], "quantised already (awq)"),
        (edit_weight(lambda x: x.to(torch.float8_e4m3fn)), [], "quantised already"),
        (edit_weight(None), [], "model.layers.0.mlp.up_proj is missing"),
        (edit_weight(lambda x: x[1:]), [], "up_proj.weight has shape (127, 128)"),
        (edit_weight(lambda x: x / 0), [], "up_proj.weight holds NaN or infinity"),
        (lambda folder: next(folder.glob("*.safetensors")).write_bytes(b"0"), [], "not a whole safetensors file"),
        (edit_config(), ["--family", "gguf"], "family is 'gguf'"),
        (edit_config(), ["--family", "deepseek"], "the format of"),
        (edit_config(), ["--skip", "nothing"], "matches no module"),
    ],
)
def test_bad_input_is_one_line_and_leaves_nothing(edit, options, message, tmp_path, quantize):
    publish(tmp_path)
    edit(tmp_path / "source")
    status, text = quantize("--format", "nvfp4", *options, dest=tmp_path / "dest" / "inner")
    assert (status, text.count("\n")) == (1, 1) and message in text, text
    assert not (tmp_path / "dest").exists()


def test_kernels_that_the_config_names_are_not_needed(tmp_path, quantize):
    publish(tmp_path)
    edit_config(attn_implementation="flash_attention_2")(tmp_path / "source")
    status, text = quantize("--format", "nvfp4")
    assert status == 0 and config_in(tmp_path / "dest")["attn_implementation"] == "flash_attention_2", text


def test_nothing_is_overwritten(tmp_path, quantize):
    publish(tmp_path)
    source, before = tmp_path / "source", contents(tmp_path / "source")
    (tmp_path / "link").symlink_to(source)
    for dest in (source, source / "inside", tmp_path / "link", tmp_path):
        status, text = quantize("--format", "fp8", dest=dest)
        assert (status, text.count("\n")) == (1, 1) and "DEST" in text
    assert contents(source) == before


def test_a_full_disk_and_an_interruption_leave_no_checkpoint(tmp_path, quantize, monkeypatch):
    publish(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        status, text = quantize("--format", "fp8")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, text.count("\n")) == (1, 1) and "cannot write" in text
    assert not (tmp_path / "dest").exists()

    def interrupt(*_):
        assert [path.name for path in (tmp_path / "dest").iterdir()] == [".saving"]
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(streaming.Writer, "close", interrupt)
        assert quantize("--format", "fp8")[0] == 130
    (tmp_path / "dest" / ".saving" / "new").mkdir(parents=True)  # What a kill leaves.
    assert quantize("--format", "fp8")[0] == 0
    assert not (tmp_path / "dest" / ".saving").exists()

"""Writes one of each thing that users store, with the scalemm that Python imports: `python write.py FOLDER`.

Run it once for each release, on that release, into a folder named for its version. Never write a folder again.
`values.safetensors` holds what the release computed from each file.
"""

import pickle
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

import scalemm
from scalemm import nn

FORMATS = ["fp8", "fp8_row", "fp8_1x128", "fp8_128x128", "mxfp8", "mxfp4", "nvfp4"]
N, K, EXPERTS, TOKENS = 8, 32, 2, 3
LAYERS = {
    **{f"linear-{format}": (nn.Linear, format, {}) for format in FORMATS},
    "linear-swiglu": (nn.Linear, "fp8_row", {"input_format": "fp8_row", "activation": "swiglu"}),
    "grouped": (nn.GroupedLinear, "mxfp8", {"activation": "silu"}),
    "experts-joined": (nn.Experts, "nvfp4", {}),
    "experts-apart": (nn.Experts, "fp8_128x128", {"input_format": "fp8_1x128"}),
    "experts-oss": (nn.Experts, "mxfp4", {"activation": "swiglu_oss"}),
}
CHECKPOINTS = {
    # The family, and the format and input format of each layer.
    "compressed-tensors": ("compressed-tensors", ("nvfp4", None), ("fp8_row", "fp8_row")),
    "compressed-tensors-nvfp4-inputs": ("compressed-tensors", ("nvfp4", "nvfp4"), ("mxfp4", None)),
    "deepseek": ("deepseek", ("fp8_128x128", "fp8_1x128"), ("fp8_128x128", "fp8_1x128")),
    "modelopt": ("modelopt", ("nvfp4", None), ("nvfp4", None)),
    "gpt-oss": ("gpt-oss", None, ("mxfp4", None)),
}
PROGRAMS = ["linear-nvfp4", "linear-swiglu", "experts-joined"]


def normal(*shape):
    return torch.randn(shape).bfloat16()


def new_layer(kind, format, settings):
    if kind is nn.Experts:
        weights = normal(EXPERTS, 2 * K, K) / 4, normal(EXPERTS, K, K) / 4
        return kind.from_float(*weights, format, normal(EXPERTS, 2 * K), normal(EXPERTS, K), **settings)
    stack = (EXPERTS,) if kind is nn.GroupedLinear else ()
    return kind.from_float(normal(*stack, N, K), format, normal(*stack, N), **settings)


def new_model(family, dense, experts):
    activation = "swiglu_oss" if family == "gpt-oss" else "swiglu"
    model = torch.nn.ModuleDict({"norm": torch.nn.LayerNorm(K, dtype=torch.bfloat16)})
    model["norm"].weight.normal_()
    model["experts"] = new_layer(nn.Experts, experts[0], {"input_format": experts[1], "activation": activation})
    if dense:
        model["dense"] = new_layer(nn.Linear, dense[0], {"input_format": dense[1]})
    return model


def arguments(name, values):
    """Those of a call of the layer that is called `name`."""
    extra = {"grouped": ["m_indptr"], "experts": ["indices", "weights"]}.get(name.split("-")[0], [])
    return tuple(values[key] for key in ("x", *extra))


def observe(name, layer, values):
    """The layer's result, and the values of its weights."""
    parts = {part: each for part, each in layer.named_modules() if isinstance(each, (nn.Linear, nn.GroupedLinear))}
    weights = {f"{part}.weight": scalemm.dequantize(each.weight, torch.float32) for part, each in parts.items()}
    return {"result": layer(*arguments(name, values)), **weights}


def write_program(path, layer, args):
    program = torch.export.export(layer, args)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds this machine's paths.
    torch.export.save(program, path)


def write(folder):
    folder.mkdir()
    weights, indices = torch.randn(TOKENS, EXPERTS).softmax(-1).topk(2)
    values = {"x": normal(TOKENS, K), "m_indptr": torch.tensor([0, 1, 3]).int(), "indices": indices, "weights": weights}

    quantized = {format: scalemm.quantize(normal(N, K), format) for format in FORMATS}
    quantized["stack"] = scalemm.quantize(normal(EXPERTS, N, K).half(), "nvfp4")
    (folder / "quantized.pickle").write_bytes(pickle.dumps(quantized))
    values |= {f"quantized/{name}": scalemm.dequantize(q) for name, q in quantized.items()}

    layers = {name: new_layer(*recipe) for name, recipe in LAYERS.items()}
    (folder / "layers.pickle").write_bytes(pickle.dumps(layers))
    torch.save({name: layer.state_dict() for name, layer in layers.items()}, folder / "state_dicts.pt")
    for name, layer in layers.items():
        values |= {f"layers/{name}/{key}": value for key, value in observe(name, layer, values).items()}
    for name in PROGRAMS:
        write_program(folder / f"{name}.pt2", layers[name], arguments(name, values))

    for name, recipe in CHECKPOINTS.items():
        model = new_model(*recipe)
        nn.save_checkpoint(model, folder / name, recipe[0])
        values[f"{name}/norm"] = model.pop("norm").weight
        for part, layer in model.items():
            values |= {f"{name}/{part}/{key}": value for key, value in observe(part, layer, values).items()}
    save_file({name: value.contiguous() for name, value in values.items()}, folder / "values.safetensors")

    case = "--routine mm_fp4 --m 16 --n 128 --k 256 --device cpu --backends cpu --case_tag stored"
    subprocess.run(["scalemm-bench", *case.split(), "--output_path", "results.csv"], cwd=folder, check=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        write(Path(sys.argv[1]))

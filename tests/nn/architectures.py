"""Quantises, runs, saves and reloads a tiny model of each text architecture of transformers.

PYTHONPATH=python:tests python -m nn.architectures [--format FORMAT] [MODEL_TYPE ...]
"""

import argparse
import copy
import inspect
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from contextlib import ExitStack
from functools import partial

import torch
import transformers
from transformers.models.auto import modeling_auto

from scalemm import FORMATS, nn
from scalemm.nn._choosing import reasons_to_leave
from scalemm.nn._sites import find_sites

TASKS = {
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForMaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForSequenceClassification": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "AutoModelForTokenClassification": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
}
NO_LAYERS = {"ibert"}  # It simulates an integer quantisation, with layers of its own.
MOST_PARAMETERS = 10_000_000
LAYERS = 4
# A setting whose name ends with one of these is at most this large. The first that fits counts.
SIZES = [
    (("per_tok", "per_token", "topk", "top_k", "moe_k", "selected_experts"), 2),
    (("n_group", "n_groups", "num_group", "topk_group", "shared_experts", "dense_replace", "dense_layers"), 1),
    (("experts", "expert_num"), 4),
    (("vocab_size", "vocab_size_per_layer_input"), 128),
    (("layers", "layer", "depth", "blocks"), LAYERS),
    (("d_state", "state_size", "chunk_size", "rotary_dim"), 16),
    (("head_dim", "d_head", "d_kv", "kv_channels", "head_size", "dim_head", "lora_rank"), 32),
    (("heads", "head"), 2),
    (("intermediate_size", "intermediate_size_mlp", "ffn_dim", "ffn_hidden_size", "d_ff", "d_inner", "dff"), 128),
    (("_size", "_dim", "dim", "d_model", "n_embd", "d_embed", "_width", "per_layer_input", "dim_model"), 64),
]
_MAMBA = {"mamba_d_head": 64}
_MIXED = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_WIDE = {"attention_hidden_size": 128, "attention_head_dim": 64}
_INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 32, "budget": 8, "compress_ratio": 2}
_ROUTED = {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}
# Where the sizes above, or a config's defaults, do not make a model.
CHANGES = {
    "bailing_hybrid": {"num_expert_group": 1},
    "bamba": _MAMBA,
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": _ROUTED,
    "dory": {
        "n_input_layers": 1,
        "n_output_layers": 1,
        "n_recurrent_layers": 2,
        "num_hidden_layers": 4,
        "layer_types": None,
    },
    "dots1": _ROUTED,
    "esm": {"vocab_size": 128, "pad_token_id": 1},
    "falcon_h1": {"mamba_d_ssm": 64, "mamba_d_head": 32},
    "fnet": {"dtype": torch.float32},
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": 128, **_MIXED},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "attention_layers": ["global", "local"] * 2},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2, **_MAMBA},
    "hunyuan_v1_dense": {"head_dim": 32},
    "hunyuan_v1_moe": {"head_dim": 32},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"num_key_value_heads": 1, "index_num_heads": 1, "index_layers": None, "kv_source_layers": None},
    "layoutlmv3": {"coordinate_size": 8, "shape_size": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "lilt": {"hidden_size": 96},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "ministral": {"head_dim": 32},
    "mistral4": {"qk_nope_head_dim": 16, "qk_rope_head_dim": 16},
    "mra": {"dtype": torch.float32},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": {f"indexer_{name}": size for name, size in _INDEXER.items()},
    "reformer": {"dtype": torch.float32, "is_decoder": True, "axial_pos_embds_dim": [32, 32]},
    "xlnet": {"dtype": torch.float32},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 5,
        "attn_layer_period": 1,
        "attn_layer_offset": 0,
        "layers_block_type": None,
        **_WIDE,
    },
    "zamba2": {"hybrid_layer_ids": [3], "mamba_headdim": 64, **_WIDE},
}


class NotTinyError(Exception):
    """The unquantised model cannot be made or run at this size."""


def shrunk(settings):
    tiny = {}
    for name, value in settings.items():
        if name in ("per_layer_config", "qk_head_dim", "transformers_version"):
            continue  # They follow from the others.
        if isinstance(value, dict) and name.endswith(("config", "encoder", "decoder")):
            tiny[name] = shrunk(value)
        elif type(value) is int and name.endswith(("token_id", "token_index", "pad_index")):
            tiny[name] = value if value < 128 else 1
        elif type(value) is int and not name.endswith(("patch_size", "image_size", "window_size", "kernel_size")):
            tiny[name] = min(value, next((size for endings, size in SIZES if name.endswith(endings)), value))
        elif isinstance(value, list) and len(value) > LAYERS and len(value) == settings.get("num_hidden_layers"):
            first = value[: LAYERS - 1]
            tiny[name] = [*first, next((kind for kind in value if kind not in first), value[-1])]
        else:
            tiny[name] = value
    return tiny


def build(model_type):
    kind = transformers.CONFIG_MAPPING[model_type]
    settings = shrunk(kind().to_dict()) | {"dtype": torch.bfloat16} | CHANGES.get(model_type, {})
    del settings["model_type"]
    task = getattr(transformers, next(task for task, names in TASKS.items() if model_type in names))
    return task.from_config(kind(**settings), dtype=settings["dtype"]).eval()


def logits(model):
    ids = torch.arange(3, 19, device=model.device).view(2, 8)
    more = {"decoder_input_ids": ids} if getattr(model.config, "is_encoder_decoder", False) else {}
    if "use_cache" in inspect.signature(model.forward).parameters:
        more["use_cache"] = False
    torch.manual_seed(0)  # Reformer's attention is random.
    return model(input_ids=ids, **more).logits.float()


def run_tiny_model(model_type, device):
    """Gives the model, its logits, and the arguments and result of each linear layer or experts that it called."""
    calls = {}

    def record(name, module, args, kwargs, result):
        calls[name] = copy.deepcopy((args, kwargs, result))

    try:
        with torch.device("meta"):
            if (count := sum(each.numel() for each in build(model_type).parameters())) > MOST_PARAMETERS:
                raise ValueError(f"it has {count} parameters")
        torch.manual_seed(0)
        model = build(model_type).to(device)
        with ExitStack() as hooks:
            for name in (site.names[0] for site in find_sites(model)):
                hooks.enter_context(
                    model.get_submodule(name).register_forward_hook(partial(record, name), with_kwargs=True)
                )
            if not (expected := logits(model)).isfinite().all():
                raise ValueError("its logits are not finite")
    except Exception as error:
        raise NotTinyError(f"{type(error).__name__}: {error}") from error
    return model, expected, calls


def assert_close(name, actual, expected, share):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), f"{name} gives another shape or dtype"
    error, norm = (actual.double() - expected.double()).norm(), expected.double().norm()
    assert error <= share * norm, f"{name} is off by {error / norm:.1%}"


def check(model_type, device="cpu", format="fp8_row"):
    """Returns the reason for each layer that was left unquantised."""
    model, expected, calls = run_tiny_model(model_type, device)
    left = reasons_to_leave(dict(model.named_modules(remove_duplicate=False)), find_sites(model))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", ".*left unquantised")
        nn.quantize_model(model, format, progress=False)
    left |= dict(str(each.message).split(": left unquantised, as ") for each in caught)
    # A product moves by about 2.6% in FP8 and 10% in FP4, and experts chain three. A token may also change experts.
    layer_error, model_error = (0.1, 0.5) if FORMATS[format].elements_per_byte == 1 else (0.3, 0.9)
    for name, (args, kwargs, result) in calls.items():
        assert_close(name, model.get_submodule(name)(*args, **kwargs), result, layer_error)
    quantized = logits(model)
    assert_close("the model", quantized, expected, model_error)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        nn.save_checkpoint(model, folder)
        loaded = nn.load_checkpoint(build(model_type).to(device), folder, progress=False)
    assert torch.equal(logits(loaded), quantized), "the reloaded model gives other logits"
    return left


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_types", nargs="*", help="all of them by default")
    parser.add_argument("--format", choices=FORMATS, default="fp8_row")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    counts, left = Counter(), defaultdict(list)
    for model_type in args.model_types or sorted({name for names in TASKS.values() for name in names} - NO_LAYERS):
        try:
            for reason in set(check(model_type, format=args.format).values()):
                left[reason].append(model_type)
            counts["passed"] += 1
        except Exception as error:
            outcome = "not tiny" if isinstance(error, NotTinyError) else "failed"
            counts[outcome] += 1
            print(f"{model_type}: {outcome}: {' '.join(str(error).split())[:200]}", flush=True)
    for reason, names in left.items():
        print(f"Some layer is left in {len(names)}, as {reason}: {', '.join(names)}")
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    return counts["failed"] > 0


if __name__ == "__main__":
    sys.exit(main())

"""The configs of full-size models, for running their shapes with `--load-format dummy` and no download.

python benchmarks/shapes.py Qwen3.5-27B /tmp/qwen && inferd serve /tmp/qwen --load-format dummy --skip-tokenizer-init
"""

import argparse
import copy
import json
from pathlib import Path
from typing import Any

Config = dict[str, Any]
_TOWER_LAYERS = 27


def _sizes(layers: int, hidden: int, heads: int, kv_heads: int, head_dim: int, vocabulary: int) -> Config:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "vocab_size": vocabulary,
        "max_position_embeddings": 262_144,
        "dtype": "bfloat16",
    }


def _nested(model_type: str, text: Config, tied: bool) -> Config:
    text = text | {"model_type": f"{model_type}_text", "tie_word_embeddings": tied}
    return {"model_type": model_type, "text_config": text, "tie_word_embeddings": tied}


def _qwen3_5(layers: int, hidden: int, heads: int, kv_heads: int, value_heads: int, mlp: Config, tied: bool) -> Config:
    text = _sizes(layers, hidden, heads, kv_heads, 256, 248_320) | {
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4),
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        "mtp_num_hidden_layers": 1,
    }
    return _nested("qwen3_5_moe" if "num_experts" in mlp else "qwen3_5", text | mlp, tied)


def _experts(width: int) -> Config:
    widths = {"moe_intermediate_size": width, "shared_expert_intermediate_size": width}
    return {"num_experts": 256, "num_experts_per_tok": 8} | widths


_QWEN3_32B = _sizes(64, 5120, 64, 8, 128, 151_936) | {
    "model_type": "qwen3",
    "intermediate_size": 25_600,
    "rope_theta": 1e6,
    "max_position_embeddings": 40_960,
}
_GEMMA_31B = _sizes(60, 5376, 32, 16, 256, 262_144) | {
    "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 10,
    "intermediate_size": 21_504,
    "sliding_window": 1024,
    "global_head_dim": 512,
    "num_global_key_value_heads": 4,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
    "use_bidirectional_attention": "vision",
}
_QWEN_35B = _qwen3_5(40, 2048, 16, 2, 32, _experts(512), tied=False)
_QWEN_122B = _qwen3_5(48, 3072, 32, 2, 64, _experts(1024), tied=False)

_BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_GPTQ = {
    "quant_method": "gptq",
    "bits": 4,
    "group_size": 128,
    "sym": True,
    "desc_act": False,
    "dynamic": {"-:.*attn.*": {}, "-:.*shared_expert.*": {}, "-:.*mtp.*": {}},
}
_FP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16, "symmetric": True}
_NVFP4 = {
    "quant_method": "compressed-tensors",
    "format": "nvfp4-pack-quantized",
    "quantization_status": "compressed",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": _FP4}},
    "ignore": ["lm_head", "re:.*linear_attn.*", "re:.*mlp.gate$", "re:.*shared_expert_gate$"],
}

_QWEN_27B = _qwen3_5(64, 5120, 24, 4, 48, {"intermediate_size": 17_408}, tied=False)


def _w4a16(group_size: int, symmetric: bool) -> Config:
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": group_size, "symmetric": symmetric}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    ignore = ["lm_head", "re:.*in_proj_[ab]$", "re:mtp.*"]
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups, "ignore": ignore}


SHAPES: dict[str, Config] = {
    "Qwen3.5-0.8B": _qwen3_5(24, 1024, 8, 2, 16, {"intermediate_size": 3584}, tied=True),
    "Qwen3.5-27B": _QWEN_27B,
    "Qwen3.5-27B-W4A16": _QWEN_27B | {"quantization_config": _w4a16(128, symmetric=True)},
    "Qwen3.5-27B-W4A16-asymmetric": _QWEN_27B | {"quantization_config": _w4a16(32, symmetric=False)},
    "Qwen3-32B": _QWEN3_32B,
    "Gemma-4-31B": _nested("gemma4", _GEMMA_31B, tied=True),
    "Qwen3.6-35B-A3B-FP8": _QWEN_35B | {"quantization_config": _BLOCK_FP8},
    "Qwen3.5-122B-A10B-GPTQ-Int4": _QWEN_122B | {"quantization_config": _GPTQ},
    "Qwen3.5-122B-A10B-NVFP4": _QWEN_122B | {"quantization_config": _NVFP4},
}


def _tower(settings: Config, layers: int) -> Config:
    """That of the larger models of each family."""
    sizes = {"hidden_size": 1152, "intermediate_size": 4304}
    if settings["model_type"] != "gemma4":
        return sizes | {"depth": layers, "num_heads": 16, "out_hidden_size": settings["text_config"]["hidden_size"]}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 72}
    return sizes | heads | {"num_hidden_layers": layers, "standardize": True}


def config(name: str, layers: int | None = None, tower: bool = False) -> Config:
    """With `layers`, only the first so many, which launch the same kernels as the whole model."""
    settings = copy.deepcopy(SHAPES[name])
    if tower:
        settings["vision_config"] = _tower(settings, min(layers or _TOWER_LAYERS, _TOWER_LAYERS))
    if layers:
        text = settings.get("text_config", settings)
        text["num_hidden_layers"] = layers
        del text.get("layer_types", [])[layers:]
    return settings


def write(name: str, folder: Path | str, layers: int | None = None, tower: bool = False) -> Path:
    """Makes `folder` a model folder with that shape's config.json, and returns it."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config(name, layers, tower), indent=1))
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=SHAPES)
    parser.add_argument("folder")
    arguments = parser.parse_args()
    print(write(arguments.name, arguments.folder))

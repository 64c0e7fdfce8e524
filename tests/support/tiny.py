"""Tiny random checkpoints of every family, in the published layouts, with transformers as their reference.

The stock initialisation hides cache bugs: norms are the identity, attention is an average, and the recurrent state
fades within a few tokens. Here every tensor matters, and so does a token far back.
"""

import fcntl
import functools
import hashlib
import json
import math
import os
import re
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

VOCAB_SIZE = 256
WINDOW = 100

_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 48,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 131_072,
    "dtype": "float32",
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
    "tie_word_embeddings": False,
}
_LLAMA = _COMMON | {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "intermediate_size": 192,  # Square shards at four ranks.
    "rope_theta": 10_000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 128,
    },
}
_QWEN3 = _LLAMA | {"model_type": "qwen3", "intermediate_size": 96, "rope_theta": 1e6, "rope_scaling": None}
_HYBRID = _COMMON | {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "head_dim": 32,
    "num_attention_heads": 4,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 12,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,  # Unlike the keys', so that a transposed state cannot pass.
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10_000.0,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
    "mtp_num_hidden_layers": 1,
}
_QWEN3_5 = _HYBRID | {"model_type": "qwen3_5_text", "intermediate_size": 96}
_QWEN3_5_MOE = _HYBRID | {
    "model_type": "qwen3_5_moe_text",
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
_GEMMA4 = _COMMON | {
    "model_type": "gemma4_text",
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "sliding_window": WINDOW,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 10_000.0},
        "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    },
}
_WIDE = {"hidden_size": 256, "intermediate_size": 512, "dtype": "bfloat16"}

CONFIGS = {
    "llama": _LLAMA,
    "qwen3": _QWEN3,
    "qwen3_moe": _QWEN3
    | {
        "model_type": "qwen3_moe",
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
        # This one has YaRN too, so that every test of the families covers it.
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
    },
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5_MOE,
    "gemma4": _GEMMA4,
    "gemma4_moe": _GEMMA4
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32},
    "gemma4_e": _GEMMA4
    | {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "full_attention"] * 3,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "attention_k_eq_v": False,
        "num_global_key_value_heads": None,
        "hidden_size_per_layer_input": 16,
        "vocab_size_per_layer_input": VOCAB_SIZE,
    },
    "llama_wide": _LLAMA | _WIDE | {"head_dim": 128},
    "qwen3_wide": _QWEN3 | _WIDE | {"head_dim": 128},
    "qwen3_5_wide": _QWEN3_5
    | _WIDE
    | {
        "head_dim": 256,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "rope_parameters": _HYBRID["rope_parameters"] | {"mrope_section": [11, 11, 10]},
    },
    "gemma4_wide": _GEMMA4 | _WIDE | {"head_dim": 256, "global_head_dim": 512},
}
WIDE_NAMES = [name for name in CONFIGS if name.endswith("_wide")]
NAMES = [name for name in CONFIGS if name not in WIDE_NAMES]

_CLASSES = {
    "llama": "LlamaForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "qwen3_5_text": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe_text": "Qwen3_5MoeForConditionalGeneration",
    "gemma4_text": "Gemma4ForConditionalGeneration",
    "gemma4_unified_text": "Gemma4UnifiedForConditionalGeneration",
}


def made_once(name, recipe, write):
    """A folder that `write` fills once for all processes, and again when the file `recipe` or a library changes.

    Tests must not change it: they copy it first.
    """
    inputs = [Path(__file__).read_text(), Path(recipe).read_text(), version("torch"), version("transformers")]
    root = Path(tempfile.gettempdir()) / f"inferd-test-models-{os.getuid()}"
    folder = root / hashlib.sha256(repr(inputs).encode()).hexdigest()[:12] / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(folder.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            unfinished = folder.with_suffix(".unfinished")
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir()
            write(unfinished)
            unfinished.rename(folder)
    return folder


@functools.cache
def checkpoint(name):
    return made_once(
        name, __file__, lambda folder: write_published(CONFIGS[name], random_weights(CONFIGS[name]), folder)
    )


@functools.cache
def reference(name):
    """The transformers model, in float32 on the CPU."""
    return load_reference(CONFIGS[name], checkpoint(name))


@torch.no_grad()
def logits(name, tokens):
    """transformers' logits [len(tokens), vocabulary], from one pass."""
    return reference(name)(torch.tensor([list(tokens)]), use_cache=False).logits[0]


def greedy(name, prompt, n):
    """transformers' next `n` tokens."""
    return list(_greedy(name, tuple(prompt), n))


def prompt(seed, length):
    return torch.randint(VOCAB_SIZE, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


@functools.cache
def _greedy(name, prompt, n):
    tokens = torch.tensor([prompt])
    output = reference(name).generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=n, do_sample=False)
    return output[0, len(prompt) :].tolist()


def blank_model(settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.random.fork_rng(devices=[]):
        config = AutoConfig.for_model(**json.loads(json.dumps(settings)))
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def load_reference(settings, folder):
    model = blank_model(settings)
    stored = load_file(folder / "model.safetensors")
    weights = {name.replace("model.language_model.", "model."): tensor for name, tensor in stored.items()}
    weights.setdefault("lm_head.weight", weights["model.embed_tokens.weight"])
    model.load_state_dict({name: weights[name] for name in model.state_dict()})
    return model.requires_grad_(False)


def random_weights(settings, seed=0):
    """A value for each of transformers' tensors and, under `mtp.`, for the head that the config declares."""
    shapes = {name: tensor.shape for name, tensor in blank_model(settings).state_dict().items()}
    if settings["tie_word_embeddings"]:
        del shapes["lm_head.weight"]
    if settings.get("mtp_num_hidden_layers"):
        size, last_layer = settings["hidden_size"], f"model.layers.{settings['num_hidden_layers'] - 1}."
        shapes |= {name.replace(last_layer, "mtp.layers.0."): shapes[name] for name in shapes if last_layer in name}
        shapes |= {f"mtp.{norm}.weight": (size,) for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
        shapes["mtp.fc.weight"] = (size, 2 * size)
    generator = torch.Generator().manual_seed(seed)
    dtype = getattr(torch, settings["dtype"])
    return {name: _values(settings, name, shapes[name], generator).to(dtype) for name in sorted(shapes)}


def _values(settings, name, shape, generator):
    noise = torch.randn(shape, generator=generator)
    gemma, hybrid = settings["model_type"].startswith("gemma"), settings["model_type"].startswith("qwen3_5")
    # Scores of this spread single out a few keys without making the softmax one-hot.
    score_std = 2.0
    if name.endswith("A_log"):
        return torch.linspace(math.log(0.001), math.log(0.2), shape[0])  # Memories of 1,000 to 5 tokens.
    if name.endswith("layer_scalar"):
        return 0.7 + 0.1 * noise.tanh()
    if "norm" in name or name.endswith("scale"):
        gain = 1 + 0.2 * noise
        if "q_norm" in name:
            gain *= score_std / shape[0] ** 0.5 if gemma else score_std
        return gain - 1 if hybrid and "linear_attn" not in name else gain
    if "embed_tokens" in name and not settings["tie_word_embeddings"]:
        return 0.3 * noise  # Small, so that the context decides the next token more than the last token does.
    if name.endswith("embed_tokens.weight"):
        return 0.5 * noise / shape[-1] ** 0.5  # A larger tied embedding makes a model repeat its last token.
    if "q_proj" in name and settings["model_type"] == "llama":
        noise *= score_std
    return noise / shape[-1] ** 0.5


def write_published(settings, weights, folder):
    """Qwen3.5 and Gemma 4 nest the text model beside a vision tower, and Qwen3.5 stores MTP's experts one by one."""
    kind = settings["model_type"]
    config, stored = settings, dict(weights)
    if kind.endswith("_text"):
        outer = {"model_type": kind.removesuffix("_text"), "tie_word_embeddings": settings["tie_word_embeddings"]}
        config = outer | {"text_config": settings}
        stored = {re.sub(r"^model\.", "model.language_model.", name): tensor for name, tensor in weights.items()}
        stored["model.vision_tower.unused" if kind.startswith("gemma") else "model.visual.unused"] = torch.ones(3)
    experts = "mtp.layers.0.mlp.experts"
    if f"{experts}.down_proj" in stored:
        gate, up = stored.pop(f"{experts}.gate_up_proj").chunk(2, dim=1)
        for projection, stack in {"gate": gate, "up": up, "down": stored.pop(f"{experts}.down_proj")}.items():
            stored |= {f"{experts}.{index}.{projection}_proj.weight": one.clone() for index, one in enumerate(stack)}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | {"architectures": [_CLASSES[kind]]}, indent=1))

"""Reads config.json. Each field is implemented, refused, or known not to affect the numbers; any other is reported."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from inferd.errors import StartupError
from inferd.models.family import FamilyConfig
from inferd.models.gemma4 import Gemma4Config, Gemma4UnifiedConfig
from inferd.models.llama import LlamaConfig, Qwen3Config, Qwen3MoeConfig
from inferd.models.qwen3_5 import Qwen35Config, Qwen35MoeConfig
from inferd.weights.files import read_json, read_settings
from inferd.weights.overrides import overridden

FAMILIES: dict[str, type[FamilyConfig]] = {
    "llama": LlamaConfig,
    "qwen3": Qwen3Config,
    "qwen3_moe": Qwen3MoeConfig,
    "qwen3_5": Qwen35Config,
    "qwen3_5_moe": Qwen35MoeConfig,
    "gemma4": Gemma4Config,
    "gemma4_unified": Gemma4UnifiedConfig,
}

# transformers or vLLM act on these. Where a family does not implement one, it must be null or have this value.
_FIXED: dict[str, object] = {
    "is_causal": True,
    "bias": False,
    "qkv_bias": False,
    "layer_scale": False,
    "logit_scale": 1,
    "attn_logit_softcapping": None,
    "dual_chunk_attention_config": None,
    "partial_rotary_factor": 1,
    "rope_scaling": None,
    "per_layer_config": {},
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}
_WITHOUT_EFFECT = re.compile(
    r"""
    # Training, and transformers' own bookkeeping.
    attention_dropout | initializer_range | pretraining_tp | router_aux_loss_coef | use_cache
    | output_(attentions|hidden_states|router_logits)
    | return_dict | chunk_size_feed_forward | id2label | label2id | problem_type | is_encoder_decoder
    | _\w+ | \w+_version | unsloth_\w+ | metadata | auto_map | model_name
    # Left by SmolLM2's training and export tools. Neither transformers nor vLLM reads them.
    | is_llama_config | rope_interleaved | transformers\.js_config
    # Tokens, which the text process reads, and what belongs to the towers.
    | \w+_token_(id|index) | (vision|audio)_\w+ | language_model_only
    # These apply only with use_sliding_window, which is refused.
    | sliding_window | max_window_layers
    # The recurrent state is always float32, which is at least as precise as any that this asks for.
    | mamba_ssm_dtype
    # An older name, which counts only where moe_intermediate_size is missing, and that is refused.
    | expert_intermediate_size
    """,
    re.VERBOSE,
)


class _Envelope(msgspec.Struct):
    """The fields that may stand at the top of config.json or in its text_config."""

    model_type: str = ""
    architectures: list[str] | None = None
    text_config: dict[str, Any] | None = None
    quantization_config: dict[str, Any] | None = None
    compression_config: dict[str, Any] | None = None
    """compressed-tensors' older name for the same."""
    quantization: Any = None
    """MLX's name for the same."""
    dtype: str | None = None
    torch_dtype: str | None = None


@dataclass(frozen=True)
class ConfigFile:
    family: str
    text: FamilyConfig
    prefix: str
    """The checkpoint's name for the text model."""
    dtype: str
    quantization_config: dict[str, Any] | None
    unknown_fields: list[str]
    settings: dict[str, Any]
    """The whole file, with the overrides."""


def read_config(folder: Path, overrides: dict[str, Any]) -> ConfigFile:
    settings = overridden(read_json(folder / "config.json", dict[str, Any]), overrides)
    outer = _convert(settings, _Envelope)
    family = _family(outer)
    # transformers ties the head by the outer config's word.
    fields = (outer.text_config or settings) | {
        key: settings[key] for key in ("tie_word_embeddings",) if key in settings
    }
    inner, text = _convert(fields, _Envelope), _convert(fields, FAMILIES[family])
    if outer.quantization or inner.quantization:
        raise StartupError("MLX checkpoints are not supported: config.json has MLX's field `quantization`")
    declared = [part.quantization_config or part.compression_config for part in (outer, inner)]
    unread = _check_unread(fields, text) | (settings.keys() - fields.keys())
    return ConfigFile(
        family=family,
        text=text,
        prefix="model.language_model" if outer.text_config else "model",
        dtype=inner.dtype or inner.torch_dtype or outer.dtype or outer.torch_dtype or "bfloat16",
        quantization_config=_with_modelopt_file(declared[0] or declared[1], folder),
        unknown_fields=sorted(
            name for name in unread if name not in _Envelope.__struct_fields__ and not _WITHOUT_EFFECT.fullmatch(name)
        ),
        settings=settings,
    )


def _check_unread(fields: dict[str, Any], text: FamilyConfig) -> set[str]:
    """Refuses a field that asks for what the family does not do. Returns those that neither it nor this check reads."""
    unread = fields.keys() - set(text.__struct_fields__)
    fixed = _FIXED | {"layer_types": ["full_attention"] * text.num_hidden_layers}
    for rope in text.ropes:
        if rope.is_stretched_from_original:  # transformers lets this field win over the rope's own, and vLLM does not.
            fixed["original_max_position_embeddings"] = rope.original_max_position_embeddings
    for name in sorted(unread & fixed.keys()):
        if fields[name] not in (None, fixed[name]):
            raise StartupError(f"config.json has {name}={fields[name]!r:.200}, which is not supported for this model")
    return unread - fixed.keys()


def _with_modelopt_file(declared: dict[str, Any] | None, folder: Path) -> dict[str, Any] | None:
    """ModelOpt describes a checkpoint in a file of its own, and its older versions nowhere else."""
    if declared and declared.get("quant_method", "modelopt") != "modelopt":
        return declared
    described = read_settings(folder, "hf_quant_config.json") or declared
    is_modelopt = described and not described.keys().isdisjoint({"quantization", "quant_algo"})
    return (described or {}) | {"quant_method": "modelopt"} if is_modelopt else described


def _convert(settings: dict[str, Any], kind: Any) -> Any:
    try:
        return msgspec.convert(settings, kind)
    except msgspec.ValidationError as error:
        raise StartupError(f"config.json is not valid: {error}") from error


def _family(envelope: _Envelope) -> str:
    family, architectures = envelope.model_type.removesuffix("_text"), envelope.architectures or []
    generates = all(name.endswith(("ForCausalLM", "ForConditionalGeneration")) for name in architectures)
    if family not in FAMILIES or not generates:
        raise StartupError(
            f"the architecture {architectures} (model_type {envelope.model_type!r}) is not supported; "
            f"inferd runs language models of the types {', '.join(FAMILIES)}"
        )
    return family

"""The namespace of one vLLM's objects. Its block hashes cover only the prompt, so this covers all else."""

import dataclasses
import json
import os
import platform
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import vllm
from vllm.logger import init_logger

from kvd.client import root_key, weight_files, weights_digest
from kvd.engines.hub import model_folder

_LAYOUT_VERSION = 1
_FROM_FILES = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt", "sharded_state")
_MODEL_SETTINGS = (
    *("dtype", "quantization", "quantization_config", "disable_sliding_window", "model_impl", "model_class_overrides"),
    *("runner_type", "convert_type", "config_format"),
)
_MEDIA_SETTINGS = (
    *("media_io_kwargs", "mm_processor_kwargs", "mm_device_do_normalize", "mm_encoder_attn_dtype"),
    *("video_pruning_rate", "video_pruning_method"),
)
_CACHE_SETTINGS = (
    *("cache_dtype", "kv_cache_layout", "kv_cache_dtype_skip_layers", "sliding_window_cache_dtype", "sliding_window"),
    *("mamba_cache_dtype", "mamba_ssm_cache_dtype", "use_replayssm", "replayssm_buffer_len", "use_kda_recoverssm"),
    *("kv_sharing_fast_prefill", "swa_bounded_replay", "prefix_caching_hash_algo"),
)
_PARALLEL_SETTINGS = (
    *("tensor_parallel_size", "prefill_context_parallel_size", "decode_context_parallel_size"),
    "cp_kv_cache_interleave_size",
)
_VARIABLES = re.compile(
    r"(VLLM_.*(LAYOUT|QUANT|FP8|FP4|INT8|SCALE|ROPE|EMULAT|INVARIANT|SPLIT).*|[QKV]_SCALE_CONSTANT)"
)
_ROPE_BY_LENGTH = re.compile(r'"(longrope|su|dynamic)"')
_WHERE_FROM = ("_name_or_path", "_commit_hash", "transformers_version")
_log = init_logger("vllm.kvd")


def namespace(config: Any, kv_cache_config: Any, pages: Mapping[str, torch.Tensor], run: str) -> str:
    """For a worker that has loaded its model, as only it knows the back ends. `run` names this start of vLLM."""
    drafts = config.speculative_config
    draft_model = drafts and drafts.draft_model_config
    layers = config.compilation_config.static_forward_context
    settings = {
        "model": _model(config.model_config, config.load_config, config, run),
        "drafts": drafts and [drafts.method, drafts.num_speculative_tokens, config.num_hash_lookahead_tokens],
        "draft_model": draft_model and _model(draft_model, drafts.draft_load_config or config.load_config, config, run),
        "cache": _fields(config.cache_config, _CACHE_SETTINGS),
        "parallel": _fields(config.parallel_config, _PARALLEL_SETTINGS),
        "attention": config.attention_config,
        "groups": [repr(group.kv_cache_specs) for group in kv_cache_config.kv_cache_groups],
        "pages": {name: [page.dtype, page.shape[1:], page.stride()[1:]] for name, page in pages.items()},
        "back_ends": {name: layers[name].get_attn_backend().get_name() for name in pages},
        "device": _device(next(iter(pages.values()))),
        "variables": {name: value for name, value in os.environ.items() if _VARIABLES.fullmatch(name)},
    }
    return "vllm-" + root_key(layout=_LAYOUT_VERSION, vllm=vllm.__version__, settings=_as_text(settings)).hex()


def _model(model: Any, loading: Any, config: Any, run: str) -> dict[str, Any]:
    described = _as_text(model.hf_config.to_dict())
    return _fields(model, _MODEL_SETTINGS) | {
        "weights": _weights(model, loading, config) or run,
        "config": described,
        "max_length": model.max_model_len if _ROPE_BY_LENGTH.search(described) else None,
        "media": model.multimodal_config and _fields(model.multimodal_config, _MEDIA_SETTINGS),
    }


def _weights(model: Any, loading: Any, config: Any) -> list[str] | None:
    if loading.load_format not in _FROM_FILES or model.model_weights or config.weight_transfer_config:
        _log.warning("kvd cannot tell these weights by their files, so no other vLLM, or later one, shares their cache")
        return None
    folder = model_folder(model.model, model.revision, loading.download_dir)
    # vLLM's instance id is the time at which it read its settings. A hub's files arrive later, but never change.
    since_ns = int(config.instance_id) if folder == Path(model.model) else None
    paths = weight_files(folder)
    if model.multimodal_config:  # These decide what an image becomes, and vLLM hashes only the image.
        paths += folder.glob("*processor_config.json")
    return [weights_digest(paths, since_ns), loading.load_format, _as_text(loading.ignore_patterns)]


def _device(page: torch.Tensor) -> list[Any]:
    if page.device.type != "cpu":
        return [page.device.type, torch.version.hip is not None]
    # vLLM packs a CPU's pages for the widest instructions that it has.
    features = re.search(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return [platform.machine(), re.findall(r"\b(?:avx|amx|sve|bf16|i8mm)\w*", features[1] if features else "")]


def _fields(settings: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in names}


def _as_text(settings: Any) -> str:
    return json.dumps(_plain(settings), sort_keys=True)


def _plain(value: Any) -> Any:
    """The same in every process, and wherever the model was found."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {str(name): _plain(inner) for name, inner in value.items() if name not in _WHERE_FROM}
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if isinstance(value, str) else repr(value)

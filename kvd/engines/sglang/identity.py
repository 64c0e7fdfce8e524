"""What one SGLang's pages depend on. Its page hashes cover only the prompt, its salt and an adapter's name."""

import functools
import json
import logging
import os
import re
import secrets
import threading
from pathlib import Path
from typing import Any

import psutil
import sglang
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager

from kvd.client import root_key, weight_files, weights_digest
from kvd.engines.hub import model_folder

_LAYOUT_VERSION = 1
_FROM_FILES = ("auto", "safetensors", "fastsafetensors", "pt", "gguf", "mistral", "layered", "sharded_state")
_SETTINGS = """
    load_format model_loader_extra_config model_impl model_config_parser json_model_override_args training_free_loop
    is_embedding dtype quantization modelopt_quant quantize_and_serve rl_quant_profile kt_method engram_config
    kv_cache_dtype indexer_kv_cache_dtype qsa_indexer_dtype enable_deepseek_v4_fp4_indexer enable_fp4_indexer
    enable_dsa_fp4_indexer mamba_ssm_dtype enable_int8_mamba_checkpoint enable_linear_replayssm
    enable_encoder_swa_bounded_replay enable_decoder_swa_bounded_replay dllm_algorithm dllm_algorithm_config
    device attention_backend prefill_attention_backend decode_attention_backend dsa_prefill_backend dsa_decode_backend
    mamba_backend linear_attn_backend linear_attn_prefill_backend linear_attn_decode_backend
    page_size hicache_mem_layout enable_page_major_kv_layout enable_unified_memory cp_kv_layout enable_kv_cache_sharding
    speculative_algorithm speculative_draft_kv_cache_dtype speculative_draft_model_quantization mm_process_config
""".split()  # noqa: SIM905
_CONFIGS = ("config.json", "adapter_config.json", "*processor_config.json")
_FURTHER_FILES = ("quantization_param_path", "decrypted_config_file")
_FURTHER_WEIGHTS = ("kt_weight_path", "modelopt_checkpoint_restore_path", "uno_lora_path")
_VARIABLES = re.compile(r"SGLANG_.*(LAYOUT|HND|QUANT|FP8|FP4|INT8|DTYPE|SCALE|ROPE|PARTITION).*")
_ROPE_BY_LENGTH = re.compile(r'"(longrope|su|dynamic)"')
_log = logging.getLogger(__name__)


def namespace(settings: Any, model: Any) -> str:
    """From SGLang's resolved arguments and its `ModelConfig`, in a process that has loaded the weights."""
    fields = {name: getattr(settings, name) for name in _SETTINGS}
    fields["variables"] = {name: value for name, value in os.environ.items() if _VARIABLES.fullmatch(name)}
    fields["config"] = config = model.hf_config.to_json_string()
    if _ROPE_BY_LENGTH.search(config):
        fields["context"] = model.context_len
    if settings.load_format in _FROM_FILES and "://" not in settings.model_path:
        fields["files"] = _digests(settings)
    else:
        _log.warning("kvd cannot tell these weights by their files, so no other or later SGLang shares their cache")
        fields["files"] = secrets.token_hex()
    text = json.dumps(fields, sort_keys=True, default=repr)
    return "sglang-" + root_key(layout=_LAYOUT_VERSION, sglang=sglang.__version__, settings=text).hex()


@functools.cache
def weight_updates() -> threading.Event:
    """Is set once SGLang begins to replace its weights. It tells no storage, but all its ways pass one method."""
    updated, observe = threading.Event(), SchedulerWeightUpdaterManager._observe_weight_load

    def observe_and_tell(manager: Any, source: str) -> Any:
        if not updated.is_set():
            _log.warning("SGLang is replacing its weights, so it stops using kvd until it is restarted")
        updated.set()
        return observe(manager, source)

    SchedulerWeightUpdaterManager._observe_weight_load = observe_and_tell
    return updated


def _digests(settings: Any) -> dict[str, str]:
    started_ns = int(psutil.Process().create_time() * 1e9)

    def of_model(name: str, revision: str | None = None) -> str:
        folder = model_folder(name, revision, settings.download_dir)
        configs = [path for pattern in _CONFIGS for path in folder.glob(pattern)]
        # A hub's files may arrive after the start, but never change.
        return weights_digest(weight_files(folder) + configs, started_ns if folder == Path(name) else None)

    digests = {"model": of_model(settings.model_path, settings.revision)}
    if settings.speculative_draft_model_path:
        digests["drafts"] = of_model(settings.speculative_draft_model_path, settings.speculative_draft_model_revision)
    # An adapter from the command line has the same id at every start. One that is loaded later has a random id.
    digests |= {f"adapter {adapter.lora_id}": of_model(adapter.lora_path) for adapter in settings.lora_paths or ()}
    digests |= {name: of_model(path) for name in _FURTHER_WEIGHTS if (path := getattr(settings, name))}
    paths = {name: Path(path) for name in _FURTHER_FILES if (path := getattr(settings, name))}
    return digests | {name: weights_digest([path], started_ns) for name, path in paths.items()}

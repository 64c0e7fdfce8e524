"""kvd as vLLM's offloading tier. docs/under-vllm.md is its manual. This module does not import vLLM."""

from pathlib import Path

from kvd.engines import json_word
from kvd.errors import KvdError

SERIES = "0.36"


def check_version(version: str) -> None:
    """vLLM's offloading interface changes with every release."""
    if version.split(".")[:2] != SERIES.split("."):
        raise KvdError(f"kvd works with vLLM {SERIES}, and this is {version}; run: pip install 'vllm=={SERIES}.*'")


def arguments(directory: Path, blocks_per_chunk: int = 1) -> list[str]:
    """For `vllm serve`."""
    module = f"{__name__}.connector"
    config = {
        "kv_connector": "OffloadingConnector",
        "kv_connector_module_path": module,
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {
            "spec_name": "KvdSpec",
            "spec_module_path": module,
            "kvd_dir": str(directory.absolute()),
            "blocks_per_chunk": blocks_per_chunk,
            "self_describing_kv_events": True,
        },
    }
    return ["--kv-transfer-config", json_word(config), "--enable-prompt-tokens-details"]

"""kvd as SGLang's HiCache storage. docs/under-sglang.md is its manual. This module does not import SGLang."""

from pathlib import Path

from kvd.engines import json_word
from kvd.errors import KvdError

SERIES = "1.0"
PAGE_TOKENS = 64


def check_version(version: str) -> None:
    """Which settings change a page's bytes was worked out from this release's source."""
    if version.split(".")[:2] != SERIES.split("."):
        raise KvdError(f"kvd works with SGLang {SERIES}, and this is {version}; run: pip install 'sglang=={SERIES}.*'")


def arguments(directory: Path) -> list[str]:
    """For SGLang's server. No word has a character that a shell would split at or expand."""
    config = {
        "backend_name": "kvd",
        "module_path": f"{__name__}.storage",
        "class_name": "KvdStorage",
        "interface_v1": 1,
        "hicache_storage_pass_prefix_keys": True,
        "kvd_dir": str(directory.absolute()),
    }
    return [
        *("--enable-hierarchical-cache", "--hicache-host-memory-mode", "buffer_only", "--page-size", str(PAGE_TOKENS)),
        *("--hicache-storage-backend", "dynamic", "--hicache-storage-backend-extra-config", json_word(config)),
    ]

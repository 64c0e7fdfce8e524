"""Adapters through which other engines use kvd. Each uses only `kvd.client`, and is imported by its engine."""

import json
from collections.abc import Mapping
from typing import Any

_ESCAPES = {ord(character): f"\\u{ord(character):04x}" for character in " *?[]"}


def json_word(settings: Mapping[str, Any]) -> str:
    """JSON that `$(...)` leaves whole: a shell finds nothing in it to split at or expand. It cannot hold lists."""
    return json.dumps(settings, separators=(",", ":")).translate(_ESCAPES)

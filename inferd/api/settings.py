"""What the HTTP server is started with."""

from dataclasses import dataclass, field

DEFAULT_MAX_QUEUED = 1024


@dataclass(frozen=True)
class ServerSettings:
    model_names: tuple[str, ...]
    host: str = "127.0.0.1"
    port: int = 8000
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    max_queued: int = DEFAULT_MAX_QUEUED
    """Sequences that may wait beyond the engine's `max_num_seqs`."""
    chat_template: str | None = None
    """The text of a template to use in place of the model's."""
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None

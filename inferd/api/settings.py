"""What the HTTP server is started with."""

from dataclasses import dataclass, field
from typing import Any

from inferd.images.processing import MediaIoKwargs

DEFAULT_MAX_QUEUED = 1024
DEFAULT_MAX_IMAGES = 999


@dataclass(frozen=True)
class Tls:
    certfile: str
    keyfile: str | None = None
    """None if the key is in `certfile`."""
    ca_certs: str | None = None
    cert_reqs: int = 0
    """Whether clients show a certificate: 0 is no, 1 is optional and 2 is required."""
    ciphers: str | None = None
    refresh: bool = False


@dataclass(frozen=True)
class Cors:
    """`*` allows every value."""

    origins: tuple[str, ...] = ()
    methods: tuple[str, ...] = ("*",)
    headers: tuple[str, ...] = ("*",)
    credentials: bool = False


@dataclass(frozen=True)
class ServerSettings:
    model_names: tuple[str, ...]
    host: str = "127.0.0.1"
    port: int = 8000
    tls: Tls | None = None
    cors: Cors = field(default_factory=Cors)

    api_keys: tuple[str, ...] = field(default=(), repr=False)
    share_cache_between_keys: bool = False
    metrics_keys: tuple[str, ...] = field(default=(), repr=False)
    public_metrics: bool = False
    max_queued: int | None = None
    """Sequences that may run or wait. None allows `DEFAULT_MAX_QUEUED` beyond the engine's `max_num_seqs`."""
    drain_s: float = 60.0
    log_level: str = "info"
    log_requests: bool = True
    unlogged_paths: tuple[str, ...] = ()

    chat_template: str | None = None
    """The text of a template to use in place of the model's."""
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    generation_config: str = "auto"
    override_generation_config: dict[str, Any] | None = None
    default_chat_template_kwargs: dict[str, Any] | None = None
    seed: int | None = None

    max_images: int = DEFAULT_MAX_IMAGES
    """In one prompt."""
    media_io_kwargs: MediaIoKwargs | None = None
    trust_request_mm_kwargs: bool = False
    allowed_media_domains: tuple[str, ...] = ()
    """In lower case, and in ASCII as DNS has them."""
    allowed_local_media_path: str | None = None

    def places(self, max_num_seqs: int) -> int:
        return max_num_seqs + DEFAULT_MAX_QUEUED if self.max_queued is None else self.max_queued

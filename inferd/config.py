"""What the engine is started with. The command line builds this; nothing below it reads flags."""

from typing import Annotated, Any, Literal

import msgspec

MAX_SPECULATIVE_TOKENS = 7


class KvEvents(msgspec.Struct, frozen=True, kw_only=True):
    """Where and how routers are told which blocks this machine holds. The names are vLLM's."""

    endpoint: str = "tcp://lo:5557"
    replay_endpoint: str | None = None
    topic: str = ""
    buffer_steps: Annotated[int, msgspec.Meta(ge=1, le=1 << 24)] = 10_000
    """The batches that are kept for a replay."""
    hwm: Annotated[int, msgspec.Meta(ge=1, le=1 << 24)] = 10_000
    """The batches that may wait for one router."""


class EngineConfig(msgspec.Struct, frozen=True, kw_only=True):
    model: str
    """A hub name or a folder."""
    revision: str | None = None
    """The hub model's branch, tag or commit. None is its main branch."""
    download_dir: str | None = None
    """The cache for the hub's files, in place of the hub client's own."""
    hf_overrides: dict[str, Any] = {}
    """Fields that replace those of config.json."""
    served_name: str = ""
    """The name under which kvd lists this model; `model` when empty."""
    tokenizer: str | None = None
    """Where the tokenizer for grammars comes from; None when there is no tokenizer."""
    tokenizer_revision: str | None = None
    """None takes `revision` for the model's own tokenizer, and the main branch for another."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    quantization: str | None = None
    load_format: Literal["auto", "dummy"] = "auto"
    attention_backend: Literal["auto", "flashinfer", "triton"] = "auto"
    enforce_eager: bool = False
    language_model_only: bool = False
    """Leaves the vision tower out."""
    max_image_tokens: int | None = None
    """The most in one image, which sizes the tower's scratch memory. None follows from the next two."""
    mm_processor_kwargs: dict[str, Any] = {}
    """Settings that replace those of the model's image processor."""
    trust_request_mm_kwargs: bool = False
    """A request may replace them too."""

    max_model_len: int | None = None
    """None takes the model's own limit, or what fits beside a full batch."""
    wants_longest_context: bool = False
    """Without a `max_model_len`, take the longest that fits, even at the cost of the batch."""
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None
    """None takes the device's default."""
    gpu_memory_utilization: float = 0.9
    kv_cache_memory_bytes: int | None = None
    """The size of the engine's own cache on each rank, in place of what `gpu_memory_utilization` leaves."""
    num_speculative_tokens: int = 0
    tensor_parallel_size: int = 1

    enable_prefix_caching: bool = True
    """Without it, no request uses what another one computed."""
    kvd_dir: str | None = None
    """The daemon to attach to. None starts a private one."""
    kv_offloading_bytes: int | None = None
    """The private daemon's pool. None fits the machine, and 0 runs without kvd."""
    always_load_hits: bool = False
    """Load from kvd's disk and remote tiers even where a recompute would be faster."""
    kv_events: KvEvents | None = None

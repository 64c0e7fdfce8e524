"""What became of one sequence, for metrics, usage and the request log."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class Timeline:
    """Times are those of `time.perf_counter`."""

    prompt_tokens: int
    is_copy: bool
    """Another choice of the request has the same prompt, and is the one that usage counts."""
    arrival_s: float
    sent_s: float
    """When it went to the engine."""
    first_s: float | None = None
    last_s: float = 0.0
    prefill_s: float = 0.0
    """From its first step to its first token."""
    tokens: int = 0
    cached: dict[str, int] = field(default_factory=dict)
    hit_end: str | None = None
    finish: str = "abort"

    @property
    def queue_s(self) -> float:
        """Its wait in the engine, which includes the load of its hit."""
        return 0.0 if self.first_s is None else max(0.0, self.first_s - self.sent_s - self.prefill_s)

    @property
    def decode_s(self) -> float:
        return 0.0 if self.first_s is None else self.last_s - self.first_s

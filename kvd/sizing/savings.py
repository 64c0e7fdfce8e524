"""Turns the tokens that kvd served into the time that their prefill would have taken."""

from collections import deque

_LEAST_TOKENS = 256  # a shorter prefill is mostly overhead
_SAMPLES = 64
_QUANTILE = 0.75  # Requests also wait in queues and share their steps, so the quicker ones show the engine's own speed.


class Savings:
    """For one model."""

    def __init__(self) -> None:
        self._tokens_per_s: deque[float] = deque(maxlen=_SAMPLES)
        self._unpriced_tokens = 0

    def computed(self, tokens: int, duration_s: float) -> None:
        """So long after a lookup that missed these tokens, the engine offered the last of them."""
        if tokens >= _LEAST_TOKENS and duration_s > 0:
            self._tokens_per_s.append(tokens / duration_s)

    def served(self, tokens: int) -> float:
        """The seconds that these saved. Until a prefill has been seen they give 0, and are counted afterwards."""
        self._unpriced_tokens += tokens
        if not self._tokens_per_s:
            return 0.0
        tokens, self._unpriced_tokens = self._unpriced_tokens, 0
        return tokens / sorted(self._tokens_per_s)[int(_QUANTILE * len(self._tokens_per_s))]

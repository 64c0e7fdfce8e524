"""One request's sampling settings, and the constants on which both implementations agree."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

MAX_BIASES = 300
MAX_BANNED_TOKENS = 32
MIN_TEMPERATURE = 1e-5
# Scores are clamped to this, so that dividing by a temperature cannot overflow. A ban subtracts it and so stays
# finite: when a grammar allows only banned tokens, the grammar wins.
SCORE_LIMIT = 1e30
# A row's history holds, for each token, how often the output has it, or IN_PROMPT if only the prompt does.
IN_PROMPT = -1
MAX_COUNT = 2**15 - 1
# The kernels score a tile in each program, and keep a summary of each group so that filters can skip most of them.
TILE_TOKENS = 2048
GROUP_TOKENS = 128


@dataclass(frozen=True)
class RowSettings:
    """Applied in this order: bias and bans, penalties, temperature, min_p, top_k, top_p."""

    temperature: float = 1.0  # below MIN_TEMPERATURE: greedy
    top_k: int = 0  # 0 or less: off
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    banned_tokens: Sequence[int] = ()
    banned_before: int = 0  # the first position at which the banned tokens may be drawn

    @property
    def greedy(self) -> bool:
        return self.temperature < MIN_TEMPERATURE

    @property
    def penalized(self) -> bool:
        return self.presence_penalty != 0 or self.frequency_penalty != 0 or self.repetition_penalty != 1

    def check(self, vocab_size: int) -> None:
        """Raise ValueError for settings that no kernel may see."""
        for name in ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"):
            if not math.isfinite(getattr(self, name)):
                raise ValueError(f"{name} must be finite, not {getattr(self, name)}")
        if self.min_p > 1:
            raise ValueError(f"min_p must be at most 1, not {self.min_p}")
        if self.repetition_penalty <= 0:
            raise ValueError(f"repetition_penalty must be positive, not {self.repetition_penalty}")
        for name, tokens, limit in (
            ("logit_bias", self.logit_bias, MAX_BIASES),
            ("banned_tokens", self.banned_tokens, MAX_BANNED_TOKENS),
        ):
            if len(tokens) > limit:
                raise ValueError(f"{name} has {len(tokens)} tokens; the limit is {limit}")
            for token in tokens:
                if not 0 <= token < vocab_size:
                    raise ValueError(f"{name} names token {token}, outside the vocabulary of {vocab_size}")

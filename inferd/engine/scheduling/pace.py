"""Learns how long steps take on this device, so that a prompt does not hold up the replies under way."""

import math
from dataclasses import dataclass

import numpy as np

LONGEST_GAP_S = 0.15
GAP_STEPS = 8
"""A running reply waits for `LONGEST_GAP_S`, or for so many of its own steps where that is longer."""
LEAST_TOKENS = 256
"""A step with fewer would take hardly less time, and prompts would never end."""
_AIM = 0.92
"""The share of the gap that a step is planned to take. The rest is for errors of the estimate."""
_MEMORY = 0.98
"""The weight that a step keeps with each later one."""
_RIDGE = 1e-4
_KERNEL_ROWS = 8
"""cuBLAS's tiles are multiples of so many rows."""
_UNITS = np.array([1, 1024, 1024 * 32_768, 64, 64 * 32_768], float)
"""For each of `Work.terms`, an amount of about equal cost. It decides where the steps seen so far cannot."""


@dataclass
class Work:
    """What the time of a prefill step grows with."""

    tokens: int = 0
    pairs: float = 0
    """Of a prompt's token and a key before it."""
    rider_tokens: int = 0
    rider_keys: int = 0

    def add_chunk(self, start: int, tokens: int) -> None:
        self.tokens += tokens
        self.pairs += tokens * (start + tokens / 2)

    @property
    def terms(self) -> np.ndarray:
        return np.array([1, self.tokens, self.pairs, self.rider_tokens, self.rider_keys]) / _UNITS


class Pace:
    """A step's time is taken as a sum of its work's terms, fitted to the recent steps by least relative squares."""

    def __init__(self) -> None:
        self._products = np.zeros((len(_UNITS), len(_UNITS)))
        self._sums = np.zeros(len(_UNITS))
        self._fit: np.ndarray | None = np.zeros(len(_UNITS))
        self._most_tokens_seen = 0
        self._decode_step_s = 0.0
        self._sizes_launched: set[tuple[str, int]] = set()

    @property
    def gap_s(self) -> float:
        return max(LONGEST_GAP_S, GAP_STEPS * self._decode_step_s)

    def learn(self, work: Work | None, seconds: float) -> None:
        """Of a step that has ended. One that only decoded has no `work`, and one that was not timed has 0 seconds."""
        if not seconds:
            return
        if work is None:
            self._decode_step_s = seconds
            return
        terms = work.terms / seconds
        self._products = _MEMORY * self._products + np.outer(terms, terms)
        self._sums = _MEMORY * self._sums + terms
        self._most_tokens_seen = max(self._most_tokens_seen, work.tokens)
        self._fit = None

    @property
    def _seconds_each(self) -> np.ndarray:
        """Fitted only when it is needed, since a step's tokens wait for `learn`."""
        if self._fit is None:
            products = self._products + _RIDGE * self._products[0, 0] * np.eye(len(_UNITS))
            fitted = np.ones(len(_UNITS), bool)
            while (costs := np.linalg.solve(products[fitted][:, fitted], self._sums[fitted])).min() < 0:
                fitted[np.flatnonzero(fitted)[costs.argmin()]] = False  # No work takes less than no time.
            self._fit = np.zeros(len(_UNITS))
            self._fit[fitted] = costs
        return self._fit

    def seconds(self, work: Work) -> float:
        return float(self._seconds_each @ work.terms)

    def room_tokens(self, work: Work, start: int) -> int:
        """How many tokens of a prompt, from `start` on, a step with `work` in it may still take while others decode."""
        spare_s = max(0, _AIM * self.gap_s - self.seconds(work))
        _, token_s, pair_s, *_ = self._seconds_each / _UNITS
        first_s = token_s + pair_s * start
        # The root of tokens * first_s + tokens² * pair_s / 2 = spare_s, in the form that allows for a pair_s of 0.
        divisor = first_s + math.sqrt(first_s**2 + 2 * pair_s * spare_s)
        trusted = 2 * self._most_tokens_seen - work.tokens
        return int(max(0, LEAST_TOKENS - work.tokens, min(trusted, 2 * spare_s / divisor if divisor else trusted)))

    def note_launch(self, work: Work, before: Work | None) -> bool:
        """Whether launching this step might keep the tokens of the one `before` from their replies for too long.

        For a new size cuBLAS may load a kernel, which blocks the engine until the GPU has ended both steps.
        """
        rows = {"every layer": work.tokens + work.rider_tokens, "the last layer's cache": work.tokens}
        new = {(part, -(-count // _KERNEL_ROWS)) for part, count in rows.items()} - self._sizes_launched
        self._sizes_launched |= new
        both_s = self.seconds(work) + (self.seconds(before) if before else self._decode_step_s)
        return bool(new) and both_s > _AIM * self.gap_s

    def fits_two_launches(self, launch_s: float) -> bool:
        """The engine hands out no tokens while it launches a step."""
        return 2 * launch_s <= _AIM * self.gap_s

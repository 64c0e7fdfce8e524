"""Turns generated tokens into text, one at a time, and finds stop strings in it."""

from bisect import bisect_left
from collections.abc import Collection, Sequence

from inferd.text.tokenizer import Tokenizer

_MAX_PENDING_TOKENS = 32


class Detokenizer:
    """Never splits a character. The text does not depend on how the tokens arrived."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], hidden_ids: Collection[int]) -> None:
        self._decode = tokenizer.decode
        self._hidden_ids = hidden_ids
        # A token's text can depend on the one before it, so the tokens given out last are decoded again as context.
        self._context = list(prompt[-1:])
        if "\ufffd" in self._decode(self._context):
            self._context = []
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        if token in self._hidden_ids:
            return ""
        self._pending.append(token)
        text = self.rest()
        if not text or text.endswith("\ufffd"):
            if len(self._pending) < _MAX_PENDING_TOKENS:
                return ""
            self._context = []  # These bytes make no characters, and holding more would take quadratic time.
        else:
            self._context = self._pending
        self._pending = []
        return text

    def rest(self) -> str:
        """The text of the tokens held back."""
        before, after = self._decode(self._context), self._decode(self._context + self._pending)
        # With byte fallback, one bad byte spoils the whole run of bytes, the context's too.
        return after[len(before) :] if after.startswith(before) else self._decode(self._pending)


class StopStrings:
    """Passes text on up to the first stop string, and holds back what may be the start of one.

    Each character is tried once as the end of a stop string, and given up once as the start of one. So the cost does
    not grow with how nearly the strings match.
    """

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self.matched: str | None = None
        self.held = ""
        self._stops = tuple(sorted(stops))
        self._include_stop = include_stop

    def feed(self, text: str, may_stop: bool = True) -> str:
        if not self._stops:
            return text
        first_end, text = len(self.held) + 1, self.held + text
        for end in range(first_end, len(text) + 1) if may_stop else ():
            if text.endswith(self._stops, 0, end):
                self.matched = max((stop for stop in self._stops if text.endswith(stop, 0, end)), key=len)
                self.held = ""
                return text[: end if self._include_stop else end - len(self.matched)]
        start = 0
        while start < len(text) and not self._begins_a_stop(text[start:]):
            start += 1
        self.held = text[start:]
        return text[:start]

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)

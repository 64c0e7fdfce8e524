"""Turns generated tokens into text, one at a time, and finds stop strings in it."""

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
    """Passes text on up to the first stop string, and holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self.matched: str | None = None
        self.held = ""
        self._stops = stops
        self._include_stop = include_stop

    def feed(self, text: str, may_stop: bool = True) -> str:
        text = self.held + text
        start, stop = find_marker(text, self._stops)
        if stop is not None and may_stop:
            self.matched, self.held = stop, ""
            return text[: start + len(stop) * self._include_stop]
        if stop is not None:
            start = _start_of_partial(text, self._stops)
        self.held = text[start:]
        return text[:start]


def find_marker(text: str, markers: Sequence[str]) -> tuple[int, str | None]:
    """The first marker in the text and where it starts. Without one: None, and where one may yet start."""
    found = [(start, marker) for marker in markers if (start := text.find(marker)) >= 0]
    return min(found) if found else (_start_of_partial(text, markers), None)


def _start_of_partial(text: str, markers: Sequence[str]) -> int:
    earliest = len(text)
    for marker in markers:
        start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
        while 0 <= start < earliest and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1)
        if start >= 0:
            earliest = min(earliest, start)
    return earliest

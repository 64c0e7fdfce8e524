"""Tells which of a reply's tokens wrote its answer, as against its reasoning, its calls and the markup between them."""

from collections import deque
from dataclasses import dataclass

from inferd.engine.messages import Logprobs
from inferd.text.events import Text

Score = tuple[int, Logprobs]
"""A token and its logprobs."""


@dataclass(frozen=True, slots=True)
class ScoredText(Text):
    scores: tuple[Score, ...] = ()


class TextScores:
    """A token goes with the first text that has one of its characters. Tokens that share a character go together.

    Places are counted in characters of the whole reply, with its markup.
    """

    def __init__(self) -> None:
        self._end = 0
        self._unspoken: list[Score] = []
        """Tokens whose character is not whole yet."""
        self._spans: deque[tuple[int, int, list[Score]]] = deque()

    def add(self, score: Score | None, end: int) -> None:
        """The reply now reaches to `end`. Without a score, only the tokens added before have moved it."""
        if score:
            self._unspoken.append(score)
        if end > self._end:
            self._spans.append((self._end, end, self._unspoken))
            self._end, self._unspoken = end, []

    def scored(self, text: Text) -> ScoredText:
        """Texts must come in order."""
        scores: list[Score] = []
        while self._spans and self._spans[0][0] < text.start + len(text.text):
            _, end, own = self._spans.popleft()
            if end > text.start:
                scores += own
        return ScoredText(text.text, text.start, tuple(scores))

    def discard(self) -> None:
        """Nothing that has been written so far will become text."""
        self._spans.clear()

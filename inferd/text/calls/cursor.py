"""Reads a text that is still being written.

Methods are generators that yield while they need more text, so a reader is written as if it had the whole, and what it
finds cannot depend on how the text arrived.
"""

from collections.abc import Callable, Collection, Generator, Mapping
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

_FIRST_STAND_IN = 0xD800  # A surrogate, which no decoded text has.


class BrokenCallError(Exception):
    """The text does not follow the call's syntax, which only a reply without masks can do."""


class Cursor:
    """A marker that is a token of its own appears as one character, and so differs from text that only spells it."""

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        self.ended = False
        """No more text will come, so methods decide without it."""
        self.added_chars = 0
        self._text = ""
        self._at = 0
        self._markers = {id: marker for marker, id in marker_ids.items()}
        self._stand_ins = {marker: chr(_FIRST_STAND_IN + index) for index, marker in enumerate(marker_ids)}
        self._spellings = str.maketrans({stand_in: marker for marker, stand_in in self._stand_ins.items()})

    @property
    def taken_chars(self) -> int:
        """Like `added_chars`, it counts a marker as it is spelled."""
        return self.added_chars - len(self.spelled(self._text[self._at :]))

    def add(self, text: str, token: int | None) -> None:
        self.added_chars += len(text)
        if token in self._markers and text.endswith(marker := self._markers[token]):
            text = text.removesuffix(marker) + self._stand_ins[marker]
        self._text, self._at = self._text[self._at :] + text, 0

    def marker(self, marker: str) -> str:
        """The marker as it appears here."""
        return self._stand_ins.get(marker, marker)

    def spelled(self, text: str) -> str:
        return text if text.isascii() else text.translate(self._spellings)

    def peek(self, offset: int = 0) -> Reading[str]:
        """A character that lies ahead, or nothing at the end."""
        while self._at + offset >= len(self._text) and not self.ended:
            yield
        return self._text[self._at + offset : self._at + offset + 1]

    def skip(self, characters: str) -> Reading[None]:
        while (character := (yield from self.peek())) and character in characters:
            self._at += 1

    def character(self) -> Reading[str]:
        character = yield from self.peek()
        self._at += len(character)
        return character

    def take(self, options: Collection[str], after: str = "") -> Reading[str | None]:
        """Takes the longest option that comes next, with any of the characters `after` before it. Or takes nothing."""
        offset = 0
        while after and (character := (yield from self.peek(offset))) and character in after:
            offset += 1
        longest = max(map(len, options), default=0)
        while True:
            ahead = self._text[self._at + offset : self._at + offset + longest]
            if self.ended or not any(option.startswith(ahead) and option != ahead for option in options):
                break
            yield
        found = max((option for option in options if ahead.startswith(option)), key=len, default=None)
        if found is not None:
            self._at += offset + len(found)
        return found

    def expect(self, *options: str) -> Reading[str]:
        if (found := (yield from self.take(options, after=" \t\r\n"))) is None:
            raise BrokenCallError
        return found

    def until(self, stops: Collection[str], sink: Sink) -> Reading[str | None]:
        """Gives the sink all text before the first stop, as soon as it is certain, and takes that stop."""
        while True:
            start, stop = self._first(stops)
            if stop is None and self.ended:
                start = len(self._text)
            if start > self._at:
                sink(self.spelled(self._text[self._at : start]))
            self._at = start + len(stop or "")
            if stop is not None or self.ended:
                return stop
            yield

    def text_until(self, stop: str) -> Reading[str]:
        pieces: list[str] = []
        yield from self.until((stop,), pieces.append)
        return "".join(pieces)

    def _first(self, stops: Collection[str]) -> tuple[int, str | None]:
        """The first stop and where it starts. Without one: None, and where one may yet start."""
        text, at = self._text, self._at
        if found := [(start, stop) for stop in stops if (start := text.find(stop, at)) >= 0]:
            return min(found)
        earliest = len(text)
        for stop in stops:
            start = text.find(stop[0], max(at, len(text) - len(stop) + 1))
            while 0 <= start < earliest and not stop.startswith(text[start:]):
                start = text.find(stop[0], start + 1)
            if start >= 0:
                earliest = min(earliest, start)
        return earliest, None

"""Splits a reply into reasoning, content and tool calls. How the text is chunked never changes the result."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

from inferd.text.calls.syntax import Tools
from inferd.text.detokenizer import find_marker
from inferd.text.markup import Markup, Thinking


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    """A JSON object."""


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """A call is given out once it is whole, so every call has valid JSON. One that is broken or cut off is content.

    The newlines that touch a marker belong to the markup, and are dropped.
    """

    def __init__(self, markup: Markup, thinking: Thinking, tools: Tools, calls_after_content: bool = True) -> None:
        self._markup = markup
        self._tools = tools
        self._calls_after_content = calls_after_content
        self._call_markers = [markup.calls.open] if tools else []
        self._text = ""
        self._after_marker = thinking == "open"
        self._searched = 0
        # Each state takes what it can from the text, and says whether another state now has its turn.
        states = {"possible": self._start, "open": self._reasoning, "over": self._content}
        self._state: Callable[[Parts, bool], bool] = states[thinking]

    @property
    def within_call(self) -> bool:
        return self._state == self._call

    def feed(self, text: str, last: bool = False) -> Parts:
        self._text += text
        parts = Parts()
        while self._state(parts, last):
            pass
        return parts

    def _start(self, parts: Parts, last: bool) -> bool:
        assert self._markup.reasoning is not None
        opening, text = self._markup.reasoning.open + self._markup.reasoning.label, self._text.lstrip()
        if text.startswith(opening):
            self._text, self._after_marker, self._state = text[len(opening) :], True, self._reasoning
        elif last or not opening.startswith(text):
            self._state = self._content
        return self._state != self._start

    def _reasoning(self, parts: Parts, last: bool) -> bool:
        assert self._markup.reasoning is not None
        close = self._markup.reasoning.close
        text, marker = self._take_before([close, *self._call_markers], last)
        parts.reasoning += text
        if marker == close:
            self._text, self._after_marker, self._state = self._text.partition(close)[2], True, self._content
        elif marker:
            self._state = self._call
        return marker is not None

    def _content(self, parts: Parts, last: bool) -> bool:
        if self._call_markers and not self._calls_after_content:
            head, opening = self._text.lstrip("\n"), self._markup.calls.open
            if head[: len(opening)] != opening[: len(head)]:
                self._call_markers = []
        text, marker = self._take_before(self._call_markers, last)
        parts.content += text
        if marker:
            self._state = self._call
        return marker is not None

    def _call(self, parts: Parts, last: bool) -> bool:
        syntax = self._markup.calls
        while (end := self._text.find(syntax.close, self._searched)) >= 0:
            self._searched = end + len(syntax.close)
            try:
                name, arguments = syntax.parse(self._text[:end].partition(syntax.open)[2], self._tools)
                parts.calls.append(ToolCall(name, json.dumps(arguments, ensure_ascii=False)))
            except (ValueError, RecursionError):
                continue  # The marker may stand within an argument.
            self._text, self._searched = self._text[self._searched :], 0
            self._after_marker, self._state = True, self._content
            return True
        self._searched = max(self._searched, len(self._text) - len(syntax.close))
        if last:
            parts.content += self._text
            self._text = ""
        return False

    def _take_before(self, markers: list[str], last: bool) -> tuple[str, str | None]:
        """Takes the text that certainly lies before the first of the markers, and names that one if it has come."""
        if self._after_marker:
            self._text = self._text.lstrip("\n")
            self._after_marker = not self._text
        start, marker = find_marker(self._text, markers)
        taken = self._text if not markers or (last and not marker) else self._text[:start].rstrip("\n")
        self._text = self._text[len(taken) :]
        return taken, marker

"""Turns a reply into events as it is written. How the text is chunked never changes what they add up to."""

import msgspec

from inferd.text.calls.cursor import BrokenCallError, Cursor, Reading
from inferd.text.calls.syntax import Tools
from inferd.text.events import Arguments, CallBegun, CallEnded, Event, Reasoning, Text
from inferd.text.markup import Markup, Thinking


class ReplyParser:
    """A call begins where its tag is followed by a tool's name. Anywhere else the tag is text.

    The newlines that touch a marker belong to the markup, and are dropped.
    """

    def __init__(self, markup: Markup, thinking: Thinking, tools: Tools, calls_after_content: bool = True) -> None:
        self.in_reasoning = thinking in ("open", "resumed")
        self.within_call = False
        self._markup = markup
        self._tools = tools
        self._calls_after_content = calls_after_content
        self._names = {head: name for name in tools for head in markup.calls.heads(name)}
        self._cursor = Cursor(markup.marker_ids)
        self._tag = self._cursor.marker(markup.calls.open)
        self._events: list[Event] = []
        self._newlines = ""
        self._is_last = False
        self._reading = self._reply(thinking)

    @property
    def fed_chars(self) -> int:
        return self._cursor.added_chars

    def feed(self, text: str, token: int | None, last: bool = False) -> list[Event]:
        """`token` is the one that gave this text, or its end. It tells a marker from text that spells one."""
        if self.within_call and token is not None and not text:
            # Special tokens are hidden in an answer, but an argument must keep them.
            text = self._markup.added_tokens.get(token, "")
        self._cursor.add(text, token)
        self._is_last = last
        self._cursor.ended = last and not self.within_call
        next(self._reading, None)
        events, self._events = self._events, []
        return events

    def _reply(self, thinking: Thinking) -> Reading[None]:
        cursor, syntax, name = self._cursor, self._markup.reasoning, None
        if syntax and thinking == "possible":
            opening = cursor.marker(syntax.open) + syntax.label
            self.in_reasoning = bool((yield from cursor.take((opening,), after=" \t\r\n")))
        if syntax and self.in_reasoning:
            if thinking != "resumed":
                yield from cursor.skip("\n")
            name = yield from self._prose(Reasoning, bool(self._tools), cursor.marker(syntax.close))
            self.in_reasoning = False
            if name:
                yield from self._call(name)
                yield from cursor.take((cursor.marker(syntax.close),), after="\n")
            yield from cursor.skip("\n")
        yield from self._answer()

    def _answer(self) -> Reading[None]:
        cursor, syntax = self._cursor, self._markup.calls
        openings = [self._tag + head for head in self._names] + [*self._names] * syntax.may_be_bare
        while True:
            if opening := (yield from cursor.take(openings)):
                name: str | None = self._names[opening.removeprefix(self._tag)]
            else:
                name = yield from self._prose(Text, bool(self._tools) and self._calls_after_content)
            if name is None:
                return
            yield from self._call(name)
            yield from cursor.skip("\n" + syntax.separator)

    def _prose(self, kind: type[Reasoning | Text], finds_calls: bool, *closing: str) -> Reading[str | None]:
        """Reads up to a closing marker or the reply's end, or through a call's head, whose name it then returns."""
        stops = [*closing, self._tag] if finds_calls else closing
        start = self._cursor.taken_chars

        def emit(text: str) -> None:
            nonlocal start
            self._events.append(Text(text, start) if kind is Text else Reasoning(text))
            start += len(text)

        def pass_on(text: str) -> None:
            text = self._newlines + text
            certain = text.rstrip("\n") if stops else text
            self._newlines = text[len(certain) :]
            if certain:
                emit(certain)

        head = None
        while (stop := (yield from self._cursor.until(stops, pass_on))) == self._tag:
            if head := (yield from self._cursor.take(self._names)):
                break
            pass_on(self._markup.calls.open)
        if stop is None and self._newlines:
            emit(self._newlines)
        self._newlines = ""
        return head and self._names[head]

    def _call(self, name: str) -> Reading[None]:
        """A call that is cut off waits for ever. One that is broken takes the rest of the reply as its arguments."""
        pieces = []

        def pass_on(text: str) -> None:
            if text:
                pieces.append(text)
                self._events.append(Arguments(text))

        self._events.append(CallBegun(name))
        self.within_call, self._cursor.ended = True, False
        try:
            yield from self._markup.calls.read(self._cursor, self._tools[name], pass_on)
            # Unlike the json module, msgspec refuses NaN, infinities and lone surrogates, which no client could read.
            msgspec.json.decode("".join(pieces))
        except (BrokenCallError, msgspec.DecodeError, RecursionError):
            yield from self._cursor.until((), pass_on)
        self._events.append(CallEnded())
        self.within_call, self._cursor.ended = False, self._is_last

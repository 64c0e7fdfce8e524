"""From one choice's tokens to its events."""

from dataclasses import dataclass, field
from itertools import groupby
from typing import Self

from inferd.api.core.jobs import Job
from inferd.engine.messages import HitEnd, Logprobs, Output, Request
from inferd.text.detokenizer import Detokenizer, StopStrings
from inferd.text.events import Arguments, CallBegun, CallEnded, Event, Reasoning, Text
from inferd.text.tokenizer import Tokenizer


@dataclass
class Piece:
    """A stretch of one choice."""

    index: int
    first: bool
    events: list[Event] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] | None = None
    hit_end: HitEnd | None = None
    reasoning_tokens: int = 0
    finish: str | None = None
    """`stop` or `length`. A choice whose last call is not whole ends with `length`, whatever cut it off."""
    stop_reason: str | int | None = None
    """The stop string or token."""
    awaits_results: bool = False
    """The choice has stopped, and has made calls."""

    def extend(self, later: Self) -> None:
        self.events += later.events
        self.tokens += later.tokens
        self.logprobs += later.logprobs
        self.reasoning_tokens += later.reasoning_tokens
        self.finish, self.stop_reason, self.awaits_results = later.finish, later.stop_reason, later.awaits_results

    def joined_events(self) -> list[Event]:
        """The events, with each run of fragments as one."""
        joined: list[Event] = []
        for kind, run in groupby(self.events, type):
            if kind is Reasoning or kind is Text or kind is Arguments:
                joined.append(kind("".join(event.text for event in run)))  # type: ignore[union-attr]
            else:
                joined += run
        return joined


class Reader:
    """Reads one choice token by token, so that its events and its end do not depend on how the tokens arrive."""

    def __init__(self, job: Job, request: Request, tokenizer: Tokenizer | None) -> None:
        self.kept_tokens = 0
        self._request = request
        self._job = job
        self._detokenizer = Detokenizer(tokenizer, request.prompt, job.hidden_ids) if tokenizer else None
        self._parser = job.new_parser() if job.new_parser else None
        self._stops = StopStrings(job.stop_strings, job.include_stop)
        self._has_called = self._call_is_open = False

    def read(self, output: Output, piece: Piece) -> None:
        if self._job.prompt_only:
            piece.finish = "length"
            return
        for token in output.tokens:
            self.kept_tokens += 1
            piece.tokens.append(token)
            if output.finish == "stop" and token in self._request.stop_token_ids:
                piece.stop_reason = token
            piece.reasoning_tokens += bool(self._parser and self._parser.in_reasoning)
            if self._detokenizer and (piece.stop_reason is None or self._job.include_stop):
                self._pass_on(self._parse(self._detokenizer.add(token), token), piece)
            if self._stops.matched:
                break
        piece.logprobs = (output.logprobs or [])[: len(piece.tokens)]
        if output.finish and self._detokenizer and not self._stops.matched:
            self._pass_on(self._parse(self._detokenizer.rest(), None), piece)
            self._release_held_text(piece)
        if self._stops.matched:
            piece.finish, piece.stop_reason = "stop", self._stops.matched
        elif output.finish:
            piece.finish = "length" if self._call_is_open else output.finish
        piece.awaits_results = piece.finish == "stop" and self._has_called

    def _parse(self, text: str, token: int | None) -> list[Event]:
        """The reply ends with the text that has no token."""
        if self._parser is None:
            return [Text(text)]
        return self._parser.feed(text, token, last=token is None)

    def _pass_on(self, events: list[Event], piece: Piece) -> None:
        """Stop strings end the answer. They are not looked for in reasoning or in calls."""
        for event in events:
            if isinstance(event, Text):
                if text := self._stops.feed(event.text, self.kept_tokens > self._request.min_tokens):
                    piece.events.append(Text(text))
                if self._stops.matched:
                    return
                continue
            self._release_held_text(piece)
            if not (isinstance(event, Reasoning) and self._job.hides_reasoning):
                piece.events.append(event)
            if isinstance(event, CallBegun | CallEnded):
                self._has_called, self._call_is_open = True, isinstance(event, CallBegun)

    def _release_held_text(self, piece: Piece) -> None:
        if self._stops.held:
            piece.events.append(Text(self._stops.held))
            self._stops.held = ""

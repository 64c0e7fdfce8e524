"""From one choice's tokens to its events."""

from dataclasses import dataclass, field
from itertools import chain, groupby
from typing import Self, cast

from inferd.api.core.jobs import Job
from inferd.api.core.text_scores import Score, ScoredText, TextScores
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
            elif kind is ScoredText:
                texts = cast(list[ScoredText], list(run))
                scores = tuple(chain.from_iterable(text.scores for text in texts))
                joined.append(ScoredText("".join(text.text for text in texts), texts[0].start, scores))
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
        self._held_start = 0
        """Of the text that may begin a stop string."""
        self._scores = TextScores() if job.scores_text else None
        self._has_called = self._call_is_open = False

    def read(self, output: Output, piece: Piece) -> None:
        if self._job.prompt_only:
            piece.finish = "length"
            return
        for index, token in enumerate(output.tokens):
            self.kept_tokens += 1
            piece.tokens.append(token)
            if output.finish == "stop" and token in self._request.stop_token_ids:
                piece.stop_reason = token
            piece.reasoning_tokens += bool(self._parser and self._parser.in_reasoning)
            if self._detokenizer and (piece.stop_reason is None or self._job.include_stop):
                score = (token, output.logprobs[index]) if output.logprobs else None
                self._take(self._detokenizer.add(token), token, score, piece)
            if self._stops.matched:
                break
        piece.logprobs = (output.logprobs or [])[: len(piece.tokens)]
        if output.finish and self._detokenizer and not self._stops.matched:
            self._take(self._detokenizer.rest(), None, None, piece)
            self._release_held_text(piece)
        if self._stops.matched:
            piece.finish, piece.stop_reason = "stop", self._stops.matched
        elif output.finish:
            piece.finish = "length" if self._call_is_open else output.finish
        piece.awaits_results = piece.finish == "stop" and self._has_called

    def _take(self, text: str, token: int | None, score: Score | None, piece: Piece) -> None:
        """The reply ends with the text that has no token."""
        if (parser := self._parser) is None:
            return self._pass_on([Text(text)], piece)
        events = parser.feed(text, token, last=token is None)
        if self._scores:
            self._scores.add(None if token in self._job.hidden_ids else score, parser.fed_chars)
        self._pass_on(events, piece)
        if self._scores and (parser.in_reasoning or parser.within_call):
            self._scores.discard()

    def _pass_on(self, events: list[Event], piece: Piece) -> None:
        """Stop strings end the answer. They are not looked for in reasoning or in calls."""
        for event in events:
            if isinstance(event, Text):
                self._held_start = event.start - len(self._stops.held)
                self._say(self._stops.feed(event.text, self.kept_tokens > self._request.min_tokens), piece)
                if self._stops.matched:
                    return
                continue
            self._release_held_text(piece)
            if not (isinstance(event, Reasoning) and self._job.hides_reasoning):
                piece.events.append(event)
            if isinstance(event, CallBegun | CallEnded):
                self._has_called, self._call_is_open = True, isinstance(event, CallBegun)

    def _release_held_text(self, piece: Piece) -> None:
        self._say(self._stops.held, piece)
        self._stops.held = ""

    def _say(self, text: str, piece: Piece) -> None:
        if text:
            event = Text(text, self._held_start)
            piece.events.append(self._scores.scored(event) if self._scores else event)
            self._held_start += len(text)

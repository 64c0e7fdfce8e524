"""What Responses and Messages share: a reply is a row of blocks, of which the last may be open."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from inferd.api.core.jobs import Job
from inferd.api.core.reading import Piece
from inferd.api.core.sending import Reply
from inferd.api.errors import ApiError
from inferd.api.wire import Json, named_event
from inferd.text.events import Arguments, CallBegun, CallEnded, Reasoning, Text

Fragment = Reasoning | Text | Arguments


@dataclass
class Block:
    index: int
    kind: Literal["reasoning", "text", "call"]
    tool: str = ""
    fragments: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.fragments)


class BlocksReply(Reply):
    """A whole reply is what remains once the stream's events have been made, so the two cannot differ."""

    def __init__(self, job: Job, streamed: bool) -> None:
        super().__init__(job, streamed)
        self.reasoning_tokens = 0
        self._open: Block | None = None
        self._block_count = 0

    @abstractmethod
    def start(self) -> Iterable[Json]:
        """The events before the first block. Each of these methods gives the events of one step."""

    @abstractmethod
    def begin(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def grow(self, block: Block, fragment: Fragment) -> Iterable[Json]: ...

    @abstractmethod
    def end(self, block: Block, cut_off: bool) -> Iterable[Json]: ...

    @abstractmethod
    def finish(self, last: Piece) -> Iterable[Json]: ...

    @abstractmethod
    def fail(self, error: ApiError) -> Iterable[Json]: ...

    @abstractmethod
    def result(self) -> Json:
        """The reply as one object, after `finish`."""

    def frame(self, event: Json) -> bytes:
        return named_event(event)

    def whole(self, choices: list[Piece]) -> Json:
        (piece,) = choices
        list(self._events(piece))
        return self.result()

    def stream(self, piece: Piece) -> bytes:
        return b"".join(map(self.frame, self._events(piece)))

    def end_stream(self, error: ApiError | None) -> bytes:
        return b"".join(map(self.frame, self.fail(error))) if error else b""

    def _events(self, piece: Piece) -> Iterator[Json]:
        if piece.first:
            yield from self.start()
        self.reasoning_tokens += piece.reasoning_tokens
        for event in piece.joined_events():
            match event:
                case CallBegun(name):
                    yield from self._begin("call", name)
                case CallEnded():
                    yield from self._end(cut_off=False)
                case Reasoning(text) | Text(text) | Arguments(text):
                    kind: Literal["reasoning", "text"] = "reasoning" if isinstance(event, Reasoning) else "text"
                    if not isinstance(event, Arguments) and not (self._open and self._open.kind == kind):
                        yield from self._begin(kind)
                    assert self._open is not None
                    self._open.fragments.append(text)
                    yield from self.grow(self._open, event)
        if piece.finish:
            yield from self._end(cut_off=piece.finish == "length")
            yield from self.finish(piece)

    def _begin(self, kind: Literal["reasoning", "text", "call"], tool: str = "") -> Iterator[Json]:
        # A call that is still open was broken off.
        yield from self._end(cut_off=self._open is not None and self._open.kind == "call")
        self._open = Block(self._block_count, kind, tool)
        self._block_count += 1
        yield from self.begin(self._open)

    def _end(self, cut_off: bool) -> Iterator[Json]:
        if block := self._open:
            self._open = None
            yield from self.end(block, cut_off)

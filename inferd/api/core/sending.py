"""Sends a job's pieces to the client, streamed or whole, in the words that its dialect gives them."""

import functools
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress

from aiohttp import web

from inferd.api.core.backlog import MAX_REPLY_BYTES, weight_bytes
from inferd.api.core.generation import Usage
from inferd.api.core.jobs import Job
from inferd.api.core.reading import Piece
from inferd.api.encoding import encode_in_steps, encoded_response
from inferd.api.errors import ApiError
from inferd.api.gate.exchange import Exchange
from inferd.api.wire import Json

_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_LIGHT_BYTES = 128 << 10
"""Wording so much takes the loop about a millisecond. Anything heavier goes to a worker."""
_JOINED_EVERY_TOKENS = 256


class Reply(ABC):
    """One request's answer in one dialect. `usage` is kept current while the job runs."""

    def __init__(self, job: Job, streamed: bool) -> None:
        self.job = job
        self.streamed = streamed
        self.usage = Usage()

    @abstractmethod
    def whole(self, choices: list[Piece]) -> Json:
        """The body of a reply that is not streamed. Each choice is one piece."""

    @abstractmethod
    def stream(self, piece: Piece) -> bytes:
        """The server-sent events for the next piece, after those that open the stream if it is the first."""

    @abstractmethod
    def end_stream(self, error: ApiError | None) -> bytes:
        """The events that end the stream."""

    def repeated_bytes(self, piece: Piece) -> int:
        """The weight of what the reply repeats, of the prompt or of itself, along with this piece."""
        return 0

    def kept_bytes(self, piece: Piece) -> int:
        """The weight of what a stream keeps of this piece, to repeat it later."""
        return 0


async def send(request: web.Request, reply: Reply, pieces: AsyncGenerator[Piece, None]) -> web.StreamResponse:
    async with aclosing(pieces):
        if reply.streamed:
            return await _stream(request, reply, pieces)
        choices = await _gather(pieces)
    weight = sum(weight_bytes(choice) + reply.repeated_bytes(choice) for choice in choices)
    return encoded_response(await _worded(weight, lambda: encode_in_steps(reply.whole(choices))))


async def _gather(pieces: AsyncGenerator[Piece, None]) -> list[Piece]:
    choices: dict[int, Piece] = {}
    held, total_bytes = Exchange.current().held, 0
    async for piece in pieces:
        total_bytes += weight_bytes(piece, with_prompt=False)
        if total_bytes > MAX_REPLY_BYTES:
            problem = f"the reply has outgrown {MAX_REPLY_BYTES >> 20} MiB; stream it, or ask for fewer tokens, "
            raise ApiError(400, problem + "choices or logprobs", "reply_too_large", "stream")
        held.take(weight_bytes(piece))
        if piece.first:
            choices[piece.index] = piece
            continue
        (choice := choices[piece.index]).extend(piece)
        if len(choice.tokens) % _JOINED_EVERY_TOKENS < len(piece.tokens):
            choice.events = choice.joined_events()
    return [choices[index] for index in sorted(choices)]


async def _worded(weight: int, word: Callable[[], bytes]) -> bytes:
    return word() if weight <= _LIGHT_BYTES else await Exchange.current().workers.run(weight // 4, word)


async def _stream(request: web.Request, reply: Reply, pieces: AsyncGenerator[Piece, None]) -> web.StreamResponse:
    exchange, kept_bytes = Exchange.current(), 0

    async def events(piece: Piece) -> bytes:
        nonlocal kept_bytes
        if weight := reply.kept_bytes(piece):
            if (kept_bytes := kept_bytes + weight) > MAX_REPLY_BYTES:
                problem = f"the logprobs that end this stream have outgrown {MAX_REPLY_BYTES >> 20} MiB; "
                raise ApiError(400, problem + "ask for fewer tokens or logprobs", "reply_too_large")
            exchange.held.take(weight)
        return await _worded(weight_bytes(piece) + reply.repeated_bytes(piece), functools.partial(reply.stream, piece))

    # The status waits for the first token, so that an early failure can still be an HTTP error.
    first = await events(await anext(pieces))
    response = web.StreamResponse(headers=_STREAM_HEADERS)
    with suppress(ConnectionError):
        await response.prepare(request)
        try:
            await exchange.write(response, first)
            async for piece in pieces:
                await exchange.write(response, await events(piece))
            last = reply.end_stream(None)
        except ApiError as error:
            exchange.error_code = error.code
            last = reply.end_stream(error)
        await response.write_eof(last)
    return response

"""Sends a job's pieces to the client, streamed or whole, in the words that its dialect gives them."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from aiohttp import web

from inferd.api.core.generation import Usage
from inferd.api.core.jobs import Job
from inferd.api.core.reading import Piece
from inferd.api.errors import ApiError
from inferd.api.wire import Json, json_response

_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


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


async def send(request: web.Request, reply: Reply, pieces: AsyncGenerator[Piece, None]) -> web.StreamResponse:
    async with aclosing(pieces):
        if reply.streamed:
            return await _stream(request, reply, pieces)
        choices: dict[int, Piece] = {}
        async for piece in pieces:
            if piece.first:
                choices[piece.index] = piece
            else:
                choices[piece.index].extend(piece)
    return json_response(reply.whole([choices[index] for index in sorted(choices)]))


async def _stream(request: web.Request, reply: Reply, pieces: AsyncGenerator[Piece, None]) -> web.StreamResponse:
    # The status waits for the first token, so that an early failure can still be an HTTP error.
    first = reply.stream(await anext(pieces))
    response = web.StreamResponse(headers=_STREAM_HEADERS)
    with suppress(ConnectionError):
        await response.prepare(request)
        await response.write(first)
        try:
            async for piece in pieces:
                await response.write(reply.stream(piece))
            last = reply.end_stream(None)
        except ApiError as error:
            last = reply.end_stream(error)
        await response.write_eof(last)
    return response

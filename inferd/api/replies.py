"""Sends a job's choices to the client, streamed or whole. One writer serves both, so they cannot differ."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from aiohttp import web

from inferd.api.generation import Piece, Usage
from inferd.api.requests.jobs import Job
from inferd.api.requests.schema import Generating, StreamOptions
from inferd.api.responses import ApiError, event, json_response

Json = dict[str, Any]


class Reply(ABC):
    """An endpoint's format for one request."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    body: Generating
    job: Job

    @abstractmethod
    def choice(self, piece: Piece) -> Json:
        """The entry of `choices` for a choice's next piece. A whole reply is one piece."""

    def opening(self) -> Json:
        """Further fields of a whole reply, or of a stream's first chunk."""
        return {}

    def settle_usage(self, usage: Usage) -> Json:
        return usage.body()

    async def send(
        self, request: web.Request, model_name: str, pieces: AsyncGenerator[Piece, None], usage: Usage
    ) -> web.StreamResponse:
        envelope = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if self.body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model_name,
        }
        async with aclosing(pieces):
            if self.body.stream:
                return await self._stream(request, envelope, pieces, usage)
            whole: dict[int, Piece] = {}
            async for piece in pieces:
                if piece.first:
                    whole[piece.index] = piece
                else:
                    whole[piece.index].extend(piece)
        choices = [self.choice(whole[index]) for index in sorted(whole)]
        return json_response(envelope | self.opening() | {"choices": choices, "usage": self.settle_usage(usage)})

    async def _stream(
        self, request: web.Request, envelope: Json, pieces: AsyncGenerator[Piece, None], usage: Usage
    ) -> web.StreamResponse:
        options = self.body.stream_options or StreamOptions()

        def chunk(piece: Piece, more: Json) -> bytes:
            if options.include_usage:
                more["usage"] = self.settle_usage(usage) if options.continuous_usage_stats else None
            return event(envelope | {"choices": [self.choice(piece)]} | more)

        # The status waits for the first token, so that an early failure can still be an HTTP error.
        first = chunk(await anext(pieces), self.opening())
        headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        response = web.StreamResponse(headers=headers)
        with suppress(ConnectionError):
            await response.prepare(request)
            await response.write(first)
            try:
                async for piece in pieces:
                    await response.write(chunk(piece, {}))
                last = event(envelope | {"choices": [], "usage": self.settle_usage(usage)})
                last = last if options.include_usage else b""
            except ApiError as error:
                last = event(error.body())
            await response.write_eof(last + b"data: [DONE]\n\n")
        return response


def finite(logprob: float) -> float:
    """JSON has no infinity, and OpenAI writes this in its place."""
    return max(-9999.0, logprob)

"""The pieces that the engine has made for a request and its client has not been sent."""

import asyncio
import time

from inferd.api.core.reading import Piece
from inferd.api.errors import ApiError
from inferd.api.gate.exchange import Exchange

MAX_REPLY_BYTES = 256 << 20
"""The weight that a reply may reach unsent, be it whole or a stream whose reader has fallen behind."""
TOKEN_BYTES = 64
LOGPROB_BYTES = 256
_PIECE_BYTES = 640
_JOINED_BEYOND_PIECES = 256
_JOINED_TOKENS = 16
_TURN_S = 1e-3


def weight_bytes(piece: Piece, with_prompt: bool = True) -> int:
    """About the memory that a piece takes on its way out. A prompt's logprobs have a limit of their own."""
    weight = len(piece.tokens) * TOKEN_BYTES
    if piece.logprobs:
        weight += len(piece.logprobs) * (1 + len(piece.logprobs[0].top_tokens)) * LOGPROB_BYTES
    if with_prompt and piece.prompt_logprobs:
        weight += len(piece.prompt_logprobs) * (2 + len(piece.prompt_logprobs[0].top_tokens)) * TOKEN_BYTES
    return weight


class Backlog:
    """The engine never waits for a reader, so one that is slow holds memory and no places."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._queue: asyncio.Queue[Piece | BaseException] = asyncio.Queue()
        self._last_waiting: dict[int, Piece] = {}
        self._behind_bytes = 0
        self._turn_ends_s = 0.0

    def put(self, piece: Piece) -> None:
        """Once many wait, a choice's pieces are joined, which makes them cheaper to keep and to send."""
        waiting = self._last_waiting.get(piece.index) if self._queue.qsize() >= _JOINED_BEYOND_PIECES else None
        overhead_bytes = 0 if waiting and len(waiting.tokens) < _JOINED_TOKENS else _PIECE_BYTES
        self._exchange.held.take(overhead_bytes + weight_bytes(piece))
        self._behind_bytes += overhead_bytes + weight_bytes(piece, with_prompt=False)
        if waiting and not overhead_bytes:
            waiting.extend(piece)
        else:
            self._queue.put_nowait(piece)
            self._last_waiting[piece.index] = piece
        if self._behind_bytes > MAX_REPLY_BYTES:
            problem = f"the unsent reply has outgrown {MAX_REPLY_BYTES >> 20} MiB"
            self._exchange.end(ApiError(400, problem, "reply_too_large"))

    def fail(self, error: BaseException) -> None:
        """The reader gets the error after the pieces before it."""
        self._queue.put_nowait(error)

    async def get(self) -> Piece:
        """A reader that finds piece after piece ready gives up the loop every millisecond."""
        must_wait = self._queue.empty()
        if not must_wait and time.perf_counter() > self._turn_ends_s:
            await asyncio.sleep(0)
            must_wait = True
        if isinstance(piece := await self._queue.get(), BaseException):
            raise piece
        if self._last_waiting.get(piece.index) is piece:
            del self._last_waiting[piece.index]
        if must_wait:
            self._turn_ends_s = time.perf_counter() + _TURN_S
        self._exchange.held.give_back(_PIECE_BYTES + weight_bytes(piece))
        self._behind_bytes -= _PIECE_BYTES + weight_bytes(piece, with_prompt=False)
        return piece

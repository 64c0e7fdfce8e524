"""Runs a job on the engine: admission, timing and usage."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field

from inferd.api.core.jobs import Job
from inferd.api.core.reading import Piece, Reader
from inferd.api.errors import ApiError
from inferd.api.metrics import Metrics
from inferd.api.wire import Json
from inferd.engine.client import EngineClient
from inferd.text.errors import InputError
from inferd.text.tokenizer import Tokenizer

_WORTH_SHARING_TOKENS = 256


@dataclass
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached: Counter[str] = field(default_factory=Counter)

    def hit_details(self) -> Json:
        """What inferd says of a hit beside its length, in the same words in every dialect."""
        return {"cached_tokens_by_tier": dict(+self.cached)}


class Generator:
    def __init__(self, engine: EngineClient, tokenizer: Tokenizer | None, metrics: Metrics, max_queued: int) -> None:
        self._engine = engine
        self._tokenizer = tokenizer
        self._metrics = metrics
        self._capacity = engine.info.max_num_seqs + max_queued
        self._admitted = 0

    def check_room(self, sequences: int) -> None:
        if sequences > self._capacity:
            raise InputError("n", f"the request has {sequences} choices, and the server holds {self._capacity}")
        if self._admitted + sequences > self._capacity:
            message = f"the queue is full: {self._admitted} of {self._capacity} sequences are running or waiting"
            raise ApiError(429, message, "queue_full")

    async def run(self, job: Job, usage: Usage, arrival_s: float) -> AsyncGenerator[Piece, None]:
        """Yields the pieces of all choices as they come. Closing it cancels them."""
        self.check_room(len(job.requests))
        self._admitted += len(job.requests)
        try:
            several = len(job.requests) > 1
            source = self._merged(job, usage, arrival_s) if several else self._choice(job, 0, usage, arrival_s)
            async with aclosing(source) as pieces:
                async for piece in pieces:
                    yield piece
        finally:
            self._admitted -= len(job.requests)

    async def _merged(self, job: Job, usage: Usage, arrival_s: float) -> AsyncGenerator[Piece, None]:
        queue: asyncio.Queue[Piece | Exception] = asyncio.Queue()
        prefilled = [asyncio.Event() for _ in job.requests[:: job.copies]]

        async def forward(index: int) -> None:
            # Further choices wait until the first has computed the prompt, and then find it in the cache.
            if index % job.copies and len(job.requests[index].prompt) >= _WORTH_SHARING_TOKENS:
                await prefilled[index // job.copies].wait()
            try:
                async with aclosing(self._choice(job, index, usage, arrival_s)) as pieces:
                    async for piece in pieces:
                        prefilled[index // job.copies].set()
                        queue.put_nowait(piece)
            except Exception as error:
                queue.put_nowait(error)

        tasks = [asyncio.create_task(forward(index)) for index in range(len(job.requests))]
        try:
            unfinished = len(tasks)
            while unfinished:
                if isinstance(piece := await queue.get(), Exception):
                    raise piece
                unfinished -= piece.finish is not None
                yield piece
        finally:
            for task in tasks:
                task.cancel()

    async def _choice(self, job: Job, index: int, usage: Usage, arrival_s: float) -> AsyncGenerator[Piece, None]:
        request, metrics = job.requests[index], self._metrics
        reader = Reader(job, request, self._tokenizer)
        last_s, finish = None, "abort"
        try:
            async with aclosing(self._engine.generate(request)) as outputs:
                async for output in outputs:
                    if output.finish == "error":
                        finish = "error"
                        raise ApiError(500, f"generation failed: {output.error}", "engine_error")
                    piece = Piece(index, first=last_s is None, prompt_logprobs=output.prompt_logprobs)
                    reader.read(output, piece)
                    now_s = time.perf_counter()
                    if last_s is None:
                        metrics.first_token.observe(now_s - arrival_s)
                        if index % job.copies == 0:
                            usage.prompt_tokens += len(request.prompt)
                            usage.cached.update(output.cached or {})
                        metrics.prompt_tokens.inc(len(request.prompt))
                    else:
                        for _ in piece.tokens:
                            metrics.inter_token.observe((now_s - last_s) / len(piece.tokens))
                    last_s = now_s
                    usage.completion_tokens += len(piece.tokens)
                    metrics.generated_tokens.inc(len(piece.tokens))
                    if piece.finish:
                        finish = piece.finish
                        metrics.duration.observe(now_s - arrival_s)
                        self._engine.stop(request.id, reader.kept_tokens)
                        break
                    yield piece
        finally:
            metrics.finished.labels(finish).inc()
        yield piece

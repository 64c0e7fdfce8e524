"""Runs a job on the engine: admission, timing and usage."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field

from inferd.api.core.backlog import Backlog
from inferd.api.core.jobs import Job
from inferd.api.core.reading import Piece, Reader
from inferd.api.errors import ApiError
from inferd.api.gate.exchange import Exchange
from inferd.api.monitoring.metrics import Metrics
from inferd.api.monitoring.timeline import Timeline
from inferd.api.settings import ServerSettings
from inferd.api.wire import Json
from inferd.engine.client import EngineClient
from inferd.engine.messages import HitEnd, Output
from inferd.text.tokenizer import Tokenizer

_WORTH_SHARING_TOKENS = 256
_ENGINE_TOKEN_BYTES = 8
"""The engine keeps a sequence's prompt twice, at four bytes a token."""
_CHOICES_AT_ONCE = 2
"""So many of one request's choices are read in one turn of the loop, so that a wide request holds up no other."""


@dataclass
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached: Counter[str] = field(default_factory=Counter)
    hit_end: Json | None = None
    """Why and where the first prompt's hit ended."""

    def hit_details(self) -> Json:
        """What inferd says of a hit beside its length, in the same words in every dialect."""
        return {"cached_tokens_by_tier": dict(+self.cached)} | ({"hit_end": self.hit_end} if self.hit_end else {})


class Generator:
    """A request holds a place for each of its sequences that runs or waits in the engine, and only so long."""

    def __init__(
        self, engine: EngineClient, tokenizer: Tokenizer | None, metrics: Metrics, settings: ServerSettings
    ) -> None:
        self.requests_running = 0
        self._engine = engine
        self._tokenizer = tokenizer
        self._metrics = metrics
        self._places = settings.places(rows := engine.info.max_num_seqs)
        self._places_taken = 0
        # A limit that was asked for answers as vLLM's does, since routers take that as a sign to go elsewhere.
        self._status_when_full = 429 if settings.max_queued is None else 503
        # One request leaves an eighth of the batch and of the places to others, however many sequences it has.
        self._widest = (most := min(rows, self._places)) - most // 8

    def check_room(self, places: int) -> None:
        if self._places_taken + places > self._places:
            message = f"the queue is full: {self._places_taken} of {self._places} sequences are running or waiting"
            raise ApiError(self._status_when_full, message, "queue_full")

    async def run(self, job: Job, usage: Usage, exchange: Exchange) -> AsyncGenerator[Piece, None]:
        """Yields the pieces of all choices as they come. Closing it cancels them."""
        width = min(len(job.requests), self._widest)
        self.check_room(width)
        backlog, timelines = Backlog(exchange), dict[int, Timeline]()
        indices = iter(range(len(job.requests)))
        prefilled = [asyncio.Event() for _ in job.requests[:: job.copies]]

        turns = asyncio.Semaphore(_CHOICES_AT_ONCE) if width > _CHOICES_AT_ONCE else None

        async def run_choices() -> None:
            for index in indices:
                request, is_copy = job.requests[index], index % job.copies > 0
                # Further choices wait for the first, and then find its prompt and its grammar ready.
                if is_copy and (len(request.prompt) >= _WORTH_SHARING_TOKENS or request.grammar):
                    await prefilled[index // job.copies].wait()
                timelines[index] = Timeline(len(request.prompt), is_copy, exchange.arrival_s, time.perf_counter())
                exchange.sequences.append(timelines[index])
                grammar_bytes = request.grammar.size_bytes if request.grammar else 0
                exchange.held.take(size_bytes := len(request.prompt) * _ENGINE_TOKEN_BYTES + grammar_bytes)
                async with aclosing(self._choice(job, index, timelines[index])) as pieces:
                    async for piece in pieces:
                        prefilled[index // job.copies].set()
                        backlog.put(piece)
                        if turns:  # Meanwhile this choice's outputs are joined, which makes them cheaper to read.
                            async with turns:
                                await asyncio.sleep(0)
                exchange.held.give_back(size_bytes)

        def ended(task: asyncio.Task[None]) -> None:
            self._places_taken -= 1
            if not task.cancelled() and (error := task.exception()):
                backlog.fail(error)
                for other in tasks:
                    other.cancel()

        tasks = [asyncio.create_task(run_choices()) for _ in range(width)]
        for task in tasks:
            task.add_done_callback(ended)
        self._places_taken += width
        self.requests_running += 1
        try:
            unfinished = len(job.requests)
            while unfinished:
                piece = await backlog.get()
                if piece.first and not (timeline := timelines[piece.index]).is_copy:
                    usage.prompt_tokens += timeline.prompt_tokens
                    usage.cached.update(timeline.cached)
                if piece.hit_end and piece.index == 0:
                    usage.hit_end = _explained(piece.hit_end, job)
                usage.completion_tokens += len(piece.tokens)
                unfinished -= piece.finish is not None
                yield piece
            self._metrics.request_finished(exchange.sequences)
        finally:
            self.requests_running -= 1
            for task in tasks:
                task.cancel()

    async def _choice(self, job: Job, index: int, timeline: Timeline) -> AsyncGenerator[Piece, None]:
        request = job.requests[index]
        reader = Reader(job, request, self._tokenizer)
        try:
            async with aclosing(self._engine.generate(request, job.pixels)) as outputs:
                async for output in outputs:
                    if output.finish == "error":
                        timeline.finish = "error"
                        raise ApiError(500, f"generation failed: {output.error}", "engine_error")
                    piece = Piece(index, first=timeline.first_s is None, prompt_logprobs=output.prompt_logprobs)
                    piece.hit_end = output.hit_end
                    reader.read(output, piece)
                    self._note(timeline, output, len(piece.tokens))
                    if piece.finish:
                        timeline.finish = piece.finish
                        self._engine.stop(request.id, reader.kept_tokens)
                        break
                    yield piece
        finally:
            self._metrics.sequence_ended(timeline)
        yield piece

    def _note(self, timeline: Timeline, output: Output, tokens: int) -> None:
        before_s, timeline.last_s = timeline.last_s, time.perf_counter()
        timeline.tokens += tokens
        if timeline.first_s is None:
            timeline.first_s, timeline.prefill_s = timeline.last_s, output.prefill_s
            timeline.cached = output.cached or {}
            timeline.hit_end = output.hit_end.reason if output.hit_end else None
            self._metrics.first_tokens(timeline)
        else:
            self._metrics.further_tokens(tokens, timeline.last_s - before_s)


def _explained(hit_end: HitEnd, job: Job) -> Json:
    """It is no finer than a block. An exact place would let a caller find out another's prompt token by token."""
    explained: Json = {"reason": hit_end.reason, "known_tokens": hit_end.known_tokens}
    return explained | ({"messages": job.messages_in_block(hit_end.known_tokens)} if job.messages_in_block else {})

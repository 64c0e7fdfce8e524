"""Sends a trace's requests at their times, however far the server has fallen behind."""

import asyncio
import contextlib
import dataclasses
import math
import os
import time
from collections import Counter
from dataclasses import dataclass

from tqdm import tqdm

from inferd.bench.client import Endpoint, Timing, percentile_ms
from inferd.bench.errors import BenchError, RefusedError
from inferd.bench.traffic import TraceRequest, Traffic

PERCENTILE = 90


@dataclass(frozen=True)
class Replay:
    """First tokens count from when a request was due. A percentile is None if it falls among those that had none."""

    requests_per_s: float | None
    kept_limit: bool
    requests: int
    """Those that were sent, which are fewer than the trace's if the replay was given up."""
    refused: int
    first_token_p50_ms: float | None
    first_token_p90_ms: float | None
    first_token_p99_ms: float | None
    inter_token_p50_ms: float | None
    hit_share: float
    """Of the tokens in the prompts that were answered."""
    hit_shares: dict[str, float]
    """The same by tier, if the server says."""


@dataclass
class _Sent:
    timing: Timing = dataclasses.field(default_factory=Timing)
    lag_s: float = 0.0
    """By how much this program was late in sending it."""
    is_refused: bool = False

    @property
    def first_token_s(self) -> float:
        return self.lag_s + self.timing.first_token_s if self.timing.arrivals_s else math.inf


class _TooManyLateError(Exception):
    pass


async def check_longest(endpoint: Endpoint, traffic: Traffic) -> None:
    """Finds out now, and not in the middle of a replay, that the server's context is too short."""
    longest = max(traffic.requests, key=lambda request: request.prompt_tokens + request.reply_tokens)
    timing = Timing()
    reply = asyncio.create_task(
        endpoint.complete(traffic.prompt(longest, os.urandom(16)), longest.reply_tokens, timing)
    )
    try:
        while not timing.arrivals_s and not reply.done():
            await asyncio.wait([reply], timeout=0.05)
    finally:
        reply.cancel()
    try:
        with contextlib.suppress(asyncio.CancelledError):
            await reply
    except BenchError as error:
        raise BenchError(
            f"{error}\nThat was the trace's longest request, with a prompt of {longest.prompt_tokens} tokens "
            f"and a reply of {longest.reply_tokens}. --max-input-len and --max-output-len cut them."
        ) from None


async def replay(endpoint: Endpoint, traffic: Traffic, speed: float, limit_s: float, gives_up: bool = False) -> Replay:
    """With new tokens, which no cache has seen. `gives_up` ends it as soon as the limit cannot be kept any more."""
    salt, count = os.urandom(16), len(traffic.requests)
    may_be_late, late = count - _rank(count, PERCENTILE), 0
    sent: list[_Sent] = []

    async def ask(request: TraceRequest, due_s: float, this: _Sent) -> None:
        nonlocal late
        prompt = traffic.prompt(request, salt)
        this.lag_s = max(0, time.perf_counter() - due_s)
        reply = tasks.create_task(complete(prompt, request.reply_tokens, this))
        await asyncio.wait([reply], timeout=max(0, limit_s - this.lag_s))
        late += this.first_token_s > limit_s
        if gives_up and late > may_be_late:
            raise _TooManyLateError

    async def complete(prompt: list[int], reply_tokens: int, this: _Sent) -> None:
        try:
            await endpoint.complete(prompt, reply_tokens, this.timing)
        except RefusedError:
            this.is_refused = True
        progress.update()

    with tqdm(total=count, unit=" requests", leave=False, disable=None) as progress:
        try:
            async with asyncio.TaskGroup() as tasks:
                started_s = time.perf_counter()
                for request in traffic.requests:
                    due_s = started_s + request.arrival_s / speed
                    await asyncio.sleep(max(0, due_s - time.perf_counter()))
                    sent.append(_Sent())
                    tasks.create_task(ask(request, due_s, sent[-1]))
        except ExceptionGroup as errors:
            if failures := [error for error in errors.exceptions if not isinstance(error, _TooManyLateError)]:
                raise failures[0] from None
    own_rate = traffic.requests_per_s
    return _summary(sent, own_rate and own_rate * speed, late <= may_be_late)


def _rank(count: int, percent: int) -> int:
    return -(-count * percent // 100)


def _summary(sent: list[_Sent], requests_per_s: float | None, kept_limit: bool) -> Replay:
    times_s = sorted(each.first_token_s for each in sent)
    p50, p90, p99 = (times_s[_rank(len(sent), percent) - 1] for percent in (50, PERCENTILE, 99))
    timings = [each.timing for each in sent]
    prompt_tokens = sum(timing.prompt_tokens for timing in timings) or 1
    by_tier = sum((Counter(timing.cached_by_tier) for timing in timings), Counter())
    return Replay(
        requests_per_s=requests_per_s,
        kept_limit=kept_limit,
        requests=len(sent),
        refused=sum(each.is_refused for each in sent),
        first_token_p50_ms=_milliseconds(p50),
        first_token_p90_ms=_milliseconds(p90),
        first_token_p99_ms=_milliseconds(p99),
        inter_token_p50_ms=percentile_ms([gap for timing in timings if (gap := timing.inter_token_s) is not None], 50),
        hit_share=sum(timing.cached_tokens for timing in timings) / prompt_tokens,
        hit_shares={tier: tokens / prompt_tokens for tier, tokens in by_tier.items()},
    )


def _milliseconds(seconds: float) -> float | None:
    return 1e3 * seconds if math.isfinite(seconds) else None

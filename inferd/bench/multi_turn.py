"""Many chats that take turns, so that each has to be found again after all the others have run."""

import asyncio
import random
import time
from collections import Counter, deque
from dataclasses import dataclass

from tqdm import tqdm

from inferd.bench.client import Endpoint, Timing, percentile_ms

# Each is one token in common vocabularies.
_WORDS = (
    "time year people way day man thing woman life child world school state family student group country problem "
    "hand part place case week company system program question work number night point home water room mother area "
    "money story fact month lot right study book eye job word business issue side kind head house service friend"
)


@dataclass(frozen=True)
class Workload:
    chats: int
    turns: int
    concurrency: int
    first_len: int
    """Tokens in a chat's first message."""
    turn_len: int
    """Tokens in each later one."""
    output_len: int
    vocab_size: int | None = None
    """Sends token ids below this to `/v1/completions`. None sends words to `/v1/chat/completions`."""
    seed: int | None = None
    """None makes new chats, which no cache has seen."""


@dataclass(frozen=True)
class MultiTurn:
    requests: int
    elapsed_s: float
    requests_per_s: float
    output_tokens_per_s: float
    prompt_tokens: int
    cached_tokens: int
    cached_by_tier: dict[str, int]
    first_turn_first_token_p50_ms: float | None
    later_first_token_p50_ms: float | None
    later_first_token_p99_ms: float | None
    inter_token_p50_ms: float | None
    inter_token_p99_ms: float | None


class _Chat:
    def __init__(self, workload: Workload, seed: float) -> None:
        self.timings: list[Timing] = []
        self._workload = workload
        self._random = random.Random(seed)
        self._tokens: list[int] = []
        self._messages: list[dict[str, str]] = []

    async def take_turn(self, endpoint: Endpoint) -> None:
        load = self._workload
        length = load.turn_len if self.timings else load.first_len
        if load.vocab_size:
            self._tokens += self._random.choices(range(load.vocab_size), k=length)
            timing = await endpoint.complete(self._tokens, load.output_len, return_token_ids=True)
            self._tokens += timing.tokens
        else:
            self._messages.append({"role": "user", "content": " ".join(self._random.choices(_WORDS.split(), k=length))})
            timing = await endpoint.chat(self._messages, load.output_len)
            self._messages.append({"role": "assistant", "content": timing.text})
        self.timings.append(timing)


async def measure(endpoint: Endpoint, workload: Workload) -> MultiTurn:
    seeds = random.Random(workload.seed)
    chats = [_Chat(workload, seeds.random()) for _ in range(workload.chats)]
    queue = deque(chats)

    async def user() -> None:
        while queue:
            chat = queue.popleft()
            await chat.take_turn(endpoint)
            progress.update()
            if len(chat.timings) < workload.turns:
                queue.append(chat)

    with tqdm(total=workload.chats * workload.turns, unit=" requests", leave=False, disable=None) as progress:
        started_s = time.perf_counter()
        users = [asyncio.create_task(user()) for _ in range(min(workload.concurrency, workload.chats))]
        try:
            await asyncio.gather(*users)
        finally:
            for task in users:
                task.cancel()
        elapsed_s = time.perf_counter() - started_s

    timings = [timing for chat in chats for timing in chat.timings]
    later_s = [timing.first_token_s for chat in chats for timing in chat.timings[1:]]
    gaps_s = [gap for timing in timings if (gap := timing.inter_token_s) is not None]
    return MultiTurn(
        requests=len(timings),
        elapsed_s=elapsed_s,
        requests_per_s=len(timings) / elapsed_s,
        output_tokens_per_s=sum(timing.output_tokens for timing in timings) / elapsed_s,
        prompt_tokens=sum(timing.prompt_tokens for timing in timings),
        cached_tokens=sum(timing.cached_tokens for timing in timings),
        cached_by_tier=dict(sum((Counter(timing.cached_by_tier) for timing in timings), Counter())),
        first_turn_first_token_p50_ms=percentile_ms([chat.timings[0].first_token_s for chat in chats], 50),
        later_first_token_p50_ms=percentile_ms(later_s, 50),
        later_first_token_p99_ms=percentile_ms(later_s, 99),
        inter_token_p50_ms=percentile_ms(gaps_s, 50),
        inter_token_p99_ms=percentile_ms(gaps_s, 99),
    )

"""The time to the first token of one prompt, recomputed and from each tier of the cache."""

import asyncio
import random
import statistics
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from inferd.bench.client import Endpoint, Timing
from inferd.bench.errors import BenchError
from kvd import protocol
from kvd.admin import Admin


@dataclass(frozen=True)
class FirstToken:
    prompt_tokens: int
    tier: str
    """Where the server says that the prompt came from: recompute, gpu, ram, disk or remote.

    It is declined where a disk or remote tier had more than the server cared to wait for."""
    cached_tokens: int
    first_token_ms: float
    """The median."""
    speedup: float | None
    """Against recomputing."""


async def measure(
    endpoint: Endpoint, lengths: Sequence[int], repeats: int, vocab_size: int, kvd_dir: Path | None = None
) -> list[FirstToken]:
    """Empties the server's own cache. With `kvd_dir` it also moves the model out of that daemon's RAM."""
    steps: list[Callable[[], Awaitable[object]]] = [_nothing, _nothing, endpoint.reset_prefix_cache]
    if kvd_dir is not None:
        steps.append(lambda: push_below_ram(endpoint, kvd_dir))
    rows = []
    await endpoint.complete([0], 1)  # Opens the connection.
    with tqdm(total=len(lengths) * repeats * len(steps), unit=" requests", leave=False, disable=None) as progress:
        for length in lengths:
            by_tier: dict[str, list[Timing]] = {}
            for _ in range(repeats):
                prompt = random.choices(range(vocab_size), k=length)
                for step in steps:
                    await step()
                    timing = await endpoint.complete(prompt, 2)  # A reply's last token waits for its stores.
                    by_tier.setdefault(_slowest_tier(timing), []).append(timing)
                    progress.update()
            medians_ms = {tier: 1e3 * statistics.median(t.first_token_s for t in ts) for tier, ts in by_tier.items()}
            cold_ms = medians_ms.get("recompute")
            rows += [
                FirstToken(length, tier, min(t.cached_tokens for t in by_tier[tier]), ms, cold_ms and cold_ms / ms)
                for tier, ms in medians_ms.items()
            ]
    return rows


def _slowest_tier(timing: Timing) -> str:
    if timing.hit_end == "slow_tier":
        return "declined"
    tier = next((tier for tier in ("remote", "disk", "ram", "gpu") if timing.cached_by_tier.get(tier)), "cache")
    return tier if timing.cached_tokens else "recompute"


async def _nothing() -> None:
    pass


async def push_below_ram(endpoint: Endpoint, kvd_dir: Path) -> None:
    def evict() -> None:
        with Admin(kvd_dir) as admin:
            if len(admin.ask(protocol.GetStatus(), protocol.Status).tiers) < 2:
                raise BenchError(f"the daemon at {kvd_dir} has no disk or remote tier to measure")
            admin.ask(protocol.Flush(), protocol.Ok)
            for namespace in admin.ask(protocol.ListNamespaces(), protocol.Namespaces).namespaces:
                if namespace.model == endpoint.model:
                    admin.ask(protocol.Evict(namespace.name, ram_only=True), protocol.Evicted)

    await endpoint.reset_prefix_cache()
    await asyncio.to_thread(evict)

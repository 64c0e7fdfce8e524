"""Times a few reads of what the server holds, so that the first hit there meets a known rate."""

import itertools
import math
import time
from collections.abc import Callable
from typing import Any

from kvd.core.tier import Gauged
from kvd.tiers.remote import values
from kvd.tiers.remote.servers import Servers
from kvd.tiers.workers import SIDE_BY_SIDE, Job, Lane, Steps, Workers, side_by_side

_RETRY_S = 1.0
_SCAN_STEPS = 2
_FIRST_BYTES, _MOST_BYTES = 32 << 10, 128 << 20
_PIECE_BYTES, _PIPELINE_BYTES = 512 << 10, 4 << 20
_GROWTH = 4
_TELLING_S = 0.05
_TELLING_ROUND_TRIPS = 3


class Gauge:
    """It writes nothing, so it waits for a server that has a value of kvd's."""

    def __init__(self, servers: Servers, workers: Workers, report: Callable[[Gauged], None]) -> None:
        self._servers, self._workers, self._report = servers, workers, report
        self._now_s = self._due_s = -math.inf

    def advance(self, now_s: float) -> None:
        self._now_s = now_s
        if now_s >= self._due_s:
            self._due_s = math.inf
            self._workers.submit(Lane.READ, Job(_time_reads(self._servers), self._timed))

    def _timed(self, result: Any) -> None:
        if isinstance(result, float):
            self._report(Gauged(result))
        else:
            self._due_s = self._now_s + _RETRY_S


def _time_reads(servers: Servers) -> Steps[float | None]:
    """Runs on a worker thread, and returns bytes a second. Rounds grow until one takes long enough to tell.

    They use several connections, as a load does, since one seldom fills a link.
    """
    found = itertools.chain.from_iterable(itertools.islice(servers.scan(values.PATTERN), _SCAN_STEPS))
    if not (names := [name for name in found if values.parse_name(name)]):
        return None
    began_s = time.perf_counter()
    yield from servers.run([("EXISTS", names[0])])
    latency_s, asked_bytes = time.perf_counter() - began_s, _FIRST_BYTES
    while True:
        sizes: list[int] = []
        pipelines = max(SIDE_BY_SIDE, asked_bytes // _PIPELINE_BYTES)
        began_s = time.perf_counter()
        yield from side_by_side([_read(servers, names, asked_bytes // pipelines, sizes) for _ in range(pipelines)])
        took_s = time.perf_counter() - began_s
        if not (size_bytes := sum(sizes)):
            return None
        if took_s >= max(_TELLING_S, _TELLING_ROUND_TRIPS * latency_s) or asked_bytes >= _MOST_BYTES:
            return size_bytes / max(took_s - latency_s, took_s / 2)
        asked_bytes *= _GROWTH


def _read(servers: Servers, names: list[bytes], size_bytes: int, sizes: list[int]) -> Steps[None]:
    """Adds the sizes of the replies to `sizes`."""
    asked = itertools.islice(itertools.cycle(names), -(-size_bytes // _PIECE_BYTES))
    replies = yield from servers.run([("GETRANGE", name, 0, min(size_bytes, _PIECE_BYTES) - 1) for name in asked])
    sizes += [len(reply) for reply in replies if isinstance(reply, bytes)]

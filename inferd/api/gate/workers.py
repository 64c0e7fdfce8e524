"""The threads that turn bodies into jobs and large replies into bytes, while the loop keeps streaming."""

import asyncio
import contextvars
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

LANES = ((64 << 10, 32), (2 << 20, 4), (math.inf, 1))
"""The heaviest work of each lane in bytes, and its threads. Every busy thread takes turns with the loop for the
interpreter, so heavy work gets few, and lighter work never queues behind it."""


def lane_of(weight_bytes: int) -> int:
    return next(lane for lane, (most_bytes, _) in enumerate(LANES) if weight_bytes <= most_bytes)


class Workers:
    def __init__(self) -> None:
        self._lanes = [ThreadPoolExecutor(threads, "inferd-worker") for _, threads in LANES]

    async def run(self, weight_bytes: int, work: Callable[[], T]) -> T:
        """Work that has not begun when the caller is cancelled never does."""
        lane = self._lanes[lane_of(weight_bytes)]
        # A cancelled item stays in the lane's queue until its turn, and must not keep a body alive there.
        box = [work]
        try:
            return await asyncio.wrap_future(lane.submit(contextvars.copy_context().run, lambda: box.pop()()))
        finally:
            box.clear()

    def close(self) -> None:
        for lane in self._lanes:
            lane.shutdown(wait=False, cancel_futures=True)

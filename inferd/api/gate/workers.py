"""The threads that turn bodies into jobs and large replies into bytes, while the loop keeps streaming."""

import asyncio
import contextvars
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

LANES = ((64 << 10, 32), (2 << 20, 4), (math.inf, 1))
"""The heaviest work of each lane in bytes, and its threads. Every busy thread takes turns with the loop for the
interpreter, so heavy work gets few, and lighter work never queues behind it."""
IMAGE_LANES = ((4 << 20, 4), (16 << 20, 2), (math.inf, 1))
"""The same for images, in pixels. Pillow leaves the interpreter to the others, and these bound the memory it takes."""
_REST_FACTOR = 3
_LONGEST_REST_S = 1.0


Lanes = Sequence[tuple[float, int]]


def lane_of(weight_bytes: int, lanes: Lanes = LANES) -> int:
    return next(lane for lane, (most_bytes, _) in enumerate(lanes) if weight_bytes <= most_bytes)


class Workers:
    def __init__(self, lanes: Lanes = LANES) -> None:
        self._limits = lanes
        self._lanes = [ThreadPoolExecutor(threads, "inferd-worker") for _, threads in lanes]
        self._rested_s = 0.0

    async def run(self, weight_bytes: int, work: Callable[[], T]) -> T:
        """Work that has not begun when the caller is cancelled never does."""
        lane = self._lanes[lane_of(weight_bytes, self._limits)]
        # A cancelled item stays in the lane's queue until its turn, and must not keep a body alive there.
        box = [(contextvars.copy_context(), work)]

        def take_up() -> T:
            context, work = box.pop()
            return context.run(work)

        try:
            submitted = lane.submit(self._after_rest, take_up) if lane is self._lanes[-1] else lane.submit(take_up)
            return await asyncio.wrap_future(submitted)
        finally:
            box.clear()

    def _after_rest(self, work: Callable[[], T]) -> T:
        """One call of the JSON decoder stops the loop, so the heaviest bodies must not follow each other closely."""
        time.sleep(max(0.0, self._rested_s - time.monotonic()))
        began_cpu_s = time.thread_time()
        try:
            return work()
        finally:
            self._rested_s = time.monotonic() + min(_LONGEST_REST_S, _REST_FACTOR * (time.thread_time() - began_cpu_s))

    def close(self) -> None:
        for lane in self._lanes:
            lane.shutdown(wait=False, cancel_futures=True)

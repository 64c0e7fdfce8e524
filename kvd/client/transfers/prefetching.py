"""Having the daemon read objects into RAM before the engine has room for them."""

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

from kvd import protocol
from kvd.client.link.attachment import Attachment

MAX_WAITING = 64
_FIRST_WINDOW_BYTES = 1 << 20
_GROWTH = 4


class Prefetcher:
    """One window at a time, so that the fetches of loads, which a request is waiting for, get most of a slow tier.

    Windows start small and grow only as the tier keeps up, so one that has turned slow is not left with a long queue.
    """

    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self._thread = ThreadPoolExecutor(1, "kvd-prefetch")
        self._places = threading.Semaphore(MAX_WAITING)

    def prefetch(self, keys: list[bytes], for_s: float) -> Future[int]:
        future: Future[int] = Future()
        if self._places.acquire(blocking=False):
            self._thread.submit(self._serve, future, keys, for_s)
        else:
            future.set_result(0)
        return future

    def close(self) -> None:
        self._thread.shutdown()

    def _serve(self, future: Future[int], keys: list[bytes], for_s: float) -> None:
        """The future counts as pending to the end, as a running one could not be cancelled."""
        arrived = 0
        try:
            arrived = self._fetch(future, keys, time.monotonic() + for_s)
        finally:
            self._places.release()
            if future.set_running_or_notify_cancel():
                future.set_result(arrived)

    def _fetch(self, future: Future[int], keys: list[bytes], deadline_s: float) -> int:
        if (session := self._attachment.session) is None:
            return 0
        arrived, allowed_bytes = 0, session.pool_bytes // 2  # More would evict its own beginning.
        window_bytes = _FIRST_WINDOW_BYTES
        for group, (column, object_bytes) in enumerate(zip(keys, session.object_bytes, strict=False)):
            column = column[: allowed_bytes // object_bytes * protocol.KEY_BYTES]
            allowed_bytes -= len(column) // protocol.KEY_BYTES * object_bytes
            while column and not future.cancelled() and (began_s := time.monotonic()) < deadline_s:
                count = session.objects_per_fetch(object_bytes, window_bytes)
                window, column = column[: count * protocol.KEY_BYTES], column[count * protocol.KEY_BYTES :]
                request, answer = session.fetch(protocol.Fetch(group, window))
                reply = answer.result()
                session.connection.release(request)
                if isinstance(reply, protocol.Fetched):
                    arrived += len(reply.leased.indices) // 4
                took_s = time.monotonic() - began_s
                if used := [speed.tier for speed in session.speeds if speed.age_s is not None and speed.age_s < took_s]:
                    window_bytes = min(_GROWTH * count * object_bytes, *map(session.fetch_bytes, used))
        return arrived

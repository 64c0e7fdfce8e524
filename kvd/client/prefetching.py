"""Having the daemon read objects into RAM before the engine has room for them."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor

from kvd import protocol
from kvd.client.attachment import Attachment

MAX_WAITING = 64


class Prefetcher:
    """One window at a time, so that the fetches of loads, which a request is waiting for, get most of a slow tier."""

    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self._thread = ThreadPoolExecutor(1, "kvd-prefetch")
        self._places = threading.Semaphore(MAX_WAITING)

    def prefetch(self, keys: list[bytes]) -> Future[int]:
        if not self._places.acquire(blocking=False):
            dropped: Future[int] = Future()
            dropped.set_result(0)
            return dropped
        future = self._thread.submit(self._fetch, keys)
        future.add_done_callback(lambda _: self._places.release())
        return future

    def close(self) -> None:
        self._thread.shutdown()

    def _fetch(self, keys: list[bytes]) -> int:
        if (session := self._attachment.session) is None:
            return 0
        arrived, allowed_bytes = 0, session.pool_bytes // 2  # More would evict its own beginning.
        for group, (column, object_bytes) in enumerate(zip(keys, session.object_bytes, strict=False)):
            column = column[: allowed_bytes // object_bytes * protocol.KEY_BYTES]
            allowed_bytes -= len(column) // protocol.KEY_BYTES * object_bytes
            step = session.objects_per_fetch(object_bytes) * protocol.KEY_BYTES
            for start in range(0, len(column), step):
                request, answer = session.connection.ask(protocol.Fetch(group, column[start : start + step]))
                reply = answer.result()
                session.connection.release(request)
                if isinstance(reply, protocol.Fetched):
                    arrived += len(reply.leased.indices) // 4
        return arrived

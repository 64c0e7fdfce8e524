"""Reserves and locks the segments' pages in the background, so that serving starts at once."""

import logging
import resource
import threading
from collections.abc import Callable, Sequence

from kvd.sizes import format_size
from shm.segments import Segment

log = logging.getLogger(__name__)

_PIECE_BYTES = 64 << 20
_RETRY_S = 5.0


class Populator(threading.Thread):
    def __init__(self, segments: Sequence[Segment], lock_memory: bool, wake: Callable[[], None]) -> None:
        super().__init__(name="kvd-populate", daemon=True)
        self._segments, self._lock_memory, self._wake = segments, lock_memory, wake
        self._stopping = threading.Event()

    def stop(self) -> None:
        self._stopping.set()
        self.join()

    def run(self) -> None:
        self._reserve()
        if self._lock_memory:
            self._lock()

    def _reserve(self) -> None:
        warned = False
        while short := [segment for segment in self._segments if segment.reserved_bytes < segment.size_bytes]:
            if self._stopping.is_set():
                return
            segment = min(short, key=lambda segment: segment.reserved_bytes)
            try:
                segment.reserve_more(max(_PIECE_BYTES, segment.page_bytes))
                self._wake()
            except OSError as error:
                if not warned:
                    have, want = format_size(segment.reserved_bytes), format_size(segment.size_bytes)
                    log.warning("%s has only %s of %s so far: %s", segment.path, have, want, error.strerror)
                warned = True
                self._stopping.wait(_RETRY_S)

    def _lock(self) -> None:
        try:
            for segment in self._segments:
                while segment.locked_bytes < segment.reserved_bytes and not self._stopping.is_set():
                    segment.lock_more(_PIECE_BYTES)
        except OSError as error:
            limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
            log.warning(
                "the pool is not locked in RAM and may be swapped out (%s; the memlock limit is %s). Raise the limit "
                "with `ulimit -l unlimited`, systemd's LimitMEMLOCK=infinity or Docker's --ulimit memlock=-1",
                error.strerror,
                "unlimited" if limit < 0 else format_size(limit),
            )

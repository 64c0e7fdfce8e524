"""The daemon's segments, mapped into this process and pinned in the background."""

import ctypes
import fcntl
import itertools
import logging
import mmap
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Protocol

import numpy as np

from kvd.protocol import SegmentInfo

PIECE_BYTES = 64 << 20
"""Pinning stalls the engine's kernel launches for as long as one piece takes. No DMA may span two pieces."""
PIN_ATTEMPTS = 3
PIN_RETRY_S = 5.0
RESERVE_PATIENCE_S = 2.0
TURN_PATIENCE_S = 2.0

_MADV_POPULATE_WRITE = 23
_libc = ctypes.CDLL(None)  # `mmap.madvise` would hold the GIL.
_log = logging.getLogger("kvd.client")


class Pinner(Protocol):
    node: int
    """The NUMA node nearest to the engine's memory, or -1."""

    def enter_thread(self) -> None:
        """Called by each thread before it calls anything else."""

    def pin(self, address: int, size_bytes: int) -> None: ...

    def unpin(self, address: int) -> None: ...


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_dev, status.st_ino, status.st_size


def _try_to_lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class Pool:
    """`segments` has a row of address and size for each segment.

    Pieces begin at the multiples of `PIECE_BYTES` in the address space, so an address alone tells where one ends.
    """

    def __init__(self, directory: Path, segments: list[SegmentInfo], pinner: Pinner) -> None:
        self.pinned = threading.Event()
        self._directory = directory
        self._paths = [directory / segment.name for segment in segments]
        self._daemon_advances = self._takes_turns = True
        self._pinner = pinner
        self._identities: list[tuple[int, int, int]] = []
        self._maps = [self._map(segment) for segment in segments]
        rows = [(np.frombuffer(mapping, np.uint8).ctypes.data, len(mapping)) for mapping in self._maps]
        self.segments = np.array(rows, np.int64).reshape(-1, 2)
        nearest_first = sorted(range(len(rows)), key=lambda index: segments[index].node != pinner.node)
        pieces = [piece for index in nearest_first for piece in _pieces(*rows[index])]
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_pinned, args=(pieces,), name="kvd-pin", daemon=True)
        self._thread.start()

    def is_current(self, segments: list[SegmentInfo]) -> bool:
        return self._identities == [_identity((self._directory / segment.name).stat()) for segment in segments]

    def close(self, *, wait: bool) -> None:
        """Unpin and unmap. No copy may be running."""
        self._closing.set()
        if wait:
            self._thread.join()

    def _map(self, segment: SegmentInfo) -> mmap.mmap:
        with (self._directory / segment.name).open("r+b", buffering=0) as file:
            self._identities.append(_identity(os.fstat(file.fileno())))
            mapping = mmap.mmap(file.fileno(), segment.size_bytes)  # This refuses a file that is too short.
        mapping.madvise(mmap.MADV_DONTDUMP)
        mapping.madvise(mmap.MADV_DONTFORK)
        with suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
        return mapping

    def _keep_pinned(self, pieces: list[tuple[int, int]]) -> None:
        self._pinner.enter_thread()
        missing, started_s = pieces, time.monotonic()
        for _ in range(PIN_ATTEMPTS):
            missing = self._pin(missing)
            if not missing:
                _log.info("kvd's pool is ready for copies at full speed, after %.1f s", time.monotonic() - started_s)
                self.pinned.set()
            if not missing or self._closing.wait(PIN_RETRY_S):
                break
        self._closing.wait()
        for address, _ in set(pieces).difference(missing):
            self._pinner.unpin(address)
        for mapping in self._maps:
            mapping.close()

    def _pin(self, pieces: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """Returns the pieces that are still not pinned."""
        failed: list[tuple[int, int]] = []
        cause = None
        for index, (address, size_bytes) in enumerate(pieces):
            if self._closing.is_set():
                return failed + pieces[index:]
            self._let_daemon_reserve(address + size_bytes)
            # Filling the page tables first takes most of the work out of the driver's lock. Old kernels refuse it.
            _libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(size_bytes), _MADV_POPULATE_WRITE)
            try:
                with self._turn():
                    self._pinner.pin(address, size_bytes)
            except RuntimeError as error:
                failed.append((address, size_bytes))
                cause = error
        if failed:
            _log.warning(
                "%d pieces of kvd's pool could not be pinned, so their copies are slow: %s", len(failed), cause
            )
        return failed

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """The driver has one lock, so each of eight ranks that pinned at once would stall for eight pieces at a time.

        Once a turn does not come, as behind a stopped process, this process goes on without turns.
        """
        with ExitStack() as opened:
            with suppress(OSError):
                file, deadline_s = opened.enter_context(self._paths[0].open("rb")), time.monotonic() + TURN_PATIENCE_S
                while self._takes_turns and not _try_to_lock(file):
                    self._takes_turns = time.monotonic() < deadline_s and not self._closing.wait(0.001)
            yield

    def _let_daemon_reserve(self, end_address: int) -> None:
        """Whoever touches a page first is charged for it. So stay behind a new daemon, as long as that advances."""
        index = next(i for i, (start, size) in enumerate(self.segments) if start < end_address <= start + size)
        end_bytes = end_address - self.segments[index, 0]
        seen_bytes, deadline_s = -1, 0.0
        with suppress(OSError):
            while self._daemon_advances and (reserved_bytes := self._paths[index].stat().st_blocks * 512) < end_bytes:
                if reserved_bytes > seen_bytes:
                    seen_bytes, deadline_s = reserved_bytes, time.monotonic() + RESERVE_PATIENCE_S
                self._daemon_advances = time.monotonic() < deadline_s and not self._closing.wait(0.01)


def _pieces(address: int, size_bytes: int) -> list[tuple[int, int]]:
    end = address + size_bytes
    cuts = [address, *range((address // PIECE_BYTES + 1) * PIECE_BYTES, end, PIECE_BYTES), end]
    return [(start, stop - start) for start, stop in itertools.pairwise(cuts)]

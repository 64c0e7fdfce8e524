"""The thread that attaches to the daemon, receives its replies, and attaches again whenever it was lost."""

import itertools
import logging
import secrets
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import zmq

from kvd import protocol
from kvd.client.copying.cpu import CpuCopier
from kvd.client.copying.job import Copier
from kvd.client.copying.pool import Pool
from kvd.client.link.connection import TICK_S, Connection, OnNotice
from shm.locks import FileLock

RETRY_S = 0.05
_FETCH_S = 0.05
"""A fetch asks for what its tier delivers in about this time, since kvd cannot call back a read that has begun."""
_FIRST_FETCH_BYTES = 16 << 20
_log = logging.getLogger("kvd.client")


@dataclass(eq=False)
class Session:
    """From one `Welcome` until its connection ends. Leases and reservations last no longer."""

    connection: Connection
    pool: Pool
    """Without segments, for a client that has no copier."""
    pool_bytes: int
    window_bytes: int
    object_bytes: list[int]
    speeds: list[protocol.TierSpeed]
    """From the latest reply that had them."""
    speeds_at_s: float = field(default_factory=time.monotonic)

    def note_speeds(self, speeds: list[protocol.TierSpeed]) -> None:
        self.speeds_at_s, self.speeds = time.monotonic(), speeds

    def fetch(self, request: protocol.Fetch) -> tuple[int, Future[protocol.Reply | None]]:
        future: Future[protocol.Reply | None] = Future()

        def answered(_: int, reply: protocol.Reply | None) -> None:
            if isinstance(reply, protocol.Fetched):
                self.note_speeds(reply.speeds)
            future.set_result(reply)

        return self.connection.send(request, answered), future

    def fetch_bytes(self, tier: int) -> int:
        speed = next((speed for speed in self.speeds if speed.tier == tier), None)
        if speed is None:
            return self.window_bytes
        return int(speed.bytes_per_s * max(_FETCH_S, 2 * speed.latency_s)) or _FIRST_FETCH_BYTES

    def objects_per_fetch(self, object_bytes: int, fetch_bytes: int) -> int:
        return min(max(1, min(fetch_bytes, self.window_bytes) // object_bytes), protocol.MAX_BATCH_OBJECTS)


class Attachment:
    def __init__(self, directory: Path, hello: protocol.Hello, copier: Copier | None, on_notice: OnNotice) -> None:
        self.session: Session | None = None
        self._directory = directory
        self._hello = hello
        self._copier = copier
        self._on_notice = on_notice
        self._client_id = secrets.randbits(63)
        self._request_ids = itertools.count(1)
        self._changed = threading.Condition()
        self._copying = 0
        self._closing = threading.Event()
        self._connection: Connection | None = None
        self._lock_file: FileLock | None = None
        self._pool: Pool | None = None
        self._complaint: str | None = None
        self._thread = threading.Thread(target=self._run, name="kvd-attachment", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wait(self, timeout_s: float) -> Session | None:
        with self._changed:
            self._changed.wait_for(lambda: self.session or self._closing.is_set(), timeout_s)
            return self.session

    @contextmanager
    def copying(self) -> Iterator[Session | None]:
        """The present session, if any. The next one, whose `Hello` frees this one's extents, waits for the block."""
        with self._changed:
            session = self.session
            self._copying += 1
        try:
            yield session
        finally:
            with self._changed:
                self._copying -= 1
                self._changed.notify_all()

    def tell(self, request: protocol.Message) -> None:
        """Send a request whose reply does not matter, if there is a daemon."""
        if session := self.session:
            session.connection.send(request)

    def close(self) -> None:
        self._closing.set()
        if connection := self._connection:
            connection.end("the client was closed")
        self._thread.join()

    def _run(self) -> None:
        with zmq.Context() as context:
            while not self._closing.is_set():
                try:
                    reason = self._attach_and_receive(context)
                except FileNotFoundError:
                    reason = "the daemon is not running"
                except (OSError, ValueError, zmq.ZMQError) as error:
                    reason = str(error)
                self._complain(reason)
                with self._changed:
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: not self._copying)
                self._closing.wait(RETRY_S)
        if self._pool:
            self._pool.close(wait=True)
        if self._lock_file:
            self._lock_file.close()

    def _attach_and_receive(self, context: zmq.Context) -> str:
        protocol.socket_path(self._directory).stat()
        lock_file = self._take_lock()
        connection = Connection(context, self._directory, self._client_id, self._request_ids, self._on_notice)
        self._connection = connection
        try:
            connection.send(self._hello, lambda _, reply: self._begin(connection, reply))
            checked_s = time.monotonic()
            while connection.ended is None and not self._closing.is_set():
                connection.receive()
                if time.monotonic() - checked_s > TICK_S:
                    checked_s = time.monotonic()
                    if not lock_file.in_place:
                        connection.end("its directory was removed")
        finally:
            self.session = None
            connection.close()
        return str(connection.ended)

    def _take_lock(self) -> FileLock:
        if self._lock_file and not self._lock_file.in_place:
            self._lock_file.close()
            self._lock_file = None
        if self._lock_file is None:
            self._lock_file = FileLock(protocol.client_lock_path(self._directory, self._hello.team, self._client_id))
        return self._lock_file

    def _begin(self, connection: Connection, reply: protocol.Reply | None) -> None:
        if not isinstance(reply, protocol.Welcome):
            connection.end("the daemon did not welcome this client")
            return
        if len(reply.object_bytes) != len(self._hello.groups):
            connection.end("the daemon is of an older release; restart it")
            return
        # A restarted daemon keeps its segments, and pinning them again would take long.
        segments = reply.segments if self._copier else []
        if self._pool and not self._pool.is_current(segments):
            self._pool.close(wait=False)
            self._pool = None
        if self._pool is None:
            self._pool = Pool(self._directory, segments, self._copier or CpuCopier())
        pool_bytes = sum(segment.size_bytes for segment in reply.segments)
        with self._changed:
            self.session = Session(
                connection, self._pool, pool_bytes, reply.window_bytes, reply.object_bytes, reply.speeds
            )
            self._changed.notify_all()
        _log.info("attached to kvd at %s", self._directory)
        self._complaint = ""

    def _complain(self, reason: str) -> None:
        if reason != self._complaint and not self._closing.is_set():
            # An engine may well start before its daemon, and a scheduler attach before its workers.
            starting = self._complaint is None and reason == "the daemon is not running"
            level = logging.DEBUG if starting or "no worker" in reason else logging.WARNING
            _log.log(level, "no kvd at %s (%s); going on without it until it answers", self._directory, reason)
            self._complaint = reason

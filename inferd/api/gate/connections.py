"""Accepts connections, and closes those that hold a file or a buffer for nothing."""

import asyncio
import contextlib
import logging
import resource
import socket
import ssl
from collections.abc import Callable
from typing import cast

from aiohttp import web

log = logging.getLogger(__name__)

IDLE_S = 620.0
"""Longer than the idle time of common load balancers, so that they are the ones to close."""
STALL_S = 30.0
MIN_PROGRESS_BYTES = 16 << 10
"""What a client must send or read in each `STALL_S` while the server waits for it."""
MAX_HEAD_BYTES = 64 << 10
_OTHER_FILES = 128
_HEAD_PARSED_S = 1.0
_UNSENT_KERNEL_BYTES = 64 << 10
_ACCEPTS_AT_ONCE = 8


def most_connections(wanted: int) -> int:
    """Raises the process's limit on open files as far as that takes and the hard limit allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = max(soft, min(wanted + _OTHER_FILES, hard))
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    return min(wanted, max(files - _OTHER_FILES, files // 2))


class Connections:
    """At the limit, a new connection takes the place of the one whose client has been awaited longest."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.by_protocol: dict[asyncio.Protocol, Connection] = {}
        self.awaited: dict[Connection, None] = {}
        """Those in a handshake, between requests or in an upload, oldest first."""

    def __len__(self) -> int:
        return len(self.by_protocol)

    @property
    def are_taken(self) -> bool:
        """An eighth is never given to long requests, so that probes and refusals always get through."""
        return len(self) - len(self.awaited) > self.limit - self.limit // 8

    def of(self, request: web.Request) -> "Connection":
        if (connection := self.by_protocol.get(request.protocol)) is None:
            raise ConnectionResetError
        return connection

    async def accept(
        self, listener: socket.socket, http: Callable[[], asyncio.Protocol], tls: Callable[[], ssl.SSLContext] | None
    ) -> None:
        """Runs until it is cancelled."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            for _ in range(_ACCEPTS_AT_ONCE):
                try:
                    client, _ = await loop.sock_accept(listener)
                except ConnectionError:
                    continue
                except OSError as error:
                    log.warning("cannot accept a connection: %s", error.strerror)
                    await asyncio.sleep(1)
                    continue
                if len(self) >= self.limit and self.awaited:
                    next(iter(self.awaited)).abort()
                Connection(self, client, http(), tls() if tls else None)
            await asyncio.sleep(0)


class Connection(asyncio.Protocol):
    """Stands between a socket and aiohttp's protocol, and watches the client's pace."""

    def __init__(
        self, owner: Connections, client: socket.socket, http: asyncio.Protocol, tls: ssl.SSLContext | None
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._owner = owner
        self._http = http
        self._transport: asyncio.Transport | None = None
        self._head_bytes: int | None = None
        """What has arrived of the next request's head, while that is what is awaited."""
        self._idle_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None
        owner.by_protocol[http] = self
        self.await_request()
        self._opening = self._loop.create_task(self._open(client, tls))
        self._opening.add_done_callback(lambda _: self._close_if_unopened(client))

    def await_request(self, in_body: bool = False) -> None:
        """`in_body` says that the rest of a refused request's body comes first."""
        self.await_upload()
        self._head_bytes = None if in_body else 0
        self._abort_in(IDLE_S)

    def await_upload(self) -> None:
        if self._http in self._owner.by_protocol:
            self._owner.awaited[self] = None

    def serve(self) -> None:
        """The client has done its part for now."""
        self._owner.awaited.pop(self, None)
        self._head_bytes = None
        self._abort_in(None)

    def abort(self) -> None:
        self._forget()
        if self._transport:
            self._transport.abort()
        else:
            self._opening.cancel()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._http.connection_made(transport)

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                # Most of that may be a body, in which case the request begins in a moment and calls this off.
                self._head_bytes = None
                self._abort_in(_HEAD_PARSED_S)
        self._http.data_received(data)

    def eof_received(self) -> bool | None:
        return self._http.eof_received()

    def pause_writing(self) -> None:
        self._http.pause_writing()
        self._watch_reader(None)

    def resume_writing(self) -> None:
        if self._write_timer:
            self._write_timer.cancel()
        self._http.resume_writing()

    def connection_lost(self, error: Exception | None) -> None:
        self._forget()
        if self._transport:
            self._http.connection_lost(error)

    async def _open(self, client: socket.socket, tls: ssl.SSLContext | None) -> None:
        with contextlib.suppress(OSError):
            # The kernel would take megabytes, and so hide for minutes how fast the client reads.
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_KERNEL_BYTES)
        with contextlib.suppress(OSError):  # A failed handshake is the client's to report.
            timeout_s = STALL_S if tls else None
            await self._loop.connect_accepted_socket(lambda: self, client, ssl=tls, ssl_handshake_timeout=timeout_s)

    def _close_if_unopened(self, client: socket.socket) -> None:
        if self._transport is None:
            self._forget()
            client.close()

    def _watch_reader(self, unsent_before: int | None) -> None:
        assert self._transport is not None
        unsent = self._transport.get_write_buffer_size()
        if unsent_before is not None and unsent_before - unsent < MIN_PROGRESS_BYTES:
            self.abort()
        else:
            self._write_timer = self._loop.call_later(STALL_S, self._watch_reader, unsent)

    def _abort_in(self, delay_s: float | None) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        alive = self._http in self._owner.by_protocol
        self._idle_timer = self._loop.call_later(delay_s, self.abort) if alive and delay_s else None

    def _forget(self) -> None:
        self._owner.by_protocol.pop(self._http, None)
        self.serve()
        if self._write_timer:
            self._write_timer.cancel()

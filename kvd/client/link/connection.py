"""One connection to one run of the daemon. At the first sign of trouble it ends, and fails what is unanswered."""

import logging
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path

import zmq

from kvd import protocol

SILENCE_S = 3.0
"""A daemon that owes a reply and does not even answer a ping for this long counts as gone."""
DEADLINE_S = 60.0
"""The daemon bounds its waits for slow tiers itself; this is the last resort."""
TICK_S = 0.25

OnNotice = Callable[["Connection", protocol.Forget], None]
OnReply = Callable[[int, protocol.Reply | None], None]
_log = logging.getLogger("kvd.client")
_POLLIN = int(zmq.POLLIN)


def _readable(socket: zmq.Socket) -> bool:
    return bool(int(socket.get(zmq.EVENTS)) & _POLLIN)


class Connection:
    """Any thread may send; one thread calls `receive` in a loop, which runs the callbacks."""

    def __init__(
        self, context: zmq.Context, directory: Path, client_id: int, request_ids: Iterator[int], on_notice: OnNotice
    ) -> None:
        self.ended: str | None = None
        """Why the connection is over, once it is."""
        self._client_id = client_id
        self._request_ids = request_ids
        self._on_notice = on_notice
        self._last_notice = 0
        self._epoch: int | None = None
        self._lock = threading.Lock()
        self._backlog: deque[tuple[int, protocol.Message, OnReply | None]] = deque()
        self._unanswered: dict[int, tuple[int, float, OnReply | None]] = {}
        self._heard_s = time.monotonic()
        self._socket = context.socket(zmq.DEALER)
        self._socket.linger = 0
        self._socket.reconnect_ivl = -1  # Otherwise requests meant for this daemon would reach the next one.
        self._monitor = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED)
        self._wake = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        # Senders use the socket directly, which saves a thread switch. So wait on its descriptor, without the lock.
        self._poller = select.poll()
        for descriptor in (self._socket.fileno(), self._monitor.fileno(), self._wake):
            self._poller.register(descriptor, select.POLLIN)
        try:
            self._socket.connect(protocol.endpoint(directory))
        except zmq.ZMQError as error:
            self.ended = error.strerror

    def send(self, body: protocol.Message, on_reply: OnReply | None = None) -> int:
        """Never blocks. Returns the request's id, which `on_reply` gets too, with the reply or None if none comes."""
        with self._lock:
            request = next(self._request_ids)
            if self.ended is None:
                self._backlog.append((request, body, on_reply))
                self._flush()
                if _readable(self._socket):  # Sending may have swallowed the descriptor's edge.
                    os.eventfd_write(self._wake, 1)
                return request
        if on_reply:
            on_reply(request, None)
        return request

    def ask(self, body: protocol.Message) -> tuple[int, Future[protocol.Reply | None]]:
        future: Future[protocol.Reply | None] = Future()
        return self.send(body, lambda _, reply: future.set_result(reply)), future

    def release(self, request: int) -> None:
        self.send(protocol.Release([request]))

    def end(self, reason: str) -> None:
        with self._lock:
            if self.ended is None:
                self.ended = reason
                os.eventfd_write(self._wake, 1)

    def receive(self) -> None:
        """Hand out the replies that have come, then wait up to one tick for more."""
        # ZeroMQ signals a socket's descriptor only after that socket has been seen empty.
        while (frame := self._next_frame()) is not None:
            self._dispatch(frame)
        if _readable(self._monitor):
            self.end("the daemon is not running")
        self._check_deadlines()
        if self._wake in dict(self._poller.poll(TICK_S * 1000)):
            os.eventfd_read(self._wake)

    def close(self) -> None:
        """Called by the receiving thread when it is done."""
        self.end("the client was closed")
        self._socket.disable_monitor()
        self._monitor.close(linger=0)
        self._socket.close()
        os.close(self._wake)
        for request, _, on_reply in (*self._unanswered.values(), *self._backlog):
            if on_reply:
                on_reply(request, None)

    def _flush(self) -> None:
        while self._backlog and len(self._unanswered) < protocol.MAX_IN_FLIGHT:
            self._transmit(*self._backlog.popleft())

    def _transmit(self, request: int, body: protocol.Message, on_reply: OnReply | None) -> None:
        now_s = time.monotonic()
        if not self._unanswered:
            self._heard_s = now_s
        self._unanswered[request] = (request, now_s, on_reply)
        frame = protocol.encode(protocol.Envelope(self._epoch or 0, self._client_id, request), body)
        try:
            self._socket.send(frame, zmq.DONTWAIT)
        except zmq.Again:
            self.ended = "the daemon is not running"
            os.eventfd_write(self._wake, 1)

    def _next_frame(self) -> memoryview | None:
        with self._lock:
            return self._socket.recv(zmq.DONTWAIT, copy=False).buffer if _readable(self._socket) else None

    def _dispatch(self, frame: memoryview) -> None:
        try:
            envelope, reply = protocol.decode_reply(frame)
        except protocol.ProtocolError as error:
            self.end(str(error))
            return
        if isinstance(reply, protocol.Forget):
            if reply.notice > self._last_notice:  # The daemon repeats a notice until it is confirmed.
                self._last_notice = reply.notice
                self._on_notice(self, reply)
            return
        if isinstance(reply, protocol.Error):
            if self._epoch is None or reply.code in ("stale_epoch", "unknown_client"):
                self.end(f"the daemon refused: {reply.message!r}")
                return
            _log.warning("kvd refused a request: %r", reply.message)
        with self._lock:
            self._epoch = envelope.epoch
            self._heard_s = time.monotonic()
            *_, on_reply = self._unanswered.pop(envelope.request, (0, 0.0, None))
            self._flush()
        if on_reply:
            on_reply(envelope.request, reply)

    def _check_deadlines(self) -> None:
        if not self._unanswered or self._epoch is None:
            return
        now_s = time.monotonic()
        with self._lock:
            oldest_s = next(iter(self._unanswered.values()))[1]
            silent_s = now_s - self._heard_s
            # What waits in the socket was not late: this process may have been stopped, or starved of the GIL.
            if _readable(self._socket):
                os.eventfd_write(self._wake, 1)
                return
        if silent_s > SILENCE_S or now_s - oldest_s > DEADLINE_S:
            self.end("the daemon does not answer")
        elif silent_s > TICK_S:
            self.send(protocol.Ping())

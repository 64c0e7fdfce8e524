"""Blocking requests to a running daemon, for operators' tools. This module is kept quick to import."""

import contextlib
import socket
from pathlib import Path
from typing import Self, TypeVar

import zmq

from kvd import protocol
from kvd.errors import KvdError
from shm.locks import LockProbe

LOCK_NAME = "kvd.lock"  # the file that a daemon holds from its first moment to its last
FIRST_START = "the first start after an install compiles its loops, which can take a minute"
TIMEOUT_S = 5.0
R = TypeVar("R", bound=protocol.Message)


def _is_locked(directory: Path) -> bool:
    with contextlib.suppress(OSError), contextlib.closing(LockProbe(directory / LOCK_NAME)) as probe:
        return probe.held
    return False


def _check_listening(directory: Path) -> None:
    """ZeroMQ would not say why it cannot connect."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(TIMEOUT_S)
        try:
            probe.connect(str(protocol.socket_path(directory)))
        except PermissionError:
            raise KvdError(f"no permission to use {directory}; join the group that owns it, or use sudo") from None
        except (FileNotFoundError, ConnectionRefusedError):
            if _is_locked(directory):
                raise KvdError(f"kvd at {directory} is starting or stopping; {FIRST_START}") from None
            raise KvdError(f"no kvd is running at {directory}; start one with `kvd serve`, or pass --dir") from None
        except OSError as error:
            raise KvdError(f"cannot reach kvd at {directory}: {error.strerror or error}") from None


class Admin:
    def __init__(self, directory: Path) -> None:
        _check_listening(directory)
        self._directory = directory
        self._request = 0
        self._owed = 0
        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context.instance()
        self._socket = context.socket(zmq.DEALER)
        self._socket.linger = 0
        self._socket.reconnect_ivl = -1
        self._monitor = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED)
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        self._poller.register(self._monitor, zmq.POLLIN)
        self._socket.connect(protocol.endpoint(directory))

    def ask(self, request: protocol.Message, expected: type[R]) -> R:
        """Waits for as long as the work takes, provided that the daemon shows signs of life meanwhile."""
        request_id = self._send(request)
        while (reply := self._receive(request_id)) is None:
            self._send(protocol.Ping())
        if not isinstance(reply, expected):
            raise KvdError(reply.message if isinstance(reply, protocol.Error) else "kvd sent an unexpected reply")
        return reply

    def close(self) -> None:
        self._socket.disable_monitor()
        self._monitor.close(linger=0)
        self._socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _send(self, request: protocol.Message) -> int:
        self._request += 1
        try:
            self._socket.send(protocol.encode(protocol.Envelope(0, 0, self._request), request), zmq.DONTWAIT)
        except zmq.Again:
            raise KvdError(f"kvd at {self._directory} has stopped") from None
        self._owed += 1
        return self._request

    def _receive(self, request_id: int) -> protocol.Reply | None:
        """The reply, or None if it is time to check that the daemon is alive."""
        while ready := dict(self._poller.poll(int(TIMEOUT_S / 2 * 1000))):
            if self._socket not in ready:
                raise KvdError(f"kvd at {self._directory} has stopped")
            try:
                envelope, reply = protocol.decode_reply(self._socket.recv())
            except protocol.ProtocolError as error:
                raise KvdError(str(error)) from None
            self._owed -= 1
            if envelope.request == request_id:
                return reply
        if self._owed > 1:
            raise KvdError(f"kvd at {self._directory} has not answered for {TIMEOUT_S:.0f} s")
        return None

"""The daemon's one control thread: it recovers the pool, and then moves messages between the socket and the core."""

import contextlib
import ctypes
import functools
import importlib.metadata
import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import zmq

from kvd import protocol
from kvd.core.admin import Admin
from kvd.core.machine import Machine
from kvd.core.ram.namespaces import Namespaces
from kvd.core.ram.recovery import recover
from kvd.core.ram.store import RamStore
from kvd.core.requests.sessions import Call
from kvd.core.tier import Tier
from kvd.daemon.directory import CELLS, CLIENTS, HEADERS
from kvd.daemon.estimating import START_INTERVAL_S, EstimatorProcess
from kvd.daemon.group_files import load_entries, save_entries
from kvd.daemon.liveness import Liveness
from kvd.errors import KvdError
from kvd.host.notify import notify, watchdog_interval_s
from kvd.protocol import Envelope, Error, ProtocolError
from kvd.settings import Settings
from kvd.sizes import format_size
from shm.headers import PAGE_BYTES
from shm.locks import FileLock
from shm.segments import Segment
from shm.table import FileArea, HeaderTable

log = logging.getLogger(__name__)

_MORE = int(zmq.SNDMORE)
_TICK_S = 0.1
_TIDY_S = 10.0
_FIRST_RECORDS = 4096
_QUEUED_MESSAGES = 4 * protocol.MAX_IN_FLIGHT  # for each peer and direction
_MAX_FRAME_BYTES = 4 * protocol.MAX_REQUEST_BYTES  # above this, ZMQ hangs up before it can be told why


class Server:
    def __init__(
        self,
        settings: Settings,
        segments: list[Segment],
        lock: FileLock,
        wake: Callable[[], None],
        stack: contextlib.ExitStack,
    ) -> None:
        self._directory, self._segments, self._lock, self._wake = settings.directory.absolute(), segments, lock, wake
        self._started_s = time.monotonic()
        self._entrances = [protocol.socket_path(self._directory), self._directory / CLIENTS]
        self._entrances += [segment.path for segment in segments]
        self._liveness = Liveness(self._directory)
        self._machine = self._recover(self._open_tiers(settings, stack), settings)
        self._background = stack.enter_context(ThreadPoolExecutor(1, "kvd-verify"))
        self._admin = Admin(self._machine, self._in_background, settings.max_age_s)
        self._estimates, self._estimator = settings.estimate, EstimatorProcess(self._directory)
        stack.callback(self._estimator.close)
        self._state_lock = threading.Lock()  # the metrics' thread reads the state between two requests
        self._observe: Callable[[str, float], None] | None = None
        if settings.metrics_port is not None:
            from kvd.daemon.metrics import serve_metrics

            self._observe = stack.enter_context(serve_metrics(settings, self._snapshot))
        self._frame = bytearray()
        self._socket = self._bind(stack)

    def _open_tiers(self, settings: Settings, stack: contextlib.ExitStack) -> list[Tier]:
        if not settings.disks and not settings.remote:
            return []
        from kvd.tiers import open_tiers

        tiers = open_tiers(settings, self._wake)
        for tier in tiers:
            stack.callback(tier.close)
        return tiers

    def _recover(self, tiers: list[Tier], settings: Settings) -> Machine:
        directory, segments = self._directory, self._segments
        table = HeaderTable(FileArea(directory / HEADERS), FileArea(directory / CELLS))
        table.ensure(_FIRST_RECORDS, _FIRST_RECORDS)
        memory = [segment.memory for segment in segments]
        store = RamStore(table, [segment.size_bytes // PAGE_BYTES for segment in segments], memory)
        save = functools.partial(save_entries, directory)
        namespaces = Namespaces(store, load_entries(directory), save, tiers, settings.presets)
        reservations = recover(store, [segment.kept_bytes // PAGE_BYTES for segment in segments])
        if damaged := store.counters["damaged_headers"]:
            log.warning("dropped %d objects whose headers were damaged", damaged)
        infos = [protocol.SegmentInfo(segment.path.name, segment.size_bytes, segment.node) for segment in segments]
        machine = Machine(store, namespaces, infos, np.random.default_rng(), tiers, settings.lease_timeout_s)
        machine.inherit(reservations, self._liveness.adopt())
        return machine

    def _bind(self, stack: contextlib.ExitStack) -> zmq.Socket[bytes]:
        path = protocol.socket_path(self._directory)
        socket = stack.enter_context(stack.enter_context(zmq.Context()).socket(zmq.ROUTER))
        socket.linger, socket.maxmsgsize = 0, _MAX_FRAME_BYTES
        socket.sndhwm = socket.rcvhwm = _QUEUED_MESSAGES
        try:
            socket.bind(protocol.endpoint(self._directory))
        except zmq.ZMQError as error:
            raise KvdError(f"cannot listen on {path}: {error.strerror}") from None
        path.chmod(0o660)
        stack.callback(self._remove_socket)
        return socket

    def _remove_socket(self) -> None:
        if self._lock.in_place:  # otherwise the path may be another daemon's by now
            protocol.socket_path(self._directory).unlink(missing_ok=True)

    def _in_background(self, work: Callable[[], list[bool]]) -> Future[list[bool]]:
        future = self._background.submit(work)
        future.add_done_callback(lambda _: self._wake())
        return future

    def _status(self) -> protocol.Status:
        locked_bytes = sum(segment.locked_bytes for segment in self._segments)
        uptime_s = time.monotonic() - self._started_s
        status = self._admin.status(_version(), os.getpid(), uptime_s, locked_bytes, self._segments[0].huge_pages)
        status.counters |= self._machine.traffic.counters
        status.estimate = self._estimator.latest
        return status

    def _snapshot(self) -> tuple[protocol.Status, list[protocol.NamespaceInfo]]:
        with self._state_lock:
            return self._status(), self._admin.namespaces()

    def run(self, wake_fd: int, stopping: threading.Event) -> None:
        self._machine.send = self._send
        poller = zmq.Poller()
        poller.register(self._socket, zmq.POLLIN)
        poller.register(wake_fd, zmq.POLLIN)
        store = self._machine.store
        size = format_size(store.capacity_pages * PAGE_BYTES)
        summary = f"serving {size} of RAM in {self._directory}, with {len(store.catalog)} objects recovered"
        log.info("%s", summary)
        notify(f"READY=1\nSTATUS=serving {size} of RAM")
        chores = [_Every(_TICK_S, self._check_clients), _Every(_TIDY_S, self._tidy)]
        if self._estimates:
            chores.append(_Every(START_INTERVAL_S, self._keep_estimating))
        if interval_s := watchdog_interval_s():
            chores.append(_Every(interval_s, lambda: notify("WATCHDOG=1")))
        while not stopping.is_set():
            ready = dict(poller.poll(int(1000 * min(self._machine.idle_s, interval_s or _TICK_S))))
            with self._state_lock:
                if wake_fd in ready:
                    os.eventfd_read(wake_fd)
                if store.growing:
                    for index, segment in enumerate(self._segments):
                        store.extend(index, segment.reserved_bytes // PAGE_BYTES)
                if self._socket in ready:
                    self._receive()
                    self._send()
                now_s = time.monotonic()
                for chore in chores:
                    chore.run_if_due(now_s)
                self._machine.advance(now_s)
                self._admin.advance(now_s)
                self._send()
        notify("STOPPING=1")
        store.save_hints(everything=True)

    def _check_clients(self) -> None:
        if not (self._lock.in_place and all(path.exists() for path in self._entrances)):
            raise KvdError(f"{self._directory} or a file in it was removed, so no client can attach; start kvd again")
        for client in self._liveness.departed():
            self._machine.counters["departed_clients"] += 1
            self._machine.client_gone(client)

    def _keep_estimating(self) -> None:
        if self._machine.counters["lookups"]:
            self._estimator.keep_running()

    def _tidy(self) -> None:
        self._liveness.adopt()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc keeps what recovery and ranking used
            trim(0)

    def _next_message(self) -> list[zmq.Frame]:
        frames = [self._socket.recv(copy=False)]
        while frames[-1].more:  # `recv_multipart` asks the socket instead, which takes several times as long
            frames.append(self._socket.recv(copy=False))
        return frames

    def _receive(self) -> None:
        route, frame, *more = self._next_message()
        machine, now_s = self._machine, time.monotonic()
        try:
            envelope, request = protocol.decode_request(frame.buffer)
            if more:
                raise ProtocolError(Error("malformed", "a request is one frame"), envelope)
            if isinstance(request, protocol.Hello) and not self._liveness.watch(request.team, envelope.client):
                path = protocol.client_lock_path(self._directory, request.team, envelope.client)
                raise ProtocolError(Error("failed", f"kvd sees no lock on {path}"), envelope)
        except ProtocolError as error:
            machine.counters["refused_requests"] += 1
            call = Call(route.bytes, error.envelope.client, error.envelope.request, "refused", now_s)
            machine.outbox.append((call, error.error))
            return
        call = Call(route.bytes, envelope.client, envelope.request, type(request).__name__, now_s)
        if isinstance(request, protocol.EngineRequest):
            machine.handle(call, envelope.epoch, request)
        elif isinstance(request, protocol.GetStatus):
            machine.outbox.append((call, self._status()))
        elif isinstance(request, protocol.ReadTraffic):
            machine.outbox.append((call, machine.traffic.read(request.cursor)))
        else:
            self._admin.handle(call, request)

    def _send(self) -> None:
        machine = self._machine
        for call, reply in machine.outbox:
            envelope = Envelope(machine.epoch, call.client, call.request)
            try:
                protocol.encode_into(self._frame, envelope, reply)
            except (ValueError, TypeError, OverflowError) as error:  # One reply is never worth the daemon.
                log.error("cannot encode the reply to %s: %a", call.kind, str(error))
                protocol.encode_into(self._frame, envelope, Error("failed", "kvd cannot encode its reply; see its log"))
            # A ROUTER never blocks: it drops what a peer that does not read has no room for.
            self._socket.send(call.route, _MORE)
            self._socket.send(self._frame)
            if self._observe and not isinstance(reply, protocol.Forget):
                self._observe(call.kind, time.monotonic() - call.began_s)
        machine.outbox.clear()


class _Every:
    def __init__(self, interval_s: float, action: Callable[[], object]) -> None:
        self._interval_s, self._action, self._due_s = interval_s, action, 0.0

    def run_if_due(self, now_s: float) -> None:
        if now_s >= self._due_s:
            self._due_s = now_s + self._interval_s
            self._action()


@functools.cache
def _version() -> str:
    try:
        return importlib.metadata.version("kvd-inferd")
    except importlib.metadata.PackageNotFoundError:
        return "unknown"

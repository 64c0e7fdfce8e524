"""Tensor parallelism: starts the ranks, and carries commands from rank 0 to the others.

Tensors travel through torch.distributed. Commands take a socket of their own, whose closing tells each side at once
that the other has died, even while it waits in a collective.
"""

import hmac
import os
import secrets
import select
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NoReturn

import msgspec
import torch
import torch.distributed as dist

from inferd.config import EngineConfig
from inferd.engine.commands import Command, Decode, Done, Exit, Masks, Prefill
from inferd.engine.execution.collectives import JOIN_TIMEOUT, join_group, leave_group
from inferd.engine.execution.place import Place, choose_device
from inferd.engine.execution.worker import Worker
from inferd.engine.lifeline import fail, set_up_process
from inferd.errors import StartupError
from inferd.models.loading import open_model

_SILENCE_S = 5
"""A machine that answers no keep-alive probe for this long is dead."""
_TOKEN_BYTES = 32


def leader_place(config: EngineConfig) -> Place:
    size = config.tensor_parallel_size
    if not dist.is_torchelastic_launched():
        return Place(0, size, 0, size)
    place = Place.from_environment()
    if place.size != size:
        raise StartupError(f"torchrun started {place.size} ranks, but --tensor-parallel-size is {size}")
    return place


class Followers:
    """Rank 0's side. `on_death` is called from another thread, with the cause, if a rank ends before `close`."""

    def __init__(
        self, config: EngineConfig, place: Place, device: torch.device, on_death: Callable[[str], None]
    ) -> None:
        self._links: list[Connection] = []
        self._children: list[subprocess.Popen] = []
        self._closing = threading.Event()
        if place.size == 1:
            return
        if dist.is_torchelastic_launched():
            self._store = _join_store()
            host = _own_address(os.environ["MASTER_ADDR"])
        else:
            host = "127.0.0.1"
            self._store = self._start_children(config, place, host)
        threading.Thread(target=self._watch, args=(on_death,), daemon=True).start()
        self._accept(host, place.size - 1)
        join_group(self._store, place, device)

    @property
    def bells(self) -> list[int]:
        """Descriptors of which one is readable when `poll` has an answer."""
        return [link.fileno() for link in self._links]

    def send(self, command: Command) -> None:
        if self._links:
            message = msgspec.msgpack.encode(command)
            for link in self._links:
                link.send_bytes(message)

    def poll(self) -> list[Done]:
        answers = []
        while self._links and (ready := select.select(self._links, [], [], 0)[0]):
            answers += [msgspec.msgpack.decode(link.recv_bytes(), type=Done) for link in ready]
        return answers

    def close(self) -> None:
        self._closing.set()
        self.send(Exit())
        for child in self._children:
            child.wait()
        if self._links:
            leave_group()

    def _start_children(self, config: EngineConfig, place: Place, host: str) -> dist.Store:
        listener = socket.create_server((host, 0))
        port = listener.getsockname()[1]
        store = dist.TCPStore(host, port, place.size, True, JOIN_TIMEOUT, False, master_listen_fd=listener.detach())
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo")
        for rank in range(1, place.size):
            where = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": place.size, "LOCAL_WORLD_SIZE": place.size}
            where_text = {name: str(value) for name, value in where.items()}
            environment = os.environ | where_text | {"MASTER_ADDR": host, "MASTER_PORT": str(port)}
            command = [sys.executable, "-P", "-m", "inferd.engine", msgspec.json.encode(config).decode()]
            self._children.append(subprocess.Popen(command, env=environment, stdin=subprocess.PIPE))
        return _of_this_attempt(store)

    def _accept(self, host: str, count: int) -> None:
        token = secrets.token_hex(_TOKEN_BYTES // 2)
        with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
            self._store.set("leader", f"{host} {listener.getsockname()[1]} {token}")
            while len(self._links) < count:
                peer, _ = listener.accept()
                with peer:
                    spoke = select.select([peer], [], [], _SILENCE_S)[0]
                    if spoke and hmac.compare_digest(peer.recv(_TOKEN_BYTES), token.encode()):
                        self._links.append(_link(peer))

    def _watch(self, on_death: Callable[[str], None]) -> None:
        while not self._closing.wait(0.1):
            if _hung_up(self._links, 0) or any(child.poll() is not None for child in self._children):
                if not self._closing.is_set():
                    on_death(self._cause())
                return

    def _cause(self) -> str:
        try:
            if self._store.check(["failure"]):
                return self._store.get("failure").decode()
        except dist.DistError:
            pass  # The store went down with the rank's machine.
        return "a tensor-parallel rank has died"


def follow_under_torchrun(config: EngineConfig) -> NoReturn:
    """Runs a rank other than 0, which the environment describes, until rank 0 ends."""
    set_up_process(quiet=True)
    place, store = Place.from_environment(), _join_store()
    try:
        host, port, token = store.get("leader").split()
        with socket.create_connection((host.decode(), int(port))) as leader:
            leader.sendall(token)
            link = _link(leader)
        done = threading.Event()
        threading.Thread(target=_watch_leader, args=(link, done), daemon=True).start()
        device = choose_device(config, place)
        source = open_model(config, device.type)
        join_group(store, place, device)
        worker = Worker(config, source, place, device)
        _obey(link, worker)
        done.set()
        worker.close()
    except StartupError as error:
        store.set("failure", f"rank {place.rank}: {error}")
        os._exit(1)
    except Exception as error:
        fail(f"rank {place.rank} failed: {error}", unexpected=True)
    os._exit(0)  # An orderly shutdown of the process group would wait for the other ranks.


def _obey(link: Connection, worker: Worker) -> None:
    decoder = msgspec.msgpack.Decoder(Command)
    while True:
        if select.select([link], [], [], 2e-4 if worker.offload and worker.offload.under_way else None)[0]:
            match command := decoder.decode(link.recv_bytes()):
                case Exit():
                    return
                case Decode(awaits_masks=True):
                    worker.launch_without_masks(command)
                case Prefill() | Decode():
                    worker.launch(command)
                case Masks():
                    worker.launch_masks(command)
                case _:
                    worker.transfer(command)
        for done in worker.poll():
            link.send_bytes(msgspec.msgpack.encode(done))


def _watch_leader(link: Connection, done: threading.Event) -> None:
    _hung_up([link], None)
    time.sleep(0.2)  # Its last command may have been to exit.
    if not done.is_set():
        fail("rank 0 has ended")


def _hung_up(links: list[Connection], timeout_ms: int | None) -> bool:
    poller = select.poll()
    for link in links:
        poller.register(link, select.POLLRDHUP)
    return bool(poller.poll(timeout_ms))


def _link(peer: socket.socket) -> Connection:
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {socket.TCP_NODELAY: 1, socket.TCP_KEEPIDLE: 1, socket.TCP_KEEPINTVL: 1, socket.TCP_KEEPCNT: _SILENCE_S}
    for option, value in options.items():
        peer.setsockopt(socket.IPPROTO_TCP, option, value)
    return Connection(peer.detach())


def _own_address(peer_host: str) -> str:
    """The address of the interface that leads to a host. Connecting a datagram socket sends nothing."""
    family, kind, _, _, address = socket.getaddrinfo(peer_host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return probe.getsockname()[0]


def _join_store() -> dist.Store:
    store, _, _ = next(dist.rendezvous("env://", timeout=JOIN_TIMEOUT))
    return _of_this_attempt(store)


def _of_this_attempt(store: dist.Store) -> dist.Store:
    """torchrun's store outlives the ranks that it restarts."""
    return dist.PrefixStore(f"inferd/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)

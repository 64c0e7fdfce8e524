"""The lookup and lease of a 131,072-token prompt in a full index, beside a bare ZeroMQ round trip."""

import itertools
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import zmq

from kvd.bench.copies import chain_items, start_daemon, wait_ready
from kvd.bench.shapes import BLOCK_TOKENS
from kvd.client import KEY_BYTES, Client, Group, KvdError

BLOCKS = 131072 // BLOCK_TOKENS
_SNAPSHOT_BLOCKS = 8192 // BLOCK_TOKENS
_OBJECT_BYTES = 4096
_SAMPLES = 200
_ECHO_SERVER = """
import sys, zmq
socket = zmq.Context().socket(zmq.ROUTER)
socket.bind(sys.argv[1])
socket.rcvtimeo = 60_000
while True:
    socket.send_multipart(socket.recv_multipart())
"""


@dataclass(frozen=True)
class LookupResult:
    """Medians."""

    objects: int
    lookup_s: float
    echo_s: float


@contextmanager
def echo_timer(directory: Path) -> Iterator[Callable[[], float]]:
    """Gives a function that times round trips of a few bytes to another process, back to back."""
    endpoint = f"ipc://{directory}/echo.sock"
    with (
        subprocess.Popen([sys.executable, "-c", _ECHO_SERVER, endpoint]) as server,
        zmq.Context() as context,
        context.socket(zmq.DEALER) as socket,
    ):
        socket.linger = 0
        socket.connect(endpoint)

        def round_trip_s() -> float:
            start_s = time.perf_counter()
            socket.send(b"echo")
            socket.recv()
            return time.perf_counter() - start_s

        try:
            yield lambda: statistics.median(round_trip_s() for _ in range(9))
        finally:
            server.kill()


def _fill(client: Client, objects: int) -> tuple[list[bytes], int]:
    """Stores chains as a hybrid model would. Returns them, and the number of objects."""
    keys = random.Random(0)
    pages = [(block, 0) for block in range(BLOCKS)]
    chains, held = [], 0
    while held < objects:
        root, chain = keys.randbytes(KEY_BYTES), keys.randbytes(KEY_BYTES * BLOCKS)
        items = chain_items("kv", root, chain, pages)
        items += chain_items("state", root, chain, pages[_SNAPSHOT_BLOCKS - 1 :: _SNAPSHOT_BLOCKS])
        if client.store(items).result() != len(items):
            raise KvdError(f"the benchmark's daemon took only about {held} of {objects} objects")
        chains.append(chain)
        held += len(items)
    return chains, held


def measure_lookups(objects: int) -> LookupResult:
    page = np.zeros((1, 4, _OBJECT_BYTES // 4), np.uint8)
    groups = [Group("kv", "paged", [page]), Group("state", "state", [page])]
    size_bytes = (objects + 4 * BLOCKS) * _OBJECT_BYTES * 9 // 8
    with start_daemon(size_bytes, "--objects") as daemon, Client(daemon.directory, "bench", groups) as client:
        wait_ready(client)
        chains, held = _fill(client, objects)
        samples = []
        with echo_timer(daemon.directory) as echo_s:
            # Another chain each time, so that the index is not in the processor's cache.
            for chain in itertools.islice(itertools.cycle(chains), _SAMPLES):
                start_s = time.perf_counter()
                match = client.lookup(chain).result()
                lookup_s = time.perf_counter() - start_s
                match.release()
                if match.positions[-1:] != [BLOCKS]:
                    raise KvdError("the benchmark's daemon lost a chain")
                client.lookup(chain[:KEY_BYTES]).result().release()  # Keeps the release out of the echo's time.
                samples.append((lookup_s, echo_s()))
    return LookupResult(held, *(statistics.median(column) for column in zip(*samples, strict=True)))

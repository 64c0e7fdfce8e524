"""The disk and remote tiers, through a real daemon and the client library, each beside its ceiling in the same run.

    python -m benchmarks.lower_tiers disk FOLDER     # against plain direct I/O in that folder
    python -m benchmarks.lower_tiers remote          # against the bare client; starts a server on loopback

The prompt has Qwen3.5-27B's cache shape, filled with normal bfloat16 values. Figures are medians over the rounds.
"""

import contextlib
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click
import numpy as np

from kvd import protocol
from kvd.admin import Admin
from kvd.bench.copies import chain_items, wait_ready
from kvd.bench.shapes import BLOCK_TOKENS, SHAPES
from kvd.client import KEY_BYTES, Client, chain_keys, root_key
from kvd.client.groups import Layout
from kvd.client.transfers.loads import WINDOWS_IN_FLIGHT
from kvd.tiers.allocator import reuse_large_buffers
from shm.checksum import object_checksums
from shm.headers import PAGE_BYTES
from tests.support.daemon.tier_driver import bfloat16_bytes
from tests.support.daemon.valkey_servers import Server
from tests.support.daemon.wire import DaemonProcess, SocketSpeaker, chain, object_key

MODEL = "Qwen3.5-27B"
PIECE_BYTES = 4 << 20
THREADS = 8


class Workload:
    """One prompt in an engine's memory, and a daemon whose RAM can hold it."""

    def __init__(self, stack: contextlib.ExitStack, tokens: int, *flags: str) -> None:
        self._tokens, self._round = tokens, 0
        spans = {shape.name: shape.blocks(tokens // BLOCK_TOKENS) for shape in SHAPES[MODEL]}
        self._slots = {name: [(block, slot) for slot, block in enumerate(span)] for name, span in spans.items()}
        groups = [shape.group(_filled, len(spans[shape.name])) for shape in SHAPES[MODEL]]
        self.size_bytes = sum(array.size for group in groups for array in group.arrays)
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")), "kvd")
        stack.enter_context(DaemonProcess(directory, *flags, "--numa", "off", ram=self.size_bytes * 5 // 4))
        self._admin = stack.enter_context(Admin(directory))
        self._client = stack.enter_context(Client(directory, "bench", groups))
        wait_ready(self._client)
        specs = [Layout(index, group, "bench").spec for index, group in enumerate(groups)]
        self._speaker = stack.enter_context(contextlib.closing(SocketSpeaker(directory, specs, "bench")))
        self._window_bytes = self._speaker.hello().window_bytes
        self.pool = self._speaker.memory[0]

    def write(self) -> float:
        """From the engine's memory until the tier has made it durable."""
        self._admin.ask(protocol.Evict(), protocol.Evicted)
        self._round += 1
        root = root_key(round=self._round)
        self._chain = chain_keys(root, range(self._tokens))
        items = [item for name, pairs in self._slots.items() for item in chain_items(name, root, self._chain, pairs)]
        start_s = time.perf_counter()
        # A few blocks at a time, as a prefill makes them.
        futures = [self._client.store(items[at : at + 8]) for at in range(0, len(items), 8)]
        stored = sum(future.result() for future in futures)
        self._admin.ask(protocol.Flush(), protocol.Ok)
        if stored != len(items):
            raise click.ClickException(f"only {stored} of {len(items)} objects were stored")
        return time.perf_counter() - start_s

    def write_behind(self) -> float:
        """From kvd's RAM, verified, until durable. The objects are committed all at once."""
        self._admin.ask(protocol.Evict(), protocol.Evicted)
        speaker, commits = self._speaker, []
        keys = chain("behind", self._tokens // BLOCK_TOKENS)
        for index, spec in enumerate(speaker.groups):
            request, reserved = speaker.reserve(keys, [block for block, _ in self._slots[spec.name]], index)
            sums = b""
            for block, generation, extents in reserved:
                pieces = [self.pool[offset : offset + size] for _, offset, size in extents]
                for piece in pieces:
                    piece[:] = bfloat16_bytes(block, len(piece)).data
                key = object_key("bench", spec, keys[block])
                sums += object_checksums(key, generation, spec.parts, pieces).tobytes()
            commits.append(protocol.Commit(request, 0, sums))
        start_s = time.perf_counter()
        stored = sum(speaker.ask(commit).visible for commit in commits)
        self._admin.ask(protocol.Flush(), protocol.Ok)
        if stored != sum(map(len, self._slots.values())):
            raise click.ClickException(f"only {stored} objects were committed")
        return time.perf_counter() - start_s

    def promote(self) -> float:
        """Into kvd's RAM, verified, asked for as the client asks. From there a GPU copies without the CPU."""
        self._admin.ask(protocol.Evict(ram_only=True), protocol.Evicted)
        speaker, asked, arrived = self._speaker, deque[int](), 0
        fetches = list(self._fetches())
        start_s = time.perf_counter()
        while fetches or asked:
            while fetches and len(asked) < WINDOWS_IN_FLIGHT:
                asked.append(speaker.send(fetches.pop(0)))
            envelope, reply = speaker.receive()
            if isinstance(reply, protocol.Fetched):
                asked.remove(envelope.request)
                arrived += len(reply.leased.indices) // 4
                speaker.send(protocol.Release([envelope.request]))
        if arrived != sum(map(len, self._slots.values())):
            raise click.ClickException(f"only {arrived} objects were promoted")
        return time.perf_counter() - start_s

    def load(self) -> float:
        """The lookup, and on into the engine's memory, which here costs a validating copy on the CPU."""
        self._admin.ask(protocol.Evict(ram_only=True), protocol.Evicted)
        start_s = time.perf_counter()
        if failed := self._client.load(self._client.lookup(self._chain).result(), self._slots).future.result():
            raise click.ClickException(f"{len(failed)} objects did not come back")
        return time.perf_counter() - start_s

    def _fetches(self) -> Iterator[protocol.Fetch]:
        for index, spec in sorted(enumerate(self._speaker.groups), key=lambda pair: -pair[1].object_bytes):
            keys = [self._chain[block * KEY_BYTES :][:KEY_BYTES] for block, _ in self._slots[spec.name]]
            step = max(1, self._window_bytes // spec.object_bytes)
            for start in range(0, len(keys), step):
                yield protocol.Fetch(index, b"".join(keys[start : start + step]))


def _filled(shape: tuple[int, ...]) -> np.ndarray:
    return bfloat16_bytes(0, int(np.prod(shape))).reshape(shape)


def _timed(work: Callable[[], Any]) -> float:
    start_s = time.perf_counter()
    work()
    return time.perf_counter() - start_s


def _bare_seconds(url: str) -> float:
    """Fetches the very values that kvd stored, on one thread or four, and does not decompress, check or keep them."""
    import valkey  # The disk benchmark runs without it.

    client: Any = valkey.Valkey.from_url(url)
    names = list(client.scan_iter(count=10_000))

    def get(share: list[bytes]) -> None:
        for start in range(0, len(share), 2):
            pipeline = client.pipeline(transaction=False)
            for name in share[start : start + 2]:
                pipeline.get(name)
            pipeline.execute()

    with ThreadPoolExecutor(4) as threads:
        shares = [names[first::4] for first in range(4)]
        return min(_timed(lambda: get(names)), _timed(lambda: list(threads.map(get, shares))))


def _report(
    size_bytes: int, rounds: int, steps: dict[str, Callable[[], float]], ceilings: dict[str, list[str]]
) -> None:
    """Runs the steps in turn, once to warm up and then `rounds` times. Shares are taken within each round."""
    seconds = defaultdict(list)
    for number in range(rounds + 1):
        for name, step in steps.items():
            elapsed_s = step()
            if number:
                seconds[name].append(elapsed_s)
    click.echo(f"{size_bytes / 1e6:.0f} MB, {os.cpu_count()} cores\n{'':36}  GB/s  of each ceiling (least to most)")
    for name, samples in seconds.items():
        line = f"{name:36}{size_bytes / statistics.median(samples) / 1e9:6.2f}"
        for ceiling in ceilings.get(name, []):
            shares = np.array(seconds[ceiling]) / samples
            line += f"  {np.median(shares):.0%} ({shares.min():.0%} to {shares.max():.0%})"
        click.echo(line)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--tokens", default=16384, show_default=True)
@click.option("--rounds", default=7, show_default=True)
@click.option("--compression", type=click.Choice(["none", "zstd"]), default="none", show_default=True)
def disk(folder: Path, tokens: int, rounds: int, compression: str) -> None:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder)))
        flags = ["--disk", str(folder / "kvd"), "--disk-size", str(shutil.disk_usage(folder).free // 2)]
        workload = Workload(stack, tokens, *flags, "--compression", compression)
        # The pool's own pages, since a drive's speed depends on how scattered the memory is. What this overwrites
        # is evicted before the next store.
        memory = workload.pool[: workload.size_bytes // PAGE_BYTES * PAGE_BYTES]
        descriptor = os.open(folder / "plain", os.O_RDWR | os.O_CREAT | os.O_DIRECT)
        stack.callback(os.close, descriptor)
        os.posix_fallocate(descriptor, 0, len(memory))
        threads = stack.enter_context(ThreadPoolExecutor(THREADS))

        def plain(call: Callable[..., int]) -> None:
            starts = range(0, len(memory), PIECE_BYTES)
            list(threads.map(lambda start: call(descriptor, [memory[start : start + PIECE_BYTES]], start), starts))
            os.fdatasync(descriptor)

        def read_and_checksum(descriptor: int, buffers: list[memoryview], start: int) -> int:
            size_bytes = os.preadv(descriptor, buffers, start)
            object_checksums(bytes(KEY_BYTES), 1, 1, buffers)
            return size_bytes

        checked = "the same, each checksummed"
        write, read = f"plain direct writes, {THREADS} threads", f"plain direct reads, {THREADS} threads"
        steps = {
            write: lambda: _timed(lambda: plain(os.pwritev)),
            read: lambda: _timed(lambda: plain(os.preadv)),
            checked: lambda: _timed(lambda: plain(read_and_checksum)),
            "RAM to disk": workload.write_behind,
            "engine to disk (CPU copy)": workload.write,
            "disk to RAM": workload.promote,
            "disk to engine (CPU copy)": workload.load,
        }
        ceilings = {name: [read, checked] if name.startswith("disk") else [write] for name in steps if " to " in name}
        _report(workload.size_bytes, rounds, steps, ceilings)


@main.command()
@click.option("--tokens", default=16384, show_default=True)
@click.option("--rounds", default=7, show_default=True)
@click.option("--compression", type=click.Choice(["none", "zstd"]), default="zstd", show_default=True)
def remote(tokens: int, rounds: int, compression: str) -> None:
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(
            contextlib.closing(Server(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        )
        workload = Workload(stack, tokens, "--remote", server.url, "--remote-compression", compression)
        spawn = multiprocessing.get_context("spawn")
        plain = stack.enter_context(ProcessPoolExecutor(1, spawn))
        tuned = stack.enter_context(ProcessPoolExecutor(1, spawn, reuse_large_buffers))

        def write() -> float:
            server.client.flushall()
            return workload.write()

        bare = ["bare client", "bare client, kvd's malloc"]
        steps = {
            "store and flush": write,
            bare[0]: lambda: plain.submit(_bare_seconds, server.url).result(),
            bare[1]: lambda: tuned.submit(_bare_seconds, server.url).result(),
            "remote to RAM": workload.promote,
            "remote to engine (CPU copy)": workload.load,
        }
        _report(
            workload.size_bytes, rounds, steps, dict.fromkeys(["remote to RAM", "remote to engine (CPU copy)"], bare)
        )
        click.echo(f"Rates count the bytes before compression ({compression}).")


if __name__ == "__main__":
    main()

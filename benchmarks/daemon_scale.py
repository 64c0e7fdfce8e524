"""The daemon at 100,000 and 1,000,000 objects: memory, lookups, stores into a full pool, clients and the restart.

Run as `python -m benchmarks.daemon_scale`. It speaks the protocol directly and copies no payload, so it measures the
daemon alone. Each object takes 4 KiB of shared memory.
"""

import argparse
import random
import re
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from kvd import protocol
from kvd.bench.lookups import echo_timer
from tests.support.daemon.wire import DaemonProcess, SocketSpeaker, reserve_request

BLOCKS = 2048
GROUPS = [protocol.GroupSpec("kv", "paged", 4096, 4), protocol.GroupSpec("state", "state", 4096, 16)]
_SNAPSHOTS = list(range(127, BLOCKS, 128))


def private_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * sum(map(int, re.findall(r"(?:RssAnon|VmSwap):\s+(\d+)", status)))


def cpu_s(pid: int) -> float:
    """Of the control thread, which is what a busy machine does not inflate."""
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


def store_chain(speaker: SocketSpeaker, seed: int) -> bytes:
    chain = random.Random(seed).randbytes(16 * BLOCKS)
    keys = [chain[start : start + 16] for start in range(0, len(chain), 16)]
    for group, blocks in enumerate([list(range(BLOCKS)), _SNAPSHOTS]):
        speaker.ask(reserve_request(group, keys, blocks))
        commit = protocol.Commit(speaker.last_request, 0, bytes(8 * GROUPS[group].parts * len(blocks)))
        if speaker.ask(commit) != protocol.Committed(len(blocks)):
            raise RuntimeError("the daemon did not take a chain")
    return chain


def lookups(speaker: SocketSpeaker, chains: list[bytes], blocks: int, echo_s: Callable[[], float]) -> str:
    samples = []
    for sample in range(200):
        request = protocol.Lookup(chains[sample % len(chains)][: 16 * blocks])
        start_s = time.perf_counter()
        found = speaker.ask(request)
        lookup_s = time.perf_counter() - start_s
        if len(found.leased[0].indices) != 4 * blocks:
            raise RuntimeError("the daemon lost a chain")
        speaker.ask(protocol.Release([speaker.last_request]))
        speaker.ask(protocol.Ping())
        samples.append((lookup_s, echo_s()))
    lookup_s, round_trip_s = map(statistics.median, zip(*samples, strict=True))
    return f"{lookup_s * 1e6:.0f} us = {lookup_s / round_trip_s:.1f} x {round_trip_s * 1e6:.0f} us"


def measure(folder: Path, objects: int) -> dict[str, str]:
    count = -(-objects // (BLOCKS + len(_SNAPSHOTS)))
    objects = count * (BLOCKS + len(_SNAPSHOTS))
    rows = {"objects": str(objects)}
    with DaemonProcess(folder / "kvd", ram=objects * 4096) as daemon, echo_timer(folder) as echo_s:
        speaker, pid = SocketSpeaker(daemon.directory, GROUPS), daemon.process.pid
        empty_bytes, start_s = private_bytes(pid), cpu_s(pid)

        def memory() -> str:
            return f"{private_bytes(pid) / objects:.0f} ({(private_bytes(pid) - empty_bytes) / objects:.0f})"

        chains = [store_chain(speaker, seed) for seed in range(count)]
        rows["CPU to store an object"] = f"{(cpu_s(pid) - start_s) / objects * 1e6:.1f} us"
        for blocks in (2 * BLOCKS // 16, BLOCKS):
            rows[f"lookup and lease of {blocks * 64} tokens"] = lookups(speaker, chains, blocks, echo_s)
        crowd = []
        for clients in (10, 100):
            before_bytes, added = private_bytes(pid), clients - len(crowd)
            crowd += [SocketSpeaker(daemon.directory, GROUPS) for _ in range(added)]
            rows[f"private bytes a client, up to {clients}"] = f"{(private_bytes(pid) - before_bytes) / added:.0f}"
            rows[f"the same lookup beside {clients} clients"] = lookups(speaker, chains, BLOCKS, echo_s)
        for other in crowd:
            other.close()
        rows["private bytes an object (beyond an empty daemon)"] = memory()

        start_s = cpu_s(pid)
        for seed in range(count, count + count // 4):
            store_chain(speaker, seed)
        rows["CPU to store an object, evicting"] = f"{(cpu_s(pid) - start_s) / (count // 4 * BLOCKS) * 1e6:.1f} us"
        rows["private bytes an object, after evicting"] = memory()

        held = daemon.status().tiers[0].objects
        start_s = time.perf_counter()
        daemon.kill()
        daemon.start()
        pid = daemon.process.pid
        rows["from kill -9 to serving (its CPU time)"] = f"{time.perf_counter() - start_s:.2f} s ({cpu_s(pid):.2f} s)"
        rows["objects lost"] = str(held - daemon.status().tiers[0].objects)
        rows["private bytes an object, after the restart"] = memory()
        speaker.close()
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("objects", type=int, nargs="*", default=[100_000, 1_000_000])
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    columns = []
    for objects in parser.parse_args().objects:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            columns.append(measure(Path(folder), objects))
    for name in columns[0]:
        print(f"{name:52}" + "".join(f"{column[name]:28}" for column in columns))


if __name__ == "__main__":
    main()

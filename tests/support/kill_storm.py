"""Kills a real daemon and real clients at random moments, under load: python -m tests.support.kill_storm --kills 100

Each client process stores and loads in two namespaces. `churn` is far over its quota, so that space is reused all the
time. `kept` is never evicted, so every store into it that was acknowledged must be there at the end.
"""

import argparse
import itertools
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from kvd import protocol
from kvd.client import Client, Group, Item
from tests.support.wire import ROOT, DaemonProcess, chain, content, wait_until

BLOCKS = 4
_SLOT_BYTES = {"kept": 4096, "churn": 200_000 * 2}
_CHURN_CHAINS = 40


class Cache:
    def __init__(self, directory, namespace):
        self.size_bytes = _SLOT_BYTES[namespace]
        self.pages = np.zeros((BLOCKS, 2, self.size_bytes // 2), np.uint8)
        self.client = Client(directory, namespace, [Group("kv", "paged", [self.pages])])

    def _right(self, key):
        return np.resize(np.frombuffer(content(key, 4093), np.uint8), self.pages.shape[1:])

    def store(self, name):
        keys = chain(name, BLOCKS)
        self.pages[:] = [self._right(key) for key in keys]
        parents = [bytes(16), *keys]
        return self.client.store([Item("kv", n, key, parents[n], n) for n, key in enumerate(keys)]).result()

    def load(self, name):
        """How many blocks were accepted, and how many of those are wrong."""
        keys = chain(name, BLOCKS)
        match = self.client.lookup(b"".join(keys)).result()
        blocks = range(match.fork)
        failed = self.client.load(match, {"kv": [(block, block) for block in blocks]}).future.result()
        accepted = [block for block in blocks if ("kv", block) not in failed]
        return len(accepted), sum(not np.array_equal(self.pages[block], self._right(keys[block])) for block in accepted)


def work(directory, name):
    """Writes a line for each thing that it has seen happen."""
    rng, kept, churn = random.Random(name), Cache(directory, "kept"), Cache(directory, "churn")
    kept_s = 0.0
    for turn in itertools.count():
        churn.client.wait_attached(1)
        if time.monotonic() - kept_s > 0.05 and kept.store(f"{name}-{turn}") == BLOCKS:
            kept_s = time.monotonic()
            kept.client.lookup(chain(f"{name}-{turn}", 1)[0]).result()  # a lease that only death ends
            print("kept", f"{name}-{turn}", flush=True)
        churn.store(rng.randrange(_CHURN_CHAINS))
        print("loaded", *churn.load(rng.randrange(_CHURN_CHAINS)), flush=True)


@dataclass
class Outcome:
    daemon_kills: int = 0
    client_kills: int = 0
    accepted: int = 0
    wrong: int = 0
    committed: int = 0
    lost: int = 0
    lease_ends_s: list[float] = field(default_factory=list)


def storm(folder, kills, workers=3, seed=0):
    rng, outcome, names = random.Random(seed), Outcome(), itertools.count()

    def start_worker():
        log = folder / f"worker-{next(names)}"
        with log.open("w") as file, (folder / "errors").open("a") as errors:
            command = [sys.executable, "-m", __spec__.name, "--work", str(daemon.directory), log.name]
            return subprocess.Popen(command, cwd=ROOT, stdout=file, stderr=errors)

    def attached():
        assert all(process.poll() is None for process in running), (folder / "errors").read_text()
        assert daemon.process.poll() is None, daemon.log.read_text()
        return {client.pid for client in daemon.ask(protocol.ListClients()).clients if client.leases}

    with DaemonProcess(folder / "kvd", "--no-lock-memory", ram=(64 + 8 * kills) << 20) as daemon:
        running = [start_worker() for _ in range(workers)]
        try:
            wait_until(lambda: len(attached()) == workers, 200)
            assert daemon.ask(protocol.SetQuota("churn", 16 << 20)) == daemon.ask(protocol.Pin("kept")) == protocol.Ok()
            for kill in range(kills):
                wait_until(lambda: len(attached()) == workers, 200)
                time.sleep(rng.uniform(0.05, 0.6))
                if kill % 2:
                    daemon.kill()
                    outcome.daemon_kills += 1
                    if rng.random() < 0.15:  # and once more, while it starts or recovers
                        daemon.start(wait=False)
                        time.sleep(rng.uniform(0.2, 1.5))
                        daemon.kill()
                    daemon.start()
                    continue
                pid = rng.choice(sorted(attached()))
                victim = next(process for process in running if process.pid == pid)
                running.remove(victim)
                victim.kill()
                victim.wait()
                died_s = time.monotonic()
                wait_until(lambda pid=pid: pid not in attached())
                outcome.lease_ends_s.append(time.monotonic() - died_s)
                outcome.client_kills += 1
                running.append(start_worker())
        finally:
            for process in running:
                process.kill()
                process.wait()
        wait_until(lambda: (now := daemon.status()).leased_objects == now.reserved_objects == now.clients == 0)
        _settle_accounts(folder, daemon, outcome)
    return outcome


def _settle_accounts(folder, daemon, outcome):
    kept = Cache(daemon.directory, "kept")
    assert kept.client.wait_attached(60)
    lines = (line for log in folder.glob("worker-*") for line in log.read_text().split("\n")[:-1])
    for word, *rest in map(str.split, lines):
        accepted, wrong = kept.load(*rest) if word == "kept" else map(int, rest)
        outcome.accepted += accepted
        outcome.wrong += wrong
        if word == "kept":
            outcome.committed += BLOCKS
            outcome.lost += BLOCKS - accepted
    kept.client.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--work", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        work(*options.work)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        result = storm(Path(scratch), options.kills, seed=options.seed)
    print(f"kills: {result.daemon_kills} of the daemon, {result.client_kills} of clients")
    print(f"blocks accepted: {result.accepted}, wrong: {result.wrong}")
    print(f"objects committed and never evicted: {result.committed}, lost: {result.lost}")
    print(f"longest life of a dead client's leases: {max(result.lease_ends_s):.2f} s")
    sys.exit(bool(result.wrong or result.lost))

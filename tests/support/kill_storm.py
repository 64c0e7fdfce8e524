"""Kills a real daemon and real clients at random moments, under load: python -m tests.support.kill_storm --kills 1000

Each client process stores and loads in two namespaces. `churn` is far over its quota, so that space is reused and the
disk is read all the time. `kept` is never evicted, so every acknowledged store into it must be there at the end.

`churn` also has tenants, whose pages bear their number. Like an engine with a cache of its own, a client goes on
storing a tenant's chains until it is told to forget. One tenant is evicted around each kill, and once that has been
answered, no page of it may be in any file again.

The processes are forked from one that has imported everything, so that a kill costs little.
"""

import argparse
import itertools
import logging
import multiprocessing
import os
import queue
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from kvd import protocol
from kvd.admin import Admin
from kvd.client import NO_TENANT, Client, Group, Item, KvdError, tenant_label
from kvd.daemon import serve
from kvd.settings import Disk, Presets, Settings
from kvd.tenants import tenant_id
from shm.headers import PAGE_BYTES
from tests.support.daemon.wire import chain, content, wait_until

BLOCKS = 4
_SLOT_BYTES = {"kept": 4096, "churn": 100_000}
_CHURN_CHAINS, _TENANT_CHAINS = 40, 3
_MARK = int.from_bytes(b"a secret", "little")  # begins each page of a tenant, before the tenant's number
_PATIENCE_S = 600

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(
    ["kvd.daemon.server", "kvd.tiers.disk.tier", "kvd.client", "numpy.ma", "numpy.random", "tests.support.daemon.wire"]
)


def _label(tenant):
    return tenant_label(f"tenant {tenant}") if tenant else NO_TENANT


class Cache:
    """A chain has a name, and a tenant's number or 0."""

    def __init__(self, directory, namespace, on_forget=None):
        self.pages = np.zeros((BLOCKS, 2, _SLOT_BYTES[namespace] // 2), np.uint8)
        self.client = Client(directory, namespace, [Group("kv", "paged", [self.pages])], on_forget=on_forget)

    def _right(self, key, tenant):
        data = np.resize(np.frombuffer(content(key, 4093), np.uint8), self.pages[0].size)
        if tenant:
            words = data.view(np.uint64)
            words[:: PAGE_BYTES // 8], words[1 :: PAGE_BYTES // 8] = _MARK, tenant
        return data.reshape(self.pages.shape[1:])

    def store(self, name, tenant=0):
        keys = chain((name, tenant), BLOCKS)
        self.pages[:] = [self._right(key, tenant) for key in keys]
        items = [Item("kv", n, key, [bytes(16), *keys][n], n) for n, key in enumerate(keys)]
        return self.client.store(items, tenant=_label(tenant)).result()

    def load(self, name, tenant=0):
        """How many blocks were accepted, how many of those are wrong, and how many came from disk."""
        keys = chain((name, tenant), BLOCKS)
        match = self.client.lookup(b"".join(keys)).result()
        blocks = range(match.fork)
        failed = self.client.load(match, {"kv": [(block, block) for block in blocks]}).future.result()
        accepted = [block for block in blocks if ("kv", block) not in failed]
        wrong = sum(not np.array_equal(self.pages[block], self._right(keys[block], tenant)) for block in accepted)
        return len(accepted), wrong, sum(match.tiers["kv"][block] == protocol.DISK for block in accepted)


def _log_errors(folder):
    os.dup2(os.open(folder / "errors", os.O_WRONLY | os.O_APPEND | os.O_CREAT), sys.stderr.fileno())
    logging.basicConfig(level=logging.ERROR, stream=sys.stderr)


def _serve(folder, settings):
    _log_errors(folder)
    serve(settings)


def _work(folder, name, newest_tenant, resting):
    """Writes a line for each thing that it has seen happen."""
    _log_errors(folder)
    log, notices = (folder / name).open("w", buffering=1), queue.SimpleQueue()
    rng, kept, churn = random.Random(name), Cache(folder / "kvd", "kept"), Cache(folder / "kvd", "churn", notices.put)
    tenants, kept_for, lease, session = set(), 0, None, None
    for turn in itertools.count():
        time.sleep(0.003)
        while not notices.empty():
            notice = notices.get()
            tenants = {tenant for tenant in tenants if not notice.covers(_label(tenant))}
            notice.done()
        if not churn.client.wait_attached(0.1):
            continue
        if not lease or not lease.fork or session is not kept.client._attachment.session:
            session = kept.client._attachment.session
            lease = kept.client.lookup(chain(("anchor", 0), 1)[0]).result()  # Only death ends it.
        if resting.value:
            time.sleep(0.02)
            continue
        tenants.add(newest := newest_tenant.value)
        if kept_for != newest and kept.store(f"{name}-{turn}") == BLOCKS:
            kept_for = newest
            print("kept", f"{name}-{turn}", file=log)
        chains = [(rng.randrange(_CHURN_CHAINS), 0), (rng.randrange(_TENANT_CHAINS), rng.choice(sorted(tenants)))]
        churn.store(*rng.choice(chains))
        print("loaded", *churn.load(*rng.choice(chains)), file=log)


@dataclass
class Outcome:
    daemon_kills: int = 0
    client_kills: int = 0
    accepted: int = 0
    from_disk: int = 0
    wrong: int = 0
    committed: int = 0
    lost: int = 0
    evictions: int = 0
    interrupted_evictions: int = 0
    evicted_objects: int = 0
    seen_before_eviction: int = 0  # tenants whose pages the search of the files did find
    came_back: set[int] = field(default_factory=set)
    lease_ends_s: list[float] = field(default_factory=list)

    def __str__(self):
        return (
            f"kills: {self.daemon_kills} of the daemon, {self.client_kills} of clients\n"
            f"blocks accepted: {self.accepted} ({self.from_disk} from disk), wrong: {self.wrong}\n"
            f"objects committed and never evicted: {self.committed}, lost: {self.lost}\n"
            f"tenants evicted: {self.evictions} ({self.seen_before_eviction} seen in the files before, "
            f"{self.evicted_objects} objects, {self.interrupted_evictions} tries cut short), "
            f"came back: {len(self.came_back)}\n"
            f"longest life of a dead client's leases: {max(self.lease_ends_s, default=0):.2f} s"
        )


class Storm:
    def __init__(self, folder, disk_folder, kills, workers, seed):
        self.folder, self.worker_count, self.rng = folder, workers, random.Random(seed)
        kept_bytes = (kills + 8) * (workers + 1) * BLOCKS * PAGE_BYTES
        self.settings = Settings(
            directory=folder / "kvd",
            ram_bytes=(8 << 20) + kept_bytes,
            lock_memory=False,
            disks=(Disk(disk_folder, (12 << 20) + 2 * kept_bytes),),
            lease_timeout_s=_PATIENCE_S,
            disk_timeout_s=_PATIENCE_S,
            presets=Presets(pins=frozenset(["kept"]), quotas={"churn": 3 << 20}),
        )
        self.outcome, self.evicted, self.workers = Outcome(), set(), []
        self.newest_tenant, self._names = _processes.RawValue("q", 1), itertools.count()
        self.resting = _processes.RawValue("b", True)  # The clients leave the CPU to starts and searches.
        self._pool, self._buffer = None, np.empty(1 << 17, np.uint64)
        self.daemon = self._start(_serve, self.settings)

    def _start(self, target, *arguments):
        process = _processes.Process(target=target, args=(self.folder, *arguments))
        process.start()
        return process

    def ask(self, request, expected):
        """None while there is no daemon, or if it fails."""
        try:
            with Admin(self.settings.directory) as admin:
                return admin.ask(request, expected)
        except KvdError:
            return None

    def until(self, request, expected, condition=lambda reply: True):
        def answered():
            assert all(each.is_alive() for each in (self.daemon, *self.workers)), (self.folder / "errors").read_text()
            time.sleep(0.03)
            return reply if (reply := self.ask(request, expected)) and condition(reply) else None

        return wait_until(answered, _PATIENCE_S)

    def until_leasing(self, condition):
        """Waits for a condition on the pids of the clients that hold a lease."""
        self.until(
            protocol.ListClients(),
            protocol.Clients,
            lambda reply: condition({client.pid for client in reply.clients if client.leases}),
        )

    def cache(self, namespace):
        self.until(protocol.GetStatus(), protocol.Status)
        cache = Cache(self.settings.directory, namespace)
        assert cache.client.wait_attached(_PATIENCE_S)
        return cache

    def tenants_in_files(self):
        if self._pool is None:
            self._pool = [np.memmap(path, np.uint64, "r") for path in self.settings.directory.glob("segment-*")]
        found = set().union(*map(_marked_tenants, self._pool))
        for path in self.settings.disks[0].path.glob("kvd-data-*"):
            with path.open("rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                while size_bytes := file.readinto(self._buffer):
                    found |= _marked_tenants(self._buffer[: size_bytes // 8])
        return found

    def audit(self):
        """Returns the tenants that have pages in the files."""
        listed = {info.id for info in self.until(protocol.ListTenants(), protocol.Tenants).tenants}
        found = self.tenants_in_files()
        self.outcome.came_back |= {
            each for each in self.evicted if each in found or tenant_id(f"tenant {each}") in listed
        }
        return found

    def round(self, kill_daemon, operator):
        rng, outcome = self.rng, self.outcome
        while len(self.workers) < self.worker_count:
            self.workers.append(self._start(_work, f"worker-{next(self._names)}", self.newest_tenant, self.resting))
        self.until_leasing(lambda pids: len(pids) == self.worker_count)
        self.resting.value = False
        time.sleep(rng.uniform(0.05, 0.2))
        self.resting.value = True
        tenant = self.newest_tenant.value
        outcome.seen_before_eviction += tenant in self.audit()
        self.resting.value = False
        time.sleep(rng.uniform(0.03, 0.06))
        self.newest_tenant.value += 1
        evict = protocol.EvictTenant(tenant_id(f"tenant {tenant}"))
        answer = operator.submit(self.ask, evict, protocol.Evicted)
        if rng.random() < 0.5:
            answer.result()
        else:
            time.sleep(rng.uniform(0, 0.04))
        if kill_daemon:
            self._kill_daemon()
        else:
            self._kill_worker()
        outcome.interrupted_evictions += answer.result() is None
        reply = answer.result() or self.until(evict, protocol.Evicted)
        outcome.evictions += 1
        outcome.evicted_objects += reply.objects + reply.below["disk"]
        self.evicted.add(tenant)

    def _kill_daemon(self):
        _kill(self.daemon)
        self.resting.value = True
        self.outcome.daemon_kills += 1
        if self.rng.random() < 0.15:  # and once more, while it starts or recovers
            self.daemon = self._start(_serve, self.settings)
            time.sleep(self.rng.uniform(0, 0.1))
            _kill(self.daemon)
        self.daemon = self._start(_serve, self.settings)

    def _kill_worker(self):
        victim = self.workers.pop(self.rng.randrange(len(self.workers)))
        pid = victim.pid
        _kill(victim)
        self.resting.value = True
        died_s = time.monotonic()
        self.until_leasing(lambda pids: pid not in pids)
        self.outcome.lease_ends_s.append(time.monotonic() - died_s)
        self.outcome.client_kills += 1

    def settle_accounts(self):
        while self.workers:
            _kill(self.workers.pop())
        self.until(
            protocol.GetStatus(),
            protocol.Status,
            lambda now: now.leased_objects == now.reserved_objects == now.clients == 0,
        )
        self.audit()
        outcome, kept, churn = self.outcome, self.cache("kept"), self.cache("churn")
        lines = (line for log in self.folder.glob("worker-*") for line in log.read_text().split("\n")[:-1])
        with kept.client, churn.client:
            for word, *rest in map(str.split, lines):
                accepted, wrong, from_disk = kept.load(*rest) if word == "kept" else map(int, rest)
                outcome.accepted += accepted
                outcome.wrong += wrong
                outcome.from_disk += from_disk
                if word == "kept":
                    outcome.committed += BLOCKS
                    outcome.lost += BLOCKS - accepted
            chains = itertools.product(range(_TENANT_CHAINS), self.evicted)
            outcome.came_back |= {tenant for name, tenant in chains if churn.load(name, tenant)[0]}

    def close(self):
        for process in (*self.workers, self.daemon):
            _kill(process)


def _marked_tenants(words):
    pages = words.reshape(-1, PAGE_BYTES // 8)
    return set(pages[pages[:, 0] == _MARK, 1].tolist())


def _kill(process):
    process.kill()
    process.join()


def storm(folder, disk_folder, kills, workers=3, seed=0, progress=lambda outcome: None):
    """`folder` should be on a tmpfs."""
    it = Storm(folder, disk_folder, kills, workers, seed)
    try:
        anchor = it.cache("kept")
        with anchor.client:
            assert anchor.store("anchor") == BLOCKS
        with ThreadPoolExecutor(1) as operator:
            for kill in range(kills):
                it.round(kill % 2, operator)
                progress(it.outcome)
        it.settle_accounts()
    finally:
        it.close()
    return it.outcome


def _report(outcome):
    if outcome.evictions % 50 == 0:
        print(f"{outcome.evictions} kills so far; came back: {len(outcome.came_back)}", file=sys.stderr)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory, tempfile.TemporaryDirectory() as drive:
        result = storm(Path(memory), Path(drive), options.kills, seed=options.seed, progress=_report)
        errors = (Path(memory) / "errors").read_text()
    print(errors, result, sep="")
    sys.exit(bool(result.wrong or result.lost or result.came_back))

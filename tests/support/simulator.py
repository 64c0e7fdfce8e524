"""Drives the daemon's core through kills, restarts, evictions, late, lost and repeated messages, and disk faults.

Everything follows from the seed. For more than the tests run: python -m tests.support.simulator --seeds N --steps N
"""

import argparse
import functools
import itertools
import logging
import random
from collections import Counter

import numpy as np

from kvd import protocol
from kvd.protocol import Envelope
from kvd.scope import Scope
from kvd.tenants import tenant_id
from shm.headers import PAGE_BYTES, stored_at_s
from shm.table import HeaderTable
from tests.support.daemon.actors import CHAINS, MODELS, TENANTS, Actor
from tests.support.daemon.core_rig import Rig
from tests.support.daemon.simulated_disk import SimulatedDisk
from tests.support.daemon.wire import content, object_key

_SAMPLED_WORDS = 32  # The search for evicted bytes looks at one word in so many.


@functools.cache
def _traces(scope):
    """Words that only the keys and bytes of the scope's objects have."""
    keys, contents = [], []
    for namespace, (label, chains) in itertools.product(MODELS, CHAINS.items()):
        if scope.has_namespace(namespace) and scope.has(label, None):
            for spec, block in itertools.product(MODELS[namespace], set(itertools.chain(*chains))):
                keys.append(object_key(namespace, spec, block))
                contents.append(np.frombuffer(content(keys[-1], spec.object_bytes), np.uint64)[::_SAMPLED_WORDS])
    return np.unique(np.concatenate([np.frombuffer(b"".join(keys), np.uint64), *contents]))


def _has_traces(scope, data, step):
    words, traces = np.frombuffer(data, np.uint64, len(data) // 8)[::step], _traces(scope)
    return (traces.take(np.searchsorted(traces, words), mode="clip") == words).any()


class Killed(Exception):
    """The daemon died in the middle of a request."""


class World:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.seen, self.network, self.ending, self.fuse = Counter(), [], False, None
        self.disk = SimulatedDisk(rng, 256 << 10) if rng.random() < 0.5 else None
        self.made, self.forgotten = {}, set()  # generations, and each one's namespace and label
        self.evictions, self.orders = {}, itertools.count(1)  # the scope of each unanswered eviction
        self.faulty = rng.random() < 0.4  # only then are stored bytes damaged
        world = self

        class MortalTable(HeaderTable):
            def erase(self, rows):
                if world.dies():
                    super().erase(rows[: rng.randint(0, len(rows))])
                    raise Killed
                super().erase(rows)

            def write(self, rows, *rest):
                super().write(rows, *rest)
                if world.dies():
                    super().erase(rows[rng.randint(0, len(rows)) :])
                    raise Killed

        segments = rng.choice([1, 2])
        tiers = (lambda: [self.disk.open()]) if self.disk else list
        pages, max_age_s = rng.choice([10, 16, 40]) // segments, rng.choice([None, None, None, 60])
        self.rig = Rig(pages, segments, seed, tiers, MortalTable, max_age_s=max_age_s)
        self.actors = []
        for _ in range(2):
            self._start_engine()

    def dies(self):
        if self.fuse is not None:
            self.fuse -= 1
        return self.fuse == 0

    def _start_engine(self):
        namespace, team = self.rng.choice(list(MODELS)), self.rng.getrandbits(62) + 1
        ranks = self.rng.choice([[range(2)], [range(2)], [range(1), range(1, 2)]])
        self.actors += [Actor(self, namespace, team, parts) for parts in ranks]

    def _deliver(self, envelope, request):
        actor = next((actor for actor in self.actors if actor.client == envelope.client), None)
        # The server refuses a dead client's Hello, and a client sends none that could outlive its connection.
        if not isinstance(request, protocol.Hello) or (actor and self._may_greet(actor, envelope)):
            self.rig.deliver(envelope, request)

    def _may_greet(self, actor, envelope):
        return actor.awaiting == envelope.request or actor.client in self.rig.machine.sessions

    def _turn(self, duration_s):
        """The daemon takes what has arrived, and the replies travel back."""
        rng, calm = self.rng, self.ending
        while self.network and (calm or rng.random() < 0.85):
            message = self.network.pop(0 if calm or rng.random() < 0.95 else rng.randrange(len(self.network)))
            if not calm and rng.random() < 0.08:
                self.network.append(message)
                self.seen["repeated"] += 1
            if calm or rng.random() > 0.01:
                self._deliver(*message)
        while self.disk and (calm or rng.random() < 0.9) and self.disk.step():
            pass
        self.rig.advance(duration_s)
        for call, reply in self.rig.machine.outbox:
            if call.client == 0 and call.request in self.evictions:
                self._check_eviction(self.evictions.pop(call.request), reply)
            for actor in self.actors:
                if isinstance(reply, protocol.Forget) and actor.client == call.client and (calm or rng.random() > 0.05):
                    actor.notice = self.rig.machine.epoch, reply.notice
                if (actor.client, actor.awaiting) == (call.client, call.request) and (calm or rng.random() > 0.01):
                    actor.inbox.setdefault(call.request, (self.rig.machine.epoch, reply))
        self.rig.machine.outbox.clear()
        self._check_catalogs()

    def _evict(self, namespace):
        rng, machine = self.rng, self.rig.machine
        namespace = rng.choice([namespace, None])
        request, scope = protocol.Evict(namespace), Scope(namespace)
        if rng.random() < 0.7:
            tenant = tenant_id(rng.choice(TENANTS))
            request, scope = protocol.EvictTenant(tenant, namespace), Scope(namespace, tenant)
        self.seen["evictions during a fetch"] += not machine._promotions.idle
        self.seen["evictions during a store"] += len(machine.reservations) > 0
        self.evictions[order := next(self.orders)] = scope
        self.rig.deliver(Envelope(0, 0, order), request)

    def _check_eviction(self, scope, reply):
        if isinstance(reply, protocol.Error):
            self.seen["failed evictions"] += 1
            return
        self.seen.update({"final evictions": 1, "erased": reply.objects + sum(reply.below.values())})
        media = self.disk.media if self.disk else []
        payloads = [*self.rig.memory, *(data for medium in media for data in (medium.data, medium.durable[1]))]
        assert not any(_has_traces(scope, data, _SAMPLED_WORDS) for data in payloads), "evicted bytes are readable"
        tables = [self.rig.areas[0].data, *(data for medium in media for data in (medium.index, medium.durable[0]))]
        assert not any(_has_traces(scope, data, 1) for data in tables), "evicted keys are readable"
        for generation, (namespace, label) in self.made.items():
            if scope.has_namespace(namespace) and scope.has(label, None):
                self.forgotten.add(generation)

    def _check_catalogs(self):
        rig = self.rig
        for catalog in [rig.store.catalog, *(tier.catalog for tier in rig.machine.tiers)]:
            if self.forgotten or rig.max_age_s:
                generations = catalog.generation[catalog.visible_rows()].tolist()
                assert self.forgotten.isdisjoint(generations), "an evicted object came back"
                assert not any(self._is_older(generation, 0) for generation in generations), "an object is too old"

    def _is_older(self, generation, margin_s):
        rig = self.rig
        return rig.max_age_s and rig.wall_clock() - stored_at_s(generation) > rig.max_age_s - margin_s

    def _reboot(self):
        self.fuse, self.actors = None, []
        self.evictions.clear()
        self.rig.reboot()
        self.seen["reboots"] += 1
        for _ in range(2):
            self._start_engine()

    def _restart(self, committed):
        self.fuse, rig, rng = None, self.rig, self.rng
        expected = {(key, made) for key, made in committed & rig.visible() if not self._is_older(made, 3)}
        self.seen["evictions cut short by a kill"] += len(self.evictions)
        self.evictions.clear()
        if flips := self.faulty and rng.random() < 0.3:
            data = rng.choice(rig.areas).data
            data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        rig.restart(self.actors)
        assert len(expected - rig.visible()) <= flips, "committed objects were lost"
        self.seen.update({"restarts": 1, "recovered": len(expected), "set aside": len(rig.machine.set_aside)})
        for actor in self.actors:
            if rng.random() < 0.7 and actor.awaiting not in actor.inbox:  # the others do not notice
                actor.awaiting = None

    def _disturb(self):
        rng, rig = self.rng, self.rig
        roll = rng.random() * 100
        if roll < 0.3:
            self._reboot()
        elif roll < 3:
            self._restart(rig.visible())
        elif roll < 6:
            self.fuse = rng.randint(1, 4)
        elif roll < 9:
            rig.machine.client_gone(self.actors.pop(rng.randrange(len(self.actors))).client)
            if len(self.actors) < 3:
                self._start_engine()
        elif roll < 14:
            namespace = rng.choice(self.actors).namespace
            size_bytes, tenant = rng.choice([None, 4 * PAGE_BYTES, 9 * PAGE_BYTES]), tenant_id(rng.choice(TENANTS))
            rules = [protocol.SetQuota(namespace, size_bytes), protocol.SetTenantQuota(tenant, size_bytes)]
            others = [protocol.Evict(namespace, ram_only=True), protocol.Flush(), protocol.Verify()]
            rig.deliver(Envelope(0, 0, 0), rng.choice([*rules, protocol.Pin(namespace, rng.random() < 0.4), *others]))
        elif roll > (98 if rig.machine._promotions.idle else 75):
            self._evict(rng.choice(self.actors).namespace)
        elif roll < 24 and self.faulty and self.disk:
            self.disk.fault()
            self.seen["disk faults"] += 1
        elif roll < 26 and self.faulty:
            memory = rng.choice(rig.memory)
            memory[rng.randrange(len(memory))] ^= 1

    def step(self):
        store = self.rig.store
        committed = self.rig.visible() if self.fuse is not None else set()
        try:
            self._disturb()
            store = self.rig.store
            used = {name: store.used_pages(name) for name in store.quota_bytes if name.namespace}
            for actor in self.actors:
                next(actor.script)
            self._turn(self.rng.choices([0.001, 0.3, 9, 70], [70, 26, 3, 1])[0])
            for name, before in used.items():
                assert store.used_pages(name) <= max(before, store.quota_bytes[name] // PAGE_BYTES), "over its quota"
        except Killed:
            self.seen["killed mid-request"] += 1
            self._restart(committed)

    def finish(self):
        """With no more faults, everything must come back to rest, clients still attached."""
        self.ending, self.fuse, rig = True, None, self.rig
        rig.audit()
        if self.disk:
            self.disk.heal()
        for _ in range(200):
            for actor in self.actors:
                next(actor.script)
            self._turn(0.5)
            busy = self.evictions or any(actor.busy for actor in self.actors)
            if not busy and all(level.idle for level in rig.machine.levels):
                break
        else:
            raise AssertionError("the daemon does not come to rest")
        for actor in self.actors:  # an idle client notices a restart, and a lost Release, only when it says Hello
            rig.deliver(Envelope(0, actor.client, 1 << 40), protocol.Hello(actor.namespace, actor.groups, actor.team))
        for _ in range(3):
            self._turn(31)
        for _ in range(20 if rig.max_age_s else 0):  # so that its last pass ends
            self._turn(0)
        rig.audit(idle=not self.disk or all(level.idle for level in rig.machine.levels))
        assert not any(session.unanswered for session in rig.machine.sessions.values()) and not rig.machine.awaited
        if self.disk:
            self.disk.audit()
        assert all(rig.store.used_pages(scope) * PAGE_BYTES <= size for scope, size in rig.store.quota_bytes.items())
        self.seen["expired"] += rig.store.counters["expired_objects"]
        self.seen["evicted"] += rig.store.counters["evicted_objects"]
        for row in [] if self.faulty else rig.store.catalog.visible_rows().tolist():
            header, pages = rig.store.view(row)
            size_bytes = header.group.object_bytes
            assert b"".join(pages)[:size_bytes] == content(header.key, size_bytes), "an object was overwritten"


def simulate(seed, steps):
    """Returns how often each thing of interest happened."""
    try:
        world = World(seed)
        for step in range(steps):
            world.step()
            if step % 32 == 31:
                world.fuse = None
                world.rig.audit()
        world.finish()
    except Exception as error:
        error.add_note(f"replay with: python -m tests.support.simulator --first {seed} --seeds 1 --steps {steps}")
        raise
    return world.seen


if __name__ == "__main__":
    logging.disable()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=400)
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.seeds)
    for name, count in sorted(sum((simulate(seed, options.steps) for seed in seeds), Counter()).items()):
        print(f"{name:20} {count}")

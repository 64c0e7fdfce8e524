"""The simulator's clients, with the models and the prompts that they use."""

import numpy as np

from kvd import protocol
from kvd.protocol import Envelope, GroupSpec
from kvd.tenants import NO_TENANT, tenant_label
from tests.support.daemon.wire import Speaker, chain, reserve_request, unpack

_BLOCKS = GroupSpec("kv", "paged", 6000, parts=2)
MODELS = {
    "plain": [GroupSpec("kv", "paged", 4096, parts=2)],
    "state": [_BLOCKS, GroupSpec("state", "state", 12304, parts=2), GroupSpec("drafts", "optional", 512, parts=2)],
    "window": [_BLOCKS, GroupSpec("window", "window", 8192, parts=2, window_blocks=2)],
}
TENANTS = "alice", "bob"
CHAINS = {  # by label
    NO_TENANT: [chain(name, length, chain("shared", 2)) for name, length in (("a", 7), ("b", 5))],
    tenant_label("alice"): [chain("c", 6)],
    tenant_label("alice", "bob"): [chain("d", 4)],
}
_PATIENCE_S = 8.0


class Detached(Exception):
    """A client has given up on its session."""


class Actor(Speaker):
    """A client as a generator, which yields wherever a real one could be overtaken."""

    def __init__(self, world, namespace, team, parts):
        super().__init__(MODELS[namespace], namespace, team, world.rng.randrange(-1, 2))
        self.world, self.rng, self.memory, self.parts = world, world.rng, world.rig.memory, parts
        self.client = self.rng.getrandbits(62)
        self.inbox, self.awaiting, self.busy, self.notice = {}, None, False, None
        self.script = self._live()

    def _post(self, body):
        self.last_request += 1
        self.world.network.append((Envelope(self.epoch, self.client, self.last_request), body))
        return self.last_request

    def _call(self, body):
        self.awaiting = request = self._post(body)
        deadline_s = self.world.rig.now_s + _PATIENCE_S
        while request not in self.inbox and self.awaiting and self.world.rig.now_s < deadline_s:
            yield
        self.awaiting = None
        epoch, reply = self.inbox.pop(request, (None, None))
        if isinstance(reply, protocol.Error):
            assert reply.code in ("stale_epoch", "unknown_client", "duplicate"), reply
        if reply is None or isinstance(reply, protocol.Error):
            raise Detached
        self.epoch = epoch
        return reply

    def _live(self):
        while True:
            try:
                self.busy = True
                yield from self._call(
                    protocol.Hello(self.namespace, self.groups, self.team, node=self.node, notices=True)
                )
                while True:
                    if self.notice and self.notice[0] == self.epoch:
                        self._post(protocol.Forgotten(self.notice[1]))
                    self.notice, self.tenant = None, self.rng.choice([NO_TENANT, *CHAINS])
                    keys = self.rng.choice(CHAINS[self.tenant])[: self.rng.randint(2, 7)]
                    self.busy = not self.world.ending
                    if self.busy:
                        yield from (self._store if self.rng.random() < 0.6 else self._load)(keys)
                    else:
                        yield
            except Detached:
                self.world.seen["reattached"] += 1

    def _store(self, keys):
        group = self.rng.choice([0, *range(len(self.groups))])
        blocks = list(range(len(keys)))[-2 if group else 0 :]
        reply = yield from self._call(reserve_request(group, keys, blocks, self.rng.randrange(2), self.tenant))
        request, reserved = (
            self.last_request,
            [(blocks[at], made, place) for at, made, _, place in unpack(reply.objects)],
        )
        if not reserved:
            return
        self.world.made.update((made, (self.namespace, self.tenant)) for _, made, _ in reserved)
        yield from self._dawdle()
        self.world.seen["late writes"] += self.epoch != self.world.rig.machine.epoch
        sums = self.write(keys, reserved, group, self.parts)
        if self.rng.random() < 0.1:
            yield from self._call(protocol.Release([request]))
            return
        committed = yield from self._call(protocol.Commit(request, self.parts.start, sums))
        self.world.seen["stored by a team" if len(self.parts) == 1 else "stored"] += committed.visible
        if self.rng.random() < 0.1:
            self._post(protocol.Supersede(group, keys[-1]))

    def _load(self, keys):
        found = yield from self._call(protocol.Lookup(b"".join(keys)))
        yield from self._read(keys, dict(enumerate(found.leased)))
        for group, tiers in enumerate(found.tiers):
            if below := [key for key, tier in zip(keys, tiers, strict=True) if tier > protocol.RAM]:
                fetch = protocol.Fetch(group, b"".join(below))
                if self.rng.random() < 0.15:
                    yield from self._call(protocol.Release([self._post(fetch)]))
                else:
                    fetched = yield from self._call(fetch)
                    self.world.seen["fetched"] += len(fetched.leased.indices) // 4
                    yield from self._read(below, {group: fetched.leased})

    def _read(self, keys, leased):
        request, world = self.last_request, self.world
        yield from self._dawdle()
        session = world.rig.machine.sessions.get(self.client)
        for group, objects in leased.items():
            good, bad = self.check(keys, objects, group)
            world.seen.update({"read": len(good), "failed validation": len(bad)})
            read = {generation for index, generation, *_ in unpack(objects) if index in good}
            assert not read & world.forgotten, "an evicted object was read"
            if bad:
                lapsed = self.epoch != world.rig.machine.epoch or world.rig.store.counters["expired_leases"]
                assert world.faulty or (lapsed and not (session and request in session.leases)), "a lease was broken"
                made = [generation for index, generation, *_ in unpack(objects) if index in bad]
                self._post(protocol.Invalid(group, b"".join(keys[i] for i in bad), np.array(made, np.uint64).tobytes()))
        yield from self._call(protocol.Release([request]))

    def _dawdle(self):
        for _ in range(self.rng.choice([0, 1, 3, 12])):
            yield

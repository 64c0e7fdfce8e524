"""The daemon's core over plain memory, with a clock that the test moves."""

import random
from concurrent.futures import Future
from functools import partial

import numpy as np

from kvd import protocol
from kvd.core.admin import Admin
from kvd.core.catalog import FREE, HIDDEN, VISIBLE
from kvd.core.machine import Machine
from kvd.core.ram.details import SEGMENT_SHIFT
from kvd.core.ram.namespaces import Namespaces
from kvd.core.ram.recovery import recover
from kvd.core.ram.store import RamStore
from kvd.core.requests.sessions import Call
from kvd.protocol import Envelope
from kvd.tiers.disk.drive import Drive
from kvd.tiers.disk.tier import DiskTier
from shm.headers import PAGE_BYTES
from shm.table import HeaderTable, MemoryArea
from tests.support.daemon.simulated_disk import Medium, MemoryFiles, SteppedWorkers
from tests.support.daemon.wire import KV, Speaker


def _at_once(work):
    future = Future()
    future.set_result(work())
    return future


class Rig:
    def __init__(
        self,
        pages=256,
        segments=1,
        seed=0,
        open_tiers=list,
        table=HeaderTable,
        payload=True,
        presets=None,
        max_age_s=None,
    ):
        self.presets, self.max_age_s = presets, max_age_s
        self.pages, self.open_tiers, self.table = [pages] * segments, open_tiers, table
        self.memory = [memoryview(bytearray(pages * PAGE_BYTES * payload)) for _ in range(segments)]
        self.areas, self.entries = (MemoryArea(), MemoryArea()), []
        self.random, self.now_s = np.random.default_rng(seed), 100.0
        self.restart()

    def restart(self, survivors=(), grow=True):
        """As after `kill -9`. `survivors` are the clients that still live."""
        self.store = RamStore(self.table(*self.areas), self.pages, self.memory)
        tiers = self.open_tiers()
        namespaces = Namespaces(
            self.store, self.entries, partial(setattr, self, "entries"), tiers, self.presets, self.wall_clock
        )
        reservations = recover(self.store, self.pages)
        for segment, pages in enumerate(self.pages if grow else ()):
            self.store.extend(segment, pages)
        infos = [protocol.SegmentInfo(f"segment-{n}", pages * PAGE_BYTES, n) for n, pages in enumerate(self.pages)]
        self.machine = Machine(self.store, namespaces, infos, self.random, tiers, wall_clock=self.wall_clock)
        self.machine.now_s = self.now_s
        self.machine.inherit(reservations, {client.client: client.team for client in survivors})
        self.admin = Admin(self.machine, _at_once, self.max_age_s)

    def reboot(self):
        """Only the tiers below RAM last."""
        for segment in self.memory:
            segment[:] = bytes(len(segment))
        self.areas, self.entries = (MemoryArea(), MemoryArea()), []
        self.restart()

    def wall_clock(self):
        return 1_800_000_000 + self.now_s

    def deliver(self, envelope, request):
        call = Call(b"", envelope.client, envelope.request, type(request).__name__, self.now_s)
        if isinstance(request, protocol.EngineRequest):
            self.machine.handle(call, envelope.epoch, request)
        elif isinstance(request, protocol.GetStatus):
            self.machine.outbox.append((call, self.admin.status("0", 0, 0.0, 0, "off")))
        else:
            self.admin.handle(call, request)

    def advance(self, duration_s=0.0):
        self.now_s += duration_s
        self.machine.advance(self.now_s)
        self.admin.advance(self.now_s)

    def client(self, groups=(KV,), namespace="space", team=None, node=-1):
        speaker = RigSpeaker(self, groups, namespace, team, node)
        speaker.hello()
        return speaker

    def operator(self):
        return RigSpeaker(self, (), "", None, -1)

    def visible(self):
        """Each visible object's key and generation."""
        catalog = self.store.catalog
        return {(catalog.key[row].tobytes(), int(catalog.generation[row])) for row in catalog.visible_rows()}

    def audit(self, idle=False):
        """Every page and cell is free or has one owner, and the index and the table agree with the rows."""
        store, catalog, details = self.store, self.store.catalog, self.store.details
        state, holds = catalog.state[: catalog.numbers.end], catalog.holds[: catalog.numbers.end]
        rows, visible = np.flatnonzero(state != FREE), np.flatnonzero(state == VISIBLE)
        extents = [details.read(members, group.parts)[2] for group, members in store.by_group(rows)]
        extents = np.concatenate([*extents, *(space.holes for space in store.spaces)])
        for segment, usable in enumerate(store.usable_pages):
            inside = extents[extents[:, 0] >> SEGMENT_SHIFT == segment]
            starts, lengths = inside[np.argsort(inside[:, 0])].T
            assert (starts - (segment << SEGMENT_SHIFT) == np.cumsum(lengths) - lengths).all(), "pages overlap or leak"
            assert lengths.sum() == usable <= self.pages[segment]
        assert catalog.group_rows @ catalog.group_pages + store.free_pages == sum(store.usable_pages)
        cells = details.cell_numbers(rows).tolist()
        assert len(cells) == len(set(cells)) == details.numbers.in_use and len(rows) == catalog.numbers.in_use
        assert len(visible) == len(catalog) and (catalog.find(catalog.key[visible]) == visible).all()
        assert (holds >= (state == HIDDEN)).all() and not holds[state == FREE].any()
        recorded, damaged = store.table.scan()
        assert not damaged and set(visible.tolist()) <= set(recorded.tolist()) <= set(rows.tolist())
        for scope in store.quota_bytes:
            assert store.used_pages(scope) == catalog.pages(rows[catalog.in_scope(scope, rows)]).sum()
        if idle:
            assert not holds.any() and not len(self.machine.reservations) and not self.machine.set_aside


class DiskRig(Rig):
    """With one drive in memory, whose I/O runs whenever the clock moves unless `workers.frozen`."""

    def __init__(self, pages=256, medium=None, **options):
        self.medium = medium or Medium()
        super().__init__(pages, open_tiers=self._open, **options)

    def _open(self):
        tier, self.workers = DiskTier(8 << 20, compress=False), SteppedWorkers()
        tier.holdings.add_drive(Drive(MemoryFiles(self.medium), 8 << 20, self.workers))
        return [tier]

    def advance(self, duration_s=0.0):
        while self.workers.step(random.Random(0)):
            pass
        super().advance(duration_s)

    def cut_power(self):
        medium = self.medium
        medium.index[:], medium.data[:], medium.groups = *medium.durable, medium.durable_groups
        self.reboot()


class RigSpeaker(Speaker):
    def __init__(self, rig, groups, namespace, team, node):
        super().__init__(groups, namespace, team, node)
        self.rig, self.memory = rig, rig.memory

    def send(self, body):
        self.last_request += 1
        if isinstance(body, protocol.Hello):
            self.epoch = self.rig.machine.epoch
        self.rig.deliver(Envelope(self.epoch, self.client, self.last_request), body)
        return self.last_request

    def poll(self, request):
        """The reply, if it has come."""
        self.rig.advance()
        outbox = self.rig.machine.outbox
        for index, (call, _) in enumerate(outbox):
            if (call.client, call.request) == (self.client, request):
                return outbox.pop(index)[1]
        return None

    def wait(self, request):
        for _ in range(1000):
            if (reply := self.poll(request)) is not None:
                return reply
            self.rig.advance(0.1)
        raise TimeoutError("the core does not answer")

    def die(self):
        self.rig.machine.client_gone(self.client)

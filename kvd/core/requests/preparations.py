"""Room that a client gets before it knows the keys, so that its next store starts to copy without asking first."""

import numpy as np

from kvd.core.ram.store import RamStore
from kvd.core.requests.reservations import Batch, draw_generations
from kvd.core.requests.sessions import Preparation, Session, column, refusal
from kvd.protocol import Fill, Objects, Prepare, Reserved


class Preparations:
    """A client has at most one. Its rows are hidden, held once, and recorded like a reservation's."""

    def __init__(self, store: RamStore, random: np.random.Generator) -> None:
        self._store, self._random = store, random

    def prepare(self, session: Session, request: int, wish: Prepare) -> Reserved:
        store, group, count = self._store, session.group(wish.group), wish.count
        if not session.preparation and store.can_prepare(group.info, count):
            rows = store.allocate(group.id, count, session.arena, generation=draw_generations(self._random, count))
            if len(rows):
                store.record_reservation(rows, session.hello.team)
                store.prepared_pages[group.info.namespace] += count * group.info.pages
                session.preparation = Preparation(request, group, rows)
                return Reserved(store.describe(group.info, np.arange(count), rows, with_checksums=False))
        return Reserved(Objects(), count)

    def fill(self, session: Session, request: Fill) -> np.ndarray:
        """Returns the rows that became visible."""
        if not session.preparation or session.preparation.request != request.preparation:
            raise refusal("not_found", f"request {request.preparation} is no open preparation of this client")
        store, (_, group, rows), batch = self._store, session.preparation, Batch.parse(session, request)
        if batch.group is not group or len(batch.keys) != len(rows):
            raise refusal("malformed", f"the preparation is for {len(rows)} objects of group {group.spec.name!r}")
        checksums = column(request.checksums, np.uint64, len(rows) * group.spec.parts, "checksums")
        store.renew(store.catalog.find_in(group.id, batch.keys), batch.priorities)
        store.count_request(len(rows) * group.info.pages, session.arena)
        if group.info.namespace in store.quota_bytes:  # it was set after the `Prepare`
            room_pages = store.fit_quota(group.info.namespace, len(rows) * group.info.pages)
            fitting = max(room_pages, 0) // group.info.pages
            store.counters["refused_objects"] += len(rows[fitting:])
        else:
            fitting = len(rows)
        catalog = store.catalog
        catalog.key[rows], catalog.parent[rows] = batch.keys, batch.parents
        catalog.block[rows], catalog.priority[rows] = batch.blocks, batch.priorities
        visible = store.commit(rows[:fitting], checksums.reshape(len(rows), -1)[:fitting])
        self.end(session, request.preparation)
        return visible

    def end(self, session: Session, request: int) -> None:
        if session.preparation and session.preparation.request == request:
            (_, group, rows), session.preparation = session.preparation, None
            self._store.prepared_pages[group.info.namespace] -= len(rows) * group.info.pages
            self._store.release(rows)

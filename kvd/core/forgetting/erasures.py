"""Evictions that are final: the objects leave every index at once, and then every place that has their bytes.

Those places are more than the objects' own pages. Earlier copies lie in free space, a new reservation may lie on top of
one, and a writer or a tier may be adding another. docs/forgetting.md gives the steps.
"""

import logging
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from kvd import protocol
from kvd.core.forgetting.bans import concerns
from kvd.core.machine import Machine
from kvd.core.tier import Erased, Tier
from kvd.scope import Scope
from kvd.tenants import UNLABELLED
from shm.headers import PAGE_BYTES

log = logging.getLogger(__name__)

PATIENCE_S = 30.0  # for clients; the tiers have timeouts of their own
_GRACE_S = 1.0  # for readers, and for the late ranks of a partly written object
_AGE_PASSES = 40  # within one max-age
_AGE_INTERVALS_S = 0.1, 240.0


@dataclass(eq=False)
class Erasure:
    scope: Scope
    began_s: float
    result: protocol.Evicted
    problems: list[str] = field(default_factory=list)
    busy_tiers: int = 0

    @property
    def objects(self) -> int:
        """The copies in all tiers."""
        return self.result.objects + sum(self.result.below.values())


class Erasures:
    def __init__(self, machine: Machine, max_age_s: int | None) -> None:
        self._machine, self._store, self._max_age_s = machine, machine.store, max_age_s
        self._running: list[Iterator[None]] = []
        self._expire()

    @property
    def requested(self) -> int:
        """How many of operators' evictions are under way."""
        return sum(scope.stored_before_s is None for scope in self._machine.bans.erasing)

    def start(self, scope: Scope, with_remote: bool, done: Callable[[Erasure], None]) -> None:
        machine, catalog = self._machine, self._store.catalog
        self._store.admit_commits()
        machine.bans.erasing.append(scope)
        sessions = [session for session in machine.sessions.values() if concerns(scope, session)]
        machine.bans.notify(scope, [*(each.client for each in sessions if each.hello.notices), *machine.survivors])
        rows = catalog.rows_in(scope)
        result = protocol.Evicted(len(rows), int(catalog.pages(rows).sum()) * PAGE_BYTES)
        result.unlabelled = int(np.count_nonzero(catalog.tenant[rows] == UNLABELLED))
        self._store.drop(rows)
        erasure = Erasure(scope, machine.now_s, result)
        for tier in machine.tiers:
            if with_remote or tier.code != protocol.REMOTE:
                erasure.busy_tiers += 1
                machine.awaited[ticket := next(machine.tickets)] = partial(self._tier_done, erasure, tier)
                tier.erase(ticket, scope)
        self._running.append(self._steps(erasure, done))

    def advance(self) -> None:
        self._expire()
        machine = self._machine
        machine.has_work = False
        self._running = [steps for steps in self._running if next(steps, steps) is not steps]
        machine.outbox += machine.bans.due(machine.sessions, machine.now_s)

    def _steps(self, erasure: Erasure, done: Callable[[Erasure], None]) -> Iterator[None]:
        machine, store = self._machine, self._store
        # Pages that come free before the sweep are wiped by it, a few at a time. Later ones are wiped as they do.
        hidden = store.catalog.hidden_rows()
        yield from self._await_rows(hidden[store.catalog.in_scope(erasure.scope, hidden)], _GRACE_S)
        if erasure.scope.stored_before_s is None:
            yield from self._await_clients(erasure)
        store.wiping += 1
        while store.has_unswept_growth and machine.now_s - erasure.began_s < PATIENCE_S:
            yield
        if store.has_unswept_growth:
            erasure.problems.append("the pool is still being reserved")
        for _ in store.wiper.sweep():
            machine.has_work = True
            yield
        while erasure.busy_tiers:
            yield
        # What is still being written lies on pages that the sweep has passed over.
        if len(stuck := (yield from self._await_rows(store.catalog.hidden_rows(), PATIENCE_S))):
            erasure.problems.append(f"{self._holder(stuck)} has not finished a copy for {PATIENCE_S:.0f} s")
        store.table.clear_void_records()
        store.wiping -= 1
        machine.bans.erasing.remove(erasure.scope)
        done(erasure)

    def _await_rows(self, rows: np.ndarray, patience_s: float) -> Generator[None, None, np.ndarray]:
        """Waits until these hidden rows have been published or freed. Returns those that have not."""
        machine, store = self._machine, self._store
        began_s, allocations = machine.now_s, store.allocations
        while len(rows := store.still_hidden(rows, allocations)):
            if machine.now_s - began_s >= _GRACE_S:
                machine.take_back(rows)
            if machine.now_s - began_s >= patience_s:
                return store.still_hidden(rows, allocations)
            yield
        return rows

    def _await_clients(self, erasure: Erasure) -> Iterator[None]:
        machine = self._machine
        while (late := machine.bans.unconfirmed(erasure.scope)) and machine.now_s - erasure.began_s < PATIENCE_S:
            yield
        if late:
            erasure.problems.append(f"{self._names(late)} has not dropped its own copies within {PATIENCE_S:.0f} s")
        hellos = [session.hello for session in machine.sessions.values() if concerns(erasure.scope, session)]
        forgetful = {hello.team for hello in hellos if hello.forgets}
        erasure.result.engines = len(forgetful)
        erasure.result.other_engines = len({hello.team for hello in hellos} - forgetful)

    def _tier_done(self, erasure: Erasure, tier: Tier, event: Erased) -> None:
        erasure.busy_tiers -= 1
        erasure.result.below[protocol.TIER_NAMES[tier.code]] = event.objects
        erasure.result.unlabelled += event.unlabelled
        if event.problem:
            erasure.problems.append(event.problem)

    def _holder(self, rows: np.ndarray) -> str:
        machine = self._machine
        clients = [
            session.client
            for session in machine.sessions.values()
            if any(np.isin(reservation.rows, rows).any() for reservation in session.reservations.values())
        ]
        teams = {team for team, set_aside in machine.set_aside.items() if np.isin(set_aside, rows).any()}
        clients += [client for client, team in machine.survivors.items() if team in teams]
        return self._names(clients) if clients else "a disk or the remote tier"

    def _names(self, clients: Sequence[int]) -> str:
        session = self._machine.sessions.get(clients[0])
        first = f"the client {clients[0]:016x}" + (f" (pid {session.hello.pid})" if session else "")
        return first + (f", like {len(clients) - 1} more," if len(clients) > 1 else "")

    def _expire(self) -> None:
        """Each pass erases what would outlive the max-age before the next has ended, given a quarter of an interval."""
        if self._max_age_s is None:
            return
        machine = self._machine
        interval_s = float(np.clip(self._max_age_s / _AGE_PASSES, *_AGE_INTERVALS_S))
        next_end_s = (machine.wall_clock() // interval_s + 1.25) * interval_s
        scope = Scope(stored_before_s=max(math.ceil(next_end_s - self._max_age_s), 1))
        if scope != machine.bans.too_old:
            machine.bans.too_old = scope
            self.start(scope, False, self._expired)

    def _expired(self, erasure: Erasure) -> None:
        counters = self._machine.counters
        counters["expired_objects"] += erasure.objects
        if erasure.problems:
            counters["failed_expiries"] += 1
            if counters["failed_expiries"].bit_count() == 1:  # so that the log is not flooded
                log.warning("bytes past the max-age may be left for now: %s", "; ".join(erasure.problems))

"""Objects between `Reserve` and `Commit`, which the ranks of a team write together."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvd.core.columns import NO_ROWS, grown
from kvd.core.ram.store import RamStore
from kvd.core.requests.sessions import Session, SessionGroup, block_keys, column, refusal
from kvd.protocol import KEY_BYTES, Commit, Reserve, Reserved
from shm.headers import new_generations

STRAGGLER_S = 30.0  # how long a partly committed object waits for its other ranks
_Scope = tuple[int, int]  # team and group


@dataclass(eq=False, slots=True)
class _Partial:
    """An object of which some ranks have committed their parts."""

    scope: _Scope
    checksums: np.ndarray
    parts: int = 0  # a bit for each part that is in
    committers: tuple[int, ...] = ()


class Reservation(NamedTuple):
    group: SessionGroup
    rows: np.ndarray


class Batch(NamedTuple):
    """A `Reserve`, checked."""

    group: SessionGroup
    keys: np.ndarray
    parents: np.ndarray
    blocks: np.ndarray
    priorities: np.ndarray
    label: int

    @staticmethod
    def parse(session: Session, request: Reserve) -> "Batch":
        group, keys = session.group(request.group), block_keys(request.keys)
        parents = column(request.parents, np.uint64, keys.size, "parents").reshape(-1, 2)
        blocks = column(request.blocks, np.int32, len(keys), "blocks")
        priorities = column(request.priorities, np.uint8, len(keys), "priorities")
        if blocks.min(initial=0) < 0 or priorities.max(initial=0) > 1:
            raise refusal("malformed", "blocks must not be negative, and priorities are 0 or 1")
        return Batch(group, group.object_keys(keys), group.object_keys(parents), blocks, priorities, request.tenant)


def _names(keys: np.ndarray) -> list[bytes]:
    return keys.view(f"V{KEY_BYTES}").ravel().tolist()


class Reservations:
    """An object's row is held once, until it has no writers and waits for no rank."""

    def __init__(self, store: RamStore, random: np.random.Generator, wall_clock: Callable[[], float]) -> None:
        self.store, self.random, self._wall_clock = store, random, wall_clock
        self._unfinished: dict[_Scope, dict[bytes, int]] = {}  # rows by their keys
        self._writers = np.zeros(0, np.int32)  # this and the next are columns by row
        self._finished = np.zeros(0, bool)
        self._partial: dict[int, _Partial] = {}
        self._waiting: dict[int, float] = {}  # the partial ones without a writer, and since when

    def __len__(self) -> int:
        return sum(map(len, self._unfinished.values()))

    def reserve(
        self, session: Session, request: int, batch: Batch, spare: np.ndarray | None, patient: bool
    ) -> Reserved | None:
        """If `patient`, gives None rather than evict spared objects, or evict from a pool that still grows."""
        store, group, scope = self.store, batch.group, (session.hello.team, batch.group.id)
        present = store.catalog.find_in(group.id, batch.keys)
        wanted: dict[bytes, int] = {}
        for index, name in itertools.compress(enumerate(_names(batch.keys)), (present < 0).tolist()):
            wanted.setdefault(name, index)
        unfinished = self._unfinished.get(scope, {})
        shared = {name: unfinished[name] for name in wanted.keys() & unfinished.keys()}
        for name, row in list(shared.items()):
            if row in self._partial and session.client in self._partial[row].committers:
                del wanted[name], shared[name]
        new = [name for name in wanted if name not in shared]
        if patient and store.growing and store.free_pages < len(new) * group.info.pages:
            return None
        store.renew(present, batch.priorities)
        count = store.make_room(group.info, len(new), session.arena, spare, batch.label)
        reason = store.why_no_room(group.info, batch.label) if count < len(new) else ""
        if count < len(new) and not reason:
            if patient and spare is not None:
                return None
            self._give_up(sorted(self._waiting.keys() - shared.values()))
            count = store.make_room(group.info, len(new), session.arena, None, batch.label)
        indices = np.array([wanted[name] for name in new[:count]], np.int64)
        rows = self._allocate(session, batch, indices)
        refused = len(new) - len(rows)
        if len(rows):
            self._writers = grown(self._writers, store.catalog.numbers.end)
            self._finished = grown(self._finished, len(self._writers))
            self._finished[rows] = False
            self._unfinished.setdefault(scope, {}).update(zip(new, rows.tolist(), strict=False))
        indices = indices[: len(rows)]
        if shared:
            indices = np.append(indices, [wanted[name] for name in shared])
            order = indices.argsort()
            indices, rows = indices[order], np.append(rows, list(shared.values()))[order]
            for row in shared.values():
                self._waiting.pop(row, None)
        if len(rows):
            self._writers[rows] += 1
            session.reservations[request] = Reservation(group, rows)
        store.counters["refused_objects"] += refused
        objects = store.describe(group.info, indices, rows, with_checksums=False)
        if not refused:
            return Reserved(objects)
        no_room = set(new[-refused:])
        refused_indices = np.flatnonzero([name in no_room for name in _names(batch.keys)])
        return Reserved(objects, refused, refused_indices.astype(np.int32).tobytes(), reason)

    def _allocate(self, session: Session, batch: Batch, indices: np.ndarray) -> np.ndarray:
        if not len(indices):
            return NO_ROWS
        rows = self.store.allocate(
            batch.group.id,
            len(indices),
            session.arena,
            key=batch.keys[indices],
            parent=batch.parents[indices],
            block=batch.blocks[indices],
            priority=batch.priorities[indices],
            tenant=batch.label,
            generation=new_generations(int(self._wall_clock()), self.random.bit_generator.random_raw(len(indices))),
        )
        if len(rows):
            self.store.record_reservation(rows, session.hello.team)
        return rows

    def commit(self, session: Session, request: Commit, now_s: float) -> np.ndarray:
        """Returns the rows that became visible."""
        if request.reservation not in session.reservations:
            raise refusal("not_found", f"request {request.reservation} is no open reservation of this client")
        group, rows = session.reservations[request.reservation]
        scope, parts, first = (session.hello.team, group.id), group.spec.parts, request.first_part
        own = len(request.checksums) // (8 * len(rows))
        if own < 1 or first + own > parts:
            raise refusal("malformed", f"got {own} checksums for each object from part {first}, of {parts} parts")
        checksums = column(request.checksums, np.uint64, len(rows) * own, "checksums").reshape(-1, own)
        unfinished = ~self._finished[rows]
        rows, checksums = rows[unfinished], checksums[unfinished]
        if own < parts:
            rows = self._add_parts(scope, session.client, rows, checksums, range(first, first + own), parts)
            checksums = np.array([self._partial[row].checksums for row in rows.tolist()])
        if len(rows):
            self._finished[rows] = True
            self._forget(scope, rows)
            rows = self.store.commit(rows, checksums)
        self.end(session, request.reservation, now_s)
        return rows

    def _add_parts(
        self, scope: _Scope, client: int, rows: np.ndarray, checksums: np.ndarray, own: range, parts: int
    ) -> np.ndarray:
        """Returns the rows that now have all their parts."""
        whole = []
        for row, given in zip(rows.tolist(), checksums, strict=True):
            if row not in self._partial:
                self._partial[row] = _Partial(scope, np.zeros(parts, np.uint64))
            partial = self._partial[row]
            partial.checksums[own.start : own.stop] = given
            partial.committers += (client,)
            partial.parts |= (1 << len(own)) - 1 << own.start
            if partial.parts == (1 << parts) - 1:
                whole.append(row)
        return np.array(whole, np.int64)

    def end(self, session: Session, request: int, now_s: float) -> None:
        """The client writes no more to this reservation."""
        if request not in session.reservations:
            return
        group, rows = session.reservations.pop(request)
        self._writers[rows] -= 1
        rows = rows[self._writers[rows] == 0]
        if self._partial and (waiting := [row for row in rows.tolist() if row in self._partial]):
            self._waiting.update(dict.fromkeys(waiting, now_s))
            rows = rows[~np.isin(rows, waiting)]
        if len(abandoned := rows[~self._finished[rows]]):
            self._forget((session.hello.team, group.id), abandoned)
        self.store.release(rows)

    def expire(self, now_s: float) -> None:
        self._give_up([row for row, since_s in self._waiting.items() if now_s - since_s > STRAGGLER_S])

    def forget_team(self, team: int) -> None:
        self._give_up([row for row in self._waiting if self._partial[row].scope[0] == team])

    def stop_waiting(self, rows: np.ndarray) -> None:
        """Gives up those of the rows that only wait for other ranks."""
        self._give_up(sorted(self._waiting.keys() & rows.tolist()))

    def _give_up(self, waiting: list[int]) -> None:
        for row in waiting:
            del self._waiting[row]
            self._forget(self._partial[row].scope, np.array([row]))
        if waiting:
            self.store.release(np.array(waiting))

    def _forget(self, scope: _Scope, rows: np.ndarray) -> None:
        """These unfinished objects can no longer be joined."""
        unfinished = self._unfinished[scope]
        for name in _names(self.store.catalog.key.take(rows, axis=0)):
            self._partial.pop(unfinished.pop(name), None)
        if not unfinished:
            del self._unfinished[scope]

"""Objects between `Reserve` and `Commit`, which the ranks of a team write together."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kvd.core.columns import NO_ROWS
from kvd.core.ram.store import RamStore
from kvd.core.requests.sessions import Session, SessionGroup, block_keys, column, refusal
from kvd.protocol import KEY_BYTES, Commit, Reserve, Reserved

_Name = tuple[int, int, bytes]  # team, group and key
STRAGGLER_S = 30.0  # how long a partly committed object waits for its other ranks


@dataclass(eq=False, slots=True)
class _Draft:
    name: _Name
    row: int  # held once, for as long as the draft lasts
    writers: int = 0
    parts: int = 0  # a bit for each part that is in
    committers: tuple[int, ...] = ()
    checksums: np.ndarray | None = None
    complete: bool = False


class Batch(NamedTuple):
    """A `Reserve`, checked."""

    group: SessionGroup
    keys: np.ndarray
    parents: np.ndarray
    blocks: np.ndarray
    priorities: np.ndarray

    @staticmethod
    def parse(session: Session, request: Reserve) -> "Batch":
        group, keys = session.group(request.group), block_keys(request.keys)
        parents = column(request.parents, np.uint64, keys.size, "parents").reshape(-1, 2)
        blocks = column(request.blocks, np.int32, len(keys), "blocks")
        priorities = column(request.priorities, np.uint8, len(keys), "priorities")
        if blocks.min(initial=0) < 0 or priorities.max(initial=0) > 1:
            raise refusal("malformed", "blocks must not be negative, and priorities are 0 or 1")
        return Batch(group, group.object_keys(keys), group.object_keys(parents), blocks, priorities)


@dataclass
class Reservations:
    store: RamStore
    random: np.random.Generator
    _drafts: dict[_Name, _Draft] = field(default_factory=dict)
    _waiting: dict[_Draft, float] = field(default_factory=dict)  # those without a writer, and since when

    def __len__(self) -> int:
        return len(self._drafts)

    def reserve(
        self, session: Session, request: int, batch: Batch, spare: np.ndarray | None, patient: bool
    ) -> Reserved | None:
        """If `patient`, gives None rather than evict spared objects, or evict from a pool that still grows."""
        store, group, team = self.store, batch.group, session.hello.team
        present = store.catalog.find_in(group.id, batch.keys)
        data = batch.keys.tobytes()
        wanted: dict[_Name, int] = {}
        for index in np.flatnonzero(present < 0).tolist():
            name = team, group.id, data[index * KEY_BYTES : (index + 1) * KEY_BYTES]
            if name not in self._drafts or session.client not in self._drafts[name].committers:
                wanted.setdefault(name, index)
        new = [name for name in wanted if name not in self._drafts]
        if patient and store.growing and store.free_pages < len(new) * group.info.pages:
            return None
        self._renew(present, batch.priorities)
        count = store.make_room(group.info, len(new), session.arena, spare)
        if count < len(new):
            if patient and spare is not None:
                return None
            self._discard([draft for draft in self._waiting if draft.name not in wanted])
            count = store.make_room(group.info, len(new), session.arena)
        rows = self._allocate(session, batch, np.array([wanted[name] for name in new[:count]], np.int64))
        self._drafts.update((name, _Draft(name, row)) for name, row in zip(new, rows.tolist(), strict=False))

        drafts = [self._drafts[name] for name in wanted if name in self._drafts]
        for draft in drafts:
            draft.writers += 1
            self._waiting.pop(draft, None)
        if drafts:
            session.reservations[request] = group, drafts
        store.counters["refused_objects"] += len(new) - len(rows)
        indices = np.array([wanted[draft.name] for draft in drafts])
        return Reserved(store.describe(group.info, indices, _rows(drafts), with_checksums=False), len(new) - len(rows))

    def _renew(self, present: np.ndarray, priorities: np.ndarray) -> None:
        rows = present[present >= 0]
        if len(rows):
            self.store.catalog.priority[rows] |= priorities[present >= 0]
            self.store.eviction.renew(rows)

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
            generation=self.random.bit_generator.random_raw(len(indices)) >> 1 | 1,
        )
        if len(rows):
            self.store.record_reservation(rows, session.hello.team)
        return rows

    def commit(self, session: Session, request: Commit, now_s: float) -> np.ndarray:
        """Returns the rows that became visible."""
        if request.reservation not in session.reservations:
            raise refusal("not_found", f"request {request.reservation} is no open reservation of this client")
        group, drafts = session.reservations[request.reservation]
        parts, first = group.spec.parts, request.first_part
        own = len(request.checksums) // (8 * len(drafts))
        if own < 1 or first + own > parts:
            raise refusal("malformed", f"got {own} checksums for each object from part {first}, of {parts} parts")
        checksums = column(request.checksums, np.uint64, len(drafts) * own, "checksums").reshape(-1, own)
        finished, sums = [], []
        for draft, given in zip(drafts, checksums, strict=True):
            if draft.complete:
                continue
            if own < parts:
                if draft.checksums is None:
                    draft.checksums = np.zeros(parts, np.uint64)
                draft.checksums[first : first + own] = given
                draft.committers += (session.client,)
            draft.parts |= (1 << own) - 1 << first
            if draft.parts == (1 << parts) - 1:
                draft.complete = True
                del self._drafts[draft.name]
                finished.append(draft)
                sums.append(given if own == parts else draft.checksums)
        rows = self.store.commit(_rows(finished), np.array(sums)) if finished else NO_ROWS
        self.store.counters["stored_objects"] += len(rows)
        self.store.counters["stored_bytes"] += len(rows) * group.spec.object_bytes
        self.end(session, request.reservation, now_s)
        return rows

    def end(self, session: Session, request: int, now_s: float) -> None:
        """The client writes no more to this reservation."""
        over = []
        for draft in session.reservations.pop(request, (None, ()))[1]:
            draft.writers -= 1
            if draft.writers == 0 and (draft.complete or not draft.parts):
                over.append(draft)
            elif draft.writers == 0:
                self._waiting[draft] = now_s
        self._discard(over)

    def expire(self, now_s: float) -> None:
        self._discard([draft for draft, since_s in self._waiting.items() if now_s - since_s > STRAGGLER_S])

    def forget_team(self, team: int) -> None:
        self._discard([draft for draft in self._waiting if draft.name[0] == team])

    def _discard(self, drafts: list[_Draft]) -> None:
        for draft in drafts:
            if not draft.complete:
                del self._drafts[draft.name]
                self._waiting.pop(draft, None)
        if drafts:
            self.store.release(_rows(drafts))


def _rows(drafts: list[_Draft]) -> np.ndarray:
    return np.array([draft.row for draft in drafts], np.int64)

"""What lies on the drives: one catalog and one eviction order over all of them."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from kvd.core.catalog import HIDDEN, VISIBLE, Catalog, as_keys
from kvd.core.columns import grown
from kvd.core.eviction import Eviction
from kvd.tiers.disk import objects
from kvd.tiers.disk.drive import Drive
from kvd.tiers.stored import Damaged
from shm.headers import PAGE_BYTES, GroupInfo, Header

_MAX_GROUPS = 1 << 16
_HEADS_TRIED = 64  # for each group on reopening, spread over its objects
_MAX_SLACK_PAGES = (1 << 30) // PAGE_BYTES


class Holdings:
    """A row is in the catalog from the start of its write, so that eviction never takes its children for orphans."""

    def __init__(self, capacity_bytes: int) -> None:
        self.drives: list[Drive] = []
        self.catalog = Catalog()
        self._capacity_pages = capacity_bytes // PAGE_BYTES
        self.eviction = Eviction(self.catalog, self._capacity_pages)
        self.first_slot = np.zeros(0, np.int32)
        self.written = np.zeros(0, bool)
        self._sequence = 0

    def add_drive(self, drive: Drive) -> None:
        """Takes on what the drive holds."""
        self.drives.append(drive)
        records, slots, _ = drive.load()
        firsts = slots[records["before"][slots] == 0]
        self._sequence = max(self._sequence, int(records["sequence"][firsts].max(initial=0)))
        groups = self._read_groups(drive, records, firsts)
        drive.counters["disk_corrupt_objects"] += int(np.count_nonzero(groups < 0))
        drive.free(firsts[groups < 0])
        firsts, groups = firsts[groups >= 0], groups[groups >= 0]
        if not len(firsts):
            return
        names = ("key", "parent", "generation", "block", "priority", "tenant")
        columns = {name: records[name][firsts] for name in names}
        rows = self._add(drive, firsts, group=groups, **columns)
        self.written[rows] = True
        won = self.catalog.state[rows] == VISIBLE
        self.forget(rows[~won])
        # Uses are not recorded on disk, so the order of writing stands in for them, on all drives alike.
        pages = self.catalog.pages(rows[won])
        self.catalog.used_at[rows[won]] = np.cumsum(pages) * (self._capacity_pages / max(pages.sum(), 1))
        self.eviction.clock = self._capacity_pages

    def readable(self, rows: np.ndarray) -> np.ndarray:
        """Which of these rows, or -1, can be read now."""
        present = rows >= 0
        rows = rows[present]
        usable = np.array([drive.usable for drive in self.drives])
        present[present] = self.written[rows] & usable[self.catalog.arena[rows]]
        return present

    def row(self, key: bytes) -> int:
        return int(self.catalog.find(as_keys(key))[0])

    def drive(self, row: int) -> Drive:
        return self.drives[self.catalog.arena[row]]

    def writable_drives(self) -> list[Drive]:
        """The least busy first. A failing drive is never busy, so it is used only when there is no other."""
        drives = [drive for drive in self.drives if drive.usable and drive.limit_pages]
        drives = [drive for drive in drives if not drive.failing] or drives
        return sorted(drives, key=lambda drive: (drive.writing_pages, drive.used_pages / drive.limit_pages))

    def place(self, headers: Sequence[Header], pages: Sequence[int]) -> np.ndarray | None:
        """Rows for new objects of one group, side by side on one drive, after evicting as needed."""
        keys = as_keys(b"".join(header.key for header in headers))
        old = self.catalog.find(keys)
        if (old >= 0).any():
            self.forget(np.unique(old[old >= 0]))
        if (group := self._group_id(headers[0].group)) is None or (room := self._make_room(pages)) is None:
            return None
        return self._add(
            *room,
            key=keys,
            parent=as_keys(b"".join(header.parent for header in headers)),
            generation=np.array([header.generation for header in headers], np.uint64),
            group=group,
            block=[header.block for header in headers],
            priority=[header.priority for header in headers],
            tenant=np.array([header.tenant for header in headers], np.uint64),
        )

    def commit(self, row: int, header: Header) -> None:
        self._sequence += 1
        self.drive(row).record(int(self.first_slot[row]), header, self._sequence)
        self.written[row] = True

    def hold(self, row: int) -> objects.Place:
        self.catalog.holds[row] += 1
        return self.drive(row).place(int(self.first_slot[row]))

    def release(self, row: int, keep: bool) -> None:
        self.catalog.holds[row] -= 1
        if not keep or self.catalog.state[row] == HIDDEN:
            self.forget(np.array([row]))

    def forget(self, rows: np.ndarray) -> None:
        """Hides rows. Their space is free at once, or when the last job that uses it ends."""
        self.catalog.hide(rows)
        rows = rows[self.catalog.holds[rows] == 0]
        for number, drive in enumerate(self.drives):
            drive.free(self.first_slot[rows[self.catalog.arena[rows] == number]])
        self.catalog.remove(rows)

    def forget_drive(self, drive: Drive) -> None:
        rows = self.catalog.visible_rows()
        self.forget(rows[self.catalog.arena[rows] == self.drives.index(drive)])

    def _add(self, drive: Drive, firsts: np.ndarray, **columns: Any) -> np.ndarray:
        rows = self.catalog.add(len(firsts), arena=self.drives.index(drive), **columns)
        end = self.catalog.numbers.end
        self.first_slot, self.written = grown(self.first_slot, end), grown(self.written, end)
        self.first_slot[rows], self.written[rows] = firsts, False
        self.eviction.admit(rows[self.catalog.publish(rows)])
        return rows

    def _make_room(self, pages: Sequence[int]) -> tuple[Drive, np.ndarray] | None:
        drives = [drive for drive in self.writable_drives() if sum(pages) <= drive.limit_pages]
        evictable = True
        while drives:
            for drive in drives:
                # Some room stays free, so that holes can merge and objects are not cut into ever smaller pieces.
                roomy = drive.space.pages >= sum(pages) + _slack_pages(drive)
                if (roomy or not evictable) and (firsts := drive.allocate(pages)) is not None:
                    return drive, firsts
            if not evictable:
                break
            victims = self.eviction.victims(_slack_pages(drives[0]) + 1, arena=self.drives.index(drives[0]))
            drives[0].counters["disk_evicted_objects"] += len(victims)
            self.forget(victims)
            evictable = bool(len(victims))
        return None

    def _read_groups(self, drive: Drive, records: np.ndarray, firsts: np.ndarray) -> np.ndarray:
        """Each object's group, or -1. The index has only its tag, but any head of the group describes it."""
        groups, tags = np.full(len(firsts), -1), records["tag"][firsts]
        order = np.argsort(tags[:, 0], kind="stable")
        for members in np.split(order, np.flatnonzero(np.diff(tags[order, 0])) + 1):
            for first in firsts[members[:: -1 - len(members) // _HEADS_TRIED]].tolist():
                with suppress(Damaged, OSError):
                    group = objects.read_group(drive.place(first), records["key"][first].tobytes())
                    if len(self.catalog.groups) < _MAX_GROUPS:
                        tagged = members[(tags[members] == as_keys(group.tag)).all(axis=1)]
                        groups[tagged] = self.catalog.group_id(group)
                    break
        return groups

    def _group_id(self, group: GroupInfo) -> int | None:
        catalog = self.catalog
        if catalog.find_group(group.tag) is None:
            if len(unused := np.flatnonzero(catalog.group_rows == 0)):
                catalog.replace_group(int(unused[0]), group)
            elif len(catalog.groups) == _MAX_GROUPS:
                return None
        return catalog.group_id(group)


def _slack_pages(drive: Drive) -> int:
    return min(drive.limit_pages // 64, _MAX_SLACK_PAGES)

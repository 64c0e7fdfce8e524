"""Drops objects from the drives for good: their records, their bytes, and all that earlier objects left in free space.

New writes wait while the free space is wiped. Otherwise one could be placed in a hole that is about to be zeroed, or
fail and leave the old bytes of a hole that was passed over.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from kvd.core.tier import Erased
from kvd.scope import Scope
from kvd.tenants import UNLABELLED
from kvd.tiers.disk.drive import Drive
from kvd.tiers.disk.holdings import Holdings
from kvd.tiers.disk.writes import Writes


@dataclass
class _Wipe:
    """One pass over the drives, which serves all the erasures that were asked for before it began."""

    erasures: list[Erased]
    unsynced: set[Drive]
    problems: list[str] = field(default_factory=list)


class Erasures:
    def __init__(self, holdings: Holdings, writes: Writes, ended: Callable[[Erased], None]) -> None:
        self._holdings, self._writes, self._ended = holdings, writes, ended
        self._waiting: list[Erased] = []
        self._wipe: _Wipe | None = None
        self._zeroing: set[Drive] = set()

    @property
    def holds_writes_back(self) -> bool:
        return bool(self._zeroing or (self._waiting and not self._wipe))

    def add(self, ticket: int, scope: Scope) -> None:
        catalog = self._holdings.catalog
        self._writes.cancel(scope)
        rows = catalog.rows_in(scope)
        self._waiting.append(Erased(ticket, len(rows), int(np.count_nonzero(catalog.tenant[rows] == UNLABELLED))))
        self._holdings.forget(rows)

    def advance(self) -> None:
        if self._wipe or not self._waiting or not self._is_still():
            return
        drives = self._holdings.drives
        self._wipe, self._waiting = _Wipe(self._waiting, set(drives)), []
        self._zeroing = set(drives)
        for drive in drives:
            drive.wipe(partial(self._zeroed, self._wipe, drive))

    def _is_still(self) -> bool:
        """Whether no job is writing, or reading what was dropped. A drive that does not answer fails in `wipe`."""
        catalog, drives = self._holdings.catalog, self._holdings.drives
        if any(drive.writing_objects for drive in drives if drive.usable):
            return False
        return not any(drives[number].usable for number in np.unique(catalog.arena[catalog.hidden_rows()]))

    def _zeroed(self, wipe: _Wipe, drive: Drive, ok: bool) -> None:
        self._zeroing.remove(drive)
        if ok:
            drive.sync(partial(self._synced, wipe, drive))
        else:
            self._synced(wipe, drive, False)

    def _synced(self, wipe: _Wipe, drive: Drive, ok: bool) -> None:
        wipe.unsynced.remove(drive)
        if not ok:
            drive.suspect_all_space()
            wipe.problems.append(f"{drive} {'does not answer' if drive.workers.stalled else 'could not be written'}")
        if not wipe.unsynced:
            self._wipe = None
            for erased in wipe.erasures:
                self._ended(erased._replace(problem="; ".join(wipe.problems)))

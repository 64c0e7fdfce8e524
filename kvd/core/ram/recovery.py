"""Rebuilds the RAM tier from the header table that an earlier daemon left."""

from collections.abc import Sequence

import numpy as np

from kvd.core.columns import RowNumbers
from kvd.core.ram.details import SEGMENT_SHIFT, cells_for
from kvd.core.ram.store import ALGORITHM, RamStore, group_word
from kvd.core.reuse import COHORTS
from kvd.core.space import gaps
from kvd.tenants import UNLABELLED
from shm.table import COMMITTED, RESERVED


def recover(store: RamStore, kept_pages: Sequence[int]) -> dict[int, np.ndarray]:
    """Fill an empty store that knows its groups. `kept_pages` is the size that each segment was found with.

    Returns each team's reservations: hidden rows, held once, which the team may still be writing to.
    """
    table, catalog, details = store.table, store.catalog, store.details
    records = table.records
    whole, damaged = table.scan()
    rows, groups = _known(store, whole)
    details.locate(rows, records["first_cell"][rows], records["word_count"][rows])
    details.cells = table.cells  # only read, until it is known which cells are worth a copy
    sound, extents = _sound(store, rows, groups, kept_pages)
    rows, groups = rows[sound], groups[sound]
    table.erase(whole[~np.isin(whole, rows, kind="table")] if len(rows) else whole)

    details.numbers = RowNumbers(_mask(details.cell_numbers(rows)))
    details.cells = table.cells[: details.numbers.end].copy()
    for segment, space in enumerate(store.spaces):
        used, start = extents[extents[:, 0] >> SEGMENT_SHIFT == segment], segment << SEGMENT_SHIFT
        stop = int((used[:, 0] + used[:, 1]).max(initial=start))
        space.release(gaps(used, start, stop))
        store.usable_pages[segment] = stop - start
    store.suspect(kept_pages)

    catalog.numbers = RowNumbers(_mask(rows))
    catalog.fill(rows, group=groups, holds=1)
    for name in ("key", "parent", "generation", "block", "priority"):
        getattr(catalog, name)[rows] = records[name][rows]
    for group, members in store.by_group(rows):
        _, counts, extents = details.read(members, group.parts)
        catalog.arena[members] = extents[np.cumsum(counts) - counts, 0] >> SEGMENT_SHIFT
    hints = table.hints(rows)
    catalog.used_at[rows], catalog.superseded[rows] = hints >> 9, hints >> 8 & 1
    catalog.cohort[rows] = (hints & 0xFF) % COHORTS
    store.eviction.clock = int(catalog.used_at.max(initial=0))

    committed = records["state"][rows] == COMMITTED
    catalog.tenant[rows[committed]] = records["owner"][rows[committed]]
    store.zero_padding(rows[committed & (catalog.tenant[rows] == UNLABELLED)])  # The first release did not.
    store.set_quotas(store.quota_bytes)
    catalog.publish(rows[committed])
    store.release(rows[committed])
    store.counters["recovered_objects"] = len(catalog)
    store.counters["damaged_headers"] = damaged + len(whole) - len(rows)
    reserved = rows[~committed]
    teams = records["owner"][reserved]
    return {team: reserved[teams == team] for team in np.unique(teams).tolist()}


def _mask(numbers: np.ndarray) -> np.ndarray:
    mask = np.zeros(int(numbers.max(initial=-1)) + 1, bool)
    mask[numbers] = True
    return mask


def _known(store: RamStore, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows that make sense to this daemon, and the numbers of their groups."""
    records, infos = store.table.records, store.catalog.groups
    numbers = {group_word(group): number for number, group in enumerate(infos)}
    words, inverse = np.unique(records["group"][rows], return_inverse=True)
    groups = np.array([numbers.get(word, -1) for word in words.tolist()], np.int32)[inverse]
    parts = np.array([group.parts for group in infos] + [0])[groups]
    known = (groups >= 0) & (records["word_count"][rows] > parts) & (records["algorithm"][rows] == ALGORITHM)
    known &= np.isin(records["state"][rows], (RESERVED, COMMITTED))
    known &= (records["block"][rows] >= 0) & (records["priority"][rows] <= 1)
    return rows[known], groups[known]


def _sound(
    store: RamStore, rows: np.ndarray, groups: np.ndarray, kept_pages: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Which rows have extents of the right size, inside a segment and all their own; and those extents."""
    details = store.details
    sound = np.ones(len(rows), bool)
    all_owners, all_extents = [np.empty(0, np.int64)], [np.empty((0, 2), np.int64)]
    for number in np.flatnonzero(np.bincount(groups)).tolist():
        group, members = store.catalog.groups[number], np.flatnonzero(groups == number)
        _, counts, extents = details.read(rows[members], group.parts)
        sound[members] = np.add.reduceat(extents[:, 1], np.cumsum(counts) - counts) == group.pages
        all_owners.append(np.repeat(members, counts))
        all_extents.append(extents)
    owners, extents = np.concatenate(all_owners), np.concatenate(all_extents)
    order = np.argsort(extents[:, 0])
    owners, extents = owners[order], extents[order]

    starts, stops = extents[:, 0], extents[:, 0] + extents[:, 1]
    limits = np.array([(segment << SEGMENT_SHIFT) + pages for segment, pages in enumerate(kept_pages)])
    wrong = (starts < 0) | (stops == starts) | (stops > limits.take(starts >> SEGMENT_SHIFT, mode="clip"))
    wrong[:-1] |= starts[1:] < stops[:-1]
    wrong[1:] |= starts[1:] < np.maximum.accumulate(stops[:-1])
    sound[owners[wrong]] = False

    cells = details.cell_numbers(rows)
    sound[np.repeat(np.arange(len(rows)), cells_for(details.word_count[rows]))[np.bincount(cells)[cells] > 1]] = False
    return sound, extents[sound[owners]]

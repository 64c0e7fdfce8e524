"""Learns from the traffic how likely an object is to be wanted again.

Every use puts a key into a cohort, by what can be seen then: its role, how often it was used before, and the shape of
the request. A fixed table remembers each key's last use, whether or not the object is still held. The times until the
next use, and the waits still going on, give each cohort's chance of reuse at each age (a life table). From that follow
the hits that an object can still earn for the time that it takes up room.
"""

import numpy as np

# A cohort is one byte: role * _ROLE + earlier uses * _USE + shape of the request.
_USE, _ROLE, COHORTS = 16, 64, 256
_MOST_USES = 3
_BLOCK, _SNAPSHOT, _PRIORITY_SNAPSHOT, _RESUMED_SNAPSHOT = range(4)

_TIME_BITS = 40
_TIME_MASK = (1 << _TIME_BITS) - 1
_STEPS_PER_OCTAVE = 2
_AGES = _TIME_BITS * _STEPS_PER_OCTAVE
_WIDTHS = np.diff(2.0 ** (np.arange(_AGES + 1) / _STEPS_PER_OCTAVE))
_LATER = np.triu(np.ones((_AGES, _AGES), bool))

# Every cohort keeps a small chance of reuse in each step of age, whatever the evidence. Where there is none, this gives
# LRU, with more life for what has been used before.
_LEAST_CHANCE = 0.0005 * np.tile(np.arange(1, _MOST_USES + 2), 4).reshape(-1, 1, 1)
# A cohort leans on all shapes of its role and uses together as much as on so many keys of its own. The blocks of one
# request rise and fall together, so a few hundred of them say little.
_LEANING_KEYS = np.repeat([500, 50, 50, 50], _MOST_USES + 1).reshape(-1, 1, 1)
_HALF_LIFE_TABLES = 2  # evidence halves once so many tables' worth of keys have passed
_SAMPLED_ENTRIES = 1 << 18


def _age_steps(ages: np.ndarray) -> np.ndarray:
    return np.minimum(np.log2(ages.astype(np.float32) + 1) * _STEPS_PER_OCTAVE, _AGES - 1)


def _cohorts(entries: np.ndarray) -> np.ndarray:
    return entries >> _TIME_BITS & COHORTS - 1


def _life_cells(entries: np.ndarray, now: int) -> np.ndarray:
    """The cell of the life table for each entry."""
    return _cohorts(entries) * _AGES + _age_steps(now - entries & _TIME_MASK).astype(np.int64)


def _request_shape(known: np.ndarray) -> int:
    """How much is new, and whether that continues something: a turn of a chat differs from one more document."""
    new = len(known) - int(np.count_nonzero(known))
    return min((2 * new.bit_length() + 1) // 3, 7) * 2 + (2 * new < len(known))


class ReuseModel:
    """Times are the caller's logical clock."""

    def __init__(self, remembered_keys: int) -> None:
        # An entry is 0, or from the top: 15 bits of the key's hash, its cohort, and the time of its last use.
        self._entries = np.zeros(remembered_keys, np.int64)
        self._reused = np.zeros(COHORTS * _AGES)
        self._forgotten = np.zeros(COHORTS * _AGES)
        self._chances = np.zeros((COHORTS, _AGES))
        self._worth = np.zeros((COHORTS, _AGES + 1), np.float32)
        self._current = np.zeros(COHORTS, bool)  # the rows of `_worth` that follow from `_chances`
        self._keys_seen = self._fitted_at = self._fit_due = 0

    def _probe(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each key's slot, its mark, and the entry that is there now."""
        mixed = (keys[:, 0] ^ keys[:, 1] * np.uint64(0xD6E8FEB86659FD93)) * np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed >> np.uint64(1)).view(np.int64)
        slots = (mixed >> 31) * len(self._entries) >> 32
        return slots, mixed >> 16 & 0x7FFF | 1, self._entries[slots]

    def _enter(self, slots: np.ndarray, marks: np.ndarray, cohorts: np.ndarray, now: int) -> None:
        before = self._entries[slots]
        np.add.at(self._forgotten, _life_cells(before[(before >> 48 != marks) & (before != 0)], now), 1.0)
        self._entries[slots] = marks << 48 | cohorts << _TIME_BITS | now & _TIME_MASK
        self._keys_seen += len(slots)

    def remembers(self, keys: np.ndarray) -> np.ndarray:
        _, marks, entries = self._probe(keys)
        return entries >> 48 == marks

    def use(self, keys: np.ndarray, now: int, resume_point: bool) -> np.ndarray:
        """Record that one request wanted these keys, and return their new cohorts."""
        slots, marks, entries = self._probe(keys)
        known = entries >> 48 == marks
        np.add.at(self._reused, _life_cells(entries[known], now), 1.0)
        before = _cohorts(entries)
        role = _RESUMED_SNAPSHOT if resume_point else _BLOCK
        uses = np.minimum(before % _ROLE // _USE + 1, _MOST_USES) * (known & (before // _ROLE == role))
        cohorts = uses * _USE + (role * _ROLE + (0 if resume_point else _request_shape(known)))
        self._enter(slots, marks, cohorts, now)
        return cohorts

    def admit_blocks(self, keys: np.ndarray, now: int) -> np.ndarray:
        """The cohorts of blocks being stored. The lookup that missed them has counted that use already."""
        return self._admit(keys, np.zeros(len(keys), np.int64), now)

    def admit_snapshots(self, keys: np.ndarray, blocks: np.ndarray, priorities: np.ndarray, now: int) -> np.ndarray:
        """A new resume point takes after the request that its block, whose key is in `blocks`, came from."""
        _, marks, entries = self._probe(blocks)
        roles = np.where(priorities, _PRIORITY_SNAPSHOT, _SNAPSHOT)
        return self._admit(keys, roles * _ROLE + _cohorts(entries) % _ROLE * (entries >> 48 == marks), now)

    def _admit(self, keys: np.ndarray, cohorts: np.ndarray, now: int) -> np.ndarray:
        slots, marks, entries = self._probe(keys)
        new = entries >> 48 != marks
        if new.any():
            self._enter(slots[new], marks[new], cohorts[new], now)
        return np.where(new, cohorts, _cohorts(entries))

    def worth(self, cohorts: np.ndarray, ages: np.ndarray, now: int) -> np.ndarray:
        """Expected hits for each unit of time held. Within a cohort it never rises with age."""
        if self._keys_seen >= self._fit_due:
            self._fit(now)
        if not self._current[cohorts].all():
            self._tabulate(np.flatnonzero((np.bincount(cohorts, minlength=COHORTS) > 0) & ~self._current))
        steps = _age_steps(ages)
        whole = steps.astype(np.int32)
        at, table = cohorts.astype(np.int32) * (_AGES + 1) + whole, self._worth.ravel()
        return table[at] + (table[at + 1] - table[at]) * (steps - whole.astype(np.float32))

    def _fit(self, now: int) -> None:
        fading = 0.5 ** ((self._keys_seen - self._fitted_at) / (_HALF_LIFE_TABLES * len(self._entries)))
        self._reused *= fading
        self._forgotten *= fading
        self._fitted_at = self._keys_seen
        self._fit_due = self._keys_seen + max(min(self._keys_seen, len(self._entries)) // 16, 256)
        sample = self._entries[:_SAMPLED_ENTRIES]
        still = np.bincount(_life_cells(sample[sample != 0], now), minlength=len(self._reused))
        waiting = (self._forgotten + still * (len(self._entries) / len(sample))).reshape(-1, _USE, _AGES)
        reused = self._reused.reshape(waiting.shape)
        at_risk = np.cumsum((reused + waiting)[..., ::-1], axis=-1)[..., ::-1] - waiting / 2
        together = reused.sum(1, keepdims=True) / (at_risk.sum(1, keepdims=True) + _LEANING_KEYS)
        chances = _LEAST_CHANCE + (reused + _LEANING_KEYS * together) / (at_risk + _LEANING_KEYS)
        self._chances = chances.reshape(COHORTS, _AGES)
        self._current[:] = False

    def _tabulate(self, cohorts: np.ndarray) -> None:
        """An object would be kept for as long as pays best: the most hits for the time, over any span from now."""
        chances = np.minimum(self._chances[cohorts], 0.9)
        unused = np.cumprod(1 - chances, axis=1) / (1 - chances)  # the share that reaches each age
        hits = np.cumsum((unused * chances)[:, None] * _LATER, axis=2)
        held = np.cumsum((unused * (1 - chances / 2) * _WIDTHS)[:, None] * _LATER, axis=2)
        best = (hits / np.where(_LATER, held, 1)).max(axis=2)
        # A slight slope keeps the order of use among the young, where the best span is the same for all.
        self._worth[cohorts, :_AGES] = np.minimum.accumulate(best, axis=1) * (1 - np.arange(_AGES) / 1024)
        self._current[cohorts] = True

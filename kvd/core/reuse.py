"""Learns from the traffic how likely an object is to be wanted again.

Every use puts a key into a cohort, by what can be seen then: its kind, how often it was used before, and the request.
A fixed table remembers each key's last use, whether or not the object is still held. The times until the next use, and
the waits still going on, give each cohort's chance of reuse at each age (a life table). From that follow the hits that
an object can still earn for the time that it takes up room.
"""

import numpy as np

_USE_LEVELS = 4
_VARIANTS = 8
COHORTS = 2 * _USE_LEVELS * _VARIANTS

_STEPS_PER_OCTAVE = 2
_TIME_BITS = 40
_AGES = _TIME_BITS * _STEPS_PER_OCTAVE
_TIME_MASK = (1 << _TIME_BITS) - 1
_WIDTHS = np.diff(2.0 ** (np.arange(_AGES + 1) / _STEPS_PER_OCTAVE))

_PRIOR_WEIGHT = 256.0  # in keys; those of one request rise and fall together, so a few hundred say little
_MEMORY_KEYS = 4  # old evidence halves once this many tables' worth of keys has passed


def _age_steps(ages: np.ndarray) -> np.ndarray:
    return np.log2(ages.astype(np.float32) + 1) * _STEPS_PER_OCTAVE


def _age_bins(ages: np.ndarray) -> np.ndarray:
    return np.minimum(_age_steps(ages).astype(np.int64), _AGES - 1)


class ReuseModel:
    """Times are the caller's logical clock."""

    def __init__(self, remembered_keys: int) -> None:
        # An entry is 0, or from the top: 16 bits of the key's hash, its cohort, and the time of its last use.
        self._entries = np.zeros(remembered_keys, np.int64)
        self._reused = np.zeros(COHORTS * _AGES)
        self._forgotten = np.zeros(COHORTS * _AGES)
        self._worth = np.zeros((COHORTS, _AGES + 1), np.float32)
        self._seen = 0
        self._fitted_at = -1

    def _probe(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        mixed = ((keys[:, 0] ^ keys[:, 1]) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(1)).view(np.int64)
        slots = (mixed >> 16) % len(self._entries)
        return slots, mixed >> 48 | 1, self._entries[slots]

    def remembers(self, keys: np.ndarray) -> np.ndarray:
        _, marks, entries = self._probe(keys)
        return entries >> 48 == marks

    def use(self, keys: np.ndarray, now: int, resume_point: bool) -> np.ndarray:
        """Record that one request wanted these keys, and return their new cohorts."""
        slots, marks, entries = self._probe(keys)
        known = entries >> 48 == marks
        cohorts = entries >> _TIME_BITS & 0xFF
        self._count(self._reused, entries[known], now)
        self._count(self._forgotten, entries[~known & (entries != 0)], now)
        levels = np.where(known, np.minimum(cohorts // _VARIANTS % _USE_LEVELS + 1, _USE_LEVELS - 1), 0)
        if resume_point:
            cohorts = (_USE_LEVELS + levels) * _VARIANTS + np.where(known, cohorts % _VARIANTS, 0)
        else:
            cohorts = levels * _VARIANTS + self._variant(levels)
        self._entries[slots] = marks << 48 | cohorts << _TIME_BITS | now & _TIME_MASK
        self._seen += len(keys)
        return cohorts

    @staticmethod
    def _variant(levels: np.ndarray) -> int:
        return 0

    def admit(self, keys: np.ndarray, now: int, resume_points: np.ndarray, priorities: np.ndarray) -> np.ndarray:
        """The cohorts of objects being stored. The lookup that missed them has counted the use already."""
        slots, marks, entries = self._probe(keys)
        new = entries >> 48 != marks
        cohorts = np.where(new, resume_points * (_USE_LEVELS * _VARIANTS + priorities), entries >> _TIME_BITS & 0xFF)
        self._count(self._forgotten, entries[new & (entries != 0)], now)
        self._entries[slots[new]] = (marks << 48 | cohorts << _TIME_BITS | now & _TIME_MASK)[new]
        self._seen += len(keys)
        return cohorts

    def _count(self, histogram: np.ndarray, entries: np.ndarray, now: int) -> None:
        if len(entries):
            bins = (entries >> _TIME_BITS & 0xFF) * _AGES + _age_bins(now - entries & _TIME_MASK)
            histogram += np.bincount(bins, minlength=len(histogram))

    def worth(self, cohorts: np.ndarray, ages: np.ndarray, now: int) -> np.ndarray:
        """Expected hits for each unit of time held. Within a cohort it never rises with age."""
        if self._fitted_at < 0 or self._seen - self._fitted_at > min(self._seen, len(self._entries)) // 32:
            self._fit(now)
        steps = np.minimum(_age_steps(ages), _AGES - 1)
        bins = steps.astype(np.int32)
        at = cohorts.astype(np.int32) * (_AGES + 1) + bins
        table = self._worth.ravel()
        return table[at] + (table[at + 1] - table[at]) * (steps - bins).astype(np.float32)

    def _fit(self, now: int) -> None:
        fading = 0.5 ** ((self._seen - self._fitted_at) / (_MEMORY_KEYS * len(self._entries)))
        self._reused *= fading
        self._forgotten *= fading
        self._fitted_at = self._seen
        waiting = self._forgotten.copy()
        self._count(waiting, self._entries[self._entries != 0], now)
        reused, waiting = self._reused.reshape(COHORTS, _AGES), waiting.reshape(COHORTS, _AGES)
        at_risk = np.cumsum((reused + waiting)[:, ::-1], axis=1)[:, ::-1] - waiting / 2
        levels = np.arange(COHORTS) // _VARIANTS % _USE_LEVELS
        prior = (0.02 * (1 + levels))[:, None]
        chance = (reused + _PRIOR_WEIGHT * prior) / (at_risk + _PRIOR_WEIGHT)
        # Keep an object for as long as pays best: the most hits per time over any span that begins now.
        hits, held, best = np.zeros((3, COHORTS, _AGES))
        alive = np.ones((COHORTS, _AGES))
        for span in range(_AGES):
            ahead, rest = chance[:, span:], _AGES - span
            hits[:, :rest] += alive[:, :rest] * ahead
            held[:, :rest] += alive[:, :rest] * (1 - ahead / 2) * _WIDTHS[span:]
            alive[:, :rest] *= 1 - ahead
            np.maximum(best, hits / held, out=best)
        self._worth[:, :_AGES] = np.minimum.accumulate(best, axis=1)

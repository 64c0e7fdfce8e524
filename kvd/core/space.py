"""Free space, and its division into extents. An array of extents is int64 [n, 2]: start and length, in pages."""

import numpy as np


class FreeSpace:
    """The free extents of one address range, sorted and merged."""

    def __init__(self) -> None:
        self.holes = np.empty((0, 2), np.int64)
        self.pages = 0

    def release(self, extents: np.ndarray) -> None:
        if not len(extents):
            return
        self.pages += int(extents[:, 1].sum())
        holes = np.concatenate([self.holes, extents])
        holes = holes[np.argsort(holes[:, 0], kind="stable")]
        starts = holes[:, 0]
        first = np.flatnonzero(np.concatenate([[True], starts[1:] != starts[:-1] + holes[:-1, 1]]))
        self.holes = np.stack([starts[first], np.add.reduceat(holes[:, 1], first)], axis=1)

    def pages_in_holes_of(self, least_pages: int) -> int:
        lengths = self.holes[:, 1]
        return int(lengths[lengths >= least_pages].sum())

    def take(self, pages: int) -> np.ndarray:
        """Extents that add up to `pages`, which must be free: as few as possible, and the last a close fit."""
        if not 0 < pages <= self.pages:
            raise ValueError(f"cannot take {pages} of {self.pages} free pages")
        lengths = self.holes[:, 1]
        order = np.argsort(-lengths, kind="stable")
        totals = np.cumsum(lengths[order])
        whole = int(np.searchsorted(totals, pages))
        rest = pages - (int(totals[whole - 1]) if whole else 0)
        last = order[whole + np.count_nonzero(lengths[order[whole:]] >= rest) - 1]
        taken = self.holes[np.append(order[:whole], last)]
        taken[-1, 1] = rest
        self.holes[order[:whole], 1] = 0
        self.holes[last] += (rest, -rest)
        self.holes = self.holes[self.holes[:, 1] > 0]
        self.pages -= pages
        return taken


def cut(extents: np.ndarray, object_pages: int) -> tuple[np.ndarray, np.ndarray]:
    """Lay equal objects end to end through the extents. Returns how many extents each gets, and those."""
    ends = np.cumsum(extents[:, 1])
    begins = ends - extents[:, 1]
    cuts = np.union1d(begins, np.arange(0, ends[-1], object_pages))
    source = np.searchsorted(begins, cuts, side="right") - 1
    pieces = np.stack([extents[source, 0] + cuts - begins[source], np.diff(cuts, append=ends[-1])], axis=1)
    return np.bincount(cuts // object_pages), pieces


def gaps(used: np.ndarray, start: int, stop: int) -> np.ndarray:
    """What extents that do not overlap leave free between `start` and `stop`."""
    used = used[np.argsort(used[:, 0])]
    begins = np.concatenate([[start], used[:, 0] + used[:, 1]])
    free = np.stack([begins, np.append(used[:, 0], stop) - begins], axis=1)
    return free[free[:, 1] > 0]

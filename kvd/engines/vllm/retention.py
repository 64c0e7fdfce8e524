"""vLLM's retain and release hints: named leases on what requests have stored, which kvd evicts last."""

import time
from collections import defaultdict
from collections.abc import Iterable

from kvd.client import Index

MAX_LEASES = 4096
_Name = tuple[int, str]
"""A tenant's label, so that none can end another's lease, and the lease's id."""


class Retention:
    def __init__(self, index: Index) -> None:
        self._index = index
        self._leases: dict[_Name, dict[tuple[str, bytes], float]] = {}
        """For each lease: until when it retains each group's key."""

    def retain(self, name: _Name, objects: set[tuple[str, bytes]], duration_s: float) -> None:
        now_s = time.monotonic()
        lease = {one: until_s for one, until_s in self._leases.pop(name, {}).items() if until_s > now_s}
        self._leases[name] = lease | {one: max(now_s + duration_s, lease.get(one, 0.0)) for one in objects}
        self._touch(objects, duration_s)
        if len(self._leases) > MAX_LEASES:
            self.release(next(iter(self._leases)))

    def release(self, name: _Name) -> None:
        now_s, objects = time.monotonic(), set(self._leases.pop(name, ()))
        for lease in self._leases.values() if objects else ():
            objects -= {one for one in objects & lease.keys() if lease[one] > now_s}
        self._touch(objects, 0.0)

    def _touch(self, objects: Iterable[tuple[str, bytes]], duration_s: float) -> None:
        keys: defaultdict[str, bytes] = defaultdict(bytes)
        for group, key in objects:
            keys[group] += key
        self._index.touch(keys, duration_s)

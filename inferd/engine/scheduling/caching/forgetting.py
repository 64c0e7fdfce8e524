"""Drops the device's copies of what kvd erases, so that they neither hit nor are stored again."""

import weakref

from inferd.engine.scheduling.caching.cache import Cache
from inferd.engine.scheduling.caching.publisher import Publisher
from inferd.engine.scheduling.origins import Origin
from kvd.client import Forgetting


class Forgetter:
    def __init__(self, cache: Cache, publisher: Publisher) -> None:
        self._cache = cache
        self._publisher = publisher
        self._origins: weakref.WeakSet[Origin] = weakref.WeakSet()
        """Those that a request or a page still refers to."""
        self._unconfirmed: list[tuple[Forgetting, set[int]]] = []
        """Each with the stores that it waits for."""

    @property
    def is_idle(self) -> bool:
        return not self._unconfirmed

    def new_origin(self, tenant: int) -> Origin:
        self._origins.add(origin := Origin(tenant))
        return origin

    def forget(self, notice: Forgetting) -> None:
        if covered := [origin for origin in self._origins if notice.covers(origin.tenant, origin.arrival_s)]:
            for origin in covered:
                origin.forgotten = True
                self._origins.remove(origin)
            for pool in self._cache.pools:
                pool.drop_forgotten()
        self._publisher.flush()
        self._unconfirmed.append((notice, set(self._publisher.stores_under_way)))

    def confirm(self) -> None:
        """Only rank 0 hears of a forgetting, so it answers for the stores of all ranks."""
        while self._unconfirmed and self._unconfirmed[0][1].isdisjoint(self._publisher.stores_under_way):
            self._unconfirmed.pop(0)[0].done()

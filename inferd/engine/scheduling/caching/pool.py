"""The pages or state slots of one cache group: who holds them, and which can be found again by key."""

from collections import OrderedDict
from collections.abc import Callable

from inferd.engine.scheduling.origins import Origin


class Pool:
    """Units are numbered from 1; 0 means none. A published unit that nobody holds stays findable until it is needed."""

    def __init__(self, units: int) -> None:
        self.units = units
        self.on_change: Callable[[list[bytes], bool], None] = lambda keys, present: None
        """Is told of all keys that become findable, or stop being so."""
        self._free = list(range(units, 0, -1))
        self._holders = [0] * (units + 1)
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._origins: dict[int, Origin] = {}
        """Current for the units that have a key."""
        self._valued: set[int] = set()
        # Both in the order of eviction. All spare units go before the first valued one.
        self._idle_spare: OrderedDict[int, None] = OrderedDict()
        self._idle_valued: OrderedDict[int, None] = OrderedDict()

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle_spare) + len(self._idle_valued)

    def find(self, key: bytes) -> int:
        return self._by_key.get(key, 0)

    def find_all(self, keys: list[bytes]) -> list[int]:
        find = self._by_key.get
        return [find(key, 0) for key in keys]

    def is_held(self, unit: int) -> bool:
        return self._holders[unit] > 0

    def allocate(self) -> int:
        """A held unit with no key, or 0 when all are held."""
        if self._free:
            unit = self._free.pop()
        elif idle := self._idle_spare or self._idle_valued:
            unit, _ = idle.popitem(last=False)
            del self._by_key[key := self._keys.pop(unit)]
            self.on_change([key], False)
            self._valued.discard(unit)
        else:
            return 0
        self._holders[unit] = 1
        return unit

    def allocate_many(self, count: int) -> list[int]:
        """`allocate`, so many times."""
        rest = max(0, len(self._free) - count)
        units, self._free[rest:] = self._free[rest:][::-1], []
        for unit in units:
            self._holders[unit] = 1
        return units + [self.allocate() for _ in range(count - len(units))]

    def hold(self, unit: int) -> None:
        if not self._holders[unit]:
            del self._idle(unit)[unit]
        self._holders[unit] += 1

    def release(self, unit: int) -> None:
        assert self._holders[unit] > 0, f"unit {unit} is not held"
        self._holders[unit] -= 1
        if self._holders[unit]:
            return
        if unit in self._keys:
            self._idle(unit)[unit] = None
        else:
            self._free.append(unit)

    def publish(self, unit: int, key: bytes, origin: Origin) -> None:
        """Makes a held unit findable, unless another already has this key. It must never be written again."""
        if key not in self._by_key and not origin.forgotten:
            self._by_key[key] = unit
            self._keys[unit] = key
            self._origins[unit] = origin
            self.on_change([key], True)

    def publish_all(self, units: list[int], keys: list[bytes], valued: bool, origin: Origin) -> None:
        """`publish` for a whole hit, and with `valued` also `set_valued`."""
        if self._by_key.keys().isdisjoint(keys) and not origin.forgotten:
            self._by_key.update(zip(keys, units, strict=True))
            self._keys.update(zip(units, keys, strict=True))
            self._origins.update(dict.fromkeys(units, origin))
            self._valued.update(units if valued else ())
            self.on_change(keys, True)
            return
        for unit, key in zip(units, keys, strict=True):
            self.publish(unit, key, origin)
            if valued:
                self.set_valued(key, True)

    def set_valued(self, key: bytes, valued: bool) -> None:
        if not (unit := self._by_key.get(key)):
            return
        if idle := not self._holders[unit]:
            del self._idle(unit)[unit]
        (self._valued.add if valued else self._valued.discard)(unit)
        if idle:
            self._idle(unit)[unit] = None

    def forget(self) -> None:
        """Drops every key."""
        self._unpublish([*self._idle_spare, *self._idle_valued, *filter(self.is_held, self._keys)])

    def drop_forgotten(self) -> None:
        self._unpublish([unit for unit in self._keys if self._origins[unit].forgotten])

    def _unpublish(self, units: list[int]) -> None:
        """Held units stay with their holders."""
        self.on_change([self._keys[unit] for unit in units], False)
        for unit in units:
            if not self._holders[unit]:
                del self._idle(unit)[unit]
                self._free.append(unit)
            del self._by_key[self._keys.pop(unit)]
            self._valued.discard(unit)

    def _idle(self, unit: int) -> OrderedDict[int, None]:
        return self._idle_valued if unit in self._valued else self._idle_spare

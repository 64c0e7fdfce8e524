import logging
from collections import Counter

import pytest

from kvd.core.forgetting.erasures import Erasures
from kvd.core.machine import Machine
from kvd.core.ram.store import RamStore
from kvd.core.ram.wiping import Wiper
from shm.table import HeaderTable
from tests.support.simulator import simulate

_HAPPENINGS = [
    *("restarts", "killed mid-request", "recovered", "set aside", "late writes", "repeated", "reattached"),
    *("stored", "stored by a team", "read", "evicted", "fetched", "disk faults", "failed validation"),
    *("final evictions", "failed evictions", "erased", "expired", "reboots", "evictions cut short by a kill"),
    *("evictions during a fetch", "evictions during a store"),
]


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.CRITICAL)


@pytest.mark.parametrize("first", range(0, 1000, 250))
def test_no_wrong_byte_leak_or_exceeded_budget(first):
    seen = sum((simulate(seed, 48 if seed % 25 else 300) for seed in range(first, first + 250)), Counter())
    assert [name for name in _HAPPENINGS if not seen[name]] == []


def test_a_seed_replays_exactly():
    assert [simulate(seed, 100) for seed in range(4)] == [simulate(seed, 100) for seed in range(4)]


@pytest.mark.parametrize(
    ("owner", "method", "bug"),
    [
        (RamStore, "record_reservation", lambda *_: None),
        (RamStore, "_release_space", lambda *_: None),
        (Machine, "_end_all", lambda *_: None),
        (Wiper, "sweep", lambda *_: []),
        (RamStore, "still_hidden", lambda _, rows, __: rows[:0]),
        (HeaderTable, "clear_void_records", lambda *_: None),
        (Erasures, "_expire", lambda *_: None),
    ],
)
def test_the_simulator_finds_a_planted_bug(monkeypatch, owner, method, bug):
    monkeypatch.setattr(owner, method, bug)
    with pytest.raises(AssertionError):
        for seed in range(100):
            simulate(seed, 150)

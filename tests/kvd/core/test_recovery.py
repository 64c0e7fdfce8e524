import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvd import protocol
from shm.table import CELL_BYTES, RECORD
from shm.version import PREAMBLE
from tests.support.daemon.core_rig import Rig
from tests.support.daemon.wire import KV, chain

MANY_PARTS = protocol.GroupSpec("state", "state", 8192, parts=16)  # its checksums take three cells
KEYS = chain("chat", 10)
fuzz = settings(derandomize=True, deadline=None, max_examples=150, database=None)


def filled():
    rig = Rig(pages=64)
    client = rig.client([KV, MANY_PARTS])
    assert client.put(KEYS) + client.put(KEYS, [3, 6, 9], group=1) == 13
    return rig, client


@pytest.mark.parametrize("end", ["hello", "death"])
def test_a_reservation_stays_set_aside_until_every_rank_has_drained_or_died(end):
    rig = Rig(pages=16)
    ranks = [rig.client(team=7), rig.client(team=7)]
    _, reserved = ranks[1].reserve(chain("late", 2))
    rig.restart(ranks)
    rig.restart(ranks)
    ranks[0].hello()
    assert ranks[0].put(chain("new", 4)) == 2
    ranks[1].write(chain("late", 2), reserved)
    assert ranks[0].get(chain("new", 4)) == [0, 1]
    ranks[1].hello() if end == "hello" else ranks[1].die()
    assert ranks[0].put(chain("new", 4)) == 2
    rig.audit(idle=True)


def test_an_evicted_object_does_not_come_back():
    rig, client = filled()
    client.lookup(KEYS, release=False)
    assert client.ask(protocol.Evict("space")).objects == 13
    rig.restart([client])
    assert not rig.visible()
    rig.audit(idle=True)


@fuzz
@given(area=st.integers(0, 1), start=st.integers(0, 1400), junk=st.binary(min_size=1, max_size=200), cut=st.booleans())
def test_damage_to_the_table_costs_only_the_objects_that_it_touches(area, start, junk, cut):
    rig, client = filled()
    data, before = rig.areas[area].data, rig.visible()
    stop = len(data) if cut else start + len(junk)
    untouched = set()
    for row in range(13):
        cells = rig.store.details.cell_numbers(np.array([row])) * CELL_BYTES
        starts, size = (cells, CELL_BYTES) if area else ([len(PREAMBLE) + row * RECORD.itemsize], RECORD.itemsize)
        if all(at + size <= start or at >= stop for at in starts):
            untouched.add((rig.store.catalog.key[row].tobytes(), int(rig.store.catalog.generation[row])))
    if cut:
        rig.areas[area].data = data[:start].copy()
    else:
        data[start:stop] = np.frombuffer(junk, np.uint8)[: len(data[start:stop])]
    rig.restart()
    assert untouched <= rig.visible() <= before
    rig.audit(idle=True)
    client.hello()
    client.put(KEYS)
    assert client.get(KEYS) == list(range(10))


_WORDS = st.one_of(st.integers(0, 40), st.integers(0, 70 << 20), st.integers(0, 2**64 - 1))


@fuzz
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 12), st.integers(1, 11), _WORDS), min_size=1, max_size=3))
def test_nonsense_under_a_right_check_never_breaks_the_pool(edits):
    rig, client = filled()
    table = rig.store.table
    for in_cells, number, word, value in edits:
        (table.cells if in_cells else table.records.view(np.uint64).reshape(-1, 12))[
            number, word % 8 if in_cells else word
        ] = value
    table.records["check"][:13] = table._checks(np.arange(13))
    rig.restart()
    rig.audit(idle=True)
    client.hello()
    assert client.put(chain("new", 16)) == 16 and len(client.get(chain("new", 16))) == 16
    rig.audit(idle=True)

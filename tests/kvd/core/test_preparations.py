"""Room that a client gets before it knows the keys."""

import pytest

from kvd import protocol
from kvd.core.ram.store import RamStore
from tests.support.core_rig import Rig
from tests.support.wire import KV, STATE, chain


@pytest.fixture
def rig(monkeypatch):
    """64 objects of `KV`, of which a client may prepare 4, and all clients together 8."""
    monkeypatch.setattr(RamStore, "HEADROOM_PAGES", 16)
    monkeypatch.setattr(RamStore, "HEADROOM_SHARE", 8)
    return Rig(pages=256)


def used_bytes(client):
    (namespace,) = client.ask(protocol.ListNamespaces()).namespaces
    assert namespace.used_bytes == client.status().tiers[0].used_bytes
    return namespace.used_bytes


def test_prepared_room_counts_as_free_until_it_is_filled_and_then_outlives_a_kill(rig):
    client, keys = rig.client(), chain("chat", 4)
    assert client.hello().prepare_bytes == 4 * KV.object_bytes
    room = client.prepare(4)
    assert (used_bytes(client), client.status().reserved_objects, client.present(keys)) == (0, 0, [])
    assert client.fill(room, keys).visible == 4
    assert used_bytes(client) == client.status().counters["stored_bytes"] == 4 * KV.object_bytes
    assert client.fill(room, keys).code == "not_found"
    rig.audit(idle=True)
    rig.restart()
    client.hello()
    assert client.get(keys) == [0, 1, 2, 3]


def test_a_key_that_is_there_already_keeps_its_object_and_gains_the_priority(rig):
    client, keys = rig.client(), chain("chat", 3)
    client.put(keys, [1])
    before = rig.visible()
    assert client.fill(client.prepare(4), keys, [0, 1, 2, 2], priority=1).visible == 2
    assert before < rig.visible() and client.get(keys) == [0, 1, 2]
    assert rig.store.catalog.priority[rig.store.catalog.visible_rows()].tolist() == [1, 1, 1]
    rig.audit(idle=True)


def test_room_is_bounded_for_each_client_and_for_all(rig):
    first, second, third = (rig.client() for _ in range(3))
    assert not first.prepare(5)
    assert first.prepare(1) and not first.prepare(1)
    assert second.prepare(4) and not third.prepare(4) and third.prepare(3)


def test_a_small_pool_prepares_nothing():
    client = Rig().client()
    assert client.hello().prepare_bytes == 0 and not client.prepare(1)


def test_a_full_pool_gives_up_only_its_headroom_however_often_it_is_asked(rig):
    client = rig.client()
    for number in range(8):
        client.put(chain(number, 8))
        rig.advance(0.01)
    for _ in range(3):
        request, _ = client.prepare(4)
        client.ask(protocol.Release([request]))
    assert len(rig.visible()) == 60 and len(client.present(chain(7, 8))) == 8
    for number in range(8, 11):
        assert client.fill(client.prepare(4), chain(number, 4)).visible == 4
    assert len(rig.visible()) == 64


def test_a_quota_is_kept_even_if_it_comes_after_the_room(rig):
    client, keys = rig.client(), chain("chat", 4)
    room = client.prepare(4)
    client.ask(protocol.SetQuota("space", 3 * KV.object_bytes))
    assert client.fill(room, keys).visible == 3
    assert client.get(keys) == [0, 1, 2] and not client.prepare(1)
    rig.audit(idle=True)


@pytest.mark.parametrize("end", ["release", "hello", "die"])
def test_room_ends_like_a_reservation(rig, end):
    client = rig.client()
    request, _ = client.prepare(4)
    client.ask(protocol.Release([request])) if end == "release" else getattr(client, end)()
    assert rig.store.free_pages == 256
    rig.audit(idle=True)


def test_after_a_restart_a_late_copy_into_the_room_harms_nobody(rig):
    writer = rig.client()
    _, places = writer.prepare(4)
    rig.restart([writer])
    other, keys = rig.client(), chain("other", 60)
    assert other.put(keys) == 60
    writer.write(chain("late", 4), [(block, *place) for block, place in enumerate(places)])
    assert len(other.get(keys)) == 60
    writer.hello()
    rig.audit(idle=True)


@pytest.mark.parametrize("change", [{"group": 1}, {"checksums": bytes(8)}, {"priorities": b"\2\0"}, {"blocks": b""}])
def test_a_malformed_fill_leaves_the_room_as_it_was(rig, change):
    client, keys = rig.client([KV, STATE]), chain("chat", 2)
    room = client.prepare(2)
    assert client.fill(room, keys, **change).code == "malformed"
    assert client.fill(room, chain("chat", 1)).code == "malformed"
    assert client.fill(room, keys).visible == 2

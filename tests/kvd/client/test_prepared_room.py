"""Stores whose first batch goes into room that was asked for ahead."""

import dataclasses

import numpy as np
import pytest

from kvd import protocol
from kvd.client import room
from kvd.client.connection import Connection
from tests.support.cache_engine import DEVICES, HYBRID, WAIT_S, CacheEngine, Prompt, in_place, restore
from tests.support.wire import wait_until

_SERVE = "from kvd.core.ram.store import RamStore; RamStore.HEADROOM_PAGES = 16; from kvd.cli import main; main()"


@pytest.fixture
def daemon(start_daemon, monkeypatch):
    """A first batch is 4 pages of the hybrid's cache."""
    monkeypatch.setattr(room, "_FIRST_BATCH_BYTES", 16 * 4096)
    return start_daemon(program=("-c", _SERVE))


@pytest.fixture
def sent(monkeypatch):
    """The kinds of the requests that write."""
    kinds, real_send = [], Connection.send

    def send(self, body, on_reply=None):
        if isinstance(body, protocol.Prepare | protocol.Fill | protocol.Reserve):
            kinds.append(type(body).__name__)
        return real_send(self, body, on_reply)

    monkeypatch.setattr(Connection, "send", send)
    return kinds


def store(client, salt, blocks=6):
    return client.store(Prompt(blocks, salt).items(kv=in_place(blocks))).result(WAIT_S)


@pytest.mark.parametrize("device", DEVICES)
def test_a_large_store_after_another_copies_before_it_asks(daemon, connect, sent, device):
    engine = CacheEngine(device, HYBRID[:1])
    client = connect(daemon, engine.groups)
    assert [store(client, 0), store(client, 1, blocks=3), store(client, 2)] == [6, 3, 6]
    assert sent[:6] == ["Reserve", "Reserve", "Prepare", "Reserve", "Reserve", "Fill"]
    assert restore(client, Prompt(6, 2), kv=[(block, 6 + block) for block in range(6)]) == set()
    assert np.array_equal(engine.objects("kv")[6:], engine.objects("kv")[:6])
    assert store(client, 2) == 0
    assert daemon.status().tiers[0].used_bytes == 15 * 4 * 4096


def test_the_room_follows_the_group_that_is_stored(daemon, connect, sent):
    (kv,) = CacheEngine("cpu", HYBRID[:1]).groups
    client = connect(daemon, [kv, dataclasses.replace(kv, name="other")])
    for salt, name in enumerate(["kv", "other", "other"]):
        assert client.store(Prompt(4, salt).items(**{name: in_place(4)})).result(WAIT_S) == 4
    assert sent[:5] == ["Reserve", "Prepare", "Reserve", "Prepare", "Fill"]


def test_a_restarted_daemon_s_pages_are_not_taken_for_the_old_room(daemon, connect, sent):
    engine = CacheEngine("cpu", HYBRID[:1])
    client = connect(daemon, engine.groups)
    store(client, 0)
    wait_until(lambda: "Prepare" in sent)
    session = client._attachment.session
    daemon.kill()
    daemon.start()
    wait_until(lambda: client._attachment.session not in (None, session))
    assert store(connect(daemon, CacheEngine("cpu", HYBRID[:1], seed=1).groups), 1) == store(client, 2) == 6
    assert "Fill" not in sent
    assert all(restore(client, Prompt(6, salt), kv=in_place(6)) == set() for salt in range(3))


def test_a_failed_copy_gives_the_room_back(daemon, connect, sent):
    client = connect(daemon, CacheEngine("cpu", HYBRID[:1]).groups)
    store(client, 0)
    client._loader._copier.store = lambda *_: 1 / 0
    assert store(client, 1) == 0
    del client._loader._copier.store
    assert store(client, 1) == 6 and sent.count("Fill") == 1


def test_ranks_and_clients_of_a_daemon_without_room_never_ask(daemon, shared_daemon, connect, sent):
    (kv,) = CacheEngine("cpu", HYBRID[:1]).groups
    rank = connect(daemon, [dataclasses.replace(kv, arrays=[kv.arrays[0][:, :2]], parts=4)])
    for client in (rank, connect(shared_daemon, [kv])):
        store(client, 0)
        client.close()
    assert set(sent) == {"Reserve"}

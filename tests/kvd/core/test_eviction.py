import random

import pytest

from benchmarks.pool_fill import measure
from kvd import protocol
from kvd.protocol import GroupSpec
from tests.support.daemon.core_rig import Rig
from tests.support.daemon.wire import chain

KV = GroupSpec("kv", "paged", 4096)
STATE = GroupSpec("state", "state", 8192)
WINDOW = GroupSpec("window", "window", 4096, window_blocks=2)


def press(rig, pages):
    """Make the daemon evict for so many pages, and give them back."""
    client = rig.client([KV], "pressure")
    client.reserve(chain("pressure", pages))
    client.die()


def chat(client, name, blocks, priority=0):
    keys = chain(name, blocks)
    client.lookup(keys)
    client.put(keys)
    client.put(keys, [blocks - 1], group=1, priority=priority)
    return keys


def test_the_chain_unused_for_longest_goes_first_and_from_its_tail():
    rig = Rig(pages=24)
    client, chains = rig.client([KV]), [chain(name, 8) for name in "abc"]
    for keys in chains:
        client.put(keys, range(4))
        client.put(keys, range(4, 8))
    client.lookup(chains[0])
    press(rig, 11)
    assert [client.present(keys) for keys in chains] == [list(range(8)), [], list(range(5))]


def test_blocks_that_an_engine_holds_count_as_used():
    rig = Rig(pages=8)
    client, older, newer = rig.client([KV]), chain("older", 4), chain("newer", 4)
    client.put(older)
    client.put(newer)
    assert not client.lookup(older, [[(0, 4)]]).leased[0].indices
    press(rig, 4)
    assert client.present(older) == [0, 1, 2, 3] and client.present(newer) == []


def test_a_new_block_saves_a_chain_that_was_next_in_line():
    rig = Rig(pages=640)
    client, oldest = rig.client([KV]), chain("oldest", 13)
    client.put(oldest, range(12))
    client.put(chain("others", 628))
    press(rig, 2)
    client.put(oldest, [10])
    press(rig, 8)
    assert client.present(oldest) == list(range(11))


def test_blocks_past_the_last_snapshot_go_before_an_older_chat():
    rig = Rig(pages=30)
    client = rig.client([KV, STATE])
    older, newer = chat(client, "older", 6), chat(client, "newer", 4)
    client.put(chain("newer", 10))
    chat(client, "newest", 8)
    press(rig, 6)
    assert client.present(chain("newer", 10)) == [0, 1, 2, 3]
    assert client.positions(older) == [6] and client.positions(newer) == [4]


def test_blocks_whose_snapshot_is_about_to_come_are_spared():
    rig = Rig(pages=32)
    client = rig.client([KV, STATE])
    for name in range(4):
        chat(client, name, 6)
    assert client.positions(chat(client, "newest", 6)) == [6]


@pytest.mark.parametrize("resuming", [STATE, WINDOW])
def test_what_has_lost_an_ancestor_goes_first(resuming):
    rig = Rig(pages=16)
    client, older, broken = rig.client([KV, resuming]), chain("older", 6), chain("broken", 6)
    for keys in (older, broken):
        client.put(keys)
        client.put(keys, [5] if resuming is STATE else [4, 5], group=1)
    client.ask(protocol.Invalid(0, broken[1], client.lookup(broken).leased[0].generations[8:16]))
    press(rig, 7)
    assert client.present(broken) == [0] and client.present(broken, 1) == [] and client.positions(older) == [6]


def test_a_busy_chats_old_snapshots_do_not_evict_a_paused_one():
    rig = Rig(pages=44)
    client = rig.client([KV, STATE])
    paused = chat(client, "paused", 6)
    for blocks in range(1, 25):
        busy = chat(client, "busy", blocks)
        client.ask(protocol.Supersede(1, b"".join(busy[-2:-1])))
    assert client.status().counters["evicted_objects"] > 15
    assert client.positions(paused) == [6] and client.positions(busy)[-1] == 24


@pytest.mark.parametrize("priority", [0, 1])
def test_a_hybrid_and_a_plain_model_with_the_same_traffic_keep_their_chats_about_as_long(priority):
    rig = Rig(pages=600)
    hybrid, plain = rig.client([KV, GroupSpec("state", "state", 10 * 4096)], "hybrid"), rig.client([KV], "plain")
    for name in range(200):
        chat(hybrid, name, 10, priority)
        plain.lookup(chain(name, 10))
        plain.put(chain(name, 10))
    kept = [sum(bool(client.positions(chain(name, 10))) for name in range(200)) for client in (hybrid, plain)]
    assert min(kept) >= 15  # of 20 each


def test_a_priority_snapshot_outlives_the_later_ones_of_a_tool_loop():
    rig = Rig(pages=64)
    client, keys = rig.client([KV, STATE]), chain("chat", 12)
    client.put(keys)
    client.put(keys, [6], group=1, priority=1)
    client.put(keys, [7, 8, 9, 10, 11], group=1)
    chat(client, "later", 38)
    press(rig, 12)
    assert client.positions(keys) == [7]


def test_optional_blocks_stay_and_go_with_the_blocks_that_they_serve():
    rig = Rig(pages=16)
    client, keys = rig.client([KV, GroupSpec("drafts", "optional", 4096)]), chain("chat", 8)
    client.put(keys, group=1)
    client.put(keys)
    press(rig, 6)
    assert client.present(keys) == client.present(keys, 1) == [0, 1, 2, 3, 4]


def test_parents_that_form_a_ring_are_evicted_like_any_orphan():
    rig = Rig(pages=4)
    client, keys = rig.client([KV]), chain("ring", 2)
    client.put(chain("good", 2))
    client.ask(protocol.Reserve(0, b"".join(keys), b"".join(keys[::-1]), b"\1\0\0\0" * 2, bytes(2)))
    assert client.ask(protocol.Commit(client.last_request, 0, bytes(16))).visible == 2
    press(rig, 2)
    assert client.present(chain("good", 2)) == [0, 1]


def test_a_quota_evicts_only_its_own_namespace_and_outlives_the_daemon():
    rig = Rig(pages=32)
    bystander, limited = rig.client([KV], "bystander"), rig.client([KV], "limited")
    bystander.put(chain("chat", 8))
    limited.put(chain("chat", 12))
    limited.ask(protocol.SetQuota("limited", 6 * 4096))
    assert limited.present(chain("chat", 12)) == list(range(6))
    rig.restart()
    bystander.hello()
    limited.hello()
    assert [limited.put(chain(name, 10)) for name in range(10)] == [6] * 10
    used = {info.name: info.used_bytes // 4096 for info in limited.ask(protocol.ListNamespaces()).namespaces}
    assert used == {"bystander": 8, "limited": 6}


def test_a_pin_outlives_pressure_and_the_daemon_until_it_is_lifted():
    rig = Rig(pages=16)
    client, keys = rig.client([KV]), chain("chat", 8)
    client.put(keys)
    assert client.ask(protocol.Pin("misspelt")).code == "not_found"
    client.ask(protocol.Pin("space"))
    rig.restart()
    client.hello()
    press(rig, 16)
    assert len(client.present(keys)) == 8
    client.ask(protocol.Pin("space", False))
    press(rig, 16)
    assert client.present(keys) == []


def test_an_object_that_cannot_fit_evicts_nothing():
    rig = Rig(pages=16)
    pinned, other = rig.client([KV], "pinned"), rig.client([KV, GroupSpec("state", "state", 9 * 4096)])
    pinned.put(chain("chat", 8))
    pinned.ask(protocol.Pin("pinned"))
    other.put(chain("chat", 8))
    assert other.put(chain("chat", 1), group=1) == 0 and len(rig.visible()) == 16


def test_the_order_of_use_outlives_a_kill():
    rig = Rig(pages=32)
    client, names = rig.client([KV]), list(range(8))
    for name in names:
        client.put(chain(name, 4))
    random.Random(1).shuffle(names)
    for name in names[:4]:
        client.lookup(chain(name, 4))
    rig.advance(1)
    rig.restart()
    client.hello()
    press(rig, 16)
    assert {name for name in names if client.present(chain(name, 4))} == set(names[:4])


def test_mixed_real_sizes_keep_the_pool_full_and_the_copies_large():
    lowest, _, _, in_large_copies = measure(24 << 30, turnovers=8)
    assert lowest >= 0.9 and in_large_copies >= 0.9

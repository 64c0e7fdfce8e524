import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvd import protocol
from kvd.core.machine import RESERVE_WAIT_S
from kvd.core.ram import namespaces
from kvd.core.requests.reservations import STRAGGLER_S
from kvd.protocol import Envelope, GroupSpec
from tests.support.daemon.core_rig import DiskRig, Rig
from tests.support.daemon.wire import KV, STATE, chain, object_key, reserve_request, unpack

WINDOW = GroupSpec("window", "window", 4096, window_blocks=3)
DRAFTS = GroupSpec("drafts", "optional", 512)
_BLOCK_SETS = st.lists(st.sets(st.integers(0, 7)), min_size=4, max_size=4)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(missing=st.lists(st.sets(st.integers(0, 7), max_size=2), min_size=4, max_size=4), held=_BLOCK_SETS)
def test_a_lookup_gives_the_positions_valid_in_all_groups_and_leases_what_serves_them(missing, held):
    client, keys = Rig().client([KV, STATE, WINDOW, DRAFTS]), chain("chat", 8)
    stored = [set(range(8)) - blocks for blocks in missing]
    for group, blocks in enumerate(stored):
        client.put(keys, sorted(blocks), group)
    found = client.lookup(keys, [[(block, block + 1) for block in blocks] for blocks in held])

    def needs(position):
        return [set(range(position)), {position - 1}, set(range(max(position - 3, 0), position)), set(range(position))]

    positions = [p for p in range(1, 9) if all(needs(p)[group] <= stored[group] | held[group] for group in range(3))]
    assert np.frombuffer(found.positions, np.int32).tolist() == positions
    assert found.fork == min(missing[0] - held[0], default=8)
    for group in range(4):
        assert list(found.tiers[group]) == [block in stored[group] for block in range(8)]
        serving = set().union(*(needs(position)[group] for position in positions))
        assert client.check(keys, found.leased[group], group) == (sorted(serving & stored[group] - held[group]), [])


def test_unequal_groups_fill_the_pool_to_its_last_byte_and_read_back():
    rig = Rig(pages=74)
    client, keys = rig.client([KV, GroupSpec("state", "state", 40960, 2)]), chain("chat", 11)
    assert client.put(keys) + client.put(keys, [3, 7, 10], group=1) == 14
    status = client.status()
    assert status.payload_bytes == status.tiers[0].capacity_bytes and status.counters["evicted_objects"] == 0
    assert client.get(keys) == list(range(11)) and client.get(keys, group=1) == [3, 7, 10]


def test_a_pool_of_512_gib_hands_out_every_byte_once_and_recovers_them():
    rig = Rig(pages=512 << 18, payload=False)
    client, keys = rig.client([GroupSpec("kv", "paged", 1 << 30)]), chain("chat", 512)
    request, reserved = client.reserve(keys)
    assert [extents for *_, extents in reserved] == [[[0, block << 30, 1 << 30]] for block in range(512)]
    client.ask(protocol.Commit(request, 0, bytes(8 * 512)))
    rig.restart()
    client.hello()
    assert unpack(client.lookup(keys).leased[0])[-1][3] == [[0, 511 << 30, 1 << 30]]


def test_a_large_object_is_pieced_together_from_what_small_ones_leave():
    rig = Rig(pages=64)
    small, large = rig.client([GroupSpec("kv", "paged", 4096)]), rig.client([GroupSpec("kv", "paged", 81920)], "large")
    for name in range(64):
        small.put(chain(name, 1))
    for name in range(0, 64, 2):
        small.lookup(chain(name, 1), release=False)
    assert large.put(chain("large", 1)) == 1 and large.get(chain("large", 1)) == [0]
    assert 20 <= small.status().counters["evicted_objects"] <= 23


def test_nothing_is_visible_before_its_commit_and_the_first_commit_wins():
    rig, keys = Rig(), chain("chat", 2)
    stalled, quick = rig.client(), rig.client()
    request, reserved = stalled.reserve(keys)
    assert quick.positions(keys) == [] and quick.put(keys) == 2
    winners = rig.visible()
    assert stalled.ask(protocol.Commit(request, 0, stalled.write(keys, reserved))).visible == 0
    assert rig.visible() == winners and stalled.get(keys) == [0, 1] and stalled.reserve(keys)[1] == []
    rig.audit(idle=True)


def test_a_team_shares_a_reservation_which_shows_once_all_parts_are_in():
    rig, keys = Rig(pages=16), chain("chat", 2)
    first, second, other = rig.client(team=7), rig.client(team=7), rig.client()
    assert first.put(keys, parts=range(1)) == 0 and other.positions(keys) == []
    for name in range(5):  # a full pool does not push out what waits for the other rank
        other.put(chain(name, 2))
    assert second.put(keys, parts=range(1, 2)) == 2 and other.get(keys) == [0, 1]
    rig.audit(idle=True)


@pytest.mark.parametrize("end", ["time", "death", "need"])
def test_an_object_that_a_team_never_completes_is_freed(end):
    rig = Rig(pages=8)
    rank = rig.client(team=7)
    rank.put(chain("chat", 2), parts=range(1))
    assert rank.status().reserved_objects == 2
    if end == "time":
        rig.advance(STRAGGLER_S + 1)
    elif end == "death":
        rank.die()
    else:
        assert rig.client().put(chain("other", 2)) == 2
    rig.audit(idle=True)


def test_leases_and_reservations_keep_their_space_but_only_leases_expire():
    rig, keys = Rig(pages=16), chain("chat", 2)
    reader, writer, other = rig.client(), rig.client(), rig.client()
    reader.put(keys)
    found = reader.lookup(keys, release=False)
    writer.reserve(chain("unfinished", 2))
    assert other.ask(reserve_request(0, chain("other", 4), [0, 1, 2, 3])).refused == 4
    assert reader.check(keys, found.leased[0]) == ([0, 1], [])
    rig.advance(86400)
    assert other.put(chain("other", 4)) == 2
    assert reader.check(keys, found.leased[0]) == ([], [0, 1])
    assert other.status().clients == 3 and reader.ask(protocol.Ping()) == protocol.Ok()


def test_a_bad_object_is_dropped_by_its_generation_and_can_be_stored_again():
    rig, keys = Rig(), chain("chat", 1)
    client = rig.client()
    client.put(keys)
    report = protocol.Invalid(0, keys[0], client.lookup(keys).leased[0].generations)
    client.ask(report)
    assert client.positions(keys) == [] and client.put(keys) == 1
    client.ask(report)
    assert client.get(keys) == [0]


def test_a_key_that_names_another_groups_object_is_a_miss():
    rig, other = Rig(), GroupSpec("other", "paged", 4096, parts=64)
    client, keys = rig.client([KV, other], team=7), chain("chat", 1)
    aliases = [object_key("space", other, object_key("space", KV, keys[0]))]
    request, reserved = client.reserve(keys)
    assert client.reserve(aliases, group=1)[1][0][2] != reserved[0][2]
    client.ask(protocol.Commit(request, 0, client.write(keys, reserved)))
    assert client.present(aliases, 1) == client.get(aliases, 1) == [] and client.get(keys) == [0]


def test_a_repeated_request_gets_its_reply_again_and_never_acts_twice():
    rig, keys = Rig(), chain("chat", 2)
    client = rig.client()

    def repeat(request, body):
        rig.deliver(Envelope(client.epoch, client.client, request), body)
        return client.wait(request)

    reserve = reserve_request(0, keys, [0, 1])
    reserved = client.ask(reserve)
    assert repeat(2, reserve) == reserved and client.status().reserved_objects == 2
    client.ask(protocol.Release([2]))
    assert repeat(2, reserve).code == "duplicate"
    rig.audit(idle=True)


def test_a_commit_meant_for_the_last_daemon_is_refused():
    rig, keys = Rig(), chain("chat", 2)
    client = rig.client()
    request, reserved = client.reserve(keys)
    rig.restart([client])
    assert client.ask(protocol.Commit(request, 0, client.write(keys, reserved))).code == "stale_epoch"
    client.epoch = rig.machine.epoch
    assert client.ask(protocol.Ping()).code == "unknown_client" and not rig.visible()


def test_a_client_that_never_releases_is_told_so(monkeypatch):
    monkeypatch.setattr(protocol, "MAX_OPEN", 3)
    client, keys = Rig().client(), chain("chat", 1)
    client.put(keys)
    replies = [client.ask(protocol.Lookup(keys[0])) for _ in range(4)]
    assert [type(reply) for reply in replies] == [protocol.Found] * 3 + [protocol.Error]
    client.ask(protocol.Release([client.last_request - 1]))
    assert client.positions(keys) == [1]


def test_a_store_waits_for_a_pool_that_is_still_being_reserved_and_evicts_nothing():
    rig = Rig(pages=16)
    rig.restart(grow=False)
    rig.store.extend(0, 8)
    client = rig.client()
    client.put(chain("first", 2))
    request = client.send(reserve_request(0, chain("second", 2), [0, 1]))
    rig.advance(RESERVE_WAIT_S / 2)
    assert client.poll(request) is None
    rig.store.extend(0, 16)
    assert len(unpack(client.poll(request).objects)) == 2 and len(rig.visible()) == 2


def test_stores_go_to_the_clients_node_also_once_the_pool_is_full():
    rig = Rig(pages=64, segments=2)
    clients, local = [rig.client(node=node) for node in (0, 1)], 0
    for name in range(100):
        node = name % 2
        clients[node].put(chain(name, 2))
        leased = unpack(clients[node].lookup(chain(name, 2)).leased[0])
        local += all(extents[0][0] == node for *_, extents in leased)
    assert local >= 95
    for name in range(100, 140):  # with one engine alone, the other node's memory is used as well
        clients[0].put(chain(name, 2))
        clients[0].lookup(chain(name, 2))
    assert sum(len(clients[0].present(chain(name, 2))) for name in range(100, 140)) == 32


def test_replicas_share_hits_and_models_share_the_budget():
    rig = Rig(pages=64)
    replicas, other_model = [rig.client(namespace="a") for _ in range(2)], rig.client([KV, STATE], "b")
    replicas[0].put(chain("chat", 4))
    assert replicas[1].positions(chain("chat", 4)) == [1, 2, 3, 4] and other_model.lookup(chain("chat", 4)).fork == 0
    replicas[0].die()
    assert other_model.put(chain("chat", 12)) == 12
    assert rig.client(namespace="a").get(chain("chat", 4)) == [0, 1, 2, 3]
    assert other_model.put(chain("long", 16)) == 16


def test_hits_are_counted_by_tier_and_misses_by_cause():
    client, keys = Rig().client([KV, STATE]), chain("chat", 9)
    client.put(keys, range(7))
    client.put(keys, [2], group=1)
    client.ask(protocol.Invalid(0, keys[5], np.uint64(client.rig.store.catalog.generation[5]).tobytes()))
    client.lookup(keys, [[(0, 1)]])
    counters = client.status().counters
    expected = {"hit_blocks_engine": 1, "hit_blocks_ram": 2, "miss_blocks_no_snapshot": 2}
    expected |= {"miss_blocks_evicted": 2, "miss_blocks_new": 2, "lookup_blocks": 9, "checksum_failures": 1}
    assert {name: counters[name] for name in expected} == expected


def test_groups_without_objects_make_way_for_new_ones(monkeypatch):
    monkeypatch.setattr(namespaces, "MAX_KNOWN_GROUPS", 2)
    rig = Rig()
    rig.client(namespace="kept").put(chain("chat", 1))
    for name in "abc":
        rig.client(namespace=name).die()
    last = rig.client(namespace="last")
    assert [info.name for info in last.ask(protocol.ListNamespaces()).namespaces] == ["kept", "last"]
    assert last.ask(protocol.Hello("one more", [KV], 1)).code == "limit"


def test_a_header_table_that_cannot_grow_costs_stores_and_then_heals():
    rig = Rig()
    client = rig.client()
    client.put(chain("first", 4))

    def no_space(_):
        raise OSError(28, "No space left on device")

    rig.areas[0].grow = rig.areas[1].grow = no_space
    assert client.put(chain("second", 4)) == 0 and client.put(chain("second", 4)) == 4
    assert client.status().counters["table_full"] == 1
    rig.audit(idle=True)


def test_a_full_pool_is_ranked_between_stores_and_loses_nothing_by_it(monkeypatch):
    rig = Rig(pages=256)
    client, eviction = rig.client(), rig.store.eviction
    for number in range(8):
        client.put(chain(number, 8))
    rig.advance(0.01)
    assert (len(rig.visible()), rig.store.counters["evicted_objects"]) == (64, 0)

    monkeypatch.setattr(eviction, "_rank", lambda *_: pytest.fail("a store had to wait for a ranking"))
    assert len(client.reserve(chain("next", 8))[1]) == 8
    assert [len(client.lookup(chain(number, 8)).positions) // 4 for number in (0, 7)] == [0, 8]


@pytest.mark.parametrize(
    ("pool_objects", "stores", "freed"), [(64, [30, 30, 4], 2), (63, [30, 30, 3], 0), (64, [64], 0)]
)
def test_a_large_pool_frees_room_for_the_next_store_but_not_from_the_last(pool_objects, stores, freed):
    large = GroupSpec("kv", "paged", 64 << 20)
    rig = Rig(pages=pool_objects << 14, payload=False)
    client = rig.client([large])
    for number, blocks in enumerate(stores):
        request, _ = client.reserve(chain(number, blocks))
        assert client.ask(protocol.Commit(request, 0, bytes(8 * blocks))).visible == blocks
        rig.advance(0.01)
    assert len(rig.visible()) == pool_objects - freed
    assert client.positions(chain(number, blocks))[-1] == blocks
    rig.audit(idle=True)


@pytest.mark.parametrize("urgent", [False, True])
def test_only_an_urgent_store_evicts_what_a_slow_disk_has_yet_to_write(urgent, monkeypatch):
    rig = DiskRig(pages=16)
    monkeypatch.setattr(rig.machine.tiers[0], "can_write", lambda: False)
    client = rig.client()
    client.put(chain("first", 4))
    request = reserve_request(0, chain("second", 2), [0, 1])
    request.urgent = urgent
    assert (client.poll(client.send(request)) is not None) == urgent
    assert rig.machine.counters["unwritten_objects_disk"] == 2 * urgent

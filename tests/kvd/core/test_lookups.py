"""Lookups with a chain for each group and with loose keys, lookups that do not count, and touching."""

import random

import numpy as np
import pytest

from kvd import protocol
from kvd.protocol import GroupSpec, Lookup
from kvd.resuming import GroupRule, ResumeRule
from tests.support.daemon.core_rig import Rig
from tests.support.daemon.wire import KV, STATE, chain, reserve_request, unpack

GLOBAL = GroupSpec("global", "paged", 4096, block_tokens=32)
LOCAL = GroupSpec("local", "window", 4096, window_blocks=3, block_tokens=16)


def indices(objects):
    return [index for index, *_ in unpack(objects)]


def test_the_rule_agrees_with_its_definition_for_any_groups():
    rng = random.Random(0)
    for _ in range(500):
        kinds = [rng.choice(["paged", "window", "state"]), *rng.sample(["paged", "window", "state", "optional"], 2)]
        groups = [GroupRule("g", kind, rng.randint(1, 5), rng.choice([2, 3, 4])) for kind in kinds]
        tokens = rng.randrange(40)
        present = [np.array([rng.random() < 0.9 for _ in range(tokens // g.block_tokens)], bool) for g in groups]

        def allows(group, had, end):
            reach = {"paged": end, "window": group.window_blocks, "state": 1, "optional": 0}[group.kind]
            return had[max(0, end // group.block_tokens - reach) : end // group.block_tokens].all()

        ends = [end for end in range(1, tokens + 1) if all(end % group.block_tokens == 0 for group in groups)]
        pairs = list(zip(groups, present, strict=True))
        rule = ResumeRule(groups)
        positions, fork = rule.positions(present)
        assert list(positions * rule.position_tokens) == [end for end in ends if all(allows(*p, end) for p in pairs)]
        assert fork == sum(all(allows(*pair, end) for pair in pairs if pair[0].kind == "paged") for end in ends)


def test_groups_whose_blocks_differ_resume_where_both_end():
    client, fine = Rig().client([GLOBAL, LOCAL]), chain("chat", 9)
    coarse = fine[1::2]
    client.put(coarse)
    client.put(fine, [2, 3, 4, 5, 6], group=1)
    found = client.ask(Lookup(chains=[b"".join(coarse), b"".join(fine)]))
    assert (np.frombuffer(found.positions, np.int32).tolist(), found.fork) == ([3], 4)
    assert [indices(objects) for objects in found.leased] == [[0, 1, 2], [3, 4, 5]]
    counters = client.status().counters
    assert (counters["hit_blocks_ram"], counters["miss_blocks_no_snapshot"]) == (3, 1)
    assert client.ask(Lookup(b"".join(fine))).code == "malformed"


def test_windows_in_smaller_blocks_are_not_evicted_as_orphans():
    client = Rig(pages=32).client([GLOBAL, LOCAL])
    for number in range(12):
        fine = chain(number, 4)
        client.put(fine[1::2])
        client.put(fine, [1, 2, 3], group=1)
    for number in range(8, 12):
        fine = chain(number, 4)
        assert client.ask(Lookup(chains=[b"".join(fine[1::2]), b"".join(fine)], lease=False)).positions


def test_loose_keys_are_found_and_leased_but_change_no_position_or_counter():
    client, keys = Rig().client([KV, STATE]), chain("chat", 4)
    client.put(keys, [0, 1, 3])
    client.put(keys, [3], group=1)
    found = client.ask(Lookup(b"".join(keys[:2]), loose=[b"".join(keys[2:]), 0]))
    assert (found.positions, found.fork, found.tiers) == (b"", 2, [b"\1\1\0\1", b"\0\0\0\1"])
    assert client.check(keys, found.leased[0]) == client.check(keys, found.leased[1], group=1) == ([3], [])
    assert client.status().counters["lookup_blocks"] == 2


def test_a_lookup_can_do_without_a_lease_and_without_counting():
    client, keys = Rig().client(), chain("chat", 2)
    client.put(keys)
    assert client.ask(Lookup(b"".join(keys), lease=False, count=False)).fork == 2
    status = client.status()
    assert status.leases == status.counters["lookups"] == status.counters["hit_blocks_ram"] == 0


def test_a_client_without_sizes_takes_them_from_a_worker_of_its_namespace():
    rig, keys, unsized = Rig(), chain("chat", 2), GroupSpec("kv", "paged", 0)
    stranger = rig.client(namespace="another")
    assert stranger.ask(protocol.Hello("space", [unsized], 1)).code == "not_found"
    rig.client().put(keys)
    scheduler = rig.client([unsized])
    assert scheduler.hello().object_bytes == [KV.object_bytes] and scheduler.positions(keys) == [1, 2]


def test_a_reservation_says_which_objects_found_no_room():
    client, keys = Rig(pages=12).client(), chain("chat", 6)
    client.put(keys, [4])
    client.ask(protocol.Pin("space"))
    reply = client.ask(reserve_request(0, keys, [0, 1, 2, 4, 5, 2]))
    assert indices(reply.objects) == [0, 1] and np.frombuffer(reply.refused_indices, np.int32).tolist() == [2, 4, 5]


@pytest.mark.parametrize("ending", [None, "released", "expired"])
def test_a_retained_tip_keeps_its_chain_through_a_flood_until_it_is_released_or_expires(ending):
    rig, keys = Rig(pages=64), chain("kept", 3)
    client = rig.client()
    client.put(keys)
    client.ask(protocol.Touch(0, keys[-1], 100.0))
    if ending == "released":
        client.ask(protocol.Touch(0, keys[-1], 0.0))
    rig.advance(101 if ending == "expired" else 1)
    for number in range(200):
        client.put(other := chain(number, 3))
        client.lookup(other), client.lookup(other)
    assert client.present(keys) == ([] if ending else [0, 1, 2])


def test_a_touch_is_a_use_but_no_lookup():
    client, chats = Rig(pages=16).client(), [chain(number, 1) for number in range(5)]
    for keys in chats[:4]:
        client.put(keys)
    client.ask(protocol.Touch(0, chats[0][0]))
    client.put(chats[4])
    assert client.status().counters["lookups"] == 0
    assert (client.present(chats[0]), client.present(chats[1])) == ([0], [])

"""Pins and quotas: how long they last, and that what they prevent is said and never waited for."""

import numpy as np
import pytest

from kvd import protocol
from kvd.protocol import Evict, Flush, GroupSpec, Ok, Pin, SetQuota, SetTenantQuota
from kvd.settings import Presets
from kvd.tenants import tenant_id, tenant_label
from tests.support.daemon.core_rig import DiskRig, Rig
from tests.support.daemon.wire import KV, chain, reserve_request

KEYS = chain("chat", 8)


def listing(rig):
    return {info.name: info for info in rig.operator().ask(protocol.ListNamespaces()).namespaces}


def tenant_quotas(rig):
    tenants = rig.operator().ask(protocol.ListTenants()).tenants
    return {info.id: info.quota_bytes for info in tenants if info.quota_bytes is not None}


def only_on_disk(rig):
    client = rig.client()
    assert client.put(KEYS) == 8 and client.ask(Flush()) == Ok() and client.ask(Evict(ram_only=True)).objects == 8
    return client


def test_a_reboot_keeps_namespaces_models_pins_and_quotas():
    rig = DiskRig()
    client = only_on_disk(rig)
    assert [client.ask(rule) for rule in (Pin("space"), SetQuota("space", 1 << 16), SetTenantQuota(9, 4096))] == [
        Ok()
    ] * 3
    rig.cut_power()
    info = listing(rig)["space"]
    assert (info.model, info.objects, info.disk_objects, info.pinned, info.quota_bytes) == (
        "a model",
        0,
        8,
        True,
        1 << 16,
    )
    assert tenant_quotas(rig) == {9: 4096} and rig.machine.tiers[0].holdings.eviction.pinned == {"space"}
    assert rig.operator().ask(Evict("space")).below == {"disk": 8}


def test_a_disk_without_a_list_still_names_its_namespaces():
    rig = DiskRig()
    only_on_disk(rig)
    rig.medium.durable_groups = b""
    rig.cut_power()
    assert (listing(rig)["space"].model, rig.operator().ask(Evict("space")).below) == ("", {"disk": 8})


def test_a_disk_that_was_away_does_not_bring_a_lifted_rule_back():
    rig = DiskRig()
    client = rig.client()
    client.ask(Pin("space"))
    older = rig.medium.groups
    rig.medium.broken = True
    assert "a reboot may undo it" in client.ask(Pin("space", False)).message
    rig.medium.broken = False
    assert rig.medium.groups == older
    rig.restart()
    assert not listing(rig)["space"].pinned


def test_the_settings_rules_reach_later_namespaces_by_their_model_and_go_with_the_settings():
    rig = DiskRig(presets=Presets(frozenset(["a model"]), {"a model": 1 << 20, "space": 2 * KV.object_bytes}, {9: 0}))
    client = rig.client()
    rig.client(namespace="other")
    rules = {name: (info.pinned, info.quota_bytes) for name, info in listing(rig).items()}
    assert rules == {"space": (True, 2 * KV.object_bytes), "other": (True, 1 << 20)} and client.put(KEYS) == 2
    for change in (Pin("space", False), SetQuota("space", None), SetTenantQuota(9, 4096)):
        assert "kvd's settings" in client.ask(change).message
    rig.presets = None
    rig.restart()
    assert not any(info.pinned or info.quota_bytes for info in listing(rig).values()) and not tenant_quotas(rig)


def test_a_quota_holds_on_a_pinned_namespace_which_goes_on_storing():
    rig = Rig(pages=32)
    client, other = rig.client(), rig.client(namespace="other")
    assert client.put(KEYS) == 8 and client.ask(Pin("space")) == Ok()
    assert client.ask(SetQuota("space", 8 * KV.object_bytes)) == Ok()
    assert other.put(KEYS) == 0 and client.put(chain("next", 2)) == 2
    assert client.ask(SetQuota("space", 3 * KV.object_bytes)) == Ok() and listing(rig)["space"].objects == 3
    assert other.put(KEYS) == 5 and listing(rig)["space"].objects == 3


def test_a_tenants_quota_spans_namespaces_and_spares_others():
    rig = DiskRig()
    first, second, bob = rig.client(), rig.client(namespace="other"), rig.client()
    first.tenant, second.tenant, bob.tenant = tenant_label("alice"), tenant_label("alice", "x"), tenant_label("bob")

    def alices():
        return bob.ask(protocol.ListTenants(tenant_id("alice"))).tenants[0].objects

    assert first.put(KEYS) == bob.put(chain("bob", 8)) == 8 and bob.ask(Flush()) == Ok()
    assert bob.ask(SetTenantQuota(tenant_id("alice"), 5 * KV.object_bytes)) == Ok() and alices() == 5
    rig.restart()
    for client in (first, second, bob):
        client.hello()
    assert second.put(chain("more", 3)) == 3 and alices() == 5
    assert len(first.get(KEYS)) == 8
    rig.advance(0.2)
    assert alices() == 5 and len(bob.present(chain("bob", 8))) == 8
    rig.audit()


@pytest.mark.parametrize("cause", ["pinned objects fill the pool", "its namespace's quota is 4.0 KiB"])
def test_a_hit_that_can_find_no_room_is_not_offered_and_misses_at_once(cause):
    rig = DiskRig(pages=64)
    client, hog = only_on_disk(rig), rig.client(namespace="hog")
    assert client.positions(KEYS)[-1] == 8 and hog.put(chain("hog", 16)) == 16
    assert client.ask(Pin("hog") if "pinned" in cause else SetQuota("space", 4096)) == Ok()
    assert client.positions(KEYS) == []
    fetched = client.poll(client.send(protocol.Fetch(0, b"".join(KEYS))))
    assert fetched == protocol.Fetched(protocol.Objects(), speeds=[protocol.TierSpeed(protocol.DISK)])
    assert cause in client.poll(client.send(reserve_request(0, KEYS, [0]))).reason
    assert cause in listing(rig)["space"].problem


@pytest.mark.parametrize("limit", ["quota", "pins"])
def test_a_hit_larger_than_the_room_is_served_in_pieces_without_a_wait(limit):
    rig = DiskRig(pages=64)
    client, hog = only_on_disk(rig), rig.client(namespace="hog")
    hog.put(chain("hog", 13))
    client.ask(Flush())
    client.ask(Pin("hog") if limit == "pins" else SetQuota("space", 3 * KV.object_bytes))
    asked, arrived = [], []

    def ask(keys):
        asked.append((keys, client.send(protocol.Fetch(0, b"".join(keys), partial=True))))

    ask(KEYS[:4])
    ask(KEYS[4:])
    while asked:
        keys, request = asked.pop(0)
        reply = next(filter(None, (client.poll(request) for _ in range(5))))  # The clock stands still.
        arrived += [keys[index] for index in client.check(keys, reply.leased)[0]]
        client.ask(protocol.Release([request]))
        if reply.postponed:
            ask([keys[index] for index in np.frombuffer(reply.postponed, np.int32)])
    assert sorted(arrived) == sorted(KEYS) and client.status().counters["fetch_misses"] == 0


def test_a_pool_that_is_too_small_for_an_object_says_so(caplog):
    rig = Rig(pages=16)
    client = rig.client([KV, GroupSpec("state", "state", 1 << 20)])
    problem = "an object of the group 'state' has 1.0 MiB, but the whole pool has 64.0 KiB"
    assert problem in caplog.text and problem in listing(rig)["space"].problem
    assert problem in client.ask(reserve_request(1, KEYS, [0])).reason


def test_flush_says_how_many_objects_left_ram_unwritten_and_says_it_once():
    rig = DiskRig(pages=400)
    client = rig.client()
    rig.workers.frozen = True
    stored = sum(client.put(chain(chat, 2)) for chat in range(80))
    rig.workers.frozen = False
    reply, status = client.ask(Flush()), client.status()
    lost = stored - status.tiers[1].objects
    assert lost == status.counters["unwritten_objects_disk"] > 0
    assert f"{lost} objects left RAM before the disk tier had them" in reply.message
    assert client.ask(Flush()) == Ok()

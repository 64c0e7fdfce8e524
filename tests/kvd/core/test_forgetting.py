"""Once an eviction is answered, its objects are in no index and no file, and nothing brings them back."""

import numpy as np
import pytest

from kvd import protocol
from kvd.core.forgetting.erasures import PATIENCE_S
from kvd.protocol import Evict, EvictTenant, Flush, GroupSpec, Ok
from kvd.scope import Scope
from kvd.tenants import NO_TENANT, UNLABELLED, tenant_id, tenant_label
from tests.support.daemon.core_rig import DiskRig
from tests.support.daemon.wire import KV, chain, content, object_key

ALICE = EvictTenant(tenant_id("alice"))
SECRET, OTHER = chain("secret", 4), chain("other", 4)
SHORT = GroupSpec("short", "paged", 64)


def client_of(rig, *names, groups=(KV,), namespace="space", **hello):
    client = rig.client(groups, namespace)
    client.tenant = tenant_label(*names)
    if hello:
        client.ask(protocol.Hello(namespace, client.groups, client.team, **hello))
    return client


def readable(rig, keys=SECRET):
    """Where any piece of these objects can still be found."""
    contents = [content(object_key("space", KV, key), KV.object_bytes) for key in keys]
    pieces = [data[at : at + 32] for data in contents for at in range(0, len(data), 1024)]
    places = {"pool": b"".join(rig.memory), "disk": bytes(rig.medium.data) + rig.medium.durable[1]}
    return {name for name, data in places.items() if any(piece in data for piece in pieces)}


def notices(rig):
    """Takes those that have been sent."""
    rig.advance()
    sent = [reply for _, reply in rig.machine.outbox if isinstance(reply, protocol.Forget)]
    rig.machine.outbox[:] = [pair for pair in rig.machine.outbox if not isinstance(pair[1], protocol.Forget)]
    return sent


def pending(speaker, request, duration_s=3):
    for _ in range(10):
        speaker.rig.advance(duration_s / 10)
    return speaker.poll(request) is None


@pytest.fixture
def rig():
    """Alice's chain and Bob's are in RAM and on disk."""
    rig = DiskRig(64)
    rig.alice, rig.bob = client_of(rig, "a key", "alice"), client_of(rig, "bob")
    assert rig.alice.put(SECRET) == rig.bob.put(OTHER) == 4 and rig.alice.ask(Flush()) == Ok()
    assert readable(rig) == {"pool", "disk"}
    return rig


@pytest.mark.parametrize("order", [ALICE, EvictTenant(tenant_id("a key"), "space"), Evict("space"), Evict()])
def test_an_eviction_leaves_no_byte_and_outlasts_a_power_cut(rig, order):
    others = [0, 1, 2, 3] if isinstance(order, EvictTenant) else []
    reply = rig.operator().ask(order)
    assert (reply.objects, reply.below) == (8 - len(others), {"disk": 8 - len(others)})
    assert not readable(rig) and rig.bob.present(OTHER) == others
    rig.cut_power()
    assert not readable(rig) and rig.client().get(SECRET) == [] and rig.client().get(OTHER) == others


def test_tenants_are_known_again_after_a_restart_and_after_a_read_from_disk(rig):
    rig.restart()
    assert rig.operator().ask(EvictTenant(tenant_id("bob"))).objects == 4
    rig.cut_power()
    assert rig.client().get(SECRET) == [0, 1, 2, 3]
    assert rig.operator().ask(ALICE).objects == 4 and not readable(rig)


def test_copies_that_had_made_room_for_others_are_wiped_too(rig):
    rig.operator().ask(Evict(ram_only=True))
    assert readable(rig) == {"pool", "disk"}
    short = client_of(rig, "bob", groups=[SHORT])
    assert short.put(OTHER) == 4 and short.ask(Flush()) == Ok()  # They lie on her pages, and fill only their starts.
    rig.restart()
    assert rig.operator().ask(ALICE).objects == 0 and not readable(rig)
    assert rig.client([SHORT]).get(OTHER) == [0, 1, 2, 3]


@pytest.mark.parametrize("has_arrived", [False, True])
def test_an_object_that_is_being_read_from_disk_does_not_arrive(rig, has_arrived):
    operator = rig.operator()
    operator.ask(Evict(ram_only=True))
    fetch = rig.alice.send(protocol.Fetch(0, b"".join(SECRET)))
    rig.machine.advance(rig.now_s)
    if has_arrived:
        rig.workers.step(np.random.default_rng(0))
        rig.machine.advance(rig.now_s)
    assert isinstance(operator.ask(ALICE), protocol.Evicted)
    assert not rig.alice.wait(fetch).leased.indices and rig.alice.present(SECRET) == [] and not readable(rig)


def test_a_stalled_disk_fails_the_eviction_and_a_second_try_ends_it(rig):
    rig.workers.frozen = True
    reply = rig.operator().ask(ALICE)
    assert reply.code == "failed" and "does not answer" in reply.message and readable(rig) == {"disk"}
    rig.workers.frozen = False
    rig.advance()
    assert isinstance(rig.operator().ask(ALICE), protocol.Evicted) and not readable(rig)


def test_a_store_under_way_is_waited_for_and_publishes_nothing(rig):
    late, operator = chain("late", 2), rig.operator()
    request, reserved = rig.alice.reserve(late)
    order = operator.send(ALICE)
    assert pending(operator, order) and rig.alice.put(SECRET) == 0 and rig.bob.put(chain("meanwhile", 2)) == 2
    assert rig.alice.ask(protocol.Commit(request, 0, rig.alice.write(late, reserved))).visible == 0
    assert isinstance(operator.wait(order), protocol.Evicted) and not readable(rig, late + SECRET)
    assert rig.alice.put(SECRET) == 4


def test_another_tenants_reservation_on_old_bytes_is_waited_for_and_named(rig):
    operator = rig.operator()
    operator.ask(Evict(ram_only=True))
    request, _ = rig.bob.reserve(OTHER)
    assert f"{rig.bob.client:016x} (pid 0) has not finished a copy" in operator.ask(ALICE).message
    assert readable(rig) == {"pool"}
    order = operator.send(ALICE)
    assert pending(operator, order)
    rig.bob.ask(protocol.Release([request]))
    assert isinstance(operator.wait(order), protocol.Evicted) and not readable(rig)


def test_a_stalled_reader_loses_its_lease(rig):
    found = rig.alice.lookup(SECRET, release=False)
    assert isinstance(rig.operator().ask(ALICE), protocol.Evicted) and not readable(rig)
    assert rig.alice.check(SECRET, found.leased[0]) == ([], [0, 1, 2, 3])
    rig.audit(idle=True)


def test_an_engine_is_told_until_it_confirms_and_stores_nothing_meanwhile(rig):
    engine, operator = client_of(rig, "alice", notices=True, forgets=True), rig.operator()
    client_of(rig, namespace="elsewhere", notices=True)
    began_s = rig.now_s
    reply = operator.ask(EvictTenant(ALICE.tenant, "space"))
    assert f"{engine.client:016x} (pid 0) has not dropped" in reply.message and rig.now_s - began_s >= PATIENCE_S
    first, *repeats = notices(rig)
    assert first.scope == Scope("space", ALICE.tenant, or_unlabelled=True) and repeats == [first] * len(repeats) != []
    assert engine.put(SECRET) == 0
    order = operator.send(EvictTenant(ALICE.tenant, "space"))
    engine.ask(protocol.Forgotten(first.notice))
    assert pending(operator, order)
    engine.ask(protocol.Forgotten(notices(rig)[-1].notice))
    reply = operator.wait(order)
    assert (reply.engines, reply.other_engines, engine.put(SECRET)) == (1, 2, 4)


def test_an_engine_that_has_yet_to_notice_a_restart_is_told_when_it_does(rig):
    rig.restart([rig.alice])
    order = (operator := rig.operator()).send(ALICE)
    assert pending(operator, order)
    rig.alice.ask(protocol.Hello("space", [KV], rig.alice.team, notices=True))
    assert pending(operator, order)
    rig.alice.ask(protocol.Forgotten(notices(rig)[0].notice))
    assert isinstance(operator.wait(order), protocol.Evicted)


def test_unlabelled_objects_go_with_any_tenant_and_nobodys_stay(rig):
    old, nobody = client_of(rig), client_of(rig)
    old.tenant = UNLABELLED
    assert old.put(chain("old", 2)) == nobody.put(chain("open", 3)) - 1 == 2 and old.ask(Flush()) == Ok()
    listed = {info.id: (info.objects, info.disk_objects) for info in old.ask(protocol.ListTenants()).tenants}
    named = dict.fromkeys(map(tenant_id, ["alice", "a key", "bob"]), (4, 4))
    assert listed == {UNLABELLED: (2, 2), NO_TENANT: (3, 3), **named}
    assert old.ask(ALICE).unlabelled == 4 and not readable(rig, chain("old", 2))
    assert nobody.present(chain("open", 3)) == [0, 1, 2]


def test_nothing_outlives_the_max_age_though_it_is_hit_pinned_or_read_from_disk():
    rig = DiskRig(64, max_age_s=3200)
    client, stored_s = client_of(rig), rig.now_s
    assert client.put(SECRET) == 4 and client.ask(protocol.Pin("space")) == client.ask(Flush()) == Ok()
    rig.advance(2000)
    assert client.put(OTHER) == 4 and client.ask(Flush()) == Ok()
    rig.cut_power()
    client = rig.client()
    while client.get(SECRET):
        assert rig.now_s - stored_s < 3200
        rig.advance(20)
    for _ in range(5):
        rig.advance()
    assert 3200 - 101 <= rig.now_s - stored_s <= 3200 and not readable(rig) and client.get(OTHER) == [0, 1, 2, 3]
    assert client.status().counters["expired_objects"] == 8
    rig.now_s += 3200  # while no daemon runs
    rig.restart()
    assert rig.client().get(OTHER) == []

"""The client against a real daemon that stays up."""

import dataclasses
import threading

import numpy as np
import pytest

from kvd import protocol
from kvd.bench.shapes import Attention
from kvd.client import TIER_NAMES, Client, Group, Item, KvdError
from kvd.client.copying import job
from kvd.client.transfers import loads
from tests.support.daemon.cache_engine import DEVICES, HYBRID, WAIT_S, CacheEngine, Prompt, in_place, restore
from tests.support.daemon.wire import wait_until


def holds_nothing(daemon):
    status = daemon.status()
    return status.leases == status.reserved_objects == 0


def flip_a_byte_of(daemon, payload):
    memory = np.memmap(daemon.directory / daemon.status().segments[0].name, np.uint8)
    memory[memory.tobytes().index(payload.tobytes()[:64])] ^= 1


@pytest.mark.parametrize("device", DEVICES)
def test_a_hybrid_prompt_comes_back_exactly_in_other_slots(shared_daemon, connect, monkeypatch, device):
    monkeypatch.setattr(job, "MAX_JOB_BYTES", 2 * 15360)  # Several jobs in a row.
    writer, reader, prompt = CacheEngine("cpu"), CacheEngine(device, seed=1), Prompt(7)
    items = prompt.items(kv=in_place(7), state=[(1, 2), (4, 5)])
    storing = connect(shared_daemon, writer.groups)
    assert storing.store(items).result(WAIT_S) == 9
    assert storing.store(items).result(WAIT_S) == 0

    client = connect(shared_daemon, reader.groups)
    match = client.lookup(prompt.chain).result(WAIT_S)
    assert (match.positions, match.fork) == ([2, 5], 7)
    assert [TIER_NAMES[tier] for tier in match.tiers["state"]] == ["none", "ram", "none", "none", "ram", "none", "none"]
    slots = [11, 0, 7, 3, 4]
    expected = reader.objects("kv")
    expected[slots] = writer.objects("kv")[:5]
    assert client.load(match, {"kv": list(enumerate(slots)), "state": [(4, 9)]}).future.result(WAIT_S) == set()
    assert np.array_equal(reader.objects("kv"), expected)
    assert np.array_equal(reader.objects("state")[9], writer.objects("state")[5])
    wait_until(lambda: holds_nothing(shared_daemon))


def test_held_blocks_count_as_present_and_can_still_be_loaded(shared_daemon, connect):
    engine, prompt = CacheEngine("cpu"), Prompt(4)
    client = connect(shared_daemon, engine.groups)
    client.store(prompt.items(kv=in_place(4)[1:], state=[(3, 0)])).result(WAIT_S)
    assert client.lookup(prompt.chain).result(WAIT_S).positions == []
    match = client.lookup(prompt.chain, {"kv": [range(2), range(9, 99)]}).result(WAIT_S)
    assert match.positions == [4]
    assert client.load(match, {"kv": [(0, 8), (1, 9), (2, 10)]}).future.result(WAIT_S) == {("kv", 0)}
    assert np.array_equal(engine.objects("kv")[9:11], engine.objects("kv")[1:3])


def test_many_more_lookups_than_may_be_in_flight_are_all_answered(shared_daemon, connect):
    client, prompt = connect(shared_daemon, CacheEngine("cpu", HYBRID[:1]).groups), Prompt(2)
    client.store(prompt.items(kv=in_place(2))).result(WAIT_S)
    futures = [client.lookup(prompt.chain) for _ in range(4 * protocol.MAX_IN_FLIGHT)]
    for future in futures:
        match = future.result(WAIT_S)
        assert match.positions == [1, 2]
        match.release()
        match.release()
    wait_until(lambda: holds_nothing(shared_daemon))


@pytest.mark.parametrize("device", DEVICES)
def test_a_damaged_object_is_one_miss_and_can_be_stored_again(shared_daemon, connect, device):
    engine, prompt = CacheEngine(device, HYBRID[:1], seed=len(device) + ord(device[0])), Prompt(3)
    client, items = connect(shared_daemon, engine.groups), prompt.items(kv=in_place(3))
    client.store(items).result(WAIT_S)
    flip_a_byte_of(shared_daemon, engine.objects("kv")[1, 2])
    assert restore(client, prompt, kv=[(0, 4), (1, 5), (2, 6)]) == {("kv", 1)}
    assert client.lookup(prompt.chain).result(WAIT_S).tiers["kv"][1] == protocol.NOWHERE
    assert client.store(items).result(WAIT_S) == 1
    assert restore(client, prompt, kv=[(0, 4), (1, 5), (2, 6)]) == set()
    assert np.array_equal(engine.objects("kv")[4:7], engine.objects("kv")[:3])


def shard(groups, first, count, **changes):
    return [
        dataclasses.replace(
            group, arrays=[a[:, first : first + count] for a in group.arrays], parts=4, first_part=first, **changes
        )
        for group in groups
    ]


@pytest.mark.parametrize("device", DEVICES)
def test_what_a_team_of_two_stores_is_read_whole_or_in_other_shards(shared_daemon, connect, device):
    writer, reader, prompt = CacheEngine(device), CacheEngine(device, seed=1), Prompt(3)
    ranks = [connect(shared_daemon, shard(writer.groups, first, 2), team="a") for first in (0, 2)]
    replica = connect(shared_daemon, shard(reader.groups, 2, 2, writes=False), team="a")
    pairs = {"kv": in_place(3), "state": [(2, 0)]}
    items = prompt.items(**pairs)
    assert ranks[0].store(items).result(WAIT_S) == replica.store(items).result(WAIT_S) == 0
    assert replica.lookup(prompt.chain).result(WAIT_S).positions == []
    assert ranks[1].store(items).result(WAIT_S) == 4

    expected = reader.objects("kv")
    expected[:3, 1] = writer.objects("kv")[:3, 1]
    assert restore(connect(shared_daemon, shard(reader.groups, 1, 1)), prompt, **pairs) == set()
    assert np.array_equal(reader.objects("kv"), expected)
    assert restore(connect(shared_daemon, reader.groups), prompt, **pairs) == set()
    assert np.array_equal(reader.objects("kv")[:3], writer.objects("kv")[:3])
    assert np.array_equal(reader.objects("state")[0], writer.objects("state")[0])


def test_a_cancelled_load_writes_no_more_and_leaves_no_lease(shared_daemon, connect, monkeypatch):
    monkeypatch.setattr(job, "MAX_JOB_BYTES", 1)
    engine, prompt = CacheEngine("cpu", HYBRID[:1]), Prompt(4)
    client = connect(shared_daemon, engine.groups)
    client.store(prompt.items(kv=in_place(4))).result(WAIT_S)
    copier, started, go_on = client._loader._copier, threading.Event(), threading.Event()
    real_load = copier.load
    copier.load = lambda *arguments: (started.set(), go_on.wait(WAIT_S), real_load(*arguments))[-1]
    expected = engine.objects("kv")
    expected[4] = expected[0]
    match = client.lookup(prompt.chain).result(WAIT_S)
    transfer = client.load(match, {"kv": [(block, 4 + block) for block in range(4)]})
    assert started.wait(WAIT_S)
    transfer.cancel()
    transfer.cancel()
    assert not transfer.future.done()
    go_on.set()
    assert transfer.future.result(WAIT_S) == {("kv", 1), ("kv", 2), ("kv", 3)}
    assert np.array_equal(engine.objects("kv"), expected)
    wait_until(lambda: holds_nothing(shared_daemon))


def test_a_copier_that_fails_costs_misses_and_leaks_nothing(shared_daemon, connect, caplog, monkeypatch):
    monkeypatch.setattr(job, "MAX_JOB_BYTES", 1)  # The failing store has reserved ahead.
    client, prompt = connect(shared_daemon, CacheEngine("cpu", HYBRID[:1]).groups), Prompt(4)
    client.store(prompt.items(kv=[(0, 0)])).result(WAIT_S)

    def fail(*_):
        raise RuntimeError("launch failed")

    client._loader._copier.load = client._loader._copier.store = fail
    assert restore(client, prompt, kv=[(0, 3)]) == {("kv", 0)}
    assert client.store(prompt.items(kv=[(1, 1), (2, 2), (3, 3)])).result(WAIT_S) == 0
    assert caplog.text.count("launch failed") == 2
    wait_until(lambda: holds_nothing(shared_daemon))


@pytest.mark.parametrize("device", DEVICES)
def test_unequal_groups_fill_the_pool_to_its_last_byte(start_daemon, connect, device):
    shapes = [Attention("global", 3, 2, 64), Attention("sliding", 5, 4, 32, window_blocks=9)]
    writer, reader, prompt = CacheEngine(device, shapes), CacheEngine(device, shapes, seed=1), Prompt(9)
    size_bytes = 9 * sum(writer.objects(shape.name)[0].size for shape in shapes)
    daemon = start_daemon(ram=size_bytes)
    pairs = {"global": in_place(9), "sliding": in_place(9)}
    assert connect(daemon, writer.groups).store(prompt.items(**pairs)).result(WAIT_S) == 18
    assert daemon.status().payload_bytes == daemon.status().tiers[0].capacity_bytes == size_bytes
    assert restore(connect(daemon, reader.groups), prompt, **pairs) == set()
    for name in pairs:
        assert np.array_equal(reader.objects(name)[:9], writer.objects(name)[:9])


@pytest.mark.parametrize("device", DEVICES)
def test_a_hit_larger_than_ram_streams_from_disk_in_windows(start_daemon, connect, tmp_path, monkeypatch, device):
    shapes, blocks = [Attention("kv", 2, 2, 128)], 40
    writer, reader = CacheEngine(device, shapes, blocks), CacheEngine(device, shapes, blocks, seed=1)
    daemon, prompt = start_daemon("--disk", str(tmp_path), "--disk-size", "64M", ram="2M"), Prompt(blocks)
    storing, client = connect(daemon, writer.groups), connect(daemon, reader.groups)
    for start in range(0, blocks, 4):
        assert storing.store(prompt.items(kv=in_place(blocks)[start : start + 4])).result(WAIT_S) == 4
        assert daemon.ask(protocol.Flush()) == protocol.Ok()
    match = client.lookup(prompt.chain).result(WAIT_S)
    assert match.positions[-1] == blocks
    assert match.tiers["kv"].count(protocol.DISK) >= 24 and protocol.RAM in match.tiers["kv"]
    assert client.load(match, {"kv": in_place(blocks)}).future.result(WAIT_S) == set()
    assert np.array_equal(reader.objects("kv"), writer.objects("kv"))

    # Cancelled in its first window, with more windows asked for.
    transfers, real_wait = [], loads.wait
    monkeypatch.setattr(loads, "wait", lambda *a, **k: (wait_until(lambda: transfers)[0].cancel(), real_wait(*a, **k)))
    transfers.append(client.load(client.lookup(prompt.chain).result(WAIT_S), {"kv": in_place(blocks)}))
    assert len(transfers[0].future.result(WAIT_S)) >= 16
    wait_until(lambda: holds_nothing(daemon))


def test_the_daemon_learns_the_node_of_the_copier(shared_daemon, connect, monkeypatch):
    monkeypatch.setattr("kvd.client.copying.cpu.CpuCopier.node", 3)
    connect(shared_daemon, CacheEngine("cpu").groups, model="near node 3")
    clients = shared_daemon.ask(protocol.ListClients()).clients
    assert [client.node for client in clients if client.model == "near node 3"] == [3]


PAGES = np.zeros((4, 2, 32), np.uint8)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([Group("g", "paged", [PAGES.view(np.int16)])], "uint8"),
        ([Group("g", "paged", [np.broadcast_to(PAGES, PAGES.shape)])], "writable"),
        ([Group("g", "paged", [PAGES[0]])], "shaped"),
        ([Group("g", "paged", [PAGES[..., :24]])], "multiples of 16"),
        ([Group("g", "paged", [PAGES[..., 8:24]])], "multiples of 16"),
        ([Group("g", "paged", [PAGES[..., ::2]])], "contiguous"),
        ([Group("g", "paged", [PAGES, PAGES[:3]])], "agree"),
        ([Group("g", "paged", [])], "needs arrays"),
        ([Group("g", "paged", [PAGES], parts=3, first_part=2)], "not among its 3"),
        ([Group("g", "window", [PAGES])], "window_blocks"),
        ([Group("g", "pages", [PAGES])], "'pages'"),
        ([Group("g", "paged", [PAGES])] * 2, "same name"),
        ([], "groups"),
    ],
)
def test_a_bad_group_is_refused_with_its_cause(tmp_path, groups, message):
    with pytest.raises(ValueError, match=message):
        Client("/dev/shm" / tmp_path.relative_to(tmp_path.parent), "n", groups)


def test_bad_arguments_raise_in_the_caller_before_any_copy(shared_daemon, connect):
    client, prompt = connect(shared_daemon, [Group("kv", "paged", [PAGES])]), Prompt(2)
    match, key = client.lookup(prompt.chain).result(WAIT_S), prompt.root
    for call, message in [
        (lambda: client.lookup(b"x" * 17), "keys of 16 bytes"),
        (lambda: client.lookup(prompt.chain, {"state": []}), "no cache group 'state'"),
        (lambda: client.load(match, {"kv": [(0, 4)]}), "has 4 slots"),
        (lambda: client.load(match, {"kv": [(0, -1)]}), "has 4 slots"),
        (lambda: client.load(match, {"kv": [(2, 0)]}), "has 2 blocks"),
        (lambda: client.store([Item("kv", 0, key, key, 4)]), "has 4 slots"),
        (lambda: client.store([Item("kv", 0, key[1:], key, 0)]), "16 bytes"),
        (lambda: client.store([Item("kv", -1, key, key, 0)]), "block must be"),
        (lambda: client.store([Item("kv", 0, key, key, 2**64)]), "at most 64 bits"),
        (lambda: client.store([Item("kv", 0, key, key, 0, 2)]), "priority 0 or 1"),
        (lambda: client.store([Item("kv", 0, key, key, 0, 0.5)]), "priority 0 or 1"),
        (lambda: client.store([Item("kv", 0, key, key, 0, "1")]), "priority 0 or 1"),
        (lambda: client.supersede("kv", [b""]), "16 bytes"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    client.close()
    with pytest.raises(ValueError, match="closed"):
        client.store([])
    with pytest.raises(KvdError, match="too long"):
        Client(shared_daemon.directory / ("x" * 100), "n", [Group("kv", "paged", [PAGES])])


@pytest.mark.gpu
def test_a_client_attaches_and_copies_while_the_engine_captures_a_graph(start_daemon, stack):
    import cupy

    engine, prompt, daemon = CacheEngine("gpu", HYBRID[:1]), Prompt(3), start_daemon(wait=False)
    daemon.kill()
    client = stack.enter_context(Client(daemon.directory, "n", engine.groups))
    counter = cupy.zeros(1)
    counter += 1
    cupy.cuda.runtime.deviceSynchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        counter += 1
        daemon.start()
        assert client.wait_pinned(WAIT_S)
        assert client.store(prompt.items(kv=in_place(3))).result(WAIT_S) == 3
        assert restore(client, prompt, kv=[(0, 4), (1, 5), (2, 6)]) == set()
        stream.end_capture().launch(stream)
        stream.synchronize()
    assert counter.get() == 2
    assert np.array_equal(engine.objects("kv")[4:7], engine.objects("kv")[:3])

"""A scheduler without memory, and workers that load and store columns by key."""

import dataclasses
import os
import signal

import numpy as np
import pytest
import torch

from kvd import protocol
from kvd.bench.shapes import Attention
from kvd.client import Columns, Group, GroupRule, Index, Outcome
from tests.support.daemon.cache_engine import DEVICES, HYBRID, WAIT_S, CacheEngine, Prompt
from tests.support.daemon.wire import wait_until

DROPPED, STORED, PRESENT = Outcome


def columns(prompt, slots, group="kv"):
    """The prompt's first blocks."""
    keys = prompt.chain[: 16 * len(slots)]
    return Columns(group, keys, slots, range(len(slots)), (prompt.root + keys)[:-16])


def outcomes(client, *objects):
    return {name: list(column) for name, column in client.store_columns(objects).future.result(WAIT_S).items()}


@pytest.mark.parametrize("device", DEVICES)
def test_a_scheduler_finds_what_its_workers_load_and_the_hit_counts_once(start_daemon, connect, stack, request, device):
    daemon, engine, prompt = start_daemon(), CacheEngine(device, HYBRID[:1]), Prompt(4)
    index = stack.enter_context(Index(daemon.directory, request.node.name, [GroupRule("kv", "paged")], team="one"))
    assert not index.wait_attached(0.2) and index.lookup(prompt.chain).result(WAIT_S).tokens == 0
    halves = [
        dataclasses.replace(engine.groups[0], arrays=arrays, parts=4, first_part=first)
        for first in (0, 2)
        for arrays in [[array[:, first : first + 2] for array in engine.groups[0].arrays]]
    ]
    ranks = [connect(daemon, [half], team="one") for half in halves]
    assert [outcomes(rank, columns(prompt, [0, 1, 2])) for rank in ranks] == [{"kv": [STORED] * 3}] * 2
    assert index.wait_attached(WAIT_S)
    match = index.lookup(prompt.chain[:32], loose={"kv": prompt.chain[32:]}).result(WAIT_S)
    assert (match.tokens, match.tiers, match.loose) == (128, {"kv": b"\1\1"}, {"kv": b"\1\0"})
    assert daemon.status().leases == 0
    for rank in ranks:
        assert rank.load_keys([Columns("kv", prompt.chain, [9, 8, 7, 6])]).future.result(WAIT_S) == {("kv", 3)}
    assert np.array_equal(engine.objects("kv")[[9, 8, 7]], engine.objects("kv")[:3])
    wait_until(lambda: daemon.status().leases == 0)
    counters = daemon.status().counters
    assert (counters["lookups"], counters["hit_blocks_ram"]) == (1, 2)
    assert daemon.ask(protocol.Evict(request.node.name)).other_engines == 1


def test_a_store_says_what_became_of_each_object(start_daemon, connect, request):
    daemon, prompt = start_daemon(), Prompt(5)
    client = connect(daemon, [Group("kv", "paged", [np.ones((5, 1, 4096), np.uint8)])])
    assert outcomes(client, columns(prompt, [0])) == {"kv": [STORED]}
    daemon.ask(protocol.SetQuota(request.node.name, 3 * 4096))
    assert client.lookup(prompt.chain).result(WAIT_S).tokens  # Its lease keeps the first object from making room.
    assert outcomes(client, columns(prompt, range(5))) == {"kv": [PRESENT, STORED, STORED, DROPPED, DROPPED]}
    daemon.kill()
    assert outcomes(client, columns(prompt, [0])) == {"kv": [DROPPED]}


@pytest.mark.parametrize("device", DEVICES)
def test_an_object_of_several_slots_is_read_by_another_split_and_in_part(shared_daemon, connect, device):
    writer, reader, prompt = CacheEngine(device, HYBRID[:1]), CacheEngine(device, HYBRID[:1], seed=1), Prompt(2)
    whole = dataclasses.replace(writer.groups[0], slots_per_object=3)
    assert outcomes(connect(shared_daemon, [whole]), columns(prompt, [[5, 0, 2], [7, 1, 3]])) == {"kv": [STORED] * 2}
    arrays = [array[:, 1:] for array in reader.groups[0].arrays]
    rank = connect(shared_daemon, [dataclasses.replace(whole, arrays=arrays, parts=4, first_part=1)])
    expected = reader.objects("kv")
    expected[[4, 9, 8, 6], 1:] = writer.objects("kv")[[0, 2, 7, 3], 1:]
    assert rank.load_keys([Columns("kv", prompt.chain, [[-1, 4, 9], [8, -1, 6]])]).future.result(WAIT_S) == set()
    assert np.array_equal(reader.objects("kv"), expected)

    memory = np.memmap(shared_daemon.directory / shared_daemon.status().segments[0].name, np.uint8)
    memory[memory.tobytes().rindex(writer.objects("kv")[3, 2].tobytes())] ^= 1
    failed = rank.load_keys([Columns("kv", prompt.chain, [[-1, 4, 9], [8, -1, 6]])]).future.result(WAIT_S)
    assert failed == {("kv", 1)}


def test_groups_with_other_block_sizes_and_torchs_int8_tensors(shared_daemon, connect):
    cache, fine = torch.randint(-128, 128, (8, 1, 64), dtype=torch.int8), Prompt(4)
    groups = [Group("kv", "paged", [cache], block_tokens=32), Group("near", "window", [cache], 1, block_tokens=16)]
    client, coarse = connect(shared_daemon, groups), fine.chain[16:32] + fine.chain[48:]
    outcomes(client, Columns("kv", coarse, [0, 1], [0, 1], fine.root + coarse[:16]), columns(fine, [2, 3, 4], "near"))
    match = client.lookup({"kv": coarse, "near": fine.chain}).result(WAIT_S)
    assert (match.positions, match.tokens, match.fork) == ([1], 32, 2)
    assert client.load(match, {"kv": [(0, 6)], "near": [(1, 7)]}).future.result(WAIT_S) == set()
    assert torch.equal(cache[6:], cache[[0, 3]])
    with pytest.raises(ValueError, match="a chain each"):
        client.lookup(fine.chain)


def test_a_prefetch_fills_at_most_half_of_ram_and_a_load_by_key_reaches_the_disk(start_daemon, connect, tmp_path):
    daemon, prompt = start_daemon("--disk", str(tmp_path), "--disk-size", "256M"), Prompt(40)
    writer, reader = (CacheEngine("cpu", [Attention("kv", 4, 2, 128)], 40, seed) for seed in (0, 1))
    outcomes(connect(daemon, writer.groups), columns(prompt, range(24)))
    daemon.ask(protocol.Flush())
    daemon.ask(protocol.Evict(ram_only=True))
    client = connect(daemon, reader.groups)
    fitting = (4 << 20) // writer.objects("kv")[0].size
    assert client.prefetch({"kv": prompt.chain}).result(WAIT_S) == fitting < 24
    tiers = client.lookup(prompt.chain, {"kv": [range(40)]}).result(WAIT_S).tiers["kv"]
    assert tiers == b"\1" * fitting + b"\2" * (24 - fitting) + bytes(16)
    assert client.load_keys([columns(prompt, range(24))]).future.result(WAIT_S) == set()
    assert np.array_equal(reader.objects("kv")[:24], writer.objects("kv")[:24])
    wait_until(lambda: daemon.status().leases == 0)


def test_slots_that_are_taken_back_from_a_stalled_store_are_never_read(start_daemon, connect):
    daemon, cache, prompt = start_daemon(), np.ones((1, 1, 4096), np.uint8), Prompt(1)
    client = connect(daemon, [Group("kv", "paged", [cache])])
    os.kill(daemon.process.pid, signal.SIGSTOP)
    storing = client.store_columns([columns(prompt, [0])])
    storing.make_wait(0, timeout_s=0.05)
    cache[:] = 2
    os.kill(daemon.process.pid, signal.SIGCONT)
    assert storing.future.result(WAIT_S) == {"kv": bytes([DROPPED])}
    wait_until(lambda: daemon.status().reserved_objects == 0)
    assert daemon.status().counters["stored_objects"] == 0


SPIN = 'extern "C" __global__ void spin() { for (long long start = clock64(); clock64() - start < 1000000000LL;); }'


@pytest.mark.gpu
@pytest.mark.parametrize("waits", [True, False])
def test_a_stream_that_waits_for_a_stores_event_may_overwrite_its_slots(shared_daemon, connect, waits):
    import cupy

    cache, prompt = cupy.ones((2, 1, 1 << 20), np.uint8), Prompt(1)
    client, spin = connect(shared_daemon, [Group("kv", "paged", [cache])]), cupy.RawKernel(SPIN, "spin")
    cache[1].fill(0)  # loads the kernel, which would wait for the spinning one
    cupy.cuda.runtime.deviceSynchronize()
    with cupy.cuda.Stream(non_blocking=True) as slow:
        spin((1,), (1,), ())
        written = slow.record()
    storing = client.store_columns([columns(prompt, [0])], after=written.ptr)
    with cupy.cuda.Stream(non_blocking=True) as compute:
        if waits:
            storing.make_wait(compute.ptr, WAIT_S)
        assert not written.done
        cache[0].fill(2)
    storing.future.result(WAIT_S)
    assert client.load_keys([Columns("kv", prompt.chain, [1])]).future.result(WAIT_S) == set()
    assert set(cache[1].get().ravel()) == {1 if waits else 2}


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda client, good: client.store_columns([good._replace(slots=[-1])]), "has 12 slots"),
        (lambda client, good: client.load_keys([good._replace(slots=[-2])]), "has 12 slots"),
        (lambda client, good: client.load_keys([good._replace(slots=[1, 2])]), "needs 1 slots"),
        (lambda client, good: client.load_keys([good._replace(slots=[1.0])]), "integer"),
        (lambda client, good: client.load_keys([good, good]), "in one Columns"),
        (lambda client, good: client.store_columns([good._replace(parents=b"")]), "as many blocks, parents"),
        (lambda client, good: client.prefetch({"kv": b"short"}), "not whole keys"),
        (lambda client, good: client.touch({"vk": good.keys}), "no cache group 'vk'"),
        (lambda client, good: client.touch({"kv": good.keys}, retain_s=float("nan")), "0 to 3600"),
    ],
)
def test_wrong_columns_raise_in_the_caller(shared_daemon, connect, call, cause):
    with pytest.raises(ValueError, match=cause):
        call(connect(shared_daemon, CacheEngine("cpu").groups), columns(Prompt(1), [0]))

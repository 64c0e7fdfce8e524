"""The copiers by themselves, on a pool and extents that the test makes."""

import itertools
import math
import os
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest

from kvd import protocol
from kvd.bench.shapes import SHAPES, Attention
from kvd.client import Group
from kvd.client.client import make_copier
from kvd.client.copying import cpu
from kvd.client.copying import pool as pool_module
from kvd.client.copying.job import ExtentError, Placement
from kvd.client.copying.pool import PIECE_BYTES, Pool
from kvd.client.groups import Layout
from shm.checksum import object_checksums
from tests.support.daemon.cache_engine import DEVICES, HYBRID, WAIT_S, CacheEngine, to_host

PAGE = 4096


class Bench:
    """One group, its copier, and a pool of one segment."""

    def __init__(self, directory, group, size_bytes, pin=None):
        self.layout = Layout(0, group, "test")
        self.copier = make_copier([self.layout])
        self.copier.enter_thread()
        if pin:
            real_pin = self.copier.pin
            self.copier.pin = lambda address, size: pin(lambda: real_pin(address, size))
        with (directory / "segment").open("wb") as file:
            file.truncate(size_bytes)
        self.memory = np.memmap(directory / "segment", np.uint8)
        self.pool = Pool(directory, [protocol.SegmentInfo("segment", size_bytes, -1)], self.copier)

    def job(self, extents, slots):
        """`extents` lists each object's (offset, length) pairs. Object i has the key (i, 7) and the generation ~i."""
        count = len(extents)
        objects = protocol.Objects(
            indices=np.arange(count, dtype="<i4").tobytes(),
            generations=(~np.arange(count, dtype="<u8")).tobytes(),
            extent_counts=np.array([len(pairs) for pairs in extents], "<i4").tobytes(),
            extents=np.array([(0, *pair) for pairs in extents for pair in pairs], "<i8").tobytes(),
        )
        keys = np.array([(index, 7) for index in range(count)], np.uint64)
        return Placement(objects, self.layout, self.pool, count).job(np.arange(count), keys, np.array(slots))

    def read(self, pairs):
        return np.concatenate([self.memory[offset : offset + length] for offset, length in pairs])


@pytest.fixture
def make_bench(monkeypatch):
    monkeypatch.setattr(pool_module, "RESERVE_PATIENCE_S", 0)  # No daemon fills these segments.
    benches = []
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:

        def make(*arguments, **options):
            benches.append(Bench(Path(directory), *arguments, **options))
            return benches[-1]

        yield make
        for bench in benches:
            bench.pool.close(wait=True)


def fragments(count, object_bytes, cuts=3):
    """Extents for `count` objects, each cut at random pages, shuffled over a pool. Returns them and the pool's size."""
    random = np.random.default_rng(1)
    extents = []
    for _ in range(count):
        edges = sorted({0, object_bytes, *(random.integers(0, object_bytes, cuts) // PAGE * PAGE).tolist()})
        extents.append([[0, stop - start] for start, stop in itertools.pairwise(edges)])
    pairs, size_bytes = list(itertools.chain(*extents)), 0
    for index in random.permutation(len(pairs)):
        pairs[index][0] = size_bytes
        size_bytes += -(-pairs[index][1] // PAGE) * PAGE
    return extents, size_bytes


def assert_round_trip(bench, engine, extents):
    """Stores the first slots in reverse, and loads them into the last ones. One slot between stays as it is."""
    count, name = len(extents), bench.layout.spec.name
    before = engine.objects(name)
    sources, targets = list(range(count))[::-1], list(range(count + 1, 2 * count + 1))
    job = bench.job(extents, sources)
    stored = bench.copier.store(job, None)()
    for index, pairs in enumerate(extents):
        payload = bench.read(pairs)
        assert np.array_equal(payload, before[sources[index]].ravel())
        key = (job.keys[index] ^ bench.layout.tag).tobytes()
        expected = object_checksums(key, job.generations[index], bench.layout.spec.parts, [payload])
        assert stored[index].tolist() == expected.tolist()
    assert np.array_equal(bench.copier.load(bench.job(extents, targets), None)(), stored)
    before[targets] = before[sources]
    assert np.array_equal(engine.objects(name), before)


REAL_SHAPES = [(SHAPES["Qwen3.5-27B"][0], 21), (SHAPES["Qwen3.6-35B"][1], 2), (SHAPES["Gemma-4-31B"][1], 2)]


@pytest.mark.parametrize(
    ("device", "shape", "count"),
    [("cpu", shape, 9) for shape in HYBRID]
    + [pytest.param("gpu", *case, marks=pytest.mark.gpu) for case in [*((s, 700) for s in HYBRID), *REAL_SHAPES]],
)
def test_bytes_and_checksums_match_the_reference_over_fragmented_extents(make_bench, device, shape, count):
    engine = CacheEngine(device, [shape], slots=2 * count + 1)
    extents, size_bytes = fragments(count, sum(array[0].size for array in engine.groups[0].arrays))
    bench = make_bench(engine.groups[0], size_bytes)
    assert bench.pool.pinned.wait(WAIT_S)
    assert_round_trip(bench, engine, extents)


@pytest.mark.parametrize("device", DEVICES)
def test_a_flipped_bit_changes_the_checksum_of_its_part_alone(make_bench, device):
    bench = make_bench(CacheEngine(device).groups[0], 1 << 20)
    job = bench.job([[(0, bench.layout.local_bytes)]], [0])
    stored = bench.copier.store(job, None)()
    bench.memory[3 * bench.layout.part_bytes - 1] ^= 0x80
    assert (bench.copier.load(job, None)() == stored).tolist() == [[True, True, False, True]]


@pytest.mark.parametrize("device", DEVICES)
def test_offsets_past_4_gib_work_on_both_sides(make_bench, monkeypatch, device):
    monkeypatch.setattr(pool_module, "_pieces", lambda address, size: [(address + (5 << 30), PAGE)])  # stays sparse
    shape = (1, (1 << 19) + 4, 1, 2 * PAGE)  # The last pages lie beyond 4 GiB.
    library = np if device == "cpu" else pytest.importorskip("cupy")
    if device == "cpu":
        cache = np.empty(shape, np.uint8)
    else:  # Outside CuPy's pool, which would keep it until the end of the run.
        cache = library.ndarray(shape, np.uint8, library.cuda.MemoryPointer(library.cuda.Memory(math.prod(shape)), 0))
    page = np.random.default_rng(0).integers(0, 256, (1, 1, 2 * PAGE), np.uint8)
    cache[:, -1] = library.asarray(page)
    assert np.array_equal(to_host(cache[:, -1]), page)
    bench = make_bench(Group("kv", "paged", [cache.transpose(1, 2, 0, 3)]), (5 << 30) + PAGE)
    assert bench.pool.pinned.wait(WAIT_S)
    bench.pool.pinned.clear()
    extents = [[(5 << 30, PAGE), ((4 << 30) + PAGE, PAGE)]]
    stored = bench.copier.store(bench.job(extents, [shape[1] - 1]), None)()
    assert np.array_equal(bench.read(extents[0]), page.ravel())
    assert np.array_equal(bench.copier.load(bench.job(extents, [shape[1] - 2]), None)(), stored)
    assert np.array_equal(to_host(cache[:, -2]), page)


@pytest.mark.parametrize(
    "pairs",
    [
        [(PAGE + 1, 2 * PAGE)],
        [(PAGE + 16, 2 * PAGE)],
        [(-PAGE, 2 * PAGE)],
        [(2**63 - PAGE, 2 * PAGE)],
        [(0, PAGE)],
        [(0, 3 * PAGE)],
        [(0, 3 * PAGE), (0, -PAGE)],
        [(0, 8), (PAGE, 2 * PAGE - 8)],
        [],
    ],
)
def test_a_bad_extent_is_an_error_before_any_copy(make_bench, pairs):
    bench = make_bench(Group("kv", "paged", [np.ones((2, 1, 2 * PAGE), np.uint8)]), 3 * PAGE)
    last_bytes = [(PAGE, 2 * PAGE)]
    assert bench.job([last_bytes], [0]).spans[:, 1].tolist() == [2 * PAGE]
    with pytest.raises(ExtentError, match=r"object 1 of 8192 bytes cannot lie at .* \[12288\] bytes"):
        bench.job([last_bytes, pairs], [0, 1])


@pytest.mark.parametrize("device", DEVICES)
def test_copies_go_on_while_pinning_is_slow_or_has_failed(make_bench, monkeypatch, caplog, device):
    monkeypatch.setattr(pool_module, "PIN_RETRY_S", 0.01)
    calls, stuck, go_on = itertools.count(), threading.Event(), threading.Event()

    def pin(really_pin):
        call = next(calls)
        if call == 1:
            raise RuntimeError("out of memory")
        if call == 2:
            stuck.set()
            go_on.wait(WAIT_S)
        really_pin()

    engine = CacheEngine(device, [Attention("kv", 2, 2, 64)], slots=5)
    bench = make_bench(engine.groups[0], 2 * PIECE_BYTES + (1 << 20), pin=pin)
    size_bytes = bench.layout.local_bytes
    # Each object lies across the border of two pieces: pinned and failed, then failed and not yet pinned.
    border = PIECE_BYTES - int(bench.pool.segments[0, 0]) % PIECE_BYTES
    offsets = [border - PAGE, min(border + PIECE_BYTES - PAGE, len(bench.memory) - size_bytes)]
    extents = [[(offset, size_bytes)] for offset in offsets]
    assert stuck.wait(WAIT_S)
    assert_round_trip(bench, engine, extents)
    assert not bench.pool.pinned.is_set()
    go_on.set()
    assert bench.pool.pinned.wait(WAIT_S)
    assert "1 pieces of kvd's pool could not be pinned" in caplog.text
    bench.memory[offsets[0] :][:size_bytes] = 0
    assert_round_trip(bench, engine, extents)


def test_pinning_stays_behind_the_daemons_reserving(make_bench, monkeypatch):
    monkeypatch.setattr(pool_module, "RESERVE_PATIENCE_S", WAIT_S)
    bench = make_bench(CacheEngine("cpu").groups[0], 1 << 20)
    assert not bench.pool.pinned.wait(0.1)
    assert os.stat(bench.memory.filename).st_blocks == 0
    bench.memory[:] = 0
    assert bench.pool.pinned.wait(WAIT_S)


@pytest.mark.parametrize("patience_s", [WAIT_S, 0])
def test_ranks_pin_in_turns_but_do_not_wait_for_ever(make_bench, monkeypatch, patience_s):
    monkeypatch.setattr(pool_module, "TURN_PATIENCE_S", patience_s)
    group, stuck, go_on = CacheEngine("cpu").groups[0], threading.Event(), threading.Event()
    make_bench(group, 1 << 20, pin=lambda _: (stuck.set(), go_on.wait(WAIT_S)))
    assert stuck.wait(WAIT_S)
    second = make_bench(group, 1 << 20)
    assert second.pool.pinned.wait(0.1 if patience_s else WAIT_S / 2) == (not patience_s)
    go_on.set()
    assert second.pool.pinned.wait(WAIT_S)


GATED_COPY = r"""
extern "C" __global__ void gated_copy(volatile int* gate, char* target, const char* source, int size) {
    for (long long start = clock64(); !*gate && clock64() - start < 20000000000LL;) __nanosleep(1000);
    for (int index = threadIdx.x; index < size; index += blockDim.x) target[index] = source[index];
}
"""


@pytest.mark.gpu
@pytest.mark.parametrize("waits", [True, False])
@pytest.mark.parametrize("is_load", [True, False])
def test_a_copy_waits_for_its_event_and_goes_wrong_without_it(make_bench, is_load, waits):
    import cupy

    page, other = (cupy.asarray(np.full((1, 1, PAGE), value, np.uint8)) for value in (1, 2))
    bench = make_bench(Group("kv", "paged", [page]), PAGE)
    bench.memory[:] = 3
    assert bench.pool.pinned.wait(WAIT_S)
    pinned = cupy.cuda.alloc_pinned_memory(4)
    gate = np.frombuffer(pinned, np.int32, 1)
    gate[0] = 0
    cupy.cuda.runtime.deviceSynchronize()
    # The engine's kernel is held up: it still has to read the page before a load, or to write it before a store.
    with cupy.cuda.Stream(non_blocking=True) as stream:
        ends = (other, page) if is_load else (page, other)
        cupy.RawKernel(GATED_COPY, "gated_copy")((1,), (256,), (np.uint64(pinned.ptr), *ends, np.int32(PAGE)))
        event = stream.record()
    copy = bench.copier.load if is_load else bench.copier.store
    waiter = threading.Thread(target=copy(bench.job([[(0, PAGE)]], [0]), event.ptr if waits else None))
    waiter.start()
    waiter.join(0.3 if waits else WAIT_S)
    gate[0] = 1
    waiter.join()
    stream.synchronize()
    if is_load:
        assert set(other.get().ravel()) == {1 if waits else 3}
    else:
        assert set(bench.memory) == {2 if waits else 1}


@pytest.mark.parametrize("cores", [1, 2, 3, 64])
def test_threads_divide_a_copy_on_the_cpu_in_the_middle_of_objects_and_extents(cores, make_bench, monkeypatch):
    monkeypatch.setattr(cpu, "THREAD_BYTES", 1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    engine = CacheEngine("cpu", [Attention("kv", layers=3, heads=2, head_dim=32)], slots=11)
    extents, size_bytes = fragments(5, Layout(0, engine.groups[0], "test").spec.object_bytes)
    assert_round_trip(make_bench(engine.groups[0], size_bytes), engine, extents)

"""The samples were written by version 1 of each format. They must open for ever, so never make them again."""

import contextlib
import random
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvd.core.tier import Progressed
from kvd.settings import Disk
from kvd.tiers import planes, stored
from kvd.tiers.disk import index
from kvd.tiers.disk.drive import Drive
from kvd.tiers.disk.tier import DiskTier
from kvd.tiers.stored import Damaged
from tests.support.daemon.simulated_disk import MemoryFiles, SimulatedDisk, SteppedWorkers
from tests.support.daemon.tier_driver import Driver, Object, bfloat16_bytes, make_group, make_object, pool_buffers
from tests.support.daemon.valkey_servers import Server

SAMPLES = Path(__file__).parent / "samples"
SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=150)


def sample_object(size_bytes, block):
    data = np.array([63 if i % 2 else (i * i + block) % 251 for i in range(size_bytes)], np.uint8)
    return make_object(make_group(size_bytes), block=block, generation=block + 7, data=data)


PLAIN, COMPRESSED = sample_object(4112, 0), sample_object(12288, 1)


def test_the_disk_sample_opens(tmp_path):
    shutil.copytree(SAMPLES / "disk-v1", tmp_path / "disk")
    with Driver(disks=(Disk(tmp_path / "disk", 1 << 20),)) as driver:
        assert driver.read([PLAIN, COMPRESSED]) == [True, True]
        assert driver.scrub() == (2, 0) and driver.counter("disk_discarded_records") == 0


def test_the_remote_sample_opens(tmp_path):
    with contextlib.closing(Server(tmp_path)) as server:
        server.client.mset({f"kvd1:{path.name}": path.read_bytes() for path in (SAMPLES / "remote-v1").iterdir()})
        with Driver(remote=server.url, remote_timeout_s=20) as driver:
            driver.until(lambda: driver.tier.status()[0].healthy)
            assert driver.read([PLAIN, COMPRESSED]) == [True, True]


@SEEDED
@given(st.integers(1, 3000), st.integers(0, 3000), st.integers(0, 3000), st.sampled_from([1, 16, 256]))
def test_a_frame_comes_back_however_it_is_cut(words, cut_in, cut_out, symbols):
    source = np.random.default_rng(words).integers(0, symbols, 4 * words, np.uint8).data
    target = np.zeros(4 * words, np.uint8).data
    frame = b"".join(planes.compress([source[: 4 * cut_in], source[4 * cut_in :]]))
    assert len(frame) <= len(source) + 16
    planes.decompress(memoryview(frame + b"padding"), [target[: 4 * cut_out], target[4 * cut_out :]])
    assert target == source


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(rng.choice([min(32, len(data)), len(data)]))
        data[at : at + rng.choice([1, 1, 1, 8])] = rng.choice([rng.randbytes(1), b"\xff" * 8, b"\0", b"\x91" * 2000])
    return bytes(data[: rng.choice([None, None, rng.randrange(len(data))])])


def test_fuzzed_frames_are_refused_or_stay_inside_their_buffer():
    rng, frame = random.Random(0), b"".join(planes.compress([bfloat16_bytes(0, 4096).data]))
    refused = 0
    for _ in range(2000):
        memory = np.zeros(8192, np.uint8)
        try:
            planes.decompress(memoryview(mutated(rng, frame)), [memory[:4096].data])
        except Damaged:
            refused += 1
        assert not memory[4096:].any()
    assert refused > 1000


def test_fuzzed_heads_with_a_right_crc_never_vouch_for_other_bytes():
    rng, (header, buffers) = random.Random(0), PLAIN
    body, other = stored.pack_head(header, False)[12:], sample_object(4112, 5).buffers
    parsed = 0
    for _ in range(3000):
        fuzzed = mutated(rng, body)
        with pytest.raises(Damaged):
            data = struct.pack("<4sII", b"kvo1", len(fuzzed), zlib.crc32(fuzzed)) + fuzzed
            head, _ = stored.unpack_head(memoryview(data), header.key)
            parsed += 1
            stored.verified(head, header.group, other)
    assert parsed > 10
    assert (
        stored.verified(
            stored.unpack_head(memoryview(stored.pack_head(header, False)), header.key)[0], header.group, buffers
        )
        == header
    )


def test_fuzzed_indexes_with_right_crcs_open_and_serve_only_right_bytes():
    rng, hits = random.Random(0), 0
    original, data = ((SAMPLES / "disk-v1" / name).read_bytes() for name in ("kvd-index", "kvd-data-0000"))
    for _ in range(300):
        records = np.frombuffer(original, index.RECORD)[[0, 1, 2, *rng.choices([1, 2], k=rng.randrange(3))]]
        for _ in range(rng.randrange(4)):
            field = rng.choice(["sequence", "start", "pages", "before", "total", "block", "priority", "tag", "parent"])
            limits = np.iinfo(records[field].dtype)
            records[field][rng.randrange(1, len(records))] = rng.choice([limits.min, limits.max, *range(6)])
        simulated = SimulatedDisk(rng)
        medium = simulated.media[0]
        medium.index[:] = b"".join(index.seal(record.tobytes(), slot) for slot, record in enumerate(records))
        medium.data[:] = data
        if rng.random() < 0.2:
            medium.index[:] = mutated(rng, medium.index)
        simulated.media, simulated.tier = [medium], DiskTier(1 << 20, compress=False)
        simulated.tier.holdings.add_drive(Drive(MemoryFiles(medium), 1 << 20, SteppedWorkers()))
        simulated.audit()
        for item in (PLAIN, COMPRESSED):
            buffers = pool_buffers(item.header.group)
            simulated.tier.read(0, item.header.group, item.header.key, buffers)
            while simulated.step():
                pass
            [event] = [event for event in simulated.tier.poll(0) if not isinstance(event, Progressed)]
            assert event.header is None or Object(event.header, buffers).content == item.content
            hits += event.header is not None
        simulated.tier.write(1, *make_object(make_group(1000_000)))  # which has to rank them, and evict
        simulated.tier.poll(0)
        simulated.audit()
    assert 50 < hits < 550
